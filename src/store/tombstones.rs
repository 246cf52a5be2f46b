//! What is kept of released spans: enough to detect a duplicate, and never to erase what was
//! pushed.

use std::collections::BTreeSet;

use super::evicted_ids::EvictedIdSet;
use super::id_selection::{ContinuationCause, OwnIdState};
use super::push::StoredShape;
use super::sessions::{SessionIndex, Sessions};
use super::turn::TurnDeliveryStatus;
use crate::cache::GenerationalCache;
use crate::ids::{SpanId, TraceId, TurnKey, TurnRoute};
use crate::otlp::span::SpanHeader;
use crate::redaction::RulesFingerprint;
use crate::time::{Clock, DAY, Instant, Millis, NANOS_PER_MILLI, Timestamp};

/// A trace with more edge spans than this cannot be rebuilt from a read.
const MAX_EDGE_SPANS: usize = 8;
/// How long an edge span, and so its tags, stays in a tombstone after its request ended.
const EDGE_RETENTION: Millis = 30 * DAY;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct SpanIds(Box<[SpanId]>);

impl SpanIds {
    pub fn as_slice(&self) -> &[SpanId] {
        &self.0
    }

    pub fn contains(&self, id: SpanId) -> bool {
        self.0.binary_search(&id).is_ok()
    }

    pub fn add_ids(&mut self, ids: impl IntoIterator<Item = SpanId>) {
        let mut merged_ids = std::mem::take(&mut self.0).into_vec();
        merged_ids.extend(ids);
        merged_ids.sort();
        merged_ids.dedup();
        self.0 = merged_ids.into();
    }

    pub fn retain(&mut self, predicate: impl Fn(SpanId) -> bool) {
        self.0 = self.0.iter().copied().filter(|id| predicate(*id)).collect();
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Tombstone {
    pub own_id_state: OwnIdState,
    /// The turns that [`OwnIdState::PossiblyUsed`] refers to.
    pub uncertain_turns: Box<[TurnKey]>,
    /// Spans that went under the trace's own id.
    pub own_id_spans: SpanIds,
    /// Spans that went only under continuation ids.
    pub continuation_spans: SpanIds,
    /// The spans of either list that had no end time, and so may be exported again.
    pub unended_spans: SpanIds,
    /// The first edge spans. They carry the trace's tags, and no read of the Runtime has them.
    pub edge_spans: Box<[Box<[u8]>]>,
    /// The rules that all of `edge_spans` were redacted under.
    pub edge_rules_fingerprint: RulesFingerprint,
    pub was_complete: bool,
    /// The filter or the Runtime generated the trace id.
    pub is_generated_id: bool,
    /// A push that got no response may still be stored until then.
    pub late_write_deadline: Instant,
    pub shape: StoredShape,
    pub sessions: Sessions,
    /// When its last span arrived, or zero.
    pub last_arrival_at: Instant,
}

impl Tombstone {
    pub fn contains(&self, id: SpanId) -> bool {
        self.own_id_spans.contains(id) || self.continuation_spans.contains(id)
    }

    /// Whether the span was released, and this is no later copy of it.
    pub fn is_replay(&self, id: SpanId, span: &[u8]) -> bool {
        self.contains(id)
            && (!self.unended_spans.contains(id) || SpanHeader::parse(span).end_nanos == 0)
    }

    pub fn iter_span_ids(&self) -> impl Iterator<Item = SpanId> {
        self.own_id_spans
            .as_slice()
            .iter()
            .chain(self.continuation_spans.as_slice())
            .copied()
    }

    /// Takes each edge span with the rules that it was redacted under.
    pub fn add_edges(
        &mut self,
        edge_spans: impl IntoIterator<Item = (Box<[u8]>, RulesFingerprint)>,
    ) {
        let mut merged_edges = std::mem::take(&mut self.edge_spans).into_vec();
        for (edge_span, rules_fingerprint) in edge_spans {
            if merged_edges.len() < MAX_EDGE_SPANS && !merged_edges.contains(&edge_span) {
                let is_uniform =
                    merged_edges.is_empty() || self.edge_rules_fingerprint == rules_fingerprint;
                self.edge_rules_fingerprint = if is_uniform {
                    rules_fingerprint
                } else {
                    RulesFingerprint::default()
                };
                merged_edges.push(edge_span);
            }
        }
        self.edge_spans = merged_edges.into();
    }

    pub fn has_stale_edges(&self, rules_fingerprint: RulesFingerprint) -> bool {
        !self.edge_spans.is_empty() && self.edge_rules_fingerprint != rules_fingerprint
    }

    /// Applies `redact_edge` to each edge span, unless they were all redacted under
    /// `rules_fingerprint` already.
    pub fn redact_edges(
        &mut self,
        rules_fingerprint: RulesFingerprint,
        mut redact_edge: impl FnMut(&[u8]) -> Option<Vec<u8>>,
    ) {
        if self.has_stale_edges(rules_fingerprint) {
            let edge_spans = std::mem::take(&mut self.edge_spans).into_iter();
            self.add_edges(edge_spans.map(|edge_span| {
                (
                    redact_edge(&edge_span).map_or(edge_span, Vec::into_boxed_slice),
                    rules_fingerprint,
                )
            }));
        }
    }

    pub fn has_expired_edges(&self, clock: Clock, now: Instant) -> bool {
        self.edge_spans
            .iter()
            .any(|edge_span| self.is_expired(edge_span, clock, now))
    }

    pub fn remove_expired_edges(&mut self, clock: Clock, now: Instant) {
        let edge_spans = std::mem::take(&mut self.edge_spans).into_iter();
        self.edge_spans = edge_spans
            .filter(|edge_span| !self.is_expired(edge_span, clock, now))
            .collect();
    }

    /// The end time comes from another proxy's clock, which may be ahead, so `last_arrival_at` caps
    /// it.
    fn is_expired(&self, edge_span: &[u8], clock: Clock, now: Instant) -> bool {
        let end_times = [
            clock.to_instant(Timestamp(
                SpanHeader::parse(edge_span).end_nanos / NANOS_PER_MILLI,
            )),
            self.last_arrival_at,
        ];
        let ended_at = end_times
            .into_iter()
            .filter(|time| *time > Instant::ZERO)
            .min()
            .unwrap_or(Instant::ZERO);
        now.duration_since(ended_at) >= EDGE_RETENTION
    }

    pub fn merge_from(&mut self, other: Self) {
        self.own_id_state = self.own_id_state.max(other.own_id_state);
        let merged_turns: BTreeSet<_> = self
            .uncertain_turns
            .iter()
            .chain(&other.uncertain_turns)
            .copied()
            .collect();
        self.uncertain_turns = merged_turns.into_iter().collect();
        self.own_id_spans.add_ids(other.own_id_spans.0);
        self.continuation_spans.add_ids(other.continuation_spans.0);
        self.unended_spans.add_ids(other.unended_spans.0);
        self.add_edges(
            other
                .edge_spans
                .into_iter()
                .map(|edge_span| (edge_span, other.edge_rules_fingerprint)),
        );
        self.was_complete |= other.was_complete;
        self.is_generated_id |= other.is_generated_id;
        self.late_write_deadline = self.late_write_deadline.max(other.late_write_deadline);
        self.shape = self.shape.merge_with(other.shape);
        self.sessions
            .add_sessions(other.sessions.as_slice().iter().copied());
        self.last_arrival_at = self.last_arrival_at.max(other.last_arrival_at);
    }

    pub fn compute_memory_bytes(&self) -> usize {
        let edge_bytes: usize = self
            .edge_spans
            .iter()
            .map(|edge_span| edge_span.len() + 32)
            .sum();
        let span_count = self.own_id_spans.0.len()
            + self.continuation_spans.0.len()
            + self.unended_spans.0.len();
        16 + 8 * span_count
            + 16 * self.uncertain_turns.len()
            + edge_bytes
            + self.sessions.compute_memory_bytes()
    }
}

#[derive(Clone, Copy)]
pub struct ReleasedTurn {
    pub trace: TraceId,
    pub is_closed: bool,
    /// Only valid if `is_closed`.
    pub status: TurnDeliveryStatus,
}

pub struct Tombstones {
    /// Only this type's methods change it, since they also update `sessions`.
    pub traces: GenerationalCache<TraceId, Tombstone>,
    sessions: SessionIndex,
    pub evicted_ids: EvictedIdSet,
    pub released_turns: GenerationalCache<TurnKey, ReleasedTurn>,
    /// The trace that this replica has assigned to each turn of its shards.
    pub routes: GenerationalCache<TurnKey, TraceId>,
    /// Routes that went to a shard's new owner. A proxy that still asks here must get the same
    /// answer.
    pub moved_routes: GenerationalCache<TurnKey, TraceId>,
}

impl Tombstones {
    pub fn new(capacity_bytes: usize, seed: u64) -> Self {
        let mut tombstones = Self {
            traces: GenerationalCache::new(0, seed, Tombstone::compute_memory_bytes),
            sessions: SessionIndex::default(),
            evicted_ids: EvictedIdSet::new(seed),
            released_turns: GenerationalCache::new(0, seed, |_| 0),
            routes: GenerationalCache::new(0, seed, |_| 0),
            moved_routes: GenerationalCache::new(0, seed, |_| 0),
        };
        tombstones.set_capacity(capacity_bytes);
        tombstones
    }

    pub fn set_capacity(&mut self, capacity_bytes: usize) {
        self.traces.capacity_bytes = capacity_bytes / 2;
        self.evicted_ids.capacity_bytes = capacity_bytes / 4;
        self.released_turns.capacity_bytes = capacity_bytes / 8;
        self.routes.capacity_bytes = capacity_bytes / 12;
        self.moved_routes.capacity_bytes = capacity_bytes / 24;
    }

    pub fn compute_memory_bytes(&self) -> usize {
        self.traces.compute_memory_bytes()
            + self.evicted_ids.compute_memory_bytes()
            + self.released_turns.compute_memory_bytes()
            + self.routes.compute_memory_bytes()
            + self.moved_routes.compute_memory_bytes()
    }

    pub fn insert(&mut self, id: TraceId, tombstone: Tombstone) {
        self.remove(id);
        self.sessions.add_trace(id, &tombstone.sessions);
        let mut evict_tombstone = |(id, evicted_tombstone): (TraceId, Tombstone)| {
            self.sessions.remove(id, &evicted_tombstone.sessions);
            self.evicted_ids
                .insert(id.compute_digest(), evicted_tombstone.is_generated_id);
        };
        // One very large tombstone must not evict all the others.
        if tombstone.compute_memory_bytes() > self.traces.capacity_bytes / 2 {
            evict_tombstone((id, tombstone));
        } else {
            self.traces.insert(id, tombstone, evict_tombstone);
        }
    }

    pub fn get(&self, id: TraceId) -> Option<Tombstone> {
        self.traces
            .get(&id)
            .cloned()
            .or_else(|| self.get_evicted_tombstone(id))
    }

    pub fn take_tombstone(&mut self, id: TraceId) -> Option<Tombstone> {
        self.remove(id).or_else(|| self.get_evicted_tombstone(id))
    }

    pub fn remove(&mut self, id: TraceId) -> Option<Tombstone> {
        self.traces
            .remove(&id)
            .inspect(|tombstone| self.sessions.remove(id, &tombstone.sessions))
    }

    pub fn remove_expired_edges(&mut self, id: TraceId, clock: Clock, now: Instant) {
        self.traces
            .shrink_value(&id, |tombstone| tombstone.remove_expired_edges(clock, now));
    }

    /// The route has gone to the new owner of its shard.
    pub fn retire_route(&mut self, turn: TurnKey) {
        if let Some(trace_id) = self.routes.remove(&turn) {
            self.moved_routes.insert(turn, trace_id, drop);
        }
    }

    pub fn sessions(&self) -> &SessionIndex {
        &self.sessions
    }

    fn get_evicted_tombstone(&self, id: TraceId) -> Option<Tombstone> {
        let create_closed_tombstone = || Tombstone {
            own_id_state: OwnIdState::Closed(ContinuationCause::Forgotten),
            ..Tombstone::default()
        };
        self.evicted_ids
            .contains(id.compute_digest())
            .then(create_closed_tombstone)
    }

    /// The trace that the turn was first seen under, which is `observed.trace` if the turn is new.
    pub fn resolve_route(&mut self, observed_route: TurnRoute) -> TraceId {
        self.routes
            .get(&observed_route.turn)
            .copied()
            .unwrap_or_else(|| {
                let trace_id = self
                    .moved_routes
                    .remove(&observed_route.turn)
                    .unwrap_or(observed_route.trace);
                self.routes.insert(observed_route.turn, trace_id, drop);
                trace_id
            })
    }
}
