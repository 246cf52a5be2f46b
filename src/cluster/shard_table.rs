//! Shard ownership as observed by probes: each shard's owner, when that last changed, and whether a
//! replica is absent.

use std::collections::BTreeSet;

use crate::ids::{Shard, ShardSet};
use crate::time::{Instant, MINUTE, Millis, SECOND, Timestamp};

pub const PROBE_INTERVAL: Millis = 2 * SECOND;
/// The time within which every replica detects an ownership change and starts to migrate its
/// entries.
const OWNERSHIP_SETTLE_TIME: Millis = 20 * SECOND;
/// The maximum time to wait for an absent replica, which may have delivered a turn.
const ABSENT_REPLICA_TIMEOUT: Millis = 5 * MINUTE;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Replica {
    Local,
    /// Identified by its instance id, which is unique to each process.
    Peer(u64),
}

/// The replica that is responsible for a turn's delivery.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TurnResponsibility {
    Local,
    Peer,
    /// Not this replica so far, but the turn's shard may still move to it.
    Undecided,
}

#[derive(Clone, Copy, Default)]
struct ShardState {
    /// The last replica that responded to a probe.
    owner: Option<Replica>,
    is_responding: bool,
    /// The time of the first probe, or of the last change of `owner`.
    owner_changed_at: Option<Instant>,
    /// The latest time at which this replica may have owned the shard. A probe result is valid for
    /// `PROBE_INTERVAL`.
    local_until: Instant,
    /// The latest time at which a peer may have owned the shard, which includes all time before the
    /// first probe.
    peer_until: Instant,
    /// Two consecutive probes reached a peer. Proxies disagree briefly after each change, which
    /// must not start a migration.
    is_peer_confirmed: bool,
    /// The start of the shard's push history, if the shard moved from this replica and its new
    /// owner has not yet received that time.
    history_start: Option<Timestamp>,
}

impl ShardState {
    fn is_settled(&self, now: Instant) -> bool {
        self.is_responding
            && self
                .owner_changed_at
                .is_some_and(|changed_at| now >= changed_at + OWNERSHIP_SETTLE_TIME)
    }
}

#[derive(Default)]
pub struct ShardTable {
    shard_states: [ShardState; Shard::TOTAL_COUNT as usize],
    /// The number of other replicas that own a shard.
    peer_count: usize,
    /// The peak `peer_count` within `ABSENT_REPLICA_TIMEOUT`.
    peak_peer_count: usize,
    peak_observed_at: Instant,
    last_adoption_at: Instant,
}

impl ShardTable {
    /// Records a probe of `shard`. `history_start` is the start of its push history in this
    /// replica's store. With `skip_confirmation`, one response confirms a peer.
    pub fn on_probe(
        &mut self,
        shard: Shard,
        responder: Option<Replica>,
        history_start: Timestamp,
        skip_confirmation: bool,
        now: Instant,
    ) {
        let Some(shard_state) = self.shard_states.get_mut(usize::from(shard.0)) else {
            return;
        };
        shard_state.is_peer_confirmed = matches!(responder, Some(Replica::Peer(_)))
            && (skip_confirmation || matches!(shard_state.owner, Some(Replica::Peer(_))));
        match responder {
            Some(Replica::Local) => shard_state.local_until = now + PROBE_INTERVAL,
            Some(Replica::Peer(_)) => shard_state.peer_until = now + PROBE_INTERVAL,
            None => {}
        }
        if shard_state.owner_changed_at.is_none() {
            shard_state.peer_until = shard_state.peer_until.max(now);
        }
        if shard_state.owner_changed_at.is_none()
            || responder.is_some() && responder != shard_state.owner
        {
            // This replica's push history is valid only for its immediate successor as owner.
            shard_state.history_start =
                (shard_state.owner == Some(Replica::Local)).then_some(history_start);
            shard_state.owner = responder;
            shard_state.owner_changed_at = Some(now);
        }
        shard_state.is_responding = responder.is_some();
    }

    /// Counts peers at the end of a probe round, since within a round a restarted replica appears
    /// under two instance ids.
    pub fn on_last_probe(&mut self, now: Instant) {
        let peer_instances = self
            .shard_states
            .iter()
            .filter(|state| state.is_responding)
            .filter_map(|state| match state.owner? {
                Replica::Local => None,
                Replica::Peer(instance_id) => Some(instance_id),
            });
        self.peer_count = peer_instances.collect::<BTreeSet<_>>().len();
        if self.peer_count >= self.peak_peer_count
            || now >= self.peak_observed_at + ABSENT_REPLICA_TIMEOUT
        {
            self.peak_peer_count = self.peer_count;
            self.peak_observed_at = now;
        }
    }

    /// The shards of confirmed peers that have entries in `held_shards` or a history start to send,
    /// each with that start.
    pub fn iter_outgoing_shards(
        &self,
        held_shards: ShardSet,
    ) -> impl Iterator<Item = (Shard, Option<Timestamp>)> {
        ShardSet::ALL
            .iter()
            .zip(&self.shard_states)
            .filter(|(_, state)| state.is_peer_confirmed)
            .map(|(shard, state)| (shard, state.history_start))
            .filter(move |(shard, history_start)| {
                held_shards.contains(*shard) || history_start.is_some()
            })
    }

    /// Records a peer's response to a chunk of `shard`. `is_last` is true if that chunk carried the
    /// history start.
    pub fn on_chunk_sent(&mut self, shard: Shard, is_accepted: bool, is_last: bool) {
        if let Some(shard_state) = self.shard_states.get_mut(usize::from(shard.0)) {
            shard_state.is_peer_confirmed &= is_accepted;
            shard_state
                .history_start
                .take_if(|_| is_accepted && is_last);
        }
    }

    /// Records that a peer has migrated traces to this replica, and may send more.
    pub fn on_adoption(&mut self, now: Instant) {
        self.last_adoption_at = now;
    }

    /// For a turn whose key is in `shard`. Replicas read the feed independently, so one that owned
    /// the shard at or after `ended_at` stays responsible: the next owner's feed cursor may already
    /// be past the turn.
    pub fn get_responsibility(
        &self,
        shard: Shard,
        ended_at: Instant,
        now: Instant,
    ) -> TurnResponsibility {
        match self.shard_states.get(usize::from(shard.0)) {
            Some(shard_state)
                if shard_state.owner == Some(Replica::Local)
                    || ended_at < shard_state.local_until =>
            {
                TurnResponsibility::Local
            }
            Some(shard_state) if shard_state.is_settled(now) => TurnResponsibility::Peer,
            _ => TurnResponsibility::Undecided,
        }
    }

    /// Whether a peer may hold a turn whose trace is in `shard`, and may still migrate it to this
    /// replica.
    pub fn may_be_on_peer(&self, shard: Shard, ended_at: Instant, now: Instant) -> bool {
        match self.shard_states.get(usize::from(shard.0)) {
            Some(ShardState {
                owner_changed_at: None,
                ..
            })
            | None => true,
            Some(ShardState { peer_until, .. }) => {
                now < *peer_until
                    || ended_at < *peer_until
                        && now < *peer_until + ABSENT_REPLICA_TIMEOUT
                        && !self.is_converged(now)
            }
        }
    }

    /// Whether no replica is absent, and each has had time to migrate its entries of other
    /// replicas' shards.
    fn is_converged(&self, now: Instant) -> bool {
        self.peer_count >= self.peak_peer_count
            && now >= self.last_adoption_at + 2 * PROBE_INTERVAL
            && self.shard_states.iter().all(|state| state.is_settled(now))
    }
}

#[cfg(test)]
mod tests {
    use super::Replica::{Local, Peer};
    use super::*;

    const START_TIME: Instant = Instant(1000 * MINUTE);

    /// Runs probe rounds for `duration_seconds`, in which `owners[n % 3]` responds for shard `n`.
    fn run_probes(
        shard_table: &mut ShardTable,
        now: &mut Instant,
        owners: [Option<Replica>; 3],
        duration_seconds: u64,
    ) {
        for _ in 0..duration_seconds * SECOND / PROBE_INTERVAL {
            *now = *now + PROBE_INTERVAL;
            for shard in ShardSet::ALL.iter() {
                shard_table.on_probe(
                    shard,
                    owners[usize::from(shard.0 % 3)],
                    Timestamp::ZERO,
                    false,
                    *now,
                );
            }
            shard_table.on_last_probe(*now);
        }
    }

    fn create_settled_table() -> (ShardTable, Instant) {
        let mut shard_table = ShardTable::default();
        let mut now = START_TIME;
        run_probes(
            &mut shard_table,
            &mut now,
            [Local, Peer(1), Peer(2)].map(Some),
            60,
        );
        (shard_table, now)
    }

    #[test]
    fn absent_replica_times_out_after_five_minutes() {
        let (mut shard_table, mut now) = create_settled_table();
        let settled_at = now;
        let owners = [Local, Local, Peer(2)].map(Some);
        run_probes(&mut shard_table, &mut now, owners, 290);
        let shard_end_times = [
            (Shard(1), settled_at),
            (Shard(1), now),
            (Shard(0), settled_at),
        ];
        assert_eq!(
            shard_end_times
                .map(|(shard, ended_at)| shard_table.may_be_on_peer(shard, ended_at, now)),
            [true, false, false]
        );
        run_probes(&mut shard_table, &mut now, owners, 20);
        assert!(!shard_table.may_be_on_peer(Shard(1), settled_at, now));
    }

    #[test]
    fn restarted_replica_waits_for_convergence() {
        let mut shard_table = ShardTable::default();
        let mut now = START_TIME;
        let owners = [Local, Peer(1), Peer(2)].map(Some);
        run_probes(
            &mut shard_table,
            &mut now,
            [Peer(1), Peer(1), Peer(2)].map(Some),
            4,
        );
        run_probes(&mut shard_table, &mut now, owners, 10);
        assert!(shard_table.may_be_on_peer(Shard(0), START_TIME, now));
        run_probes(&mut shard_table, &mut now, owners, 20);
        assert!(!shard_table.may_be_on_peer(Shard(0), START_TIME, now));
        shard_table.on_adoption(now);
        assert!(shard_table.may_be_on_peer(Shard(0), START_TIME, now));
    }

    #[test]
    fn responsibility_moves_only_to_settled_peers() {
        let (mut shard_table, mut now) = create_settled_table();
        let settled_at = now;
        let get_responsibilities = |shard_table: &ShardTable, ended_at, now| {
            [0, 1, 2].map(|shard_index| {
                shard_table.get_responsibility(Shard(shard_index), ended_at, now)
            })
        };
        assert_eq!(
            get_responsibilities(&shard_table, settled_at, now),
            [
                TurnResponsibility::Local,
                TurnResponsibility::Peer,
                TurnResponsibility::Peer
            ]
        );
        run_probes(
            &mut shard_table,
            &mut now,
            [Some(Peer(1)), Some(Peer(1)), None],
            10,
        );
        assert_eq!(
            get_responsibilities(&shard_table, now, now),
            [
                TurnResponsibility::Undecided,
                TurnResponsibility::Peer,
                TurnResponsibility::Undecided
            ]
        );
        run_probes(
            &mut shard_table,
            &mut now,
            [Peer(1), Peer(1), Peer(2)].map(Some),
            20,
        );
        assert_eq!(
            get_responsibilities(&shard_table, now, now),
            [TurnResponsibility::Peer; 3]
        );
        assert_eq!(
            shard_table.get_responsibility(Shard(0), settled_at, now),
            TurnResponsibility::Local
        );
    }
}
