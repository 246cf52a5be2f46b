//! A trace's spans, with the record of which id each may be stored under.

use std::collections::BTreeSet;

use super::duplicates::{self, CopyRelation};
use super::id_selection::{ContinuationCause, OwnIdState};
use super::push::{Part, Push, PushLog, PushOutcome, PushResult};
use super::sessions::Sessions;
use super::spans::{Membership, Placement, Spans, StoredSpan};
use super::tombstones::Tombstone;
use crate::ids::{SpanId, TraceId, TurnKey};
use crate::otlp::span::Role;
use crate::time::Instant;

/// Bounds each id list of a tombstone, which would otherwise grow without limit for a trace that
/// never ends.
const MAX_LISTED_SPANS: usize = 100_000;

pub struct History {
    own_id: TraceId,
    spans: Spans,
    push_log: PushLog,
    /// Lists the released spans, and the spans of the own id's part once that is closed.
    tombstone: Option<Box<Tombstone>>,
}

/// A finished push, with the number of undelivered spans that it delivered or dropped.
pub struct CompletedPush {
    pub push: Box<Push>,
    pub delivered_count: u32,
    pub dropped_count: u32,
}

impl History {
    pub fn new(
        own_id: TraceId,
        spans: Spans,
        mut push_log: PushLog,
        tombstone: Option<Tombstone>,
    ) -> Self {
        if let Some(tombstone) = &tombstone {
            push_log.late_write_deadline = push_log
                .late_write_deadline
                .max(tombstone.late_write_deadline);
            push_log.shape = push_log.shape.merge_with(tombstone.shape);
        }
        Self {
            own_id,
            spans,
            push_log,
            tombstone: tombstone.map(Box::new),
        }
    }

    pub fn own_id(&self) -> TraceId {
        self.own_id
    }

    pub fn spans(&self) -> &Spans {
        &self.spans
    }

    pub fn push_log(&self) -> &PushLog {
        &self.push_log
    }

    pub fn tombstone(&self) -> Option<&Tombstone> {
        self.tombstone.as_deref()
    }

    pub fn edit_tombstone(&mut self, mutator: impl FnOnce(&mut Tombstone)) {
        if let Some(tombstone) = &mut self.tombstone {
            mutator(tombstone);
        }
    }

    pub fn has_seen_span(&self, id: SpanId) -> bool {
        self.spans.contains(id)
            || self
                .tombstone()
                .is_some_and(|tombstone| tombstone.contains(id))
    }

    pub fn compute_own_id_state(&self) -> OwnIdState {
        let recorded_state = self
            .tombstone()
            .map_or(OwnIdState::Unused, |tombstone| tombstone.own_id_state);
        let is_used = self
            .push_log
            .open_part()
            .is_some_and(|part| part.id == self.own_id && !part.span_ids.is_empty());
        if is_used {
            recorded_state.max(OwnIdState::Used)
        } else {
            recorded_state
        }
    }

    /// The spans that were sent under the own id before its part was last closed.
    pub fn own_id_spans(&self) -> &[SpanId] {
        self.tombstone()
            .map_or(&[], |tombstone| tombstone.own_id_spans.as_slice())
    }

    pub fn has_released_spans(&self) -> bool {
        matches!(self.compute_own_id_state(), OwnIdState::Closed(_)) || !self.has_all_listed_spans()
    }

    /// Whether every span that the tombstone lists is held.
    pub fn has_all_listed_spans(&self) -> bool {
        self.tombstone()
            .is_none_or(|tombstone| tombstone.iter_span_ids().all(|id| self.spans.contains(id)))
    }

    /// A span that replaces another keeps its membership in the open part, and is pushed again.
    pub fn insert_span(&mut self, id: SpanId, mut span: StoredSpan) {
        if let Some(previous) = self.spans.get(id).map(|previous| previous.placement) {
            span.placement = Placement {
                is_in_closed_part: false,
                is_undelivered: previous.is_undelivered || span.placement.is_undelivered,
                ..previous
            };
            if previous.is_in_open_part() || self.push_log.is_in_flight() {
                self.push_log.mark_parts_outdated();
            }
        }
        self.spans.insert(id, span);
    }

    /// Applies `mutator` without scheduling another push.
    pub fn edit_span(&mut self, id: SpanId, mutator: impl FnOnce(&mut StoredSpan)) {
        self.spans.edit_span(id, mutator);
    }

    /// Replaces a span's bytes, or drops the span if `bytes` is `None`. Returns whether an
    /// undelivered span was dropped.
    pub fn replace_span(&mut self, id: SpanId, bytes: Option<Box<[u8]>>) -> bool {
        let Some(mut span) = self.spans.remove(id) else {
            return false;
        };
        let Some(bytes) = bytes else {
            return span.placement.is_undelivered;
        };
        clear_exclusion(&mut span.placement);
        self.spans.insert(id, StoredSpan { bytes, ..span });
        false
    }

    /// A push that opens a part closes the part that was open.
    pub fn start_push(&mut self, mut push: Push) {
        if push.is_part_open
            && self
                .push_log
                .open_part()
                .is_some_and(|part| part.id != push.id)
        {
            self.close_open_part();
        }
        self.spans.update_placements(
            &std::mem::take(&mut push.excluded_span_ids),
            exclude_candidate,
        );
        self.push_log.start_push(push);
    }

    /// `push` was in flight when the trace was saved, and `is_outdated` was true of its open part.
    pub fn restore_push_state(&mut self, push: Option<Push>, is_outdated: bool) {
        if let Some(push) = push {
            self.start_push(push);
        }
        if is_outdated {
            self.push_log.mark_parts_outdated();
        }
    }

    /// Call after a change that the push in flight does not include.
    pub fn require_another_push(&mut self) {
        if let Some(push) = &mut self.push_log.in_flight_push {
            push.is_last = false;
        }
    }

    /// Cancels a repeat that is due at `now`. Call when the planner finds nothing that it may send.
    pub fn cancel_repeat_push(&mut self, now: Instant) {
        for part in &mut self.push_log.parts {
            part.repeat_at.take_if(|repeat_at| *repeat_at <= now);
        }
    }

    pub fn finish_push(&mut self, result: PushResult, now: Instant) -> Option<CompletedPush> {
        let push = self.push_log.finish_push(result, now)?;
        let previous_count = self.spans.totals().undelivered_count;
        self.spans.update_placements(&push.span_ids, |placement| {
            if push.is_part_open && result.may_be_stored() {
                placement.open_part = Membership::Member;
            }
            // A refusal counts too, or the planner would create a part for the same spans without
            // end.
            placement.is_in_closed_part |=
                !push.is_part_open && result.outcome != PushOutcome::Failed;
            placement.is_undelivered &= result.outcome != PushOutcome::Delivered;
        });
        let delivered_count = previous_count - self.spans.totals().undelivered_count;
        let mut dropped_count = 0;
        match result.outcome {
            PushOutcome::Delivered => {}
            // A push that was loaded from the journal can include a span that was lost.
            PushOutcome::Failed => self.close_incomplete_parts(),
            PushOutcome::Refused | PushOutcome::Expired => {
                dropped_count = self.drop_undelivered_spans(&push)
            }
        }
        Some(CompletedPush {
            push,
            delivered_count,
            dropped_count,
        })
    }

    /// Drops the undelivered spans of `push`, and returns their count.
    fn drop_undelivered_spans(&mut self, push: &Push) -> u32 {
        let span_ids: BTreeSet<_> = push.span_ids.iter().collect();
        let dropped_spans = self
            .spans
            .extract_spans(|id, span| span.placement.is_undelivered && span_ids.contains(&id));
        self.close_incomplete_parts();
        if push.is_part_open {
            self.spans
                .update_placements(&push.span_ids, exclude_candidate);
        }
        dropped_spans.len() as u32
    }

    /// Call when stored spans of the trace could not be loaded.
    pub fn on_spans_lost(&mut self) {
        // A lost span may have been the only evidence against the own id.
        if self
            .push_log
            .open_part()
            .is_some_and(|part| part.id != self.own_id)
        {
            self.record_possible_use(ContinuationCause::MaybeSentComplete, Box::default());
        }
        self.close_incomplete_parts();
    }

    /// Stops pushing each part that has a span which is no longer held, since its next push would
    /// erase that span.
    fn close_incomplete_parts(&mut self) {
        let is_complete = |part: &Part| part.span_ids.iter().all(|id| self.spans.contains(*id));
        self.push_log
            .parts
            .retain(|part| part.is_open || is_complete(part));
        if !self.push_log.open_part().is_none_or(is_complete) {
            self.close_open_part();
        }
    }

    /// Removes the open part. Its spans are recorded in the tombstone for the own id, and otherwise
    /// in their placements.
    fn close_open_part(&mut self) {
        let own_part = self
            .push_log
            .take_part(|part| part.is_open)
            .filter(|part| part.id == self.own_id);
        self.spans.update_all_placements(|placement| {
            placement.is_in_closed_part |= placement.is_in_open_part() && own_part.is_none();
            placement.open_part = Membership::Candidate;
        });
        if let Some(part) = own_part {
            let tombstone = self.tombstone.get_or_insert_default();
            tombstone.own_id_state = tombstone.own_id_state.max(OwnIdState::Used);
            if tombstone.own_id_spans.as_slice().len() > MAX_LISTED_SPANS {
                tombstone.own_id_state = OwnIdState::Closed(ContinuationCause::Forgotten);
                tombstone.own_id_spans = Default::default();
            }
            tombstone.own_id_spans.add_ids(part.span_ids);
        }
    }

    /// Stops pushing the part with `id`, whose spans no longer fit in one push.
    pub fn abandon_id(&mut self, id: TraceId) {
        if self
            .push_log
            .take_part(|part| part.id == id && !part.is_open)
            .is_some()
        {
            return;
        }
        self.close_open_part();
        if id == self.own_id {
            self.tombstone.get_or_insert_default().own_id_state =
                OwnIdState::Closed(ContinuationCause::TooLarge);
        }
    }

    /// Call when later pushes may be missing from this history, so that no id in it is safe to push
    /// again.
    pub fn on_records_lost(&mut self, was_sent: bool) {
        self.close_open_part();
        if was_sent || self.compute_own_id_state() == OwnIdState::Used {
            self.tombstone.get_or_insert_default().own_id_state =
                OwnIdState::Closed(ContinuationCause::Forgotten);
        }
    }

    /// Selects the own id for a re-send. Only with `replaces` may the push erase released spans or
    /// reopen a closed id.
    pub fn take_own_id(&mut self, may_erase: bool) {
        let tombstone = self.tombstone.get_or_insert_default();
        if may_erase {
            tombstone.own_id_state = OwnIdState::Used;
            let erased_ids = tombstone
                .own_id_spans
                .as_slice()
                .iter()
                .copied()
                .filter(|id| !self.spans.contains(*id));
            tombstone
                .continuation_spans
                .add_ids(erased_ids.collect::<Vec<_>>());
            tombstone.own_id_spans.retain(|id| self.spans.contains(id));
        } else {
            tombstone.own_id_state = tombstone.own_id_state.max(OwnIdState::Used);
        }
        self.spans.update_all_placements(clear_exclusion);
        self.push_log.mark_parts_outdated();
    }

    /// Records `cause` in the tombstone, so that it outlives the spans that it was inferred from.
    pub fn record_possible_use(
        &mut self,
        cause: ContinuationCause,
        uncertain_turns: Box<[TurnKey]>,
    ) {
        let tombstone_update = Tombstone {
            own_id_state: OwnIdState::PossiblyUsed(cause),
            uncertain_turns,
            ..Tombstone::default()
        };
        self.tombstone
            .get_or_insert_default()
            .merge_from(tombstone_update);
    }

    /// Copies `sessions` to the tombstone, if there is one, so that a search finds the trace after
    /// its release.
    pub fn record_sessions(&mut self, sessions: &Sessions) {
        if let Some(tombstone) = &mut self.tombstone {
            tombstone
                .sessions
                .add_sessions(sessions.as_slice().iter().copied());
        }
    }

    /// Closes the open part, removes each span for which `predicate(span, was_sent)` is true, and
    /// records the sent ones in the tombstone. Returns how many of the removed spans were
    /// undelivered.
    pub fn release_spans(
        &mut self,
        was_complete: bool,
        predicate: impl Fn(&StoredSpan, bool) -> bool,
    ) -> u32 {
        self.close_open_part();
        let previous_count = self.spans.totals().undelivered_count;
        let own_id_spans = self
            .tombstone
            .as_ref()
            .map(|tombstone| &tombstone.own_id_spans);
        let is_under_own_id = |id| own_id_spans.is_some_and(|span_ids| span_ids.contains(id));
        let released_spans = self.spans.extract_spans(|id, span| {
            predicate(
                span,
                span.placement.is_in_closed_part || is_under_own_id(id),
            )
        });
        let mut continuation_ids: Vec<_> = released_spans
            .iter()
            .filter(|(_, span)| span.placement.is_in_closed_part)
            .map(|(id, _)| *id)
            .collect();
        // Sorted ids make the binary searches below cache-friendly.
        continuation_ids.sort_unstable();
        continuation_ids.retain(|id| !is_under_own_id(*id));
        if self.tombstone.is_some() || !continuation_ids.is_empty() {
            let tombstone = self.tombstone.get_or_insert_default();
            if tombstone.continuation_spans.as_slice().len() > MAX_LISTED_SPANS {
                tombstone.continuation_spans = Default::default();
            }
            tombstone.continuation_spans.add_ids(continuation_ids);
            if !tombstone.unended_spans.as_slice().is_empty() {
                let released_ids: BTreeSet<_> = released_spans.iter().map(|(id, _)| *id).collect();
                tombstone
                    .unended_spans
                    .retain(|id| !released_ids.contains(&id));
            }
            tombstone.unended_spans.add_ids(
                released_spans
                    .iter()
                    .filter(|(_, span)| span.parse_header().end_nanos == 0)
                    .map(|(id, _)| *id),
            );
            let edge_spans = released_spans
                .into_iter()
                .filter(|(_, span)| span.role == Role::Edge);
            tombstone.add_edges(edge_spans.map(|(_, span)| {
                let rules_fingerprint = span.rules_fingerprint();
                (span.bytes, rules_fingerprint)
            }));
            tombstone.was_complete |= was_complete;
            tombstone.late_write_deadline = self.push_log.late_write_deadline;
            tombstone.shape = self.push_log.shape;
        }
        previous_count - self.spans.totals().undelivered_count
    }

    pub fn into_spans(self) -> Spans {
        self.spans
    }

    pub fn into_tombstone(self) -> Option<Tombstone> {
        self.tombstone.map(|tombstone| *tombstone)
    }

    /// Merges another assembler's copy of the trace. Returns how many undelivered spans were
    /// duplicates.
    pub fn merge_from(&mut self, mut other: Self) -> u32 {
        if self.push_log.open_part().is_none() && !self.push_log.is_in_flight() {
            std::mem::swap(self, &mut other);
        }
        let undelivered_count =
            self.spans.totals().undelivered_count + other.spans.totals().undelivered_count;
        if other.push_log.open_part().is_some() {
            self.push_log.mark_parts_outdated();
        }
        other.close_open_part();
        self.push_log.merge_from(other.push_log);
        if let Some(tombstone) = other.tombstone {
            self.tombstone
                .get_or_insert_default()
                .merge_from(*tombstone);
        }
        for (id, span) in other.spans.extract_spans(|_, _| true) {
            let copy_relation = self.spans.get(id).map(|existing_span| {
                duplicates::compare_copies(&existing_span.bytes, &span.bytes, false)
            });
            if matches!(
                copy_relation,
                Some(CopyRelation::Duplicate | CopyRelation::ServerSide)
            ) {
                self.spans.update_placements(&[id], |placement| {
                    placement.is_in_closed_part |= span.placement.is_in_closed_part;
                    placement.is_undelivered &= span.placement.is_undelivered;
                });
            } else {
                self.insert_span(id, span);
            }
        }
        self.require_another_push();
        undelivered_count - self.spans.totals().undelivered_count
    }
}

fn exclude_candidate(placement: &mut Placement) {
    if placement.open_part == Membership::Candidate {
        placement.open_part = Membership::Excluded;
    }
}

fn clear_exclusion(placement: &mut Placement) {
    if placement.open_part == Membership::Excluded {
        placement.open_part = Membership::Candidate;
    }
}
