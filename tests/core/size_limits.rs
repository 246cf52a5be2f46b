//! Traces and spans that are too large for one request.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use opentelemetry_proto::tonic::common::v1::{AnyValue, ArrayValue};
use opentelemetry_proto::tonic::trace::v1::span::Event;
use proptest::prelude::*;
use prost::Message;
use serde_json::json;
use wholetrace::glassray::trim::trim_span;
use wholetrace::metrics::{Counter, Gauge};

use crate::fixture::*;
use crate::spans::*;

const MAX_REQUEST_BYTES: usize = 200_000;
const PROMPT_TEXT: &str = "What is in this picture?";

fn create_fixture(ingest: serde_json::Value) -> Fixture {
    let mut fixture = Fixture::new(json!({ "ingest": ingest }));
    fixture.ingest.merges_pushes = ingest["write_mode"] == "merge";
    fixture.ingest.max_request_bytes = Some(MAX_REQUEST_BYTES);
    fixture
}

/// A turn of `step_count` model calls of 10 kB, whose root comes last.
fn create_turn(trace: u64, step_count: u64) -> Vec<Span> {
    let turn = trace * 1000;
    (1..=step_count)
        .map(|step| build_chat_span(trace, turn + step, turn).with_padding(10_000))
        .chain([build_root_span(trace, turn)])
        .collect()
}

fn list_ids(spans: &[Span]) -> Vec<u64> {
    let mut ids: Vec<_> = spans.iter().map(Span::id).collect();
    ids.sort_unstable();
    ids
}

#[test]
fn oversized_trace_splits_root_first() {
    for (write_mode, traces_per_request) in
        [("replace", 1), ("replace", 10), ("merge", 1), ("merge", 10)]
    {
        let mut fixture = create_fixture(
            json!({ "write_mode": write_mode, "traces_per_request": traces_per_request }),
        );
        let mut spans = [create_turn(1, 1), create_turn(2, 50)].concat();
        fixture.export_spans(&spans);
        fixture.advance_time(20);
        assert_eq!(
            (
                fixture.ingest.list_all_span_ids(),
                fixture.ingest.get_root(2).id()
            ),
            (list_ids(&spans), 2000)
        );
        assert_eq!(
            fixture
                .ingest
                .get_root(2)
                .get_attribute("wholetrace.partial")
                .is_some(),
            write_mode == "replace"
        );
        assert_eq!(
            fixture.ingest.traces.len(),
            if write_mode == "merge" { 2 } else { 4 }
        );

        let refusal_count = fixture.ingest.refusal_count;
        let later_spans = [create_turn(3, 25), create_turn(4, 18)].concat();
        fixture.export_spans(&later_spans);
        fixture.advance_time(20);
        spans.extend(later_spans);
        assert_eq!(
            (
                fixture.ingest.list_all_span_ids(),
                fixture.ingest.refusal_count
            ),
            (list_ids(&spans), refusal_count)
        );
        assert_eq!(
            fixture.ingest.list_span_ids(4).len(),
            19,
            "a trace within the limit was split"
        );
        assert_eq!(fixture.get_status()["ingest"]["health"], "healthy");
    }
}

#[test]
fn first_request_contains_caller_span() {
    for write_mode in ["replace", "merge"] {
        for mut spans in [
            create_turn(1, 50),
            (2..50)
                .map(|id| build_span(1, id, 1).with_padding(10_000))
                .collect(),
        ] {
            let mut fixture = create_fixture(json!({ "write_mode": write_mode }));
            spans.push(
                build_span(1, 1, 0)
                    .with_time_range(EPOCH, EPOCH + 5000)
                    .with_attribute("glassray.customer", build_string_value("acme")),
            );
            fixture.export_spans(&spans);
            fixture.advance_time(20);
            assert_eq!(
                (
                    fixture.ingest.list_all_span_ids(),
                    fixture.ingest.get_root(1).id()
                ),
                (list_ids(&spans), 1)
            );
            let tagged_spans = fixture.ingest.traces[&build_trace_id(1)]
                .iter()
                .filter(|span| span.get_attribute("glassray.customer").is_some());
            assert_eq!(
                tagged_spans.count(),
                if write_mode == "merge" {
                    fixture.ingest.request_count
                } else {
                    1
                }
            );
        }
    }
}

#[test]
fn unconditional_413_splits_no_trace() {
    for seconds in [1, 3, 12, 600] {
        let mut fixture = Fixture::new(json!({}));
        let spans = [create_turn(1, 50), create_turn(2, 1)].concat();
        fixture.status_for_call = |_| 413;
        fixture.export_spans(&spans);
        fixture.advance_time(6);
        fixture.advance_time(seconds);
        assert_eq!(fixture.get_status()["ingest"]["health"], "failing");
        fixture.status_for_call = |_| 200;
        fixture.advance_time(60);
        assert_eq!(
            (
                fixture.ingest.list_all_span_ids(),
                fixture.ingest.traces.len()
            ),
            (list_ids(&spans), 2)
        );
    }
}

#[test]
fn single_trace_413_sets_no_limit() {
    let mut fixture = Fixture::new(json!({}));
    fixture.status_for_call = |call| {
        if group_and_validate_traces(call).contains_key(&build_trace_id(1)) {
            413
        } else {
            200
        }
    };
    fixture.export_spans(&create_turn(1, 10));
    for trace in 2..6 {
        fixture.export_spans(&create_turn(trace, 20));
        fixture.advance_time(10);
        assert_eq!(fixture.ingest.list_span_ids(trace).len(), 21);
    }
    assert_eq!(
        (
            &fixture.get_status()["ingest"]["failing_traces"],
            fixture.get_gauge(Gauge::SpansHeld)
        ),
        (&json!(1), 11)
    );
}

#[test]
fn split_turn_preserves_flushed_spans() {
    let mut fixture = Fixture::new(json!({ "runtime": build_runtime_config() }));
    fixture.ingest.max_request_bytes = Some(MAX_REQUEST_BYTES);
    let mut spans: Vec<_> = create_turn(1, 30)
        .into_iter()
        .map(|span| span.with_time_range(EPOCH + 1, EPOCH + 2))
        .collect();
    fixture.export_spans(&spans[..5]);
    assert_eq!(fixture.flush_traces(), 200);
    let mut fixture = fixture.restart_assembler();
    spans[30].end_time_unix_nano = fixture.now * 1_000_000;
    fixture.export_spans(&spans[5..]);
    fixture.advance_time(30);
    assert_eq!(
        (
            fixture.ingest.list_continuation_span_ids(1),
            fixture.ingest.erased_span_ids.len()
        ),
        (list_ids(&spans), 0)
    );
}

#[test]
fn measured_size_limit_expires() {
    let mut fixture = create_fixture(json!({}));
    fixture.export_spans(&create_turn(1, 30));
    fixture.advance_time(20);
    fixture.ingest.max_request_bytes = None;
    fixture.advance_time(86_400);
    fixture.export_spans(&create_turn(2, 30));
    fixture.advance_time(20);
    assert_eq!(
        (
            fixture.ingest.list_span_ids(1).len() < 31,
            fixture.ingest.list_span_ids(2).len()
        ),
        (true, 31)
    );
}

fn create_image(bytes: usize) -> String {
    let mut image_bytes = vec![0; bytes / 4 * 3];
    fastrand::Rng::with_seed(1).fill(&mut image_bytes);
    STANDARD.encode(image_bytes)
}

fn format_messages(images: &[String]) -> String {
    let parts = images
        .iter()
        .map(|image| json!({"type": "blob", "content": image}));
    let parts: Vec<_> = parts
        .chain([json!({"type": "text", "content": PROMPT_TEXT})])
        .collect();
    json!([{"role": "user", "parts": parts}]).to_string()
}

#[test]
fn binary_data_is_truncated_before_text() {
    const MESSAGES_KEY: &str = "gen_ai.input.messages";
    let long_text = "Some words. ".repeat(5000);
    let create_call = || {
        build_chat_span(1, 11, 10)
            .with_attribute("gen_ai.usage.input_tokens", Value::IntValue(7))
            .with_attribute("prose", build_string_value(&long_text))
    };
    let create_prompt_span =
        || create_call().with_attribute(MESSAGES_KEY, build_string_value(&format_messages(&[])));
    let image = create_image(MAX_REQUEST_BYTES / 10);
    let wrapped_image = image
        .as_bytes()
        .chunks(76)
        .map(|line| str::from_utf8(line).unwrap())
        .collect::<Vec<_>>()
        .join("\r\n");
    let nested_bytes = AnyValue {
        value: Some(Value::BytesValue(vec![7; MAX_REQUEST_BYTES])),
    };
    let event = Event {
        attributes: vec![build_attribute(
            "image",
            build_string_value(&create_image(MAX_REQUEST_BYTES)),
        )],
        ..Event::default()
    };
    for span in [
        create_call().with_attribute(
            MESSAGES_KEY,
            build_string_value(&format_messages(&vec![image.clone(); 20])),
        ),
        create_call().with_attribute(
            MESSAGES_KEY,
            build_string_value(&format_messages(&vec![wrapped_image; 20])),
        ),
        create_call().with_attribute(
            MESSAGES_KEY,
            build_string_value(
                &format_messages(&[create_image(MAX_REQUEST_BYTES)]).replace('/', "\\/"),
            ),
        ),
        create_call().with_attribute(
            MESSAGES_KEY,
            build_string_value(&format_messages(&[format!(
                "data:image/png;base64,{}",
                "A".repeat(MAX_REQUEST_BYTES)
            )])),
        ),
        (0..20).fold(create_prompt_span(), |span, index| {
            span.with_attribute(&format!("image.{index}"), build_string_value(&image))
        }),
        create_prompt_span().with_attribute(
            "files",
            Value::ArrayValue(ArrayValue {
                values: vec![nested_bytes],
            }),
        ),
        Span {
            events: vec![event],
            ..create_prompt_span()
        },
    ] {
        let mut fixture = create_fixture(json!({}));
        fixture.export_spans(&[span, build_root_span(1, 10)]);
        fixture.advance_time(20);
        assert_eq!(
            (
                fixture.ingest.list_span_ids(1),
                fixture.ingest.request_count
            ),
            (vec![10, 11], 1)
        );
        let sent_span = fixture.ingest.get_span(1, 11);
        assert_eq!(
            (
                sent_span.get_attribute("prose"),
                sent_span.get_attribute("gen_ai.usage.input_tokens")
            ),
            (
                Some(&build_string_value(&long_text)),
                Some(&Value::IntValue(7))
            )
        );
        let Some(Value::StringValue(messages)) = sent_span.get_attribute(MESSAGES_KEY) else {
            panic!("expected a string in gen_ai.input.messages")
        };
        let messages: serde_json::Value = serde_json::from_str(messages).unwrap();
        assert_eq!(
            messages[0]["parts"].as_array().unwrap().last().unwrap()["content"],
            PROMPT_TEXT
        );
        assert_eq!(
            sent_span.get_attribute("wholetrace.trimmed"),
            Some(&Value::BoolValue(true))
        );
    }
}

#[test]
fn long_text_keeps_prefix_and_suffix() {
    for padding in ["word ", "\"é\"\n", "\u{1}📦"] {
        let document = format!(
            "Read this. {} {PROMPT_TEXT}",
            padding.repeat(MAX_REQUEST_BYTES)
        );
        let messages = json!([{"role": "user", "content": document}])
            .to_string()
            .replace('📦', "\\ud83d\\udce6");
        let mut fixture = create_fixture(json!({}));
        fixture.export_spans(&[build_root_span(1, 10)
            .with_attribute("gen_ai.input.messages", build_string_value(&messages))]);
        fixture.advance_time(20);
        let Some(Value::StringValue(input)) =
            fixture.ingest.get_root(1).get_attribute("input.value")
        else {
            panic!("expected a string in input.value")
        };
        assert!(
            input.starts_with("Read this.")
                && input.ends_with(PROMPT_TEXT)
                && input.contains(" bytes removed]")
        );
        assert!(
            input.len() > MAX_REQUEST_BYTES / 40,
            "only {} bytes remain after trimming",
            input.len()
        );
    }
}

#[test]
fn trimmed_span_keeps_token_counts() {
    let create_call = || {
        build_chat_span(1, 11, 10).with_attribute("gen_ai.usage.input_tokens", Value::IntValue(7))
    };
    let numbers = vec![
        AnyValue {
            value: Some(Value::DoubleValue(0.5))
        };
        MAX_REQUEST_BYTES
    ];
    for span in [
        Span {
            name: "n".repeat(2 * MAX_REQUEST_BYTES),
            ..create_call()
        },
        Span {
            events: vec![
                Event {
                    name: "event".into(),
                    ..Event::default()
                };
                MAX_REQUEST_BYTES
            ],
            ..create_call()
        },
        (0..MAX_REQUEST_BYTES / 10).fold(create_call(), |span, index| {
            span.with_attribute(
                &format!("gen_ai.prompt.{index}.role"),
                build_string_value("user"),
            )
        }),
        create_call().with_attribute(
            "embedding",
            Value::ArrayValue(ArrayValue { values: numbers }),
        ),
    ] {
        let mut fixture = create_fixture(json!({}));
        fixture.export_spans(&[span, build_root_span(1, 10)]);
        fixture.advance_time(20);
        assert_eq!(
            fixture
                .ingest
                .get_span(1, 11)
                .get_attribute("gen_ai.usage.input_tokens"),
            Some(&Value::IntValue(7))
        );
    }
}

#[test]
fn oversized_resource_drops_only_its_span() {
    let mut oversized_request = build_request(&[build_chat_span(1, 11, 10)]);
    oversized_request.resource_spans[0]
        .resource
        .as_mut()
        .unwrap()
        .attributes
        .push(build_attribute(
            "k",
            build_string_value(&"x".repeat(MAX_REQUEST_BYTES)),
        ));
    let decoded_export = wholetrace::otlp::decode_export(
        wholetrace::otlp::Encoding::Protobuf,
        oversized_request.encode_to_vec(),
        usize::MAX,
    );
    let mut fixture = create_fixture(json!({}));
    fixture.post_batch(decoded_export.unwrap().batch).unwrap();
    fixture.export_spans(&[build_chat_span(1, 12, 10), build_root_span(1, 10)]);
    fixture.advance_time(20);
    assert_eq!(
        (
            fixture.ingest.list_all_span_ids(),
            fixture.get_counter(Counter::SpansDroppedTooLarge)
        ),
        (vec![10, 12], 1)
    );
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 64,
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn trimming_terminates_with_valid_span(
        fragments in prop::collection::vec((r#"[a-cQ\\u"/é📦 \n]{1,9}"#, 1..2000usize), 1..6)
    ) {
        let value: String = fragments
            .iter()
            .map(|(fragment, count)| fragment.repeat(*count))
            .collect();
        let mut bytes = build_chat_span(1, 11, 10)
            .with_attribute("a", build_string_value(&value))
            .with_attribute("b", build_string_value(&fragments[0].0.repeat(900)))
            .encode_to_vec();
        while let Some(trimmed) = trim_span(&bytes, 20_000) {
            assert!(trimmed.len() < bytes.len());
            assert_eq!(
                Span::decode(trimmed.as_slice())
                    .unwrap()
                    .get_attribute("nylorun.turn.id"),
                Some(&build_string_value("10"))
            );
            bytes = trimmed;
        }
        assert!(bytes.len() < 3000, "{} bytes remain after trimming", bytes.len());
    }
}
