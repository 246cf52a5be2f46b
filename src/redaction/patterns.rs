//! The optional detectors: `redact.patterns`, email addresses and card numbers.

use std::iter::successors;
use std::ops::Range;
use std::sync::LazyLock;

use regex_automata::Input;
use regex_automata::meta::Regex;

use crate::config::Personal;

/// How far past a match to search for a longer one. With no limit, finding every match can take
/// quadratic time.
const LOOKAHEAD_BYTES: usize = 256;

static EMAIL_REGEX: LazyLock<Option<Regex>> = LazyLock::new(|| {
    // Scripts without spaces are excluded, because an address would match its whole sentence there.
    let letter = r"A-Za-z\u00c0-\u024f\u0370-\u052f";
    let local_part = format!("[{letter}0-9_][{letter}0-9_.+'-]*");
    Regex::new(&format!(
        r"{local_part}(?:@|%40)(?:[{letter}0-9-]+\.)+[{letter}]{{2,}}"
    ))
    .ok()
});
static CARD_NUMBER_REGEX: LazyLock<Option<Regex>> = LazyLock::new(|| {
    Regex::new(r"(?-u)\b[2-6]\d{3}(?:\d{9,15}|(?:[ -]\d{4}){3}|[ -]\d{6}[ -]\d{4,5}|(?:[ -]\d{4}){2}[ -]\d{3})\b").ok()
});

pub(super) fn find_matches<'a>(
    regex: &'a Regex,
    text: &'a [u8],
) -> impl Iterator<Item = Range<usize>> + 'a {
    successors(find_match(regex, text, 0), |match_range| {
        find_match(regex, text, match_range.end.max(match_range.start + 1))
    })
}

fn find_match(regex: &Regex, text: &[u8], start_offset: usize) -> Option<Range<usize>> {
    let create_input = |end_offset: usize| Input::new(text).range(start_offset..end_offset);
    text.get(start_offset)?;
    let mut end_offset = regex
        .search_half(&create_input(text.len()).earliest(true))?
        .offset();
    loop {
        let search_end_offset = text
            .len()
            .min(end_offset + LOOKAHEAD_BYTES.max(end_offset - start_offset));
        let match_range = regex.find(create_input(search_end_offset))?.range();
        if match_range.end <= end_offset || search_end_offset == text.len() {
            return Some(match_range);
        }
        end_offset = match_range.end;
    }
}

pub(super) fn find_personal_data(
    kind: Personal,
    text: &[u8],
) -> impl Iterator<Item = Range<usize>> {
    let regex = match kind {
        Personal::Email => EMAIL_REGEX.as_ref(),
        Personal::Card => CARD_NUMBER_REGEX.as_ref(),
    };
    let find_next_match = move |start_offset| find_match(regex?, text, start_offset);
    let candidates = successors(find_next_match(0), move |match_range| match kind {
        // A card number may start inside a failed candidate, for example after a year.
        Personal::Card if !is_card_number(text, match_range) => {
            find_next_match(match_range.start + 1)
        }
        _ => find_next_match(match_range.end),
    });
    candidates.filter(move |match_range| match kind {
        Personal::Email => is_email(text, match_range),
        Personal::Card => is_card_number(text, match_range),
    })
}

/// Excludes `git@host:path` and `logo@2x.png`.
fn is_email(text: &[u8], range: &Range<usize>) -> bool {
    let address = text.get(range.clone()).unwrap_or_default();
    !address.starts_with(b"git@")
        && !matches!(address, [.., b'@', b'1'..=b'4', b'x', b'.', _, _, _])
}

/// Requires a valid Luhn check digit, and excludes the digits after a decimal point.
fn is_card_number(text: &[u8], range: &Range<usize>) -> bool {
    let weighted_digits = text
        .get(range.clone())
        .unwrap_or_default()
        .iter()
        .filter(|byte| byte.is_ascii_digit())
        .rev()
        .map(|digit| u32::from(digit - b'0'))
        .enumerate()
        .map(|(index, digit)| match index % 2 {
            0 => digit,
            _ => digit * 2 % 10 + digit / 5,
        });
    weighted_digits.sum::<u32>() % 10 == 0
        && !matches!(text.get(..range.start), Some([.., b'0'..=b'9', b'.']))
}
