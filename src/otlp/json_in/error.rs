//! Why the lenient pass cannot use a value, a span or the whole request.

use std::fmt;

use serde::de::IgnoredAny;

use crate::otlp::schema::{self, FieldKind};
use crate::otlp::validate::ValidationError;

/// Each unusable span or field needs a separate parse, on a worker that also serves the Runtime's
/// traffic.
pub(super) const MAX_ERROR_COUNT: u64 = 1_000_000;
/// A longer value may be a prompt of several megabytes, so no message quotes it.
const MAX_QUOTED_LENGTH: usize = 64;

pub(super) enum JsonError {
    Syntax(serde_json::Error),
    Validation(ValidationError),
    UnexpectedValue {
        expected_description: &'static str,
        actual_description: String,
    },
    /// The error of a required field, with that field's name.
    InField(&'static str, Box<JsonError>),
    TooManyErrors,
    OverSizeLimit,
}

impl JsonError {
    /// Creates the error for the value `json`, which is not what `expected_description` describes.
    pub fn from_value(expected_description: &'static str, json: &str) -> Self {
        let actual_description = match json.trim_start().as_bytes() {
            [b'{', ..] => "an object",
            [b'[', ..] => "an array",
            _ if json.len() > MAX_QUOTED_LENGTH => "a long value",
            _ if serde_json::from_str::<IgnoredAny>(json).is_err() => "text that is not JSON",
            _ => json.trim(),
        };
        Self::UnexpectedValue {
            expected_description,
            actual_description: actual_description.into(),
        }
    }
}

/// What a value of `kind` must be in JSON.
pub(super) fn describe_kind(kind: FieldKind) -> &'static str {
    match kind {
        FieldKind::Text => "a string",
        FieldKind::Bytes => "base64",
        FieldKind::Id(_) => "an id in hex or base64",
        FieldKind::Bool => "true or false",
        FieldKind::Int64 | FieldKind::Double => "a number",
        FieldKind::Uint32 | FieldKind::Fixed32 => "an integer from 0 to 2^32 - 1",
        FieldKind::Fixed64 => "nanoseconds since 1970",
        FieldKind::Enum(..) => "the number or name of an enum value",
        FieldKind::Message(message_spec) if schema::is_collection(message_spec) => {
            "valid OTLP items under `values`"
        }
        FieldKind::Message(_) => "an object",
    }
}

impl fmt::Display for JsonError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Syntax(error) => error.fmt(f),
            Self::Validation(cause) => cause.fmt(f),
            Self::UnexpectedValue {
                expected_description: expected,
                actual_description: actual,
            } => {
                write!(f, "expected {expected}, got {actual}")
            }
            Self::InField(name, error) => write!(f, "{name}: {error}"),
            Self::TooManyErrors => write!(
                f,
                "more than {MAX_ERROR_COUNT} spans and fields are unusable"
            ),
            Self::OverSizeLimit => f.write_str("the spans exceed the size limit"),
        }
    }
}
