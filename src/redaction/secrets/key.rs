//! A classified credential name, and which values it hides.

use super::value_class::{self, ValueClass};

/// The kind of credential that a name denotes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::redaction) enum KeyKind {
    /// Chosen by a person, so it may be short.
    Password,
    /// A password, unless it is a path: `PWD` is also the working directory.
    Pwd,
    /// A generated key or secret.
    Secret,
    /// A number under it is a count or a time.
    Token,
    /// In a header, its value is a list that fills the line.
    Cookie,
    /// A user's name and password together, or several secrets.
    Credentials,
    /// A social security number or a card's number.
    PersonalNumber,
}

/// The classification of a credential's name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::redaction) struct CredentialKey {
    pub kind: KeyKind,
    /// The lowest class at which a text value is hidden. It is higher for a more ambiguous name.
    pub threshold: ValueClass,
    /// Whether unknown words follow the credential's name, as in `password_reset`.
    pub has_suffix: bool,
}

impl CredentialKey {
    /// Whether any value under the name is a credential.
    pub fn is_unambiguous(self) -> bool {
        self.threshold == ValueClass::Plain
    }

    /// Returns the key with a threshold of at least `threshold`.
    pub fn raise_threshold(self, threshold: ValueClass) -> Self {
        Self {
            threshold: self.threshold.max(threshold),
            ..self
        }
    }

    pub fn hides_text(self, text: &[u8]) -> bool {
        match self.kind {
            _ if text.is_empty() => false,
            KeyKind::Pwd if matches!(text, [b'/' | b'~', ..] | [_, b':', b'\\' | b'/', ..]) => {
                false
            }
            _ if self.is_unambiguous() => true,
            KeyKind::PersonalNumber => {
                value_class::measure_personal_number(text) == Some(text.len())
            }
            _ => value_class::classify_value(text) >= self.threshold,
        }
    }

    pub fn hides_numbers(self) -> bool {
        self.is_unambiguous() && self.kind != KeyKind::Token
    }

    /// Whether a list or a map under this key is replaced entirely.
    pub fn hides_lists_and_maps(self) -> bool {
        self.threshold <= ValueClass::LongOrCompound && !self.is_inherited()
    }

    /// Whether a list or a map is kept, and its items are classified under this key: `{"token":
    /// {"symbol": "USDC"}}`.
    pub fn is_inherited(self) -> bool {
        self.threshold == ValueClass::LongOrCompound && self.kind != KeyKind::Credentials
    }
}
