//! The client of an OpenAI-compatible model: one streamed chat completion for each call.

use serde_json::{Value, json};

use crate::http::{Call, Client};
use crate::turn::{Failure, ModelReply, ToolCall};

#[derive(Clone)]
pub struct ModelClient {
    pub base_url: String,
    pub name: String,
    pub api_key: String,
}

impl ModelClient {
    pub async fn request_completion(
        &self,
        messages: &[Value],
        tool_names: &[String],
    ) -> Result<ModelReply, Failure> {
        let tools: Vec<_> = tool_names
            .iter()
            .map(|name| json!({"type": "function", "function": {"name": name}}))
            .collect();
        let body =
            json!({"model": self.name, "stream": true, "messages": messages, "tools": tools});
        let call = Call::new_post(&format!("{}/chat/completions", self.base_url))
            .with_bearer_token(&self.api_key)
            .with_json(&body);
        match call.send_request_with_client(&Client::new_http1()).await {
            Ok(reply) if reply.status == 200 => Ok(self.parse_stream(&reply.to_text())),
            Ok(reply) => Err(Failure {
                error_type: "invalid_request".into(),
                message: format!("{}: {}", reply.status, reply.to_text()),
            }),
            Err(error) => Err(Failure {
                error_type: "transient".into(),
                message: error.to_string(),
            }),
        }
    }

    /// Each tool call must be complete within one event.
    fn parse_stream(&self, stream: &str) -> ModelReply {
        let mut text = String::new();
        let mut tool_calls = Vec::new();
        let mut usage = Value::Null;
        let events = stream
            .lines()
            .filter_map(|line| serde_json::from_str::<Value>(line.strip_prefix("data: ")?).ok());
        for event in events {
            let delta = &event["choices"][0]["delta"];
            text.push_str(delta["content"].as_str().unwrap_or_default());
            tool_calls.extend(
                delta["tool_calls"]
                    .as_array()
                    .into_iter()
                    .flatten()
                    .map(parse_tool_call),
            );
            if event["usage"].is_object() {
                usage = event["usage"].clone();
            }
        }
        let read_count = |pointer| {
            usage
                .pointer(pointer)
                .and_then(Value::as_u64)
                .unwrap_or_default()
        };
        let cached_tokens = read_count("/prompt_tokens_details/cached_tokens");
        ModelReply {
            provider: "custom".into(),
            model: self.name.clone(),
            text,
            finish_reason: if tool_calls.is_empty() {
                "stop"
            } else {
                "tool-calls"
            }
            .into(),
            tool_calls,
            input_tokens: read_count("/prompt_tokens").saturating_sub(cached_tokens),
            output_tokens: read_count("/completion_tokens"),
            cached_tokens,
            cost_usd: None,
        }
    }
}

fn parse_tool_call(call: &Value) -> ToolCall {
    let read_text = |pointer| {
        call.pointer(pointer)
            .and_then(Value::as_str)
            .unwrap_or_default()
    };
    ToolCall {
        id: read_text("/id").into(),
        name: read_text("/function/name").into(),
        arguments: serde_json::from_str(read_text("/function/arguments")).unwrap_or_default(),
    }
}
