//! The health of an upstream: the ingest, the journal's store, the Runtime or a peer.

use crate::time::{Instant, LogThrottle, MINUTE, Millis, SECOND};

/// A lasting error is logged again at this interval.
const LOG_REPEAT_INTERVAL: Millis = 5 * MINUTE;

#[derive(Default)]
pub struct UpstreamHealth {
    /// The first failure since the last success.
    failing_since: Option<Instant>,
    last_error: Option<(Instant, String)>,
    /// The last error that was logged since the last success.
    logged_error: Option<(Instant, String)>,
    log_throttle: LogThrottle,
}

impl UpstreamHealth {
    pub fn failing_since(&self) -> Option<Instant> {
        self.failing_since
    }

    /// It outlives a success.
    pub fn last_error(&self) -> Option<&str> {
        self.last_error.as_ref().map(|(_, error)| error.as_str())
    }

    pub fn last_error_at(&self) -> Option<Instant> {
        self.last_error.as_ref().map(|(failed_at, _)| *failed_at)
    }

    pub fn compute_last_error_age_seconds(&self, now: Instant) -> Option<u64> {
        self.last_error_at()
            .map(|failed_at| now.duration_since(failed_at) / SECOND)
    }

    /// For an error that does not show the upstream to be failing.
    pub fn record_error(&mut self, error: String, now: Instant) {
        self.last_error = Some((now, error));
    }

    /// `failed_at` is when the failure began, such as the start of a call that timed out.
    pub fn record_failure(&mut self, error: String, failed_at: Instant, now: Instant) {
        self.failing_since.get_or_insert(failed_at);
        self.record_error(error, now);
    }

    /// Returns whether a failure was logged, so that the caller should log the recovery.
    pub fn record_success(&mut self) -> bool {
        self.failing_since = None;
        self.logged_error.take().is_some()
    }

    /// The last error, if it should be logged now: it is new, or was last logged
    /// `LOG_REPEAT_INTERVAL` ago.
    pub fn poll_error_to_log(&mut self, now: Instant) -> Option<&str> {
        let (_, error) = self.last_error.as_ref()?;
        let is_repeat = |(logged_at, logged_error): &(Instant, String)| {
            logged_error == error && now < *logged_at + LOG_REPEAT_INTERVAL
        };
        if self.logged_error.as_ref().is_some_and(is_repeat)
            || !self.log_throttle.try_acquire_token(now)
        {
            return None;
        }
        self.logged_error = Some((now, error.clone()));
        Some(error)
    }
}
