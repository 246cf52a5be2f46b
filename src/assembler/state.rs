//! The assembler's components, and what is known of them as a whole.

use std::collections::BTreeMap;
use std::rc::Rc;

use super::barrier::DurabilityBarrier;
use crate::admin::export_monitor::ExportMonitor;
use crate::backfill::{Backfill, BackfillCall};
use crate::cluster::ShardMigration;
use crate::config::Settings;
use crate::delivery::{Exporter, IngestProbe, PushRequest};
use crate::ids::{Shard, TraceId};
use crate::journal::{Journal, JournalCall, LoadSummary};
use crate::metrics::MetricBuffer;
use crate::sharing::ledger::Ledger;
use crate::sharing::message::{QueryReply, ReplyTo};
use crate::store::TraceStore;
use crate::time::{Clock, Instant, Interval, LogThrottle, MINUTE, Millis, SECOND};

/// How long a replica that has loaded its journal waits for its peers to send what they hold of its
/// shards.
const REJOIN_DELAY: Millis = 6 * SECOND;

pub type CallId = u64;

/// Which component gets the response to a call.
pub(super) enum CallPurpose {
    Ingest(PushRequest),
    IngestProbe(IngestProbe),
    Journal(JournalCall),
    Backfill(BackfillCall),
    ShardProbe(Shard),
    MigrationChunk,
}

/// The records of a journal that is loading.
pub(super) struct RestoreState {
    pub store: TraceStore,
    /// After the last record: the summary, and the traces that it has yet to be applied to.
    pub pending_restart: Option<(LoadSummary, Vec<TraceId>)>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum FlushPhase {
    /// Until the workers have posted every export that they acknowledged.
    DrainingQueue,
    Migrating,
    /// No further chunk is sent, and the one in flight is awaited.
    FinishingMigration,
    /// Complete traces are pushed, and the journal keeps the rest for the next process.
    ClosingJournal {
        entered_at: Instant,
    },
    /// Every trace is pushed.
    Sending {
        entered_at: Instant,
    },
}

pub(super) struct PendingFlush {
    pub reply_to: ReplyTo,
    pub is_stopping: bool,
    pub started_at: Instant,
    pub phase: FlushPhase,
}

pub struct Assembler {
    pub(super) settings: Rc<Settings>,
    pub(super) store: TraceStore,
    pub(super) journal: Journal,
    pub(super) restore_state: Option<Box<RestoreState>>,
    pub(super) barrier: DurabilityBarrier,
    pub(super) exporter: Exporter,
    pub(super) backfill: Backfill,
    pub(super) migration: ShardMigration,
    pub(super) export_monitor: ExportMonitor,
    pub(super) metrics: MetricBuffer,
    /// The calls in flight, each with the time after which no response can arrive.
    pub(super) calls_in_flight: BTreeMap<CallId, (Instant, CallPurpose)>,
    pub(super) last_call_id: CallId,
    pub(super) pending_flushes: Vec<PendingFlush>,
    pub(super) replies: Vec<QueryReply>,
    /// As of the last [`Self::observe_ledger`].
    pub(super) ledger: Ledger,
    pub(super) clock: Clock,
    /// When the records of an earlier process were loaded.
    pub(super) restored_at: Option<Instant>,
    /// When entries last moved between this replica and a peer.
    pub(super) last_migration_at: Instant,
    pub(super) handover_chunk_count: usize,
    pub(super) has_handed_over: bool,
    pub(super) edge_warning_timer: Interval,
    pub(super) idle_log_throttle: LogThrottle,
    pub(super) loss_log_throttle: LogThrottle,
    pub(super) pressure_log_throttle: LogThrottle,
}

impl Assembler {
    pub fn new(settings: Rc<Settings>, seed: u64) -> Self {
        let mut assembler = Self {
            store: TraceStore::new(settings.clone(), seed),
            journal: Journal::new(seed.rotate_left(48)),
            restore_state: None,
            barrier: DurabilityBarrier::default(),
            exporter: Exporter::new(settings.clone(), seed.rotate_left(32)),
            backfill: Backfill::new(seed.rotate_left(16)),
            settings,
            migration: ShardMigration::default(),
            export_monitor: ExportMonitor::default(),
            metrics: MetricBuffer::default(),
            calls_in_flight: BTreeMap::new(),
            last_call_id: 0,
            pending_flushes: Vec::new(),
            replies: Vec::new(),
            ledger: Ledger::default(),
            clock: Clock::default(),
            restored_at: None,
            last_migration_at: Instant::ZERO,
            handover_chunk_count: 0,
            has_handed_over: false,
            edge_warning_timer: Interval::default(),
            idle_log_throttle: LogThrottle::default(),
            loss_log_throttle: LogThrottle::default(),
            pressure_log_throttle: LogThrottle::default(),
        };
        assembler.configure_journal();
        assembler
    }

    pub fn apply_settings(&mut self, settings: &Rc<Settings>, now: Instant) {
        if settings.fingerprint != self.settings.fingerprint {
            // Their bodies were written under the old redaction rules.
            self.withdraw_unsent_requests(now);
            self.settings = settings.clone();
            self.store.apply_settings(settings.clone());
            self.exporter.apply_settings(settings.clone());
            self.configure_journal();
        }
    }

    fn configure_journal(&mut self) {
        if self.journal.apply_settings(&self.settings) {
            let store = TraceStore::new(self.settings.clone(), self.store.seed().wrapping_add(1));
            self.restore_state = Some(Box::new(RestoreState {
                store,
                pending_restart: None,
            }));
        }
    }

    /// Call it about once a second, since the wall clock may step.
    pub fn set_clock(&mut self, clock: Clock) {
        self.clock = clock;
    }

    /// Call it before the messages and handovers that `ledger` accounts for.
    pub fn observe_ledger(&mut self, ledger: &Ledger) {
        self.ledger.clone_from(ledger);
        self.store
            .set_watermarks(ledger.started_at(), ledger.last_refusal_at(), self.clock);
    }

    /// Whether the store has the journal's records, and the messages that waited for them.
    pub(super) fn is_restored(&self) -> bool {
        !self.journal.is_loading() && !self.barrier.has_postponed_messages()
    }

    /// Whether the store also has what its peers held of its shards while this replica was away.
    pub(super) fn is_current(&self, now: Instant) -> bool {
        let is_rejoining = |restored_at: Instant| {
            now < (restored_at + REJOIN_DELAY)
                .max(self.last_migration_at + SECOND)
                .min(restored_at + MINUTE)
        };
        self.is_restored()
            && !(self.settings.assemblers.is_some() && self.restored_at.is_some_and(is_rejoining))
    }

    /// For [`Ledger::on_dequeued`].
    pub fn count_unevictable_bytes(&self) -> usize {
        self.store.compute_unevictable_bytes() + self.count_pending_bytes()
    }

    /// Of the spans that wait for the journal to load.
    pub(super) fn count_pending_bytes(&self) -> usize {
        self.barrier.postponed_bytes()
            + self.restore_state.as_ref().map_or(0, |restore_state| {
                restore_state.store.compute_unevictable_bytes()
            })
    }

    /// What has been counted since the host last took it.
    pub fn metrics(&self) -> &MetricBuffer {
        &self.metrics
    }

    pub fn metrics_mut(&mut self) -> &mut MetricBuffer {
        &mut self.metrics
    }

    pub fn store(&self) -> &TraceStore {
        &self.store
    }

    /// Whether any trace will be sent even if no more spans arrive.
    pub fn has_traces_to_send(&self) -> bool {
        let schedule = self.store.schedule();
        self.store.poll_timeout().is_some()
            || schedule.undelivered_count() > schedule.skipped_count()
            || !self.barrier.is_empty()
            || self.journal.poll_timeout().is_some()
    }
}
