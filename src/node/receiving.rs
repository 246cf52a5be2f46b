//! A request on the receive port: reads its body, and executes the steps of its exchange.
//!
//! If a filter pauses on the headers, Envoy never delivers the body. If it pauses on a chunk, Envoy
//! rejects the request at the buffer limit. So each chunk is copied and emptied, and a later filter
//! blocks the router.

use std::rc::Rc;

use super::admission::Admission;
use super::host::{Host, RequestId, RootId};
use super::rejection::read_rejected_change;
use super::shared::{RegistryHandle, SharedValue};
use super::vm::Vm;
use super::working_memory;
use crate::admin::check::Findings;
use crate::config::Settings;
use crate::http::{Reply, Response};
use crate::receiver::{
    Body, Endpoint, Exchange, ExchangeStep, MemoryReserver, Request, RequestError,
};
use crate::sharing::ledger::{Ledger, Refusal};
use crate::sharing::message::{Acknowledgement, Query, QueryKind};
use crate::time::{Instant, Millis, SECOND};

/// Longer than the journal's failure detection time, and shorter than an exporter's timeout.
const JOURNAL_TIMEOUT: Millis = 7 * SECOND;

#[derive(Clone, Copy, PartialEq, Eq)]
enum ReceivePhase {
    Reading,
    /// The memory budget is exhausted. The rest of the body is read and discarded, so that the
    /// client receives the 503.
    Draining,
    Processing,
    /// The assembler replies once the spans are durable in the journal.
    Acknowledging {
        has_empty_body: bool,
    },
    Replied {
        has_empty_body: bool,
    },
}

pub struct ReceiveRequest {
    id: RequestId,
    root_id: RootId,
    exchange: Exchange,
    phase: ReceivePhase,
    body: Body,
    /// This request's share of the VM's reservation in the ledger.
    reserved_bytes: usize,
}

/// Reserves the VM's memory on behalf of one request.
struct RequestMemory<'a, H> {
    host: &'a H,
    admission: &'a mut Admission,
    registry: &'a mut RegistryHandle,
    settings: &'a Settings,
    reserved_bytes: &'a mut usize,
    now: Instant,
}

impl<H: Host> MemoryReserver for RequestMemory<'_, H> {
    fn reserve_callback_memory(&mut self, bytes: usize) -> Result<(), Refusal> {
        working_memory::claim_memory(
            self.host,
            self.registry,
            self.admission.used_bytes().saturating_add(bytes),
            self.settings,
            self.now,
        )
    }

    fn reserve_request_memory(&mut self, bytes: usize) -> Result<(), Refusal> {
        self.reserve_callback_memory(bytes)?;
        self.admission
            .reserve_bytes(self.host, bytes, self.settings, self.now)?;
        *self.reserved_bytes += bytes;
        Ok(())
    }
}

impl ReceiveRequest {
    pub fn start_request(
        vm: &mut Vm<impl Host>,
        root_id: RootId,
        id: RequestId,
        endpoint: Endpoint,
        settings: Rc<Settings>,
        now: Instant,
    ) -> Self {
        let headers = vm.host.get_request_headers();
        let (request, header_error) = Request::from_headers(endpoint, &headers, &settings);
        // A refusal before the body arrives closes the connection, so that the retry may reach
        // another worker.
        let required_bytes = request.estimate_min_memory(&settings);
        let has_memory = working_memory::can_claim_memory(
            &vm.host,
            &vm.registry,
            required_bytes,
            &settings,
            now,
        );
        let request_error = header_error.or_else(|| {
            (!has_memory).then_some(Refusal::NoWorkingMemory { required_bytes }.into())
        });

        let mut receive_request = Self {
            id,
            root_id,
            exchange: Exchange::new(request, settings).with_query(&headers),
            phase: ReceivePhase::Reading,
            body: Body::new(now),
            reserved_bytes: 0,
        };
        if let Some(error) = request_error {
            receive_request.send_error(vm, &error, now);
        }
        receive_request
    }

    pub fn expects_body(&self) -> bool {
        matches!(self.phase, ReceivePhase::Reading | ReceivePhase::Draining)
    }

    /// Whether the request was refused for its path, and not for its token.
    pub fn has_wrong_path(&self) -> bool {
        self.exchange.request.endpoint == Endpoint::WrongPath && self.exchange.request.is_authorized
    }

    pub fn on_chunk(&mut self, vm: &mut Vm<impl Host>, chunk_size: usize, is_end_of_stream: bool) {
        if !self.expects_body() || chunk_size == 0 && !is_end_of_stream {
            return;
        }
        let now = vm.read_clock();
        let received_bytes = self.body.count_chunk(chunk_size);
        match self.consume_chunk(vm, chunk_size, received_bytes, is_end_of_stream, now) {
            Ok(Some(step)) => self.execute_step(vm, step, now),
            Ok(None) => {}
            Err(error) => self.send_error(vm, &error, now),
        }
        if is_end_of_stream {
            vm.registry.update_usage(&vm.host, now, |usage| {
                working_memory::measure_memory(&vm.host, usage)
            });
        }
    }

    /// Returns the exchange's first step once the body is complete.
    fn consume_chunk(
        &mut self,
        vm: &mut Vm<impl Host>,
        chunk_size: usize,
        received_bytes: usize,
        is_end_of_stream: bool,
        now: Instant,
    ) -> Result<Option<ExchangeStep>, RequestError> {
        let settings = &self.exchange.settings.clone();
        self.exchange.request.check_size(received_bytes, settings)?;
        let Vm {
            host,
            admission,
            registry,
            worker,
            ..
        } = vm;
        let mut request_memory = RequestMemory {
            host,
            admission,
            registry,
            settings,
            reserved_bytes: &mut self.reserved_bytes,
            now,
        };
        if self.phase == ReceivePhase::Reading {
            // The last chunk is decoded within this callback, so the ledger is charged only for the
            // resulting batch.
            let reservation_result = if is_end_of_stream {
                request_memory.reserve_callback_memory(received_bytes.saturating_add(chunk_size))
            } else {
                request_memory.reserve_request_memory(Body::compute_chunk_cost(chunk_size))
            };
            match reservation_result {
                Ok(()) if chunk_size > 0 => self.body.push_chunk(host.copy_chunk(chunk_size)),
                Ok(()) => {}
                Err(Refusal::MemoryFull) => self.phase = ReceivePhase::Draining,
                Err(refusal) => return Err(refusal.into()),
            }
        }
        if chunk_size > 0 {
            host.discard_chunk(chunk_size);
        }
        if is_end_of_stream || self.phase == ReceivePhase::Draining {
            request_memory
                .admission
                .release_bytes(std::mem::take(request_memory.reserved_bytes));
        }
        match (self.phase, is_end_of_stream) {
            (ReceivePhase::Reading, true) => {
                self.phase = ReceivePhase::Processing;
                return Ok(Some(self.exchange.on_body(
                    self.body.join_chunks(),
                    worker,
                    &mut request_memory,
                    now,
                )));
            }
            (ReceivePhase::Reading, false) => {}
            (_, true) => return Err(Refusal::MemoryFull.into()),
            (_, false) => self.body.clear_chunks(),
        }
        Ok(None)
    }

    /// Aborts an upload that has timed out, or a slow one that holds a reservation while
    /// `is_memory_low`.
    pub fn check_progress(&mut self, vm: &mut Vm<impl Host>, is_memory_low: bool, now: Instant) {
        if self.expects_body() && self.body.is_overdue(now) {
            self.send_error(vm, &RequestError::UploadTimeout, now);
        } else if self.phase == ReceivePhase::Reading
            && self.body.is_slow(now)
            && is_memory_low
            && self.reserved_bytes > 0
        {
            self.send_error(vm, &RequestError::SlowUpload, now);
        }
    }

    pub fn on_response(&mut self, vm: &mut Vm<impl Host>, response: Response) {
        let step = self.exchange.on_response(response, &mut vm.worker);
        let step = match self.exchange.request.endpoint {
            Endpoint::Check => add_settings_finding(&vm.host, step),
            _ => step,
        };
        self.execute_step(vm, step, vm.read_clock());
    }

    fn execute_step(&mut self, vm: &mut Vm<impl Host>, step: ExchangeStep, now: Instant) {
        let Exchange {
            request, settings, ..
        } = &self.exchange;
        match step {
            _ if matches!(self.phase, ReceivePhase::Replied { .. }) => {}
            ExchangeStep::Reply(reply) => self.send_reply(vm, &reply),
            ExchangeStep::Reject(error) => self.send_error(vm, &error, now),
            ExchangeStep::Post(message, reply) => match vm.post_message(message, settings, now) {
                Err(refusal) => self.send_error(vm, &refusal.into(), now),
                Ok(()) if settings.journal.is_none() => self.send_reply(vm, &reply),
                Ok(()) => {
                    self.phase = ReceivePhase::Acknowledging {
                        has_empty_body: reply.body.is_empty(),
                    };
                    let query_kind = QueryKind::Acknowledge(Acknowledgement {
                        reply,
                        posted_at: now.0,
                    });
                    self.execute_step(vm, ExchangeStep::Query(query_kind, JOURNAL_TIMEOUT), now);
                }
            },
            ExchangeStep::Query(query_kind, timeout) => {
                if query_kind == QueryKind::Flush(true) {
                    Ledger::update_value(&vm.host, |ledger| ledger.stop_admission(now));
                }
                let reply_to =
                    vm.queries
                        .register_request(&vm.host, self.root_id, self.id, now + timeout);
                let query = Query {
                    reply_to,
                    accepts_html: request.accepts_html,
                    kind: Some(query_kind),
                    ..Query::default()
                };
                match query.kind {
                    Some(QueryKind::Flush(_)) => vm.queries.defer_flush(query, now),
                    _ => vm.post_query(query, settings),
                }
            }
            ExchangeStep::Call(calls) => {
                for call in calls {
                    if vm.host.send_call(&call).is_none() {
                        self.on_response(vm, Response::default());
                    }
                }
            }
        }
    }

    fn send_error(&mut self, vm: &mut Vm<impl Host>, error: &RequestError, now: Instant) {
        if self.exchange.record_error(error, &mut vm.worker, now) {
            Ledger::update_value(&vm.host, |ledger| ledger.record_refusal(now));
        }
        self.send_reply(
            vm,
            &self
                .exchange
                .request
                .create_error_reply(error, &self.exchange.settings),
        );
    }

    fn send_reply(&mut self, vm: &mut Vm<impl Host>, reply: &Reply) {
        self.phase = ReceivePhase::Replied {
            has_empty_body: reply.body.is_empty(),
        };
        self.free_memory(vm);
        vm.host.send_reply(self.id, reply);
    }

    pub fn on_response_headers(&mut self, vm: &mut Vm<impl Host>) {
        // Envoy removes `content-type` from a local reply with an empty body, such as a protobuf
        // success response.
        let has_empty_body = matches!(
            self.phase,
            ReceivePhase::Replied {
                has_empty_body: true
            } | ReceivePhase::Acknowledging {
                has_empty_body: true
            }
        );
        if has_empty_body && vm.host.get_response_status() == Some(200) {
            vm.host
                .set_response_header("content-type", self.exchange.request.encoding.media_type());
        } else if self.expects_body() {
            let now = vm.read_clock();
            self.exchange
                .record_foreign_reply(vm.host.get_response_status(), &mut vm.worker, now);
            self.phase = ReceivePhase::Replied {
                has_empty_body: false,
            };
            self.free_memory(vm);
        }
    }

    pub fn finish_request(mut self, vm: &mut Vm<impl Host>) {
        self.free_memory(vm);
        vm.queries.remove_request(self.id);
    }

    fn free_memory(&mut self, vm: &mut Vm<impl Host>) {
        self.body.clear_chunks();
        vm.admission
            .release_bytes(std::mem::take(&mut self.reserved_bytes));
    }
}

/// Adds this process's rejected change, if any, to the last step of a check: an assembler's query
/// or an edge's reply.
fn add_settings_finding(host: &impl Host, step: ExchangeStep) -> ExchangeStep {
    let amend_findings = |json: &[u8]| {
        Some(Findings::from_json(json)?.with_rejected_change(&read_rejected_change(host)?.message))
    };
    match &step {
        ExchangeStep::Query(QueryKind::CheckFindings(json), timeout)
            if let Some(findings) = amend_findings(json) =>
        {
            ExchangeStep::Query(QueryKind::CheckFindings(findings.to_json()), *timeout)
        }
        ExchangeStep::Reply(reply) if let Some(findings) = amend_findings(&reply.body) => {
            ExchangeStep::Reply(findings.to_reply())
        }
        _ => step,
    }
}
