//! A stand-in for the Nylorun Runtime: its routes, its turns, its export and its log.
//!
//! Its turns are generated from a [`TurnScript`], until the setup routes configure a model. The
//! contract suite, in `wasm-tests/tests/contract`, checks both kinds of turn against the real
//! Runtime.

mod agent_loop;
mod exporter;
mod feed;
mod history;
mod model;
mod pool;
mod routes;
mod sessions;
mod tenant;
mod turn_routes;

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use bytes::Bytes;
pub use exporter::{BATCH_DELAY, ExportTarget, ExportTotals};
pub use feed::CursorFault;
pub use history::HistoricalTurn;
use hyper::Request;
use serde_json::{Value, json};
pub use sessions::TurnScript;
use tokio::sync::OwnedSemaphorePermit;
use tokio::task::JoinSet;

use crate::http::{self, Call, Server};
use crate::turn::{RuntimeVersion, Turn};

/// The application key.
pub const KEY: &str = "stand-in-runtime-key";
/// The key for `/v1/tenant/*`.
pub const MANAGEMENT_KEY: &str = "stand-in-management-key";
/// The only `Nylorun-Protocol` that Runtime 0.88 accepts.
pub const PROTOCOL: u32 = 23;
/// The only allowed `Host`.
pub const HOST: &str = "localhost:4000";

pub struct Runtime {
    pub port: u16,
    state: Arc<RuntimeState>,
    tasks: JoinSet<()>,
    _server: Server,
}

#[derive(Default)]
struct RuntimeState {
    sessions: Mutex<sessions::Sessions>,
    tenant: Mutex<tenant::Tenant>,
    exporter: Arc<exporter::Exporter>,
    feed: Mutex<feed::Feed>,
    pool: pool::ConnectionPool,
    is_tenant_closed: AtomicBool,
    requests: Mutex<Vec<Request<Bytes>>>,
    read_faults: Mutex<Option<(usize, ReadFault)>>,
    /// By turn id.
    unreadable_turns: Mutex<HashMap<String, ReadFault>>,
}

#[derive(Clone, Copy, Debug)]
pub enum ReadFault {
    /// Responds with this status. A 404 has the body for an unknown session.
    Status(u16),
    /// Never responds.
    Hang,
}

impl Runtime {
    pub async fn start_server(port: u16) -> Self {
        let state = Arc::<RuntimeState>::default();
        let _server = Server::start_listener(port, None, state.clone()).await;
        Self {
            port,
            state,
            tasks: JoinSet::new(),
            _server,
        }
    }

    /// Starts exporting to `target`, replacing any earlier target. Spans are queued until the first
    /// call.
    pub fn start_exporter(&mut self, target: ExportTarget) {
        self.tasks.abort_all();
        self.tasks
            .spawn(self.state.exporter.clone().run_export_loop(target));
    }

    pub fn get_export_totals(&self) -> ExportTotals {
        self.state.exporter.totals()
    }

    /// Sets the emulated version, which overrides the `version` of each script's shape.
    pub fn set_version(&self, version: RuntimeVersion) {
        self.state.tenant.lock().unwrap().version = version;
    }

    /// While the tenant is closed, as it is when the Runtime starts up, every `/v1` route is 404.
    pub fn set_tenant_closed(&self, is_closed: bool) {
        self.state
            .is_tenant_closed
            .store(is_closed, Ordering::Relaxed);
    }

    /// Sets how long each read of a turn holds its database connection.
    pub fn set_read_latency(&self, latency: Duration) {
        self.state.pool.set_scan_time(latency);
    }

    /// Takes `count` of the 4 database connections for the Runtime's other clients, until the
    /// result is dropped.
    pub async fn acquire_connections(&self, count: u32) -> OwnedSemaphorePermit {
        self.state.pool.acquire_connections(count).await
    }

    /// Peak number of concurrent turn reads, including those waiting for a connection.
    pub fn get_peak_read_count(&self) -> usize {
        self.state.pool.get_peak_read_count()
    }

    /// Sets how the session's turns run from now on.
    pub fn set_script(&self, session: &str, script: TurnScript) {
        self.state
            .sessions
            .lock()
            .unwrap()
            .get_or_insert(session)
            .script = script;
    }

    /// Resumes the paused turn of `session`.
    pub fn resume_turn(&self, session: &str) {
        self.state
            .sessions
            .lock()
            .unwrap()
            .get_or_insert(session)
            .resume_signal
            .notify_one();
    }

    /// Writes finished turns to the log without exporting them. The feed does not have them.
    pub fn record_turns(&self, turns: &[Turn]) {
        let mut sessions = self.state.sessions.lock().unwrap();
        turns
            .iter()
            .for_each(|turn| sessions.record_turn(turn.clone()));
    }

    /// Writes finished turns to the log and the feed, without exporting them.
    pub fn record_in_feed(&self, turns: &[Turn]) {
        self.record_turns(turns);
        turns.iter().for_each(|turn| {
            self.state
                .feed
                .lock()
                .unwrap()
                .commit_row(feed::FeedRow::from_ended_turn(turn))
        });
    }

    /// Writes a turn to the log and the feed for each pair of session and end time, in nanoseconds
    /// since the Unix epoch.
    pub fn add_historical_turns(
        &self,
        turns: impl IntoIterator<Item = (String, u64)>,
    ) -> Vec<HistoricalTurn> {
        let turns: Vec<_> = turns
            .into_iter()
            .map(|(session, ended_at)| HistoricalTurn::new(session, ended_at))
            .collect();
        let (mut sessions, mut feed) = (
            self.state.sessions.lock().unwrap(),
            self.state.feed.lock().unwrap(),
        );
        for historical_turn in &turns {
            sessions
                .get_or_insert(&historical_turn.session)
                .historical_turns
                .push(historical_turn.clone());
            feed.commit_row(historical_turn.to_feed_row());
        }
        turns
    }

    /// Without the feed, `/health` does not list `turns` and the route is 404.
    pub fn set_feed_enabled(&self, is_enabled: bool) {
        self.state.feed.lock().unwrap().is_enabled = is_enabled;
    }

    /// Rejects every previously issued cursor with 400.
    pub fn invalidate_cursors(&self, fault: CursorFault) {
        self.state.feed.lock().unwrap().invalidate_cursors(fault);
    }

    /// Answers the next `count` requests for the feed with 503.
    pub fn fail_feed_requests(&self, count: usize) {
        self.state.feed.lock().unwrap().remaining_failures = count;
    }

    /// The number of feed requests received, regardless of response status.
    pub fn count_feed_requests(&self) -> usize {
        self.count_requests(|path| path == "/v1/turns")
    }

    /// The number of turn reads received, regardless of response status.
    pub fn count_reads(&self) -> usize {
        self.count_requests(|path| path.ends_with("/trace"))
    }

    fn count_requests(&self, matches_path: impl Fn(&str) -> bool) -> usize {
        self.state
            .requests
            .lock()
            .unwrap()
            .iter()
            .filter(|request| matches_path(request.uri().path()))
            .count()
    }

    /// The turns of `session`, including their spans that are not yet exported.
    pub fn list_turns(&self, session: &str) -> Vec<Turn> {
        self.state
            .sessions
            .lock()
            .unwrap()
            .get_or_insert(session)
            .turns
            .iter()
            .map(|logged_turn| logged_turn.turn.clone())
            .collect()
    }

    /// Answers the next `count` reads of a turn with 500.
    pub fn fail_reads(&self, count: usize) {
        self.inject_read_faults(count, ReadFault::Status(500));
    }

    pub fn inject_read_faults(&self, count: usize, fault: ReadFault) {
        *self.state.read_faults.lock().unwrap() = Some((count, fault));
    }

    /// Fails every read of `turn` with `fault`, or none if `fault` is `None`.
    pub fn set_read_fault(&self, turn: &Turn, fault: Option<ReadFault>) {
        let mut faults = self.state.unreadable_turns.lock().unwrap();
        match fault {
            Some(fault) => faults.insert(turn.id.clone(), fault),
            None => faults.remove(&turn.id),
        };
    }

    /// All received requests, except check requests.
    pub fn list_requests(&self) -> Vec<Request<Bytes>> {
        self.state.requests.lock().unwrap().clone()
    }
}

/// A request for `path` with a listed `Host`, the application key and `PROTOCOL`, to the Runtime or
/// a proxy on `port`.
pub fn build_call(method: &str, port: u16, path: &str) -> Call {
    let call = Call::new(method, &http::build_url(port, path)).with_header("host", HOST);
    call.with_bearer_token(KEY)
        .with_header("nylorun-protocol", PROTOCOL.to_string())
}

/// A command of type `message`, `approve`, `respond` or `cancel`.
pub fn build_command_call(port: u16, session: &str, command: &Value) -> Call {
    build_call("POST", port, &format!("/v1/sessions/{session}/commands"))
        .with_json(&add_request_ids(command))
}

/// `body` with a new `requestId` and `idempotencyKey`, which every command needs.
pub fn add_request_ids(body: &Value) -> Value {
    let mut body = body.clone();
    body["requestId"] = json!(format!("{:016x}", fastrand::u64(..)));
    body["idempotencyKey"] = body["requestId"].clone();
    body
}

/// A message with the script's question. It starts a turn, or queues behind the running one.
pub fn build_message_call(port: u16, session: &str) -> Call {
    build_command_call(port, session, &json!({"type": "message"}))
}

/// A message that joins the running turn.
pub fn build_steering_call(port: u16, session: &str, content: &str) -> Call {
    build_command_call(
        port,
        session,
        &json!({"type": "message", "delivery": "steer", "content": content}),
    )
}
