//! OTLP messages, built and read through `opentelemetry-proto` so that the module is never its own
//! oracle.

use std::io::Write;

use flate2::{Compression, write::GzEncoder};
pub use opentelemetry_proto::tonic::collector::trace::v1::{
    ExportTracePartialSuccess, ExportTraceServiceRequest as Export,
    ExportTraceServiceResponse as ExportReply,
};
use opentelemetry_proto::tonic::common::v1::{
    AnyValue, ArrayValue, InstrumentationScope, KeyValue, KeyValueList, any_value::Value as Any,
};
use opentelemetry_proto::tonic::resource::v1::Resource;
use opentelemetry_proto::tonic::trace::v1::{ResourceSpans, ScopeSpans};
pub use opentelemetry_proto::tonic::trace::v1::{Span, Status};
use prost::Message;
use serde_json::{Value, json};

use crate::http::Call;

/// A trace id or a span id.
pub type Id = Vec<u8>;

pub const JSON: &str = "application/json";
pub const PROTOBUF: &str = "application/x-protobuf";

/// The encoding and compression of an export.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum WireFormat {
    Json,
    JsonGzip,
    Protobuf,
    ProtobufGzip,
}

impl WireFormat {
    pub const ALL: [Self; 4] = [
        Self::Json,
        Self::JsonGzip,
        Self::Protobuf,
        Self::ProtobufGzip,
    ];

    pub fn is_json(self) -> bool {
        matches!(self, Self::Json | Self::JsonGzip)
    }

    pub fn is_gzip(self) -> bool {
        matches!(self, Self::JsonGzip | Self::ProtobufGzip)
    }

    pub fn content_type(self) -> &'static str {
        if self.is_json() { JSON } else { PROTOBUF }
    }

    pub fn encode_export(self, export: &Export) -> Vec<u8> {
        let uncompressed_bytes = if self.is_json() {
            to_json(export).into_bytes()
        } else {
            export.encode_to_vec()
        };
        if self.is_gzip() {
            compress_gzip(&uncompressed_bytes)
        } else {
            uncompressed_bytes
        }
    }

    /// A POST of `export` to `url`.
    pub fn build_call(self, url: &str, export: &Export) -> Call {
        let call = Call::new_post(url)
            .with_header("content-type", self.content_type())
            .with_body(self.encode_export(export));
        if self.is_gzip() {
            call.with_header("content-encoding", "gzip")
        } else {
            call
        }
    }
}

/// OTLP JSON as the Runtime writes it, with defaults left out.
pub fn to_json(export: &Export) -> String {
    const DEFAULT_FIELDS: [&str; 12] = [
        r#","droppedAttributesCount":0"#,
        r#","droppedEventsCount":0"#,
        r#","droppedLinksCount":0"#,
        r#","flags":0"#,
        r#","events":[]"#,
        r#","links":[]"#,
        r#","entityRefs":[]"#,
        r#","traceState":"""#,
        r#","parentSpanId":"""#,
        r#","schemaUrl":"""#,
        r#","version":"""#,
        r#""message":"","#,
    ];
    // A quote inside a string is escaped, so these match only as fields.
    let json_with_defaults =
        serde_json::to_string(export).expect("cannot serialize the OTLP message");
    DEFAULT_FIELDS
        .iter()
        .fold(json_with_defaults, |text, field| text.replace(field, ""))
}

pub fn compress_gzip(uncompressed_bytes: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder
        .write_all(uncompressed_bytes)
        .expect("an in-memory write cannot fail");
    encoder.finish().expect("an in-memory write cannot fail")
}

/// An export of `spans` from one service and scope.
pub fn build_export(service: &str, scope: &str, spans: &[Span]) -> Export {
    let resource = Resource {
        attributes: build_attributes(json!({"service.name": service})),
        ..Default::default()
    };
    let scope = InstrumentationScope {
        name: scope.into(),
        ..Default::default()
    };
    let scope_spans = vec![ScopeSpans {
        scope: Some(scope),
        spans: spans.to_vec(),
        ..Default::default()
    }];
    Export {
        resource_spans: vec![ResourceSpans {
            resource: Some(resource),
            scope_spans,
            ..Default::default()
        }],
    }
}

/// An export of `spans` under the Runtime's resource and scope.
pub fn build_runtime_export(spans: &[Span]) -> Export {
    build_export("nylorun-runtime", "@nylorun/runtime", spans)
}

/// The members of a JSON object as attributes.
pub fn build_attributes(object: Value) -> Vec<KeyValue> {
    let Value::Object(members) = object else {
        panic!("attributes must be a JSON object")
    };
    let pair = |(key, value)| KeyValue {
        key,
        value: Some(to_any_value(value)),
        ..Default::default()
    };
    members.into_iter().map(pair).collect()
}

fn to_any_value(value: Value) -> AnyValue {
    let value = match value {
        Value::Null => None,
        Value::Bool(flag) => Some(Any::BoolValue(flag)),
        Value::Number(number) => number
            .as_i64()
            .map(Any::IntValue)
            .or(number.as_f64().map(Any::DoubleValue)),
        Value::String(text) => Some(Any::StringValue(text)),
        Value::Array(items) => Some(Any::ArrayValue(ArrayValue {
            values: items.into_iter().map(to_any_value).collect(),
        })),
        object => Some(Any::KvlistValue(KeyValueList {
            values: build_attributes(object),
        })),
    };
    AnyValue { value }
}

/// An attribute as Glassray reads it: null when it is absent or not a scalar.
pub fn get_scalar(attributes: &[KeyValue], key: &str) -> Value {
    let attribute = attributes.iter().find(|pair| pair.key == key);
    match attribute.and_then(|pair| pair.value.as_ref()?.value.as_ref()) {
        Some(Any::StringValue(text)) => json!(text),
        Some(Any::BoolValue(flag)) => json!(flag),
        Some(Any::IntValue(number)) => json!(number),
        Some(Any::DoubleValue(number)) => json!(number),
        _ => Value::Null,
    }
}

pub fn to_hex(id: &[u8]) -> String {
    const_hex::encode(id)
}

/// A sampled W3C `traceparent`.
pub fn format_traceparent(trace_id: &[u8], parent_id: &[u8]) -> String {
    format!("00-{}-{}-01", to_hex(trace_id), to_hex(parent_id))
}

/// The trace id and parent id of a version 00 `traceparent`.
pub fn parse_traceparent(header: &str) -> Option<(Id, Id)> {
    let ["00", trace_id, parent_id, _flags] = header.split('-').collect::<Vec<_>>()[..] else {
        return None;
    };
    let id = |text, size| {
        const_hex::decode(text)
            .ok()
            .filter(|id: &Id| id.len() == size && id.iter().any(|byte| *byte != 0))
    };
    Some((id(trace_id, 16)?, id(parent_id, 8)?))
}
