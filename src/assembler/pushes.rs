//! Passes the store's ready traces to the exporter, and applies the exporter's results to the
//! store.

use super::state::{Assembler, CallPurpose};
use crate::delivery::PushRequest;
use crate::http::{Call, Response};
use crate::ids::{Shard, TraceId};
use crate::metrics::Counter;
use crate::store::{PlanOptions, PushReason, PushResult, PushStart};
use crate::time::Instant;

impl Assembler {
    /// A push is planned, recorded in the journal, and only then compressed and sent.
    pub(super) fn poll_push(&mut self, now: Instant) -> Option<(CallPurpose, Call)> {
        loop {
            while let Some((_, request, call)) = self
                .barrier
                .pushes
                .pop_front_if(|(lsn, ..)| self.journal.may_push(*lsn))
            {
                self.exporter.enqueue_request(request, call);
            }
            match self.exporter.poll_request() {
                Some(Ok((request, call))) => return Some((CallPurpose::Ingest(request), call)),
                Some(Err(oversized_request)) => {
                    self.cancel_request(oversized_request, PushResult::CANCELLED_PUSH, now)
                }
                None => {
                    let Some((request, call)) = self.plan_request(now) else {
                        break;
                    };
                    self.metrics.increment_counter(Counter::IngestRequests);
                    self.dispatch_store_events(now);
                    self.barrier
                        .pushes
                        .push_back((self.journal.last_lsn(), request, call));
                }
            }
        }
        // The next step may plan more, and one write to the journal then serves all.
        if let Some((lsn, ..)) = self
            .barrier
            .pushes
            .back()
            .filter(|_| !self.has_pushes_to_plan())
        {
            self.journal.request_sync(*lsn, now);
        }
        None
    }

    /// Whether this step reached its limit of work on pushes, so that the next may have more.
    pub fn has_pushes_to_plan(&self) -> bool {
        self.exporter.is_step_exhausted()
    }

    /// Starts the pushes of the next ready traces, and writes their request.
    fn plan_request(&mut self, now: Instant) -> Option<(PushRequest, Call)> {
        if !self.is_current(now) || !self.exporter.has_capacity(now) {
            return None;
        }
        // With no journal, a replica that restarts has no traces to migrate.
        let peers_keep_traces =
            self.settings.assemblers.is_some() && self.settings.journal.is_some();
        let mut trace_ids = Vec::new();
        let mut body = Vec::new();
        while self.exporter.can_extend_request(&trace_ids, body.len())
            && let Some((id, reason)) = self.select_ready_trace(now)
            && (trace_ids.is_empty() || self.exporter.can_share_request(id))
        {
            if self.migration.is_in_flight(id) {
                self.store.postpone_push(id, now);
                continue;
            }
            let plan_options = PlanOptions {
                may_be_on_peer: peers_keep_traces
                    && self.migration.shard_table.may_be_on_peer(
                        Shard::from_id(&id.0),
                        Instant::ZERO,
                        now,
                    ),
                is_journal_behind: self
                    .store
                    .get(id)
                    .is_some_and(|trace| self.journal.is_behind_on(trace)),
                ingest_limit: self.exporter.compute_max_request_bytes(),
                push_bounds: self.exporter.get_push_bounds(id),
            };
            match self
                .store
                .start_push(id, reason, plan_options, &mut body, &mut self.metrics, now)
            {
                Some(PushStart::Started) => trace_ids.push(id),
                Some(PushStart::Deferred { scanned_bytes }) => {
                    self.exporter.add_step_bytes(scanned_bytes)
                }
                None => {}
            }
        }
        self.exporter.start_request(trace_ids, body, now)
    }

    fn select_ready_trace(&mut self, now: Instant) -> Option<(TraceId, PushReason)> {
        if self.exporter.prefers_new_traces() {
            let new_trace = self
                .store
                .find_newest_ready_trace(|id| !self.exporter.is_retry(id), now);
            if new_trace.is_some() || !self.exporter.has_retry_capacity() {
                return new_trace;
            }
        }
        self.store.find_next_ready_trace(now)
    }

    pub(super) fn finish_request(
        &mut self,
        request: PushRequest,
        response: &Response,
        now: Instant,
    ) {
        for (id, result) in
            self.exporter
                .handle_response(request, response, &mut self.metrics, self.clock, now)
        {
            self.store.finish_push(id, result, now);
        }
    }

    /// Ends a request that gets no response. Its traces are planned again.
    pub(super) fn cancel_request(
        &mut self,
        request: PushRequest,
        result: PushResult,
        now: Instant,
    ) {
        for id in self.exporter.release_request(request) {
            self.store.finish_push(id, result, now);
        }
    }

    /// Cancels the requests that wait for the journal.
    pub(super) fn withdraw_held_pushes(&mut self, now: Instant) {
        while let Some((_, request, _)) = self.barrier.pushes.pop_front() {
            self.cancel_request(request, PushResult::CANCELLED_PUSH, now);
        }
    }

    /// Cancels the requests that wait for the journal or for compression.
    pub(super) fn withdraw_unsent_requests(&mut self, now: Instant) {
        self.withdraw_held_pushes(now);
        for request in self.exporter.take_queued_requests() {
            self.cancel_request(request, PushResult::CANCELLED_PUSH, now);
        }
    }
}
