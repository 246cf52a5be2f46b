//! Redacts JSON text token by token, so that it stays valid and keeps its formatting. The text may
//! be truncated.

use std::borrow::Cow;

use serde::Deserializer as _;
use serde::de::Visitor;

use super::marker::MARKER;
use super::memory::compute_max_text_growth;
use super::secrets::key::CredentialKey;
use super::siblings::{SCHEMA_PROPERTIES, SiblingClassifier};
use crate::otlp::json_text::{count_escape_bytes, write_string};
use crate::otlp::json_tokens::{Token, Tokens};
use crate::otlp::splice::Splice;

/// Whether `text` is a sequence of JSON strings, lists or maps. The last may be truncated.
pub(super) fn is_json(text: &[u8]) -> bool {
    let mut last_token = Token::Separator;
    let is_scalar_token = |token| {
        matches!(
            token,
            Token::Text | Token::TruncatedText | Token::Number | Token::Literal
        )
    };
    matches!(text.trim_ascii_start(), [b'{' | b'[' | b'"', ..])
        && Tokens::new(text).all(|(token, _)| {
            let previous_token = std::mem::replace(&mut last_token, token);
            token != Token::Invalid
                && !(is_scalar_token(token)
                    && (is_scalar_token(previous_token) || previous_token == Token::CloseBracket))
        })
}

pub(super) fn create_quoted_marker() -> Vec<u8> {
    format!("\"{MARKER}\"").into()
}

/// Calls `redact_text` for each string and number. If `redacts_by_key`, also replaces the values
/// under credential keys. `None` if `json` is unchanged.
pub(super) fn redact_json(
    json: &[u8],
    redacts_by_key: bool,
    redact_text: impl Fn(&[u8]) -> Option<Vec<u8>>,
) -> Option<Vec<u8>> {
    let mut tokens = Tokens::new(json);
    let mut splice = Splice::new(json);
    let mut member_name = Cow::default();
    let mut sibling_classifier = SiblingClassifier::default();
    // One bit for each open list or map, the innermost lowest. It is set for a JSON Schema's
    // `properties`.
    let mut properties_mask = 0_u128;
    // The key of the outermost open list or map whose items inherit it, and the depth within that
    // list or map.
    let mut inherited_key = None;
    let mut inherited_depth = 0_usize;
    while let Some((token, mut range)) = tokens.next() {
        let raw_token = json.get(range.clone())?;
        let mut classify_value = |member_name: &[u8], text| {
            sibling_classifier
                .classify_next_value(member_name, text)
                .filter(|_| redacts_by_key)
        };
        let replacement = match token {
            Token::Separator | Token::Invalid => continue,
            Token::Text if json.get(range.end..)?.trim_ascii_start().starts_with(b":") => {
                member_name = unquote_string(raw_token, token);
                if let Some(redacted_text) = redact_text(&member_name) {
                    splice.replace_range(range).extend(quote_string(
                        &redacted_text,
                        raw_token,
                        token,
                    ));
                }
                continue;
            }
            Token::Text | Token::TruncatedText => {
                let text = unquote_string(raw_token, token);
                let is_secret = classify_value(&member_name, Some(&text))
                    .is_some_and(|key| key.hides_text(&text));
                let redacted_text = if is_secret {
                    Some(MARKER.into())
                } else {
                    redact_text(&text)
                };
                redacted_text
                    .filter(|redacted_text| *redacted_text != *text)
                    .map(|redacted_text| quote_string(&redacted_text, raw_token, token))
            }
            Token::Number => (classify_value(&member_name, None)
                .is_some_and(CredentialKey::hides_numbers)
                || redact_text(raw_token).is_some())
            .then(create_quoted_marker),
            Token::OpenBracket => {
                let is_schema = raw_token == b"{" && properties_mask & 1 == 1;
                let is_empty = matches!(
                    json.get(range.end..)?.trim_ascii_start(),
                    [] | [b'}' | b']', ..]
                );
                let key = classify_value(&member_name, None).filter(|_| !is_schema && !is_empty);
                if key.is_some_and(CredentialKey::hides_lists_and_maps) {
                    range.end = skip_to_close(&mut tokens);
                    Some(create_quoted_marker())
                } else {
                    properties_mask =
                        properties_mask << 1 | u128::from(*member_name == *SCHEMA_PROPERTIES);
                    inherited_key = inherited_key.or(key.filter(|key| key.is_inherited()));
                    inherited_depth += usize::from(inherited_key.is_some());
                    sibling_classifier = SiblingClassifier::with_parent_key(inherited_key);
                    None
                }
            }
            Token::CloseBracket => {
                properties_mask >>= 1;
                inherited_depth = inherited_depth.saturating_sub(1);
                inherited_key = inherited_key.filter(|_| inherited_depth > 0);
                sibling_classifier = SiblingClassifier::with_parent_key(inherited_key);
                None
            }
            Token::Literal => {
                classify_value(&member_name, None);
                None
            }
        };
        member_name = Cow::default();
        if let Some(replacement) = replacement {
            splice.replace_range(range).extend(replacement);
        }
        if splice.measure_growth() > compute_max_text_growth(json) {
            return Some(create_quoted_marker());
        }
    }
    splice.into_output()
}

/// Returns the end offset of the list or map that was just opened.
fn skip_to_close(tokens: &mut Tokens<'_>) -> usize {
    let mut depth = 1;
    while depth > 0
        && let Some((token, _)) = tokens.next()
    {
        depth += token.get_depth_change();
    }
    tokens.offset
}

/// Returns the value of the string token `raw_token`. If it has an invalid escape, no escape is
/// decoded.
fn unquote_string(raw_token: &[u8], token: Token) -> Cow<'_, [u8]> {
    let string_body = raw_token
        .get(1..raw_token.len() - usize::from(token == Token::Text))
        .unwrap_or_default();
    if !string_body.contains(&b'\\') {
        return string_body.into();
    }
    let decode_string = |string: &[u8]| {
        serde_json::Deserializer::from_slice(string)
            .deserialize_bytes(LossyTextVisitor)
            .ok()
    };
    // A truncation may be inside the last escape.
    let end_offsets = [
        Some(string_body.len()),
        memchr::memrchr(b'\\', string_body).filter(|offset| string_body.len() - offset < 6),
    ];
    let decoded_text = match token {
        Token::Text => decode_string(raw_token),
        _ => end_offsets.into_iter().find_map(|end_offset| {
            decode_string(&[b"\"", string_body.get(..end_offset?)?, b"\""].concat())
        }),
    };
    decoded_text.map_or(string_body.into(), Cow::Owned)
}

/// Returns `text` as the JSON string that replaces `raw_token`, or the marker if it would grow too
/// much. A control character that was unescaped in `raw_token` now takes six bytes.
fn quote_string(text: &[u8], raw_token: &[u8], token: Token) -> Vec<u8> {
    let quoted_size = 2 + text.len() + count_escape_bytes(text);
    let mut quoted_text = create_quoted_marker();
    if quoted_size <= raw_token.len() + compute_max_text_growth(raw_token) {
        quoted_text = Vec::with_capacity(quoted_size);
        write_string(&mut quoted_text, decode_utf8_lossy(text).as_bytes());
    }
    quoted_text.truncate(
        quoted_text
            .len()
            .saturating_sub(usize::from(token == Token::TruncatedText)),
    );
    quoted_text
}

/// As `String::from_utf8_lossy`, and much faster for valid text.
fn decode_utf8_lossy(bytes: &[u8]) -> Cow<'_, str> {
    simdutf8::basic::from_utf8(bytes).map_or_else(|_| String::from_utf8_lossy(bytes), Cow::Borrowed)
}

/// Reads a string as bytes, which accepts a lone surrogate or a raw newline.
struct LossyTextVisitor;

impl Visitor<'_> for LossyTextVisitor {
    type Value = Vec<u8>;

    fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("a string")
    }

    fn visit_bytes<E>(self, bytes: &[u8]) -> Result<Vec<u8>, E> {
        Ok(decode_utf8_lossy(bytes).into_owned().into())
    }
}
