//! Turns that are paused for a person's answer, or were steered by a further message.

use std::collections::BTreeMap;

use super::spans::{Spans, StoredSpan};
use super::turn::Turn;
use crate::glassray::summary;
use crate::ids::{Map, TraceId, TurnKey};
use crate::otlp::span::Role;
use crate::redaction::has_content;

/// Whether a turn is open, and every open turn waits for a person. It reads every span.
pub fn are_turns_paused(turns: &Map<TurnKey, Turn>, spans: &Spans) -> bool {
    let mut open_turn_spans: BTreeMap<_, _> = turns
        .iter()
        .filter(|(_, turn)| turn.is_open())
        .map(|(key, _)| (*key, Vec::new()))
        .collect();
    if open_turn_spans.is_empty() {
        return false;
    }
    for (_, span) in spans.iter() {
        if let Some(turn_spans) = span
            .parse_turn_key()
            .and_then(|turn| open_turn_spans.get_mut(&turn))
        {
            turn_spans.push(&*span.bytes);
        }
    }
    open_turn_spans
        .into_values()
        .all(|turn_spans| summary::is_turn_paused(turn_spans.into_iter()))
}

/// Whether the turn ended under another trace's id, and so has the steering message for its input.
/// Only the Runtime's log has the first message.
pub fn needs_original_input(turn: &Turn, trace_id: TraceId, spans: &Spans) -> bool {
    let was_steered = |span: &StoredSpan| {
        span.role == Role::TurnRoot && span.parse_header().trace_id != Some(trace_id)
    };
    // The Runtime exports a turn's `invoke_agent` span last.
    spans
        .get(turn.state().sample_span_id)
        .is_some_and(|last_turn_span| {
            was_steered(last_turn_span) && has_content(&last_turn_span.bytes)
        })
}
