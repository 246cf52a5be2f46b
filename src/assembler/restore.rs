//! Applies the journal's records to a store of their own, and then makes that the assembler's.

use super::handover::take_chunk;
use super::state::Assembler;
use crate::ids::ShardSet;
use crate::journal::{LoadEvent, LoadSummary};
use crate::metrics::Counter;
use crate::record;
use crate::store::TraceStore;
use crate::time::{Instant, Millis, SECOND, Timestamp};

/// Bounds one step, since the thread also serves requests.
const MAX_TRACES_PER_STEP: usize = 2048;
/// A turn that ended this shortly before a start may still be exported, behind a batch that is
/// being retried.
const EXPORT_DELAY: Millis = 15 * SECOND;

impl Assembler {
    /// Returns whether there is more to do at once.
    pub(super) fn restore_from_journal(&mut self, now: Instant) -> bool {
        let Some(mut restore_state) = self
            .restore_state
            .take()
            .filter(|_| self.journal.is_loading())
        else {
            return false;
        };
        let store = &mut restore_state.store;
        store.set_watermarks(
            self.ledger.started_at(),
            self.ledger.last_refusal_at(),
            self.clock,
        );
        for event in self.journal.take_load_events() {
            match event {
                LoadEvent::Record { record, written_at } => self.metrics.add_to_counter(
                    Counter::SpansDamaged,
                    record::apply_record(*record, store, written_at, now),
                ),
                LoadEvent::RecordsLost => {
                    for id in store.list_trace_ids() {
                        store.update_trace(id, now, |trace| {
                            trace.on_records_lost(false, self.clock, now)
                        });
                    }
                }
                LoadEvent::Finished(mut summary) => {
                    record_downtime(store, &mut summary, now);
                    restore_state.pending_restart = Some((summary, store.list_trace_ids()));
                }
            }
        }
        // The journal has these changes already.
        store.take_events();
        if let Some((summary, trace_ids)) = &mut restore_state.pending_restart {
            let journal_gap_end = if summary.may_have_unrecorded_pushes {
                summary.started_at
            } else {
                Timestamp::ZERO
            };
            for id in trace_ids.drain(trace_ids.len().saturating_sub(MAX_TRACES_PER_STEP)..) {
                store.update_trace(id, now, |trace| {
                    trace.on_restart(journal_gap_end, &self.settings, now)
                });
            }
        }
        match restore_state
            .pending_restart
            .take_if(|(_, trace_ids)| trace_ids.is_empty())
        {
            Some((summary, _)) => self.finish_restore(restore_state.store, summary, now),
            None => {
                return self
                    .restore_state
                    .insert(restore_state)
                    .pending_restart
                    .is_some();
            }
        }
        true
    }

    /// The assembler's store has entries already if a change of settings or of module brought the
    /// journal.
    fn finish_restore(&mut self, mut loaded_store: TraceStore, summary: LoadSummary, now: Instant) {
        let undelivered_span_count = loaded_store.schedule().undelivered_count();
        if summary.has_records {
            log::info!(
                "wholetrace: the journal has {} traces, with {undelivered_span_count} spans to deliver",
                loaded_store.trace_count()
            );
            self.restored_at = Some(now);
        }
        self.metrics.add_to_counter(
            Counter::JournalObjectsDamaged,
            summary.damaged_object_count as u64,
        );
        self.metrics
            .add_to_counter(Counter::SpansAccepted, undelivered_span_count);
        let was_merged = self.store.shards() != ShardSet::default();
        if was_merged {
            while let Some(snapshot) = take_chunk(&mut loaded_store) {
                record::apply_record(snapshot.into(), &mut self.store, now, now);
            }
        } else {
            loaded_store.apply_settings(self.settings.clone());
            self.store = loaded_store;
            self.backfill
                .restore_state(summary.backfill_state.clone(), now);
        }
        self.dispatch_store_events(now);
        self.journal
            .finish_load(summary, &self.store, was_merged, now);
    }
}

/// Moves the watermarks past the time in which exports or pushes may have gone unrecorded.
fn record_downtime(store: &mut TraceStore, summary: &mut LoadSummary, now: Instant) {
    let now = store.clock().to_timestamp(now);
    let history_gap_end = match summary {
        LoadSummary {
            has_lost_records: true,
            ..
        } => summary.started_at,
        LoadSummary {
            may_have_unrecorded_pushes: true,
            ..
        } => summary.started_at - EXPORT_DELAY,
        _ => Timestamp::ZERO,
    };
    let watermarks = store.watermarks_mut();
    for shard in ShardSet::ALL.iter() {
        watermarks.set_push_history_start(
            shard,
            watermarks
                .get_push_history_start(shard)
                .max(history_gap_end)
                .min(now),
        );
    }
    if summary.may_have_missed_exports || summary.has_lost_records {
        watermarks.export_gap_end = summary.started_at;
    }
    let Some(feed_position) = &mut summary.backfill_state.feed_position else {
        return;
    };
    if summary.has_lost_records {
        feed_position.push_history_start = summary.started_at.0;
        feed_position.gap_end_at = 0;
        log::warn!(
            "wholetrace: the turns that the journal has no record of are read from the Runtime, \
             and go under continuation ids. Any that the last process delivered are then stored \
             twice"
        );
    } else if summary.may_have_unrecorded_pushes {
        feed_position.gap_end_at = history_gap_end.0;
    }
}
