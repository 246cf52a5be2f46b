//! What the Runtime, its callers and its tools do in one schedule.

use fastrand::Rng;

use super::scenario::{IDLE, WorkloadSize};
use crate::spans::*;

/// Identifies a trace until a command has given it its id.
pub type TraceKey = u64;

/// A made-up GitHub token, which must reach neither the ingest nor the journal.
pub const CREDENTIAL: &str = concat!("ghp_", "q7Zr2LmX9vKd4TbW8nYc1HsF6jPa3UeG5oRi");

/// The traces of a span. They differ once its turn has been steered.
#[derive(Clone, Copy)]
pub struct SpanTraces {
    /// The Runtime's log has the span under the trace in which its turn began.
    pub original_trace_key: TraceKey,
    pub exported_trace_key: TraceKey,
}

impl SpanTraces {
    fn new(trace_key: TraceKey) -> Self {
        Self {
            original_trace_key: trace_key,
            exported_trace_key: trace_key,
        }
    }
}

pub enum WorkloadEvent {
    /// Starts or steers a turn, under `traces.exported`. A caller with a span chooses the trace id.
    Command {
        traces: SpanTraces,
        caller_span_id: Option<u64>,
    },
    SpanEnd {
        traces: SpanTraces,
        span: Box<Span>,
    },
}

#[derive(Default)]
pub struct Workload {
    /// Each with its time.
    pub events: Vec<(u64, WorkloadEvent)>,
    pub ended_at: u64,
    last_span_id: u64,
}

impl Workload {
    pub fn new(rng: &mut Rng, size: WorkloadSize) -> Self {
        let mut workload = Self::default();
        let trace_count = match size {
            WorkloadSize::OverBudget => 24,
            WorkloadSize::OversizedTrace | WorkloadSize::ReusedTraceId => 2,
            WorkloadSize::Small => rng.u64(2..7),
        };
        for trace_key in 1..=trace_count {
            let padding_bytes = match size {
                WorkloadSize::OverBudget => rng.usize(4000..24_000),
                WorkloadSize::OversizedTrace if trace_key == 1 => 6 << 20,
                _ => 0,
            };
            let reuses_trace_id = size == WorkloadSize::ReusedTraceId && trace_key == 1;
            let turn_count = if reuses_trace_id {
                16
            } else {
                1 + u64::from(rng.u8(..6) == 0)
            };
            let mut start = EPOCH + rng.u64(500..30_000);
            for _ in 0..turn_count {
                let has_caller = turn_count > 1 || rng.bool();
                let end = workload.add_turn(rng, trace_key, start, has_caller, padding_bytes);
                start = if reuses_trace_id {
                    start + rng.u64(500..9000)
                } else {
                    end + rng.u64(100..25_000)
                };
            }
        }
        workload
    }

    fn allocate_span_id(&mut self) -> u64 {
        self.last_span_id += 1;
        self.last_span_id
    }

    fn add_span(&mut self, traces: SpanTraces, mut span: Span, start: u64, end: u64) {
        if span.id().is_multiple_of(11) {
            span = span.with_error_status();
        }
        if span.id() % 5 == 3 {
            span = span.with_attribute(
                "command",
                build_string_value(&format!("git push with {CREDENTIAL}")),
            );
        }
        self.events.push((
            end,
            WorkloadEvent::SpanEnd {
                traces,
                span: Box::new(span.with_time_range(start, end)),
            },
        ));
        self.ended_at = self.ended_at.max(end);
    }

    /// Returns when the turn ends.
    fn add_turn(
        &mut self,
        rng: &mut Rng,
        key: TraceKey,
        start: u64,
        has_caller: bool,
        padding_bytes: usize,
    ) -> u64 {
        let turn_id = self.allocate_span_id();
        let caller_span_id = has_caller.then(|| self.allocate_span_id());
        let mut traces = SpanTraces::new(key);
        // A trigger starts a turn with no request through the proxy.
        if has_caller || rng.u8(..4) > 0 {
            self.events.push((
                start,
                WorkloadEvent::Command {
                    traces,
                    caller_span_id,
                },
            ));
        }
        let mut now = start + 5;
        for step_index in 0..rng.u8(1..5) {
            let chat_id = self.allocate_span_id();
            let end = now + rng.u64(200..6000);
            self.add_span(
                traces,
                build_chat_span(0, chat_id, turn_id).with_padding(padding_bytes),
                now,
                end,
            );
            if rng.u8(..4) == 0 {
                const REMOTE_PARENT_FLAGS: u32 = 0x300;
                let flags = if rng.bool() { REMOTE_PARENT_FLAGS } else { 0 };
                let tool_span = Span {
                    flags,
                    ..build_span(0, self.allocate_span_id(), chat_id)
                };
                self.add_span(SpanTraces::new(key), tool_span, now + 20, end - 20);
            }
            now = end;
            match rng.u8(..16) {
                0 | 1 => now = self.add_pause(rng, traces, turn_id, now),
                2 if step_index == 0 => traces = self.add_steering_command(rng, key, now),
                3 => return now,
                4 | 5 => now = self.add_subagent(rng, traces, turn_id, now),
                _ => {}
            }
        }
        self.add_span(traces, build_root_span(0, turn_id), start + 5, now + 1);
        if let Some(span_id) = caller_span_id {
            let end = if rng.bool() { start + 14 } else { now + 9 };
            self.add_span(
                SpanTraces::new(key),
                build_span(0, span_id, 0),
                start - 2,
                end,
            );
        }
        now + 9
    }

    /// Returns when the subagent ends.
    fn add_subagent(&mut self, rng: &mut Rng, traces: SpanTraces, turn_id: u64, start: u64) -> u64 {
        let subagent_id = self.allocate_span_id();
        let chat_id = self.allocate_span_id();
        let chat_end = start + rng.u64(200..3000);
        let end = chat_end + rng.u64(1..3 * IDLE / 2);
        self.add_span(
            traces,
            build_subagent_chat_span(0, chat_id, turn_id, subagent_id),
            start,
            chat_end,
        );
        self.add_span(
            traces,
            build_subagent_span(0, subagent_id, turn_id, "support/researcher"),
            start,
            end,
        );
        end
    }

    /// Returns when the turn resumes.
    fn add_pause(&mut self, rng: &mut Rng, traces: SpanTraces, turn_id: u64, start: u64) -> u64 {
        let end = start + rng.u64(1000..2 * IDLE);
        for (name, time) in [("turn.paused", start + 1), ("interaction.answered", end)] {
            let marker = Span {
                name: name.into(),
                ..build_turn_span(0, self.allocate_span_id(), turn_id, name)
            };
            self.add_span(traces, marker, time, time);
        }
        end
    }

    /// Returns the traces of the rest of the turn, which is exported under the steering command's
    /// trace id.
    fn add_steering_command(
        &mut self,
        rng: &mut Rng,
        original_trace_key: TraceKey,
        start: u64,
    ) -> SpanTraces {
        let traces = SpanTraces {
            original_trace_key,
            exported_trace_key: 1000 + self.allocate_span_id(),
        };
        let caller_span_id = rng.bool().then(|| self.allocate_span_id());
        self.events.push((
            start + 1,
            WorkloadEvent::Command {
                traces,
                caller_span_id,
            },
        ));
        if let Some(span_id) = caller_span_id {
            self.add_span(
                SpanTraces::new(traces.exported_trace_key),
                build_span(0, span_id, 0),
                start,
                start + 16,
            );
        }
        traces
    }
}
