//! Builds a turn incrementally. Used for both generated and model-driven turns.

use std::ops::Range;

use serde_json::json;

use super::content::{add_content, build_messages};
use super::lifecycle::INPUT_MESSAGES_KEY;
use super::steps::{Failure, TurnStep, build_span, set_outcome};
use super::{ContentFormat, RuntimeVersion, SPAN_KIND_INTERNAL, Turn, TurnGenerator, now_nanos};
use crate::otlp::{Id, Span, build_attributes, get_scalar, to_hex};

/// One run of the turn's agent or of a subagent. Its `invoke_agent` span is the parent of its
/// steps.
#[derive(Clone, Debug)]
pub(crate) struct AgentRun {
    pub span_id: Id,
    /// `AGENT`, or `AGENT/SUBAGENT`.
    pub path: String,
}

impl AgentRun {
    pub fn start_subagent(&self, name: &str, span_id: Id) -> Self {
        Self {
            span_id,
            path: format!("{}/{name}", self.path),
        }
    }

    pub fn subagent_name(&self) -> Option<&str> {
        self.path.rsplit_once('/').map(|(_, name)| name)
    }
}

/// The sums over a turn's successful model calls, those of its subagents included.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct TurnTotals {
    pub steps: u64,
    pub tokens: u64,
    pub cost_usd: f64,
}

impl Turn {
    /// A turn with no steps yet, in a new trace. It starts now.
    pub(crate) fn open_turn(
        generator: &mut TurnGenerator,
        session: &str,
        agent: &str,
        user_input: &str,
        content: ContentFormat,
        version: RuntimeVersion,
    ) -> Self {
        let id = generator.generate_turn_id();
        let mut members = json!({
            "gen_ai.operation.name": "invoke_agent",
            "gen_ai.agent.name": agent,
            "nylorun.manifest.version": 3,
        });
        if version == RuntimeVersion::Protocol18 {
            members["gen_ai.agent.id"] = json!(format!("users/u1/{agent}"));
        }
        let now = now_nanos();
        let mut root = Span {
            trace_id: generator.generate_id(16),
            span_id: generator.generate_id(8),
            start_time_unix_nano: now,
            end_time_unix_nano: now,
            ..build_span(
                &format!("invoke_agent {agent}"),
                SPAN_KIND_INTERNAL,
                members,
            )
        };
        add_turn_attributes(&mut root, session, &id);
        add_content(
            &mut root,
            content,
            INPUT_MESSAGES_KEY,
            build_messages("user", user_input),
        );
        let trace_id = root.trace_id.clone();
        Self {
            session: session.into(),
            id,
            trace_id,
            spans: vec![root],
            content,
            version,
            first_root: None,
        }
    }

    pub(crate) fn get_root_run(&self) -> AgentRun {
        let name = get_scalar(&self.root().attributes, "gen_ai.agent.name");
        AgentRun {
            span_id: self.root().span_id.clone(),
            path: name.as_str().unwrap_or_default().into(),
        }
    }

    /// Adds the span of a step of `agent_run` before the root. `time_range` is in nanoseconds since
    /// the Unix epoch.
    pub(crate) fn append_step(
        &mut self,
        agent_run: &AgentRun,
        span_id: Id,
        time_range: Range<u64>,
        step: TurnStep,
    ) {
        let effect_kind = match step {
            TurnStep::ModelCall(_) => Some("model"),
            TurnStep::ToolCall { .. } => Some("tool"),
            _ => None,
        };
        let is_answer = matches!(step, TurnStep::Answered);
        let mut span = Span {
            trace_id: self.root().trace_id.clone(),
            span_id,
            parent_span_id: agent_run.span_id.clone(),
            start_time_unix_nano: time_range.start,
            end_time_unix_nano: time_range.end,
            ..step.into_span(self.content)
        };
        if is_answer && self.version == RuntimeVersion::Protocol18 {
            span.name = "command.approve".into();
        }
        add_turn_attributes(&mut span, &self.session, &self.id);
        let index = self.steps().len();
        if let Some(kind) = effect_kind {
            span.attributes.extend(build_attributes(
                json!({"nylorun.effect.id": format!("{}:{kind}:{index}", self.id)}),
            ));
            if let Some(name) = agent_run.subagent_name() {
                span.attributes
                    .extend(build_attributes(json!({"gen_ai.agent.id": name})));
            }
        }
        self.spans.insert(index, span);
        self.root_mut().end_time_unix_nano = time_range.end;
    }

    /// Gives the root its status, its totals, and its answer or failure.
    pub(crate) fn close_turn(&mut self, outcome: &Result<String, Failure>) {
        self.set_status(if outcome.is_ok() {
            "completed"
        } else {
            "failed"
        });
        let content = self.content;
        set_outcome(self.root_mut(), content, outcome);
    }

    /// Sets the root's `nylorun.turn.status`, and its totals for the steps so far.
    pub(super) fn set_status(&mut self, status: &str) {
        let totals = self.sum_totals();
        let replacements = build_attributes(json!({
            "nylorun.turn.status": status,
            "nylorun.turn.steps": totals.steps,
            "nylorun.turn.tokens": totals.tokens,
            "nylorun.usage.cost_usd": totals.cost_usd,
        }));
        let root = self.root_mut();
        root.attributes.retain(|pair| {
            replacements
                .iter()
                .all(|replacement| replacement.key != pair.key)
        });
        root.attributes.extend(replacements);
    }

    pub(crate) fn sum_totals(&self) -> TurnTotals {
        const TOKEN_KEYS: [&str; 3] = [
            "gen_ai.usage.input_tokens",
            "gen_ai.usage.output_tokens",
            "gen_ai.usage.cache_read.input_tokens",
        ];
        let mut totals = TurnTotals::default();
        for span in self.steps() {
            let tokens: u64 = TOKEN_KEYS
                .iter()
                .filter_map(|key| get_scalar(&span.attributes, key).as_u64())
                .sum();
            totals.steps += u64::from(tokens > 0);
            totals.tokens += tokens;
            totals.cost_usd += get_scalar(&span.attributes, "nylorun.usage.cost_usd")
                .as_f64()
                .unwrap_or_default();
        }
        totals
    }
}

fn add_turn_attributes(span: &mut Span, session: &str, turn_id: &str) {
    let common_attributes = json!({
        "gen_ai.conversation.id": session,
        "nylorun.turn.id": turn_id,
        // Opaque, and different for each span.
        "nylorun.event.cursor": to_hex(&span.span_id).repeat(2),
        "nylorun.source.kind": "harness",
        "nylorun.evidence": "claimed",
    });
    span.attributes
        .splice(..0, build_attributes(common_attributes));
}
