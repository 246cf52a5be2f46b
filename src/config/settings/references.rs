//! References to variables, such as `${env:NAME}`. Nothing expands one, so it would be compared as
//! text and never match.

use super::document::{ConfigNode, PATTERNS_PATH};
use crate::config::error::ConfigError;

const EXPECTED_LITERAL_MESSAGE: &str =
    "the value itself (wholetrace expands no variable or template)";

/// The delimiters of shells, the Collector, Kubernetes and template engines.
const REFERENCE_DELIMITERS: [(&str, &str); 5] = [
    ("${", "}"),
    ("$(", ")"),
    ("{{", "}}"),
    ("<%", "%>"),
    ("#{", "}"),
];

/// Fails on the first key or string under `config_node` that has a reference.
pub fn check_references(config_node: &ConfigNode<'_>) -> Result<(), ConfigError> {
    // Inside a regular expression, `$`, `{` and `(` are operators, so only a whole-value reference
    // is refused there.
    let is_pattern = config_node.path.starts_with(PATTERNS_PATH);
    if let Some(text) = config_node.value.as_str() {
        config_node.require_valid_value(
            !is_reference(text) && (is_pattern || !contains_reference(text)),
            EXPECTED_LITERAL_MESSAGE,
        )?;
    }
    for item in config_node.list_items() {
        check_references(&item)?;
    }
    for (key, member) in config_node.list_members() {
        member.require_condition(
            is_pattern || !contains_reference(key),
            "expected the key itself (wholetrace expands no variable or template)",
        )?;
        check_references(&member)?;
    }
    Ok(())
}

/// Whether all of `text` is one reference.
fn is_reference(text: &str) -> bool {
    let text = text.trim();
    let is_enclosed =
        |(prefix, suffix): (&str, &str)| text.strip_circumfix(prefix, suffix).is_some();
    let is_prefixed = |prefix: &str| text.strip_prefix(prefix).is_some_and(is_variable_name);
    REFERENCE_DELIMITERS
        .into_iter()
        .chain([("%", "%"), ("{env:", "}")])
        .any(is_enclosed)
        || ["$", "$env:", "env:"].into_iter().any(is_prefixed)
}

fn contains_reference(text: &str) -> bool {
    let is_enclosed = |(prefix, suffix): (&str, &str)| {
        text.split_once(prefix)
            .is_some_and(|(_, remaining_text)| remaining_text.contains(suffix))
    };
    let has_shell_variable = text.split('$').skip(1).any(|remaining_text| {
        remaining_text
            .bytes()
            .take_while(u8::is_ascii_uppercase)
            .count()
            > 1
    });
    // Two hexadecimal digits after a `%` are a URL's encoding of a byte.
    let is_windows_variable = |name: &str| {
        is_variable_name(name) && !name.bytes().take(2).all(|byte| byte.is_ascii_hexdigit())
    };
    let percent_enclosed_text = text
        .rsplit_once('%')
        .map_or("", |(text_before_last_percent, _)| text_before_last_percent);
    REFERENCE_DELIMITERS.into_iter().any(is_enclosed)
        || has_shell_variable
        || percent_enclosed_text
            .split('%')
            .skip(1)
            .any(is_windows_variable)
}

fn is_variable_name(name: &str) -> bool {
    name.starts_with(|first_character: char| {
        first_character.is_ascii_alphabetic() || first_character == '_'
    }) && name
        .bytes()
        .all(|byte| byte.is_ascii_alphanumeric() || byte == b'_')
}
