//! The journal's state machine.

use std::ops::RangeInclusive;

use prost::Message as _;
use serde::Serialize;

use super::dirty_queue::{DirtyQueue, LogSequenceNumber};
use super::format::{self, UNHEALTHY_TIMEOUT, WriterPosition};
use super::index::SegmentIndex;
use super::loader::{LoadError, LoadEvent, LoadSummary, Loader};
use super::objects::{DISK_FULL_STATUS, ObjectStore, Operation, describe_failure};
use super::writer::{CallOutcome, Writer};
use crate::config::Settings;
use crate::health::UpstreamHealth;
use crate::http::{Call, Response};
use crate::metrics::{Counter, MetricBuffer};
use crate::record::BackfillState;
use crate::store::trace::Trace;
use crate::store::{StoreEvent, TraceStore};
use crate::time::{Backoff, Instant, Millis, SECOND};

const RETRY_DELAYS: RangeInclusive<Millis> = 200..=2 * SECOND;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Health {
    Loading,
    Healthy,
    /// It is down or full, or has yet to catch up.
    Failing,
    /// Another process writes it, or it is unusable. This process continues without it.
    Refused,
}

#[derive(Clone, Serialize)]
pub struct JournalStatus {
    pub healthy: bool,
    pub health: Health,
    pub bytes: u64,
    pub objects: usize,
    pub last_error: Option<String>,
    pub last_error_seconds_ago: Option<u64>,
}

/// Identifies a call in flight, for [`Journal::handle_response`].
#[derive(Clone, Copy)]
pub struct JournalCall {
    operation: Operation,
    writer_id: u64,
    sent_at: Instant,
}

#[derive(Default)]
enum JournalState {
    /// No journal is configured, or it was refused.
    #[default]
    Disabled,
    /// Reading the segments.
    Loading(Box<Loader>),
    /// The last segment was found. The writer is making sure that no other process writes the next.
    Claiming(Box<Loader>, Box<Writer>),
    /// The assembler has every record, and has yet to call [`Journal::finish_load`].
    Restoring(Box<Loader>, Box<Writer>),
    Writing(Box<Writer>),
}

impl JournalState {
    fn writer(&self) -> Option<&Writer> {
        match self {
            Self::Claiming(_, writer) | Self::Restoring(_, writer) | Self::Writing(writer) => {
                Some(writer)
            }
            Self::Disabled | Self::Loading(_) => None,
        }
    }

    fn writer_mut(&mut self) -> Option<&mut Writer> {
        match self {
            Self::Claiming(_, writer) | Self::Restoring(_, writer) | Self::Writing(writer) => {
                Some(writer)
            }
            Self::Disabled | Self::Loading(_) => None,
        }
    }
}

pub struct Journal {
    state: JournalState,
    /// `None` if no journal is configured.
    object_store: Option<ObjectStore>,
    /// Changes with `objects`, so that a response for an earlier journal is ignored.
    writer_id: u64,
    dirty_queue: DirtyQueue,
    /// No sequence number counts as durable before the last checkpoint is.
    checkpoint_lsn: LogSequenceNumber,
    upstream_health: UpstreamHealth,
    backoff: Backoff,
    rng: fastrand::Rng,
}

impl Journal {
    pub fn new(seed: u64) -> Self {
        Self {
            state: JournalState::Disabled,
            object_store: None,
            writer_id: 0,
            dirty_queue: DirtyQueue::new(seed),
            checkpoint_lsn: 0,
            upstream_health: UpstreamHealth::default(),
            backoff: Backoff::default(),
            rng: fastrand::Rng::with_seed(seed),
        }
    }

    /// Starts to load the journal that `settings` name, unless it is in use. A refused journal is
    /// tried again. Returns whether anything changed.
    pub fn apply_settings(&mut self, settings: &Settings) -> bool {
        let object_store = settings.journal.as_ref().map(ObjectStore::new);
        if object_store == self.object_store && !self.is_disabled() {
            return false;
        }
        self.disable_journal();
        self.object_store = object_store;
        self.writer_id = self.rng.u64(..);
        self.upstream_health = UpstreamHealth::default();
        self.backoff.reset_failures();
        if self.object_store.is_some() {
            self.state = JournalState::Loading(Box::new(Loader::new(self.rng.u64(..))));
        }
        true
    }

    fn disable_journal(&mut self) {
        self.state = JournalState::Disabled;
        self.dirty_queue.disable_tracking();
        self.dirty_queue.segment_index = SegmentIndex::new(self.rng.u64(..));
    }

    /// Continues without the journal. `cause` completes a sentence that starts with the journal's
    /// URL.
    pub fn refuse_journal(&mut self, cause: &str, settings: &Settings, now: Instant) {
        let Some(object_store) = &self.object_store else {
            return;
        };
        let error = format!(
            "the journal at {} {}",
            object_store.url(),
            settings.sources.annotate_keys(cause)
        );
        log::error!(
            "wholetrace: {error}. This process continues without it, so a crash loses what it \
             holds"
        );
        self.upstream_health.record_error(error, now);
        self.disable_journal();
    }

    fn is_disabled(&self) -> bool {
        matches!(self.state, JournalState::Disabled)
    }

    pub fn is_loading(&self) -> bool {
        matches!(
            self.state,
            JournalState::Loading(_) | JournalState::Claiming(..) | JournalState::Restoring(..)
        )
    }

    /// Whether changes are queued for it. They are not while it loads, or once it has been down for
    /// a while.
    pub fn is_recording(&self) -> bool {
        self.dirty_queue.is_enabled()
    }

    fn is_down(&self, now: Instant) -> bool {
        self.upstream_health
            .failing_since()
            .is_some_and(|failing_since| now >= failing_since + UNHEALTHY_TIMEOUT)
    }

    /// `None` if no journal is configured.
    pub fn get_health(&self, now: Instant) -> Option<Health> {
        self.object_store.as_ref().map(|_| match &self.state {
            JournalState::Disabled => Health::Refused,
            _ if self.is_down(now) => Health::Failing,
            JournalState::Writing(writer) if writer.has_recorded_recovery() => Health::Healthy,
            JournalState::Writing(_) => Health::Failing,
            _ => Health::Loading,
        })
    }

    pub fn get_status(&self, now: Instant) -> Option<JournalStatus> {
        self.get_health(now).map(|health| JournalStatus {
            healthy: health == Health::Healthy,
            health,
            bytes: self
                .state
                .writer()
                .map_or(0, |writer| writer.compactor.total_bytes()),
            objects: self
                .state
                .writer()
                .map_or(0, |writer| writer.compactor.segment_count()),
            last_error: self.upstream_health.last_error().map(String::from),
            last_error_seconds_ago: self.upstream_health.compute_last_error_age_seconds(now),
        })
    }

    #[inline]
    pub fn handle_store_event(&mut self, event: &StoreEvent) {
        self.dirty_queue.handle_store_event(event);
    }

    pub fn set_backfill_state(&mut self, state: &BackfillState) {
        self.dirty_queue.set_backfill_state(state);
    }

    /// Of the last change that it was told of.
    pub fn last_lsn(&self) -> LogSequenceNumber {
        self.dirty_queue.last_lsn()
    }

    /// Has every change up to `lsn` written without delay.
    pub fn request_sync(&mut self, lsn: LogSequenceNumber, now: Instant) {
        if let Some(writer) = self
            .state
            .writer_mut()
            .filter(|_| lsn > self.dirty_queue.taken_lsn())
        {
            writer.schedule_write(now);
        }
    }

    pub fn is_durable(&self, lsn: LogSequenceNumber) -> bool {
        matches!(&self.state, JournalState::Writing(writer) if writer.durable_lsn() >= lsn.max(self.checkpoint_lsn))
    }

    /// While the journal is down, exports are still acknowledged, since the Runtime would drop
    /// them.
    pub fn may_acknowledge(&self, lsn: LogSequenceNumber, now: Instant) -> bool {
        self.is_durable(lsn) || self.is_disabled() || self.is_down(now)
    }

    pub fn may_push(&self, lsn: LogSequenceNumber) -> bool {
        self.is_durable(lsn) || !self.is_loading() && !self.is_recording()
    }

    /// Whether it is down, and a process that loaded it would push fewer spans of `trace`.
    pub fn is_behind_on(&self, trace: &Trace) -> bool {
        !self.is_recording() && self.dirty_queue.segment_index.is_behind_on(trace)
    }

    /// `Some` ends the journal with a segment that records a clean stop, and since when no export
    /// was taken.
    pub fn set_stopping(&mut self, stopping_since: Option<Instant>) {
        if let Some(writer) = self.state.writer_mut() {
            writer.set_stopping(stopping_since);
        }
    }

    pub fn is_closed(&self) -> bool {
        self.state.writer().is_some_and(Writer::is_closed)
    }

    /// For [`Self::resume_writing`] in the next module of this process. Empty if that must load the
    /// journal.
    pub fn encode_position(&self) -> Vec<u8> {
        match (&self.state, &self.object_store) {
            (JournalState::Writing(writer), Some(object_store)) if writer.is_active() => {
                WriterPosition {
                    address_digest: object_store.compute_digest(),
                    is_durable: self.is_durable(self.last_lsn()) && !writer.is_behind(),
                    ..writer.to_position()
                }
                .encode_to_vec()
            }
            _ => Vec::new(),
        }
    }

    /// Continues from the `encoded_position` of the last module, whose entries are in `store`, and
    /// so loads nothing.
    ///
    /// If an assembler has died since that module last wrote, it may have taken some of the entries
    /// with it. The journal is then loaded after all.
    pub fn resume_writing(
        &mut self,
        encoded_position: &[u8],
        last_takeover_at: Instant,
        store: &TraceStore,
        now: Instant,
    ) {
        if let Ok(position) = WriterPosition::decode(encoded_position)
            && self.object_store.as_ref().is_some_and(|object_store| {
                object_store.compute_digest() == position.address_digest
            })
            && position
                .segments
                .last()
                .is_some_and(|segment| Instant(segment.written_at) > last_takeover_at)
            && matches!(self.state, JournalState::Loading(_))
        {
            self.state =
                JournalState::Writing(Box::new(Writer::resume_from_position(&position, now)));
            // The position does not say which segments hold which trace.
            for id in store.list_trace_ids() {
                self.dirty_queue.segment_index.add_record(
                    id,
                    position.first_undeleted_segment,
                    true,
                    None,
                );
                self.dirty_queue.segment_index.add_record(
                    id,
                    position.next_segment.saturating_sub(1),
                    false,
                    None,
                );
            }
            self.dirty_queue
                .segment_index
                .reconcile_with_store(store, position.is_durable);
            self.start_checkpoint(store, now);
        }
    }

    /// Call it after [`LoadEvent::Finished`]. `was_merged` if `store` has entries that the journal
    /// lacks.
    pub fn finish_load(
        &mut self,
        summary: LoadSummary,
        store: &TraceStore,
        was_merged: bool,
        now: Instant,
    ) {
        let JournalState::Restoring(loader, mut writer) = std::mem::take(&mut self.state) else {
            return;
        };
        if was_merged {
            writer.mark_behind();
        } else {
            self.dirty_queue.segment_index = loader.segment_index;
            self.dirty_queue
                .segment_index
                .reconcile_with_store(store, true);
            self.dirty_queue.enable_tracking(summary.backfill_state);
        }
        writer.schedule_write(now);
        self.state = JournalState::Writing(writer);
        self.checkpoint_lsn = 0;
        if was_merged || summary.has_lost_records || summary.damaged_object_count > 0 {
            self.start_checkpoint(store, now);
        }
    }

    /// Has every entry written again, and every existing segment deleted.
    fn start_checkpoint(&mut self, store: &TraceStore, now: Instant) {
        let JournalState::Writing(writer) = &mut self.state else {
            return;
        };
        self.dirty_queue
            .start_checkpoint(store, writer.compactor.next_segment());
        writer.compactor.start_checkpoint();
        writer.schedule_write(now);
        self.checkpoint_lsn = self.dirty_queue.last_lsn();
    }

    pub fn poll_timeout(&self) -> Option<Instant> {
        let due_at = match &self.state {
            JournalState::Disabled => None,
            JournalState::Writing(writer) if self.dirty_queue.is_empty() => writer.poll_timeout(),
            _ => Some(Instant::ZERO),
        };
        due_at.map(|due_at| due_at.max(self.backoff.retry_at()))
    }

    /// `started_at` is when this process started. Returns whether there is more to do at once.
    pub fn handle_timeout(
        &mut self,
        store: &TraceStore,
        started_at: Instant,
        now: Instant,
    ) -> bool {
        let is_down = self.is_down(now);
        if let JournalState::Loading(loader) = &mut self.state {
            match loader.read_segments(store.clock(), now) {
                Ok(has_more) if !loader.is_done() => return has_more,
                Ok(_) => {}
                Err(error) => self.refuse_unusable_journal(error, store.settings(), now),
            }
        }
        self.state = match std::mem::take(&mut self.state) {
            JournalState::Loading(loader) => {
                let writer = Writer::claim_journal(
                    self.writer_id,
                    loader.position(),
                    loader.may_have_writer(),
                    now,
                );
                JournalState::Claiming(loader, Box::new(writer))
            }
            // A journal that can be read and not written, as on a full disk, is loaded too.
            JournalState::Claiming(mut loader, writer) if writer.is_active() || is_down => {
                loader.finish_load(store.clock().to_timestamp(started_at));
                JournalState::Restoring(loader, writer)
            }
            JournalState::Writing(mut writer) => {
                // A checkpoint follows when the journal is back.
                if is_down && self.dirty_queue.is_enabled() && !writer.has_open_promise(now) {
                    self.dirty_queue.disable_tracking();
                    writer.mark_behind();
                }
                writer.handle_timeout(store, &mut self.dirty_queue, now);
                JournalState::Writing(writer)
            }
            state => state,
        };
        self.backoff.is_ready(now)
            && self
                .state
                .writer()
                .is_some_and(|writer| writer.has_segment_due(now))
    }

    /// Call it after [`Self::handle_timeout`].
    pub fn take_load_events(&mut self) -> Vec<LoadEvent> {
        match &mut self.state {
            JournalState::Loading(loader)
            | JournalState::Claiming(loader, _)
            | JournalState::Restoring(loader, _) => std::mem::take(&mut loader.events),
            JournalState::Disabled | JournalState::Writing(_) => Vec::new(),
        }
    }

    fn refuse_unusable_journal(&mut self, error: LoadError, settings: &Settings, now: Instant) {
        let cause = match error {
            LoadError::NotAnObjectStore => {
                "answers every name with something that is no segment: check journal.url".into()
            }
            LoadError::UnsupportedVersion(version) => format!(
                "has format {version}, and this module reads format {}: upgrade it",
                format::FORMAT_VERSION
            ),
        };
        self.refuse_journal(&cause, settings, now);
    }

    pub fn poll_call(&mut self, store: &TraceStore, now: Instant) -> Option<(JournalCall, Call)> {
        let object_store = self.object_store.as_ref()?;
        let request = match &mut self.state {
            _ if !self.backoff.is_ready(now) => None,
            JournalState::Loading(loader) => loader.poll_call(object_store),
            state => state
                .writer_mut()?
                .poll_call(object_store, store, &mut self.dirty_queue, now),
        };
        let (operation, call) = match &mut self.state {
            JournalState::Writing(writer) if request.is_none() => {
                writer.poll_maintenance_call(object_store, now)?
            }
            _ => request?,
        };
        Some((
            JournalCall {
                operation,
                writer_id: self.writer_id,
                sent_at: now,
            },
            call,
        ))
    }

    pub fn handle_response(
        &mut self,
        call: JournalCall,
        mut response: Response,
        store: &TraceStore,
        metrics: &mut MetricBuffer,
        now: Instant,
    ) {
        let Some(object_store) = self
            .object_store
            .as_ref()
            .filter(|_| call.writer_id == self.writer_id)
        else {
            return;
        };
        let outcome = match (call.operation, &mut self.state) {
            (
                Operation::LoadHead(_) | Operation::LoadMarker | Operation::LoadSegment(_),
                JournalState::Loading(loader),
            ) => loader.handle_response(
                call.operation,
                response.status,
                std::mem::take(&mut response.body),
            ),
            (
                Operation::WriteSegment | Operation::ProbeNextSegment | Operation::VerifyHead,
                state,
            ) => {
                let Some(writer) = state.writer_mut() else {
                    return;
                };
                writer.handle_response(call.operation, &response, store.clock(), metrics, now)
            }
            (Operation::SetMarker(should_exist), JournalState::Writing(writer)) => {
                return writer.handle_marker_response(should_exist, &response, now);
            }
            // No export or push waits for a compaction, so its failure does not make the journal
            // unhealthy.
            (Operation::WriteHead | Operation::DeleteSegment(_), JournalState::Writing(writer)) => {
                if !writer
                    .compactor
                    .handle_response(call.operation, &response, now)
                {
                    metrics.increment_counter(Counter::JournalCallsFailed);
                    self.upstream_health.record_error(
                        describe_failure(object_store, &response, store.settings()),
                        now,
                    );
                }
                return;
            }
            _ => return,
        };
        match outcome {
            CallOutcome::InProgress => {}
            CallOutcome::Done => self.handle_success(store, now),
            CallOutcome::Failed => {
                metrics.increment_counter(Counter::JournalCallsFailed);
                self.upstream_health.record_failure(
                    describe_failure(object_store, &response, store.settings()),
                    call.sent_at,
                    now,
                );
                self.handle_failure(response.status, store, now);
            }
            CallOutcome::LateSegment(segment_number) => {
                if let JournalState::Claiming(loader, _) = &mut self.state
                    && let Err(error) =
                        loader.read_segment(segment_number, &response.body, store.clock(), now)
                {
                    self.refuse_unusable_journal(error, store.settings(), now);
                }
            }
            CallOutcome::Fenced => self.refuse_journal(
                "is being written by another process: give each assembler its own journal.url",
                store.settings(),
                now,
            ),
        }
    }

    fn handle_success(&mut self, store: &TraceStore, now: Instant) {
        self.backoff.reset_failures();
        self.dirty_queue.segment_index.confirm_segments();
        if self.upstream_health.record_success() {
            log::info!("wholetrace: the journal answers again");
        }
        if !self.is_recording() && self.state.writer().is_some_and(Writer::is_active) {
            self.start_checkpoint(store, now);
        }
    }

    fn handle_failure(&mut self, status: u32, store: &TraceStore, now: Instant) {
        self.backoff.record_failure(RETRY_DELAYS, now);
        if self.is_down(now)
            && let Some(error) = self.upstream_health.poll_error_to_log(now)
        {
            let consequence = match self.state {
                JournalState::Loading(_) => "and nothing is sent until the journal is loaded",
                _ => "where a crash would lose them",
            };
            log::error!("wholetrace: {error}. Exports are taken into memory, {consequence}");
        }
        if let JournalState::Writing(writer) = &mut self.state
            && status == DISK_FULL_STATUS
            && !self.dirty_queue.is_enabled()
        {
            writer.compactor.free_disk_space(store, &self.dirty_queue);
        }
    }
}
