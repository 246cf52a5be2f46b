//! The four routes that can start a turn: a session's commands, AG-UI, A2A and MCP.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http_body_util::{BodyExt, channel::Channel};
use hyper::{HeaderMap, Response};
use serde_json::{Value, json};
use tokio::sync::oneshot;
use tokio::time::timeout;

use super::RuntimeState;
use super::routes::{
    build_error_response, build_json_response, refuse_unknown_agent, refuse_unknown_session,
};
use super::sessions::Message;
use crate::http::{Body, build_response, get_header};
use crate::otlp::{Id, parse_traceparent};

const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(15);

impl RuntimeState {
    pub(super) fn handle_command(
        self: &Arc<Self>,
        session: &str,
        headers: &HeaderMap,
        body: &Value,
    ) -> Response<Body> {
        if !(body["requestId"].is_string() && body["idempotencyKey"].is_string()) {
            return build_error_response(
                400,
                "request_rejected",
                "A command is JSON with requestId and idempotencyKey",
            );
        }
        if self.has_model() && !self.has_session(session) {
            return refuse_unknown_session();
        }
        let context = self.extract_context(session, "/v1/sessions/{sessionId}/commands", headers);
        match body["type"].as_str().unwrap_or_default() {
            "message" => {
                let is_busy = self
                    .sessions
                    .lock()
                    .unwrap()
                    .get_or_insert(session)
                    .find_running_turn()
                    .is_some();
                let is_steering = body["delivery"] == "steer";
                let can_queue =
                    body["delivery"] != "reject" && get_header(headers, "nylorun-protocol") != "16";
                if is_busy && !is_steering && !can_queue {
                    return build_error_response(409, "session_busy", "A turn is running");
                }
                let message = Message {
                    context,
                    text: body["content"].as_str().map(String::from),
                    is_steering,
                };
                return match self.send_message(session, message).0 {
                    Some(turn_id) => {
                        build_json_response(200, json!({"status": "accepted", "turnId": turn_id}))
                    }
                    None => build_json_response(200, json!({"status": "queued"})),
                };
            }
            kind @ ("approve" | "respond") => self.answer_pause(session, kind),
            "cancel" => self.cancel_turn(session),
            kind => {
                return build_error_response(
                    400,
                    "request_rejected",
                    &format!("No command has the type '{kind}'"),
                );
            }
        }
        build_json_response(200, json!({"status": "accepted"}))
    }

    pub(super) fn handle_ag_ui(
        self: &Arc<Self>,
        agent: &str,
        headers: &HeaderMap,
        body: &Value,
    ) -> Response<Body> {
        let Some(session) = self.open_conversation(agent) else {
            return refuse_unknown_agent();
        };
        let context = self.extract_context(&session, "/v1/ag-ui/agents/{agentId}", headers);
        let last_message = body["messages"]
            .as_array()
            .and_then(|messages| messages.last());
        stream_events(self.send_text(
            &session,
            context,
            last_message.and_then(|message| message.get("content")),
        ))
    }

    pub(super) async fn handle_a2a(
        self: &Arc<Self>,
        agent: &str,
        headers: &HeaderMap,
        body: &Value,
    ) -> Response<Body> {
        let Some(session) = self.open_conversation(agent) else {
            return refuse_unknown_agent();
        };
        let context = self.extract_context(&session, "/v1/a2a/agents/{agentId}", headers);
        let status = self
            .send_text(
                &session,
                context,
                body.pointer("/params/message/parts/0/text"),
            )
            .await;
        let state = match status.as_deref() {
            Ok("completed") => "TASK_STATE_COMPLETED",
            Ok("paused") => "TASK_STATE_INPUT_REQUIRED",
            Ok("cancelled") => "TASK_STATE_CANCELED",
            _ => "TASK_STATE_FAILED",
        };
        build_json_response(
            200,
            json!({"jsonrpc": "2.0", "id": body["id"], "result": {"task": {"status": {"state": state}}}}),
        )
    }

    /// Every request is treated as a call of the tool `run_agent`. Its `traceparent` is ignored.
    pub(super) async fn handle_mcp(self: &Arc<Self>, agent: &str, body: &Value) -> Response<Body> {
        let Some(session) = self.open_conversation(agent) else {
            return refuse_unknown_agent();
        };
        let status = self
            .send_text(&session, None, body.pointer("/params/arguments/message"))
            .await;
        let content = json!([{"type": "text", "text": json!({"state": status.ok()}).to_string()}]);
        build_json_response(
            200,
            json!({"jsonrpc": "2.0", "id": body["id"], "result": {"content": content}}),
        )
    }

    /// Returns the session id for a request to an agent's route. With a model, it is a new id,
    /// unknown to callers. Without one, it is the agent's id, so that a test can script the
    /// session.
    fn open_conversation(&self, agent: &str) -> Option<String> {
        let session = if self.has_model() {
            format!("{:032x}", fastrand::u128(..))
        } else {
            agent.into()
        };
        self.open_session(&session, agent)?;
        Some(session)
    }

    fn send_text(
        self: &Arc<Self>,
        session: &str,
        context: Option<(Id, Id)>,
        text: Option<&Value>,
    ) -> oneshot::Receiver<String> {
        let text = text.and_then(Value::as_str).map(String::from);
        self.send_message(
            session,
            Message {
                context,
                text,
                is_steering: false,
            },
        )
        .1
    }

    /// The trace id and parent id that a request gives its turn: the request's own span, where the
    /// Runtime makes one.
    fn extract_context(&self, session: &str, route: &str, headers: &HeaderMap) -> Option<(Id, Id)> {
        let context = parse_traceparent(get_header(headers, "traceparent"));
        if self
            .sessions
            .lock()
            .unwrap()
            .get_or_insert(session)
            .script
            .has_request_span
            && is_sampled(headers)
        {
            let span = self.export_request_span("POST", route, context);
            return Some((span.trace_id, span.span_id));
        }
        context
    }
}

pub fn is_sampled(headers: &HeaderMap) -> bool {
    let traceparent = get_header(headers, "traceparent");
    parse_traceparent(traceparent).is_none() || !traceparent.ends_with(['0', '2'])
}

/// An event stream that stays open until the turn pauses or ends.
fn stream_events(mut status: oneshot::Receiver<String>) -> Response<Body> {
    let (mut sender, body) = Channel::new(1);
    tokio::spawn(async move {
        sender
            .send_data(Bytes::from("data: {\"type\":\"RUN_STARTED\"}\n\n"))
            .await?;
        while timeout(HEARTBEAT_INTERVAL, &mut status).await.is_err() {
            sender.send_data(Bytes::from(": heartbeat\n\n")).await?;
        }
        sender
            .send_data(Bytes::from("data: {\"type\":\"RUN_FINISHED\"}\n\n"))
            .await
    });
    build_response(200, "text/event-stream", "").map(|_| body.boxed())
}
