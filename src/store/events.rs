//! What the store reports: which of its entries are dirty, and what happened that is counted or
//! logged.

use super::history::CompletedPush;
use super::push::PushResult;
use crate::ids::{SpanId, TraceId, TurnKey};
use crate::time::Millis;

/// Names one entry of the store.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum StoreKey {
    /// A held trace, its tombstone, or the absence of both.
    Trace(TraceId),
    ReleasedTurn(TurnKey),
    Route(TurnKey),
    EvictedIds {
        digests: Vec<u64>,
        is_generated: bool,
    },
}

/// How much of a trace differs from its last record.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum DirtyLevel {
    /// Spans were added, and nothing else changed.
    #[default]
    Spans,
    State,
    /// No earlier record is valid.
    WholeEntry,
}

pub enum StoreEvent {
    SpanAdded {
        trace: TraceId,
        span: SpanId,
        turn: Option<TurnKey>,
    },
    EntryChanged(StoreKey, DirtyLevel),
    /// Spans or tags were removed, so the records that have them should be deleted.
    ContentRemoved,
    SpansReceived {
        accepted_count: u64,
        duplicate_count: u64,
        backfilled_count: u64,
    },
    /// Only a trace that is skipped or sampled out is released with undelivered spans.
    TraceReleased {
        undelivered_count: u32,
        is_sampled_out: bool,
    },
    /// `delivery_delay` is the time since the trace's last span arrived.
    PushFinished {
        trace: TraceId,
        completed_push: CompletedPush,
        result: PushResult,
        delivery_delay: Millis,
    },
    /// The span was too large for one request. It was cut, or else dropped; `is_lost` if it was
    /// never delivered.
    SpanTrimmed {
        trace: TraceId,
        span: SpanId,
        is_trimmed: bool,
        is_lost: bool,
    },
    ReadFailed {
        trace: TraceId,
        cause: String,
    },
    /// A push of an unfinished trace started after `assemble.idle`.
    IdlePushStarted(TraceId),
    EarlySendsStarted {
        trace_count: usize,
    },
}
