//! The feed's cursor: checks that the Runtime has the feed, and then requests one page after
//! another.

use std::ops::RangeInclusive;

use serde::Serialize;

use super::client::{self, ReadError, ReadTarget};
use super::context::BackfillContext;
use super::feed::{self, FeedPage};
use crate::health::UpstreamHealth;
use crate::record::FeedPosition;
use crate::time::{Backoff, Instant, MINUTE, Millis, SECOND};

const POLL_INTERVAL: Millis = 5 * SECOND;
const RETRY_DELAYS: RangeInclusive<Millis> = SECOND..=30 * SECOND;
/// A Runtime that has no feed may be upgraded.
const FEATURE_CHECK_INTERVAL: Millis = 5 * MINUTE;
/// The longest expected time from the start of the process to the assembler's first step.
const MAX_STARTUP_DELAY: Millis = 30 * SECOND;
/// Rows are in commit order, which differs from the order of their times by less than this.
const MAX_ROW_SKEW: Millis = MINUTE;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum FeedHealth {
    #[default]
    Starting,
    Following,
    CatchingUp,
    Failing,
    Unavailable,
}

pub enum FeedEvent {
    Page(FeedPage),
    /// The pages after the saved position will be read again, or never.
    CursorReset,
}

#[derive(Default)]
pub struct FeedPager {
    health: FeedHealth,
    upstream_health: UpstreamHealth,
    /// Whether `/health` has listed the feed since the last failure.
    has_feed: bool,
    /// After the last page that was read, which may be far past the saved position. `None` until
    /// following starts.
    cursor: Option<String>,
    is_in_flight: bool,
    backoff: Backoff,
    caught_up_at: Instant,
    /// `FeedPosition::since` for a new position.
    initial_since: Option<Instant>,
}

impl FeedPager {
    pub fn health(&self) -> FeedHealth {
        self.health
    }

    pub fn last_error(&self) -> Option<&str> {
        self.upstream_health.last_error()
    }

    /// When the end of the feed was last seen, unless that was at the last poll.
    pub fn get_lag_start(&self) -> Option<Instant> {
        matches!(self.health, FeedHealth::CatchingUp | FeedHealth::Failing)
            .then_some(self.caught_up_at)
    }

    /// Starts at the saved position. A new one starts at the present, so that a first start imports
    /// no history.
    pub fn ensure_started(
        &mut self,
        feed_position: &mut Option<FeedPosition>,
        started_at: Instant,
        context: &BackfillContext<'_>,
    ) {
        let start_time = *self
            .initial_since
            .get_or_insert(started_at.max(context.now - MAX_STARTUP_DELAY));
        if self.health == FeedHealth::Unavailable {
            self.initial_since = Some(context.now);
        } else if self.cursor.is_none() {
            let feed_position = feed_position.get_or_insert(FeedPosition {
                tracked_since: context.to_timestamp(start_time).0,
                push_history_start: context.to_timestamp(started_at).0,
                ..FeedPosition::default()
            });
            self.cursor = Some(feed_position.cursor.clone());
            self.caught_up_at =
                context.to_instant(feed_position.tracked_since.max(feed_position.changed_at));
        }
    }

    /// Call it while following is off, and when the saved position is replaced.
    pub fn reset_paging(&mut self) {
        *self = Self {
            is_in_flight: self.is_in_flight,
            ..Self::default()
        };
    }

    pub fn poll_read(&mut self, now: Instant) -> Option<ReadTarget> {
        if self.is_in_flight || !self.backoff.is_ready(now) {
            return None;
        }
        let read_target = match self.has_feed {
            true => ReadTarget::Feed {
                cursor: self.cursor.clone()?,
                session_id: None,
            },
            false => ReadTarget::Health,
        };
        self.is_in_flight = true;
        Some(read_target)
    }

    pub fn handle_response(
        &mut self,
        body: Result<&[u8], ReadError>,
        feed_position: &mut Option<FeedPosition>,
        context: &BackfillContext<'_>,
    ) -> Option<FeedEvent> {
        self.is_in_flight = false;
        let result = match self.has_feed {
            true => body
                .and_then(feed::parse_page)
                .map(|page| Some(self.handle_page(page, context))),
            false => body.and_then(|body| self.handle_health(body, feed_position, context.now)),
        };
        result.unwrap_or_else(|error| self.handle_error(error, feed_position, context))
    }

    fn handle_health(
        &mut self,
        body: &[u8],
        feed_position: &mut Option<FeedPosition>,
        now: Instant,
    ) -> Result<Option<FeedEvent>, ReadError> {
        self.has_feed = client::has_feed(body).ok_or(ReadError::InvalidResponse)?;
        if self.has_feed {
            if self.cursor.is_none() {
                self.health = FeedHealth::Starting;
            }
            return Ok(None);
        }
        let error = "this Runtime has no feed of turns";
        if std::mem::replace(&mut self.health, FeedHealth::Unavailable) != FeedHealth::Unavailable {
            log::warn!(
                "wholetrace: {error}, so a turn that is never exported will not be detected"
            );
        }
        self.upstream_health.record_error(error.into(), now);
        self.schedule_poll(now + FEATURE_CHECK_INTERVAL);
        // A later start from this position would recover every turn since.
        self.cursor = None;
        *feed_position = None;
        Ok(Some(FeedEvent::CursorReset))
    }

    fn handle_page(&mut self, page: FeedPage, context: &BackfillContext<'_>) -> FeedEvent {
        self.upstream_health.record_success();
        self.cursor = Some(page.cursor.clone());
        if page.has_more {
            self.health = FeedHealth::CatchingUp;
            self.caught_up_at = self
                .caught_up_at
                .max(context.to_instant(page.changed_at.0).min(context.now));
            self.schedule_poll(context.now);
        } else {
            self.health = FeedHealth::Following;
            self.caught_up_at = context.now;
            self.schedule_poll(context.now + POLL_INTERVAL);
        }
        FeedEvent::Page(page)
    }

    fn schedule_poll(&mut self, poll_at: Instant) {
        self.backoff.reset_failures();
        self.backoff.delay_retry_until(poll_at);
    }

    fn handle_error(
        &mut self,
        error: ReadError,
        feed_position: &mut Option<FeedPosition>,
        context: &BackfillContext<'_>,
    ) -> Option<FeedEvent> {
        if error == ReadError::CursorRejected
            && let Some(cursor) = self.cursor.as_mut().filter(|cursor| !cursor.is_empty())
            && let Some(feed_position) = feed_position
        {
            cursor.clear();
            rewind_position(feed_position);
            return Some(FeedEvent::CursorReset);
        }
        self.backoff.record_failure(RETRY_DELAYS, context.now);
        // A Runtime that was replaced by one with no feed returns 404, as a closed tenant does.
        self.has_feed = false;
        if self.health != FeedHealth::Unavailable && self.backoff.failure_count() > 1 {
            self.health = FeedHealth::Failing;
            self.upstream_health.record_failure(
                error.describe_error(context.settings()),
                context.now,
                context.now,
            );
            if let Some(error) = self.upstream_health.poll_error_to_log(context.now) {
                log::warn!(
                    "wholetrace: the feed of turns cannot be read, and will be resumed at its \
                     cursor: {error}"
                );
            }
        }
        None
    }
}

/// A cursor cannot be derived from a time, so the feed is read from its start, and `since` skips
/// the resolved turns.
fn rewind_position(feed_position: &mut FeedPosition) {
    log::warn!(
        "wholetrace: the Runtime refused the feed's cursor, as it does after a change of tenant \
         or database. The feed is read again from its start, and delivered turns are skipped"
    );
    feed_position.tracked_since = feed_position
        .tracked_since
        .max(feed_position.changed_at.saturating_sub(MAX_ROW_SKEW));
    feed_position.cursor.clear();
}
