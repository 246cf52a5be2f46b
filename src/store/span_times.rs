//! The times of a trace's spans, as evidence of when the trace began.
//!
//! Producers write wrong times: in another unit, unset, reversed, or from a skewed clock. A wrong
//! time must not cost a turn its id, and must not make an old trace look new.

use std::collections::BTreeMap;

use super::spans::{Spans, StoredSpan};
use super::turn::{Turn, TurnPhase};
use crate::ids::{Map, SpanId, TurnKey};
use crate::otlp::span::{InteractionMarker, Role, SpanHeader};
use crate::time::{NANOS_PER_MILLI, Timestamp};

/// The start of the year 2100.
const MAX_VALID_TIME: Timestamp = Timestamp(4_102_444_800_000);
/// Bounds the search for a span's ancestors, whose parent ids may form a cycle.
const MAX_ANCESTOR_COUNT: usize = 64;

/// A minimum over no spans is `Timestamp::MAX`.
pub struct SpanTimes {
    /// When the filter generated the trace id. `None` for a caller's id.
    pub id_generated_at: Option<Timestamp>,
    /// The minimum over the turns' spans that have valid times.
    pub first_turn_start: Timestamp,
    pub first_turn_end: Timestamp,
    /// The maximum over the turns' spans. Zero if the root of every turn has valid times.
    pub last_step_end: Timestamp,
    /// The minimum over the spans that are in no turn. It omits the descendants of a turn's span
    /// that seem to predate the push history, since they began after their turn.
    pub first_other_start: Timestamp,
    /// The minimum over the spans' start times, read as nanoseconds whether or not that is valid.
    first_raw_start: Timestamp,
    /// Whether a span that is in no turn has no parent, or is an edge span.
    pub has_root: bool,
    /// Whether an answer precedes every pause, so that the turn paused before its first held span.
    pub was_resumed: bool,
}

impl SpanTimes {
    pub fn new(spans: &Spans, turns: &Map<TurnKey, Turn>, push_history_start: Timestamp) -> Self {
        let mut span_times = Self {
            id_generated_at: None,
            first_turn_start: Timestamp::MAX,
            first_turn_end: Timestamp::MAX,
            last_step_end: Timestamp::ZERO,
            first_other_start: Timestamp::MAX,
            first_raw_start: Timestamp::MAX,
            has_root: false,
            was_resumed: false,
        };
        let mut needs_turn_spans = false;
        for turn in turns.values() {
            if let TurnPhase::Closed {
                started_at,
                ended_at,
            } = turn.state().phase
            {
                span_times.first_turn_start = span_times.first_turn_start.min(started_at);
                span_times.first_turn_end = span_times.first_turn_end.min(ended_at);
            } else {
                needs_turn_spans = true;
            }
        }
        let mut first_marker = (u64::MAX, InteractionMarker::Paused);
        let mut parent_cache = BTreeMap::new();
        for (id, span) in spans
            .iter()
            .filter(|(_, span)| needs_turn_spans || !span.role.is_in_turn())
        {
            let header = span.parse_header();
            let raw_start_time = match header.start_nanos {
                0 => Timestamp::MAX,
                start_nanos => Timestamp(start_nanos / NANOS_PER_MILLI),
            };
            span_times.first_raw_start = span_times.first_raw_start.min(raw_start_time);
            if !span.role.is_in_turn() {
                let start_time = parse_time(header.start_nanos).unwrap_or(raw_start_time);
                if start_time >= push_history_start
                    || turns.is_empty()
                    || !descends_from_turn(id, spans, &mut parent_cache)
                {
                    span_times.first_other_start = span_times.first_other_start.min(start_time);
                }
                span_times.has_root |= span.role == Role::Edge || header.parent_id.is_none();
                if span.role == Role::Edge && header.parent_id.is_none() {
                    span_times.id_generated_at = Some(start_time);
                }
            } else {
                let start_time = parse_time(header.start_nanos).unwrap_or(Timestamp::MAX);
                span_times.first_turn_start = span_times.first_turn_start.min(start_time);
                span_times.last_step_end = span_times
                    .last_step_end
                    .max(parse_end_time(&header).unwrap_or(Timestamp::ZERO));
                if let Some(marker) = InteractionMarker::from_span_name(header.name) {
                    first_marker = first_marker.min((header.start_nanos, marker));
                }
            }
        }
        span_times.was_resumed = first_marker.1 == InteractionMarker::Answered;
        span_times
    }

    /// Whether wrong times leave the trace's age unknown, so that it must count as older than
    /// `push_history_start`.
    pub fn is_age_unknown(&self, has_turns: bool, push_history_start: Timestamp) -> bool {
        if has_turns {
            self.first_turn_start == Timestamp::MAX && self.first_raw_start < push_history_start
        } else {
            // These may be late spans of a delivered turn.
            !self.has_root && !(push_history_start..MAX_VALID_TIME).contains(&self.first_raw_start)
        }
    }
}

/// The phase that `span` proves its turn to have reached.
pub fn read_turn_phase(span: &StoredSpan) -> TurnPhase {
    if span.role != Role::TurnRoot {
        return TurnPhase::Open;
    }
    let header = span.parse_header();
    match (parse_time(header.start_nanos), parse_end_time(&header)) {
        (Some(started_at), Some(ended_at)) if started_at <= ended_at => TurnPhase::Closed {
            started_at,
            ended_at,
        },
        _ => TurnPhase::ClosedWithInvalidTimes,
    }
}

/// `parent_cache` keeps the work linear when a large span has many descendants.
fn descends_from_turn(
    id: SpanId,
    spans: &Spans,
    parent_cache: &mut BTreeMap<SpanId, Option<SpanId>>,
) -> bool {
    let get_parent = |id: &SpanId| {
        *parent_cache
            .entry(*id)
            .or_insert_with(|| spans.get(*id)?.parse_header().parent_id)
    };
    std::iter::successors(Some(id), get_parent)
        .take(MAX_ANCESTOR_COUNT)
        .any(|ancestor_id| {
            spans
                .get(ancestor_id)
                .is_some_and(|span| span.role.is_in_turn())
        })
}

/// `Timestamp::MAX` for a span that has not ended.
fn parse_end_time(header: &SpanHeader<'_>) -> Option<Timestamp> {
    match header.end_nanos {
        0 => Some(Timestamp::MAX),
        raw_end_time => parse_time(raw_end_time),
    }
}

/// Infers the unit of `raw_time` from its digit count. `None` if no unit gives a time from 2001 to
/// `MAX_VALID_TIME`.
fn parse_time(raw_time: u64) -> Option<Timestamp> {
    let millis = match raw_time.checked_ilog10()? {
        // Rounds up, so that truncation to seconds cannot move a span to before the push history.
        9 => raw_time * 1000 + 999,
        12 => raw_time,
        15 => raw_time / 1000,
        18 => raw_time / NANOS_PER_MILLI,
        _ => return None,
    };
    Some(Timestamp(millis)).filter(|time| *time < MAX_VALID_TIME)
}
