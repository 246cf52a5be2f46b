//! Attributes, read from and written to protobuf bytes.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;

use super::json_text::{write_double, write_list, write_string};
use super::schema::number::{ARRAY, BOOL, BYTES, DOUBLE, INT, KEY, KVLIST, STRING, VALUE, VALUES};
use super::wire::{self, Field, Value};

/// An OTLP `AnyValue`.
#[derive(Clone, Copy, Default)]
pub struct AnyValue<'a>(pub &'a [u8]);

#[derive(Clone, Copy, Default)]
pub struct Attribute<'a> {
    pub key: &'a [u8],
    pub value: AnyValue<'a>,
}

impl<'a> Attribute<'a> {
    #[inline(always)]
    pub fn parse(key_value: &'a [u8]) -> Self {
        let mut attribute = Self::default();
        for field in wire::iter_fields(key_value) {
            match field.number {
                KEY => attribute.key = field.as_bytes(),
                VALUE => attribute.value = AnyValue(field.as_bytes()),
                _ => {}
            }
        }
        attribute
    }
}

/// Yields the attributes in field `field_number` of `message`.
pub fn iter_attributes(message: &[u8], field_number: u32) -> impl Iterator<Item = Attribute<'_>> {
    wire::iter_payloads(message, field_number).map(Attribute::parse)
}

pub fn find_attribute<'a>(message: &'a [u8], field_number: u32, key: &str) -> Option<AnyValue<'a>> {
    iter_attributes(message, field_number)
        .find(|attribute| attribute.key == key.as_bytes())
        .map(|attribute| attribute.value)
}

/// Writes an attribute as field `field_number`. `write_value` writes the fields of its `AnyValue`.
pub fn put_attribute(
    output: &mut Vec<u8>,
    field_number: u32,
    key: &[u8],
    write_value: impl FnOnce(&mut Vec<u8>),
) {
    wire::put_nested_field(output, field_number, |output| {
        wire::put_bytes(output, KEY, key);
        wire::put_nested_field(output, VALUE, write_value);
    });
}

pub fn put_text_attribute(output: &mut Vec<u8>, field_number: u32, key: &str, text: &[u8]) {
    put_attribute(output, field_number, key.as_bytes(), |output| {
        wire::put_bytes(output, STRING, text)
    });
}

impl<'a> AnyValue<'a> {
    /// Returns the `oneof` variant that is set. If several are, the last one counts.
    #[inline]
    pub fn find_variant(self) -> Option<Field<'a>> {
        wire::iter_fields(self.0)
            .filter(|field| field.number <= BYTES)
            .last()
    }

    #[inline]
    pub fn as_text(self) -> Option<&'a [u8]> {
        self.find_variant()
            .filter(|field| field.number == STRING)
            .map(|field| field.as_bytes())
    }

    pub fn is_structured(self) -> bool {
        self.find_variant()
            .is_some_and(|field| matches!(field.number, ARRAY | KVLIST))
    }

    /// Returns what [`Self::write_text`] writes.
    pub fn to_text(self) -> Vec<u8> {
        let mut text = Vec::with_capacity(self.0.len());
        self.write_text(&mut text);
        text
    }

    /// Writes a string as it is, and anything else as JSON text.
    pub fn write_text(self, output: &mut Vec<u8>) {
        match self.as_text() {
            Some(text) => output.extend_from_slice(text),
            None => self.write_json(output),
        }
    }

    /// Writes the value as plain JSON, without OTLP's type wrappers.
    fn write_json(self, output: &mut Vec<u8>) {
        let Some(field) = self.find_variant() else {
            return output.extend_from_slice(b"null");
        };
        let items = wire::iter_payloads(field.as_bytes(), VALUES);
        match (field.number, field.value) {
            (STRING, Value::Bytes(text)) => write_string(output, text),
            (BOOL, Value::Varint(0)) => output.extend_from_slice(b"false"),
            (BOOL, _) => output.extend_from_slice(b"true"),
            (INT, Value::Varint(integer)) => {
                output.extend_from_slice(itoa::Buffer::new().format(integer as i64).as_bytes())
            }
            (DOUBLE, Value::Fixed64(bits)) => write_double(output, f64::from_bits(bits)),
            (ARRAY, _) => write_list(output, *b"[]", items, |output, item| {
                AnyValue(item).write_json(output)
            }),
            (KVLIST, _) => write_list(output, *b"{}", items, |output, item| {
                let member = Attribute::parse(item);
                write_string(output, member.key);
                output.push(b':');
                member.value.write_json(output);
            }),
            _ => write_string(output, STANDARD.encode(field.as_bytes()).as_bytes()),
        }
    }
}
