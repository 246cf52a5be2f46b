//! One held trace: its state, and the transition for each event.

use std::collections::{BTreeMap, BTreeSet};

use super::history::{CompletedPush, History};
use super::id_selection::{self, IdSelectionInput, OwnIdState};
use super::provenance::{Provenance, SpanSource};
use super::push::{Push, PushOutcome, PushReason, PushResult};
use super::sessions::Sessions;
use super::span_times::read_turn_phase;
use super::spans::{Membership, Placement, Spans, StoredSpan};
use super::timing::PushTiming;
use super::tombstones::Tombstone;
use super::turn::{Coverage, ReadState, Turn, TurnPhase};
use super::turn_interaction;
use super::turns::Turns;
use crate::budget::{TRACE_COST, TURN_COST};
use crate::config::{Assemble, Settings};
use crate::ids::{Map, SpanId, TraceId, TurnKey};
use crate::otlp::span::{Role, SpanKey};
use crate::sampling;
use crate::time::{Clock, Instant, Timestamp};

pub struct Trace {
    history: History,
    turns: Turns,
    sessions: Sessions,
    timing: PushTiming,
    provenance: Provenance,
}

impl Trace {
    pub fn new(
        history: History,
        turns: Map<TurnKey, Turn>,
        timing: PushTiming,
        provenance: Provenance,
    ) -> Self {
        let mut sessions = history
            .tombstone()
            .map(|tombstone| tombstone.sessions.clone())
            .unwrap_or_default();
        for sample_span in turns
            .values()
            .filter_map(|turn| history.spans().get(turn.state().sample_span_id))
        {
            sessions.add_span_session(sample_span);
        }
        let mut trace = Self {
            history,
            turns: Turns::new(turns),
            sessions,
            timing,
            provenance,
        };
        trace.reopen_turns_closed_by_subagents();
        trace
    }

    /// Migrates stored state of version 0.2.0, which took a subagent's span for its turn's root. A
    /// turn whose real root was released stays closed: the tombstone lists that parent of its
    /// subagents.
    fn reopen_turns_closed_by_subagents(&mut self) {
        let lacks_root = |turn: &Turn| turn.state().phase == TurnPhase::ClosedEarlier;
        if !self.turns.values().any(lacks_root) {
            return;
        }
        let mut is_root_released = BTreeMap::<TurnKey, bool>::new();
        for (_, span) in self
            .history
            .spans()
            .iter()
            .filter(|(_, span)| span.role == Role::Subagent)
        {
            if let Some(key) = span
                .parse_turn_key()
                .filter(|key| self.turns.get(key).is_some_and(lacks_root))
            {
                let tombstone_and_parent =
                    self.history.tombstone().zip(span.parse_header().parent_id);
                *is_root_released.entry(key).or_default() |= tombstone_and_parent
                    .is_some_and(|(tombstone, parent_id)| tombstone.contains(parent_id));
            }
        }
        for (key, _) in is_root_released
            .into_iter()
            .filter(|(_, is_released)| !is_released)
        {
            self.turns.reopen_turn(key);
            self.timing.is_dirty = true;
            self.timing.finished_since = None;
        }
    }

    pub fn id(&self) -> TraceId {
        self.history.own_id()
    }

    pub fn history(&self) -> &History {
        &self.history
    }

    /// For changes that affect neither the turns nor the timing.
    pub fn history_mut(&mut self) -> &mut History {
        &mut self.history
    }

    pub fn turns(&self) -> &Turns {
        &self.turns
    }

    pub fn sessions(&self) -> &Sessions {
        &self.sessions
    }

    pub fn timing(&self) -> &PushTiming {
        &self.timing
    }

    pub fn provenance(&self) -> Provenance {
        self.provenance
    }

    pub fn compute_memory_bytes(&self) -> usize {
        let tombstone_bytes = self
            .history
            .tombstone()
            .map_or(0, Tombstone::compute_memory_bytes);
        TRACE_COST
            + self.history.spans().compute_memory_bytes()
            + self.turns.len() * TURN_COST
            + self.sessions.compute_memory_bytes()
            + tombstone_bytes
    }

    pub fn undelivered_count(&self) -> u32 {
        self.history.spans().totals().undelivered_count
    }

    /// Whether a turn is open, or announced and not yet seen.
    pub fn is_awaiting_turn(&self) -> bool {
        let is_announced =
            self.history.spans().totals().edge_count > 0 && !self.provenance.has_turn_moved;
        self.turns.has_open_turn() || self.turns.is_empty() && is_announced
    }

    /// The arrival count of its spans, which the journal compares. `None` while it awaits a turn.
    pub fn get_arrival_count_if_finished(&self) -> Option<u32> {
        (!self.is_awaiting_turn()).then(|| self.history.spans().arrival_count())
    }

    pub fn is_complete(&self) -> bool {
        let has_local_root = || {
            self.history
                .spans()
                .iter()
                .any(|(_, span)| span.parse_header().is_local_root())
        };
        !self.is_awaiting_turn()
            && (!self.turns.is_empty()
                || self
                    .history
                    .tombstone()
                    .is_some_and(|tombstone| tombstone.was_complete)
                || self.iter_missing_parents().next().is_none() && has_local_root())
    }

    pub fn iter_missing_parents(&self) -> impl Iterator<Item = SpanId> {
        self.history
            .spans()
            .iter()
            .map(|(_, span)| span.parse_header())
            .filter(|span| !span.is_local_root())
            .filter_map(|span| span.parent_id)
            .filter(|id| !self.history.has_seen_span(*id))
    }

    pub fn may_lack_spans(&self) -> bool {
        self.history.has_released_spans() || self.has_incomplete_turn()
    }

    /// Whether some spans of a turn may never have arrived.
    pub fn has_incomplete_turn(&self) -> bool {
        self.turns
            .values()
            .any(|turn| turn.may_lack_spans(self.provenance.push_history_start))
    }

    /// False for edge spans alone, which carry no content and could overwrite the caller's own
    /// trace.
    pub fn has_sendable_spans(&self, settings: &Settings) -> bool {
        let only_agent_traces = settings
            .ingest
            .as_ref()
            .is_some_and(|ingest| ingest.only_agent_traces);
        let span_totals = self.history.spans().totals();
        let was_sent =
            self.history.tombstone().is_some() || self.history.push_log().open_part().is_some();
        span_totals.exported_bytes > 0
            && (!only_agent_traces || span_totals.gen_ai_count > 0 || was_sent)
    }

    /// Whether sampling drops the trace, given its current spans. False once any push of it has
    /// started.
    pub fn is_sampled_out(&self, settings: &Settings) -> bool {
        let push_log = self.history.push_log();
        let was_sent = self.history.tombstone().is_some()
            || !push_log.parts.is_empty()
            || !push_log.attempts.is_empty();
        let spans = self
            .history
            .spans()
            .iter()
            .map(|(_, span)| (span.role, &*span.bytes));
        !was_sent && !sampling::should_keep_trace(&settings.sample, self.id(), spans)
    }

    pub fn create_selection_input(&self, settings: &Settings) -> IdSelectionInput<'_> {
        let spans = self.history.spans();
        IdSelectionInput {
            own_id_state: self.history.compute_own_id_state(),
            uncertain_turns: self
                .history
                .tombstone()
                .map_or(&[], |tombstone| &tombstone.uncertain_turns),
            has_all_sent_spans: self
                .history
                .own_id_spans()
                .iter()
                .all(|id| spans.contains(*id)),
            spans,
            turns: &self.turns,
            push_history_start: self.provenance.push_history_start,
            journal_gap_end: self.provenance.journal_gap_end,
            // Raising `idle` from its default takes a restart, so the previous process may have
            // used the default.
            idle_timeout: settings.assemble.idle.0.min(Assemble::default().idle.0),
            has_backfill: settings.runtime.is_some(),
            write_mode: settings
                .ingest
                .as_ref()
                .map(|ingest| ingest.write_mode)
                .unwrap_or_default(),
        }
    }

    /// The reason and time of the next push, if no more spans arrive.
    pub fn compute_due_time(&self, settings: &Settings) -> Option<(PushReason, Instant)> {
        let push_log = self.history.push_log();
        let is_complete =
            self.timing.is_dirty && self.timing.forced_reason.is_none() && self.is_complete();
        let pending_push =
            self.timing
                .compute_due_time(is_complete, push_log.was_delivered, &settings.assemble);
        let repeat_push = push_log
            .open_part()
            .and_then(|part| part.repeat_at)
            .map(|due_at| (PushReason::Repeat, due_at));
        let (reason, due_at) = pending_push
            .into_iter()
            .chain(repeat_push)
            .min_by_key(|(_, due_at)| *due_at)?;
        Some((reason, due_at.max(self.timing.earliest_push_at)))
    }

    /// The turns whose reads a push for `reason` waits for. An open turn is read before it is
    /// pushed unfinished, because its root may have been lost, and only a read shows when it began.
    pub fn iter_turns_to_read(
        &self,
        settings: &Settings,
        reason: PushReason,
    ) -> impl Iterator<Item = (TurnKey, ReadState)> {
        let may_read = settings.runtime.is_some() && reason != PushReason::Pressure;
        let may_read_open_turns = matches!(reason, PushReason::Idle | PushReason::Flush);
        let history_start = self.provenance.push_history_start;
        let needs_read = move |turn: &Turn| {
            turn.may_lack_spans(history_start)
                || turn.state().phase == TurnPhase::ClosedWithInvalidTimes
                || turn_interaction::needs_original_input(turn, self.id(), self.history.spans())
        };
        (self.turns.iter().take_while(move |_| may_read))
            .filter(move |(_, turn)| {
                if turn.is_open() {
                    may_read_open_turns
                } else {
                    needs_read(turn)
                }
            })
            .map(|(key, turn)| (*key, turn.state().read_state))
            .filter(|(_, read_state)| !matches!(read_state, ReadState::Done | ReadState::Failed))
    }

    /// `was_closed` is `Some` if the span's turn was released earlier, and says whether it was
    /// closed then.
    pub fn add_span(
        &mut self,
        key: SpanKey,
        span: StoredSpan,
        span_source: SpanSource,
        was_closed: Option<bool>,
        now: Instant,
    ) {
        if let Some(turn) = key.turn {
            // Spans that arrived before the first turn, such as the caller's, now wait for that
            // turn.
            self.timing
                .finished_since
                .take_if(|_| self.turns.is_empty());
            if !self.turns.contains_key(&turn) {
                self.sessions.add_span_session(&span);
            }
            self.add_span_to_turn(
                turn,
                key.id,
                read_turn_phase(&span),
                span_source,
                was_closed,
            );
        }
        self.history.insert_span(key.id, span);
        let is_finished =
            key.role == Role::TurnRoot || key.role != Role::Edge && !self.is_awaiting_turn();
        self.timing.on_span_added(span_source, is_finished, now);
    }

    fn add_span_to_turn(
        &mut self,
        key: TurnKey,
        id: SpanId,
        phase: TurnPhase,
        span_source: SpanSource,
        was_closed: Option<bool>,
    ) {
        let turn = self.turns.on_span(key, id, phase, || {
            let was_released_incomplete = self
                .history
                .tombstone()
                .is_some_and(|tombstone| !tombstone.was_complete);
            let coverage = if was_closed.is_some() || was_released_incomplete {
                Coverage::Suspect
            } else {
                Coverage::Unchecked
            };
            Turn::new(
                id,
                match was_closed {
                    Some(true) => TurnPhase::ClosedEarlier,
                    Some(false) | None => TurnPhase::Open,
                },
                coverage,
            )
        });
        if let SpanSource::Export { export_gap_end } = span_source {
            turn.on_export(matches!(phase, TurnPhase::Closed { started_at, .. } if started_at < export_gap_end));
        }
    }

    /// Adds a span from a journal record, unless the same copy is held.
    pub fn restore_span(&mut self, key: SpanKey, span: StoredSpan, arrived_at: Instant) {
        if self
            .history
            .spans()
            .get(key.id)
            .is_none_or(|existing_span| {
                existing_span.bytes != span.bytes
                    || existing_span.rules_fingerprint() != span.rules_fingerprint()
            })
        {
            let span = StoredSpan {
                placement: Placement {
                    open_part: Membership::Candidate,
                    ..span.placement
                },
                ..span
            };
            self.add_span(
                key,
                span,
                SpanSource::Export {
                    export_gap_end: Timestamp::ZERO,
                },
                None,
                arrived_at,
            );
        }
    }

    /// Call when stored spans of the trace could not be loaded. If one `was_undelivered`, its turns
    /// are read back.
    pub fn on_spans_lost(&mut self, was_undelivered: bool) {
        self.history.on_spans_lost();
        for turn in self.turns.values_mut().filter(|_| was_undelivered) {
            turn.on_records_lost();
        }
    }

    pub fn restore_turn(&mut self, key: TurnKey, saved_turn: Turn) {
        self.turns.restore_turn(key, saved_turn);
    }

    /// Call when journal records of the trace are missing. `was_sent` means that they are known to
    /// include a push.
    pub fn on_records_lost(&mut self, was_sent: bool, clock: Clock, now: Instant) {
        if self
            .history
            .finish_push(PushResult::NO_RESPONSE, now)
            .is_some()
        {
            self.timing.on_push_result(false, Instant::ZERO);
        }
        self.history.on_records_lost(was_sent);
        for turn in self.turns.values_mut() {
            turn.on_records_lost();
        }
        self.provenance.push_history_start = clock.to_timestamp(now);
    }

    /// Call after loading the journal. A push in flight counts as unanswered, and a flush as
    /// finished.
    pub fn on_restart(&mut self, journal_gap_end: Timestamp, settings: &Settings, now: Instant) {
        self.on_push_result(PushResult::NO_RESPONSE, settings, now);
        self.reopen_turns_closed_by_subagents();
        self.timing
            .forced_reason
            .take_if(|reason| *reason == PushReason::Flush);
        if journal_gap_end > self.provenance.journal_gap_end {
            self.provenance.journal_gap_end = journal_gap_end;
            // An open turn may have ended since it was read.
            for turn in self.turns.values_mut().filter(|turn| turn.is_open()) {
                turn.on_export(false);
            }
        }
    }

    pub fn into_spans(self) -> Spans {
        self.history.into_spans()
    }

    /// `apply_event` must not open or close the turn.
    pub fn on_read_event(&mut self, key: TurnKey, apply_event: impl FnOnce(&mut Turn)) {
        if let Some(turn) = self.turns.get_mut(key) {
            apply_event(turn);
        }
    }

    pub fn on_turn_moved(&mut self) {
        self.provenance.has_turn_moved = true;
    }

    /// Call when the store has gained a record of every push of the trace from `history_start` on.
    pub fn extend_push_history(&mut self, history_start: Timestamp) {
        self.provenance.push_history_start = self.provenance.push_history_start.min(history_start);
    }

    /// Makes the trace due at once, whether or not it is complete or settled.
    pub fn force_early_push(&mut self, reason: PushReason) {
        self.timing.force_push(reason);
        self.history.require_another_push();
    }

    /// Cancels the trace's backoff, unless its last push got no response and may still be stored.
    pub fn request_flush(&mut self) {
        self.force_early_push(PushReason::Flush);
        if self
            .history
            .push_log()
            .attempts
            .last()
            .is_none_or(|last_attempt| last_attempt.status != 0)
        {
            self.timing.earliest_push_at = Instant::ZERO;
        }
    }

    pub fn on_resend_request(&mut self, may_erase: bool) {
        self.history.take_own_id(may_erase);
        self.force_early_push(PushReason::Backfill);
    }

    /// Clears and returns the urgency, once there is nothing left to send.
    pub fn take_finished_forced_reason(&mut self, settings: &Settings) -> Option<PushReason> {
        let has_pending_push = self.history.push_log().is_in_flight()
            || self.timing.is_dirty && self.has_sendable_spans(settings);
        self.timing.forced_reason.take_if(|_| !has_pending_push)
    }

    /// Call when its spans will not be sent, so that no flush waits for them.
    pub fn on_skipped(&mut self) {
        self.timing.forced_reason = None;
    }

    pub fn on_nothing_to_send(&mut self, reason: PushReason, now: Instant) {
        self.timing.on_push_started(reason);
        self.history.cancel_repeat_push(now);
    }

    pub fn postpone_push_until(&mut self, earliest_push_at: Instant) {
        self.timing.earliest_push_at = earliest_push_at;
    }

    pub fn start_push(&mut self, push: Push) {
        self.timing.on_push_started(push.reason);
        self.history.start_push(push);
    }

    pub fn on_push_result(
        &mut self,
        result: PushResult,
        settings: &Settings,
        now: Instant,
    ) -> Option<CompletedPush> {
        if matches!(result.outcome, PushOutcome::Refused | PushOutcome::Expired)
            && self.undelivered_count() > 0
        {
            for turn in self.turns.values_mut() {
                turn.on_spans_dropped();
            }
            self.record_possible_use(settings);
        }
        let completed_push = self.history.finish_push(result, now)?;
        self.timing.on_push_result(
            result.outcome != PushOutcome::Failed && completed_push.push.is_last,
            result.earliest_push_at,
        );
        Some(completed_push)
    }

    /// The turns that are open, or have a span that is undelivered or in no part.
    pub fn collect_active_turns(&self) -> BTreeSet<TurnKey> {
        let unsent_spans =
            self.history.spans().iter().filter(|(_, span)| {
                span.placement.is_undelivered || !span.placement.is_in_any_part()
            });
        self.turns
            .iter()
            .filter(|(_, turn)| turn.is_open())
            .map(|(key, _)| *key)
            .chain(unsent_spans.filter_map(|(_, span)| span.parse_turn_key()))
            .collect()
    }

    /// Releases the delivered spans, except those of active turns. Returns the released turns.
    pub fn release_finished_turns(&mut self, settings: &Settings) -> Vec<TurnKey> {
        let active_turns = self.collect_active_turns();
        self.record_possible_use(settings);
        self.history.release_spans(true, |span, was_sent| {
            was_sent
                && !span.placement.is_undelivered
                && span
                    .parse_turn_key()
                    .is_none_or(|turn| !active_turns.contains(&turn))
        });
        self.history.record_sessions(&self.sessions);
        self.turns
            .remove_closed_turns(|key| !active_turns.contains(key))
    }

    /// Returns the tombstone, if any span was ever sent, and the number of undelivered spans.
    pub fn release_trace(mut self, settings: &Settings) -> (Option<Tombstone>, u32) {
        if self.history.push_log().open_part().is_some() {
            self.record_possible_use(settings);
        }
        let generates_id = |span: &StoredSpan| {
            matches!(span.role, Role::Edge | Role::TurnRoot)
                && span.parse_header().parent_id.is_none()
        };
        let is_generated_id = self.history.tombstone().is_none()
            && self
                .history
                .spans()
                .iter()
                .any(|(_, span)| generates_id(span));
        let undelivered_count = self.history.release_spans(self.is_complete(), |_, _| true);
        self.history.record_sessions(&self.sessions);
        let last_arrival_at = self.timing.last_arrival_at;
        let tombstone = self.history.into_tombstone();
        (
            tombstone.map(|tombstone| Tombstone {
                is_generated_id,
                last_arrival_at,
                ..tombstone
            }),
            undelivered_count,
        )
    }

    fn record_possible_use(&mut self, settings: &Settings) {
        if self.history.compute_own_id_state() < OwnIdState::Used
            && let Some(cause) =
                id_selection::find_possible_use(&self.create_selection_input(settings))
        {
            self.history
                .record_possible_use(cause, self.turns.keys().copied().collect());
        }
    }

    /// Merges another assembler's copy of the trace. Returns how many undelivered spans were
    /// duplicates.
    pub fn merge_from(&mut self, other: Self) -> u32 {
        self.turns.merge_from(other.turns);
        self.sessions
            .add_sessions(other.sessions.as_slice().iter().copied());
        self.timing.merge_from(other.timing);
        self.provenance.merge_from(other.provenance);
        self.history.merge_from(other.history)
    }
}
