//! The state shared by the roots and requests of one VM, and the posting of messages and queries to
//! the assembler.

use super::admission::Admission;
use super::clock::{MonotonicClock, read_wall_clock};
use super::host::{Host, QueueId};
use super::leadership::Leadership;
use super::queries::PendingQueries;
use super::rejection::read_rejected_change;
use super::shared::{INBOX_QUEUE, RegistryHandle, SharedValue};
use crate::admin::status::{RejectedChangeStatus, WrongPathStatus, render};
use crate::budget::Budget;
use crate::cluster;
use crate::config::Settings;
use crate::metrics::Counter;
use crate::otlp::Encoding;
use crate::receiver::Worker;
use crate::sharing::ledger::{Ledger, Refusal};
use crate::sharing::message::{Message, Query, QueryKind};
use crate::sharing::wrong_paths::{self, WrongPaths};
use crate::time::{Clock, Instant, Interval, SECOND};

pub struct Vm<H> {
    pub host: H,
    pub id: u64,
    clock: MonotonicClock,
    pub worker: Worker,
    pub admission: Admission,
    pub queries: PendingQueries,
    pub leadership: Leadership,
    pub registry: RegistryHandle,
    inbox_queue: QueueId,
    notice_timer: Interval,
}

impl<H: Host> Vm<H> {
    pub fn new(host: H, rng: &mut impl rand_core::Rng) -> Self {
        let id = rng.next_u64() | 1;
        Self {
            id,
            clock: MonotonicClock::new(&host),
            worker: Worker::new(rng.next_u64()),
            admission: Admission::new(id),
            queries: PendingQueries::new(id),
            leadership: Leadership::new(id, rng.next_u64()),
            registry: RegistryHandle::new(id),
            inbox_queue: host.open_queue(INBOX_QUEUE),
            notice_timer: Interval::default(),
            host,
        }
    }

    pub fn read_clock(&self) -> Instant {
        self.clock.read_instant(&self.host)
    }

    /// Recomputes the offset to the wall clock, which may have stepped.
    pub fn synchronize_clock(&mut self) {
        self.worker.clock = Clock::new(self.read_clock(), read_wall_clock(&self.host));
    }

    /// A proxy whose `ingest` setting was removed still needs an assembler, to migrate the traces
    /// that it holds.
    pub fn has_assembler(&self, settings: &Settings) -> bool {
        settings.ingest.is_some() || Ledger::read_value(&self.host).has_admitted_message
    }

    /// Posts `message` to this process's assembler. If that runs in this VM, bypasses the queue,
    /// which saves three copies.
    pub fn post_message(
        &mut self,
        message: Message,
        settings: &Settings,
        now: Instant,
    ) -> Result<(), Refusal> {
        self.admission
            .admit_message(&self.host, &message, settings, now)?;
        let mut unprocessed_message = Some(message);
        if let Some(driver) = self.leadership.get_running_driver() {
            driver.process_messages(&self.host, &mut unprocessed_message, now);
        }
        unprocessed_message
            .is_none_or(|message| self.host.enqueue_item(self.inbox_queue, &message.bytes))
            .ok_or(Refusal::MemoryFull)
    }

    /// The request in `query.reply_to` must be registered in [`Self::queries`].
    pub fn post_query(&mut self, mut query: Query, settings: &Settings) {
        let now = self.read_clock();
        if matches!(query.kind, Some(QueryKind::Status(()))) {
            query.wrong_paths = Some(WrongPaths::read_value(&self.host));
            query.rejected_change = read_rejected_change(&self.host);
        }
        let reply = match query.kind {
            _ if self.has_assembler(settings) => {
                let message = Message::from_query(&query);
                let is_admitted = message.cost_bytes == 0
                    || Ledger::update_value(&self.host, |ledger| {
                        ledger.admit_message(
                            message.cost_bytes,
                            Budget::from_settings(settings),
                            now,
                        )
                    })
                    .is_ok();
                if is_admitted && self.host.enqueue_item(self.inbox_queue, &message.bytes) {
                    return;
                }
                Encoding::Json.create_error_reply(503, "assemble.memory is full; retry")
            }
            Some(QueryKind::Flush(_)) => render::render_flush_success(),
            _ => {
                let wrong_paths = WrongPathStatus::new(query.wrong_paths, now);
                let rejected_change = query
                    .rejected_change
                    .map(|change| RejectedChangeStatus::new(change, now));
                render::render_edge_status(
                    Budget::from_settings(settings),
                    wrong_paths,
                    rejected_change,
                    query.accepts_html,
                )
            }
        };
        self.queries
            .resolve_request(&self.host, query.reply_to.request_id, &reply);
    }

    /// Reads the other VMs' refusals from the ledger, and notifies the shard owners of this VM's.
    /// Notices are not retried: an unreachable owner is down, and so has an export gap of its own.
    pub fn share_refusals(&mut self, settings: &Settings, now: Instant) {
        let worker = &mut self.worker;
        worker.export_gap_end = worker.export_gap_end.max(
            worker
                .clock
                .to_timestamp(Ledger::read_value(&self.host).compute_export_gap_end()),
        );
        if worker.has_pending_notice && self.notice_timer.poll_tick(SECOND, now) {
            worker.has_pending_notice = false;
            for call in cluster::create_refusal_notices(settings, worker.export_gap_end) {
                self.host.send_call(&call);
            }
        }
    }

    pub fn record_wrong_path(&mut self, path: &[u8], now: Instant) {
        let truncated_path = wrong_paths::truncate_path(path);
        self.worker
            .metrics
            .increment_counter(Counter::RequestsWrongPath);
        self.worker.log_warning(
            now,
            format_args!(
                "a request to the receive port had the wrong path \"{truncated_path}\". An \
                 exporter's URL must end in /v1/traces"
            ),
        );
        WrongPaths::update_value(&self.host, |wrong_paths| {
            *wrong_paths = WrongPaths {
                request_count: wrong_paths.request_count + 1,
                last_path: truncated_path.clone(),
                last_request_at: now.0,
            }
        });
    }
}
