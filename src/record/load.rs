//! Converts one trace or tombstone from its stored form.

use std::ops::BitOr;
use std::rc::Rc;

use super::wire::{
    Numbered, SavedAttempt, SavedPush, SavedShape, SavedSpan, SavedTombstone, SavedTrace,
    SavedTurn, TraceRecord, span_bit, trace_bit, turn_bit, unpack_ids,
};
use crate::ids::{Id, Map, SessionKey, Shard, SpanId, TraceId, TurnKey, create_seeded_map};
use crate::otlp::span::{Role, SpanKey, is_edge_scope};
use crate::redaction::RulesFingerprint;
use crate::store::TraceStore;
use crate::store::history::History;
use crate::store::id_selection::{ContinuationCause, OwnIdState};
use crate::store::origins::Origin;
use crate::store::provenance::Provenance;
use crate::store::push::{
    Part, PartState, Push, PushAttempt, PushLog, PushOutcome, PushReason, StoredShape,
};
use crate::store::span_times::read_turn_phase;
use crate::store::spans::{Membership, Placement, Spans, StoredSpan};
use crate::store::timing::PushTiming;
use crate::store::tombstones::{SpanIds, Tombstone};
use crate::store::trace::Trace;
use crate::store::turn::{Coverage, FirstTrace, ReadState, Turn, TurnPhase, TurnState};
use crate::time::{Clock, Instant, MINUTE, Timestamp};

pub(super) fn load_span(
    saved_span: SavedSpan,
    origins: &[Rc<Origin>],
) -> Option<(SpanKey, StoredSpan)> {
    let resource = origins.get(saved_span.resource_index as usize)?.clone();
    let scope = origins.get(saved_span.scope_index as usize)?.clone();
    let (key, _) = SpanKey::parse(&saved_span.bytes, is_edge_scope(&scope.bytes), None).ok()?;

    Some((
        key,
        StoredSpan {
            bytes: saved_span.bytes.into(),
            resource,
            scope,
            role: key.role,
            placement: load_placement(saved_span.flags, key.role),
        },
    ))
}

/// A placeholder for the id of a span that failed validation. No valid span has it, so it is never
/// held.
const UNKNOWN_SPAN_ID: SpanId = Id([0; 8]);

/// Takes the record's `kept_spans` from `earlier_spans`. Another replica's clock may be ahead, so
/// each time is clamped to the latest value that it could have here.
pub(super) fn load_trace(
    record: TraceRecord,
    mut earlier_spans: Spans,
    origins: &[Rc<Origin>],
    store: &TraceStore,
    now: Instant,
) -> Option<Trace> {
    let mut saved_trace = record.trace;
    let id = Id::from_bytes(&saved_trace.id)?;
    let clock = store.clock();
    let mut spans = Spans::new(store.seed());
    // Includes the lost spans: those that failed validation, and those that no earlier record had.
    let mut span_flags: Vec<_> = unpack_ids(&record.kept_span_ids)
        .zip(record.kept_span_flags)
        .collect();
    for &(span_id, flags) in &span_flags {
        if let Some(span) = earlier_spans.swap_remove(span_id) {
            spans.insert(
                span_id,
                StoredSpan {
                    placement: load_placement(flags, span.role),
                    ..span
                },
            );
        }
    }
    for saved_span in std::mem::take(&mut saved_trace.spans) {
        let flags = saved_span.flags;
        let loaded_span = load_span(saved_span, origins);
        span_flags.push((
            loaded_span
                .as_ref()
                .map_or(UNKNOWN_SPAN_ID, |(key, _)| key.id),
            flags,
        ));
        if let Some((key, span)) = loaded_span {
            spans.insert(key.id, span);
        }
    }
    let lost_flags = span_flags
        .iter()
        .filter(|(id, _)| !spans.contains(*id))
        .map(|(_, flags)| *flags)
        .reduce(BitOr::bitor);
    let mut turns: Map<_, _> = create_seeded_map(store.seed());
    turns.extend(saved_trace.turns.iter().filter_map(load_turn));
    // A root gives its turn's times. Any span can replace a lost one as its turn's sample.
    for (span_id, span) in spans
        .iter()
        .filter(|(_, span)| span.role == Role::TurnRoot || lost_flags.is_some())
    {
        if let Some(turn) = span.parse_turn_key().and_then(|key| turns.get_mut(&key)) {
            turn.on_span(span_id, read_turn_phase(span));
        }
    }

    let has_flag = |bit| saved_trace.state_flags & bit != 0;
    let timing = PushTiming {
        is_dirty: has_flag(trace_bit::IS_DIRTY) || spans.totals().undelivered_count > 0,
        last_arrival_at: clock
            .to_instant(Timestamp(saved_trace.last_arrival_at))
            .min(now),
        finished_since: saved_trace
            .finished_since
            .map(|timestamp| clock.to_instant(Timestamp(timestamp)).min(now)),
        in_flight_since: None,
        forced_reason: saved_trace.forced_reason.and_then(PushReason::from_number),
        earliest_push_at: clock
            .to_instant(Timestamp(saved_trace.not_before))
            .min(now + MINUTE),
    };
    let local_history_start = store
        .watermarks()
        .get_push_history_start(Shard::from_id(&id.0));
    let provenance = Provenance {
        push_history_start: saved_trace
            .push_history_start
            .map(Timestamp)
            .unwrap_or_else(|| {
                infer_push_history_start(&saved_trace, &turns).min(local_history_start)
            })
            .min(clock.to_timestamp(now)),
        journal_gap_end: Timestamp(saved_trace.journal_gap_end).min(clock.to_timestamp(now)),
        has_turn_moved: has_flag(trace_bit::TURN_MOVED),
    };
    let push_log = load_pushes(
        id,
        &saved_trace,
        record.push.as_ref(),
        &span_flags,
        clock,
        now,
    );
    let mut tombstone = saved_trace
        .tombstone
        .map(|tombstone| load_tombstone(tombstone, clock, now));
    if let Some(tombstone) = &mut tombstone
        && tombstone.own_id_state == OwnIdState::Unused
        && !saved_trace.continuation_id.is_empty()
        && saved_trace.push_history_start.is_none()
    {
        // The only other reason that version 0.1.0 had for a continuation was a read that failed.
        tombstone.own_id_state = OwnIdState::PossiblyUsed(ContinuationCause::MaybeSentOpen);
        tombstone.uncertain_turns = turns.keys().copied().collect();
    }
    let mut trace = Trace::new(
        History::new(id, spans, push_log, tombstone),
        turns,
        timing,
        provenance,
    );
    if let Some(flags) = lost_flags {
        trace.on_spans_lost(flags & span_bit::IS_UNDELIVERED != 0);
    }
    let push = record
        .push
        .filter(|push| push.is_in_flight)
        .and_then(|push| load_push(push, clock, now));
    trace
        .history_mut()
        .restore_push_state(push, saved_trace.is_outdated);
    Some(trace)
}

/// Version 0.1.0 did not store `push_history_start`, but did flag the closed turns that began
/// before it.
fn infer_push_history_start(saved_trace: &SavedTrace, turns: &Map<TurnKey, Turn>) -> Timestamp {
    let is_within_history = saved_trace
        .turns
        .iter()
        .all(|turn| turn.state_flags & turn_bit::PREDATES_STATE == 0);
    let start_times = turns.values().filter_map(|turn| match turn.state().phase {
        TurnPhase::Closed { started_at, .. } if is_within_history => Some(started_at),
        _ => None,
    });
    // The caller's span starts shortly before its turn.
    start_times
        .min()
        .map_or(Timestamp::MAX, |started_at| started_at - MINUTE)
}

fn load_placement(flags: u32, role: Role) -> Placement {
    let has_flag = |bit| flags & bit != 0;
    Placement {
        open_part: match (
            has_flag(span_bit::OPEN_PART),
            has_flag(span_bit::EXCLUDED_FROM_OPEN_PART),
        ) {
            (true, _) => Membership::Member,
            (_, true) => Membership::Excluded,
            _ => Membership::Candidate,
        },
        is_in_closed_part: has_flag(span_bit::CLOSED_PART) && !has_flag(span_bit::RETRY_PART),
        // An edge span causes no push by itself, so it would stay undelivered.
        is_undelivered: has_flag(span_bit::IS_UNDELIVERED) && role != Role::Edge,
    }
}

/// Converts the format's fields to parts. A snapshot has a closed part in `retry_id`, and the
/// journal in `saved_push`.
fn load_pushes(
    own_id: TraceId,
    saved_trace: &SavedTrace,
    saved_push: Option<&SavedPush>,
    span_flags: &[(SpanId, u32)],
    clock: Clock,
    now: Instant,
) -> PushLog {
    let attempts = saved_trace.attempts.iter().skip(
        saved_trace
            .attempts
            .len()
            .saturating_sub(PushLog::MAX_ATTEMPTS),
    );
    let attempts: Vec<_> = attempts
        .filter_map(|attempt| load_attempt(attempt, clock))
        .collect();
    let iter_ids_with_flags = |mask: u32| {
        span_flags
            .iter()
            .filter(move |(_, flags)| flags & mask == mask)
            .map(|(id, _)| *id)
    };
    let is_unconfirmed = saved_trace.state_flags & trace_bit::MUST_REPEAT != 0
        || iter_ids_with_flags(span_bit::OPEN_PART | span_bit::IS_UNDELIVERED)
            .next()
            .is_some();
    let open_part = Part {
        span_ids: iter_ids_with_flags(span_bit::OPEN_PART).collect(),
        state: if is_unconfirmed {
            PartState::Unconfirmed
        } else {
            PartState::Current
        },
        bytes_sent: saved_trace.bytes_sent.try_into().unwrap_or(usize::MAX),
        repeat_at: saved_trace
            .repeat_at
            .map(|timestamp| clock.to_instant(Timestamp(timestamp)).min(now + MINUTE)),
        ..Part::new(
            Id::from_bytes(&saved_trace.continuation_id).unwrap_or(own_id),
            true,
            None,
        )
    };
    let (closed_part_id, span_ids) = match saved_push.filter(|push| !push.is_in_flight) {
        Some(push) => (&push.id, unpack_ids(&push.span_ids).collect()),
        None => (
            &saved_trace.retry_id,
            iter_ids_with_flags(span_bit::RETRY_PART).collect(),
        ),
    };
    let closed_part = Id::from_bytes(closed_part_id).map(|id| Part {
        span_ids,
        state: PartState::Unconfirmed,
        ..Part::new(
            id,
            false,
            attempts
                .last()
                .and_then(|attempt| attempt.continuation_cause),
        )
    });
    PushLog {
        parts: closed_part
            .into_iter()
            .chain([open_part])
            .filter(|part| !part.span_ids.is_empty())
            .collect(),
        in_flight_push: None,
        late_write_deadline: clock
            .to_instant(Timestamp(saved_trace.late_write_deadline))
            .min(now + MINUTE),
        was_delivered: saved_trace.state_flags & trace_bit::WAS_DELIVERED != 0,
        shape: load_shape(saved_trace.shape),
        attempts,
    }
}

fn load_push(saved_push: SavedPush, clock: Clock, now: Instant) -> Option<Push> {
    Some(Push {
        id: Id::from_bytes(&saved_push.id)?,
        is_part_open: !saved_push.is_part_closed,
        reason: PushReason::from_number(saved_push.reason).unwrap_or(PushReason::Late),
        continuation_cause: saved_push.cause.and_then(ContinuationCause::from_number),
        started_at: clock.to_instant(Timestamp(saved_push.started_at)).min(now),
        span_ids: unpack_ids(&saved_push.span_ids).collect(),
        excluded_span_ids: Vec::new(),
        size_bytes: 0,
        shape: StoredShape::default(),
        is_changed: saved_push.is_changed,
        is_last: false,
    })
}

pub(super) fn load_tombstone(
    saved_tombstone: SavedTombstone,
    clock: Clock,
    now: Instant,
) -> Tombstone {
    let unpack_span_ids = |packed_bytes: &[u8]| {
        let mut ids = SpanIds::default();
        ids.add_ids(unpack_ids(packed_bytes));
        ids
    };
    let cause = saved_tombstone
        .cause
        .and_then(ContinuationCause::from_number)
        .unwrap_or(ContinuationCause::Forgotten);
    let mut tombstone = Tombstone {
        own_id_state: match saved_tombstone {
            SavedTombstone {
                has_gaps: true,
                is_possibly_used: true,
                ..
            } => OwnIdState::PossiblyUsed(cause),
            SavedTombstone { has_gaps: true, .. } => OwnIdState::Closed(cause),
            _ if saved_tombstone.is_used || !saved_tombstone.own_id_spans.is_empty() => {
                OwnIdState::Used
            }
            _ => OwnIdState::Unused,
        },
        uncertain_turns: saved_tombstone
            .uncertain_turns
            .as_chunks()
            .0
            .iter()
            .copied()
            .map(TurnKey)
            .collect(),
        own_id_spans: unpack_span_ids(&saved_tombstone.own_id_spans),
        continuation_spans: unpack_span_ids(&saved_tombstone.continuation_spans),
        unended_spans: unpack_span_ids(&saved_tombstone.unended_spans),
        edge_spans: Box::default(),
        edge_rules_fingerprint: RulesFingerprint::default(),
        was_complete: saved_tombstone.was_complete,
        is_generated_id: saved_tombstone.is_generated_id,
        late_write_deadline: clock
            .to_instant(Timestamp(saved_tombstone.late_write_deadline))
            .min(now + MINUTE),
        shape: load_shape(saved_tombstone.shape),
        sessions: Default::default(),
        last_arrival_at: clock
            .to_instant(Timestamp(saved_tombstone.last_arrival_at))
            .min(now),
    };
    tombstone.sessions.add_sessions(
        saved_tombstone
            .session_keys
            .as_chunks()
            .0
            .iter()
            .map(|key| SessionKey(u64::from_le_bytes(*key))),
    );
    tombstone.add_edges(
        saved_tombstone
            .edge_spans
            .into_iter()
            .filter(|edge_span| !edge_span.is_empty())
            .map(|edge_span| {
                (
                    edge_span.into(),
                    RulesFingerprint(saved_tombstone.edge_rules_fingerprint),
                )
            }),
    );
    tombstone
}

/// The times of a closed turn come from its `invoke_agent` span, once that is loaded.
pub(super) fn load_turn(saved_turn: &SavedTurn) -> Option<(TurnKey, Turn)> {
    let has_flag = |bit| saved_turn.state_flags & bit != 0;
    let was_verified = !has_flag(turn_bit::MAY_LACK_SPANS)
        && has_flag(turn_bit::READ_DONE | turn_bit::PREDATES_STATE);
    let (coverage, first_trace) = match (has_flag(turn_bit::MAY_LACK_SPANS), was_verified) {
        (true, _) => (Coverage::Suspect, FirstTrace::Unknown),
        (_, true) => (Coverage::Verified, FirstTrace::Current),
        _ => (Coverage::Unchecked, FirstTrace::Unknown),
    };
    let turn_state = TurnState {
        sample_span_id: Id::from_bytes(&saved_turn.sample_span_id)?,
        phase: if has_flag(turn_bit::IS_CLOSED) {
            TurnPhase::ClosedEarlier
        } else {
            TurnPhase::Open
        },
        coverage: saved_turn
            .coverage
            .and_then(Coverage::from_number)
            .unwrap_or(coverage),
        read_state: match (
            has_flag(turn_bit::READ_DONE),
            has_flag(turn_bit::READ_FAILED),
        ) {
            (true, _) => ReadState::Done,
            (_, true) => ReadState::Failed,
            _ => ReadState::Unread,
        },
        first_trace: saved_turn
            .first_trace
            .and_then(FirstTrace::from_number)
            .unwrap_or(first_trace),
    };
    Some((
        TurnKey(saved_turn.key.as_slice().try_into().ok()?),
        Turn::from_state(turn_state),
    ))
}

fn load_shape(saved_shape: Option<SavedShape>) -> StoredShape {
    let SavedShape {
        root_span_id,
        has_cover,
        has_unlisted_spans,
    } = saved_shape.unwrap_or_default();
    StoredShape {
        root_span_id: Id::from_bytes(&root_span_id.to_be_bytes()),
        has_cover_span: has_cover,
        has_unlisted_spans,
    }
}

fn load_attempt(saved_attempt: &SavedAttempt, clock: Clock) -> Option<PushAttempt> {
    Some(PushAttempt {
        id: Id::from_bytes(&saved_attempt.id)?,
        finished_at: clock.to_instant(Timestamp(saved_attempt.finished_at)),
        span_count: saved_attempt.span_count,
        status: saved_attempt.http_status as u16,
        reason: PushReason::from_number(saved_attempt.reason)?,
        continuation_cause: saved_attempt.cause.and_then(ContinuationCause::from_number),
        outcome: PushOutcome::from_number(saved_attempt.outcome)?,
    })
}
