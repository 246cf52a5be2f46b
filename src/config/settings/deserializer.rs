//! Reads the configuration's types from the document.
//!
//! `serde_json`'s own deserializer takes a list for a struct, so `redact: []` would load as the
//! defaults. Its errors also quote any value, and for an enum do not say what is expected.

use std::fmt;

use serde::de::value::{MapAccessDeserializer, MapDeserializer, SeqDeserializer, StrDeserializer};
use serde::de::{
    self, DeserializeOwned, Deserializer, Error as _, IntoDeserializer, Unexpected, Visitor,
};
use serde_json::{Map, Value};

use super::document::ConfigNode;
use crate::config::error::ConfigError;

pub fn deserialize_document<T: DeserializeOwned>(document: &Value) -> Result<T, ConfigError> {
    serde_path_to_error::deserialize(StrictDeserializer(document)).map_err(|error| {
        let config_node = ConfigNode::from_document(document).resolve_error_path(error.path());
        match error.inner() {
            ReadError::Expected(expected_description) => {
                config_node.create_mismatch_error(expected_description)
            }
            ReadError::Other(message) => config_node.create_error(message),
        }
    })
}

#[derive(Debug)]
enum ReadError {
    /// A description of the expected value at the error's path.
    Expected(String),
    Other(String),
}

impl std::error::Error for ReadError {}

impl fmt::Display for ReadError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (Self::Expected(text) | Self::Other(text)) = self;
        f.write_str(text)
    }
}

impl de::Error for ReadError {
    fn custom<T: fmt::Display>(message: T) -> Self {
        Self::Other(message.to_string())
    }

    fn invalid_type(actual_value: Unexpected<'_>, expected: &dyn de::Expected) -> Self {
        Self::invalid_value(actual_value, expected)
    }

    fn invalid_value(_: Unexpected<'_>, expected: &dyn de::Expected) -> Self {
        Self::Expected(expected.to_string())
    }

    fn unknown_variant(_: &str, variants: &'static [&'static str]) -> Self {
        Self::Expected(join_choices(variants, '"'))
    }

    fn unknown_field(_: &str, fields: &'static [&'static str]) -> Self {
        Self::Other(format!(
            "unknown key; expected {}",
            join_choices(fields, '`')
        ))
    }

    fn missing_field(field: &'static str) -> Self {
        Self::Other(format!("expected the key `{field}`, which is missing"))
    }
}

/// As in `"a", "b" or "c"`.
fn join_choices(choices: &[&str], quote: char) -> String {
    let quoted_choices: Vec<_> = choices
        .iter()
        .map(|choice| format!("{quote}{choice}{quote}"))
        .collect();
    match quoted_choices.as_slice() {
        [leading_choices @ .., last_choice] if !leading_choices.is_empty() => {
            format!("{} or {last_choice}", leading_choices.join(", "))
        }
        _ => quoted_choices.concat(),
    }
}

#[derive(Clone, Copy)]
struct StrictDeserializer<'a>(&'a Value);

fn create_map_deserializer(
    object: &Map<String, Value>,
) -> MapDeserializer<'_, impl Iterator<Item = (&str, StrictDeserializer<'_>)>, ReadError> {
    MapDeserializer::new(
        object
            .iter()
            .map(|(key, value)| (key.as_str(), StrictDeserializer(value))),
    )
}

impl<'de> IntoDeserializer<'de, ReadError> for StrictDeserializer<'de> {
    type Deserializer = Self;

    fn into_deserializer(self) -> Self {
        self
    }
}

/// Implements each `method` for the values that `is_valid` accepts. The error for any other has
/// `expected`, where the visitor would name a Rust type.
macro_rules! deserialize_checked {
    ($($method:ident: $is_valid:expr, $expected:literal;)*) => {$(
        fn $method<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, ReadError> {
            if $is_valid(self.0) { self.deserialize_any(visitor) } else { Err(ReadError::Expected($expected.into())) }
        }
    )*};
}

fn is_unsigned<T: TryFrom<u64>>(value: &Value) -> bool {
    value
        .as_u64()
        .is_some_and(|number| T::try_from(number).is_ok())
}

impl<'de> Deserializer<'de> for StrictDeserializer<'de> {
    type Error = ReadError;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, ReadError> {
        match self.0 {
            Value::Null => visitor.visit_unit(),
            Value::Bool(value) => visitor.visit_bool(*value),
            Value::Number(number) => match (number.as_u64(), number.as_i64()) {
                (Some(unsigned_value), _) => visitor.visit_u64(unsigned_value),
                (_, Some(signed_value)) => visitor.visit_i64(signed_value),
                _ => visitor.visit_f64(number.as_f64().unwrap_or(f64::NAN)),
            },
            Value::String(text) => visitor.visit_borrowed_str(text),
            Value::Array(items) => visitor.visit_seq(SeqDeserializer::new(items.iter().map(Self))),
            Value::Object(object) => visitor.visit_map(create_map_deserializer(object)),
        }
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, ReadError> {
        match self.0 {
            Value::Null => visitor.visit_none(),
            _ => visitor.visit_some(self),
        }
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(
        self,
        _: &str,
        visitor: V,
    ) -> Result<V::Value, ReadError> {
        visitor.visit_newtype_struct(self)
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _: &str,
        _: &[&str],
        visitor: V,
    ) -> Result<V::Value, ReadError> {
        self.deserialize_map(visitor)
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        _: &str,
        variants: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, ReadError> {
        let is_variant = |key: &String| variants.contains(&key.as_str());
        match self.0 {
            Value::String(text) => visitor.visit_enum(StrDeserializer::new(text)),
            Value::Object(object) if object.len() == 1 && object.keys().all(is_variant) => {
                visitor.visit_enum(MapAccessDeserializer::new(create_map_deserializer(object)))
            }
            _ => Err(ReadError::unknown_variant("", variants)),
        }
    }

    deserialize_checked! {
        deserialize_bool: Value::is_boolean, "true or false";
        deserialize_string: Value::is_string, "a string in quotes";
        deserialize_seq: Value::is_array, r#"a list, such as ["a", "b"]"#;
        deserialize_map: Value::is_object, "an object";
        deserialize_u16: is_unsigned::<u16>, "an integer from 0 to 65535";
        deserialize_u32: is_unsigned::<u32>, "an integer, 0 or more";
        deserialize_u64: is_unsigned::<u64>, "an integer, 0 or more";
        deserialize_f64: Value::is_number, "a number";
    }

    serde::forward_to_deserialize_any! {
        i8 i16 i32 i64 i128 u8 u128 f32 char str bytes byte_buf
        unit unit_struct tuple tuple_struct identifier ignored_any
    }
}
