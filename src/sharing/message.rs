//! The messages on the assembler's queue, and the replies to its queries.

use prost::Message as _;

use super::rejection::RejectedChange;
use super::wrong_paths::WrongPaths;
use crate::budget;
use crate::http::Reply;
use crate::otlp::batch::{Batch, BatchView};
use crate::otlp::span::Role;

const SPANS_KIND: u8 = 1;
const ADOPTED_STATE_KIND: u8 = 2;
/// Version 0.2.0 sends some queries as kind 3, and reads both kinds.
const QUERY_KINDS: [u8; 2] = [3, QUERY_KIND];
const QUERY_KIND: u8 = 4;

/// A payload, then its cost (u32, little-endian) and kind (u8). They are a trailer so that a batch
/// need not be copied.
pub struct Message {
    pub bytes: Vec<u8>,
    /// Bytes charged to the ledger until the assembler dequeues the message.
    pub cost_bytes: usize,
}

pub enum Payload<'a> {
    Spans(BatchView<'a>),
    /// Validated state from another replica.
    AdoptedState(&'a [u8]),
    Query(Query),
}

impl Message {
    fn new(kind: u8, mut bytes: Vec<u8>, cost_bytes: usize) -> Self {
        bytes.extend_from_slice(&u32::try_from(cost_bytes).unwrap_or(u32::MAX).to_le_bytes());
        bytes.push(kind);
        Self { bytes, cost_bytes }
    }

    pub fn from_batch(batch: Batch) -> Self {
        let cost_bytes = budget::estimate_batch_cost(batch.as_view().0.len(), batch.counts());
        Self::new(SPANS_KIND, batch.into_bytes(), cost_bytes)
    }

    pub fn from_adopted_state(snapshot: Vec<u8>, cost_bytes: usize) -> Self {
        Self::new(ADOPTED_STATE_KIND, snapshot, cost_bytes)
    }

    pub fn from_query(query: &Query) -> Self {
        let cost_bytes = match &query.kind {
            Some(QueryKind::Turns(encoded_turns) | QueryKind::TurnStatus(encoded_turns)) => {
                2 * encoded_turns.len()
            }
            // Every other query is a few bytes, and must be admitted when memory is low.
            _ => 0,
        };
        Self::new(QUERY_KIND, query.encode_to_vec(), cost_bytes)
    }

    /// Returns the payload, or `None` if it is malformed or of an unknown kind, and the cost.
    pub fn decode_payload(bytes: &[u8]) -> (Option<Payload<'_>>, usize) {
        let Some((payload, &[cost_byte_0, cost_byte_1, cost_byte_2, cost_byte_3, kind])) =
            bytes.split_last_chunk()
        else {
            return (None, 0);
        };
        let payload = match kind {
            SPANS_KIND => Some(Payload::Spans(BatchView(payload))),
            ADOPTED_STATE_KIND => Some(Payload::AdoptedState(payload)),
            _ if QUERY_KINDS.contains(&kind) => Query::decode(payload).ok().map(Payload::Query),
            _ => None,
        };
        (
            payload,
            u32::from_le_bytes([cost_byte_0, cost_byte_1, cost_byte_2, cost_byte_3]) as usize,
        )
    }

    pub fn is_query(&self) -> bool {
        self.bytes
            .last()
            .is_some_and(|kind| QUERY_KINDS.contains(kind))
    }

    pub fn has_only_edge_spans(&self) -> bool {
        matches!(Self::decode_payload(&self.bytes).0, Some(Payload::Spans(batch)) if batch.iter_keys().all(|key| key.role == Role::Edge))
    }
}

/// The reply address: the pending request, and its VM's reply queue.
#[derive(Clone, Copy, PartialEq, prost::Message)]
pub struct ReplyTo {
    #[prost(uint32, tag = "1")]
    pub queue_id: u32,
    #[prost(uint32, tag = "2")]
    pub request_id: u32,
}

#[derive(Clone, prost::Message)]
pub struct Query {
    #[prost(message, required, tag = "1")]
    pub reply_to: ReplyTo,
    #[prost(bool, tag = "2")]
    pub accepts_html: bool,
    #[prost(oneof = "QueryKind", tags = "3, 4, 5, 6, 7, 9, 10, 11, 12, 13")]
    pub kind: Option<QueryKind>,
    /// For the status.
    #[prost(message, optional, tag = "8")]
    pub wrong_paths: Option<WrongPaths>,
    /// For the status.
    #[prost(message, optional, tag = "14")]
    pub rejected_change: Option<RejectedChange>,
}

#[derive(Clone, PartialEq, prost::Oneof)]
pub enum QueryKind {
    #[prost(message, tag = "3")]
    Status(()),
    #[prost(bytes = "vec", tag = "4")]
    Trace(Vec<u8>),
    /// Whether the process is stopping.
    #[prost(bool, tag = "5")]
    Flush(bool),
    /// Packed pairs of a turn key and the trace id that the turn was last observed with.
    #[prost(bytes = "vec", tag = "6")]
    Turns(Vec<u8>),
    #[prost(message, tag = "7")]
    Resend(Resend),
    #[prost(message, tag = "9")]
    Acknowledge(Acknowledgement),
    #[prost(message, tag = "10")]
    ResendMatching(ResendFilter),
    /// Another replica's encoded requests for the delivery status of ended turns.
    #[prost(bytes = "vec", tag = "11")]
    TurnStatus(Vec<u8>),
    #[prost(message, tag = "12")]
    Find(Search),
    /// The findings of a check, as JSON, to which the assembler adds its own.
    #[prost(bytes = "vec", tag = "13")]
    CheckFindings(Vec<u8>),
}

#[derive(Clone, PartialEq, prost::Message)]
pub struct Search {
    /// A trace id, a turn id or a session id.
    #[prost(string, tag = "1")]
    pub search_text: String,
    /// Between replicas: only the traces of this shard.
    #[prost(uint32, optional, tag = "2")]
    pub shard: Option<u32>,
}

/// Follows an export on the queue. The assembler sends `reply` once all earlier messages are
/// durable in the journal.
#[derive(Clone, PartialEq, prost::Message)]
pub struct Acknowledgement {
    #[prost(message, required, tag = "1")]
    pub reply: Reply,
    #[prost(uint64, tag = "2")]
    pub posted_at: u64,
}

/// A request to re-send one turn. As JSON, it is the body of `POST /wholetrace/backfill`.
#[derive(Clone, PartialEq, prost::Message, serde::Serialize)]
pub struct Resend {
    #[prost(string, tag = "1")]
    pub session: String,
    #[prost(string, tag = "2")]
    pub turn: String,
    /// Push the turn even if that erases other spans.
    #[prost(bool, tag = "3")]
    pub replace: bool,
    /// Between replicas: the turn's trace id in hex, once the owner of the turn's shard has
    /// resolved it.
    #[prost(string, tag = "4")]
    pub routed_to: String,
    /// Part of a bulk re-send, so a turn that was never pushed may use a continuation id.
    #[prost(bool, tag = "5")]
    #[serde(rename = "imports")]
    pub is_import: bool,
}

/// Selects the turns to re-send: those that ended between `min_ended_at` and `max_ended_at`, in
/// `session_id` or in all sessions.
#[derive(Clone, PartialEq, prost::Message)]
pub struct ResendFilter {
    #[prost(uint64, tag = "1")]
    pub min_ended_at: u64,
    #[prost(uint64, tag = "2")]
    pub max_ended_at: u64,
    #[prost(string, optional, tag = "3")]
    pub session_id: Option<String>,
    #[prost(bool, tag = "4")]
    pub should_replace: bool,
}

#[derive(prost::Message)]
pub struct QueryReply {
    #[prost(message, required, tag = "1")]
    pub reply_to: ReplyTo,
    #[prost(message, required, tag = "2")]
    pub reply: Reply,
}
