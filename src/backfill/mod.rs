//! Everything that is read from the Runtime: read-backs of held traces, the feed of turns,
//! recoveries and re-sends.
//!
//! Each replica follows the whole feed, and is responsible for the turns whose ids are in its
//! shards. The owner of a turn's trace reports the turn's status, and reads it from the Runtime if
//! it is absent.
//!
//! [`Backfill`] only reads the store. It appends [`Command`]s to a [`BackfillContext`], and the
//! assembler applies them.

pub mod client;
mod context;
mod feed;
mod pager;
mod recovery;
mod resend;
mod retry;
mod tracker;
mod turn_status;
mod unlisted;

use serde::Serialize;
use serde_json::json;

use client::{ReadError, ReadTarget, RuntimeClient, RuntimeRead};
pub use context::{BackfillCommand, BackfillContext};
pub use pager::FeedHealth;
use pager::{FeedEvent, FeedPager};
use recovery::Recoveries;
use resend::{ResendJob, ResendOutcome};
pub use resend::{ResendProgress, ResendState};
use retry::{Attempt, RetryPolicy, RetryQueue};
use tracker::TurnTracker;
pub use tracker::{MissingTurn, TurnCounts};
pub use turn_status::{MissingCause, TURN_STATUS_PATH};

use crate::budget::Budget;
use crate::cluster;
use crate::config::Settings;
use crate::http::{Call, Reply, Response};
use crate::ids::{Shard, TraceId, TurnKey, TurnRoute};
use crate::metrics::Counter;
use crate::otlp::Encoding;
use crate::otlp::batch::{Batch, BatchView};
use crate::record::BackfillState;
use crate::sharing::message::{QueryKind, QueryReply, ReplyTo, Resend, ResendFilter};
use crate::store::TurnName;
use crate::store::intake::find_erasure_cause;
use crate::time::{Instant, Millis, SECOND, Timestamp, find_earliest_deadline};

const READ_BACK_POLICY: RetryPolicy = RetryPolicy {
    max_attempts: 5,
    backoff_delays: SECOND / 2..=4 * SECOND,
    outage_timeout: 30 * SECOND,
};
const RELAY_TIMEOUT: Millis = 15 * SECOND;

/// A call in flight. Pass it to [`Backfill::handle_response`].
pub struct BackfillCall(CallKind);

enum CallKind {
    Read(RuntimeRead<ReadPurpose>),
    /// A re-send that is passed to the owner of the turn or of its trace.
    Relay(ResendRequest),
    TurnStatus(Vec<TurnKey>),
}

enum ReadPurpose {
    Turn(TurnRead),
    Feed,
    ResendPage,
}

/// The purpose of a read of one turn. Pass it to [`Backfill::handle_turn`].
pub struct TurnRead(TurnReadKind);

enum TurnReadKind {
    ReadBack(Attempt<(TurnRoute, TurnName)>),
    Recovery(Attempt<TurnKey>),
    Resend(ResendRequest),
}

enum ResendRequest {
    /// From an operator or a peer, which waits for the reply, so it is not retried.
    Query(ReplyTo, Resend),
    Job(Attempt<Resend>),
}

impl ResendRequest {
    fn resend(&self) -> &Resend {
        match self {
            Self::Query(_, resend) => resend,
            Self::Job(attempt) => &attempt.item,
        }
    }
}

/// `feed` in the status.
#[derive(Default, Serialize)]
pub struct FeedStatus {
    /// The Runtime whose turns the verdict covers.
    pub url: String,
    pub health: FeedHealth,
    pub behind_seconds: u64,
    pub last_error: Option<String>,
    /// The last error, while turns wait for recovery and every read fails.
    pub read_error: Option<String>,
    pub turns: TurnCounts,
    pub missing_turns: Vec<MissingTurn>,
    /// Exported turns that this feed does not list.
    pub unlisted_turns: u64,
}

pub struct Backfill {
    client: RuntimeClient<ReadPurpose>,
    read_backs: RetryQueue<(TurnRoute, TurnName)>,
    saved_state: BackfillState,
    pager: FeedPager,
    tracker: TurnTracker,
    recoveries: Recoveries,
    /// The running or the last one.
    resend_job: Option<ResendJob>,
    queued_relays: Vec<(ResendRequest, Call)>,
    /// `None` while the feed is not followed.
    following_since: Option<Timestamp>,
}

impl Backfill {
    pub fn new(seed: u64) -> Self {
        Self {
            client: RuntimeClient::default(),
            read_backs: RetryQueue::new(READ_BACK_POLICY),
            saved_state: BackfillState::default(),
            pager: FeedPager::default(),
            tracker: TurnTracker::new(seed),
            recoveries: Recoveries::new(),
            resend_job: None,
            queued_relays: Vec::new(),
            following_since: None,
        }
    }

    /// For the journal, and for a handover.
    pub fn saved_state(&self) -> &BackfillState {
        &self.saved_state
    }

    /// Call it after a load of the journal or a handover.
    pub fn restore_state(&mut self, state: BackfillState, now: Instant) {
        self.pager.reset_paging();
        self.tracker.restore_verdict(&state.verdict, now);
        self.saved_state = state;
    }

    /// Call it at each step at which the store is current. `started_at` is the start of the
    /// process.
    pub fn handle_timeout(&mut self, started_at: Instant, context: &mut BackfillContext<'_>) {
        if is_following_enabled(context.settings()) {
            self.following_since
                .get_or_insert(context.to_timestamp(context.now));
            self.pager
                .ensure_started(&mut self.saved_state.feed_position, started_at, context);
            self.tracker
                .run_round(&mut self.recoveries, &mut self.saved_state, context);
            return;
        }
        // Following restarts from the time that it is turned on.
        self.pager.reset_paging();
        self.saved_state.feed_position = None;
        if self.following_since.take().is_some() {
            self.tracker.discard_pending_pages();
        }
        // An operator accepts the loss of the missing turns by setting `runtime.follow` to false.
        if !self.saved_state.verdict.is_empty()
            && context
                .settings()
                .runtime
                .as_ref()
                .is_some_and(|runtime_settings| !runtime_settings.follow)
        {
            self.restore_state(BackfillState::default(), context.now);
        }
    }

    /// When the next call is due. The feed's polls and the tracker's rounds tolerate a delay, and
    /// are left out.
    pub fn poll_timeout(&self) -> Option<Instant> {
        let is_paging =
            self.pager.health() == FeedHealth::CatchingUp && self.tracker.has_capacity();
        find_earliest_deadline([
            (is_paging || self.client.has_queued_reads() || !self.queued_relays.is_empty())
                .then_some(Instant::ZERO),
            self.read_backs.poll_timeout(),
            self.recoveries.read_queue.poll_timeout(),
            self.resend_job.as_ref().and_then(ResendJob::poll_timeout),
        ])
    }

    pub fn record_export(&mut self, batch: BatchView<'_>, now: Instant) {
        if let Some(following_since) = self.following_since {
            self.tracker
                .unlisted_turns
                .record_export(batch, following_since, now);
        }
    }

    /// Whether a read-back from [`Self::start_read_back`] would start at once.
    pub fn can_start_read(&self) -> bool {
        self.client.has_capacity()
    }

    pub fn start_read_back(&mut self, route: TurnRoute, turn_name: TurnName) {
        self.read_backs.push((route, turn_name));
    }

    pub fn start_resend(&mut self, reply_to: ReplyTo, resend: Resend) {
        self.submit_resend(ResendRequest::Query(reply_to, resend));
    }

    pub fn start_resend_job(&mut self, filter: ResendFilter, now: Instant) -> Reply {
        if self
            .resend_progress()
            .is_some_and(|progress| progress.state == ResendState::Running)
        {
            return Encoding::Json.create_error_reply(
                409,
                "a re-send is running; /wholetrace/status shows its progress",
            );
        }
        if self.pager.health() == FeedHealth::Unavailable {
            return Encoding::Json.create_error_reply(
                400,
                "this Runtime has no feed of turns, so name both a session and a turn",
            );
        }
        let job = self.resend_job.insert(ResendJob::new(filter, now.0));
        Reply::from_json(202, &json!({ "resend": job.progress() }))
    }

    /// The reply to a peer's request at [`TURN_STATUS_PATH`].
    pub fn handle_status_request(&mut self, body: &[u8], context: &BackfillContext<'_>) -> Reply {
        Reply::from_bytes(turn_status::create_response(body, |request| {
            self.recoveries.handle_request(request, context)
        }))
    }

    /// The next call to the Runtime. Unless `can_follow`, only read-backs and re-sends of one turn
    /// start.
    pub fn poll_runtime_call(
        &mut self,
        can_follow: bool,
        context: &mut BackfillContext<'_>,
    ) -> Option<(BackfillCall, Call)> {
        loop {
            if self.client.has_capacity() {
                self.submit_next_read(can_follow, context);
            }
            let (read, call) = self.client.poll_read(context.settings())?;
            if let Some(call) = call {
                return Some((BackfillCall(CallKind::Read(read)), call));
            }
            if let Some((read, result)) = self.finish_read(read, None, context) {
                self.handle_turn(read, result, context);
            }
        }
    }

    fn submit_next_read(&mut self, can_follow: bool, context: &BackfillContext<'_>) {
        let now = context.now;
        if let Some(attempt) = self.read_backs.pop(self.client.can_retry(), now) {
            return self.submit_turn_read(
                attempt.item.1.clone(),
                attempt.is_retry(),
                TurnReadKind::ReadBack(attempt),
            );
        }
        if !can_follow {
            return;
        }
        // Old turns must leave memory for new exports.
        let has_memory = context.store.compute_unevictable_bytes()
            < Budget::from_settings(context.settings()).span_bytes / 2;
        if self.following_since.is_some()
            && self.tracker.has_capacity()
            && let Some(read_target) = self.pager.poll_read(now)
        {
            self.client
                .submit_read(read_target, ReadPurpose::Feed, false);
        } else if has_memory
            && let Some((attempt, turn_name)) =
                self.recoveries.poll_read(self.client.can_retry(), context)
        {
            self.submit_turn_read(
                turn_name,
                attempt.is_retry(),
                TurnReadKind::Recovery(attempt),
            );
        } else if let Some(read_target) =
            self.resend_job.as_mut().and_then(|job| job.poll_page(now))
        {
            self.client
                .submit_read(read_target, ReadPurpose::ResendPage, false);
        } else if has_memory
            && let Some(attempt) = self.resend_job.as_mut().and_then(|job| job.poll_turn(now))
        {
            if context.is_clustered() {
                let shard = Shard::from_id(&TurnKey::from_id(attempt.item.turn.as_bytes()).0);
                let call = cluster::create_resend_call(
                    context.settings(),
                    shard,
                    &attempt.item,
                    2 * RELAY_TIMEOUT,
                );
                self.queued_relays.push((ResendRequest::Job(attempt), call));
            } else {
                self.submit_resend(ResendRequest::Job(attempt));
            }
        }
    }

    fn submit_resend(&mut self, request: ResendRequest) {
        let Resend { session, turn, .. } = request.resend().clone();
        self.submit_turn_read(
            TurnName {
                session_id: session,
                turn_id: turn,
            },
            false,
            TurnReadKind::Resend(request),
        );
    }

    fn submit_turn_read(&mut self, turn_name: TurnName, is_retry: bool, read_kind: TurnReadKind) {
        self.client.submit_read(
            ReadTarget::Turn(turn_name),
            ReadPurpose::Turn(TurnRead(read_kind)),
            is_retry,
        );
    }

    /// The next call to another replica.
    pub fn poll_peer_call(&mut self, settings: &Settings) -> Option<(BackfillCall, Call)> {
        match self.queued_relays.pop() {
            Some((request, call)) => Some((BackfillCall(CallKind::Relay(request)), call)),
            None => self
                .tracker
                .poll_peer_call(settings)
                .map(|(turn_keys, call)| (BackfillCall(CallKind::TurnStatus(turn_keys)), call)),
        }
    }

    /// For a read of a turn, returns its spans. Redact them, make room for them, and then call
    /// [`Self::handle_turn`].
    pub fn handle_response(
        &mut self,
        BackfillCall(call_kind): BackfillCall,
        response: Response,
        context: &mut BackfillContext<'_>,
    ) -> Option<(TurnRead, Result<Batch, ReadError>)> {
        match call_kind {
            CallKind::Read(read) => return self.finish_read(read, Some(&response), context),
            CallKind::Relay(request) => {
                self.finish_resend(request, ResendOutcome::Relayed(response), context)
            }
            CallKind::TurnStatus(turn_keys) => self
                .tracker
                .handle_peer_response(&turn_keys, &response, context),
        }
        None
    }

    /// For a call whose response will never be seen. A read is queued again, and any other call
    /// fails.
    pub fn cancel_call(&mut self, call: BackfillCall, context: &mut BackfillContext<'_>) {
        match call {
            BackfillCall(CallKind::Read(read)) => self.client.requeue_read(read),
            call => _ = self.handle_response(call, Response::default(), context),
        }
    }

    fn finish_read(
        &mut self,
        read: RuntimeRead<ReadPurpose>,
        response: Option<&Response>,
        context: &mut BackfillContext<'_>,
    ) -> Option<(TurnRead, Result<Batch, ReadError>)> {
        let (purpose, body) = self.client.finish_read(read, response)?;
        match purpose {
            ReadPurpose::Turn(read) => {
                return Some((
                    read,
                    body.and_then(|body| client::decode_turn(body, context.settings())),
                ));
            }
            ReadPurpose::ResendPage => {
                self.resend_job
                    .as_mut()?
                    .handle_page(body, context.settings(), context.now)
            }
            ReadPurpose::Feed => {
                match self.pager.handle_response(
                    body,
                    &mut self.saved_state.feed_position,
                    context,
                )? {
                    FeedEvent::Page(page) => self.tracker.add_page(
                        page,
                        Timestamp(self.saved_state.feed_position.as_ref()?.tracked_since),
                        context,
                    ),
                    FeedEvent::CursorReset => self.tracker.discard_pending_pages(),
                }
            }
        }
        None
    }

    pub fn handle_turn(
        &mut self,
        TurnRead(read_kind): TurnRead,
        result: Result<Batch, ReadError>,
        context: &mut BackfillContext<'_>,
    ) {
        match (read_kind, result) {
            (TurnReadKind::ReadBack(attempt), Ok(spans)) => {
                self.read_backs.record_success();
                context
                    .commands
                    .push(BackfillCommand::MergeReadBack(attempt.item.0, spans));
            }
            (TurnReadKind::ReadBack(attempt), Err(error)) => {
                self.handle_read_back_error(attempt, error, context)
            }
            (TurnReadKind::Recovery(attempt), Ok(spans)) => {
                self.recoveries.handle_spans(
                    attempt.item,
                    spans,
                    self.saved_state.feed_position.as_ref(),
                    context,
                );
            }
            (TurnReadKind::Recovery(attempt), Err(error)) => {
                self.recoveries.handle_error(attempt, error, context)
            }
            (TurnReadKind::Resend(request), Ok(spans)) => {
                self.resend_spans(request, spans, context)
            }
            (TurnReadKind::Resend(request), Err(error)) => {
                context.metrics.increment_counter(Counter::BackfillsFailed);
                self.finish_resend(request, ResendOutcome::ReadFailed(error), context);
            }
        }
    }

    fn handle_read_back_error(
        &mut self,
        attempt: Attempt<(TurnRoute, TurnName)>,
        error: ReadError,
        context: &mut BackfillContext<'_>,
    ) {
        let error_message = error.describe_error(context.settings());
        if !error.is_transient() {
            return context.commands.push(BackfillCommand::AbandonReadBack(
                attempt.item.0,
                error_message,
            ));
        }
        for (route, _) in self
            .read_backs
            .record_failure(attempt, &error_message, context.now)
        {
            context.commands.push(BackfillCommand::AbandonReadBack(
                route,
                error_message.clone(),
            ));
        }
        if self.read_backs.get_outage_error(context.now).is_some() {
            context
                .commands
                .push(BackfillCommand::AbandonQueuedReadBacks(
                    context.now - READ_BACK_POLICY.outage_timeout,
                    error_message,
                ));
        }
    }

    fn resend_spans(
        &mut self,
        request: ResendRequest,
        spans: Batch,
        context: &mut BackfillContext<'_>,
    ) {
        let resend = request.resend();
        let Some((turn_key, logged_trace_id)) = spans
            .as_view()
            .iter_keys()
            .find_map(|key| Some((key.turn?, key.trace)))
        else {
            return self.finish_resend(
                request,
                ResendOutcome::ReadFailed(ReadError::NotFound),
                context,
            );
        };
        let routed_trace_id = TraceId::from_hex(resend.routed_to.as_bytes());
        let trace_id = routed_trace_id
            .or_else(|| context.store.find_trace_of_turn(turn_key))
            .unwrap_or(logged_trace_id);
        let route = TurnRoute {
            turn: turn_key,
            trace: trace_id,
        };
        if routed_trace_id.is_none() && context.is_clustered() {
            self.tracker.record_route(route);
            let routed_resend = Resend {
                routed_to: trace_id.to_string(),
                ..resend.clone()
            };
            let call = cluster::create_resend_call(
                context.settings(),
                Shard::from_id(&trace_id.0),
                &routed_resend,
                RELAY_TIMEOUT,
            );
            return self.queued_relays.push((request, call));
        }
        let span_count = spans.as_view().iter_keys().count();
        let command = match find_erasure_cause(context.store, trace_id, spans.as_view())
            .filter(|_| !resend.replace)
        {
            None => BackfillCommand::MergeResent {
                route,
                spans,
                should_replace: resend.replace,
            },
            // Another turn of its trace has been released, so this one gets a continuation id.
            Some(_) if resend.is_import && context.store.is_new_turn(route, spans.as_view()) => {
                BackfillCommand::MergeRecovered {
                    route,
                    spans,
                    push_history_start: Timestamp::MAX,
                }
            }
            Some(cause) => {
                return self.finish_resend(
                    request,
                    ResendOutcome::WouldErase(trace_id, cause),
                    context,
                );
            }
        };
        context.commands.push(command);
        self.finish_resend(
            request,
            ResendOutcome::Sent {
                trace_id,
                span_count,
            },
            context,
        );
    }

    fn finish_resend(
        &mut self,
        request: ResendRequest,
        outcome: ResendOutcome,
        context: &mut BackfillContext<'_>,
    ) {
        match (request, &mut self.resend_job) {
            (ResendRequest::Query(reply_to, resend), _) => {
                let reply = outcome.into_reply(&resend, context.settings());
                context
                    .commands
                    .push(BackfillCommand::Reply(QueryReply { reply_to, reply }));
            }
            (ResendRequest::Job(attempt), Some(job)) => {
                job.handle_outcome(attempt, &outcome, context.settings(), context.now)
            }
            (ResendRequest::Job(_), None) => {}
        }
    }

    /// Call it at the end of a handover, for the queries that the next assembler must answer.
    pub fn take_queries(&mut self) -> impl Iterator<Item = (ReplyTo, QueryKind)> {
        self.client
            .drain_queue()
            .filter_map(|purpose| match purpose {
                ReadPurpose::Turn(TurnRead(TurnReadKind::Resend(request))) => Some(request),
                _ => None,
            })
            .chain(self.queued_relays.drain(..).map(|(request, _)| request))
            .filter_map(|request| match request {
                ResendRequest::Query(reply_to, resend) => {
                    Some((reply_to, QueryKind::Resend(resend)))
                }
                ResendRequest::Job(_) => None,
            })
    }

    pub fn resend_progress(&self) -> Option<&ResendProgress> {
        self.resend_job.as_ref().map(ResendJob::progress)
    }

    pub fn feed_health(&self) -> FeedHealth {
        self.pager.health()
    }

    pub fn get_feed_lag_seconds(&self, now: Instant) -> u64 {
        self.following_since
            .and(find_earliest_deadline([
                self.pager.get_lag_start(),
                self.tracker.overdue_since(),
            ]))
            .map_or(0, |lag_start| now.duration_since(lag_start) / SECOND)
    }

    /// `None` unless the feed is followed.
    pub fn get_feed_status(&self, settings: &Settings, now: Instant) -> Option<FeedStatus> {
        let runtime_settings = settings
            .runtime
            .as_ref()
            .filter(|_| is_following_enabled(settings))?;
        Some(FeedStatus {
            url: runtime_settings.url.to_string(),
            health: self.pager.health(),
            behind_seconds: self.get_feed_lag_seconds(now),
            last_error: self.pager.last_error().map(Into::into),
            read_error: self
                .recoveries
                .read_queue
                .get_outage_error(now)
                .filter(|_| self.tracker.overdue_since().is_some())
                .map(Into::into),
            turns: self.tracker.count_turns(),
            missing_turns: self.tracker.list_missing_turns(),
            unlisted_turns: self.tracker.unlisted_turns.unlisted_total.turn_count,
        })
    }
}

fn is_following_enabled(settings: &Settings) -> bool {
    settings.ingest.is_some()
        && settings
            .runtime
            .as_ref()
            .is_some_and(|runtime_settings| runtime_settings.follow)
}
