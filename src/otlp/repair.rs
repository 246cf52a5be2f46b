//! Copies protobuf that failed validation, without its unusable fields.

use super::rejected::RejectionSummary;
use super::schema::{self, FieldKind, MessageSpec};
use super::utf8::{Utf8Repairer, compute_max_growth};
use super::validate::{ValidationError, Validator, check_fields_consumed};
use super::wire::{self, Field, Value};

/// The repair state of one request.
pub(super) struct Repairer {
    pub rejections: RejectionSummary,
    pub utf8_repairer: Utf8Repairer,
}

impl Repairer {
    /// Returns the message without its unusable fields, invalid UTF-8 and all-zero ids.
    pub fn repair_message(
        &mut self,
        message_spec: &MessageSpec,
        bytes: &[u8],
    ) -> Result<Vec<u8>, ValidationError> {
        let mut output = Vec::with_capacity(bytes.len() + compute_max_growth(bytes.len()));
        self.copy_message(message_spec, bytes, 0, &mut output)?;
        Ok(output)
    }

    fn copy_message(
        &mut self,
        message_spec: &MessageSpec,
        bytes: &[u8],
        depth: usize,
        output: &mut Vec<u8>,
    ) -> Result<(), ValidationError> {
        let depth = schema::increment_depth(message_spec, depth).ok_or(ValidationError::TooDeep)?;
        let mut fields = wire::iter_fields(bytes);
        for field in &mut fields {
            let start_offset = output.len();
            match self.copy_field(message_spec, &field, depth, output) {
                Err(error)
                    if error == ValidationError::TooDeep
                        || schema::is_essential_field(message_spec, field.number) =>
                {
                    return Err(error);
                }
                Err(error) => {
                    output.truncate(start_offset);
                    self.rejections.add_field(
                        message_spec
                            .get_field(field.number)
                            .map_or("", |spec| spec.name),
                        error,
                    );
                }
                Ok(()) => {}
            }
        }
        check_fields_consumed(&fields)
    }

    fn copy_field(
        &mut self,
        message_spec: &MessageSpec,
        field: &Field<'_>,
        depth: usize,
        output: &mut Vec<u8>,
    ) -> Result<(), ValidationError> {
        match (
            message_spec.get_field(field.number).map(|spec| spec.kind),
            field.value,
        ) {
            (Some(FieldKind::Text), Value::Bytes(text)) => {
                wire::put_nested_field(output, field.number, |output| {
                    self.utf8_repairer.copy_text(text, |text_chunk| {
                        wire::append_bytes(output, text_chunk.as_bytes())
                    })
                });
            }
            (Some(FieldKind::Message(nested_spec)), Value::Bytes(bytes)) => {
                wire::put_nested_field(output, field.number, |output| {
                    self.copy_message(nested_spec, bytes, depth, output)
                })?
            }
            (Some(FieldKind::Id(_)), Value::Bytes(id)) if id.iter().all(|byte| *byte == 0) => {}
            _ => {
                Validator::default().validate_field(message_spec, field, depth)?;
                output.extend_from_slice(field.raw_bytes);
            }
        }
        Ok(())
    }
}
