//! Decides whether failures belong to their traces or to the ingest, and paces the requests in the
//! second case.
//!
//! No status code shows that: a firewall answers 403 to one trace, and a wrong key gets 403 for
//! all. So a failed push that no success follows within `PROBE_DELAY` causes a health probe, which
//! is a request with no span.
//!
//! The circuit is open while the last probe failed, or while `FAILURE_THRESHOLD` consecutive traces
//! did. An open circuit alternates one push with one probe. The push is needed because an ingest
//! may treat empty requests differently.

use std::ops::RangeInclusive;

use crate::time::{Backoff, Instant, Millis, SECOND};

pub const FAILURE_THRESHOLD: u32 = 3;
pub const BACKOFF_DELAYS: RangeInclusive<Millis> = SECOND / 2..=10 * SECOND;
const PROBE_DELAY: Millis = SECOND;

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum ProbeState {
    #[default]
    Idle,
    Scheduled(Instant),
    InFlight,
}

/// The default is closed.
#[derive(Default)]
pub struct CircuitBreaker {
    /// Failed first attempts since the last success or failed probe. A failed retry is no new
    /// evidence.
    failure_count: u32,
    /// Advanced only by failed probes.
    backoff: Backoff,
    probe_state: ProbeState,
}

impl CircuitBreaker {
    pub fn is_open(&self) -> bool {
        self.is_outage() || self.failure_count >= FAILURE_THRESHOLD
    }

    /// Whether the last probe failed.
    pub fn is_outage(&self) -> bool {
        self.backoff.failure_count() > 0
    }

    pub fn retry_at(&self) -> Instant {
        self.backoff.retry_at()
    }

    pub fn allows_push(&self, now: Instant) -> bool {
        !self.is_open() || self.probe_state == ProbeState::Idle && self.backoff.is_ready(now)
    }

    /// Returns the number of consecutive failures.
    pub fn record_first_attempt_failure(&mut self) -> u32 {
        self.failure_count += 1;
        self.failure_count
    }

    /// Call it when a push fails, or starts while the circuit is open. `retry_after` also delays a
    /// scheduled probe.
    pub fn schedule_probe(&mut self, retry_after: Millis, now: Instant) {
        if self.probe_state == ProbeState::Idle || retry_after > 0 {
            self.probe_state =
                ProbeState::Scheduled(self.retry_at().max(now + retry_after) + PROBE_DELAY);
        }
    }

    pub fn cancel_probe(&mut self) {
        self.probe_state = ProbeState::Idle;
    }

    pub fn poll_timeout(&self) -> Option<Instant> {
        match self.probe_state {
            ProbeState::Scheduled(due_at) => Some(due_at),
            ProbeState::Idle | ProbeState::InFlight => None,
        }
    }

    /// Returns whether to send a probe now.
    pub fn poll_probe(&mut self, now: Instant) -> bool {
        let is_due = self.poll_timeout().is_some_and(|due_at| due_at <= now);
        if is_due {
            self.probe_state = ProbeState::InFlight;
        }
        is_due
    }

    /// False once the response to a push has superseded the probe in flight.
    pub fn is_probe_in_flight(&self) -> bool {
        self.probe_state == ProbeState::InFlight
    }

    pub fn record_probe_success(&mut self) {
        *self = Self {
            failure_count: self.failure_count,
            ..Self::default()
        };
    }

    /// The outage explains the failures so far, so the first successful probe closes the circuit.
    pub fn record_probe_failure(&mut self, retry_after: Millis, now: Instant) {
        *self = Self {
            backoff: self.backoff,
            ..Self::default()
        };
        self.backoff.record_failure(BACKOFF_DELAYS, now);
        self.backoff.delay_retry_until(now + retry_after);
    }
}
