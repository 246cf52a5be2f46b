//! Seeded turns in the shape that the Runtime exports.

mod content;
mod lifecycle;
mod planner;
mod recording;
mod steps;

use std::time::{SystemTime, UNIX_EPOCH};

pub use content::ContentFormat;
pub use lifecycle::Turn;
pub(crate) use recording::{AgentRun, TurnTotals};
use serde_json::{Value, json};
pub(crate) use steps::{Failure, ModelReply, ToolCall, TurnStep};

use crate::otlp::{Id, Span, Status, to_hex};

pub const AGENT: &str = "support";
pub const SUBAGENT: &str = "researcher";
pub const MODEL: &str = "claude-sonnet-4-6";
pub const ANSWER: &str = "Your parcel left Lyon this morning.";
pub const SUBAGENT_ANSWER: &str = "The depot scanned it at 06:10.";
pub const FAILURE_MESSAGE: &str = "the model gate timed out";
pub const FAILURE_TYPE: &str = "model_timeout";
pub const PAUSED_MARKER: &str = "turn.paused";
pub const ANSWERED_MARKER: &str = "interaction.answered";
pub const COST_PER_CALL: f64 = 0.003125;

const NANOS_PER_MILLISECOND: u64 = 1_000_000;
const SPAN_KIND_INTERNAL: i32 = 1;
const SPAN_KIND_SERVER: i32 = 2;
const SPAN_KIND_CLIENT: i32 = 3;

/// The Runtime version that a stand-in or a turn emulates.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum RuntimeVersion {
    /// Runtime 0.88, which accepts only protocol 23.
    #[default]
    Protocol23,
    /// An older Runtime, which accepts protocols 16 to 18. Its root has `gen_ai.agent.id`, and its
    /// marker for an answer is `command.approve` or `command.respond`.
    Protocol18,
}

/// A subagent's run, which replaces the first tool call of its parent agent.
#[derive(Clone, Debug)]
pub struct Subagent {
    /// The number of model calls. Consecutive calls are separated by a tool call.
    pub step_count: usize,
    /// Its last model call fails, and so does the run. The turn continues.
    pub is_failed: bool,
    /// A nested run, which 0.88 does not allow.
    pub subagent: Option<Box<Subagent>>,
}

impl Default for Subagent {
    fn default() -> Self {
        Self {
            step_count: 2,
            is_failed: false,
            subagent: None,
        }
    }
}

#[derive(Clone, Debug)]
pub struct TurnShape {
    /// The number of model calls. Consecutive calls are separated by a tool call, so a turn with no
    /// subagent or pause has twice this many spans.
    pub step_count: usize,
    pub content: ContentFormat,
    /// Bytes of prose added to each model call's output.
    pub padding_bytes: usize,
    pub user_input: String,
    pub is_failed: bool,
    /// The turn pauses for approval before its first tool call, even a subagent's. That adds a
    /// marker for the pause and one for the answer.
    pub needs_approval: bool,
    pub subagent: Option<Subagent>,
    pub version: RuntimeVersion,
}

impl Default for TurnShape {
    fn default() -> Self {
        Self {
            step_count: 3,
            content: ContentFormat::Structured,
            padding_bytes: 0,
            user_input: "Où en est mon colis ? 📦".into(),
            is_failed: false,
            needs_approval: false,
            subagent: None,
            version: RuntimeVersion::default(),
        }
    }
}

/// Deterministic for a given seed, except for timestamps, which start at the current time.
pub struct TurnGenerator {
    pub rng: fastrand::Rng,
}

impl TurnGenerator {
    pub fn new(seed: u64) -> Self {
        Self {
            rng: fastrand::Rng::with_seed(seed),
        }
    }

    pub fn generate_id(&mut self, byte_count: usize) -> Id {
        (0..byte_count).map(|_| self.rng.u8(..)).collect()
    }

    /// A parentless 20 ms server span in a new trace.
    pub fn generate_span(&mut self, name: &str) -> Span {
        let start = now_nanos();
        Span {
            trace_id: self.generate_id(16),
            span_id: self.generate_id(8),
            name: name.into(),
            kind: SPAN_KIND_SERVER,
            start_time_unix_nano: start,
            end_time_unix_nano: start + 20 * NANOS_PER_MILLISECOND,
            status: Some(Status {
                code: 1,
                message: String::new(),
            }),
            ..Default::default()
        }
    }

    pub fn generate_child_span(&mut self, parent: &Span, name: &str) -> Span {
        Span {
            trace_id: parent.trace_id.clone(),
            parent_span_id: parent.span_id.clone(),
            kind: SPAN_KIND_INTERNAL,
            ..self.generate_span(name)
        }
    }

    pub fn generate_turns(&mut self, count: usize, shape: &TurnShape) -> Vec<Turn> {
        (0..count).map(|_| self.generate_turn(shape)).collect()
    }

    /// A turn with no caller, in a new session and a new trace.
    pub fn generate_turn(&mut self, shape: &TurnShape) -> Turn {
        let session = format!("s-{}", to_hex(&self.generate_id(8)));
        self.generate_session_turn(&session, shape)
    }

    pub(crate) fn generate_turn_id(&mut self) -> String {
        [4, 2, 2, 2, 6]
            .map(|byte_count| to_hex(&self.generate_id(byte_count)))
            .join("-")
    }

    pub fn generate_session_turn(&mut self, session: &str, shape: &TurnShape) -> Turn {
        planner::plan_turn(self, session, shape)
    }

    /// Randomly interleaves the spans of `turns`, preserving the order within each turn.
    pub fn interleave_spans(&mut self, turns: &[Turn]) -> Vec<Span> {
        let mut order: Vec<_> = turns
            .iter()
            .enumerate()
            .flat_map(|(index, turn)| vec![index; turn.spans.len()])
            .collect();
        self.rng.shuffle(&mut order);
        let mut span_iterators: Vec<_> = turns.iter().map(|turn| turn.spans.iter()).collect();
        order
            .into_iter()
            .filter_map(|index| span_iterators[index].next().cloned())
            .collect()
    }
}

pub fn now_nanos() -> u64 {
    SystemTime::now()
        .duration_since(UNIX_EPOCH)
        .expect("the system time is after the Unix epoch")
        .as_nanos() as u64
}

pub fn build_tool_arguments() -> Value {
    json!({"hint": null, "parcel": 8052})
}

pub fn build_tool_result() -> Value {
    json!({"depot": "Lyon", "status": "in transit"})
}
