//! Time as the core sees it: values that the caller passes in.
//!
//! Timers use [`Instant`], which never steps. [`Timestamp`] is only for times that another process
//! wrote or will read.

use std::ops::{Add, Sub};

/// A duration in milliseconds.
pub type Millis = u64;

pub const SECOND: Millis = 1000;
pub const MINUTE: Millis = 60 * SECOND;
pub const DAY: Millis = 24 * 60 * MINUTE;
pub const NANOS_PER_MILLI: u64 = 1_000_000;

macro_rules! time_type {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
        pub struct $name(pub u64);

        impl $name {
            pub const ZERO: Self = Self(0);
            pub const MAX: Self = Self(u64::MAX);

            /// Zero if `earlier` is later.
            pub fn duration_since(self, earlier: Self) -> Millis {
                self.0.saturating_sub(earlier.0)
            }
        }

        impl Add<Millis> for $name {
            type Output = Self;

            fn add(self, duration: Millis) -> Self {
                Self(self.0.saturating_add(duration))
            }
        }

        impl Sub<Millis> for $name {
            type Output = Self;

            fn sub(self, duration: Millis) -> Self {
                Self(self.0.saturating_sub(duration))
            }
        }
    };
}

time_type! {
    /// Milliseconds on the monotonic clock of this process, which starts at the wall clock's value.
    Instant
}

time_type! {
    /// Milliseconds since the Unix epoch, on a wall clock.
    Timestamp
}

/// Converts between the two clocks. `ZERO` and `MAX` stand for "always" and "never", so they
/// convert to themselves.
#[derive(Clone, Copy, Debug, Default)]
pub struct Clock {
    /// The sum of the wall clock's steps since this process started.
    offset_millis: i64,
}

impl Clock {
    /// From simultaneous readings of the two clocks.
    pub fn new(instant: Instant, timestamp: Timestamp) -> Self {
        Self {
            offset_millis: timestamp.0.wrapping_sub(instant.0).cast_signed(),
        }
    }

    pub fn to_timestamp(self, instant: Instant) -> Timestamp {
        Timestamp(shift_time(instant.0, self.offset_millis))
    }

    pub fn to_instant(self, timestamp: Timestamp) -> Instant {
        Instant(shift_time(timestamp.0, self.offset_millis.saturating_neg()))
    }
}

fn shift_time(time: u64, offset_millis: i64) -> u64 {
    match time {
        0 | u64::MAX => time,
        _ => time.saturating_add_signed(offset_millis),
    }
}

/// The earliest of some optional deadlines, for a `poll_timeout`.
pub fn find_earliest_deadline<const N: usize>(deadlines: [Option<Instant>; N]) -> Option<Instant> {
    deadlines.into_iter().flatten().min()
}

/// Exponential backoff with jitter. The default has no failure, and is ready.
#[derive(Clone, Copy, Debug, Default)]
pub struct Backoff {
    failure_count: u32,
    retry_at: Instant,
}

impl Backoff {
    pub fn failure_count(&self) -> u32 {
        self.failure_count
    }

    pub fn retry_at(&self) -> Instant {
        self.retry_at
    }

    pub fn is_ready(&self, now: Instant) -> bool {
        now >= self.retry_at
    }

    /// Delays the next attempt by the start of `delay_range`, doubled for each earlier failure up
    /// to its end, less up to half in jitter. A failure before `retry_at` is of a concurrent call,
    /// and does not count.
    pub fn record_failure(&mut self, delay_range: std::ops::RangeInclusive<Millis>, now: Instant) {
        if self.is_ready(now) {
            let delay = (delay_range.start() << self.failure_count.min(20)).min(*delay_range.end());
            self.retry_at = now + fastrand::Rng::with_seed(now.0).u64(delay / 2..=delay);
            self.failure_count = self.failure_count.saturating_add(1);
        }
    }

    /// For `Retry-After`, or for the interval of a periodic call.
    pub fn delay_retry_until(&mut self, retry_at: Instant) {
        self.retry_at = self.retry_at.max(retry_at);
    }

    pub fn reset_failures(&mut self) {
        *self = Self::default();
    }
}

/// The timer of a periodic task. The default is due at once.
#[derive(Default)]
pub struct Interval {
    due_at: Instant,
}

impl Interval {
    /// Returns whether the task is due. If so, it is next due after `period`.
    pub fn poll_tick(&mut self, period: Millis, now: Instant) -> bool {
        let is_due = now >= self.due_at;
        if is_due {
            self.due_at = now + period;
        }
        is_due
    }
}

/// A token bucket for one kind of log line: a burst of `BURST_SIZE` lines, then one in each
/// `REFILL_INTERVAL`.
#[derive(Default)]
pub struct LogThrottle {
    next_token_at: Instant,
}

impl LogThrottle {
    const REFILL_INTERVAL: Millis = 10 * SECOND;
    const BURST_SIZE: Millis = 5;

    pub fn try_acquire_token(&mut self, now: Instant) -> bool {
        let has_token = self.next_token_at < now + Self::BURST_SIZE * Self::REFILL_INTERVAL;
        if has_token {
            self.next_token_at = self.next_token_at.max(now) + Self::REFILL_INTERVAL;
        }
        has_token
    }
}

/// `None` for a time before 1970.
pub fn parse_rfc3339(text: &str) -> Option<Timestamp> {
    chrono::DateTime::parse_from_rfc3339(text)
        .ok()?
        .timestamp_millis()
        .try_into()
        .ok()
        .map(Timestamp)
}
