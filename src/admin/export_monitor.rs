//! Detects a Runtime that does not export here, or that exports no content.

use super::status::TurnContentCounts;
use crate::config::Duration;
use crate::otlp::batch::BatchView;
use crate::otlp::span::Role;
use crate::redaction::has_content;
use crate::time::{Instant, Interval, MINUTE, Millis};

const MISSING_EXPORT_TIMEOUT: Millis = 2 * MINUTE;
/// The minimum of unmatched requests once a turn has been exported. Fewer may be commands that
/// start no turn.
const MIN_REQUEST_COUNT: usize = 3;
const WARNING_INTERVAL: Millis = 15 * MINUTE;

#[derive(Default)]
pub struct ExportMonitor {
    last_export_at: Option<Instant>,
    has_seen_turn: bool,
    /// The count of traced requests since the last span of a turn, and the arrival time of the
    /// first.
    unmatched_requests: Option<(usize, Instant)>,
    warning_timer: Interval,
    pub content_counts: TurnContentCounts,
}

impl ExportMonitor {
    pub fn observe_batch(&mut self, batch: BatchView<'_>, now: Instant) {
        for (.., span) in batch
            .iter_spans()
            .filter(|(_, _, key, _)| key.role == Role::TurnRoot)
        {
            if has_content(span) {
                self.content_counts.turns_with_content += 1;
            } else {
                self.content_counts.turns_without_content += 1;
            }
        }
        for key in batch.iter_keys() {
            if key.turn.is_some() {
                *self = Self {
                    last_export_at: Some(now),
                    has_seen_turn: true,
                    content_counts: self.content_counts,
                    ..Self::default()
                };
                return;
            }
            if key.role == Role::Edge {
                self.unmatched_requests.get_or_insert((0, now)).0 += 1;
            } else {
                self.last_export_at = Some(now);
            }
        }
    }

    pub fn last_export_at(&self) -> Option<Instant> {
        self.last_export_at
    }

    /// The arrival time of the first unmatched request, once it is older than
    /// `MISSING_EXPORT_TIMEOUT`.
    pub fn get_outage_start(&self, now: Instant) -> Option<Instant> {
        let (request_count, first_request_at) = self.unmatched_requests?;
        (now >= first_request_at + MISSING_EXPORT_TIMEOUT
            && (!self.has_seen_turn || request_count >= MIN_REQUEST_COUNT))
            .then_some(first_request_at)
    }

    pub fn warn_if_exports_missing(&mut self, now: Instant) {
        if self.get_outage_start(now).is_some()
            && self.warning_timer.poll_tick(WARNING_INTERVAL, now)
        {
            log::warn!(
                "wholetrace: requests have started turns, but no export of a turn has come for at \
                 least {}. Check that the Runtime's OTEL_EXPORTER_OTLP_TRACES_ENDPOINT is this \
                 proxy's /v1/traces",
                Duration(MISSING_EXPORT_TIMEOUT)
            );
        }
    }
}
