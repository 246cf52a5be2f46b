//! Reads the records of the journal in order, and fetches a few segments ahead.

use std::collections::BTreeMap;

use prost::Message;

use super::format::{
    self, END_GAP_LENGTH, FormatError, HEAD_NAMES, Head, NO_EXPIRY, Segment, SegmentHeader,
    SegmentKind, UNHEALTHY_TIMEOUT, WriterPosition,
};
use super::index::SegmentIndex;
use super::objects::{JournalRequest, ObjectStore, Operation};
use super::writer::CallOutcome;
use crate::record::{BackfillState, Record};
use crate::time::{Clock, Instant, Millis, Timestamp};

const PREFETCH_COUNT: u64 = 16;
/// Bounds one step, since the thread also serves requests.
const MAX_BYTES_PER_STEP: usize = 256 << 10;

/// The Runtime drops a batch after retrying for this long.
const EXPORT_RETRY_TIMEOUT: Millis = 3500;
/// More consecutive damaged segments than this, past the head's `next`, mean that the URL is not an
/// object store.
const MAX_CONSECUTIVE_DAMAGED_SEGMENTS: usize = 64;

#[derive(Default)]
enum FetchState {
    #[default]
    Pending,
    InFlight,
    Missing,
    Found(Vec<u8>),
}

impl FetchState {
    fn start_fetch(&mut self) -> bool {
        matches!(self, Self::Pending)
            .then(|| *self = Self::InFlight)
            .is_some()
    }

    fn is_done(&self) -> bool {
        matches!(self, Self::Missing | Self::Found(_))
    }
}

/// Why a journal cannot be used at all.
pub enum LoadError {
    UnsupportedVersion(u8),
    /// Every name is answered with something other than a segment.
    NotAnObjectStore,
}

/// What the loader has read, in order. The assembler applies each to a store of its own.
pub enum LoadEvent {
    Record {
        record: Box<Record>,
        written_at: Instant,
    },
    /// Records are missing here, so any trace may have been pushed with more than is known of it.
    RecordsLost,
    /// Once the store is restored, call [`super::Journal::finish_load`].
    Finished(LoadSummary),
}

/// What the journal shows of the time between its last record and the start of this process.
pub struct LoadSummary {
    pub started_at: Timestamp,
    /// Whether any process has stored a record.
    pub has_records: bool,
    /// The Runtime may have dropped a batch, or the last process may have acknowledged one that it
    /// did not record.
    pub may_have_missed_exports: bool,
    /// The last process may have continued without the journal, and made pushes that have no
    /// record.
    pub may_have_unrecorded_pushes: bool,
    /// It is known to have done so, or part of the journal is unreadable.
    pub has_lost_records: bool,
    pub damaged_object_count: usize,
    pub backfill_state: BackfillState,
}

pub struct Loader {
    head_fetches: [FetchState; 2],
    marker_fetch: FetchState,
    /// `None` until both copies have been fetched.
    head: Option<Head>,
    prefetched_segments: BTreeMap<u64, FetchState>,
    /// The next segment to read.
    next_segment_to_read: u64,
    position: WriterPosition,
    last_header: Option<SegmentHeader>,
    last_record_header: Option<SegmentHeader>,
    has_lost_records: bool,
    /// The names of the damaged and missing objects.
    damaged_names: Vec<String>,
    backfill_state: BackfillState,
    pub segment_index: SegmentIndex,
    pub events: Vec<LoadEvent>,
}

impl Loader {
    pub fn new(seed: u64) -> Self {
        Self {
            head_fetches: Default::default(),
            marker_fetch: FetchState::Pending,
            head: None,
            prefetched_segments: BTreeMap::new(),
            next_segment_to_read: 0,
            position: WriterPosition::default(),
            last_header: None,
            last_record_header: None,
            has_lost_records: false,
            damaged_names: Vec::new(),
            backfill_state: BackfillState::default(),
            segment_index: SegmentIndex::new(seed),
            events: Vec::new(),
        }
    }

    pub fn position(&self) -> &WriterPosition {
        &self.position
    }

    pub fn is_done(&self) -> bool {
        self.head.is_some_and(|head| {
            self.next_segment_to_read >= head.next_segment
                && self.next_segment_to_read >= self.position.next_segment + END_GAP_LENGTH
        })
    }

    /// Whether the last writer could still be running.
    pub fn may_have_writer(&self) -> bool {
        self.last_header
            .is_some_and(|last_header| last_header.promised_until != NO_EXPIRY)
    }

    pub fn poll_call(&mut self, object_store: &ObjectStore) -> Option<JournalRequest> {
        if self.marker_fetch.start_fetch() {
            return Some((Operation::LoadMarker, object_store.get_marker()));
        }
        if self.head.is_none() {
            let copy_index = self
                .head_fetches
                .iter_mut()
                .position(FetchState::start_fetch)?;
            return Some((
                Operation::LoadHead(copy_index),
                object_store.get_head(copy_index),
            ));
        }
        let segment_number = (self.next_segment_to_read
            ..self.next_segment_to_read + PREFETCH_COUNT)
            .find(|segment_number| {
                self.prefetched_segments
                    .entry(*segment_number)
                    .or_default()
                    .start_fetch()
            })?;
        Some((
            Operation::LoadSegment(segment_number),
            object_store.get_segment(segment_number),
        ))
    }

    /// The call has failed unless `status` says whether the object exists.
    pub fn handle_response(
        &mut self,
        operation: Operation,
        status: u32,
        body: Vec<u8>,
    ) -> CallOutcome {
        let fetch_state = match operation {
            Operation::LoadHead(copy_index) => self.head_fetches.get_mut(copy_index),
            Operation::LoadMarker => Some(&mut self.marker_fetch),
            Operation::LoadSegment(segment_number) => {
                self.prefetched_segments.get_mut(&segment_number)
            }
            _ => None,
        };
        if let Some(fetch_state) = fetch_state {
            *fetch_state = match status {
                200 => FetchState::Found(body),
                404 => FetchState::Missing,
                _ => FetchState::Pending,
            };
        }
        match status {
            200 | 404 => CallOutcome::Done,
            _ => CallOutcome::Failed,
        }
    }

    /// Reads the segments that have been fetched. Returns whether more is ready at once.
    pub fn read_segments(&mut self, clock: Clock, now: Instant) -> Result<bool, LoadError> {
        if self.head.is_none()
            && self.head_fetches.iter().all(FetchState::is_done)
            && self.marker_fetch.is_done()
        {
            self.read_heads(clock.to_timestamp(now))?;
        }
        let mut processed_bytes = 0;
        while !self.is_done()
            && self
                .prefetched_segments
                .get(&self.next_segment_to_read)
                .is_some_and(FetchState::is_done)
        {
            if processed_bytes >= MAX_BYTES_PER_STEP {
                return Ok(true);
            }
            match self.prefetched_segments.remove(&self.next_segment_to_read) {
                Some(FetchState::Found(object)) => {
                    processed_bytes += object.len() + 1024;
                    self.read_segment(self.next_segment_to_read, &object, clock, now)?;
                }
                _ if self
                    .head
                    .is_some_and(|head| self.next_segment_to_read < head.next_segment) =>
                {
                    self.skip_to_segment(self.next_segment_to_read + 1)
                }
                _ => {}
            }
            self.next_segment_to_read += 1;
        }
        Ok(false)
    }

    /// No segment is deleted until both copies exclude it. So either copy is valid, and the later
    /// lists fewer segments.
    fn read_heads(&mut self, now: Timestamp) -> Result<(), LoadError> {
        let mut heads = Vec::new();
        for (name, fetch_state) in HEAD_NAMES
            .iter()
            .zip(std::mem::take(&mut self.head_fetches))
        {
            let FetchState::Found(object) = fetch_state else {
                continue;
            };
            match format::decode_object::<Head>(&object) {
                Ok((head, _)) => heads.push(head),
                Err(FormatError::UnsupportedVersion(version)) => {
                    return Err(LoadError::UnsupportedVersion(version));
                }
                Err(FormatError::Damaged) => self.damaged_names.push((*name).into()),
            }
        }
        // With both copies damaged, segment numbers restart at the current time, above every old
        // number.
        self.has_lost_records = self.damaged_names.len() == HEAD_NAMES.len();
        let initial_segment = if self.has_lost_records { now.0 } else { 0 };
        let head = heads.into_iter().max_by_key(|head| head.first_segment);
        let head = *self.head.insert(head.unwrap_or(Head {
            first_segment: initial_segment,
            first_undeleted_segment: initial_segment,
            next_segment: initial_segment,
        }));
        self.next_segment_to_read = head.first_segment;
        self.position = WriterPosition {
            next_segment: head.first_segment,
            first_undeleted_segment: head.first_undeleted_segment,
            ..WriterPosition::default()
        };
        Ok(())
    }

    /// Also for a segment that is stored after the end of the journal was found.
    pub fn read_segment(
        &mut self,
        segment_number: u64,
        object: &[u8],
        clock: Clock,
        now: Instant,
    ) -> Result<(), LoadError> {
        self.skip_to_segment(segment_number);
        let decoded_segment =
            format::decode_segment(object, segment_number).and_then(|(header, body)| {
                Ok((
                    header,
                    Record::decode(body).map_err(|_| FormatError::Damaged)?,
                ))
            });
        let (header, record) = match decoded_segment {
            Ok(decoded_segment) => decoded_segment,
            Err(FormatError::UnsupportedVersion(version)) => {
                return Err(LoadError::UnsupportedVersion(version));
            }
            Err(FormatError::Damaged) => {
                self.skip_to_segment(segment_number + 1);
                let head_end = self.head.map_or(0, |head| head.next_segment);
                let trailing_damaged_segments =
                    self.position.segments.iter().rev().take_while(|segment| {
                        segment.size_bytes == 0 && segment.number >= head_end
                    });
                return (trailing_damaged_segments.count() <= MAX_CONSECUTIVE_DAMAGED_SEGMENTS)
                    .ok_or(LoadError::NotAnObjectStore);
            }
        };
        let written_at = clock.to_instant(Timestamp(header.written_at)).min(now);
        if header.kind() == SegmentKind::Records {
            self.last_record_header = Some(header);
            self.add_record(segment_number, record, written_at);
        } else if let Some(previous_header) = &mut self.last_record_header {
            // A later process has run, so the earlier one's promise ends where this one's does.
            previous_header.promised_until =
                previous_header.promised_until.min(header.promised_until);
        }
        self.position.segments.push(Segment {
            number: segment_number,
            size_bytes: object.len() as u64,
            written_at: written_at.0,
        });
        self.position.next_segment = segment_number + 1;
        self.position.promised_until = clock.to_instant(Timestamp(header.promised_until)).0;
        self.last_header = Some(header);
        Ok(())
    }

    fn add_record(&mut self, segment_number: u64, mut record: Record, written_at: Instant) {
        for id in record.iter_removed_ids() {
            self.segment_index.remove(id);
        }
        for (id, is_whole) in record.iter_changed_ids() {
            self.segment_index
                .add_record(id, segment_number, is_whole, None);
        }
        self.backfill_state.feed_position = record.snapshot.feed_position.take();
        if let Some(verdict) = record.snapshot.verdict.take() {
            self.backfill_state.verdict = verdict.into();
        }
        self.events.push(LoadEvent::Record {
            record: Box::new(record),
            written_at,
        });
    }

    /// The segments from the last that was read up to `end_segment` are damaged or missing.
    fn skip_to_segment(&mut self, end_segment: u64) {
        let follows_loss = self
            .position
            .segments
            .last()
            .is_some_and(|last_segment| last_segment.size_bytes == 0);
        if self.position.next_segment < end_segment && !follows_loss {
            self.events.push(LoadEvent::RecordsLost);
        }
        for segment_number in self.position.next_segment..end_segment {
            self.damaged_names
                .push(format::format_segment_name(segment_number));
            self.position.segments.push(Segment {
                number: segment_number,
                size_bytes: 0,
                written_at: 0,
            });
            self.position.next_segment = segment_number + 1;
            self.has_lost_records = true;
        }
    }

    /// Adds the last events. `started_at` is when this process started.
    pub fn finish_load(&mut self, started_at: Timestamp) {
        if let Some(first_name) = self.damaged_names.first() {
            let consequence = match self.has_lost_records {
                true => {
                    "Any spans in them are lost, and the traces that they may have recorded \
                     continue under continuation ids"
                }
                false => "The other copy of the head is intact, so nothing is lost",
            };
            log::error!(
                "wholetrace: skipped {} damaged or missing objects of the journal, from {first_name} \
                 on. {consequence}",
                self.damaged_names.len()
            );
        }
        let last_header = self.last_record_header;
        let was_behind = last_header.is_some_and(|header| {
            header.promised_until == 0
                || header.has_marker && matches!(self.marker_fetch, FetchState::Missing)
        });
        if was_behind {
            log::error!(
                "wholetrace: the last process ended while its journal was behind. What it had not \
                 delivered since is lost, unless the Runtime's feed has it. Traces that it may \
                 have sent continue under continuation ids"
            );
            self.events.push(LoadEvent::RecordsLost);
        }
        self.events.push(LoadEvent::Finished(LoadSummary {
            started_at,
            has_records: last_header.is_some(),
            may_have_missed_exports: last_header
                .is_some_and(|header| compute_export_gap_start(header) < started_at),
            may_have_unrecorded_pushes: last_header
                .is_some_and(|header| Timestamp(header.promised_until) < started_at),
            has_lost_records: self.has_lost_records || was_behind,
            damaged_object_count: self.damaged_names.len(),
            backfill_state: std::mem::take(&mut self.backfill_state),
        }));
    }
}

/// Until this time, no export can have been lost since the `last` segment. After a crash, the
/// journal may have been failing, in which case exports were acknowledged from memory.
fn compute_export_gap_start(last_header: SegmentHeader) -> Timestamp {
    let timeout = if last_header.promised_until == NO_EXPIRY {
        EXPORT_RETRY_TIMEOUT
    } else {
        UNHEALTHY_TIMEOUT
    };
    Timestamp(last_header.last_serving_at) + timeout
}
