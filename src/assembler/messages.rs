//! The messages that workers post: spans, entries from a peer, and queries.

use super::state::Assembler;
use crate::journal::Health;
use crate::metrics::Counter;
use crate::otlp::Encoding;
use crate::otlp::batch::{Batch, BatchView};
use crate::record;
use crate::redaction::{self, skip_memory_reservation};
use crate::sharing::message::{Acknowledgement, Message, Payload, Query, QueryKind, QueryReply};
use crate::time::Instant;

/// Bounds the postponed messages that one step handles.
const MAX_BYTES_PER_STEP: usize = 1 << 20;

impl Assembler {
    /// Returns the message's cost, for [`crate::sharing::ledger::Ledger::on_dequeued`].
    pub fn handle_message(&mut self, message: &[u8], now: Instant) -> usize {
        let (payload, cost) = Message::decode_payload(message);
        let needs_no_store = matches!(
            payload,
            Some(Payload::Query(Query {
                kind: Some(
                    QueryKind::Status(()) | QueryKind::Flush(_) | QueryKind::CheckFindings(_)
                ),
                ..
            }))
        );
        if self.is_restored() || needs_no_store {
            self.handle_payload(payload, cost, now);
        } else {
            self.barrier.postpone_message(Message {
                bytes: message.into(),
                cost_bytes: cost,
            });
        }
        cost
    }

    fn handle_payload(&mut self, payload: Option<Payload<'_>>, cost: usize, now: Instant) {
        self.store.evict_traces_for(cost);
        match payload {
            Some(Payload::Spans(batch)) => self.handle_spans(batch, now),
            Some(Payload::AdoptedState(encoded_snapshot)) => {
                self.last_migration_at = now;
                self.migration.shard_table.on_adoption(now);
                if let Some(snapshot) = self.decode_state(encoded_snapshot) {
                    self.metrics.add_to_counter(
                        Counter::SpansAccepted,
                        record::count_undelivered_spans(&snapshot),
                    );
                    self.metrics.add_to_counter(
                        Counter::SpansDamaged,
                        record::apply_record(snapshot.into(), &mut self.store, now, now),
                    );
                }
            }
            Some(Payload::Query(query)) => self.handle_query(query, now),
            None => log::error!(
                "wholetrace: a worker sent a message that this module cannot read; restart Envoy \
                 with one module"
            ),
        }
        self.dispatch_store_events(now);
    }

    fn handle_spans(&mut self, batch: BatchView<'_>, now: Instant) {
        // The batch may have been queued before the rules changed, or by a worker that still has
        // the old ones.
        let Ok(redacted_batch) = match batch.is_redacted_under(self.store.rules_fingerprint().0) {
            true => Ok(None),
            false => redaction::copy_redacted_batch(
                batch,
                &self.settings,
                &mut self.metrics,
                skip_memory_reservation,
            ),
        };
        let batch = redacted_batch.as_ref().map_or(batch, Batch::as_view);
        self.export_monitor.observe_batch(batch, now);
        self.backfill.record_export(batch, now);
        self.store.insert_exported_spans(batch, now);
    }

    /// Handles the messages that waited for the journal to load. While it is down, queries are
    /// answered without it. Returns whether there may be more to do at once.
    pub(super) fn handle_postponed_messages(&mut self, now: Instant) -> bool {
        let mut handled_bytes = 0;
        while !self.journal.is_loading()
            && handled_bytes < MAX_BYTES_PER_STEP
            && let Some(message) = self.barrier.pop_postponed_message()
        {
            handled_bytes += message.bytes.len() + 1024;
            self.handle_payload(
                Message::decode_payload(&message.bytes).0,
                message.cost_bytes,
                now,
            );
        }
        if self.journal.is_loading() && self.journal.get_health(now) == Some(Health::Failing) {
            for message in self.barrier.take_postponed_queries() {
                if let Some(Payload::Query(Query { reply_to, kind, .. })) =
                    Message::decode_payload(&message.bytes).0
                {
                    let reply = match kind {
                        Some(QueryKind::Acknowledge(Acknowledgement { reply, .. })) => reply,
                        _ => Encoding::Json.create_error_reply(
                            503,
                            "the journal has not been loaded; /wholetrace/status says why",
                        ),
                    };
                    self.replies.push(QueryReply { reply_to, reply });
                }
            }
        }
        handled_bytes > 0
    }

    /// The next reply to a query.
    pub fn poll_reply(&mut self, now: Instant) -> Option<QueryReply> {
        self.replies.pop().or_else(|| {
            self.barrier
                .acknowledgements
                .pop_front_if(|(lsn, _)| self.journal.may_acknowledge(*lsn, now))
                .map(|(_, reply)| reply)
        })
    }
}
