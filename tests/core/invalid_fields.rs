//! An invalid field is dropped and its span is kept. Only an invalid id or time, or an exceeded
//! limit, rejects a span.

use opentelemetry_proto::tonic::collector::trace::v1::ExportTraceServiceResponse;
use opentelemetry_proto::tonic::trace::v1::Status;
use opentelemetry_proto::tonic::trace::v1::span::{Event, Link};
use prost::Message;
use wholetrace::otlp::wire::{self, Value::Varint};
use wholetrace::otlp::{self, DecodeError, DecodedExport, Encoding, reply};

use crate::spans::*;

fn build_minimal_span(id: u64) -> Span {
    Span {
        name: String::new(),
        start_time_unix_nano: 0,
        ..build_span(1, id, 0)
    }
}

fn build_json_span(id: u64, fields: &str) -> String {
    format!(
        r#"{{{fields},"traceId":"{}","spanId":"{id:016x}"}}"#,
        build_trace_id(1)
    )
}

fn build_json_request(spans: &str) -> String {
    format!(r#"{{"resourceSpans":[{{"scopeSpans":[{{"spans":[{spans}]}}]}}]}}"#)
}

/// Decodes a request that has a span with `fields` between two valid spans.
fn decode_json_fields(fields: &str) -> DecodedExport {
    let spans = [
        build_json_span(1, r#""later":"\ud83d""#),
        build_json_span(2, fields),
        build_json_span(3, r#""name":null"#),
    ];
    otlp::decode_export(
        Encoding::Json,
        build_json_request(&spans.join(",")).into_bytes(),
        usize::MAX,
    )
    .unwrap()
}

fn encode_field(number: u32, payload: &[u8]) -> Vec<u8> {
    let mut buffer = Vec::new();
    wire::put_bytes(&mut buffer, number, payload);
    buffer
}

fn encode_varint_field(number: u32) -> Vec<u8> {
    let mut buffer = Vec::new();
    wire::put_field(&mut buffer, number, Varint(5));
    buffer
}

fn decode_protobuf_fields(fields: &[u8]) -> DecodedExport {
    let spans = [
        build_minimal_span(1).encode_to_vec(),
        [fields, &build_minimal_span(2).encode_to_vec()].concat(),
        build_minimal_span(3).encode_to_vec(),
    ];
    let body = encode_field(
        1,
        &encode_field(2, &spans.map(|span| encode_field(2, &span)).concat()),
    );
    otlp::decode_export(Encoding::Protobuf, body, usize::MAX).unwrap()
}

fn list_accepted_spans(decoded_export: &DecodedExport) -> Vec<Span> {
    decoded_export
        .batch
        .as_view()
        .iter_spans()
        .map(|(.., span)| Span::decode(span).unwrap())
        .collect()
}

fn assert_accepted_with_warning(decoded_export: &DecodedExport, expected: Span, name: &str) {
    assert_eq!(
        list_accepted_spans(decoded_export),
        [build_minimal_span(1), expected, build_minimal_span(3)],
        "{name}"
    );
    let partial_success = reply::encode_success(Encoding::Protobuf, &decoded_export.rejections);
    let partial_success = ExportTraceServiceResponse::decode(&*partial_success)
        .unwrap()
        .partial_success
        .unwrap();
    assert!(
        partial_success.rejected_spans == 0 && partial_success.error_message.contains(name),
        "{partial_success:?} should name {name}"
    );
    let json: serde_json::Value = serde_json::from_slice(&reply::encode_success(
        Encoding::Json,
        &decoded_export.rejections,
    ))
    .unwrap();
    assert_eq!(
        json["partialSuccess"],
        serde_json::json!({"rejectedSpans": "0", "errorMessage": partial_success.error_message})
    );
}

fn build_failed_span(message: &str) -> Span {
    Span {
        status: Some(Status {
            code: 2,
            message: message.into(),
        }),
        ..build_minimal_span(2)
    }
}

fn build_span_with_event(name: &str) -> Span {
    Span {
        events: vec![Event {
            name: name.into(),
            ..Event::default()
        }],
        ..build_minimal_span(2)
    }
}

#[test]
fn invalid_json_field_is_dropped_or_stringified() {
    for (fields, expected, name) in [
        (
            r#""status":{"code":2,"message":{"error":"boom"}}"#,
            build_failed_span(r#"{"error":"boom"}"#),
            "message",
        ),
        (
            r#""name":5"#,
            Span {
                name: "5".into(),
                ..build_minimal_span(2)
            },
            "name",
        ),
        (r#""kind":"SIDEWAYS""#, build_minimal_span(2), "kind"),
        (r#""status":"cut \ud83d""#, build_minimal_span(2), "status"),
        (r#""flags":1e999"#, build_minimal_span(2), "flags"),
        (
            r#""attributes":{"a":1}"#,
            build_minimal_span(2),
            "attributes",
        ),
        (
            r#""attributes":[7,{"key":"k","value":{"stringValue":"v"}}]"#,
            build_minimal_span(2).with_attribute("k", build_string_value("v")),
            "attributes",
        ),
        (
            r#""events":["x",{"name":"e","timeUnixNano":"noon"}]"#,
            build_span_with_event("e"),
            "events",
        ),
        (
            r#""links":[{"spanId":"abcd"}]"#,
            build_minimal_span(2),
            "spanId must be 8 bytes",
        ),
    ] {
        assert_accepted_with_warning(&decode_json_fields(fields), expected, name);
    }
}

#[test]
fn invalid_json_value_is_stringified() {
    for (value, expected_text, name) in [
        (r#""plain \"text\"""#, r#"plain "text""#, "value"),
        ("[1, 2]", "[1, 2]", "value"),
        (r#"{"stringValue":5}"#, "5", "stringValue"),
        (r#"{"intValue":"many"}"#, "many", "intValue"),
        (r#"{"bytesValue":"!"}"#, "!", "bytesValue"),
        (
            r#"{"arrayValue":{"values":["a"]}}"#,
            r#"{"values":["a"]}"#,
            "arrayValue",
        ),
    ] {
        let decoded_export =
            decode_json_fields(&format!(r#""attributes":[{{"value":{value},"key":"k"}}]"#));
        assert_accepted_with_warning(
            &decoded_export,
            build_minimal_span(2).with_attribute("k", build_string_value(expected_text)),
            name,
        );
    }
}

#[test]
fn invalid_protobuf_field_is_dropped() {
    let valid_field = encode_field(
        9,
        &build_attribute("k", build_string_value("v")).encode_to_vec(),
    );
    let link = Link {
        trace_id: vec![1; 8],
        ..Link::default()
    };
    for (fields, expected, name) in [
        (
            encode_field(15, &[encode_varint_field(2), b"\x18\x02".into()].concat()),
            build_failed_span(""),
            "message",
        ),
        (encode_varint_field(5), build_minimal_span(2), "name"),
        (
            [
                encode_field(9, &encode_field(2, &encode_varint_field(1))),
                valid_field.clone(),
            ]
            .concat(),
            build_minimal_span(2).with_attribute("k", build_string_value("v")),
            "stringValue",
        ),
        (
            [encode_field(9, b"\x0a\x7f"), valid_field].concat(),
            build_minimal_span(2).with_attribute("k", build_string_value("v")),
            "truncated",
        ),
        (
            encode_field(
                11,
                &[encode_varint_field(1), encode_field(2, b"e")].concat(),
            ),
            build_span_with_event("e"),
            "timeUnixNano",
        ),
        (
            encode_field(13, &link.encode_to_vec()),
            build_minimal_span(2),
            "traceId must be 16 bytes",
        ),
    ] {
        assert_accepted_with_warning(&decode_protobuf_fields(&fields), expected, name);
    }
}

#[test]
fn invalid_resource_or_scope_field_keeps_spans() {
    let json = build_json_request(&build_json_span(2, r#""name":null"#))
        .replace(
            r#""scopeSpans""#,
            r#""resource":{"attributes":5},"scopeSpans""#,
        )
        .replace(r#""spans""#, r#""scope":"name","spans""#);
    let scope = [
        encode_varint_field(1),
        encode_field(2, &build_minimal_span(2).encode_to_vec()),
    ]
    .concat();
    let protobuf = encode_field(
        1,
        &[
            encode_field(1, &encode_varint_field(1)),
            encode_field(2, &scope),
        ]
        .concat(),
    );
    for (encoding, body) in [
        (Encoding::Json, json.into_bytes()),
        (Encoding::Protobuf, protobuf),
    ] {
        let decoded_export = otlp::decode_export(encoding, body, usize::MAX).unwrap();
        assert_eq!(
            (
                list_accepted_spans(&decoded_export),
                decoded_export.rejections.span_count,
                decoded_export.rejections.field_count
            ),
            (vec![build_minimal_span(2)], 0, 2)
        );
    }
}

#[test]
fn invalid_id_or_time_rejects_span() {
    for (decoded_export, name) in [
        (
            decode_json_fields(r#""endTimeUnixNano":-1"#),
            "endTimeUnixNano",
        ),
        (
            decode_json_fields(r#""name":5,"startTimeUnixNano":"noon""#),
            "startTimeUnixNano",
        ),
        (
            decode_json_fields(r#""parentSpanId":"abcd""#),
            "parentSpanId must be 8 bytes",
        ),
        (
            decode_protobuf_fields(&encode_varint_field(7)),
            "startTimeUnixNano",
        ),
        (
            decode_protobuf_fields(&encode_field(4, b"abc")),
            "parentSpanId must be 8 bytes",
        ),
    ] {
        assert_eq!(
            (
                list_accepted_spans(&decoded_export),
                decoded_export.rejections.span_count
            ),
            (vec![build_minimal_span(1), build_minimal_span(3)], 1),
            "{name}"
        );
        assert!(
            decoded_export
                .rejections
                .format_message()
                .unwrap()
                .contains(name),
            "{:?}",
            decoded_export.rejections
        );
    }
}

#[test]
fn excessive_json_nesting_rejects_span() {
    let decode_nested_value = |depth| {
        let value = format!(
            "{}{{}}{}",
            r#"{"arrayValue":{"values":["#.repeat(depth),
            "]}}".repeat(depth)
        );
        decode_json_fields(&format!(r#""name":5,"attributes":[{{"value":{value}}}]"#))
    };
    let (result_at_limit, result_over_limit) = (decode_nested_value(64), decode_nested_value(65));
    assert_eq!(
        (
            result_at_limit.batch.counts().span_count,
            result_at_limit.rejections.field_count
        ),
        (3, 1)
    );
    assert!(
        list_accepted_spans(&result_over_limit) == [build_minimal_span(1), build_minimal_span(3)]
            && result_over_limit
                .rejections
                .span_reason
                .contains("more than 64 deep")
    );
}

#[test]
fn invalid_utf8_is_replaced() {
    let name = [b"caf\xe9 ".as_slice(), &[0xff; 40_000]].concat();
    let json = build_json_request(&build_json_span(2, r#""name":"NAME""#));
    let (prefix, suffix) = json.split_once("NAME").unwrap();
    let json = otlp::decode_export(
        Encoding::Json,
        [prefix.as_bytes(), &name, suffix.as_bytes()].concat(),
        usize::MAX,
    )
    .unwrap();
    let expected = format!(
        "caf\u{fffd} {}{}",
        "\u{fffd}".repeat(32_767),
        "?".repeat(40_000 - 32_767)
    );
    assert!(
        list_accepted_spans(&json)[0].name == expected
            && list_accepted_spans(&decode_protobuf_fields(&encode_field(5, &name)))[1].name
                == expected
    );
}

#[test]
fn pathological_json_is_refused_with_limit() {
    let invalid_attributes = format!(r#""attributes":[{}1]"#, "1,".repeat(1_000_001));
    let brackets = format!(r#""name":{}{}"#, "[".repeat(70_000), "]".repeat(70_000));
    for (fields, limit) in [(invalid_attributes, "1000000"), (brackets, "64")] {
        let error = otlp::decode_export(
            Encoding::Json,
            build_json_request(&build_json_span(1, &fields)).into_bytes(),
            usize::MAX,
        )
        .err();
        assert!(
            matches!(&error, Some(DecodeError::InvalidRequest(message)) if message.contains(limit)),
            "{error:?}"
        );
    }
}
