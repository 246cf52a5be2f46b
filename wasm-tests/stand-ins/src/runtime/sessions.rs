//! Sessions, and the turns that run in them.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use serde_json::{Value, json};
use tokio::sync::{Notify, oneshot};
use tokio::task::AbortHandle;

use super::agent_loop::AgentLoop;
use super::feed::FeedRow;
use super::tenant::Agent;
use super::{HistoricalTurn, RuntimeState};
use crate::otlp::{Id, Span, build_attributes, get_scalar, to_hex};
use crate::turn::{ContentFormat, PAUSED_MARKER, Turn, TurnGenerator, TurnShape, now_nanos};

/// How a session's generated turns run.
#[derive(Clone, Debug)]
pub struct TurnScript {
    pub shape: TurnShape,
    /// The wall-clock delay between spans.
    pub span_interval: Duration,
    /// Stall after this many spans, with no marker, until resumed.
    pub pause_after_steps: Option<usize>,
    /// Export a span for the API request and make it the turn's parent, as newer Runtimes do.
    pub has_request_span: bool,
}

impl Default for TurnScript {
    fn default() -> Self {
        Self {
            shape: TurnShape::default(),
            span_interval: Duration::from_millis(20),
            pause_after_steps: None,
            has_request_span: false,
        }
    }
}

pub struct Message {
    /// The trace id and parent id that the message's request propagates to the turn.
    pub context: Option<(Id, Id)>,
    pub text: Option<String>,
    /// Whether it joins a running turn at that turn's next model call. If there is none, it starts
    /// a turn.
    pub is_steering: bool,
}

impl Message {
    /// Applies the message to `turn`, which another message started. Without a context, it uses
    /// `new_trace_id`.
    fn apply_to_turn(&self, turn: &mut Turn, start_index: usize, new_trace_id: Id) {
        let (trace_id, parent_id) = self.context.clone().unwrap_or((new_trace_id, Id::new()));
        turn.apply_steering(start_index, &trace_id, &parent_id);
        if let Some(text) = &self.text {
            turn.set_root_input(text);
        }
    }
}

/// Sends the status of a message's turn when the turn pauses or ends.
type StatusSender = oneshot::Sender<String>;

pub struct LoggedTurn {
    pub turn: Turn,
    /// The number of spans exported so far.
    exported_count: usize,
    task: Option<AbortHandle>,
    waiters: Vec<StatusSender>,
}

impl LoggedTurn {
    /// The spans so far.
    fn read_spans(&self) -> Vec<Span> {
        self.turn
            .to_logged_spans()
            .into_iter()
            .take(self.exported_count)
            .collect()
    }

    fn is_running(&self) -> bool {
        self.exported_count < self.turn.spans.len()
    }

    /// The `turn.paused` marker, while the turn waits for user input.
    fn find_pause_marker(&self) -> Option<&Span> {
        self.turn.spans[..self.exported_count]
            .last()
            .filter(|span| span.name == PAUSED_MARKER)
    }

    fn get_status(&self) -> String {
        let final_status = get_scalar(&self.turn.root().attributes, "nylorun.turn.status");
        match self.find_pause_marker() {
            Some(_) => "paused".into(),
            None if self.is_running() => "running".into(),
            None => final_status.as_str().unwrap_or("completed").into(),
        }
    }

    /// The index of a generated turn's next model call that accepts steering messages: any call of
    /// the root agent except its first.
    fn find_next_steering_index(&self) -> Option<usize> {
        let accepts_steering = |span: &Span| {
            span.name.starts_with("chat") && span.parent_span_id == self.turn.root().span_id
        };
        (self.exported_count.max(1)..self.turn.spans.len())
            .find(|index| accepts_steering(&self.turn.spans[*index]))
    }
}

#[derive(Default)]
pub struct Session {
    pub script: TurnScript,
    /// The published agent that the session was opened on.
    pub agent: Option<Arc<Agent>>,
    pub turns: Vec<LoggedTurn>,
    pub historical_turns: Vec<HistoricalTurn>,
    pub resume_signal: Arc<Notify>,
    queue: Vec<(Message, StatusSender)>,
}

impl Session {
    /// Empty for an unknown turn.
    pub fn read_spans(&self, turn: &str) -> Vec<Span> {
        let logged_turn = self
            .turns
            .iter()
            .find(|logged_turn| logged_turn.turn.id == turn)
            .map(LoggedTurn::read_spans);
        let read_historical_spans = || {
            self.historical_turns
                .iter()
                .find(|historical_turn| historical_turn.id == turn)
                .map(|historical_turn| historical_turn.generate_turn().spans)
        };
        logged_turn
            .or_else(read_historical_spans)
            .unwrap_or_default()
    }

    pub fn find_running_turn(&mut self) -> Option<&mut LoggedTurn> {
        self.turns
            .iter_mut()
            .rfind(|logged_turn| logged_turn.is_running())
    }

    /// The body of `GET /v1/sessions/{id}`.
    pub fn to_json(&self, id: &str) -> Value {
        let running_turn = self
            .turns
            .iter()
            .rfind(|logged_turn| logged_turn.is_running());
        let status = running_turn
            .or(self.turns.last())
            .map_or("idle".into(), LoggedTurn::get_status);
        let mut body = json!({
            "id": id,
            "status": status,
            "activeTurnId": running_turn.map(|logged_turn| &logged_turn.turn.id),
            "queuedMessages": self.queue.len(),
        });
        if let Some(marker) = running_turn.and_then(LoggedTurn::find_pause_marker) {
            body["waits"] =
                json!([{"interaction": {"id": to_hex(&marker.span_id), "kind": "approval"}}]);
        }
        body
    }
}

pub struct Sessions {
    pub sessions_by_id: HashMap<String, Session>,
    pub generator: TurnGenerator,
}

impl Default for Sessions {
    fn default() -> Self {
        Self {
            sessions_by_id: HashMap::new(),
            generator: TurnGenerator::new(fastrand::u64(..)),
        }
    }
}

impl Sessions {
    pub fn get_or_insert(&mut self, session: &str) -> &mut Session {
        self.sessions_by_id.entry(session.into()).or_default()
    }

    pub fn record_turn(&mut self, turn: Turn) {
        let exported_count = turn.spans.len();
        self.get_or_insert(&turn.session.clone())
            .turns
            .push(LoggedTurn {
                turn,
                exported_count,
                task: None,
                waiters: Vec::new(),
            });
    }

    /// `None` once the turn has ended. A cancelled turn's task can still be running, and must
    /// change nothing.
    pub fn find_running_turn_mut(
        &mut self,
        session: &str,
        turn_id: &str,
    ) -> Option<&mut LoggedTurn> {
        self.get_or_insert(session)
            .find_running_turn()
            .filter(|running_turn| running_turn.turn.id == turn_id)
    }

    /// Moves the queued steering messages into the running turn, from its span `index` on. Returns
    /// their texts.
    pub fn apply_steering(&mut self, session: &str, index: usize) -> Vec<String> {
        let steering_messages: Vec<_> = self
            .get_or_insert(session)
            .queue
            .extract_if(.., |(message, _)| message.is_steering)
            .collect();
        let mut texts = Vec::new();
        for (message, waiter) in steering_messages {
            let new_trace_id = self.generator.generate_id(16);
            let running_turn = self
                .get_or_insert(session)
                .find_running_turn()
                .expect("only a running turn is steered");
            message.apply_to_turn(&mut running_turn.turn, index, new_trace_id);
            running_turn.waiters.push(waiter);
            texts.extend(message.text);
        }
        texts
    }
}

impl RuntimeState {
    /// Exports the span that the Runtime's own SDK makes for a request, and returns it.
    pub(super) fn export_request_span(
        &self,
        method: &str,
        route: &str,
        context: Option<(Id, Id)>,
    ) -> Span {
        let mut span = self
            .sessions
            .lock()
            .unwrap()
            .generator
            .generate_span(&format!("{method} {route}"));
        span.attributes = build_attributes(
            json!({"http.request.method": method, "http.route": route, "nylorun.client": "sdk"}),
        );
        if let Some(context) = context {
            (span.trace_id, span.parent_span_id) = context;
        }
        self.exporter.enqueue_span(span.clone());
        span
    }

    /// Starts a turn, steers the running one, or queues behind it. Returns the id of a turn that it
    /// starts, and a receiver for the status with which the message's turn pauses or ends.
    pub(super) fn send_message(
        self: &Arc<Self>,
        session_id: &str,
        message: Message,
    ) -> (Option<String>, oneshot::Receiver<String>) {
        let mut sessions = self.sessions.lock().unwrap();
        let session = sessions.get_or_insert(session_id);
        let (sender, receiver) = oneshot::channel();
        session.queue.push((message, sender));
        let Some(running_turn) = session.find_running_turn() else {
            return (self.start_queued_turn(&mut sessions, session_id), receiver);
        };
        if let Some(index) = running_turn.find_next_steering_index() {
            sessions.apply_steering(session_id, index);
        }
        (None, receiver)
    }

    /// `kind` is `approve` or `respond`, which an older Runtime puts in the marker's name.
    pub(super) fn answer_pause(&self, session_id: &str, kind: &str) {
        let mut sessions = self.sessions.lock().unwrap();
        let session = sessions.get_or_insert(session_id);
        if let Some(paused_turn) = session
            .find_running_turn()
            .filter(|running_turn| running_turn.find_pause_marker().is_some())
        {
            let next_span = &mut paused_turn.turn.spans[paused_turn.exported_count];
            if next_span.name.starts_with("command.") {
                next_span.name = format!("command.{kind}");
            }
            self.feed
                .lock()
                .unwrap()
                .commit_row(FeedRow::from_open_turn(&paused_turn.turn, "running"));
            session.resume_signal.notify_one();
        }
    }

    pub(super) fn cancel_turn(self: &Arc<Self>, session_id: &str) {
        let mut sessions = self.sessions.lock().unwrap();
        if let Some(running_turn) = sessions.get_or_insert(session_id).find_running_turn() {
            running_turn
                .turn
                .cancel_after_steps(running_turn.exported_count);
            if let Some(task) = running_turn.task.take() {
                task.abort();
            }
            let turn_id = running_turn.turn.id.clone();
            self.export_next_span(&mut sessions, session_id, &turn_id);
        }
    }

    /// Merges all queued messages into one turn, and returns its id. The log uses the first
    /// message's trace, and the export uses the last's.
    fn start_queued_turn(
        self: &Arc<Self>,
        sessions: &mut Sessions,
        session_id: &str,
    ) -> Option<String> {
        let tenant = self.tenant.lock().unwrap().clone();
        let session = sessions.get_or_insert(session_id);
        let script = session.script.clone();
        let resume_signal = session.resume_signal.clone();
        let agent_and_model = session.agent.clone().zip(tenant.model);
        let (messages, waiters): (Vec<_>, Vec<_>) = session.queue.drain(..).unzip();
        let (first_message, later_messages) = messages.split_first()?;
        let user_input = first_message
            .text
            .clone()
            .unwrap_or(script.shape.user_input.clone());
        let (generator, version) = (&mut sessions.generator, tenant.version);
        let mut turn = match &agent_and_model {
            Some((agent, _)) => Turn::open_turn(
                generator,
                session_id,
                &agent.name,
                &user_input,
                ContentFormat::Structured,
                version,
            ),
            None => generator.generate_session_turn(
                session_id,
                &TurnShape {
                    user_input,
                    version,
                    ..script.shape.clone()
                },
            ),
        };
        if let Some((trace_id, parent_id)) = &first_message.context {
            turn.move_to_trace(0, trace_id, parent_id);
        }
        for message in later_messages {
            message.apply_to_turn(&mut turn, 0, generator.generate_id(16));
        }
        self.feed
            .lock()
            .unwrap()
            .commit_row(FeedRow::from_open_turn(&turn, "running"));
        let task = match agent_and_model {
            Some((agent, model)) => {
                let texts = messages
                    .into_iter()
                    .filter_map(|message| message.text)
                    .collect();
                tokio::spawn(
                    AgentLoop::new(self.clone(), &turn, model, resume_signal)
                        .run_turn(agent, texts),
                )
            }
            None => tokio::spawn(self.clone().run_generated_turn(
                session_id.into(),
                turn.id.clone(),
                script,
                resume_signal,
            )),
        };
        let turn_id = turn.id.clone();
        sessions.get_or_insert(session_id).turns.push(LoggedTurn {
            turn,
            exported_count: 0,
            task: Some(task.abort_handle()),
            waiters,
        });
        Some(turn_id)
    }

    async fn run_generated_turn(
        self: Arc<Self>,
        session_id: String,
        turn_id: String,
        script: TurnScript,
        resume_signal: Arc<Notify>,
    ) {
        let mut status = String::from("running");
        for index in 0.. {
            if status == "paused" || script.pause_after_steps == Some(index) {
                resume_signal.notified().await;
            }
            tokio::time::sleep(script.span_interval).await;
            match self.export_next_span(&mut self.sessions.lock().unwrap(), &session_id, &turn_id) {
                Some(open_status) => status = open_status,
                None => return,
            }
        }
    }

    /// Exports the turn's next span. Returns the turn's status, `running` or `paused`, or `None` if
    /// it has ended.
    pub(super) fn export_next_span(
        self: &Arc<Self>,
        sessions: &mut Sessions,
        session_id: &str,
        turn_id: &str,
    ) -> Option<String> {
        let running_turn = sessions.find_running_turn_mut(session_id, turn_id)?;
        // A delayed turn gets its actual end time, not the planned one.
        if let [root] = &mut running_turn.turn.spans[running_turn.exported_count..] {
            root.end_time_unix_nano = root.end_time_unix_nano.max(now_nanos());
            self.feed
                .lock()
                .unwrap()
                .commit_row(FeedRow::from_ended_turn(&running_turn.turn));
        }
        self.exporter
            .enqueue_span(running_turn.turn.spans[running_turn.exported_count].clone());
        running_turn.exported_count += 1;
        let status = running_turn.get_status();
        if status == "paused" {
            self.feed
                .lock()
                .unwrap()
                .commit_row(FeedRow::from_open_turn(&running_turn.turn, "paused"));
        }
        if status != "running" {
            for waiter in running_turn.waiters.drain(..) {
                // Most requests do not wait for their turn.
                let _ = waiter.send(status.clone());
            }
        }
        if running_turn.is_running() {
            return Some(status);
        }
        self.start_queued_turn(sessions, session_id);
        None
    }
}
