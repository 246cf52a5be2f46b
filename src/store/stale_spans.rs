//! Redacts the spans that were stored under earlier rules, in bounded steps, before their trace is
//! pushed.
//!
//! Nothing is scanned when the rules change. So a trace that is never pushed again costs nothing.

use std::collections::BTreeMap;
use std::rc::Rc;

use super::events::DirtyLevel;
use super::trace::Trace;
use super::trace_store::TraceStore;
use crate::ids::{SpanId, TraceId};
use crate::metrics::MetricBuffer;
use crate::redaction::{MessagePart, RulesFingerprint, redact_part};
use crate::time::Instant;

/// Bounds one step. A single span is never divided.
const MAX_BYTES_PER_STEP: usize = 256 << 10;

/// The next spans of one trace to redact. The edge spans of its tombstone are redacted with the
/// first.
#[derive(Clone)]
pub struct StaleSpans {
    span_ids: Vec<SpanId>,
    /// The size of what will be scanned, resources and scopes included.
    pub scan_bytes: usize,
    /// Whether the trace has no other stale span.
    is_last: bool,
}

/// `None` if all that a push of `trace` could include was redacted under `rules_fingerprint`.
pub fn find_stale_spans(trace: &Trace, rules_fingerprint: RulesFingerprint) -> Option<StaleSpans> {
    let history = trace.history();
    let tombstone = history
        .tombstone()
        .filter(|tombstone| tombstone.has_stale_edges(rules_fingerprint));
    let edge_bytes = tombstone
        .iter()
        .flat_map(|tombstone| &tombstone.edge_spans)
        .map(|edge_span| edge_span.len())
        .sum();
    let mut stale_spans = StaleSpans {
        span_ids: Vec::new(),
        scan_bytes: edge_bytes,
        is_last: true,
    };
    let mut last_group = None;
    for (id, span) in history
        .spans()
        .iter()
        .filter(|(_, span)| span.rules_fingerprint() != rules_fingerprint)
    {
        if stale_spans.scan_bytes >= MAX_BYTES_PER_STEP {
            stale_spans.is_last = false;
            break;
        }
        let origin_group = Some((span.resource.serial_number, span.scope.serial_number));
        if std::mem::replace(&mut last_group, origin_group) != origin_group {
            stale_spans.scan_bytes += span.resource.bytes.len() + span.scope.bytes.len();
        }
        stale_spans.scan_bytes += span.bytes.len();
        stale_spans.span_ids.push(id);
    }
    (tombstone.is_some() || !stale_spans.span_ids.is_empty()).then_some(stale_spans)
}

pub fn redact_stale_spans(
    store: &mut TraceStore,
    id: TraceId,
    stale_spans: &StaleSpans,
    metrics: &mut MetricBuffer,
    now: Instant,
) {
    let settings = store.settings().clone();
    let rules_fingerprint = store.rules_fingerprint();
    let mut new_origins = BTreeMap::new();
    let mut replacements = Vec::with_capacity(stale_spans.span_ids.len());
    for span_id in &stale_spans.span_ids {
        let Some(span) = store
            .get(id)
            .and_then(|trace| trace.history().spans().get(*span_id))
        else {
            continue;
        };
        let redacted_bytes = redact_part(
            MessagePart::from_role(span.role),
            &span.bytes,
            &settings,
            metrics,
        );
        let origins = [
            (MessagePart::Resource, span.resource.clone()),
            (MessagePart::Scope, span.scope.clone()),
        ];
        let [resource, scope] = origins.map(|(message_part, origin)| {
            let redact_origin = || {
                let redacted_bytes = redact_part(message_part, &origin.bytes, &settings, metrics);
                store.origins.intern_origin(
                    redacted_bytes.as_deref().unwrap_or(&origin.bytes),
                    rules_fingerprint,
                )
            };
            Rc::clone(
                new_origins
                    .entry((message_part, origin.serial_number))
                    .or_insert_with(redact_origin),
            )
        });
        replacements.push((*span_id, redacted_bytes, resource, scope));
    }
    store.update_trace(id, now, |trace| {
        trace.history_mut().edit_tombstone(|tombstone| {
            tombstone.redact_edges(rules_fingerprint, |edge_span| {
                redact_part(MessagePart::EdgeSpan, edge_span, &settings, metrics)
            });
        });
        for (span_id, redacted_bytes, resource, scope) in replacements {
            trace.history_mut().edit_span(span_id, |span| {
                if let Some(redacted_bytes) = redacted_bytes {
                    span.bytes = redacted_bytes.into();
                }
                span.resource = resource;
                span.scope = scope;
            });
        }
    });
    // Only once, since each such record has the whole trace.
    if stale_spans.is_last {
        store.mark_dirty(id, DirtyLevel::WholeEntry);
    }
}
