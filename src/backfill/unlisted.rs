//! Counts the exported turns that the feed does not list: those of another Runtime or tenant.

use std::collections::VecDeque;

use super::client::READ_TIMEOUT;
use crate::cache::GenerationalCache;
use crate::ids::TurnKey;
use crate::otlp::batch::BatchView;
use crate::otlp::span::{Role, SpanHeader};
use crate::time::{DAY, Instant, Millis, NANOS_PER_MILLI, SECOND, Timestamp};

const CACHE_BYTES: usize = 1 << 20;
/// Further exported turns are not checked until the feed has been read.
const MAX_UNCHECKED_TURNS: usize = 20_000;
/// A turn's root and its row in the feed have end times within this.
const MAX_END_SKEW: Millis = 5 * SECOND;
/// The count returns to zero after this long with no unlisted turn.
const COUNT_TTL: Millis = DAY;

#[derive(Clone, Copy, PartialEq, Eq)]
enum ListingState {
    /// With the time of its end.
    Listed(Timestamp),
    Unchecked,
    Unlisted,
}

/// Part of the saved verdict.
#[derive(Clone, Copy, PartialEq, prost::Message)]
pub struct UnlistedTotal {
    #[prost(uint64, tag = "1")]
    pub turn_count: u64,
    /// A [`Timestamp`].
    #[prost(uint64, tag = "2")]
    expires_at: u64,
}

pub struct UnlistedTurns {
    pub unlisted_total: UnlistedTotal,
    listing_states: GenerationalCache<TurnKey, ListingState>,
    /// With the arrival time of each root.
    unchecked_turns: VecDeque<(Instant, TurnKey)>,
    /// A turn that ended before this may have a row that was evicted from `listing_states`.
    eviction_watermark: Timestamp,
}

impl UnlistedTurns {
    pub fn new(seed: u64) -> Self {
        Self {
            unlisted_total: UnlistedTotal::default(),
            listing_states: GenerationalCache::new(CACHE_BYTES, seed, |_| 0),
            unchecked_turns: VecDeque::new(),
            eviction_watermark: Timestamp::ZERO,
        }
    }

    /// Turns that ended before `following_since` are ignored, since an earlier assembler may have
    /// read their rows.
    pub fn record_export(
        &mut self,
        batch: BatchView<'_>,
        following_since: Timestamp,
        now: Instant,
    ) {
        for (_, _, key, span) in batch.iter_spans() {
            if key.role == Role::TurnRoot
                && let Some(turn_key) = key.turn
                && self.unchecked_turns.len() < MAX_UNCHECKED_TURNS
                && self.listing_states.get(&turn_key).is_none()
                && Timestamp(SpanHeader::parse(span).end_nanos / NANOS_PER_MILLI)
                    >= following_since.max(self.eviction_watermark)
            {
                self.set_state(turn_key, ListingState::Unchecked);
                self.unchecked_turns.push_back((now, turn_key));
            }
        }
    }

    pub fn record_row(&mut self, turn_key: TurnKey, ended_at: Timestamp) {
        if self.listing_states.get(&turn_key) == Some(&ListingState::Unlisted) {
            self.unlisted_total.turn_count = self.unlisted_total.turn_count.saturating_sub(1);
        }
        self.set_state(turn_key, ListingState::Listed(ended_at));
    }

    /// Call it after the last page of the feed. A turn is committed before it is exported, so the
    /// feed has listed every turn whose root arrived before the request for that page.
    pub fn check_exports(&mut self, now: Instant, timestamp: Timestamp) {
        if timestamp.0 >= self.unlisted_total.expires_at {
            self.unlisted_total = UnlistedTotal::default();
        }
        while let Some((_, turn_key)) = self
            .unchecked_turns
            .pop_front_if(|(arrived_at, _)| *arrived_at + READ_TIMEOUT <= now)
        {
            if self.listing_states.get(&turn_key) == Some(&ListingState::Unchecked) {
                self.set_state(turn_key, ListingState::Unlisted);
                self.unlisted_total = UnlistedTotal {
                    turn_count: self.unlisted_total.turn_count + 1,
                    expires_at: (timestamp + COUNT_TTL).0,
                };
            }
        }
    }

    fn set_state(&mut self, turn_key: TurnKey, state: ListingState) {
        self.listing_states
            .insert(turn_key, state, |(_, evicted_state)| {
                if let ListingState::Listed(ended_at) = evicted_state {
                    self.eviction_watermark = self.eviction_watermark.max(ended_at + MAX_END_SKEW);
                }
            });
    }
}
