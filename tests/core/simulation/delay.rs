//! The time by which `docs/delivery.md` requires an acknowledged span to be stored.

use super::history::{History, Interval, SpanRecord, TraceHistory, Wait, WaitKind};
use super::scenario::{IDLE, SETTLE, Scenario};

/// A timer that a process loads from the journal or a handover under a skewed clock expires within
/// this time.
const MAX_SKEW_DELAY: u64 = 60_000;

/// The waits and the arrivals that can postpone one trace's push.
pub struct DelayBound<'a> {
    trace: &'a TraceHistory<'a>,
    /// By start time.
    waits: Vec<Wait>,
    /// By start time. Each ends when the assembler has taken its spans in, at the latest.
    arrivals: Vec<Interval>,
    /// From a trace's due time to its storage: a tick, two journal writes and the ingest's latency.
    push_latency: u64,
}

impl<'a> DelayBound<'a> {
    pub fn new(scenario: &Scenario, history: &'a History, trace: &'a TraceHistory<'a>) -> Self {
        let is_applicable = |wait: &&Wait| match wait.kind {
            WaitKind::Retry(trace_id) => trace_id == trace.id,
            _ => wait.machine_index == 0 || trace.machine_indexes.contains(&wait.machine_index),
        };
        let mut waits: Vec<_> = history
            .waits
            .iter()
            .filter(is_applicable)
            .cloned()
            .collect();
        // A trace has one request in flight at a time, and a divided trace needs several.
        for push in trace.pushes.iter().filter(|push| push.status == 200) {
            let interval = push.answered_at..=push.answered_at;
            waits.push(Wait {
                machine_index: push.machine_index,
                interval,
                kind: WaitKind::Push,
            });
        }
        for restart in history
            .restarts
            .iter()
            .filter(|restart| history.follows_clock_step(restart))
        {
            let interval = restart.stopped_at..=restart.resumed_at + MAX_SKEW_DELAY;
            waits.push(Wait {
                machine_index: restart.machine_index,
                interval,
                kind: WaitKind::Push,
            });
        }
        for (machine_index, upgraded_at) in history.iter_skewed_upgrades() {
            waits.push(Wait {
                machine_index,
                interval: upgraded_at..=upgraded_at + MAX_SKEW_DELAY,
                kind: WaitKind::Push,
            });
        }
        waits.sort_by_key(|wait| *wait.interval.start());
        let push_latency = 1000 + 2 * scenario.max_journal_latency;
        let mut bound = Self {
            trace,
            waits,
            arrivals: Vec::new(),
            push_latency,
        };
        for arrival in trace.list_arrivals() {
            bound
                .arrivals
                .push(*arrival.start()..=bound.compute_intake_time(*arrival.end()));
        }
        bound
    }

    /// When an assembler has taken in a span that reached its proxy at `time`, at the latest.
    pub fn compute_intake_time(&self, time: u64) -> u64 {
        extend_by_waits(
            self.waits
                .iter()
                .filter(|wait| wait.kind == WaitKind::Intake),
            time,
            0,
        )
    }

    /// When the trace is stored, at the latest, if it is due at `due_at`.
    pub fn compute_push_time(&self, due_at: u64) -> u64 {
        extend_by_waits(
            self.waits.iter(),
            due_at + self.push_latency,
            self.push_latency,
        )
    }

    /// Follows the table "When it leaves". With `may_lack_root`, the assembler may not have every
    /// acknowledged root.
    pub fn compute_deadline(
        &self,
        span: &SpanRecord,
        acknowledged_at: u64,
        may_lack_root: bool,
    ) -> u64 {
        let mut deadline = acknowledged_at;
        let mut last_arrival = 0;
        for arrival in &self.arrivals {
            if *arrival.start() > deadline {
                break;
            }
            last_arrival = last_arrival.max(*arrival.end());
            let is_complete = !may_lack_root && self.trace.is_complete_at(last_arrival);
            let timeout_at = last_arrival + if is_complete { SETTLE } else { IDLE };
            deadline = self.compute_push_time(timeout_at.max(acknowledged_at));
        }
        let root = span
            .turn_id
            .and_then(|turn_id| self.trace.spans.get(&turn_id))
            .filter(|_| !may_lack_root);
        match root
            .and_then(|root| root.acknowledged_at)
            .filter(|closed_at| *closed_at >= acknowledged_at)
        {
            Some(closed_at) => {
                deadline.min(self.compute_push_time(self.compute_intake_time(closed_at) + IDLE))
            }
            None => deadline,
        }
    }
}

/// Moves `time` to `latency` after each of `waits` that has begun by then. `waits` must be sorted
/// by start time.
fn extend_by_waits<'a>(waits: impl Iterator<Item = &'a Wait>, mut time: u64, latency: u64) -> u64 {
    for wait in waits {
        if *wait.interval.start() <= time {
            time = time.max(wait.interval.end() + latency);
        }
    }
    time
}
