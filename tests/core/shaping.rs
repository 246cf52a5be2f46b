//! Edge cases of the rules in `docs/changes-to-spans.md`.

use opentelemetry_proto::tonic::trace::v1::Status;
use serde_json::json;
use wholetrace::glassray::{Document, Member};
use wholetrace::redaction::MARKER;

use crate::fixture::*;
use crate::spans::*;

fn export_and_deliver_spans(spans: &[Span]) -> Fixture {
    let mut fixture = Fixture::new(json!({}));
    fixture.export_spans(spans);
    fixture.advance_time(1000);
    fixture
}

fn find_sent_span(fixture: &Fixture, id: u64) -> &Span {
    fixture
        .ingest
        .traces
        .values()
        .flatten()
        .find(|span| span.id() == id)
        .unwrap()
}

fn get_shaped_input(messages: &str) -> Option<Value> {
    export_and_deliver_spans(&[build_root_span(1, 10)
        .with_attribute("gen_ai.input.messages", build_string_value(messages))])
    .ingest
    .get_root(1)
    .get_attribute("input.value")
    .cloned()
}

#[test]
fn truncated_messages_yield_text_prefix() {
    let full_json = r#"[{"role":"user","parts":[{"type":"text","content":"a \"b\", [c] \ud83d\udce6 d"}]},{"role":"user"}]"#;
    let expected_text = "a \"b\", [c] 📦 d";
    let mut longest_length = 0;
    for prefix_length in full_json.find("a \\").unwrap() + 1..=full_json.len() {
        let Some(Value::StringValue(actual_input)) = get_shaped_input(&full_json[..prefix_length])
        else {
            panic!("no input text at prefix_length={prefix_length}")
        };
        assert!(
            expected_text.starts_with(&actual_input) && actual_input.len() >= longest_length,
            "unexpected text {actual_input:?} from prefix {:?}",
            &full_json[..prefix_length]
        );
        longest_length = actual_input.len();
    }
    assert_eq!(longest_length, expected_text.len());
}

#[test]
fn only_user_text_is_extracted() {
    let parts = r#"[{"type":"reasoning","content":"hm"},{"type":"text","content":"one"},{"type":"text","content":"two"}]"#;
    let messages =
        format!(r#"[{{"role":"system","content":"rules"}},{{"role":"user","parts":{parts}}}]"#);
    assert_eq!(
        get_shaped_input(&messages),
        Some(build_string_value("one\ntwo"))
    );
    for verbatim_input in [
        "just words",
        "[sic] words",
        r#"[{"role":"user","parts":[{"type":"uri","uri":"a.png"}]}]"#,
    ] {
        assert_eq!(
            get_shaped_input(verbatim_input),
            Some(build_string_value(verbatim_input))
        );
    }
    assert_eq!(get_shaped_input("[]"), None);
}

#[test]
fn sender_attributes_are_kept_without_duplicates() {
    let sender_span = build_chat_span(1, 11, 10)
        .with_attribute("gen_ai.request.model", build_string_value("asked"))
        .with_attribute("gen_ai.response.model", build_string_value("answered"))
        .with_attribute("gen_ai.usage.cache_read.input_tokens", Value::IntValue(1))
        .with_attribute("gen_ai.usage.cache_read_input_tokens", Value::IntValue(2))
        .with_attribute("error.message", build_string_value("own"));
    let sender_span = Span {
        status: Some(Status {
            code: 2,
            message: "status".into(),
        }),
        ..sender_span
    };
    let fixture = export_and_deliver_spans(&[sender_span.clone(), build_root_span(1, 10)]);
    let expected_attributes: Vec<_> = sender_span
        .attributes
        .into_iter()
        .filter(|actual_attribute| !actual_attribute.key.contains("cache_read."))
        .collect();
    assert_eq!(find_sent_span(&fixture, 11).attributes, expected_attributes);
}

#[test]
fn other_producers_spans_keep_their_attributes() {
    let model_call = |trace, id, parent| {
        build_span(trace, id, parent)
            .with_attribute("gen_ai.usage.cache_read.input_tokens", Value::IntValue(1))
    };
    let other_spans = [
        model_call(1, 12, 10),
        model_call(2, 20, 0),
        model_call(2, 21, 20),
    ];
    let fixture = export_and_deliver_spans(&[&other_spans[..], &[build_root_span(1, 10)]].concat());
    other_spans
        .iter()
        .for_each(|span| assert_eq!(find_sent_span(&fixture, span.id()), span));
}

/// Returns the spans of one push of `spans`, including synthetic spans, with the single root first.
fn build_push(spans: &[Span]) -> Vec<Span> {
    build_push_with_hiding(spans, &json!({}))
}

fn build_push_with_hiding(spans: &[Span], hidden_tags: &serde_json::Value) -> Vec<Span> {
    let settings = &build_settings(json!({"redact": {"hide_content_for": hidden_tags}}));
    let batch = build_batch(spans);
    let members = batch.as_view().iter_spans();
    let members = members.map(|(resource, scope, key, bytes)| Member {
        id: key.id,
        role: key.role,
        bytes,
        resource,
        scope,
    });
    let (id, members) = (build_trace_id(1), members.collect());
    let document = Document {
        id,
        original_trace_id: None,
        is_partial: false,
        members,
        edge_spans: Vec::new(),
        settings,
        had_cover: false,
        other_spans: None,
    };
    let mut request = Vec::new();
    document.write_to_request(&mut request);
    let mut pushed_spans = decode_spans(&request);
    pushed_spans.sort_by_key(|span| !span.parent_span_id.is_empty());
    assert_eq!(
        pushed_spans
            .iter()
            .filter(|span| span.parent_span_id.is_empty())
            .count(),
        1
    );
    pushed_spans
}

fn set_time_range(span: Span, start: u64, end: u64) -> Span {
    let to_nanos = |millis| (EPOCH + millis) * 1_000_000;
    Span {
        start_time_unix_nano: to_nanos(start),
        end_time_unix_nano: to_nanos(end),
        ..span
    }
}

fn build_server_span(id: u64, parent: u64) -> Span {
    Span {
        kind: 2,
        ..build_span(1, id, parent)
    }
}

fn build_marker(id: u64, name: &str, timestamp: u64) -> Span {
    set_time_range(
        Span {
            name: name.into(),
            ..build_turn_span(1, id, 10, name)
        },
        timestamp,
        timestamp,
    )
}

#[test]
fn turnless_trace_has_single_root() {
    for (spans, expected) in [
        (
            vec![
                build_span(1, 1, 99),
                build_server_span(2, 98),
                build_span(1, 3, 2),
            ],
            2,
        ),
        (
            vec![
                build_server_span(1, 99),
                build_span(1, 2, 0),
                build_span(1, 3, 0),
            ],
            2,
        ),
        (
            vec![
                build_span(1, 1, 2),
                build_span(1, 2, 99),
                build_span(1, 3, 3),
            ],
            2,
        ),
        (vec![build_span(1, 1, 2), build_span(1, 2, 1)], 1),
    ] {
        assert_eq!(build_push(&spans)[0].id(), expected);
    }
}

#[test]
fn caller_covering_90_percent_becomes_root() {
    let turn = set_time_range(build_root_span(1, 10).with_parent(2), 10, 1010);
    let proxy = build_server_span(1, 0).with_attribute("component", build_string_value("proxy"));
    for ancestor in [build_span(1, 3, 10), proxy] {
        for (end, expected) in [(899, 10), (900, 2)] {
            assert_eq!(
                build_push(&[
                    ancestor.clone(),
                    set_time_range(build_server_span(2, 1), 0, end),
                    turn.clone()
                ])[0]
                    .id(),
                expected
            );
        }
    }
}

#[test]
fn orphan_tool_span_is_not_caller() {
    let tool = set_time_range(build_server_span(20, 12), 1000, 9000)
        .with_attribute("user.id", build_string_value("service account"));
    let pushed_spans = build_push(&[set_time_range(build_chat_span(1, 11, 10), 0, 1000), tool]);
    assert_eq!(
        (
            pushed_spans[0].id(),
            pushed_spans[0].get_attribute("user.id")
        ),
        (10, None)
    );
}

#[test]
fn open_turn_gets_provisional_span() {
    let mut spans = vec![
        set_time_range(build_chat_span(1, 11, 10), 0, 100)
            .with_attribute("nylorun.usage.cost_usd", Value::DoubleValue(1.0)),
    ];
    for (next_span, status) in [
        (
            set_time_range(build_chat_span(1, 12, 10), 100, 200),
            "running",
        ),
        (build_marker(13, "turn.paused", 200), "paused"),
        (build_marker(14, "command.approve", 200), "running"),
    ] {
        spans.insert(0, next_span);
        let pushed_spans = build_push(&spans);
        let provisional_span = &pushed_spans[0];
        assert_eq!(
            (
                provisional_span.id(),
                provisional_span.end_time_unix_nano - provisional_span.start_time_unix_nano
            ),
            (10, 200_000_000)
        );
        assert_eq!(
            provisional_span.get_attribute("wholetrace.made"),
            Some(&build_string_value("provisional"))
        );
        assert_eq!(
            (
                provisional_span.get_attribute("nylorun.turn.status"),
                provisional_span.get_attribute("glassray.usage.cost")
            ),
            (Some(&build_string_value(status)), None)
        );
        assert!(pushed_spans[1..].iter().all(|span| span.links.is_empty()));
    }
    spans.push(build_root_span(1, 10));
    assert!(
        build_push(&spans)
            .iter()
            .all(|span| span.get_attribute("wholetrace.made").is_none())
    );
}

#[test]
fn provisional_root_starts_with_its_request() {
    let mut fixture = Fixture::new(json!({}));
    fixture.post_batch(build_edge_batch(1, 2)).unwrap();
    fixture.export_spans(&[set_time_range(build_chat_span(1, 11, 10), 1500, 2000)]);
    fixture.advance_time(1000);
    let root = fixture.ingest.get_root(1);
    assert_eq!(
        [root.start_time_unix_nano, root.end_time_unix_nano],
        [EPOCH, EPOCH + 2000].map(|millis| millis * 1_000_000)
    );
}

#[test]
fn cover_has_stable_id_and_worst_status() {
    let build_turn = |id, start, status| {
        set_time_range(build_root_span(1, id), start, start + 100)
            .with_attribute("nylorun.turn.status", build_string_value(status))
    };
    let mut spans = vec![
        build_turn(20, 500, "completed"),
        build_turn(10, 0, "completed"),
        set_time_range(build_server_span(1, 0), 0, 200),
    ];
    let first_cover = build_push(&spans).remove(0);
    assert_eq!(
        (
            &*first_cover.name,
            first_cover.end_time_unix_nano - first_cover.start_time_unix_nano
        ),
        ("multiple turns", 600_000_000)
    );
    assert_eq!(
        (
            first_cover.get_attribute("wholetrace.made"),
            &first_cover.status
        ),
        (Some(&build_string_value("cover")), &None)
    );
    spans.extend([
        build_turn(30, 700, "cancelled"),
        set_time_range(build_chat_span(1, 41, 40), 900, 950),
    ]);
    let later_push = build_push(&spans);
    assert_eq!(
        (
            later_push[0].id(),
            later_push[0].get_attribute("nylorun.turn.status")
        ),
        (first_cover.id(), Some(&build_string_value("cancelled")))
    );
    assert_eq!(later_push.len(), spans.len() + 2);
}

#[test]
fn content_requires_known_unlisted_tag() {
    let hidden_values = json!({"user.id": ["7"]});
    let turn =
        build_root_span(1, 10).with_attribute("gen_ai.input.messages", build_string_value("words"));
    let add_user_tag = |span: Span, value| span.with_attribute("user.id", value);
    for (other_spans, expected) in [
        (
            vec![add_user_tag(
                build_server_span(1, 0),
                build_string_value("8"),
            )],
            "words",
        ),
        (
            vec![add_user_tag(build_server_span(1, 0), Value::IntValue(7))],
            MARKER,
        ),
        (
            vec![add_user_tag(
                build_server_span(1, 0),
                build_string_value("8,7"),
            )],
            MARKER,
        ),
        (
            vec![add_user_tag(
                build_server_span(1, 0),
                build_string_value(MARKER),
            )],
            MARKER,
        ),
        (
            vec![add_user_tag(
                build_server_span(11, 10),
                build_string_value("8"),
            )],
            MARKER,
        ),
        (
            vec![
                add_user_tag(build_server_span(1, 0), build_string_value("8")),
                add_user_tag(build_server_span(11, 10), build_string_value("7")),
            ],
            MARKER,
        ),
    ] {
        let pushed_spans = build_push_with_hiding(
            &[&other_spans[..], std::slice::from_ref(&turn)].concat(),
            &hidden_values,
        );
        assert_eq!(
            pushed_spans[0].get_attribute("input.value"),
            Some(&build_string_value(expected)),
            "{other_spans:?}"
        );
    }
}

#[test]
fn transport_server_span_is_not_root() {
    let build_named_server_span = |name: &str| Span {
        kind: 2,
        name: name.into(),
        ..build_span(1, 1, 0)
    };
    for (top_span, expected) in [
        (build_named_server_span("POST /chat"), 1),
        (build_named_server_span("POST /v1/a2a/agents/{agentId}"), 10),
        (
            build_named_server_span("ingress")
                .with_attribute("component", build_string_value("proxy")),
            10,
        ),
    ] {
        assert_eq!(
            export_and_deliver_spans(&[top_span, build_root_span(1, 10)])
                .ingest
                .get_root(1)
                .id(),
            expected
        );
    }
}
