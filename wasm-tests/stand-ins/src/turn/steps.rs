//! The steps of a turn, and the span that the Runtime exports for each.

use serde_json::{Value, json};

use super::content::{ContentFormat, add_content, build_messages};
use super::{ANSWERED_MARKER, PAUSED_MARKER, SPAN_KIND_CLIENT, SPAN_KIND_INTERNAL};
use crate::otlp::{Span, Status, build_attributes};

pub(super) const OUTPUT_MESSAGES_KEY: &str = "gen_ai.output.messages";

#[derive(Clone, Debug)]
pub(crate) struct ToolCall {
    pub id: String,
    /// `SERVER__TOOL` for an MCP tool, or a subagent's id.
    pub name: String,
    pub arguments: Value,
}

#[derive(Clone, Debug)]
pub(crate) struct ModelReply {
    pub provider: String,
    pub model: String,
    pub text: String,
    pub finish_reason: String,
    pub tool_calls: Vec<ToolCall>,
    /// Excludes `cached_tokens`.
    pub input_tokens: u64,
    pub output_tokens: u64,
    pub cached_tokens: u64,
    /// `None` for a custom model, which has no price.
    pub cost_usd: Option<f64>,
}

#[derive(Clone, Debug)]
pub(crate) struct Failure {
    pub error_type: String,
    pub message: String,
}

pub(crate) enum TurnStep {
    ModelCall(Result<ModelReply, Failure>),
    ToolCall {
        call: ToolCall,
        result: Value,
    },
    /// `path` is `AGENT/SUBAGENT`, and `call_id` is the tool call that started the run.
    SubagentRun {
        path: String,
        call_id: String,
        outcome: Result<String, Failure>,
    },
    Paused,
    Answered,
}

impl TurnStep {
    /// A span with no ids, times or turn attributes.
    pub(super) fn into_span(self, content: ContentFormat) -> Span {
        match self {
            Self::ModelCall(Ok(reply)) => build_model_span(&reply, content),
            Self::ModelCall(Err(failure)) => {
                let mut span = build_span(
                    "chat",
                    SPAN_KIND_CLIENT,
                    json!({"gen_ai.operation.name": "chat"}),
                );
                set_outcome(&mut span, content, &Err(failure));
                span
            }
            Self::ToolCall { call, result } => build_tool_span(call, result, content),
            Self::SubagentRun {
                path,
                call_id,
                outcome,
            } => build_subagent_span(&path, &call_id, &outcome, content),
            Self::Paused => build_marker(PAUSED_MARKER),
            Self::Answered => build_marker(ANSWERED_MARKER),
        }
    }
}

/// Records an agent's answer as the span's output, or its failure as the span's status.
pub(super) fn set_outcome(
    span: &mut Span,
    content: ContentFormat,
    outcome: &Result<String, Failure>,
) {
    match outcome {
        Ok(answer) => add_content(
            span,
            content,
            OUTPUT_MESSAGES_KEY,
            build_messages("assistant", answer),
        ),
        Err(failure) => {
            let message = if content == ContentFormat::Off {
                ""
            } else {
                &failure.message
            };
            span.status = Some(Status {
                code: 2,
                message: message.into(),
            });
            span.attributes
                .extend(build_attributes(json!({"error.type": failure.error_type})));
        }
    }
}

pub(super) fn build_span(name: &str, kind: i32, members: Value) -> Span {
    let status = Some(Status {
        code: 1,
        message: String::new(),
    });
    Span {
        name: name.into(),
        kind,
        status,
        attributes: build_attributes(members),
        ..Span::default()
    }
}

fn build_marker(name: &str) -> Span {
    Span {
        status: Some(Status::default()),
        ..build_span(name, SPAN_KIND_INTERNAL, json!({}))
    }
}

fn build_model_span(reply: &ModelReply, content: ContentFormat) -> Span {
    let mut members = json!({
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": reply.provider,
        "gen_ai.response.model": reply.model,
        "gen_ai.response.finish_reasons": [reply.finish_reason],
        "gen_ai.usage.input_tokens": reply.input_tokens,
        "gen_ai.usage.output_tokens": reply.output_tokens,
        "gen_ai.usage.cache_read.input_tokens": reply.cached_tokens,
        "nylorun.usage.source": "gate",
    });
    if let Some(cost_usd) = reply.cost_usd {
        members["nylorun.usage.cost_usd"] = json!(cost_usd);
    }
    let mut parts = Vec::new();
    if !reply.text.is_empty() {
        parts.push(json!({"type": "text", "content": reply.text}));
    }
    for call in &reply.tool_calls {
        parts.push(json!({"type": "tool_call", "id": call.id, "name": call.name, "arguments": call.arguments}));
    }
    let mut span = build_span(&format!("chat {}", reply.model), SPAN_KIND_CLIENT, members);
    add_content(
        &mut span,
        content,
        OUTPUT_MESSAGES_KEY,
        json!([{"role": "assistant", "parts": parts}]),
    );
    span
}

fn build_tool_span(call: ToolCall, result: Value, content: ContentFormat) -> Span {
    let members = json!({
        "gen_ai.operation.name": "execute_tool",
        "gen_ai.tool.name": call.name,
        "gen_ai.tool.call.id": call.id,
        "nylorun.tool.kind": "mcp",
        "nylorun.tool.identity": call.name.rsplit("__").next(),
        "nylorun.tool.status": "completed",
    });
    let mut span = build_span(
        &format!("execute_tool {}", call.name),
        SPAN_KIND_INTERNAL,
        members,
    );
    add_content(
        &mut span,
        content,
        "gen_ai.tool.call.arguments",
        call.arguments,
    );
    add_content(&mut span, content, "gen_ai.tool.call.result", result);
    span
}

fn build_subagent_span(
    path: &str,
    call_id: &str,
    outcome: &Result<String, Failure>,
    content: ContentFormat,
) -> Span {
    let name = path.rsplit('/').next().unwrap_or(path);
    let members = json!({
        "gen_ai.operation.name": "invoke_agent",
        "gen_ai.agent.id": name,
        "gen_ai.agent.name": name,
        "gen_ai.tool.call.id": call_id,
        "nylorun.agent.path": path,
        "nylorun.subagent.status": if outcome.is_ok() { "completed" } else { "failed" },
    });
    let mut span = build_span(&format!("invoke_agent {name}"), SPAN_KIND_INTERNAL, members);
    set_outcome(&mut span, content, outcome);
    span
}
