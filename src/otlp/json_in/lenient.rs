//! The second pass, for a request that failed the strict one. A serde error aborts a parse, so this
//! pass extracts each field as raw text and parses it separately.

use std::fmt;

use serde::de::{Deserializer, MapAccess, SeqAccess, Visitor};
use serde_json::value::RawValue;

use super::error::{JsonError, MAX_ERROR_COUNT, describe_kind};
use super::strict::{FieldVisitor, KeyVisitor, ProtobufWriter, parse_json};
use crate::otlp::json_tokens::Tokens;
use crate::otlp::rejected::RejectionSummary;
use crate::otlp::schema::number::{KEY, STRING};
use crate::otlp::schema::{self, FieldKind, FieldSpec, MessageSpec};
use crate::otlp::validate::ValidationError;
use crate::otlp::wire;

/// serde_json keeps a byte for each open bracket, in each of the parses that enclose a field.
const MAX_BRACKET_DEPTH: isize = 1 << 16;

pub(super) struct LenientTranscoder<'s> {
    pub sink: &'s mut ProtobufWriter,
    pub rejections: RejectionSummary,
}

impl LenientTranscoder<'_> {
    pub fn write_request(&mut self, text: &str) -> Result<(), JsonError> {
        if exceeds_bracket_depth(text) {
            return Err(JsonError::Validation(ValidationError::TooDeep));
        }
        self.write_members(&schema::REQUEST, text)
    }

    fn write_members(
        &mut self,
        message_spec: &'static MessageSpec,
        text: &str,
    ) -> Result<(), JsonError> {
        if !text.trim_start().starts_with('{') {
            return Err(JsonError::from_value("an object", text));
        }
        let member_visitor =
            RawValueVisitor(message_spec, |field_number, value: &str| match message_spec
                .get_field(field_number)
            {
                Some(spec) if !spec.repeated => {
                    self.write_or_reject_field(message_spec, spec, value)
                }
                Some(spec) if value.starts_with('[') => {
                    let item_visitor = RawValueVisitor(message_spec, |_, item: &str| {
                        self.write_or_reject_field(message_spec, spec, item)
                    });
                    parse_json(value, |deserializer| {
                        deserializer.deserialize_seq(item_visitor)
                    })
                    .map_err(JsonError::Syntax)?
                }
                Some(spec) if value != "null" => {
                    self.skip_field(message_spec, spec, JsonError::from_value("an array", value))
                }
                _ => Ok(()),
            });
        parse_json(text, |deserializer| {
            deserializer.deserialize_map(member_visitor)
        })
        .map_err(JsonError::Syntax)?
    }

    /// Writes one field or item, or records it as rejected. Fails only if `message_spec` requires
    /// the field, or a limit is exceeded.
    fn write_or_reject_field(
        &mut self,
        message_spec: &MessageSpec,
        spec: &'static FieldSpec,
        value: &str,
    ) -> Result<(), JsonError> {
        let start_offset = self.sink.output.len();
        let Err(error) = self.write_field(spec, value) else {
            return Ok(());
        };
        self.sink.output.truncate(start_offset);
        if self.sink.is_over_limit || self.has_too_many_errors() {
            return Err(error);
        }
        match spec.kind {
            FieldKind::Message(nested_spec) if nested_spec.is_same(&schema::SPAN) => {
                self.rejections.add_span(error)
            }
            _ if matches!(error, JsonError::Validation(ValidationError::TooDeep)) => {
                return Err(error);
            }
            _ if self.try_write_field_as_text(message_spec, spec, value) => {
                self.rejections.add_field(spec.name, error)
            }
            _ => return self.skip_field(message_spec, spec, error),
        }
        Ok(())
    }

    fn write_field(&mut self, spec: &'static FieldSpec, value: &str) -> Result<(), JsonError> {
        if self.has_too_many_errors() {
            return Err(JsonError::TooManyErrors);
        }
        let nested_spec = match spec.kind {
            // A list or a map is either valid as a whole or kept as text, which bounds how deeply
            // the parses nest.
            FieldKind::Message(nested_spec)
                if value != "null" && !schema::is_collection(nested_spec) =>
            {
                nested_spec
            }
            _ => return self.write_field_strict(spec, value),
        };
        // Most spans are valid, and the strict pass is faster.
        if nested_spec.is_same(&schema::SPAN)
            && value.starts_with('{')
            && self.write_field_strict(spec, value).is_ok()
        {
            return Ok(());
        }
        let open_message = self.sink.open_message(spec);
        self.write_members(nested_spec, value)?;
        self.sink
            .close_message(nested_spec, open_message)
            .ok_or(JsonError::OverSizeLimit)
    }

    fn write_field_strict(
        &mut self,
        spec: &'static FieldSpec,
        value: &str,
    ) -> Result<(), JsonError> {
        let start_offset = self.sink.output.len();
        self.sink.depth = 0;
        parse_json(value, |deserializer| {
            deserializer.deserialize_option(FieldVisitor::<true>(self.sink, spec))
        })
        .map_err(|_| {
            self.sink.output.truncate(start_offset);
            match spec.kind {
                _ if self.sink.is_too_deep() => JsonError::Validation(ValidationError::TooDeep),
                FieldKind::Id(id_size) => {
                    JsonError::Validation(ValidationError::InvalidId(spec.name, id_size))
                }
                kind => JsonError::from_value(describe_kind(kind), value),
            }
        })
    }

    /// Writes the JSON text of `value` as a string, if the field can hold one. Returns whether it
    /// did.
    fn try_write_field_as_text(
        &mut self,
        message_spec: &MessageSpec,
        spec: &FieldSpec,
        value: &str,
    ) -> bool {
        match spec.kind {
            FieldKind::Text if !spec.repeated => {
                wire::put_bytes(&mut self.sink.output, spec.number, value.as_bytes())
            }
            _ if message_spec.is_same(&schema::ANY_VALUE) => self.write_string_value(value),
            _ if message_spec.is_same(&schema::KEY_VALUE) && spec.number != KEY => {
                let field = wire::open_field(&mut self.sink.output, spec.number);
                self.write_string_value(value);
                wire::close_field(&mut self.sink.output, field);
            }
            _ => return false,
        }
        true
    }

    fn write_string_value(&mut self, value: &str) {
        let string_spec = schema::ANY_VALUE
            .get_field(STRING)
            .filter(|_| value.starts_with('"'));
        if string_spec.is_none_or(|spec| self.write_field_strict(spec, value).is_err()) {
            wire::put_bytes(&mut self.sink.output, STRING, value.as_bytes());
        }
    }

    fn skip_field(
        &mut self,
        message_spec: &MessageSpec,
        spec: &FieldSpec,
        error: JsonError,
    ) -> Result<(), JsonError> {
        if schema::is_essential_field(message_spec, spec.number) {
            return Err(JsonError::InField(spec.name, error.into()));
        }
        self.rejections.add_field(spec.name, error);
        Ok(())
    }

    fn has_too_many_errors(&self) -> bool {
        self.rejections.span_count + self.rejections.field_count > MAX_ERROR_COUNT
    }
}

/// Calls `F` with the field number and raw JSON of each member of an object, or with each item of
/// an array. After the first error it only skips, since serde_json requires the rest to be
/// consumed.
struct RawValueVisitor<F>(&'static MessageSpec, F);

impl<'de, F: FnMut(u32, &str) -> Result<(), JsonError>> Visitor<'de> for RawValueVisitor<F> {
    type Value = Result<(), JsonError>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object or an array")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self::Value, A::Error> {
        let mut result = Ok(());
        while let Some(field_number) = map.next_key_seed(KeyVisitor(self.0))? {
            let value = map.next_value::<&RawValue>()?;
            result = result.and_then(|()| self.1(field_number, value.get()));
        }
        Ok(result)
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut items: A) -> Result<Self::Value, A::Error> {
        let mut result = Ok(());
        while let Some(item) = items.next_element::<&RawValue>()? {
            result = result.and_then(|()| self.1(0, item.get()));
        }
        Ok(result)
    }
}

fn exceeds_bracket_depth(text: &str) -> bool {
    let mut depth = 0;
    Tokens::new(text.as_bytes()).any(|(token, _)| {
        depth = (depth + token.get_depth_change()).max(0);
        depth > MAX_BRACKET_DEPTH
    })
}
