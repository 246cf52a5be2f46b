//! What the producers, the upstreams and the operator observed in one schedule. It uses no state of
//! the module.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;

use wholetrace::ids::{Shard, TraceId};

use super::coverage::Limit;

/// Virtual milliseconds, inclusive at both ends.
pub type Interval = RangeInclusive<u64>;
pub type SpanId = u64;
/// The id of the turn's root span.
pub type TurnId = u64;
/// The index of the machine that each shard is routed to.
pub type ShardOwners = [usize; Shard::TOTAL_COUNT as usize];

/// A handover waits for the old VM to be outdated, and repeats an unanswered push after 10 s.
pub const MAX_HANDOVER_TIME: u64 = 13_000;
/// An idle VM notices a step of the wall clock at its next tick.
const CLOCK_SYNC_INTERVAL: u64 = 1000;

pub fn has_overlap(first_interval: &Interval, second_interval: &Interval) -> bool {
    first_interval.start() <= second_interval.end()
        && second_interval.start() <= first_interval.end()
}

pub fn get_shard_index(trace_id: TraceId) -> usize {
    Shard::from_id(&trace_id.0).0.into()
}

pub struct SpanRecord {
    /// For a span of a turn, the trace in which the turn began.
    pub trace_id: TraceId,
    /// Differs from `trace_id` once the turn has been steered.
    pub export_trace_id: TraceId,
    pub turn_id: Option<TurnId>,
    pub is_edge: bool,
    /// It is a caller's span or an edge span, and so shows where its trace begins.
    pub is_head: bool,
    pub is_failed: bool,
    pub size: usize,
    pub started_at: u64,
    pub ended_at: u64,
    pub acknowledged_at: Option<u64>,
    pub first_stored_at: Option<u64>,
    /// The limit under which a crash destroyed its last copy.
    pub loss_limit: Option<Limit>,
    /// It was acknowledged and undelivered in a process that was killed.
    pub was_held_at_kill: bool,
}

pub struct Export {
    /// From the request to the response.
    pub interval: Interval,
    pub span_ids: Vec<SpanId>,
}

#[derive(Clone, Copy)]
pub struct PushedSpan {
    pub is_root: bool,
    pub is_synthetic: bool,
    pub has_tag: bool,
}

/// One trace in one request to the ingest.
pub struct Push {
    /// An own id or a continuation id.
    pub trace_id: TraceId,
    pub own_trace_id: TraceId,
    pub machine_index: usize,
    pub sent_at: u64,
    pub answered_at: u64,
    pub stored_at: Option<u64>,
    pub status: u32,
    pub size: usize,
    pub spans: BTreeMap<SpanId, PushedSpan>,
}

impl Push {
    /// Without synthetic spans, which a later push may drop.
    pub fn iter_real_span_ids(&self) -> impl Iterator<Item = SpanId> {
        self.spans
            .iter()
            .filter(|(_, span)| !span.is_synthetic)
            .map(|(span_id, _)| *span_id)
    }
}

/// What the next assembler finds in the journal.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum JournalState {
    Absent,
    UpToDate,
    /// Writes had been failing since this time. `is_marked` if the store took deletes, as a full
    /// disk does.
    Lagging {
        failure_start_time: u64,
        is_marked: bool,
    },
    Damaged,
}

impl JournalState {
    /// The limit under which the next assembler may lack records.
    pub fn to_limit(self) -> Option<Limit> {
        match self {
            Self::Absent => Some(Limit::NoJournal),
            Self::UpToDate => None,
            Self::Lagging { .. } => Some(Limit::FailingJournal),
            Self::Damaged => Some(Limit::DamagedJournal),
        }
    }
}

/// An assembler's memory was discarded: by a stop, a kill, a trap, or a takeover after a stall.
#[derive(Debug)]
pub struct Restart {
    pub machine_index: usize,
    pub stopped_at: u64,
    /// When the next process started, or the next VM took the lease, at the latest.
    pub started_at: u64,
    /// When the next assembler had started and loaded its journal, at the latest.
    pub resumed_at: u64,
    pub is_clean: bool,
    pub journal_state: JournalState,
    pub last_segment_at: u64,
    pub has_saved_cursor: bool,
    /// The spans that had been written to any machine's journal.
    pub written_span_ids: BTreeSet<SpanId>,
    /// The shards that the machine owned, or of which it held a span.
    pub shard_indexes: BTreeSet<usize>,
}

impl Restart {
    pub fn affects_trace(&self, trace_id: TraceId) -> bool {
        self.shard_indexes.contains(&get_shard_index(trace_id))
    }
}

pub struct ClockStep {
    pub machine_index: usize,
    pub stepped_at: u64,
    /// Milliseconds by which the machine's wall clock is then ahead of the producers' clock.
    pub offset: i64,
}

pub struct ShardMove {
    pub shard_index: usize,
    pub source_index: usize,
    pub moved_at: u64,
}

/// Spans that a replica passed to their shard's new owner, which acknowledged them.
pub struct Migration {
    pub source_index: usize,
    pub finished_at: u64,
    pub trace_ids: BTreeSet<TraceId>,
}

pub struct Flush {
    pub machine_index: usize,
    pub interval: Interval,
    pub status: u32,
    pub is_stopping: bool,
    /// False for a stopping flush with a healthy journal, which keeps the unfinished traces.
    pub may_push_unfinished: bool,
    /// The acknowledged spans that only this machine held at the request.
    pub span_ids: Vec<SpanId>,
}

pub struct Resend {
    pub turn_id: TurnId,
    pub requested_at: u64,
    pub is_replacement: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum WaitKind {
    /// The machine may neither take spans into its store nor push.
    Intake,
    /// The machine need not push any trace.
    Push,
    /// The machine need not push this trace, whose last push failed.
    Retry(TraceId),
}

/// A documented delay.
#[derive(Clone)]
pub struct Wait {
    pub machine_index: usize,
    pub interval: Interval,
    pub kind: WaitKind,
}

#[derive(Default)]
pub struct History {
    pub spans: BTreeMap<SpanId, SpanRecord>,
    pub exports: Vec<Export>,
    /// At the end of the schedule.
    pub shard_owners: ShardOwners,
    pub pushes: Vec<Push>,
    pub restarts: Vec<Restart>,
    /// The machine and time of each module upgrade.
    pub upgrades: Vec<(usize, u64)>,
    /// The machine and time of each update or upgrade that restarted a process's records, as it
    /// had no span yet.
    pub history_resets: Vec<(usize, u64)>,
    pub clock_steps: Vec<ClockStep>,
    pub shard_moves: Vec<ShardMove>,
    pub migrations: Vec<Migration>,
    pub flushes: Vec<Flush>,
    pub resends: Vec<Resend>,
    pub waits: Vec<Wait>,
    /// Each machine and interval in which calls to the journal failed for long enough to make it
    /// `failing`.
    pub journal_outages: Vec<(usize, Interval)>,
    /// Each read-back's turn, and the time of its response.
    pub reads: Vec<(TurnId, u64)>,
    /// The turns with a read-back that failed.
    pub unread_turn_ids: BTreeSet<TurnId>,
    /// The traces with a request that steered a turn of another trace, and that trace.
    pub steering_targets: BTreeMap<TraceId, TraceId>,
}

impl History {
    pub fn add_wait(&mut self, machine_index: usize, kind: WaitKind, interval: Interval) {
        self.waits.push(Wait {
            machine_index,
            interval,
            kind,
        });
    }

    pub fn get_clock_offset(&self, machine_index: usize, time: u64) -> i64 {
        let is_in_effect =
            |step: &&ClockStep| step.machine_index == machine_index && step.stepped_at <= time;
        self.clock_steps
            .iter()
            .rfind(is_in_effect)
            .map_or(0, |step| step.offset)
    }

    pub fn follows_clock_step(&self, restart: &Restart) -> bool {
        let mut steps = self.clock_steps.iter();
        steps.any(|step| {
            step.machine_index == restart.machine_index && step.stepped_at <= restart.resumed_at
        })
    }

    /// The module upgrades in whose handover the wall clock stepped, by machine and time.
    pub fn iter_skewed_upgrades(&self) -> impl Iterator<Item = (usize, u64)> {
        self.upgrades
            .iter()
            .copied()
            .filter(|(machine_index, upgraded_at)| {
                let handover = upgraded_at - CLOCK_SYNC_INTERVAL..=upgraded_at + MAX_HANDOVER_TIME;
                self.clock_steps.iter().any(|step| {
                    step.machine_index == *machine_index && handover.contains(&step.stepped_at)
                })
            })
    }

    /// The known spans in a protobuf body, found by their encoded `span_id` fields. Journal
    /// segments, forwards and migrations all hold spans as OTLP bytes, so one search serves them
    /// all.
    pub fn find_span_ids(&self, body: &[u8]) -> Vec<SpanId> {
        const SPAN_ID_PREFIX: [u8; 2] = [0x12, 8];
        memchr::memmem::find_iter(body, &SPAN_ID_PREFIX)
            .filter_map(|offset| body[offset + SPAN_ID_PREFIX.len()..].first_chunk())
            .map(|bytes| SpanId::from_be_bytes(*bytes))
            .filter(|span_id| self.spans.contains_key(span_id))
            .collect()
    }

    /// Groups the spans and events by own trace id.
    pub fn list_traces(&self) -> Vec<TraceHistory<'_>> {
        let trace_ids: BTreeSet<_> = self.spans.values().map(|span| span.trace_id).collect();
        trace_ids
            .into_iter()
            .map(|trace_id| TraceHistory::new(self, trace_id))
            .collect()
    }
}

/// The part of a [`History`] that concerns one own trace id.
pub struct TraceHistory<'a> {
    pub id: TraceId,
    /// Without edge spans.
    pub spans: BTreeMap<SpanId, &'a SpanRecord>,
    pub edge_spans: BTreeMap<SpanId, &'a SpanRecord>,
    pub turn_ids: BTreeSet<TurnId>,
    /// `id`, and the ids of the requests that steered its turns.
    pub export_trace_ids: BTreeSet<TraceId>,
    /// The machines that ever owned the shard of one of those ids.
    pub machine_indexes: BTreeSet<usize>,
    /// In the order sent: the pushes for `id`, and any others with one of its spans.
    pub pushes: Vec<&'a Push>,
    /// The exports with one of its spans.
    pub exports: Vec<&'a Export>,
    pub resends: Vec<&'a Resend>,
    /// From its first span's start to its last export, re-send or push.
    pub lifetime: Interval,
    /// The push that was stored last had timed out. The lifetime then has no end.
    pub needs_repeat_push: bool,
}

impl<'a> TraceHistory<'a> {
    fn new(history: &'a History, id: TraceId) -> Self {
        let records = history.spans.iter().filter(|(_, span)| span.trace_id == id);
        let (edge_spans, spans): (BTreeMap<_, _>, BTreeMap<_, _>) = records
            .map(|(span_id, span)| (*span_id, span))
            .partition(|(_, span)| span.is_edge);
        let turn_ids: BTreeSet<_> = spans.values().filter_map(|span| span.turn_id).collect();
        let is_related = |push: &&Push| {
            push.own_trace_id == id || push.spans.keys().any(|key| spans.contains_key(key))
        };
        let pushes: Vec<_> = history.pushes.iter().filter(is_related).collect();
        let has_span = |export: &&Export| {
            export
                .span_ids
                .iter()
                .any(|span_id| spans.contains_key(span_id))
        };
        let exports: Vec<_> = history.exports.iter().filter(has_span).collect();
        let resends: Vec<_> = history
            .resends
            .iter()
            .filter(|resend| turn_ids.contains(&resend.turn_id))
            .collect();
        let started_at = spans
            .values()
            .chain(edge_spans.values())
            .map(|span| span.started_at)
            .min()
            .unwrap();
        let export_times = exports.iter().map(|export| *export.interval.end());
        let needs_repeat_push = pushes
            .iter()
            .max_by_key(|push| push.stored_at)
            .is_some_and(|push| push.status == 504);
        let push_times = pushes.iter().map(|push| {
            if needs_repeat_push {
                u64::MAX
            } else {
                push.answered_at
            }
        });
        let resend_times = resends.iter().map(|resend| resend.requested_at);
        let ended_at = export_times
            .chain(push_times)
            .chain(resend_times)
            .max()
            .unwrap_or(started_at);
        let export_trace_ids: BTreeSet<_> = spans
            .values()
            .map(|span| span.export_trace_id)
            .chain([id])
            .collect();
        let mut machine_indexes = BTreeSet::new();
        for shard_index in export_trace_ids.iter().copied().map(get_shard_index) {
            let moves_of_shard = history
                .shard_moves
                .iter()
                .filter(|shard_move| shard_move.shard_index == shard_index);
            machine_indexes.extend(moves_of_shard.map(|shard_move| shard_move.source_index));
            machine_indexes.insert(history.shard_owners[shard_index]);
        }
        let lifetime = started_at..=ended_at;
        Self {
            id,
            spans,
            edge_spans,
            turn_ids,
            export_trace_ids,
            machine_indexes,
            pushes,
            exports,
            resends,
            lifetime,
            needs_repeat_push,
        }
    }

    /// Whether it had a turn at `time`, and the root of every turn that had started was
    /// acknowledged.
    pub fn is_complete_at(&self, time: u64) -> bool {
        let is_closed = |turn_id: TurnId| {
            self.spans
                .get(&turn_id)
                .and_then(|root| root.acknowledged_at)
                .is_some_and(|closed_at| closed_at <= time)
        };
        let started_spans = || self.spans.values().filter(|span| span.started_at <= time);
        started_spans().any(|span| span.turn_id.is_some())
            && started_spans()
                .filter_map(|span| span.turn_id)
                .all(is_closed)
    }

    /// Whether a span of a turn had been acknowledged by `time`, and the root of that turn had not.
    pub fn has_open_turn_at(&self, time: u64) -> bool {
        let is_acknowledged =
            |span: &&SpanRecord| span.acknowledged_at.is_some_and(|arrival| arrival <= time);
        let mut turn_ids = self
            .spans
            .values()
            .copied()
            .filter(is_acknowledged)
            .filter_map(|span| span.turn_id);
        turn_ids.any(|turn_id| !self.spans.get(&turn_id).is_some_and(is_acknowledged))
    }

    /// The intervals in which a span may have reached the assembler, by start time.
    pub fn list_arrivals(&self) -> Vec<Interval> {
        /// An edge span leaves its worker at the next tick.
        const EDGE_SPAN_DELAY: u64 = 200;
        let exports = self.exports.iter().map(|export| export.interval.clone());
        let commands = self
            .edge_spans
            .values()
            .map(|span| span.ended_at..=span.ended_at + EDGE_SPAN_DELAY);
        let mut arrivals: Vec<_> = exports.chain(commands).collect();
        arrivals.sort_by_key(|interval| *interval.start());
        arrivals
    }
}
