//! The side of a trace's owner: reports a turn's status, and reads an absent turn from the Runtime.

use std::collections::BTreeMap;

use super::client::ReadError;
use super::context::{BackfillCommand, BackfillContext};
use super::retry::{Attempt, RetryPolicy, RetryQueue};
use super::turn_status::{MissingCause, TurnStatus, TurnStatusRequest};
use crate::ids::{Shard, TraceId, TurnKey, TurnRoute};
use crate::metrics::Counter;
use crate::otlp::batch::Batch;
use crate::record::FeedPosition;
use crate::store::{TurnDeliveryStatus, TurnName};
use crate::time::{Backoff, Instant, Interval, LogThrottle, MINUTE, SECOND, Timestamp};

/// A turn beyond either limit is queued at a later request.
const MAX_FIRST_ATTEMPTS: usize = 2000;
const MAX_RECOVERIES: usize = 20_000;
/// The attempts take about an hour.
const RETRY_POLICY: RetryPolicy = RetryPolicy {
    max_attempts: 45,
    backoff_delays: SECOND..=2 * MINUTE,
    outage_timeout: 60 * MINUTE,
};

#[derive(Clone, Copy)]
enum RecoveryState {
    /// The next request queues a read, once `Recovery::backoff` is ready.
    Idle,
    /// Queued or in flight.
    Reading,
    Failed(MissingCause),
}

struct Recovery {
    status_request: TurnStatusRequest,
    requested_at: Instant,
    state: RecoveryState,
    /// Counts the successful reads, after which the turn may still be absent: its log may have no
    /// root.
    backoff: Backoff,
}

pub struct Recoveries {
    recoveries_by_turn: BTreeMap<TurnKey, Recovery>,
    pub(super) read_queue: RetryQueue<TurnKey>,
    prune_timer: Interval,
    log_throttle: LogThrottle,
}

impl Recoveries {
    pub fn new() -> Self {
        Self {
            recoveries_by_turn: BTreeMap::new(),
            read_queue: RetryQueue::new(RETRY_POLICY),
            prune_timer: Interval::default(),
            log_throttle: LogThrottle::default(),
        }
    }

    /// Starts or continues the recovery of an overdue turn that is absent.
    pub fn handle_request(
        &mut self,
        request: TurnStatusRequest,
        context: &BackfillContext<'_>,
    ) -> TurnStatus {
        let key = request.to_turn_key();
        let status = match context.store.get_turn_status(key) {
            TurnDeliveryStatus::Absent if can_still_arrive(&request, context) => {
                return TurnStatus::Waiting;
            }
            TurnDeliveryStatus::Absent => return self.recover_turn(key, request, context.now),
            TurnDeliveryStatus::ToRead => TurnStatus::Waiting,
            TurnDeliveryStatus::Held => TurnStatus::Held,
            TurnDeliveryStatus::Delivered => TurnStatus::Delivered,
            TurnDeliveryStatus::SampledOut => TurnStatus::SampledOut,
            TurnDeliveryStatus::Dropped => TurnStatus::Missing(MissingCause::Rejected),
        };
        self.recoveries_by_turn.remove(&key);
        status
    }

    fn recover_turn(
        &mut self,
        key: TurnKey,
        request: TurnStatusRequest,
        now: Instant,
    ) -> TurnStatus {
        if self.prune_timer.poll_tick(MINUTE, now) {
            self.recoveries_by_turn
                .retain(|_, recovery| now < recovery.requested_at + MINUTE);
        }
        let is_full = self.read_queue.first_attempt_count() >= MAX_FIRST_ATTEMPTS
            || self.recoveries_by_turn.len() >= MAX_RECOVERIES;
        let (mut state, backoff) = match self.recoveries_by_turn.remove(&key) {
            Some(recovery) => (recovery.state, recovery.backoff),
            None if is_full => return TurnStatus::Waiting,
            None => (RecoveryState::Idle, Backoff::default()),
        };
        match state {
            RecoveryState::Failed(missing_cause) => return TurnStatus::Missing(missing_cause),
            RecoveryState::Idle if backoff.failure_count() >= RETRY_POLICY.max_attempts => {
                return TurnStatus::Missing(MissingCause::ReadFailed);
            }
            RecoveryState::Idle if backoff.is_ready(now) => {
                self.read_queue.push(key);
                state = RecoveryState::Reading;
            }
            _ => {}
        }
        self.recoveries_by_turn.insert(
            key,
            Recovery {
                status_request: request,
                requested_at: now,
                state,
                backoff,
            },
        );
        TurnStatus::Recovering
    }

    /// The trace that a read has shown for `turn_key`. The store's own route is gone if the turn's
    /// shard has moved.
    pub fn get_trace_of_turn(&self, turn_key: TurnKey) -> Option<TraceId> {
        self.recoveries_by_turn
            .get(&turn_key)?
            .status_request
            .parse_trace_id()
    }

    /// The next turn to read. One whose export has arrived meanwhile is skipped.
    pub fn poll_read(
        &mut self,
        can_retry: bool,
        context: &BackfillContext<'_>,
    ) -> Option<(Attempt<TurnKey>, TurnName)> {
        loop {
            let attempt = self.read_queue.pop(can_retry, context.now)?;
            match self.recoveries_by_turn.get(&attempt.item) {
                Some(recovery)
                    if context.store.get_turn_status(attempt.item)
                        == TurnDeliveryStatus::Absent =>
                {
                    return Some((attempt, recovery.status_request.to_turn_name()));
                }
                _ => self.recoveries_by_turn.remove(&attempt.item),
            };
        }
    }

    pub fn handle_spans(
        &mut self,
        turn_key: TurnKey,
        spans: Batch,
        feed_position: Option<&FeedPosition>,
        context: &mut BackfillContext<'_>,
    ) {
        self.read_queue.record_success();
        let Some(Recovery {
            status_request: request,
            state,
            backoff,
            ..
        }) = self.recoveries_by_turn.get_mut(&turn_key)
        else {
            return;
        };
        *state = RecoveryState::Idle;
        backoff.record_failure(RETRY_POLICY.backoff_delays, context.now);
        let known_trace_id = request
            .parse_trace_id()
            .or_else(|| context.store.find_trace_of_turn(turn_key));
        let find_logged_trace_id = || {
            spans
                .as_view()
                .iter_keys()
                .find(|key| key.turn == Some(turn_key))
                .map(|key| key.trace)
        };
        let Some(trace_id) = known_trace_id.or_else(find_logged_trace_id) else {
            return;
        };
        let route = TurnRoute {
            turn: turn_key,
            trace: trace_id,
        };
        if context.is_clustered() && request.trace_id_bytes.is_empty() {
            // This read only finds the trace, whose owner gets the next request.
            request.trace_id_bytes = trace_id.0.into();
            context.commands.push(BackfillCommand::RouteTurn(route));
            return;
        }
        let shard_history_start = context
            .store
            .watermarks()
            .get_push_history_start(Shard::from_id(&trace_id.0));
        let push_history_start = match feed_position {
            Some(feed_position) if feed_position.gap_end_at == shard_history_start.0 => {
                Timestamp(feed_position.push_history_start)
            }
            _ => Timestamp::MAX,
        };
        context.commands.push(BackfillCommand::MergeRecovered {
            route,
            spans,
            push_history_start,
        });
    }

    pub fn handle_error(
        &mut self,
        attempt: Attempt<TurnKey>,
        error: ReadError,
        context: &mut BackfillContext<'_>,
    ) {
        let error_message = error.describe_error(context.settings());
        let (abandoned_turns, missing_cause) = match error {
            ReadError::InvalidId | ReadError::NotFound => {
                (vec![attempt.item], MissingCause::NotFound)
            }
            ReadError::OverMaxBody => (vec![attempt.item], MissingCause::OverMaxBody),
            ReadError::OverMemoryBudget => (vec![attempt.item], MissingCause::OverMemory),
            _ => (
                self.read_queue
                    .record_failure(attempt, &error_message, context.now),
                MissingCause::ReadFailed,
            ),
        };
        for key in abandoned_turns {
            let Some(Recovery {
                status_request: request,
                state,
                ..
            }) = self.recoveries_by_turn.get_mut(&key)
            else {
                continue;
            };
            *state = RecoveryState::Failed(missing_cause);
            context.metrics.increment_counter(Counter::BackfillsFailed);
            if self.log_throttle.try_acquire_token(context.now) {
                log::error!(
                    "wholetrace: turn {:?} of session {:?} is missing, as it was not exported and \
                     could not be read back: {error_message}",
                    request.turn_id,
                    request.session_id
                );
            }
        }
    }
}

/// Whether an absent turn may still be exported, or be migrated here from another replica.
fn can_still_arrive(request: &TurnStatusRequest, context: &BackfillContext<'_>) -> bool {
    let ended_at = context.to_instant(request.ended_at);
    let may_be_on_peer = |trace_id: TraceId| {
        context
            .shard_table
            .may_be_on_peer(Shard::from_id(&trace_id.0), ended_at, context.now)
    };
    !request.is_overdue
        || context.is_clustered() && request.parse_trace_id().is_some_and(may_be_on_peer)
}
