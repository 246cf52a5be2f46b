//! Decodes and validates ingest requests. Some invalid traces are skipped silently.

use std::collections::BTreeMap;
use std::io::Read;

use bytes::Bytes;
use flate2::read::GzDecoder;
use hyper::{Method, Request};
use opentelemetry_proto::tonic::trace::v1::{ResourceSpans, ScopeSpans};
use prost::Message;
use serde_json::Value;

use super::{INGEST_PATH, IngestOptions, KEY, RequestLimit, StoredTrace};
use crate::http::get_header;
use crate::otlp::{Export, Id, JSON, PROTOBUF, to_json};

const DEFAULT_REQUEST_LIMIT: RequestLimit = RequestLimit::WireBytes(4_500_000);
const MAX_REQUEST_BYTES: usize = 32_000_000;
const MAX_TRACE_JSON_BYTES: usize = 16 << 20;

/// The traces to store, or the status of the refusal.
pub fn decode_traces(
    request: &Request<Bytes>,
    options: &IngestOptions,
) -> Result<Vec<StoredTrace>, u16> {
    let is_coach = options.emulates_coach;
    let get_value = |name| get_header(request.headers(), name);
    let is_loopback = ["localhost", "127.0.0.1"]
        .contains(&get_value("host").split(':').next().unwrap_or_default());
    let checks = [
        (!is_coach || is_loopback, 403),
        (
            request.method() == Method::POST && request.uri().path() == INGEST_PATH,
            404,
        ),
        (get_value("authorization") == format!("Bearer {KEY}"), 401),
        (
            get_value("content-type") == JSON || get_value("content-type") == PROTOBUF && !is_coach,
            415,
        ),
        (["", "gzip"].contains(&get_value("content-encoding")), 415),
    ];
    if let Some((_, status)) = checks.iter().find(|(is_passed, _)| !is_passed) {
        return Err(*status);
    }
    let body = decompress_body(request)?;
    let is_over_limit = match options.request_limit.unwrap_or(DEFAULT_REQUEST_LIMIT) {
        RequestLimit::WireBytes(bytes) => request.body().len() > bytes,
        RequestLimit::DecompressedBytes(bytes) => body.len() > bytes,
    };
    if is_over_limit || body.len() > MAX_REQUEST_BYTES {
        return Err(413);
    }
    let export = match get_value("content-type") {
        JSON => from_json(&body),
        _ => Export::decode(body).ok(),
    };
    let trace_exports = group_by_trace(export.ok_or(400u16)?).into_iter();
    Ok(trace_exports
        .filter(|(_, trace_export)| is_within_size_limit(trace_export))
        .map(|(id, trace_export)| StoredTrace::new(id, trace_export))
        .collect())
}

pub fn decompress_body(request: &Request<Bytes>) -> Result<Bytes, u16> {
    match get_header(request.headers(), "content-encoding") {
        "gzip" => decompress_gzip(request.body()),
        _ => Ok(request.body().clone()),
    }
}

fn decompress_gzip(body: &[u8]) -> Result<Bytes, u16> {
    let mut decompressed_bytes = Vec::new();
    GzDecoder::new(body)
        .take(MAX_REQUEST_BYTES as u64 + 1)
        .read_to_end(&mut decompressed_bytes)
        .or(Err(400u16))?;
    Ok(decompressed_bytes.into())
}

fn is_within_size_limit(trace: &Export) -> bool {
    // JSON is always under 16 times the size of protobuf, so most traces skip JSON encoding.
    trace.encoded_len() < MAX_TRACE_JSON_BYTES / 16 || to_json(trace).len() <= MAX_TRACE_JSON_BYTES
}

/// Reads OTLP JSON, leaving out each trace that has a span outside Coach's schema.
fn from_json(body: &[u8]) -> Option<Export> {
    let mut export: Value = serde_json::from_slice(body).ok()?;
    let mut span_lists = Vec::new();
    for resource in export.get_mut("resourceSpans")?.as_array_mut()? {
        for scope in resource
            .as_object_mut()?
            .entry("scopeSpans")
            .or_insert(Value::Array(Vec::new()))
            .as_array_mut()?
        {
            span_lists.push(scope.get_mut("spans")?.as_array_mut()?);
        }
    }
    let spans = span_lists.iter().flat_map(|spans| spans.iter());
    let skipped_trace_ids: Vec<_> = spans
        .filter(|span| !matches_schema(span))
        .map(|span| span["traceId"].clone())
        .collect();
    for spans in span_lists {
        spans.retain(|span| !skipped_trace_ids.contains(&span["traceId"]));
    }
    serde_json::from_value(export).ok()
}

fn matches_schema(value: &Value) -> bool {
    match value {
        Value::Array(items) => items.iter().all(matches_schema),
        Value::Object(members) => {
            (!members.contains_key("key") || value["value"].is_object())
                && members.get("doubleValue").is_none_or(Value::is_number)
                && members.values().all(matches_schema)
        }
        _ => true,
    }
}

fn group_by_trace(export: Export) -> BTreeMap<Id, Export> {
    let mut traces = BTreeMap::<Id, Export>::new();
    for resource in export.resource_spans {
        for scope in resource.scope_spans {
            let mut groups = BTreeMap::<Id, Vec<_>>::new();
            for span in scope.spans {
                groups.entry(span.trace_id.clone()).or_default().push(span);
            }
            for (id, spans) in groups {
                traces
                    .entry(id)
                    .or_default()
                    .resource_spans
                    .push(ResourceSpans {
                        resource: resource.resource.clone(),
                        scope_spans: vec![ScopeSpans {
                            scope: scope.scope.clone(),
                            spans,
                            ..Default::default()
                        }],
                        ..Default::default()
                    });
            }
        }
    }
    traces
}
