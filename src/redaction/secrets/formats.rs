//! Credentials that their format identifies. Each function takes text that starts at its trigger.

use std::ops::Range;

use base64::Engine;
use base64::engine::general_purpose::STANDARD_PAD_INDIFFERENT;
use memchr::memmem;

use super::bytes::{
    SAMPLE_LENGTH, is_token_byte, is_word_byte, measure_token_without_period, take_prefix,
    take_while,
};
use super::value_class::{is_generated, is_random};
use super::values::is_placeholder;

const UNBOUNDED_LENGTH: usize = usize::MAX;

pub(super) fn find_token(text: &[u8]) -> Option<Range<usize>> {
    find_jwt(text)
        .or_else(|| find_bearer_token(text))
        .or_else(|| find_basic_credentials(text))
}

fn is_base64(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || b"+/=".contains(&byte)
}

fn find_jwt(text: &[u8]) -> Option<Range<usize>> {
    let header = take_while(text.strip_prefix(b"eyJ")?, is_word_byte);
    text.get(3 + header.len()..)?
        .strip_prefix(b".")
        .filter(|_| header.len() >= 8)?;
    let token = take_while(text, |byte| is_word_byte(byte) || byte == b'.');
    let mut jwt_segments = token.split(|byte| *byte == b'.').skip(1);
    // A truncated JWT has no signature, but its claims are also JSON, so they start with `ey`.
    (jwt_segments.next()?.starts_with(b"ey") || jwt_segments.next().is_some())
        .then(|| 0..measure_token_without_period(token))
}

fn find_bearer_token(text: &[u8]) -> Option<Range<usize>> {
    let token_offset = ["bearer ", "bearer%20"]
        .iter()
        .find(|scheme| take_prefix(text, scheme.len()).eq_ignore_ascii_case(scheme.as_bytes()))?
        .len();
    let rest = text.get(token_offset..)?;
    let sample = take_while(take_prefix(rest, SAMPLE_LENGTH), is_token_byte);
    (sample.len() >= 12 && is_random(sample) || sample.len() >= 20 && is_generated(sample)).then(
        || {
            token_offset
                ..token_offset + measure_token_without_period(take_while(rest, is_token_byte))
        },
    )
}

fn find_basic_credentials(text: &[u8]) -> Option<Range<usize>> {
    const BASIC_SCHEME_PREFIX: &[u8] = b"Basic ";
    let token = take_while(text.strip_prefix(BASIC_SCHEME_PREFIX)?, is_base64);
    let mut buffer = [0; SAMPLE_LENGTH];
    let decoded_length = STANDARD_PAD_INDIFFERENT
        .decode_slice(take_prefix(token, SAMPLE_LENGTH), &mut buffer)
        .ok()?;
    let decoded_credentials = buffer.get(..decoded_length)?;
    let is_pair = decoded_length >= 5
        && decoded_credentials.iter().all(u8::is_ascii_graphic)
        && decoded_credentials.contains(&b':');
    is_pair.then(|| BASIC_SCHEME_PREFIX.len()..BASIC_SCHEME_PREFIX.len() + token.len())
}

/// Finds a PEM block, complete or truncated. A header alone, as in code that parses PEM, is not a
/// key.
pub(super) fn find_private_key(text: &[u8]) -> Option<Range<usize>> {
    const PEM_DELIMITER: &[u8] = b"-----";
    let find_delimiter_end = |start_offset: usize, max_length: usize| {
        Some(
            start_offset
                + memmem::find(
                    take_prefix(text.get(start_offset..)?, max_length),
                    PEM_DELIMITER,
                )?
                + 5,
        )
    };
    text.strip_prefix(b"-----BEGIN ")?;
    let body_start = find_delimiter_end(PEM_DELIMITER.len(), SAMPLE_LENGTH)?;
    memmem::find(text.get(..body_start)?, b"PRIVATE KEY")?;
    let delimiter_end = find_delimiter_end(body_start, UNBOUNDED_LENGTH);
    let footer_offset = delimiter_end.filter(|offset| {
        text.get(*offset..)
            .is_some_and(|rest| rest.starts_with(b"END "))
    });
    let end_offset = footer_offset
        .and_then(|footer_offset| find_delimiter_end(footer_offset, SAMPLE_LENGTH))
        .or_else(|| {
            Some(
                body_start
                    + take_while(text.get(body_start..)?, |byte| {
                        is_base64(byte) || b"\r\n\\".contains(&byte)
                    })
                    .len(),
            )
        })?;
    text.get(body_start..end_offset)?
        .split(|byte| !is_base64(*byte))
        .any(|line| line.len() >= 16)
        .then_some(0..end_offset)
}

/// Finds the password in `://user:password@host`, or a token in place of the user.
pub(super) fn find_url_password(text: &[u8]) -> Option<Range<usize>> {
    const SEPARATOR_LENGTH: usize = "://".len();
    const MAX_USERINFO_LENGTH: usize = 128;
    let is_in_url = |byte: u8| !byte.is_ascii_whitespace() && !b"\"'<>\\`".contains(&byte);
    let is_in_authority = |byte: u8| is_in_url(byte) && !b"/?#".contains(&byte);
    let rest = text.get(SEPARATOR_LENGTH..)?;
    let authority = take_while(rest, is_in_authority);
    let colon_index = memchr::memchr(b':', authority);
    let userinfo_end = memchr::memrchr(b'@', authority).or_else(|| {
        // The text after the colon is not a port, so it may be a password with an unescaped `/` or
        // `#`.
        let text_after_colon = authority
            .get(colon_index? + 1..)
            .filter(|_| !authority.starts_with(b"["))?;
        text_after_colon.first().filter(|_| {
            !take_while(text_after_colon, is_word_byte)
                .iter()
                .all(u8::is_ascii_digit)
        })?;
        memchr::memchr(
            b'@',
            take_while(take_prefix(rest, MAX_USERINFO_LENGTH), is_in_url),
        )
    })?;
    let secret_range = match colon_index.filter(|colon_index| *colon_index + 1 < userinfo_end) {
        Some(colon_index) => colon_index + 1..userinfo_end,
        None => (userinfo_end >= 20 && is_generated(take_prefix(rest, userinfo_end)))
            .then_some(0..userinfo_end)?,
    };
    (!is_placeholder(rest.get(secret_range.clone())?))
        .then(|| SEPARATOR_LENGTH + secret_range.start..SEPARATOR_LENGTH + secret_range.end)
}
