//! Values that follow a credential's name after any punctuation, markup or linking words.
//!
//! The gap may be a table's border, a call's comma, HTML or `is`. It proves little, so the value
//! itself must look like a credential.

use std::ops::Range;

use super::bytes::{
    contains_word, is_blank, is_word_byte, skip_while, take_prefix, take_suffix_while, take_while,
};
use super::key::{CredentialKey, KeyKind};
use super::names;
use super::occurrence::NameOccurrence;
use super::value_class::{self, ValueClass};
use super::values::{self, AssignmentSyntax, is_placeholder, is_quote};

/// The maximum distance in bytes between a name and its value.
const MAX_GAP_LENGTH: usize = 160;
/// How many bytes of a value are read to classify it.
const SAMPLE_LENGTH: usize = 96;
/// The limit for a phrase such as `for the staging database` in `Password for the staging database:
/// ...`.
const MAX_PHRASE_WORDS: usize = 6;
/// The words of a sentence or a declaration that may occur between a name and its value, and string
/// prefixes.
#[rustfmt::skip]
const LINKING_WORDS: &[&str] = &[
    "is", "was", "are", "be", "been", "has", "will", "now", "set", "reset", "changed", "to", "as", "by", "or", "value",
    "content", "default", "number", "str", "string", "static", "b", "f", "r", "n", "u",
];

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Token<'a> {
    Blank,
    LineBreak,
    Quote(u8),
    /// An HTML or XML tag's name, after `/` if it closes an element.
    Tag(&'a [u8]),
    Word(&'a [u8]),
    Punctuation(u8),
    /// An arrow, a dash, a border or other punctuation outside ASCII.
    Symbol,
}

/// Returns the first token of `text` and the rest. It decodes escapes and HTML entities.
pub(super) fn split_token(text: &[u8]) -> Option<(Token<'_>, &[u8])> {
    const ESCAPE_ENTITIES: &[(&str, Token<'_>)] = &[
        ("&quot;", Token::Quote(b'"')),
        ("&#39;", Token::Quote(b'\'')),
        ("&nbsp;", Token::Blank),
        ("%3D", Token::Punctuation(b'=')),
        ("%3A", Token::Punctuation(b':')),
        ("%22", Token::Quote(b'"')),
    ];
    Some(match text {
        [] => return None,
        [b'\n' | b'\r', rest @ ..] | [b'\\', b'n' | b'r', rest @ ..] => (Token::LineBreak, rest),
        [b' ' | b'\t', rest @ ..] => (Token::Blank, skip_while(rest, is_blank)),
        [b'\\', b't', rest @ ..] | [b'\\', rest @ ..] | [0xc2, 0xa0, rest @ ..] => {
            (Token::Blank, rest)
        }
        [quote, rest @ ..] if is_quote(*quote) => (Token::Quote(*quote), rest),
        [b'<', body @ ..] if let Some(tag_and_rest) = split_tag(body) => tag_and_rest,
        [b'&' | b'%', ..]
            if let Some((entity, token)) = ESCAPE_ENTITIES
                .iter()
                .find(|(entity, _)| text.starts_with(entity.as_bytes())) =>
        {
            (*token, text.get(entity.len()..)?)
        }
        // U+2000 to U+2FFF, and the full-width colon.
        [0xe2, _, _, rest @ ..] | [0xef, 0xbc, 0x9a, rest @ ..] => (Token::Symbol, rest),
        [byte, ..] if byte.is_ascii_alphanumeric() => {
            let (word, rest) = text.split_at(take_while(text, is_word_byte).len());
            (Token::Word(word), rest)
        }
        [byte, rest @ ..] => (Token::Punctuation(*byte), rest),
    })
}

/// Returns the tag and the rest of `text`, which follows a `<`.
fn split_tag(text: &[u8]) -> Option<(Token<'_>, &[u8])> {
    let body = take_while(text, |byte| byte != b'>' && byte != b'<');
    let tag = take_while(body, |byte| !byte.is_ascii_whitespace());
    let rest = text.get(body.len()..)?.strip_prefix(b">")?;
    matches!(tag, [b'/' | b'a'..=b'z' | b'A'..=b'Z', ..]).then_some((Token::Tag(tag), rest))
}

/// The properties of the text between a name and a candidate value.
#[derive(Default)]
struct SeparatorProperties {
    /// It has punctuation or markup that divides a name from a value.
    has_delimiter: bool,
    /// It has a colon or a tag, so the value may be on a later line.
    allows_line_break: bool,
    /// It opens a list, or the arguments of a call.
    is_list: bool,
    is_call: bool,
}

pub(super) fn find_value(name: &NameOccurrence<'_>) -> Option<Range<usize>> {
    let line_start = name.get_line_prefix();
    // The value of a Markdown heading, and of a form's field, is a paragraph of its own.
    let allows_line_break =
        line_start.starts_with(b"#") || line_start.ends_with(b"form-data; name=\"");
    let mut separator = SeparatorProperties {
        allows_line_break,
        ..SeparatorProperties::default()
    };
    let mut offset = 0;
    let mut previous_token = Token::Word(name.spelling);
    // The first argument of `auth=("user", "password")`.
    let mut may_skip_user = name.key.kind == KeyKind::Credentials;
    let window = take_prefix(name.text_after, MAX_GAP_LENGTH);
    loop {
        let (token, rest) = split_token(window.get(offset..)?)?;
        let mut next_offset = window.len() - rest.len();
        match token {
            Token::Blank | Token::Quote(_) => {}
            Token::LineBreak if separator.allows_line_break => {}
            Token::Punctuation(b':') if previous_token == token => return None,
            Token::Tag(_) | Token::Punctuation(b':') => {
                separator.has_delimiter = true;
                separator.allows_line_break = true;
            }
            Token::Symbol | Token::Punctuation(b'=') => separator.has_delimiter = true,
            // Not a shell's pipe or redirection.
            Token::Punctuation(b'|')
                if separator.has_delimiter || rest.starts_with(b"|") || starts_cell(name) =>
            {
                separator.has_delimiter = true;
            }
            Token::Punctuation(b'>')
                if separator.has_delimiter || previous_token != Token::Blank =>
            {
                separator.has_delimiter = true
            }
            // Between two strings, or in a row of CSV. Any other comma divides a list of names.
            Token::Punctuation(b',') if is_pair_comma(name, previous_token) => {
                separator.has_delimiter = true
            }
            Token::Punctuation(b'(') | Token::Word(b"for" | b"FOR" | b"of")
                if !separator.has_delimiter
                    && let Some(length) = measure_phrase(window.get(offset..)?) =>
            {
                next_offset = offset + length;
            }
            Token::Punctuation(b'(') => separator.is_call = true,
            Token::Punctuation(b'[' | b'-') if separator.has_delimiter => separator.is_list = true,
            Token::Punctuation(b'*' | b'_' | b'-' | b'[' | b']' | b')' | b'?' | b'&')
                if !is_query(previous_token, token) => {}
            Token::Word(word) if is_linking_word(word, previous_token, rest) => {}
            Token::Word(_) | Token::Punctuation(b'!' | b'#' | b'$' | b'%' | b'^' | b'+' | b'/')
                if offset > 0 =>
            {
                let candidate = name.text_after.get(offset..)?;
                let quote = match previous_token {
                    Token::Quote(quote) => Some(quote),
                    _ => None,
                };
                if let Some(length) = measure_secret(candidate, quote, name, &separator) {
                    let end_offset = offset + length;
                    return Some(
                        offset..if separator.is_list {
                            extend_over_list(name.text_after, end_offset)
                        } else {
                            end_offset
                        },
                    );
                }
                if !(separator.is_call && quote.is_some() && std::mem::take(&mut may_skip_user)) {
                    return None;
                }
                next_offset =
                    offset + take_while(window.get(offset..)?, |byte| !is_quote(byte)).len();
            }
            _ => return None,
        }
        offset = next_offset;
        previous_token = token;
    }
}

/// Whether the name, with at most two words before it, starts a line or follows a table's border.
fn starts_cell(name: &NameOccurrence<'_>) -> bool {
    let prefix = take_suffix_while(name.get_line_prefix(), |byte| byte != b'|');
    prefix
        .iter()
        .all(|byte| byte.is_ascii_alphabetic() || b" *`".contains(byte))
        && prefix
            .split(|byte| !byte.is_ascii_alphabetic())
            .filter(|word| !word.is_empty())
            .count()
            <= 2
}

fn is_pair_comma(name: &NameOccurrence<'_>, previous_token: Token<'_>) -> bool {
    matches!(previous_token, Token::Quote(_))
        || matches!(
            (name.text_before, name.text_after),
            ([] | [.., b'\n'], [b',', b'!'..=b'~', ..])
        )
}

/// As in `/token?code=...` and `?password=&next=...`.
fn is_query(previous_token: Token<'_>, token: Token<'_>) -> bool {
    matches!(token, Token::Punctuation(b'?' | b'&'))
        && matches!(previous_token, Token::Word(_) | Token::Punctuation(b'='))
}

fn is_linking_word(word: &[u8], previous_token: Token<'_>, rest: &[u8]) -> bool {
    let is_fence_language =
        previous_token == Token::Quote(b'`') && word.len() < 12 && rest.starts_with(b"\n");
    let ends_word = rest
        .first()
        .is_some_and(|byte| byte.is_ascii_whitespace() || b"\"'`:=;\\".contains(byte));
    let is_yaml_anchor = previous_token == Token::Punctuation(b'&') && rest.starts_with(b" ");
    is_fence_language || is_yaml_anchor || ends_word && contains_word(word, LINKING_WORDS)
}

/// Returns the length of a phrase that names the credential's owner, up to the `:`, `=` or `is`
/// after it.
fn measure_phrase(text: &[u8]) -> Option<usize> {
    let mut length = 0;
    for word in text
        .split_inclusive(|byte| *byte == b' ')
        .take(MAX_PHRASE_WORDS)
    {
        let bare_word = take_while(word, |byte| !b":=\n".contains(&byte));
        match word.get(bare_word.len()..)? {
            _ if word == b"is " => return Some(length),
            [] if word.ends_with(b". ") || word.ends_with(b", ") => return None,
            [] => length += word.len(),
            // In `token for request: ...`, the value is the request's.
            _ if names::is_metadata_name(bare_word) => return None,
            _ if contains_word(
                bare_word,
                &["user", "account", "client", "request", "session", "tenant"],
            ) =>
            {
                return None;
            }
            [b':' | b'=', b' ' | b'*' | b'\n' | b'<', ..] => return Some(length + bare_word.len()),
            _ => return None,
        }
    }
    None
}

/// Returns the length of the credential that starts `text`, after the opening `quote` if it has
/// one.
fn measure_secret(
    text: &[u8],
    quote: Option<u8>,
    name: &NameOccurrence<'_>,
    separator: &SeparatorProperties,
) -> Option<usize> {
    if name.key.kind == KeyKind::PersonalNumber {
        return value_class::measure_personal_number(text);
    }
    let credential = value_class::strip_scheme(text).unwrap_or(text);
    let sample = take_prefix(credential, SAMPLE_LENGTH);
    let (value, text_after_value) = sample.split_at(measure_word(sample));
    let is_password = matches!(name.key.kind, KeyKind::Password | KeyKind::Pwd);
    let (threshold, min_length) = match name.key {
        CredentialKey {
            threshold: ValueClass::Plain,
            ..
        } if is_password && (separator.has_delimiter || quote.is_some()) => (ValueClass::Mixed, 6),
        CredentialKey {
            threshold: ValueClass::Plain,
            ..
        } if is_password => (ValueClass::Generated, 7),
        CredentialKey {
            threshold: ValueClass::Plain,
            ..
        } if separator.has_delimiter => (ValueClass::Mixed, 10),
        CredentialKey {
            has_suffix: true, ..
        } => (ValueClass::Generated, 16),
        _ => (ValueClass::Generated, 12),
    };
    // The next name, in `token expired=1` or in a YAML map. Only base64's padding ends a value with
    // `=`.
    let is_name = text_after_value.starts_with(b":")
        || skip_while(value, |byte| byte != b'=')
            .iter()
            .any(|byte| *byte != b'=');
    let is_code = || {
        values::has_brackets(value)
            || values::is_code(sample, value, name.spelling, AssignmentSyntax::Spaced)
    };
    let is_secret = value.len() >= min_length
        && (quote.is_some() || !is_name)
        && name.key.raise_threshold(threshold).hides_text(value)
        && (quote.is_some() || !is_code())
        && !is_placeholder(value)
        && (value.iter().any(u8::is_ascii_lowercase) || !names::is_credential_variable(value))
        // An address on a blockchain, or in memory.
        && (name.key.is_unambiguous() || !value.starts_with(b"0x"));
    is_secret.then(|| text.len() - credential.len() + measure_word(credential))
}

/// Returns the length of an unquoted value, without the markup that closes it.
fn measure_word(text: &[u8]) -> usize {
    values::measure_unquoted_value(text, |rest| {
        matches!(
            rest,
            [b'|' | b'<' | 0xe2, ..] | [b'*', b'*', ..] | [b'%', b'2', b'2' | b'6', ..]
        ) || rest.starts_with(b"&quot;")
            || rest.starts_with(b"&#39;")
    })
}

/// Returns the end of the last of the generated items that follow the item that ends at
/// `end_offset`.
pub(super) fn extend_over_list(text: &[u8], mut end_offset: usize) -> usize {
    loop {
        let rest = text.get(end_offset..).unwrap_or_default();
        let separator_text = take_while(take_prefix(rest, MAX_GAP_LENGTH), |byte| {
            b"\"' \r\n,-".contains(&byte)
        });
        let item = rest.get(separator_text.len()..).unwrap_or_default();
        let sample = take_prefix(item, measure_word(take_prefix(item, SAMPLE_LENGTH)));
        let is_next_item = (separator_text.contains(&b',') || separator_text.contains(&b'-'))
            && sample.len() >= 12
            && value_class::classify_word(sample) == ValueClass::Generated;
        if !is_next_item {
            return end_offset;
        }
        end_offset += separator_text.len() + measure_word(item);
    }
}
