//! Builds the views of held traces. They have names, ids and times, and no attribute values.

mod diagnosis;
mod views;

pub use diagnosis::{describe_missing_spans, is_producer_missing};
use diagnosis::{get_trace_state, is_only_announced, list_wait_causes};
use views::truncate_name;
pub use views::{HeldCounts, PushRow, PushedTrace, SpanRow, TraceDetail, TraceState, TraceSummary};

use crate::config::Settings;
use crate::ids::TraceId;
use crate::otlp::span::Role;
use crate::store::TraceStore;
use crate::store::eviction::select_smallest_items;
use crate::store::id_selection::{self, ContinuationCause, IdSelection, OwnIdState, PushRisks};
use crate::store::stage::Stage;
use crate::store::trace::Trace;
use crate::time::{Instant, NANOS_PER_MILLI, SECOND};

const MAX_LISTED_TRACES: usize = 20;
const MAX_RECENT_TRACES: usize = 10;
const MAX_LISTED_SPANS: usize = 1000;

pub fn count_held_traces(store: &TraceStore) -> HeldCounts {
    let schedule = store.schedule();
    HeldCounts {
        trace_count: store.trace_count(),
        undelivered_span_count: schedule.undelivered_count(),
        skipped_span_count: schedule.skipped_count(),
        waiting_trace_count: schedule.count_traces(&[Stage::Waiting, Stage::ToRead]),
        ready_trace_count: schedule.count_traces(&[Stage::Ready, Stage::ReadyForResend]),
    }
}

/// The earliest due time among the traces that wait for the ingest.
pub fn get_oldest_due_time(store: &TraceStore) -> Option<Instant> {
    [Stage::Ready, Stage::ReadyForResend]
        .into_iter()
        .filter_map(|stage| store.schedule().get_first_entry(stage))
        .map(|(due_at, _)| due_at)
        .min()
}

/// Up to `MAX_LISTED_TRACES` unfinished or undelivered traces, by the arrival time of their last
/// span.
pub fn list_oldest_traces(store: &TraceStore, now: Instant) -> Vec<TraceSummary> {
    let waiting_traces = store.iter().filter(|(trace, stage)| match stage {
        Stage::Skipped | Stage::Delivered => false,
        Stage::Unfinished => !is_only_announced(trace) && trace.undelivered_count() == 0,
        _ => true,
    });
    let waiting_traces = select_smallest_items(
        waiting_traces
            .map(|(trace, _)| (trace.timing().last_arrival_at, trace.id()))
            .collect(),
        MAX_LISTED_TRACES,
    );
    waiting_traces
        .into_iter()
        .filter_map(|(_, id)| get_summary(store, id, now))
        .collect()
}

/// Up to `MAX_RECENT_TRACES` held traces that were pushed and have no push pending, newest first.
pub fn list_recent_traces(store: &TraceStore, now: Instant) -> Vec<PushedTrace> {
    let iter_recent_entries = |stage| {
        store
            .schedule()
            .iter_newest_first(stage)
            .take(MAX_RECENT_TRACES)
    };
    let mut recent_entries: Vec<_> = iter_recent_entries(Stage::Delivered)
        .chain(iter_recent_entries(Stage::Unfinished))
        .collect();
    recent_entries.sort_unstable_by(|left_entry, right_entry| right_entry.cmp(left_entry));
    recent_entries
        .into_iter()
        .filter_map(|(_, id)| store.get(id))
        .map(|trace| PushedTrace {
            trace_id: trace.id(),
            name: get_trace_name(trace),
            pushes: list_push_rows(trace, now),
        })
        .filter(|pushed_trace| !pushed_trace.pushes.is_empty())
        .take(MAX_RECENT_TRACES)
        .collect()
}

/// Calls `callback` with the held trace, or with an empty one that is rebuilt from its tombstone.
fn with_trace<T>(
    store: &TraceStore,
    id: TraceId,
    now: Instant,
    callback: impl FnOnce(&Trace) -> T,
) -> Option<T> {
    match store.get(id) {
        Some(trace) => Some(callback(trace)),
        None => Some(callback(&store.create_empty_trace(
            id,
            Some(store.tombstones().get(id)?),
            now,
        ))),
    }
}

pub fn get_summary(store: &TraceStore, id: TraceId, now: Instant) -> Option<TraceSummary> {
    with_trace(store, id, now, |trace| {
        let state = get_trace_state(trace, store.settings(), now);
        TraceSummary {
            trace_id: id,
            name: get_trace_name(trace),
            state,
            span_count: count_spans(trace, state),
            idle_seconds: now.duration_since(trace.timing().last_arrival_at) / SECOND,
            waiting_for: list_wait_causes(trace, state, store.settings()),
        }
    })
}

pub fn get_detail(store: &TraceStore, id: TraceId, now: Instant) -> Option<TraceDetail> {
    with_trace(store, id, now, |trace| {
        create_detail(trace, store.settings(), now)
    })
}

fn create_detail(trace: &Trace, settings: &Settings, now: Instant) -> TraceDetail {
    let history = trace.history();
    let state = get_trace_state(trace, settings, now);
    let due_time = trace
        .compute_due_time(settings)
        .filter(|_| trace.has_sendable_spans(settings) && !trace.is_sampled_out(settings));
    TraceDetail {
        trace_id: trace.id(),
        name: get_trace_name(trace),
        state,
        waiting_for: list_wait_causes(trace, state, settings),
        due_in_seconds: due_time
            .map(|(_, due_at)| due_at.duration_since(now).div_ceil(SECOND))
            .or(history.push_log().is_in_flight().then_some(0)),
        continuation_cause: match id_selection::select_id(
            &trace.create_selection_input(settings),
            PushRisks::default(),
        ) {
            // A turn that has yet to end, or to be read, may still get the own id.
            IdSelection::Continuation(ContinuationCause::MaybeSentOpen)
                if history.compute_own_id_state() == OwnIdState::Unused =>
            {
                None
            }
            IdSelection::Continuation(cause) => Some(cause),
            IdSelection::OwnId | IdSelection::OwnIdIfReadable | IdSelection::Merge(_) => None,
        },
        pushes: list_push_rows(trace, now),
        span_count: count_spans(trace, state),
        spans: list_span_rows(trace),
    }
}

fn list_push_rows(trace: &Trace, now: Instant) -> Vec<PushRow> {
    trace
        .history()
        .push_log()
        .attempts
        .iter()
        .map(|attempt| PushRow {
            trace_id: attempt.id,
            reason: attempt.reason,
            continuation_cause: attempt.continuation_cause,
            span_count: attempt.span_count,
            outcome: attempt.outcome,
            status: Some(attempt.status).filter(|status| *status != 0),
            seconds_ago: now.duration_since(attempt.finished_at) / SECOND,
        })
        .collect()
}

fn count_spans(trace: &Trace, state: TraceState) -> usize {
    match (state, trace.history().tombstone()) {
        (TraceState::Released, Some(tombstone)) => tombstone.iter_span_ids().count(),
        _ => trace.history().spans().span_count(),
    }
}

fn get_trace_name(trace: &Trace) -> String {
    trace
        .history()
        .spans()
        .iter()
        .min_by_key(|(_, span)| (span.role != Role::TurnRoot, span.role == Role::Edge))
        .map(|(_, span)| truncate_name(span.parse_header().name))
        .unwrap_or_default()
}

fn list_span_rows(trace: &Trace) -> Vec<SpanRow> {
    let was_delivered = trace.history().push_log().was_delivered;
    let mut spans: Vec<_> = trace
        .history()
        .spans()
        .iter()
        .map(|(id, span)| (span.parse_header(), id, span))
        .collect();
    spans.sort_unstable_by_key(|(header, id, _)| {
        (header.start_nanos, std::cmp::Reverse(header.end_nanos), *id)
    });
    let trace_start = spans.first().map_or(0, |(header, ..)| header.start_nanos);
    let nanos_to_millis = |nanos: u64| nanos as f64 / NANOS_PER_MILLI as f64;
    spans
        .into_iter()
        .take(MAX_LISTED_SPANS)
        .map(|(header, span_id, span)| SpanRow {
            span_id,
            parent_span_id: header.parent_id,
            name: truncate_name(header.name),
            start_ms: nanos_to_millis(header.start_nanos - trace_start),
            duration_ms: nanos_to_millis(header.end_nanos.saturating_sub(header.start_nanos)),
            is_delivered: match span.role {
                Role::Edge => was_delivered && span.placement.is_in_any_part(),
                _ => !span.placement.is_undelivered,
            },
        })
        .collect()
}
