//! Validates protobuf against the schema without decoding it.

use std::fmt;

use super::schema::{self, FieldKind, MAX_DEPTH, MessageSpec};
use super::wire::{self, Field, Fields, Value};

/// The limit for one span. Later stages allocate for each field, even an empty one, and a VM has
/// only 1 GiB.
pub(super) const MAX_FIELD_COUNT: usize = 1_000_000;
/// The limit for a resource or a scope, which is repeated in the request of every trace that uses
/// it.
pub(super) const MAX_ORIGIN_BYTES: usize = 1 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ValidationError {
    Malformed,
    WrongType(&'static str),
    TooDeep,
    TooManyFields,
    OriginTooLarge,
    InvalidId(&'static str, usize),
}

impl fmt::Display for ValidationError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Malformed => f.write_str("a protobuf field is truncated or malformed"),
            Self::WrongType(name) => write!(
                f,
                "{name} has the wrong protobuf type; is this a trace export?"
            ),
            Self::TooDeep => write!(f, "a value is nested more than {MAX_DEPTH} deep"),
            Self::TooManyFields => write!(
                f,
                "a span has more than {MAX_FIELD_COUNT} fields and values"
            ),
            Self::OriginTooLarge => f.write_str("a resource or scope is over 1 MiB"),
            Self::InvalidId(name, id_size) => {
                write!(f, "{name} must be {id_size} bytes and not all zeros")
            }
        }
    }
}

/// Validates one message. `needs_repair` is set by invalid UTF-8, and by an all-zero id of the
/// wrong size.
#[derive(Default)]
pub struct Validator {
    pub needs_repair: bool,
    field_count: usize,
}

impl Validator {
    pub fn validate_message(
        &mut self,
        message_spec: &MessageSpec,
        bytes: &[u8],
        depth: usize,
    ) -> Result<(), ValidationError> {
        let depth = schema::increment_depth(message_spec, depth).ok_or(ValidationError::TooDeep)?;
        let mut fields = wire::iter_fields(bytes);
        for field in &mut fields {
            self.validate_field(message_spec, &field, depth)?;
        }
        check_fields_consumed(&fields)
    }

    #[inline(always)]
    pub fn validate_field(
        &mut self,
        message_spec: &MessageSpec,
        field: &Field<'_>,
        depth: usize,
    ) -> Result<(), ValidationError> {
        self.field_count += 1;
        if self.field_count > MAX_FIELD_COUNT {
            return Err(ValidationError::TooManyFields);
        }
        let Some(spec) = message_spec.get_field(field.number) else {
            return Ok(());
        };
        match (spec.kind, field.value) {
            (FieldKind::Text, Value::Bytes(text)) => self.needs_repair |= !is_utf8(text),
            (FieldKind::Message(nested_spec), Value::Bytes(bytes)) => {
                self.validate_message(nested_spec, bytes, depth)?
            }
            // An id of the wrong size, even in a link, could make the ingest refuse the whole
            // trace. Zeros mean no id.
            (FieldKind::Id(id_size), Value::Bytes(id))
                if id.len() != id_size && id.iter().any(|byte| *byte != 0) =>
            {
                return Err(ValidationError::InvalidId(spec.name, id_size));
            }
            (FieldKind::Id(id_size), Value::Bytes(id)) if id.len() != id_size => {
                self.needs_repair |= !id.is_empty()
            }
            (FieldKind::Bytes | FieldKind::Id(_), Value::Bytes(_))
            | (
                FieldKind::Bool | FieldKind::Int64 | FieldKind::Uint32 | FieldKind::Enum(..),
                Value::Varint(_),
            )
            | (FieldKind::Double | FieldKind::Fixed64, Value::Fixed64(_))
            | (FieldKind::Fixed32, Value::Fixed32(_)) => {}
            _ => return Err(ValidationError::WrongType(spec.name)),
        }
        Ok(())
    }
}

#[inline(always)]
fn is_utf8(text: &[u8]) -> bool {
    text.is_ascii() || simdutf8::basic::from_utf8(text).is_ok()
}

/// Call it when `fields` is exhausted. It fails if a malformed field ended the iteration.
#[inline(always)]
pub(super) fn check_fields_consumed(fields: &Fields<'_>) -> Result<(), ValidationError> {
    fields
        .remaining_bytes
        .is_empty()
        .ok_or(ValidationError::Malformed)
}
