//! Whether the text after a credential's name is its value, and not code or prose, and where it
//! ends.

use std::ops::Range;

use super::bytes::{
    contains_word, is_word_byte, skip_suffix_while, skip_while, take_prefix, take_suffix,
    take_suffix_while, take_while,
};
use super::key::{CredentialKey, KeyKind};
use super::names::is_credential_variable;
use super::value_class::{ValueClass, is_random, measure_personal_number, strip_scheme};

/// How many bytes of a value are read to classify it.
const SAMPLE_LENGTH: usize = 64;
/// The authentication schemes whose credentials are a list of parameters.
const LIST_SCHEMES: &[&str] = &["digest", "oauth", "aws4-hmac-sha256", "signature"];
const NON_SECRET_KEYWORDS: &[&str] = &[
    "null",
    "none",
    "nil",
    "undefined",
    "true",
    "false",
    "yes",
    "no",
    "required",
    "optional",
    "include",
    "omit",
    "same-origin",
    "inherit",
    "read",
    "write",
    "str",
    "string",
    "bytes",
    "int",
    "number",
    "bool",
    "boolean",
    "any",
    "text",
    "secretstr",
    "uint8array",
    "await",
    "new",
    "unchanged",
    "missing",
    "invalid",
    "incorrect",
    "expired",
];

/// How a name and its value are joined, which determines how likely a plain word is to be the
/// value.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum AssignmentSyntax {
    /// `name=value`, as in the environment, a query or a connection string.
    Unspaced,
    /// `name: value` on a line of its own, as in YAML or a header.
    Line,
    /// `--name value`.
    Option,
    /// `name = value`, or a colon within a sentence.
    Spaced,
    /// `name => value`, which only code has.
    Arrow,
}

pub(super) fn is_quote(byte: u8) -> bool {
    matches!(byte, b'"' | b'\'' | b'`')
}

/// Whether `text` is a variable reference, a template placeholder or a mask.
pub(super) fn is_placeholder(text: &[u8]) -> bool {
    let is_uppercase_or_underscore = |byte: u8| byte.is_ascii_uppercase() || byte == b'_';
    match text {
        [] | [b'$' | b'#', b'{' | b'(', ..] | [b'{' | b'<', ..] | [b'%', b's' | b'(', ..] => true,
        [b'*', b'*', b'*', ..] | [b'.', b'.', b'.', ..] => true,
        [b'$', name @ ..] => {
            let name = take_while(take_prefix(name, SAMPLE_LENGTH), is_word_byte);
            let is_variable = name.iter().all(|byte| is_uppercase_or_underscore(*byte))
                || is_credential_variable(name);
            !name.is_empty() && is_variable
        }
        _ => false,
    }
}

/// Skips calls that only wrap their argument, as in `Some(String::from(`.
fn skip_constructors(text: &[u8]) -> &[u8] {
    const CONSTRUCTOR_NAMES: &[&str] = &[
        "some",
        "just",
        "ok",
        "of",
        "from",
        "new",
        "str",
        "string",
        "secretstr",
        "secretstring",
        "byte",
        "bytes",
    ];
    let window = take_prefix(text, SAMPLE_LENGTH);
    let mut rest = window;
    loop {
        let call_expression = rest.strip_prefix(b"new ").unwrap_or(rest);
        let path = take_while(call_expression, |byte| {
            is_word_byte(byte) || b".:[]".contains(&byte)
        });
        match call_expression.split_at(path.len()).1 {
            [b'(', argument @ ..]
                if contains_word(take_suffix_while(path, is_word_byte), CONSTRUCTOR_NAMES) =>
            {
                rest = argument
            }
            _ => return take_suffix(text, text.len() - (window.len() - rest.len())),
        }
    }
}

/// Returns the range of the value that starts `text`. `enclosing_quote` is the quote just before
/// `name`, as in `-H "Cookie: ..."`.
pub(super) fn find_value(
    text: &[u8],
    key: CredentialKey,
    name: &[u8],
    syntax: AssignmentSyntax,
    enclosing_quote: Option<u8>,
) -> Option<Range<usize>> {
    // The prefixes of strings in Python, C# and SQL, and the list that holds a header's value.
    let ([
        b'b' | b'f' | b'r' | b'@' | b'E' | b'N' | b'[',
        unprefixed_text @ ..,
    ]
    | unprefixed_text) = skip_constructors(text);
    let escape_count = take_while(take_prefix(unprefixed_text, 8), |byte| byte == b'\\').len();
    if let Some([quote, body @ ..]) = unprefixed_text.get(escape_count..)
        && is_quote(*quote)
    {
        let start_offset = text.len() - body.len();
        return is_quoted_secret(body, *quote, key, name).then(|| {
            start_offset..start_offset + measure_quoted_value(body, Some(*quote), escape_count)
        });
    }
    if key.kind == KeyKind::PersonalNumber {
        let security_code = take_while(take_prefix(text, SAMPLE_LENGTH), is_word_byte);
        let is_security_code = key.is_unambiguous() && security_code.iter().all(u8::is_ascii_digit);
        let length =
            measure_personal_number(text).or(is_security_code.then_some(security_code.len()));
        return length.filter(|length| *length >= 3).map(|length| 0..length);
    }
    let word = take_while(take_prefix(text, SAMPLE_LENGTH), is_word_byte);
    let text_after_word = text.get(word.len()..)?;
    let is_list = match text_after_word {
        [b'=', ..] => key.kind == KeyKind::Cookie && syntax != AssignmentSyntax::Unspaced,
        [b' ', rest @ ..] => {
            contains_word(word, LIST_SCHEMES)
                && skip_while(take_prefix(rest, SAMPLE_LENGTH), is_word_byte).starts_with(b"=")
        }
        _ => false,
    };
    if is_list {
        return Some(0..measure_quoted_value(text, enclosing_quote, 0));
    }
    let (value, key, syntax) = match strip_scheme(text) {
        // An authentication scheme resolves an ambiguous name.
        Some(value) if !key.has_suffix => (
            value,
            CredentialKey {
                threshold: ValueClass::Plain,
                ..key
            },
            AssignmentSyntax::Unspaced,
        ),
        _ => (text, key, syntax),
    };
    let start_offset = text.len() - value.len();
    let is_noun_phrase = start_offset > 0
        && contains_word(
            take_while(take_prefix(value, SAMPLE_LENGTH), is_word_byte),
            &["token", "tokens", "header"],
        );
    (!is_noun_phrase && is_bare_secret(value, key, name, syntax))
        .then(|| start_offset..start_offset + measure_bare_value(value))
}

fn is_quoted_secret(body: &[u8], quote: u8, key: CredentialKey, name: &[u8]) -> bool {
    let sample = take_while(take_prefix(body, SAMPLE_LENGTH), |byte| !is_quote(byte));
    // In `input("Password: ")` the quote closes a string, and code follows it.
    let is_code = matches!(
        sample,
        [b' ' | b')' | b',' | b';' | b'+' | b'\n' | b'\r', ..] | [b'\\']
    );
    // A parser's tokens are short, and Markdown puts names in backticks.
    let is_name = key.kind == KeyKind::Token && sample.len() < 4
        || quote == b'`' && !is_random(sample)
        || sample == name;
    !is_code
        && !is_name
        && !is_placeholder(strip_scheme(sample).unwrap_or(sample))
        && !contains_word(sample, NON_SECRET_KEYWORDS)
        && key.hides_text(sample)
}

/// Returns the length up to the closing quote, which has `escape_count` backslashes like the
/// opening one, or else to the end of the line.
fn measure_quoted_value(body: &[u8], quote: Option<u8>, escape_count: usize) -> usize {
    let mut backslash_count = 0;
    for (offset, byte) in body.iter().enumerate() {
        match *byte {
            b'\n' | b'\r' => return offset,
            byte if Some(byte) == quote
                && backslash_count % (2 * escape_count + 2) == escape_count =>
            {
                return offset - escape_count;
            }
            b'\\' => backslash_count += 1,
            _ => backslash_count = 0,
        }
    }
    body.len()
}

fn is_bare_secret(text: &[u8], key: CredentialKey, name: &[u8], syntax: AssignmentSyntax) -> bool {
    let sample = take_prefix(text, SAMPLE_LENGTH);
    let Some((value, text_after_value)) = sample.split_at_checked(measure_bare_value(sample))
    else {
        return false;
    };
    let is_link = value.starts_with(b"https://") || value.starts_with(b"http://");
    if is_placeholder(value)
        || is_link
        || !key.hides_text(value)
        || is_code(sample, value, name, syntax)
    {
        return false;
    }
    if !key.is_unambiguous() && has_brackets(value) {
        return false;
    }
    if value
        .iter()
        .all(|byte| byte.is_ascii_digit() || *byte == b'.')
    {
        return key.hides_numbers() && value.len() >= 4;
    }
    let ends_line = matches!(text_after_value, [] | [b'\n' | b'\r' | b'"' | b'\'', ..]);
    match syntax {
        AssignmentSyntax::Unspaced => value.len() > 3 || is_random(value),
        AssignmentSyntax::Line => {
            is_random(value) || ends_line && value.len() > 3 && key.kind != KeyKind::Cookie
        }
        AssignmentSyntax::Option => {
            is_random(value) || ends_line || text_after_value.starts_with(b" -")
        }
        AssignmentSyntax::Spaced => is_random(value),
        AssignmentSyntax::Arrow => false,
    }
}

/// Whether `value` has the brackets of an expression or a link.
pub(super) fn has_brackets(value: &[u8]) -> bool {
    value.iter().any(|byte| b"()[]{}".contains(byte))
}

/// Whether `value` is a keyword, a call, an index, a type, or a variable that holds the credential.
pub(super) fn is_code(sample: &[u8], value: &[u8], name: &[u8], syntax: AssignmentSyntax) -> bool {
    let is_path =
        |byte: u8| byte.is_ascii_alphanumeric() || matches!(byte, b'_' | b'.' | b':' | b'?');
    let expression = sample
        .strip_prefix(b"&")
        .or_else(|| sample.strip_prefix(b"!"))
        .unwrap_or(sample);
    let path = take_while(expression, is_path);
    let text_after_path = expression.get(path.len()..).unwrap_or_default();
    let has_digit = path.iter().any(u8::is_ascii_digit);
    let is_call_or_index = match text_after_path {
        [b'(' | b'[', ..] => !has_digit || path.contains(&b'.') || path.contains(&b'_'),
        [b'!', b'(' | b'[', ..] => true,
        [b'<', next_byte, ..] => *next_byte != b'/',
        _ => false,
    };
    let is_member = skip_suffix_while(path, |byte| byte == b'.').contains(&b'.');
    let is_credential_name = || is_credential_variable(path);
    let is_environment =
        syntax == AssignmentSyntax::Unspaced && !name.iter().any(u8::is_ascii_lowercase);
    let is_plain_variable = !is_environment
        && !is_random(path)
        && (is_member
            || path.eq_ignore_ascii_case(name)
            || matches!(text_after_path, [b',' | b')' | b';', ..])
                && (path.contains(&b'_') || is_credential_name()));
    let is_variable =
        path.len() + 1 >= value.len() && (is_plain_variable || is_member && is_credential_name());
    contains_word(value, NON_SECRET_KEYWORDS)
        || is_call_or_index
        || is_variable
        || matches!(value, [b'|' | b'>' | b'=', ..])
}

/// Returns the length up to a space, a quote, or the next pair of a query or a connection string.
fn measure_bare_value(text: &[u8]) -> usize {
    measure_unquoted_value(text, |_| false)
}

/// As [`measure_bare_value`], but it also ends where `is_terminator` accepts the rest of `text`.
pub(super) fn measure_unquoted_value(text: &[u8], is_terminator: impl Fn(&[u8]) -> bool) -> usize {
    let mut rest = text;
    while let [byte, tail @ ..] = rest {
        let is_end = match byte {
            b'&' | b';' | b',' => skip_while(take_prefix(tail, SAMPLE_LENGTH), |byte| {
                is_word_byte(byte) || byte == b'.'
            })
            .starts_with(b"="),
            b'\\' => matches!(tail, [b'n' | b'r' | b't' | b'\\' | b'"' | b'\'', ..]),
            b'<' => tail.starts_with(b"/"),
            _ => *byte <= b' ' || is_quote(*byte),
        };
        if is_end || is_terminator(rest) {
            break;
        }
        rest = tail;
    }
    skip_suffix_while(take_prefix(text, text.len() - rest.len()), |byte| {
        b".,;:)]}>".contains(&byte)
    })
    .len()
}
