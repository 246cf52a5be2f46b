//! Handles a span that has the id of a stored span.

use crate::ids::SpanId;
use crate::otlp::schema::number::{PARENT_SPAN_ID, SPAN_ID};
use crate::otlp::span::{KIND_CLIENT, KIND_SERVER, SpanHeader};
use crate::otlp::wire;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum CopyRelation {
    Duplicate,
    /// It is a later or fuller copy.
    Replacement,
    /// Zipkin gives both sides of a call one id. The held span is the client's.
    ServerSide,
    /// The same, and the held span is the server's.
    ClientSide,
}

/// A Runtime that has restarted exports spans again with fewer attributes, so on equal end times a
/// read's copy wins.
pub fn compare_copies(
    stored_span: &[u8],
    incoming_span: &[u8],
    is_from_read: bool,
) -> CopyRelation {
    if stored_span == incoming_span {
        return CopyRelation::Duplicate;
    }
    let stored_header = SpanHeader::parse(stored_span);
    let incoming_header = SpanHeader::parse(incoming_span);
    match (stored_header.kind, incoming_header.kind) {
        (KIND_CLIENT, KIND_SERVER) => CopyRelation::ServerSide,
        (KIND_SERVER, KIND_CLIENT) => CopyRelation::ClientSide,
        _ if incoming_header.end_nanos > stored_header.end_nanos
            || incoming_header.end_nanos == stored_header.end_nanos && is_from_read =>
        {
            CopyRelation::Replacement
        }
        _ => CopyRelation::Duplicate,
    }
}

/// Makes the server's span a child of the client's, with an id that every replica derives from
/// `shared_id`.
pub fn reparent_server_span(server_span: &[u8], shared_id: SpanId) -> (SpanId, Vec<u8>) {
    let id = shared_id.derive_server_span_id();
    let mut span = Vec::with_capacity(server_span.len() + 10);
    wire::put_bytes(&mut span, SPAN_ID, &id.0);
    wire::put_bytes(&mut span, PARENT_SPAN_ID, &shared_id.0);
    let other_fields = wire::iter_fields(server_span)
        .filter(|field| !matches!(field.number, SPAN_ID | PARENT_SPAN_ID));
    other_fields.for_each(|field| span.extend_from_slice(field.raw_bytes));
    (id, span)
}
