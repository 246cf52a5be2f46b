//! Writes segments, one at a time, and makes sure that no other process does.
//!
//! A segment is only ever created, never replaced, so two processes cannot both write the next one.

use prost::Message;

use super::compactor::Compactor;
use super::dirty_queue::{DirtyQueue, LogSequenceNumber};
use super::format::{self, FormatError, Head, SegmentHeader, SegmentKind, WriterPosition};
use super::marker::Marker;
use super::objects::{JournalRequest, ObjectStore, Operation};
use crate::http::Response;
use crate::metrics::{Counter, MetricBuffer};
use crate::store::TraceStore;
use crate::time::{Clock, Instant, Millis, SECOND, find_earliest_deadline};

const TARGET_SEGMENT_BYTES: usize = 2 << 20;
/// How long pushes wait for a journal that has failed. A process that starts within this of the
/// last segment therefore knows that it has missed no push.
const PROMISE_DURATION: Millis = 10 * SECOND;
/// How long a change that nothing waits for may stay queued, so that it shares a segment with later
/// ones.
const WRITE_DELAY: Millis = 100;
/// Just under the idle tick period.
const PROBE_INTERVAL: Millis = 900;
/// The most that a store's `Retry-After` can set. With a tick's delay, it is still under
/// [`HEAD_VERIFY_INTERVAL`].
const MAX_PROBE_INTERVAL: Millis = 3 * SECOND;
/// Long enough for a live writer to probe the claim, and to write the segment after it.
const CLAIM_TIMEOUT: Millis = 1500;
/// After this long with no response, a successor may have deleted the segment that would fence this
/// writer.
const HEAD_VERIFY_INTERVAL: Millis = 5 * SECOND;
/// A dead process can leave one write in flight. More late segments than this come from a live one.
const MAX_LATE_SEGMENTS: u8 = 3;

#[derive(Clone, Copy, PartialEq, Eq)]
enum WriterState {
    /// No writer can be running, as far as the journal shows.
    Uncontested,
    Claiming,
    AwaitingConflict,
    Active,
}

/// The next segment, until the store has it.
struct PendingSegment {
    header: SegmentHeader,
    encoded_records: Vec<u8>,
    lsn: LogSequenceNumber,
    attempt: WriteAttempt,
    created_at: Instant,
    /// As in `header`, on the monotonic clock.
    promised_until: Instant,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum WriteAttempt {
    Create,
    /// The store answered 412: the segment exists.
    ReadExisting,
    /// The existing segment is damaged.
    Replace,
}

/// The result of a call, for the journal's state machine.
pub enum CallOutcome {
    /// The segment is written, the probe found no other writer, or a load was answered.
    Done,
    InProgress,
    Failed,
    /// An earlier writer's last segment was stored late, under this number.
    LateSegment(u64),
    Fenced,
}

pub struct Writer {
    writer_id: u64,
    state: WriterState,
    late_segment_count: u8,
    pub compactor: Compactor,
    marker: Marker,
    pending_segment: Option<PendingSegment>,
    has_call_in_flight: bool,
    last_response_at: Instant,
    probe_interval: Millis,
    durable_lsn: LogSequenceNumber,
    /// When the next segment is due, even if it has no records.
    write_at: Option<Instant>,
    /// In the last segment that is known to be written.
    promised_until: Instant,
    is_behind: bool,
    stopping_since: Option<Instant>,
}

impl Writer {
    /// Continues from the `position` of the last module of this process.
    pub fn resume_from_position(position: &WriterPosition, now: Instant) -> Self {
        Self {
            writer_id: position.writer_id,
            state: WriterState::Active,
            late_segment_count: 0,
            compactor: Compactor::new(position),
            marker: Marker::new(),
            pending_segment: None,
            has_call_in_flight: false,
            last_response_at: now - HEAD_VERIFY_INTERVAL,
            probe_interval: PROBE_INTERVAL,
            durable_lsn: 0,
            write_at: Some(now),
            promised_until: Instant(position.promised_until),
            is_behind: position.is_behind,
            stopping_since: None,
        }
    }

    pub fn claim_journal(
        writer_id: u64,
        position: &WriterPosition,
        may_have_writer: bool,
        now: Instant,
    ) -> Self {
        Self {
            writer_id,
            state: if may_have_writer {
                WriterState::Claiming
            } else {
                WriterState::Uncontested
            },
            last_response_at: now,
            ..Self::resume_from_position(position, now)
        }
    }

    pub fn to_position(&self) -> WriterPosition {
        let promised_until = self.promised_until.max(
            self.pending_segment
                .as_ref()
                .map_or(Instant::ZERO, |pending_segment| {
                    pending_segment.promised_until
                }),
        );
        WriterPosition {
            writer_id: self.writer_id,
            promised_until: promised_until.0,
            is_behind: self.is_behind,
            ..self.compactor.to_position()
        }
    }

    pub fn is_active(&self) -> bool {
        self.state == WriterState::Active
    }

    pub fn durable_lsn(&self) -> LogSequenceNumber {
        self.durable_lsn
    }

    pub fn is_behind(&self) -> bool {
        self.is_behind
    }

    /// Whether a process that loaded the journal now would take it for complete. After an outage,
    /// that needs one more segment than catching up does: the first with a `promised_until`.
    pub fn has_recorded_recovery(&self) -> bool {
        !self.is_behind && self.promised_until != Instant::ZERO
    }

    pub fn handle_marker_response(
        &mut self,
        should_exist: bool,
        response: &Response,
        now: Instant,
    ) {
        self.marker.handle_response(should_exist, response, now);
        if self.marker.is_present() == Some(true) {
            self.schedule_write(now + WRITE_DELAY);
        }
    }

    /// Probes of the next segment are not included, since they tolerate a second's delay.
    pub fn poll_timeout(&self) -> Option<Instant> {
        find_earliest_deadline([
            self.pending_segment
                .as_ref()
                .map(|pending_segment| pending_segment.created_at),
            self.write_at,
            self.compactor.poll_timeout(),
        ])
    }

    /// Whether a push that the journal has no record of would break a promise.
    pub fn has_open_promise(&self, now: Instant) -> bool {
        [self.promised_until]
            .into_iter()
            .chain(
                self.pending_segment
                    .as_ref()
                    .map(|pending_segment| pending_segment.promised_until),
            )
            .any(|promised_until| promised_until != Instant::MAX && now < promised_until)
    }

    /// Call it when changes are no longer queued.
    pub fn mark_behind(&mut self) {
        self.is_behind = true;
        self.promised_until = Instant::ZERO;
    }

    /// The calls of the marker and the compactor, which no export or push waits for.
    pub fn poll_maintenance_call(
        &mut self,
        object_store: &ObjectStore,
        now: Instant,
    ) -> Option<JournalRequest> {
        let marker_request = (self.is_behind || self.is_active())
            .then(|| self.marker.poll_call(!self.is_behind, object_store, now));
        marker_request
            .flatten()
            .or_else(|| self.compactor.poll_call(object_store, now))
    }

    pub fn schedule_write(&mut self, write_at: Instant) {
        if self.state != WriterState::AwaitingConflict {
            self.write_at = Some(
                self.write_at
                    .map_or(write_at, |scheduled_at| scheduled_at.min(write_at)),
            );
        }
    }

    /// With `Some`, the last segment records a clean stop.
    pub fn set_stopping(&mut self, stopping_since: Option<Instant>) {
        self.stopping_since = stopping_since;
    }

    pub fn is_closed(&self) -> bool {
        self.promised_until == Instant::MAX && self.pending_segment.is_none()
    }

    pub fn handle_timeout(
        &mut self,
        store: &TraceStore,
        dirty_queue: &mut DirtyQueue,
        now: Instant,
    ) {
        if !self.is_active() || !dirty_queue.is_enabled() {
            return;
        }
        self.compactor
            .handle_timeout(store, dirty_queue, self.durable_lsn, now);
        if self.is_behind && !self.compactor.has_obsolete_segments() {
            self.is_behind = false;
            self.schedule_write(now);
        }
        let should_be_closed = self.stopping_since.is_some() && !self.is_behind;
        if dirty_queue.has_urgent_item()
            || self.compactor.needs_segment(dirty_queue)
            || self.pending_segment.is_none() && should_be_closed != self.is_closed()
        {
            self.schedule_write(now);
        } else if !dirty_queue.is_empty() {
            self.schedule_write(now + WRITE_DELAY);
        }
    }

    pub fn has_segment_due(&self, now: Instant) -> bool {
        !self.has_call_in_flight
            && (self.pending_segment.is_some()
                || self
                    .write_at
                    .is_some_and(|scheduled_at| scheduled_at <= now))
    }

    pub fn poll_call(
        &mut self,
        object_store: &ObjectStore,
        store: &TraceStore,
        dirty_queue: &mut DirtyQueue,
        now: Instant,
    ) -> Option<JournalRequest> {
        if self.has_call_in_flight {
            return None;
        }
        if self.pending_segment.is_none()
            && self
                .write_at
                .take_if(|scheduled_at| *scheduled_at <= now)
                .is_some()
        {
            self.pending_segment = Some(self.prepare_segment(store, dirty_queue, now));
        }
        let segment_number = self.compactor.next_segment();
        let idle_time = now.duration_since(self.last_response_at);
        let request = match &self.pending_segment {
            _ if self.is_active() && idle_time >= HEAD_VERIFY_INTERVAL => {
                (Operation::VerifyHead, object_store.get_head(0))
            }
            Some(PendingSegment {
                header,
                encoded_records,
                attempt,
                ..
            }) if *attempt != WriteAttempt::ReadExisting => (
                Operation::WriteSegment,
                object_store.put_segment(
                    segment_number,
                    format::encode_object(header, encoded_records),
                    *attempt == WriteAttempt::Replace,
                ),
            ),
            None if !self.is_active() || idle_time < self.probe_interval => return None,
            _ => (
                Operation::ProbeNextSegment,
                object_store.get_segment(segment_number),
            ),
        };
        self.has_call_in_flight = true;
        Some(request)
    }

    fn prepare_segment(
        &mut self,
        store: &TraceStore,
        dirty_queue: &mut DirtyQueue,
        now: Instant,
    ) -> PendingSegment {
        let segment_number = self.compactor.next_segment();
        let kind = match self.state {
            WriterState::Claiming => SegmentKind::Claim,
            WriterState::Uncontested | WriterState::AwaitingConflict => SegmentKind::Takeover,
            WriterState::Active => SegmentKind::Records,
        };
        let mut encoded_records = Vec::new();
        let mut lsn = self.durable_lsn;
        let mut promised_until = if self.is_behind {
            Instant::ZERO
        } else {
            now + PROMISE_DURATION
        };
        if kind == SegmentKind::Records {
            self.compactor.copy_entries_forward(store, dirty_queue);
            if self.stopping_since.is_some()
                && !self.is_behind
                && dirty_queue.last_lsn() == self.durable_lsn
            {
                promised_until = Instant::MAX;
            }
            encoded_records = dirty_queue
                .take_record(store, segment_number, TARGET_SEGMENT_BYTES)
                .encode_to_vec();
            lsn = dirty_queue.taken_lsn();
        }

        let clock = store.clock();

        let header = SegmentHeader {
            number: segment_number,
            writer_id: self.writer_id,
            kind: kind.into(),
            written_at: clock.to_timestamp(now).0,
            promised_until: clock.to_timestamp(promised_until).0,
            last_serving_at: clock.to_timestamp(self.stopping_since.unwrap_or(now)).0,
            has_marker: self.marker.is_present() == Some(true),
        };

        PendingSegment {
            header,
            encoded_records,
            lsn,
            created_at: now,
            promised_until,
            attempt: WriteAttempt::Create,
        }
    }

    pub fn handle_response(
        &mut self,
        operation: Operation,
        response: &Response,
        clock: Clock,
        metrics: &mut MetricBuffer,
        now: Instant,
    ) -> CallOutcome {
        self.has_call_in_flight = false;
        let attempt = self
            .pending_segment
            .as_ref()
            .map(|pending_segment| pending_segment.attempt);
        let outcome = match (operation, response.status) {
            (Operation::WriteSegment, 200..300) => self.handle_write_success(metrics),
            (Operation::WriteSegment, 412) if attempt == Some(WriteAttempt::Create) => {
                self.set_attempt(WriteAttempt::ReadExisting)
            }
            (Operation::ProbeNextSegment, 200) => {
                self.handle_existing_segment(&response.body, metrics, now)
            }
            (Operation::ProbeNextSegment, 404) if attempt.is_none() => {
                let retry_after = response
                    .parse_retry_after(clock.to_timestamp(now))
                    .unwrap_or(0);
                self.probe_interval = retry_after.clamp(PROBE_INTERVAL, MAX_PROBE_INTERVAL);
                CallOutcome::Done
            }
            (Operation::ProbeNextSegment, 404) => {
                self.set_attempt(WriteAttempt::Create);
                CallOutcome::Failed
            }
            (Operation::VerifyHead, 200 | 404) => {
                match format::decode_object::<Head>(&response.body) {
                    Ok((head, _)) if head.first_segment > self.compactor.next_segment() => {
                        CallOutcome::Fenced
                    }
                    _ => CallOutcome::InProgress,
                }
            }
            _ => CallOutcome::Failed,
        };
        if !matches!(outcome, CallOutcome::Failed) {
            self.last_response_at = now;
        }
        if self.state == WriterState::AwaitingConflict && self.pending_segment.is_none() {
            self.write_at = Some(now + CLAIM_TIMEOUT);
        }
        outcome
    }

    fn set_attempt(&mut self, attempt: WriteAttempt) -> CallOutcome {
        if let Some(pending_segment) = &mut self.pending_segment {
            pending_segment.attempt = attempt;
        }
        CallOutcome::InProgress
    }

    fn handle_write_success(&mut self, metrics: &mut MetricBuffer) -> CallOutcome {
        let Some(PendingSegment {
            header,
            encoded_records,
            lsn,
            created_at,
            promised_until,
            ..
        }) = self.pending_segment.take()
        else {
            return CallOutcome::Done;
        };
        self.compactor
            .add_segment(encoded_records.len() + 64, created_at);
        metrics.increment_counter(Counter::JournalWrites);
        metrics.add_to_counter(Counter::JournalWrittenBytes, encoded_records.len() as u64);
        self.durable_lsn = lsn;
        self.promised_until = promised_until;
        self.state = match header.kind() {
            SegmentKind::Claim => WriterState::AwaitingConflict,
            SegmentKind::Takeover | SegmentKind::Records => WriterState::Active,
        };
        CallOutcome::Done
    }

    /// Handles an `object` that exists under the next segment's number.
    fn handle_existing_segment(
        &mut self,
        object: &[u8],
        metrics: &mut MetricBuffer,
        now: Instant,
    ) -> CallOutcome {
        let segment_number = self.compactor.next_segment();
        let existing_header = match format::decode_segment(object, segment_number) {
            Ok((header, encoded_records))
                if self
                    .pending_segment
                    .as_ref()
                    .is_some_and(|pending_segment| {
                        pending_segment.header == header
                            && pending_segment.encoded_records == encoded_records
                    }) =>
            {
                return self.handle_write_success(metrics);
            }
            Ok((header, _)) => header,
            Err(FormatError::UnsupportedVersion(_)) => return CallOutcome::Fenced,
            Err(FormatError::Damaged) if self.pending_segment.is_none() => {
                return CallOutcome::Done;
            }
            Err(FormatError::Damaged) => return self.set_attempt(WriteAttempt::Replace),
        };
        let outcome = match self.state {
            // The last module's segment, or a new process's claim, which the next segment rejects.
            WriterState::Active
                if existing_header.writer_id == self.writer_id
                    || existing_header.kind() == SegmentKind::Claim =>
            {
                CallOutcome::InProgress
            }
            WriterState::Uncontested | WriterState::Claiming
                if self.late_segment_count < MAX_LATE_SEGMENTS =>
            {
                self.state = WriterState::Claiming;
                self.late_segment_count += 1;
                self.pending_segment = None;
                CallOutcome::LateSegment(segment_number)
            }
            _ => return CallOutcome::Fenced,
        };
        self.compactor.add_segment(object.len(), now);
        match &mut self.pending_segment {
            Some(pending_segment) => {
                pending_segment.header.number = segment_number + 1;
                pending_segment.attempt = WriteAttempt::Create;
            }
            None => self.schedule_write(now),
        }
        outcome
    }
}
