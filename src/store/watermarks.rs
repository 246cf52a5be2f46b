//! The times before which spans may have been lost, or pushed by another process.

use crate::ids::Shard;
use crate::time::Timestamp;

#[derive(Clone, Debug, Default)]
pub struct Watermarks {
    /// When this process, or the assembler that replaced a dead one, began.
    pub started_at: Timestamp,
    /// When an export was last refused. The Runtime may have dropped it.
    pub last_refusal_at: Timestamp,
    /// The end of the last time in which no process took exports, if that was long enough to lose
    /// some.
    pub export_gap_end: Timestamp,
    /// The same, for the proxies that forward to this one: when one last started, or refused an
    /// export.
    pub edge_export_gap_end: Timestamp,
    /// For each shard that another replica or process has owned: since when this state has a record
    /// of every push.
    shard_history_starts: [Option<Timestamp>; Shard::TOTAL_COUNT as usize],
}

impl Watermarks {
    pub fn get_push_history_start(&self, shard: Shard) -> Timestamp {
        self.shard_history_starts
            .get(usize::from(shard.0))
            .copied()
            .flatten()
            .unwrap_or(self.started_at)
    }

    pub fn set_push_history_start(&mut self, shard: Shard, history_start: Timestamp) {
        if let Some(entry) = self.shard_history_starts.get_mut(usize::from(shard.0)) {
            *entry = Some(history_start);
        }
    }

    /// The shards whose push history does not start at `started_at`.
    pub fn iter_shard_history_starts(&self) -> impl Iterator<Item = (Shard, Timestamp)> {
        (0..)
            .zip(self.shard_history_starts)
            .filter_map(|(shard, history_start)| Some((Shard(shard), history_start?)))
    }
}
