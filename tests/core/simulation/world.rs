//! The state of one schedule: its machines, its upstreams and its timers, on one virtual clock.

use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use fastrand::Rng;
use wholetrace::http::Response;
use wholetrace::ids::TraceId;
use wholetrace::metrics::Counter;
use wholetrace::node::RequestId;

use super::coverage::{Coverage, Limit};
use super::disk::Disk;
use super::history::{History, ShardOwners, SpanId};
use super::replication::{Durability, SpanCopies};
use super::scenario::Scenario;
use super::workload::TraceKey;
use crate::fake_host::Clock;
use crate::feed::Feed;
use crate::proxy::Proxy;
use crate::spans::*;

pub type Action = Box<dyn FnOnce(&mut World)>;
/// Takes a request's response, whose status is 0 if the process was down or ended first.
pub type ResponseHandler = Box<dyn FnOnce(&mut World, Response)>;

/// One proxy's host. All but `generation` and `wall_clock_offset` describes its current process.
#[derive(Default)]
pub struct Machine {
    pub proxy: Option<Proxy>,
    /// Counts the machine's processes, so that a response never reaches a later one.
    pub generation: u64,
    /// Milliseconds by which its wall clock is ahead of the producers' clock.
    pub wall_clock_offset: i64,
    pub started_at: u64,
    /// When its assembler last trapped, or stalled for long enough to lose the lease.
    pub lease_lost_at: Option<u64>,
    /// Until then, a VM that lost the lease by a stall may still hold spans.
    pub stalled_until: u64,
    pub is_stopping: bool,
    pub has_accepted_spans: bool,
    /// The process is killed once it has made this many more calls.
    pub calls_before_kill: Option<u32>,
    pub response_handlers: BTreeMap<RequestId, ResponseHandler>,
    /// The handlers of the ownership probes that share the response to the one in progress.
    pub probe_handlers: Vec<ResponseHandler>,
    /// The trace ids of the pushes that await a response.
    pub in_flight_trace_ids: BTreeSet<TraceId>,
    pub checked_gauge_report_count: u64,
    pub invariants_checked_at: u64,
}

#[derive(Default)]
pub struct Exporter {
    pub queue: Vec<Span>,
    pub is_busy: bool,
}

/// The Runtime, its callers and its tools.
#[derive(Default)]
pub struct Producers {
    /// The trace ids that commands were given.
    pub trace_ids: BTreeMap<TraceKey, TraceId>,
    /// The Runtime's log, by turn id.
    pub turn_log: BTreeMap<String, Vec<Span>>,
    pub feed: Feed,
    pub sent_batches: Vec<Vec<Span>>,
    pub acknowledged_export_count: usize,
    /// The Runtime's exporter, and that of the callers and tools.
    pub exporters: [Exporter; 2],
}

pub struct World {
    pub scenario: Scenario,
    pub rng: Rng,
    pub clock: Clock,
    pub machines: Vec<Machine>,
    pub disks: Vec<Disk>,
    pub shard_owners: ShardOwners,
    pub producers: Producers,
    pub history: History,
    pub span_copies: SpanCopies,
    pub coverage: Coverage,
    /// The upstreams are healthy from then on.
    pub faults_end_at: u64,
    /// By due time and sequence number.
    pub actions: BTreeMap<(u64, u64), Action>,
    last_sequence_number: u64,
    is_logging: bool,
}

impl World {
    pub fn new(scenario: Scenario, rng: Rng, faults_end_at: u64, is_logging: bool) -> Self {
        let replica_count = scenario.replica_count;
        Self {
            clock: Rc::new(Cell::new(EPOCH)),
            machines: (0..=replica_count).map(|_| Machine::default()).collect(),
            disks: (0..=replica_count).map(|_| Disk::default()).collect(),
            shard_owners: std::array::from_fn(|shard| {
                shard
                    .checked_rem(replica_count)
                    .map_or(0, |index| index + 1)
            }),
            producers: Producers::default(),
            history: History::default(),
            span_copies: SpanCopies::new(replica_count + 1),
            coverage: Coverage::default(),
            faults_end_at,
            actions: BTreeMap::new(),
            last_sequence_number: 0,
            is_logging,
            scenario,
            rng,
        }
    }

    pub fn now(&self) -> u64 {
        self.clock.get()
    }

    pub fn log_event(&self, format_line: impl FnOnce(&Self) -> String) {
        if self.is_logging {
            println!("{:>7} {}", self.now() - EPOCH, format_line(self));
        }
    }

    pub fn schedule_action(&mut self, delay: u64, action: impl FnOnce(&mut Self) + 'static) {
        self.last_sequence_number += 1;
        self.actions.insert(
            (self.now() + delay, self.last_sequence_number),
            Box::new(action),
        );
    }

    /// True with probability `1 / denominator`, if `is_enabled` and before `faults_end_at`.
    pub fn should_inject_fault(&mut self, is_enabled: bool, denominator: u8) -> bool {
        is_enabled && self.now() < self.faults_end_at && self.rng.u8(..denominator) == 0
    }

    pub fn start_process(&mut self, machine_index: usize) {
        self.log_event(|_| format!("proxy {machine_index} starts"));
        let settings = self
            .scenario
            .build_settings(self.scenario.is_assembler(machine_index), 0);
        let Machine {
            generation,
            wall_clock_offset,
            ..
        } = self.machines[machine_index];
        self.machines[machine_index] = Machine {
            proxy: Some(Proxy::start_with_clock_offset(
                &self.clock,
                settings,
                self.rng.u64(..),
                wall_clock_offset,
            )),
            generation: generation + 1,
            wall_clock_offset,
            started_at: self.now(),
            ..Machine::default()
        };
    }

    pub fn end_process(&mut self, machine_index: usize) {
        self.log_event(|_| format!("proxy {machine_index} ends"));
        self.record_counters(machine_index);
        self.machines[machine_index].proxy = None;
        for handler in
            std::mem::take(&mut self.machines[machine_index].response_handlers).into_values()
        {
            handler(self, Response::default());
        }
    }

    /// Adds the counters that the machine's process has incremented to the coverage.
    pub fn record_counters(&mut self, machine_index: usize) {
        let Some(proxy) = &self.machines[machine_index].proxy else {
            return;
        };
        for (counter, name) in Counter::ALL.iter().zip(Counter::NAMES) {
            if proxy.process().get_counter(*counter) > 0 {
                self.coverage.counters.insert(name);
            }
        }
    }

    /// Sends a request to the machine's receive port.
    pub fn send_request(
        &mut self,
        machine_index: usize,
        headers: &[(&str, &str)],
        body: Vec<u8>,
        handler: impl FnOnce(&mut Self, Response) + 'static,
    ) {
        let Machine {
            proxy,
            response_handlers,
            ..
        } = &mut self.machines[machine_index];
        match proxy {
            Some(proxy) => {
                _ = response_handlers.insert(proxy.send_request(headers, body), Box::new(handler))
            }
            None => self.schedule_action(1, |world| handler(world, Response::default())),
        }
    }

    /// The limit under which a machine may hold, in memory only, a span that it received at
    /// `start_time`.
    pub fn find_volatility_limit(&self, machine_index: usize, start_time: u64) -> Option<Limit> {
        if !self.scenario.has_journal {
            return Some(Limit::NoJournal);
        }
        self.disks[machine_index]
            .is_failing_since(start_time, self.now())
            .then_some(Limit::FailingJournal)
    }

    /// The assembler on a machine has answered 200 to a request with `span_ids` that was sent at
    /// `sent_at`.
    pub fn record_acceptance(&mut self, machine_index: usize, span_ids: &[SpanId], sent_at: u64) {
        let limit = self.find_volatility_limit(machine_index, sent_at);
        let durability = if limit.is_some() {
            Durability::Volatile
        } else {
            Durability::Durable
        };
        self.machines[machine_index].has_accepted_spans |= !span_ids.is_empty();
        self.span_copies
            .record_acceptance(machine_index, span_ids, durability);
    }

    /// Exempts the spans whose last copy was on the machine, under `limit`.
    pub fn destroy_copies(&mut self, machine_index: usize, span_ids: &[SpanId], limit: Limit) {
        for span_id in self.span_copies.remove_copies(machine_index, span_ids) {
            self.history.spans.get_mut(&span_id).unwrap().loss_limit = Some(limit);
        }
    }
}
