//! The state of backfill that outlives a process or a module.

use std::rc::Rc;

#[derive(Clone, Default)]
pub struct BackfillState {
    /// Repeated in every segment of the journal, so it must stay small.
    pub feed_position: Option<FeedPosition>,
    /// Opaque to all but backfill. Written when it changes, and no later than the `feed_position`
    /// that follows it.
    pub verdict: Rc<Vec<u8>>,
}

/// How far the Runtime's feed of turns has been followed. Each time is a
/// [`crate::time::Timestamp`].
#[derive(Clone, PartialEq, prost::Message)]
pub struct FeedPosition {
    /// Every turn before it is resolved, or is in the verdict. Empty at the start of the feed.
    #[prost(string, tag = "1")]
    pub cursor: String,
    /// Turns that ended before this are not tracked.
    #[prost(uint64, tag = "2")]
    pub tracked_since: u64,
    /// The time of the last change before the cursor, for when the Runtime refuses that.
    #[prost(uint64, tag = "3")]
    pub changed_at: u64,
    /// The start of the push history, if the gaps in which no process wrote to the journal are
    /// ignored.
    #[prost(uint64, tag = "4")]
    pub push_history_start: u64,
    /// The start of the push history after the last gap. While a shard's history still starts
    /// there, a recovered turn uses `push_history_start`, since a turn that ended in a gap was most
    /// likely never exported.
    #[prost(uint64, tag = "5")]
    pub gap_end_at: u64,
}
