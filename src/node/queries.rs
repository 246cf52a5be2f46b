//! The requests of one VM that await a reply from the assembler.

use std::collections::BTreeMap;

use prost::Message as _;

use super::host::{Host, QueueId, RequestId, RootId};
use crate::http::Reply;
use crate::otlp::Encoding;
use crate::sharing::message::{Query, QueryReply, ReplyTo};
use crate::time::{Instant, Millis, SECOND};

/// The maximum delay from a request's response to its access log phase, which creates its edge
/// span.
const LOGGING_DELAY: Millis = 50;
/// The maximum time that a flush waits for the edge spans of earlier requests.
const EDGE_SPAN_TIMEOUT: Millis = 3 * SECOND;

pub struct PendingQueries {
    vm_id: u64,
    /// The queue for the assembler's replies, and the root that is subscribed to it.
    reply_queue: Option<(QueueId, RootId)>,
    request_deadlines: BTreeMap<RequestId, Instant>,
    /// Flushes, with their arrival times, that are deferred until every earlier edge span has been
    /// posted or forwarded.
    deferred_flushes: Vec<(Query, Instant)>,
}

impl PendingQueries {
    pub fn new(vm_id: u64) -> Self {
        Self {
            vm_id,
            reply_queue: None,
            request_deadlines: BTreeMap::new(),
            deferred_flushes: Vec::new(),
        }
    }

    /// While a request is pending, every tick polls the reply queue, since only one root receives
    /// its notifications.
    pub fn poll_timeout(&self) -> Option<Instant> {
        (!self.request_deadlines.is_empty()).then_some(Instant::ZERO)
    }

    pub fn is_reply_queue(&self, queue_id: QueueId) -> bool {
        self.reply_queue
            .is_some_and(|(reply_queue, _)| reply_queue == queue_id)
    }

    /// Registers `request_id` as pending until `deadline`, and returns its reply address.
    pub fn register_request(
        &mut self,
        host: &impl Host,
        root_id: RootId,
        request_id: RequestId,
        deadline: Instant,
    ) -> ReplyTo {
        self.request_deadlines.insert(request_id, deadline);
        let (queue_id, _) = match self.reply_queue {
            Some(subscription @ (_, subscriber_root_id)) if subscriber_root_id == root_id => {
                subscription
            }
            _ => *self.reply_queue.insert((
                host.watch_queue(&format!("wholetrace.answers.{:x}", self.vm_id)),
                root_id,
            )),
        };
        ReplyTo {
            queue_id,
            request_id,
        }
    }

    /// Defers a flush until [`Self::take_ready_flushes`] returns it.
    pub fn defer_flush(&mut self, query: Query, now: Instant) {
        self.deferred_flushes.push((query, now));
    }

    /// `get_oldest_span_time` returns the time of the oldest edge span that is buffered in any VM.
    pub fn take_ready_flushes(
        &mut self,
        get_oldest_span_time: impl FnOnce() -> Option<Instant>,
        now: Instant,
    ) -> Vec<Query> {
        let oldest_span_at = (!self.deferred_flushes.is_empty())
            .then(get_oldest_span_time)
            .flatten()
            .unwrap_or(now);
        let is_ready = |(_, received_at): &mut (Query, Instant)| {
            oldest_span_at > *received_at + LOGGING_DELAY || now >= *received_at + EDGE_SPAN_TIMEOUT
        };
        self.deferred_flushes
            .extract_if(.., is_ready)
            .map(|(query, _)| query)
            .collect()
    }

    pub fn resolve_request(&mut self, host: &impl Host, request_id: RequestId, reply: &Reply) {
        if self.request_deadlines.remove(&request_id).is_some() {
            host.send_reply(request_id, reply);
        }
    }

    pub fn remove_request(&mut self, request_id: RequestId) {
        self.request_deadlines.remove(&request_id);
    }

    /// Sends the queued replies, and responds 503 to requests whose deadline has passed.
    pub fn deliver_replies(&mut self, host: &impl Host, now: Instant) {
        let Some((queue_id, _)) = self.reply_queue else {
            return;
        };
        while let Some(bytes) = host.dequeue_item(queue_id) {
            if let Ok(QueryReply { reply_to, reply }) = QueryReply::decode(bytes.as_slice()) {
                self.resolve_request(host, reply_to.request_id, &reply);
            }
        }
        for (request_id, _) in self
            .request_deadlines
            .extract_if(.., |_, deadline| *deadline <= now)
        {
            host.send_reply(
                request_id,
                &Encoding::Json
                    .create_error_reply(503, "timed out waiting for the assembler; retry"),
            );
        }
    }
}
