//! The limit on requests in flight. It adapts to the ingest, as TCP's congestion window does.

use super::circuit_breaker::FAILURE_THRESHOLD;

const INITIAL_LIMIT: f32 = 32.0;
/// Half of Envoy's default circuit breaker. Istio sets none, so the cap has to be here.
const MAX_LIMIT: f32 = 512.0;
/// Each 429 takes one increment back, so a rate limit refuses at most about one request in this
/// many.
const MIN_SUCCESSES_PER_INCREMENT: f32 = 12.0;

pub struct ConcurrencyLimit {
    limit: f32,
    /// Below this, `limit` doubles in each round trip. Above it, `limit` grows by at most one.
    slow_start_threshold: f32,
}

impl Default for ConcurrencyLimit {
    fn default() -> Self {
        Self {
            limit: INITIAL_LIMIT,
            slow_start_threshold: MAX_LIMIT,
        }
    }
}

impl ConcurrencyLimit {
    pub fn limit(&self) -> usize {
        self.limit as usize
    }

    /// For a first attempt. The limit grows only while `peak_requests_in_flight` is at least half
    /// of it.
    pub fn record_success(&mut self, peak_requests_in_flight: usize) {
        if 2 * peak_requests_in_flight >= self.limit() {
            let increment = if self.limit < self.slow_start_threshold {
                1.0
            } else {
                1.0 / self.limit.max(MIN_SUCCESSES_PER_INCREMENT)
            };
            self.limit = MAX_LIMIT.min(self.limit + increment);
        }
    }

    /// For a 429 to a first attempt. A single one may be specific to its trace, so only a series
    /// halves the limit, once.
    pub fn record_throttling(&mut self, consecutive_failure_count: u32) {
        let reduced_limit = match consecutive_failure_count {
            ..FAILURE_THRESHOLD => self.limit - 1.0,
            FAILURE_THRESHOLD => self.limit / 2.0,
            _ => return,
        };
        self.limit = reduced_limit.max(1.0);
        self.slow_start_threshold = self.limit;
    }

    /// The ingest's capacity after an outage is unknown.
    pub fn record_outage(&mut self) {
        self.limit = self.limit.min(INITIAL_LIMIT);
    }
}
