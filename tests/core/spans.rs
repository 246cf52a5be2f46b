//! Test spans, encoded and decoded with `opentelemetry-proto` so that the assertions are
//! independent of the product's codec.

pub use opentelemetry_proto::tonic::collector::trace::v1::ExportTraceServiceRequest as Request;
pub use opentelemetry_proto::tonic::common::v1::any_value::Value;
use opentelemetry_proto::tonic::common::v1::{AnyValue, KeyValue};
use opentelemetry_proto::tonic::resource::v1::Resource;
pub use opentelemetry_proto::tonic::trace::v1::Span;
use opentelemetry_proto::tonic::trace::v1::{ResourceSpans, ScopeSpans, Status};
use prost::Message;
use wholetrace::ids::{Id, TraceId};
use wholetrace::otlp::batch::Batch;
use wholetrace::otlp::{self, Encoding};
use wholetrace::propagation::edge::EdgeSpan;
use wholetrace::propagation::{Route, TraceContext, TraceParent};

/// The start time of every test, in Unix milliseconds.
pub const EPOCH: u64 = 1_800_000_000_000;

pub fn build_trace_id(number: u64) -> TraceId {
    Id((u128::from(number) << 64 | 1).to_be_bytes())
}

pub fn build_attribute(key: &str, value: Value) -> KeyValue {
    KeyValue {
        key: key.into(),
        value: Some(AnyValue { value: Some(value) }),
        ..Default::default()
    }
}

pub fn build_string_value(text: &str) -> Value {
    Value::StringValue(text.into())
}

/// A `parent` of 0 means no parent. Start times increase with `id`.
pub fn build_span(trace: u64, id: u64, parent: u64) -> Span {
    Span {
        trace_id: build_trace_id(trace).0.into(),
        span_id: id.to_be_bytes().into(),
        parent_span_id: if parent == 0 {
            Vec::new()
        } else {
            parent.to_be_bytes().into()
        },
        name: format!("span {id}"),
        start_time_unix_nano: EPOCH * 1_000_000 + id,
        ..Default::default()
    }
}

/// A span of the turn whose root has the id `turn`.
pub fn build_turn_span(trace: u64, id: u64, turn: u64, operation: &str) -> Span {
    build_span(trace, id, if id == turn { 0 } else { turn })
        .with_attribute("gen_ai.conversation.id", build_string_value("session/1"))
        .with_attribute("nylorun.turn.id", build_string_value(&turn.to_string()))
        .with_attribute("gen_ai.operation.name", build_string_value(operation))
}

pub fn build_chat_span(trace: u64, id: u64, turn: u64) -> Span {
    build_turn_span(trace, id, turn, "chat")
}

pub fn build_root_span(trace: u64, turn: u64) -> Span {
    build_turn_span(trace, turn, turn, "invoke_agent")
}

/// The span of a subagent's run. `path` leads from the turn's agent to the subagent.
pub fn build_subagent_span(trace: u64, id: u64, turn: u64, path: &str) -> Span {
    build_turn_span(trace, id, turn, "invoke_agent")
        .with_attribute("gen_ai.agent.id", build_string_value("researcher"))
        .with_attribute("nylorun.agent.path", build_string_value(path))
        .with_attribute("nylorun.subagent.status", build_string_value("completed"))
}

/// A model call by the subagent whose span has the id `subagent`.
pub fn build_subagent_chat_span(trace: u64, id: u64, turn: u64, subagent: u64) -> Span {
    build_chat_span(trace, id, turn)
        .with_attribute("gen_ai.agent.id", build_string_value("researcher"))
        .with_parent(subagent)
}

pub trait SpanExt {
    fn with_parent(self, parent: u64) -> Self;
    fn with_attribute(self, key: &str, value: Value) -> Self;
    fn with_padding(self, bytes: usize) -> Self;
    fn with_time_range(self, start: u64, end: u64) -> Self;
    fn with_error_status(self) -> Self;
    fn id(&self) -> u64;
    fn get_attribute(&self, key: &str) -> Option<&Value>;
}

impl SpanExt for Span {
    fn with_parent(self, parent: u64) -> Self {
        Self {
            parent_span_id: parent.to_be_bytes().into(),
            ..self
        }
    }

    fn with_attribute(mut self, key: &str, value: Value) -> Self {
        self.attributes.push(build_attribute(key, value));
        self
    }

    fn with_padding(self, bytes: usize) -> Self {
        self.with_attribute("padding", Value::StringValue("x".repeat(bytes)))
    }

    /// `start` and `end` are in milliseconds.
    fn with_time_range(self, start: u64, end: u64) -> Self {
        Self {
            start_time_unix_nano: start * 1_000_000,
            end_time_unix_nano: end * 1_000_000,
            ..self
        }
    }

    fn with_error_status(self) -> Self {
        Self {
            status: Some(Status {
                code: 2,
                message: String::new(),
            }),
            ..self
        }
    }

    fn id(&self) -> u64 {
        u64::from_be_bytes(self.span_id.as_slice().try_into().unwrap())
    }

    fn get_attribute(&self, key: &str) -> Option<&Value> {
        self.attributes
            .iter()
            .find(|pair| pair.key == key)?
            .value
            .as_ref()?
            .value
            .as_ref()
    }
}

pub fn build_request(spans: &[Span]) -> Request {
    let resource = Resource {
        attributes: vec![build_attribute("service.name", build_string_value("test"))],
        ..Default::default()
    };
    let scope_spans = vec![ScopeSpans {
        spans: spans.into(),
        ..Default::default()
    }];
    Request {
        resource_spans: vec![ResourceSpans {
            resource: Some(resource),
            scope_spans,
            ..Default::default()
        }],
    }
}

pub fn build_batch(spans: &[Span]) -> Batch {
    otlp::decode_export(
        Encoding::Protobuf,
        build_request(spans).encode_to_vec(),
        usize::MAX,
    )
    .unwrap()
    .batch
}

pub fn decode_spans(protobuf: &[u8]) -> Vec<Span> {
    let scopes = Request::decode(protobuf)
        .unwrap()
        .resource_spans
        .into_iter()
        .flat_map(|group| group.scope_spans);
    scopes.flat_map(|scope| scope.spans).collect()
}

/// An edge span with the tag `glassray.customer`.
pub fn build_edge_batch(trace: u64, id: u64) -> Batch {
    let outgoing_traceparent = TraceParent {
        trace_id: build_trace_id(trace),
        parent_id: Id(id.to_be_bytes()),
        flags: 1,
    };
    let hop = TraceContext {
        outgoing_traceparent,
        tracestate: None,
        caller_traceparent: None,
        outcome_counter: wholetrace::metrics::Counter::ContextStarted,
    };
    let (mut edge, mut batch) = (
        EdgeSpan::new(hop, Route::Command, EPOCH * 1_000_000),
        Batch::default(),
    );
    edge.add_tag("glassray.customer", b"acme");
    edge.finish_span(Some(200), EPOCH * 1_000_000 + 1, &mut batch);
    batch
}
