//! Keeps the journal's size proportional to the store's.
//!
//! A compaction copies forward the entries that still need the oldest segments, moves the head past
//! those, and then deletes them. Traces are released oldest first too, so there is usually little
//! to copy.

use std::collections::{BTreeSet, VecDeque};

use super::dirty_queue::{DirtyItem, DirtyQueue, LogSequenceNumber};
use super::format::{self, END_GAP_LENGTH, HEAD_NAMES, Head, Segment, WriterPosition};
use super::objects::{DISK_FULL_STATUS, JournalRequest, ObjectStore, Operation};
use crate::http::Response;
use crate::ids::ShardSet;
use crate::record::estimate_entry_bytes;
use crate::store::stage::Stage;
use crate::store::{DirtyLevel, StoreKey, TraceStore};
use crate::time::{Instant, MINUTE, SECOND};

/// The disk space of a file beyond its content.
const OBJECT_OVERHEAD_BYTES: u64 = 4 << 10;
const SLACK_BYTES: u64 = 24 << 20;
/// Bounds the calls of a load, however small the segments are.
const MAX_SEGMENTS: usize = 4096;
const MAX_COPIED_BYTES_PER_SEGMENT: usize = 1 << 20;
const MAX_CONCURRENT_DELETES: usize = 8;

enum CompactionPhase {
    Copying(VecDeque<StoreKey>),
    /// Until this sequence number is durable.
    AwaitingDurability(LogSequenceNumber),
    /// The head, the index of its next copy, and whether a call is in flight.
    WritingHead(Head, usize, bool),
}

struct Compaction {
    cutoff_segment: u64,
    /// The first segment with its copies of the tombstones, if it makes any.
    first_tombstone_segment: Option<u64>,
    phase: CompactionPhase,
}

pub struct Compactor {
    segments: VecDeque<Segment>,
    total_bytes: u64,
    next_segment: u64,
    /// No tombstone needs an earlier segment.
    first_tombstone_segment: u64,
    /// Every earlier segment is to be deleted, whatever the journal's size.
    obsolete_cutoff_segment: u64,
    /// No later segment has spans that have been released.
    last_removal_segment: u64,
    observed_removal_count: u64,
    compaction: Option<Compaction>,
    /// Since the journal was last within its size limit.
    copied_bytes: u64,
    pending_deletes: BTreeSet<u64>,
    deletes_in_flight: BTreeSet<u64>,
    next_call_at: Instant,
    next_compaction_at: Instant,
}

impl Compactor {
    pub fn new(position: &WriterPosition) -> Self {
        let first_segment_number = position
            .segments
            .first()
            .map_or(position.next_segment, |oldest_segment| {
                oldest_segment.number
            });
        Self {
            segments: position.segments.iter().copied().collect(),
            total_bytes: position
                .segments
                .iter()
                .map(|segment| segment.size_bytes + OBJECT_OVERHEAD_BYTES)
                .sum(),
            next_segment: position.next_segment,
            first_tombstone_segment: first_segment_number,
            obsolete_cutoff_segment: 0,
            last_removal_segment: position.next_segment,
            observed_removal_count: 0,
            compaction: None,
            copied_bytes: 0,
            pending_deletes: (position.first_undeleted_segment..first_segment_number).collect(),
            deletes_in_flight: BTreeSet::new(),
            next_call_at: Instant::ZERO,
            next_compaction_at: Instant::ZERO,
        }
    }

    /// The fields of a position that describe the segments.
    pub fn to_position(&self) -> WriterPosition {
        WriterPosition {
            segments: self.segments.iter().copied().collect(),
            next_segment: self.next_segment,
            first_undeleted_segment: self.find_first_undeleted_segment(),
            ..WriterPosition::default()
        }
    }

    fn get_first_segment(&self) -> u64 {
        self.segments
            .front()
            .map_or(self.next_segment, |segment| segment.number)
    }

    fn find_first_undeleted_segment(&self) -> u64 {
        self.pending_deletes
            .first()
            .into_iter()
            .chain(self.deletes_in_flight.first())
            .copied()
            .fold(self.get_first_segment(), u64::min)
    }

    pub fn next_segment(&self) -> u64 {
        self.next_segment
    }

    pub fn total_bytes(&self) -> u64 {
        self.total_bytes
    }

    pub fn segment_count(&self) -> usize {
        self.segments.len()
    }

    /// The next segment now exists.
    pub fn add_segment(&mut self, segment_bytes: usize, written_at: Instant) {
        self.segments.push_back(Segment {
            number: self.next_segment,
            size_bytes: segment_bytes as u64,
            written_at: written_at.0,
        });
        self.next_segment += 1;
        self.total_bytes += segment_bytes as u64 + OBJECT_OVERHEAD_BYTES;
    }

    /// Marks every existing segment as obsolete.
    pub fn start_checkpoint(&mut self) {
        self.obsolete_cutoff_segment = self.next_segment;
        self.next_compaction_at = Instant::ZERO;
        self.compaction
            .take_if(|compaction| !matches!(compaction.phase, CompactionPhase::WritingHead(..)));
    }

    pub fn has_obsolete_segments(&self) -> bool {
        self.first_tombstone_segment < self.obsolete_cutoff_segment
    }

    pub fn poll_timeout(&self) -> Option<Instant> {
        (self.compaction.is_some() || !self.pending_deletes.is_empty()).then_some(self.next_call_at)
    }

    /// Whether a compaction waits for a segment to be written.
    pub fn needs_segment(&self, dirty_queue: &DirtyQueue) -> bool {
        self.compaction
            .as_ref()
            .is_some_and(|compaction| match &compaction.phase {
                CompactionPhase::Copying(keys) => !keys.is_empty(),
                CompactionPhase::AwaitingDurability(lsn) => *lsn > dirty_queue.taken_lsn(),
                CompactionPhase::WritingHead(..) => false,
            })
    }

    /// Queues some copies, for the segment that is about to be built.
    pub fn copy_entries_forward(&mut self, store: &TraceStore, dirty_queue: &mut DirtyQueue) {
        let Some(Compaction {
            cutoff_segment,
            phase: CompactionPhase::Copying(keys),
            ..
        }) = &mut self.compaction
        else {
            return;
        };
        let mut queued_bytes = 0;
        while queued_bytes < MAX_COPIED_BYTES_PER_SEGMENT
            && let Some(key) = keys.pop_front()
        {
            // A held trace may have been written whole since the compaction started.
            if !matches!(key, StoreKey::Trace(id) if store.get(id).is_some() && !dirty_queue.segment_index.needs_segment_before(id, *cutoff_segment))
            {
                queued_bytes += estimate_entry_bytes(store, &key);
                dirty_queue.push_entry(key, DirtyLevel::WholeEntry);
            }
        }
        self.copied_bytes += queued_bytes as u64;
    }

    pub fn handle_timeout(
        &mut self,
        store: &TraceStore,
        dirty_queue: &mut DirtyQueue,
        durable_lsn: LogSequenceNumber,
        now: Instant,
    ) {
        if std::mem::replace(&mut self.observed_removal_count, dirty_queue.removal_count)
            != dirty_queue.removal_count
        {
            self.last_removal_segment = self.next_segment;
        }
        let first_undeleted_segment = self.find_first_undeleted_segment();
        let Some(compaction) = &mut self.compaction else {
            return self.start_compaction(store, dirty_queue, now);
        };
        match &compaction.phase {
            CompactionPhase::Copying(keys) if keys.is_empty() => {
                compaction.phase = CompactionPhase::AwaitingDurability(dirty_queue.last_lsn())
            }
            // A segment at or after the cutoff must exist, since it has the fields that every
            // segment repeats.
            CompactionPhase::AwaitingDurability(lsn)
                if durable_lsn >= *lsn && self.next_segment > compaction.cutoff_segment =>
            {
                let head = Head {
                    first_segment: compaction.cutoff_segment,
                    first_undeleted_segment,
                    next_segment: self.next_segment,
                };
                compaction.phase = CompactionPhase::WritingHead(head, 0, false);
            }
            _ => {}
        }
    }

    fn start_compaction(&mut self, store: &TraceStore, dirty_queue: &mut DirtyQueue, now: Instant) {
        let Some(cutoff_segment) = self.select_cutoff(store, now) else {
            return;
        };
        let first_tombstone_segment =
            (cutoff_segment > self.first_tombstone_segment).then_some(self.next_segment);
        let mut keys: VecDeque<_> = store
            .list_trace_ids()
            .into_iter()
            .filter(|id| {
                dirty_queue
                    .segment_index
                    .needs_segment_before(*id, cutoff_segment)
            })
            .map(StoreKey::Trace)
            .collect();
        if first_tombstone_segment.is_some() {
            keys.extend(store.iter_tombstone_keys(ShardSet::ALL));
            dirty_queue.push(DirtyItem::Verdict);
        }
        self.compaction = Some(Compaction {
            cutoff_segment,
            first_tombstone_segment,
            phase: CompactionPhase::Copying(keys),
        });
    }

    fn select_cutoff(&mut self, store: &TraceStore, now: Instant) -> Option<u64> {
        let held_bytes = store.compute_used_bytes() as u64;
        let retention = store.settings().assemble.retain.0.max(MINUTE);
        let has_too_many_segments =
            self.segments.len() > MAX_SEGMENTS + (held_bytes >> 16) as usize;
        let is_too_large =
            has_too_many_segments || self.total_bytes > held_bytes / 2 * 3 + SLACK_BYTES;
        // Otherwise copies that use more space than they free would be made indefinitely.
        if self.copied_bytes > 2 * held_bytes + SLACK_BYTES {
            self.next_compaction_at = now + MINUTE;
        }
        if !is_too_large || now < self.next_compaction_at {
            self.copied_bytes = 0;
        }
        // Released content must not stay on the disk for much longer than `assemble.retain`.
        let has_old_release = |oldest_segment: &Segment| {
            oldest_segment.number <= self.last_removal_segment
                && oldest_segment.written_at + 2 * retention <= now.0
        };
        if now < self.next_compaction_at {
            return None;
        } else if self.has_obsolete_segments() {
            return Some(self.obsolete_cutoff_segment);
        } else if !is_too_large && !self.segments.front().is_some_and(has_old_release) {
            return None;
        }
        // A part at a time, so that the copies add little to the size. The last segment always
        // stays.
        let mut remaining_bytes = held_bytes / 4 + SLACK_BYTES * 2 / 3;
        let mut cutoff_segment = None;
        for segment in self
            .segments
            .iter()
            .take(self.segments.len().saturating_sub(1).min(MAX_SEGMENTS / 2))
        {
            if remaining_bytes == 0 || !is_too_large && segment.written_at + retention > now.0 {
                break;
            }
            remaining_bytes =
                remaining_bytes.saturating_sub(segment.size_bytes + OBJECT_OVERHEAD_BYTES);
            cutoff_segment = Some(segment.number + 1);
        }
        cutoff_segment
    }

    /// On a full disk not even the head can be written. So segments that only delivered traces need
    /// are deleted in place, and a process that starts before the next compaction counts them as
    /// damaged.
    pub fn free_disk_space(&mut self, store: &TraceStore, dirty_queue: &DirtyQueue) {
        let mut used_ranges: Vec<_> = store
            .iter()
            .filter(|(_, stage)| *stage != Stage::Delivered)
            .filter_map(|(trace, _)| dirty_queue.segment_index.get_segment_range(trace.id()))
            .collect();
        used_ranges.sort_unstable_by_key(|segment_range| std::cmp::Reverse(*segment_range.start()));
        let mut used_range_end = 0;
        let deletable_segments: Vec<_> = self
            .segments
            .iter_mut()
            .filter(|segment| {
                while let Some(segment_range) =
                    used_ranges.pop_if(|segment_range| *segment_range.start() <= segment.number)
                {
                    used_range_end = used_range_end.max(segment_range.end() + 1);
                }
                let is_run_marker =
                    segment.number % END_GAP_LENGTH == 0 || segment.number + 1 == self.next_segment;
                segment.size_bytes > 0 && segment.number >= used_range_end && !is_run_marker
            })
            .collect();
        if deletable_segments
            .iter()
            .map(|segment| segment.size_bytes)
            .sum::<u64>()
            >= 64 << 10
        {
            for segment in deletable_segments {
                self.total_bytes -= std::mem::take(&mut segment.size_bytes);
                self.pending_deletes.insert(segment.number);
            }
        }
    }

    pub fn poll_call(
        &mut self,
        object_store: &ObjectStore,
        now: Instant,
    ) -> Option<JournalRequest> {
        if now < self.next_call_at {
            return None;
        }
        if let Some(Compaction {
            phase: CompactionPhase::WritingHead(head, copy_index, is_in_flight @ false),
            ..
        }) = &mut self.compaction
        {
            *is_in_flight = true;
            return Some((
                Operation::WriteHead,
                object_store.put_head(*copy_index, format::encode_object(head, &[])),
            ));
        }
        let segment_number = (self.deletes_in_flight.len() < MAX_CONCURRENT_DELETES)
            .then(|| self.pending_deletes.pop_first())??;
        self.deletes_in_flight.insert(segment_number);
        Some((
            Operation::DeleteSegment(segment_number),
            object_store.delete_segment(segment_number),
        ))
    }

    /// Returns whether the call succeeded.
    pub fn handle_response(
        &mut self,
        operation: Operation,
        response: &Response,
        now: Instant,
    ) -> bool {
        let mut has_succeeded = response.is_success();
        if let Operation::DeleteSegment(segment_number) = operation {
            has_succeeded |= response.status == 404;
            self.deletes_in_flight.remove(&segment_number);
            self.pending_deletes
                .extend((!has_succeeded).then_some(segment_number));
        } else {
            self.on_head_written(response, now);
        }
        if !has_succeeded {
            self.next_call_at = now + SECOND;
        }
        has_succeeded
    }

    fn on_head_written(&mut self, response: &Response, now: Instant) {
        let Some(Compaction {
            cutoff_segment,
            first_tombstone_segment,
            phase: CompactionPhase::WritingHead(_, copy_index, is_in_flight),
        }) = &mut self.compaction
        else {
            return;
        };
        *is_in_flight = false;
        if !response.is_success() {
            // The write may still be stored, and must not then replace a later head.
            if response.status != DISK_FULL_STATUS {
                self.next_compaction_at = now + MINUTE;
            }
            return;
        }
        *copy_index += 1;
        if *copy_index == HEAD_NAMES.len() {
            while let Some(segment) = self
                .segments
                .pop_front_if(|segment| segment.number < *cutoff_segment)
            {
                self.total_bytes -= segment.size_bytes + OBJECT_OVERHEAD_BYTES;
                self.pending_deletes.insert(segment.number);
            }
            self.first_tombstone_segment =
                first_tombstone_segment.unwrap_or(self.first_tombstone_segment);
            self.compaction = None;
        }
    }
}
