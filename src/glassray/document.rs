//! The input and the result of shaping.

use std::collections::BTreeSet;

use crate::config::Settings;
use crate::ids::{SpanId, TraceId};
use crate::otlp::span::Role;

#[derive(Clone, Copy)]
pub struct Member<'a> {
    pub id: SpanId,
    pub role: Role,
    pub bytes: &'a [u8],
    pub resource: &'a [u8],
    pub scope: &'a [u8],
}

/// The spans that Glassray is to store under one trace id.
pub struct Document<'a> {
    pub id: TraceId,
    /// The trace that these spans are from, when `id` is a continuation id.
    pub original_trace_id: Option<TraceId>,
    pub is_partial: bool,
    /// Grouped by resource and scope.
    pub members: Vec<Member<'a>>,
    /// The trace's edge spans, oldest first, whether or not they are members.
    pub edge_spans: Vec<&'a [u8]>,
    /// For `redact.hide_content_for` and its allow-list.
    pub settings: &'a Settings,
    /// Whether an earlier push had a cover span, which a merging ingest still stores.
    pub had_cover: bool,
    /// `None` if `members` are the only spans that Glassray will store under `id`.
    pub other_spans: Option<OtherSpans<'a>>,
}

/// The spans that the ingest merges a document with: those of earlier and later requests.
pub struct OtherSpans<'a> {
    pub stored_root: StoredRoot,
    /// Whether the span with this id has been sent, or is about to be.
    pub contains_span: &'a dyn Fn(SpanId) -> bool,
    /// The ids of the members that other requests carry. Shaping reads those spans, and does not
    /// write them.
    pub context_span_ids: BTreeSet<SpanId>,
    /// False if a provisional span could replace its turn's real root, or a fuller provisional one.
    pub allows_provisional_root: bool,
    /// False if a cover span would replace one that covers more turns.
    pub allows_cover: bool,
}

/// The parentless span that the ingest has stored for a trace.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StoredRoot {
    None,
    Known(SpanId),
    /// Another process may have sent a root, or may send one later.
    Unknown,
}

/// The decisions of one push that later pushes of the trace must repeat.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct WriteSummary {
    pub root_id: Option<SpanId>,
    pub has_cover: bool,
}
