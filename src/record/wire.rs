//! The state that one assembler passes to another, across a module upgrade, between replicas, or
//! through the journal.
//!
//! Every later module must read this, and an earlier one skips the fields that it does not know. So
//! add fields under new tags, and keep the old ones conservative. Any other change needs a new
//! [`FORMAT_VERSION`], with a migration and a fixture for the old one.

use prost::Message;

use super::backfill_state::FeedPosition;
use crate::ids::{Id, TraceId, TurnKey, TurnRoute};
use crate::redaction::RulesFingerprint;
use crate::store::id_selection::ContinuationCause;
use crate::store::push::{PushOutcome, PushReason};
use crate::store::tombstones::ReleasedTurn;
use crate::store::turn::{Coverage, FirstTrace, TurnDeliveryStatus};

pub const FORMAT_VERSION: u32 = 1;

/// The bits of [`SavedSpan::flags`].
pub(super) mod span_bit {

    pub const OPEN_PART: u32 = 1;

    pub const CLOSED_PART: u32 = 1 << 1;
    pub const EXCLUDED_FROM_OPEN_PART: u32 = 1 << 2;
    /// In the closed part that [`SavedTrace::retry_id`] names.
    pub const RETRY_PART: u32 = 1 << 3;
    pub const IS_UNDELIVERED: u32 = 1 << 4;
}

/// The bits of [`SavedTurn::state_flags`].
pub(super) mod turn_bit {
    pub const IS_CLOSED: u32 = 1;
    pub const MAY_LACK_SPANS: u32 = 1 << 1;
    pub const PREDATES_STATE: u32 = 1 << 2;
    pub const READ_DONE: u32 = 1 << 3;
    pub const READ_FAILED: u32 = 1 << 4;
}

/// The bits of [`SavedTrace::state_flags`]. Bits 2, 3, 4 and 6 are reserved: earlier versions set
/// them.
pub(super) mod trace_bit {
    pub const IS_DIRTY: u32 = 1;
    pub const MUST_REPEAT: u32 = 1 << 1;
    pub const TURN_MOVED: u32 = 1 << 5;
    pub const WAS_DELIVERED: u32 = 1 << 7;
}

/// An enum that is stored as its index in `BY_NUMBER`.
pub(super) trait Numbered: Copy + PartialEq + 'static {
    const BY_NUMBER: &[Self];

    fn to_number(self) -> u32 {
        Self::BY_NUMBER
            .iter()
            .take_while(|variant| **variant != self)
            .count() as u32
    }

    fn from_number(number: u32) -> Option<Self> {
        Self::BY_NUMBER.get(number as usize).copied()
    }
}

macro_rules! numbered {
    ($($name:ident: $($variant:ident)*;)*) => {$(
        impl Numbered for $name {
            const BY_NUMBER: &[Self] = &[$(Self::$variant),*];
        }
        // Fails to compile when the enum gains a variant that has no number.
        const _: fn($name) = |($($name::$variant)|*)| ();
    )*};
}

numbered! {
    PushReason: Complete Late Idle Pressure Flush Backfill Overdue Repeat;
    PushOutcome: Delivered Failed Refused Expired;
    ContinuationCause: MaybeSentOpen MaybeSentIdle MaybeSentComplete Released Forgotten Unfinished TooLarge JournalBehind;
    Coverage: Verified Unchecked Suspect;
    FirstTrace: Unknown Other Current;
    TurnDeliveryStatus: Delivered Absent SampledOut Dropped ToRead Held;
}

/// One chunk. Each is self-contained, and chunks may be applied in any order.
#[derive(Clone, PartialEq, Message)]
pub struct Snapshot {
    #[prost(uint32, tag = "1")]
    pub version: u32,
    /// Resources and scopes, which spans refer to by index.
    #[prost(bytes = "vec", repeated, tag = "2")]
    pub(super) origins: Vec<Vec<u8>>,
    #[prost(message, repeated, tag = "3")]
    pub(super) traces: Vec<SavedTrace>,
    #[prost(message, repeated, tag = "4")]
    pub(super) tombstones: Vec<SavedTombstone>,
    #[prost(fixed64, repeated, tag = "5")]
    pub(super) evicted_ids: Vec<u64>,
    /// Packed pairs of a turn key and a trace id, as are the next two.
    #[prost(bytes = "vec", tag = "6")]
    pub(super) open_turns: Vec<u8>,
    #[prost(bytes = "vec", tag = "7")]
    pub(super) closed_turns: Vec<u8>,
    #[prost(bytes = "vec", tag = "8")]
    pub(super) packed_routes: Vec<u8>,
    /// The shards whose last entries are in this chunk.
    #[prost(message, repeated, tag = "9")]
    pub completed_shards: Vec<CompletedShard>,
    /// The end of the last time in which exports may have been lost.
    #[prost(uint64, tag = "10")]
    pub(super) export_gap_end: u64,
    /// As `evicted_ids`, for ids that no caller chose.
    #[prost(fixed64, repeated, tag = "11")]
    pub(super) evicted_generated_ids: Vec<u64>,
    /// In the last chunk of a handover: the state of the journal's writer.
    #[prost(bytes = "vec", tag = "12")]
    pub journal_position: Vec<u8>,
    /// There too, and in each segment of the journal.
    #[prost(message, optional, tag = "13")]
    pub feed_position: Option<FeedPosition>,
    /// A byte for each of `closed_turns`. A turn that has none, as from version 0.1.0, counts as
    /// delivered.
    #[prost(bytes = "vec", tag = "14")]
    pub(super) turn_statuses: Vec<u8>,
    /// For each of `origins`, the fingerprint of the rules that it and its spans were redacted
    /// under. Version 0.2.0 wrote none, so its spans are redacted again.
    #[prost(fixed64, repeated, tag = "15")]
    pub(super) origin_rules_fingerprints: Vec<u64>,
    /// See [`super::BackfillState::verdict`]. `None` where it has not changed.
    #[prost(bytes = "vec", optional, tag = "16")]
    pub verdict: Option<Vec<u8>>,
}

impl Snapshot {
    pub fn empty() -> Self {
        Self {
            version: FORMAT_VERSION,
            ..Self::default()
        }
    }

    pub(super) fn add_released_turn(&mut self, turn: TurnKey, released_turn: ReleasedTurn) {
        let packed_turns = if released_turn.is_closed {
            &mut self.closed_turns
        } else {
            &mut self.open_turns
        };
        TurnRoute {
            turn,
            trace: released_turn.trace,
        }
        .encode_into(packed_turns);
        self.turn_statuses.extend(
            released_turn
                .is_closed
                .then(|| released_turn.status.to_number() as u8),
        );
    }

    pub(super) fn get_origin_rules_fingerprint(&self, index: usize) -> RulesFingerprint {
        RulesFingerprint(
            self.origin_rules_fingerprints
                .get(index)
                .copied()
                .unwrap_or_default(),
        )
    }
}

pub(super) fn pack_ids<const N: usize>(ids: impl Iterator<Item = Id<N>>) -> Vec<u8> {
    ids.flat_map(|id| id.0).collect()
}

pub(super) fn unpack_ids<const N: usize>(packed_bytes: &[u8]) -> impl Iterator<Item = Id<N>> {
    packed_bytes.as_chunks().0.iter().copied().map(Id)
}

/// The one record type. A segment of the journal holds one. A handover and a migration send only
/// its `snapshot`.
#[derive(Clone, PartialEq, Message)]
pub struct Record {
    /// Its traces are merged with those that are held. In the journal it has none.
    #[prost(message, required, tag = "1")]
    pub snapshot: Snapshot,
    #[prost(message, repeated, tag = "2")]
    pub(super) traces: Vec<TraceRecord>,
    /// Packed ids of traces that are no longer held. Any tombstone of theirs is in `snapshot`.
    #[prost(bytes = "vec", tag = "3")]
    pub(super) removed_ids: Vec<u8>,
    /// By shard.
    #[prost(uint64, repeated, tag = "4")]
    pub(super) push_history_start: Vec<u64>,
}

impl From<Snapshot> for Record {
    fn from(snapshot: Snapshot) -> Self {
        Self {
            snapshot,
            ..Self::default()
        }
    }
}

impl Record {
    pub fn iter_removed_ids(&self) -> impl Iterator<Item = TraceId> {
        unpack_ids(&self.removed_ids)
    }

    /// Each trace that it changes, and whether it has all of that trace.
    pub fn iter_changed_ids(&self) -> impl Iterator<Item = (TraceId, bool)> {
        self.traces.iter().filter_map(|record| {
            Some((
                Id::from_bytes(&record.trace.id)?,
                !record.is_addition && record.kept_span_ids.is_empty(),
            ))
        })
    }
}

#[derive(Clone, PartialEq, Message)]
pub(super) struct TraceRecord {
    /// With only the spans that no earlier record has.
    #[prost(message, required, tag = "1")]
    pub trace: SavedTrace,
    /// It only adds spans, and has only their turns. Any other record replaces the trace.
    #[prost(bool, tag = "2")]
    pub is_addition: bool,
    /// Packed ids of the spans that stay from earlier records, in the order of arrival.
    #[prost(bytes = "vec", tag = "3")]
    pub kept_span_ids: Vec<u8>,
    /// The [`SavedSpan::flags`] of each.
    #[prost(uint32, repeated, tag = "4")]
    pub kept_span_flags: Vec<u32>,
    #[prost(message, optional, tag = "5")]
    pub push: Option<SavedPush>,
}

/// A push that is about to be made, is in flight, or is to be made again.
#[derive(Clone, PartialEq, Message)]
pub(super) struct SavedPush {
    #[prost(bytes = "vec", tag = "1")]
    pub id: Vec<u8>,
    /// Packed span ids.
    #[prost(bytes = "vec", tag = "2")]
    pub span_ids: Vec<u8>,
    #[prost(bool, tag = "3")]
    pub is_in_flight: bool,
    #[prost(bool, tag = "4")]
    pub is_part_closed: bool,
    #[prost(uint32, tag = "5")]
    pub reason: u32,
    #[prost(uint32, optional, tag = "6")]
    pub cause: Option<u32>,
    #[prost(uint64, tag = "7")]
    pub started_at: u64,
    #[prost(bool, tag = "8")]
    pub is_changed: bool,
}

#[derive(Clone, PartialEq, Message)]
pub struct CompletedShard {
    #[prost(uint32, tag = "1")]
    pub shard: u32,
    #[prost(uint64, tag = "2")]
    pub push_history_start: u64,
}

#[derive(Clone, PartialEq, Message)]
pub(super) struct SavedTrace {
    #[prost(bytes = "vec", tag = "1")]
    pub id: Vec<u8>,
    /// In the order of arrival.
    #[prost(message, repeated, tag = "2")]
    pub spans: Vec<SavedSpan>,
    #[prost(message, repeated, tag = "3")]
    pub turns: Vec<SavedTurn>,
    #[prost(uint32, tag = "4")]
    pub state_flags: u32,
    /// The id of the open part, if it is not the trace's own.
    #[prost(bytes = "vec", tag = "5")]
    pub continuation_id: Vec<u8>,
    #[prost(message, optional, tag = "6")]
    pub tombstone: Option<SavedTombstone>,
    /// The id of a closed part that needs another push.
    #[prost(bytes = "vec", tag = "7")]
    pub retry_id: Vec<u8>,
    #[prost(uint32, optional, tag = "8")]
    pub forced_reason: Option<u32>,
    #[prost(uint64, tag = "9")]
    pub last_arrival_at: u64,
    #[prost(uint64, tag = "10")]
    pub not_before: u64,
    #[prost(message, repeated, tag = "11")]
    pub attempts: Vec<SavedAttempt>,
    /// Version 0.1.0 wrote neither this field nor those after it.
    #[prost(uint64, optional, tag = "12")]
    pub push_history_start: Option<u64>,
    #[prost(uint64, optional, tag = "13")]
    pub finished_since: Option<u64>,
    #[prost(uint64, tag = "14")]
    pub late_write_deadline: u64,
    #[prost(uint64, optional, tag = "15")]
    pub repeat_at: Option<u64>,
    #[prost(uint64, tag = "16")]
    pub bytes_sent: u64,
    #[prost(bool, tag = "17")]
    pub is_outdated: bool,
    #[prost(uint64, tag = "18")]
    pub journal_gap_end: u64,
    #[prost(message, optional, tag = "20")]
    pub shape: Option<SavedShape>,
}

#[derive(Clone, Copy, PartialEq, Message)]
pub(super) struct SavedShape {
    /// A span id, big-endian. Zero if there is none.
    #[prost(fixed64, tag = "1")]
    pub root_span_id: u64,
    #[prost(bool, tag = "2")]
    pub has_cover: bool,
    #[prost(bool, tag = "3")]
    pub has_unlisted_spans: bool,
}

#[derive(Clone, PartialEq, Message)]
pub(super) struct SavedSpan {
    #[prost(bytes = "vec", tag = "1")]
    pub bytes: Vec<u8>,
    #[prost(uint32, tag = "2")]
    pub resource_index: u32,
    #[prost(uint32, tag = "3")]
    pub scope_index: u32,
    #[prost(uint32, tag = "4")]
    pub flags: u32,
}

#[derive(Clone, PartialEq, Message)]
pub(super) struct SavedTurn {
    #[prost(bytes = "vec", tag = "1")]
    pub key: Vec<u8>,
    #[prost(bytes = "vec", tag = "2")]
    pub sample_span_id: Vec<u8>,
    #[prost(uint32, tag = "3")]
    pub state_flags: u32,
    /// Version 0.1.0 wrote neither this field nor the next.
    #[prost(uint32, optional, tag = "4")]
    pub coverage: Option<u32>,
    #[prost(uint32, optional, tag = "5")]
    pub first_trace: Option<u32>,
}

#[derive(Clone, PartialEq, Message)]
pub(super) struct SavedTombstone {
    #[prost(bytes = "vec", tag = "1")]
    pub id: Vec<u8>,
    /// Packed span ids, as is the next.
    #[prost(bytes = "vec", tag = "2")]
    pub own_id_spans: Vec<u8>,
    #[prost(bytes = "vec", tag = "3")]
    pub continuation_spans: Vec<u8>,
    #[prost(bytes = "vec", repeated, tag = "4")]
    pub edge_spans: Vec<Vec<u8>>,
    #[prost(bool, tag = "5")]
    pub was_complete: bool,
    /// The own id may have spans that `own_id_spans` does not list.
    #[prost(bool, tag = "6")]
    pub has_gaps: bool,
    /// The cause of `has_gaps`. Version 0.1.0 wrote neither this field nor those after it.
    #[prost(uint32, optional, tag = "7")]
    pub cause: Option<u32>,
    /// `has_gaps` is possible, and not certain.
    #[prost(bool, tag = "8")]
    pub is_possibly_used: bool,
    /// Packed turn keys.
    #[prost(bytes = "vec", tag = "9")]
    pub uncertain_turns: Vec<u8>,
    #[prost(bool, tag = "10")]
    pub is_used: bool,
    #[prost(uint64, tag = "11")]
    pub late_write_deadline: u64,
    /// Packed span ids.
    #[prost(bytes = "vec", tag = "12")]
    pub unended_spans: Vec<u8>,
    #[prost(bool, tag = "13")]
    pub is_generated_id: bool,
    /// Packed session keys.
    #[prost(bytes = "vec", tag = "14")]
    pub session_keys: Vec<u8>,
    #[prost(uint64, tag = "15")]
    pub last_arrival_at: u64,
    /// The fingerprint of the rules that `edge_spans` were redacted under. Version 0.2.0 did not
    /// write it.
    #[prost(fixed64, tag = "16")]
    pub edge_rules_fingerprint: u64,
    #[prost(message, optional, tag = "20")]
    pub shape: Option<SavedShape>,
}

#[derive(Clone, PartialEq, Message)]
pub(super) struct SavedAttempt {
    #[prost(bytes = "vec", tag = "1")]
    pub id: Vec<u8>,
    #[prost(uint64, tag = "2")]
    pub finished_at: u64,
    #[prost(uint32, tag = "3")]
    pub span_count: u32,
    #[prost(uint32, tag = "4")]
    pub http_status: u32,
    #[prost(uint32, tag = "5")]
    pub reason: u32,
    #[prost(uint32, tag = "6")]
    pub outcome: u32,
    #[prost(uint32, optional, tag = "7")]
    pub cause: Option<u32>,
}
