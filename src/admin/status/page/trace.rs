//! The page of one trace.

use std::collections::BTreeMap;

use maud::{Markup, html};

use super::{format_seconds, get_serialized_name, render_badge, render_page};
use crate::admin::inspect::{SpanRow, TraceDetail, TraceState};
use crate::http::Reply;
use crate::store::ContinuationCause;

const MAX_INDENT_DEPTH: usize = 8;

pub fn render_trace_page(detail: &TraceDetail) -> Reply {
    let content = html! {
        dl {
            dt { "Trace" }
            dd { code { (detail.trace_id.to_string()) } }
            dt { "State" }
            dd {
                (render_badge(detail.state))
                @if detail.state == TraceState::Released { " Its spans were delivered, and only their ids are kept." }
            }
            @for cause in &detail.waiting_for { dt { "Waits for" } dd { (cause) } }
            @if let Some(cause) = detail.continuation_cause {
                dt { "New spans" }
                dd { "They go under a continuation id, because " (cause.describe_cause()) "." }
            }
            @if let Some(due_in_seconds) = detail.due_in_seconds {
                dt { "Leaves" }
                dd { "in " (format_seconds(due_in_seconds)) @if matches!(detail.state, TraceState::Open | TraceState::Paused | TraceState::Settling) { ", unless more spans come" } }
            }
        }
        @if !detail.spans.is_empty() {
            h2 { "Spans, as received (" (detail.span_count) ")" }
            (render_waterfall(&detail.spans))
            @if detail.span_count > detail.spans.len() { p { "Only the first " (detail.spans.len()) " are shown." } }
        }
        @if !detail.pushes.is_empty() {
            h2 { "Sends" }
            table {
                tr { th { "When" } th { "Under trace id" } th { "Reason" } th { "Spans" } th { "Outcome" } }
                @for push in &detail.pushes {
                    tr {
                        td { (format_seconds(push.seconds_ago)) " ago" }
                        td title=[push.continuation_cause.map(ContinuationCause::describe_cause)] { code { (push.trace_id.to_string()) } }
                        td { (get_serialized_name(push.reason)) }
                        td { (push.span_count) }
                        td { (render_badge(push.outcome)) @if let Some(status) = push.status { " " (status) } }
                    }
                }
            }
        }
    };
    render_page(
        200,
        if detail.name.is_empty() {
            "Trace"
        } else {
            &detail.name
        },
        &content,
    )
}

fn render_waterfall(spans: &[SpanRow]) -> Markup {
    let parent_ids_by_span: BTreeMap<_, _> = spans
        .iter()
        .map(|span| (span.span_id, span.parent_span_id))
        .collect();
    let total_millis = spans
        .iter()
        .map(|span| span.start_ms + span.duration_ms)
        .fold(f64::MIN_POSITIVE, f64::max);
    let to_permille = |millis: f64| (millis / total_millis * 1000.0) as u32;
    html! {
        table.waterfall {
            @for span in spans {
                @let ancestors = std::iter::successors(span.parent_span_id, |id| parent_ids_by_span.get(id).copied().flatten());
                @let depth = ancestors.take(MAX_INDENT_DEPTH).filter(|id| parent_ids_by_span.contains_key(id)).count();
                tr {
                    td.name style={ "--depth:" (depth) } title=(span.span_id.to_string()) { (span.name) }
                    td.time { (span.duration_ms.round() as u64) " ms" }
                    td.track {
                        div.delivered[span.is_delivered]
                            style={ "--start:" (to_permille(span.start_ms)) ";--length:" (to_permille(span.duration_ms)) } {}
                    }
                }
            }
        }
        p.legend { span.held {} " held " span.delivered {} " delivered" }
    }
}
