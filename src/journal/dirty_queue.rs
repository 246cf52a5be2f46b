//! The changes that no segment has yet, in order.
//!
//! It holds keys, and copies nothing. A record shows each entry as it is when its segment is built.

use std::collections::VecDeque;
use std::rc::Rc;

use super::index::SegmentIndex;
use crate::ids::{Map, TraceId, create_seeded_map};
use crate::record::{BackfillState, FeedPosition, Record, RecordBuilder, TraceDelta};
use crate::store::{DirtyLevel, StoreEvent, StoreKey, TraceStore};

/// How many items had been queued at some time. Every earlier change is durable once that many
/// items are.
pub type LogSequenceNumber = u64;

pub enum DirtyItem {
    Entry(StoreKey),
    /// Queued in order, so that no segment has a cursor without the turns before it.
    FeedPosition(Option<Box<FeedPosition>>),
    Verdict,
}

pub struct DirtyQueue {
    /// Off while there is no journal or it is down, since the queue would grow without bound.
    is_enabled: bool,
    items: VecDeque<DirtyItem>,
    /// Of each trace in `items`.
    deltas: Map<TraceId, TraceDelta>,
    taken_lsn: LogSequenceNumber,
    /// Just after the last item that is written without delay: one with spans, or the verdict.
    last_urgent_lsn: LogSequenceNumber,
    /// The records in earlier segments are obsolete.
    checkpoint_segment: u64,
    /// The latest, whether or not the queue is enabled.
    backfill_state: BackfillState,
    /// The last position that was taken from the queue, which every segment repeats.
    taken_feed_position: Option<FeedPosition>,
    pub segment_index: SegmentIndex,
    /// How many times the store has removed spans or tags.
    pub removal_count: u64,
}

impl DirtyQueue {
    pub fn new(seed: u64) -> Self {
        Self {
            is_enabled: false,
            items: VecDeque::new(),
            deltas: create_seeded_map(seed),
            taken_lsn: 0,
            last_urgent_lsn: 0,
            checkpoint_segment: 0,
            backfill_state: BackfillState::default(),
            taken_feed_position: None,
            segment_index: SegmentIndex::new(seed),
            removal_count: 0,
        }
    }

    pub fn is_enabled(&self) -> bool {
        self.is_enabled
    }

    /// Continues from a journal that has all of the store, and `backfill_state`.
    pub fn enable_tracking(&mut self, backfill_state: BackfillState) {
        self.is_enabled = true;
        self.checkpoint_segment = 0;
        self.taken_feed_position = backfill_state.feed_position.clone();
        self.backfill_state = backfill_state;
    }

    /// Queues every held trace, to be written whole from `segment_number` on. A compaction copies
    /// the tombstones.
    pub fn start_checkpoint(&mut self, store: &TraceStore, segment_number: u64) {
        self.is_enabled = true;
        self.checkpoint_segment = segment_number;
        self.segment_index.retain_held_traces(store);
        for id in store.list_trace_ids() {
            self.push_entry(StoreKey::Trace(id), DirtyLevel::WholeEntry);
        }
        self.push(DirtyItem::Verdict);
        self.push(DirtyItem::FeedPosition(
            self.backfill_state.feed_position.clone().map(Box::new),
        ));
    }

    /// Drops every queued change.
    pub fn disable_tracking(&mut self) {
        self.is_enabled = false;
        self.taken_lsn = self.last_lsn();
        self.items = VecDeque::new();
        self.deltas.clear();
    }

    pub fn last_lsn(&self) -> LogSequenceNumber {
        self.taken_lsn + self.items.len() as LogSequenceNumber
    }

    pub fn taken_lsn(&self) -> LogSequenceNumber {
        self.taken_lsn
    }

    pub fn is_empty(&self) -> bool {
        self.items.is_empty()
    }

    pub fn has_urgent_item(&self) -> bool {
        self.taken_lsn < self.last_urgent_lsn
    }

    #[inline]
    pub fn handle_store_event(&mut self, event: &StoreEvent) {
        match event {
            StoreEvent::SpanAdded { trace, span, turn }
                if let Some(delta) = self.ensure_delta(*trace) =>
            {
                delta.span_ids.push_back(*span);
                delta
                    .turn_keys
                    .extend(turn.filter(|turn| delta.turn_keys.last() != Some(turn)));
                self.last_urgent_lsn = self.last_lsn();
            }
            StoreEvent::EntryChanged(key, dirty_level) => {
                self.push_entry(key.clone(), *dirty_level)
            }
            StoreEvent::ContentRemoved => self.removal_count += 1,
            _ => {}
        }
    }

    /// Queues what differs from the last call.
    pub fn set_backfill_state(&mut self, state: &BackfillState) {
        if !Rc::ptr_eq(&state.verdict, &self.backfill_state.verdict) {
            self.backfill_state.verdict = state.verdict.clone();
            self.push(DirtyItem::Verdict);
            self.last_urgent_lsn = self.last_lsn();
        }
        if state.feed_position != self.backfill_state.feed_position {
            self.backfill_state.feed_position = state.feed_position.clone();
            self.push(DirtyItem::FeedPosition(
                state.feed_position.clone().map(Box::new),
            ));
        }
    }

    pub fn push(&mut self, item: DirtyItem) {
        if self.is_enabled {
            self.items.push_back(item);
        }
    }

    pub fn push_entry(&mut self, key: StoreKey, dirty_level: DirtyLevel) {
        let StoreKey::Trace(id) = key else {
            return self.push(DirtyItem::Entry(key));
        };
        if let Some(delta) = self.ensure_delta(id) {
            delta.dirty_level = delta.dirty_level.max(dirty_level);
        }
    }

    /// Queues the trace unless it is queued already. `None` while the queue is disabled.
    #[inline]
    fn ensure_delta(&mut self, id: TraceId) -> Option<&mut TraceDelta> {
        let items = self.is_enabled.then_some(&mut self.items)?;
        Some(self.deltas.entry(id).or_insert_with(|| {
            items.push_back(DirtyItem::Entry(StoreKey::Trace(id)));
            TraceDelta::default()
        }))
    }

    /// Takes items until their record, for `segment_number`, has about `max_bytes`.
    pub fn take_record(
        &mut self,
        store: &TraceStore,
        segment_number: u64,
        max_bytes: usize,
    ) -> Record {
        let mut builder = RecordBuilder::new(store, max_bytes);
        let mut verdict = None;
        while builder.has_capacity()
            && let Some(item) = self.items.pop_front()
        {
            self.taken_lsn += 1;
            match item {
                DirtyItem::Entry(StoreKey::Trace(id)) => {
                    self.add_trace(&mut builder, store, id, segment_number)
                }
                DirtyItem::Entry(key) => builder.add_entry(&key),
                DirtyItem::FeedPosition(feed_position) => {
                    self.taken_feed_position = feed_position.map(|feed_position| *feed_position)
                }
                DirtyItem::Verdict => verdict = Some(self.backfill_state.verdict.to_vec()),
            }
        }
        let mut record = builder.into_record();
        record.snapshot.feed_position = self.taken_feed_position.clone();
        record.snapshot.verdict = verdict;
        record
    }

    fn add_trace(
        &mut self,
        builder: &mut RecordBuilder<'_>,
        store: &TraceStore,
        id: TraceId,
        segment_number: u64,
    ) {
        let mut delta = self.deltas.remove(&id).unwrap_or_default();
        let Some(trace) = store.get(id) else {
            self.segment_index.remove(id);
            return builder.add_entry(&StoreKey::Trace(id));
        };
        if self
            .segment_index
            .needs_segment_before(id, self.checkpoint_segment)
        {
            delta.dirty_level = DirtyLevel::WholeEntry;
        }
        self.segment_index.add_record(
            id,
            segment_number,
            delta.dirty_level == DirtyLevel::WholeEntry,
            trace.get_arrival_count_if_finished(),
        );
        builder.add_trace_delta(trace, &mut delta);
        // A trace that does not fit in this segment stays first in the queue.
        if !delta.span_ids.is_empty() {
            self.taken_lsn -= 1;
            self.items.push_front(DirtyItem::Entry(StoreKey::Trace(id)));
            self.deltas.insert(id, delta);
        }
    }
}
