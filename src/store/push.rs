//! The parts of a trace, and their pushes.
//!
//! A **part** is one trace id at the ingest, with the spans that were sent under it. Every push
//! sends one part whole. At most one part of a trace is open: it takes further spans. A closed part
//! keeps the spans of its first push. Under `WriteMode::Merge` every part has the trace's own id.

use serde::Serialize;

use super::id_selection::ContinuationCause;
use crate::ids::{SpanId, TraceId};
use crate::time::{Instant, MINUTE, Millis};

/// The ingest is assumed to store an unanswered push within this time of its start, or never.
const LATE_WRITE_WINDOW: Millis = MINUTE;

/// Why a trace is sent.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum PushReason {
    Complete,
    Late,
    Idle,
    Pressure,
    Flush,
    Backfill,
    /// Spans keep arriving, and a finished turn has waited for 90% of `assemble.idle`.
    Overdue,
    /// An older, smaller push may have been stored after the last one.
    Repeat,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum PushOutcome {
    Delivered,
    /// The push will be retried.
    Failed,
    Refused,
    Expired,
}

/// The input to shaping from a trace's earlier pushes. The tombstone keeps it after the spans are
/// released.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct StoredShape {
    /// The root of the last push under the own id that had one.
    pub root_span_id: Option<SpanId>,
    /// Whether any push had a cover span.
    pub has_cover_span: bool,
    /// Whether a push under the own id was merged with spans whose ids this store has no record of.
    pub has_unlisted_spans: bool,
}

impl StoredShape {
    /// The `root_span_id` of `self` takes precedence.
    pub fn merge_with(self, other: Self) -> Self {
        Self {
            root_span_id: self.root_span_id.or(other.root_span_id),
            has_cover_span: self.has_cover_span || other.has_cover_span,
            has_unlisted_spans: self.has_unlisted_spans || other.has_unlisted_spans,
        }
    }
}

/// One push of the part that `id` and `is_part_open` identify.
#[derive(Clone, Debug)]
pub struct Push {
    pub id: TraceId,
    pub is_part_open: bool,
    pub reason: PushReason,
    /// Why `id` is not the trace's own.
    pub continuation_cause: Option<ContinuationCause>,
    pub started_at: Instant,
    pub span_ids: Vec<SpanId>,
    /// Spans that the planner could not fit in the open part.
    pub excluded_span_ids: Vec<SpanId>,
    pub size_bytes: usize,
    pub shape: StoredShape,
    /// Whether it differs from the previous push of its part.
    pub is_changed: bool,
    /// Whether its delivery leaves nothing more to send for `reason`.
    pub is_last: bool,
}

#[derive(Clone, Copy, Debug)]
pub struct PushResult {
    pub outcome: PushOutcome,
    /// The HTTP status, or 0 if there was no response.
    pub status: u32,
    /// The earliest time for the trace's next push.
    pub earliest_push_at: Instant,
    /// The response reported every span as rejected.
    pub is_fully_rejected: bool,
}

impl PushResult {
    pub const NO_RESPONSE: Self = Self {
        outcome: PushOutcome::Failed,
        status: 0,
        earliest_push_at: Instant::ZERO,
        is_fully_rejected: false,
    };
    /// For a push that was planned and never sent. 499 is the conventional status for a request
    /// that its client closed.
    pub const CANCELLED_PUSH: Self = Self {
        status: 499,
        ..Self::NO_RESPONSE
    };

    /// Only a rejection of every span, or a client error other than a timeout, proves that nothing
    /// was stored.
    pub fn may_be_stored(self) -> bool {
        !self.is_fully_rejected && (!(400..500).contains(&self.status) || self.status == 408)
    }
}

#[derive(Clone, Copy, Debug)]
pub struct PushAttempt {
    pub id: TraceId,
    pub finished_at: Instant,
    pub span_count: u32,
    pub status: u16,
    pub reason: PushReason,
    pub continuation_cause: Option<ContinuationCause>,
    pub outcome: PushOutcome,
}

/// How the ingest's copy of a part compares with the held spans. Later variants take precedence.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum PartState {
    Current,
    /// The last push failed.
    Unconfirmed,
    /// A span has changed, or another replica has pushed under the same id.
    Outdated,
}

#[derive(Clone, Debug)]
pub struct Part {
    pub id: TraceId,
    pub is_open: bool,
    /// Why `id` is not the trace's own.
    pub continuation_cause: Option<ContinuationCause>,
    /// The spans that the ingest may have under `id`. Empty during the part's first push.
    pub span_ids: Vec<SpanId>,
    pub state: PartState,
    /// The total size of its delivered pushes.
    pub bytes_sent: usize,
    /// When to push it again, because an older push that timed out can overwrite the last one until
    /// then.
    pub repeat_at: Option<Instant>,
}

impl Part {
    pub fn new(id: TraceId, is_open: bool, continuation_cause: Option<ContinuationCause>) -> Self {
        Self {
            id,
            is_open,
            continuation_cause,
            span_ids: Vec::new(),
            state: PartState::Current,
            bytes_sent: 0,
            repeat_at: None,
        }
    }

    /// The one rule for pushing a part again when it has no new span.
    pub fn needs_push(&self, now: Instant) -> bool {
        self.state != PartState::Current || self.repeat_at.is_some_and(|repeat_at| repeat_at <= now)
    }

    fn on_push_result(&mut self, push: &Push, result: PushResult) {
        if result.outcome == PushOutcome::Failed {
            let is_outdated = push.is_changed && !result.may_be_stored();
            self.state = self.state.max(if is_outdated {
                PartState::Outdated
            } else {
                PartState::Unconfirmed
            });
        } else {
            self.repeat_at
                .take_if(|repeat_at| *repeat_at <= push.started_at);
        }
        if result.may_be_stored() {
            self.span_ids.clone_from(&push.span_ids);
        }
        if result.outcome == PushOutcome::Delivered {
            self.bytes_sent = self.bytes_sent.saturating_add(push.size_bytes);
        }
    }
}

#[derive(Clone, Debug, Default)]
pub struct PushLog {
    /// The parts that may be pushed again. Any other part is recorded only in its spans' placements
    /// or the tombstone.
    pub parts: Vec<Part>,
    pub in_flight_push: Option<Box<Push>>,
    /// Until this time, the ingest may still store a push of an open part that failed.
    pub late_write_deadline: Instant,
    pub was_delivered: bool,
    /// Merged from every push that was started, whatever its outcome.
    pub shape: StoredShape,
    pub attempts: Vec<PushAttempt>,
}

impl PushLog {
    /// The maximum length of `attempts`, which the status shows.
    pub const MAX_ATTEMPTS: usize = 6;

    pub fn is_in_flight(&self) -> bool {
        self.in_flight_push.is_some()
    }

    pub fn open_part(&self) -> Option<&Part> {
        self.parts.iter().find(|part| part.is_open)
    }

    /// Whether the last attempt was refused or expired, which drops its undelivered spans.
    pub fn was_last_push_dropped(&self) -> bool {
        let outcome = self.attempts.last().map(|attempt| attempt.outcome);
        matches!(outcome, Some(PushOutcome::Refused | PushOutcome::Expired))
    }

    /// Removes the first part for which `predicate` is true.
    pub fn take_part(&mut self, predicate: impl Fn(&Part) -> bool) -> Option<Part> {
        self.parts.extract_if(.., |part| predicate(part)).next()
    }

    /// Removes the part that `push` sends, or creates it for its first push.
    fn take_pushed_part(&mut self, push: &Push) -> Part {
        self.take_part(|part| part.id == push.id && part.is_open == push.is_part_open)
            .unwrap_or_else(|| Part::new(push.id, push.is_part_open, push.continuation_cause))
    }

    pub fn mark_parts_outdated(&mut self) {
        for part in &mut self.parts {
            part.state = PartState::Outdated;
        }
    }

    pub fn start_push(&mut self, push: Push) {
        let part = self.take_pushed_part(&push);
        self.parts.reserve_exact(1);
        self.parts.push(Part {
            state: PartState::Current,
            ..part
        });
        self.shape = push.shape.merge_with(self.shape);
        self.in_flight_push = Some(Box::new(push));
    }

    /// Returns the push that was in flight.
    pub fn finish_push(&mut self, result: PushResult, now: Instant) -> Option<Box<Push>> {
        let push = self.in_flight_push.take()?;
        if self.attempts.len() == Self::MAX_ATTEMPTS {
            self.attempts.remove(0);
        }
        self.attempts.reserve_exact(1);
        self.attempts.push(PushAttempt {
            id: push.id,
            finished_at: now,
            span_count: push.span_ids.len() as u32,
            status: result.status as u16,
            reason: push.reason,
            continuation_cause: push.continuation_cause,
            outcome: result.outcome,
        });
        self.was_delivered |= result.outcome == PushOutcome::Delivered;

        let mut part = self.take_pushed_part(&push);
        part.on_push_result(&push, result);
        // Every push of a closed part has the same spans, so the order in which the ingest stores
        // them is irrelevant.
        if part.is_open && result.may_be_stored() {
            if push.is_changed && push.started_at < self.late_write_deadline {
                part.repeat_at = Some(self.late_write_deadline);
            }
            if result.outcome != PushOutcome::Delivered {
                self.late_write_deadline = push.started_at + LATE_WRITE_WINDOW;
            }
        }
        if !part.span_ids.is_empty() && (part.is_open || part.needs_push(now)) {
            self.parts.push(part);
        }
        Some(push)
    }

    /// Merges another assembler's log of the same trace. `other` must have no open part.
    pub fn merge_from(&mut self, other: Self) {
        self.parts.extend(other.parts);
        self.late_write_deadline = self.late_write_deadline.max(other.late_write_deadline);
        self.was_delivered |= other.was_delivered;
        self.shape = self.shape.merge_with(other.shape);
        if self.attempts.is_empty() {
            self.attempts = other.attempts;
        }
    }
}
