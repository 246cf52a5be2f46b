//! The values and queues that VMs share. Envoy never deletes a key, so the set of keys is fixed.
//!
//! Under Istio all plugins share one store, so each name has a prefix.

use prost::Message;

use super::host::Host;
use crate::sharing::lease::Lease;
use crate::sharing::ledger::Ledger;
use crate::sharing::rejection::RejectionState;
use crate::sharing::vm_registry::{VmRegistry, VmUsage};
use crate::sharing::wrong_paths::WrongPaths;
use crate::time::Instant;

pub const INBOX_QUEUE: &str = "wholetrace.inbox";
pub const HANDOVER_QUEUE: &str = "wholetrace.handover";

pub trait SharedValue: Message + Default + Clone + PartialEq {
    const SHARED_DATA_KEY: &str;

    fn read_value(host: &impl Host) -> Self {
        Self::decode(host.read_shared_data(Self::SHARED_DATA_KEY).0.as_slice()).unwrap_or_default()
    }

    /// Applies `mutator` atomically, by compare-and-swap. `mutator` runs again after a conflicting
    /// write.
    fn update_value<T>(host: &impl Host, mut mutator: impl FnMut(&mut Self) -> T) -> T {
        loop {
            let (bytes, version) = host.read_shared_data(Self::SHARED_DATA_KEY);
            let previous_value = Self::decode(bytes.as_slice()).unwrap_or_default();
            let mut updated_value = previous_value.clone();
            let result = mutator(&mut updated_value);
            if updated_value == previous_value
                || host.write_shared_data(
                    Self::SHARED_DATA_KEY,
                    &updated_value.encode_to_vec(),
                    version,
                )
            {
                return result;
            }
        }
    }
}

impl SharedValue for Ledger {
    const SHARED_DATA_KEY: &str = "wholetrace.ledger";
}

impl SharedValue for Lease {
    const SHARED_DATA_KEY: &str = "wholetrace.lease";
}

impl SharedValue for VmRegistry {
    const SHARED_DATA_KEY: &str = "wholetrace.roster";
}

impl SharedValue for WrongPaths {
    const SHARED_DATA_KEY: &str = "wholetrace.wrong_paths";
}

impl SharedValue for RejectionState {
    const SHARED_DATA_KEY: &str = "wholetrace.rejection";
}

/// See [`super::clock::MonotonicClock`].
#[derive(Clone, PartialEq, Message)]
pub struct ClockOrigin {
    #[prost(fixed64, optional, tag = "1")]
    pub offset_millis: Option<u64>,
}

impl SharedValue for ClockOrigin {
    const SHARED_DATA_KEY: &str = "wholetrace.clock";
}

/// The time of the last takeover from a failed assembler.
#[derive(Clone, PartialEq, Message)]
pub struct LastTakeover {
    #[prost(uint64, tag = "1")]
    pub detected_at: u64,
}

impl SharedValue for LastTakeover {
    const SHARED_DATA_KEY: &str = "wholetrace.takeover";
}

/// The fingerprint of the last logged settings.
#[derive(Clone, PartialEq, Message)]
pub struct LoggedSettings {
    #[prost(uint64, tag = "1")]
    pub settings_fingerprint: u64,
}

impl SharedValue for LoggedSettings {
    const SHARED_DATA_KEY: &str = "wholetrace.logged";
}

/// This VM's entry in the [`VmRegistry`].
pub struct RegistryHandle {
    pub vm_id: u64,
    usage: VmUsage,
    renewed_at: Instant,
}

impl RegistryHandle {
    pub fn new(vm_id: u64) -> Self {
        Self {
            vm_id,
            usage: VmUsage::default(),
            renewed_at: Instant::ZERO,
        }
    }

    pub fn usage(&self) -> VmUsage {
        self.usage
    }

    /// Applies `mutator`, and writes to the registry only if the usage changed or the entry needs
    /// renewal.
    pub fn update_usage(
        &mut self,
        host: &impl Host,
        now: Instant,
        mutator: impl FnOnce(&mut VmUsage),
    ) {
        let previous_usage = self.usage;
        mutator(&mut self.usage);
        if self.usage != previous_usage
            || previous_usage != VmUsage::default()
                && VmRegistry::needs_renewal(self.renewed_at, now)
        {
            self.renewed_at = now;
            VmRegistry::update_value(host, |registry| {
                registry.set_usage(self.vm_id, self.usage, now)
            });
        }
    }

    pub fn read_other_usages(&self, host: &impl Host, now: Instant) -> Vec<VmUsage> {
        VmRegistry::read_value(host)
            .iter_other_usages(self.vm_id, now)
            .collect()
    }
}
