//! An OTLP/HTTP receiver, which keeps every export and can refuse those with one turn's root.

use std::collections::HashMap;
use std::io;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use bytes::Bytes;
use hyper::{HeaderMap, Request, Response};
use stand_ins::http::{Body, Handler, build_response};
use stand_ins::otlp::{JSON, Span, to_hex};
use stand_ins::wait::{wait_until, wait_until_some};

use super::spans::{flatten_export, get_message_text, get_turn_id, is_turn_root};

#[derive(Clone)]
pub struct ExportAttempt {
    pub received_at: Instant,
    pub headers: HeaderMap,
    pub spans: Vec<Span>,
    is_accepted: bool,
}

#[derive(Default)]
pub struct Collector {
    attempts: Mutex<Vec<ExportAttempt>>,
    /// The HTTP status for an export with a turn's root, by turn id.
    refusals: Mutex<HashMap<String, u16>>,
}

impl Handler for Collector {
    async fn handle_request(
        self: Arc<Self>,
        request: Request<Bytes>,
    ) -> io::Result<Response<Body>> {
        let spans = flatten_export(serde_json::from_slice(request.body())?);
        let refusals = self.refusals.lock().unwrap();
        let refusal = refusals
            .iter()
            .find(|(turn_id, _)| has_root(&spans, turn_id))
            .map(|(_, status)| *status);
        let headers = request.headers().clone();
        let attempt = ExportAttempt {
            received_at: Instant::now(),
            headers,
            spans,
            is_accepted: refusal.is_none(),
        };
        self.attempts.lock().unwrap().push(attempt);
        let mut response = build_response(refusal.unwrap_or(200), JSON, "{}");
        if refusal.is_some() {
            response.headers_mut().insert("retry-after", 3600.into());
        }
        Ok(response)
    }
}

impl Collector {
    /// Answers `status`, with `Retry-After: 3600`, to every export that has the turn's root.
    pub fn refuse_root(&self, turn_id: &str, status: u16) {
        self.refusals.lock().unwrap().insert(turn_id.into(), status);
    }

    /// The exports that had the turn's root, accepted or not.
    pub fn list_root_attempts(&self, turn_id: &str) -> Vec<ExportAttempt> {
        self.attempts
            .lock()
            .unwrap()
            .iter()
            .filter(|attempt| has_root(&attempt.spans, turn_id))
            .cloned()
            .collect()
    }

    /// Waits for the turn's root, and returns the turn's spans in the order of export.
    pub async fn wait_for_turn(&self, turn_id: &str) -> Vec<Span> {
        self.wait_for_span(turn_id, "root", is_turn_root).await
    }

    /// Waits for a span of the turn named `name`, and returns the turn's spans so far.
    pub async fn wait_for_named_span(&self, turn_id: &str, name: &str) -> Vec<Span> {
        self.wait_for_span(turn_id, name, |span| span.name == name)
            .await
    }

    /// Waits for the turn whose root has `text` as its input, and returns its spans in the order of
    /// export.
    pub async fn wait_for_turn_with_input(&self, text: &str) -> Vec<Span> {
        let has_input = |span: &Span| get_message_text(span, "input") == text;
        let description = format!("a root with the input {text:?}");
        let root = wait_until_some(&description, async || self.filter_spans(has_input).pop()).await;
        self.wait_for_turn(&get_turn_id(&root)).await
    }

    /// Requires `ancestor_id` to be `parent_id`, or the parent of the span `parent_id`. The latter
    /// is the case when the Runtime's sampler is on, and so adds a span for each API request and
    /// MCP call.
    pub async fn assert_spans_are_linked(&self, parent_id: &[u8], ancestor_id: &[u8]) {
        let is_link = |span: &Span| span.span_id == parent_id && span.parent_span_id == ancestor_id;
        let description = format!(
            "span {} to be {} or its child",
            to_hex(parent_id),
            to_hex(ancestor_id)
        );
        wait_until(&description, async || {
            parent_id == ancestor_id || !self.filter_spans(is_link).is_empty()
        })
        .await;
    }

    async fn wait_for_span(
        &self,
        turn_id: &str,
        description: &str,
        is_match: impl Fn(&Span) -> bool,
    ) -> Vec<Span> {
        let port_hint = "does the Runtime export to CONTRACT_OTLP_PORT?";
        wait_until_some(
            &format!("the span {description} of turn {turn_id}: {port_hint}"),
            async || {
                let spans = self.filter_spans(|span| get_turn_id(span) == turn_id);
                spans.iter().any(&is_match).then_some(spans)
            },
        )
        .await
    }

    fn filter_spans(&self, is_match: impl Fn(&Span) -> bool) -> Vec<Span> {
        let attempts = self.attempts.lock().unwrap();
        let accepted_attempts = attempts
            .iter()
            .filter(|attempt| attempt.is_accepted)
            .flat_map(|attempt| &attempt.spans);
        accepted_attempts
            .filter(|span| is_match(span))
            .cloned()
            .collect()
    }
}

fn has_root(spans: &[Span], turn_id: &str) -> bool {
    spans
        .iter()
        .any(|span| is_turn_root(span) && get_turn_id(span) == turn_id)
}
