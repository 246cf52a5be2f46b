//! The status types for held traces. Their serialized field names are public.

use serde::{Deserialize, Serialize};

use crate::ids::{SpanId, TraceId};
use crate::store::id_selection::ContinuationCause;
use crate::store::push::{PushOutcome, PushReason};

const MAX_NAME_BYTES: usize = 200;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum TraceState {
    Open,
    Paused,
    Settling,
    Backfilling,
    Ready,
    Sending,
    Delivered,
    Skipped,
    Dropped,
    Released,
}

#[derive(Serialize)]
pub struct HeldCounts {
    #[serde(rename = "traces")]
    pub trace_count: usize,
    /// The undelivered spans.
    #[serde(rename = "spans")]
    pub undelivered_span_count: u64,
    /// The undelivered spans that sampling or `ingest.only_agent_traces` excludes.
    #[serde(rename = "skipped_spans")]
    pub skipped_span_count: u64,
    #[serde(rename = "waiting")]
    pub waiting_trace_count: usize,
    #[serde(rename = "ready")]
    pub ready_trace_count: usize,
}

impl HeldCounts {
    pub fn count_spans_to_deliver(&self) -> u64 {
        self.undelivered_span_count - self.skipped_span_count
    }
}

#[derive(Serialize)]
pub struct TraceSummary {
    pub trace_id: TraceId,
    pub name: String,
    pub state: TraceState,
    #[serde(rename = "spans")]
    pub span_count: usize,
    #[serde(rename = "quiet_seconds")]
    pub idle_seconds: u64,
    pub waiting_for: Vec<String>,
}

#[derive(Serialize)]
pub struct PushedTrace {
    pub trace_id: TraceId,
    pub name: String,
    #[serde(rename = "sends")]
    pub pushes: Vec<PushRow>,
}

#[derive(Serialize)]
pub struct TraceDetail {
    pub trace_id: TraceId,
    pub name: String,
    pub state: TraceState,
    pub waiting_for: Vec<String>,
    #[serde(rename = "leaves_in_seconds")]
    pub due_in_seconds: Option<u64>,
    /// Why its next spans would go under a continuation id.
    #[serde(rename = "continues_because")]
    pub continuation_cause: Option<ContinuationCause>,
    #[serde(rename = "sends")]
    pub pushes: Vec<PushRow>,
    /// The total. `spans` is truncated to `MAX_LISTED_SPANS`.
    pub span_count: usize,
    pub spans: Vec<SpanRow>,
}

impl TraceDetail {
    /// Adds the ingest's last error and the retry delay, if this trace waits for the ingest.
    pub fn add_ingest_error(&mut self, error: &str, retry_delay_seconds: u64) {
        if matches!(self.state, TraceState::Ready | TraceState::Sending) {
            self.waiting_for = vec![format!("the ingest. Its last error: {error}")];
            self.due_in_seconds = self.due_in_seconds.max(Some(retry_delay_seconds));
        }
    }
}

#[derive(Serialize)]
pub struct PushRow {
    pub trace_id: TraceId,
    pub reason: PushReason,
    /// Why `trace_id` is a continuation id.
    #[serde(rename = "continued_because")]
    pub continuation_cause: Option<ContinuationCause>,
    #[serde(rename = "spans")]
    pub span_count: u32,
    pub outcome: PushOutcome,
    pub status: Option<u16>,
    pub seconds_ago: u64,
}

#[derive(Serialize)]
pub struct SpanRow {
    pub span_id: SpanId,
    pub parent_span_id: Option<SpanId>,
    pub name: String,
    /// Offset from the start of the trace's earliest span.
    pub start_ms: f64,
    pub duration_ms: f64,
    #[serde(rename = "delivered")]
    pub is_delivered: bool,
}

/// Truncates `name` to `MAX_NAME_BYTES`, and replaces invalid UTF-8.
pub(super) fn truncate_name(name: &[u8]) -> String {
    String::from_utf8_lossy(name.get(..MAX_NAME_BYTES).unwrap_or(name)).into_owned()
}
