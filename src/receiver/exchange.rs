//! One request on the receive port, from its complete body to its reply.

use std::borrow::Cow;
use std::rc::Rc;

use prost::Message as _;

use super::backfill::{self, BackfillRequest};
use super::error::RequestError;
use super::find::{self, DistributedSearch};
use super::request::{Endpoint, Request};
use crate::admin::check::{self, Check, Findings};
use crate::admin::status::render;
use crate::budget::Budget;
use crate::cluster::{self, Relay, RelayProgress, RouteCache};
use crate::config::Settings;
use crate::http::{Call, Reply, Response};
use crate::ids::{Shard, TurnKey};
use crate::metrics::{Counter, MetricBuffer};
use crate::otlp;
use crate::otlp::batch::Batch;
use crate::otlp::coding::{ContentCoding, InflateError};
use crate::record::{self, SnapshotError};
use crate::redaction;
use crate::sharing::ledger::Refusal;
use crate::sharing::message::{Message, QueryKind};
use crate::time::{Clock, Instant, LogThrottle, Millis, SECOND, Timestamp};

const QUERY_TIMEOUT: Millis = 10 * SECOND;
const RESEND_TIMEOUT: Millis = 25 * SECOND;
const FLUSH_TIMEOUT: Millis = 29 * SECOND;
const INITIAL_INFLATE_LIMIT: usize = 6 << 20;

/// The memory of the worker that an exchange runs on. An exchange reserves before it allocates.
pub trait MemoryReserver {
    /// Reserves `bytes` until the current callback returns.
    fn reserve_callback_memory(&mut self, bytes: usize) -> Result<(), Refusal>;

    /// Reserves `bytes` until the reply is sent. They count against the budget.
    fn reserve_request_memory(&mut self, bytes: usize) -> Result<(), Refusal>;
}

/// The state that all exchanges of one VM share.
pub struct Worker {
    pub metrics: MetricBuffer,
    pub route_cache: RouteCache,
    pub clock: Clock,
    /// A copy of `Ledger::instance_id`.
    pub instance_id: u64,
    /// When this process last started or refused an export, as far as this VM knows.
    pub export_gap_end: Timestamp,
    /// This VM has refused an export since it last notified the shard owners.
    pub has_pending_notice: bool,
    log_throttle: LogThrottle,
    rng: fastrand::Rng,
}

impl Worker {
    pub fn new(seed: u64) -> Self {
        Self {
            metrics: MetricBuffer::default(),
            route_cache: cluster::create_route_cache(seed),
            clock: Clock::default(),
            instance_id: 0,
            export_gap_end: Timestamp::ZERO,
            has_pending_notice: false,
            log_throttle: LogThrottle::default(),
            rng: fastrand::Rng::with_seed(seed),
        }
    }

    pub fn log_warning(&mut self, now: Instant, message: std::fmt::Arguments<'_>) {
        if self.log_throttle.try_acquire_token(now) {
            log::warn!("wholetrace: {message}");
        }
    }
}

/// The next action for the node.
pub enum ExchangeStep {
    Reply(Reply),
    /// Pass it to [`Exchange::record_error`], and reply with [`Request::create_error_reply`].
    Reject(RequestError),
    /// Reply once the ledger has admitted the message and it is on the queue.
    Post(Message, Reply),
    /// Reply with the assembler's response, which must arrive within this timeout.
    Query(QueryKind, Millis),
    /// Make these calls, and pass each response to [`Exchange::on_response`].
    Call(Vec<Call>),
}

enum PendingResponse {
    None,
    Relay(Box<Relay>, Reply),
    /// The shard owner's reply, which is relayed unchanged.
    OwnerReply,
    Matches(Box<DistributedSearch>),
    Check(Box<Check>),
    /// The findings of the assembler that runs a check for an edge.
    Findings,
}

pub struct Exchange {
    pub request: Request,
    pub settings: Rc<Settings>,
    /// The query string, without the `?`.
    query_string: String,
    pending_response: PendingResponse,
}

impl Exchange {
    pub fn new(request: Request, settings: Rc<Settings>) -> Self {
        Self {
            request,
            settings,
            query_string: String::new(),
            pending_response: PendingResponse::None,
        }
    }

    pub fn with_query(self, headers: &[(String, Vec<u8>)]) -> Self {
        let path = headers
            .iter()
            .find(|(name, _)| name == ":path")
            .map(|(_, path)| String::from_utf8_lossy(path));
        let query_string = path.and_then(|path| Some(path.split_once('?')?.1.to_owned()));
        Self {
            query_string: query_string.unwrap_or_default(),
            ..self
        }
    }

    pub fn on_body(
        &mut self,
        body: Vec<u8>,
        worker: &mut Worker,
        memory_reserver: &mut impl MemoryReserver,
        now: Instant,
    ) -> ExchangeStep {
        self.inflate_body(body, memory_reserver)
            .and_then(|body| self.route_request(body, worker, memory_reserver, now))
            .unwrap_or_else(ExchangeStep::Reject)
    }

    fn inflate_body(
        &self,
        body: Vec<u8>,
        memory_reserver: &mut impl MemoryReserver,
    ) -> Result<Vec<u8>, RequestError> {
        // gRPC may leave a message uncompressed, and the bridge drops the flag that says so.
        // A request starts with the key of its one field, which no compressed form does.
        let coding = self.request.coding;
        if coding == ContentCoding::Identity
            || self.request.endpoint == Endpoint::GrpcExport && body.first() == Some(&0x0a)
        {
            return Ok(body);
        }
        let max_inflated_bytes = self.request.compute_size_limit(&self.settings);
        // The inflated size is unknown, so try a small limit first: most bodies need far less than
        // the maximum.
        for attempt_limit_bytes in [INITIAL_INFLATE_LIMIT]
            .into_iter()
            .filter(|initial_limit| (body.len()..max_inflated_bytes).contains(initial_limit))
            .chain([max_inflated_bytes])
        {
            memory_reserver.reserve_callback_memory(
                coding
                    .estimate_inflate_memory(attempt_limit_bytes)
                    .saturating_add(body.len()),
            )?;
            match coding.inflate_body(&body, attempt_limit_bytes) {
                Ok(inflated_body) => return Ok(inflated_body),
                Err(InflateError::TooLarge) => {}
                Err(InflateError::Corrupt(error)) => {
                    return Err(RequestError::CorruptBody(coding, error));
                }
            }
        }
        Err(self.request.create_size_error(&self.settings))
    }

    fn route_request(
        &mut self,
        body: Vec<u8>,
        worker: &mut Worker,
        memory_reserver: &mut impl MemoryReserver,
        now: Instant,
    ) -> Result<ExchangeStep, RequestError> {
        let Request {
            endpoint,
            was_forwarded,
            accepts_html,
            ..
        } = self.request;
        let is_assembler = self.settings.ingest.is_some();
        let can_forward = self.settings.assemblers.is_some() && !was_forwarded;
        let instance_reply = Reply::from_bytes(worker.instance_id.to_le_bytes().into());
        Ok(match endpoint {
            Endpoint::Export | Endpoint::GrpcExport => {
                let (batch, reply) =
                    self.decode_export(body.into(), worker, memory_reserver, now)?;
                self.submit_batch(batch, reply, worker, memory_reserver)?
            }
            Endpoint::Backfill if is_assembler || can_forward => {
                self.handle_backfill(&body, can_forward, worker.clock.to_timestamp(now))?
            }
            Endpoint::Find if is_assembler || can_forward => self.handle_search(can_forward),
            Endpoint::Check if is_assembler => {
                self.continue_check(Check::start_check(&self.settings, worker.rng.u64(..)))
            }
            Endpoint::Check if can_forward => {
                let shard = Shard::from_digest(worker.rng.u64(..));
                let call =
                    cluster::create_call(&self.settings, shard, "POST", cluster::CHECK_PATH.into());
                self.start_calls(
                    vec![Call {
                        timeout: check::CHECK_TIMEOUT,
                        ..call
                    }],
                    PendingResponse::Findings,
                )
            }
            Endpoint::Trace(None) => return Err(RequestError::InvalidTraceId),
            Endpoint::Trace(Some(trace_id)) if can_forward => {
                let call = cluster::create_call(
                    &self.settings,
                    Shard::from_id(&trace_id.0),
                    "GET",
                    format!("/wholetrace/traces/{trace_id}"),
                );
                self.start_calls(
                    vec![call.with_header(
                        "accept",
                        if accepts_html {
                            "text/html"
                        } else {
                            Reply::JSON_CONTENT_TYPE
                        },
                    )],
                    PendingResponse::OwnerReply,
                )
            }
            // `Request::from_headers` has already rejected these.
            Endpoint::UnsupportedSignal | Endpoint::Unknown | Endpoint::WrongPath => {
                return Err(RequestError::UnknownPath);
            }
            // A proxy that has lost its `ingest` may still hold traces.
            Endpoint::Status => ExchangeStep::Query(QueryKind::Status(()), QUERY_TIMEOUT),
            Endpoint::Flush { is_stopping } => {
                ExchangeStep::Query(QueryKind::Flush(is_stopping), FLUSH_TIMEOUT)
            }
            Endpoint::Backfill | Endpoint::Find | Endpoint::Check => {
                return Err(RequestError::NoIngest);
            }
            _ if !is_assembler => return Err(RequestError::NoIngest),
            Endpoint::Forward
            | Endpoint::Adopt
            | Endpoint::Owner
            | Endpoint::TurnStatus
            | Endpoint::Turns
                if self.settings.assemblers.is_none() =>
            {
                return Err(RequestError::NoAssemblers);
            }
            Endpoint::Forward => {
                let (mut batch, reply) =
                    self.decode_export(Cow::from(&body), worker, memory_reserver, now)?;
                cluster::read_routing_metadata(&body, &mut batch);
                ExchangeStep::Post(Message::from_batch(batch), reply)
            }
            Endpoint::Adopt => ExchangeStep::Post(
                self.validate_state(body, worker, memory_reserver)?,
                instance_reply,
            ),
            Endpoint::Owner => ExchangeStep::Reply(instance_reply),
            Endpoint::TurnStatus => ExchangeStep::Query(QueryKind::TurnStatus(body), QUERY_TIMEOUT),
            Endpoint::Turns => ExchangeStep::Query(QueryKind::Turns(body), QUERY_TIMEOUT),
            Endpoint::Trace(Some(trace_id)) => {
                ExchangeStep::Query(QueryKind::Trace(trace_id.0.into()), QUERY_TIMEOUT)
            }
        })
    }

    fn validate_state(
        &self,
        body: Vec<u8>,
        worker: &mut Worker,
        memory_reserver: &mut impl MemoryReserver,
    ) -> Result<Message, RequestError> {
        let cost_bytes = record::estimate_cost(&body)
            .ok_or(RequestError::InvalidState(SnapshotError::Malformed))?;
        if cost_bytes > Budget::from_settings(&self.settings).span_bytes {
            return Err(Refusal::OverBudget.into());
        }
        let held_bytes = record::estimate_decoding_memory(cost_bytes).saturating_add(body.len());
        memory_reserver.reserve_callback_memory(held_bytes)?;
        let mut snapshot_record = record::Record::from(
            record::decode_snapshot(&body).map_err(RequestError::InvalidState)?,
        );
        // Redaction needs valid spans. The assembler counts the invalid ones.
        let invalid_span_count = record::clear_invalid_spans(&mut snapshot_record);
        let reserve_memory =
            |bytes| memory_reserver.reserve_callback_memory(held_bytes.saturating_add(bytes));
        let is_changed = redaction::redact_parts(
            &body,
            &self.settings,
            &mut worker.metrics,
            reserve_memory,
            |redactor| record::redact_snapshot(&mut snapshot_record.snapshot, redactor),
        )?;
        let body = if is_changed || invalid_span_count > 0 {
            snapshot_record.snapshot.encode_to_vec()
        } else {
            body
        };
        let cost_bytes = record::estimate_cost(&body).unwrap_or(cost_bytes);
        Ok(Message::from_adopted_state(body, cost_bytes))
    }

    fn decode_export(
        &self,
        body: Cow<'_, [u8]>,
        worker: &mut Worker,
        memory_reserver: &mut impl MemoryReserver,
        now: Instant,
    ) -> Result<(Batch, Reply), RequestError> {
        memory_reserver.reserve_callback_memory(
            self.request
                .estimate_decode_memory(body.len(), &self.settings),
        )?;
        let encoding = self.request.encoding;
        let retained_bytes = match body {
            Cow::Borrowed(body) => body.len(),
            Cow::Owned(_) => 0,
        };
        let otlp::DecodedExport {
            batch,
            rejections: span_rejections,
        } = otlp::decode_export(
            encoding,
            body,
            Budget::from_settings(&self.settings).span_bytes,
        )?;
        if span_rejections.span_count > 0 {
            worker
                .metrics
                .add_to_counter(Counter::SpansRejected, span_rejections.span_count);
            // The reason may quote a value, so it goes only to the sender.
            worker.log_warning(
                now,
                format_args!(
                    "rejected {} invalid spans of an export; the reply to the exporter has the \
                     cause",
                    span_rejections.span_count
                ),
            );
        }
        let held_bytes = batch.as_view().0.len().saturating_add(retained_bytes);
        let reserve_memory =
            |bytes| memory_reserver.reserve_callback_memory(held_bytes.saturating_add(bytes));
        let batch = redaction::redact_batch_with_reservation(
            batch,
            &self.settings,
            &mut worker.metrics,
            reserve_memory,
        )?;
        Ok((
            batch,
            Reply::new(
                200,
                encoding.media_type(),
                otlp::reply::encode_success(encoding, &span_rejections),
            ),
        ))
    }

    fn submit_batch(
        &mut self,
        batch: Batch,
        reply: Reply,
        worker: &mut Worker,
        memory_reserver: &mut impl MemoryReserver,
    ) -> Result<ExchangeStep, RequestError> {
        if batch.counts().span_count == 0 {
            return Ok(ExchangeStep::Reply(reply));
        }
        if self.settings.assemblers.is_none() {
            return Ok(ExchangeStep::Post(Message::from_batch(batch), reply));
        }
        let parts_bytes = Relay::estimate_parts_size(&batch);
        let budget_bytes = Budget::from_settings(&self.settings).span_bytes;
        if parts_bytes > budget_bytes {
            return Err(Refusal::OverBudget.into());
        }
        // The relay keeps the batch, and Envoy keeps each part until its response arrives.
        let retained_bytes = parts_bytes.saturating_add(batch.as_view().0.len());
        memory_reserver.reserve_callback_memory(retained_bytes.saturating_add(parts_bytes))?;
        memory_reserver.reserve_request_memory(retained_bytes.min(budget_bytes / 2))?;
        let (relay, calls) = Relay::start_forwarding(
            self.settings.clone(),
            batch,
            &worker.route_cache,
            worker.export_gap_end,
        );
        Ok(self.start_calls(calls, PendingResponse::Relay(Box::new(relay), reply)))
    }

    fn start_calls(&mut self, calls: Vec<Call>, pending_response: PendingResponse) -> ExchangeStep {
        self.pending_response = pending_response;
        ExchangeStep::Call(calls)
    }

    fn continue_check(&mut self, progress: check::CheckProgress) -> ExchangeStep {
        match progress {
            check::CheckProgress::Call(check, call) => {
                self.start_calls(vec![call], PendingResponse::Check(Box::new(check)))
            }
            check::CheckProgress::Done(findings) => {
                ExchangeStep::Query(QueryKind::CheckFindings(findings.to_json()), QUERY_TIMEOUT)
            }
        }
    }

    fn handle_search(&mut self, can_forward: bool) -> ExchangeStep {
        match find::parse_search(&self.query_string) {
            Err(error) => ExchangeStep::Reply(render::render_error(
                400,
                "Search",
                &error.describe_error(),
                self.request.accepts_html,
            )),
            Ok(search) if can_forward => {
                let (distributed_search, calls) =
                    DistributedSearch::start_search(search, &self.settings);
                self.start_calls(
                    calls,
                    PendingResponse::Matches(Box::new(distributed_search)),
                )
            }
            Ok(search) => ExchangeStep::Query(QueryKind::Find(search), QUERY_TIMEOUT),
        }
    }

    fn handle_backfill(
        &mut self,
        body: &[u8],
        can_forward: bool,
        now: Timestamp,
    ) -> Result<ExchangeStep, RequestError> {
        Ok(
            match backfill::parse_request(body, now).map_err(RequestError::InvalidBackfill)? {
                // The turn's own shard knows which trace the turn belongs to, so the request starts
                // there.
                BackfillRequest::Turn(resend_request) if can_forward => {
                    let shard = Shard::from_id(&TurnKey::from_id(resend_request.turn.as_bytes()).0);
                    let call = cluster::create_resend_call(
                        &self.settings,
                        shard,
                        &resend_request,
                        RESEND_TIMEOUT,
                    );
                    self.start_calls(vec![call], PendingResponse::OwnerReply)
                }
                BackfillRequest::Turn(resend_request) => {
                    ExchangeStep::Query(QueryKind::Resend(resend_request), RESEND_TIMEOUT)
                }
                BackfillRequest::Matching(_) if self.settings.ingest.is_none() => {
                    return Err(RequestError::ResendAtEdge);
                }
                BackfillRequest::Matching(filter) => {
                    ExchangeStep::Query(QueryKind::ResendMatching(filter), QUERY_TIMEOUT)
                }
            },
        )
    }

    pub fn on_response(&mut self, response: Response, worker: &mut Worker) -> ExchangeStep {
        match std::mem::replace(&mut self.pending_response, PendingResponse::None) {
            PendingResponse::None => ExchangeStep::Call(Vec::new()),
            PendingResponse::Relay(mut relay, reply) => {
                match relay.on_response(&response, &mut worker.route_cache) {
                    RelayProgress::Continue(calls) => {
                        self.start_calls(calls, PendingResponse::Relay(relay, reply))
                    }
                    RelayProgress::Done => {
                        worker
                            .metrics
                            .add_to_counter(Counter::SpansForwarded, relay.span_count());
                        ExchangeStep::Reply(reply)
                    }
                    RelayProgress::Failed { status, message } => {
                        worker.metrics.increment_counter(Counter::ForwardsFailed);
                        ExchangeStep::Reject(RequestError::ForwardFailed {
                            status,
                            cause: message,
                        })
                    }
                }
            }
            PendingResponse::OwnerReply => ExchangeStep::Reply(cluster::convert_peer_response(
                response,
                self.request.accepts_html,
            )),
            PendingResponse::Check(check) => {
                self.continue_check(check.on_response(&response, &self.settings))
            }
            PendingResponse::Findings => {
                ExchangeStep::Reply(Findings::from_assembler_response(&response).to_reply())
            }
            PendingResponse::Matches(mut search) => {
                match search.on_response(&response, self.request.accepts_html) {
                    Some(reply) => ExchangeStep::Reply(reply),
                    None => self.start_calls(Vec::new(), PendingResponse::Matches(search)),
                }
            }
        }
    }

    /// Counts and logs the refusal of an export. Returns whether the Runtime may drop the batch
    /// because of it.
    pub fn record_error(&self, error: &RequestError, worker: &mut Worker, now: Instant) -> bool {
        if !self.request.endpoint.accepts_spans() {
            return false;
        }
        worker.metrics.increment_counter(Counter::ExportsRefused);
        let cause = match error.get_http_status() {
            // The message may quote a value.
            400 => "it is not valid OTLP; the reply has the position".into(),
            _ => error.describe_error(&self.settings),
        };
        worker.log_warning(
            now,
            format_args!(
                "refused an export with {}: {cause}",
                error.get_http_status()
            ),
        );
        let may_be_lost = matches!(error.get_http_status(), 413 | 503);
        if may_be_lost {
            worker.export_gap_end = worker.clock.to_timestamp(now) + 1;
            worker.has_pending_notice |= !self.request.was_forwarded;
        }
        may_be_lost
    }

    /// Call when another filter has replied with `status` before the body was complete.
    pub fn record_foreign_reply(&self, status: Option<u32>, worker: &mut Worker, now: Instant) {
        worker.metrics.add_to_counter(
            Counter::ExportsRefused,
            self.request.endpoint.accepts_spans().into(),
        );
        // Envoy itself returns these for a request that is malformed or stalls.
        if let Some(status) = status.filter(|status| !matches!(status, 400 | 408 | 413)) {
            worker.log_warning(
                now,
                format_args!(
                    "the router answered {status} before a request's body had arrived. Put \
                     envoy.filters.http.buffer, or a fault delay, between wholetrace and the \
                     router on that port"
                ),
            );
        }
    }
}
