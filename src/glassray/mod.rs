//! Shapes a trace into the form that Glassray expects. `docs/changes-to-spans.md` lists every rule.
//!
//! Each push is shaped from the spans as they were received.

mod attributes;
mod content;
mod content_hiding;
mod document;
mod rewrite;
mod root;
pub mod size;
pub mod summary;
mod synthetic;
mod tags;
mod tree;
pub mod trim;

pub use document::{Document, Member, OtherSpans, StoredRoot, WriteSummary};

use crate::otlp::request::RequestWriter;
use crate::otlp::span::Role;
use content_hiding::HiddenContent;
use rewrite::Rewriter;
use synthetic::SyntheticSpan;
use tree::{SpanNode, SpanTree};

impl Document<'_> {
    /// Appends the shaped spans, synthetic ones included, to the protobuf export request in
    /// `request`.
    pub fn write_to_request(&self, request: &mut Vec<u8>) -> WriteSummary {
        let mut tree = SpanTree::new(self.members.iter().copied());
        let hidden_content = content_hiding::must_hide_content(self, &tree)
            .then(|| HiddenContent::new(&self.members, self.settings));
        if let Some(hidden_content) = &hidden_content {
            tree = SpanTree::new(
                self.members
                    .iter()
                    .map(|member| hidden_content.apply_to_member(member)),
            );
        }
        let other_spans = self.other_spans.as_ref();
        let provisional_roots = synthetic::create_provisional_roots(self, &tree);
        tree.prepend_spans(provisional_roots.iter().map(SyntheticSpan::as_member));

        let stored_root =
            other_spans.map_or(StoredRoot::None, |other_spans| other_spans.stored_root);
        let selected_root_id = match stored_root {
            StoredRoot::Known(root_id) => Some(root_id),
            StoredRoot::Unknown if !root::has_natural_root(&tree) => None,
            StoredRoot::None | StoredRoot::Unknown => root::select_root(&tree),
        };
        let needs_cover = selected_root_id.is_none()
            || self.had_cover && other_spans.is_none_or(|other_spans| other_spans.allows_cover);
        let cover_span = needs_cover
            .then(|| synthetic::create_cover_span(self, &tree))
            .flatten();
        tree.prepend_spans(cover_span.iter().map(SyntheticSpan::as_member));
        let root = selected_root_id.or(cover_span.as_ref().map(|cover_span| cover_span.id));

        let is_written = |node: &&SpanNode<'_>| {
            other_spans
                .is_none_or(|other_spans| !other_spans.context_span_ids.contains(&node.member.id))
        };
        // Glassray's source filters apply to each request, so a request without the root has the
        // tags on its first span.
        let mut needs_tags = root
            .and_then(|root_id| tree.get(root_id))
            .filter(is_written)
            .is_none();
        let mut writer = RequestWriter::new(std::mem::take(request));
        let mut rewriter = Rewriter::new(self, &tree, root);
        // Glassray takes the agent from the first resource that names a service, so the proxy's own
        // comes last.
        for is_edge in [false, true] {
            for node in tree
                .nodes
                .iter()
                .filter(|node| (node.member.role == Role::Edge) == is_edge)
                .filter(is_written)
            {
                rewriter.write_span(node, std::mem::take(&mut needs_tags), &mut writer);
            }
        }
        *request = writer.into_bytes();
        WriteSummary {
            root_id: root,
            has_cover: cover_span.is_some(),
        }
    }
}
