//! Shrinks a span that is too large for any request. Binary data goes first, then text, then whole
//! fields.

use std::ops::Range;

use crate::otlp::attribute::{self, AnyValue, Attribute};
use crate::otlp::schema::number::{ATTRIBUTES, BOOL, BYTES, STRING};
use crate::otlp::schema::{self, FieldKind, MessageSpec};
use crate::otlp::span::{self, OPERATION_NAME_ATTRIBUTE, SESSION_ID};
use crate::otlp::splice::{Splice, map_fields};
use crate::otlp::wire::{self, Field, Value};

const TRIMMED_KEY: &str = "wholetrace.trimmed";
/// No value is cut below this length, and no shorter run counts as binary data.
const MIN_VALUE_BYTES: usize = 1024;
/// Encoded data is wrapped at 60 columns or more, and a list of words is not.
const MIN_ENCODED_LINE_BYTES: usize = 60;
/// How many bytes of an encoded run are kept. It covers an escape sequence in which the run
/// started.
const KEPT_PREFIX_BYTES: usize = 16;
/// Assembly, tokens and cost depend on the attributes with these prefixes.
const ESSENTIAL_PREFIXES: [&str; 8] = [
    OPERATION_NAME_ATTRIBUTE,
    SESSION_ID,
    "nylorun.",
    "glassray.",
    "gen_ai.usage.",
    "gen_ai.request.",
    "gen_ai.response.",
    "error.",
];
/// For each pass of [`drop_fields`]: whether it drops essential attributes, and the smallest field
/// that it drops.
const DROP_PASSES: [(bool, usize); 4] = [
    (false, MIN_VALUE_BYTES / 2),
    (false, 0),
    (true, MIN_VALUE_BYTES / 2),
    (true, 0),
];

/// Returns a smaller copy of `span`, marked `wholetrace.trimmed`, or `None` if nothing more can be
/// removed.
///
/// Shaping and JSON make a span larger, so call it again while the result does not fit in
/// `max_request_bytes`.
pub fn trim_span(span: &[u8], max_request_bytes: usize) -> Option<Vec<u8>> {
    let target_bytes = (span.len().min(max_request_bytes) / 2).max(2 * MIN_VALUE_BYTES);
    let is_smaller = |trimmed_span: &Vec<u8>| trimmed_span.len() + MIN_VALUE_BYTES / 2 < span.len();
    let mut trimmed_span = remove_binary_data(span).filter(is_smaller).or_else(|| {
        let shortened_span =
            truncate_long_values(span, target_bytes).unwrap_or_else(|| span.into());
        Some(drop_fields(shortened_span, target_bytes)).filter(is_smaller)
    })?;
    if span::find_span_attribute(&trimmed_span, TRIMMED_KEY).is_none() {
        attribute::put_attribute(
            &mut trimmed_span,
            ATTRIBUTES,
            TRIMMED_KEY.as_bytes(),
            |output| wire::put_field(output, BOOL, Value::Varint(1)),
        );
    }
    Some(trimmed_span)
}

/// Takes a field's kind and payload, and may return a new payload.
type Replacer<'a> = dyn FnMut(FieldKind, &[u8]) -> Option<Vec<u8>> + 'a;

/// Calls `replacer` for each field of at least `MIN_VALUE_BYTES`, and recurses into the messages
/// that it does not replace. `None` if nothing was replaced.
fn rewrite_message(
    message_spec: &MessageSpec,
    bytes: &[u8],
    replacer: &mut Replacer<'_>,
) -> Option<Vec<u8>> {
    map_fields(bytes, |field| {
        let spec = message_spec
            .get_field(field.number)
            .filter(|_| field.as_bytes().len() >= MIN_VALUE_BYTES)?;
        replacer(spec.kind, field.as_bytes()).or_else(|| match spec.kind {
            FieldKind::Message(nested_spec) => {
                rewrite_message(nested_spec, field.as_bytes(), replacer)
            }
            _ => None,
        })
    })
}

fn is_any_value_field(kind: FieldKind) -> bool {
    matches!(kind, FieldKind::Message(message_spec) if message_spec.is_same(&schema::ANY_VALUE))
}

fn format_placeholder(removed_bytes: usize) -> Vec<u8> {
    format!("[{removed_bytes} bytes removed]").into_bytes()
}

/// Replaces each of `ranges`, which are in order and do not overlap, by a placeholder. `None` if
/// there are none.
fn remove_ranges(text: &[u8], ranges: impl IntoIterator<Item = Range<usize>>) -> Option<Vec<u8>> {
    let mut splice = Splice::new(text);
    for range in ranges {
        splice
            .replace_range(range.clone())
            .extend(format_placeholder(range.len()));
    }
    splice.into_output()
}

fn remove_binary_data(span: &[u8]) -> Option<Vec<u8>> {
    rewrite_message(&schema::SPAN, span, &mut |kind, payload| match kind {
        FieldKind::Text => remove_ranges(payload, find_encoded_runs(payload)),
        _ if is_any_value_field(kind) => {
            let bytes_field = AnyValue(payload)
                .find_variant()
                .filter(|field| field.number == BYTES)?;
            Some(wire::encode_field(
                STRING,
                &format_placeholder(bytes_field.as_bytes().len()),
            ))
        }
        _ => None,
    })
}

/// Finds base64 and hex in plain text or JSON text, wrapped into lines or not.
fn find_encoded_runs(text: &[u8]) -> Vec<Range<usize>> {
    let mut encoded_ranges = Vec::new();
    let mut start_index = 0;
    while start_index < text.len() {
        let run_length = measure_encoded_run(text.get(start_index..).unwrap_or_default());
        let encoded_run = text
            .get(start_index..start_index + run_length)
            .unwrap_or_default();
        // A run of one repeated character is not encoded data, unless it follows `base64,`.
        let has_distinct_bytes = || {
            encoded_run
                .iter()
                .any(|byte| Some(byte) != encoded_run.first())
        };
        if run_length >= MIN_VALUE_BYTES
            && (text
                .get(..start_index)
                .is_some_and(|preceding_text| preceding_text.ends_with(b"base64,"))
                || has_distinct_bytes())
        {
            let prefix = encoded_run.get(..KEPT_PREFIX_BYTES).unwrap_or_default();
            encoded_ranges.push(
                start_index + prefix.strip_suffix(b"\\").unwrap_or(prefix).len()
                    ..start_index + run_length,
            );
        }
        start_index += run_length + 1;
    }
    encoded_ranges
}

fn measure_encoded_run(text: &[u8]) -> usize {
    let mut remaining_bytes = text;
    let mut line_bytes = 0;
    loop {
        let may_wrap = line_bytes >= MIN_ENCODED_LINE_BYTES;
        remaining_bytes = match remaining_bytes {
            [
                b'A'..=b'Z' | b'a'..=b'z' | b'0'..=b'9' | b'+' | b'/' | b'-' | b'_' | b'=',
                remaining_bytes @ ..,
            ]
            | [b'\\', b'/', remaining_bytes @ ..] => {
                line_bytes += 1;
                remaining_bytes
            }
            [b'\r', b'\n', remaining_bytes @ ..]
            | [b'\n', remaining_bytes @ ..]
            | [b'\\', b'r', b'\\', b'n', remaining_bytes @ ..]
            | [b'\\', b'n', remaining_bytes @ ..]
                if may_wrap =>
            {
                line_bytes = 0;
                remaining_bytes
            }
            _ => return text.len() - remaining_bytes.len(),
        };
    }
}

/// Cuts the longest values to one length, so that the span has about `target_bytes`. A list or a
/// map becomes JSON text.
fn truncate_long_values(span: &[u8], target_bytes: usize) -> Option<Vec<u8>> {
    let mut value_lengths = Vec::new();
    rewrite_message(&schema::SPAN, span, &mut |kind, payload| {
        (is_any_value_field(kind) || matches!(kind, FieldKind::Text)).then(|| {
            value_lengths.push(payload.len());
            Vec::new()
        })
    });
    let max_value_bytes =
        compute_max_value_bytes(value_lengths, span.len().saturating_sub(target_bytes));
    rewrite_message(&schema::SPAN, span, &mut |kind, payload| match kind {
        _ if payload.len() <= max_value_bytes => None,
        FieldKind::Text => remove_middle_range(payload, max_value_bytes),
        _ if is_any_value_field(kind) => {
            let text = AnyValue(payload).to_text();
            Some(wire::encode_field(
                STRING,
                &remove_middle_range(&text, max_value_bytes).unwrap_or(text),
            ))
        }
        _ => None,
    })
}

/// The largest length that removes `excess_bytes` if every longer value is cut to it.
fn compute_max_value_bytes(mut value_lengths: Vec<usize>, excess_bytes: usize) -> usize {
    value_lengths.sort_unstable_by(|left_length, right_length| right_length.cmp(left_length));
    let mut cut_bytes = 0;
    for (length, cut_count) in value_lengths.iter().zip(1..) {
        cut_bytes += length;
        let max_value_bytes = cut_bytes.saturating_sub(excess_bytes) / cut_count;
        if max_value_bytes
            >= value_lengths
                .get(cut_count)
                .copied()
                .unwrap_or(MIN_VALUE_BYTES)
        {
            return max_value_bytes;
        }
    }
    MIN_VALUE_BYTES
}

/// Removes the middle of `text`, since a prompt has its instructions at one end and its question at
/// the other. `None` if it has at most `max_bytes`.
fn remove_middle_range(text: &[u8], max_bytes: usize) -> Option<Vec<u8>> {
    /// Covers the placeholder, the value's header and the move of a cut to a boundary.
    const OVERHEAD_BYTES: usize = 64;
    if text.len() <= max_bytes {
        return None;
    }
    let kept_bytes = max_bytes.saturating_sub(OVERHEAD_BYTES) / 2;
    remove_ranges(
        text,
        Some(find_boundary(text, kept_bytes)..find_boundary(text, text.len() - kept_bytes)),
    )
}

/// The first index from `index` on that divides neither a UTF-8 character nor a JSON escape
/// sequence.
fn find_boundary(text: &[u8], index: usize) -> usize {
    let mut escape_end = 0;
    for start_index in memchr::memchr_iter(b'\\', text.get(..index).unwrap_or_default()) {
        if start_index >= escape_end {
            escape_end = start_index
                + match text.get(start_index + 1..).unwrap_or_default() {
                    [
                        b'u',
                        b'd' | b'D',
                        b'8' | b'9' | b'a' | b'b' | b'A' | b'B',
                        ..,
                    ] => 12,
                    [b'u', ..] => 6,
                    _ => 2,
                };
        }
    }
    let is_char_boundary = |index: &usize| text.get(*index).is_some_and(|byte| byte & 0xc0 != 0x80);
    (index.max(escape_end)..text.len())
        .find(is_char_boundary)
        .unwrap_or(text.len())
}

/// Drops attributes, events, links and unknown fields until the span has at most `target_bytes`.
/// Large ones go first.
fn drop_fields(mut span: Vec<u8>, target_bytes: usize) -> Vec<u8> {
    let is_optional = |field: &Field<'_>| {
        schema::SPAN
            .get_field(field.number)
            .is_none_or(|spec| spec.repeated)
    };
    let is_essential_key = |key: &[u8]| {
        ESSENTIAL_PREFIXES
            .iter()
            .any(|prefix| key.starts_with(prefix.as_bytes()))
    };
    let is_essential = |field: &Field<'_>| {
        field.number == ATTRIBUTES && is_essential_key(Attribute::parse(field.as_bytes()).key)
    };
    let mut excess_bytes = span.len().saturating_sub(target_bytes);
    // A pass for each class of field needs no list of the fields, which may number millions.
    for (drops_essential, min_field_bytes) in DROP_PASSES {
        if excess_bytes == 0 {
            return span;
        }
        let mut retained_fields = Vec::new();
        for field in wire::iter_fields(&span) {
            let is_candidate = is_optional(&field) && field.raw_bytes.len() >= min_field_bytes;
            if excess_bytes > 0 && is_candidate && (drops_essential || !is_essential(&field)) {
                excess_bytes = excess_bytes.saturating_sub(field.raw_bytes.len());
            } else {
                retained_fields.extend_from_slice(field.raw_bytes);
            }
        }
        span = retained_fields;
    }
    span
}
