//! Classifies a value by how likely it is to be a credential, regardless of its name.

use super::bytes::{
    contains_substring, contains_word, is_word_byte, take_prefix, take_suffix, take_suffix_while,
    take_while,
};
use crate::redaction::marker::MARKER;

/// How many bytes of a value are read to classify it.
const SAMPLE_LENGTH: usize = 128;
const MAX_PLAIN_LENGTH: usize = 16;
const MAX_PLAIN_DIGITS: usize = 12;
/// A longer run of letters in one case is not a word.
const MAX_WORD_LENGTH: usize = 20;
/// The digits of a social security number, and of the longest card number.
const PERSONAL_NUMBER_DIGITS: std::ops::RangeInclusive<usize> = 9..=19;
const AUTHENTICATION_SCHEMES: &[&str] = &[
    "bearer",
    "basic",
    "token",
    "apikey",
    "api-key",
    "key",
    "bot",
    "negotiate",
    "ntlm",
];

/// In order of how likely the value is to be a credential.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(in crate::redaction) enum ValueClass {
    /// A short word, a number, a date, a path, an address or a sentence: `USDC`, `0.7.1`, `pending
    /// review`.
    Plain,
    /// A long name or number, or a pair: `my_very_own_shared_phrase`, `user:phrase`.
    LongOrCompound,
    /// Words and numbers with separators, as both names and passwords have: `river-stone-42`, or a
    /// passphrase.
    Mixed,
    /// Random text, which no name resembles: `hunter2`, `9f86d081884c`, `qXzTbWkR`.
    Generated,
}

pub(in crate::redaction) fn classify_value(text: &[u8]) -> ValueClass {
    let sample = take_prefix(text.trim_ascii(), SAMPLE_LENGTH);
    let credential = strip_scheme(sample);
    let mut words = credential.unwrap_or(sample).split(u8::is_ascii_whitespace);
    let first_word = words.clone().next().unwrap_or_default();
    let is_pair_list = matches!(
        sample.split_at(take_while(sample, is_word_byte).len()),
        ([_, ..], [b'=', ..])
    );
    let min_class = if credential.is_some() || is_pair_list {
        ValueClass::LongOrCompound
    } else {
        ValueClass::Plain
    };
    let value_class = if contains_substring(text, MARKER) {
        // Otherwise a text that was partly replaced could be replaced whole by the next proxy.
        ValueClass::Plain
    } else if credential.is_some() || first_word.len() == sample.len() {
        classify_word(first_word)
    } else if is_pair_list {
        words.map(classify_word).max().unwrap_or(min_class)
    } else if words
        .any(|word| word.len() > MAX_PLAIN_LENGTH && classify_word(word) == ValueClass::Generated)
    {
        ValueClass::LongOrCompound
    } else {
        ValueClass::Plain
    };
    value_class.max(min_class)
}

/// Returns what follows an HTTP authentication scheme, such as `Bearer `.
pub(super) fn strip_scheme(text: &[u8]) -> Option<&[u8]> {
    let word = take_while(take_prefix(text, MAX_PLAIN_LENGTH), is_word_byte);
    text.get(word.len()..)?
        .strip_prefix(b" ")
        .filter(|_| contains_word(word, AUTHENTICATION_SCHEMES))
}

/// Whether `word` may be a generated token or a chosen password.
pub(super) fn is_random(word: &[u8]) -> bool {
    classify_word(word) >= ValueClass::Mixed
}

pub(super) fn classify_word(word: &[u8]) -> ValueClass {
    // A final `!` may be a sentence's punctuation.
    let word = word.strip_suffix(b"!").unwrap_or(word);
    let letter_count = count_bytes(word, u8::is_ascii_alphabetic);
    let digit_count = count_bytes(word, u8::is_ascii_digit);
    if letter_count == 0 {
        let is_long_number = digit_count == word.len() && digit_count > MAX_PLAIN_DIGITS;
        return if is_long_number {
            ValueClass::LongOrCompound
        } else {
            ValueClass::Plain
        };
    }
    let is_non_latin_script = count_bytes(word, |byte| !byte.is_ascii()) * 3 > word.len();
    if is_non_latin_script || is_address(word) {
        return ValueClass::Plain;
    }
    let has_symbol = word.iter().any(|byte| b"!@#$%^".contains(byte));
    let is_joined = letter_count + digit_count < word.len() && !has_symbol && is_joined_words(word);
    let is_path = matches!(
        word,
        [b'/' | b'~', ..] | [b'.', b'/' | b'.', ..] | [_, b':', b'\\', ..]
    );
    // Dates, times and versions have a letter or two.
    if is_joined && (is_path || letter_count < 3) {
        return ValueClass::Plain;
    }
    let is_mixed = word.len() >= 6 && (digit_count > 0 || has_symbol);
    let is_passphrase = letter_count > MAX_WORD_LENGTH
        && count_bytes(word, |byte| *byte == b'-') >= 3
        && word
            .iter()
            .all(|byte| byte.is_ascii_lowercase() || *byte == b'-');
    if is_joined && (is_mixed || is_passphrase) {
        ValueClass::Mixed
    } else if !is_joined && (is_mixed || has_random_letters(word)) {
        ValueClass::Generated
    } else if letter_count > MAX_PLAIN_LENGTH
        || matches!(word, [_, inner_bytes @ .., _] if inner_bytes.contains(&b':'))
    {
        ValueClass::LongOrCompound
    } else {
        ValueClass::Plain
    }
}

fn count_bytes(text: &[u8], predicate: impl Fn(&u8) -> bool) -> usize {
    text.iter().filter(|byte| predicate(byte)).count()
}

/// Counts the offsets at which a run of bytes of `predicate` starts or ends.
fn count_transitions(text: &[u8], predicate: impl Fn(&u8) -> bool) -> usize {
    text.array_windows()
        .filter(|[left_byte, right_byte]| predicate(left_byte) != predicate(right_byte))
        .count()
}

/// Whether `word` is a URL or an email address.
fn is_address(word: &[u8]) -> bool {
    let is_lowercase = |byte: u8| byte.is_ascii_lowercase();
    let domain = take_suffix_while(word, |byte| {
        is_lowercase(byte) || byte == b'.' || byte == b'-'
    });
    let is_email = domain.contains(&b'.') && take_suffix(word, domain.len() + 1).starts_with(b"@");
    is_email
        || word
            .split_at(take_while(word, is_lowercase).len())
            .1
            .starts_with(b"://")
}

/// Whether each part of `word` is short, a number, or a word with a number at one end.
fn is_joined_words(word: &[u8]) -> bool {
    let is_word_or_number = |part: &[u8]| {
        part.len() <= 5
            || count_transitions(part, u8::is_ascii_digit) <= 1 && !has_random_letters(part)
    };
    !ends_with_uuid(word)
        && word
            .split(|byte| !byte.is_ascii_alphanumeric())
            .all(is_word_or_number)
}

pub(super) fn ends_with_uuid(word: &[u8]) -> bool {
    let uuid = take_suffix(word, 36);
    uuid.split(|byte| *byte == b'-')
        .map(<[u8]>::len)
        .eq([8, 4, 4, 4, 12])
        && uuid
            .iter()
            .all(|byte| byte.is_ascii_hexdigit() || *byte == b'-')
}

/// Whether the letters are neither a word nor camel case, which has few capitals and many vowels.
fn has_random_letters(word: &[u8]) -> bool {
    let uppercase_count = count_bytes(word, u8::is_ascii_uppercase);
    let lowercase_count = count_bytes(word, u8::is_ascii_lowercase);
    let letter_count = uppercase_count + lowercase_count;
    if uppercase_count == 0 || lowercase_count == 0 {
        return letter_count > MAX_WORD_LENGTH;
    }
    let vowel_count = count_bytes(word, |byte| b"aeiou".contains(&byte.to_ascii_lowercase()));
    let has_few_vowels = vowel_count * 4 <= letter_count;
    let has_high_uppercase_ratio = uppercase_count * 3 > letter_count;
    let changes_case_often = count_transitions(word, u8::is_ascii_uppercase) * 4 > letter_count;
    letter_count >= 8
        && uppercase_count * 4 >= letter_count
        && changes_case_often
        && (has_few_vowels || has_high_uppercase_ratio)
}

/// Returns the length of the social security number or card number that starts `text`, whole or in
/// groups.
pub(in crate::redaction) fn measure_personal_number(text: &[u8]) -> Option<usize> {
    let digit_groups = take_while(take_prefix(text, 32), |byte| {
        byte.is_ascii_digit() || byte == b'-' || byte == b' '
    });
    let length = digit_groups.iter().rposition(u8::is_ascii_digit)? + 1;
    PERSONAL_NUMBER_DIGITS
        .contains(&count_bytes(digit_groups, u8::is_ascii_digit))
        .then_some(length)
}

/// Whether `text[start..end]` is part of base64 data, in which any letters occur by chance.
pub(super) fn is_inside_base64(text: &[u8], start_offset: usize, end_offset: usize) -> bool {
    const MIN_DATA_LENGTH: usize = 60;
    /// A shorter prefix may be the end of an escape, such as `%2F`.
    const MIN_LEFT_LENGTH: usize = 8;
    /// Base64 has a `/` in 64 characters, and a path has many more.
    const MIN_BYTES_PER_SLASH: usize = 12;
    let is_base64 = |byte: u8| byte.is_ascii_alphanumeric() || byte == b'+' || byte == b'/';
    let preceding_text = text.get(..start_offset).unwrap_or_default();
    let left_run = take_suffix_while(take_suffix(preceding_text, SAMPLE_LENGTH), is_base64);
    let right_run = take_while(
        take_prefix(text.get(start_offset..).unwrap_or_default(), SAMPLE_LENGTH),
        is_base64,
    );
    let run_length = left_run.len() + right_run.len();
    let Some(right_run) = right_run
        .get(end_offset - start_offset..)
        .filter(|_| run_length >= MIN_DATA_LENGTH)
    else {
        return false;
    };
    let prefix = take_prefix(preceding_text, start_offset - left_run.len());
    // The line lengths of PEM and MIME. The `n` of an escaped line break adds one.
    let is_wrapped_line = matches!(
        (prefix, run_length),
        ([.., b'\n'], 64 | 76) | ([.., b'\\'], 65 | 77)
    );
    let count_adjacent_bytes = |predicate: fn(&u8) -> bool| {
        count_bytes(left_run, predicate) + count_bytes(right_run, predicate)
    };
    // Two slashes may delimit the match itself.
    let slash_count = count_adjacent_bytes(|byte| *byte == b'/').saturating_sub(2);
    (left_run.len() >= MIN_LEFT_LENGTH || is_wrapped_line)
        // The end of a host's name starts a path.
        && !prefix.ends_with(b".")
        && left_run.len() + right_run.len() >= MIN_BYTES_PER_SLASH * slash_count.max(1)
        && count_adjacent_bytes(u8::is_ascii_uppercase) > 0
}

/// Whether `text` is a key's body, and not a name with numbers such as `2024-annual-report-12345`.
pub(super) fn is_generated(text: &[u8]) -> bool {
    let is_generated_part = |part: &[u8]| match part.len() {
        32.. => true,
        16.. => is_random(part) || part.iter().all(u8::is_ascii_digit),
        8.. => {
            let has_both_cases =
                part.iter().any(u8::is_ascii_lowercase) && part.iter().any(u8::is_ascii_uppercase);
            has_both_cases && classify_word(text) == ValueClass::Generated
        }
        _ => false,
    };
    text.split(|byte| !byte.is_ascii_alphanumeric())
        .any(is_generated_part)
        || ends_with_uuid(text)
}
