//! Extracts the text of GenAI messages, which may be structured values or JSON text.

use serde_json::Value;

use crate::otlp::attribute::{self, AnyValue};
use crate::otlp::json_tokens::{Token, Tokens};
use crate::otlp::schema::MAX_DEPTH;
use crate::otlp::schema::number::{ARRAY, BOOL, DOUBLE, INT, KVLIST, STRING, VALUES};
use crate::otlp::{span, wire};

/// With more values than this, the parsed tree could exceed the VM's memory.
const MAX_VALUE_COUNT: usize = 200_000;
/// Each level of a nested value is up to three messages, and most protobuf readers stop at 100.
const MAX_NESTING_DEPTH: usize = MAX_DEPTH / 4;

/// An attribute that holds messages, and the role whose text is extracted from it.
pub(super) struct MessageAttribute {
    pub key: &'static str,
    message_role: &'static str,
}

pub(super) const INPUT_MESSAGES_ATTRIBUTE: MessageAttribute = MessageAttribute {
    key: "gen_ai.input.messages",
    message_role: "user",
};
pub(super) const OUTPUT_MESSAGES_ATTRIBUTE: MessageAttribute = MessageAttribute {
    key: "gen_ai.output.messages",
    message_role: "assistant",
};

impl MessageAttribute {
    pub fn extract_text(&self, span: &[u8]) -> Option<String> {
        extract_plain_text(
            span::find_span_attribute(span, self.key)?,
            self.message_role,
        )
    }
}

/// Writes `messages` as a structured value if it is JSON text, and otherwise unchanged.
pub(super) fn write_structured_messages(messages: AnyValue<'_>, output: &mut Vec<u8>) {
    let parsed_json = messages
        .as_text()
        .and_then(|text| parse_json(str::from_utf8(text).ok()?));
    match parsed_json
        .filter(|parsed_json| (1..=MAX_NESTING_DEPTH).contains(&measure_depth(parsed_json)))
    {
        Some(parsed_json) => write_value(&parsed_json, output),
        None => output.extend_from_slice(messages.0),
    }
}

fn measure_depth(value: &Value) -> usize {
    match value {
        Value::Array(items) => 1 + items.iter().map(measure_depth).max().unwrap_or(0),
        Value::Object(members) => 1 + members.values().map(measure_depth).max().unwrap_or(0),
        _ => 0,
    }
}

fn write_value(value: &Value, output: &mut Vec<u8>) {
    match value {
        Value::Null => {}
        Value::Bool(flag) => wire::put_field(output, BOOL, wire::Value::Varint((*flag).into())),
        Value::Number(number) => match number.as_i64() {
            Some(integer) => wire::put_field(output, INT, wire::Value::Varint(integer as u64)),
            None => wire::put_field(
                output,
                DOUBLE,
                wire::Value::Fixed64(number.as_f64().unwrap_or_default().to_bits()),
            ),
        },
        Value::String(text) => wire::put_bytes(output, STRING, text.as_bytes()),
        Value::Array(items) => wire::put_nested_field(output, ARRAY, |output| {
            for item in items {
                wire::put_nested_field(output, VALUES, |output| write_value(item, output));
            }
        }),
        Value::Object(members) => wire::put_nested_field(output, KVLIST, |output| {
            for (key, member) in members {
                attribute::put_attribute(output, VALUES, key.as_bytes(), |output| {
                    write_value(member, output)
                });
            }
        }),
    }
}

fn parse_json(json: &str) -> Option<Value> {
    let is_too_large = json.len() > MAX_VALUE_COUNT
        && memchr::memchr3_iter(b'{', b'[', b',', json.as_bytes()).count() > MAX_VALUE_COUNT;
    (!is_too_large).then(|| {
        serde_json::from_str(json)
            .ok()
            .or_else(|| parse_truncated_json(json))
    })?
}

/// Returns the text of the messages with `message_role`, or of all messages if none has that role.
/// If they have no text, as with an image or a structured output, it returns their JSON.
fn extract_plain_text(messages: AnyValue<'_>, message_role: &str) -> Option<String> {
    messages.find_variant()?;
    let json = String::from_utf8(messages.to_text()).ok()?;
    let parsed_json = parse_json(&json);
    let messages = match &parsed_json {
        Some(Value::Array(messages)) => messages.as_slice(),
        other_value => other_value.as_slice(),
    };
    if messages.is_empty() && parsed_json.is_some() {
        return None;
    }
    let has_expected_role =
        |message: &Value| message.get("role").is_some_and(|role| role == message_role);
    let includes_all_roles = !messages.iter().any(has_expected_role);
    let text_parts: Vec<&str> = messages
        .iter()
        .filter(|message| includes_all_roles || has_expected_role(message))
        .flat_map(iter_texts)
        .collect();
    Some(if text_parts.is_empty() {
        json
    } else {
        text_parts.join("\n")
    })
    .filter(|text| !text.is_empty())
}

fn iter_texts(message: &Value) -> impl Iterator<Item = &str> {
    let parts = match message
        .get("parts")
        .or_else(|| message.get("content"))
        .unwrap_or(message)
    {
        Value::Array(parts) => parts.as_slice(),
        part => std::slice::from_ref(part),
    };
    let is_text = |part: &&Value| part.get("type").is_none_or(|kind| kind == "text");
    parts.iter().filter(is_text).filter_map(|part| {
        part.get("content")
            .or(part.get("text"))
            .unwrap_or(part)
            .as_str()
    })
}

/// Parses truncated JSON: up to the truncation if that is inside a string value, and otherwise up
/// to the last complete value.
fn parse_truncated_json(json: &str) -> Option<Value> {
    let mut closing_brackets = Vec::new();
    let mut complete_value_end = 0;
    let mut closing_quote = "";
    for (token, range) in Tokens::new(json.as_bytes()) {
        match (token, json.as_bytes().get(range.start)?) {
            (Token::OpenBracket, b'[') => closing_brackets.push(']'),
            (Token::OpenBracket, _) => closing_brackets.push('}'),
            (Token::CloseBracket, _) => _ = closing_brackets.pop(),
            (Token::Separator, b',') => complete_value_end = range.start,
            (Token::TruncatedText, _) => closing_quote = "\"",
            _ => {}
        }
        if matches!(token, Token::OpenBracket | Token::CloseBracket) {
            complete_value_end = range.end;
        }
    }
    let last_escape_index = json.rfind('\\').unwrap_or(0);
    // No bracket follows `complete_value_end`, so the same closing brackets suit every candidate.
    let closing_brackets: String = closing_brackets.into_iter().rev().collect();
    // A truncation inside the second half of a surrogate pair also invalidates the six bytes of the
    // first half.
    let string_ends = [
        json.len(),
        last_escape_index,
        last_escape_index.saturating_sub(6),
    ];
    // Plain text that starts with a bracket, such as the redaction marker, must not parse as an
    // empty list.
    let has_no_complete_value = json.get(..complete_value_end)?.trim().len() <= 1;
    let candidates = string_ends
        .into_iter()
        .filter(|end_index| *end_index > complete_value_end)
        .map(|end_index| (end_index, closing_quote));
    candidates
        .chain((!has_no_complete_value).then_some((complete_value_end, "")))
        .find_map(|(end_index, quote)| {
            serde_json::from_str(&[json.get(..end_index)?, quote, &closing_brackets].concat()).ok()
        })
}
