//! Elects the assembler's VM, and selects the current settings.
//!
//! The lease belongs to a VM rather than a root, so a config push changes the settings without
//! moving any state. A VM hands over only if it has no root with the current settings.

use crate::time::{Instant, Millis, SECOND};

/// The maximum time between two workers' creation of the roots for one config push.
const CONFIG_PUSH_WINDOW: Millis = 2 * SECOND;
/// Slightly less than the idle tick period.
const RENEWAL_INTERVAL: Millis = 900;
/// Settings that no VM has confirmed within this timeout have no remaining root.
const CONFIG_TIMEOUT: Millis = 3 * SECOND;
/// The time that a VM waits for a preferred VM to acquire the lease, or for its own newer root to
/// be created.
const GRACE_PERIOD: Millis = SECOND;
/// With a journal, the time to wait for a first request, which identifies a worker VM, before any
/// VM may acquire the lease.
const FIRST_REQUEST_TIMEOUT: Millis = 3 * SECOND;
/// The holder is considered failed once another VM has observed no renewal for this long.
const HOLDER_TIMEOUT: Millis = 5 * SECOND;
/// The cap on the elapsed time per tick. A longer gap means that the whole process was suspended,
/// including the holder.
const MAX_TICK_DURATION: Millis = SECOND;

/// The attributes of a root context that the election uses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RootConfig {
    pub id: u32,
    pub settings_fingerprint: u64,
    pub created_at: u64,
    /// The highest connection id that the root has served on the receive port, and the time of its
    /// first request.
    pub latest_connection: (u64, u64),
}

#[derive(Clone, PartialEq, prost::Message)]
pub struct Lease {
    /// The holder's VM id, or zero if the lease is free.
    #[prost(fixed64, tag = "1")]
    holder_vm_id: u64,
    /// Zero until the lease is first acquired.
    #[prost(uint64, tag = "2")]
    renewed_at: u64,
    // The current settings.
    #[prost(fixed64, tag = "3")]
    settings_fingerprint: u64,
    #[prost(uint64, tag = "4")]
    created_at: u64,
    #[prost(uint64, tag = "5")]
    announced_at: u64,
    #[prost(uint64, tag = "6")]
    confirmed_at: u64,
    #[prost(uint64, tag = "7")]
    max_connection_id: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LeaseRole {
    Follower,
    Holder,
    /// Has just acquired the lease from a failed holder, whose state is lost.
    TookOver,
    /// Holds the lease without the current settings, and must hand over.
    Outdated,
}

/// One VM's election state.
#[derive(Clone, Default)]
pub struct Election {
    vm_id: u64,
    /// Whether this VM has served a request. The main thread never does, and also runs admin and
    /// xDS, so it has the lowest priority.
    pub has_served_request: bool,
    /// A journal may contain undelivered traces, so an assembler is needed before the first
    /// request.
    pub has_journal: bool,
    last_announced_root_id: Option<u32>,
    /// The root with the current settings, if this VM has one.
    pub current_root_id: Option<u32>,
    /// The settings or the holder are changing, which requires the active tick rate.
    pub is_in_transition: bool,
    outdated_duration: Millis,
    last_observed_renewal: (u64, u64),
    last_tick_at: u64,
    /// The time since the lease's `holder_vm_id` or `renewed_at` last changed.
    unchanged_duration: Millis,
}

impl Lease {
    fn announce_settings(&mut self, root: &RootConfig, now: u64) {
        *self = Self {
            settings_fingerprint: root.settings_fingerprint,
            created_at: root.created_at,
            announced_at: now,
            confirmed_at: now,
            ..*self
        };
    }

    fn has_current_settings(&self, root: &RootConfig) -> bool {
        root.settings_fingerprint == self.settings_fingerprint
            && root.created_at + CONFIG_PUSH_WINDOW >= self.created_at
    }

    pub fn is_unused(&self) -> bool {
        self.renewed_at == 0
    }

    pub fn release_lease(&mut self, vm_id: u64) {
        if self.holder_vm_id == vm_id {
            self.holder_vm_id = 0;
        }
    }
}

impl Election {
    pub fn new(vm_id: u64) -> Self {
        Self {
            vm_id,
            ..Self::default()
        }
    }

    /// Call at least once a second. `roots` are the VM's roots, oldest first.
    pub fn run_round(
        &mut self,
        lease: &mut Lease,
        roots: &[RootConfig],
        Instant(now): Instant,
    ) -> LeaseRole {
        self.update_current_settings(lease, roots, now);
        let observed_renewal = (lease.holder_vm_id, lease.renewed_at);
        let is_unchanged = std::mem::replace(&mut self.last_observed_renewal, observed_renewal)
            == observed_renewal;
        let elapsed_millis = now
            .saturating_sub(std::mem::replace(&mut self.last_tick_at, now))
            .min(MAX_TICK_DURATION);
        self.unchanged_duration = if is_unchanged {
            self.unchanged_duration + elapsed_millis
        } else {
            0
        };
        self.outdated_duration = if self.current_root_id.is_some() {
            0
        } else {
            self.outdated_duration + elapsed_millis.min(GRACE_PERIOD / 10)
        };
        self.is_in_transition = now < lease.announced_at + CONFIG_TIMEOUT
            || lease.holder_vm_id == self.vm_id && self.current_root_id.is_none()
            || lease.holder_vm_id == 0 && !lease.is_unused();

        if lease.holder_vm_id == self.vm_id {
            if now.abs_diff(lease.renewed_at) >= RENEWAL_INTERVAL {
                lease.renewed_at = now;
            }
            return if self.outdated_duration > GRACE_PERIOD {
                LeaseRole::Outdated
            } else {
                LeaseRole::Holder
            };
        }
        let timeout = if lease.holder_vm_id == 0 {
            0
        } else {
            HOLDER_TIMEOUT
        };
        let can_acquire = match self.has_served_request {
            true => self.unchanged_duration >= timeout,
            false if lease.is_unused() => {
                self.has_journal && self.unchanged_duration >= FIRST_REQUEST_TIMEOUT
            }
            false => self.unchanged_duration >= timeout + GRACE_PERIOD,
        };
        if !can_acquire || self.current_root_id.is_none() {
            return LeaseRole::Follower;
        }
        lease.renewed_at = now;
        match std::mem::replace(&mut lease.holder_vm_id, self.vm_id) {
            0 => LeaseRole::Holder,
            _ => LeaseRole::TookOver,
        }
    }

    fn update_current_settings(&mut self, lease: &mut Lease, roots: &[RootConfig], now: u64) {
        if let Some(newest_root) = roots.last() {
            let is_new_root = self.last_announced_root_id < Some(newest_root.id);
            self.last_announced_root_id = self.last_announced_root_id.max(Some(newest_root.id));
            let is_expired = now > lease.confirmed_at + CONFIG_TIMEOUT
                && !roots.iter().any(|root| lease.has_current_settings(root));
            if is_new_root
                && !(lease.has_current_settings(newest_root)
                    && newest_root.created_at <= lease.created_at)
                || is_expired
            {
                lease.announce_settings(newest_root, now);
            }
        }
        // A rollback reuses the old root if it is still draining, with no callback. But only the
        // active listener accepts connections, and Envoy's connection ids increase monotonically.
        for root in roots {
            let (connection_id, first_served_at) = root.latest_connection;
            if connection_id > lease.max_connection_id
                && (lease.has_current_settings(root)
                    || first_served_at > lease.announced_at + GRACE_PERIOD)
            {
                lease.max_connection_id = connection_id;
                if !lease.has_current_settings(root) {
                    lease.announce_settings(root, now);
                }
            }
        }
        self.current_root_id = roots
            .iter()
            .rfind(|root| lease.has_current_settings(root))
            .map(|root| root.id);
        if self.current_root_id.is_some() && now.abs_diff(lease.confirmed_at) >= RENEWAL_INTERVAL {
            lease.confirmed_at = now;
        }
    }
}
