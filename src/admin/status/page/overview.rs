//! The status page of an assembler or an edge.

use maud::{Markup, html};

use super::{format_seconds, render_badge, render_page, traces, turns};
use crate::admin::status::{RejectedChangeStatus, Status, TurnContentCounts, WrongPathStatus};
use crate::config::Size;
use crate::http::Reply;

fn render_wrong_paths(wrong_paths: Option<&WrongPathStatus>) -> Markup {
    html! {
        @if let Some(wrong_paths) = wrong_paths {
            dt { "Wrong paths" }
            dd {
                (wrong_paths.count) " requests got 404, the last for " code { (wrong_paths.last_path) } " ("
                (format_seconds(wrong_paths.last_seconds_ago)) " ago). An exporter's URL must end in " code { "/v1/traces" } "."
            }
        }
    }
}

fn render_rejected_change(change: Option<&RejectedChangeStatus>) -> Markup {
    html! {
        @if let Some(change) = change {
            dt { "Settings" }
            dd {
                (render_badge("failed")) " A change was rejected " (format_seconds(change.seconds_ago))
                " ago, so the last good settings stay in use." br; (change.message)
            }
        }
    }
}

fn render_last_error(error: Option<&str>, seconds_ago: Option<u64>) -> Markup {
    html! {
        @if let Some(error) = error {
            br; "Last error: " (error)
            @if let Some(elapsed_seconds) = seconds_ago { " (" (format_seconds(elapsed_seconds)) " ago)" }
        }
    }
}

pub fn render_edge_page(
    note: &str,
    wrong_paths: Option<&WrongPathStatus>,
    rejected_change: Option<&RejectedChangeStatus>,
) -> Reply {
    render_page(
        200,
        "Edge",
        &html! { p { (note) } dl { (render_rejected_change(rejected_change)) (render_wrong_paths(wrong_paths)) } },
    )
}

pub fn render_overview_page(status: &Status) -> Reply {
    let Status {
        held_counts,
        memory: memory_usage,
        ingest: ingest_health,
        ..
    } = status;
    let TurnContentCounts {
        turns_with_content,
        turns_without_content,
    } = status.content;
    let content = html! {
        (turns::render_completeness(&status.completeness, status.feed.as_ref()))
        dl {
            (render_rejected_change(status.rejected_change.as_ref()))
            @if let Some(progress) = &status.resend { (turns::render_resend_progress(progress)) }
            dt { "Ingest" }
            dd {
                (render_badge(ingest_health.health)) " " (ingest_health.in_flight_count) " in flight"
                @if ingest_health.failing_trace_count > 0 { ", and " (ingest_health.failing_trace_count) " traces are being retried" }
                (render_last_error(ingest_health.last_error.as_deref(), ingest_health.last_error_seconds_ago))
            }
            dt { "Runtime" }
            @if let Some(feed) = &status.feed {
                dd { (render_badge(feed.health)) (render_last_error(feed.last_error.as_deref(), None)) }
            } @else {
                dd { "Its feed is not followed, so a turn that it never exports is lost." }
            }
            dt { "Journal" }
            @if let Some(journal) = &status.journal {
                dd {
                    (render_badge(journal.health)) " " (Size(journal.bytes).to_string()) " in " (journal.objects) " objects"
                    (render_last_error(journal.last_error.as_deref(), journal.last_error_seconds_ago))
                }
            } @else {
                dd { "Not configured, so a crash loses the held spans." }
            }
            @if let Some(outage_seconds) = status.exports_missing_seconds {
                dt { "Exports" }
                dd {
                    (render_badge("failing")) " Requests have started turns, but no export of a turn has come for "
                    (format_seconds(outage_seconds)) ". Check the Runtime's " code { "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT" } "."
                }
            }
            @if turns_without_content > 0 {
                dt { "Content" }
                dd {
                    (turns_without_content) " of " (turns_without_content + turns_with_content)
                    " turns came with no content, so Glassray shows no input or output for them. To send it, give the Runtime "
                    code { "OTEL_INSTRUMENTATION_GENAI_CAPTURE_CONTENT=SPAN_ONLY" } "."
                }
            }
            (render_wrong_paths(status.wrong_paths.as_ref()))
            @for (label, elapsed_seconds) in [("Last export", status.last_export_seconds_ago), ("Last delivery", status.last_delivery_seconds_ago)] {
                dt { (label) }
                dd { @if let Some(elapsed_seconds) = elapsed_seconds { (format_seconds(elapsed_seconds)) " ago" } @else { "None since this assembler started" } }
            }
            dt { "Traces held" }
            dd { (held_counts.trace_count) " (" (held_counts.waiting_trace_count) " waiting for spans, " (held_counts.ready_trace_count) " for the ingest)" }
            dt { "Spans to deliver" }
            dd {
                (held_counts.count_spans_to_deliver())
                @if held_counts.skipped_span_count > 0 { " (and " (held_counts.skipped_span_count) " skipped spans)" }
            }
            dt { "Memory" }
            dd {
                meter value=(memory_usage.used_bytes) max=(memory_usage.budget_bytes) {}
                " " (Size(memory_usage.used_bytes).to_string()) " of " (Size(memory_usage.budget_bytes).to_string())
            }
        }
        (traces::render_oldest_traces(&status.oldest_traces))
        (traces::render_recent_traces(&status.recent_traces))
    };
    render_page(200, "Status", &content)
}
