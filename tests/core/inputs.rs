//! The request formats of real exporters, from headers and body to the reply and accepted spans.
//! Chunked bodies, trailers and an exhausted budget need Envoy, and are tested in `wasm-tests`.

use std::io::Read;

use flate2::Compression;
use flate2::read::{GzEncoder, ZlibEncoder};
use opentelemetry_proto::tonic::collector::trace::v1::ExportTraceServiceResponse;
use opentelemetry_proto::tonic::common::v1::{AnyValue, ArrayValue};
use prost::Message as _;
use ruzstd::encoding::{CompressionLevel, compress_to_vec};
use serde_json::json;
use wholetrace::http::Reply;
use wholetrace::otlp::{json_out, reply, wire};
use wholetrace::receiver::{self, Endpoint, Exchange, ExchangeStep, Worker};
use wholetrace::sharing::message::{Message, Payload};
use wholetrace::time::Instant;

use crate::fixture::{UnlimitedMemoryReserver, build_settings};
use crate::spans::*;

const JSON: (&str, &str) = ("content-type", "application/json");
const PROTOBUF: (&str, &str) = ("content-type", "application/x-protobuf");
const IDS: &str = r#""traceId":"00000000000000ab0000000000000001","spanId":"00000000000000cd""#;

/// Posts an export, and returns the reply and the bytes of each accepted span.
fn post_export(path: &str, headers: &[(&str, &str)], body: &[u8]) -> (Reply, Vec<Vec<u8>>) {
    let settings = build_settings(json!({ "receive": { "max_body": "64KiB" } }));
    let length = body.len().to_string();
    let default_headers = [(":method", "POST"), ("content-length", &length)];
    let headers: Vec<_> = headers
        .iter()
        .chain(&default_headers)
        .map(|&(name, value)| (name.into(), value.into()))
        .collect();
    let (request, refusal) = receiver::Request::from_headers(
        Endpoint::from_path(path.as_bytes()).unwrap(),
        &headers,
        &settings,
    );
    let handle_request = || {
        Exchange::new(request, settings.clone()).on_body(
            body.into(),
            &mut Worker::new(1),
            &mut UnlimitedMemoryReserver,
            Instant::ZERO,
        )
    };
    match refusal.map_or_else(handle_request, ExchangeStep::Reject) {
        ExchangeStep::Reject(error) => (request.create_error_reply(&error, &settings), Vec::new()),
        ExchangeStep::Reply(reply) => (reply, Vec::new()),
        ExchangeStep::Post(message, reply) => {
            let (Some(Payload::Spans(batch)), _) = Message::decode_payload(&message.bytes) else {
                panic!("expected Payload::Spans")
            };
            (
                reply,
                batch.iter_spans().map(|(.., span)| span.to_vec()).collect(),
            )
        }
        _ => panic!("expected Reject, Reply or Post for an export"),
    }
}

fn build_json_request(spans: &str) -> String {
    format!(r#"{{"resourceSpans":[{{"scopeSpans":[{{"spans":[{spans}]}}]}}]}}"#)
}

fn build_protobuf_request(spans: &[&[u8]]) -> Vec<u8> {
    let mut body = Vec::new();
    wire::put_nested_field(&mut body, 1, |buffer| {
        wire::put_nested_field(buffer, 2, |buffer| {
            spans
                .iter()
                .for_each(|span| wire::put_bytes(buffer, 2, span))
        })
    });
    body
}

fn decode_single_span(headers: &[(&str, &str)], body: &[u8]) -> Span {
    let (reply, spans) = post_export("/v1/traces", headers, body);
    let media_type = headers[0].1.split(';').next().unwrap();
    let expected_body: &[u8] = if media_type == JSON.1 { b"{}" } else { b"" };
    assert_eq!(
        (
            reply.status,
            reply.content_type.as_str(),
            &*reply.body,
            spans.len()
        ),
        (200, media_type, expected_body, 1)
    );
    Span::decode(&*spans[0]).unwrap()
}

fn build_minimal_span() -> Span {
    Span {
        trace_id: build_trace_id(0xab).0.into(),
        span_id: 0xcd_u64.to_be_bytes().into(),
        ..Span::default()
    }
}

fn decode_json_fields(fields: &str) -> Span {
    decode_single_span(
        &[JSON],
        build_json_request(&format!("{{{IDS},{fields}}}")).as_bytes(),
    )
}

fn decode_json_value(value: &str) -> Option<Value> {
    decode_json_fields(&format!(r#""attributes":[{{"key":"k","value":{value}}}]"#))
        .get_attribute("k")
        .cloned()
}

fn read_compressed_bytes(mut encoder: impl Read) -> Vec<u8> {
    let mut buffer = Vec::new();
    encoder.read_to_end(&mut buffer).unwrap();
    buffer
}

#[test]
fn uppercase_hex_and_base64_ids_are_accepted() {
    let base64 = r#""traceId":"AAAAAAAAAKsAAAAAAAAAAQ==","spanId":"AAAAAAAAAM0=""#;
    for ids in [
        IDS.replace("ab", "AB").replace("cd", "CD"),
        base64.into(),
        base64.replace('=', ""),
    ] {
        assert_eq!(
            decode_single_span(
                &[JSON],
                build_json_request(&format!("{{{ids}}}")).as_bytes()
            ),
            build_minimal_span(),
            "{ids}"
        );
    }
}

#[test]
fn snake_case_and_legacy_keys_are_accepted() {
    let span = format!(
        r#"{{{},"end_time_unix_nano":"2"}}"#,
        IDS.replace("Id", "_id")
    );
    for scopes in ["scope_spans", "instrumentationLibrarySpans"] {
        let body = build_json_request(&span)
            .replace("resourceSpans", "resource_spans")
            .replace("scopeSpans", scopes);
        assert_eq!(
            decode_single_span(&[JSON], body.as_bytes()),
            Span {
                end_time_unix_nano: 2,
                ..build_minimal_span()
            }
        );
    }
    assert_eq!(
        decode_json_value(r#"{"string_value":"a"}"#),
        Some(build_string_value("a"))
    );
}

#[test]
fn enum_names_are_accepted() {
    let span =
        decode_json_fields(r#""kind":"SPAN_KIND_CLIENT","status":{"code":"STATUS_CODE_ERROR"}"#);
    assert_eq!((span.kind, span.status.unwrap().code), (3, 2));
}

#[test]
fn quoted_and_unquoted_numbers_are_exact() {
    let span = decode_json_fields(
        r#""startTimeUnixNano":1798000000123456789,"endTimeUnixNano":"1798000000123456791","flags":"257""#,
    );
    assert_eq!(
        (span.start_time_unix_nano, span.end_time_unix_nano),
        (1798000000123456789, 1798000000123456791)
    );
    assert_eq!(span.flags, 257);
    for (value, expected) in [
        (
            r#"{"intValue":-9223372036854775807}"#,
            Value::IntValue(-i64::MAX),
        ),
        (
            r#"{"intValue":"9007199254740993"}"#,
            Value::IntValue(9007199254740993),
        ),
        (r#"{"intValue":5.0}"#, Value::IntValue(5)),
        (r#"{"intValue":1e21}"#, Value::DoubleValue(1e21)),
        (r#"{"doubleValue":"0.1"}"#, Value::DoubleValue(0.1)),
        (r#"{"doubleValue":3}"#, Value::DoubleValue(3.0)),
    ] {
        assert_eq!(decode_json_value(value), Some(expected), "{value}");
    }
}

#[test]
fn null_and_empty_values_are_accepted() {
    let null_fields = r#""parentSpanId":null,"name":null,"kind":null,"attributes":null,"events":[null],"status":null"#;
    assert_eq!(decode_json_fields(null_fields), build_minimal_span());
    for unset_value in ["null", "{}", r#"{"doubleValue":null}"#] {
        assert_eq!(decode_json_value(unset_value), None);
    }
    let build_array = |values| Some(Value::ArrayValue(ArrayValue { values }));
    assert_eq!(
        decode_json_value(r#"{"arrayValue":{}}"#),
        build_array(vec![])
    );
    assert_eq!(
        decode_json_value(r#"{"arrayValue":{"values":[null]}}"#),
        build_array(vec![AnyValue::default()])
    );
}

#[test]
fn non_finite_doubles_become_json_strings() {
    for name in ["NaN", "Infinity", "-Infinity"] {
        let value = decode_json_value(&format!(r#"{{"doubleValue":"{name}"}}"#)).unwrap();
        assert!(matches!(value, Value::DoubleValue(number) if !number.is_finite()));
        let mut sent_json = Vec::new();
        json_out::write_request(
            &mut sent_json,
            &build_request(&[build_minimal_span().with_attribute("k", value)]).encode_to_vec(),
        );
        assert!(
            String::from_utf8(sent_json)
                .unwrap()
                .contains(&format!(r#""value":{{"stringValue":"{name}"}}"#))
        );
    }
}

#[test]
fn empty_or_zero_parent_is_absent() {
    assert_eq!(
        decode_json_fields(r#""parentSpanId":"""#),
        build_minimal_span()
    );
    assert_eq!(
        decode_json_fields(r#""parentSpanId":"0000000000000000""#),
        build_minimal_span()
    );
    assert_eq!(
        decode_single_span(
            &[PROTOBUF],
            &build_request(&[Span {
                parent_span_id: vec![0; 8],
                ..build_minimal_span()
            }])
            .encode_to_vec()
        ),
        build_minimal_span()
    );
}

#[test]
fn truncated_emoji_becomes_replacement_character() {
    assert_eq!(
        decode_json_fields(r#""name":"cut \ud83d""#).name,
        "cut \u{fffd}"
    );
    assert_eq!(
        decode_json_fields(r#""name":"\udce6 \ud83d\udce6 \ud83d\n""#).name,
        "\u{fffd} 📦 \u{fffd}\n"
    );
    let mut span = build_minimal_span().encode_to_vec();
    wire::put_bytes(&mut span, 5, b"cut \xf0\x9f");
    assert_eq!(
        decode_single_span(&[PROTOBUF], &build_protobuf_request(&[&span])).name,
        "cut \u{fffd}"
    );
}

#[test]
fn unknown_fields_and_bom_are_tolerated() {
    let spans = format!(
        r#"{{"later":[{{"a":"\ud83d"}}],"attributes":[{{"value":{{"boolValue":true}},"key":"k"}}],{IDS}}}"#
    );
    let body = format!("\u{feff}{}\r\n", build_json_request(&spans));
    assert_eq!(
        decode_single_span(&[JSON], body.as_bytes()),
        build_minimal_span().with_attribute("k", Value::BoolValue(true))
    );
    let mut span = Vec::new();
    wire::put_bytes(&mut span, 99, b"\xff from a later version");
    span.extend(build_minimal_span().encode_to_vec());
    assert_eq!(
        post_export("/v1/traces", &[PROTOBUF], &build_protobuf_request(&[&span])).1,
        [span]
    );
}

#[test]
fn media_type_parameters_and_codings_are_accepted() {
    let body = build_json_request(&format!("{{{IDS}}}")).into_bytes();
    assert_eq!(
        decode_single_span(
            &[("content-type", "application/json; charset=utf-8")],
            &body
        ),
        build_minimal_span()
    );
    let (body_prefix, body_suffix) = body.split_at(20);
    let compress_gzip =
        |part: &[u8]| read_compressed_bytes(GzEncoder::new(part, Compression::fast()));
    let compress_zstd = |part: &[u8]| compress_to_vec(part, CompressionLevel::Fastest);
    for (coding, encoded_body) in [
        (
            "gzip",
            [compress_gzip(body_prefix), compress_gzip(body_suffix)].concat(),
        ),
        (
            "zstd",
            [compress_zstd(body_prefix), compress_zstd(body_suffix)].concat(),
        ),
        (
            "deflate",
            read_compressed_bytes(ZlibEncoder::new(&*body, Compression::fast())),
        ),
    ] {
        assert_eq!(
            decode_single_span(&[JSON, ("content-encoding", coding)], &encoded_body),
            build_minimal_span()
        );
    }
}

#[test]
fn empty_export_is_accepted() {
    for (media_type, body) in [
        (JSON, "{}"),
        (JSON, r#"{"resourceSpans":[]}"#),
        (JSON, ""),
        (PROTOBUF, ""),
    ] {
        assert_eq!(
            post_export("/v1/traces", &[media_type], body.as_bytes())
                .0
                .status,
            200
        );
    }
}

#[test]
fn invalid_id_rejects_only_its_span() {
    let invalid_spans = [
        Span {
            trace_id: Vec::new(),
            ..build_minimal_span()
        }
        .encode_to_vec(),
        Span {
            trace_id: vec![0; 16],
            ..build_minimal_span()
        }
        .encode_to_vec(),
        Span {
            span_id: vec![1; 4],
            ..build_minimal_span()
        }
        .encode_to_vec(),
        Span {
            parent_span_id: vec![1; 4],
            ..build_minimal_span()
        }
        .encode_to_vec(),
        // A log record, whose first field is a time.
        b"\x09\x01\0\0\0\0\0\0\0".into(),
    ];
    let (reply, accepted_spans) = post_export(
        "/v1/traces",
        &[PROTOBUF],
        &build_protobuf_request(&[
            &invalid_spans[0],
            &invalid_spans[1],
            &invalid_spans[2],
            &invalid_spans[3],
            &invalid_spans[4],
            &build_minimal_span().encode_to_vec(),
        ]),
    );
    let partial_success = ExportTraceServiceResponse::decode(&*reply.body)
        .unwrap()
        .partial_success
        .unwrap();
    assert_eq!(
        (
            reply.status,
            accepted_spans.len(),
            partial_success.rejected_spans
        ),
        (200, 1, 5)
    );
    assert!(partial_success.error_message.contains("traceId"));

    let (reply, accepted_spans) = post_export(
        "/v1/traces",
        &[JSON],
        build_json_request(&format!(r#"{{"traceId":"!"}},{{}},{{{IDS}}}"#)).as_bytes(),
    );
    let reply: serde_json::Value = serde_json::from_slice(&reply.body).unwrap();
    assert_eq!(
        (
            accepted_spans.len(),
            &reply["partialSuccess"]["rejectedSpans"]
        ),
        (1, &json!("2"))
    );
}

#[test]
fn excessive_protobuf_nesting_is_rejected() {
    let build_nested_span = |depth| {
        let wrap_in_array = |value, _| {
            Value::ArrayValue(ArrayValue {
                values: vec![AnyValue { value: Some(value) }],
            })
        };
        build_minimal_span()
            .with_attribute(
                "k",
                (0..depth).fold(build_string_value("core"), wrap_in_array),
            )
            .encode_to_vec()
    };
    let (reply, accepted_spans) = post_export(
        "/v1/traces",
        &[PROTOBUF],
        &build_protobuf_request(&[&build_nested_span(65), &build_nested_span(64)]),
    );
    assert_eq!(accepted_spans, [build_nested_span(64)]);
    assert!(String::from_utf8_lossy(&reply.body).contains("more than 64 deep"));
}

#[test]
fn error_reply_uses_request_encoding() {
    let gzip = ("content-encoding", "gzip");
    let gzip_bomb = read_compressed_bytes(GzEncoder::new(&[0; 70_000][..], Compression::fast()));
    let assert_error_reply =
        |path, headers: &[(&str, &str)], body: &[u8], status, expected_message| {
            let (reply, accepted_spans) = post_export(path, headers, body);
            let media_type = if headers[0] == PROTOBUF {
                PROTOBUF.1
            } else {
                JSON.1
            };
            assert_eq!(
                (
                    reply.status,
                    reply.content_type.as_str(),
                    accepted_spans.len()
                ),
                (status, media_type, 0),
                "{expected_message}"
            );
            assert_eq!(reply.body.starts_with(b"{"), media_type == JSON.1);
            let message = reply::parse_error_message(&reply.body).unwrap();
            assert!(message.contains(expected_message), "{message}");
        };
    assert_error_reply(
        "/v1/traces",
        &[JSON],
        b"{\n\"resourceSpans\": [{]",
        400,
        "line 2 column 20",
    );
    assert_error_reply(
        "/v1/traces",
        &[PROTOBUF],
        b"\x0a\x00\x0a\x7f",
        400,
        "at byte 2",
    );
    assert_error_reply(
        "/v1/traces",
        &[PROTOBUF, gzip],
        &gzip_bomb[..50],
        400,
        "does not inflate",
    );
    assert_error_reply(
        "/v1/traces",
        &[JSON],
        &[b' '; 70_000],
        413,
        "receive.max_body",
    );
    assert_error_reply(
        "/v1/traces",
        &[PROTOBUF, gzip],
        &gzip_bomb,
        413,
        "receive.max_body",
    );
    assert_error_reply(
        "/v1/traces",
        &[("content-type", "text/plain")],
        b"{}",
        415,
        "Content-Type",
    );
    assert_error_reply(
        "/v1/traces",
        &[JSON, ("content-encoding", "br")],
        b"{}",
        415,
        "content-encoding",
    );
    assert_error_reply(
        "/v1/traces",
        &[JSON, (":method", "PUT")],
        b"{}",
        405,
        "POST",
    );
    assert_error_reply("/v1/metrics", &[PROTOBUF], b"", 404, "only traces");
    assert_error_reply("/v1/logs", &[JSON], b"{}", 404, "only traces");
}
