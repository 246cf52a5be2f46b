//! The allow-list of `content: hide` and `hide_content_for`.

use opentelemetry_proto::tonic::common::v1::{
    AnyValue, ArrayValue, InstrumentationScope, KeyValue, KeyValueList,
};
use opentelemetry_proto::tonic::trace::v1::Status;
use opentelemetry_proto::tonic::trace::v1::span::{Event, Link};
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use prost::Message;
use serde_json::{Value as Json, json};
use wholetrace::config::Settings;
use wholetrace::metrics::MetricBuffer;
use wholetrace::otlp::{self, Encoding, wire};
use wholetrace::redaction::{MARKER, redact_batch};

use super::{collect_pushed_bytes, contains_text, redact_and_post_batch};
use crate::fixture::*;
use crate::spans::*;

/// Has the syntax of an identifier, so only its attribute key determines whether it is hidden.
const CANARY: &str = "zq7canary";

fn hide_span(span: Span, mut rules: Json) -> Span {
    rules["content"] = "hide".into();
    let hidden_batch = redact_batch(
        build_batch(&[span]),
        &build_settings(json!({"redact": rules})),
        &mut MetricBuffer::default(),
    );
    Span::decode(hidden_batch.as_view().iter_spans().next().unwrap().3).unwrap()
}

fn hide_value(key: &str, value: Value, rules: Json) -> Value {
    hide_span(build_span(1, 1, 0).with_attribute(key, value), rules)
        .get_attribute(key)
        .unwrap()
        .clone()
}

fn make_array(items: Vec<Value>) -> Value {
    Value::ArrayValue(ArrayValue {
        values: items
            .into_iter()
            .map(|item| AnyValue { value: Some(item) })
            .collect(),
    })
}

fn make_map(values: Vec<KeyValue>) -> Value {
    Value::KvlistValue(KeyValueList { values })
}

/// Includes keys that differ from an allowed key only at one end.
fn any_private_key() -> impl Strategy<Value = String> {
    let allowed_keys = vec![
        "gen_ai.request.model",
        "user.id",
        "nylorun.turn.id",
        "error.type",
        "order.state",
        "plan",
    ];
    prop_oneof![
        r"(gen_ai\.|gen_ai\.usage\.|nylorun\.|glassray\.|llm\.|shop)?[a-z_]{1,8}\.[a-z0-9_.]{0,8}[xyz]q",
        r"\PC{0,12}[xyz]q",
        (prop::sample::select(allowed_keys.clone()), r"\.?[xq0]")
            .prop_map(|(key, suffix)| format!("{key}{suffix}")),
        (r"[xq]\.?", prop::sample::select(allowed_keys))
            .prop_map(|(prefix, key)| format!("{prefix}{key}")),
        Just("gen_ai.input.messages".into()),
        Just("gen_ai.tool.call.result".into()),
        Just("error.message".into()),
    ]
}

/// Each string, byte string and map key in it is the canary or is under a key that is allowed at
/// the top level.
fn any_canary_value() -> impl Strategy<Value = Value> {
    let leaf = prop_oneof![
        Just(build_string_value(CANARY)),
        Just(Value::BytesValue(CANARY.into())),
        Just(build_string_value(
            &json!([{"role": "user", "content": CANARY}]).to_string()
        )),
        Just(build_string_value(&format!("{MARKER}{CANARY}"))),
    ];
    leaf.prop_recursive(3, 8, 3, |inner| {
        let member = (
            prop::sample::select(vec![CANARY, "user.id", "order.state"]),
            inner.clone(),
        );
        prop_oneof![
            prop::collection::vec(inner, 1..3).prop_map(make_array),
            prop::collection::vec(
                member.prop_map(|(key, value)| build_attribute(key, value)),
                1..3
            )
            .prop_map(make_map),
        ]
    })
}

fn any_canary_attributes() -> impl Strategy<Value = Vec<KeyValue>> {
    let pair = prop_oneof![
        6 => (any_private_key(), any_canary_value()).prop_map(
            |(key, value)| build_attribute(&key, value)
        ),
        1 => any_canary_value().prop_map(
            |value| build_attribute("model", make_map(vec![build_attribute("a", value)]))
        ),
        1 => Just(build_attribute(&format!("tell {CANARY}"), Value::IntValue(1))),
    ];
    prop::collection::vec(pair, 1..4)
}

/// A caller and a failed turn, with the canary in each free-text field and in each of five lists of
/// attributes.
fn make_canary_request(
    [
        span_attributes,
        event_attributes,
        link_attributes,
        resource_attributes,
        scope_attributes,
    ]: [Vec<KeyValue>; 5],
) -> Request {
    let sentence = format!("Please tell {CANARY} about it");
    let spans = [
        build_span(1, 1, 0),
        build_chat_span(1, 11, 10),
        build_turn_span(1, 12, 10, "execute_tool"),
        build_root_span(1, 10),
    ]
    .map(|span| Span {
        name: sentence.clone(),
        trace_state: format!("vendor={CANARY}"),
        status: Some(Status {
            code: 2,
            message: CANARY.into(),
        }),
        attributes: [span.attributes.clone(), span_attributes.clone()].concat(),
        events: vec![Event {
            name: sentence.clone(),
            attributes: event_attributes.clone(),
            ..Event::default()
        }],
        links: vec![Link {
            trace_id: vec![1; 16],
            span_id: vec![1; 8],
            trace_state: format!("vendor={CANARY}"),
            attributes: link_attributes.clone(),
            ..Link::default()
        }],
        ..span
    });
    let mut request = build_request(&spans);
    let group = &mut request.resource_spans[0];
    group.schema_url = format!("https://example.org/?q={CANARY}");
    group
        .resource
        .as_mut()
        .unwrap()
        .attributes
        .extend(resource_attributes);
    group.scope_spans[0].scope = Some(InstrumentationScope {
        name: sentence.clone(),
        version: sentence,
        attributes: scope_attributes,
        ..InstrumentationScope::default()
    });
    request
}

#[test]
fn canary_leaks_from_no_span_field() {
    let config = Config {
        rng_seed: RngSeed::Fixed(1),
        cases: 300,
        failure_persistence: None,
        ..Config::default()
    };
    proptest!(config, |(attributes in prop::array::uniform5(any_canary_attributes()))| {
        let body = make_canary_request(attributes).encode_to_vec();
        for (mut rules, is_hidden) in [
            (json!({"content": "hide"}), true),
            (json!({"hide_content_for": {"glassray.customer": ["acme"]}}), true),
            (json!({}), false),
        ] {
            rules["allow_attributes"] = json!(["order.state", "shop.*"]);
            let mut fixture = Fixture::new(json!({
                "redact": rules,
                "propagate": {"tags": {"plan": {"value": "gold"}}},
            }));
            fixture.post_batch(build_edge_batch(1, 2)).unwrap();
            redact_and_post_batch(
                &mut fixture,
                otlp::decode_export(Encoding::Protobuf, &body[..], usize::MAX)
                    .unwrap()
                    .batch,
            );
            let sent_bytes = collect_pushed_bytes(&mut fixture);
            prop_assert_eq!(fixture.ingest.list_span_ids(1), [1, 2, 10, 11, 12]);
            prop_assert_eq!(
                contains_text(&sent_bytes, CANARY),
                !is_hidden,
                "{}",
                String::from_utf8_lossy(&sent_bytes),
            );
        }
    });
}

#[test]
fn unknown_and_repeated_fields_are_hidden() {
    let encode_field = |number, payload: &[u8]| {
        let mut buffer = Vec::new();
        wire::put_bytes(&mut buffer, number, payload);
        buffer
    };
    let unknown_field = encode_field(99, CANARY.as_bytes());
    let encode_attribute = |key: &str, value_fields: &[u8]| {
        encode_field(
            9,
            &[&encode_field(1, key.as_bytes()), value_fields].concat(),
        )
    };
    let canary = encode_field(1, CANARY.as_bytes());
    for extra_field in [
        unknown_field.clone(),
        encode_field(11, &unknown_field),
        encode_field(15, &unknown_field),
        encode_attribute("user.id", &unknown_field),
        encode_attribute("user.id", &encode_field(2, &unknown_field)),
        encode_attribute(
            "user.id",
            &encode_field(2, &encode_field(5, &unknown_field)),
        ),
        encode_attribute("nylorun.turn.id", &unknown_field),
        encode_attribute(
            "note",
            &encode_field(
                2,
                &[&canary[..], &encode_field(1, MARKER.as_bytes())].concat(),
            ),
        ),
        encode_attribute(
            "note",
            &encode_field(2, &[&canary[..], &encode_field(1, b"")].concat()),
        ),
        encode_attribute(
            "note",
            &encode_field(2, &[&canary[..], &[3 << 3, 1]].concat()),
        ),
        encode_attribute(
            "note",
            &[encode_field(2, &canary), encode_field(2, &[3 << 3, 1])].concat(),
        ),
    ] {
        let span = [build_span(1, 1, 0).encode_to_vec(), extra_field.clone()].concat();
        let scope = [
            encode_field(1, &unknown_field),
            encode_field(2, &span),
            unknown_field.clone(),
        ]
        .concat();
        let body = encode_field(
            1,
            &[
                encode_field(1, &unknown_field),
                encode_field(2, &scope),
                unknown_field.clone(),
            ]
            .concat(),
        );
        let decoded_export = otlp::decode_export(Encoding::Protobuf, body, usize::MAX)
            .unwrap()
            .batch;
        assert!(contains_text(
            decoded_export.as_view().iter_spans().next().unwrap().3,
            CANARY
        ));
        let hidden_batch = redact_batch(
            decoded_export,
            &build_settings(json!({"redact": {"content": "hide"}})),
            &mut MetricBuffer::default(),
        );
        assert!(
            !contains_text(hidden_batch.as_view().0, CANARY),
            "{extra_field:?}"
        );
    }
}

#[test]
fn each_convention_loses_content_and_keeps_metadata() {
    let content = "gen_ai.input.messages gen_ai.output.messages gen_ai.system_instructions \
                   gen_ai.tool.call.arguments gen_ai.tool.call.result gen_ai.prompt \
                   gen_ai.prompt.0.content gen_ai.completion.0.tool_calls.1.arguments input.value \
                   output.value llm.input_messages.0.message.content \
                   llm.prompt_template.variables.name retrieval.documents.3.document.content \
                   embedding.embeddings.0.embedding.text traceloop.entity.input ai.prompt \
                   ai.prompt.messages ai.response.text ai.response.toolCalls ai.toolCall.args \
                   ai.toolCall.result exception.message exception.stacktrace content url.full \
                   db.query.text nylorun.policy.reason gen_ai.prompt.x.role gen_ai.prompt..role \
                   gen_ai.usage.input_tokens glassray.note";
    let metadata = "gen_ai.request.model gen_ai.tool.name gen_ai.prompt.0.role \
                    gen_ai.completion.12.finish_reason gen_ai.output.type input.mime_type \
                    llm.model_name ai.toolCall.name ai.response.finishReason error.type role \
                    nylorun.subagent.status nylorun.agent.path nylorun.turn.status \
                    gen_ai.agent.name gen_ai.agent.id glassray.customer glassray.agent \
                    glassray.flow user.id session.id http.route component service.name";
    for (keys, expected) in [(content, MARKER), (metadata, "some words")] {
        for key in keys.split(' ') {
            assert_eq!(
                hide_value(key, build_string_value("some words"), json!({})),
                build_string_value(expected),
                "{key}"
            );
        }
    }
}

#[test]
fn top_level_numbers_and_booleans_are_kept() {
    let number = Value::IntValue(42);
    for (key, value, is_kept) in [
        ("llm.token_count.prompt", number.clone(), true),
        ("cache_hit", Value::BoolValue(true), true),
        ("gen_ai.usage.input_tokens", build_string_value("300"), true),
        (
            "gen_ai.response.finish_reasons",
            make_array(vec![build_string_value("stop")]),
            true,
        ),
        (
            "embedding.vector",
            make_array(vec![Value::DoubleValue(0.5)]),
            false,
        ),
        (
            "order",
            make_map(vec![build_attribute("total", number.clone())]),
            false,
        ),
        ("gen_ai.tool.call.result", number.clone(), false),
        ("gen_ai.tool.call.arguments.amount", number, false),
    ] {
        let expected = if is_kept {
            value.clone()
        } else {
            build_string_value(MARKER)
        };
        assert_eq!(hide_value(key, value, json!({})), expected, "{key}");
    }
}

#[test]
fn only_identifier_like_span_names_are_kept() {
    let long_word = "a".repeat(129);
    for (name, expected) in [
        ("POST /v1/sessions/{sessionId}/commands", None),
        ("running 2 tools", None),
        ("invoke_agent Équipe support (Paris, France)", None),
        ("Where is my order", Some(MARKER)),
        ("我的订单在哪里", Some(MARKER)),
        ("GET /search?q=shoes", Some(MARKER)),
        ("notify zoe@example.org", Some(MARKER)),
        (&long_word, Some(MARKER)),
        ("chat about a private matter", Some("chat")),
        ("note is not an agent", Some(MARKER)),
    ] {
        let span = Span {
            name: name.into(),
            ..build_span(1, 1, 0)
        }
        .with_attribute(
            "gen_ai.agent.name",
            build_string_value("Équipe support (Paris, France)"),
        )
        .with_attribute("note", build_string_value("note is not an agent"));
        assert_eq!(hide_span(span, json!({})).name, expected.unwrap_or(name));
    }
}

#[test]
fn allow_attributes_takes_keys_and_prefixes() {
    let rules = json!({"allow_attributes": ["order.state", "shop.*"]});
    let nested_map = make_map(vec![build_attribute("city", build_string_value("Oslo"))]);
    for (key, is_kept) in [
        ("order.state", true),
        ("shop.address.home", true),
        ("order.state.note", false),
        ("Order.State", false),
        ("shop", false),
        ("shopper.name", false),
    ] {
        let expected = if is_kept {
            nested_map.clone()
        } else {
            build_string_value(MARKER)
        };
        assert_eq!(
            hide_value(key, nested_map.clone(), rules.clone()),
            expected,
            "{key}"
        );
    }
    assert_eq!(
        hide_value("shop.password", build_string_value("swordfish"), rules),
        build_string_value(MARKER)
    );
}

#[test]
fn allow_attributes_refuses_other_syntax() {
    for entry in [
        "", "*", ".*", "shop*", "shop.", "shop..*", "*.id", "a.*.b", "a, b", "^a$", "${KEY}",
        "gen_ai.*",
    ] {
        let config = json!({
            "assemblers": {"cluster": "a"},
            "redact": {"allow_attributes": ["valid", entry]},
        });
        let error = Settings::from_bytes(config.to_string().as_bytes(), |_| None)
            .err()
            .expect(entry);
        assert!(
            error.path == "redact.allow_attributes[1]" && error.message.contains(entry),
            "{error}"
        );
    }
}

#[test]
fn tags_from_another_proxy_stay() {
    let mut fixture = Fixture::new(json!({"redact": {"content": "hide"}}));
    let mut edge_request =
        build_request(&[build_span(1, 2, 0).with_attribute("plan", build_string_value("gold"))]);
    edge_request.resource_spans[0].scope_spans[0].scope = Some(InstrumentationScope {
        name: "wholetrace".into(),
        ..InstrumentationScope::default()
    });
    fixture
        .post_batch(
            otlp::decode_export(Encoding::Protobuf, edge_request.encode_to_vec(), usize::MAX)
                .unwrap()
                .batch,
        )
        .unwrap();
    fixture.export_spans(&[build_root_span(1, 10)]);
    fixture.advance_time(10);
    assert_eq!(
        fixture.ingest.get_root(1).get_attribute("plan"),
        Some(&build_string_value("gold"))
    );
}

#[test]
fn hidden_turn_still_counts_as_having_content() {
    let mut fixture = Fixture::new(json!({"redact": {"content": "hide"}}));
    fixture.export_spans(&[
        build_root_span(1, 10).with_attribute("gen_ai.input.messages", build_string_value("words")),
        build_root_span(2, 20)
            .with_attribute("gen_ai.output.messages", build_string_value("words")),
        build_root_span(3, 30).with_attribute("nylorun.policy.reason", build_string_value("words")),
    ]);
    let status = fixture.get_status().to_string();
    assert!(
        status.contains(r#""turns_with_content":2"#)
            && status.contains(r#""turns_without_content":1"#),
        "{status}"
    );
}

#[test]
fn hide_content_for_matches_alternate_spellings() {
    for (value, is_hidden) in [
        (build_string_value("ACME"), true),
        (build_string_value(" 'Acme' "), true),
        (build_string_value("STRASSE GMBH"), true),
        (build_string_value("stra%C3%9Fe%20gmbh"), true),
        (build_string_value("other,Foo, Inc.,other"), true),
        (build_string_value("M\u{fffd}ller"), true),
        (
            make_array(vec![
                build_string_value("other"),
                build_string_value("Acme"),
            ]),
            true,
        ),
        (build_string_value(&",".repeat(5000)), true),
        // A listed value that contains a comma also matches each of its parts.
        (build_string_value("Foo"), true),
        (build_string_value("acme-2"), false),
        (build_string_value("Foo Inc"), false),
    ] {
        let mut fixture = Fixture::new(
            json!({"redact": {"hide_content_for": {"org": ["acme", "Straße GmbH", "Foo, Inc."]}}}),
        );
        fixture.export_spans(&[build_root_span(1, 10)
            .with_attribute("org", value.clone())
            .with_attribute("note", build_string_value(CANARY))]);
        assert_eq!(
            contains_text(&collect_pushed_bytes(&mut fixture), CANARY),
            !is_hidden,
            "{value:?}"
        );
    }
}
