//! Runs the assembler in the VM that holds the lease: delivers its messages and dispatches its
//! calls.

use std::collections::BTreeMap;
use std::rc::Rc;

use prost::Message as _;

use super::host::{CallToken, Host, QueueId, RootId};
use super::shared::{HANDOVER_QUEUE, INBOX_QUEUE, LastTakeover, SharedValue};
use super::stats;
use crate::assembler::{Assembler, CallId};
use crate::config::Settings;
use crate::http::Response;
use crate::metrics::{Counter, Gauge};
use crate::sharing::ledger::Ledger;
use crate::sharing::message::Message;
use crate::time::Instant;

/// Limits per step, since the thread also serves the user's traffic.
const BYTES_PER_STEP: usize = 1 << 20;
const CALLS_PER_STEP: usize = 48;

#[derive(Clone, Copy, PartialEq, Eq)]
enum DriverPhase {
    /// The previous assembler's state is still arriving. Messages stay queued, and the ledger keeps
    /// its `unevictable_bytes`.
    Restoring,
    Running,
    /// At least one chunk has been sent, so the handover cannot be cancelled.
    HandingOver,
}

pub struct AssemblerDriver {
    pub assembler: Assembler,
    phase: DriverPhase,
    inbox_queue: QueueId,
    handover_queue: QueueId,
    /// The root that receives notifications for `inbox_queue`.
    subscribed_root_id: Option<RootId>,
    /// The assembler's call id and the dispatching root, by call token.
    calls_by_token: BTreeMap<CallToken, (CallId, RootId)>,
}

impl AssemblerDriver {
    pub fn new(host: &impl Host, settings: Rc<Settings>, seed: u64) -> Self {
        Self {
            assembler: Assembler::new(settings, seed),
            phase: DriverPhase::Restoring,
            inbox_queue: host.open_queue(INBOX_QUEUE),
            handover_queue: host.open_queue(HANDOVER_QUEUE),
            subscribed_root_id: None,
            calls_by_token: BTreeMap::new(),
        }
    }

    pub fn has_calls_from(&self, root_id: RootId) -> bool {
        self.calls_by_token
            .values()
            .any(|(_, caller_root_id)| *caller_root_id == root_id)
    }

    pub fn is_journal_call(&self, token: CallToken) -> bool {
        self.calls_by_token
            .get(&token)
            .is_some_and(|(call_id, _)| self.assembler.is_journal_call(*call_id))
    }

    pub fn is_handing_over(&self) -> bool {
        self.phase == DriverPhase::HandingOver
    }

    /// Runs one step. Returns whether more work is ready.
    pub fn run_tick(
        &mut self,
        host: &impl Host,
        root_id: RootId,
        settings: &Rc<Settings>,
        now: Instant,
    ) -> bool {
        self.assembler.apply_settings(settings, now);
        if self.subscribed_root_id.replace(root_id) != Some(root_id) {
            host.watch_queue(INBOX_QUEUE);
        }
        // A stalled holder that lost the lease hands over late, so the queue is checked at every
        // tick.
        if let Some(chunk) = host.dequeue_item(self.handover_queue) {
            self.phase = DriverPhase::Restoring;
            self.assembler.observe_ledger(&Ledger::read_value(host));
            self.assembler.handle_handover(
                &chunk,
                Instant(LastTakeover::read_value(host).detected_at),
                now,
            );
            return true;
        }
        self.phase = DriverPhase::Running;
        self.process_messages(host, &mut None, now) | self.dispatch_calls(host, root_id, now)
    }

    /// Processes up to `BYTES_PER_STEP` of the inbox queue, then takes `direct_message` if the
    /// queue is empty. Returns whether more work is ready.
    pub fn process_messages(
        &mut self,
        host: &impl Host,
        direct_message: &mut Option<Message>,
        now: Instant,
    ) -> bool {
        if self.phase != DriverPhase::Running {
            return true;
        }
        let mut messages = Vec::new();
        let mut total_bytes = 0;
        while total_bytes < BYTES_PER_STEP
            && let Some(message) = host.dequeue_item(self.inbox_queue)
        {
            total_bytes += message.len() + 1024;
            messages.push(message);
        }
        messages.extend(
            direct_message
                .take_if(|_| total_bytes < BYTES_PER_STEP)
                .map(|message| message.bytes),
        );
        // Read after dequeuing, so that the ledger includes every refusal that preceded these
        // messages.
        let mut ledger = Ledger::read_value(host);
        self.assembler.observe_ledger(&ledger);
        let dequeued_bytes = messages
            .into_iter()
            .map(|message| self.assembler.handle_message(&message, now))
            .sum();
        ledger.on_dequeued(dequeued_bytes, self.assembler.count_unevictable_bytes());
        let has_more_work = self.assembler.handle_timeout(&ledger, now);

        Ledger::update_value(host, |ledger| {
            ledger.on_dequeued(dequeued_bytes, self.assembler.count_unevictable_bytes())
        });
        self.send_replies(host, now);
        has_more_work || total_bytes >= BYTES_PER_STEP
    }

    fn send_replies(&mut self, host: &impl Host, now: Instant) {
        while let Some(reply) = self.assembler.poll_reply(now) {
            host.enqueue_item(reply.reply_to.queue_id, &reply.encode_to_vec());
        }
    }

    /// Returns whether more calls are ready.
    fn dispatch_calls(&mut self, host: &impl Host, root_id: RootId, now: Instant) -> bool {
        let mut total_bytes = 0;
        for _ in 0..CALLS_PER_STEP {
            let Some((call_id, call)) = self.assembler.poll_call(now) else {
                return self.assembler.has_pushes_to_plan();
            };
            match host.send_call(&call) {
                Some(token) => _ = self.calls_by_token.insert(token, (call_id, root_id)),
                None => self
                    .assembler
                    .handle_response(call_id, Response::default(), now),
            }
            total_bytes += call.body.len();
            if total_bytes >= 4 * BYTES_PER_STEP {
                break;
            }
        }
        true
    }

    pub fn on_response(
        &mut self,
        host: &impl Host,
        token: CallToken,
        response: Response,
        now: Instant,
    ) {
        if let Some((call_id, _)) = self.calls_by_token.remove(&token) {
            self.assembler.handle_response(call_id, response, now);
            self.send_replies(host, now);
        }
    }

    /// Sends one chunk once no call is in flight, so that no call is duplicated. Returns whether
    /// all chunks have been sent.
    pub fn advance_handover(&mut self, host: &impl Host, now: Instant) -> bool {
        self.assembler.expire_calls(now);
        !self.assembler.has_calls_in_flight() && !self.send_handover_chunk(host, now)
    }

    fn send_handover_chunk(&mut self, host: &impl Host, now: Instant) -> bool {
        self.phase = DriverPhase::HandingOver;
        self.assembler
            .poll_handover(now)
            .is_some_and(|chunk| host.enqueue_item(self.handover_queue, &chunk))
    }

    /// Sends all remaining chunks, and requeues the unanswered queries for the next assembler.
    pub fn finish_handover(mut self, host: &impl Host, now: Instant) {
        while self.send_handover_chunk(host, now) {}
        self.send_replies(host, now);
        for message in self.assembler.take_unanswered_messages(now) {
            host.enqueue_item(self.inbox_queue, &message.bytes);
        }
        self.assembler
            .metrics_mut()
            .increment_counter(Counter::Handovers);
        stats::report_counters(host, self.assembler.metrics_mut());
    }

    /// Returns the `held_bytes` gauge. During a handover neither VM has the totals, so the gauges
    /// keep their previous values.
    pub fn report_metrics(&mut self, host: &impl Host, now: Instant) -> u64 {
        stats::report_counters(host, self.assembler.metrics_mut());
        if self.phase == DriverPhase::Running {
            stats::report_gauges(host, |gauge| self.assembler.read_gauge(gauge, now));
        }
        self.assembler.read_gauge(Gauge::HeldBytes, now)
    }
}
