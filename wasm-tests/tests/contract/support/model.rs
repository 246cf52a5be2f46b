//! A mock OpenAI-compatible model. Each request blocks until a test dequeues it and supplies the
//! reply.

use std::io;
use std::sync::{Arc, Mutex};

use bytes::Bytes;
use hyper::{Request, Response};
use serde_json::{Value, json};
use stand_ins::http::{Body, Handler, build_response};
use stand_ins::otlp::JSON;
use stand_ins::wait::wait_until_some;
use tokio::sync::oneshot;

use super::generate_unique_text;

pub const MODEL: &str = "scripted-1";
/// The usage of every reply. The prompt's tokens include the cached ones.
pub const PROMPT_TOKENS: u64 = 1000;
pub const CACHED_TOKENS: u64 = 600;
pub const COMPLETION_TOKENS: u64 = 50;

#[derive(Default)]
pub struct MockModel {
    pending_requests: Mutex<Vec<ModelRequest>>,
}

pub struct ModelRequest {
    body: Value,
    reply: oneshot::Sender<Response<Body>>,
}

impl Handler for MockModel {
    async fn handle_request(
        self: Arc<Self>,
        request: Request<Bytes>,
    ) -> io::Result<Response<Body>> {
        let (reply, response) = oneshot::channel();
        self.pending_requests.lock().unwrap().push(ModelRequest {
            body: serde_json::from_slice(request.body())?,
            reply,
        });
        response.await.map_err(io::Error::other)
    }
}

impl MockModel {
    /// Waits for a request that has `text` as a user's message.
    pub async fn take_request(&self, text: &str) -> ModelRequest {
        wait_until_some(
            &format!("a model call with the message {text:?}"),
            async || {
                self.pending_requests
                    .lock()
                    .unwrap()
                    .extract_if(.., |request| request.has_user_message(text))
                    .next()
            },
        )
        .await
    }
}

impl ModelRequest {
    pub fn has_user_message(&self, text: &str) -> bool {
        let mut messages = self.body["messages"].as_array().into_iter().flatten();
        messages.any(|message| {
            message["role"] == "user"
                && (message["content"] == text || message["content"][0]["text"] == text)
        })
    }

    pub fn reply_with_text(self, text: &str) {
        self.stream_reply(json!({"role": "assistant", "content": text}), "stop");
    }

    /// Replies with a call of the tool or subagent `name`, which the request must offer.
    pub fn call_tool(self, name: &str, arguments: Value) {
        let mut tools = self.body["tools"].as_array().into_iter().flatten();
        assert!(
            tools.any(|tool| tool["function"]["name"] == name),
            "no tool {name} in {}",
            self.body["tools"]
        );
        let function = json!({"name": name, "arguments": arguments.to_string()});
        let call = json!({"index": 0, "id": generate_unique_text("call"), "type": "function", "function": function});
        self.stream_reply(
            json!({"role": "assistant", "tool_calls": [call]}),
            "tool_calls",
        );
    }

    /// Replies with a 400, which the Runtime does not retry.
    pub fn reply_with_error(self, message: &str) {
        self.send_response(build_response(
            400,
            JSON,
            json!({"error": {"message": message}}).to_string(),
        ));
    }

    fn stream_reply(self, delta: Value, finish_reason: &str) {
        let chunk = json!({
            "id": generate_unique_text("completion"),
            "object": "chat.completion.chunk",
            "model": MODEL,
            "choices": [{"index": 0, "delta": delta, "finish_reason": finish_reason}],
            "usage": {
                "prompt_tokens": PROMPT_TOKENS,
                "completion_tokens": COMPLETION_TOKENS,
                "total_tokens": PROMPT_TOKENS + COMPLETION_TOKENS,
                "prompt_tokens_details": {"cached_tokens": CACHED_TOKENS},
            },
        });
        self.send_response(build_response(
            200,
            "text/event-stream",
            format!("data: {chunk}\n\ndata: [DONE]\n\n"),
        ));
    }

    fn send_response(self, response: Response<Body>) {
        assert!(
            self.reply.send(response).is_ok(),
            "the Runtime closed its connection to the model"
        );
    }
}
