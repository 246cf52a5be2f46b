//! The ingest's stored traces, its request history, and detected invariant violations.

use std::collections::{HashMap, HashSet};
use std::time::Instant;

use hyper::HeaderMap;

use super::StoredTrace;
use crate::otlp::{Id, Span, get_scalar, to_hex};
use crate::turn::Turn;

/// One request to the ingest, with any response status.
#[derive(Clone, Debug)]
pub struct IngestAttempt {
    pub received_at: Instant,
    /// 0 when the reply was lost.
    pub status: u16,
    pub headers: HeaderMap,
    pub trace_ids: Vec<Id>,
}

#[derive(Default)]
pub struct IngestStore {
    /// The latest push of each trace id, merged with the earlier ones if the ingest merges.
    pub traces: HashMap<Id, StoredTrace>,
    pub attempts: Vec<IngestAttempt>,
    /// The number of check requests. They bypass fault injection and are not in `attempts`.
    pub check_count: usize,
    /// The decompressed body of every request, if `IngestOptions::records_bodies` is set.
    pub received_bytes: Vec<u8>,
    /// The span count of each stored push, by trace id.
    pub push_span_counts: HashMap<Id, Vec<usize>>,
    /// Pushes that erased a span, duplicated one, had no single root, had an unnecessary synthetic
    /// span, or overtook another push of their trace.
    pub violations: Vec<String>,
    /// Peak number of concurrent delayed pushes.
    pub peak_in_flight: usize,
    /// Total size of valid pushes as uncompressed protobuf, regardless of response status.
    pub protobuf_bytes: usize,
    in_flight_trace_ids: Vec<Id>,
    merges_pushes: bool,
}

impl IngestStore {
    pub(super) fn new(merges_pushes: bool) -> Self {
        Self {
            merges_pushes,
            ..Self::default()
        }
    }

    /// Whether the trace `trace_id` has all of `spans`.
    pub fn has_spans(&self, trace_id: &[u8], spans: &[Span]) -> bool {
        self.traces.get(trace_id).is_some_and(|trace| {
            let stored_ids = trace.collect_span_ids();
            spans.iter().all(|span| stored_ids.contains(&span.span_id))
        })
    }

    /// The number of `turns` that are complete under their original trace id.
    pub fn count_complete_turns(&self, turns: &[Turn]) -> usize {
        turns
            .iter()
            .filter(|turn| self.has_spans(&turn.trace_id, &turn.spans))
            .count()
    }

    /// The number of traces that contain each span id.
    pub fn count_span_copies(&self) -> HashMap<&Id, usize> {
        let mut copy_counts = HashMap::new();
        for span in self.traces.values().flat_map(|trace| &trace.spans) {
            *copy_counts.entry(&span.span_id).or_default() += 1;
        }
        copy_counts
    }

    /// The number of `spans` are in no trace.
    pub fn count_missing_spans(&self, spans: &[Span]) -> usize {
        let copy_counts = self.count_span_copies();
        spans
            .iter()
            .filter(|span| !copy_counts.contains_key(&span.span_id))
            .count()
    }

    /// The traces that are marked as continuations of `trace_id`.
    pub fn list_continuations(&self, trace_id: &[u8]) -> Vec<StoredTrace> {
        let original_id = to_hex(trace_id);
        self.traces
            .values()
            .filter(|trace| trace.get_tag("wholetrace.continues") == original_id)
            .cloned()
            .collect()
    }

    pub(super) fn write_traces(&mut self, traces: Vec<StoredTrace>) {
        for mut trace in traces {
            self.push_span_counts
                .entry(trace.id.clone())
                .or_default()
                .push(trace.spans.len());
            let previous_trace = self.traces.remove(&trace.id);
            if let Some(previous_trace) = previous_trace.as_ref().filter(|_| self.merges_pushes) {
                trace.merge_trace(previous_trace);
            }
            let ids = trace.collect_span_ids();
            let all_ids: HashSet<_> = trace.iter_all_spans().map(|span| &span.span_id).collect();
            let parent_ids: HashSet<_> = trace
                .iter_all_spans()
                .map(|span| &span.parent_span_id)
                .collect();
            let root_count = trace
                .iter_all_spans()
                .filter(|span| span.parent_span_id.is_empty())
                .count();
            let mut provisional_spans = trace
                .synthetic_spans
                .iter()
                .filter(|span| get_scalar(&span.attributes, "wholetrace.made") != "cover");
            let mut previous_synthetic_spans = previous_trace
                .iter()
                .flat_map(|previous_trace| &previous_trace.synthetic_spans);
            let invariant_checks = [
                (root_count != 1, "has no root, or several"),
                (
                    provisional_spans.any(|span| !parent_ids.contains(&span.span_id)),
                    "has a provisional span with no child",
                ),
                (
                    previous_trace.as_ref().is_some_and(|previous_trace| {
                        !previous_trace.collect_span_ids().is_subset(&ids)
                    }),
                    "erased spans",
                ),
                (
                    previous_synthetic_spans.any(|span| !all_ids.contains(&span.span_id)),
                    "lacks a made span that a merge would keep",
                ),
                (ids.len() < trace.spans.len(), "has a span twice"),
                (
                    trace
                        .synthetic_spans
                        .iter()
                        .any(|span| ids.contains(&span.span_id)),
                    "has a made span beside the real one",
                ),
                (
                    self.in_flight_trace_ids.contains(&trace.id),
                    "overlapped another",
                ),
            ];
            let violated_checks = invariant_checks
                .into_iter()
                .filter(|(is_violated, _)| *is_violated);
            self.violations.extend(
                violated_checks
                    .map(|(_, violation)| format!("a push of {} {violation}", to_hex(&trace.id))),
            );
            self.traces.insert(trace.id.clone(), trace);
        }
    }

    pub(super) fn add_in_flight_traces(&mut self, trace_ids: &[Id]) {
        self.in_flight_trace_ids.extend_from_slice(trace_ids);
        self.peak_in_flight = self.peak_in_flight.max(self.in_flight_trace_ids.len());
    }

    pub(super) fn remove_in_flight_traces(&mut self, trace_ids: &[Id]) {
        for id in trace_ids {
            let index = self
                .in_flight_trace_ids
                .iter()
                .position(|in_flight_id| in_flight_id == id)
                .expect("the push is in flight");
            self.in_flight_trace_ids.swap_remove(index);
        }
    }
}
