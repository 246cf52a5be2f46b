//! Redacts state from another assembler, which may have had other rules, or no redaction at all.

use std::collections::BTreeMap;

use super::wire::{SavedTombstone, Snapshot};
use crate::otlp::span::is_edge_scope;
use crate::redaction::{MessagePart, Redactor, RulesFingerprint};

/// Whether every span of `snapshot` was redacted under `rules_fingerprint`.
fn is_redacted_under(snapshot: &Snapshot, rules_fingerprint: RulesFingerprint) -> bool {
    let held_tombstones = snapshot
        .traces
        .iter()
        .filter_map(|trace| trace.tombstone.as_ref());
    (0..snapshot.origins.len())
        .all(|index| snapshot.get_origin_rules_fingerprint(index) == rules_fingerprint)
        && !held_tombstones
            .chain(&snapshot.tombstones)
            .any(|tombstone| has_stale_edges(tombstone, rules_fingerprint))
}

/// Scans only what was redacted under other rules than the redactor's. Returns whether there was
/// any.
pub fn redact_snapshot(snapshot: &mut Snapshot, redactor: &mut Redactor<'_>) -> bool {
    let rules_fingerprint = redactor.compute_fingerprint();
    if is_redacted_under(snapshot, rules_fingerprint) {
        return false;
    }
    redact_held_spans(snapshot, rules_fingerprint, redactor);
    let held_tombstones = snapshot
        .traces
        .iter_mut()
        .filter_map(|trace| trace.tombstone.as_mut());
    for tombstone in held_tombstones
        .chain(&mut snapshot.tombstones)
        .filter(|tombstone| has_stale_edges(tombstone, rules_fingerprint))
    {
        for edge_span in &mut tombstone.edge_spans {
            redact_span_in_place(MessagePart::EdgeSpan, edge_span, redactor);
        }
        tombstone.edge_rules_fingerprint = rules_fingerprint.0;
    }
    true
}

fn has_stale_edges(tombstone: &SavedTombstone, rules_fingerprint: RulesFingerprint) -> bool {
    !tombstone.edge_spans.is_empty() && tombstone.edge_rules_fingerprint != rules_fingerprint.0
}

fn redact_held_spans(
    snapshot: &mut Snapshot,
    rules_fingerprint: RulesFingerprint,
    redactor: &mut Redactor<'_>,
) {
    let Snapshot {
        origins,
        origin_rules_fingerprints: origin_rules,
        traces,
        ..
    } = snapshot;
    let is_stale = |index: u32| origin_rules.get(index as usize) != Some(&rules_fingerprint.0);
    let original_origin_count = origins.len();
    // The same bytes can be one span's resource and another's scope, so a changed origin gets a new
    // index.
    let mut remapped_indexes = BTreeMap::new();
    for span in traces.iter_mut().flat_map(|trace| &mut trace.spans) {
        if is_stale(span.scope_index) {
            let is_edge = origins
                .get(span.scope_index as usize)
                .is_some_and(|scope| is_edge_scope(scope));
            redact_span_in_place(
                if is_edge {
                    MessagePart::EdgeSpan
                } else {
                    MessagePart::Span
                },
                &mut span.bytes,
                redactor,
            );
        }
        for (index, part) in [
            (&mut span.resource_index, MessagePart::Resource),
            (&mut span.scope_index, MessagePart::Scope),
        ] {
            *index = *remapped_indexes.entry((*index, part)).or_insert_with(|| {
                origins
                    .get(*index as usize)
                    .filter(|_| is_stale(*index))
                    .and_then(|origin| redactor.redact_part(part, origin))
                    .map_or(*index, |redacted_origin| {
                        origins.push(redacted_origin);
                        origins.len() as u32 - 1
                    })
            });
        }
    }
    for (index, origin) in (0..).zip(origins.iter_mut().take(original_origin_count)) {
        if [MessagePart::Resource, MessagePart::Scope]
            .into_iter()
            .all(|part| remapped_indexes.get(&(index, part)) != Some(&index))
        {
            *origin = Vec::new();
        }
    }
    *origin_rules = vec![rules_fingerprint.0; origins.len()];
}

fn redact_span_in_place(part: MessagePart, span: &mut Vec<u8>, redactor: &mut Redactor<'_>) {
    if let Some(mut redacted_span) = redactor.redact_part(part, span) {
        redacted_span.shrink_to_fit();
        *span = redacted_span;
    }
}
