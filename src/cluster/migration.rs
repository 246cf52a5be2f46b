//! Migrates a shard's entries to its new owner.
//!
//! Otherwise two owners would each push their part of a trace, and erase each other's spans. An
//! entry stays in the store, and so in the journal, until its new owner has acknowledged a copy.

use std::collections::BTreeSet;

use prost::Message;

use super::calls::{ADOPT_PATH, OWNER_PATH, create_call, create_post_call, describe_failure};
use super::shard_table::{PROBE_INTERVAL, Replica, ShardTable};
use crate::budget::Budget;
use crate::config::Settings;
use crate::health::UpstreamHealth;
use crate::http::{Call, Response};
use crate::ids::{Shard, ShardSet, TraceId};
use crate::record::{self, CompletedShard};
use crate::store::{StoreEvent, StoreKey, TraceStore};
use crate::time::{Instant, Millis};

/// The delay after a search that found nothing to send, since each search visits every trace.
const SEARCH_INTERVAL: Millis = 100;
const MAX_CHUNK_BYTES: usize = 1 << 20;

struct ChunkInFlight {
    shard: Shard,
    store_keys: BTreeSet<StoreKey>,
    /// Traces that changed after they were copied. They stay in the store, and are sent again.
    changed_traces: BTreeSet<TraceId>,
    is_last: bool,
}

#[derive(Default)]
pub struct ShardMigration {
    pub shard_table: ShardTable,
    /// Applies to the current probe round. A stopping process has no time for a confirming round.
    skip_confirmation: bool,
    shards_to_probe: Vec<Shard>,
    probes_in_flight: usize,
    /// `None` if a probe round is due immediately.
    next_probe_at: Option<Instant>,
    next_search_at: Instant,
    chunk_in_flight: Option<ChunkInFlight>,
    upstream_health: UpstreamHealth,
}

impl ShardMigration {
    pub fn schedule_probe_round(&mut self) {
        self.next_probe_at = None;
        self.skip_confirmation = true;
    }

    /// Whether every shard has been probed since [`Self::schedule_probe_round`], and every entry
    /// that can move has moved.
    pub fn is_done(&self, store: &TraceStore) -> bool {
        let has_probed = self.next_probe_at.is_some()
            && self.shards_to_probe.is_empty()
            && self.probes_in_flight == 0;
        has_probed && !self.has_chunk_in_flight() && self.poll_timeout(store).is_none()
    }

    pub fn has_chunk_in_flight(&self) -> bool {
        self.chunk_in_flight.is_some()
    }

    /// Whether trace `trace_id` is in the in-flight chunk. It must not be pushed, since its new
    /// owner may be pushing it.
    pub fn is_in_flight(&self, trace_id: TraceId) -> bool {
        self.chunk_in_flight
            .as_ref()
            .is_some_and(|chunk| chunk.store_keys.contains(&StoreKey::Trace(trace_id)))
    }

    pub fn last_error(&self) -> Option<&str> {
        self.upstream_health.last_error()
    }

    /// Probes are not included, since they tolerate a second's delay.
    pub fn poll_timeout(&self, store: &TraceStore) -> Option<Instant> {
        self.shard_table
            .iter_outgoing_shards(store.shards())
            .next()
            .map(|_| self.next_search_at)
    }

    #[inline]
    pub fn handle_store_event(&mut self, event: &StoreEvent) {
        if let Some(chunk) = &mut self.chunk_in_flight
            && let StoreEvent::SpanAdded { trace, .. }
            | StoreEvent::EntryChanged(StoreKey::Trace(trace), _) = event
            && Shard::from_id(&trace.0) == chunk.shard
        {
            chunk.changed_traces.insert(*trace);
        }
    }

    /// Every shard is probed, since one that has just moved from a peer may have pushes that this
    /// replica has no record of.
    pub fn poll_probe(&mut self, settings: &Settings, now: Instant) -> Option<(Shard, Call)> {
        if self.next_probe_at.is_none_or(|due_at| now >= due_at) && self.probes_in_flight == 0 {
            self.skip_confirmation &= self.next_probe_at.is_none();
            self.next_probe_at = Some(now + PROBE_INTERVAL);
            self.shards_to_probe = ShardSet::ALL.iter().collect();
        }
        let shard = self.shards_to_probe.pop()?;
        self.probes_in_flight += 1;
        Some((
            shard,
            create_call(settings, shard, "GET", OWNER_PATH.into()),
        ))
    }

    /// `instance_id` identifies this process. Returns whether a peer owns the shard.
    pub fn handle_probe_response(
        &mut self,
        shard: Shard,
        response: &Response,
        store: &TraceStore,
        instance_id: u64,
        now: Instant,
    ) -> bool {
        self.probes_in_flight -= 1;
        let owner = match response.body.as_slice().try_into().map(u64::from_le_bytes) {
            Ok(owner_instance_id) if response.is_success() && owner_instance_id == instance_id => {
                Some(Replica::Local)
            }
            Ok(owner_instance_id) if response.is_success() => {
                Some(Replica::Peer(owner_instance_id))
            }
            _ => None,
        };
        self.shard_table.on_probe(
            shard,
            owner,
            store.watermarks().get_push_history_start(shard),
            self.skip_confirmation,
            now,
        );
        if self.probes_in_flight == 0 && self.shards_to_probe.is_empty() {
            self.shard_table.on_last_probe(now);
        }
        if owner.is_none() {
            self.upstream_health
                .record_error(describe_failure(response), now);
        }
        matches!(owner, Some(Replica::Peer(_)))
    }

    /// Returns the call that sends the next chunk. A shard's last chunk carries the start of its
    /// push history.
    pub fn poll_chunk(&mut self, store: &TraceStore, now: Instant) -> Option<Call> {
        if self.has_chunk_in_flight() || now < self.poll_timeout(store)? {
            return None;
        }
        let settings = store.settings();
        let max_bytes = MAX_CHUNK_BYTES
            .min(Budget::from_settings(settings).in_flight_bytes / 2)
            .min(settings.receive.max_body.to_usize() / 2);
        for (shard, history_start) in self.shard_table.iter_outgoing_shards(store.shards()) {
            let record::Chunk {
                snapshot: mut state,
                keys,
                is_last,
            } = record::build_chunk(store, ShardSet::from_shard(shard), max_bytes);
            if is_last || !keys.is_empty() {
                let completed_shard =
                    history_start
                        .filter(|_| is_last)
                        .map(|push_history_start| CompletedShard {
                            shard: shard.0.into(),
                            push_history_start: push_history_start.0,
                        });
                state.completed_shards.extend(completed_shard);
                self.chunk_in_flight = Some(ChunkInFlight {
                    shard,
                    store_keys: keys.into_iter().collect(),
                    changed_traces: BTreeSet::new(),
                    is_last,
                });
                return Some(create_post_call(
                    settings,
                    shard,
                    ADOPT_PATH,
                    state.encode_to_vec(),
                ));
            }
        }
        self.next_search_at = now + SEARCH_INTERVAL;
        None
    }

    /// Returns the shard, and the keys of the acknowledged entries that have not changed since they
    /// were copied.
    pub fn handle_chunk_response(
        &mut self,
        response: &Response,
        now: Instant,
    ) -> Option<(Shard, BTreeSet<StoreKey>)> {
        let ChunkInFlight {
            shard,
            store_keys: mut keys,
            changed_traces,
            is_last,
        } = self.chunk_in_flight.take()?;
        self.shard_table
            .on_chunk_sent(shard, response.is_success(), is_last);
        if response.is_success() {
            keys.retain(|key| !matches!(key, StoreKey::Trace(trace_id) if changed_traces.contains(trace_id)));
            return Some((shard, keys));
        }
        self.upstream_health
            .record_error(describe_failure(response), now);
        if let Some(error) = self.upstream_health.poll_error_to_log(now) {
            log::warn!(
                "wholetrace: cannot migrate the traces of shard {} to its new owner: {error}",
                shard.0
            );
        }
        None
    }
}
