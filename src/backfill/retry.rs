//! A queue of reads in which each failed read backs off alone.
//!
//! A first attempt is never delayed, and a read with fewer failures goes before one with more.
//! Retries also share a backoff that any success resets, so that their total rate is low during an
//! outage.

use std::collections::{BTreeMap, VecDeque};
use std::ops::RangeInclusive;

use crate::health::UpstreamHealth;
use crate::time::{Backoff, Instant, Millis, SECOND};

const SHARED_BACKOFF_DELAYS: RangeInclusive<Millis> = SECOND / 4..=8 * SECOND;
/// Failures for this long, with no success, are an outage.
const OUTAGE_THRESHOLD: Millis = 15 * SECOND;

pub struct RetryPolicy {
    pub max_attempts: u32,
    pub backoff_delays: RangeInclusive<Millis>,
    /// During an outage, a read is abandoned this long after its first failure.
    pub outage_timeout: Millis,
}

pub struct Attempt<T> {
    pub item: T,
    backoff: Backoff,
    /// `None` before the first failure.
    expires_at: Option<Instant>,
}

impl<T> Attempt<T> {
    pub fn is_retry(&self) -> bool {
        self.expires_at.is_some()
    }
}

pub struct RetryQueue<T> {
    policy: RetryPolicy,
    first_attempts: VecDeque<T>,
    /// By failure count, and then in order of failure.
    retries_by_failure_count: BTreeMap<u32, VecDeque<Attempt<T>>>,
    shared_backoff: Backoff,
    upstream_health: UpstreamHealth,
}

impl<T> RetryQueue<T> {
    pub fn new(policy: RetryPolicy) -> Self {
        Self {
            policy,
            first_attempts: VecDeque::new(),
            retries_by_failure_count: BTreeMap::new(),
            shared_backoff: Backoff::default(),
            upstream_health: UpstreamHealth::default(),
        }
    }

    pub fn first_attempt_count(&self) -> usize {
        self.first_attempts.len()
    }

    pub fn len(&self) -> usize {
        self.first_attempts.len()
            + self
                .retries_by_failure_count
                .values()
                .map(VecDeque::len)
                .sum::<usize>()
    }

    /// The last error, if every read has failed for `OUTAGE_THRESHOLD`.
    pub fn get_outage_error(&self, now: Instant) -> Option<&str> {
        let is_outage = self
            .upstream_health
            .failing_since()
            .is_some_and(|failing_since| now >= failing_since + OUTAGE_THRESHOLD);
        self.upstream_health.last_error().filter(|_| is_outage)
    }

    pub fn push(&mut self, item: T) {
        self.first_attempts.push_back(item);
    }

    pub fn pop(&mut self, can_retry: bool, now: Instant) -> Option<Attempt<T>> {
        if let Some(item) = self.first_attempts.pop_front() {
            return Some(Attempt {
                item,
                backoff: Backoff::default(),
                expires_at: None,
            });
        }
        if !can_retry || !self.shared_backoff.is_ready(now) {
            return None;
        }
        // Alternating between the two ends finds a readable turn behind a run of unreadable ones.
        let prefers_newest = self.shared_backoff.failure_count() % 2 == 1;
        self.retries_by_failure_count
            .values_mut()
            .find_map(|attempts| {
                attempts
                    .pop_back_if(|attempt| prefers_newest && attempt.backoff.is_ready(now))
                    .or_else(|| attempts.pop_front_if(|attempt| attempt.backoff.is_ready(now)))
            })
    }

    pub fn poll_timeout(&self) -> Option<Instant> {
        if !self.first_attempts.is_empty() {
            return Some(Instant::ZERO);
        }
        let retry_times = self
            .retries_by_failure_count
            .values()
            .filter_map(VecDeque::front)
            .map(|attempt| attempt.backoff.retry_at());
        Some(retry_times.min()?.max(self.shared_backoff.retry_at()))
    }

    pub fn record_success(&mut self) {
        self.shared_backoff.reset_failures();
        self.upstream_health.record_success();
    }

    /// Queues `attempt` again. Returns the items that are abandoned, which may include its own.
    pub fn record_failure(&mut self, mut attempt: Attempt<T>, error: &str, now: Instant) -> Vec<T> {
        self.shared_backoff
            .record_failure(SHARED_BACKOFF_DELAYS, now);
        self.upstream_health.record_failure(error.into(), now, now);
        // Retries are rate-limited during an outage, and so this scan is.
        let mut abandoned_items = match self.get_outage_error(now) {
            Some(_) if attempt.is_retry() => self.remove_expired_items(now),
            _ => Vec::new(),
        };
        attempt
            .backoff
            .record_failure(self.policy.backoff_delays.clone(), now);
        attempt
            .expires_at
            .get_or_insert(now + self.policy.outage_timeout);
        match attempt.backoff.failure_count() {
            failure_count if failure_count < self.policy.max_attempts => self
                .retries_by_failure_count
                .entry(failure_count)
                .or_default()
                .push_back(attempt),
            _ => abandoned_items.push(attempt.item),
        }
        abandoned_items
    }

    fn remove_expired_items(&mut self, now: Instant) -> Vec<T> {
        let take_expired_attempts = |attempts: &mut VecDeque<Attempt<T>>| {
            let (expired_attempts, remaining_attempts) = attempts
                .drain(..)
                .partition(|attempt| attempt.expires_at <= Some(now));
            *attempts = remaining_attempts;
            expired_attempts
        };
        self.retries_by_failure_count
            .values_mut()
            .flat_map(take_expired_attempts)
            .map(|attempt| attempt.item)
            .collect()
    }
}
