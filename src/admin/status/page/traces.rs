//! The status page's two lists of traces.

use maud::{Markup, html};

use super::{format_seconds, get_serialized_name, render_badge, render_trace_link};
use crate::admin::inspect::{PushedTrace, TraceSummary};
use crate::store::ContinuationCause;

pub fn render_oldest_traces(traces: &[TraceSummary]) -> Markup {
    html! {
        h2 { "Oldest waiting traces" }
        @if traces.is_empty() {
            p { "No trace is waiting." }
        } @else {
            table {
                tr { th { "Trace" } th { "Name" } th { "State" } th { "Spans" } th { "Quiet for" } th { "Waits for" } }
                @for trace in traces {
                    tr {
                        td { (render_trace_link(trace.trace_id)) }
                        td.name { (trace.name) }
                        td { (render_badge(trace.state)) }
                        td { (trace.span_count) }
                        td.short { (format_seconds(trace.idle_seconds)) }
                        td { (trace.waiting_for.join("; ")) }
                    }
                }
            }
        }
    }
}

pub fn render_recent_traces(traces: &[PushedTrace]) -> Markup {
    html! {
        h2 { "Recent traces" }
        @if traces.is_empty() {
            p { "No trace that was sent is still held. The search box also finds released ones." }
        } @else {
            table {
                tr { th { "Trace" } th { "Name" } th { "Sends" } }
                @for trace in traces {
                    tr {
                        td { (render_trace_link(trace.trace_id)) }
                        td.name { (trace.name) }
                        td {
                            @for push in &trace.pushes {
                                div title=[push.continuation_cause.map(ContinuationCause::describe_cause)] {
                                    (render_badge(push.outcome)) " " (format_seconds(push.seconds_ago)) " ago, " (get_serialized_name(push.reason))
                                    ", " (push.span_count) " spans"
                                    @if push.trace_id != trace.trace_id { ", under a continuation id" }
                                }
                            }
                        }
                    }
                }
            }
        }
    }
}
