//! What backfill reads of the assembler's state, and the commands that it returns.

use crate::cluster::ShardTable;
use crate::config::Settings;
use crate::ids::TurnRoute;
use crate::metrics::MetricBuffer;
use crate::otlp::batch::Batch;
use crate::sharing::message::QueryReply;
use crate::store::TraceStore;
use crate::time::{Instant, Timestamp};

/// The assembler applies these in order.
pub enum BackfillCommand {
    /// Merge the read-back of a turn of a held trace.
    MergeReadBack(TurnRoute, Batch),
    /// Push a held trace without the read-back of this turn. The string is the cause, for the log.
    AbandonReadBack(TurnRoute, String),
    /// The same for every trace that has been queued for a read-back since before this time.
    AbandonQueuedReadBacks(Instant, String),
    /// Store a turn that no export brought. Its trace has had no unrecorded push since
    /// `push_history_start`.
    MergeRecovered {
        route: TurnRoute,
        spans: Batch,
        push_history_start: Timestamp,
    },
    /// Store a turn and push it again. With `should_replace`, the push may erase other spans.
    MergeResent {
        route: TurnRoute,
        spans: Batch,
        should_replace: bool,
    },
    /// Record the trace of a turn, unless one is recorded.
    RouteTurn(TurnRoute),
    Reply(QueryReply),
}

/// The inputs of one call into backfill, and its outputs.
pub struct BackfillContext<'a> {
    pub store: &'a TraceStore,
    pub shard_table: &'a ShardTable,
    pub now: Instant,
    pub metrics: &'a mut MetricBuffer,
    pub commands: Vec<BackfillCommand>,
}

impl<'a> BackfillContext<'a> {
    pub fn settings(&self) -> &'a Settings {
        self.store.settings()
    }

    pub fn is_clustered(&self) -> bool {
        self.settings().assemblers.is_some()
    }

    pub fn to_instant(&self, timestamp: u64) -> Instant {
        self.store.clock().to_instant(Timestamp(timestamp))
    }

    pub fn to_timestamp(&self, instant: Instant) -> Timestamp {
        self.store.clock().to_timestamp(instant)
    }
}
