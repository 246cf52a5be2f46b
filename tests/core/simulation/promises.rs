//! Checks each promise of `docs/guarantees.md` against a schedule's history, wherever no limit
//! applies.

use std::collections::BTreeMap;

use wholetrace::ids::TraceId;

use super::coverage::{Coverage, Limit, Promise};
use super::delay::DelayBound;
use super::history::{
    ClockStep, Flush, History, Push, PushedSpan, SpanId, SpanRecord, TurnId, has_overlap,
};
use super::limits::TraceLimits;
use super::scenario::{IDLE, SETTLE, Scenario};
use crate::spans::EPOCH;

type StoredTrace = BTreeMap<SpanId, PushedSpan>;

/// The ingest's contents at the end of a schedule.
struct Ingest<'a> {
    /// By trace id, in the order stored.
    pushes: BTreeMap<TraceId, Vec<&'a Push>>,
    traces: BTreeMap<TraceId, StoredTrace>,
}

impl<'a> Ingest<'a> {
    fn new(history: &'a History, is_merge_mode: bool) -> Self {
        let mut stored_pushes: Vec<_> = history
            .pushes
            .iter()
            .filter(|push| push.stored_at.is_some())
            .collect();
        stored_pushes.sort_by_key(|push| push.stored_at);
        let mut ingest = Self {
            pushes: BTreeMap::new(),
            traces: BTreeMap::new(),
        };
        for push in stored_pushes {
            ingest.pushes.entry(push.trace_id).or_default().push(push);
            let trace = ingest.traces.entry(push.trace_id).or_default();
            if !is_merge_mode {
                trace.clear();
            }
            trace.extend(&push.spans);
        }
        ingest
    }

    /// The ids under which the real span is stored.
    fn find_trace_ids(&self, span_id: SpanId) -> Vec<TraceId> {
        let has_span =
            |trace: &StoredTrace| trace.get(&span_id).is_some_and(|span| !span.is_synthetic);
        self.traces
            .iter()
            .filter(|(_, trace)| has_span(trace))
            .map(|(trace_id, _)| *trace_id)
            .collect()
    }
}

pub fn check_guarantees(scenario: &Scenario, history: &History, coverage: &mut Coverage) {
    let ingest = Ingest::new(history, scenario.has_merging_ingest);
    let traces = history.list_traces();
    let mut checker = Checker {
        scenario,
        history,
        ingest,
        coverage,
        erasure_limits: BTreeMap::new(),
    };
    let all_limits: Vec<_> = traces
        .iter()
        .map(|trace| TraceLimits {
            scenario,
            history,
            trace,
        })
        .collect();
    for limits in &all_limits {
        checker.check_no_span_erased(*limits);
    }
    for limits in all_limits {
        checker.check_acknowledged_spans(limits);
        checker.check_complete_exactly_once(limits);
        checker.check_first_push_time(limits);
        checker.check_single_root(limits);
        checker.check_every_turn(limits);
    }
    for flush in &history.flushes {
        checker.check_flush_status(flush);
    }
    if scenario.is_merge_mode {
        for push in &history.pushes {
            assert_eq!(
                push.trace_id, push.own_trace_id,
                "write_mode=merge used a continuation id"
            );
        }
    }
}

/// Whether a turn that must be recovered has a span that is not stored yet.
pub fn has_unrecovered_turn(scenario: &Scenario, history: &History) -> bool {
    history.list_traces().iter().any(|trace| {
        let limits = TraceLimits {
            scenario,
            history,
            trace,
        };
        iter_ended_turns(limits).any(|turn_id| {
            limits.find_recovery_limit(turn_id).is_none()
                && !list_unstored_spans(limits, turn_id).is_empty()
        })
    })
}

fn iter_ended_turns(limits: TraceLimits<'_>) -> impl Iterator<Item = TurnId> {
    limits
        .trace
        .turn_ids
        .iter()
        .copied()
        .filter(move |turn_id| limits.trace.spans.contains_key(turn_id))
}

fn list_unstored_spans(limits: TraceLimits<'_>, turn_id: TurnId) -> Vec<SpanId> {
    let turn_spans = limits
        .trace
        .spans
        .iter()
        .filter(|(_, span)| span.turn_id == Some(turn_id));
    let unstored_spans = turn_spans.filter(|(_, span)| span.first_stored_at.is_none());
    unstored_spans.map(|(span_id, _)| *span_id).collect()
}

struct Checker<'a> {
    scenario: &'a Scenario,
    history: &'a History,
    ingest: Ingest<'a>,
    coverage: &'a mut Coverage,
    /// The spans that a push erased under a limit.
    erasure_limits: BTreeMap<SpanId, Limit>,
}

impl Checker<'_> {
    /// Each push must have the spans of the one stored before it. `write_mode: replace` must be
    /// right for an ingest that replaces, whichever kind the schedule has. Under `merge`, only a
    /// synthetic span can erase a span.
    fn check_no_span_erased(&mut self, limits: TraceLimits<'_>) {
        let is_span_erased = |push: &Push, span_id: &SpanId| match push.spans.get(span_id) {
            Some(span) => span.is_synthetic,
            None => !self.scenario.is_merge_mode,
        };
        for pushes in self
            .ingest
            .pushes
            .values()
            .filter(|pushes| pushes[0].own_trace_id == limits.trace.id)
        {
            for [earlier_push, later_push] in pushes.array_windows() {
                let erased_ids: Vec<_> = earlier_push
                    .iter_real_span_ids()
                    .filter(|id| is_span_erased(later_push, id))
                    .collect();
                if erased_ids.is_empty() {
                    self.coverage.record_check(Promise::NoSpanErased);
                    continue;
                }
                let trace_id = later_push.trace_id;
                let description = format!(
                    "the push of {trace_id} sent at {} erased {erased_ids:?}, which were sent at \
                     {}",
                    later_push.sent_at - EPOCH,
                    earlier_push.sent_at - EPOCH
                );
                let is_restored = erased_ids.iter().all(|span_id| {
                    let last_change = pushes.iter().rfind(|push| {
                        push.spans.contains_key(span_id) || is_span_erased(push, span_id)
                    });
                    last_change.is_some_and(|push| !is_span_erased(push, span_id))
                });
                // Spans that leave the id, as when its repeat is too large, must be stored under
                // another.
                let is_oversized_repeat = |push: &&Push| {
                    push.trace_id == trace_id
                        && push.status == 413
                        && erased_ids
                            .iter()
                            .all(|span_id| push.spans.contains_key(span_id))
                };
                let may_change_trace_id = matches!(
                    limits.find_division_limit(),
                    Some(Limit::FailingJournal | Limit::StaleJournal | Limit::AbsentReplica)
                );
                let may_move = trace_id != later_push.own_trace_id
                    || may_change_trace_id
                    || limits.trace.pushes.iter().any(is_oversized_repeat);
                let temporary_limit = limits.find_temporary_erasure_limit(earlier_push, later_push);
                let permanent_limit = limits
                    .find_erasure_limit(earlier_push, later_push)
                    .filter(|_| !is_restored || temporary_limit.is_none());
                let limit = permanent_limit.or(temporary_limit).expect(&description);
                self.coverage
                    .record_case(Promise::NoSpanErased, Some(limit));
                if permanent_limit.is_some() {
                    self.erasure_limits
                        .extend(erased_ids.iter().map(|span_id| (*span_id, limit)));
                } else {
                    assert!(
                        is_restored || may_move,
                        "{description}, and no later push restored them"
                    );
                }
            }
        }
    }

    fn check_acknowledged_spans(&mut self, limits: TraceLimits<'_>) {
        let trace = limits.trace;
        let sampling_limit = limits.may_be_sampled_out().then_some(Limit::Sampling);
        let delay_bound = DelayBound::new(self.scenario, self.history, trace);
        let delay_limit = limits.find_delay_limit();
        let may_lack_root = limits.may_lack_root();
        for (span_id, span) in &trace.spans {
            let Some(acknowledged_at) = span.acknowledged_at else {
                continue;
            };
            let drop_limit = span
                .loss_limit
                .or(sampling_limit.filter(|_| !span.is_failed));
            let limit = if span.first_stored_at.is_some() {
                self.erasure_limits.get(span_id).copied()
            } else {
                drop_limit
            };
            if self
                .coverage
                .record_case(Promise::AcknowledgedIsKept, limit)
            {
                let is_stored = !self.ingest.find_trace_ids(*span_id).is_empty();
                assert!(
                    is_stored,
                    "span {span_id} of {} was acknowledged, and is not stored",
                    trace.id
                );
            }
            let Some(stored_at) = span.first_stored_at else {
                continue;
            };
            let is_sampled_in = trace
                .export_trace_ids
                .iter()
                .all(|id| self.scenario.is_sampled_in(*id));
            let limit = drop_limit.or((!is_sampled_in).then_some(Limit::Sampling));
            for flush in self
                .history
                .flushes
                .iter()
                .filter(|flush| flush.span_ids.contains(span_id))
            {
                let is_final = flush.status == 200
                    && !(flush.is_stopping && self.scenario.has_journal)
                    && self.scenario.replica_count == 0;
                if is_final && self.coverage.record_case(Promise::FlushDelivers, limit) {
                    assert!(
                        stored_at <= *flush.interval.end(),
                        "a flush answered 200 before span {span_id} was stored"
                    );
                }
            }
            if self
                .coverage
                .record_case(Promise::BoundedDelay, limit.or(delay_limit))
            {
                let deadline = delay_bound.compute_deadline(span, acknowledged_at, may_lack_root);
                assert!(
                    stored_at <= deadline,
                    "span {span_id} of {} was acknowledged at {}, and was stored at {}, after the \
                     deadline {}",
                    trace.id,
                    acknowledged_at - EPOCH,
                    stored_at - EPOCH,
                    deadline - EPOCH
                );
            }
        }
    }

    fn check_complete_exactly_once(&mut self, limits: TraceLimits<'_>) {
        let trace = limits.trace;
        let is_expected = |span_id: &&SpanId| {
            trace.spans[span_id].acknowledged_at.is_some()
                || trace.spans[span_id].first_stored_at.is_some()
        };
        let span_ids: Vec<_> = trace.spans.keys().filter(is_expected).collect();
        if span_ids.is_empty() {
            return;
        }
        if limits.is_sampled_out() {
            let limit = limits
                .find_division_limit()
                .filter(|limit| *limit == Limit::Steering);
            let limit = limit.or(limits
                .find_record_loss_limit()
                .filter(|limit| *limit != Limit::NoJournal));
            if self.coverage.record_case(
                Promise::SampledOut,
                limit.or(trace.resends.first().map(|_| Limit::Resend)),
            ) {
                assert!(
                    trace.pushes.is_empty(),
                    "trace {} was pushed, although sampling leaves it out",
                    trace.id
                );
            }
            return;
        }
        let limit = limits
            .find_division_limit()
            .or(limits.may_be_sampled_out().then_some(Limit::Sampling))
            .or_else(|| {
                trace
                    .spans
                    .values()
                    .find_map(|span| span.loss_limit.filter(|_| span.first_stored_at.is_none()))
            })
            .or_else(|| {
                trace
                    .spans
                    .keys()
                    .find_map(|span_id| self.erasure_limits.get(span_id).copied())
            });
        if trace.spans.values().any(|span| span.was_held_at_kill) {
            self.coverage.record_case(Promise::CompleteAfterKill, limit);
        }
        let is_during_trace = |step: &ClockStep| {
            trace.machine_indexes.contains(&step.machine_index)
                && trace.lifetime.contains(&step.stepped_at)
        };
        if self.history.clock_steps.iter().any(is_during_trace) {
            self.coverage
                .record_case(Promise::CompleteAfterClockStep, limit);
        }
        if !self
            .coverage
            .record_case(Promise::CompleteExactlyOnce, limit)
        {
            return;
        }
        for span_id in span_ids {
            assert_eq!(
                self.ingest.find_trace_ids(*span_id),
                [trace.id],
                "the trace ids that span {span_id} is stored under"
            );
        }
        self.check_tags(limits);
    }

    /// For a trace that is whole.
    fn check_tags(&mut self, limits: TraceLimits<'_>) {
        let trace = limits.trace;
        let has_turn = trace
            .spans
            .values()
            .any(|span| span.turn_id.is_some() && span.first_stored_at.is_some());
        // A root that is stored already cannot gain the tags of a later turn under `write_mode:
        // merge`.
        let precedes_push = |span: &SpanRecord| {
            !self.scenario.is_merge_mode || span.ended_at < trace.pushes[0].sent_at
        };
        let first_edge_span = trace
            .edge_spans
            .iter()
            .min_by_key(|(_, span)| span.ended_at);
        let Some((span_id, _)) =
            first_edge_span.filter(|(_, span)| has_turn && precedes_push(span))
        else {
            return;
        };
        if self
            .coverage
            .record_case(Promise::TagsAreKept, limits.find_tag_limit(*span_id))
        {
            let has_tag = self.ingest.traces[&trace.id]
                .values()
                .any(|span| span.is_root && span.has_tag);
            assert!(
                has_tag,
                "trace {} has no root with the tag glassray.customer",
                trace.id
            );
        }
    }

    /// A trace waits for `settle` after its first span, and for most of `idle` while its only turn
    /// is open.
    fn check_first_push_time(&mut self, limits: TraceLimits<'_>) {
        let trace = limits.trace;
        let Some(push) = trace.pushes.first() else {
            return;
        };
        let Some(exported_at) = trace
            .exports
            .iter()
            .map(|export| *export.interval.start())
            .min()
        else {
            return;
        };
        let is_acknowledged = |span_id: SpanId| {
            let span = &self.history.spans[&span_id];
            span.is_edge
                || span.loss_limit.is_none()
                    && span
                        .acknowledged_at
                        .is_some_and(|time| time <= push.sent_at)
        };
        // A turn that is recovered from the Runtime's log is complete, and is due at once.
        if self.scenario.follows_feed && !push.iter_real_span_ids().all(is_acknowledged) {
            return;
        }
        if self.coverage.record_case(
            Promise::NotSentEarly,
            limits.find_early_push_limit(push, exported_at),
        ) {
            let minimum_wait = if limits.has_only_open_turns(push) {
                IDLE * 9 / 10
            } else {
                SETTLE
            };
            assert!(
                push.sent_at >= exported_at + minimum_wait,
                "trace {} was pushed at {}, less than {minimum_wait} ms after its first export",
                trace.id,
                push.sent_at - EPOCH
            );
        }
    }

    /// Merges the pushes of each id, whichever kind of ingest the schedule has.
    fn check_single_root(&mut self, limits: TraceLimits<'_>) {
        let stored_pushes = self
            .ingest
            .pushes
            .iter()
            .filter(|(_, pushes)| pushes[0].own_trace_id == limits.trace.id);
        for (trace_id, pushes) in stored_pushes {
            if !self
                .coverage
                .record_case(Promise::SingleRoot, limits.find_root_limit())
            {
                continue;
            }
            let merged_trace: StoredTrace =
                pushes.iter().flat_map(|push| push.spans.clone()).collect();
            let root_ids: Vec<_> = merged_trace
                .iter()
                .filter(|(_, span)| span.is_root)
                .map(|(id, _)| id)
                .collect();
            assert!(
                root_ids.len() <= 1,
                "after a merge, trace {trace_id} has the roots {root_ids:?}"
            );
            assert!(
                !root_ids.is_empty() || limits.find_rootless_limit().is_some(),
                "trace {trace_id} has no root"
            );
            for span_id in pushes.iter().flat_map(|push| push.iter_real_span_ids()) {
                assert!(
                    !merged_trace[&span_id].is_synthetic,
                    "a synthetic span replaced span {span_id} of {trace_id}"
                );
            }
        }
    }

    fn check_every_turn(&mut self, limits: TraceLimits<'_>) {
        for turn_id in iter_ended_turns(limits).filter(|_| self.scenario.follows_feed) {
            if self
                .coverage
                .record_case(Promise::EveryTurn, limits.find_recovery_limit(turn_id))
            {
                let span_ids = list_unstored_spans(limits, turn_id);
                assert!(
                    span_ids.is_empty(),
                    "turn {turn_id} ended, and its spans {span_ids:?} were never stored"
                );
            }
        }
    }

    /// A flush may time out only while something that it needs is waiting.
    fn check_flush_status(&self, flush: &Flush) {
        let has_waited = self
            .history
            .waits
            .iter()
            .any(|wait| has_overlap(&wait.interval, &flush.interval));
        let is_valid = matches!(flush.status, 0 | 200) || flush.status == 503 && has_waited;
        assert!(
            is_valid,
            "a flush of proxy {} got {} with no fault",
            flush.machine_index, flush.status
        );
    }
}
