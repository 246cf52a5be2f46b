//! Releases traces when their retention time ends or memory is low, and sends traces early to free
//! memory.

use std::cmp::Reverse;

use super::events::{DirtyLevel, StoreEvent};
use super::push::PushReason;
use super::stage::Stage;
use super::tombstones::ReleasedTurn;
use super::trace::Trace;
use super::trace_store::TraceStore;
use super::turn::TurnDeliveryStatus;
use crate::budget::Budget;
use crate::ids::TraceId;
use crate::time::{DAY, Instant, Millis};

/// How long a trace with an open turn is held with no new span. A turn may wait for a person over a
/// weekend.
const ABANDONED_TURN_TIMEOUT: Millis = 7 * DAY;
/// The most traces that one search sends early.
const MAX_EARLY_SEND_COUNT: usize = 2048;
/// The least time between two such searches, since each visits every trace.
const EARLY_SEND_INTERVAL: Millis = 100;

impl TraceStore {
    /// A trace whose retention time has ended.
    pub(super) fn find_expired_trace(&self, now: Instant) -> Option<TraceId> {
        let assemble_settings = &self.settings().assemble;
        let retention_times = [
            (Stage::Delivered, assemble_settings.retain.0),
            // The turn that a skipped trace announces may still be queued in the Runtime.
            (
                Stage::Skipped,
                assemble_settings.idle.0 + assemble_settings.retain.0,
            ),
            (
                Stage::Unfinished,
                ABANDONED_TURN_TIMEOUT.max(assemble_settings.retain.0),
            ),
        ];
        let find_expired_entry = |(stage, retention_time)| {
            self.schedule()
                .get_first_entry(stage)
                .filter(|(scheduled_at, _)| *scheduled_at + retention_time <= now)
        };
        retention_times
            .into_iter()
            .find_map(find_expired_entry)
            .map(|(_, id)| id)
    }

    /// Releases traces until `incoming_bytes` fit: the oldest first, and unfinished ones last.
    pub fn evict_traces_for(&mut self, incoming_bytes: usize) {
        while self.compute_held_bytes().saturating_add(incoming_bytes)
            > Budget::from_settings(self.settings()).get_release_threshold()
        {
            let finished_traces = [Stage::Delivered, Stage::Skipped]
                .into_iter()
                .filter_map(|stage| self.schedule().get_first_entry(stage));
            let Some((_, id)) = finished_traces
                .min()
                .or_else(|| self.schedule().get_first_entry(Stage::Unfinished))
            else {
                return;
            };
            self.release_trace(id);
        }
    }

    /// Replaces a trace by its tombstone.
    pub(super) fn release_trace(&mut self, id: TraceId) {
        let (Some(stage), Some(trace)) = (self.get_stage(id), self.remove(id)) else {
            return;
        };
        let is_sampled_out = trace.has_sendable_spans(self.settings());
        let released_turns: Vec<_> = trace
            .turns()
            .iter()
            .map(|(key, turn)| {
                (
                    *key,
                    ReleasedTurn {
                        trace: id,
                        is_closed: !turn.is_open(),
                        status: stage.get_turn_status(&trace, turn),
                    },
                )
            })
            .collect();
        let (tombstone, undelivered_count) = trace.release_trace(self.settings());
        self.mark_dirty(id, DirtyLevel::State);
        // A turn that was sampled out is recorded too, or backfill would take it for one that was
        // never exported.
        if tombstone.is_some() || undelivered_count > 0 {
            for (key, turn) in released_turns {
                self.record_released_turn(key, turn);
            }
        }
        if let Some(tombstone) = tombstone {
            self.tombstones.insert(id, tombstone);
        }
        self.emit_event(StoreEvent::ContentRemoved);
        self.emit_event(StoreEvent::TraceReleased {
            undelivered_count,
            is_sampled_out,
        });
    }

    /// Releases the delivered turns of a trace, and keeps the rest of it.
    pub(super) fn release_finished_turns(&mut self, id: TraceId, now: Instant) {
        let settings = self.settings().clone();
        for turn in self
            .update_trace_durably(id, now, |trace| trace.release_finished_turns(&settings))
            .unwrap_or_default()
        {
            self.unindex_turn(turn, id);
            self.record_released_turn(
                turn,
                ReleasedTurn {
                    trace: id,
                    is_closed: true,
                    status: TurnDeliveryStatus::Delivered,
                },
            );
        }
        self.emit_event(StoreEvent::ContentRemoved);
    }

    /// Sends traces early if the pushes that are already due will not free enough memory for
    /// `incoming_bytes`.
    pub fn send_traces_early_for(&mut self, incoming_bytes: usize, now: Instant) {
        let outgoing_bytes = self.schedule().sum_memory_bytes(&[
            Stage::Ready,
            Stage::ReadyForResend,
            Stage::Sending,
        ]);
        let remaining_bytes =
            (self.compute_unevictable_bytes() - outgoing_bytes).saturating_add(incoming_bytes);
        let mut excess_bytes = remaining_bytes
            .saturating_sub(Budget::from_settings(self.settings()).get_early_send_threshold());
        if excess_bytes == 0 || !self.early_send_timer.poll_tick(EARLY_SEND_INTERVAL, now) {
            return;
        }
        let mut trace_count = 0;
        for (_, Reverse(memory_bytes), id) in self.rank_early_sends() {
            self.update_trace(id, now, |trace| {
                trace.force_early_push(PushReason::Pressure)
            });
            trace_count += 1;
            excess_bytes = excess_bytes.saturating_sub(memory_bytes);
            if excess_bytes == 0 {
                break;
            }
        }
        self.emit_event(StoreEvent::EarlySendsStarted { trace_count });
    }

    /// First the traces that an early send cannot split, since their turns are closed and need no
    /// read. Then by weight.
    fn rank_early_sends(&self) -> Vec<(bool, Reverse<usize>, TraceId)> {
        let is_candidate = |(trace, stage): &(&Trace, Stage)| {
            matches!(stage, Stage::Waiting | Stage::ToRead | Stage::Reading)
                && trace.timing().is_dirty
                && trace.timing().forced_reason.is_none()
        };
        let sort_keys = self.iter().filter(is_candidate).map(|(trace, _)| {
            let awaits_read = trace
                .iter_turns_to_read(self.settings(), PushReason::Complete)
                .next()
                .is_some();
            (
                trace.turns().is_empty() || trace.is_awaiting_turn() || awaits_read,
                Reverse(trace.compute_memory_bytes()),
                trace.id(),
            )
        });
        select_smallest_items(sort_keys.collect(), MAX_EARLY_SEND_COUNT)
    }
}

/// The `max_count` smallest of `items`, sorted, in time linear in their number.
pub fn select_smallest_items<T: Ord>(mut items: Vec<T>, max_count: usize) -> Vec<T> {
    if items.len() > max_count {
        items.select_nth_unstable(max_count);
        items.truncate(max_count);
    }
    items.sort_unstable();
    items
}
