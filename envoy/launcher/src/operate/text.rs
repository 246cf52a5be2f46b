//! Formats the proxy's responses for a terminal.

use std::io::Write;

use serde_json::Value;
use wholetrace::config::{Duration, Size};
use wholetrace::time::SECOND;

use crate::proxy::replace_control_characters;

/// Ignores write errors, such as the broken pipe after `| head`.
pub fn print_lines(lines: Vec<String>) {
    let _ = lines
        .iter()
        .try_for_each(|line| writeln!(std::io::stdout(), "{line}"));
}

pub fn print_json(response: &Value) {
    print_lines(vec![format!("{response:#}")]);
}

/// Formats a string without quotes or control characters, and any other value as JSON.
pub fn format_value(value: &Value) -> String {
    value
        .as_str()
        .map_or_else(|| value.to_string(), replace_control_characters)
}

pub fn as_items(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

pub fn format_elapsed(seconds: &Value) -> Option<String> {
    Some(format!(
        "{} ago",
        Duration(seconds.as_u64()?.saturating_mul(SECOND))
    ))
}

pub fn to_size(bytes: &Value) -> Size {
    Size(bytes.as_u64().unwrap_or(0))
}

pub fn format_row(label: &str, text: impl AsRef<str>) -> String {
    format!("{label:<15}{}", text.as_ref())
}
