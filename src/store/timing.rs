//! When a trace is due to be sent, and why.

use super::provenance::SpanSource;
use super::push::PushReason;
use crate::config::Assemble;
use crate::time::Instant;

#[derive(Clone, Copy, Debug, Default)]
pub struct PushTiming {
    /// Whether the trace may have unsent changes.
    pub is_dirty: bool,
    pub last_arrival_at: Instant,
    /// Arrival time of the oldest unsent turn root, or span of a trace that awaits no turn. Starts
    /// the overdue timer.
    pub finished_since: Option<Instant>,
    /// The value of `finished_since` at the start of the push in flight. A failure restores it.
    pub in_flight_since: Option<Instant>,
    /// Set when the trace is due at once, whether or not it is complete or settled.
    pub forced_reason: Option<PushReason>,
    pub earliest_push_at: Instant,
}

impl PushTiming {
    /// The reason and time of the next push, if no more spans arrive. `None` unless `is_dirty`.
    pub fn compute_due_time(
        &self,
        is_complete: bool,
        was_delivered: bool,
        assemble_settings: &Assemble,
    ) -> Option<(PushReason, Instant)> {
        let inactivity_deadline = match self.forced_reason {
            _ if !self.is_dirty => return None,
            Some(reason) => (reason, Instant::ZERO),
            None if !is_complete => (
                PushReason::Idle,
                self.last_arrival_at + assemble_settings.idle.0,
            ),
            None if was_delivered => (
                PushReason::Late,
                self.last_arrival_at + assemble_settings.settle.0,
            ),
            None => (
                PushReason::Complete,
                self.last_arrival_at + assemble_settings.settle.0,
            ),
        };
        // 90% of `idle`, so that the ingest stores the push before `idle` has passed.
        let overdue_at = self.finished_since.map(|finished_at| {
            finished_at
                + assemble_settings
                    .settle
                    .0
                    .max(assemble_settings.idle.0 / 10 * 9)
        });
        Some(
            overdue_at
                .filter(|due_at| *due_at < inactivity_deadline.1)
                .map_or(inactivity_deadline, |due_at| (PushReason::Overdue, due_at)),
        )
    }

    /// Only an export restarts `settle` and `idle`.
    pub fn on_span_added(&mut self, span_source: SpanSource, is_finished: bool, now: Instant) {
        self.is_dirty = true;
        if matches!(span_source, SpanSource::Export { .. }) {
            self.last_arrival_at = now;
        }
        if is_finished {
            self.finished_since.get_or_insert(now);
        }
    }

    pub fn force_push(&mut self, reason: PushReason) {
        self.is_dirty = true;
        if self.forced_reason != Some(PushReason::Flush) {
            self.forced_reason = Some(reason);
        }
    }

    /// Call also when the planner finds nothing to send. An overdue push omits open turns, so the
    /// trace stays dirty.
    pub fn on_push_started(&mut self, reason: PushReason) {
        self.is_dirty = reason == PushReason::Overdue;
        self.in_flight_since = self.finished_since.take();
    }

    /// `is_done` is false if the push failed, or if another push must follow it.
    pub fn on_push_result(&mut self, is_done: bool, earliest_push_at: Instant) {
        let in_flight_since = self.in_flight_since.take();
        self.earliest_push_at = earliest_push_at;
        if !is_done {
            self.is_dirty = true;
            self.finished_since = in_flight_since.or(self.finished_since);
        } else if self.is_dirty {
            // Spans that arrived while the push was in flight get the usual delay.
            self.forced_reason = None;
        }
    }

    pub fn merge_from(&mut self, other: Self) {
        self.is_dirty = true;
        self.last_arrival_at = self.last_arrival_at.max(other.last_arrival_at);
        self.finished_since = self
            .finished_since
            .into_iter()
            .chain(other.finished_since)
            .min();
        self.forced_reason = self.forced_reason.or(other.forced_reason);
        self.earliest_push_at = self.earliest_push_at.max(other.earliest_push_at);
    }
}
