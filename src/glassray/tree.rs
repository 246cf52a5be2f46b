//! The spans of one push, indexed by id for parent lookups.

use super::document::Member;
use crate::ids::SpanId;
use crate::otlp::span::{Role, SpanHeader};

/// Bounds a walk through the ancestors, since parent ids can form a cycle.
const MAX_ANCESTOR_COUNT: usize = 32;

/// A member with its header, which every rule needs.
pub(super) struct SpanNode<'a> {
    pub member: Member<'a>,
    pub header: SpanHeader<'a>,
}

pub(super) struct SpanTree<'a> {
    pub nodes: Vec<SpanNode<'a>>,
    /// Each span's id and its index in `nodes`, sorted by id.
    id_index: Vec<(u64, usize)>,
}

impl<'a> SpanTree<'a> {
    pub fn new(members: impl Iterator<Item = Member<'a>>) -> Self {
        let mut tree = Self {
            nodes: members.map(SpanNode::new).collect(),
            id_index: Vec::new(),
        };
        tree.rebuild_index();
        tree
    }

    /// Synthetic spans are written first, so that Glassray takes the agent from their turn's
    /// resource and not from a caller's.
    pub fn prepend_spans(&mut self, members: impl ExactSizeIterator<Item = Member<'a>>) {
        if members.len() > 0 {
            self.nodes.splice(..0, members.map(SpanNode::new));
            self.rebuild_index();
        }
    }

    fn rebuild_index(&mut self) {
        self.id_index = self
            .nodes
            .iter()
            .map(|node| u64::from_le_bytes(node.member.id.0))
            .zip(0..)
            .collect();
        self.id_index.sort_unstable();
    }

    pub fn get(&self, id: SpanId) -> Option<&SpanNode<'a>> {
        let position = self
            .id_index
            .binary_search_by_key(&u64::from_le_bytes(id.0), |(id, _)| *id)
            .ok()?;
        self.nodes.get(self.id_index.get(position)?.1)
    }

    /// `None` if the span names no parent, or one that is not in this push.
    pub fn get_parent(&self, node: &SpanNode<'_>) -> Option<&SpanNode<'a>> {
        self.get(
            node.header
                .parent_id
                .filter(|parent_id| *parent_id != node.member.id)?,
        )
    }

    pub fn iter_ancestors<'t>(
        &'t self,
        node: &SpanNode<'_>,
    ) -> impl Iterator<Item = &'t SpanNode<'a>> + use<'t, 'a> {
        std::iter::successors(self.get_parent(node), |node| self.get_parent(node))
            .take(MAX_ANCESTOR_COUNT)
    }

    pub fn iter_turn_spans(&self) -> impl Iterator<Item = &SpanNode<'a>> + Clone {
        self.nodes
            .iter()
            .filter(|node| node.member.role.is_in_turn())
    }

    /// Returns the turn span that starts first.
    pub fn find_first_turn_span(&self) -> Option<&SpanNode<'a>> {
        self.iter_turn_spans()
            .min_by_key(|node| node.get_sort_key())
    }

    /// Returns the turns' `invoke_agent` spans, earliest first.
    pub fn list_turn_roots(&self) -> Vec<&SpanNode<'a>> {
        let mut turn_roots: Vec<_> = self
            .nodes
            .iter()
            .filter(|node| node.member.role == Role::TurnRoot)
            .collect();
        turn_roots.sort_unstable_by_key(|node| node.get_sort_key());
        turn_roots
    }
}

impl<'a> SpanNode<'a> {
    fn new(member: Member<'a>) -> Self {
        prefetch_span(member.bytes);
        Self {
            member,
            header: SpanHeader::parse(member.bytes),
        }
    }

    /// Orders spans by start time, and identically in every push.
    pub fn get_sort_key(&self) -> (u64, SpanId) {
        (self.header.start_nanos, self.member.id)
    }
}

/// A stored span is no longer in the CPU cache. Parsing it would miss on each cache line in
/// sequence, and these independent loads overlap the misses.
fn prefetch_span(span: &[u8]) {
    const CACHE_LINE_BYTES: usize = 64;
    std::hint::black_box(
        span.iter()
            .step_by(CACHE_LINE_BYTES)
            .take(32)
            .fold(0, |accumulator, byte| accumulator | byte),
    );
}
