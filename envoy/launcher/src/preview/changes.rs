//! Lists the changed values of one span, resource or scope, each with the rules that change it.

use std::collections::BTreeMap;

use wholetrace::config::Settings;
use wholetrace::otlp::batch::BatchEntry;
use wholetrace::otlp::schema::{self, MessageSpec};
use wholetrace::otlp::span::SpanKey;

use super::config::RedactionRule;
use super::diff::{Operation, diff_messages};
use super::matching::{InputSpan, SpanVersion};
use super::pipeline::redact_entries;
use super::terminal::{excerpt_markers, truncate_value};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum SpanComponent {
    Resource,
    Scope,
    Span,
}

impl SpanComponent {
    pub fn select_bytes<'a>(self, version: &SpanVersion<'a>) -> &'a [u8] {
        match self {
            Self::Resource => version.resource,
            Self::Scope => version.scope,
            Self::Span => version.span,
        }
    }

    fn schema(self) -> &'static MessageSpec {
        match self {
            Self::Resource => &schema::RESOURCE_GROUP,
            Self::Scope => &schema::SCOPE_GROUP,
            Self::Span => &schema::SPAN,
        }
    }

    fn redact_bytes(self, key: SpanKey, bytes: &[u8], settings: &Settings) -> Vec<u8> {
        let entry = match self {
            Self::Resource => BatchEntry::Resource(bytes),
            Self::Scope => BatchEntry::Scope(bytes),
            Self::Span => BatchEntry::Span(key, bytes),
        };
        match redact_entries([entry], settings)
            .as_view()
            .iter_entries()
            .next()
        {
            Some(
                BatchEntry::Resource(redacted)
                | BatchEntry::Scope(redacted)
                | BatchEntry::Span(_, redacted),
            ) => redacted.into(),
            None => Vec::new(),
        }
    }
}

pub struct ValueChange {
    /// The settings that redact the value. `None` for shaping.
    pub rule_names: Option<String>,
    pub operation: Operation,
    pub path: String,
    /// An excerpt of the new value. The old one is never shown, since it may be a secret.
    pub value: Option<String>,
}

/// `tag_rule` is given if `redact.hide_content_for` applies to the trace.
pub fn list_changes(
    part: SpanComponent,
    input: &InputSpan<'_>,
    sent: &SpanVersion<'_>,
    rules: &[RedactionRule],
    tag_rule: Option<&RedactionRule>,
) -> Vec<ValueChange> {
    let redact_by = |rule: &RedactionRule, version| {
        part.redact_bytes(
            input.decoded.key,
            part.select_bytes(version),
            &rule.settings,
        )
    };
    let decoded = part.select_bytes(&input.decoded);
    let hidden = tag_rule.map(|rule| redact_by(rule, &input.redacted));
    let redacted = hidden
        .as_deref()
        .unwrap_or(part.select_bytes(&input.redacted));

    let mut redactions = diff_messages(part.schema(), decoded, redacted);
    // Redaction removes a path only by changing an attribute's key, and the old key holds the
    // secret.
    redactions.retain(|(operation, _)| *operation != Operation::Removed);
    let mut names_by_path: BTreeMap<_, Vec<&str>> = BTreeMap::new();
    if !redactions.is_empty() {
        for rule in rules.iter().chain(tag_rule) {
            for (_, leaf) in diff_messages(part.schema(), decoded, &redact_by(rule, &input.decoded))
            {
                let names = names_by_path.entry(leaf.path).or_default();
                if names.last() != Some(&rule.name.as_str()) {
                    names.push(&rule.name);
                }
            }
        }
    }

    let mut changes = Vec::new();
    for (_, leaf) in redactions {
        changes.push(ValueChange {
            // No single rule changes the path, only a combination of rules.
            rule_names: Some(
                names_by_path
                    .get(&leaf.path)
                    .map_or("redact".into(), |names| names.join(", ")),
            ),
            operation: Operation::Changed,
            value: Some(excerpt_markers(&leaf.format_value())),
            path: leaf.path,
        });
    }
    for (operation, leaf) in diff_messages(part.schema(), redacted, part.select_bytes(sent)) {
        let value = (operation != Operation::Removed).then(|| truncate_value(&leaf.format_value()));
        changes.push(ValueChange {
            rule_names: None,
            operation,
            path: leaf.path,
            value,
        });
    }
    changes
}
