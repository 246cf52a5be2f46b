//! Derives a trace's public state and its `waiting_for` messages.

use std::collections::BTreeSet;

use super::views::{TraceState, truncate_name};
use crate::config::Settings;
use crate::store::TurnName;
use crate::store::stage::Stage;
use crate::store::trace::Trace;
use crate::store::turn_interaction;
use crate::time::Instant;

const MAX_LISTED_CAUSES: usize = 5;

pub fn get_trace_state(trace: &Trace, settings: &Settings, now: Instant) -> TraceState {
    let (stage, due_at) = Stage::from_trace(trace, settings, now);
    let was_dropped = trace.history().push_log().was_last_push_dropped();
    match stage {
        Stage::Skipped | Stage::Delivered | Stage::Unfinished if was_dropped => TraceState::Dropped,
        Stage::Skipped if trace.history().tombstone().is_some() => TraceState::Released,
        Stage::Skipped => TraceState::Skipped,
        Stage::Delivered => TraceState::Delivered,
        Stage::Unfinished if trace.undelivered_count() > 0 => TraceState::Skipped,
        Stage::Unfinished if is_only_announced(trace) => TraceState::Delivered,
        Stage::ToRead | Stage::Reading => TraceState::Backfilling,
        Stage::Ready | Stage::ReadyForResend => TraceState::Ready,
        Stage::Waiting if due_at == Some(trace.timing().earliest_push_at) => TraceState::Ready,
        Stage::Sending => TraceState::Sending,
        _ if trace.is_complete() => TraceState::Settling,
        _ if turn_interaction::are_turns_paused(trace.turns(), trace.history().spans()) => {
            TraceState::Paused
        }
        _ => TraceState::Open,
    }
}

/// The filter reads no body, so a command that starts no turn, such as an approval, also announces
/// one.
pub fn is_only_announced(trace: &Trace) -> bool {
    trace.turns().is_empty() && trace.is_awaiting_turn()
}

/// Whether an unfinished trace warrants a warning. `ExportMonitor` warns when no exports arrive at
/// all.
pub fn is_producer_missing(trace: &Trace) -> bool {
    !is_only_announced(trace)
        && !turn_interaction::are_turns_paused(trace.turns(), trace.history().spans())
}

/// Describes the spans that an unfinished trace lacks. Turn ids are quoted and escaped for the log.
pub fn describe_missing_spans(trace: &Trace) -> Vec<String> {
    if trace.is_complete() {
        return Vec::new();
    }
    if !trace.turns().is_empty() {
        return trace
            .turns()
            .iter()
            .filter(|(_, turn)| turn.is_open())
            .take(MAX_LISTED_CAUSES)
            .map(|(key, _)| truncate_name(TurnName::from_trace(trace, *key).turn_id.as_bytes()))
            .map(|turn_id| format!("the invoke_agent span that closes turn {turn_id:?}"))
            .collect();
    }
    if trace.is_awaiting_turn() {
        return vec!["the first span of the turn that a request to the Runtime announced".into()];
    }
    let missing_parent_ids: BTreeSet<_> = trace.iter_missing_parents().collect();
    match missing_parent_ids.len() {
        0 => vec!["a span with no parent, or a remote one".into()],
        _ => missing_parent_ids
            .iter()
            .take(MAX_LISTED_CAUSES)
            .map(|span_id| format!("the missing parent span {span_id}"))
            .collect(),
    }
}

pub fn list_wait_causes(trace: &Trace, state: TraceState, settings: &Settings) -> Vec<String> {
    let cause = match state {
        TraceState::Skipped if trace.has_sendable_spans(settings) => format!(
            "a failed span, or one that matches `sample`: the trace is sampled out \
             (sample.rate={})",
            settings.sample.rate
        ),
        TraceState::Skipped if trace.history().spans().totals().exported_bytes > 0 => {
            "a gen_ai span: the trace is skipped (ingest.only_agent_traces=true)".into()
        }
        TraceState::Skipped if trace.provenance().has_turn_moved => {
            "nothing: this request steered a turn, which stays in its original trace".into()
        }
        TraceState::Skipped => "any exported span: the trace has only an edge span. Check that \
                                the Runtime's OTEL_EXPORTER_OTLP_TRACES_ENDPOINT points to \
                                wholetrace"
            .into(),
        TraceState::Settling if !trace.timing().is_dirty => {
            "the expiry of an earlier push that got no response, and could still replace the last \
             one. The trace is then sent again"
                .into()
        }
        TraceState::Settling => format!(
            "{} with no new span (assemble.settle)",
            settings.assemble.settle
        ),
        TraceState::Backfilling => "a read of the Runtime's log".into(),
        TraceState::Ready | TraceState::Sending => "the ingest".into(),
        TraceState::Dropped => "nothing: the ingest rejected it, or its retries expired. POST \
                                /wholetrace/backfill re-sends a turn"
            .into(),
        TraceState::Paused => "a person's approval or answer".into(),
        TraceState::Open => return describe_missing_spans(trace),
        TraceState::Delivered | TraceState::Released => return Vec::new(),
    };
    vec![cause]
}
