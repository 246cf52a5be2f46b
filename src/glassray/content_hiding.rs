//! `redact.hide_content_for`, which applies at each push because a trace's tags can arrive last.

use std::collections::{BTreeMap, BTreeSet};
use std::ptr;

use percent_encoding::percent_decode_str;

use super::document::{Document, Member};
use super::root;
use super::tree::SpanTree;
use crate::config::Settings;
use crate::otlp::attribute::{self, AnyValue, iter_attributes};
use crate::otlp::schema::number::{ATTRIBUTES, RESOURCE, RESOURCE_ATTRIBUTES};
use crate::otlp::span::{self, TURN_ID};
use crate::otlp::wire;
use crate::redaction::{MARKER, MessagePart, hide_content};

/// Bounds the cost of a comparison. A longer value counts as listed.
const MAX_COMPARED_BYTES: usize = 4096;

/// Whether any tag in `hide_content_for` has a listed value anywhere in the trace, or has no usable
/// value.
pub(super) fn must_hide_content(document: &Document<'_>, tree: &SpanTree<'_>) -> bool {
    let Document {
        members,
        edge_spans: edges,
        settings,
        ..
    } = document;
    let hide_content_for = &settings.redact.hide_content_for;
    if hide_content_for.is_empty() {
        return false;
    }
    let top_level_nodes = [root::list_callers(tree), tree.list_turn_roots()].concat();
    // A tool's resource does not identify the turn's customer, so only the resources of callers and
    // turn spans count.
    let mut turn_members: Vec<_> = top_level_nodes
        .iter()
        .copied()
        .chain(tree.iter_turn_spans())
        .map(|node| node.member)
        .collect();
    turn_members.dedup_by_key(|member| member.resource.as_ptr());
    let turn_ids: BTreeSet<_> = tree
        .iter_turn_spans()
        .map(|node| span::find_text_attribute(node.member.bytes, TURN_ID))
        .collect();

    hide_content_for.iter().any(|(tag, listed_values)| {
        let find_span_tag =
            |span| span::find_span_attribute(span, tag).and_then(to_comparable_text);
        let find_resource_tag = |member| {
            attribute::find_attribute(get_resource(member), RESOURCE_ATTRIBUTES, tag)
                .and_then(to_comparable_text)
        };
        let spans = members
            .iter()
            .map(|member| member.bytes)
            .chain(edges.iter().copied());
        let resources = members
            .chunk_by(|left_member, right_member| {
                ptr::eq(left_member.resource, right_member.resource)
            })
            .filter_map(<[_]>::first);
        let mut tag_values = spans
            .flat_map(|span| iter_attributes(span, ATTRIBUTES))
            .chain(
                resources
                    .flat_map(|member| iter_attributes(get_resource(member), RESOURCE_ATTRIBUTES)),
            )
            .filter(|tag_attribute| tag_attribute.key == tag.as_bytes())
            .map(|tag_attribute| to_text(tag_attribute.value));
        // Requests that share a trace id may be from different customers, so each must have the
        // tag. A request that is still streaming has no edge span yet.
        let has_tag = edges.len() >= turn_ids.len().max(1)
            && edges
                .iter()
                .all(|edge_span| find_span_tag(edge_span).is_some())
            || top_level_nodes
                .iter()
                .any(|node| find_span_tag(node.member.bytes).is_some())
            || turn_members
                .iter()
                .any(|member| find_resource_tag(member).is_some());
        !has_tag || tag_values.any(|value| is_listed(&value, listed_values))
    })
}

fn get_resource<'a>(member: &Member<'a>) -> &'a [u8] {
    wire::get_payload(member.resource, RESOURCE)
}

/// `None` for a value that cannot be compared: it was redacted, or was not UTF-8, on the way in.
fn to_comparable_text(value: AnyValue<'_>) -> Option<String> {
    value.find_variant().filter(|_| !value.is_structured())?;
    let text = to_text(value);
    let is_altered = text.contains(MARKER) || text.contains(char::REPLACEMENT_CHARACTER);
    Some(text).filter(|text| !text.trim().is_empty() && !is_altered)
}

fn to_text(value: AnyValue<'_>) -> String {
    String::from_utf8_lossy(&value.to_text()).into_owned()
}

/// Whether `value` is in `listed_values`. It ignores case, quotes and percent-encoding, so that a
/// near match hides.
fn is_listed(value: &str, listed_values: &[String]) -> bool {
    if value.len() > MAX_COMPARED_BYTES {
        return true;
    }
    let decoded_value = percent_decode_str(value).decode_utf8_lossy();
    [value, &decoded_value].into_iter().any(|value| {
        let items: Vec<_> = split_items(value).collect();
        listed_values.iter().any(|listed_value| {
            // An entry can have commas of its own, as "Acme, Inc." does.
            let mut item_windows = items.windows(split_items(listed_value).count());
            item_windows.any(|item_window| {
                item_window
                    .iter()
                    .zip(split_items(listed_value))
                    .all(|(left_text, right_text)| fold_case(left_text).eq(fold_case(right_text)))
            })
        })
    })
}

/// The values of a header that was sent twice, or the items of a JSON array. There is always at
/// least one.
fn split_items(text: &str) -> impl Iterator<Item = &str> {
    let is_padding = |character: char| character.is_whitespace() || "\"'[]".contains(character);
    text.split(',')
        .map(move |item| item.trim_matches(is_padding))
}

/// Converts to upper case first, so that `ß` equals `SS`.
fn fold_case(text: &str) -> impl Iterator<Item = char> {
    text.chars()
        .flat_map(char::to_uppercase)
        .flat_map(char::to_lowercase)
}

/// The spans, resources and scopes of a document with their content hidden. `None` for one that had
/// no content.
///
/// The key is the original slice, so members that shared a resource or a scope still do, and it is
/// written once.
pub(super) struct HiddenContent(BTreeMap<(MessagePart, *const [u8]), Option<Vec<u8>>>);

impl HiddenContent {
    pub fn new(members: &[Member<'_>], settings: &Settings) -> Self {
        let mut parts = BTreeMap::new();
        for (part, bytes) in members.iter().flat_map(list_parts) {
            parts
                .entry((part, ptr::from_ref(bytes)))
                .or_insert_with(|| hide_content(part, bytes, settings));
        }
        Self(parts)
    }

    /// Returns `member` with its content hidden. It must be one of the members passed to
    /// [`Self::new`].
    pub fn apply_to_member<'a>(&'a self, member: &Member<'a>) -> Member<'a> {
        let [bytes, resource, scope] = list_parts(member).map(|(part, bytes)| {
            self.0
                .get(&(part, ptr::from_ref(bytes)))
                .and_then(Option::as_deref)
                .unwrap_or(bytes)
        });
        Member {
            bytes,
            resource,
            scope,
            ..*member
        }
    }
}

fn list_parts<'a>(member: &Member<'a>) -> [(MessagePart, &'a [u8]); 3] {
    [
        (MessagePart::from_role(member.role), member.bytes),
        (MessagePart::Resource, member.resource),
        (MessagePart::Scope, member.scope),
    ]
}
