//! Drives backfill, and applies its commands to the store.

use super::state::{Assembler, CallPurpose};
use crate::backfill::client::ReadError;
use crate::backfill::{Backfill, BackfillCall, BackfillCommand, BackfillContext};
use crate::budget::{self, Budget};
use crate::http::{Call, Response};
use crate::metrics::Counter;
use crate::otlp::batch::Batch;
use crate::redaction::redact_batch;
use crate::time::Instant;

impl Assembler {
    /// Calls `operation`, and then applies the commands that it has appended to the context.
    pub(super) fn run_backfill<T>(
        &mut self,
        now: Instant,
        operation: impl FnOnce(&mut Backfill, &mut BackfillContext<'_>) -> T,
    ) -> T {
        let mut context = BackfillContext {
            store: &self.store,
            shard_table: &self.migration.shard_table,
            now,
            metrics: &mut self.metrics,
            commands: Vec::new(),
        };
        let output = operation(&mut self.backfill, &mut context);
        for command in context.commands {
            match command {
                BackfillCommand::MergeReadBack(route, spans) => {
                    self.store.finish_read(route, spans.as_view(), now)
                }
                BackfillCommand::AbandonReadBack(route, cause) => {
                    self.store.fail_read(route, &cause, now)
                }
                BackfillCommand::AbandonQueuedReadBacks(cutoff_time, cause) => {
                    self.store.abandon_queued_reads(cutoff_time, &cause, now)
                }
                BackfillCommand::MergeRecovered {
                    route,
                    spans,
                    push_history_start,
                } => self.store.insert_recovered_turn(
                    route,
                    spans.as_view(),
                    push_history_start,
                    now,
                ),
                BackfillCommand::MergeResent {
                    route,
                    spans,
                    should_replace,
                } => self
                    .store
                    .insert_requested_turn(route, spans.as_view(), should_replace, now),
                BackfillCommand::RouteTurn(route) => _ = self.store.route_turn(route),
                BackfillCommand::Reply(reply) => self.replies.push(reply),
            }
        }
        output
    }

    pub(super) fn poll_backfill(&mut self, now: Instant) -> Option<(CallPurpose, Call)> {
        let (purpose, call) = self
            .poll_runtime_call(now)
            .or_else(|| self.backfill.poll_peer_call(&self.settings))?;
        Some((CallPurpose::Backfill(purpose), call))
    }

    fn poll_runtime_call(&mut self, now: Instant) -> Option<(BackfillCall, Call)> {
        if !self.is_restored() {
            return None;
        }
        if self.backfill.can_start_read()
            && let Some((route, name)) = self.store.start_read(now)
        {
            self.backfill.start_read_back(route, name);
        }
        let can_follow = self.may_follow_feed(now);
        self.run_backfill(now, |backfill, context| {
            backfill.poll_runtime_call(can_follow, context)
        })
    }

    pub(super) fn finish_backfill_call(
        &mut self,
        call: BackfillCall,
        response: Response,
        now: Instant,
    ) {
        if let Some((turn_read, spans)) = self.run_backfill(now, |backfill, context| {
            backfill.handle_response(call, response, context)
        }) {
            let spans = spans.and_then(|spans| self.admit_read(spans, now));
            self.run_backfill(now, |backfill, context| {
                backfill.handle_turn(turn_read, spans, context)
            });
        }
    }

    /// A read bypasses the workers and the ledger, so it is redacted and checked against the budget
    /// here.
    fn admit_read(&mut self, spans: Batch, now: Instant) -> Result<Batch, ReadError> {
        let spans = redact_batch(spans, &self.settings, &mut self.metrics);
        let cost = budget::estimate_batch_cost(spans.as_view().0.len(), spans.counts());
        let incoming_bytes = self.ledger.sum_in_transit_bytes(now).saturating_add(cost);
        let max_span_bytes = Budget::from_settings(&self.settings).span_bytes;
        if self
            .store
            .compute_unevictable_bytes()
            .saturating_add(incoming_bytes)
            > max_span_bytes
        {
            return Err(if cost > max_span_bytes {
                ReadError::OverMemoryBudget
            } else {
                ReadError::OutOfMemory
            });
        }
        self.store.evict_traces_for(incoming_bytes);
        self.metrics.increment_counter(Counter::Backfills);
        Ok(spans)
    }
}
