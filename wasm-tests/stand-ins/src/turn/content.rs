//! Messages, arguments and results as span attributes.

use serde_json::{Value, json};

use crate::otlp::{Span, build_attributes};

/// How messages, arguments and results are exported.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ContentFormat {
    Off,
    /// Nested array and kvlist values, from newer Runtimes.
    Structured,
    /// JSON text, from older ones.
    Text,
    /// JSON text whose last few characters were truncated by a length limit.
    TruncatedText,
}

pub(super) fn build_messages(role: &str, text: &str) -> Value {
    json!([{"role": role, "parts": [{"type": "text", "content": text}]}])
}

pub(super) fn add_content(span: &mut Span, content: ContentFormat, key: &str, value: Value) {
    let value = match content {
        ContentFormat::Off => return,
        ContentFormat::Structured => value,
        ContentFormat::Text => json!(encode_json(&value)),
        ContentFormat::TruncatedText => {
            let text = encode_json(&value);
            json!(text[..text.floor_char_boundary(text.len() - 10)])
        }
    };
    span.attributes
        .extend(build_attributes(json!({key: value})));
}

/// JSON text in the Runtime's key order, where a message ends with its text.
fn encode_json(value: &Value) -> String {
    match value.pointer("/0/parts/0/content") {
        Some(text) => format!(
            r#"[{{"role":{},"parts":[{{"type":"text","content":{text}}}]}}]"#,
            value[0]["role"]
        ),
        None => value.to_string(),
    }
}
