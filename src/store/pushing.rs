//! Starts and finishes the pushes of ready traces.

use super::events::{DirtyLevel, StoreEvent};
use super::plan::{PlanOptions, Planner, PushPlan};
use super::push::{PushReason, PushResult};
use super::stage::Stage;
use super::stale_spans::{find_stale_spans, redact_stale_spans};
use super::trace_store::TraceStore;
use crate::glassray::trim::trim_span;
use crate::ids::{SpanId, TraceId};
use crate::metrics::MetricBuffer;
use crate::time::{Instant, Millis, SECOND};

/// The delay before a trace that waits for another replica is planned again.
const POSTPONE_DELAY: Millis = 2 * SECOND;
/// In search order. Rescheduling can move a trace from `ReadyAgain` to `Ready`.
const READY_STAGES: [Stage; 3] = [Stage::Ready, Stage::ReadyForResend, Stage::Ready];

#[derive(PartialEq, Eq)]
pub enum PushStart {
    /// The push has been appended to the request. End it with [`TraceStore::finish_push`].
    Started,
    /// No push started. The trace was changed instead, and `scanned_bytes` of it were redacted.
    Deferred { scanned_bytes: usize },
}

impl TraceStore {
    /// The trace to push next. Undelivered spans go before copies of delivered ones.
    pub fn find_next_ready_trace(&mut self, now: Instant) -> Option<(TraceId, PushReason)> {
        READY_STAGES
            .into_iter()
            .find_map(|stage| self.find_next_trace_in_stage(stage, now))
    }

    /// As [`Self::find_next_ready_trace`], but the trace that became ready last among those that
    /// match `predicate`.
    pub fn find_newest_ready_trace(
        &mut self,
        predicate: impl Fn(TraceId) -> bool,
        now: Instant,
    ) -> Option<(TraceId, PushReason)> {
        READY_STAGES.into_iter().find_map(|stage| {
            self.select_trace_in_stage(
                stage,
                |schedule| {
                    schedule
                        .iter_newest_first(stage)
                        .find(|(_, id)| predicate(*id))
                },
                now,
            )
        })
    }

    /// Takes the next step for a trace from [`Self::find_next_ready_trace`]. `request` is a
    /// protobuf request, and `metrics` counts redactions.
    pub fn start_push(
        &mut self,
        id: TraceId,
        reason: PushReason,
        options: PlanOptions,
        request: &mut Vec<u8>,
        metrics: &mut MetricBuffer,
        now: Instant,
    ) -> Option<PushStart> {
        let unused_id = id.generate_continuation_id(&mut self.rng);
        let trace = self.get(id)?;
        if let Some(stale_spans) = find_stale_spans(trace, self.rules_fingerprint()) {
            redact_stale_spans(self, id, &stale_spans, metrics, now);
            return Some(PushStart::Deferred {
                scanned_bytes: stale_spans.scan_bytes,
            });
        }
        match (Planner {
            trace,
            settings: self.settings(),
            reason,
            unused_id,
            options,
            now,
        })
        .plan_push(request)
        {
            PushPlan::Push(push) => {
                if reason == PushReason::Idle {
                    self.emit_event(StoreEvent::IdlePushStarted(id));
                }
                self.update_trace_durably(id, now, |trace| trace.start_push(push))?;
                return Some(PushStart::Started);
            }
            PushPlan::ReleaseFinishedTurns => self.release_finished_turns(id, now),
            PushPlan::AbandonId(part_id) => {
                self.update_trace_durably(id, now, |trace| trace.history_mut().abandon_id(part_id))?
            }
            PushPlan::TrimSpan(span_id) => {
                self.trim_span(id, span_id, options.compute_max_push_bytes(), now)
            }
            PushPlan::PostponePush => self.postpone_push(id, now),
            PushPlan::NoPush => {
                self.update_trace(id, now, |trace| trace.on_nothing_to_send(reason, now));
                self.reschedule_trace(id, now);
            }
        }
        Some(PushStart::Deferred { scanned_bytes: 0 })
    }

    pub fn postpone_push(&mut self, id: TraceId, now: Instant) {
        self.update_trace(id, now, |trace| {
            trace.postpone_push_until(now + POSTPONE_DELAY)
        });
    }

    pub fn finish_push(&mut self, id: TraceId, result: PushResult, now: Instant) {
        let settings = self.settings().clone();
        let event = self.update_trace_durably(id, now, |trace| {
            let completed_push = trace.on_push_result(result, &settings, now)?;

            Some(StoreEvent::PushFinished {
                trace: id,
                completed_push,
                result,
                delivery_delay: now.duration_since(trace.timing().last_arrival_at),
            })
        });
        if let Some(event) = event.flatten() {
            self.emit_event(event);
        }
        self.reschedule_trace(id, now);
    }

    /// Cuts a span to fit a push of `max_bytes`, or else drops it.
    pub fn trim_span(&mut self, id: TraceId, span_id: SpanId, max_bytes: usize, now: Instant) {
        let trimmed_span = self
            .get(id)
            .and_then(|trace| trim_span(&trace.history().spans().get(span_id)?.bytes, max_bytes));
        let is_trimmed = trimmed_span.is_some();
        let is_lost = self.update_trace(id, now, |trace| {
            trace
                .history_mut()
                .replace_span(span_id, trimmed_span.map(Vec::into_boxed_slice))
        });
        self.mark_dirty(id, DirtyLevel::WholeEntry);
        self.emit_event(StoreEvent::SpanTrimmed {
            trace: id,
            span: span_id,
            is_trimmed,
            is_lost: is_lost == Some(true),
        });
    }
}
