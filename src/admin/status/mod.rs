//! The types of the status and search responses. Their serialized field names are public.

mod completeness;
mod page;
pub mod render;

use serde::Serialize;

pub use completeness::Completeness;

use crate::admin::inspect::{HeldCounts, PushedTrace, TraceSummary};
use crate::admin::search::SearchMatches;
use crate::backfill::{FeedStatus, ResendProgress};
use crate::delivery::IngestState;
use crate::journal;
use crate::sharing::rejection::RejectedChange;
use crate::sharing::wrong_paths::WrongPaths;
use crate::time::{Instant, SECOND};

pub const VERSION: &str = env!("CARGO_PKG_VERSION");

#[derive(Serialize)]
pub struct Status {
    pub version: &'static str,
    pub role: &'static str,
    pub completeness: Completeness,
    /// `None` while the settings in use are the latest.
    pub rejected_change: Option<RejectedChangeStatus>,
    #[serde(rename = "held")]
    pub held_counts: HeldCounts,
    pub memory: MemoryUsage,
    /// `None` unless `runtime.follow` is on.
    pub feed: Option<FeedStatus>,
    /// The last re-send of a time range or a session.
    pub resend: Option<ResendProgress>,
    pub ingest: IngestHealth,
    /// `None` if none is configured.
    pub journal: Option<journal::JournalStatus>,
    /// This and the next are `None` until the first since this assembler started.
    pub last_export_seconds_ago: Option<u64>,
    pub last_delivery_seconds_ago: Option<u64>,
    pub wrong_paths: Option<WrongPathStatus>,
    /// Seconds since requests began to start turns that are not exported.
    pub exports_missing_seconds: Option<u64>,
    #[serde(flatten)]
    pub content: TurnContentCounts,
    #[serde(rename = "oldest")]
    pub oldest_traces: Vec<TraceSummary>,
    #[serde(rename = "recent")]
    pub recent_traces: Vec<PushedTrace>,
}

/// Counts of the turns that have ended since this assembler started. Content that `redact` hides
/// still counts.
#[derive(Clone, Copy, Default, Serialize)]
pub struct TurnContentCounts {
    pub turns_with_content: u64,
    pub turns_without_content: u64,
}

#[derive(Serialize)]
pub struct WrongPathStatus {
    pub count: u64,
    #[serde(rename = "last")]
    pub last_path: String,
    pub last_seconds_ago: u64,
}

impl WrongPathStatus {
    pub fn new(wrong_paths: Option<WrongPaths>, now: Instant) -> Option<Self> {
        let WrongPaths {
            request_count: count,
            last_path,
            last_request_at,
        } = wrong_paths.filter(|wrong_paths| wrong_paths.request_count > 0)?;
        Some(Self {
            count,
            last_path,
            last_seconds_ago: now.duration_since(Instant(last_request_at)) / SECOND,
        })
    }
}

#[derive(Serialize)]
pub struct RejectedChangeStatus {
    pub message: String,
    pub seconds_ago: u64,
}

impl RejectedChangeStatus {
    pub fn new(change: RejectedChange, now: Instant) -> Self {
        Self {
            message: change.message,
            seconds_ago: now.duration_since(Instant(change.rejected_at)) / SECOND,
        }
    }
}

#[derive(Serialize)]
pub struct MemoryUsage {
    #[serde(rename = "used")]
    pub used_bytes: u64,
    #[serde(rename = "budget")]
    pub budget_bytes: u64,
}

#[derive(Serialize)]
pub struct IngestHealth {
    #[serde(rename = "healthy")]
    pub is_healthy: bool,
    pub health: IngestState,
    #[serde(rename = "in_flight")]
    pub in_flight_count: usize,
    /// The traces whose last push failed.
    #[serde(rename = "failing_traces")]
    pub failing_trace_count: usize,
    pub last_error: Option<String>,
    pub last_error_seconds_ago: Option<u64>,
}

#[derive(Serialize)]
pub struct SearchResult {
    pub query: String,
    #[serde(flatten)]
    pub matches: SearchMatches,
    /// Why some shards could not be searched.
    pub error: Option<String>,
}
