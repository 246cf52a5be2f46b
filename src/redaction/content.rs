//! The allow-list that applies while content is hidden. Everything that it does not allow is
//! replaced.

use memchr::memmem;

use super::marker::MARKER;
use super::metadata_keys::is_metadata_key;
use super::part::MessagePart;
use crate::config::Config;
use crate::otlp::attribute::{AnyValue, Attribute, iter_attributes};
use crate::otlp::schema::number::{
    ARRAY, ATTRIBUTES, BYTES, NAME, STATUS_MESSAGE, STRING, TRACE_STATE, VALUES,
};
use crate::otlp::schema::{self, MessageSpec};
use crate::otlp::wire::{self, Field, Value};

/// The attributes that shaping and Glassray show as a span's input or output.
const INPUT_OUTPUT_KEYS: [&str; 7] = [
    "gen_ai.input.messages",
    "gen_ai.output.messages",
    "gen_ai.system_instructions",
    "gen_ai.tool.call.arguments",
    "gen_ai.tool.call.result",
    "input.value",
    "output.value",
];
/// Some producers write token counts and costs as strings.
const USAGE_PREFIXES: [&str; 2] = ["gen_ai.usage.", "glassray.usage."];
/// With no `gen_ai.operation.name`, a span's role comes from the first word of its name, so these
/// are kept.
const OPERATION_NAMES: [&str; 3] = ["invoke_agent", "chat", "execute_tool"];

const MAX_NAME_BYTES: usize = 128;
/// For the name of a span or a scope, such as `GET /parcels` or `running 2 tools`.
const MAX_NAME_WORDS: usize = 3;

/// The allow-list for one span, resource or scope.
pub(super) struct AllowList<'a> {
    config: &'a Config,
    /// An edge span has only a route and tags, which another proxy's `propagate.tags` may have
    /// named.
    is_edge_span: bool,
    /// The span's name, if it fails `is_name` but only repeats an allowed attribute. Otherwise
    /// empty.
    allowed_name: &'a [u8],
}

impl<'a> AllowList<'a> {
    pub fn new(config: &'a Config, part: MessagePart, bytes: &'a [u8]) -> Self {
        let mut allow_list = Self {
            config,
            is_edge_span: part == MessagePart::EdgeSpan,
            allowed_name: &[],
        };
        if part == MessagePart::Span {
            let name = wire::get_payload(bytes, NAME);
            if !is_name(name, MAX_NAME_WORDS) && allow_list.repeats_allowed_attribute(name, bytes) {
                allow_list.allowed_name = name;
            }
        }
        allow_list
    }

    /// Whether `key` itself may be sent. Some producers derive a key from a prompt.
    pub fn allows_key(&self, key: &[u8]) -> bool {
        is_name(key, 1) || self.is_tag_key(key) || self.is_selected_attribute(key)
    }

    /// Whether `value` may be sent under `key`. It checks every field, since a reader may not use
    /// the last one.
    pub fn allows_value(&self, key: &[u8], value: AnyValue<'_>) -> bool {
        let is_metadata = || is_metadata_key(key) || self.is_tag_key(key);
        self.is_selected_attribute(key)
            || wire::iter_fields(value.0).all(|field| match (field.number, field.value) {
                (_, Value::Bytes([])) => true,
                (STRING, Value::Bytes(text)) => {
                    text == MARKER.as_bytes() || is_metadata() || is_usage_number(key, text)
                }
                (BYTES, Value::Bytes(_)) => is_metadata(),
                (ARRAY, Value::Bytes(items)) => {
                    is_metadata() && wire::iter_payloads(items, VALUES).all(is_scalar)
                }
                (_, Value::Bytes(_)) => false,
                // A tool's result can be a bare number.
                _ => !is_input_or_output_key(key),
            })
    }

    /// Returns the replacement for the text `field` of `message_spec`. `None` if the text may be
    /// sent.
    pub fn hide_text(&self, message_spec: &MessageSpec, field: &Field<'_>) -> Option<&'static str> {
        let text = field.as_bytes();
        let is_span = message_spec.is_same(&schema::SPAN);
        let is_allowed = match field.number {
            _ if text.is_empty() || text == MARKER.as_bytes() => true,
            // The marker is not a valid `tracestate`.
            TRACE_STATE if is_span || message_spec.is_same(&schema::LINK) => return Some(""),
            // An error often quotes the input that caused it.
            STATUS_MESSAGE if message_spec.is_same(&schema::STATUS_BODY) => false,
            NAME if is_span => return self.hide_span_name(text),
            _ if message_spec.is_same(&schema::SCOPE_BODY) => is_name(text, MAX_NAME_WORDS),
            _ => is_name(text, 1),
        };
        (!is_allowed).then_some(MARKER)
    }

    fn hide_span_name(&self, name: &[u8]) -> Option<&'static str> {
        if name == self.allowed_name || is_name(name, MAX_NAME_WORDS) {
            return None;
        }
        Some(
            OPERATION_NAMES
                .into_iter()
                .find(|operation| operation.as_bytes() == get_first_word(name))
                .unwrap_or(MARKER),
        )
    }

    /// Whether `name` is the value of an allowed attribute of `span`, alone or after one word such
    /// as `invoke_agent`.
    fn repeats_allowed_attribute(&self, name: &[u8], span: &[u8]) -> bool {
        let operation = get_first_word(name);
        let name_suffix = name
            .get(operation.len() + 1..)
            .filter(|_| is_name(operation, 1));
        iter_attributes(span, ATTRIBUTES).any(|Attribute { key, value }| {
            value
                .as_text()
                .is_some_and(|text| text == name || Some(text) == name_suffix)
                && self.allows_value(key, value)
        })
    }

    fn is_tag_key(&self, key: &[u8]) -> bool {
        let mut tag_keys = self
            .config
            .propagate
            .tags
            .keys()
            .chain(self.config.redact.hide_content_for.keys());
        self.is_edge_span || tag_keys.any(|tag| tag.as_bytes() == key)
    }

    fn is_selected_attribute(&self, key: &[u8]) -> bool {
        self.config
            .redact
            .allow_attributes
            .iter()
            .any(|selector| selector.matches_key(key))
    }
}

/// Whether `text` has the form of an identifier or a route, and not of a sentence, a query or an
/// email address.
fn is_name(text: &[u8], max_word_count: usize) -> bool {
    let is_word = |word: &[u8]| {
        // A package's name can start with `@`.
        let word = word.strip_prefix(b"@").unwrap_or(word);
        word.iter()
            .all(|byte| byte.is_ascii_alphanumeric() || b"_.-/:+*#$(){}[]<>".contains(byte))
    };
    // Markers are not counted, so that a name is not hidden because an earlier pass lengthened it.
    let is_short = text.len() <= MAX_NAME_BYTES
        || text.len() - memmem::find_iter(text, MARKER).count() * MARKER.len() <= MAX_NAME_BYTES;
    let mut words = text.split(|byte| *byte == b' ');
    is_short && words.by_ref().take(max_word_count).all(is_word) && words.next().is_none()
}

fn get_first_word(text: &[u8]) -> &[u8] {
    text.split(|byte| *byte == b' ').next().unwrap_or_default()
}

fn is_scalar(value: &[u8]) -> bool {
    wire::iter_fields(value)
        .all(|field| matches!(field.number, STRING | BYTES) || field.as_bytes().is_empty())
}

fn is_usage_number(key: &[u8], text: &[u8]) -> bool {
    USAGE_PREFIXES
        .iter()
        .any(|prefix| key.starts_with(prefix.as_bytes()))
        && str::from_utf8(text).is_ok_and(|text| text.parse::<f64>().is_ok())
}

/// Includes the keys of a flattened value, such as `gen_ai.tool.call.arguments.amount`.
fn is_input_or_output_key(key: &[u8]) -> bool {
    INPUT_OUTPUT_KEYS
        .iter()
        .any(|name| matches!(key.strip_prefix(name.as_bytes()), Some([] | [b'.', ..])))
}

/// Whether the span's producer recorded an input or an output, even if that has since been hidden.
pub fn has_content(span: &[u8]) -> bool {
    iter_attributes(span, ATTRIBUTES).any(|attribute| is_input_or_output_key(attribute.key))
}
