//! One machine's object store, which outlives its processes, and the state of the journal in it.

use std::collections::BTreeSet;

use super::history::{Interval, JournalState};
use crate::bucket::Bucket;

pub const DISK_FULL: u32 = 507;
/// A journal is `failing` once its calls have failed for this long.
pub const FAILING_THRESHOLD: u64 = 1000;
/// After an outage, the assembler rewrites its state and records the recovery within this time.
const CATCH_UP_TIME: u64 = 3000;

/// Consecutive failed calls.
struct FailureRun {
    started_at: u64,
    /// When a segment was next read or written.
    ended_at: Option<u64>,
    /// Whether every failure was `DISK_FULL`, which leaves deletes working.
    is_disk_full: bool,
}

#[derive(Default)]
pub struct Disk {
    pub bucket: Bucket,
    /// Until then every call gets `outage_status`, or every write if that is `DISK_FULL`.
    pub outage_until: u64,
    pub outage_status: u32,
    /// Segments that are torn, corrupt or missing, and that a load would still read.
    pub damaged_segments: BTreeSet<String>,
    pub last_segment_at: u64,
    pub feed_read_at: Option<u64>,
    /// A segment has been written since the first page of the feed was read.
    pub has_saved_cursor: bool,
    failure_runs: Vec<FailureRun>,
}

impl FailureRun {
    /// The interval in which the journal was `failing`, if the run was long enough for that by
    /// `now`.
    fn get_outage(&self, now: u64) -> Option<Interval> {
        let ended_at = self.ended_at.unwrap_or(now);
        (ended_at >= self.started_at + FAILING_THRESHOLD)
            .then_some(self.started_at..=ended_at + CATCH_UP_TIME)
    }
}

impl Disk {
    /// A call that was sent at `sent_at` has just been answered with the failure `status`.
    pub fn record_failure(&mut self, sent_at: u64, status: u32, now: u64) {
        let is_catching_up = self.is_failing_since(sent_at, now);
        match self
            .failure_runs
            .last_mut()
            .filter(|failure_run| failure_run.ended_at.is_none() || is_catching_up)
        {
            Some(failure_run) => {
                failure_run.ended_at = None;
                failure_run.is_disk_full &= status == DISK_FULL;
            }
            None => {
                let is_disk_full = status == DISK_FULL;
                self.failure_runs.push(FailureRun {
                    started_at: sent_at,
                    ended_at: None,
                    is_disk_full,
                });
            }
        }
    }

    pub fn record_success(&mut self, now: u64) {
        if let Some(failure_run) = self.failure_runs.last_mut() {
            failure_run.ended_at.get_or_insert(now);
        }
    }

    pub fn iter_outages(&self, now: u64) -> impl Iterator<Item = Interval> {
        self.failure_runs
            .iter()
            .filter_map(move |failure_run| failure_run.get_outage(now))
    }

    /// Whether the journal was `failing` at any time from `start_time` to `now`.
    pub fn is_failing_since(&self, start_time: u64, now: u64) -> bool {
        self.iter_outages(now)
            .any(|outage| *outage.end() >= start_time)
    }

    pub fn get_journal_state(&self, now: u64) -> JournalState {
        match self
            .failure_runs
            .last()
            .filter(|_| self.is_failing_since(now, now))
        {
            Some(failure_run) => JournalState::Lagging {
                failure_start_time: failure_run.started_at,
                is_marked: failure_run.is_disk_full,
            },
            None if self.damaged_segments.is_empty() => JournalState::UpToDate,
            None => JournalState::Damaged,
        }
    }
}
