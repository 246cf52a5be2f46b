//! Reads exported spans, and compares them with those that the other tests generate.

use opentelemetry_proto::tonic::common::v1::{AnyValue, KeyValue, any_value};
use serde_json::{Value, json};
use stand_ins::otlp::{Export, Span};
use stand_ins::turn::Turn;

pub fn flatten_export(export: Export) -> Vec<Span> {
    let scopes = export
        .resource_spans
        .into_iter()
        .flat_map(|resource| resource.scope_spans);
    scopes.flat_map(|scope| scope.spans).collect()
}

/// An attribute as JSON, nested values included. Null if it is absent.
pub fn get_attribute(span: &Span, key: &str) -> Value {
    span.attributes
        .iter()
        .find(|pair| pair.key == key)
        .map_or(Value::Null, |pair| to_json(pair.value.as_ref()))
}

fn to_json(value: Option<&AnyValue>) -> Value {
    let to_member = |pair: &KeyValue| (pair.key.clone(), to_json(pair.value.as_ref()));
    match value.and_then(|value| value.value.as_ref()) {
        Some(any_value::Value::StringValue(text)) => json!(text),
        Some(any_value::Value::BoolValue(flag)) => json!(flag),
        Some(any_value::Value::IntValue(number)) => json!(number),
        Some(any_value::Value::DoubleValue(number)) => json!(number),
        Some(any_value::Value::ArrayValue(array)) => array
            .values
            .iter()
            .map(|item| to_json(Some(item)))
            .collect(),
        Some(any_value::Value::KvlistValue(list)) => list.values.iter().map(to_member).collect(),
        _ => Value::Null,
    }
}

/// The first text of `gen_ai.input.messages` or `gen_ai.output.messages`. `direction` is `input` or
/// `output`.
pub fn get_message_text(span: &Span, direction: &str) -> Value {
    get_attribute(span, &format!("gen_ai.{direction}.messages"))[0]["parts"][0]["content"].clone()
}

pub fn get_turn_id(span: &Span) -> String {
    get_attribute(span, "nylorun.turn.id")
        .as_str()
        .unwrap_or_default()
        .into()
}

pub fn get_status_code(span: &Span) -> i32 {
    span.status.as_ref().map_or(0, |status| status.code)
}

pub fn is_turn_root(span: &Span) -> bool {
    !get_attribute(span, "nylorun.turn.status").is_null()
}

/// The first word of each span's name.
pub fn list_names(spans: &[Span]) -> Vec<&str> {
    spans
        .iter()
        .filter_map(|span| span.name.split(' ').next())
        .collect()
}

/// Asserts that `exported_spans` and `generated_turn` have the same tree, kinds and status codes,
/// and that each generated attribute is also exported. This validates the Envoy tests' turns
/// against the Runtime.
pub fn assert_spans_match_turn(exported_spans: &[Span], generated_turn: &Turn) {
    assert_eq!(
        list_names(exported_spans),
        list_names(&generated_turn.spans)
    );
    let find_parent_index = |spans: &[Span], child: &Span| {
        spans
            .iter()
            .position(|span| span.span_id == child.parent_span_id)
    };
    for (actual_span, expected) in exported_spans.iter().zip(&generated_turn.spans) {
        let name = &actual_span.name;
        assert_eq!(
            find_parent_index(exported_spans, actual_span),
            find_parent_index(&generated_turn.spans, expected),
            "{name}"
        );
        assert_eq!(
            (actual_span.kind, get_status_code(actual_span)),
            (expected.kind, get_status_code(expected)),
            "{name}"
        );
        for KeyValue { key, .. } in &expected.attributes {
            // The scripted model has no price.
            let is_exempt = key == "nylorun.usage.cost_usd" && name.starts_with("chat");
            assert!(
                is_exempt || !get_attribute(actual_span, key).is_null(),
                "{name} has no {key}"
            );
        }
        for key in [
            "gen_ai.agent.id",
            "nylorun.agent.path",
            "nylorun.subagent.status",
            "nylorun.turn.status",
        ] {
            assert_eq!(
                get_attribute(actual_span, key).is_null(),
                get_attribute(expected, key).is_null(),
                "{key} of {name}"
            );
        }
    }
}
