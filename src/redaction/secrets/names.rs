//! Classifies a name by a credential word anywhere in it, and by the words after that (the suffix).

use std::cmp::Reverse;
use std::iter::successors;

use super::bytes::{contains_substring, contains_word};
use super::key::{CredentialKey, KeyKind};
use super::triggers::{NAME_TRIGGER, TRIGGER_PREFILTER};
use super::value_class::ValueClass::{Generated, LongOrCompound, Mixed, Plain};
use super::words::{
    MAX_NAME_LENGTH, ends_with_word, get_qualifier, is_plural, match_word, split_words,
};
use crate::redaction::marker::MARKER;

/// A credential word with more words after it is part of a sentence.
const MAX_SUFFIX_WORDS: usize = 5;
/// The maximum length of a credential word, including up to two digits after it.
const MAX_WORD_LENGTH: usize = 16;

/// Suffix words that keep the meaning: the value's form, its environment or its generation.
#[rustfmt::skip]
const NEUTRAL_WORDS: &[&str] = &[
    "value", "string", "str", "data", "text", "raw", "plain", "base", "pem", "hex", "json", "confirm", "confirmation",
    "prod", "production", "stage", "staging", "dev", "development", "test", "qa", "uat", "sandbox", "live", "local",
    "old", "new", "current", "previous", "primary", "secondary", "backup", "default", "admin", "v",
];

/// Suffix words that make the value metadata of the credential, as in `api_key_id` and
/// `token_expires_at`.
#[rustfmt::skip]
const METADATA_WORDS: &[&str] = &[
    "id", "ids", "uuid", "name", "names", "username", "label", "title", "description", "hint", "message", "error",
    "type", "kind", "class", "format", "algorithm", "alg", "method", "mode", "scheme", "provider", "policy", "version",
    "file", "filename", "path", "dir", "url", "uri", "endpoint", "host", "domain", "arn", "ref", "env", "field",
    "count", "length", "size", "limit", "usage", "index", "status", "state", "scope", "scopes", "issuer", "audience",
    "at", "by", "date", "time", "ttl", "expiry", "expires", "expiration", "prefix", "fingerprint", "pattern", "regex",
    "address", "mint", "symbol", "brand", "last", "email", "owner", "logprob",
];

/// Classifies a name in any spelling: `apiKey`, `X-API-KEY`, `db.password.replica`.
#[inline]
pub(in crate::redaction) fn classify_name(name: &[u8]) -> Option<CredentialKey> {
    classify_name_from(name, 0)
}

/// Classifies the name that ends `text`, by the least ambiguous credential word at or after
/// `start_offset`.
#[inline]
pub(super) fn classify_name_from(text: &[u8], start_offset: usize) -> Option<CredentialKey> {
    let (offset, _) = TRIGGER_PREFILTER.find_candidate(text, start_offset, NAME_TRIGGER)?;
    classify_words(text, offset)
}

#[inline(never)]
fn classify_words(text: &[u8], offset: usize) -> Option<CredentialKey> {
    let offsets = successors(Some(offset), |offset| {
        Some(
            TRIGGER_PREFILTER
                .find_candidate(text, offset + 1, NAME_TRIGGER)?
                .0,
        )
    });
    // Of words with equal thresholds, the last one counts.
    offsets
        .filter_map(|offset| classify_word(text, offset))
        .max_by_key(|key| Reverse(key.threshold))
        .filter(|key| key.is_unambiguous() || !has_marker(text))
}

fn classify_word(text: &[u8], offset: usize) -> Option<CredentialKey> {
    let (preceding_text, rest) = text.split_at_checked(offset)?;
    let (word, word_length) = match_word(rest)?;
    let (spelling, suffix) = rest.split_at_checked(word_length)?;
    if suffix.len() > MAX_NAME_LENGTH || split_words(suffix).nth(MAX_SUFFIX_WORDS).is_some() {
        return None;
    }
    let threshold = (word.get_threshold)(preceding_text, spelling)?;
    let is_plural_secret = word.spelling == "secret" && is_plural(spelling);
    let kind = if is_plural_secret {
        KeyKind::Credentials
    } else {
        word.kind
    };
    let mut key = CredentialKey {
        kind,
        threshold,
        has_suffix: false,
    };
    for suffix_word in split_words(suffix) {
        if contains_word(suffix_word, METADATA_WORDS) {
            return None;
        } else if suffix_word.eq_ignore_ascii_case(b"header") {
            // It may hold the header's name.
            key = key.raise_threshold(LongOrCompound);
        } else if kind != KeyKind::PersonalNumber
            || !contains_word(suffix_word, &["number", "num", "no"])
        {
            key.has_suffix |= !contains_word(suffix_word, NEUTRAL_WORDS);
        }
    }
    match (key.has_suffix, threshold) {
        (false, _) => Some(key),
        (true, Plain) => Some(key.raise_threshold(Mixed)),
        (true, LongOrCompound) => Some(key.raise_threshold(Generated)),
        (true, _) if kind == KeyKind::PersonalNumber || spelling == b"KEY" => {
            Some(key.raise_threshold(Generated))
        }
        (true, _) => None,
    }
}

/// Whether `name` ends in a credential's name, as a variable that holds one does.
pub(super) fn is_credential_variable(name: &[u8]) -> bool {
    classify_name_from(name, name.len().saturating_sub(MAX_WORD_LENGTH))
        .is_some_and(|key| !key.has_suffix)
}

/// Whether the value under `name` inherits the key of its enclosing map.
pub(in crate::redaction) fn can_inherit_key(name: &[u8]) -> bool {
    !is_metadata_name(name) && !has_marker(name)
}

/// A marker may have replaced the word that made a name ordinary, and redaction must be idempotent.
fn has_marker(name: &[u8]) -> bool {
    contains_substring(name, MARKER)
}

pub(super) fn is_metadata_name(name: &[u8]) -> bool {
    contains_word(get_qualifier(name), METADATA_WORDS)
}

/// Whether the value under `name` is the name of another value: `name`, `Key`, `ParameterKey`.
#[inline]
pub(in crate::redaction) fn is_label(name: &[u8]) -> bool {
    matches!(
        name,
        [.., b'n' | b'N', b'a', b'm', b'e'] | [.., b'k' | b'K', b'e', b'y'] | b"NAME" | b"KEY"
    )
}

pub(in crate::redaction) fn is_value_name(name: &[u8]) -> bool {
    ends_with_word(name, "value")
}
