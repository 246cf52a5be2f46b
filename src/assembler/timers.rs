//! The work that time and memory pressure cause.

use super::state::Assembler;
use crate::sharing::ledger::Ledger;
use crate::time::{Instant, MINUTE, find_earliest_deadline};

impl Assembler {
    /// When [`Self::handle_timeout`] is next needed. Periodic work that tolerates a second's delay
    /// is not included.
    pub fn poll_timeout(&self) -> Option<Instant> {
        let has_waiting_work = !self.barrier.is_empty()
            || !self.pending_flushes.is_empty()
            || self.ledger.queued_bytes() > 0;
        find_earliest_deadline([
            has_waiting_work.then_some(Instant::ZERO),
            self.store.poll_timeout(),
            self.journal.poll_timeout(),
            self.exporter.poll_timeout(),
            self.backfill.poll_timeout(),
            self.settings
                .assemblers
                .as_ref()
                .and_then(|_| self.migration.poll_timeout(&self.store)),
        ])
    }

    /// Does a bounded amount of the work that is due. Returns whether more is due at once.
    pub fn handle_timeout(&mut self, ledger: &Ledger, now: Instant) -> bool {
        self.observe_ledger(ledger);
        self.expire_calls(now);
        let mut has_more = self.handle_postponed_messages(now) | self.store.handle_timeout(now);
        self.exporter.start_step();
        let incoming_bytes = ledger
            .sum_in_transit_bytes(now)
            .saturating_add(ledger.get_retry_bytes(now));
        self.store.evict_traces_for(incoming_bytes);
        self.store.send_traces_early_for(incoming_bytes, now);
        self.warn_if_edge_holds_traces(now);
        self.export_monitor.warn_if_exports_missing(now);
        self.exporter
            .prune_traces(self.store.trace_count(), |id| self.store.get(id).is_some());
        if self.may_follow_feed(now) {
            self.run_backfill(now, |backfill, context| {
                backfill.handle_timeout(ledger.started_at(), context)
            });
        }
        if self.migration.has_chunk_in_flight() {
            self.last_migration_at = now;
        }
        if !ledger.is_stopping(now) {
            self.journal.set_stopping(None);
        }
        self.dispatch_store_events(now);
        self.advance_flushes(now);
        has_more |= self
            .journal
            .handle_timeout(&self.store, ledger.started_at(), now);
        has_more |= self.restore_from_journal(now);
        // They were planned for the journal to record, and their trace ids may not be safe without
        // that record.
        if !self.journal.is_recording() {
            self.withdraw_held_pushes(now);
        }
        self.dispatch_store_events(now);
        has_more
    }

    pub(super) fn may_follow_feed(&self, now: Instant) -> bool {
        self.is_current(now) && !self.ledger.is_stopping(now)
    }

    fn warn_if_edge_holds_traces(&mut self, now: Instant) {
        let trace_count = self.store.trace_count();
        if self.settings.ingest.is_none()
            && trace_count > 0
            && self.edge_warning_timer.poll_tick(MINUTE, now)
        {
            log::warn!(
                "wholetrace: this proxy has no `ingest` now, so it passes its {trace_count} \
                 traces to their owners. If this line comes again, check assemblers.cluster"
            );
        }
    }
}
