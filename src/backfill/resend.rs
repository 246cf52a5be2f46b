//! `POST /wholetrace/backfill`: the result of re-sending one turn, and the job that re-sends a time
//! range or a session.

use std::ops::RangeInclusive;

use serde::Serialize;
use serde_json::json;

use super::client::{ReadError, ReadTarget};
use super::feed::{self, EndedTurn};
use super::retry::{Attempt, RetryPolicy, RetryQueue};
use crate::cluster;
use crate::config::Settings;
use crate::http::{Reply, Response};
use crate::ids::TraceId;
use crate::otlp::Encoding;
use crate::sharing::message::{Resend, ResendFilter};
use crate::store::ContinuationCause;
use crate::time::{Backoff, Instant, MINUTE, Millis, SECOND, find_earliest_deadline};

/// At this many queued turns, the listing is paused.
const MAX_QUEUED_TURNS: usize = 50_000;
const MAX_RESENDS_IN_FLIGHT: usize = 2;
const RETRY_DELAYS: RangeInclusive<Millis> = SECOND..=30 * SECOND;
const RETRY_POLICY: RetryPolicy = RetryPolicy {
    max_attempts: 5,
    backoff_delays: RETRY_DELAYS,
    outage_timeout: 2 * MINUTE,
};
/// Consecutive failures to read a page, over about two minutes, after which the job fails.
const MAX_PAGE_FAILURES: u32 = 10;

/// The result of re-sending one turn.
pub enum ResendOutcome {
    Sent {
        trace_id: TraceId,
        span_count: usize,
    },
    WouldErase(TraceId, ContinuationCause),
    ReadFailed(ReadError),
    /// The response of the replica that owns the turn or its trace.
    Relayed(Response),
}

impl ResendOutcome {
    /// A job retries only a status of 500 or more, so its requests get 413 for a turn that is too
    /// large.
    fn get_http_status(&self, is_for_job: bool) -> u32 {
        match self {
            Self::Sent { .. } => 200,
            Self::WouldErase(..) => 409,
            Self::ReadFailed(ReadError::InvalidId) => 400,
            Self::ReadFailed(ReadError::NotFound) => 404,
            Self::ReadFailed(ReadError::OverMaxBody | ReadError::OverMemoryBudget)
                if is_for_job =>
            {
                413
            }
            Self::ReadFailed(_) => 502,
            Self::Relayed(response) => {
                cluster::convert_peer_response(response.clone(), false).status
            }
        }
    }

    /// Empty for `Sent`.
    fn describe_error(&self, settings: &Settings) -> String {
        match self {
            Self::Sent { .. } => String::new(),
            Self::WouldErase(trace_id, cause) => format!(
                "sending this turn would erase spans of trace {trace_id} that the Runtime's log does \
                 not have for it: {}. Add \"replace\": true to send it anyway",
                cause.describe_cause()
            ),
            Self::ReadFailed(error) => error.describe_error(settings),
            Self::Relayed(response) => cluster::describe_failure(response),
        }
    }

    pub fn into_reply(self, resend: &Resend, settings: &Settings) -> Reply {
        match self {
            Self::Sent {
                trace_id,
                span_count,
            } => Reply::from_json(200, &json!({ "trace_id": trace_id, "spans": span_count })),
            Self::Relayed(response) => cluster::convert_peer_response(response, false),
            _ => Encoding::Json.create_error_reply(
                self.get_http_status(resend.is_import),
                &self.describe_error(settings),
            ),
        }
    }
}

#[derive(Clone, Copy, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum ResendState {
    #[default]
    Running,
    Done,
    Failed,
}

#[derive(Clone, Default, Serialize)]
pub struct ResendProgress {
    pub id: u64,
    pub state: ResendState,
    /// Rows of the feed.
    pub scanned: u64,
    pub matched: u64,
    /// Whether `matched` is final.
    pub is_listed: bool,
    /// Merged into their traces, which are due at once.
    pub sent: u64,
    /// Sending them would have erased other spans.
    pub skipped: u64,
    pub failed: u64,
    pub error: Option<String>,
}

/// It runs until its last call has returned, so a response never reaches a later job.
pub struct ResendJob {
    filter: ResendFilter,
    progress: ResendProgress,
    /// `None` once the listing has ended or failed.
    cursor: Option<String>,
    is_page_in_flight: bool,
    page_backoff: Backoff,
    turn_queue: RetryQueue<Resend>,
    in_flight_count: usize,
}

impl ResendJob {
    pub fn new(filter: ResendFilter, id: u64) -> Self {
        Self {
            filter,
            progress: ResendProgress {
                id,
                ..ResendProgress::default()
            },
            cursor: Some(String::new()),
            is_page_in_flight: false,
            page_backoff: Backoff::default(),
            turn_queue: RetryQueue::new(RETRY_POLICY),
            in_flight_count: 0,
        }
    }

    pub fn progress(&self) -> &ResendProgress {
        &self.progress
    }

    pub fn poll_timeout(&self) -> Option<Instant> {
        find_earliest_deadline([
            self.cursor.as_ref().map(|_| self.page_backoff.retry_at()),
            self.turn_queue.poll_timeout(),
        ])
    }

    pub fn poll_page(&mut self, now: Instant) -> Option<ReadTarget> {
        let is_ready = !self.is_page_in_flight
            && self.turn_queue.len() < MAX_QUEUED_TURNS
            && self.page_backoff.is_ready(now);
        let cursor = self.cursor.as_ref().filter(|_| is_ready)?.clone();
        self.is_page_in_flight = true;
        Some(ReadTarget::Feed {
            cursor,
            session_id: self.filter.session_id.clone(),
        })
    }

    pub fn handle_page(
        &mut self,
        body: Result<&[u8], ReadError>,
        settings: &Settings,
        now: Instant,
    ) {
        self.is_page_in_flight = false;
        match body.and_then(feed::parse_page) {
            Ok(page) => {
                let ResendFilter {
                    min_ended_at,
                    max_ended_at,
                    should_replace,
                    ..
                } = self.filter;
                for EndedTurn {
                    turn_name: name, ..
                } in page
                    .ended_turns
                    .into_iter()
                    .filter(|turn| (min_ended_at..=max_ended_at).contains(&turn.ended_at.0))
                {
                    self.turn_queue.push(Resend {
                        session: name.session_id,
                        turn: name.turn_id,
                        replace: should_replace,
                        is_import: true,
                        ..Resend::default()
                    });
                    self.progress.matched += 1;
                }
                self.progress.scanned += page.row_count as u64;
                self.progress.is_listed = !page.has_more;
                self.cursor = page.has_more.then_some(page.cursor);
                self.page_backoff.reset_failures();
            }
            Err(error)
                if error.is_transient()
                    && self.page_backoff.failure_count() + 1 < MAX_PAGE_FAILURES =>
            {
                self.page_backoff.record_failure(RETRY_DELAYS, now);
            }
            Err(error) => {
                self.progress.error = Some(error.describe_error(settings));
                self.cursor = None;
                self.turn_queue = RetryQueue::new(RETRY_POLICY);
            }
        }
        self.finish_if_drained();
    }

    /// A retry starts only while no other turn is in flight, so that it leaves a slot free.
    pub fn poll_turn(&mut self, now: Instant) -> Option<Attempt<Resend>> {
        if self.in_flight_count >= MAX_RESENDS_IN_FLIGHT {
            return None;
        }
        let attempt = self.turn_queue.pop(self.in_flight_count == 0, now)?;
        self.in_flight_count += 1;
        Some(attempt)
    }

    pub fn handle_outcome(
        &mut self,
        attempt: Attempt<Resend>,
        outcome: &ResendOutcome,
        settings: &Settings,
        now: Instant,
    ) {
        self.in_flight_count -= 1;
        let http_status = outcome.get_http_status(true);
        if http_status < 500 {
            self.turn_queue.record_success();
        }
        match http_status {
            200 => self.progress.sent += 1,
            409 => self.progress.skipped += 1,
            _ => {
                let error = outcome.describe_error(settings);
                let is_final = http_status < 500 || self.has_listing_failed();
                let failed_count = if is_final {
                    1
                } else {
                    self.turn_queue.record_failure(attempt, &error, now).len()
                };
                if failed_count > 0 {
                    self.progress.failed += failed_count as u64;
                    self.progress.error = Some(error);
                }
            }
        }
        self.finish_if_drained();
    }

    fn has_listing_failed(&self) -> bool {
        self.cursor.is_none() && !self.progress.is_listed
    }

    fn finish_if_drained(&mut self) {
        if self.cursor.is_some() || self.turn_queue.len() + self.in_flight_count > 0 {
            return;
        }
        let ResendProgress {
            state,
            sent: sent_count,
            skipped: skipped_count,
            failed: failed_count,
            error,
            ..
        } = &mut self.progress;
        let count_summary =
            format!("{sent_count} turns sent, {skipped_count} skipped and {failed_count} failed");
        if let Some(error) = error {
            *state = ResendState::Failed;
            log::error!("wholetrace: a re-send has failed, with {count_summary}: {error}");
        } else {
            *state = ResendState::Done;
            log::info!("wholetrace: a re-send has ended, with {count_summary}");
        }
    }
}
