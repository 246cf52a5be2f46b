//! Buffers one VM's edge spans, which are sent as one batch per maintenance round.

use std::collections::BTreeMap;
use std::rc::Rc;

use super::host::{CallToken, Host, RootId};
use crate::cluster::{DroppedBatch, EdgeRelays};
use crate::config::Settings;
use crate::http::Response;
use crate::metrics::Counter;
use crate::otlp::batch::Batch;
use crate::propagation::edge::EdgeSpan;
use crate::receiver::Worker;
use crate::redaction::redact_batch;
use crate::time::{Instant, NANOS_PER_MILLI, Timestamp};

/// The buffer is outside the memory budget, so further edge spans are dropped once it reaches this
/// size.
const MAX_BATCH_BYTES: usize = 2 << 20;

#[derive(Default)]
pub struct Outbox {
    batch: Batch,
    /// The time of the first span in `batch`.
    first_span_at: Option<Instant>,
    relays: EdgeRelays,
    /// The relay id and the dispatching root, by call token.
    calls_by_token: BTreeMap<CallToken, (u64, RootId)>,
}

impl Outbox {
    pub fn push_span(
        &mut self,
        edge_span: EdgeSpan,
        response_status: Option<u32>,
        worker: &mut Worker,
        now_nanos: u64,
    ) {
        worker.metrics.increment_counter(Counter::EdgeSpans);
        if self.batch.as_view().0.len() < MAX_BATCH_BYTES {
            edge_span.finish_span(response_status, now_nanos, &mut self.batch);
            self.first_span_at.get_or_insert(
                worker
                    .clock
                    .to_instant(Timestamp(now_nanos / NANOS_PER_MILLI)),
            );
        } else {
            worker.metrics.increment_counter(Counter::EdgeSpansDropped);
        }
    }

    /// The time of the oldest edge span that no assembler has received.
    pub fn find_oldest_span_time(&self) -> Option<Instant> {
        self.relays.find_oldest_span_time().or(self.first_span_at)
    }

    pub fn has_calls_from(&self, root_id: RootId) -> bool {
        self.calls_by_token
            .values()
            .any(|(_, caller_root_id)| *caller_root_id == root_id)
    }

    pub fn forward_batches(
        &mut self,
        host: &impl Host,
        root_id: RootId,
        settings: &Rc<Settings>,
        worker: &mut Worker,
        now: Instant,
    ) {
        if self.relays.has_capacity()
            && let Some((batch, first_span_at)) = self.take_batch(settings, worker)
        {
            self.relays.add_batch(batch, first_span_at);
        }
        self.relays
            .redact_stale_batches(settings, &mut worker.metrics);
        for (relay_id, call) in self.relays.poll_calls(settings, &worker.route_cache, now) {
            match host.send_call(&call) {
                Some(token) => _ = self.calls_by_token.insert(token, (relay_id, root_id)),
                None => self.on_relay_response(relay_id, &Response::default(), worker, now),
            }
        }
    }

    pub fn on_response(
        &mut self,
        token: CallToken,
        response: &Response,
        worker: &mut Worker,
        now: Instant,
    ) {
        if let Some((relay_id, _)) = self.calls_by_token.remove(&token) {
            self.on_relay_response(relay_id, response, worker, now);
        }
    }

    fn on_relay_response(
        &mut self,
        relay_id: u64,
        response: &Response,
        worker: &mut Worker,
        now: Instant,
    ) {
        if let Err(DroppedBatch {
            span_count,
            error_message: message,
        }) = self
            .relays
            .on_response(relay_id, response, &mut worker.route_cache, now)
        {
            worker.metrics.increment_counter(Counter::ForwardsFailed);
            worker
                .metrics
                .add_to_counter(Counter::EdgeSpansDropped, span_count);
            worker.log_warning(
                now,
                format_args!(
                    "dropped {span_count} edge spans after the last retry, so their traces will \
                     lack tags: {message}"
                ),
            );
        }
    }

    /// Returns the redacted batch and the time of its first span. Tags come from request headers,
    /// which may contain secrets.
    fn take_batch(&mut self, settings: &Settings, worker: &mut Worker) -> Option<(Batch, Instant)> {
        let first_span_at = self.first_span_at.take()?;
        Some((
            redact_batch(
                std::mem::take(&mut self.batch),
                settings,
                &mut worker.metrics,
            ),
            first_span_at,
        ))
    }

    /// Takes the batches that await a retry and the current batch, for when `assemblers` is unset
    /// or the VM is stopping.
    pub fn take_all_batches(&mut self, settings: &Settings, worker: &mut Worker) -> Vec<Batch> {
        self.relays
            .take_retries()
            .into_iter()
            .chain(self.take_batch(settings, worker).map(|(batch, _)| batch))
            .collect()
    }
}
