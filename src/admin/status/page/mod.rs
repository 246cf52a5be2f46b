//! The status pages. They load nothing and run no script, and `maud` escapes all text.

pub mod overview;
pub mod search;
pub mod trace;
mod traces;
mod turns;

use maud::{DOCTYPE, Markup, PreEscaped, html};
use serde::Serialize;

use super::VERSION;
use crate::config::Duration;
use crate::http::Reply;
use crate::ids::TraceId;
use crate::time::SECOND;

fn render_page(http_status: u32, title: &str, content: &Markup) -> Reply {
    render_page_with_query("", http_status, title, content)
}

/// Renders a page with `query` in the search box.
fn render_page_with_query(query: &str, http_status: u32, title: &str, content: &Markup) -> Reply {
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                title { (title) " · wholetrace" }
                style { (PreEscaped(include_str!("style.css"))) }
            }
            body {
                nav {
                    span { a href="/wholetrace/status" { "wholetrace" } " " (VERSION) }
                    form role="search" action="/wholetrace/find" {
                        input type="search" name="q" value=(query) required spellcheck="false"
                            aria-label="Trace id, turn id or session id" placeholder="Trace id, turn id or session id";
                        button { "Find" }
                    }
                }
                h1 { (title) }
                (content)
            }
        }
    };
    Reply::new(
        http_status,
        Reply::HTML_CONTENT_TYPE,
        page.into_string().into_bytes(),
    )
}

pub fn render_message_page(http_status: u32, title: &str, message: &str) -> Reply {
    render_page(http_status, title, &html! { p { (message) } })
}

/// Returns the serialized name of an enum variant.
fn get_serialized_name(value: impl Serialize) -> String {
    serde_json::to_string(&value)
        .unwrap_or_default()
        .replace('"', "")
}

fn render_badge(value: impl Serialize) -> Markup {
    let name = get_serialized_name(value);
    html! { span class={ "badge " (name) } { (name.replace('_', " ")) } }
}

fn render_trace_link(id: TraceId) -> Markup {
    html! { a href={ "/wholetrace/traces/" (id) } { code { (id) } } }
}

fn format_seconds(second_count: u64) -> String {
    Duration(second_count * SECOND).to_string()
}
