//! The shared registry of each VM's memory usage and buffered edge spans.

use crate::time::{Instant, Millis, SECOND};

/// Expires the entry of a VM that has trapped, and so no longer renews it.
const ENTRY_TTL: Millis = 10 * SECOND;
const RENEWAL_INTERVAL: Millis = 2 * SECOND;

#[derive(Clone, Copy, PartialEq, prost::Message)]
pub struct VmUsage {
    /// The time of the VM's oldest edge span that no assembler has received.
    #[prost(uint64, optional, tag = "1")]
    pub oldest_edge_span_at: Option<u64>,
    /// The VM's peak `held_bytes` as the assembler. Wasm memory never shrinks.
    #[prost(uint64, tag = "2")]
    pub assembler_bytes: u64,
    /// Bytes that the VM has allocated or claimed for decoding.
    #[prost(uint64, tag = "3")]
    pub working_bytes: u64,
}

#[derive(Clone, PartialEq, prost::Message)]
struct VmEntry {
    #[prost(fixed64, tag = "1")]
    vm_id: u64,
    #[prost(uint64, tag = "2")]
    renewed_at: u64,
    #[prost(message, required, tag = "3")]
    usage: VmUsage,
}

#[derive(Clone, PartialEq, prost::Message)]
pub struct VmRegistry {
    #[prost(message, repeated, tag = "1")]
    entries: Vec<VmEntry>,
}

impl VmRegistry {
    pub fn needs_renewal(renewed_at: Instant, now: Instant) -> bool {
        now.duration_since(renewed_at) >= RENEWAL_INTERVAL
    }

    pub fn set_usage(&mut self, vm_id: u64, usage: VmUsage, now: Instant) {
        self.entries
            .retain(|entry| entry.vm_id != vm_id && entry.renewed_at + ENTRY_TTL > now.0);
        if usage != VmUsage::default() {
            self.entries.push(VmEntry {
                vm_id,
                renewed_at: now.0,
                usage,
            });
        }
    }

    /// The usage of every unexpired entry except that of `excluded_vm_id`.
    pub fn iter_other_usages(
        &self,
        excluded_vm_id: u64,
        now: Instant,
    ) -> impl Iterator<Item = VmUsage> {
        self.entries
            .iter()
            .filter(move |entry| {
                entry.vm_id != excluded_vm_id && entry.renewed_at + ENTRY_TTL > now.0
            })
            .map(|entry| entry.usage)
    }
}
