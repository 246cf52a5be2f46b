//! The one path from a record to the store, for the journal, a handover and a migration.

use std::rc::Rc;

use super::load::{load_span, load_tombstone, load_trace, load_turn};
use super::validation::clear_invalid_spans;
use super::wire::{Numbered, Record, SavedTrace, Snapshot, TraceRecord};
use crate::ids::{Id, Shard, ShardSet, TraceId, TurnRoute};
use crate::store::origins::Origin;
use crate::store::spans::Spans;
use crate::store::tombstones::ReleasedTurn;
use crate::store::trace::Trace;
use crate::store::{StoreKey, TraceStore, TurnDeliveryStatus};
use crate::time::{Instant, Timestamp};

/// `written_at` is when the record was made, or `now` if that is not known.
/// Returns the number of spans that failed validation, which are left out.
pub fn apply_record(
    mut record: Record,
    store: &mut TraceStore,
    written_at: Instant,
    now: Instant,
) -> u64 {
    let invalid_count = clear_invalid_spans(&mut record);
    for (shard, history_start) in ShardSet::ALL.iter().zip(&record.push_history_start) {
        store
            .watermarks_mut()
            .set_push_history_start(shard, Timestamp(*history_start));
    }
    for id in record.iter_removed_ids() {
        store.remove_entry(StoreKey::Trace(id));
    }
    merge_tombstones(&mut record.snapshot, store, now);

    let origins: Vec<_> = std::mem::take(&mut record.snapshot.origins)
        .into_iter()
        .enumerate()
        .map(|(index, origin_bytes)| {
            store.intern_origin(
                &origin_bytes,
                record.snapshot.get_origin_rules_fingerprint(index),
            )
        })
        .collect();
    for saved_trace in record.snapshot.traces {
        let trace_record = TraceRecord {
            trace: saved_trace,
            ..TraceRecord::default()
        };
        if let Some(trace) = load_trace(trace_record, Spans::new(0), &origins, store, now) {
            store.merge_trace(trace, now);
        }
    }
    for trace_record in record.traces {
        match Id::from_bytes(&trace_record.trace.id) {
            Some(id) if trace_record.is_addition => {
                append_spans(store, id, trace_record.trace, &origins, written_at, now)
            }
            Some(id) => replace_trace(store, id, trace_record, &origins, written_at),
            None => {}
        }
    }
    for completed_shard in record
        .snapshot
        .completed_shards
        .iter()
        .take(Shard::TOTAL_COUNT.into())
    {
        let history_start =
            Timestamp(completed_shard.push_history_start).min(store.clock().to_timestamp(now));
        store.complete_shard(
            Shard::from_digest(completed_shard.shard.into()),
            history_start,
            now,
        );
    }
    invalid_count
}

/// Merges all of `snapshot` but its held traces and `completed_shards`.
fn merge_tombstones(snapshot: &mut Snapshot, store: &mut TraceStore, now: Instant) {
    let export_gap_end = Timestamp(snapshot.export_gap_end).min(store.clock().to_timestamp(now));
    store.watermarks_mut().export_gap_end = store.watermarks().export_gap_end.max(export_gap_end);
    for saved_tombstone in std::mem::take(&mut snapshot.tombstones) {
        if let Some(id) = Id::from_bytes(&saved_tombstone.id) {
            let mut tombstone = load_tombstone(saved_tombstone, store.clock(), now);
            // Otherwise a compaction could copy expired tags into a new segment before the first
            // scan removes them.
            tombstone.remove_expired_edges(store.clock(), now);
            store.merge_tombstone(id, tombstone, now);
        }
    }
    store.merge_evicted_ids(std::mem::take(&mut snapshot.evicted_ids), false);
    store.merge_evicted_ids(std::mem::take(&mut snapshot.evicted_generated_ids), true);
    for (packed_turns, is_closed) in [
        (&snapshot.open_turns, false),
        (&snapshot.closed_turns, true),
    ] {
        for (index, TurnRoute { turn, trace }) in TurnRoute::decode_routes(packed_turns).enumerate()
        {
            let status = snapshot
                .turn_statuses
                .get(index)
                .and_then(|status_number| TurnDeliveryStatus::from_number((*status_number).into()));
            store.record_released_turn(
                turn,
                ReleasedTurn {
                    trace,
                    is_closed,
                    status: status.unwrap_or(TurnDeliveryStatus::Delivered),
                },
            );
        }
    }
    for route in TurnRoute::decode_routes(&snapshot.packed_routes) {
        store.merge_route(route);
    }
}

/// The trace's first record may be in a deleted segment. A later record then has the whole trace.
fn append_spans(
    store: &mut TraceStore,
    id: TraceId,
    saved_trace: SavedTrace,
    origins: &[Rc<Origin>],
    written_at: Instant,
    now: Instant,
) {
    let is_new = store.get(id).is_none();
    let clock = store.clock();
    let arrived_at = clock
        .to_instant(Timestamp(saved_trace.last_arrival_at))
        .min(written_at);
    let saved_span_count = saved_trace.spans.len();
    let spans: Vec<_> = saved_trace
        .spans
        .into_iter()
        .filter_map(|span| load_span(span, origins))
        .collect();
    store.ensure_trace(id, written_at);
    for turn in spans.iter().filter_map(|(key, _)| key.turn) {
        store.index_turn(turn, id);
    }
    let mut was_sent = false;
    store.update_trace_lazily(id, written_at, |trace| {
        let has_lost_spans = spans.len() < saved_span_count;
        for (key, span) in spans {
            was_sent |=
                span.placement.is_in_open_part() && !trace.history().spans().contains(key.id);
            trace.restore_span(key, span, arrived_at);
        }
        for (key, turn) in saved_trace.turns.iter().filter_map(load_turn) {
            trace.restore_turn(key, turn);
        }
        if has_lost_spans {
            trace.on_spans_lost(true);
        }
    });
    if is_new || was_sent {
        store.update_trace(id, written_at, |trace| {
            trace.on_records_lost(was_sent, clock, now)
        });
    }
}

/// The trace keeps those of its earlier spans that `record` names.
fn replace_trace(
    store: &mut TraceStore,
    id: TraceId,
    record: TraceRecord,
    origins: &[Rc<Origin>],
    written_at: Instant,
) {
    let earlier_spans = store
        .remove(id)
        .map_or_else(|| Spans::new(0), Trace::into_spans);
    store.remove_entry(StoreKey::Trace(id));
    if let Some(trace) = load_trace(record, earlier_spans, origins, store, written_at) {
        store.insert(trace, written_at);
    }
}
