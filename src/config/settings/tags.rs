//! The checks of `propagate.tags` and `redact.hide_content_for`, whose keys are the user's own
//! names.

use serde_json::Value;

use super::document::ConfigNode;
use crate::config::error::ConfigError;
use crate::config::sections::{Config, TagSource, TagValues};
use crate::propagation::edge::RESERVED_ATTRIBUTES;

/// Runs before the types are read, since serde's error does not say that a tag's source is an
/// object.
pub fn check_source_types(document: &ConfigNode<'_>) -> Result<(), ConfigError> {
    for (_, source) in document
        .resolve_dotted_path("propagate.tags")
        .list_members()
    {
        source.require_valid_value(
            source.value.is_object(),
            "an object with one key, such as `header`, `property` or `value`",
        )?;
    }
    Ok(())
}

pub fn check_sources(config: &Config, document: &ConfigNode<'_>) -> Result<(), ConfigError> {
    for (name, source) in &config.propagate.tags {
        let tag_node = document
            .resolve_dotted_path("propagate.tags")
            .get_member(name);
        check_tag_name(name, &tag_node)?;
        tag_node.require_condition(
            !RESERVED_ATTRIBUTES.contains(&name.as_str()),
            "expected a name that the edge span does not use itself",
        )?;
        match source {
            TagSource::Header(header) => {
                let is_valid_header_name =
                    http::HeaderName::try_from(header.trim_start_matches(':')).is_ok();
                tag_node
                    .get_member("header")
                    .require_valid_value(is_valid_header_name, "a header name")?;
            }
            TagSource::Property(path_segments) => {
                tag_node.get_member("property").require_valid_value(
                    !path_segments.is_empty(),
                    "a path with at least one segment",
                )?
            }
            TagSource::Value(_) => {}
        }
    }
    Ok(())
}

pub fn check_hidden_tags(config: &Config, document: &ConfigNode<'_>) -> Result<(), ConfigError> {
    let redact_json = serde_json::to_value(&config.redact).unwrap_or(Value::Null);
    for (name, tag_node) in document
        .resolve_dotted_path("redact.hide_content_for")
        .list_members()
    {
        check_tag_name(name, &tag_node)?;
        tag_node.require_condition(
            redact_json.get(name).is_none(),
            "expected a tag's name, got a key of `redact`; check its indentation",
        )?;
        if let Some(intended_tag) = find_intended_tag(config, name) {
            return Err(tag_node.create_error(&format!(
                "expected the name that propagate.tags has, `{intended_tag}`"
            )));
        }
        for item in tag_node.list_items() {
            check_hidden_value(&item)?;
        }
    }
    Ok(())
}

fn check_tag_name(name: &str, tag_node: &ConfigNode<'_>) -> Result<(), ConfigError> {
    let is_valid = !name.is_empty() && name.trim() == name && !name.contains(is_invisible);
    tag_node.require_condition(is_valid, "expected a tag's name, with no space around it")
}

/// The tag of `propagate.tags` that `name` misspells, or whose header it names. A tag can also come
/// from a caller's span, so a name that resembles none of them is valid.
fn find_intended_tag<'a>(config: &'a Config, name: &str) -> Option<&'a str> {
    if config.propagate.tags.contains_key(name) {
        return None;
    }
    let mut unlisted_tags = config
        .propagate
        .tags
        .iter()
        .filter(|(tag, _)| !config.redact.hide_content_for.contains_key(*tag));
    unlisted_tags
        .find(|(tag, source)| {
            let is_header =
                matches!(source, TagSource::Header(header) if header.eq_ignore_ascii_case(name));
            is_header || Config::count_typos(name, tag).is_some()
        })
        .map(|(tag, _)| tag.as_str())
}

fn check_hidden_value(item: &ConfigNode<'_>) -> Result<(), ConfigError> {
    let value = item.value.as_str().unwrap_or_default().trim();
    item.require_valid_value(!value.is_empty(), "a value of the tag")?;
    item.require_valid_value(
        !value.contains(is_invisible),
        "a value with no invisible character",
    )?;
    let is_regex = value.starts_with('^')
        || value.starts_with('/') && value.trim_end_matches('i').ends_with('/');
    item.require_valid_value(
        !value.contains('*') && !is_regex,
        "a whole value (wildcards and patterns are not supported)",
    )?;
    let is_enclosed = value.starts_with(['"', '\'', '`', '“', '”', '„', '‘', '’', '«', '[', '{']);
    item.require_valid_value(
        !is_enclosed,
        "a value with no quotes or brackets of its own",
    )
}

/// Space and newlines are not counted, since [`add_value_parts`] removes them.
fn is_invisible(character: char) -> bool {
    matches!(
        character,
        '\u{ad}' | '\u{200b}' | '\u{200e}' | '\u{200f}' | '\u{2060}' | '\u{feff}' | '\u{fffd}'
    ) || character.is_control() && !character.is_whitespace()
}

/// Also lists each part of a value such as `"acme, globex"`, trimmed. The value may be a list or
/// one name, such as `"Acme, Inc."`, and this hides the content for either.
pub fn add_value_parts(hide_content_for: &mut TagValues) {
    for values in hide_content_for.values_mut() {
        let mut parts: Vec<_> = values
            .iter()
            .flat_map(|value| iter_value_parts(value))
            .map(String::from)
            .collect();
        parts.dedup();
        values.append(&mut parts);
    }
}

/// Yields each trimmed item of `value`, then the trimmed `value`, except any that equals `value`.
fn iter_value_parts(value: &str) -> impl Iterator<Item = &str> {
    value
        .split([',', ';', '\n', '\t'])
        .chain([value])
        .map(str::trim)
        .filter(move |part| !part.is_empty() && *part != value)
}
