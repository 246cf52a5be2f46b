//! JSON text primitives.

use super::wire;

pub(super) fn write_quoted_text(output: &mut Vec<u8>, unescaped_text: &str) {
    output.push(b'"');
    wire::append_bytes(output, unescaped_text.as_bytes());
    output.push(b'"');
}

/// Writes `text` as a JSON string. It must be valid UTF-8, as every string in a validated message
/// is.
pub fn write_string(output: &mut Vec<u8>, text: &[u8]) {
    output.push(b'"');
    // Most strings need no escape. A fold with no early exit vectorises.
    if text.iter().fold(false, |needs_escape, &byte| {
        needs_escape | (byte < b' ') | (byte == b'"') | (byte == b'\\')
    }) {
        v_jsonescape::escape_bytes(simdutf8::basic::from_utf8(text).unwrap_or_default(), output);
    } else {
        wire::append_bytes(output, text);
    }
    output.push(b'"');
}

pub(super) fn write_double(output: &mut Vec<u8>, number: f64) {
    match number {
        f64::INFINITY => write_quoted_text(output, "Infinity"),
        f64::NEG_INFINITY => write_quoted_text(output, "-Infinity"),
        _ if number.is_nan() => write_quoted_text(output, "NaN"),
        _ => _ = serde_json::to_writer(output, &number),
    }
}

/// Returns how many bytes JSON escaping adds to `text`.
#[inline(always)]
pub fn count_escape_bytes(text: &[u8]) -> usize {
    let count_added_bytes = |byte: &u8| {
        let has_short_escape = matches!(byte, b'"' | b'\\' | b'\n' | b'\r' | b'\t' | 0x08 | 0x0c);
        if has_short_escape {
            1
        } else {
            5 * u8::from(*byte < b' ')
        }
    };
    // The sum of 16 bytes fits in a `u8`, so each block vectorises.
    let (blocks, trailing_bytes) = text.as_chunks::<16>();
    let sum_added_bytes = |bytes: &[u8]| {
        usize::from(
            bytes
                .iter()
                .map(count_added_bytes)
                .fold(0, u8::wrapping_add),
        )
    };
    blocks
        .iter()
        .map(|block| sum_added_bytes(block))
        .sum::<usize>()
        + sum_added_bytes(trailing_bytes)
}

/// Writes `items` between `open_bracket` and `close_bracket`, with commas.
#[inline(always)]
pub(super) fn write_list<T>(
    output: &mut Vec<u8>,
    [open_bracket, close_bracket]: [u8; 2],
    items: impl IntoIterator<Item = T>,
    write_item: impl Fn(&mut Vec<u8>, T),
) {
    output.push(open_bracket);
    for (index, item) in items.into_iter().enumerate() {
        if index > 0 {
            output.push(b',');
        }
        write_item(output, item);
    }
    output.push(close_bracket);
}
