//! Makes a span's text safe and short enough for a terminal.

use wholetrace::redaction::MARKER;

/// The longest value that is shown without truncation, in bytes.
const MAX_VALUE_SIZE: usize = 160;
/// How many bytes are shown on each side of a marker in a longer value.
const CONTEXT_SIZE: usize = 32;

/// Escapes backslashes and all that is not printable, such as control characters and bidirectional
/// overrides.
pub fn escape_text(text: &str) -> String {
    if text
        .bytes()
        .all(|byte| matches!(byte, b' '..=b'~') && byte != b'\\')
    {
        return text.into();
    }
    // Quotes need no escape here.
    text.escape_debug()
        .to_string()
        .replace("\\\"", "\"")
        .replace("\\'", "'")
}

/// Escapes the control characters that JSON allows in a string: DEL, and U+0080 to U+009F.
pub fn escape_json(json: &str) -> String {
    let mut escaped = String::with_capacity(json.len());
    let mut start = 0;
    for (index, control) in json.match_indices(char::is_control) {
        escaped.push_str(&json[start..index]);
        escaped.extend(
            control
                .chars()
                .map(|character| format!("\\u{:04x}", u32::from(character))),
        );
        start = index + control.len();
    }
    escaped + &json[start..]
}

/// The start of `value`, with an ellipsis if there is more.
pub fn truncate_value(value: &str) -> String {
    let end = value.floor_char_boundary(MAX_VALUE_SIZE);
    [&value[..end], if end < value.len() { "…" } else { "" }].concat()
}

/// Every marker in `value` with the text around it, and an ellipsis for each gap.
pub fn excerpt_markers(value: &str) -> String {
    if value.len() <= MAX_VALUE_SIZE || !value.contains(MARKER) {
        return truncate_value(value);
    }
    let mut excerpt = String::new();
    let mut end = 0;
    for (index, _) in value.match_indices(MARKER) {
        let start = value
            .floor_char_boundary(index.saturating_sub(CONTEXT_SIZE))
            .max(end);
        if start > end {
            excerpt.push('…');
        }
        end = value.ceil_char_boundary(index + MARKER.len() + CONTEXT_SIZE);
        excerpt.push_str(&value[start..end]);
    }
    if end < value.len() {
        excerpt.push('…');
    }
    excerpt
}
