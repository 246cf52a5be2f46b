//! Which turns to read from the Runtime, what a read does to its trace, and the delivery status of
//! a turn.

use super::events::StoreEvent;
use super::intake::{find_erasure_cause, merge_read_batch};
use super::push::PushReason;
use super::stage::Stage;
use super::timers::is_flushing;
use super::tombstones::ReleasedTurn;
use super::trace::Trace;
use super::trace_store::TraceStore;
use super::turn::{ReadState, Turn, TurnDeliveryStatus};
use crate::ids::{TurnKey, TurnRoute};
use crate::otlp::batch::BatchView;
use crate::otlp::span::{SESSION_ID, TURN_ID, find_text_attribute};
use crate::time::{Instant, Timestamp};

/// The ids by which the Runtime knows a turn.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TurnName {
    pub session_id: String,
    pub turn_id: String,
}

impl TurnName {
    pub fn from_trace(trace: &Trace, turn: TurnKey) -> Self {
        let span = trace
            .turns()
            .get(&turn)
            .and_then(|turn| trace.history().spans().get(turn.state().sample_span_id));
        let span_bytes = span.map(|span| &*span.bytes).unwrap_or_default();
        let read_text = |key| {
            String::from_utf8_lossy(find_text_attribute(span_bytes, key).unwrap_or_default())
                .into_owned()
        };
        Self {
            session_id: read_text(SESSION_ID),
            turn_id: read_text(TURN_ID),
        }
    }
}

/// The spans of each `read_batch` must have been redacted under [`TraceStore::rules`].
impl TraceStore {
    /// The next turn to read. Its trace waits for [`Self::finish_read`] or [`Self::fail_read`].
    pub fn start_read(&mut self, now: Instant) -> Option<(TurnRoute, TurnName)> {
        let (id, reason) = self.find_next_trace_in_stage(Stage::ToRead, now)?;
        let trace = self.get(id)?;
        let (turn, _) = trace
            .iter_turns_to_read(self.settings(), reason)
            .find(|(_, read_state)| *read_state == ReadState::Unread)?;
        let turn_name = TurnName::from_trace(trace, turn);
        self.update_trace(id, now, |trace| {
            trace.on_read_event(turn, Turn::on_read_started)
        });
        Some((TurnRoute { turn, trace: id }, turn_name))
    }

    pub fn finish_read(&mut self, route: TurnRoute, read_batch: BatchView<'_>, now: Instant) {
        let should_restore = find_erasure_cause(self, route.trace, read_batch).is_none();
        merge_read_batch(self, route, read_batch, should_restore, now);
    }

    /// For a turn that an operator asked for. If `may_erase`, it may erase what the trace's
    /// own id holds.
    pub fn insert_requested_turn(
        &mut self,
        route: TurnRoute,
        read_batch: BatchView<'_>,
        may_erase: bool,
        now: Instant,
    ) {
        let should_restore =
            may_erase || find_erasure_cause(self, route.trace, read_batch).is_none();
        self.ensure_trace(route.trace, now);
        merge_read_batch(self, route, read_batch, should_restore, now);
        self.update_trace(route.trace, now, |trace| trace.on_resend_request(may_erase));
    }

    /// For a turn that no export brought. Every push of its trace since `push_history_start` is
    /// known to the store.
    pub fn insert_recovered_turn(
        &mut self,
        route: TurnRoute,
        read_batch: BatchView<'_>,
        push_history_start: Timestamp,
        now: Instant,
    ) {
        if self.was_delivered(route, read_batch) {
            let released_turn = ReleasedTurn {
                trace: route.trace,
                is_closed: true,
                status: TurnDeliveryStatus::Delivered,
            };
            return self.record_released_turn(route.turn, released_turn);
        }
        self.ensure_trace(route.trace, now);
        self.update_trace(route.trace, now, |trace| {
            trace.extend_push_history(push_history_start)
        });
        self.finish_read(route, read_batch, now);
    }

    pub fn fail_read(&mut self, route: TurnRoute, cause: &str, now: Instant) {
        let turn = self
            .get(route.trace)
            .and_then(|trace| trace.turns().get(&route.turn));
        if turn.is_some_and(|turn| turn.state().read_state != ReadState::Failed) {
            self.update_trace(route.trace, now, |trace| {
                trace.on_read_event(route.turn, Turn::on_read_failed)
            });
            self.emit_event(StoreEvent::ReadFailed {
                trace: route.trace,
                cause: cause.into(),
            });
        }
    }

    /// Fails the reads of the traces that were queued before `cutoff_time`.
    pub fn abandon_queued_reads(&mut self, cutoff_time: Instant, cause: &str, now: Instant) {
        while self
            .schedule()
            .get_first_entry(Stage::ToRead)
            .is_some_and(|(queued_at, _)| queued_at < cutoff_time)
            && let Some((route, _)) = self.start_read(now)
        {
            self.fail_read(route, cause, now);
        }
    }

    /// Fails the reads that the traces of a flush still wait for.
    pub fn abandon_flush_reads(&mut self, cause: &str, now: Instant) {
        let routes = self
            .schedule()
            .iter(Stage::ToRead)
            .chain(self.schedule().iter(Stage::Reading))
            .filter_map(|id| self.get(id))
            .filter(|trace| is_flushing(trace))
            .flat_map(|trace| {
                trace
                    .iter_turns_to_read(self.settings(), PushReason::Flush)
                    .map(|(turn, _)| TurnRoute {
                        turn,
                        trace: trace.id(),
                    })
            });
        for route in routes.collect::<Vec<_>>() {
            self.fail_read(route, cause, now);
        }
    }

    pub fn get_turn_status(&self, key: TurnKey) -> TurnDeliveryStatus {
        if let Some(id) = self.get_trace_of_turn(key)
            && let (Some(trace), Some(stage)) = (self.get(id), self.get_stage(id))
            && let Some(turn) = trace.turns().get(&key)
        {
            return stage.get_turn_status(trace, turn);
        }
        match self.tombstones.released_turns.get(&key) {
            Some(released_turn) if released_turn.is_closed => released_turn.status,
            _ => TurnDeliveryStatus::Absent,
        }
    }

    /// Whether nothing shows that the turn of `read_batch` has been sent.
    pub fn is_new_turn(&self, route: TurnRoute, read_batch: BatchView<'_>) -> bool {
        self.get_turn_status(route.turn) == TurnDeliveryStatus::Absent
            && !self.was_delivered(route, read_batch)
    }

    /// Whether the tombstone of a released trace shows that every span of `read_batch` was
    /// delivered.
    fn was_delivered(&self, route: TurnRoute, read_batch: BatchView<'_>) -> bool {
        match self.tombstones.traces.get(&route.trace) {
            Some(tombstone) => read_batch.iter_keys().all(|key| tombstone.contains(key.id)),
            // A generated trace id has only one turn.
            None => {
                self.get(route.trace).is_none()
                    && self
                        .tombstones
                        .evicted_ids
                        .is_generated_id(route.trace.compute_digest())
            }
        }
    }
}
