//! Plans a trace's next push: its id, and its spans within the ingest's size limit. It mutates no
//! state.

use std::collections::BTreeSet;

use super::id_selection::{self, ContinuationCause, IdSelection, IdSelectionInput, PushRisks};
use super::push::{Part, PartState, Push, PushReason};
use super::push_writer::{PushWriter, SpanEntry, is_essential};
use super::spans::{Membership, Spans, StoredSpan};
use super::trace::Trace;
use crate::config::{Settings, WriteMode};
use crate::glassray::size;
use crate::ids::{SpanId, TraceId};
use crate::otlp::span::Role;
use crate::time::Instant;

/// The open part takes no further turn once its pushes add up to this many times what was exported.
/// Shaping can add as much again to the last push, which makes five.
const MAX_AMPLIFICATION: usize = 4;

/// What a request that was over the ingest's limit shows about the pushes of its trace, in protobuf
/// bytes.
#[derive(Clone, Copy)]
pub struct PushBounds {
    /// A push of this size is expected to be within the limit.
    pub target_bytes: usize,
    /// A push of this size was not.
    pub oversized_bytes: usize,
}

/// The inputs of a plan that come from outside the store.
#[derive(Clone, Copy)]
pub struct PlanOptions {
    /// Another replica may hold spans of the trace, and may still migrate them here.
    pub may_be_on_peer: bool,
    /// The journal is down, and a process that loaded it would push fewer spans of the trace.
    pub is_journal_behind: bool,
    /// The largest request that the ingest takes, in bytes.
    pub ingest_limit: usize,
    /// Set once a push of this trace has been over that limit.
    pub push_bounds: Option<PushBounds>,
}

impl PlanOptions {
    /// The protobuf size up to which a push takes further spans.
    pub(super) fn compute_max_push_bytes(self) -> usize {
        self.push_bounds
            .map_or(usize::MAX, |bounds| bounds.target_bytes)
            .min(size::MAX_TRACE_BYTES)
    }

    /// The protobuf size up to which a push is tried that only repeats stored spans.
    fn compute_max_repeat_bytes(self) -> usize {
        self.push_bounds
            .map_or(usize::MAX, |bounds| {
                bounds.oversized_bytes.saturating_sub(1)
            })
            .min(size::MAX_TRACE_BYTES)
    }
}

pub enum PushPlan {
    /// The push has been appended to the request.
    Push(Push),
    NoPush,
    /// The own id is possibly used, and state that another replica may still migrate here could
    /// prove that it is not.
    PostponePush,
    /// First release the finished turns, so that later ones go under a new continuation id.
    ReleaseFinishedTurns,
    /// First abandon the part with this id, whose spans no longer fit in one push.
    AbandonId(TraceId),
    /// First trim this span, which is too large for a push by itself.
    TrimSpan(SpanId),
}

pub struct Planner<'a> {
    pub trace: &'a Trace,
    pub settings: &'a Settings,
    pub reason: PushReason,
    /// A new continuation id, for the push to use if it creates a part.
    pub unused_id: TraceId,
    pub options: PlanOptions,
    pub now: Instant,
}

impl<'a> Planner<'a> {
    /// Appends the push, if there is one, to `request`: a protobuf request that may already hold
    /// other traces.
    pub fn plan_push(self, request: &mut Vec<u8>) -> PushPlan {
        let history = self.trace.history();
        let is_complete = matches!(self.reason, PushReason::Complete | PushReason::Late)
            || self.trace.is_complete();
        let may_end_elsewhere =
            !is_complete && matches!(self.reason, PushReason::Flush | PushReason::Pressure);
        let selection_input = self.trace.create_selection_input(self.settings);
        let push_risks = PushRisks {
            is_journal_behind: self.options.is_journal_behind,
            may_end_elsewhere,
        };
        let selection = id_selection::select_id(&selection_input, push_risks);
        let merges_with_unlisted_spans = matches!(
            selection,
            IdSelection::Merge(cause) if cause.is_uncertain() || cause == ContinuationCause::Forgotten
        );
        let mut writer = PushWriter {
            trace: self.trace,
            settings: self.settings,
            write_mode: selection_input.write_mode,
            max_bytes: self.options.compute_max_push_bytes(),
            max_repeat_bytes: self.options.compute_max_repeat_bytes(),
            has_unlisted_spans: history.push_log().shape.has_unlisted_spans
                || merges_with_unlisted_spans,
            may_end_elsewhere,
            is_complete,
            start_offset: request.len(),
            request,
        };
        if let Some(part) = history
            .push_log()
            .parts
            .iter()
            .find(|part| !part.is_open && part.needs_push(self.now))
        {
            let spans: Vec<_> = part
                .span_ids
                .iter()
                .filter_map(|id| Some((*id, history.spans().get(*id)?)))
                .collect();
            return self
                .write_push(&mut writer, part, &spans, &[], true)
                .map_or(PushPlan::AbandonId(part.id), PushPlan::Push);
        }
        if self.needs_new_id() {
            return PushPlan::ReleaseFinishedTurns;
        }
        if matches!(selection, IdSelection::Continuation(cause) | IdSelection::Merge(cause) if cause.is_uncertain())
            && self.options.may_be_on_peer
            && self.trace.timing().forced_reason.is_none()
            && history.push_log().open_part().is_none()
        {
            return PushPlan::PostponePush;
        }
        if selection == IdSelection::OwnIdIfReadable {
            // The process that receives a turn's root pushes under the own id, so spans already
            // there need a copy too.
            let erasable_spans = select_spans_by_priority(history.spans(), |_, span| {
                needs_copy(span)
                    && (self.trace.is_awaiting_turn() || !span.placement.is_in_open_part())
                    && !self.is_readable(span)
            });
            if has_exported_span(&erasable_spans) {
                return self.plan_closed_part(
                    writer,
                    &erasable_spans,
                    Vec::new(),
                    ContinuationCause::Unfinished,
                );
            }
        }
        self.plan_open_part(writer, selection, &selection_input)
    }

    /// Plans a push of the open part, or of a new closed part for the spans that do not fit in it.
    fn plan_open_part(
        &self,
        mut writer: PushWriter<'a, '_>,
        selection: IdSelection,
        selection_input: &IdSelectionInput<'_>,
    ) -> PushPlan {
        let history = self.trace.history();
        let spans = history.spans();
        let open_part = history.push_log().open_part();
        let part = match selection {
            IdSelection::Continuation(cause) => {
                let open_id = open_part
                    .map(|part| part.id)
                    .filter(|id| *id != history.own_id());
                Part::new(open_id.unwrap_or(self.unused_id), true, Some(cause))
            }
            _ => Part::new(history.own_id(), true, None),
        };
        // A push under another id closes the open part, which makes every span a candidate again.
        let keeps_id = open_part.is_none_or(|open_part| open_part.id == part.id);
        let get_membership = |span: &StoredSpan| {
            if keeps_id {
                span.placement.open_part
            } else {
                Membership::Candidate
            }
        };
        let replaces_own_id =
            part.id == history.own_id() && selection_input.write_mode == WriteMode::Replace;
        let is_required = |id: SpanId, span: &StoredSpan| {
            get_membership(span) == Membership::Member
                || replaces_own_id && history.own_id_spans().binary_search(&id).is_ok()
        };
        let may_join = |span: &StoredSpan| match selection {
            IdSelection::OwnIdIfReadable => self.is_readable(span),
            _ => self.reason != PushReason::Overdue || !self.is_in_open_turn(span),
        };
        let required_spans = select_spans_by_priority(spans, is_required);
        let mut candidate_spans = select_spans_by_priority(spans, |id, span| {
            get_membership(span) == Membership::Candidate
                && !is_required(id, span)
                && may_join(span)
        });
        if let Some(span) = candidate_spans
            .iter()
            .find(|(_, span)| span.bytes.len() > writer.max_bytes)
        {
            return plan_span_trim(span);
        }
        // `is_essential` parses the span, which is worth its cost only if the trace may be divided.
        if spans.totals().total_bytes > writer.max_bytes / 16 {
            candidate_spans.sort_by_cached_key(|(_, span)| !is_essential(span));
        }
        let mut overflow_spans = select_spans_by_priority(spans, |id, span| {
            get_membership(span) == Membership::Excluded
                && !is_required(id, span)
                && needs_copy(span)
        });

        let has_new_members = required_spans
            .iter()
            .any(|(_, span)| get_membership(span) == Membership::Candidate);
        let needs_push = has_new_members
            || !required_spans.is_empty()
                && open_part.is_some_and(|part| part.needs_push(self.now));
        let mut excluded_ids = Vec::new();
        if needs_push
            || !candidate_spans.is_empty()
                && (has_exported_span(&candidate_spans) || has_exported_span(&required_spans))
        {
            let is_divided = spans.iter().any(|(_, span)| {
                get_membership(span) == Membership::Excluded && span.role != Role::Edge
            });
            let Some(push) = self.write_push(
                &mut writer,
                &part,
                &required_spans,
                &candidate_spans,
                is_divided,
            ) else {
                return candidate_spans
                    .first()
                    .filter(|_| required_spans.is_empty())
                    .map_or(PushPlan::AbandonId(part.id), plan_span_trim);
            };
            let added_count = push.span_ids.len() - required_spans.len();
            let remaining_spans = candidate_spans.get(added_count..).unwrap_or_default();
            if !remaining_spans.is_empty()
                && replaces_own_id
                && id_selection::needs_every_span(selection_input)
            {
                writer.discard_push();
                return PushPlan::AbandonId(part.id);
            }
            excluded_ids = remaining_spans.iter().map(|(id, _)| *id).collect();
            overflow_spans.extend(remaining_spans.iter().filter(|(_, span)| needs_copy(span)));
            if needs_push || added_count > 0 {
                let is_changed = has_new_members
                    || added_count > 0
                    || open_part.is_some_and(|part| part.state == PartState::Outdated);
                return PushPlan::Push(Push {
                    excluded_span_ids: excluded_ids,
                    is_changed,
                    is_last: !has_exported_span(&overflow_spans),
                    ..push
                });
            }
            writer.discard_push();
        }
        if has_exported_span(&overflow_spans) {
            self.plan_closed_part(
                writer,
                &overflow_spans,
                excluded_ids,
                ContinuationCause::TooLarge,
            )
        } else {
            PushPlan::NoPush
        }
    }

    /// Plans the first push of a closed part, with as many of `spans` as fit.
    fn plan_closed_part(
        &self,
        mut writer: PushWriter<'a, '_>,
        spans: &[SpanEntry<'a>],
        excluded_ids: Vec<SpanId>,
        cause: ContinuationCause,
    ) -> PushPlan {
        let part = match writer.write_mode {
            WriteMode::Replace => Part::new(self.unused_id, false, Some(cause)),
            WriteMode::Merge => Part::new(self.trace.id(), false, None),
        };
        match self.write_push(&mut writer, &part, &[], spans, true) {
            Some(push) => PushPlan::Push(Push {
                excluded_span_ids: excluded_ids,
                ..push
            }),
            None => spans.first().map_or(PushPlan::NoPush, plan_span_trim),
        }
    }

    /// Writes a push of `part`. The arguments and `None` are those of
    /// [`PushWriter::write_fitting_spans`].
    fn write_push(
        &self,
        writer: &mut PushWriter<'a, '_>,
        part: &Part,
        required_spans: &[SpanEntry<'a>],
        optional_spans: &[SpanEntry<'a>],
        is_divided: bool,
    ) -> Option<Push> {
        let (optional_span_count, shape) =
            writer.write_fitting_spans(part, required_spans, optional_spans, is_divided)?;
        Some(Push {
            id: part.id,
            is_part_open: part.is_open,
            reason: self.reason,
            continuation_cause: part.continuation_cause,
            started_at: self.now,
            span_ids: required_spans
                .iter()
                .chain(optional_spans.iter().take(optional_span_count))
                .map(|(id, _)| *id)
                .collect(),
            excluded_span_ids: Vec::new(),
            size_bytes: writer.count_written_bytes(),
            shape,
            is_changed: optional_span_count > 0,
            is_last: false,
        })
    }

    fn is_in_open_turn(&self, span: &StoredSpan) -> bool {
        let turns = self.trace.turns();
        turns.has_open_turn()
            && span
                .parse_turn_key()
                .and_then(|key| turns.get(&key))
                .is_some_and(|turn| turn.is_open())
    }

    /// Whether any later process can read `span` back from the Runtime.
    fn is_readable(&self, span: &StoredSpan) -> bool {
        self.settings.runtime.is_some() && self.is_in_open_turn(span)
    }

    /// Whether to close the open part before a new turn joins it. Each push repeats the part's
    /// earlier spans, so a trace id that is reused without end would cost quadratic bytes. A turn
    /// is never divided for this.
    fn needs_new_id(&self) -> bool {
        let Some(part) = self.trace.history().push_log().open_part() else {
            return false;
        };
        if part.bytes_sent == 0 || part.needs_push(Instant::MAX) {
            return false;
        }
        let spans = self.trace.history().spans();
        let span_totals = spans.totals();
        let exceeds_amplification = part.bytes_sent.saturating_add(span_totals.total_bytes)
            > span_totals.exported_bytes * MAX_AMPLIFICATION;
        // JSON, which Glassray measures, can be three times the size.
        let is_near_size_limit =
            span_totals.total_bytes > size::SOFT_MAX_TRACE_BYTES.min(self.options.ingest_limit) / 3;
        if self.trace.turns().is_empty() {
            return exceeds_amplification && span_totals.undelivered_count > 0;
        }
        if !exceeds_amplification && !is_near_size_limit {
            return false;
        }
        let mut new_turns: BTreeSet<_> = spans
            .iter()
            .filter(|(_, span)| span.role == Role::TurnRoot && span.placement.is_undelivered)
            .map(|(_, span)| span.parse_turn_key())
            .collect();
        if !new_turns.is_empty() {
            for (_, span) in spans
                .iter()
                .filter(|(_, span)| span.placement.is_in_open_part())
            {
                new_turns.remove(&span.parse_turn_key());
            }
        }
        !new_turns.is_empty() && self.trace.collect_active_turns().len() < self.trace.turns().len()
    }
}

/// Whether a new closed part must take `span`, if the open part cannot keep it.
fn needs_copy(span: &StoredSpan) -> bool {
    !span.placement.is_in_closed_part || span.placement.is_undelivered
}

fn has_exported_span(spans: &[SpanEntry<'_>]) -> bool {
    spans.iter().any(|(_, span)| span.role != Role::Edge)
}

/// Turn roots and edge spans come first. Within each of the two groups, spans over 1 MiB come last.
fn select_spans_by_priority(
    spans: &Spans,
    predicate: impl Fn(SpanId, &StoredSpan) -> bool,
) -> Vec<SpanEntry<'_>> {
    let mut entries: Vec<_> = spans
        .iter()
        .filter(|(id, span)| predicate(*id, span))
        .collect();
    entries.sort_by_key(|(_, span)| {
        (
            !matches!(span.role, Role::TurnRoot | Role::Edge),
            span.bytes.len() > 1 << 20,
        )
    });
    entries
}

fn plan_span_trim((id, _): &SpanEntry<'_>) -> PushPlan {
    PushPlan::TrimSpan(*id)
}
