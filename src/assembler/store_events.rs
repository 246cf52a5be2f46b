//! Passes the store's events to the journal and to shard migration, and counts and logs them.

use super::state::Assembler;
use crate::admin::inspect;
use crate::ids::TraceId;
use crate::metrics::Counter;
use crate::store::history::CompletedPush;
use crate::store::{PushOutcome, PushReason, PushResult, StoreEvent};
use crate::time::{Instant, Millis};

impl Assembler {
    /// Call it after a change to the store, before the journal or the migration is used.
    pub(super) fn dispatch_store_events(&mut self, now: Instant) {
        for event in self.store.take_events() {
            self.journal.handle_store_event(&event);
            self.migration.handle_store_event(&event);
            self.report_store_event(event, now);
        }
        self.journal.set_backfill_state(self.backfill.saved_state());
    }

    fn report_store_event(&mut self, event: StoreEvent, now: Instant) {
        match event {
            StoreEvent::SpanAdded { .. }
            | StoreEvent::EntryChanged(..)
            | StoreEvent::ContentRemoved => {}
            StoreEvent::SpansReceived {
                accepted_count,
                duplicate_count,
                backfilled_count,
            } => {
                self.metrics
                    .add_to_counter(Counter::SpansAccepted, accepted_count);
                self.metrics
                    .add_to_counter(Counter::SpansDuplicate, duplicate_count);
                self.metrics
                    .add_to_counter(Counter::SpansBackfilled, backfilled_count);
            }
            StoreEvent::TraceReleased {
                undelivered_count,
                is_sampled_out,
            } => {
                self.metrics.increment_counter(Counter::TracesReleased);
                let counter = if is_sampled_out {
                    Counter::SpansDroppedSampled
                } else {
                    Counter::SpansDroppedNotAgent
                };
                self.metrics
                    .add_to_counter(counter, undelivered_count.into());
            }
            StoreEvent::PushFinished {
                trace: trace_id,
                completed_push,
                result,
                delivery_delay,
            } => match result.outcome {
                PushOutcome::Delivered => {
                    self.count_delivery(trace_id, &completed_push, delivery_delay)
                }
                PushOutcome::Refused | PushOutcome::Expired => {
                    self.report_dropped_spans(trace_id, completed_push.dropped_count, result, now)
                }
                PushOutcome::Failed => {}
            },
            StoreEvent::SpanTrimmed {
                trace: trace_id,
                span: span_id,
                is_trimmed: is_cut,
                is_lost,
            } => {
                self.metrics
                    .add_to_counter(Counter::SpansDroppedTooLarge, is_lost.into());
                if self.loss_log_throttle.try_acquire_token(now) {
                    log::warn!(
                        "wholetrace: span {span_id} of trace {trace_id} is too large for a request to \
                         the ingest by itself, so {}. Lower its producer's attribute length limit",
                        if is_cut {
                            "its binary data, or else its longest text, is cut"
                        } else {
                            "it is dropped"
                        }
                    );
                }
            }
            StoreEvent::ReadFailed {
                trace: trace_id,
                cause,
            } => {
                self.metrics.increment_counter(Counter::BackfillsFailed);
                let is_partial = self
                    .store
                    .get(trace_id)
                    .is_some_and(|trace| trace.is_awaiting_turn() || trace.may_lack_spans());
                if is_partial && self.loss_log_throttle.try_acquire_token(now) {
                    log::warn!(
                        "wholetrace: trace {trace_id} leaves marked partial, as its turn could not \
                         be read back: {cause}. POST /wholetrace/backfill completes it later"
                    );
                }
            }
            StoreEvent::IdlePushStarted(id) => {
                if let Some(trace) = self
                    .store
                    .get(id)
                    .filter(|trace| inspect::is_producer_missing(trace))
                    && self.idle_log_throttle.try_acquire_token(now)
                {
                    log::warn!(
                        "wholetrace: trace {id} is sent unfinished after assemble.idle. It waits \
                         for {}. Check that every producer exports to wholetrace",
                        inspect::describe_missing_spans(trace).join(", and ")
                    );
                }
            }
            StoreEvent::EarlySendsStarted { trace_count } => {
                if trace_count > 0 && self.pressure_log_throttle.try_acquire_token(now) {
                    log::warn!(
                        "wholetrace: unevictable_bytes={} is near the limit, so {trace_count} \
                         traces are sent early and may be split. Raise assemble.memory ({})",
                        self.store.compute_unevictable_bytes(),
                        self.settings.assemble.memory
                    );
                }
            }
        }
    }

    fn count_delivery(
        &mut self,
        trace_id: TraceId,
        completed_push: &CompletedPush,
        delivery_delay: Millis,
    ) {
        self.metrics.add_to_counter(
            Counter::SpansDelivered,
            completed_push.delivered_count.into(),
        );
        self.metrics.increment_counter(Counter::TracesDelivered);
        self.metrics.add_to_counter(
            Counter::TracesContinued,
            (completed_push.push.id != trace_id).into(),
        );
        self.metrics
            .increment_counter(match completed_push.push.reason {
                PushReason::Complete => Counter::TracesSentComplete,
                PushReason::Late => Counter::TracesSentLate,
                PushReason::Idle => Counter::TracesSentIdle,
                PushReason::Pressure => Counter::TracesSentPressure,
                PushReason::Flush => Counter::TracesSentFlush,
                PushReason::Backfill => Counter::TracesSentBackfill,
                PushReason::Overdue => Counter::TracesSentOverdue,
                PushReason::Repeat => Counter::TracesSentRepeat,
            });
        if completed_push.push.reason == PushReason::Complete {
            self.metrics.delivery_delays.push(delivery_delay);
        }
    }

    fn report_dropped_spans(
        &mut self,
        trace_id: TraceId,
        span_count: u32,
        result: PushResult,
        now: Instant,
    ) {
        let (counter, message_suffix) = match result.outcome {
            PushOutcome::Expired => (
                Counter::SpansDroppedExpired,
                " for a day, while it took other traces",
            ),
            _ => (
                Counter::SpansDroppedRefused,
                ", and reported spans as rejected",
            ),
        };
        self.metrics.add_to_counter(counter, span_count.into());
        if self.loss_log_throttle.try_acquire_token(now) {
            log::error!(
                "wholetrace: dropped {span_count} spans of trace {trace_id}: the ingest answered it \
                 {}{message_suffix}. POST /wholetrace/backfill sends a turn again",
                result.status
            );
        }
    }
}
