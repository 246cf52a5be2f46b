//! Aggregates over the spans of a turn or a trace: state, duration and cost.

use std::ops::Range;

use crate::otlp::attribute::AnyValue;
use crate::otlp::schema::number::{DOUBLE, INT};
use crate::otlp::span::{
    InteractionMarker, Role, SpanHeader, TURN_STATUS, find_span_attribute, find_text_attribute,
};
use crate::time::{Millis, NANOS_PER_MILLI};

pub(super) const RUNTIME_COST_ATTRIBUTE: &str = "nylorun.usage.cost_usd";
pub(super) const GLASSRAY_COST_ATTRIBUTE: &str = "glassray.usage.cost";

/// Whether the latest of `spans` is a pause marker. `spans` are those of one open turn, in any
/// order.
pub fn is_turn_paused<'a>(spans: impl Iterator<Item = &'a [u8]>) -> bool {
    // With equal start times, a pause sorts after the call that caused it and before its answer.
    let last_span = spans
        .map(SpanHeader::parse)
        .map(|header| {
            (
                header.start_nanos,
                InteractionMarker::from_span_name(header.name),
            )
        })
        .max();
    matches!(last_span, Some((_, Some(InteractionMarker::Paused))))
}

/// Whether `span` has an error status or the turn status `failed`. A cancelled turn has not failed.
pub fn has_failed(span: &[u8]) -> bool {
    SpanHeader::parse(span).has_failed()
        || find_text_attribute(span, TURN_STATUS) == Some(b"failed")
}

/// Returns the time from the earliest start to the latest end.
pub fn compute_duration<'a>(spans: impl Iterator<Item = &'a [u8]>) -> Millis {
    let time_range = compute_time_range(spans.map(SpanHeader::parse));
    (time_range.end - time_range.start) / NANOS_PER_MILLI
}

/// Returns the range that `headers` cover, in nanoseconds. A span with no start is ignored, and one
/// with no end has length zero.
pub(super) fn compute_time_range<'a>(headers: impl Iterator<Item = SpanHeader<'a>>) -> Range<u64> {
    headers
        .filter(|header| header.start_nanos > 0)
        .map(|header| header.start_nanos..header.end_nanos.max(header.start_nanos))
        .reduce(|merged_range, range| {
            merged_range.start.min(range.start)..merged_range.end.max(range.end)
        })
        .unwrap_or_default()
}

/// Returns the cost in dollars. A turn's root repeats the cost of its calls, so only the larger of
/// those two sums counts.
pub fn compute_cost<'a>(spans: impl Iterator<Item = (Role, &'a [u8])> + Clone) -> f64 {
    let sum_costs = |key, is_included: fn(Role) -> bool| -> f64 {
        spans
            .clone()
            .filter(|(role, _)| is_included(*role))
            .filter_map(|(_, span)| read_number(find_span_attribute(span, key)?))
            .filter(|cost_usd| *cost_usd > 0.0)
            .sum()
    };
    let turn_cost = sum_costs(RUNTIME_COST_ATTRIBUTE, |role| role == Role::TurnRoot);
    let call_cost = sum_costs(RUNTIME_COST_ATTRIBUTE, Role::is_turn_step);
    turn_cost.max(call_cost) + sum_costs(GLASSRAY_COST_ATTRIBUTE, |role| !role.is_in_turn())
}

fn read_number(value: AnyValue<'_>) -> Option<f64> {
    let field = value.find_variant()?;
    match field.number {
        DOUBLE => Some(f64::from_bits(field.as_integer())),
        INT => Some(field.as_integer() as i64 as f64),
        _ => None,
    }
}
