//! Seeded property tests: both encodings give the spans that `opentelemetry-proto` reads from them.

use opentelemetry_proto::tonic::common::v1::{
    AnyValue, ArrayValue, EntityRef, InstrumentationScope, KeyValue, KeyValueList,
};
use opentelemetry_proto::tonic::resource::v1::Resource;
use opentelemetry_proto::tonic::trace::v1::span::{Event, Link};
use opentelemetry_proto::tonic::trace::v1::{ResourceSpans, ScopeSpans, Status};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use prost::Message;
use wholetrace::otlp::request::RequestWriter;
use wholetrace::otlp::{self, Encoding, json_out, json_size};

use crate::spans::{Request, Span, Value, build_attribute};

fn any_text() -> impl Strategy<Value = String> {
    prop_oneof![
        4 => "[a-z._]{0,12}",
        2 => vec(any::<char>(), 0..8).prop_map(String::from_iter),
        1 => r#"[a-z"\\]{120,140}"#,
        1 => r"[\x00-\x7fé€]{8,140}",
    ]
}

fn any_value() -> impl Strategy<Value = Value> {
    let scalar = prop_oneof![
        any_text().prop_map(Value::StringValue),
        any::<bool>().prop_map(Value::BoolValue),
        any::<i64>().prop_map(Value::IntValue),
        any::<f64>().prop_map(Value::DoubleValue),
        vec(any::<u8>(), 0..8).prop_map(Value::BytesValue),
    ];
    scalar.prop_recursive(3, 8, 3, |inner| {
        let item = inner
            .clone()
            .prop_map(|value| AnyValue { value: Some(value) });
        let member = (any_text(), inner).prop_map(|(key, value)| build_attribute(&key, value));
        prop_oneof![
            vec(item, 0..3).prop_map(|values| Value::ArrayValue(ArrayValue { values })),
            vec(member, 0..3).prop_map(|values| Value::KvlistValue(KeyValueList { values })),
        ]
    })
}

fn any_attributes() -> BoxedStrategy<Vec<KeyValue>> {
    vec(
        (any_text(), any_value()).prop_map(|(key, value)| build_attribute(&key, value)),
        0..3,
    )
    .boxed()
}

fn any_id(size: usize) -> impl Strategy<Value = Vec<u8>> {
    vec(any::<u8>(), size).prop_filter("not all zeros", |id| id.iter().any(|byte| *byte != 0))
}

prop_compose! {
    fn any_event()(
        time_unix_nano: u64,
        name in any_text(),
        attributes in any_attributes(),
        dropped_attributes_count: u32,
    ) -> Event {
        Event { time_unix_nano, name, attributes, dropped_attributes_count }
    }
}

prop_compose! {
    fn any_link()(
        trace_id in any_id(16),
        span_id in any_id(8),
        trace_state in any_text(),
        attributes in any_attributes(),
        dropped_attributes_count: u32, flags: u32,
    ) -> Link {
        Link { trace_id, span_id, trace_state, attributes, dropped_attributes_count, flags }
    }
}

prop_compose! {
    fn any_span()(
        span_fields in any_link(),
        parent in proptest::option::of(any_id(8)),
        name in any_text(),
        kind in 0..6,
        times: (u64, u64),
        events in vec(any_event(), 0..3),
        links in vec(any_link(), 0..3),
        dropped_counts: (u32, u32),
        status in proptest::option::of((any_text(), 0..3)),
    ) -> Span {
        Span {
            trace_id: span_fields.trace_id,
            span_id: span_fields.span_id,
            trace_state: span_fields.trace_state,
            flags: span_fields.flags,
            attributes: span_fields.attributes,
            dropped_attributes_count: span_fields.dropped_attributes_count,
            parent_span_id: parent.unwrap_or_default(), name, kind,
            start_time_unix_nano: times.0, end_time_unix_nano: times.1,
            events,
            links,
            dropped_events_count: dropped_counts.0,
            dropped_links_count: dropped_counts.1,
            status: status.map(|(message, code)| Status { message, code }),
        }
    }
}

prop_compose! {
    fn any_scope()(
        name in any_text(),
        version in any_text(),
        attributes in any_attributes(),
        dropped_attributes_count: u32,
        spans in vec(any_span(), 1..3), schema_url in any_text(),
    ) -> ScopeSpans {
        ScopeSpans {
            scope: Some(InstrumentationScope {
                name,
                version,
                attributes,
                dropped_attributes_count,
            }),
            spans,
            schema_url,
        }
    }
}

prop_compose! {
    fn any_resource()(
        attributes in any_attributes(),
        dropped_attributes_count: u32,
        id_keys in vec(any_text(), 1..3),
        scope_spans in vec(any_scope(), 1..3), schema_url in any_text(),
    ) -> ResourceSpans {
        // The reference JSON decoder requires every field of an `EntityRef`.
        let description_keys = id_keys.clone();
        let entity_refs = vec![EntityRef {
            schema_url: "url".into(),
            r#type: "service".into(),
            id_keys,
            description_keys,
        }];
        ResourceSpans {
            resource: Some(Resource { attributes, dropped_attributes_count, entity_refs }),
            scope_spans,
            schema_url,
        }
    }
}

/// Decodes `body`, and returns the protobuf request that wholetrace would send.
fn transcode_to_protobuf(encoding: Encoding, body: &[u8]) -> Vec<u8> {
    let decoded_export = otlp::decode_export(encoding, body, usize::MAX).unwrap();
    assert_eq!(
        decoded_export.rejections.span_count, 0,
        "{}",
        decoded_export.rejections.span_reason
    );
    let mut writer = RequestWriter::new(Vec::new());
    decoded_export
        .batch
        .as_view()
        .iter_spans()
        .for_each(|(resource, scope, _, span)| writer.copy_span(resource, scope, span));
    writer.into_bytes()
}

fn to_json(protobuf: &[u8]) -> Vec<u8> {
    let mut json = Vec::new();
    json_out::write_request(&mut json, protobuf);
    json
}

fn assert_refused_or_valid(encoding: Encoding, body: &[u8]) {
    let Ok(decoded_export) = otlp::decode_export(encoding, body, usize::MAX) else {
        return;
    };
    let mut writer = RequestWriter::new(Vec::new());
    decoded_export
        .batch
        .as_view()
        .iter_spans()
        .for_each(|(resource, scope, _, span)| writer.copy_span(resource, scope, span));
    let sent_bytes = writer.into_bytes();
    Request::decode(sent_bytes.as_slice()).unwrap();
    serde_json::from_slice::<serde_json::Value>(&to_json(&sent_bytes)).unwrap();
    assert!(json_size::measure_request(&sent_bytes) >= to_json(&sent_bytes).len());
    assert_eq!(
        otlp::decode_export(Encoding::Protobuf, sent_bytes, usize::MAX)
            .unwrap()
            .rejections
            .format_message(),
        None
    );
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 500,
        rng_seed: RngSeed::Fixed(7),
        failure_persistence: None,
        ..Default::default()
    })]

    #[test]
    fn json_size_estimate_is_tight_upper_bound(resource_spans in vec(any_resource(), 1..3)) {
        let protobuf = Request { resource_spans }.encode_to_vec();
        let (size, written_bytes) = (
            json_size::measure_request(&protobuf),
            to_json(&protobuf).len(),
        );
        prop_assert!(
            (written_bytes..=written_bytes + written_bytes / 10).contains(&size),
            "estimated {size} bytes, wrote {written_bytes}",
        );
    }

    #[test]
    fn both_encodings_match_reference_decoding(resource_spans in vec(any_resource(), 0..3)) {
        let request = Request { resource_spans };
        let (protobuf, json) = (
            request.encode_to_vec(),
            serde_json::to_vec_pretty(&request).unwrap(),
        );
        let from_protobuf = transcode_to_protobuf(Encoding::Protobuf, &protobuf);
        prop_assert_eq!(&Request::decode(from_protobuf.as_slice()).unwrap(), &request);
        for json in [json, serde_json::to_vec(&request).unwrap(), to_json(&from_protobuf)] {
            prop_assert_eq!(&serde_json::from_slice::<Request>(&json).unwrap(), &request);
            prop_assert_eq!(
                &Request::decode(transcode_to_protobuf(Encoding::Json, &json).as_slice()).unwrap(),
                &request,
            );
        }
    }

    /// The transcoder's output is not validated again, so it must always be valid.
    #[test]
    fn mistyped_json_values_stay_valid(
        group in any_resource(),
        mutations in vec(any::<(prop::sample::Index, prop::sample::Index)>(), 1..6),
    ) {
        let mut body = serde_json::to_string(&Request { resource_spans: vec![group] }).unwrap();
        for (offset_index, value) in mutations {
            let value_offsets: Vec<_> = body
                .match_indices("\":")
                .map(|(offset, _)| offset + 2)
                .collect();
            let value = value.get(&[
                "-1",
                "1e999",
                "true",
                "null",
                r#""\ud83d""#,
                "[[1]]",
                "[{},null,5]",
                r#"{"values":[1]}"#,
            ]);
            // The original value moves to an unknown key.
            body.insert_str(*offset_index.get(&value_offsets), &format!(r#"{value},"unknown":"#));
        }
        assert_refused_or_valid(Encoding::Json, body.as_bytes());
    }

    #[test]
    fn corrupt_protobuf_is_refused_or_valid(
        group in any_resource(),
        mutations in vec(any::<(prop::sample::Index, u8)>(), 1..4),
    ) {
        let mut body = Request { resource_spans: vec![group] }.encode_to_vec();
        mutations.iter().for_each(|(index, byte)| *index.get_mut(&mut body) = *byte);
        assert_refused_or_valid(Encoding::Protobuf, &body);
    }
}

#[test]
fn memory_exhausting_inputs_are_refused() {
    let oversized_span = Span {
        attributes: vec![KeyValue::default(); 1_000_000],
        ..crate::spans::build_span(1, 1, 0)
    };
    let mut request =
        crate::spans::build_request(&[oversized_span, crate::spans::build_span(1, 2, 0)]);
    let protobuf = request.encode_to_vec();
    for (encoding, body) in [
        (Encoding::Json, to_json(&protobuf)),
        (Encoding::Protobuf, protobuf),
    ] {
        let decoded_export = otlp::decode_export(encoding, &body, usize::MAX).unwrap();
        assert!(
            decoded_export.batch.counts().span_count == 1
                && decoded_export
                    .rejections
                    .span_reason
                    .contains("1000000 fields")
        );
    }
    request.resource_spans[0].schema_url = "u".repeat(1 << 20);
    let error = otlp::decode_export(Encoding::Protobuf, request.encode_to_vec(), usize::MAX).err();
    assert!(
        matches!(error, Some(otlp::DecodeError::InvalidRequest(message)) if message.contains("over 1 MiB"))
    );
}

#[test]
fn span_type_survives_both_encodings() {
    let span = serde_json::json!({
        "traceId": "01".repeat(16),
        "spanId": "02".repeat(8),
        "name": "",
        "type": "a.b",
    });
    let request = serde_json::json!({"resourceSpans": [{"scopeSpans": [{"spans": [span]}]}]});
    let protobuf = transcode_to_protobuf(
        Encoding::Protobuf,
        &transcode_to_protobuf(Encoding::Json, request.to_string().as_bytes()),
    );
    assert!(
        protobuf.ends_with(b"\x8a\x01\x03a.b"),
        "field 17 is not in {protobuf:?}"
    );
    assert_eq!(
        serde_json::from_slice::<serde_json::Value>(&to_json(&protobuf)).unwrap(),
        request
    );
}
