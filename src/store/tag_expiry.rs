//! Removes the edge spans of tombstones after 30 days, since their tags can identify a person.
//!
//! The rest of a tombstone stays, so that a late span still cannot erase what was delivered.

use super::events::StoreEvent;
use super::trace_store::TraceStore;
use crate::time::{Instant, MINUTE, Millis};

const SCAN_INTERVAL: Millis = 60 * MINUTE;

impl TraceStore {
    /// Checks the next tombstone of the scan, which starts every `SCAN_INTERVAL`. Returns whether
    /// there was one.
    pub(super) fn scan_next_tombstone(&mut self, now: Instant) -> bool {
        if self.tag_scan_queue.is_empty() && self.tag_scan_timer.poll_tick(SCAN_INTERVAL, now) {
            let reopened_traces = self
                .iter()
                .filter(|(trace, _)| trace.history().tombstone().is_some());
            self.tag_scan_queue = reopened_traces
                .map(|(trace, _)| trace.id())
                .chain(self.tombstones.traces.keys().copied())
                .collect();
        }
        let Some(id) = self.tag_scan_queue.pop() else {
            self.tag_scan_queue = Vec::new();
            return false;
        };
        let clock = self.clock;
        if self
            .get_tombstone(id)
            .is_some_and(|tombstone| tombstone.has_expired_edges(clock, now))
        {
            self.tombstones.remove_expired_edges(id, clock, now);
            self.update_trace_durably(id, now, |trace| {
                trace
                    .history_mut()
                    .edit_tombstone(|tombstone| tombstone.remove_expired_edges(clock, now))
            });
            self.emit_event(StoreEvent::ContentRemoved);
        }
        true
    }
}
