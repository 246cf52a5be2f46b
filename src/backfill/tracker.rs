//! Tracks each turn of the feed until it is delivered or sampled out.
//!
//! The cursor passes a turn only once that turn is resolved or is in the saved verdict. So after a
//! restart, every unresolved turn is either listed again or restored. The verdict has the missing
//! turns, and those that are overdue and wait for the ingest; it is empty while all is well.

use std::collections::{BTreeMap, VecDeque};

use prost::Message;
use serde::Serialize;

use super::context::BackfillContext;
use super::feed::{EndedTurn, FeedPage};
use super::recovery::Recoveries;
use super::turn_status::{
    self, MAX_TURNS_PER_REQUEST, MissingCause, TURN_STATUS_PATH, TurnStatus, TurnStatusRequest,
};
use super::unlisted::{UnlistedTotal, UnlistedTurns};
use crate::cluster::{self, TurnResponsibility};
use crate::config::Settings;
use crate::http::{Call, Response};
use crate::ids::{Shard, TurnKey, TurnRoute};
use crate::metrics::Counter;
use crate::record::BackfillState;
use crate::time::{Instant, Interval, Millis, SECOND, Timestamp};

/// Longer than the Runtime's batch delay, a slow export and its retries.
const EXPORT_GRACE_PERIOD: Millis = 20 * SECOND;
/// After a start, exports that were being retried have yet to arrive.
const STARTUP_GRACE_PERIOD: Millis = 5 * SECOND;
const ROUND_INTERVAL: Millis = 2 * SECOND;
/// At this many turns that are not missing, which take a few megabytes, the feed is paused.
const MAX_TRACKED_TURNS: usize = 20_000;
/// Further missing turns are only counted.
const MAX_MISSING_TURNS: usize = 10_000;
const MISSING_TURNS_PER_ROUND: usize = 1000;
const MISSING_TURNS_IN_STATUS: usize = 20;
const MAX_REQUEST_BYTES: usize = 200 << 10;
/// A turn that does not fit holds the cursor back.
const MAX_VERDICT_BYTES: usize = 2 << 20;
/// A large verdict is saved less often than every round, to keep within this rate.
const VERDICT_BYTES_PER_MILLI: usize = 32;

/// `waiting` and `missing` include restored turns, and the others are since this assembler started.
#[derive(Clone, Copy, Default, Serialize)]
pub struct TurnCounts {
    /// The sum of the others.
    pub ran: u64,
    /// Delivered from their exports.
    pub delivered: u64,
    /// Delivered after a recovery, or after they were missing.
    pub recovered: u64,
    pub sampled_out: u64,
    pub missing: u64,
    pub waiting: u64,
}

#[derive(Serialize)]
pub struct MissingTurn {
    pub session: String,
    pub turn: String,
    pub cause: MissingCause,
}

/// A stored format, which may only gain fields.
#[derive(Message)]
struct SavedVerdict {
    #[prost(message, repeated, tag = "1")]
    turns: Vec<SavedTurn>,
    #[prost(uint64, tag = "2")]
    untracked_missing_count: u64,
    #[prost(message, optional, tag = "3")]
    unlisted_total: Option<UnlistedTotal>,
}

#[derive(Clone, Message)]
struct SavedTurn {
    #[prost(message, required, tag = "1")]
    status_request: TurnStatusRequest,
    /// `None` unless it is missing, which it stays until it is resolved.
    #[prost(enumeration = "MissingCause", optional, tag = "2")]
    missing_cause: Option<i32>,
    #[prost(bool, tag = "3")]
    was_absent: bool,
}

#[derive(Default)]
struct TrackedTurn {
    saved_turn: SavedTurn,
    /// Its index in the order of the feed.
    sequence_number: u64,
    /// The end of the grace period for its export.
    due_at: Instant,
    /// This replica is responsible for it.
    is_claimed: bool,
    is_held: bool,
    is_saved: bool,
}

impl TrackedTurn {
    fn is_missing(&self) -> bool {
        self.saved_turn.missing_cause.is_some()
    }

    /// Claims the turn if this replica is responsible for it. Returns whether to keep tracking it.
    fn update_claim(&mut self, key: TurnKey, context: &mut BackfillContext<'_>) -> bool {
        if self.is_claimed {
            return true;
        }
        let ended_at = context.to_instant(self.saved_turn.status_request.ended_at);
        match context
            .shard_table
            .get_responsibility(Shard::from_id(&key.0), ended_at, context.now)
        {
            // It is kept until it is due, in case that replica fails first.
            TurnResponsibility::Peer if context.is_clustered() => return context.now < self.due_at,
            TurnResponsibility::Undecided if context.is_clustered() => return true,
            _ => self.is_claimed = true,
        }
        context.metrics.increment_counter(Counter::TurnsRan);
        true
    }
}

/// A page that the saved cursor has not passed.
struct PendingPage {
    /// The sequence of the first turn after it.
    end_sequence: u64,
    cursor: String,
    changed_at: Timestamp,
}

pub struct TurnTracker {
    turns: BTreeMap<TurnKey, TrackedTurn>,
    next_sequence: u64,
    pending_pages: VecDeque<PendingPage>,
    /// Of the turns that are no longer in `turns`.
    untracked_counts: TurnCounts,
    /// Of the turns in `turns`.
    missing_count: usize,
    pub(super) unlisted_turns: UnlistedTurns,
    first_page_at: Option<Instant>,
    round_timer: Interval,
    round_count: u64,
    overdue_since: Option<Instant>,
    next_checkpoint_at: Instant,
    /// The turns and the body of each request that is yet to be sent.
    peer_requests: BTreeMap<Shard, (Vec<TurnKey>, Vec<u8>)>,
    in_flight_count: usize,
}

impl TurnTracker {
    pub fn new(seed: u64) -> Self {
        Self {
            turns: BTreeMap::new(),
            next_sequence: 0,
            pending_pages: VecDeque::new(),
            untracked_counts: TurnCounts::default(),
            missing_count: 0,
            unlisted_turns: UnlistedTurns::new(seed),
            first_page_at: None,
            round_timer: Interval::default(),
            round_count: 0,
            overdue_since: None,
            next_checkpoint_at: Instant::ZERO,
            peer_requests: BTreeMap::new(),
            in_flight_count: 0,
        }
    }

    pub fn count_turns(&self) -> TurnCounts {
        let TurnCounts {
            delivered,
            recovered,
            sampled_out,
            ..
        } = self.untracked_counts;
        let missing_count = self.untracked_counts.missing + self.missing_count as u64;
        let waiting_count = self
            .turns
            .values()
            .filter(|turn| turn.is_claimed && !turn.is_missing())
            .count() as u64;
        TurnCounts {
            ran: delivered + recovered + sampled_out + missing_count + waiting_count,
            missing: missing_count,
            waiting: waiting_count,
            ..self.untracked_counts
        }
    }

    /// The latest first.
    pub fn list_missing_turns(&self) -> Vec<MissingTurn> {
        let mut missing_turns: Vec<_> = self
            .turns
            .values()
            .filter(|turn| turn.is_missing())
            .collect();
        missing_turns.sort_unstable_by_key(|turn| turn.sequence_number);
        let create_summary = |TrackedTurn { saved_turn, .. }: &TrackedTurn| MissingTurn {
            session: saved_turn.status_request.session_id.clone(),
            turn: saved_turn.status_request.turn_id.clone(),
            cause: saved_turn.missing_cause(),
        };
        missing_turns
            .into_iter()
            .rev()
            .take(MISSING_TURNS_IN_STATUS)
            .map(create_summary)
            .collect()
    }

    /// The earliest `due_at` that has passed, of the turns that are neither held nor missing.
    pub fn overdue_since(&self) -> Option<Instant> {
        self.overdue_since
    }

    pub fn has_capacity(&self) -> bool {
        self.turns.len() < MAX_TRACKED_TURNS + self.missing_count
    }

    /// Replaces the tracked turns with those of a saved verdict.
    pub fn restore_verdict(&mut self, encoded_verdict: &[u8], now: Instant) {
        let verdict = SavedVerdict::decode(encoded_verdict).unwrap_or_else(|error| {
            log::error!(
                "wholetrace: the saved list of missing turns cannot be decoded, and is discarded: \
                 {error}"
            );
            SavedVerdict::default()
        });
        self.turns.clear();
        self.pending_pages.clear();
        self.untracked_counts.missing = verdict.untracked_missing_count;
        self.unlisted_turns.unlisted_total = verdict.unlisted_total.unwrap_or_default();
        self.missing_count = verdict
            .turns
            .iter()
            .filter(|turn| turn.missing_cause.is_some())
            .count();
        for saved_turn in verdict.turns {
            self.insert_turn(TrackedTurn {
                saved_turn,
                due_at: now + STARTUP_GRACE_PERIOD,
                is_claimed: true,
                is_saved: true,
                ..TrackedTurn::default()
            });
        }
    }

    /// Call it when the pages after the saved cursor will be read again, or never.
    pub fn discard_pending_pages(&mut self) {
        self.turns
            .retain(|_, turn| turn.is_saved || turn.is_held || turn.is_missing());
        self.pending_pages.clear();
    }

    /// Turns that ended before `min_ended_at` are not tracked.
    pub fn add_page(
        &mut self,
        page: FeedPage,
        min_ended_at: Timestamp,
        context: &mut BackfillContext<'_>,
    ) {
        let earliest_due_at = *self.first_page_at.get_or_insert(context.now) + STARTUP_GRACE_PERIOD;
        for EndedTurn {
            turn_name: name,
            ended_at,
        } in page.ended_turns
        {
            let request = TurnStatusRequest {
                session_id: name.session_id,
                turn_id: name.turn_id,
                ended_at: ended_at.0,
                ..Default::default()
            };
            let key = request.to_turn_key();
            self.unlisted_turns.record_row(key, ended_at);
            let mut turn = TrackedTurn {
                saved_turn: SavedTurn {
                    status_request: request,
                    ..SavedTurn::default()
                },
                due_at: (context.to_instant(ended_at.0).min(context.now) + EXPORT_GRACE_PERIOD)
                    .max(earliest_due_at),
                ..TrackedTurn::default()
            };
            if ended_at >= min_ended_at
                && !self.turns.contains_key(&key)
                && turn.update_claim(key, context)
            {
                self.insert_turn(turn);
            }
        }
        if !page.has_more {
            self.unlisted_turns
                .check_exports(context.now, context.to_timestamp(context.now));
        }
        let superseded_page = self
            .pending_pages
            .pop_back_if(|last_page| last_page.end_sequence == self.next_sequence);

        self.pending_pages.push_back(PendingPage {
            end_sequence: self.next_sequence,
            cursor: page.cursor,
            changed_at: superseded_page.map_or(page.changed_at, |last_page| {
                last_page.changed_at.max(page.changed_at)
            }),
        });
    }

    fn insert_turn(&mut self, turn: TrackedTurn) {
        self.turns.insert(
            turn.saved_turn.status_request.to_turn_key(),
            TrackedTurn {
                sequence_number: self.next_sequence,
                ..turn
            },
        );
        self.next_sequence += 1;
    }

    /// Requests each turn's status: from `recoveries`, or through [`Self::poll_peer_call`] from its
    /// trace's owner.
    pub fn run_round(
        &mut self,
        recoveries: &mut Recoveries,
        saved_state: &mut BackfillState,
        context: &mut BackfillContext<'_>,
    ) {
        if self.in_flight_count > 0
            || self.pending_pages.is_empty() && self.turns.is_empty()
            || !self.round_timer.poll_tick(ROUND_INTERVAL, context.now)
        {
            return;
        }
        self.round_count += 1;
        self.peer_requests.clear();
        self.turns
            .retain(|key, turn| turn.update_claim(*key, context));

        let round_stride = 1 + (self.missing_count / MISSING_TURNS_PER_ROUND) as u64;
        let is_selected = |turn: &TrackedTurn| {
            turn.is_claimed
                && (!turn.is_missing()
                    || (turn.sequence_number + self.round_count).is_multiple_of(round_stride))
        };
        let mut selected_turns: Vec<_> = self
            .turns
            .iter_mut()
            .filter(|(_, turn)| is_selected(turn))
            .collect();
        selected_turns.sort_unstable_by_key(|(_, turn)| turn.sequence_number);
        let mut statuses = Vec::new();
        for (key, turn) in selected_turns {
            // A missing turn is not read again.
            turn.saved_turn.status_request.is_overdue =
                context.now >= turn.due_at && !turn.is_missing();
            let request = &mut turn.saved_turn.status_request;
            if context.is_clustered()
                && request.trace_id_bytes.is_empty()
                && let Some(trace_id) = context
                    .store
                    .find_trace_of_turn(*key)
                    .or_else(|| recoveries.get_trace_of_turn(*key))
            {
                request.trace_id_bytes = trace_id.0.into();
            }
            let Some(trace_id) = request.parse_trace_id().filter(|_| context.is_clustered()) else {
                statuses.push((*key, recoveries.handle_request(request.clone(), context)));
                continue;
            };
            let (turn_keys, body) = self
                .peer_requests
                .entry(Shard::from_id(&trace_id.0))
                .or_default();
            if turn_keys.len() < MAX_TURNS_PER_REQUEST && body.len() < MAX_REQUEST_BYTES {
                turn_keys.push(*key);
                request.append_to_body(body);
            }
        }
        for (key, status) in statuses {
            self.apply_status(key, status, context);
        }

        let unresolved_turns = self
            .turns
            .values()
            .filter(|turn| !turn.is_held && !turn.is_missing());
        self.overdue_since = unresolved_turns
            .map(|turn| turn.due_at)
            .min()
            .filter(|due_at| *due_at < context.now);
        if context.now >= self.next_checkpoint_at {
            self.write_checkpoint(saved_state, context.now);
        }
    }

    /// Saves the verdict, and then moves the cursor up to the first turn that is not in it.
    fn write_checkpoint(&mut self, saved_state: &mut BackfillState, now: Instant) {
        let mut verdict = SavedVerdict {
            turns: Vec::new(),
            untracked_missing_count: self.untracked_counts.missing,
            unlisted_total: Some(self.unlisted_turns.unlisted_total)
                .filter(|total| total.turn_count > 0),
        };
        let mut sorted_turns: Vec<_> = self.turns.values_mut().collect();
        sorted_turns.sort_unstable_by_key(|turn| (!turn.is_saved, turn.sequence_number));
        let mut verdict_bytes = 0;
        let mut safe_sequence = self.next_sequence;
        for turn in sorted_turns {
            let needs_saving = turn.is_missing() || turn.is_held && now >= turn.due_at;
            if turn.is_saved || needs_saving && verdict_bytes < MAX_VERDICT_BYTES {
                turn.is_saved = true;
                verdict_bytes += turn.saved_turn.encoded_len();
                verdict.turns.push(turn.saved_turn.clone());
            } else {
                safe_sequence = safe_sequence.min(turn.sequence_number);
            }
        }
        self.next_checkpoint_at = now + (verdict_bytes / VERDICT_BYTES_PER_MILLI) as Millis;
        let encoded_verdict = verdict.encode_to_vec();
        if encoded_verdict != *saved_state.verdict {
            saved_state.verdict = encoded_verdict.into();
        }
        while let Some(page) = self
            .pending_pages
            .pop_front_if(|page| page.end_sequence <= safe_sequence)
            && let Some(position) = &mut saved_state.feed_position
        {
            position.cursor = page.cursor;
            position.changed_at = position.changed_at.max(page.changed_at.0);
        }
    }

    /// Pass the keys to [`Self::handle_peer_response`].
    pub fn poll_peer_call(&mut self, settings: &Settings) -> Option<(Vec<TurnKey>, Call)> {
        let (shard, (turn_keys, body)) = self.peer_requests.pop_first()?;
        self.in_flight_count += 1;
        Some((
            turn_keys,
            cluster::create_post_call(settings, shard, TURN_STATUS_PATH, body),
        ))
    }

    pub fn handle_peer_response(
        &mut self,
        turn_keys: &[TurnKey],
        response: &Response,
        context: &mut BackfillContext<'_>,
    ) {
        self.in_flight_count -= 1;
        let statuses = turn_status::parse_response(&response.body, turn_keys.len())
            .filter(|_| response.is_success());
        for (key, status) in turn_keys.iter().zip(statuses.into_iter().flatten()) {
            self.apply_status(*key, status, context);
        }
    }

    fn apply_status(
        &mut self,
        key: TurnKey,
        status: TurnStatus,
        context: &mut BackfillContext<'_>,
    ) {
        let Some(turn) = self.turns.get_mut(&key) else {
            return;
        };
        turn.is_held = status == TurnStatus::Held;
        turn.saved_turn.was_absent |= status == TurnStatus::Recovering;
        let was_missing = turn.is_missing();
        match status {
            // The counters keep a missing turn as missing.
            TurnStatus::Delivered if was_missing => self.untracked_counts.recovered += 1,
            TurnStatus::Delivered if turn.saved_turn.was_absent => {
                self.untracked_counts.recovered += 1;
                context.metrics.increment_counter(Counter::TurnsRecovered);
            }
            TurnStatus::Delivered => self.untracked_counts.delivered += 1,
            TurnStatus::SampledOut => self.untracked_counts.sampled_out += 1,
            TurnStatus::Missing(cause) if !was_missing => {
                context.metrics.increment_counter(Counter::TurnsMissing);
                if self.missing_count < MAX_MISSING_TURNS {
                    turn.saved_turn.set_missing_cause(cause);
                    self.missing_count += 1;
                    return;
                }
                self.untracked_counts.missing += 1;
            }
            _ => return,
        }
        self.turns.remove(&key);
        self.missing_count -= usize::from(was_missing);
    }

    /// A turn that was never read has no trace, and so no owner to request its status from, until a
    /// re-send reads it.
    pub fn record_route(&mut self, route: TurnRoute) {
        if let Some(turn) = self
            .turns
            .get_mut(&route.turn)
            .filter(|turn| turn.saved_turn.status_request.trace_id_bytes.is_empty())
        {
            turn.saved_turn.status_request.trace_id_bytes = route.trace.0.into();
        }
    }
}
