//! Writes the spans of one push into a request: as many as the size limits allow, shaped to match
//! earlier pushes.

use std::collections::BTreeSet;

use super::push::{Part, StoredShape};
use super::spans::StoredSpan;
use super::trace::Trace;
use super::turn::ReadState;
use crate::config::{Settings, WriteMode};
use crate::glassray::{Document, Member, OtherSpans, StoredRoot, size};
use crate::ids::SpanId;
use crate::otlp::span::Role;

pub type SpanEntry<'a> = (SpanId, &'a StoredSpan);

pub struct PushWriter<'a, 'r> {
    pub trace: &'a Trace,
    pub settings: &'a Settings,
    pub write_mode: WriteMode,
    /// The most protobuf bytes to write.
    pub max_bytes: usize,
    /// As `max_bytes`, for a push that adds no span to its part. It is higher, since exceeding it
    /// abandons the part.
    pub max_repeat_bytes: usize,
    /// The ingest may have spans of the trace whose ids this store has no record of.
    pub has_unlisted_spans: bool,
    /// A process with no record of this push may send the rest of the trace.
    pub may_end_elsewhere: bool,
    pub is_complete: bool,
    pub request: &'r mut Vec<u8>,
    /// The length of `request` before this push.
    pub start_offset: usize,
}

impl<'a> PushWriter<'a, '_> {
    pub fn count_written_bytes(&self) -> usize {
        self.request.len() - self.start_offset
    }

    pub fn discard_push(&mut self) {
        self.request.truncate(self.start_offset);
    }

    /// Writes all of `required_spans` and as many of `optional_spans` as fit, and returns that
    /// count. `None` if `required_spans` does not fit, or if it is empty and the first of
    /// `optional_spans` does not fit. `is_divided` means that other spans of the trace are outside
    /// `part`.
    pub fn write_fitting_spans(
        &mut self,
        part: &Part,
        required_spans: &[SpanEntry<'a>],
        optional_spans: &[SpanEntry<'a>],
        is_divided: bool,
    ) -> Option<(usize, StoredShape)> {
        let entries = [required_spans, optional_spans].concat();
        let cumulative_sizes = compute_cumulative_sizes(&entries);
        let get_prefix_size = |optional_count: usize| {
            (required_spans.len() + optional_count)
                .checked_sub(1)
                .and_then(|last_index| cumulative_sizes.get(last_index))
                .copied()
        };
        let min_count = usize::from(required_spans.is_empty());
        let essential_count = optional_spans
            .iter()
            .take_while(|(_, span)| is_essential(span))
            .count()
            .max(min_count);
        let count_fitting_spans = |max_size: usize| {
            cumulative_sizes
                .partition_point(|size| *size <= max_size)
                .saturating_sub(required_spans.len())
                .max(essential_count)
        };
        // Only a written push can be measured. For a large trace, a first write of a few spans
        // gives the growth ratio.
        let mut may_grow = required_spans.is_empty()
            && cumulative_sizes
                .last()
                .is_some_and(|size| *size > self.max_bytes / 8);
        let mut optional_count = count_fitting_spans(if may_grow {
            self.max_bytes / 64
        } else {
            self.max_bytes
        });
        loop {
            let members = entries.get(..required_spans.len() + optional_count)?;
            let unshaped_size = get_prefix_size(optional_count)?;
            // Puts a protobuf size on the scale of Glassray's measure, so that one comparison
            // covers both limits.
            let max_bytes = if optional_count == 0 {
                self.max_repeat_bytes
            } else {
                self.max_bytes
            };
            let scale_size = |protobuf_bytes: usize| {
                (protobuf_bytes as f64 * size::MAX_TRACE_BYTES as f64 / max_bytes as f64).ceil()
                    as usize
            };
            let mut measured_size = scale_size(unshaped_size);
            let mut shape = StoredShape::default();
            if measured_size <= size::MAX_TRACE_BYTES {
                // Shaping seldom adds more than this.
                self.request
                    .reserve(unshaped_size + unshaped_size / 2 + 1024);
                shape = self.write_spans(
                    part,
                    members.into(),
                    is_divided || optional_count < optional_spans.len(),
                );
                let written_slice = self.request.get(self.start_offset..)?;
                measured_size = scale_size(written_slice.len());
                if optional_count < optional_spans.len() || !size::is_trivially_small(written_slice)
                {
                    measured_size = measured_size.max(size::measure_trace(written_slice));
                }
            }
            let size_limit = if optional_count <= essential_count {
                size::MAX_TRACE_BYTES
            } else {
                size::SOFT_MAX_TRACE_BYTES
            };
            let estimate_count = || {
                count_fitting_spans(
                    (unshaped_size as f64 * size::SOFT_MAX_TRACE_BYTES as f64
                        / measured_size as f64
                        * 0.95) as usize,
                )
            };
            let remaining_size = get_prefix_size(optional_spans.len())? - unshaped_size;
            let next_count = if measured_size > size_limit {
                may_grow = false;
                let reduced_count = if optional_count <= essential_count {
                    optional_count / 2
                } else {
                    estimate_count().min(optional_count - 1)
                };
                Some(reduced_count)
                    .filter(|reduced_count| (min_count..optional_count).contains(reduced_count))
            } else if may_grow && estimate_count() > optional_count + optional_count / 8 {
                Some(estimate_count())
            } else if may_grow
                && optional_count < optional_spans.len()
                && measured_size.saturating_add(scale_size(remaining_size)) <= size_limit
            {
                Some(optional_spans.len())
            } else {
                return Some((optional_count, shape));
            };
            self.discard_push();
            optional_count = next_count?;
        }
    }

    fn write_spans(
        &mut self,
        part: &Part,
        mut spans: Vec<SpanEntry<'a>>,
        is_divided: bool,
    ) -> StoredShape {
        let history = self.trace.history();
        let is_own_id = part.id == history.own_id();
        let has_seen = |id| history.has_seen_span(id);
        let mut other_spans = None;
        if self.write_mode == WriteMode::Merge
            && is_own_id
            && (is_divided || self.may_have_other_spans())
        {
            let member_ids: BTreeSet<_> = spans.iter().map(|(id, _)| *id).collect();
            let context_spans: Vec<_> = history
                .spans()
                .iter()
                .filter(|(id, span)| !member_ids.contains(id) && is_essential(span))
                .collect();
            other_spans = Some(self.describe_other_spans(part, &context_spans, &has_seen));
            spans.extend(context_spans);
        }
        spans.sort_by_key(|(_, span)| (span.resource.serial_number, span.scope.serial_number));
        let members = spans.into_iter().map(|(id, span)| Member {
            id,
            role: span.role,
            bytes: &span.bytes,
            resource: &span.resource.bytes,
            scope: &span.scope.bytes,
        });
        let held_edges = history
            .spans()
            .iter()
            .filter(|(_, span)| span.role == Role::Edge)
            .take(history.spans().totals().edge_count as usize);
        let edge_spans = history
            .tombstone()
            .into_iter()
            .flat_map(|tombstone| &tombstone.edge_spans)
            .chain(held_edges.map(|(_, span)| &span.bytes))
            .map(|edge_span| &**edge_span);
        let is_partial = match self.write_mode {
            WriteMode::Replace => is_divided || history.has_released_spans(),
            WriteMode::Merge => false,
        };
        let document = Document {
            id: part.id,
            original_trace_id: (!is_own_id).then_some(history.own_id()),
            is_partial: is_partial
                || !is_own_id
                || !self.is_complete
                || self.trace.has_incomplete_turn(),
            members: members.collect(),
            edge_spans: edge_spans.collect(),
            settings: self.settings,
            had_cover: history.push_log().shape.has_cover_span && part.is_open,
            other_spans,
        };
        let write_summary = document.write_to_request(self.request);
        StoredShape {
            root_span_id: write_summary.root_id.filter(|_| is_own_id),
            has_cover_span: write_summary.has_cover,
            has_unlisted_spans: self.has_unlisted_spans,
        }
    }

    /// Whether the ingest may have, now or later, spans that a push of every held span would not
    /// replace.
    fn may_have_other_spans(&self) -> bool {
        self.has_unlisted_spans
            || self.may_end_elsewhere
            || self.trace.history().has_released_spans()
    }

    fn describe_other_spans<'c>(
        &self,
        part: &Part,
        context_spans: &[SpanEntry<'_>],
        contains_span: &'c dyn Fn(SpanId) -> bool,
    ) -> OtherSpans<'c> {
        let history = self.trace.history();
        let has_all_sent_spans = !self.has_unlisted_spans && history.has_all_listed_spans();
        // Another process may have sent a turn's real root, unless a read shows that the turn has
        // not ended.
        let are_turns_proven_open = self
            .trace
            .turns()
            .values()
            .all(|turn| !turn.is_open() || turn.state().read_state == ReadState::Done);
        OtherSpans {
            stored_root: match history.push_log().shape.root_span_id {
                Some(root_span_id) => StoredRoot::Known(root_span_id),
                None if has_all_sent_spans && !self.may_end_elsewhere => StoredRoot::None,
                None => StoredRoot::Unknown,
            },
            contains_span,
            context_span_ids: context_spans.iter().map(|(id, _)| *id).collect(),
            allows_provisional_root: part.is_open
                && (!self.has_unlisted_spans || are_turns_proven_open),
            allows_cover: has_all_sent_spans,
        }
    }
}

/// The bytes of each prefix of `spans`. A push repeats a scope under every resource that has it.
fn compute_cumulative_sizes(spans: &[SpanEntry<'_>]) -> Vec<usize> {
    let mut seen_groups = BTreeSet::new();
    let mut last_group = None;
    let mut total_bytes = 0usize;
    spans
        .iter()
        .map(|(_, span)| {
            let group = (span.resource.serial_number, span.scope.serial_number);
            if last_group.replace(group) != Some(group) && seen_groups.insert(group) {
                total_bytes =
                    total_bytes.saturating_add(span.resource.bytes.len() + span.scope.bytes.len());
            }
            total_bytes = total_bytes.saturating_add(span.bytes.len());
            total_bytes
        })
        .collect()
}

/// The spans that go in the first request of a divided trace: those that give it its root, its tags
/// and its status.
pub fn is_essential(span: &StoredSpan) -> bool {
    match span.role {
        Role::TurnRoot | Role::Edge | Role::Marker => true,
        Role::Plain | Role::GenAi => span.parse_header().is_local_root(),
        Role::Subagent | Role::Chat | Role::Tool => false,
    }
}
