//! Decodes an export request, in either encoding, into a batch of validated spans.

use std::borrow::Cow;

use super::batch::{Batch, GROUP_OVERHEAD_BYTES, SPAN_OVERHEAD_BYTES};
use super::encoding::Encoding;
use super::error::DecodeError;
use super::json_in;
use super::rejected::RejectionSummary;
use super::repair::Repairer;
use super::request::iter_spans;
use super::schema::{self, MessageSpec, number::*};
use super::span::{SpanKey, is_edge_scope};
use super::utf8::{Utf8Repairer, compute_max_growth};
use super::validate::{
    MAX_FIELD_COUNT, MAX_ORIGIN_BYTES, ValidationError, Validator, check_fields_consumed,
};
use super::wire::{self, Value};

/// The encoded size of a trace id and a span id, with their tags and lengths.
const MIN_SPAN_BYTES: usize = 28;
/// Capacity for the entries that the caller appends to a batch.
const SPARE_CAPACITY: usize = 256;

pub struct DecodedExport {
    pub batch: Batch,
    pub rejections: RejectionSummary,
}

/// Fails only if the request as a whole cannot be read, or its batch would be over
/// `max_batch_bytes`. A JSON body that is passed by value is freed before the batch is allocated.
pub fn decode_export<'a>(
    encoding: Encoding,
    body: impl Into<Cow<'a, [u8]>>,
    max_batch_bytes: usize,
) -> Result<DecodedExport, DecodeError> {
    match encoding {
        Encoding::Protobuf => {
            build_batch::<true>(&body.into(), RejectionSummary::default(), max_batch_bytes)
        }
        Encoding::Json => {
            let (protobuf, rejections) = json_in::transcode_body(body.into(), max_batch_bytes)?;
            build_batch::<false>(&protobuf, rejections, max_batch_bytes)
        }
    }
}

/// Returns the peak memory of [`decode_export`] for a body of `body_bytes` passed by value. It
/// includes the batch, and excludes the body.
pub fn estimate_decode_memory(
    encoding: Encoding,
    body_bytes: usize,
    max_batch_bytes: usize,
) -> usize {
    // A resource, a scope and their repaired copies; or serde_json's stacks of open brackets.
    let fixed_bytes = body_bytes.saturating_mul(32).min(6 << 20) + 4096;
    let buffer_bytes = match encoding {
        // The batch, where the smallest span grows by a factor of 2.5, and one span under repair.
        Encoding::Protobuf => body_bytes
            .saturating_add(body_bytes)
            .saturating_add(body_bytes / 2)
            .min(max_batch_bytes)
            .saturating_add(body_bytes),
        // The protobuf output, and serde_json's unescaping buffer at the moment that it doubles.
        Encoding::Json => body_bytes.saturating_mul(4),
    };
    buffer_bytes.saturating_add(fixed_bytes)
}

/// `CHECK` is false for protobuf from the JSON transcoder, which is valid by construction.
fn build_batch<const CHECK: bool>(
    body: &[u8],
    rejections: RejectionSummary,
    max_batch_bytes: usize,
) -> Result<DecodedExport, DecodeError> {
    let mut batch = Batch::with_capacity(
        estimate_batch_size(body)
            .min(max_batch_bytes)
            .saturating_add(SPARE_CAPACITY),
    );
    let mut repairer = Repairer {
        rejections,
        utf8_repairer: Utf8Repairer::default(),
    };
    let locate_error = |(error, invalid_bytes): (ValidationError, &[u8])| {
        let offset = invalid_bytes.as_ptr().addr() - body.as_ptr().addr();
        DecodeError::InvalidRequest(format!(
            "not an OTLP trace export at byte {offset}: {error}"
        ))
    };
    extract_own_fields(&schema::REQUEST, body, RESOURCE_SPANS, &mut repairer)
        .map_err(locate_error)?;
    for resource in wire::iter_payloads(body, RESOURCE_SPANS) {
        // A resource or a scope is added to the batch with its first span, so an empty one costs
        // nothing.
        let mut pending_resource = Some(
            extract_own_fields(
                &schema::RESOURCE_GROUP,
                resource,
                SCOPE_SPANS,
                &mut repairer,
            )
            .map_err(locate_error)?,
        );
        for scope in wire::iter_payloads(resource, SCOPE_SPANS) {
            let mut pending_scope = Some(
                extract_own_fields(&schema::SCOPE_GROUP, scope, SPANS, &mut repairer)
                    .map_err(locate_error)?,
            );
            let has_edge_scope = pending_scope.as_deref().is_some_and(is_edge_scope);
            for span in wire::iter_payloads(scope, SPANS) {
                let (key, span) = match read_span::<CHECK>(span, has_edge_scope, &mut repairer) {
                    Ok(parsed_span) => parsed_span,
                    Err(error) => {
                        repairer.rejections.add_span(error);
                        continue;
                    }
                };
                let measure_group = |own_bytes: &Option<Vec<u8>>| {
                    own_bytes
                        .as_ref()
                        .map_or(0, |own_bytes| GROUP_OVERHEAD_BYTES + own_bytes.len())
                };
                let added_bytes = measure_group(&pending_resource)
                    + measure_group(&pending_scope)
                    + SPAN_OVERHEAD_BYTES
                    + span.len();
                if added_bytes > max_batch_bytes - batch.as_view().0.len() {
                    return Err(DecodeError::TooLarge);
                }
                if let Some(own_bytes) = pending_resource.take() {
                    batch.push_resource(&own_bytes);
                }
                if let Some(own_bytes) = pending_scope.take() {
                    batch.push_scope(&own_bytes);
                }
                batch.push_span(key, &span);
            }
        }
    }
    Ok(DecodedExport {
        batch,
        rejections: repairer.rejections,
    })
}

/// Returns an upper bound on the size of the batch for `body`, so that it is allocated once.
fn estimate_batch_size(body: &[u8]) -> usize {
    let span_count = iter_spans(body)
        .filter(|span| span.len() >= MIN_SPAN_BYTES)
        .count();
    // Each span may add a resource and a scope. Each of the three had a header of at least two
    // bytes in the request.
    let overhead_bytes =
        span_count.saturating_mul(SPAN_OVERHEAD_BYTES - 2 + 2 * (GROUP_OVERHEAD_BYTES - 2));
    let max_size = body.len().saturating_mul(5) / 2;
    body.len()
        .saturating_add(overhead_bytes)
        .min(max_size)
        .saturating_add(compute_max_growth(body.len()))
}

/// Returns the span's key, and the span itself or its repaired copy.
#[inline(always)]
fn read_span<'a, const CHECK: bool>(
    span: &'a [u8],
    has_edge_scope: bool,
    repairer: &mut Repairer,
) -> Result<(SpanKey, Cow<'a, [u8]>), ValidationError> {
    let mut validator = Validator::default();
    match SpanKey::parse(
        span,
        has_edge_scope,
        (CHECK || span.len() > MAX_FIELD_COUNT).then_some(&mut validator),
    ) {
        Ok((key, has_zero_parent)) if !has_zero_parent && !validator.needs_repair => {
            Ok((key, span.into()))
        }
        Err(ValidationError::TooManyFields) => Err(ValidationError::TooManyFields),
        _ => repair_span(span, has_edge_scope, repairer),
    }
}

#[cold]
fn repair_span(
    span: &[u8],
    has_edge_scope: bool,
    repairer: &mut Repairer,
) -> Result<(SpanKey, Cow<'static, [u8]>), ValidationError> {
    let repaired_span = repairer.repair_message(&schema::SPAN, span)?;
    Ok((
        SpanKey::parse(
            &repaired_span,
            has_edge_scope,
            Some(&mut Validator::default()),
        )?
        .0,
        repaired_span.into(),
    ))
}

/// Returns the usable fields of `bytes` except the child messages in `child_field_number`. An error
/// has the bytes where it occurred.
fn extract_own_fields<'a>(
    message_spec: &MessageSpec,
    bytes: &'a [u8],
    child_field_number: u32,
    repairer: &mut Repairer,
) -> Result<Vec<u8>, (ValidationError, &'a [u8])> {
    let mut own_bytes = Vec::new();
    let mut fields = wire::iter_fields(bytes);
    for field in (&mut fields).filter(|field| {
        field.number != child_field_number || !matches!(field.value, Value::Bytes(_))
    }) {
        if own_bytes.len() + field.raw_bytes.len() > MAX_ORIGIN_BYTES {
            return Err((ValidationError::OriginTooLarge, field.raw_bytes));
        }
        own_bytes.extend_from_slice(field.raw_bytes);
    }
    check_fields_consumed(&fields).map_err(|error| (error, fields.remaining_bytes))?;
    let mut validator = Validator::default();
    match validator.validate_message(message_spec, &own_bytes, 0) {
        Ok(()) if !validator.needs_repair => Ok(own_bytes),
        _ => repairer
            .repair_message(message_spec, &own_bytes)
            .map_err(|error| (error, bytes)),
    }
}
