//! Renders the status types as JSON or as HTML, according to the request's `Accept` header.

use serde::Serialize;
use serde_json::json;

use super::page::overview::{render_edge_page, render_overview_page};
use super::page::search::render_search_page;
use super::page::trace::render_trace_page;
use super::{RejectedChangeStatus, SearchResult, Status, VERSION, WrongPathStatus, page};
use crate::admin::inspect::TraceDetail;
use crate::budget::Budget;
use crate::http::Reply;
use crate::ids::TraceId;
use crate::otlp::Encoding;

/// Calls `render_page` only if the client accepts HTML.
fn render_value<T: Serialize>(
    http_status: u32,
    value: &T,
    accepts_html: bool,
    render_page: impl FnOnce(&T) -> Reply,
) -> Reply {
    if accepts_html {
        render_page(value)
    } else {
        Reply::from_json(http_status, value)
    }
}

pub fn render_search(result: &SearchResult, accepts_html: bool) -> Reply {
    let http_status = if result.error.is_some() && result.matches.traces.is_empty() {
        503
    } else {
        200
    };
    render_value(http_status, result, accepts_html, |result| {
        render_search_page(http_status, result)
    })
}

/// `title` is used only in HTML.
pub fn render_error(http_status: u32, title: &str, message: &str, accepts_html: bool) -> Reply {
    if accepts_html {
        page::render_message_page(http_status, title, message)
    } else {
        Encoding::Json.create_error_reply(http_status, message)
    }
}

pub fn render_assembler_status(status: &Status, accepts_html: bool) -> Reply {
    render_value(200, status, accepts_html, render_overview_page)
}

pub fn render_edge_status(
    budget: Budget,
    wrong_paths: Option<WrongPathStatus>,
    rejected_change: Option<RejectedChangeStatus>,
    accepts_html: bool,
) -> Reply {
    let note = "This proxy forwards spans and holds none. Ask an assembler for its status, or \
                this proxy for /wholetrace/find?q={id}.";
    let status = json!({
        "version": VERSION,
        "role": "edge",
        "rejected_change": rejected_change,
        "memory": { "budget": budget.total_bytes },
        "wrong_paths": wrong_paths,
        "note": note,
    });
    render_value(200, &status, accepts_html, |_| {
        render_edge_page(note, wrong_paths.as_ref(), rejected_change.as_ref())
    })
}

pub fn render_trace(trace_id: TraceId, detail: Option<&TraceDetail>, accepts_html: bool) -> Reply {
    match detail {
        Some(detail) => render_value(200, detail, accepts_html, render_trace_page),
        None => render_error(
            404,
            "Unknown trace",
            &format!(
                "This assembler has no record of trace {trace_id}: none of its spans arrived here, or \
                 its tombstone was evicted. Check that the Runtime exports to wholetrace. A \
                 steered turn keeps its original trace id."
            ),
            accepts_html,
        ),
    }
}

pub fn render_flush_success() -> Reply {
    Reply::from_json(200, &json!({ "flushed": true }))
}
