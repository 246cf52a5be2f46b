//! Decides which limit of `docs/guarantees.md`, if any, touches a trace, a turn or a push.

use std::collections::BTreeSet;

use wholetrace::ids::TraceId;

use super::coverage::Limit;
use super::delay::DelayBound;
use super::disk::FAILING_THRESHOLD;
use super::history::{
    ClockStep, Flush, History, Interval, JournalState, Push, Resend, Restart, SpanId, SpanRecord,
    TraceHistory, TurnId, get_shard_index, has_overlap,
};
use super::scenario::{IDLE, Scenario};
use crate::spans::EPOCH;

/// A push takes spans up to this many bytes.
const MAX_PUSH_BYTES: usize = 15 << 20;
/// A process that starts this long after the journal's last segment assumes that the journal missed
/// pushes.
const STALE_JOURNAL_AGE: u64 = 10_000;
/// After a stale load, a trace that is at most this much older than the process counts as new.
const MAX_EXPORT_DELAY: u64 = 15_000;
/// Both owners of a shard have noticed its move within this time.
const MOVE_DETECTION_TIME: u64 = 10_000;
/// From a module upgrade until the old module hands over, if it has no call in flight.
const MAX_HANDOVER_DELAY: u64 = 3000;
/// An edge span is written to the journal within this time, plus that of two writes.
const TAG_WRITE_DELAY: u64 = 200;
/// The feed is polled each 5 s, a turn is recovered 20 s after its end, and shard ownership settles
/// in 20 s.
pub const RECOVERY_TIME: u64 = 45_000;
/// A request for one turn is answered within this time.
const RESEND_TIMEOUT: u64 = 25_000;

/// Evaluates the limits for one trace.
#[derive(Clone, Copy)]
pub struct TraceLimits<'a> {
    pub scenario: &'a Scenario,
    pub history: &'a History,
    pub trace: &'a TraceHistory<'a>,
}

/// The first limit whose condition holds.
fn select_limit<const N: usize>(conditions: [(Limit, bool); N]) -> Option<Limit> {
    conditions
        .into_iter()
        .find_map(|(limit, is_applicable)| is_applicable.then_some(limit))
}

impl<'a> TraceLimits<'a> {
    /// The limit under which the trace may be divided, stored twice, or stored under another id.
    pub fn find_division_limit(self) -> Option<Limit> {
        let limit = self.is_route_uncertain().then_some(Limit::Steering);
        if self.scenario.is_merge_mode {
            return limit;
        }
        limit.or_else(|| self.find_record_loss_limit()).or_else(|| {
            select_limit([
                (Limit::FailingJournal, self.grew_during_journal_outage()),
                (Limit::StaleJournal, self.was_idle_after_stale_load()),
                (Limit::ClockSkew, self.has_skewed_timestamps()),
                (Limit::LateSpan, self.has_span_after_release()),
                (Limit::ReusedTraceId, self.is_amplified()),
                (Limit::OversizedTrace, self.is_oversized()),
                (Limit::MemoryPressure, self.was_pushed_under_pressure()),
                (Limit::Flush, self.was_flushed_unfinished()),
                (Limit::UnknownStart, self.has_unknown_start()),
                (Limit::AbsentReplica, self.has_absent_owner()),
                (Limit::ShardMove, self.was_pushed_during_move()),
            ])
        })
    }

    /// The limit under which an assembler may have handled the trace with no record of its earlier
    /// pushes.
    pub fn find_record_loss_limit(self) -> Option<Limit> {
        self.iter_restarts(self.trace.lifetime.clone())
            .find_map(|restart| restart.journal_state.to_limit())
    }

    /// The limit under which a merging ingest may show a second root, or a synthetic span in place
    /// of a real one.
    pub fn find_root_limit(self) -> Option<Limit> {
        self.find_record_loss_limit().or_else(|| {
            select_limit([
                (
                    Limit::Resend,
                    self.trace
                        .resends
                        .iter()
                        .any(|resend| resend.is_replacement),
                ),
                (
                    Limit::ClockSkew,
                    self.trace.needs_repeat_push && self.has_skewed_transfer(),
                ),
                (Limit::AbsentReplica, self.has_absent_owner()),
                (Limit::ShardMove, self.was_pushed_during_move()),
            ])
        })
    }

    /// The limit under which the trace's first push may precede the end of `settle` or `idle`.
    pub fn find_early_push_limit(self, push: &Push, exported_at: u64) -> Option<Limit> {
        let is_flushed = |flush: &Flush| {
            let window_start = if flush.is_stopping {
                push.sent_at
            } else {
                exported_at
            };
            has_overlap(&flush.interval, &(window_start..=push.sent_at))
        };
        select_limit([
            (Limit::Flush, self.history.flushes.iter().any(is_flushed)),
            (Limit::MemoryPressure, self.is_memory_short(push.sent_at)),
            (
                Limit::Resend,
                self.trace
                    .resends
                    .iter()
                    .any(|resend| resend.requested_at <= push.sent_at),
            ),
            (Limit::Steering, self.is_route_uncertain()),
            (Limit::ClockSkew, self.has_skewed_transfer()),
        ])
    }

    /// Whether `sample.rate` selects none of the ids under which the trace may be assembled, and no
    /// span failed.
    pub fn is_sampled_out(self) -> bool {
        let has_failed_span = self.trace.spans.values().any(|span| span.is_failed);
        !has_failed_span && !self.scenario.is_sampled_in(self.trace.id)
    }

    /// Whether sampling may drop some spans of the trace. A failed span rescues only those that are
    /// held with it.
    pub fn may_be_sampled_out(self) -> bool {
        if self.is_route_uncertain() {
            let target = self.history.steering_targets.get(&self.trace.id);
            return !self
                .trace
                .export_trace_ids
                .iter()
                .chain(target)
                .all(|id| self.scenario.is_sampled_in(*id));
        }
        if self.scenario.is_sampled_in(self.trace.id) {
            return false;
        }
        let failures = self
            .trace
            .spans
            .values()
            .filter(|span| span.is_failed && span.loss_limit.is_none());
        let Some(failed_at) = failures.filter_map(|span| span.acknowledged_at).min() else {
            return true;
        };
        failed_at >= self.trace.lifetime.start() + IDLE + self.scenario.retention_millis
            || self.is_memory_short(failed_at)
            || self.find_record_loss_limit().is_some()
            || self.has_moved(&self.trace.lifetime)
            || self.has_skewed_transfer()
    }

    /// The limit under which the trace may lack the tags of one of its edge spans.
    pub fn find_tag_limit(self, edge_span_id: SpanId) -> Option<Limit> {
        let edge_span = self.trace.edge_spans[&edge_span_id];
        let bound = DelayBound::new(self.scenario, self.history, self.trace);
        let write_time = TAG_WRITE_DELAY + 2 * self.scenario.max_journal_latency;
        let written_at =
            bound.compute_intake_time(edge_span.ended_at + TAG_WRITE_DELAY) + write_time;
        let precedes_write = |restart: &Restart| {
            (restart.machine_index == 0 || restart.affects_trace(self.trace.id))
                && (edge_span.ended_at..=written_at).contains(&restart.stopped_at)
                && !restart.written_span_ids.contains(&edge_span_id)
        };
        // A trace with only an edge span is released after `idle` plus `retain`, or when memory is
        // short.
        let acknowledgement_times = self
            .trace
            .spans
            .values()
            .filter_map(|span| span.acknowledged_at);
        let first_span_at = acknowledgement_times
            .min()
            .unwrap_or(*self.trace.lifetime.end());
        let rootless_limit = self
            .find_rootless_limit()
            .filter(|_| self.scenario.is_merge_mode);
        edge_span
            .loss_limit
            .or(rootless_limit)
            .or(self.find_root_limit())
            .or(select_limit([
                (
                    Limit::NewestTags,
                    self.history.restarts.iter().any(precedes_write),
                ),
                (Limit::ClockSkew, self.has_skewed_transfer()),
                (
                    Limit::LateSpan,
                    first_span_at >= edge_span.ended_at + IDLE + self.scenario.retention_millis,
                ),
                (Limit::MemoryPressure, self.is_memory_short(first_span_at)),
            ]))
    }

    /// The limit under which the turn, which has ended, may never be stored although the feed is
    /// followed.
    pub fn find_recovery_limit(self, turn_id: TurnId) -> Option<Limit> {
        let ended_at = self.trace.spans[&turn_id].ended_at;
        let has_read_delay = self.scenario.has_runtime_faults || self.scenario.replica_count > 0;
        let recovered_at = if has_read_delay || self.is_memory_short(u64::MAX) {
            u64::MAX
        } else {
            DelayBound::new(self.scenario, self.history, self.trace)
                .compute_push_time(ended_at + RECOVERY_TIME)
        };
        // The owner of the turn id's shard recovers the turn, so a restart of any assembler counts.
        let precedes_recovery = |restart: &&Restart| {
            self.scenario.is_assembler(restart.machine_index)
                && has_overlap(
                    &(restart.stopped_at..=restart.resumed_at),
                    &(ended_at..=recovered_at),
                )
        };
        let cursor_limit = self
            .history
            .restarts
            .iter()
            .filter(precedes_recovery)
            .find_map(|restart| {
                let has_cursor =
                    |limit: &Limit| *limit == Limit::FailingJournal && restart.has_saved_cursor;
                let skew_limit = self
                    .history
                    .follows_clock_step(restart)
                    .then_some(Limit::ClockSkew);
                restart
                    .journal_state
                    .to_limit()
                    .filter(|limit| !has_cursor(limit))
                    .or(skew_limit)
            });
        let is_left_partial = self.scenario.replica_count > 0
            && self.history.unread_turn_ids.contains(&turn_id)
            && self.trace.spans[&turn_id].first_stored_at.is_some()
            && self
                .iter_restarts(ended_at..=u64::MAX)
                .any(|restart| !restart.is_clean)
            && self.has_moved(&self.trace.lifetime);
        select_limit([
            (Limit::Sampling, self.may_be_sampled_out()),
            (Limit::AbsentReplica, is_left_partial),
        ])
        .or(cursor_limit)
    }

    /// The limit under which `later_push` may erase spans of `earlier_push` for good. `later_push`
    /// is stored second.
    pub fn find_erasure_limit(self, earlier_push: &Push, later_push: &Push) -> Option<Limit> {
        let first_sent_at = earlier_push.sent_at.min(later_push.sent_at);
        let is_in_progress = |resend: &&&Resend| {
            resend.requested_at <= later_push.sent_at
                && first_sent_at <= resend.requested_at + RESEND_TIMEOUT
        };
        let resends: Vec<_> = self.trace.resends.iter().filter(is_in_progress).collect();
        // Span times cannot show that an id is in use if the pushes have different turns, or no
        // turn.
        let later_turn_ids = self.list_turn_ids(later_push);
        let is_new_content = !resends.is_empty()
            || later_turn_ids.is_empty()
            || self.list_turn_ids(earlier_push) != later_turn_ids;
        let is_concurrent = earlier_push.machine_index != later_push.machine_index;
        // A push that would restore the spans is owed, and needs a record of both pushes.
        let needs_repeat_push = is_concurrent || later_push.sent_at < earlier_push.sent_at;
        let needs_record = is_new_content || needs_repeat_push;
        let find_restart_limit = |restart: &Restart| match restart.journal_state {
            _ if restart.stopped_at < first_sent_at => None,
            JournalState::UpToDate if !needs_repeat_push => None,
            _ if self.history.follows_clock_step(restart) => Some(Limit::ClockSkew),
            // The next process cannot see an outage of the store, and may read the turn back.
            JournalState::Lagging {
                is_marked: false,
                failure_start_time: window_start,
            } if self.scenario.has_backfill && earlier_push.sent_at >= window_start => {
                Some(Limit::FailingJournal)
            }
            JournalState::Lagging {
                failure_start_time: window_start,
                ..
            } if earlier_push.sent_at < window_start && !needs_repeat_push => None,
            state => state.to_limit().filter(|_| needs_record),
        };
        let interval = first_sent_at..=if needs_repeat_push {
            u64::MAX
        } else {
            later_push.sent_at
        };
        let may_be_released =
            self.scenario.retention_millis < IDLE || self.is_memory_short(later_push.sent_at);
        select_limit([
            (
                Limit::Resend,
                resends.iter().any(|resend| resend.is_replacement),
            ),
            (
                Limit::ShardMove,
                is_concurrent && may_be_released && (is_new_content || self.scenario.is_merge_mode),
            ),
        ])
        .or_else(|| self.iter_restarts(interval).find_map(find_restart_limit))
    }

    /// The limit under which `later_push` may erase spans of `earlier_push` until a further push
    /// restores them.
    pub fn find_temporary_erasure_limit(
        self,
        earlier_push: &Push,
        later_push: &Push,
    ) -> Option<Limit> {
        let has_migrated = self.history.migrations.iter().any(|migration| {
            migration.source_index == earlier_push.machine_index
                && migration.trace_ids.contains(&self.trace.id)
                && (earlier_push.sent_at..later_push.sent_at).contains(&migration.finished_at)
        });
        select_limit([
            (Limit::LatePush, later_push.sent_at < earlier_push.sent_at),
            (
                Limit::ShardMove,
                earlier_push.machine_index != later_push.machine_index && !has_migrated,
            ),
        ])
    }

    /// The limit under which the trace may wait for longer than its `DelayBound`.
    pub fn find_delay_limit(self) -> Option<Limit> {
        let is_id_possibly_used = self.find_record_loss_limit().is_some()
            || self.has_absent_owner()
            || self.has_unknown_start()
            || self.has_skewed_timestamps()
            || self.was_idle_after_stale_load();
        let is_steering_trace = self.history.steering_targets.contains_key(&self.trace.id);
        select_limit([
            (
                Limit::AbsentReplica,
                self.scenario.replica_count > 0 && is_id_possibly_used,
            ),
            // The steered turn may have joined this trace, which then waits for that turn.
            (
                Limit::Steering,
                is_steering_trace && self.is_route_uncertain(),
            ),
        ])
    }

    /// Whether the assembler may hold the trace without a turn root that was acknowledged.
    pub fn may_lack_root(self) -> bool {
        self.find_record_loss_limit().is_some()
            || self.is_route_uncertain()
            || self.has_moved(&self.trace.lifetime)
    }

    /// The limit under which the trace may have no root, since the assembler cannot rule out an
    /// earlier one.
    pub fn find_rootless_limit(self) -> Option<Limit> {
        select_limit([
            (Limit::UnknownStart, self.has_unknown_start()),
            (Limit::StaleJournal, self.was_idle_after_stale_load()),
            (Limit::ClockSkew, self.has_skewed_timestamps()),
            (Limit::MemoryPressure, self.was_pushed_under_pressure()),
            (Limit::Flush, self.was_flushed_unfinished()),
            (
                Limit::OversizedTrace,
                self.is_oversized() && self.trace.has_open_turn_at(u64::MAX),
            ),
        ])
    }

    pub fn has_only_open_turns(self, push: &Push) -> bool {
        self.has_open_turn(push) && self.trace.turn_ids.len() == 1
    }

    /// The restarts of the trace's assemblers that overlap `interval`.
    fn iter_restarts(self, interval: Interval) -> impl Iterator<Item = &'a Restart> {
        self.history.restarts.iter().filter(move |restart| {
            self.trace
                .export_trace_ids
                .iter()
                .any(|id| restart.affects_trace(*id))
                && has_overlap(&(restart.stopped_at..=restart.resumed_at), &interval)
        })
    }

    /// Whether a skewed clock made the trace's spans look older than they were, or changed its
    /// stored times.
    fn has_skewed_timestamps(self) -> bool {
        let is_backdated =
            |span: &&SpanRecord| self.history.get_clock_offset(0, span.started_at) < 0;
        let is_forward_step = |step: &ClockStep| {
            let index = step.machine_index;
            let started_at = *self.trace.lifetime.start();
            self.trace.machine_indexes.contains(&index)
                && (step.offset > 0 && self.trace.lifetime.contains(&step.stepped_at)
                    || self.history.get_clock_offset(index, started_at) > 0)
        };
        self.trace.edge_spans.values().any(is_backdated)
            || self.history.clock_steps.iter().any(is_forward_step)
            || self.has_skewed_transfer()
    }

    /// Whether the trace's times, or the start of its assembler's records, passed between two
    /// clocks that may differ.
    fn has_skewed_transfer(self) -> bool {
        let interval = 0..=*self.trace.lifetime.end();
        let is_before_end = |step: &ClockStep| {
            self.trace.machine_indexes.contains(&step.machine_index)
                && interval.contains(&step.stepped_at)
        };
        self.iter_restarts(interval.clone())
            .any(|restart| self.history.follows_clock_step(restart))
            || self
                .history
                .iter_skewed_upgrades()
                .any(|(_, upgraded_at)| self.trace.lifetime.contains(&upgraded_at))
            || self.has_moved(&interval) && self.history.clock_steps.iter().any(is_before_end)
    }

    /// Whether the trace has a steered turn or a steering command, and the turn's first trace may
    /// be unknown to whoever gets the rest of the turn.
    fn is_route_uncertain(self) -> bool {
        let target_id = self
            .history
            .steering_targets
            .get(&self.trace.id)
            .copied()
            .unwrap_or(self.trace.id);
        let iter_spans = || {
            self.history
                .spans
                .values()
                .filter(|span| span.trace_id == target_id)
        };
        iter_spans()
            .filter(|span| span.export_trace_id != target_id)
            .any(|steered_span| {
                // Span ids ascend within a turn, and the root of a steered turn has the steering
                // command's trace id.
                let is_unsteered = |span: &&SpanRecord| {
                    span.turn_id == steered_span.turn_id && span.export_trace_id == target_id
                };
                let first_span = iter_spans().find(is_unsteered).unwrap();
                let Some(routed_at) = first_span.acknowledged_at else {
                    return true;
                };
                let steered_at = steered_span.acknowledged_at.unwrap_or(routed_at);
                // With replicas, the route is kept by the owner of the turn id's shard, which may
                // be any of them.
                let is_route_lost = |restart: &Restart| {
                    self.scenario.is_assembler(restart.machine_index)
                        && (restart.journal_state != JournalState::UpToDate
                            || self.scenario.replica_count > 0)
                        && (first_span.ended_at..=*self.trace.lifetime.end())
                            .contains(&restart.stopped_at)
                };
                let move_interval = first_span.ended_at - MOVE_DETECTION_TIME..=steered_at;
                steered_at < routed_at
                    || self.history.restarts.iter().any(is_route_lost)
                    || self
                        .history
                        .shard_moves
                        .iter()
                        .any(|shard_move| move_interval.contains(&shard_move.moved_at))
            })
    }

    /// Whether the trace was finished when its journal began to fail, and was pushed in that outage
    /// after a new span, a read-back or a module upgrade.
    fn grew_during_journal_outage(self) -> bool {
        self.history
            .journal_outages
            .iter()
            .any(|(machine_index, outage)| {
                let is_in_outage = |push: &&&Push| {
                    push.machine_index == *machine_index && outage.contains(&push.sent_at)
                };
                let Some(push) = self.trace.pushes.iter().rfind(is_in_outage) else {
                    return false;
                };
                // A write that fails may have been stored all the same.
                let last_written_at = outage.start() + FAILING_THRESHOLD;
                let was_finished = self.trace.list_arrivals().iter().any(|arrival| {
                    *arrival.start() <= last_written_at
                        && !self.trace.has_open_turn_at(*arrival.end())
                });
                let is_new = |span: &SpanRecord| match span.acknowledged_at {
                    Some(acknowledged_at) => acknowledged_at >= *outage.start(),
                    None => !span.is_edge || span.ended_at + TAG_WRITE_DELAY >= *outage.start(),
                };
                let is_new_read = |(turn_id, read_at): &(TurnId, u64)| {
                    self.trace.turn_ids.contains(turn_id)
                        && (outage.start() - FAILING_THRESHOLD..=push.sent_at).contains(read_at)
                };
                // A new module does not know how many spans the journal has of each trace.
                let is_handed_over = |(index, upgraded_at): &(usize, u64)| {
                    index == machine_index
                        && (*outage.start() - MAX_HANDOVER_DELAY..=push.sent_at)
                            .contains(upgraded_at)
                };
                was_finished
                    && (self.iter_spans(push).any(is_new)
                        || self.history.reads.iter().any(is_new_read)
                        || self.history.upgrades.iter().any(is_handed_over))
            })
    }

    /// Whether a process loaded a stale journal that lacked the trace, or then pushed the trace
    /// unfinished with no new span of a turn.
    fn was_idle_after_stale_load(self) -> bool {
        let is_stale = |restart: &&Restart| {
            let journal_age = restart.started_at + 2 * self.scenario.max_journal_latency
                - restart.last_segment_at;
            !restart.is_clean && journal_age >= STALE_JOURNAL_AGE
        };
        self.iter_restarts(self.trace.lifetime.clone())
            .filter(is_stale)
            .any(|restart| {
                let is_unknown = self
                    .trace
                    .spans
                    .keys()
                    .all(|span_id| !restart.written_span_ids.contains(span_id));
                let is_old = self.trace.lifetime.start() + MAX_EXPORT_DELAY < restart.started_at;
                let has_unverified_start = |push: &&Push| {
                    let is_new_step = |span: &SpanRecord| {
                        span.turn_id.is_some() && span.ended_at > restart.started_at
                    };
                    let is_unfinished =
                        !self.is_closed(push) || self.trace.has_open_turn_at(push.sent_at);
                    push.sent_at > restart.stopped_at
                        && is_unfinished
                        && !self.iter_spans(push).any(is_new_step)
                };
                is_unknown && is_old || self.trace.pushes.iter().any(has_unverified_start)
            })
    }

    fn list_turn_ids(self, push: &Push) -> BTreeSet<TurnId> {
        self.iter_spans(push)
            .filter_map(|span| span.turn_id)
            .collect()
    }

    fn iter_spans(self, push: &Push) -> impl Iterator<Item = &'a SpanRecord> {
        push.iter_real_span_ids()
            .map(move |span_id| &self.history.spans[&span_id])
    }

    /// Whether the push has a turn, and the root of each of its turns.
    fn is_closed(self, push: &Push) -> bool {
        !self.list_turn_ids(push).is_empty() && !self.has_open_turn(push)
    }

    fn has_open_turn(self, push: &Push) -> bool {
        self.list_turn_ids(push)
            .iter()
            .any(|turn_id| push.spans.get(turn_id).is_none_or(|root| root.is_synthetic))
    }

    /// The time of the first push after `push` that has a span which no push up to `push` had.
    fn find_next_growth(self, push: &Push) -> Option<u64> {
        let (earlier_pushes, later_pushes): (Vec<&Push>, Vec<&Push>) = self
            .trace
            .pushes
            .iter()
            .partition(|other_push| other_push.sent_at <= push.sent_at);
        let sent_ids: BTreeSet<_> = earlier_pushes
            .iter()
            .flat_map(|other_push| other_push.iter_real_span_ids())
            .collect();
        later_pushes
            .iter()
            .find(|other_push| {
                other_push
                    .iter_real_span_ids()
                    .any(|id| !sent_ids.contains(&id))
            })
            .map(|other_push| other_push.sent_at)
    }

    /// Whether the trace's next span came `assemble.retain` or more after a delivered push with no
    /// open turn.
    fn has_span_after_release(self) -> bool {
        self.trace
            .pushes
            .iter()
            .filter(|push| push.status == 200 && !self.has_open_turn(push))
            .any(|push| {
                let released_at = push.sent_at + self.scenario.retention_millis;
                let unsent_spans = self
                    .trace
                    .spans
                    .iter()
                    .filter(|(span_id, _)| !push.spans.contains_key(span_id));
                // A span that was never acknowledged may come by a read-back, at any time.
                let next_arrival = unsent_spans
                    .map(|(_, span)| span.acknowledged_at.unwrap_or(*self.trace.lifetime.end()))
                    .min();
                next_arrival.is_some_and(|time| time >= released_at)
            })
    }

    /// Whether the trace has several turns or none, and grew after its pushes added up to four
    /// times its spans.
    fn is_amplified(self) -> bool {
        const MAX_AMPLIFICATION: usize = 4;
        let mut pushed_bytes = 0;
        self.trace.pushes.iter().any(|push| {
            pushed_bytes += push.size;
            let exported_bytes: usize = self.iter_spans(push).map(|span| span.size).sum();
            (self.trace.turn_ids.len() > 1 || self.list_turn_ids(push).is_empty())
                && pushed_bytes + push.size > MAX_AMPLIFICATION * exported_bytes
                && self.find_next_growth(push).is_some()
        })
    }

    fn is_oversized(self) -> bool {
        const SHAPING_BYTES_PER_SPAN: usize = 500;
        let size: usize = self
            .trace
            .spans
            .values()
            .map(|span| span.size + SHAPING_BYTES_PER_SPAN)
            .sum();
        let limit = self.scenario.max_request_bytes.unwrap_or(MAX_PUSH_BYTES);
        // A trace gives up its earlier turns at a third of the limit.
        size > if self.trace.turn_ids.len() > 1 {
            limit / 3
        } else {
            limit * 9 / 10
        }
    }

    /// Whether the spans that had ended by `time` could fill half of the budget.
    fn is_memory_short(self, time: u64) -> bool {
        let spans = self
            .history
            .spans
            .values()
            .filter(|span| span.ended_at <= time);
        spans.map(|span| span.size).sum::<usize>() > self.scenario.get_memory_budget() / 2
    }

    /// Whether memory was short at a push of the unfinished trace, or before a later span of it.
    fn was_pushed_under_pressure(self) -> bool {
        self.trace
            .pushes
            .iter()
            .any(|push| match self.find_next_growth(push) {
                Some(grown_at) => self.is_memory_short(grown_at),
                None => !self.is_closed(push) && self.is_memory_short(push.sent_at),
            })
    }

    /// Whether a flush pushed the trace, or made it due, while it was unfinished.
    fn was_flushed_unfinished(self) -> bool {
        // A stopping replica pushes what it could not pass on.
        let may_push = |flush: &&Flush| flush.may_push_unfinished || flush.machine_index > 0;
        self.history.flushes.iter().filter(may_push).any(|flush| {
            let span_start_times = self.trace.spans.values().map(|span| span.started_at);
            let mut times = span_start_times
                .filter(|time| flush.interval.contains(time))
                .chain([*flush.interval.start()]);
            self.trace.machine_indexes.contains(&flush.machine_index)
                && has_overlap(&flush.interval, &self.trace.lifetime)
                && times.any(|time| !self.trace.is_complete_at(time))
        })
    }

    /// Whether the assembler had spans to push that did not show that the trace began after its
    /// records did.
    fn has_unknown_start(self) -> bool {
        let is_start_unverified = |push: &&Push| {
            if self.list_turn_ids(push).is_empty() {
                // A tool's span may belong to a turn that was running when the records began.
                let is_near_start = |span: &SpanRecord| span.started_at < EPOCH + IDLE;
                let has_head = self.iter_spans(push).any(|span| span.is_head);
                return self.scenario.has_backfill
                    && !has_head
                    && self.iter_spans(push).any(is_near_start);
            }
            let is_dropped = |(span_id, span): (&SpanId, &&SpanRecord)| {
                let is_unsent = span.acknowledged_at.is_none() && !push.spans.contains_key(span_id);
                span.turn_id.is_some() && span.ended_at < push.sent_at && is_unsent
            };
            self.has_open_turn(push) && self.trace.spans.iter().any(is_dropped)
        };
        let precedes_journal = |restart: &Restart| restart.last_segment_at == 0;
        let is_in_lifetime = |(index, reset_at): &(usize, u64)| {
            self.trace.machine_indexes.contains(index) && self.trace.lifetime.contains(reset_at)
        };
        !self
            .trace
            .turn_ids
            .is_disjoint(&self.history.unread_turn_ids)
            || self.history.history_resets.iter().any(is_in_lifetime)
            || self
                .iter_restarts(self.trace.lifetime.clone())
                .any(precedes_journal)
            || self.trace.pushes.iter().any(is_start_unverified)
    }

    fn is_in_shard(self, shard_index: usize) -> bool {
        self.trace
            .export_trace_ids
            .iter()
            .any(|id: &TraceId| get_shard_index(*id) == shard_index)
    }

    fn has_moved(self, interval: &Interval) -> bool {
        let mut shard_moves = self.history.shard_moves.iter();
        shard_moves.any(|shard_move| {
            self.is_in_shard(shard_move.shard_index) && interval.contains(&shard_move.moved_at)
        })
    }

    /// Whether the trace's shard left a replica that was restarting, within the trace's lifetime.
    fn has_absent_owner(self) -> bool {
        self.history
            .shard_moves
            .iter()
            .filter(|shard_move| self.is_in_shard(shard_move.shard_index))
            .any(|shard_move| {
                self.history.restarts.iter().any(|restart| {
                    restart.machine_index == shard_move.source_index
                        && (restart.stopped_at..=restart.resumed_at).contains(&shard_move.moved_at)
                        && has_overlap(
                            &(restart.stopped_at..=restart.resumed_at),
                            &self.trace.lifetime,
                        )
                })
            })
    }

    /// Whether a replica pushed the trace before both owners had noticed a move of its shard.
    fn was_pushed_during_move(self) -> bool {
        self.trace
            .pushes
            .iter()
            .any(|push| self.has_moved(&(push.sent_at - MOVE_DETECTION_TIME..=push.answered_at)))
    }
}
