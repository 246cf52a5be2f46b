//! The spans that shaping creates. They have the attribute `wholetrace.made`, and no usage or cost.

use std::collections::{BTreeMap, BTreeSet};

use twox_hash::XxHash3_64;

use super::document::{Document, Member};
use super::summary;
use super::tags::AGENT_ID_ATTRIBUTE;
use super::tree::{SpanNode, SpanTree};
use crate::ids::{Id, SpanId};
use crate::otlp::attribute::{self, put_text_attribute};
use crate::otlp::schema::number::ATTRIBUTES;
use crate::otlp::span::{
    self, AGENT_PATH, OPERATION_NAME_ATTRIBUTE, Role, SESSION_ID, SpanHeader, TURN_ID, TURN_STATUS,
    encode_header, find_text_attribute,
};

const SYNTHETIC_KIND_KEY: &str = "wholetrace.made";
const INVOKE_AGENT: &[u8] = b"invoke_agent";
/// Glassray guesses a span's kind from words in its name, such as `agent`, `tool` or `search`.
const COVER_NAME: &[u8] = b"multiple turns";
const KIND_INTERNAL: u64 = 1;

pub(super) struct SyntheticSpan<'a> {
    pub id: SpanId,
    role: Role,
    bytes: Vec<u8>,
    /// The span whose resource and scope this one uses.
    origin_member: Member<'a>,
}

impl SyntheticSpan<'_> {
    pub fn as_member(&self) -> Member<'_> {
        Member {
            id: self.id,
            role: self.role,
            bytes: &self.bytes,
            ..self.origin_member
        }
    }
}

/// Returns a provisional root for each turn with no `invoke_agent` span. It has the id that the
/// real root will have.
pub(super) fn create_provisional_roots<'a>(
    document: &Document<'_>,
    tree: &SpanTree<'a>,
) -> Vec<SyntheticSpan<'a>> {
    let get_turn_id = |node: &SpanNode<'a>| find_text_attribute(node.member.bytes, TURN_ID);
    let other_spans = document.other_spans.as_ref();
    let may_create_root = |id| {
        other_spans.is_none_or(|other_spans| {
            other_spans.allows_provisional_root && !(other_spans.contains_span)(id)
        })
    };
    let is_orphan = |node: &SpanNode<'_>| {
        node.header
            .parent_id
            .is_some_and(|id| tree.get(id).is_none() && may_create_root(id))
    };
    let steps = tree
        .iter_turn_spans()
        .filter(|node| node.member.role != Role::TurnRoot);
    if !steps.clone().any(is_orphan) {
        return Vec::new();
    }
    let mut open_turns: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for step in steps {
        open_turns.entry(get_turn_id(step)).or_default().push(step);
    }
    for root in tree.list_turn_roots() {
        open_turns.remove(&get_turn_id(root));
    }
    let request_starts = document
        .edge_spans
        .iter()
        .map(|edge_span| SpanHeader::parse(edge_span).start_nanos)
        .collect();
    let mut provisional_roots: Vec<_> = open_turns
        .values()
        .filter_map(|steps| {
            // A marker span may belong to a subagent and does not say so, so any other child gives
            // the root's id more reliably.
            let first_step = steps
                .iter()
                .filter(|node| is_orphan(node) && !is_within_subagent(node))
                .min_by_key(|node| (node.member.role == Role::Marker, node.get_sort_key()))?;
            create_provisional_root(document, first_step, steps, &request_starts)
        })
        .collect();
    provisional_roots.sort_by_key(|span| span.id);
    provisional_roots.dedup_by_key(|span| span.id);
    provisional_roots
}

/// Whether the span's parent may be a subagent's span, which is absent while that subagent runs.
fn is_within_subagent(node: &SpanNode<'_>) -> bool {
    match node.member.role {
        Role::Subagent => {
            let path = find_text_attribute(node.member.bytes, AGENT_PATH).unwrap_or_default();
            memchr::memchr_iter(b'/', path).count() > 1
        }
        _ => span::find_span_attribute(node.member.bytes, AGENT_ID_ATTRIBUTE).is_some(),
    }
}

fn create_provisional_root<'a>(
    document: &Document<'_>,
    first_step: &SpanNode<'a>,
    steps: &[&SpanNode<'a>],
    request_starts: &BTreeSet<u64>,
) -> Option<SyntheticSpan<'a>> {
    let id = first_step.header.parent_id?;
    let mut time_range = summary::compute_time_range(steps.iter().map(|node| node.header));
    // The turn started at the last request before its first step. Under a continuation id, earlier
    // steps may be absent.
    if let Some(request_start) = request_starts.range(..=time_range.start).next_back()
        && document.original_trace_id.is_none()
    {
        time_range.start = *request_start;
    }
    let mut bytes = encode_header(document.id, id, INVOKE_AGENT, KIND_INTERNAL, time_range);
    put_text_attribute(&mut bytes, ATTRIBUTES, SYNTHETIC_KIND_KEY, b"provisional");
    put_text_attribute(
        &mut bytes,
        ATTRIBUTES,
        OPERATION_NAME_ATTRIBUTE,
        INVOKE_AGENT,
    );
    for key in [SESSION_ID, TURN_ID] {
        if let Some(value) = span::find_span_attribute(first_step.member.bytes, key) {
            attribute::put_attribute(&mut bytes, ATTRIBUTES, key.as_bytes(), |out| {
                out.extend_from_slice(value.0)
            });
        }
    }
    // Under a continuation id, the turn may have ended in another push.
    if summary::is_turn_paused(steps.iter().map(|node| node.member.bytes)) {
        put_text_attribute(&mut bytes, ATTRIBUTES, TURN_STATUS, b"paused");
    } else if document.original_trace_id.is_none() {
        put_text_attribute(&mut bytes, ATTRIBUTES, TURN_STATUS, b"running");
    }
    Some(SyntheticSpan {
        id,
        role: Role::TurnRoot,
        bytes,
        origin_member: first_step.member,
    })
}

/// Returns a cover span if there are several turns. Its id is derived from the trace id, so it is
/// the same in every push and replica.
pub(super) fn create_cover_span<'a>(
    document: &Document<'_>,
    tree: &SpanTree<'a>,
) -> Option<SyntheticSpan<'a>> {
    let [first_turn_root, _, ..] = *tree.list_turn_roots() else {
        return None;
    };
    let derive_id =
        |seed| Id::from_bytes(&XxHash3_64::oneshot_with_seed(seed, &document.id.0).to_be_bytes());
    let id = (1..)
        .filter_map(derive_id)
        .find(|id| tree.get(*id).is_none())?;
    let time_range = summary::compute_time_range(tree.iter_turn_spans().map(|node| node.header));
    let mut bytes = encode_header(document.id, id, COVER_NAME, KIND_INTERNAL, time_range);
    put_text_attribute(&mut bytes, ATTRIBUTES, SYNTHETIC_KIND_KEY, b"cover");
    Some(SyntheticSpan {
        id,
        role: Role::Plain,
        bytes,
        origin_member: first_turn_root.member,
    })
}
