//! The one path from the store to a record, for the journal, a handover and a migration.

use std::collections::VecDeque;

use super::save::{
    OriginIndexes, encode_placement, save_push, save_scalars, save_span, save_tombstone,
    save_trace, save_turn, save_whole_trace,
};
use super::wire::{Record, SavedTrace, Snapshot, TraceRecord, pack_ids};
use crate::ids::{Shard, ShardSet, SpanId, TraceId, TurnKey, TurnRoute};
use crate::store::stage::Stage;
use crate::store::trace::Trace;
use crate::store::{DirtyLevel, StoreKey, TraceStore};

/// The estimated size of an entry beyond its spans and digests.
const ENTRY_OVERHEAD_BYTES: usize = 64;

/// What the journal lacks of one trace.
#[derive(Default)]
pub struct TraceDelta {
    pub span_ids: VecDeque<SpanId>,
    /// The turns of `spans`.
    pub turn_keys: Vec<TurnKey>,
    pub dirty_level: DirtyLevel,
}

pub struct RecordBuilder<'a> {
    store: &'a TraceStore,
    record: Record,
    origin_indexes: OriginIndexes,
    /// Estimated, and without `origin_indexes`.
    estimated_bytes: usize,
    max_bytes: usize,
}

impl<'a> RecordBuilder<'a> {
    pub fn new(store: &'a TraceStore, max_bytes: usize) -> Self {
        Self {
            store,
            record: Snapshot::empty().into(),
            origin_indexes: OriginIndexes::default(),
            estimated_bytes: 0,
            max_bytes,
        }
    }

    pub fn has_capacity(&self) -> bool {
        self.estimated_bytes + self.origin_indexes.total_bytes() < self.max_bytes
    }

    /// Adds the entry whole, as it is now.
    pub fn add_entry(&mut self, key: &StoreKey) {
        self.estimated_bytes += estimate_entry_bytes(self.store, key);
        let snapshot = &mut self.record.snapshot;
        let tombstones = self.store.tombstones();
        match key {
            StoreKey::Trace(id) if let Some(trace) = self.store.get(*id) => {
                snapshot.traces.push(save_whole_trace(
                    trace,
                    self.store.clock(),
                    &mut self.origin_indexes,
                ));
            }
            StoreKey::Trace(id) => {
                self.record.removed_ids.extend_from_slice(&id.0);
                snapshot.tombstones.extend(
                    tombstones
                        .get(*id)
                        .map(|tombstone| save_tombstone(*id, &tombstone, self.store.clock())),
                );
            }
            StoreKey::ReleasedTurn(turn)
                if let Some(released_turn) = tombstones.released_turns.get(turn) =>
            {
                snapshot.add_released_turn(*turn, *released_turn)
            }
            StoreKey::Route(turn) if let Some(trace) = tombstones.routes.get(turn) => TurnRoute {
                turn: *turn,
                trace: *trace,
            }
            .encode_into(&mut snapshot.packed_routes),
            StoreKey::ReleasedTurn(_) | StoreKey::Route(_) => {}
            StoreKey::EvictedIds {
                digests,
                is_generated: true,
            } => snapshot.evicted_generated_ids.extend(digests),
            StoreKey::EvictedIds {
                digests,
                is_generated: false,
            } => snapshot.evicted_ids.extend(digests),
        }
    }

    /// Takes as many spans from `delta` as fit, and at least one. The trace's state goes with the
    /// last of them.
    pub fn add_trace_delta(&mut self, trace: &Trace, delta: &mut TraceDelta) {
        let stored_spans = trace.history().spans();
        let clock = self.store.clock();
        if delta.dirty_level == DirtyLevel::WholeEntry {
            delta.span_ids = stored_spans.iter().map(|(id, _)| id).collect();
            delta.dirty_level = DirtyLevel::State;
        }
        self.estimated_bytes += ENTRY_OVERHEAD_BYTES;
        let mut span_ids = Vec::new();
        let mut spans = Vec::new();
        while (spans.is_empty() || self.has_capacity())
            && let Some(id) = delta.span_ids.pop_front()
        {
            if let Some(span) = stored_spans.get(id) {
                self.estimated_bytes += span.bytes.len() + 16;
                spans.push(save_span(span, &mut self.origin_indexes));
                span_ids.push(id);
            }
        }
        if delta.dirty_level == DirtyLevel::Spans || !delta.span_ids.is_empty() {
            delta.turn_keys.sort_unstable();
            delta.turn_keys.dedup();
            let history_start = trace.provenance().push_history_start;
            let turns = delta
                .turn_keys
                .iter()
                .filter_map(|key| Some(save_turn(*key, trace.turns().get(key)?, history_start)));
            let trace = SavedTrace {
                spans,
                turns: turns.collect(),
                ..save_scalars(trace, clock)
            };
            return self.record.traces.push(TraceRecord {
                trace,
                is_addition: true,
                ..TraceRecord::default()
            });
        }

        span_ids.sort_unstable();
        let kept_spans: Vec<_> = stored_spans
            .iter()
            .filter(|(id, _)| span_ids.binary_search(id).is_err())
            .collect();
        self.estimated_bytes += 256
            + 18 * kept_spans.len()
            + trace
                .history()
                .tombstone()
                .map_or(0, |tombstone| tombstone.compute_memory_bytes());
        self.record.traces.push(TraceRecord {
            trace: save_trace(trace, clock, spans),
            is_addition: false,
            kept_span_ids: pack_ids(kept_spans.iter().map(|(id, _)| *id)),
            kept_span_flags: kept_spans
                .iter()
                .map(|(_, span)| encode_placement(span.placement))
                .collect(),
            push: save_push(trace.history().push_log(), clock),
        });
    }

    /// For the journal. Each segment repeats the watermarks.
    pub fn into_record(mut self) -> Record {
        let watermarks = self.store.watermarks();
        self.origin_indexes
            .move_into_snapshot(&mut self.record.snapshot);
        self.record.snapshot.export_gap_end =
            watermarks.export_gap_end.max(watermarks.last_refusal_at).0;
        self.record.push_history_start = ShardSet::ALL
            .iter()
            .map(|shard| watermarks.get_push_history_start(shard).0)
            .collect();
        self.record
    }
}

pub fn estimate_entry_bytes(store: &TraceStore, key: &StoreKey) -> usize {
    ENTRY_OVERHEAD_BYTES
        + match key {
            StoreKey::Trace(id) if let Some(trace) = store.get(*id) => trace.compute_memory_bytes(),
            StoreKey::Trace(id) => store
                .get_tombstone(*id)
                .map_or(0, |tombstone| tombstone.compute_memory_bytes()),
            StoreKey::EvictedIds { digests, .. } => 8 * digests.len(),
            StoreKey::ReleasedTurn(_) | StoreKey::Route(_) => 0,
        }
}

/// A copy of some entries, for another assembler. Remove them from the store once it has them.
pub struct Chunk {
    pub snapshot: Snapshot,
    pub keys: Vec<StoreKey>,
    /// Whether the shards have no other entry.
    pub is_last: bool,
}

/// Copies about `max_bytes` of the entries of `shards`. A trace with a push in flight is left for a
/// later chunk.
pub fn build_chunk(store: &TraceStore, shards: ShardSet, max_bytes: usize) -> Chunk {
    let is_selected = |id: &TraceId| shards.contains(Shard::from_id(&id.0));
    let mut candidate_keys = store
        .iter()
        .filter(|(trace, stage)| *stage != Stage::Sending && is_selected(&trace.id()))
        .map(|(trace, _)| StoreKey::Trace(trace.id()))
        .chain(store.iter_tombstone_keys(shards));
    let mut builder = RecordBuilder::new(store, max_bytes);
    let mut keys = Vec::new();
    while builder.has_capacity()
        && let Some(key) = candidate_keys.next()
    {
        builder.add_entry(&key);
        keys.push(key);
    }
    let is_last = builder.has_capacity()
        && !store
            .schedule()
            .iter(Stage::Sending)
            .any(|id| is_selected(&id));
    let snapshot = Snapshot {
        export_gap_end: store.watermarks().export_gap_end.0,
        ..builder.into_record().snapshot
    };
    Chunk {
        snapshot,
        keys,
        is_last,
    }
}
