//! `POST /wholetrace/flush`. Envoy gives a filter no notice of a shutdown, so the operator does.

use super::state::{Assembler, FlushPhase, PendingFlush};
use crate::admin::inspect;
use crate::admin::status::render::render_flush_success;
use crate::journal::Health;
use crate::otlp::Encoding;
use crate::sharing::message::QueryReply;
use crate::time::{Instant, Millis, SECOND};

/// For traces to reach the new owners of their shards.
const MIGRATION_TIMEOUT: Millis = 12 * SECOND;
/// For reads of the Runtime, which may be stopping too.
const READ_TIMEOUT: Millis = 2 * SECOND;
/// For complete traces to be delivered, where a journal keeps those that are not.
const DELIVERY_TIMEOUT: Millis = 10 * SECOND;
/// Within the 30 s that Kubernetes gives a pod by default.
const FLUSH_TIMEOUT: Millis = 25 * SECOND;

/// What a flush still waits for.
enum FlushBlocker {
    JournalLoad,
    JournalWrite,
    Migration,
    Delivery,
}

impl Assembler {
    pub(super) fn advance_flushes(&mut self, now: Instant) {
        for mut flush in std::mem::take(&mut self.pending_flushes) {
            let reply = match self.advance_flush(&mut flush, now) {
                Ok(()) => render_flush_success(),
                Err(blocker) if now >= flush.started_at + FLUSH_TIMEOUT => {
                    let message = self.describe_blocker(blocker, &flush);
                    log::error!(
                        "wholetrace: the flush timed out, and stopping now would lose spans: \
                         {message}"
                    );
                    Encoding::Json.create_error_reply(503, &message)
                }
                Err(_) => {
                    self.pending_flushes.push(flush);
                    continue;
                }
            };
            self.replies.push(QueryReply {
                reply_to: flush.reply_to,
                reply,
            });
        }
    }

    /// Whether a flush is past the phase in which entries move to peers.
    pub(super) fn is_migration_suspended(&self) -> bool {
        self.pending_flushes.iter().any(|flush| {
            !matches!(
                flush.phase,
                FlushPhase::DrainingQueue | FlushPhase::Migrating
            )
        })
    }

    fn advance_flush(
        &mut self,
        flush: &mut PendingFlush,
        now: Instant,
    ) -> Result<(), FlushBlocker> {
        let migration_timed_out = now >= flush.started_at + MIGRATION_TIMEOUT;
        if !self.is_restored() {
            // A process that must stop before its journal is loaded sends its spans under
            // continuation ids.
            if flush.is_stopping && migration_timed_out && self.journal.is_loading() {
                self.journal
                    .refuse_journal("was not loaded before the stop", &self.settings, now);
                self.store.invalidate_push_history(now);
            }
            return Err(FlushBlocker::JournalLoad);
        }
        let has_ingest = self.settings.ingest.is_some();
        let should_migrate =
            self.settings.assemblers.is_some() && (flush.is_stopping || !has_ingest);
        if flush.phase == FlushPhase::DrainingQueue {
            if flush.is_stopping && self.ledger.queued_bytes() > 0 && !migration_timed_out {
                return Err(FlushBlocker::Delivery);
            }
            flush.phase = FlushPhase::Migrating;
            if should_migrate {
                self.migration.schedule_probe_round();
            }
        }
        let has_migrated = self.migration.is_done(&self.store);
        if !has_ingest {
            // A change of settings may have removed `ingest` in a later phase.
            flush.phase = FlushPhase::Migrating;
            return (has_migrated && self.store.trace_count() == 0).ok_or(FlushBlocker::Migration);
        }
        // A replica that has just restarted may hold traces of shards that are now a peer's. They
        // must move first.
        if flush.phase == FlushPhase::Migrating
            && if should_migrate {
                has_migrated || migration_timed_out
            } else {
                self.is_current(now)
            }
        {
            flush.phase = FlushPhase::FinishingMigration;
        }
        let has_journal = self.journal.get_health(now) == Some(Health::Healthy);
        if flush.phase == FlushPhase::FinishingMigration && !self.migration.has_chunk_in_flight() {
            // A replica that could not send a peer its shard may never restart, so its journal is
            // not enough.
            self.start_flush_pushes(
                flush,
                flush.is_stopping && has_journal && (!should_migrate || has_migrated),
                now,
            );
        } else if matches!(flush.phase, FlushPhase::ClosingJournal { .. }) && !has_journal {
            self.start_flush_pushes(flush, false, now);
        }
        let has_timed_out = now >= flush.started_at + FLUSH_TIMEOUT;
        match flush.phase {
            FlushPhase::ClosingJournal { entered_at } => {
                let has_failed = self.exporter.health().last_error_at() >= Some(entered_at);
                let is_delivered = (self.store.is_flushed() || has_failed)
                    && self.exporter.requests_in_flight() == 0;
                self.journal.set_stopping(
                    (is_delivered || now >= entered_at + DELIVERY_TIMEOUT)
                        .then_some(flush.started_at),
                );
                let is_durable = self.journal.is_durable(self.journal.last_lsn());
                (is_durable && (self.journal.is_closed() || has_timed_out))
                    .ok_or(FlushBlocker::JournalWrite)
            }
            FlushPhase::Sending { entered_at } => {
                if now >= entered_at + READ_TIMEOUT {
                    self.store
                        .abandon_flush_reads("a flush could not wait for the Runtime", now);
                }
                // With no undelivered span, only second copies of unfinished traces are left.
                (self.store.is_flushed()
                    || has_timed_out && self.store.count_unflushed_spans() == 0)
                    .ok_or(FlushBlocker::Delivery)
            }
            _ => Err(FlushBlocker::Delivery),
        }
    }

    fn start_flush_pushes(
        &mut self,
        flush: &mut PendingFlush,
        relies_on_journal: bool,
        now: Instant,
    ) {
        flush.phase = if relies_on_journal {
            FlushPhase::ClosingJournal { entered_at: now }
        } else {
            FlushPhase::Sending { entered_at: now }
        };
        self.store.start_flush(relies_on_journal, now);
        self.exporter.close_circuit();
    }

    fn describe_blocker(&self, blocker: FlushBlocker, flush: &PendingFlush) -> String {
        match blocker {
            FlushBlocker::JournalLoad => "the journal has not been loaded".into(),
            FlushBlocker::JournalWrite => {
                "the journal has not stored the latest changes; its store is slow".into()
            }
            FlushBlocker::Migration => {
                let cause = self
                    .migration
                    .last_error()
                    .unwrap_or("check assemblers.cluster");
                format!(
                    "{} traces have not reached their owners yet; {cause}",
                    self.store.trace_count()
                )
            }
            FlushBlocker::Delivery => {
                let span_count = match flush.phase {
                    FlushPhase::Sending { .. } => self.store.count_unflushed_spans(),
                    _ => inspect::count_held_traces(&self.store).count_spans_to_deliver(),
                };
                let health = self.exporter.health();
                let is_error_current =
                    health.last_error_at() >= Some(flush.started_at) || !self.exporter.is_healthy();
                format!(
                    "{span_count} spans have not landed yet; {}",
                    health
                        .last_error()
                        .filter(|_| is_error_current)
                        .unwrap_or("the ingest is slow")
                )
            }
        }
    }
}
