//! Decodes a snapshot, estimates its memory, and validates its spans.

use std::collections::BTreeMap;
use std::fmt;

use prost::Message;

use super::wire::{FORMAT_VERSION, Record, SavedSpan, Snapshot, span_bit};
use crate::budget::{ORIGIN_COST, SESSION_COST, SPAN_COST, TRACE_COST, TURN_COST};
use crate::otlp::span::SpanKey;
use crate::otlp::validate::Validator;
use crate::otlp::{schema, wire};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SnapshotError {
    Malformed,
    UnsupportedVersion(u32),
}

impl fmt::Display for SnapshotError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Malformed => f.write_str("it is not protobuf"),
            Self::UnsupportedVersion(version) => write!(
                f,
                "it has format {version}, and this module reads format {FORMAT_VERSION}"
            ),
        }
    }
}

/// An upper bound on the cost of decoding and holding an encoded snapshot. It allocates nothing.
/// `None` if it cannot be walked to its end, as with a protobuf group, which the decoder would
/// skip.
///
/// The numbers below are the tags of the fields in [`super::wire`].
pub fn estimate_cost(encoded_snapshot: &[u8]) -> Option<usize> {
    fn sum_field_costs(
        message_bytes: &[u8],
        base_cost: usize,
        estimate_field_cost: impl Fn(u32, &[u8]) -> Option<usize>,
    ) -> Option<usize> {
        let mut fields = wire::iter_fields(message_bytes);
        let total_cost = fields.try_fold(base_cost, |total_cost, field| {
            Some(total_cost.saturating_add(estimate_field_cost(field.number, field.as_bytes())?))
        })?;
        fields.remaining_bytes.is_empty().then_some(total_cost)
    }
    let estimate_tombstone_cost = |tombstone_bytes: &[u8]| {
        sum_field_costs(tombstone_bytes, TRACE_COST, |tag, field_bytes| match tag {
            4 => Some(SPAN_COST),
            // A held trace has each session of its tombstone too.
            14 => Some((field_bytes.len() / 8).saturating_mul(2 * SESSION_COST)),
            _ => Some(0),
        })
    };
    let estimate_trace_cost = |trace_bytes: &[u8]| {
        sum_field_costs(trace_bytes, TRACE_COST, |tag, field_bytes| match tag {
            2 | 11 => Some(SPAN_COST),
            3 => Some(TURN_COST + SESSION_COST),
            6 => estimate_tombstone_cost(field_bytes),
            _ => Some(0),
        })
    };
    sum_field_costs(
        encoded_snapshot,
        encoded_snapshot.len(),
        |tag, field_bytes| match tag {
            2 | 9 => Some(ORIGIN_COST),
            3 => estimate_trace_cost(field_bytes),
            4 => estimate_tombstone_cost(field_bytes),
            _ => Some(0),
        },
    )
}

/// The peak memory of decoding and validating a snapshot of this `cost`. A vector is held twice
/// while it grows.
pub fn estimate_decoding_memory(cost: usize) -> usize {
    cost.saturating_mul(3)
}

pub fn decode_snapshot(encoded_snapshot: &[u8]) -> Result<Snapshot, SnapshotError> {
    let snapshot = Snapshot::decode(encoded_snapshot).map_err(|_| SnapshotError::Malformed)?;
    match snapshot.version {
        FORMAT_VERSION => Ok(snapshot),
        actual_version => Err(SnapshotError::UnsupportedVersion(actual_version)),
    }
}

/// Empties each span that fails validation, or whose resource or scope does, since every later
/// stage trusts its input. The span's flags stay, to show where it may have been sent. Returns the
/// number of such spans.
pub fn clear_invalid_spans(record: &mut Record) -> u64 {
    let Snapshot {
        origins,
        traces,
        tombstones,
        ..
    } = &mut record.snapshot;
    let mut origin_results = BTreeMap::new();
    let mut is_valid_origin = |index: u32, message_spec: &schema::MessageSpec| {
        *origin_results
            .entry((index, message_spec.is_same(&schema::SCOPE_GROUP)))
            .or_insert_with(|| {
                let mut validator = Validator::default();
                origins.get(index as usize).is_some_and(|origin| {
                    validator.validate_message(message_spec, origin, 0).is_ok()
                }) && !validator.needs_repair
            })
    };
    let mut invalid_count = 0;
    let mut tombstones: Vec<_> = tombstones.iter_mut().collect();
    for trace in traces.iter_mut().chain(
        record
            .traces
            .iter_mut()
            .map(|trace_record| &mut trace_record.trace),
    ) {
        tombstones.extend(&mut trace.tombstone);
        for span in &mut trace.spans {
            if !is_valid_span(&span.bytes)
                || !is_valid_origin(span.resource_index, &schema::RESOURCE_GROUP)
                || !is_valid_origin(span.scope_index, &schema::SCOPE_GROUP)
            {
                *span = SavedSpan {
                    bytes: Vec::new(),
                    resource_index: u32::MAX,
                    scope_index: u32::MAX,
                    flags: span.flags,
                };
                invalid_count += 1;
            }
        }
    }
    for edge_span in tombstones
        .into_iter()
        .flat_map(|tombstone| &mut tombstone.edge_spans)
        .filter(|edge_span| !is_valid_span(edge_span))
    {
        edge_span.clear();
        invalid_count += 1;
    }
    invalid_count
}

fn is_valid_span(span_bytes: &[u8]) -> bool {
    let mut validator = Validator::default();
    SpanKey::parse(span_bytes, false, Some(&mut validator)).is_ok() && !validator.needs_repair
}

pub fn count_undelivered_spans(snapshot: &Snapshot) -> u64 {
    snapshot
        .traces
        .iter()
        .flat_map(|trace| &trace.spans)
        .filter(|span| span.flags & span_bit::IS_UNDELIVERED != 0)
        .count() as u64
}
