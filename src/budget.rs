//! How `assemble.memory` is divided, and the memory cost of each stored item.

use crate::config::{Settings, Size};
use crate::otlp::batch::BatchCounts;

/// A VM traps at 1 GiB, and the assembler's VM also decodes bodies.
const MAX_MEMORY: Size = Size::from_mib(768);

// Overheads in bytes, beyond the encoded size: hash table slots at their usual load factor, and
// allocator headers.
pub const SPAN_COST: usize = 80;
pub const TRACE_COST: usize = 496;
pub const TURN_COST: usize = 288;
pub const SESSION_COST: usize = 64;
pub const ORIGIN_COST: usize = 96;

#[derive(Clone, Copy, Debug)]
pub struct Budget {
    pub total_bytes: usize,
    /// For request bodies being read, the queue and held traces.
    pub span_bytes: usize,
    pub tombstone_bytes: usize,
    pub in_flight_bytes: usize,
}

impl Budget {
    pub fn from_settings(settings: &Settings) -> Self {
        let total_bytes = settings.assemble.memory.min(MAX_MEMORY).to_usize();
        Self {
            total_bytes,
            span_bytes: total_bytes / 4 * 3,
            tombstone_bytes: total_bytes / 8,
            in_flight_bytes: total_bytes / 8,
        }
    }

    /// Returns the limit for VMs that have handed over their state, and still exist while their
    /// listeners drain.
    pub fn get_retired_limit(self) -> usize {
        self.total_bytes / 2 * 3
    }

    /// Above this many bytes, delivered traces are released.
    pub fn get_release_threshold(self) -> usize {
        self.span_bytes / 16 * 15
    }

    /// Above this many bytes of undelivered spans, open traces are sent early.
    pub fn get_early_send_threshold(self) -> usize {
        self.span_bytes / 8 * 7
    }
}

/// Returns an upper bound on the cost of storing a batch with `encoded_bytes` and `batch_counts`.
pub fn estimate_batch_cost(encoded_bytes: usize, batch_counts: BatchCounts) -> usize {
    let span_cost = batch_counts.span_count.saturating_mul(SPAN_COST);
    let group_cost = batch_counts
        .group_count
        .saturating_mul(TRACE_COST + TURN_COST + SESSION_COST);
    encoded_bytes
        .saturating_add(span_cost)
        .saturating_add(group_cost)
}
