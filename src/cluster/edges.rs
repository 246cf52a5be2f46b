//! Forwards batches of edge spans. No exporter retries these, so they are retried here.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::rc::Rc;

use super::calls::RouteCache;
use super::relay::{Relay, RelayProgress};
use crate::config::Settings;
use crate::http::{Call, Response};
use crate::metrics::MetricBuffer;
use crate::otlp::batch::Batch;
use crate::redaction::{RulesFingerprint, redact_batch};
use crate::time::{Backoff, Instant, Millis, SECOND, Timestamp};

const MAX_BATCHES: usize = 16;
const MAX_RETRIES: u32 = 4;
/// With jitter, the delays before all retries total 10 to 20 s.
const RETRY_DELAYS: RangeInclusive<Millis> = 2 * SECOND..=7 * SECOND;

/// A batch whose last retry failed.
pub struct DroppedBatch {
    pub span_count: u64,
    pub error_message: String,
}

#[derive(Clone, Copy)]
struct RetryState {
    /// The time of the batch's first span.
    first_span_at: Instant,
    backoff: Backoff,
}

/// Queued and in-flight batches. The node passes a batch's relay id with each response.
#[derive(Default)]
pub struct EdgeRelays {
    in_flight_relays: BTreeMap<u64, (Relay, RetryState)>,
    queued_batches: Vec<(Batch, RetryState)>,
    last_relay_id: u64,
}

impl EdgeRelays {
    pub fn has_capacity(&self) -> bool {
        self.in_flight_relays.len() + self.queued_batches.len() < MAX_BATCHES
    }

    pub fn find_oldest_span_time(&self) -> Option<Instant> {
        self.in_flight_relays
            .values()
            .map(|(_, retry_state)| retry_state.first_span_at)
            .chain(
                self.queued_batches
                    .iter()
                    .map(|(_, retry_state)| retry_state.first_span_at),
            )
            .min()
    }

    pub fn add_batch(&mut self, batch: Batch, first_span_at: Instant) {
        self.queued_batches.push((
            batch,
            RetryState {
                first_span_at,
                backoff: Backoff::default(),
            },
        ));
    }

    /// Redacts each queued batch again if its rules fingerprint differs from that of `settings`.
    pub fn redact_stale_batches(&mut self, settings: &Settings, metrics: &mut MetricBuffer) {
        for (batch, _) in &mut self.queued_batches {
            if !batch
                .as_view()
                .is_redacted_under(RulesFingerprint::from_settings(settings).0)
            {
                *batch = redact_batch(std::mem::take(batch), settings, metrics);
            }
        }
    }

    pub fn take_retries(&mut self) -> Vec<Batch> {
        self.queued_batches
            .drain(..)
            .map(|(batch, _)| batch)
            .collect()
    }

    /// Starts the attempts that are due at `now`. Returns their calls, each with its relay id.
    pub fn poll_calls(
        &mut self,
        settings: &Rc<Settings>,
        route_cache: &RouteCache,
        now: Instant,
    ) -> Vec<(u64, Call)> {
        let mut due_calls = Vec::new();
        for (batch, retry_state) in self
            .queued_batches
            .extract_if(.., |(_, retry_state)| retry_state.backoff.is_ready(now))
        {
            let (relay, calls) =
                Relay::start_forwarding(settings.clone(), batch, route_cache, Timestamp::ZERO);
            self.last_relay_id += 1;
            self.in_flight_relays
                .insert(self.last_relay_id, (relay, retry_state));
            due_calls.extend(calls.into_iter().map(|call| (self.last_relay_id, call)));
        }
        due_calls
    }

    /// Schedules a retry if the attempt failed. Returns an error once `MAX_RETRIES` retries have
    /// failed.
    pub fn on_response(
        &mut self,
        relay_id: u64,
        response: &Response,
        route_cache: &mut RouteCache,
        now: Instant,
    ) -> Result<(), DroppedBatch> {
        let Some((mut relay, mut retry_state)) = self.in_flight_relays.remove(&relay_id) else {
            return Ok(());
        };
        match relay.on_response(response, route_cache) {
            // Edge spans have no turn key, so there is no routing round and no further call.
            RelayProgress::Continue(_) => {
                _ = self.in_flight_relays.insert(relay_id, (relay, retry_state))
            }
            RelayProgress::Done => {}
            RelayProgress::Failed { .. } if retry_state.backoff.failure_count() < MAX_RETRIES => {
                retry_state.backoff.record_failure(RETRY_DELAYS, now);
                self.queued_batches.push((relay.batch, retry_state));
            }
            RelayProgress::Failed { message, .. } => {
                return Err(DroppedBatch {
                    span_count: relay.span_count(),
                    error_message: message,
                });
            }
        }
        Ok(())
    }
}
