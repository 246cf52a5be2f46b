//! Converts one trace or tombstone to its stored form.

use std::collections::{BTreeMap, BTreeSet};

use super::wire::{
    Numbered, SavedAttempt, SavedPush, SavedShape, SavedSpan, SavedTombstone, SavedTrace,
    SavedTurn, Snapshot, pack_ids, span_bit, trace_bit, turn_bit,
};
use crate::ids::{SpanId, TraceId, TurnKey};
use crate::store::id_selection::OwnIdState;
use crate::store::origins::Origin;
use crate::store::push::{Part, PartState, PushAttempt, PushLog, PushReason, StoredShape};
use crate::store::spans::{Membership, Placement, StoredSpan};
use crate::store::tombstones::Tombstone;
use crate::store::trace::Trace;
use crate::store::turn::{ReadState, Turn, TurnPhase};
use crate::time::{Clock, Timestamp};

/// The resources and scopes of the spans that have been saved, each once.
#[derive(Default)]
pub(super) struct OriginIndexes {
    origin_bytes: Vec<Vec<u8>>,
    rules_fingerprints: Vec<u64>,
    indexes_by_serial: BTreeMap<u32, u32>,
    total_bytes: usize,
}

impl OriginIndexes {
    fn intern_origin(&mut self, origin: &Origin) -> u32 {
        *self
            .indexes_by_serial
            .entry(origin.serial_number)
            .or_insert_with(|| {
                self.total_bytes += origin.bytes.len();
                self.origin_bytes.push(origin.bytes.to_vec());
                self.rules_fingerprints.push(origin.rules_fingerprint.0);
                self.origin_bytes.len() as u32 - 1
            })
    }

    pub fn total_bytes(&self) -> usize {
        self.total_bytes
    }

    pub fn move_into_snapshot(self, snapshot: &mut Snapshot) {
        snapshot.origins = self.origin_bytes;
        snapshot.origin_rules_fingerprints = self.rules_fingerprints;
    }
}

fn combine_flags<const N: usize>(flags: [(u32, bool); N]) -> u32 {
    flags
        .into_iter()
        .filter(|(_, is_set)| *is_set)
        .map(|(bit, _)| bit)
        .sum()
}

pub(super) fn encode_placement(placement: Placement) -> u32 {
    combine_flags([
        (span_bit::OPEN_PART, placement.is_in_open_part()),
        (
            span_bit::EXCLUDED_FROM_OPEN_PART,
            placement.open_part == Membership::Excluded,
        ),
        (span_bit::CLOSED_PART, placement.is_in_closed_part),
        (span_bit::IS_UNDELIVERED, placement.is_undelivered),
    ])
}

pub(super) fn save_span(span: &StoredSpan, origin_indexes: &mut OriginIndexes) -> SavedSpan {
    SavedSpan {
        bytes: span.bytes.to_vec(),
        resource_index: origin_indexes.intern_origin(&span.resource),
        scope_index: origin_indexes.intern_origin(&span.scope),
        flags: encode_placement(span.placement),
    }
}

/// The format has one closed part for each trace. The spans of any other are planned again after
/// loading.
fn find_closed_part(push_log: &PushLog) -> Option<&Part> {
    push_log.parts.iter().find(|part| !part.is_open)
}

/// The journal's form of the push in flight, or else of a closed part that needs another push.
pub(super) fn save_push(push_log: &PushLog, clock: Clock) -> Option<SavedPush> {
    let Some(push) = &push_log.in_flight_push else {
        return find_closed_part(push_log).map(|part| SavedPush {
            id: part.id.0.into(),
            span_ids: pack_ids(part.span_ids.iter().copied()),
            is_part_closed: true,
            reason: push_log
                .attempts
                .last()
                .map_or(PushReason::Late, |attempt| attempt.reason)
                .to_number(),
            cause: part.continuation_cause.map(Numbered::to_number),
            ..SavedPush::default()
        });
    };
    Some(SavedPush {
        id: push.id.0.into(),
        span_ids: pack_ids(push.span_ids.iter().copied()),
        is_in_flight: true,
        is_part_closed: !push.is_part_open,
        reason: push.reason.to_number(),
        cause: push.continuation_cause.map(Numbered::to_number),
        started_at: clock.to_timestamp(push.started_at).0,
        is_changed: push.is_changed,
    })
}

pub(super) fn save_whole_trace(
    trace: &Trace,
    clock: Clock,
    origin_indexes: &mut OriginIndexes,
) -> SavedTrace {
    let closed_part = find_closed_part(trace.history().push_log());
    let retry_span_ids: BTreeSet<_> = closed_part.iter().flat_map(|part| &part.span_ids).collect();
    let spans = trace.history().spans().iter().map(|(id, span)| {
        let saved_span = save_span(span, origin_indexes);
        SavedSpan {
            flags: saved_span.flags
                | combine_flags([(
                    span_bit::CLOSED_PART | span_bit::RETRY_PART,
                    retry_span_ids.contains(&id),
                )]),
            ..saved_span
        }
    });
    SavedTrace {
        retry_id: closed_part.map(|part| part.id.0.into()).unwrap_or_default(),
        ..save_trace(trace, clock, spans.collect())
    }
}

pub(super) fn save_trace(trace: &Trace, clock: Clock, spans: Vec<SavedSpan>) -> SavedTrace {
    let history = trace.history();
    let history_start = trace.provenance().push_history_start;
    SavedTrace {
        spans,
        turns: trace
            .turns()
            .iter()
            .map(|(key, turn)| save_turn(*key, turn, history_start))
            .collect(),
        tombstone: history
            .tombstone()
            .map(|tombstone| save_tombstone(trace.id(), tombstone, clock)),
        attempts: history
            .push_log()
            .attempts
            .iter()
            .map(|attempt| save_attempt(attempt, clock))
            .collect(),
        ..save_scalars(trace, clock)
    }
}

/// Saves only the fields of constant size.
pub(super) fn save_scalars(trace: &Trace, clock: Clock) -> SavedTrace {
    let push_log = trace.history().push_log();
    let open_part = push_log.open_part();
    let timing = trace.timing();
    let provenance = trace.provenance();
    SavedTrace {
        id: trace.id().0.into(),
        state_flags: combine_flags([
            (trace_bit::IS_DIRTY, timing.is_dirty),
            (
                trace_bit::MUST_REPEAT,
                open_part.is_some_and(|part| part.state != PartState::Current),
            ),
            (trace_bit::TURN_MOVED, provenance.has_turn_moved),
            (trace_bit::WAS_DELIVERED, push_log.was_delivered),
        ]),
        continuation_id: open_part
            .filter(|part| part.id != trace.id())
            .map(|part| part.id.0.into())
            .unwrap_or_default(),
        forced_reason: timing.forced_reason.map(Numbered::to_number),
        last_arrival_at: clock.to_timestamp(timing.last_arrival_at).0,
        not_before: clock.to_timestamp(timing.earliest_push_at).0,
        push_history_start: Some(provenance.push_history_start.0),
        finished_since: timing
            .in_flight_since
            .or(timing.finished_since)
            .map(|instant| clock.to_timestamp(instant).0),
        late_write_deadline: clock.to_timestamp(push_log.late_write_deadline).0,
        repeat_at: open_part
            .and_then(|part| part.repeat_at)
            .map(|instant| clock.to_timestamp(instant).0),
        bytes_sent: open_part.map_or(0, |part| part.bytes_sent as u64),
        is_outdated: open_part.is_some_and(|part| part.state == PartState::Outdated),
        journal_gap_end: provenance.journal_gap_end.0,
        shape: save_shape(push_log.shape),
        ..SavedTrace::default()
    }
}

pub(super) fn save_turn(key: TurnKey, turn: &Turn, push_history_start: Timestamp) -> SavedTurn {
    let turn_state = turn.state();
    SavedTurn {
        key: key.0.into(),
        sample_span_id: turn_state.sample_span_id.0.into(),
        state_flags: combine_flags([
            (turn_bit::IS_CLOSED, !turn.is_open()),
            (
                turn_bit::MAY_LACK_SPANS,
                turn.may_lack_spans(push_history_start),
            ),
            (
                turn_bit::PREDATES_STATE,
                matches!(turn_state.phase, TurnPhase::Closed { started_at, .. } if started_at < push_history_start),
            ),
            (
                turn_bit::READ_DONE,
                turn_state.read_state == ReadState::Done,
            ),
            (
                turn_bit::READ_FAILED,
                turn_state.read_state == ReadState::Failed,
            ),
        ]),
        coverage: Some(turn_state.coverage.to_number()),
        first_trace: Some(turn_state.first_trace.to_number()),
    }
}

fn save_shape(shape: StoredShape) -> Option<SavedShape> {
    let StoredShape {
        root_span_id,
        has_cover_span: has_cover,
        has_unlisted_spans,
    } = shape;
    let root = root_span_id.map_or(0, |id| u64::from_be_bytes(id.0));
    (shape != StoredShape::default()).then_some(SavedShape {
        root_span_id: root,
        has_cover,
        has_unlisted_spans,
    })
}

fn save_attempt(attempt: &PushAttempt, clock: Clock) -> SavedAttempt {
    SavedAttempt {
        id: attempt.id.0.into(),
        finished_at: clock.to_timestamp(attempt.finished_at).0,
        span_count: attempt.span_count,
        http_status: attempt.status.into(),
        reason: attempt.reason.to_number(),
        outcome: attempt.outcome.to_number(),
        cause: attempt.continuation_cause.map(Numbered::to_number),
    }
}

pub(super) fn save_tombstone(id: TraceId, tombstone: &Tombstone, clock: Clock) -> SavedTombstone {
    let pack_span_ids = |ids: &[SpanId]| pack_ids(ids.iter().copied());
    let cause = match tombstone.own_id_state {
        OwnIdState::PossiblyUsed(cause) | OwnIdState::Closed(cause) => Some(cause.to_number()),
        OwnIdState::Unused | OwnIdState::Used => None,
    };
    SavedTombstone {
        id: id.0.into(),
        own_id_spans: pack_span_ids(tombstone.own_id_spans.as_slice()),
        continuation_spans: pack_span_ids(tombstone.continuation_spans.as_slice()),
        unended_spans: pack_span_ids(tombstone.unended_spans.as_slice()),
        edge_spans: tombstone
            .edge_spans
            .iter()
            .map(|edge| edge.to_vec())
            .collect(),
        edge_rules_fingerprint: tombstone.edge_rules_fingerprint.0,
        was_complete: tombstone.was_complete,
        is_generated_id: tombstone.is_generated_id,
        has_gaps: cause.is_some(),
        cause,
        is_possibly_used: matches!(tombstone.own_id_state, OwnIdState::PossiblyUsed(_)),
        uncertain_turns: tombstone
            .uncertain_turns
            .iter()
            .flat_map(|turn| turn.0)
            .collect(),
        is_used: tombstone.own_id_state == OwnIdState::Used,
        late_write_deadline: clock.to_timestamp(tombstone.late_write_deadline).0,
        session_keys: tombstone
            .sessions
            .as_slice()
            .iter()
            .flat_map(|session| session.0.to_le_bytes())
            .collect(),
        last_arrival_at: clock.to_timestamp(tombstone.last_arrival_at).0,
        shape: save_shape(tombstone.shape),
    }
}
