//! The exporter: admits, encodes and compresses requests to the ingest, and turns each response
//! into push results.

use std::collections::VecDeque;
use std::rc::Rc;

use super::circuit_breaker::CircuitBreaker;
use super::compression::{CHUNK_BYTES, GzipEncoder};
use super::concurrency::ConcurrencyLimit;
use super::request;
use super::response::{ExportError, parse_response};
use super::retries::RetryState;
use super::size_limit::{RequestSize, SizeLimit};
use crate::budget::Budget;
use crate::config::Settings;
use crate::glassray::size;
use crate::health::UpstreamHealth;
use crate::http::{Call, Response};
use crate::ids::{Map, TraceId, create_seeded_map};
use crate::metrics::{Counter, MetricBuffer};
use crate::otlp::request::iter_spans;
use crate::store::{PushBounds, PushOutcome, PushResult};
use crate::time::{Clock, Instant, LogThrottle, MINUTE, Millis, Timestamp, find_earliest_deadline};

/// Further traces join a request only while it is smaller than this, far below Glassray's 4.5 MB.
const MAX_SHARED_REQUEST_BYTES: usize = 1 << 20;
/// These bound one step, since the thread also serves the user's traffic. A byte counts once when
/// it is written, and once when it is compressed.
const MAX_REQUESTS_PER_STEP: usize = 8;
const MAX_BYTES_PER_STEP: usize = 512 << 10;
const MAX_RETRY_AFTER: Millis = 5 * MINUTE;
const REJECTION_ADVICE: &str =
    "it reported spans as rejected, so their traces are dropped; check its quota and limits";

#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub enum IngestState {
    /// No request has completed yet.
    Untried,
    /// Individual traces may still be failing.
    Healthy,
    /// The circuit is open, the last response rejected spans, or every push so far has failed.
    Failing,
}

/// One request, from [`Exporter::start_request`] until [`Exporter::handle_response`] or
/// [`Exporter::release_request`].
pub struct PushRequest {
    trace_ids: Vec<TraceId>,
    /// It includes the spans that shaping added.
    span_count: u64,
    size: RequestSize,
    /// Its part of `Exporter::retry_bytes_in_flight`. Zero for a first attempt.
    retry_bytes: usize,
}

impl PushRequest {
    fn is_retry(&self) -> bool {
        self.retry_bytes > 0
    }
}

/// The purpose of a request with no span.
#[derive(Clone, Copy)]
pub enum IngestProbe {
    Health,
    Size { padding_bytes: usize },
}

pub struct Exporter {
    settings: Rc<Settings>,
    concurrency_limit: ConcurrencyLimit,
    circuit_breaker: CircuitBreaker,
    size_limit: SizeLimit,
    health: UpstreamHealth,
    /// The traces whose last push failed.
    retry_states: Map<TraceId, RetryState>,
    /// The traces whose request was over the ingest's size limit.
    push_bounds: Map<TraceId, PushBounds>,
    retry_log_throttle: LogThrottle,
    success_count: u64,
    last_delivery_at: Option<Instant>,
    /// Requests to send. `gzip_encoder` may have consumed a part of the first.
    send_queue: VecDeque<(PushRequest, Call)>,
    gzip_encoder: Option<GzipEncoder>,
    requests_in_flight: usize,
    /// The peak of `requests_in_flight` since it was last zero.
    peak_requests_in_flight: usize,
    bytes_in_flight: usize,
    /// Each retry counts as at least one request's share of the byte limit, so this bounds their
    /// number too.
    retry_bytes_in_flight: usize,
    step_request_count: usize,
    step_bytes: usize,
}

impl Exporter {
    pub fn new(settings: Rc<Settings>, seed: u64) -> Self {
        Self {
            settings,
            concurrency_limit: ConcurrencyLimit::default(),
            circuit_breaker: CircuitBreaker::default(),
            size_limit: SizeLimit::default(),
            health: UpstreamHealth::default(),
            retry_states: create_seeded_map(seed),
            push_bounds: create_seeded_map(seed),
            retry_log_throttle: LogThrottle::default(),
            success_count: 0,
            last_delivery_at: None,
            send_queue: VecDeque::new(),
            gzip_encoder: None,
            requests_in_flight: 0,
            peak_requests_in_flight: 0,
            bytes_in_flight: 0,
            retry_bytes_in_flight: 0,
            step_request_count: 0,
            step_bytes: 0,
        }
    }

    pub fn apply_settings(&mut self, settings: Rc<Settings>) {
        self.settings = settings;
        self.reset_probes();
    }

    /// Discards what the probes have shown, and any probe in flight.
    pub fn reset_probes(&mut self) {
        self.size_limit = SizeLimit::default();
        self.push_bounds.clear();
        self.close_circuit();
    }

    /// Ends the backoff of the ingest as a whole. Call it when a flush starts.
    pub fn close_circuit(&mut self) {
        self.circuit_breaker = CircuitBreaker::default();
    }

    pub fn get_ingest_state(&self) -> IngestState {
        match (
            self.health.failing_since(),
            self.last_delivery_at,
            self.health.last_error(),
        ) {
            (None, Some(_), _) => IngestState::Healthy,
            (None, None, None) => IngestState::Untried,
            _ => IngestState::Failing,
        }
    }

    pub fn is_healthy(&self) -> bool {
        self.get_ingest_state() == IngestState::Healthy
    }

    pub fn health(&self) -> &UpstreamHealth {
        &self.health
    }

    pub fn requests_in_flight(&self) -> usize {
        self.requests_in_flight
    }

    pub fn bytes_in_flight(&self) -> usize {
        self.bytes_in_flight
    }

    /// When the backoff of the ingest as a whole ends.
    pub fn retry_at(&self) -> Instant {
        self.circuit_breaker.retry_at()
    }

    pub fn last_delivery_at(&self) -> Option<Instant> {
        self.last_delivery_at
    }

    /// The traces whose last push failed. Some may have left the store since the last
    /// [`Self::prune_traces`].
    pub fn iter_failing_traces(&self) -> impl Iterator<Item = TraceId> {
        self.retry_states.keys().copied()
    }

    pub fn is_retry(&self, trace_id: TraceId) -> bool {
        self.retry_states.contains_key(&trace_id)
    }

    /// Removes the state of traces that the store no longer holds, once it has more entries than
    /// `held_trace_count`.
    pub fn prune_traces(&mut self, held_trace_count: usize, is_held: impl Fn(TraceId) -> bool) {
        if self.retry_states.len().max(self.push_bounds.len()) > held_trace_count {
            self.retry_states.retain(|trace_id, _| is_held(*trace_id));
            self.push_bounds.retain(|trace_id, _| is_held(*trace_id));
        }
    }

    /// When the exporter has work of its own. A ready trace that it does not admit yet stays due in
    /// the store.
    pub fn poll_timeout(&self) -> Option<Instant> {
        let send_at = self.send_queue.front().map(|_| Instant::ZERO);
        find_earliest_deadline([
            send_at,
            self.circuit_breaker.poll_timeout(),
            self.size_limit.poll_timeout(),
        ])
    }

    pub fn start_step(&mut self) {
        self.step_request_count = 0;
        self.step_bytes = 0;
    }

    /// For work that the store did while it planned a push.
    pub fn add_step_bytes(&mut self, byte_count: usize) {
        self.step_bytes += byte_count;
    }

    pub fn is_step_exhausted(&self) -> bool {
        self.step_request_count >= MAX_REQUESTS_PER_STEP || self.step_bytes >= MAX_BYTES_PER_STEP
    }

    fn compute_max_bytes_in_flight(&self) -> usize {
        Budget::from_settings(&self.settings).in_flight_bytes / 2
    }

    /// Whether another request may start now.
    pub fn has_capacity(&self, now: Instant) -> bool {
        self.circuit_breaker.allows_push(now)
            && self.requests_in_flight < self.concurrency_limit.limit()
            && self.bytes_in_flight < self.compute_max_bytes_in_flight()
    }

    /// Retries get half of the capacity, so that traces which time out cannot take all of it.
    pub fn has_retry_capacity(&self) -> bool {
        self.retry_bytes_in_flight < self.compute_max_bytes_in_flight() / 2
    }

    /// Whether to select the newest trace that has not failed, in place of the oldest ready one.
    /// While the circuit is open, that one is the least likely to fail for a cause of its own.
    pub fn prefers_new_traces(&self) -> bool {
        self.circuit_breaker.is_open() || !self.has_retry_capacity()
    }

    /// Whether a request with `trace_ids` and a body of `body_bytes` may take another trace in this
    /// step.
    pub fn can_extend_request(&self, trace_ids: &[TraceId], body_bytes: usize) -> bool {
        let max_trace_count = self
            .settings
            .ingest
            .as_ref()
            .map_or(0, |ingest| ingest.traces_per_request as usize);
        let max_bytes = MAX_SHARED_REQUEST_BYTES
            .min(self.compute_max_bytes_in_flight() / 2)
            .min(self.compute_max_request_bytes() / 4);
        trace_ids.len() < max_trace_count
            && body_bytes < max_bytes
            && trace_ids
                .first()
                .is_none_or(|trace_id| self.can_share_request(*trace_id))
            && !self.is_step_exhausted()
    }

    /// A trace that has failed gets a request of its own, so that it cannot fail others.
    pub fn can_share_request(&self, trace_id: TraceId) -> bool {
        !self.is_retry(trace_id) && self.get_push_bounds(trace_id).is_none()
    }

    /// The largest request that the ingest is known to accept.
    pub fn compute_max_request_bytes(&self) -> usize {
        self.size_limit
            .limit_bytes()
            .unwrap_or(size::MAX_TRACE_BYTES)
    }

    /// `None` unless a request with this trace was over the ingest's limit.
    pub fn get_push_bounds(&self, trace_id: TraceId) -> Option<PushBounds> {
        self.push_bounds.get(&trace_id).copied()
    }

    /// Encodes the pushes in `protobuf_body`. Pass the result to [`Self::enqueue_request`] once the
    /// journal has them.
    pub fn start_request(
        &mut self,
        trace_ids: Vec<TraceId>,
        protobuf_body: Vec<u8>,
        now: Instant,
    ) -> Option<(PushRequest, Call)> {
        let is_retry = self.is_retry(*trace_ids.first()?);
        let span_count = iter_spans(&protobuf_body).count() as u64;
        let protobuf_bytes = protobuf_body.len();
        let call = request::create_push_call(&self.settings, protobuf_body)?;
        let request_size = RequestSize {
            protobuf_bytes,
            encoded_bytes: call.body.len(),
            sent_bytes: call.body.len(),
        };
        let retry_bytes = usize::from(is_retry)
            * request_size
                .sent_bytes
                .max(self.compute_max_bytes_in_flight() / self.concurrency_limit.limit());
        if self.requests_in_flight == 0 {
            self.peak_requests_in_flight = 0;
        }
        self.requests_in_flight += 1;
        self.peak_requests_in_flight = self.peak_requests_in_flight.max(self.requests_in_flight);
        self.bytes_in_flight += request_size.sent_bytes;
        self.retry_bytes_in_flight += retry_bytes;
        self.step_request_count += 1;
        self.step_bytes += protobuf_bytes;
        if self.circuit_breaker.is_open() {
            self.circuit_breaker.schedule_probe(0, now);
        }
        Some((
            PushRequest {
                trace_ids,
                span_count,
                size: request_size,
                retry_bytes,
            },
            call,
        ))
    }

    pub fn enqueue_request(&mut self, request: PushRequest, call: Call) {
        self.send_queue.push_back((request, call));
    }

    /// The next request to send, compressed. An `Err` is over the ingest's size limit: release it,
    /// and its traces are then planned one to a request, and smaller.
    pub fn poll_request(&mut self) -> Option<Result<(PushRequest, Call), PushRequest>> {
        while self.step_bytes < MAX_BYTES_PER_STEP {
            let (_, call) = self.send_queue.front_mut()?;
            if request::is_gzip_enabled(&self.settings) {
                self.step_bytes += call.body.len().min(CHUNK_BYTES);
                if !self
                    .gzip_encoder
                    .get_or_insert_default()
                    .compress_chunk(call)
                {
                    continue;
                }
            }
            let (mut request, call) = self.send_queue.pop_front()?;
            self.bytes_in_flight = self.bytes_in_flight - request.size.sent_bytes + call.body.len();
            request.size.sent_bytes = call.body.len();
            let push_bounds = match self.size_limit.compute_push_bounds(request.size) {
                None => return Some(Ok((request, call))),
                Some(push_bounds) if request.trace_ids.len() == 1 => push_bounds,
                // Each may fit in a request of its own, which a trace with any bounds gets.
                Some(_) => PushBounds {
                    target_bytes: usize::MAX,
                    oversized_bytes: usize::MAX,
                },
            };
            self.push_bounds.extend(
                request
                    .trace_ids
                    .iter()
                    .map(|trace_id| (*trace_id, push_bounds)),
            );
            // An open circuit must allow the smaller push that replaces this one.
            self.circuit_breaker.cancel_probe();
            return Some(Err(request));
        }
        None
    }

    /// Empties the queue for a handover or a change of settings. Release each request.
    pub fn take_queued_requests(&mut self) -> Vec<PushRequest> {
        self.gzip_encoder = None;
        self.send_queue
            .drain(..)
            .map(|(request, _)| request)
            .collect()
    }

    /// Frees the capacity of a request, and records no success or failure. Returns its traces.
    pub fn release_request(&mut self, request: PushRequest) -> Vec<TraceId> {
        self.requests_in_flight -= 1;
        self.bytes_in_flight -= request.size.sent_bytes;
        self.retry_bytes_in_flight -= request.retry_bytes;
        request.trace_ids
    }

    /// Returns the result of each push in `request`.
    pub fn handle_response(
        &mut self,
        request: PushRequest,
        response: &Response,
        metrics: &mut MetricBuffer,
        clock: Clock,
        now: Instant,
    ) -> Vec<(TraceId, PushResult)> {
        let mut result = PushResult {
            status: response.status,
            ..PushResult::NO_RESPONSE
        };
        let retry_after = parse_retry_after(response, clock.to_timestamp(now));
        match parse_response(response) {
            Ok(0) => {
                result.outcome = PushOutcome::Delivered;
                self.record_delivery(&request, now);
            }
            // OTLP forbids a retry. But the count does not say which traces of a shared request
            // lost spans, so those fail below, and each is then sent alone.
            Ok(rejected_span_count)
                if request.trace_ids.len() == 1 || rejected_span_count >= request.span_count =>
            {
                result.outcome = PushOutcome::Refused;
                result.is_fully_rejected = rejected_span_count >= request.span_count;
                metrics.add_to_counter(Counter::SpansRejectedByIngest, rejected_span_count);
                self.close_circuit();
                self.report_ingest_failure(response, REJECTION_ADVICE, now);
            }
            _ => {
                metrics.increment_counter(Counter::IngestRetries);
                self.record_push_failure(&request, response, retry_after, now);
            }
        }
        self.release_request(request)
            .into_iter()
            .map(|trace_id| {
                (
                    trace_id,
                    self.update_retry_state(trace_id, result, retry_after, now),
                )
            })
            .collect()
    }

    fn record_delivery(&mut self, request: &PushRequest, now: Instant) {
        self.success_count += 1;
        self.last_delivery_at = Some(now);
        if !request.is_retry() {
            self.concurrency_limit
                .record_success(self.peak_requests_in_flight);
        }
        self.close_circuit();
        self.report_ingest_success();
    }

    fn record_push_failure(
        &mut self,
        request: &PushRequest,
        response: &Response,
        retry_after: Millis,
        now: Instant,
    ) {
        self.circuit_breaker.schedule_probe(retry_after, now);
        if response.status == 413 {
            self.size_limit.record_refusal(request.size, now);
        }
        // The probe's error is the more precise one.
        if self.circuit_breaker.is_outage() {
            return;
        }
        if !request.is_retry() {
            let failure_count = self.circuit_breaker.record_first_attempt_failure();
            if response.status == 429 {
                self.concurrency_limit.record_throttling(failure_count);
            }
            if let [trace_id] = request.trace_ids[..]
                && self.retry_log_throttle.try_acquire_token(now)
            {
                log::warn!(
                    "wholetrace: trace {trace_id} is retried, as the ingest {}",
                    response.describe_status()
                );
            }
        }
        if self.circuit_breaker.is_open() {
            self.report_ingest_failure(
                response,
                "several traces in a row failed. Each is kept, and retried",
                now,
            );
        } else {
            self.health.record_error(
                request::format_error(
                    &self.settings,
                    &response.describe_status(),
                    "one trace failed, and is retried alone",
                ),
                now,
            );
        }
    }

    /// Returns `result`, with the time of the next attempt or the expiry if the push failed.
    fn update_retry_state(
        &mut self,
        trace_id: TraceId,
        mut result: PushResult,
        retry_after: Millis,
        now: Instant,
    ) -> PushResult {
        if result.outcome == PushOutcome::Failed {
            let retry_state = self
                .retry_states
                .entry(trace_id)
                .or_insert(RetryState::new(self.success_count));
            // During an outage the circuit breaker sets the pace, so that every trace leaves as
            // soon as it closes.
            if self.circuit_breaker.is_outage()
                || retry_state
                    .record_failure(self.success_count, now)
                    .is_continue()
            {
                return PushResult {
                    earliest_push_at: retry_state.retry_at().max(now + retry_after),
                    ..result
                };
            }
            result.outcome = PushOutcome::Expired;
        }
        self.retry_states.remove(&trace_id);
        result
    }

    /// The next request with no span. Pass its response to [`Self::handle_probe_response`].
    pub fn poll_probe(&mut self, now: Instant) -> Option<(IngestProbe, Call)> {
        if self.circuit_breaker.poll_probe(now) {
            return Some((
                IngestProbe::Health,
                request::create_health_probe(&self.settings)?,
            ));
        }
        if self.size_limit.expire_limit(now) {
            self.push_bounds.clear();
        }
        let padding_bytes = self.size_limit.poll_probe(now)?;
        Some((
            IngestProbe::Size { padding_bytes },
            request::create_size_probe(&self.settings, padding_bytes)?,
        ))
    }

    pub fn handle_probe_response(
        &mut self,
        probe: IngestProbe,
        response: &Response,
        metrics: &mut MetricBuffer,
        clock: Clock,
        now: Instant,
    ) {
        metrics.increment_counter(Counter::IngestRequests);
        match (probe, parse_response(response)) {
            (IngestProbe::Size { padding_bytes }, result) => {
                let is_within_limit = match result {
                    // An ingest that refuses a request for having no span has read it.
                    Ok(_) | Err(ExportError::BadRequest) => Some(true),
                    Err(ExportError::PayloadTooLarge) => Some(false),
                    Err(_) => None,
                };
                self.size_limit
                    .record_probe_result(padding_bytes, is_within_limit, now);
            }
            _ if !self.circuit_breaker.is_probe_in_flight() => {}
            (IngestProbe::Health, Ok(_)) => {
                self.circuit_breaker.record_probe_success();
                if !self.circuit_breaker.is_open() {
                    self.report_ingest_success();
                }
            }
            (IngestProbe::Health, Err(error)) => {
                self.circuit_breaker.record_probe_failure(
                    parse_retry_after(response, clock.to_timestamp(now)),
                    now,
                );
                self.concurrency_limit.record_outage();
                metrics.increment_counter(Counter::IngestRetries);
                let advice = format!(
                    "{}. Every trace is kept, and will be sent again",
                    error.get_advice()
                );
                self.report_ingest_failure(response, &advice, now);
            }
        }
    }

    fn report_ingest_success(&mut self) {
        if self.health.record_success() {
            log::info!("wholetrace: the ingest accepts requests again");
        }
    }

    fn report_ingest_failure(&mut self, response: &Response, advice: &str, now: Instant) {
        self.health.record_failure(
            request::format_error(&self.settings, &response.describe_status(), advice),
            now,
            now,
        );
        if let Some(error) = self.health.poll_error_to_log(now) {
            log::warn!("wholetrace: {error}");
        }
    }
}

/// Zero if `response` has no valid `Retry-After`.
fn parse_retry_after(response: &Response, now: Timestamp) -> Millis {
    response
        .parse_retry_after(now)
        .unwrap_or(0)
        .min(MAX_RETRY_AFTER)
}
