//! The page of a search's matches.

use maud::html;

use super::{
    format_seconds, get_serialized_name, render_badge, render_page_with_query, render_trace_link,
};
use crate::admin::status::SearchResult;
use crate::http::Reply;

pub fn render_search_page(http_status: u32, result: &SearchResult) -> Reply {
    let traces = &result.matches.traces;
    let content = html! {
        @if let Some(error) = &result.error { p { (render_badge("failing")) " Traces may be missing here, since " (error) "." } }
        @if traces.is_empty() {
            p { "No held or recently released trace has the trace id, turn id or session id " code { (result.query) } "." }
            p { code { "wholetrace resend --session ID" } " sends a session's turns from the Runtime's log." }
        } @else {
            table {
                tr { th { "Trace" } th { "Found by" } th { "Name" } th { "State" } th { "Spans" } th { "Last span" } th { "Waits for" } }
                @for trace in traces {
                    tr {
                        td { (render_trace_link(trace.trace_id)) }
                        td.short { (get_serialized_name(trace.matched_id_kind)) " id" }
                        td.name { (trace.name) }
                        td { (render_badge(trace.state)) }
                        td { (trace.span_count) }
                        td.short { @if let Some(idle_seconds) = trace.idle_seconds { (format_seconds(idle_seconds)) " ago" } }
                        td { (trace.waiting_for.join("; ")) }
                    }
                }
            }
            @if result.matches.has_more { p { "The list is truncated. Search for a turn id to find an older trace." } }
        }
    };
    render_page_with_query(&result.query, http_status, "Search", &content)
}
