//! Which segments hold the records of each held trace.

use std::ops::RangeInclusive;

use crate::ids::{Map, TraceId, create_seeded_map};
use crate::store::TraceStore;
use crate::store::trace::Trace;

struct IndexEntry {
    segment_range: RangeInclusive<u64>,
    /// [`Trace::finished_arrival_count`] in its last record, and in the one before.
    finished_arrival_counts: [Option<u32>; 2],
}

pub struct SegmentIndex {
    entries: Map<TraceId, IndexEntry>,
    /// The last segment that was built, until the store confirms it. It may or may not have been
    /// stored.
    unconfirmed_segment: Option<u64>,
}

impl SegmentIndex {
    pub fn new(seed: u64) -> Self {
        Self {
            entries: create_seeded_map(seed),
            unconfirmed_segment: None,
        }
    }

    pub fn get_segment_range(&self, id: TraceId) -> Option<&RangeInclusive<u64>> {
        self.entries.get(&id).map(|entry| &entry.segment_range)
    }

    /// True too for a trace that has no record.
    pub fn needs_segment_before(&self, id: TraceId, cutoff_segment: u64) -> bool {
        self.get_segment_range(id)
            .is_none_or(|segment_range| *segment_range.start() < cutoff_segment)
    }

    /// `segment_number` has a record of the trace. If that `is_whole`, no earlier record is needed.
    pub fn add_record(
        &mut self,
        id: TraceId,
        segment_number: u64,
        is_whole: bool,
        finished_arrival_count: Option<u32>,
    ) {
        let entry = self.entries.entry(id).or_insert(IndexEntry {
            segment_range: segment_number..=segment_number,
            finished_arrival_counts: [None; 2],
        });
        entry.segment_range = if is_whole {
            segment_number
        } else {
            *entry.segment_range.start()
        }..=segment_number;
        entry.finished_arrival_counts = [finished_arrival_count, entry.finished_arrival_counts[0]];
        self.unconfirmed_segment = Some(segment_number);
    }

    /// Call when every segment that was built has been stored.
    pub fn confirm_segments(&mut self) {
        self.unconfirmed_segment = None;
    }

    pub fn remove(&mut self, id: TraceId) {
        self.entries.remove(&id);
    }

    /// Keeps the traces that `store` holds. If `is_durable`, their last records show them as they
    /// are now.
    pub fn reconcile_with_store(&mut self, store: &TraceStore, is_durable: bool) {
        self.entries.retain(|id, entry| {
            let Some(trace) = store.get(*id) else {
                return false;
            };
            // A count of zero differs from that of any trace with a span.
            entry.finished_arrival_counts = [
                trace
                    .get_arrival_count_if_finished()
                    .map(|arrival_count| if is_durable { arrival_count } else { 0 }),
                None,
            ];
            true
        });
    }

    pub fn retain_held_traces(&mut self, store: &TraceStore) {
        self.entries.retain(|id, _| store.get(*id).is_some());
    }

    /// Whether a process that loaded the journal could take `trace` for finished with fewer spans
    /// than it has.
    pub fn is_behind_on(&self, trace: &Trace) -> bool {
        self.entries.get(&trace.id()).is_some_and(|entry| {
            let candidate_count = if Some(*entry.segment_range.end()) == self.unconfirmed_segment {
                2
            } else {
                1
            };
            let mut arrival_counts = entry
                .finished_arrival_counts
                .iter()
                .take(candidate_count)
                .flatten();
            arrival_counts
                .any(|arrival_count| *arrival_count != trace.history().spans().arrival_count())
        })
    }
}
