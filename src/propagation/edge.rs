//! The edge span: it tells the assembler that a turn is expected, and carries the operator's tags.

use super::context::TraceContext;
use super::route::Route;
use crate::otlp::attribute::{self, Attribute, iter_attributes, put_text_attribute};
use crate::otlp::batch::Batch;
use crate::otlp::schema::number::*;
use crate::otlp::span::{
    EDGE_SCOPE, FLAG_HAS_IS_REMOTE, FLAG_IS_REMOTE, KIND_SERVER, Role, SpanKey, encode_header,
    put_link,
};
use crate::otlp::wire::{self, Value};

const METHOD_ATTRIBUTE: &str = "http.request.method";
pub const ROUTE_ATTRIBUTE: &str = "http.route";
const STATUS_CODE_ATTRIBUTE: &str = "http.response.status_code";
/// Every other attribute of an edge span is a tag.
pub const RESERVED_ATTRIBUTES: [&str; 3] =
    [METHOD_ATTRIBUTE, ROUTE_ATTRIBUTE, STATUS_CODE_ATTRIBUTE];

/// In bytes. A header or a property can be far longer than any name or id, and is truncated to
/// this.
const MAX_TAG_LENGTH: usize = 1024;

/// A traced request, from its headers to its end. Times are in nanoseconds.
pub struct EdgeSpan {
    pub context: TraceContext,
    route: Route,
    start_nanos: u64,
    encoded_tags: Vec<u8>,
}

impl EdgeSpan {
    pub fn new(context: TraceContext, route: Route, start_nanos: u64) -> Self {
        Self {
            context,
            route,
            start_nanos,
            encoded_tags: Vec::new(),
        }
    }

    pub fn add_tag(&mut self, name: &str, value: &[u8]) {
        let value = String::from_utf8_lossy(value);
        let value = value
            .get(..value.floor_char_boundary(MAX_TAG_LENGTH))
            .unwrap_or_default();
        if !value.is_empty() {
            put_text_attribute(&mut self.encoded_tags, ATTRIBUTES, name, value.as_bytes());
        }
    }

    /// Adds a tag from an Envoy property, which is untyped: text as it is, a boolean in one byte,
    /// and a number in eight.
    pub fn add_property_tag(&mut self, name: &str, value: &[u8]) {
        let is_text = str::from_utf8(value).is_ok_and(|text| !text.contains(char::is_control));
        match (value, <[u8; 8]>::try_from(value)) {
            ([0], _) => self.add_tag(name, b"false"),
            ([1], _) => self.add_tag(name, b"true"),
            (_, Ok(bytes)) if !is_text => {
                // A JWT claim is a double, and a port an integer. A small integer read as a double
                // is subnormal.
                let float_value = f64::from_le_bytes(bytes);
                let text = if float_value.is_normal() {
                    float_value.to_string()
                } else {
                    i64::from_le_bytes(bytes).to_string()
                };
                self.add_tag(name, text.as_bytes());
            }
            _ if is_text => self.add_tag(name, value),
            // A list or a map, in Envoy's own serialisation.
            _ => {}
        }
    }

    /// Appends the span to `edge_batch`. `status` is `None` if the caller disconnected before the
    /// response; the turn still runs.
    pub fn finish_span(self, status: Option<u32>, end_nanos: u64, edge_batch: &mut Batch) {
        let TraceContext {
            outgoing_traceparent,
            caller_traceparent: caller,
            tracestate,
            ..
        } = self.context;
        let name = self.route.get_span_name().as_bytes();
        let mut span = encode_header(
            outgoing_traceparent.trace_id,
            outgoing_traceparent.parent_id,
            name,
            KIND_SERVER,
            self.start_nanos..end_nanos.max(self.start_nanos),
        );
        let mut flags = u32::from(outgoing_traceparent.flags) | FLAG_HAS_IS_REMOTE;
        if let Some(tracestate) = tracestate {
            wire::put_bytes(&mut span, TRACE_STATE, tracestate.as_bytes());
        }
        match caller {
            Some(caller) if caller.trace_id == outgoing_traceparent.trace_id => {
                wire::put_bytes(&mut span, PARENT_SPAN_ID, &caller.parent_id.0);
                flags |= FLAG_IS_REMOTE;
            }
            Some(caller) => put_link(&mut span, caller.trace_id, caller.parent_id),
            None => {}
        }
        put_text_attribute(&mut span, ATTRIBUTES, METHOD_ATTRIBUTE, b"POST");
        put_text_attribute(
            &mut span,
            ATTRIBUTES,
            ROUTE_ATTRIBUTE,
            self.route.get_path_template().as_bytes(),
        );
        if let Some(status) = status {
            let status = Value::Varint(status.into());
            attribute::put_attribute(
                &mut span,
                ATTRIBUTES,
                STATUS_CODE_ATTRIBUTE.as_bytes(),
                |value| wire::put_field(value, INT, status),
            );
        }
        span.extend_from_slice(&self.encoded_tags);
        wire::put_field(&mut span, FLAGS, Value::Fixed32(flags));

        if edge_batch.counts().span_count == 0 {
            let (resource, scope) = encode_resource_and_scope();
            edge_batch.push_resource(&resource);
            edge_batch.push_scope(&scope);
        }
        edge_batch.push_span(
            SpanKey {
                trace: outgoing_traceparent.trace_id,
                id: outgoing_traceparent.parent_id,
                role: Role::Edge,
                turn: None,
            },
            &span,
        );
    }
}

/// The resource and scope of every edge span.
pub fn encode_resource_and_scope() -> (Vec<u8>, Vec<u8>) {
    let mut resource = Vec::new();
    put_text_attribute(
        &mut resource,
        RESOURCE_ATTRIBUTES,
        "service.name",
        b"wholetrace",
    );
    let scope = wire::encode_field(SCOPE_NAME, EDGE_SCOPE.as_bytes());
    (
        wire::encode_field(RESOURCE, &resource),
        wire::encode_field(SCOPE, &scope),
    )
}

pub fn iter_tags(edge_span: &[u8]) -> impl Iterator<Item = Attribute<'_>> {
    iter_attributes(edge_span, ATTRIBUTES).filter(|candidate_attribute| {
        RESERVED_ATTRIBUTES
            .iter()
            .all(|reserved_key| reserved_key.as_bytes() != candidate_attribute.key)
    })
}
