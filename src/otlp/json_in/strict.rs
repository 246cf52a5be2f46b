//! The first pass: serde visitors that write protobuf, and fail at the first invalid value.

use std::fmt;

use serde::de::{
    self, DeserializeSeed, Deserializer, IgnoredAny, MapAccess, SeqAccess, Unexpected, Visitor,
};
use serde_json::de::StrRead;

use super::scalar::ScalarVisitor;
use crate::otlp::schema::{self, FieldKind, FieldSpec, MessageSpec};
use crate::otlp::wire;

/// Used in place of the string's value, which serde would copy into its error at any length.
const UNEXPECTED_STRING: Unexpected<'static> = Unexpected::Other("a string");

pub(super) struct ProtobufWriter {
    pub output: Vec<u8>,
    pub depth: usize,
    /// The offset in `output` at which the last span ends.
    pub last_span_end: usize,
    pub max_output_bytes: usize,
    pub is_over_limit: bool,
}

/// A message that is being written, and the offset at which its field starts.
pub(super) struct OpenMessage(usize, wire::OpenField);

pub(super) fn parse_json<'de, T>(
    text: &'de str,
    deserialize_value: impl FnOnce(&mut serde_json::Deserializer<StrRead<'de>>) -> serde_json::Result<T>,
) -> serde_json::Result<T> {
    let mut deserializer = serde_json::Deserializer::from_str(text);
    // `ProtobufWriter::is_too_deep` bounds the recursion. serde_json's own limit is too low for
    // `MAX_DEPTH`.
    deserializer.disable_recursion_limit();
    deserialize_value(&mut deserializer).and_then(|value| deserializer.end().map(|()| value))
}

impl ProtobufWriter {
    /// After a failed parse, whether the nesting limit was the cause.
    #[inline(always)]
    pub fn is_too_deep(&self) -> bool {
        self.depth > schema::MAX_DEPTH
    }

    #[inline(always)]
    pub fn open_message(&mut self, spec: &FieldSpec) -> OpenMessage {
        OpenMessage(
            self.output.len(),
            wire::open_field(&mut self.output, spec.number),
        )
    }

    /// Closes the message, or removes it if it is a resource or a scope with no span. `None` once
    /// the output exceeds `limit`.
    #[inline(always)]
    pub fn close_message(
        &mut self,
        message_spec: &MessageSpec,
        OpenMessage(start_offset, field): OpenMessage,
    ) -> Option<()> {
        if (message_spec.is_same(&schema::RESOURCE_GROUP)
            || message_spec.is_same(&schema::SCOPE_GROUP))
            && self.last_span_end <= start_offset
        {
            self.output.truncate(start_offset);
            return Some(());
        }
        wire::close_field(&mut self.output, field);
        if message_spec.is_same(&schema::SPAN) {
            self.last_span_end = self.output.len();
            self.is_over_limit = self.output.len() > self.max_output_bytes;
        }
        (!self.is_over_limit).then_some(())
    }

    /// Writes the object that `deserializer` holds as the field `spec`.
    #[inline(always)]
    fn write_message<'de, D: Deserializer<'de>>(
        &mut self,
        spec: &FieldSpec,
        message_type: impl MessageType,
        deserializer: D,
    ) -> Result<(), D::Error> {
        let pending_message = self.open_message(spec);
        deserializer.deserialize_any(ObjectVisitor(self, message_type))?;
        self.close_message(message_type.get_message_spec(), pending_message)
            .ok_or_else(|| de::Error::custom("over the size limit"))
    }
}

/// The type of the message being read. Most of a span is attributes, so `KeyValue` and `AnyValue`
/// have their own Rust types: the visitors are then monomorphized for them, with the schema table
/// constant-folded.
pub(super) trait MessageType: Copy {
    fn get_message_spec(self) -> &'static MessageSpec;
}

#[derive(Clone, Copy)]
struct KeyValueType;

#[derive(Clone, Copy)]
struct AnyValueType;

impl MessageType for &'static MessageSpec {
    fn get_message_spec(self) -> &'static MessageSpec {
        self
    }
}

impl MessageType for KeyValueType {
    fn get_message_spec(self) -> &'static MessageSpec {
        &schema::KEY_VALUE
    }
}

impl MessageType for AnyValueType {
    fn get_message_spec(self) -> &'static MessageSpec {
        &schema::ANY_VALUE
    }
}

/// Visits the fields of one message.
pub(super) struct ObjectVisitor<'s, S>(pub &'s mut ProtobufWriter, pub S);

impl<'de, S: MessageType> Visitor<'de> for ObjectVisitor<'_, S> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_str<E: de::Error>(self, _: &str) -> Result<(), E> {
        Err(E::invalid_type(UNEXPECTED_STRING, &self))
    }

    #[inline(always)]
    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<(), A::Error> {
        let Self(sink, message_type) = self;
        let outer_depth = sink.depth;
        sink.depth += usize::from(schema::is_collection(message_type.get_message_spec()));
        if sink.is_too_deep() {
            return Err(de::Error::custom("too deep"));
        }
        while let Some(field_number) = map.next_key_seed(KeyVisitor(message_type))? {
            match message_type.get_message_spec().get_field(field_number) {
                Some(spec) => map.next_value_seed(FieldVisitor::<false>(sink, spec))?,
                None => _ = map.next_value::<IgnoredAny>()?,
            }
        }
        sink.depth = outer_depth;
        Ok(())
    }
}

pub(super) struct KeyVisitor<S>(pub S);

impl<'de, S: MessageType> DeserializeSeed<'de> for KeyVisitor<S> {
    type Value = u32;

    #[inline(always)]
    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<u32, D::Error> {
        deserializer.deserialize_bytes(self)
    }
}

impl<S: MessageType> Visitor<'_> for KeyVisitor<S> {
    type Value = u32;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a key")
    }

    #[inline(always)]
    fn visit_bytes<E>(self, key: &[u8]) -> Result<u32, E> {
        Ok((self.0.get_message_spec().get_field_number)(key))
    }
}

/// Visits the value of one field, or one item of a repeated field. Either may be `null`.
pub(super) struct FieldVisitor<'s, const IS_ITEM: bool>(
    pub &'s mut ProtobufWriter,
    pub &'static FieldSpec,
);

impl<'de, const IS_ITEM: bool> DeserializeSeed<'de> for FieldVisitor<'_, IS_ITEM> {
    type Value = ();

    #[inline(always)]
    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        deserializer.deserialize_option(self)
    }
}

impl<'de, const IS_ITEM: bool> Visitor<'de> for FieldVisitor<'_, IS_ITEM> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an array")
    }

    fn visit_str<E: de::Error>(self, _: &str) -> Result<(), E> {
        Err(E::invalid_type(UNEXPECTED_STRING, &self))
    }

    fn visit_none<E>(self) -> Result<(), E> {
        // In an `arrayValue`, `null` becomes an empty item, so that later items keep their indexes.
        if IS_ITEM
            && matches!(self.1.kind, FieldKind::Message(item_spec) if item_spec.is_same(&schema::ANY_VALUE))
        {
            wire::put_bytes(&mut self.0.output, self.1.number, &[]);
        }
        Ok(())
    }

    #[inline(always)]
    fn visit_some<D: Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        let Self(sink, spec) = self;
        match spec.kind {
            _ if spec.repeated && !IS_ITEM => {
                deserializer.deserialize_any(FieldVisitor::<true>(sink, spec))
            }
            // As bytes, because serde_json refuses half a surrogate pair in a string.
            FieldKind::Text => {
                deserializer.deserialize_bytes(ScalarVisitor(&mut sink.output, spec))
            }
            FieldKind::Message(message_spec) if message_spec.is_same(&schema::KEY_VALUE) => {
                sink.write_message(spec, KeyValueType, deserializer)
            }
            FieldKind::Message(message_spec) if message_spec.is_same(&schema::ANY_VALUE) => {
                sink.write_message(spec, AnyValueType, deserializer)
            }
            FieldKind::Message(message_spec) => {
                sink.write_message(spec, message_spec, deserializer)
            }
            _ => deserializer.deserialize_any(ScalarVisitor(&mut sink.output, spec)),
        }
    }

    #[inline]
    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<(), A::Error> {
        while items
            .next_element_seed(FieldVisitor::<true>(self.0, self.1))?
            .is_some()
        {}
        Ok(())
    }
}
