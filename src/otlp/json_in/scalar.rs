//! Writes one JSON scalar, in any representation that exporters use, as a protobuf field.

use std::fmt;

use base64::Engine;
use base64::engine::general_purpose::{STANDARD_PAD_INDIFFERENT, URL_SAFE_PAD_INDIFFERENT};
use serde::de::{Error, Visitor};

use crate::otlp::schema::number::DOUBLE;
use crate::otlp::schema::{FieldKind, FieldSpec};
use crate::otlp::wire::{self, Value};

pub(super) struct ScalarVisitor<'s>(pub &'s mut Vec<u8>, pub &'static FieldSpec);

/// No message shows this error: the lenient pass describes the value from its text.
#[cold]
fn create_error<E: Error>() -> E {
    E::custom("invalid value")
}

impl ScalarVisitor<'_> {
    #[inline]
    fn write_value<E: Error>(self, value: Option<Value<'_>>) -> Result<(), E> {
        wire::put_field(self.0, self.1.number, value.ok_or_else(create_error)?);
        Ok(())
    }

    #[inline]
    fn write_integer<E: Error>(self, numeric_value: i128) -> Result<(), E> {
        let value = match self.1.kind {
            FieldKind::Int64 => match i64::try_from(numeric_value) {
                Ok(numeric_value) => Some(Value::Varint(numeric_value as u64)),
                Err(_) => return self.write_as_double(numeric_value as f64),
            },
            FieldKind::Fixed64 => numeric_value.try_into().ok().map(Value::Fixed64),
            FieldKind::Fixed32 => numeric_value.try_into().ok().map(Value::Fixed32),
            FieldKind::Uint32 => u32::try_from(numeric_value)
                .ok()
                .map(|numeric_value| Value::Varint(numeric_value.into())),
            FieldKind::Enum(..) => i32::try_from(numeric_value)
                .ok()
                .filter(|numeric_value| *numeric_value >= 0)
                .map(|numeric_value| Value::Varint(numeric_value as u64)),
            FieldKind::Double => Some(Value::Fixed64((numeric_value as f64).to_bits())),
            _ => None,
        };
        self.write_value(value)
    }

    /// JavaScript exporters write any whole number as `intValue`, even 1e21.
    fn write_as_double<E>(self, numeric_value: f64) -> Result<(), E> {
        wire::put_field(self.0, DOUBLE, Value::Fixed64(numeric_value.to_bits()));
        Ok(())
    }

    fn write_id<E: Error>(self, text: &str, id_size: usize) -> Result<(), E> {
        let mut buffer = [0; 16];
        if let Some(id) = buffer.get_mut(..id_size)
            && const_hex::decode_to_slice(text, id).is_ok()
        {
            return self.write_value(Some(Value::Bytes(id)));
        }
        match const_hex::decode(text).ok().or_else(|| decode_base64(text)) {
            Some(id) if id.len() == id_size => self.write_value(Some(Value::Bytes(&id))),
            // Zeros of any length mean no id.
            Some(id) if id.iter().all(|byte| *byte == 0) => Ok(()),
            _ => Err(create_error()),
        }
    }
}

fn decode_base64(text: &str) -> Option<Vec<u8>> {
    STANDARD_PAD_INDIFFERENT
        .decode(text)
        .or_else(|_| URL_SAFE_PAD_INDIFFERENT.decode(text))
        .ok()
}

/// Returns the index of `text` in `names`, ignoring ASCII case. `text` may start with `prefix`.
fn find_enum_number(text: &str, prefix: &str, names: &[&str]) -> Option<usize> {
    let name = text.strip_prefix(prefix).unwrap_or(text);
    names
        .iter()
        .position(|candidate_name| candidate_name.eq_ignore_ascii_case(name))
}

/// This also accepts `NaN`, `Infinity` and `-Infinity`.
fn parse_double<E: Error>(text: &str) -> Result<f64, E> {
    text.parse().map_err(|_| create_error())
}

impl<'de> Visitor<'de> for ScalarVisitor<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a scalar")
    }

    /// A string with no escapes: a slice of the body, which is valid UTF-8.
    #[inline]
    fn visit_borrowed_bytes<E: Error>(self, text: &'de [u8]) -> Result<(), E> {
        self.write_value(Some(Value::Bytes(text)))
    }

    /// A string with escapes. serde_json gives a lone surrogate as three bytes, the size of U+FFFD.
    fn visit_bytes<E: Error>(self, text: &[u8]) -> Result<(), E> {
        wire::put_bytes(self.0, self.1.number, text);
        let mut validated_length = self.0.len() - text.len();
        while let Some(Err(utf8_error)) = self
            .0
            .get(validated_length..)
            .map(simdutf8::compat::from_utf8)
        {
            validated_length += utf8_error.valid_up_to() + 3;
            if let Some(surrogate) = self.0.get_mut(validated_length - 3..validated_length) {
                surrogate.copy_from_slice("\u{fffd}".as_bytes());
            }
        }
        Ok(())
    }

    fn visit_str<E: Error>(self, text: &str) -> Result<(), E> {
        match self.1.kind {
            FieldKind::Id(id_size) => self.write_id(text, id_size),
            FieldKind::Bytes => self.write_value(decode_base64(text).as_deref().map(Value::Bytes)),
            FieldKind::Bool if let Ok(boolean) = text.parse() => self.visit_bool(boolean),
            FieldKind::Enum(prefix, names) => match find_enum_number(text, prefix, names) {
                Some(enum_number) => self.write_integer(enum_number as i128),
                None => self.visit_f64(parse_double(text)?),
            },
            FieldKind::Double => self.visit_f64(parse_double(text)?),
            _ if let Ok(integer) = text.parse() => self.visit_u64(integer),
            _ if let Ok(integer) = text.parse() => self.visit_i64(integer),
            _ => self.visit_f64(parse_double(text)?),
        }
    }

    fn visit_bool<E: Error>(self, boolean: bool) -> Result<(), E> {
        let value = matches!(self.1.kind, FieldKind::Bool).then_some(Value::Varint(boolean.into()));
        self.write_value(value)
    }

    fn visit_u64<E: Error>(self, numeric_value: u64) -> Result<(), E> {
        self.write_integer(numeric_value.into())
    }

    fn visit_i64<E: Error>(self, numeric_value: i64) -> Result<(), E> {
        self.write_integer(numeric_value.into())
    }

    fn visit_f64<E: Error>(self, double: f64) -> Result<(), E> {
        match self.1.kind {
            FieldKind::Double => self.write_value(Some(Value::Fixed64(double.to_bits()))),
            _ if double.fract() == 0.0 && double.abs() < 1e20 => self.write_integer(double as i128),
            FieldKind::Int64 => self.write_as_double(double),
            _ => self.write_value(None),
        }
    }
}
