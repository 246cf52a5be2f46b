//! A session on the suite's agent, and the commands that an application sends to it.

use serde_json::{Value, json};
use stand_ins::http::Call;
use stand_ins::otlp::{Id, format_traceparent};
use stand_ins::runtime::add_request_ids;
use stand_ins::turn::TurnGenerator;
use stand_ins::wait::wait_until_some;

use super::{AGENT, Fixture, generate_unique_text, percent_encode, send_successful_call};

/// The span of an application, in a new trace, and the unique text of the message that it sends.
pub struct Caller {
    pub trace_id: Id,
    pub span_id: Id,
    pub text: String,
}

impl Caller {
    pub fn generate_caller() -> Self {
        let mut generator = TurnGenerator::new(fastrand::u64(..));
        Self {
            trace_id: generator.generate_id(16),
            span_id: generator.generate_id(8),
            text: generate_unique_text("question"),
        }
    }

    pub fn add_traceparent(&self, call: Call) -> Call {
        call.with_header(
            "traceparent",
            format_traceparent(&self.trace_id, &self.span_id),
        )
    }
}

pub struct Session {
    pub id: String,
    path: String,
    fixture: &'static Fixture,
}

impl Session {
    /// Its id has characters that a path must percent-encode.
    pub async fn open_conversation(fixture: &'static Fixture) -> Self {
        let id = generate_unique_text("people/Zoë 100%");
        let path = format!("/v1/sessions/{}", percent_encode(&id));
        let body = json!({"requestId": generate_unique_text("open"), "agent": AGENT});
        send_successful_call(fixture.target.build_call("PUT", &path).with_json(&body)).await;
        Self { id, path, fixture }
    }

    pub fn build_command(&self, command: Value) -> Call {
        self.fixture
            .target
            .build_call("POST", &format!("{}/commands", self.path))
            .with_json(&add_request_ids(&command))
    }

    /// `delivery` is `queue`, `steer` or `reject`. Returns the body of the reply.
    pub async fn send_message(&self, caller: &Caller, delivery: Option<&str>) -> Value {
        let mut command = json!({"type": "message", "content": caller.text});
        if let Some(delivery) = delivery {
            command["delivery"] = json!(delivery);
        }
        send_successful_call(caller.add_traceparent(self.build_command(command))).await
    }

    /// Sends a message to the idle session, and returns the id of its turn.
    pub async fn start_turn(&self, caller: &Caller) -> String {
        self.send_message(caller, None).await["turnId"]
            .as_str()
            .expect("the reply has turnId")
            .into()
    }

    /// Runs a turn of one model call, and returns its id once the feed says that it completed.
    pub async fn run_short_turn(&self) -> String {
        let caller = Caller::generate_caller();
        let turn_id = self.start_turn(&caller).await;
        self.fixture
            .model
            .take_request(&caller.text)
            .await
            .reply_with_text("Done.");
        self.wait_for_feed_status(&turn_id, "completed").await;
        turn_id
    }

    /// Approves the tool call that the paused turn waits for, from a trace of its own.
    pub async fn approve_tool_call(&self) {
        let session = send_successful_call(self.fixture.target.build_call("GET", &self.path)).await;
        let interaction_id = &session["waits"][0]["interaction"]["id"];
        let command = self.build_command(
            json!({"type": "approve", "interactionId": interaction_id, "approved": true}),
        );
        send_successful_call(Caller::generate_caller().add_traceparent(command)).await;
    }

    pub async fn cancel_turn(&self) {
        send_successful_call(self.build_command(json!({"type": "cancel"}))).await;
    }

    /// The parameter that narrows the feed to this session.
    pub fn build_feed_filter(&self) -> String {
        format!("sessionId={}", percent_encode(&self.id))
    }

    /// Returns the turn's row.
    pub async fn wait_for_feed_status(&self, turn_id: &str, status: &str) -> Value {
        wait_until_some(
            &format!("the feed to list turn {turn_id} as {status}"),
            async || {
                let page = self.fixture.read_feed(&self.build_feed_filter()).await;
                page["turns"]
                    .as_array()?
                    .iter()
                    .find(|row| row["turnId"] == turn_id && row["status"] == status)
                    .cloned()
            },
        )
        .await
    }
}
