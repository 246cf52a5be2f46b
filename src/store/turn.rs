//! One turn: whether it has ended, whether it may lack spans, and what a read of the Runtime has
//! shown.

use crate::ids::SpanId;
use crate::time::Timestamp;

/// In a merge, later variants take precedence.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum TurnPhase {
    Open,
    /// Its `invoke_agent` span is no longer held.
    ClosedEarlier,
    /// Its `invoke_agent` span is held, but does not show when the turn ran.
    ClosedWithInvalidTimes,
    /// With the times of its `invoke_agent` span.
    Closed {
        started_at: Timestamp,
        ended_at: Timestamp,
    },
}

/// Whether every span of the turn is held. In a merge, later variants take precedence.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Coverage {
    /// A read returned every span that the Runtime had.
    Verified,
    Unchecked,
    /// Some of its spans may have been lost, or received by another process.
    Suspect,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ReadState {
    /// There has been no read since its last span arrived.
    Unread,
    InFlight,
    /// A span arrived while the read was in flight, so the response may be stale.
    StaleInFlight,
    Done,
    Failed,
}

/// The trace that the turn began in, according to a read. A steered or queued turn is exported
/// under another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum FirstTrace {
    Unknown,
    Other,
    Current,
}

/// The delivery status of a turn that has ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TurnDeliveryStatus {
    /// Some or all of its spans have not arrived, and the store has no read scheduled for them.
    Absent,
    /// It may lack spans, and will be read before it is pushed.
    ToRead,
    /// It is complete, and not yet delivered.
    Held,
    Delivered,
    SampledOut,
    /// The ingest refused it.
    Dropped,
}

/// A copy of a turn's fields, for inspection and for storage.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TurnState {
    /// One of its spans, which has the session and turn ids in full.
    pub sample_span_id: SpanId,
    pub phase: TurnPhase,
    pub coverage: Coverage,
    pub read_state: ReadState,
    pub first_trace: FirstTrace,
}

#[derive(Clone, Copy)]
pub struct Turn(TurnState);

impl Turn {
    pub fn new(sample_span_id: SpanId, phase: TurnPhase, coverage: Coverage) -> Self {
        Self(TurnState {
            sample_span_id,
            phase,
            coverage,
            read_state: ReadState::Unread,
            first_trace: FirstTrace::Unknown,
        })
    }

    pub fn from_state(state: TurnState) -> Self {
        Self(state)
    }

    pub fn state(&self) -> TurnState {
        self.0
    }

    pub fn is_open(&self) -> bool {
        self.0.phase == TurnPhase::Open
    }

    pub fn may_lack_spans(&self, push_history_start: Timestamp) -> bool {
        match (self.0.coverage, self.0.phase) {
            (Coverage::Unchecked, TurnPhase::Closed { started_at, .. }) => {
                started_at < push_history_start
            }
            (coverage, _) => coverage == Coverage::Suspect,
        }
    }

    /// Call when the span `id` of the turn is added. `phase` is the phase that the span proves.
    pub fn on_span(&mut self, id: SpanId, phase: TurnPhase) {
        self.0.sample_span_id = id;
        self.0.phase = self.0.phase.max(phase);
    }

    /// Call when an export adds a span. `is_suspect` means that other exports of the turn may have
    /// been lost.
    pub fn on_export(&mut self, is_suspect: bool) {
        self.0.read_state = match self.0.read_state {
            ReadState::InFlight | ReadState::StaleInFlight => ReadState::StaleInFlight,
            _ => ReadState::Unread,
        };
        if is_suspect {
            self.0.coverage = Coverage::Suspect;
        }
    }

    pub fn mark_open(&mut self) {
        self.0.phase = TurnPhase::Open;
        self.0.read_state = ReadState::Unread;
    }

    pub fn on_read_started(&mut self) {
        self.0.read_state = ReadState::InFlight;
    }

    pub fn on_read(&mut self, has_root: bool, first_trace: FirstTrace) {
        let is_current = has_root || self.0.read_state != ReadState::StaleInFlight;
        self.0.first_trace = first_trace;
        self.0.read_state = if is_current {
            ReadState::Done
        } else {
            ReadState::Unread
        };
        if has_root || is_current && self.is_open() {
            self.0.coverage = Coverage::Verified;
        }
    }

    pub fn on_read_failed(&mut self) {
        self.0.read_state = ReadState::Failed;
    }

    /// Call when spans of its trace are dropped. It is not read again, since a read would only
    /// restore those spans.
    pub fn on_spans_dropped(&mut self) {
        self.0.coverage = Coverage::Suspect;
        self.0.read_state = ReadState::Failed;
        self.0.first_trace = FirstTrace::Unknown;
    }

    pub fn on_records_lost(&mut self) {
        self.on_export(true);
        self.0.first_trace = FirstTrace::Unknown;
    }

    /// Keeps the worse coverage, since a read of one copy does not cover the spans that the other
    /// copy lacks.
    pub fn merge_from(&mut self, Self(other): Self) {
        self.0.phase = self.0.phase.max(other.phase);
        self.0.coverage = self.0.coverage.max(other.coverage);
        self.0.first_trace = self.0.first_trace.max(other.first_trace);
        if self.0.read_state != other.read_state {
            self.on_export(false);
        }
    }
}
