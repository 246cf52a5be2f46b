//! Glassray silently skips a trace over 16 MiB. wholetrace assumes that it measures the JSON
//! encoding.

use crate::otlp::json_size;
use crate::otlp::request::iter_spans;

const BYTES_PER_MIB: usize = 1 << 20;
/// The maximum size that is sent under one trace id.
pub const MAX_TRACE_BYTES: usize = 16 * BYTES_PER_MIB - BYTES_PER_MIB / 4;
/// The limit for ordinary spans. The remainder is reserved for the root, which arrives last.
pub const SOFT_MAX_TRACE_BYTES: usize = 15 * BYTES_PER_MIB;

/// The maximum JSON bytes for one protobuf byte. The worst case is an empty attribute: 2 bytes
/// become 22.
const MAX_JSON_EXPANSION: usize = 11;
/// For fields with default values, which Glassray's own JSON encoding may include.
const MARGIN_BYTES_PER_SPAN: usize = 128;

/// Whether `request` is below the soft limit at any expansion, so that [`measure_trace`] is not
/// needed.
pub fn is_trivially_small(request: &[u8]) -> bool {
    // A span has at least 24 bytes, for its two ids.
    request.len() <= SOFT_MAX_TRACE_BYTES / (MAX_JSON_EXPANSION + MARGIN_BYTES_PER_SPAN / 24)
}

/// Returns an upper bound on the size that Glassray measures for `request`.
pub fn measure_trace(request: &[u8]) -> usize {
    // Spans are counted in `request`, so that synthetic ones are included.
    let margin_bytes = iter_spans(request).count() * MARGIN_BYTES_PER_SPAN;
    if request.len() > MAX_TRACE_BYTES {
        request.len()
    } else {
        json_size::measure_request(request) + margin_bytes
    }
}
