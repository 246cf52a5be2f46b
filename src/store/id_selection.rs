//! Selects the trace id of a push, so that no push erases a delivered span.
//!
//! Glassray may keep only the latest push of an id. So under `WriteMode::Replace` a trace gets its
//! own id only if the push includes every span that may be stored there, whether this process sent
//! it or an earlier one did.

use serde::Serialize;

use super::span_times::SpanTimes;
use super::spans::Spans;
use super::turn::{FirstTrace, ReadState, Turn, TurnPhase};
use crate::config::WriteMode;
use crate::ids::{Map, TurnKey};
use crate::time::{Millis, Timestamp};

/// Why spans go under a continuation id.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum ContinuationCause {
    MaybeSentOpen,
    MaybeSentIdle,
    MaybeSentComplete,
    Released,
    Forgotten,
    Unfinished,
    TooLarge,
    JournalBehind,
}

impl ContinuationCause {
    pub fn is_uncertain(self) -> bool {
        matches!(
            self,
            Self::MaybeSentOpen | Self::MaybeSentIdle | Self::MaybeSentComplete
        )
    }

    pub fn describe_cause(self) -> &'static str {
        match self {
            Self::MaybeSentOpen => {
                "an earlier process may have sent the start of a turn under the trace's own id"
            }
            Self::MaybeSentIdle => "an earlier process may have sent the trace after assemble.idle",
            Self::MaybeSentComplete => "an earlier process may have sent the trace complete",
            Self::Released => "the trace's own id holds spans that wholetrace has released",
            Self::Forgotten => {
                "the trace's own id holds spans that wholetrace no longer has a list of"
            }
            Self::Unfinished => {
                "the trace is unfinished, and another process may send the rest under its own id"
            }
            Self::TooLarge => "the trace is over the ingest's size limit",
            Self::JournalBehind => {
                "the journal is down with fewer spans of the trace, which a restart would send"
            }
        }
    }
}

/// The store's record of a trace's own id. In a merge, later variants take precedence.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum OwnIdState {
    #[default]
    Unused,
    /// Spans that have since been released showed that an earlier process may have used it.
    PossiblyUsed(ContinuationCause),
    /// This store has pushed under it, and has a list of the spans stored there.
    Used,
    /// No push can include every span stored there.
    Closed(ContinuationCause),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum IdSelection {
    OwnId,
    /// Only spans that any process can read back may use the own id. The rest go under a
    /// continuation id.
    OwnIdIfReadable,
    Continuation(ContinuationCause),
    /// The own id, where the ingest merges the push with what may be stored there for this cause.
    Merge(ContinuationCause),
}

pub struct IdSelectionInput<'a> {
    pub own_id_state: OwnIdState,
    /// With `PossiblyUsed(MaybeSentOpen)`, the turns whose start an earlier process may have sent.
    pub uncertain_turns: &'a [TurnKey],
    /// Whether every span that this store has sent under the own id is held.
    pub has_all_sent_spans: bool,
    pub spans: &'a Spans,
    pub turns: &'a Map<TurnKey, Turn>,
    /// The store has a record of every push of the trace since this time.
    pub push_history_start: Timestamp,
    /// Until this time, an earlier process may have made pushes that its journal does not record.
    pub journal_gap_end: Timestamp,
    /// An earlier process is assumed to have waited at least this long before it sent an unfinished
    /// trace.
    pub idle_timeout: Millis,
    /// With backfill on, a flush leaves an open turn under the own id, for the next process to read
    /// again.
    pub has_backfill: bool,
    pub write_mode: WriteMode,
}

impl IdSelectionInput<'_> {
    fn read_span_times(&self) -> SpanTimes {
        SpanTimes::new(self.spans, self.turns, self.push_history_start)
    }
}

/// The inputs of the selection that depend on the push being planned.
#[derive(Clone, Copy, Default)]
pub struct PushRisks {
    /// The journal is down, and a process that loaded it would push fewer spans under the own id.
    pub is_journal_behind: bool,
    /// The trace is unfinished, and a process with no record of this push may receive the rest.
    pub may_end_elsewhere: bool,
}

pub fn select_id(input: &IdSelectionInput<'_>, push_risks: PushRisks) -> IdSelection {
    let cause = match input.own_id_state {
        OwnIdState::Closed(cause) => Some(cause),
        _ if !input.has_all_sent_spans => Some(ContinuationCause::Released),
        _ if push_risks.is_journal_behind => Some(ContinuationCause::JournalBehind),
        OwnIdState::Used => None,
        OwnIdState::Unused | OwnIdState::PossiblyUsed(_) => find_possible_use(input),
    };
    let cause = cause.or_else(|| {
        may_have_ended_in_journal_gap(input).then_some(ContinuationCause::MaybeSentComplete)
    });
    match (input.write_mode, cause) {
        (WriteMode::Replace, Some(cause)) => IdSelection::Continuation(cause),
        (WriteMode::Replace, None) if push_risks.may_end_elsewhere => IdSelection::OwnIdIfReadable,
        (WriteMode::Merge, Some(cause)) => IdSelection::Merge(cause),
        (_, None) => IdSelection::OwnId,
    }
}

/// Whether only a push of every held span may use the own id. An earlier process may have flushed
/// the start of a turn there, and there is no record of which spans it sent.
pub fn needs_every_span(input: &IdSelectionInput<'_>) -> bool {
    let may_be_flushed = input.has_backfill
        && input.own_id_state < OwnIdState::Used
        && input.write_mode == WriteMode::Replace;
    may_be_flushed && input.read_span_times().first_turn_start < input.push_history_start
}

/// Why an earlier process may have stored spans under the own id that are not held here. `None` if
/// it cannot have.
pub fn find_possible_use(input: &IdSelectionInput<'_>) -> Option<ContinuationCause> {
    let is_start_known = |key: &TurnKey| input.turns.get(key).is_some_and(has_known_start);
    let recorded_cause = match input.own_id_state {
        OwnIdState::PossiblyUsed(ContinuationCause::MaybeSentOpen)
            if !input.uncertain_turns.is_empty()
                && input.uncertain_turns.iter().all(is_start_known) =>
        {
            None
        }
        OwnIdState::PossiblyUsed(cause) => Some(cause),
        _ => None,
    };
    recorded_cause.max(infer_use_from_times(input))
}

/// Whether the trace may have gained spans and been pushed while the journal was down.
fn may_have_ended_in_journal_gap(input: &IdSelectionInput<'_>) -> bool {
    let is_open_and_unread =
        |turn: &Turn| turn.is_open() && turn.state().read_state != ReadState::Done;
    if input.journal_gap_end == Timestamp::ZERO
        || !input.turns.is_empty() && !input.turns.values().any(is_open_and_unread)
    {
        return false;
    }
    let span_times = input.read_span_times();
    match input.turns.is_empty() {
        true => {
            (!span_times.has_root || input.spans.totals().edge_count > 0)
                && span_times.first_other_start < input.journal_gap_end
        }
        false => span_times.last_step_end < input.journal_gap_end,
    }
}

fn has_known_start(turn: &Turn) -> bool {
    matches!(turn.state().phase, TurnPhase::Closed { .. })
        || turn.state().first_trace != FirstTrace::Unknown
}

fn infer_use_from_times(input: &IdSelectionInput<'_>) -> Option<ContinuationCause> {
    let span_times = input.read_span_times();
    let history_start = input.push_history_start;
    if span_times
        .id_generated_at
        .is_some_and(|generated_at| generated_at >= history_start)
    {
        return None;
    }
    // A span outside a turn may predate the push history only if a turn was running then, which
    // held back the push.
    if span_times.first_turn_end < history_start
        || span_times.first_other_start < history_start
            && span_times.first_turn_start >= history_start
    {
        return Some(ContinuationCause::MaybeSentComplete);
    }
    if span_times.is_age_unknown(!input.turns.is_empty(), history_start) {
        return Some(ContinuationCause::MaybeSentComplete);
    }
    if span_times
        .first_turn_start
        .min(span_times.first_other_start)
        + input.idle_timeout
        <= history_start
    {
        return Some(ContinuationCause::MaybeSentIdle);
    }
    // Without the times of a root, only a read proves that the trace did not begin before its first
    // held span.
    let needs_read = input.has_backfill && span_times.first_turn_end == Timestamp::MAX;
    let may_be_sent_open = |turn: &Turn| match (turn.state().phase, turn.state().first_trace) {
        (_, FirstTrace::Current) => false,
        (TurnPhase::Closed { started_at, .. }, _) => {
            input.has_backfill && started_at < history_start
        }
        (_, FirstTrace::Other) => span_times.first_turn_start < history_start,
        (_, FirstTrace::Unknown) => {
            needs_read || span_times.first_turn_start < history_start || span_times.was_resumed
        }
    };
    // A tool may export its spans before the Runtime exports any more of the turn that called it.
    let may_be_tool_spans = input.turns.is_empty()
        && !span_times.has_root
        && span_times.first_other_start < history_start + input.idle_timeout;
    (input.turns.values().any(may_be_sent_open) || input.has_backfill && may_be_tool_spans)
        .then_some(ContinuationCause::MaybeSentOpen)
}
