//! Converts validated protobuf to OTLP/JSON, in the strict form that Glassray's schema requires.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;

use super::attribute::{AnyValue, Attribute};
use super::json_text::{write_double, write_list, write_quoted_text, write_string};
use super::schema::number::DOUBLE;
use super::schema::{self, FieldKind, FieldSpec, MessageSpec};
use super::wire::{self, Field};

pub fn write_request(output: &mut Vec<u8>, request: &[u8]) {
    write_message(output, &schema::REQUEST, request);
}

fn write_message(output: &mut Vec<u8>, message_spec: &MessageSpec, bytes: &[u8]) {
    if message_spec.is_same(&schema::KEY_VALUE) {
        // Glassray skips a trace in which an attribute has no `value` object.
        let attribute = Attribute::parse(bytes);
        output.extend_from_slice(b"{\"key\":");
        write_string(output, attribute.key);
        output.extend_from_slice(b",\"value\":");
        write_any_value(output, attribute.value);
        output.push(b'}');
    } else if message_spec.is_same(&schema::ANY_VALUE) {
        write_any_value(output, AnyValue(bytes));
    } else {
        write_fields(output, message_spec, bytes);
    }
}

fn write_any_value(output: &mut Vec<u8>, value: AnyValue<'_>) {
    let member = value
        .find_variant()
        .and_then(|field| Some((schema::ANY_VALUE.get_field(field.number)?, field)));
    write_list(output, *b"{}", member, |output, (spec, field)| {
        // Glassray needs every `doubleValue` to be a number, which NaN and the infinities are not.
        let is_written_as_text =
            field.number == DOUBLE && !f64::from_bits(field.as_integer()).is_finite();
        write_key(
            output,
            if is_written_as_text {
                "stringValue"
            } else {
                spec.name
            },
        );
        write_value(output, spec, &field);
    });
}

fn write_fields(output: &mut Vec<u8>, message_spec: &MessageSpec, bytes: &[u8]) {
    // Protobuf may interleave a repeated field with others, or repeat a singular field. JSON allows
    // neither.
    let mut fields: Vec<_> = wire::iter_fields(bytes)
        .filter(|field| message_spec.get_field(field.number).is_some())
        .collect();
    fields.sort_by_key(|field| field.number);
    let mut field_groups = fields
        .chunk_by(|left_field, right_field| left_field.number == right_field.number)
        .peekable();
    let members = message_spec.fields.iter().filter_map(|spec| {
        let field_group = field_groups
            .next_if(|field_group| {
                field_group
                    .first()
                    .is_some_and(|field| field.number == spec.number)
            })
            .unwrap_or_default();
        let is_unset = field_group.last().is_none_or(|last_field| {
            matches!(spec.kind, FieldKind::Id(_)) && last_field.as_bytes().is_empty()
        });
        (!is_unset || matches!(spec.name, "values" | "name")).then_some((spec, field_group))
    });
    write_list(output, *b"{}", members, |output, (spec, field_group)| {
        write_key(output, spec.name);
        match field_group {
            _ if spec.repeated => write_list(output, *b"[]", field_group, |output, field| {
                write_value(output, spec, field)
            }),
            [.., last_field] => write_value(output, spec, last_field),
            [] => write_string(output, b""),
        }
    });
}

fn write_key(output: &mut Vec<u8>, name: &str) {
    write_quoted_text(output, name);
    output.push(b':');
}

fn write_value(output: &mut Vec<u8>, spec: &FieldSpec, field: &Field<'_>) {
    let integer = field.as_integer();
    let mut digit_buffer = itoa::Buffer::new();
    match spec.kind {
        FieldKind::Text => write_string(output, field.as_bytes()),
        FieldKind::Message(message_spec) => write_message(output, message_spec, field.as_bytes()),
        FieldKind::Id(_) => write_quoted_text(output, &const_hex::encode(field.as_bytes())),
        FieldKind::Bytes => write_quoted_text(output, &STANDARD.encode(field.as_bytes())),
        FieldKind::Bool if integer == 0 => output.extend_from_slice(b"false"),
        FieldKind::Bool => output.extend_from_slice(b"true"),
        FieldKind::Int64 => write_quoted_text(output, digit_buffer.format(integer as i64)),
        FieldKind::Fixed64 => write_quoted_text(output, digit_buffer.format(integer)),
        FieldKind::Uint32 | FieldKind::Fixed32 => {
            output.extend_from_slice(digit_buffer.format(integer as u32).as_bytes())
        }
        FieldKind::Enum(..) => {
            output.extend_from_slice(digit_buffer.format(integer as i32).as_bytes())
        }
        FieldKind::Double => write_double(output, f64::from_bits(integer)),
    }
}
