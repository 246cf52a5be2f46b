//! How the assembler sends its state to the next module, and receives that of the last one.

use prost::Message as _;

use super::state::{Assembler, CallPurpose};
use crate::http::Response;
use crate::ids::ShardSet;
use crate::metrics::Counter;
use crate::record::{self, BackfillState, CompletedShard, Snapshot};
use crate::redaction::{self, skip_memory_reservation};
use crate::sharing::message::{Acknowledgement, Message, Query, QueryKind, QueryReply};
use crate::store::{PushResult, TraceStore};
use crate::time::{Instant, Millis, SECOND};

const CHUNK_BYTES: usize = 1 << 20;
/// A push whose response will never be seen may still be stored. A newer one should not overtake
/// it.
const UNANSWERED_PUSH_DELAY: Millis = 10 * SECOND;

impl Assembler {
    /// Takes one chunk of the last module's state. `last_takeover_at` is when an assembler of this
    /// process last died.
    pub fn handle_handover(&mut self, chunk: &[u8], last_takeover_at: Instant, now: Instant) {
        let Some(mut snapshot) = self.decode_state(chunk) else {
            return;
        };
        let journal_position = std::mem::take(&mut snapshot.journal_position);
        if snapshot.feed_position.is_some() || snapshot.verdict.is_some() {
            self.backfill.restore_state(
                BackfillState {
                    feed_position: snapshot.feed_position.take(),
                    verdict: snapshot.verdict.take().unwrap_or_default().into(),
                },
                now,
            );
        }
        self.metrics.add_to_counter(
            Counter::SpansDamaged,
            record::apply_record(snapshot.into(), &mut self.store, now, now),
        );
        self.dispatch_store_events(now);
        self.journal
            .resume_writing(&journal_position, last_takeover_at, &self.store, now);
    }

    /// Decodes the entries of another assembler, and redacts those that it redacted under other
    /// rules.
    pub(super) fn decode_state(&mut self, chunk: &[u8]) -> Option<Snapshot> {
        let log_error = |error: &_| {
            log::error!(
                "wholetrace: held traces are lost, as the state of the last module cannot be \
                 read: {error}. Flush before a downgrade"
            );
        };
        let mut snapshot = record::decode_snapshot(chunk).inspect_err(log_error).ok()?;
        let Ok(_) = redaction::redact_parts(
            chunk,
            &self.settings,
            &mut self.metrics,
            skip_memory_reservation,
            |redactor| record::redact_snapshot(&mut snapshot, redactor),
        );
        Some(snapshot)
    }

    /// Removes and returns the next chunk of the state. Calls that are still in flight count as
    /// failed.
    pub fn poll_handover(&mut self, now: Instant) -> Option<Vec<u8>> {
        let push_result = PushResult {
            earliest_push_at: now + UNANSWERED_PUSH_DELAY,
            ..PushResult::NO_RESPONSE
        };
        for (_, purpose) in std::mem::take(&mut self.calls_in_flight).into_values() {
            match purpose {
                CallPurpose::Journal(_) => {}
                CallPurpose::Backfill(call) => {
                    self.run_backfill(now, |backfill, context| backfill.cancel_call(call, context))
                }
                CallPurpose::Ingest(request) => self.cancel_request(request, push_result, now),
                CallPurpose::IngestProbe(_) => self.exporter.reset_probes(),
                purpose => self.complete_call(purpose, Response::default(), now),
            }
        }
        self.withdraw_unsent_requests(now);
        self.dispatch_store_events(now);
        self.restore_state = None;
        let mut snapshot = match take_chunk(&mut self.store) {
            Some(snapshot) => snapshot,
            None if std::mem::replace(&mut self.has_handed_over, true) => return None,
            None => self.create_last_chunk(),
        };
        // Only in the first chunk, so that an assembler which has missed a chunk does not claim the
        // whole history.
        if self.handover_chunk_count == 0 {
            let shard_history_starts = self.store.watermarks().iter_shard_history_starts();
            snapshot
                .completed_shards
                .extend(
                    shard_history_starts.map(|(shard, history_start)| CompletedShard {
                        shard: shard.0.into(),
                        push_history_start: history_start.0,
                    }),
                );
        }
        self.handover_chunk_count += 1;
        Some(snapshot.encode_to_vec())
    }

    fn create_last_chunk(&self) -> Snapshot {
        let mut snapshot = Snapshot::empty();
        snapshot.journal_position = self.journal.encode_position();
        snapshot.feed_position = self.backfill.saved_state().feed_position.clone();
        snapshot.verdict = Some(self.backfill.saved_state().verdict.to_vec());
        snapshot
    }

    /// The messages and queries that a handover interrupts, to post again for the next assembler.
    pub fn take_unanswered_messages(&mut self, now: Instant) -> Vec<Message> {
        let mut messages: Vec<_> =
            std::iter::from_fn(|| self.barrier.pop_postponed_message()).collect();
        let flush_queries = self
            .pending_flushes
            .drain(..)
            .map(|flush| (flush.reply_to, QueryKind::Flush(flush.is_stopping)));
        let acknowledgements =
            self.barrier
                .acknowledgements
                .drain(..)
                .map(|(_, QueryReply { reply_to, reply })| {
                    (
                        reply_to,
                        QueryKind::Acknowledge(Acknowledgement {
                            reply,
                            posted_at: now.0,
                        }),
                    )
                });
        for (reply_to, kind) in flush_queries
            .chain(self.backfill.take_queries())
            .chain(acknowledgements)
        {
            messages.push(Message::from_query(&Query {
                reply_to,
                kind: Some(kind),
                ..Query::default()
            }));
        }
        messages
    }
}

/// Removes the next entries from `store`, with no event: the journal keeps their records.
pub(super) fn take_chunk(store: &mut TraceStore) -> Option<Snapshot> {
    let chunk = Some(record::build_chunk(store, ShardSet::ALL, CHUNK_BYTES))
        .filter(|chunk| !chunk.keys.is_empty())?;
    for key in chunk.keys {
        store.remove_entry(key);
    }
    store.take_events();
    Some(chunk.snapshot)
}
