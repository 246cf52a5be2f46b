//! The held traces by id, with their schedule, their indexes by turn and session, and the
//! tombstones.

use std::rc::Rc;

use super::events::{DirtyLevel, StoreEvent, StoreKey};
use super::history::History;
use super::origins::Origins;
use super::provenance::Provenance;
use super::push::PushLog;
use super::schedule::{Schedule, ScheduleSlot};
use super::sessions::SessionIndex;
use super::spans::Spans;
use super::stage::Stage;
use super::timing::PushTiming;
use super::tombstones::{ReleasedTurn, Tombstone, Tombstones};
use super::trace::Trace;
use super::watermarks::Watermarks;
use crate::budget::Budget;
use crate::config::Settings;
use crate::ids::{Map, Shard, ShardSet, TraceId, TurnKey, create_seeded_map};
use crate::redaction::RulesFingerprint;
use crate::time::{Clock, Instant, Interval};

struct TraceEntry {
    trace: Trace,
    slot: ScheduleSlot,
}

pub struct TraceStore {
    settings: Rc<Settings>,
    /// Of `settings`.
    rules_fingerprint: RulesFingerprint,
    entries: Map<TraceId, Box<TraceEntry>>,
    /// The trace of each held turn.
    turn_index: Map<TurnKey, TraceId>,
    /// The held traces of each session.
    sessions: SessionIndex,
    schedule: Schedule,
    seed: u64,
    events: Vec<StoreEvent>,
    pub(super) tombstones: Tombstones,
    pub(super) origins: Origins,
    pub(super) watermarks: Watermarks,
    pub(super) clock: Clock,
    /// A superset of the shards that have any entry here.
    pub(super) shards: ShardSet,
    /// Traces whose stage may be wrong after a change of settings.
    pub(super) pending_reschedules: Vec<TraceId>,
    /// Traces that a flush still waits for.
    pub(super) flushing_traces: Vec<TraceId>,
    /// The traces that the current scan for expired tags has yet to check.
    pub(super) tag_scan_queue: Vec<TraceId>,
    pub(super) tag_scan_timer: Interval,
    pub(super) early_send_timer: Interval,
    /// For continuation ids.
    pub(super) rng: fastrand::Rng,
}

impl TraceStore {
    pub fn new(settings: Rc<Settings>, seed: u64) -> Self {
        Self {
            tombstones: Tombstones::new(Budget::from_settings(&settings).tombstone_bytes, seed),
            rules_fingerprint: RulesFingerprint::from_settings(&settings),
            settings,
            entries: create_seeded_map(seed),
            turn_index: create_seeded_map(seed),
            sessions: SessionIndex::default(),
            schedule: Schedule::default(),
            seed,
            events: Vec::new(),
            origins: Origins::new(seed),
            watermarks: Watermarks::default(),
            clock: Clock::default(),
            shards: ShardSet::default(),
            pending_reschedules: Vec::new(),
            flushing_traces: Vec::new(),
            tag_scan_queue: Vec::new(),
            tag_scan_timer: Interval::default(),
            early_send_timer: Interval::default(),
            rng: fastrand::Rng::with_seed(seed),
        }
    }

    /// Call it after each change, and before the journal is asked for a sequence number.
    pub fn take_events(&mut self) -> Vec<StoreEvent> {
        std::mem::take(&mut self.events)
    }

    #[inline]
    pub(super) fn emit_event(&mut self, event: StoreEvent) {
        self.events.push(event);
    }

    pub(super) fn mark_dirty(&mut self, id: TraceId, dirty_level: DirtyLevel) {
        self.emit_event(StoreEvent::EntryChanged(StoreKey::Trace(id), dirty_level));
    }

    /// `started_at` is when this state began. The watermarks never move back, though the wall clock
    /// may.
    pub fn set_watermarks(&mut self, started_at: Instant, last_refusal_at: Instant, clock: Clock) {
        self.watermarks.started_at = self
            .watermarks
            .started_at
            .max(clock.to_timestamp(started_at));
        self.watermarks.last_refusal_at = self
            .watermarks
            .last_refusal_at
            .max(clock.to_timestamp(last_refusal_at));
        self.clock = clock;
    }

    pub fn watermarks(&self) -> &Watermarks {
        &self.watermarks
    }

    pub fn watermarks_mut(&mut self) -> &mut Watermarks {
        &mut self.watermarks
    }

    pub fn clock(&self) -> Clock {
        self.clock
    }

    pub fn tombstones(&self) -> &Tombstones {
        &self.tombstones
    }

    pub fn shards(&self) -> ShardSet {
        self.shards
    }

    pub fn settings(&self) -> &Rc<Settings> {
        &self.settings
    }

    pub fn apply_settings(&mut self, settings: Rc<Settings>) {
        let stages = [
            Stage::Waiting,
            Stage::ToRead,
            Stage::Reading,
            Stage::Skipped,
            Stage::Unfinished,
        ];
        self.pending_reschedules = stages
            .into_iter()
            .flat_map(|stage| self.schedule.iter(stage))
            .collect();
        self.tombstones
            .set_capacity(Budget::from_settings(&settings).tombstone_bytes);
        self.rules_fingerprint = RulesFingerprint::from_settings(&settings);
        self.settings = settings;
    }

    /// The redaction rules in force.
    pub fn rules_fingerprint(&self) -> RulesFingerprint {
        self.rules_fingerprint
    }

    /// For the maps of a trace, whose keys an exporter chooses.
    pub fn seed(&self) -> u64 {
        self.seed
    }

    pub fn schedule(&self) -> &Schedule {
        &self.schedule
    }

    pub fn sessions(&self) -> &SessionIndex {
        &self.sessions
    }

    pub fn trace_count(&self) -> usize {
        self.entries.len()
    }

    pub fn compute_held_bytes(&self) -> usize {
        self.schedule.sum_all_memory_bytes() + self.origins.memory_bytes()
    }

    /// Of the held traces and the tombstones.
    pub fn compute_used_bytes(&self) -> usize {
        self.compute_held_bytes() + self.tombstones.compute_memory_bytes()
    }

    /// The bytes that cannot be freed until something has been sent.
    pub fn compute_unevictable_bytes(&self) -> usize {
        self.compute_held_bytes() - self.schedule.sum_memory_bytes(&Stage::EVICTABLE_STAGES)
    }

    pub fn get(&self, id: TraceId) -> Option<&Trace> {
        self.entries.get(&id).map(|entry| &entry.trace)
    }

    pub fn get_stage(&self, id: TraceId) -> Option<Stage> {
        self.entries.get(&id).map(|entry| entry.slot.stage())
    }

    pub fn iter(&self) -> impl Iterator<Item = (&Trace, Stage)> {
        self.entries
            .values()
            .map(|entry| (&entry.trace, entry.slot.stage()))
    }

    pub fn list_trace_ids(&self) -> Vec<TraceId> {
        self.entries.keys().copied().collect()
    }

    /// Of a held trace or a released one.
    pub fn get_tombstone(&self, id: TraceId) -> Option<&Tombstone> {
        self.get(id).map_or_else(
            || self.tombstones.traces.get(&id),
            |trace| trace.history().tombstone(),
        )
    }

    /// The trace that holds the turn.
    pub fn get_trace_of_turn(&self, turn: TurnKey) -> Option<TraceId> {
        self.turn_index.get(&turn).copied()
    }

    pub fn turn_index(&self) -> &Map<TurnKey, TraceId> {
        &self.turn_index
    }

    pub fn index_turn(&mut self, turn: TurnKey, trace: TraceId) {
        self.turn_index.insert(turn, trace);
    }

    /// A trace with no spans, and with the history in `tombstone`.
    pub fn create_empty_trace(
        &self,
        id: TraceId,
        tombstone: Option<Tombstone>,
        now: Instant,
    ) -> Trace {
        let history = History::new(id, Spans::new(self.seed), PushLog::default(), tombstone);

        let timing = PushTiming {
            last_arrival_at: now,
            ..PushTiming::default()
        };
        let provenance = Provenance {
            push_history_start: self
                .watermarks
                .get_push_history_start(Shard::from_id(&id.0)),
            ..Provenance::default()
        };
        Trace::new(history, create_seeded_map(self.seed), timing, provenance)
    }

    /// Makes sure that the trace is held, with its tombstone if it has one.
    pub fn ensure_trace(&mut self, id: TraceId, now: Instant) {
        if !self.entries.contains_key(&id) {
            let tombstone = self.tombstones.take_tombstone(id);
            self.insert(self.create_empty_trace(id, tombstone, now), now);
        }
    }

    /// The trace must not be held yet.
    pub fn insert(&mut self, trace: Trace, now: Instant) {
        let id = trace.id();
        let (stage, scheduled_at) = Stage::from_trace(&trace, &self.settings, now);
        let slot = ScheduleSlot::new(&trace, stage, scheduled_at.unwrap_or(now));
        self.turn_index
            .extend(trace.turns().keys().map(|turn| (*turn, id)));
        self.sessions.add_trace(id, trace.sessions());
        self.shards.set_membership(Shard::from_id(&id.0), true);
        self.schedule.move_trace(id, None, Some(slot));
        self.entries
            .insert(id, Box::new(TraceEntry { trace, slot }));
    }

    /// Applies `mutator` to a trace, and computes its stage again.
    pub fn update_trace<T>(
        &mut self,
        id: TraceId,
        now: Instant,
        mutator: impl FnOnce(&mut Trace) -> T,
    ) -> Option<T> {
        self.update_entry(
            id,
            mutator,
            |trace, slot, settings| match Stage::from_trace(trace, settings, now) {
                (stage, None) if stage == slot.stage() => (stage, slot.scheduled_at()),
                (stage, scheduled_at) => (stage, scheduled_at.unwrap_or(now)),
            },
        )
    }

    /// As [`Self::update_trace`], for a change that the journal must record.
    pub fn update_trace_durably<T>(
        &mut self,
        id: TraceId,
        now: Instant,
        mutator: impl FnOnce(&mut Trace) -> T,
    ) -> Option<T> {
        self.mark_dirty(id, DirtyLevel::State);
        self.update_trace(id, now, mutator)
    }

    /// As [`Self::update_trace`], for the arrival of a span. Computing the stage can read every
    /// span, so that is deferred until the trace could first be due, or is first in its queue.
    pub fn update_trace_lazily<T>(
        &mut self,
        id: TraceId,
        now: Instant,
        mutator: impl FnOnce(&mut Trace) -> T,
    ) -> Option<T> {
        self.update_entry(id, mutator, |trace, slot, settings| {
            let min_delay = settings.assemble.settle.0.min(settings.assemble.idle.0);
            let earliest_due_at = if trace.timing().forced_reason.is_some() {
                now
            } else {
                now + min_delay
            };
            match slot.stage() {
                Stage::Waiting => (Stage::Waiting, slot.scheduled_at().min(earliest_due_at)),
                Stage::ToRead | Stage::Reading | Stage::Ready | Stage::Sending => {
                    (slot.stage(), slot.scheduled_at())
                }
                Stage::ReadyForResend => (Stage::Waiting, now),
                _ if trace.has_sendable_spans(settings) => (Stage::Waiting, earliest_due_at),
                _ => (Stage::Skipped, now),
            }
        })
    }

    #[inline]
    fn update_entry<T>(
        &mut self,
        id: TraceId,
        mutator: impl FnOnce(&mut Trace) -> T,
        select_stage: impl FnOnce(&Trace, ScheduleSlot, &Settings) -> (Stage, Instant),
    ) -> Option<T> {
        let TraceEntry { trace, slot } = &mut **self.entries.get_mut(&id)?;
        let session_count = trace.sessions().as_slice().len();
        let result = mutator(trace);
        if trace.sessions().as_slice().len() > session_count {
            self.sessions.add_trace(id, trace.sessions());
        }
        let (stage, scheduled_at) = select_stage(trace, *slot, &self.settings);
        if Stage::EVICTABLE_STAGES.contains(&stage) && trace.undelivered_count() > 0 {
            trace.on_skipped();
        }
        let old_slot = std::mem::replace(slot, ScheduleSlot::new(trace, stage, scheduled_at));
        self.schedule.move_trace(id, Some(old_slot), Some(*slot));
        Some(result)
    }

    pub fn remove(&mut self, id: TraceId) -> Option<Trace> {
        let TraceEntry { trace, slot } = *self.entries.remove(&id)?;
        self.schedule.move_trace(id, Some(slot), None);
        self.sessions.remove(id, trace.sessions());
        trace
            .turns()
            .keys()
            .for_each(|turn| self.unindex_turn(*turn, id));
        Some(trace)
    }

    pub(super) fn unindex_turn(&mut self, turn: TurnKey, trace: TraceId) {
        if self.get_trace_of_turn(turn) == Some(trace) {
            self.turn_index.remove(&turn);
        }
    }

    pub fn record_released_turn(&mut self, turn: TurnKey, released_turn: ReleasedTurn) {
        self.tombstones.released_turns.remove(&turn);
        self.tombstones
            .released_turns
            .insert(turn, released_turn, drop);
        self.shards
            .set_membership(Shard::from_id(&released_turn.trace.0), true);
        self.emit_event(StoreEvent::EntryChanged(
            StoreKey::ReleasedTurn(turn),
            DirtyLevel::State,
        ));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ids::Id;

    fn hash_span_id(seed: u64) -> u64 {
        let settings =
            Settings::from_bytes(br#"{"assemblers": {"cluster": "a"}}"#, |_| None).unwrap();
        TraceStore::new(Rc::new(settings), seed)
            .create_empty_trace(Id([1; 16]), None, Instant::ZERO)
            .history()
            .spans()
            .hash_span_id(Id([1; 8]))
    }

    #[test]
    fn span_id_hash_depends_on_seed() {
        assert_ne!(hash_span_id(1), hash_span_id(2));
    }
}
