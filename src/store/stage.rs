//! What a trace waits for, and what that means for its turns.

use super::trace::Trace;
use super::turn::{ReadState, Turn, TurnDeliveryStatus};
use crate::config::Settings;
use crate::time::Instant;

/// What a trace waits for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    /// The time at which its stage is next computed.
    Waiting,
    /// A free slot for a read of the Runtime.
    ToRead,
    Reading,
    /// A free slot for a push. It has undelivered spans.
    Ready,
    /// The same, but every span has been delivered before.
    ReadyForResend,
    Sending,
    /// A span that would make it sendable, or make sampling keep it.
    Skipped,
    /// Its release.
    Delivered,
    /// It is delivered or sampled out, and a turn has still to finish.
    Unfinished,
}

impl Stage {
    /// The stages whose traces can be released without loss of what is to be sent.
    pub const EVICTABLE_STAGES: [Self; 3] = [Self::Skipped, Self::Delivered, Self::Unfinished];

    /// The trace's stage, and its time in the schedule if that is not the time of entering the
    /// stage.
    pub fn from_trace(trace: &Trace, settings: &Settings, now: Instant) -> (Self, Option<Instant>) {
        if trace.history().push_log().is_in_flight() {
            return (Self::Sending, None);
        }
        if !trace.has_sendable_spans(settings) {
            return (Self::Skipped, Some(trace.timing().last_arrival_at));
        }
        let stage = match trace.compute_due_time(settings) {
            Some((_, due_at)) if due_at > now => return (Self::Waiting, Some(due_at)),
            Some((reason, _)) => {
                match trace
                    .iter_turns_to_read(settings, reason)
                    .map(|(_, read_state)| read_state)
                    .min_by_key(is_read_started)
                {
                    Some(ReadState::Unread) => Self::ToRead,
                    Some(_) => Self::Reading,
                    // After the reads, which may bring a failure. An open turn can still fail, so
                    // it is held longer.
                    None if trace.is_sampled_out(settings) => {
                        let stage = if trace.turns().has_open_turn() {
                            Self::Unfinished
                        } else {
                            Self::Skipped
                        };
                        return (stage, Some(trace.timing().last_arrival_at));
                    }
                    None if trace.undelivered_count() > 0 => Self::Ready,
                    None => Self::ReadyForResend,
                }
            }
            None if trace.is_awaiting_turn() => Self::Unfinished,
            None => Self::Delivered,
        };
        (stage, None)
    }

    /// The delivery status of `turn`, whose `trace` is in this stage.
    pub fn get_turn_status(self, trace: &Trace, turn: &Turn) -> TurnDeliveryStatus {
        let was_dropped = trace.history().push_log().was_last_push_dropped();
        let may_lack_spans = turn.may_lack_spans(trace.provenance().push_history_start);
        match turn.state().read_state {
            _ if turn.is_open() => TurnDeliveryStatus::Absent,
            _ if was_dropped => TurnDeliveryStatus::Dropped,
            _ if Self::EVICTABLE_STAGES.contains(&self) && trace.undelivered_count() > 0 => {
                TurnDeliveryStatus::SampledOut
            }
            // It was pushed, or will be, without the read that it needed.
            read_state
                if may_lack_spans
                    && (read_state == ReadState::Failed
                        || Self::EVICTABLE_STAGES.contains(&self)) =>
            {
                TurnDeliveryStatus::Absent
            }
            _ if may_lack_spans => TurnDeliveryStatus::ToRead,
            _ if trace.undelivered_count() > 0 => TurnDeliveryStatus::Held,
            _ => TurnDeliveryStatus::Delivered,
        }
    }
}

/// Sorts an unread turn before one whose read is in flight.
fn is_read_started(read_state: &ReadState) -> bool {
    *read_state != ReadState::Unread
}
