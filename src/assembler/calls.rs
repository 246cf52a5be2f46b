//! The assembler's calls: which goes out next, and which part gets each response.

use super::state::{Assembler, CallId, CallPurpose};
use crate::http::{Call, Response};
use crate::ids::Shard;
use crate::metrics::Counter;
use crate::store::StoreKey;
use crate::time::{Instant, SECOND};

impl Assembler {
    /// The next call to make. Answer each once, through [`Self::handle_response`].
    pub fn poll_call(&mut self, now: Instant) -> Option<(CallId, Call)> {
        let next_call = self
            .poll_migration(now)
            .or_else(|| self.poll_backfill(now))
            .or_else(|| {
                self.exporter
                    .poll_probe(now)
                    .map(|(probe, call)| (CallPurpose::IngestProbe(probe), call))
            })
            .or_else(|| self.poll_push(now));
        self.dispatch_store_events(now);
        let (purpose, call) = next_call.or_else(|| {
            self.journal
                .poll_call(&self.store, now)
                .map(|(journal_call, call)| (CallPurpose::Journal(journal_call), call))
        })?;
        self.last_call_id += 1;
        self.calls_in_flight.insert(
            self.last_call_id,
            (now + call.timeout + 5 * SECOND, purpose),
        );
        Some((self.last_call_id, call))
    }

    pub fn is_journal_call(&self, call_id: CallId) -> bool {
        matches!(
            self.calls_in_flight.get(&call_id),
            Some((_, CallPurpose::Journal(_)))
        )
    }

    fn poll_migration(&mut self, now: Instant) -> Option<(CallPurpose, Call)> {
        if self.settings.assemblers.is_none()
            || !self.is_restored()
            || self.is_migration_suspended()
        {
            return None;
        }
        match self.migration.poll_probe(&self.settings, now) {
            Some((shard, call)) => Some((CallPurpose::ShardProbe(shard), call)),
            None => Some((
                CallPurpose::MigrationChunk,
                self.migration.poll_chunk(&self.store, now)?,
            )),
        }
    }

    fn finish_shard_probe(&mut self, shard: Shard, response: &Response, now: Instant) {
        // A peer that owns the shard may push traces that this replica never hears of.
        if self.migration.handle_probe_response(
            shard,
            response,
            &self.store,
            self.ledger.instance_id,
            now,
        ) {
            self.store
                .watermarks_mut()
                .set_push_history_start(shard, self.clock.to_timestamp(now));
        }
    }

    fn finish_migration_chunk(&mut self, response: &Response, now: Instant) {
        let Some((shard, keys)) = self.migration.handle_chunk_response(response, now) else {
            return;
        };
        for journal_call in keys {
            if let StoreKey::Trace(id) = journal_call
                && let Some(trace) = self.store.get(id)
            {
                self.metrics
                    .add_to_counter(Counter::SpansRehomed, trace.undelivered_count().into());
            }
            self.store.remove_entry(journal_call);
        }
        self.store.prune_shard(shard);
    }

    pub fn has_calls_in_flight(&self) -> bool {
        !self.calls_in_flight.is_empty()
    }

    pub fn handle_response(&mut self, call_id: CallId, response: Response, now: Instant) {
        if let Some((_, purpose)) = self.calls_in_flight.remove(&call_id) {
            self.complete_call(purpose, response, now);
        }
    }

    /// A root that Envoy destroys takes its calls with it, unanswered.
    pub fn expire_calls(&mut self, now: Instant) {
        let expired_calls: Vec<_> = self
            .calls_in_flight
            .extract_if(.., |_, (deadline, _)| *deadline <= now)
            .collect();
        for (_, (_, purpose)) in expired_calls {
            self.complete_call(purpose, Response::default(), now);
        }
    }

    pub(super) fn complete_call(&mut self, purpose: CallPurpose, response: Response, now: Instant) {
        match purpose {
            CallPurpose::Ingest(request) => self.finish_request(request, &response, now),
            CallPurpose::IngestProbe(probe) => self.exporter.handle_probe_response(
                probe,
                &response,
                &mut self.metrics,
                self.clock,
                now,
            ),
            CallPurpose::Journal(call) => {
                self.journal
                    .handle_response(call, response, &self.store, &mut self.metrics, now)
            }
            CallPurpose::Backfill(call) => self.finish_backfill_call(call, response, now),
            CallPurpose::ShardProbe(shard) => self.finish_shard_probe(shard, &response, now),
            CallPurpose::MigrationChunk => self.finish_migration_chunk(&response, now),
        }
        self.dispatch_store_events(now);
    }
}
