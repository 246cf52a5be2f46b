//! Terminal escape sequences, which may occur anywhere in or around a credential.
//!
//! The text is scanned without them, and the offsets of the matches are translated back.

use std::ops::Range;

use super::bytes::{take_prefix, take_suffix, take_suffix_while, take_while};

/// The escape character, raw and as JSON, Python, shells, Rust and `cat -v` write it.
const ESCAPE_INTRODUCERS: &[&str] = &[
    "\x1b", "\\u001b", "\\u001B", "\\x1b", "\\x1B", "\\033", "\\e", "\\u{1b}", "^[", "␛",
];
const MAX_PARAMETERS_LENGTH: usize = 48;

/// The common starts of a sequence, each with its `[`. One in a text is enough, and coloured text
/// has a reset.
#[rustfmt::skip]
pub(super) const ESCAPE_TRIGGERS: &[&str] = &[
    "\x1b[0", "\x1b[1", "\x1b[2", "\x1b[3", "\x1b[4", "\x1b[7", "\x1b[9", "\x1b[?", "\x1b[m", "\x1b[K", "\x1b[G",
    "\x1b[H", "\x1b[J", "\x1b[A", "1b[", "1B[", "33[", "\\e[", "^[[", "b}[", "[0m",
];

/// Returns the range of the sequence whose `[` is at `bracket_offset`. A colour also counts if a
/// log dropped its introducer.
fn locate_sequence(text: &[u8], bracket_offset: usize) -> Option<Range<usize>> {
    let (preceding_text, rest) = text.split_at_checked(bracket_offset)?;
    let rest = rest.strip_prefix(b"[")?;
    let parameters = take_while(take_prefix(rest, MAX_PARAMETERS_LENGTH), is_parameter_byte);
    let command_byte = *rest
        .get(parameters.len())
        .filter(|byte| byte.is_ascii_alphabetic())?;
    let end_offset = bracket_offset + parameters.len() + 2;
    let Some(prefix) = ESCAPE_INTRODUCERS
        .iter()
        .find_map(|introducer| preceding_text.strip_suffix(introducer.as_bytes()))
    else {
        return (command_byte == b'm' && !parameters.is_empty())
            .then_some(bracket_offset..end_offset);
    };
    // Each further level of quoting doubles the introducer's backslash.
    let is_quoted = text.get(prefix.len()) == Some(&b'\\');
    let prefix = take_prefix(
        prefix,
        prefix.len()
            - take_suffix_while(take_suffix(prefix, 7), |byte| is_quoted && byte == b'\\').len(),
    );
    // `tput sgr0` selects the default character set first.
    Some(prefix.strip_suffix(b"\x1b(B").unwrap_or(prefix).len()..end_offset)
}

fn is_parameter_byte(byte: u8) -> bool {
    byte.is_ascii_digit() || matches!(byte, b';' | b':' | b'?')
}

/// Whether one of `ESCAPE_TRIGGERS` at `offset` is part of a sequence.
pub(super) fn is_sequence_near(text: &[u8], offset: usize) -> bool {
    (offset..offset + 3).any(|bracket_offset| locate_sequence(text, bracket_offset).is_some())
}

pub(super) fn ends_with_sequence(text: &[u8]) -> bool {
    match take_suffix(text, MAX_PARAMETERS_LENGTH) {
        // The sequences that have no `[`, such as those that save the cursor or select a character
        // set.
        [.., 0x1b, _] | [.., 0x1b, b'(' | b')', _] => true,
        [body @ .., _] => {
            let prefix = take_prefix(
                text,
                text.len() - 1 - take_suffix_while(body, is_parameter_byte).len(),
            );
            prefix.ends_with(b"[") && locate_sequence(text, prefix.len() - 1).is_some()
        }
        [] => false,
    }
}

/// Returns the ranges of `text` that are between sequences, in order.
fn list_visible_ranges(text: &[u8]) -> impl Iterator<Item = Range<usize>> {
    let sequence_ranges = memchr::memchr_iter(b'[', text)
        .filter_map(|bracket_offset| locate_sequence(text, bracket_offset));
    let mut start_offset = 0;
    sequence_ranges
        .chain(std::iter::once(text.len()..text.len()))
        .map(move |sequence_range| {
            let visible_range = start_offset..sequence_range.start.max(start_offset);
            start_offset = sequence_range.end;
            visible_range
        })
}

pub(super) fn strip_sequences(text: &[u8]) -> Vec<u8> {
    let mut visible_text = Vec::with_capacity(text.len());
    for range in list_visible_ranges(text) {
        visible_text.extend_from_slice(text.get(range).unwrap_or_default());
    }
    visible_text
}

/// Translates non-empty `ranges` of `strip_sequences(text)` to ranges of `text`. It reorders them.
pub(super) fn translate_ranges(text: &[u8], ranges: &mut [Range<usize>]) {
    ranges.sort_unstable_by_key(|range| range.start);
    let mut translate_start = build_translator(text);
    for range in ranges.iter_mut() {
        range.start = translate_start(range.start);
    }
    ranges.sort_unstable_by_key(|range| range.end);
    let mut translate_end = build_translator(text);
    for range in ranges {
        range.end = translate_end(range.end.saturating_sub(1)) + 1;
    }
}

/// Returns a function from the index of a visible byte to its offset in `text`. Indexes must not
/// decrease.
fn build_translator(text: &[u8]) -> impl FnMut(usize) -> usize {
    let mut visible_ranges = list_visible_ranges(text);
    let mut current_range = 0..0;
    let mut current_index = 0;
    move |index| {
        while index >= current_index + current_range.len()
            && let Some(next_range) = visible_ranges.next()
        {
            current_index += current_range.len();
            current_range = next_range;
        }
        current_range.start + index.saturating_sub(current_index)
    }
}
