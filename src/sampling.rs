//! Which traces are sent, when `sample.rate` is below 1.

use twox_hash::XxHash3_64;

use crate::config::Sample;
use crate::glassray::summary;
use crate::ids::TraceId;
use crate::otlp::span::{Role, SpanHeader};

/// Replicas and later modules must make the same decision, so this never changes. It differs from
/// the shard hash's seed, so that each assembler keeps the same fraction.
const SAMPLING_HASH_SEED: u64 = u64::from_be_bytes(*b"sampling");

/// Whether to send a trace that has had no push yet. More spans can change the result from false to
/// true, but not back.
pub fn should_keep_trace<'a>(
    sample_settings: &Sample,
    id: TraceId,
    spans: impl Iterator<Item = (Role, &'a [u8])> + Clone,
) -> bool {
    let iter_span_bytes = || spans.clone().map(|(_, span)| span);
    is_sampled(id, sample_settings.rate)
        || spans.clone().any(|(role, span)| has_failed(role, span))
        || sample_settings
            .keep_slower_than
            .is_some_and(|duration_threshold| {
                summary::compute_duration(iter_span_bytes()) > duration_threshold.0
            })
        || sample_settings
            .keep_costlier_than
            .is_some_and(|cost_threshold| summary::compute_cost(spans.clone()) > cost_threshold)
}

/// Only a turn's root has the attribute `nylorun.turn.status`.
fn has_failed(role: Role, span: &[u8]) -> bool {
    match role {
        Role::TurnRoot => summary::has_failed(span),
        _ => SpanHeader::parse(span).has_failed(),
    }
}

/// The id is hashed, since a caller's id may be a counter or a time. A trace sampled at
/// `sample_rate` is sampled at every higher rate.
pub fn is_sampled(id: TraceId, sample_rate: f64) -> bool {
    const HASH_BIT_COUNT: u32 = f64::MANTISSA_DIGITS;
    let hash =
        XxHash3_64::oneshot_with_seed(SAMPLING_HASH_SEED, &id.0) >> (u64::BITS - HASH_BIT_COUNT);
    (hash as f64) < sample_rate * (1_u64 << HASH_BIT_COUNT) as f64
}
