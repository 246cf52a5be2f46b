//! The root's attributes: the trace's tags, input, output and status.

use super::attributes::{
    AttributeAppender, ERROR_MESSAGE_ATTRIBUTE, INPUT_VALUE_ATTRIBUTE, OUTPUT_VALUE_ATTRIBUTE,
    find_error_message,
};
use super::document::Document;
use super::summary::has_failed;
use super::tree::{SpanNode, SpanTree};
use super::{content, root};
use crate::otlp::attribute::{self, AnyValue, iter_attributes};
use crate::otlp::schema::number::{ATTRIBUTES, RESOURCE, RESOURCE_ATTRIBUTES};
use crate::otlp::span::{self, Role, SESSION_ID, TURN_STATUS, find_text_attribute};
use crate::otlp::wire;
use crate::propagation::edge;

const GLASSRAY_AGENT_ATTRIBUTE: &str = "glassray.agent";
pub(super) const AGENT_ID_ATTRIBUTE: &str = "gen_ai.agent.id";
/// Bounds a quadratic cost: each tag is compared with those before it, and an edge span may come
/// from another proxy.
const MAX_TAG_COUNT: usize = 1024;
/// With several turns, the root gets the first of these statuses that any turn has.
const STATUS_PRIORITY: [&[u8]; 4] = [STATUS_FAILED, STATUS_CANCELLED, b"paused", b"running"];
const STATUS_FAILED: &[u8] = b"failed";
const STATUS_CANCELLED: &[u8] = b"cancelled";

/// Adds to `node` the attributes by which Glassray filters and groups traces.
pub(super) fn add_trace_tags<'a>(
    document: &Document<'a>,
    node: &SpanNode<'a>,
    tree: &SpanTree<'a>,
    appender: &mut AttributeAppender<'a, '_>,
) {
    let caller_tags = root::list_callers(tree)
        .into_iter()
        .filter(|caller| caller.member.id != node.member.id)
        .flat_map(|caller| iter_attributes(caller.member.bytes, ATTRIBUTES))
        .filter(|caller_attribute| {
            matches!(caller_attribute.key, b"user.id" | b"session.id")
                || caller_attribute.key.starts_with(b"glassray.")
                    && !caller_attribute.key.starts_with(b"glassray.usage.")
        });
    for tag in document
        .edge_spans
        .iter()
        .flat_map(|span| edge::iter_tags(span))
        .chain(caller_tags)
        .take(MAX_TAG_COUNT)
    {
        appender.add_value(tag.key, Some(tag.value));
    }

    let turn_roots = tree.list_turn_roots();
    let Some(first_turn_span) = turn_roots
        .first()
        .copied()
        .or_else(|| tree.find_first_turn_span())
    else {
        return;
    };
    appender.add_value(
        b"session.id",
        span::find_span_attribute(first_turn_span.member.bytes, SESSION_ID),
    );
    // A provisional root has none of these attributes, so every turn is searched.
    let find_turn_attribute = |key| {
        turn_roots
            .iter()
            .find_map(|turn_root| span::find_span_attribute(turn_root.member.bytes, key))
    };
    if find_resource_agent(node).is_none() {
        appender.add_value(
            GLASSRAY_AGENT_ATTRIBUTE.as_bytes(),
            find_resource_agent(first_turn_span)
                .or_else(|| find_turn_attribute("gen_ai.agent.name")),
        );
    }
    appender.add_value(
        AGENT_ID_ATTRIBUTE.as_bytes(),
        find_turn_attribute(AGENT_ID_ATTRIBUTE),
    );
    appender.add_value_as_text(
        "service.version",
        find_turn_attribute("nylorun.manifest.version"),
    );
}

/// Returns the message for the root's error status, if a turn failed or was cancelled.
pub(super) fn add_root_attributes<'a>(
    document: &Document<'a>,
    root: &SpanNode<'a>,
    tree: &SpanTree<'a>,
    appender: &mut AttributeAppender<'a, '_>,
) -> Option<&'a [u8]> {
    appender.add_text(
        "wholetrace.continues",
        document
            .original_trace_id
            .map(|original_trace_id| original_trace_id.to_string()),
    );
    appender.add_flag("wholetrace.partial", document.is_partial);
    let turn_roots = tree.list_turn_roots();
    if root.member.role != Role::TurnRoot {
        appender.add_text(
            INPUT_VALUE_ATTRIBUTE,
            turn_roots.iter().find_map(|turn_root| {
                content::INPUT_MESSAGES_ATTRIBUTE.extract_text(turn_root.member.bytes)
            }),
        );
        appender.add_text(
            OUTPUT_VALUE_ATTRIBUTE,
            turn_roots.iter().rev().find_map(|turn_root| {
                content::OUTPUT_MESSAGES_ATTRIBUTE.extract_text(turn_root.member.bytes)
            }),
        );
    }
    add_turn_status(&turn_roots, appender)
}

fn add_turn_status<'a>(
    turn_roots: &[&SpanNode<'a>],
    appender: &mut AttributeAppender<'a, '_>,
) -> Option<&'a [u8]> {
    let get_status = |turn_root: &SpanNode<'a>| {
        find_text_attribute(turn_root.member.bytes, TURN_STATUS)
            .or_else(|| has_failed(turn_root.member.bytes).then_some(STATUS_FAILED))
    };
    let get_priority = |status| {
        STATUS_PRIORITY
            .iter()
            .position(|entry| *entry == status)
            .unwrap_or(STATUS_PRIORITY.len())
    };
    let (status, turn_root) = turn_roots
        .iter()
        .filter_map(|turn_root| Some((get_status(turn_root)?, turn_root)))
        .min_by_key(|(status, _)| get_priority(*status))?;
    appender.add_text(TURN_STATUS, Some(status));
    let message = match status {
        STATUS_FAILED => find_error_message(turn_root).unwrap_or(b"the turn failed"),
        STATUS_CANCELLED => b"the turn was cancelled",
        _ => return None,
    };
    appender.add_text(ERROR_MESSAGE_ATTRIBUTE, Some(message));
    Some(message)
}

fn find_resource_agent<'a>(node: &SpanNode<'a>) -> Option<AnyValue<'a>> {
    attribute::find_attribute(
        wire::get_payload(node.member.resource, RESOURCE),
        RESOURCE_ATTRIBUTES,
        GLASSRAY_AGENT_ATTRIBUTE,
    )
}
