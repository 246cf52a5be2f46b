//! Byte classes, and slicing that cannot panic.

use std::ops::Range;

/// How many bytes of a token are read to classify it.
pub const SAMPLE_LENGTH: usize = 64;

pub fn is_word_byte(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || matches!(byte, b'_' | b'-')
}

pub fn is_name_byte(byte: u8) -> bool {
    is_word_byte(byte) || byte == b'.'
}

pub fn is_blank(byte: u8) -> bool {
    matches!(byte, b' ' | b'\t')
}

pub fn is_token_byte(byte: u8) -> bool {
    is_word_byte(byte) || b".~+/=".contains(&byte)
}

pub fn measure_token_without_period(token: &[u8]) -> usize {
    token.strip_suffix(b".").unwrap_or(token).len()
}

pub fn shift_range(range: Range<usize>, offset: usize) -> Range<usize> {
    offset + range.start..offset + range.end
}

/// Returns the longest prefix of `text` whose bytes all satisfy `predicate`.
pub fn take_while(text: &[u8], predicate: impl Fn(u8) -> bool) -> &[u8] {
    text.split(|byte| !predicate(*byte))
        .next()
        .unwrap_or_default()
}

pub fn take_suffix_while(text: &[u8], predicate: impl Fn(u8) -> bool) -> &[u8] {
    text.rsplit(|byte| !predicate(*byte))
        .next()
        .unwrap_or_default()
}

/// Returns the prefix of `text` before its first `delimiter`.
pub fn take_until(text: &[u8], delimiter: u8) -> &[u8] {
    take_prefix(text, memchr::memchr(delimiter, text).unwrap_or(text.len()))
}

/// Returns the suffix of `text` after its last `delimiter`.
pub fn take_suffix_after(text: &[u8], delimiter: u8) -> &[u8] {
    memchr::memrchr(delimiter, text)
        .and_then(|offset| text.get(offset + 1..))
        .unwrap_or(text)
}

/// For a short `text`, in which `memmem::find` would spend most of its time building a searcher.
pub fn contains_substring(text: &[u8], substring: &str) -> bool {
    let [first_byte, ..] = *substring.as_bytes() else {
        return true;
    };
    let matches_at = |offset| {
        text.get(offset..)
            .is_some_and(|rest: &[u8]| rest.starts_with(substring.as_bytes()))
    };
    memchr::memchr_iter(first_byte, text).any(matches_at)
}

/// Returns `text` without the leading bytes that satisfy `predicate`.
pub fn skip_while(text: &[u8], predicate: impl Fn(u8) -> bool) -> &[u8] {
    text.get(take_while(text, predicate).len()..)
        .unwrap_or_default()
}

pub fn skip_suffix_while(text: &[u8], predicate: impl Fn(u8) -> bool) -> &[u8] {
    text.get(..text.len() - take_suffix_while(text, predicate).len())
        .unwrap_or_default()
}

pub fn take_prefix(text: &[u8], byte_count: usize) -> &[u8] {
    text.get(..byte_count).unwrap_or(text)
}

pub fn take_suffix(text: &[u8], byte_count: usize) -> &[u8] {
    text.get(text.len().saturating_sub(byte_count)..)
        .unwrap_or(text)
}

pub fn contains_word(word: &[u8], words: &[&str]) -> bool {
    words
        .iter()
        .any(|candidate| candidate.as_bytes().eq_ignore_ascii_case(word))
}
