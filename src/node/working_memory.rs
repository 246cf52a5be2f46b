//! Limits the memory that VMs use to decompress and decode bodies, which is outside the budget.
//!
//! Wasm memory never shrinks. If each VM decoded one large body, the process would retain that peak
//! for every worker. So one VM may grow without limit, and the others share a fixed allowance.

use super::host::Host;
use super::shared::{RegistryHandle, SharedValue};
use crate::config::Settings;
use crate::sharing::ledger::Refusal;
use crate::sharing::vm_registry::{VmRegistry, VmUsage};
use crate::time::Instant;

/// The working memory that any VM may use without a claim: enough to decode a few MiB of JSON.
const BASE_ALLOWANCE_BYTES: u64 = 32 << 20;

fn is_within_allowance(
    required_bytes: usize,
    own_usage: VmUsage,
    other_usages: impl Iterator<Item = VmUsage>,
    settings: &Settings,
) -> bool {
    let excess_byte_counts: Vec<_> = other_usages
        .map(|other_usage| {
            other_usage
                .working_bytes
                .saturating_sub(BASE_ALLOWANCE_BYTES)
        })
        .collect();
    let largest_excess = excess_byte_counts.iter().copied().max().unwrap_or(0);
    let requested_excess = (required_bytes as u64).saturating_sub(BASE_ALLOWANCE_BYTES);
    let excess_sum_without_largest = excess_byte_counts.iter().sum::<u64>() + requested_excess
        - largest_excess.max(requested_excess);
    own_usage.working_bytes.saturating_sub(BASE_ALLOWANCE_BYTES) >= largest_excess
        || excess_sum_without_largest <= settings.receive.max_body.0.max(64 << 20) * 5 / 2
}

fn is_already_allocated(required_bytes: usize, registry: &RegistryHandle) -> bool {
    required_bytes as u64 <= BASE_ALLOWANCE_BYTES.max(registry.usage().working_bytes)
}

/// Whether [`claim_memory`] would succeed for `required_bytes`.
pub fn can_claim_memory(
    host: &impl Host,
    registry: &RegistryHandle,
    required_bytes: usize,
    settings: &Settings,
    now: Instant,
) -> bool {
    is_already_allocated(required_bytes, registry)
        || is_within_allowance(
            required_bytes,
            registry.usage(),
            registry.read_other_usages(host, now).into_iter(),
            settings,
        )
}

/// Claims a total of `required_bytes` for this VM, until [`measure_memory`] replaces the claim with
/// the actual usage.
pub fn claim_memory(
    host: &impl Host,
    registry: &mut RegistryHandle,
    required_bytes: usize,
    settings: &Settings,
    now: Instant,
) -> Result<(), Refusal> {
    if is_already_allocated(required_bytes, registry) {
        return Ok(());
    }

    VmRegistry::update_value(host, |shared_registry| {
        is_within_allowance(
            required_bytes,
            registry.usage(),
            shared_registry.iter_other_usages(registry.vm_id, now),
            settings,
        )
        .then(|| {
            shared_registry.set_usage(
                registry.vm_id,
                VmUsage {
                    working_bytes: required_bytes as u64,
                    ..registry.usage()
                },
                now,
            )
        })
        .ok_or(Refusal::NoWorkingMemory { required_bytes })
    })?;
    registry.update_usage(host, now, |usage| {
        usage.working_bytes = required_bytes as u64
    });
    Ok(())
}

/// Sets `usage.working_bytes` to the VM's memory size minus `assembler_bytes`, rounded down to MiB
/// so that it rarely changes.
pub fn measure_memory(host: &impl Host, usage: &mut VmUsage) {
    let working_bytes = host
        .get_memory_bytes()
        .saturating_sub(usage.assembler_bytes)
        >> 20
        << 20;
    usage.working_bytes = if working_bytes > BASE_ALLOWANCE_BYTES {
        working_bytes
    } else {
        0
    };
}
