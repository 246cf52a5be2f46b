//! The state of one Wasm VM: request handling, leader election, tick scheduling and handover.
//!
//! A node accesses the proxy only through [`Host`], so the simulation runs the production code.

mod host;
mod shared;
mod stats;

mod clock;

mod admission;
mod driver;
mod outbox;
mod queries;
mod rejection;
mod roots;
mod traced;
mod working_memory;

mod leadership;

mod vm;

mod receiving;

use std::collections::BTreeMap;
use std::rc::Rc;

use chacha20::ChaCha8Rng;
use rand_core::SeedableRng;

pub use host::{CallToken, CasVersion, Headers, Host, Metric, QueueId, RequestId, RootId};
pub use rejection::record_rejection;

use crate::admin::status::VERSION;
use crate::assembler::Assembler;
use crate::budget::Budget;
use crate::config::Settings;
use crate::http::Response;
use crate::ids::{Map, create_seeded_map};
use crate::metrics::{Counter, Gauge};
use crate::otlp::{self, Encoding};
use crate::propagation::Route;
use crate::propagation::tracer::TracerState;
use crate::receiver::Endpoint;
use crate::redaction;
use crate::sharing::lease::Lease;
use crate::sharing::ledger::Ledger;
use crate::sharing::message::Message;
use crate::time::{Instant, NANOS_PER_MILLI, Timestamp, find_earliest_deadline};
use outbox::Outbox;
use receiving::ReceiveRequest;
use roots::{Roots, TickRate};
use shared::{LoggedSettings, SharedValue};
use traced::TracedRequest;
use vm::Vm;

/// A response up to this size is read without a claim on working memory.
const SMALL_RESPONSE_BYTES: usize = 4096;
const MAX_FEED_PAGE_BYTES: usize = 4 << 20;
/// Fits a segment that contains the largest span that any `receive.max_body` allows.
const MAX_JOURNAL_OBJECT_BYTES: usize = 160 << 20;

/// The proxy's next action for a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FilterAction {
    /// Continue the filter chain, and skip all further callbacks for this request.
    Ignore,
    Continue,
    /// Pause the filter chain until the node sends a reply.
    Pause,
}

pub struct Node<H> {
    vm: Vm<H>,
    roots: Roots,
    traced_requests: Map<RequestId, TracedRequest>,
    receive_requests: BTreeMap<RequestId, ReceiveRequest>,
    outbox: Outbox,
    /// Cryptographic, because callers see trace ids and must not be able to predict the next one.
    rng: ChaCha8Rng,
    tracer_state: TracerState,
    last_logged_root_id: Option<RootId>,
}

impl<H: Host> Node<H> {
    pub fn new(host: H, seed: [u8; 32]) -> Self {
        let mut rng = ChaCha8Rng::from_seed(seed);
        Self {
            vm: Vm::new(host, &mut rng),
            roots: Roots::default(),
            traced_requests: create_seeded_map(0),
            receive_requests: BTreeMap::new(),
            outbox: Outbox::default(),
            rng,
            tracer_state: TracerState::default(),
            last_logged_root_id: None,
        }
    }

    pub fn host(&self) -> &H {
        &self.vm.host
    }

    /// The assembler, if any of its state is in this VM.
    pub fn get_assembler(&self) -> Option<&Assembler> {
        self.vm
            .leadership
            .driver
            .as_ref()
            .map(|driver| &driver.assembler)
    }

    /// Acquires no lease, because Envoy also configures a validation VM that never ticks.
    pub fn add_root(&mut self, root_id: RootId, settings: Rc<Settings>) {
        self.vm.synchronize_clock();
        let now = self.vm.read_clock();
        let Vm {
            host, id, worker, ..
        } = &mut self.vm;
        (worker.instance_id, worker.export_gap_end) = Ledger::update_value(host, |ledger| {
            ledger.register_vm(*id, now);
            (
                ledger.instance_id,
                worker.clock.to_timestamp(ledger.compute_export_gap_end()),
            )
        });
        rejection::record_load(host, &settings, now);
        self.roots.add_root(host, root_id, settings, now);
    }

    /// Removing the last root destroys the VM and cancels its calls, so that hands over all state.
    /// The host keeps any other root alive while [`Self::needs_root`] is true.
    pub fn remove_root(&mut self, root_id: RootId) {
        let Some(settings) = self.roots.remove_root(root_id) else {
            return;
        };
        if !self.roots.is_empty() {
            return self.roots.wake_active_root(&self.vm.host);
        }
        let now = self.vm.read_clock();
        self.vm.leadership.resign_leadership(&self.vm.host, now);
        self.post_edge_spans(&settings, now);
        self.vm
            .admission
            .renew_reservation(&self.vm.host, &settings, now);
        self.vm
            .registry
            .update_usage(&self.vm.host, now, |usage| *usage = Default::default());
        stats::report_counters(&self.vm.host, &mut self.vm.worker.metrics);
    }

    /// Whether `root_id` must outlive its listener to receive the responses to its calls.
    pub fn needs_root(&self, root_id: RootId) -> bool {
        let has_assembler_calls = self
            .vm
            .leadership
            .driver
            .as_ref()
            .is_some_and(|driver| driver.has_calls_from(root_id));
        !self.roots.is_empty() && (has_assembler_calls || self.outbox.has_calls_from(root_id))
    }

    pub fn on_tick(&mut self, root_id: RootId) {
        let Some(settings) = self
            .roots
            .get_settings(root_id)
            .filter(|_| self.roots.find_active_root_id() == Some(root_id))
            .cloned()
        else {
            return self
                .roots
                .set_tick_rate(&self.vm.host, root_id, TickRate::Idle);
        };
        let now = self.vm.read_clock();
        if self.roots.start_maintenance(now) {
            self.run_maintenance(root_id, &settings, now);
        }
        let Vm {
            host,
            leadership,
            admission,
            queries,
            ..
        } = &mut self.vm;
        // The election in `run_maintenance` may have changed the active root.
        let has_backlog = self.roots.find_active_root_id() == Some(root_id)
            && leadership.run_tick(host, root_id, &settings, now);
        let timeout = find_earliest_deadline([
            admission.poll_timeout(),
            queries.poll_timeout(),
            self.outbox.find_oldest_span_time(),
            leadership.poll_timeout(),
        ]);
        self.roots.end_tick(
            host,
            root_id,
            has_backlog,
            TickRate::is_due_before_idle_tick(timeout, now),
        );
    }

    fn run_maintenance(&mut self, root_id: RootId, settings: &Rc<Settings>, now: Instant) {
        self.vm.synchronize_clock();
        self.log_settings(root_id, settings);
        // A holder must renew its lease even after a config update has removed `ingest`.
        if self.vm.leadership.driver.is_some()
            || self.roots.has_any_ingest()
            || self.vm.has_assembler(settings)
        {
            self.vm.leadership.run_election(
                &self.vm.host,
                &mut self.roots,
                settings,
                &self.vm.registry,
                now,
            );
        }
        match settings.assemblers {
            Some(_) => {
                self.outbox.forward_batches(
                    &self.vm.host,
                    root_id,
                    settings,
                    &mut self.vm.worker,
                    now,
                );
                self.vm.share_refusals(settings, now);
            }
            None => self.post_edge_spans(settings, now),
        }
        if !self.receive_requests.is_empty() {
            // Abort slow uploads before their reservations force an early push.
            let is_memory_low = Ledger::read_value(&self.vm.host).sum_committed_bytes(now)
                > Budget::from_settings(settings).span_bytes / 2;
            for request in self.receive_requests.values_mut() {
                request.check_progress(&mut self.vm, is_memory_low, now);
            }
        }
        let Vm {
            host,
            leadership,
            admission,
            queries,
            registry,
            worker,
            ..
        } = &mut self.vm;
        admission.renew_reservation(host, settings, now);
        stats::report_counters(host, &mut worker.metrics);
        if let Some(driver) = &mut leadership.driver {
            driver.assembler.set_clock(worker.clock);
        }
        let held_bytes = leadership
            .driver
            .as_mut()
            .map_or(0, |driver| driver.report_metrics(host, now));
        registry.update_usage(host, now, |usage| {
            usage.oldest_edge_span_at =
                self.outbox.find_oldest_span_time().map(|instant| instant.0);
            // Rounded down to MiB, so that a growing store rarely rewrites the VM registry.
            usage.assembler_bytes = usage.assembler_bytes.max(held_bytes >> 20 << 20);
            working_memory::measure_memory(host, usage);
        });
        queries.deliver_replies(host, now);
        let get_oldest_span_time = || {
            registry
                .read_other_usages(host, now)
                .iter()
                .filter_map(|other_usage| other_usage.oldest_edge_span_at.map(Instant))
                .chain(self.outbox.find_oldest_span_time())
                .min()
        };
        for flush_query in queries.take_ready_flushes(get_oldest_span_time, now) {
            self.vm.post_query(flush_query, settings);
        }
    }

    /// Logs `settings` once per process, in the first VM that sees their fingerprint.
    fn log_settings(&mut self, root_id: RootId, settings: &Settings) {
        let host = &self.vm.host;
        if self.last_logged_root_id.replace(root_id) != Some(root_id)
            && LoggedSettings::update_value(host, |logged_settings| {
                std::mem::replace(
                    &mut logged_settings.settings_fingerprint,
                    settings.fingerprint,
                )
            }) != settings.fingerprint
        {
            log::info!("wholetrace {VERSION}: {}", settings.format_summary());
            if Lease::read_value(host).is_unused() {
                stats::report_gauges(host, |gauge| match gauge {
                    Gauge::BudgetBytes => Budget::from_settings(settings).total_bytes as u64,
                    _ => 0,
                });
            }
        }
    }

    fn post_edge_spans(&mut self, settings: &Settings, now: Instant) {
        for batch in self.outbox.take_all_batches(settings, &mut self.vm.worker) {
            let span_count = batch.counts().span_count as u64;
            if span_count > 0
                && !(self.vm.has_assembler(settings)
                    && self
                        .vm
                        .post_message(Message::from_batch(batch), settings, now)
                        .is_ok())
            {
                self.vm
                    .worker
                    .metrics
                    .add_to_counter(Counter::EdgeSpansDropped, span_count);
            }
        }
    }

    pub fn on_queue_ready(&mut self, root_id: RootId, queue_id: QueueId) {
        let now = self.vm.read_clock();
        let Vm {
            host,
            queries,
            leadership,
            ..
        } = &mut self.vm;
        let is_active_root = self.roots.find_active_root_id() == Some(root_id);
        if queries.is_reply_queue(queue_id) {
            queries.deliver_replies(host, now);
        } else if is_active_root
            && leadership
                .get_running_driver()
                .is_some_and(|driver| driver.process_messages(host, &mut None, now))
        {
            self.roots.set_tick_rate(host, root_id, TickRate::Backlog);
        } else {
            self.roots.wake_active_root(host);
        }
    }

    /// Handles the response to a call from `root_id`. Further calls are dispatched at the next
    /// tick, so that a burst of responses cannot block the thread.
    pub fn on_root_response(&mut self, root_id: RootId, token: CallToken, response: Response) {
        let now = self.vm.read_clock();
        let Vm {
            host,
            leadership,
            worker,
            ..
        } = &mut self.vm;
        self.outbox.on_response(token, &response, worker, now);
        if let Some(driver) = &mut leadership.driver {
            driver.on_response(host, token, response, now);
        }
        match leadership.get_running_driver() {
            // The journal is probed each second, which must not raise an idle proxy's tick rate.
            Some(driver)
                if !TickRate::is_due_before_idle_tick(driver.assembler.poll_timeout(), now) => {}
            Some(_) if self.roots.find_active_root_id() == Some(root_id) => {
                self.roots.set_tick_rate(host, root_id, TickRate::Backlog)
            }
            _ => self.roots.wake_active_root(host),
        }
    }

    /// Most requests are neither traced nor for the receive port, and cost only a read of the path
    /// and the port.
    pub fn on_request_headers(
        &mut self,
        root_id: RootId,
        id: RequestId,
        is_end_of_stream: bool,
    ) -> FilterAction {
        let filter_action = self
            .start_request(root_id, id, is_end_of_stream)
            .unwrap_or(FilterAction::Ignore);
        if filter_action != FilterAction::Ignore {
            self.vm.leadership.election.has_served_request = true;
            self.roots.wake_active_root(&self.vm.host);
        }
        filter_action
    }

    fn start_request(
        &mut self,
        root_id: RootId,
        id: RequestId,
        is_end_of_stream: bool,
    ) -> Option<FilterAction> {
        let host = &self.vm.host;
        let path = host.get_request_header(":path")?;
        let settings = self.roots.get_settings(root_id)?;
        if host.get_number_property(&["destination", "port"]) != Some(settings.receive.port.into())
        {
            let request = TracedRequest::start_span(
                host,
                Route::from_path(&path)?,
                settings,
                &mut self.rng,
                &mut self.vm.worker.metrics,
            )?;
            self.traced_requests.insert(id, request);
            return Some(FilterAction::Continue);
        }
        let endpoint = Endpoint::from_path(&path)?;
        let settings = settings.clone();
        let now = self.vm.read_clock();
        self.roots.record_connection(
            root_id,
            host.get_number_property(&["connection", "id"]).unwrap_or(0),
            now,
        );
        let request =
            ReceiveRequest::start_request(&mut self.vm, root_id, id, endpoint, settings, now);
        if request.has_wrong_path() {
            self.vm.record_wrong_path(&path, now);
        }
        self.receive_requests.insert(id, request);
        Some(self.on_request_body(id, 0, is_end_of_stream))
    }

    pub fn on_request_body(
        &mut self,
        id: RequestId,
        chunk_size: usize,
        is_end_of_stream: bool,
    ) -> FilterAction {
        let Some(request) = self.receive_requests.get_mut(&id) else {
            return FilterAction::Continue;
        };
        request.on_chunk(&mut self.vm, chunk_size, is_end_of_stream);
        if request.expects_body() {
            FilterAction::Continue
        } else {
            FilterAction::Pause
        }
    }

    /// Handles the response to a call from request `id`.
    pub fn on_request_response(&mut self, id: RequestId, response: Response) {
        if let Some(request) = self.receive_requests.get_mut(&id) {
            request.on_response(&mut self.vm, response);
        }
    }

    pub fn on_response_headers(&mut self, id: RequestId) {
        if let Some(request) = self.traced_requests.get_mut(&id) {
            request.on_response_headers(&self.vm.host, self.tracer_state);
        } else if let Some(request) = self.receive_requests.get_mut(&id) {
            request.on_response_headers(&mut self.vm);
        }
    }

    /// Call in the access log phase, whether or not request `id` received a response.
    pub fn on_request_end(&mut self, id: RequestId) {
        let Vm {
            host,
            worker,
            registry,
            ..
        } = &mut self.vm;
        if let Some((edge_span, response_status)) = self
            .traced_requests
            .remove(&id)
            .and_then(|request| request.finish_span(host, &mut self.tracer_state))
        {
            let now_nanos = host.read_wall_clock_nanos();
            self.outbox
                .push_span(edge_span, response_status, worker, now_nanos);
            registry.update_usage(
                host,
                worker
                    .clock
                    .to_instant(Timestamp(now_nanos / NANOS_PER_MILLI)),
                |usage| {
                    usage.oldest_edge_span_at =
                        self.outbox.find_oldest_span_time().map(|instant| instant.0);
                },
            );
            self.roots.wake_active_root(host);
        }
        self.remove_request(id);
    }

    /// Call when request `id` is destroyed. Its headers are no longer readable.
    pub fn remove_request(&mut self, id: RequestId) {
        self.traced_requests.remove(&id);
        if let Some(request) = self.receive_requests.remove(&id) {
            request.finish_request(&mut self.vm);
        }
    }

    /// Returns the number of bytes to read of a response body of `response_size` bytes, or `None`
    /// if the memory to decode it is unavailable.
    pub fn admit_response(&mut self, token: CallToken, response_size: usize) -> Option<usize> {
        // With no root left, the response is discarded.
        let settings = self.roots.get_settings(self.roots.find_active_root_id()?)?;
        if self
            .vm
            .leadership
            .driver
            .as_ref()
            .is_some_and(|driver| driver.is_journal_call(token))
        {
            return Some(response_size.min(MAX_JOURNAL_OBJECT_BYTES));
        }
        let max_size = settings
            .receive
            .max_body
            .to_usize()
            .max(MAX_FEED_PAGE_BYTES);
        let read_size = response_size.min(max_size + 1);
        // A read of the Runtime is decoded, and its batch then redacted, unless it is over the
        // limit.
        let redaction_bytes = redaction::estimate_max_memory(read_size).saturating_add(read_size);
        let decoding_bytes =
            otlp::estimate_decode_memory(Encoding::Json, read_size, read_size).max(redaction_bytes);
        let required_bytes = if read_size > max_size {
            read_size
        } else {
            decoding_bytes.saturating_add(read_size)
        };
        let now = self.vm.read_clock();
        let Vm {
            host,
            registry,
            admission,
            ..
        } = &mut self.vm;
        (read_size <= SMALL_RESPONSE_BYTES
            || working_memory::claim_memory(
                host,
                registry,
                required_bytes + admission.used_bytes(),
                settings,
                now,
            )
            .is_ok())
        .then_some(read_size)
    }
}
