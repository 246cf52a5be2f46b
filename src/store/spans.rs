//! The spans of one trace, each with the parts that it was sent in.

use std::rc::Rc;

use foldhash::fast::FixedState;
use indexmap::IndexMap;

use super::origins::Origin;
use crate::budget::SPAN_COST;
use crate::ids::{SpanId, TurnKey};
use crate::otlp::span::{Role, SpanHeader, SpanKey};
use crate::redaction::RulesFingerprint;

/// A span's relation to the open part of its trace.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Membership {
    /// The next push of the open part may add it.
    #[default]
    Candidate,
    /// It is in the open part's `span_ids`, so every later push of that part must include it.
    Member,
    /// It did not fit in the open part, or the ingest refused it there.
    Excluded,
}

/// Which parts have a span. It is stored with the span, so that a lookup takes constant time.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Placement {
    pub open_part: Membership,
    /// It was sent in a part that is now closed, and that the tombstone's `own_id_spans` does not
    /// list.
    pub is_in_closed_part: bool,
    /// It was accepted from an exporter, and the ingest has not yet acknowledged it.
    pub is_undelivered: bool,
}

impl Placement {
    pub fn is_in_open_part(self) -> bool {
        self.open_part == Membership::Member
    }

    pub fn is_in_any_part(self) -> bool {
        self.is_in_open_part() || self.is_in_closed_part
    }
}

pub struct StoredSpan {
    pub bytes: Box<[u8]>,
    pub resource: Rc<Origin>,
    pub scope: Rc<Origin>,
    pub role: Role,
    pub placement: Placement,
}

impl StoredSpan {
    pub fn parse_header(&self) -> SpanHeader<'_> {
        SpanHeader::parse(&self.bytes)
    }

    /// The fingerprint of the rules that it was last redacted under.
    pub fn rules_fingerprint(&self) -> RulesFingerprint {
        self.scope.rules_fingerprint
    }

    /// Parses the whole span, so avoid it on the path of every push.
    pub fn parse_turn_key(&self) -> Option<TurnKey> {
        self.role
            .is_in_turn()
            .then(|| SpanKey::parse(&self.bytes, false, None).ok()?.0.turn)?
    }
}

/// Updated at each change, so that scheduling a trace never iterates over its spans.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct SpanTotals {
    pub total_bytes: usize,
    /// As `bytes`, without the edge spans.
    pub exported_bytes: usize,
    pub edge_count: u32,
    pub gen_ai_count: u32,
    pub undelivered_count: u32,
}

impl SpanTotals {
    fn add_span(&mut self, span: &StoredSpan, sign: i32) {
        let is_edge = span.role == Role::Edge;
        let byte_delta = span.bytes.len() as isize * sign as isize;
        self.total_bytes = self.total_bytes.wrapping_add_signed(byte_delta);
        self.exported_bytes =
            self.exported_bytes
                .wrapping_add_signed(if is_edge { 0 } else { byte_delta });
        for (count, is_counted) in [
            (&mut self.edge_count, is_edge),
            (&mut self.gen_ai_count, !is_edge && span.role != Role::Plain),
            (&mut self.undelivered_count, span.placement.is_undelivered),
        ] {
            *count = count.wrapping_add_signed(sign * i32::from(is_counted));
        }
    }
}

/// Iterates in arrival order.
pub struct Spans {
    spans_by_id: IndexMap<SpanId, StoredSpan, FixedState>,
    totals: SpanTotals,
    arrival_count: u32,
}

impl Spans {
    pub fn new(seed: u64) -> Self {
        Self {
            spans_by_id: IndexMap::with_hasher(FixedState::with_seed(seed)),
            totals: SpanTotals::default(),
            arrival_count: 0,
        }
    }

    pub fn span_count(&self) -> usize {
        self.spans_by_id.len()
    }

    pub fn is_empty(&self) -> bool {
        self.spans_by_id.is_empty()
    }

    /// Changes whenever a span is added or replaced.
    pub fn arrival_count(&self) -> u32 {
        self.arrival_count
    }

    pub fn totals(&self) -> SpanTotals {
        self.totals
    }

    pub fn compute_memory_bytes(&self) -> usize {
        self.totals.total_bytes + self.spans_by_id.len() * SPAN_COST
    }

    pub fn get(&self, id: SpanId) -> Option<&StoredSpan> {
        self.spans_by_id.get(&id)
    }

    pub fn contains(&self, id: SpanId) -> bool {
        self.spans_by_id.contains_key(&id)
    }

    pub fn iter(&self) -> impl Iterator<Item = (SpanId, &StoredSpan)> + Clone {
        self.spans_by_id.iter().map(|(id, span)| (*id, span))
    }

    /// A span that replaces another keeps that span's index.
    pub fn insert(&mut self, id: SpanId, span: StoredSpan) {
        self.totals.add_span(&span, 1);
        self.arrival_count = self.arrival_count.wrapping_add(1);
        if let Some(replaced_span) = self.spans_by_id.insert(id, span) {
            self.totals.add_span(&replaced_span, -1);
        }
    }

    /// Changes a span in place, which does not count as an arrival.
    pub fn edit_span(&mut self, id: SpanId, mutator: impl FnOnce(&mut StoredSpan)) {
        if let Some(span) = self.spans_by_id.get_mut(&id) {
            self.totals.add_span(span, -1);
            mutator(span);
            self.totals.add_span(span, 1);
        }
    }

    /// Preserves the order of the other spans, since the tags of the first edge span take
    /// precedence.
    pub fn remove(&mut self, id: SpanId) -> Option<StoredSpan> {
        self.spans_by_id
            .shift_remove(&id)
            .inspect(|span| self.totals.add_span(span, -1))
    }

    /// Takes constant time, and changes the order of the other spans.
    pub fn swap_remove(&mut self, id: SpanId) -> Option<StoredSpan> {
        self.spans_by_id
            .swap_remove(&id)
            .inspect(|span| self.totals.add_span(span, -1))
    }

    /// Removes and returns the spans for which `predicate` is true.
    pub fn extract_spans(
        &mut self,
        mut predicate: impl FnMut(SpanId, &StoredSpan) -> bool,
    ) -> Vec<(SpanId, StoredSpan)> {
        let mut spans = Vec::with_capacity(self.spans_by_id.len());
        spans.extend(
            self.spans_by_id
                .extract_if(.., |id, span| predicate(*id, span)),
        );
        for (_, span) in &spans {
            self.totals.add_span(span, -1);
        }
        self.spans_by_id.shrink_to_fit();
        spans
    }

    pub fn update_placements(&mut self, ids: &[SpanId], mut mutator: impl FnMut(&mut Placement)) {
        let mut next_index = 0;
        for id in ids {
            // A push's spans are mostly in arrival order, and comparing with `next_index` is
            // cheaper than hashing.
            let is_next = self
                .spans_by_id
                .get_index(next_index)
                .is_some_and(|(next_id, _)| next_id == id);
            let Some(index) = is_next
                .then_some(next_index)
                .or_else(|| self.spans_by_id.get_index_of(id))
            else {
                continue;
            };
            next_index = index + 1;
            if let Some((_, span)) = self.spans_by_id.get_index_mut(index) {
                update_placement(span, &mut self.totals, &mut mutator);
            }
        }
    }

    pub fn update_all_placements(&mut self, mut mutator: impl FnMut(&mut Placement)) {
        for span in self.spans_by_id.values_mut() {
            update_placement(span, &mut self.totals, &mut mutator);
        }
    }

    #[cfg(test)]
    pub fn hash_span_id(&self, id: SpanId) -> u64 {
        std::hash::BuildHasher::hash_one(self.spans_by_id.hasher(), id)
    }
}

fn update_placement(
    span: &mut StoredSpan,
    totals: &mut SpanTotals,
    mutator: impl FnOnce(&mut Placement),
) {
    totals.undelivered_count -= u32::from(span.placement.is_undelivered);
    mutator(&mut span.placement);
    totals.undelivered_count += u32::from(span.placement.is_undelivered);
}
