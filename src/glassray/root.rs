//! Selects the root span. Glassray takes a trace's name, duration, input, output and tags from it.

use std::collections::BTreeSet;

use super::summary::compute_time_range;
use super::tree::{SpanNode, SpanTree};
use crate::ids::SpanId;
use crate::otlp::span::{KIND_SERVER, Role, find_text_attribute};
use crate::propagation::{Route, edge};

/// Returns `None` if the trace needs a cover span: it has several turns, and no caller's span lasts
/// 90% of their duration.
pub(super) fn select_root(tree: &SpanTree<'_>) -> Option<SpanId> {
    let compute_duration =
        |time_range: std::ops::Range<u64>| u128::from(time_range.end - time_range.start);
    let root = if tree.iter_turn_spans().next().is_none() {
        tree.nodes.iter().min_by_key(|node| {
            let SpanNode { member, header } = node;
            let has_parent = tree.get_parent(node).is_some();
            (
                member.role == Role::Edge,
                header.parent_id.is_some(),
                !is_top_level(tree, node),
                has_parent,
                node.get_sort_key(),
            )
        })
    } else {
        let turns_duration = compute_duration(compute_time_range(
            tree.iter_turn_spans().map(|node| node.header),
        ));
        let covers_turns = |caller: &&SpanNode<'_>| {
            compute_duration(compute_time_range([caller.header].into_iter())) * 10
                >= turns_duration * 9
        };
        list_callers(tree)
            .into_iter()
            .find(covers_turns)
            .or_else(|| match tree.list_turn_roots().as_slice() {
                // The turn's spans have no parent id, so there is no id for a provisional root.
                [] => tree.find_first_turn_span(),
                [turn_root] => Some(turn_root),
                _ => None,
            })
    };
    root.map(|root| root.member.id)
}

/// Whether `tree` has a turn's root, or a span that was exported with no parent.
pub(super) fn has_natural_root(tree: &SpanTree<'_>) -> bool {
    tree.nodes
        .iter()
        .any(|node| node.member.role == Role::TurnRoot || node.header.parent_id.is_none())
}

/// Returns the top-level spans of the applications that called the Runtime, earliest first.
pub(super) fn list_callers<'t, 'a>(tree: &'t SpanTree<'a>) -> Vec<&'t SpanNode<'a>> {
    let is_candidate = |node: &&SpanNode<'_>| {
        matches!(node.member.role, Role::Plain | Role::GenAi)
            && is_top_level(tree, node)
            && !is_transport_span(node)
    };
    let mut top_level_nodes: Vec<_> = tree.nodes.iter().filter(is_candidate).collect();
    if top_level_nodes
        .iter()
        .any(|node| node.header.parent_id.is_some())
    {
        // A tool's server span also looks top-level until its parent is exported. It starts after
        // the turn, and is no turn's ancestor.
        let first_turn_start_nanos = tree
            .iter_turn_spans()
            .map(|node| node.header.start_nanos)
            .min()
            .unwrap_or(u64::MAX);
        let ancestor_ids: BTreeSet<_> = tree
            .nodes
            .iter()
            .filter(|node| matches!(node.member.role, Role::Edge | Role::TurnRoot))
            .flat_map(|node| tree.iter_ancestors(node))
            .map(|node| node.member.id)
            .collect();
        top_level_nodes.retain(|node| {
            node.header.parent_id.is_none()
                || node.header.start_nanos <= first_turn_start_nanos
                || ancestor_ids.contains(&node.member.id)
        });
    }
    top_level_nodes.sort_unstable_by_key(|node| node.get_sort_key());
    top_level_nodes
}

/// Whether `node` is a local root, and all of its ancestors in `tree` are proxy spans.
fn is_top_level(tree: &SpanTree<'_>, node: &SpanNode<'_>) -> bool {
    node.header.is_local_root()
        && tree
            .iter_ancestors(node)
            .all(|node| node.member.role == Role::Plain && is_proxy_span(node))
}

/// Whether `node` is the Runtime's request span or a span of Envoy's tracer. Either may cover only
/// 20 ms of a long turn.
fn is_transport_span(node: &SpanNode<'_>) -> bool {
    let get_text = |key| find_text_attribute(node.member.bytes, key);
    let route = get_text(edge::ROUTE_ATTRIBUTE).or_else(|| node.header.name.strip_prefix(b"POST "));
    let is_runtime_request =
        get_text("nylorun.client").is_some() || route.and_then(Route::from_path).is_some();
    node.header.kind == KIND_SERVER && is_runtime_request || is_proxy_span(node)
}

/// Envoy's spans are small. A large span is not searched, because this may be called once for each
/// of its children.
fn is_proxy_span(node: &SpanNode<'_>) -> bool {
    node.member.bytes.len() <= 8192
        && find_text_attribute(node.member.bytes, "component") == Some(b"proxy")
}
