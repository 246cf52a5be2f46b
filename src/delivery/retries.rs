//! The backoff and the expiry of each trace whose last push failed.

use std::ops::{ControlFlow, RangeInclusive};

use super::circuit_breaker::BACKOFF_DELAYS;
use crate::time::{Backoff, DAY, Instant, MINUTE, Millis, SECOND};

const ISOLATED_BACKOFF_DELAYS: RangeInclusive<Millis> = SECOND / 2..=MINUTE;
const RETRY_TIMEOUT: Millis = DAY;
/// So that a few successes during a long outage do not expire the backlog.
const MIN_ISOLATED_FAILURES: u32 = 10;

/// A failure is isolated if the ingest accepted another push since the previous failure of the same
/// trace.
pub struct RetryState {
    backoff: Backoff,
    /// The exporter's `success_count` at the last failure.
    success_count: u64,
    isolated_failure_count: u32,
    /// `RETRY_TIMEOUT` after the first isolated failure.
    expires_at: Instant,
}

impl RetryState {
    pub fn new(success_count: u64) -> Self {
        Self {
            backoff: Backoff::default(),
            success_count,
            isolated_failure_count: 0,
            expires_at: Instant::MAX,
        }
    }

    pub fn retry_at(&self) -> Instant {
        self.backoff.retry_at()
    }

    /// Breaks if the trace has expired.
    pub fn record_failure(&mut self, success_count: u64, now: Instant) -> ControlFlow<()> {
        if std::mem::replace(&mut self.success_count, success_count) != success_count {
            self.isolated_failure_count += 1;
            self.expires_at = self.expires_at.min(now + RETRY_TIMEOUT);
            if self.isolated_failure_count >= MIN_ISOLATED_FAILURES && now >= self.expires_at {
                return ControlFlow::Break(());
            }
        }
        let backoff_delays = if self.isolated_failure_count == 0 {
            BACKOFF_DELAYS
        } else {
            ISOLATED_BACKOFF_DELAYS
        };
        self.backoff.record_failure(backoff_delays, now);
        ControlFlow::Continue(())
    }
}
