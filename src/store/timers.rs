//! Moves traces between stages as time passes, and when a flush asks for them.

use super::push::PushReason;
use super::schedule::Schedule;
use super::stage::Stage;
use super::trace::Trace;
use super::trace_store::TraceStore;
use crate::ids::TraceId;
use crate::time::{Instant, find_earliest_deadline};

/// Bounds one call of `handle_timeout`, since its thread also serves requests.
const MAX_TRACES_PER_STEP: usize = 512;

impl TraceStore {
    /// When a trace is next due. Retention times are not included, since they tolerate a second's
    /// delay.
    pub fn poll_timeout(&self) -> Option<Instant> {
        let stages = [
            Stage::Waiting,
            Stage::ToRead,
            Stage::Ready,
            Stage::ReadyForResend,
        ];
        find_earliest_deadline(stages.map(|stage| {
            self.schedule()
                .get_first_entry(stage)
                .map(|(due_at, _)| due_at)
        }))
    }

    /// Reschedules the traces that are due, and releases expired traces and tags. Returns whether
    /// more are left.
    pub fn handle_timeout(&mut self, now: Instant) -> bool {
        for _ in 0..MAX_TRACES_PER_STEP {
            let due_entry = self
                .schedule()
                .get_first_entry(Stage::Waiting)
                .filter(|(due_at, _)| *due_at <= now);
            if let Some(id) = due_entry
                .map(|(_, id)| id)
                .or_else(|| self.pending_reschedules.pop())
            {
                self.reschedule_trace(id, now);
            } else if let Some(id) = self.find_expired_trace(now) {
                self.release_trace(id);
            } else if !self.scan_next_tombstone(now) {
                return false;
            }
        }
        true
    }

    /// Computes the stage of a trace again. A trace that was sent early to free memory is then
    /// released.
    pub(super) fn reschedule_trace(&mut self, id: TraceId, now: Instant) {
        let settings = self.settings().clone();
        let forced_reason = self
            .update_trace(id, now, |trace| {
                trace.take_finished_forced_reason(&settings)
            })
            .flatten();
        if forced_reason == Some(PushReason::Pressure)
            && self
                .get_stage(id)
                .is_some_and(|stage| Stage::EVICTABLE_STAGES.contains(&stage))
        {
            self.release_trace(id);
        }
    }

    /// The first trace of `stage` that still belongs there, since spans may have arrived after it
    /// was queued.
    pub(super) fn find_next_trace_in_stage(
        &mut self,
        stage: Stage,
        now: Instant,
    ) -> Option<(TraceId, PushReason)> {
        self.select_trace_in_stage(stage, |schedule| schedule.get_first_entry(stage), now)
    }

    /// The trace that `select_entry` returns, once that is one which rescheduling leaves in
    /// `stage`.
    pub(super) fn select_trace_in_stage(
        &mut self,
        stage: Stage,
        select_entry: impl Fn(&Schedule) -> Option<(Instant, TraceId)>,
        now: Instant,
    ) -> Option<(TraceId, PushReason)> {
        loop {
            let (_, id) = select_entry(self.schedule())?;
            self.reschedule_trace(id, now);
            if self.get_stage(id) == Some(stage) {
                return Some((id, self.get(id)?.compute_due_time(self.settings())?.0));
            }
        }
    }

    /// Makes every held trace due, or only the complete ones. [`Self::is_flushed`] tells when they
    /// are delivered.
    pub fn start_flush(&mut self, only_complete_traces: bool, now: Instant) {
        // An unfinished trace is included though it was delivered, since the next process could
        // erase it.
        for id in self
            .iter()
            .filter(|(trace, stage)| {
                !matches!(stage, Stage::Skipped | Stage::Delivered)
                    && (!only_complete_traces || trace.is_complete())
            })
            .map(|(trace, _)| trace.id())
            .collect::<Vec<_>>()
        {
            self.update_trace(id, now, Trace::request_flush);
            self.flushing_traces.push(id);
        }
    }

    pub fn is_flushed(&mut self) -> bool {
        while self
            .flushing_traces
            .last()
            .is_some_and(|id| !self.get(*id).is_some_and(is_flushing))
        {
            self.flushing_traces.pop();
        }
        self.flushing_traces.is_empty()
    }

    pub fn count_unflushed_spans(&self) -> u64 {
        self.iter()
            .filter(|(trace, _)| is_flushing(trace))
            .map(|(trace, _)| u64::from(trace.undelivered_count()))
            .sum()
    }
}

pub(super) fn is_flushing(trace: &Trace) -> bool {
    trace.timing().forced_reason == Some(PushReason::Flush)
}
