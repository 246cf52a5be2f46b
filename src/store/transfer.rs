//! Entries that leave the store for a record, and entries that a record brings into it.

use std::rc::Rc;

use super::events::{DirtyLevel, StoreEvent, StoreKey};
use super::origins::Origin;
use super::tombstones::Tombstone;
use super::trace::Trace;
use super::trace_store::TraceStore;
use crate::ids::{Shard, ShardSet, TraceId, TurnRoute};
use crate::redaction::RulesFingerprint;
use crate::time::{DAY, Instant, Timestamp};

const MAX_DIGESTS_PER_KEY: usize = 1 << 12;

impl TraceStore {
    /// The entries of `shards` that are not held traces. Each kind is listed oldest first.
    pub fn iter_tombstone_keys(&self, shards: ShardSet) -> impl Iterator<Item = StoreKey> {
        let tombstones = &self.tombstones;
        let is_selected = move |key: &[u8; 16]| shards.contains(Shard::from_id(key));
        let trace_keys = tombstones
            .traces
            .keys()
            .filter(move |id| is_selected(&id.0))
            .copied()
            .map(StoreKey::Trace);
        let released_turns = tombstones
            .released_turns
            .iter()
            .filter(move |(_, turn)| is_selected(&turn.trace.0));
        let route_keys = tombstones
            .routes
            .keys()
            .filter(move |turn| is_selected(&turn.0))
            .copied()
            .map(StoreKey::Route);
        let evicted_id_keys = [false, true].into_iter().flat_map(move |is_generated| {
            let mut digests = tombstones
                .evicted_ids
                .iter(is_generated)
                .filter(move |digest| shards.contains(Shard::from_digest(*digest)))
                .peekable();
            std::iter::from_fn(move || {
                digests.peek()?;
                Some(StoreKey::EvictedIds {
                    digests: digests.by_ref().take(MAX_DIGESTS_PER_KEY).collect(),
                    is_generated,
                })
            })
        });
        trace_keys
            .chain(released_turns.map(|(key, _)| StoreKey::ReleasedTurn(*key)))
            .chain(route_keys)
            .chain(evicted_id_keys)
    }

    /// Deletes an entry that is now stored elsewhere. It leaves no tombstone.
    pub fn remove_entry(&mut self, key: StoreKey) {
        match &key {
            StoreKey::Trace(id) => {
                self.remove(*id);
                self.tombstones.remove(*id);
                self.mark_dirty(*id, DirtyLevel::WholeEntry);
            }
            StoreKey::ReleasedTurn(turn) => _ = self.tombstones.released_turns.remove(turn),
            StoreKey::Route(turn) => self.tombstones.retire_route(*turn),
            StoreKey::EvictedIds { digests, .. } => self.tombstones.evicted_ids.remove(digests),
        }
    }

    /// Removes `shard` from [`Self::shards`] if it has no entry left.
    pub fn prune_shard(&mut self, shard: Shard) {
        let has_traces = self
            .iter()
            .any(|(trace, _)| Shard::from_id(&trace.id().0) == shard);
        let has_entries = has_traces
            || self
                .iter_tombstone_keys(ShardSet::from_shard(shard))
                .next()
                .is_some();
        self.shards.set_membership(shard, has_entries);
    }

    /// For when a journal exists and cannot be read, so that any trace may have been pushed before.
    pub fn invalidate_push_history(&mut self, now: Instant) {
        for shard in ShardSet::ALL.iter() {
            self.watermarks
                .set_push_history_start(shard, self.clock.to_timestamp(now) + DAY);
        }
    }

    pub fn intern_origin(
        &mut self,
        bytes: &[u8],
        rules_fingerprint: RulesFingerprint,
    ) -> Rc<Origin> {
        self.origins.intern_origin(bytes, rules_fingerprint)
    }

    /// Merges with what is held or was released, since spans of one trace may have reached two
    /// assemblers.
    pub fn merge_trace(&mut self, trace: Trace, now: Instant) {
        let id = trace.id();
        self.mark_dirty(id, DirtyLevel::WholeEntry);
        if self.get(id).is_none() && self.tombstones.get(id).is_none() {
            return self.insert(trace, now);
        }
        self.ensure_trace(id, trace.timing().last_arrival_at);
        for turn in trace.turns().keys() {
            self.index_turn(*turn, id);
        }
        let duplicate_count = self
            .update_trace(id, now, |stored_trace| stored_trace.merge_from(trace))
            .unwrap_or(0)
            .into();
        self.emit_event(StoreEvent::SpansReceived {
            accepted_count: 0,
            duplicate_count,
            backfilled_count: 0,
        });
    }

    pub fn merge_tombstone(&mut self, id: TraceId, mut tombstone: Tombstone, now: Instant) {
        if self.get(id).is_some() {
            return self.merge_trace(
                self.create_empty_trace(id, Some(tombstone), Instant::ZERO),
                now,
            );
        }
        tombstone.merge_from(self.tombstones.take_tombstone(id).unwrap_or_default());
        self.tombstones.insert(id, tombstone);
        self.shards.set_membership(Shard::from_id(&id.0), true);
        self.mark_dirty(id, DirtyLevel::WholeEntry);
    }

    pub fn merge_evicted_ids(&mut self, digests: Vec<u64>, is_generated: bool) {
        for digest in &digests {
            self.tombstones.evicted_ids.insert(*digest, is_generated);
            self.shards
                .set_membership(Shard::from_digest(*digest), true);
        }
        if !digests.is_empty() {
            self.emit_event(StoreEvent::EntryChanged(
                StoreKey::EvictedIds {
                    digests,
                    is_generated,
                },
                DirtyLevel::State,
            ));
        }
    }

    /// Replaces any route that the turn has here, since its previous owner saw it first.
    pub fn merge_route(&mut self, route: TurnRoute) {
        self.tombstones.routes.remove(&route.turn);
        self.tombstones.moved_routes.remove(&route.turn);
        self.route_turn(route);
    }

    /// The previous owner of `shard` has sent all its entries, which record every push since
    /// `history_start`.
    pub fn complete_shard(&mut self, shard: Shard, history_start: Timestamp, now: Instant) {
        self.watermarks.set_push_history_start(shard, history_start);
        for id in self
            .iter()
            .filter(|(trace, _)| trace.provenance().push_history_start > history_start)
            .map(|(trace, _)| trace.id())
            .filter(|id| Shard::from_id(&id.0) == shard)
            .collect::<Vec<_>>()
        {
            self.update_trace_durably(id, now, |trace| trace.extend_push_history(history_start));
        }
    }
}
