//! Computes a close upper bound on the JSON size that [`super::json_out`] writes for a validated
//! request, without writing it.

use super::json_text::count_escape_bytes;
use super::schema::number::{EVENT_NAME, KEY, NAME, SCOPE_NAME, VALUE, VALUES};
use super::schema::{self, FieldKind, MessageSpec};
use super::wire::{self, Field};

/// The maximum length of a double in JSON.
const MAX_DOUBLE_LENGTH: usize = 24;

pub fn measure_request(request: &[u8]) -> usize {
    measure_message(&schema::REQUEST, request)
}

fn measure_message(message_spec: &MessageSpec, bytes: &[u8]) -> usize {
    // A comma is counted for each member. That of the last member stands for the closing brace.
    let mut json_bytes = 1;
    let mut seen_mask = 0_u32;
    for field in wire::iter_fields(bytes) {
        let Some(spec) = message_spec.get_field(field.number) else {
            continue;
        };
        if seen_mask & 1 << spec.number == 0 {
            seen_mask |= 1 << spec.number;
            json_bytes += spec.name.len()
                + if spec.repeated {
                    r#""":[]"#.len()
                } else {
                    r#""":"#.len()
                };
        }
        json_bytes += measure_value(spec.kind, &field) + 1;
    }
    let unset_count = list_required_fields(message_spec)
        .iter()
        .filter(|field_number| seen_mask & 1 << **field_number == 0)
        .count();
    json_bytes + usize::from(seen_mask == 0) + unset_count * r#""values":[],"#.len()
}

fn list_required_fields(message_spec: &MessageSpec) -> &'static [u32] {
    match message_spec {
        _ if message_spec.is_same(&schema::KEY_VALUE) => &[KEY, VALUE],
        _ if message_spec.is_same(&schema::SPAN) => &[NAME],
        _ if message_spec.is_same(&schema::EVENT) => &[EVENT_NAME],
        _ if message_spec.is_same(&schema::SCOPE_BODY) => &[SCOPE_NAME],
        _ if schema::is_collection(message_spec) => &[VALUES],
        _ => &[],
    }
}

#[inline(always)]
fn measure_value(kind: FieldKind, field: &Field<'_>) -> usize {
    let count_digits = |integer: u64| integer.checked_ilog10().unwrap_or(0) as usize + 1;
    let measure_signed_integer =
        |integer: i64| count_digits(integer.unsigned_abs()) + usize::from(integer < 0);
    match kind {
        FieldKind::Text => 2 + field.as_bytes().len() + count_escape_bytes(field.as_bytes()),
        FieldKind::Message(message_spec) => measure_message(message_spec, field.as_bytes()),
        FieldKind::Id(_) => 2 + 2 * field.as_bytes().len(),
        FieldKind::Bytes => 2 + field.as_bytes().len().div_ceil(3) * 4,
        FieldKind::Bool => "false".len(),
        FieldKind::Int64 => 2 + measure_signed_integer(field.as_integer() as i64),
        FieldKind::Fixed64 => 2 + count_digits(field.as_integer()),
        FieldKind::Uint32 | FieldKind::Fixed32 => count_digits(field.as_integer()),
        FieldKind::Enum(..) => measure_signed_integer((field.as_integer() as i32).into()),
        FieldKind::Double => MAX_DOUBLE_LENGTH,
    }
}
