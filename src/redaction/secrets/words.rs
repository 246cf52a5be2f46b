//! The credential words, such as `password`, and how the word before one (the qualifier) sets its
//! threshold.
//!
//! Words are divided by punctuation or by camel case, and compared in any case.

use super::bytes::{
    contains_word, skip_while, take_prefix, take_suffix, take_suffix_while, take_while,
};
use super::key::KeyKind;
use super::value_class::ValueClass::{self, Generated, LongOrCompound, Mixed, Plain};

/// How many bytes are read on each side of a credential word.
pub(super) const MAX_NAME_LENGTH: usize = 64;

/// Returns a credential word's threshold, from the text before it and the word as written. `None`
/// if it is not a credential there.
type ThresholdRule = fn(&[u8], &[u8]) -> Option<ValueClass>;

pub(super) struct CredentialWord {
    pub spelling: &'static str,
    pub kind: KeyKind,
    pub get_threshold: ThresholdRule,
}

const fn define_word(
    spelling: &'static str,
    kind: KeyKind,
    get_threshold: ThresholdRule,
) -> CredentialWord {
    CredentialWord {
        spelling,
        kind,
        get_threshold,
    }
}

const UNAMBIGUOUS_RULE: ThresholdRule = |preceding_text, _| {
    Some(if has_qualifier(preceding_text, PREDICATE_QUALIFIERS) {
        Mixed
    } else {
        Plain
    })
};
const AMBIGUOUS_RULE: ThresholdRule = |_, _| Some(LongOrCompound);
const WEAK_RULE: ThresholdRule = |_, _| Some(Mixed);

/// In alphabetical order. A word also matches with a final `s`.
pub(super) const CREDENTIAL_WORDS: &[CredentialWord] = &[
    define_word("auth", KeyKind::Credentials, WEAK_RULE),
    define_word(
        "authorisation",
        KeyKind::Secret,
        get_authorization_threshold,
    ),
    define_word(
        "authorization",
        KeyKind::Secret,
        get_authorization_threshold,
    ),
    define_word("bearer", KeyKind::Secret, AMBIGUOUS_RULE),
    define_word("card", KeyKind::PersonalNumber, get_card_threshold),
    define_word("cookie", KeyKind::Cookie, get_cookie_threshold),
    define_word("cred", KeyKind::Credentials, WEAK_RULE),
    define_word("credential", KeyKind::Credentials, AMBIGUOUS_RULE),
    define_word("cvc", KeyKind::PersonalNumber, get_acronym_threshold),
    define_word("cvv", KeyKind::PersonalNumber, get_acronym_threshold),
    define_word("jwt", KeyKind::Secret, UNAMBIGUOUS_RULE),
    define_word("key", KeyKind::Secret, get_key_threshold),
    define_word("pass", KeyKind::Password, get_pass_threshold),
    define_word("passcode", KeyKind::Password, UNAMBIGUOUS_RULE),
    define_word("passphrase", KeyKind::Password, UNAMBIGUOUS_RULE),
    define_word("passwd", KeyKind::Password, UNAMBIGUOUS_RULE),
    define_word("password", KeyKind::Password, UNAMBIGUOUS_RULE),
    define_word("passwort", KeyKind::Password, UNAMBIGUOUS_RULE),
    define_word("psk", KeyKind::Password, get_acronym_threshold),
    define_word("pwd", KeyKind::Pwd, UNAMBIGUOUS_RULE),
    define_word("secret", KeyKind::Secret, get_secret_threshold),
    define_word("security", KeyKind::PersonalNumber, |preceding_text, _| {
        has_qualifier(preceding_text, &["social"]).then_some(Plain)
    }),
    define_word("sig", KeyKind::Secret, get_signature_threshold),
    define_word("signature", KeyKind::Secret, get_signature_threshold),
    define_word("ssn", KeyKind::PersonalNumber, get_acronym_threshold),
    define_word("token", KeyKind::Token, get_token_threshold),
];

/// For each letter, the index of the first of `CREDENTIAL_WORDS` that starts with it or with a
/// later one.
#[expect(clippy::indexing_slicing, reason = "it runs at compile time")]
const WORD_INDEXES: [u8; 27] = {
    let mut indexes = [0; 27];
    let mut index = 0;
    while index < CREDENTIAL_WORDS.len() {
        let mut letter_index = (CREDENTIAL_WORDS[index].spelling.as_bytes()[0] - b'a') as usize + 1;
        assert!(
            indexes[26] == indexes[letter_index],
            "CREDENTIAL_WORDS must be in alphabetical order"
        );
        while letter_index < indexes.len() {
            indexes[letter_index] += 1;
            letter_index += 1;
        }
        index += 1;
    }
    indexes
};

/// Qualifiers that make the value a flag or a count, as in `has_password`.
const PREDICATE_QUALIFIERS: &[&str] = &[
    "has", "is", "use", "uses", "show", "forgot", "require", "requires", "num", "enable",
];

fn get_secret_threshold(preceding_text: &[u8], word: &[u8]) -> Option<ValueClass> {
    UNAMBIGUOUS_RULE(preceding_text, word).max(is_plural(word).then_some(LongOrCompound))
}

fn get_token_threshold(preceding_text: &[u8], word: &[u8]) -> Option<ValueClass> {
    const TOKEN_QUALIFIERS: &[&str] = &[
        "access", "refresh", "auth", "oauth", "api", "id", "bearer", "session", "secret",
        "private", "security", "csrf", "xsrf", "bot", "github", "gitlab", "npm", "slack", "vault",
    ];
    /// A model's tokens, and cursors.
    #[rustfmt::skip]
    const EXCLUDED_QUALIFIERS: &[&str] = &[
        "page", "next", "continuation", "pagination", "sync", "cancellation", "first", "last", "stop", "eos", "bos",
        "unk", "pad", "per",
    ];
    let qualifier = get_qualifier(preceding_text);
    if contains_word(qualifier, TOKEN_QUALIFIERS) {
        Some(Plain)
    } else {
        (!is_plural(word) && !contains_word(qualifier, EXCLUDED_QUALIFIERS))
            .then_some(LongOrCompound)
    }
}

fn get_key_threshold(preceding_text: &[u8], word: &[u8]) -> Option<ValueClass> {
    #[rustfmt::skip]
    const KEY_QUALIFIERS: &[&str] = &[
        "api", "access", "secret", "private", "signing", "encryption", "master", "account", "subscription", "license",
        "auth", "app", "client", "preshared",
    ];
    #[rustfmt::skip]
    const WEAK_QUALIFIERS: &[&str] = &[
        "admin", "write", "service", "role", "deploy", "shared", "session", "hmac", "aes", "consumer", "developer",
        "application", "functions", "integration", "server", "webhook", "openai", "anthropic", "stripe",
    ];
    const EXCLUDED_QUALIFIERS: &[&str] = &[
        "public",
        "cache",
        "partition",
        "primary",
        "foreign",
        "sort",
        "idempotency",
        "routing",
        "object",
        "gpg",
    ];
    let qualifier = get_qualifier(preceding_text);
    // Outside the environment, most other keys are those of maps and tables.
    let is_variable = word == b"KEY"
        && preceding_text.ends_with(b"_")
        && !contains_word(qualifier, EXCLUDED_QUALIFIERS);
    if is_plural(word) && !ends_with_word(qualifier, "api") {
        None
    } else if KEY_QUALIFIERS
        .iter()
        .any(|candidate| ends_with_word(qualifier, candidate))
    {
        Some(Plain)
    } else if is_variable || is_query_parameter(preceding_text) {
        Some(Mixed)
    } else {
        contains_word(qualifier, WEAK_QUALIFIERS).then_some(Generated)
    }
}

fn get_pass_threshold(preceding_text: &[u8], word: &[u8]) -> Option<ValueClass> {
    const PASS_QUALIFIERS: &[&str] = &[
        "db", "smtp", "mail", "email", "user", "admin", "store", "key", "require",
    ];
    select_threshold(
        preceding_text,
        PASS_QUALIFIERS,
        starts_word(preceding_text, word).then_some(Mixed),
    )
}

/// An authorization can also be an insurer's or a bank's, so the name is ambiguous outside HTTP
/// headers.
fn get_authorization_threshold(preceding_text: &[u8], _: &[u8]) -> Option<ValueClass> {
    select_threshold(
        preceding_text,
        &["header", "headers", "proxy", "http"],
        Some(LongOrCompound),
    )
}

fn get_cookie_threshold(preceding_text: &[u8], _: &[u8]) -> Option<ValueClass> {
    select_threshold(
        preceding_text,
        &["header", "headers", "set", "session", "auth"],
        Some(LongOrCompound),
    )
}

fn get_signature_threshold(preceding_text: &[u8], _: &[u8]) -> Option<ValueClass> {
    (is_query_parameter(preceding_text) || has_qualifier(preceding_text, &["amz", "goog"]))
        .then_some(Mixed)
}

fn get_card_threshold(preceding_text: &[u8], word: &[u8]) -> Option<ValueClass> {
    select_threshold(
        preceding_text,
        &["credit", "debit"],
        starts_word(preceding_text, word).then_some(Mixed),
    )
}

/// Returns `Plain` if `preceding_text` ends with one of `qualifiers`, and `fallback_threshold`
/// otherwise.
fn select_threshold(
    preceding_text: &[u8],
    qualifiers: &[&str],
    fallback_threshold: Option<ValueClass>,
) -> Option<ValueClass> {
    has_qualifier(preceding_text, qualifiers)
        .then_some(Plain)
        .or(fallback_threshold)
}

fn get_acronym_threshold(preceding_text: &[u8], word: &[u8]) -> Option<ValueClass> {
    UNAMBIGUOUS_RULE(preceding_text, word).filter(|_| starts_word(preceding_text, word))
}

pub(super) fn is_plural(word: &[u8]) -> bool {
    matches!(word, [.., b's' | b'S'])
}

fn is_query_parameter(preceding_text: &[u8]) -> bool {
    matches!(preceding_text, [.., b'?' | b'&'])
        || preceding_text.ends_with(b"\\u0026")
        || preceding_text.ends_with(b"&amp;")
}

fn is_separator(byte: u8) -> bool {
    !byte.is_ascii_alphabetic()
}

pub(super) fn ends_with_word(text: &[u8], word: &str) -> bool {
    take_suffix(text, word.len()).eq_ignore_ascii_case(word.as_bytes())
}

/// Whether a word starts between `preceding_text` and `following_text`.
fn starts_word(preceding_text: &[u8], following_text: &[u8]) -> bool {
    match (preceding_text, following_text) {
        ([] | [.., b'\\', b'n' | b'r' | b't'], _) | (_, []) => true,
        ([.., b'a'..=b'z'], [b'A'..=b'Z', ..])
        | ([.., b'A'..=b'Z'], [b'A'..=b'Z', b'a'..=b'z', ..]) => true,
        ([.., left_byte], [right_byte, ..]) => {
            is_separator(*left_byte) || is_separator(*right_byte)
        }
    }
}

/// Returns the last word of `preceding_text`, which one separator may follow.
pub(super) fn get_qualifier(preceding_text: &[u8]) -> &[u8] {
    let stem = match preceding_text {
        [stem @ .., b'_' | b'-' | b'.' | b' '] => stem,
        _ => preceding_text,
    };
    let stem = take_suffix(stem, MAX_NAME_LENGTH);
    let mut word_length = take_suffix_while(stem, |byte| byte.is_ascii_lowercase()).len();
    if word_length == 0 {
        word_length = take_suffix_while(stem, |byte| byte.is_ascii_uppercase()).len();
    }
    match stem.split_at(stem.len() - word_length) {
        ([.., b'A'..=b'Z'], [_, ..]) => take_suffix(stem, word_length + 1),
        ([.., b'\\'], [b'n' | b'r' | b't', word @ ..]) | (_, word) => word,
    }
}

fn has_qualifier(preceding_text: &[u8], qualifiers: &[&str]) -> bool {
    contains_word(get_qualifier(preceding_text), qualifiers)
}

pub(super) fn split_words(mut text: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || {
        text = skip_while(text, is_separator);
        let (word, rest) = (1..=text.len())
            .map(|word_length| text.split_at(word_length))
            .find(|(word, rest)| starts_word(word, rest))?;
        text = rest;
        Some(word)
    })
}

/// Returns the credential word that starts `text` and ends where a word does, and its length.
#[inline]
pub(super) fn match_word(text: &[u8]) -> Option<(&'static CredentialWord, usize)> {
    let letter_index = usize::from(text.first()?.to_ascii_lowercase().checked_sub(b'a')?);
    let [start_index, end_index] = *WORD_INDEXES.get(letter_index..)?.first_chunk()?;
    CREDENTIAL_WORDS
        .get(usize::from(start_index)..usize::from(end_index))?
        .iter()
        .find_map(|word| {
            let (singular_form, rest) = text.split_at_checked(word.spelling.len())?;
            if !singular_form
                .iter()
                .zip(word.spelling.bytes())
                .all(|(actual_byte, expected_byte)| actual_byte | 0x20 == expected_byte)
            {
                return None;
            }
            if starts_word(singular_form, rest) {
                return Some((word, singular_form.len()));
            }
            let (plural_form, text_after_plural) =
                text.split_at_checked(singular_form.len() + 1)?;
            if is_plural(plural_form) && starts_word(plural_form, text_after_plural) {
                return Some((word, plural_form.len()));
            }
            // As in `secretstring`.
            let suffix = take_while(take_prefix(rest, MAX_NAME_LENGTH), |byte| {
                !is_separator(byte)
            });
            contains_word(
                suffix,
                &["value", "string", "data", "confirm", "confirmation"],
            )
            .then_some((word, singular_form.len()))
        })
}

/// Returns the length of the credential word that starts `text`, unless its qualifier in
/// `preceding_text` makes it ordinary.
#[inline]
pub(super) fn measure_credential_word(preceding_text: &[u8], text: &[u8]) -> Option<usize> {
    let (word, word_length) = match_word(text)?;
    (word.get_threshold)(preceding_text, take_prefix(text, word_length)).map(|_| word_length)
}
