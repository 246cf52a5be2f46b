//! The scanner's prefilter. A trigger is a three-byte sequence at which a credential may start.

use super::{command_options, prefixes, terminal, words};
use crate::redaction::prefilter::Prefilter;

/// The start of a credential word, such as `password`.
pub(super) const NAME_TRIGGER: u8 = 1;
/// The start of a provider's prefix, or of another token with a known form.
pub(super) const TOKEN_TRIGGER: u8 = 1 << 1;
/// Punctuation or a keyword that a credential follows.
pub(super) const SYNTAX_TRIGGER: u8 = 1 << 2;
/// Part of a terminal escape sequence.
pub(super) const TERMINAL_TRIGGER: u8 = 1 << 3;
pub(super) const ALL_TRIGGERS: u8 = u8::MAX;

pub(super) static TRIGGER_PREFILTER: Prefilter = {
    let mut prefilter = Prefilter::EMPTY;
    let mut words = words::CREDENTIAL_WORDS;
    while let [word, rest @ ..] = words {
        prefilter.add_word(word.spelling, NAME_TRIGGER);
        words = rest;
    }
    let mut prefixes = prefixes::TOKEN_PREFIXES;
    while let [(prefix, ..), rest @ ..] = prefixes {
        prefilter.add_pattern(prefix.as_bytes(), TOKEN_TRIGGER);
        prefixes = rest;
    }
    // A JWT, and the `Bearer` and `Basic` schemes.
    prefilter.add_patterns(&["eyJ", "Bea", "bea", "BEA", "Bas"], TOKEN_TRIGGER);
    // A URL, and `-----BEGIN`.
    prefilter.add_patterns(&["://", "--B"], SYNTAX_TRIGGER);
    // JSON escapes that would hide another trigger.
    prefilter.add_patterns(&["\\u0", ":\\/", "\\\\/"], SYNTAX_TRIGGER);
    prefilter.add_pattern(b"v1\\", TOKEN_TRIGGER);
    let mut options = command_options::PASSWORD_OPTIONS;
    while let [(option, ..), rest @ ..] = options {
        prefilter.add_pattern(option.as_bytes(), SYNTAX_TRIGGER);
        options = rest;
    }
    prefilter.add_patterns(terminal::ESCAPE_TRIGGERS, TERMINAL_TRIGGER);
    prefilter
};
