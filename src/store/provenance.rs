//! Where a trace and its spans came from, and how far back its push history reaches.

use crate::time::Timestamp;

#[derive(Clone, Copy, Debug, Default)]
pub struct Provenance {
    /// The store has a record of every push of the trace since this time.
    pub push_history_start: Timestamp,
    /// Until this time, the previous process may have made pushes that its journal does not record.
    pub journal_gap_end: Timestamp,
    /// The turn that its edge span announced was steered, and belongs to another trace.
    pub has_turn_moved: bool,
}

impl Provenance {
    pub fn merge_from(&mut self, other: Self) {
        self.push_history_start = self.push_history_start.min(other.push_history_start);
        self.journal_gap_end = self.journal_gap_end.max(other.journal_gap_end);
        self.has_turn_moved |= other.has_turn_moved;
    }
}

/// Whether a span came from an export or from a read-back.
#[derive(Clone, Copy)]
pub enum SpanSource {
    /// Exports of a turn that began before `export_gap_end` may have been lost.
    Export {
        export_gap_end: Timestamp,
    },
    Read,
}
