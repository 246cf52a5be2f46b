//! Adds to a turn's spans the attributes that Glassray reads.

use super::content;
use super::summary::{GLASSRAY_COST_ATTRIBUTE, RUNTIME_COST_ATTRIBUTE};
use super::tree::SpanNode;
use crate::otlp::attribute::{self, AnyValue, Attribute};
use crate::otlp::schema::number::{ARRAY, ATTRIBUTES, BOOL, STATUS_MESSAGE, STRING, VALUES};
use crate::otlp::span::{Role, find_text_attribute};
use crate::otlp::wire::{self, Value};
use crate::redaction::MARKER;

pub(super) const INPUT_VALUE_ATTRIBUTE: &str = "input.value";
pub(super) const OUTPUT_VALUE_ATTRIBUTE: &str = "output.value";
pub(super) const ERROR_MESSAGE_ATTRIBUTE: &str = "error.message";
const SYSTEM_INSTRUCTIONS_ATTRIBUTE: &str = "gen_ai.system_instructions";

/// To Glassray, this key means that `input_tokens` includes cached tokens. The Runtime's
/// `input_tokens` excludes them.
const INCLUSIVE_CACHE_TOKENS_ATTRIBUTE: &str = "gen_ai.usage.cache_read.input_tokens";
const EXCLUSIVE_CACHE_TOKENS_ATTRIBUTE: &str = "gen_ai.usage.cache_read_input_tokens";

/// Whether any rule in this module may change `node`.
pub(super) fn needs_rewrite(node: &SpanNode<'_>) -> bool {
    matches!(
        node.member.role,
        Role::Chat | Role::Tool | Role::TurnRoot | Role::Subagent
    ) || node.member.role.is_in_turn() && node.header.has_failed()
}

/// Whether `attribute` is omitted from the copy, because [`AttributeAppender::add_turn_attributes`]
/// replaces it.
#[inline]
pub(super) fn is_replaced(role: Role, attribute: Attribute<'_>) -> bool {
    role == Role::Chat && attribute.key == INCLUSIVE_CACHE_TOKENS_ATTRIBUTE.as_bytes()
        || select_encoder(role, attribute).is_some()
}

/// Writes an `AnyValue` in another form.
type Encoder = fn(AnyValue<'_>, &mut Vec<u8>);

/// `None` unless `attribute` holds messages in a form that Glassray misreads on a span with `role`.
#[inline]
fn select_encoder(role: Role, Attribute { key, value }: Attribute<'_>) -> Option<Encoder> {
    let is_messages_key = || {
        key == content::INPUT_MESSAGES_ATTRIBUTE.key.as_bytes()
            || key == content::OUTPUT_MESSAGES_ATTRIBUTE.key.as_bytes()
    };
    match role {
        Role::Chat
            if (is_messages_key() || key == SYSTEM_INSTRUCTIONS_ATTRIBUTE.as_bytes())
                && value.is_structured() =>
        {
            Some(write_value_as_text)
        }
        // Glassray would show a string here, JSON and all, in preference to the plain text.
        Role::TurnRoot | Role::Subagent if is_messages_key() && value.as_text().is_some() => {
            Some(content::write_structured_messages)
        }
        _ => None,
    }
}

fn write_value_as_text(value: AnyValue<'_>, output: &mut Vec<u8>) {
    wire::put_nested_field(output, STRING, |output| value.write_text(output));
}

/// Returns the status message, or else `error.type`, which is all that a span has while content is
/// hidden.
pub(super) fn find_error_message<'a>(node: &SpanNode<'a>) -> Option<&'a [u8]> {
    let message = Some(wire::get_payload(node.header.status, STATUS_MESSAGE))
        .filter(|message| !message.is_empty());
    message
        .filter(|message| *message != MARKER.as_bytes())
        .or_else(|| find_text_attribute(node.member.bytes, "error.type"))
        .or(message)
}

/// Appends attributes to a span, each only if the span does not have its key yet.
pub(super) struct AttributeAppender<'a, 'b> {
    existing_attributes: &'b mut Vec<Attribute<'a>>,
    output: &'b mut Vec<u8>,
}

impl<'a, 'b> AttributeAppender<'a, 'b> {
    pub fn new(existing_attributes: &'b mut Vec<Attribute<'a>>, output: &'b mut Vec<u8>) -> Self {
        Self {
            existing_attributes,
            output,
        }
    }

    fn get_value(&self, key: &[u8]) -> Option<AnyValue<'a>> {
        self.existing_attributes
            .iter()
            .find(|existing_attribute| existing_attribute.key == key)
            .map(|existing_attribute| existing_attribute.value)
    }

    /// Does nothing if `value` is `None`. `encoder` writes the fields of an `AnyValue`.
    fn add_attribute<T>(
        &mut self,
        key: &'a [u8],
        value: Option<T>,
        encoder: impl FnOnce(T, &mut Vec<u8>),
    ) {
        if let Some(value) = value
            && self.get_value(key).is_none()
        {
            attribute::put_attribute(self.output, ATTRIBUTES, key, |output| {
                encoder(value, output)
            });
            self.existing_attributes.push(Attribute {
                key,
                value: AnyValue::default(),
            });
        }
    }

    pub fn add_value(&mut self, key: &'a [u8], value: Option<AnyValue<'_>>) {
        self.add_attribute(key, value, |value, output| {
            output.extend_from_slice(value.0)
        });
    }

    pub fn add_text(&mut self, key: &'a str, text: Option<impl AsRef<[u8]>>) {
        self.add_attribute(key.as_bytes(), text, |text, output| {
            wire::put_bytes(output, STRING, text.as_ref())
        });
    }

    /// Adds the value `true` if `is_set`, and otherwise nothing.
    pub fn add_flag(&mut self, key: &'a str, is_set: bool) {
        self.add_attribute(
            key.as_bytes(),
            is_set.then_some(Value::Varint(1)),
            |value, output| wire::put_field(output, BOOL, value),
        );
    }

    fn copy_attribute(&mut self, source_key: &str, target_key: &'a str) {
        self.add_value(target_key.as_bytes(), self.get_value(source_key.as_bytes()));
    }

    pub fn add_value_as_text(&mut self, key: &'a str, value: Option<AnyValue<'_>>) {
        self.add_attribute(
            key.as_bytes(),
            value.filter(|value| value.find_variant().is_some()),
            write_value_as_text,
        );
    }

    fn copy_attribute_as_text(&mut self, source_key: &str, target_key: &'a str) {
        self.add_value_as_text(target_key, self.get_value(source_key.as_bytes()));
    }

    pub fn add_turn_attributes(&mut self, node: &SpanNode<'_>) {
        for existing_attribute in self.existing_attributes.iter() {
            if let Some(encoder) = select_encoder(node.member.role, *existing_attribute) {
                attribute::put_attribute(
                    self.output,
                    ATTRIBUTES,
                    existing_attribute.key,
                    |output| encoder(existing_attribute.value, output),
                );
            }
        }
        match node.member.role {
            Role::Chat => {
                self.copy_attribute("gen_ai.response.model", "gen_ai.request.model");
                // Only on chat spans: the root has the turn's total, and Glassray sums the cost of
                // all spans.
                self.copy_attribute(RUNTIME_COST_ATTRIBUTE, GLASSRAY_COST_ATTRIBUTE);
                self.copy_attribute(
                    INCLUSIVE_CACHE_TOKENS_ATTRIBUTE,
                    EXCLUSIVE_CACHE_TOKENS_ATTRIBUTE,
                );
                let finish_reasons = self.get_value(b"gen_ai.response.finish_reasons");
                self.add_value_as_text(
                    "gen_ai.response.finish_reason",
                    finish_reasons.and_then(get_first_item),
                );
            }
            Role::Tool => {
                self.copy_attribute_as_text("gen_ai.tool.call.arguments", INPUT_VALUE_ATTRIBUTE);
                self.copy_attribute_as_text("gen_ai.tool.call.result", OUTPUT_VALUE_ATTRIBUTE);
            }
            Role::TurnRoot | Role::Subagent => {
                self.add_text(
                    INPUT_VALUE_ATTRIBUTE,
                    content::INPUT_MESSAGES_ATTRIBUTE.extract_text(node.member.bytes),
                );
                self.add_text(
                    OUTPUT_VALUE_ATTRIBUTE,
                    content::OUTPUT_MESSAGES_ATTRIBUTE.extract_text(node.member.bytes),
                );
            }
            _ => {}
        }
        if node.member.role.is_in_turn() && node.header.has_failed() {
            self.add_text(ERROR_MESSAGE_ATTRIBUTE, find_error_message(node));
        }
    }
}

/// Returns the first item of a list, or `value` itself if it is not a list.
fn get_first_item(value: AnyValue<'_>) -> Option<AnyValue<'_>> {
    match value.find_variant()? {
        array_field if array_field.number == ARRAY => {
            wire::iter_payloads(array_field.as_bytes(), VALUES)
                .next()
                .map(AnyValue)
        }
        _ => Some(value),
    }
}
