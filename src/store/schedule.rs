//! Every trace is in one stage. Each stage keeps its traces in order of time, and their total
//! weight.

use std::collections::BTreeSet;

use super::stage::Stage;
use super::trace::Trace;
use crate::ids::TraceId;
use crate::time::Instant;

const STAGE_COUNT: usize = Stage::Unfinished as usize + 1;

/// A trace's stage and time in the schedule, and its share of the totals.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ScheduleSlot {
    stage: Stage,
    scheduled_at: Instant,
    memory_bytes: usize,
    undelivered_count: u32,
}

impl ScheduleSlot {
    pub fn new(trace: &Trace, stage: Stage, scheduled_at: Instant) -> Self {
        Self {
            stage,
            scheduled_at,
            memory_bytes: trace.compute_memory_bytes(),
            undelivered_count: trace.undelivered_count(),
        }
    }

    pub fn stage(self) -> Stage {
        self.stage
    }

    pub fn scheduled_at(self) -> Instant {
        self.scheduled_at
    }

    fn count_skipped_spans(self) -> u64 {
        if Stage::EVICTABLE_STAGES.contains(&self.stage) {
            self.undelivered_count.into()
        } else {
            0
        }
    }
}

#[derive(Default, PartialEq, Eq)]
pub struct Schedule {
    queues: [BTreeSet<(Instant, TraceId)>; STAGE_COUNT],
    stage_memory_bytes: [usize; STAGE_COUNT],
    undelivered_count: u64,
    /// Those of the undelivered spans that are not to be sent.
    skipped_count: u64,
}

impl Schedule {
    /// Moves a trace. `None` is outside the schedule.
    pub fn move_trace(
        &mut self,
        id: TraceId,
        old_slot: Option<ScheduleSlot>,
        new_slot: Option<ScheduleSlot>,
    ) {
        let has_moved = old_slot.map(|slot| (slot.stage, slot.scheduled_at))
            != new_slot.map(|slot| (slot.stage, slot.scheduled_at));
        if let Some(slot) = old_slot
            && let Some((queue, stage_bytes)) = self.get_stage_state_mut(slot.stage)
        {
            if has_moved {
                queue.remove(&(slot.scheduled_at, id));
            }
            *stage_bytes -= slot.memory_bytes;
            self.undelivered_count -= u64::from(slot.undelivered_count);
            self.skipped_count -= slot.count_skipped_spans();
        }
        if let Some(slot) = new_slot
            && let Some((queue, stage_bytes)) = self.get_stage_state_mut(slot.stage)
        {
            if has_moved {
                queue.insert((slot.scheduled_at, id));
            }
            *stage_bytes += slot.memory_bytes;
            self.undelivered_count += u64::from(slot.undelivered_count);
            self.skipped_count += slot.count_skipped_spans();
        }
    }

    fn get_stage_state_mut(
        &mut self,
        stage: Stage,
    ) -> Option<(&mut BTreeSet<(Instant, TraceId)>, &mut usize)> {
        self.queues
            .get_mut(stage as usize)
            .zip(self.stage_memory_bytes.get_mut(stage as usize))
    }

    pub fn get_first_entry(&self, stage: Stage) -> Option<(Instant, TraceId)> {
        self.queues.get(stage as usize)?.first().copied()
    }

    pub fn iter(&self, stage: Stage) -> impl Iterator<Item = TraceId> {
        self.queues
            .get(stage as usize)
            .into_iter()
            .flatten()
            .map(|(_, id)| *id)
    }

    /// In reverse order of `scheduled_at`.
    pub fn iter_newest_first(&self, stage: Stage) -> impl Iterator<Item = (Instant, TraceId)> {
        self.queues
            .get(stage as usize)
            .into_iter()
            .flatten()
            .rev()
            .copied()
    }

    pub fn count_traces(&self, stages: &[Stage]) -> usize {
        stages
            .iter()
            .filter_map(|stage| self.queues.get(*stage as usize))
            .map(BTreeSet::len)
            .sum()
    }

    pub fn sum_memory_bytes(&self, stages: &[Stage]) -> usize {
        stages
            .iter()
            .filter_map(|stage| self.stage_memory_bytes.get(*stage as usize))
            .sum()
    }

    pub fn sum_all_memory_bytes(&self) -> usize {
        self.stage_memory_bytes.iter().sum()
    }

    /// Accepted spans that are not yet delivered.
    pub fn undelivered_count(&self) -> u64 {
        self.undelivered_count
    }

    pub fn skipped_count(&self) -> u64 {
        self.skipped_count
    }
}
