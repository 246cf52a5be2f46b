//! Walks a span, a resource or a scope by the schema, and copies only the messages that change.

use super::content::AllowList;
use super::fingerprint::RulesFingerprint;
use super::marker::MARKER;
use super::memory::{self, MemoryPermit};
use super::part::MessagePart;
use super::secrets::key::CredentialKey;
use super::secrets::names::classify_name;
use super::siblings::{SCHEMA_PROPERTIES, SiblingClassifier};
use super::text::RedactionRules;
use crate::config::Settings;
use crate::otlp::attribute::{AnyValue, Attribute};
use crate::otlp::schema::{self, FieldKind, MessageSpec, number::*};
use crate::otlp::span::{OPERATION_NAME_ATTRIBUTE, SESSION_ID, TURN_ID};
use crate::otlp::splice::map_fields;
use crate::otlp::wire::{self, Field};

/// Assembly and read-backs depend on these attributes, so their text is never redacted.
const IDENTIFIER_ATTRIBUTES: [&str; 3] = [TURN_ID, SESSION_ID, OPERATION_NAME_ATTRIBUTE];
/// The smallest number with 13 digits, like the shortest card number. Smaller attribute values are
/// counts and codes.
const MIN_CARD_NUMBER: u64 = 1_000_000_000_000;

/// The name and the enclosing map of a value.
#[derive(Clone, Copy, Default)]
struct ValueContext<'a> {
    name: &'a [u8],
    key: Option<CredentialKey>,
    /// The name of the enclosing map. `None` for an attribute.
    parent_name: Option<&'a [u8]>,
}

/// Each `redact_*` method returns the new bytes of its input, or `None` if they are unchanged.
pub struct Redactor<'a> {
    rules: &'a RedactionRules<'a>,
    settings: &'a Settings,
    hides_content: bool,
    permit: MemoryPermit<'a>,
    /// How many more bytes markers may add to the spans.
    remaining_growth: usize,
    replacement_count: u64,
}

impl<'a> Redactor<'a> {
    /// `input_size` is the total size of the parts that will be redacted.
    pub(super) fn new(
        rules: &'a RedactionRules<'a>,
        settings: &'a Settings,
        hides_content: bool,
        input_size: usize,
        permit: MemoryPermit<'a>,
    ) -> Self {
        Self {
            rules,
            settings,
            hides_content,
            permit,
            remaining_growth: memory::compute_max_growth(input_size),
            replacement_count: 0,
        }
    }

    pub fn compute_fingerprint(&self) -> RulesFingerprint {
        RulesFingerprint::from_settings(self.settings)
    }

    pub fn replacement_count(&self) -> u64 {
        self.replacement_count
    }

    pub fn redact_part(&mut self, part: MessagePart, bytes: &[u8]) -> Option<Vec<u8>> {
        if self.permit.is_refused
            || !self.hides_content && !self.rules.detects_secrets && !self.rules.has_patterns()
        {
            return None;
        }
        self.permit.part_size = bytes.len();
        let message_spec = match part {
            MessagePart::Resource => &schema::RESOURCE_GROUP,
            MessagePart::Scope => &schema::SCOPE_GROUP,
            MessagePart::Span | MessagePart::EdgeSpan => &schema::SPAN,
        };
        let allow_list = self
            .hides_content
            .then(|| AllowList::new(self.settings, part, bytes));
        self.redact_message(message_spec, bytes, allow_list.as_ref())
    }

    fn redact_message(
        &mut self,
        message_spec: &MessageSpec,
        bytes: &[u8],
        allow_list: Option<&AllowList<'_>>,
    ) -> Option<Vec<u8>> {
        map_fields(bytes, |field| {
            match message_spec.get_field(field.number).map(|spec| spec.kind) {
                Some(FieldKind::Message(nested_spec))
                    if nested_spec.is_same(&schema::KEY_VALUE) =>
                {
                    self.redact_attribute(
                        field.as_bytes(),
                        message_spec.is_same(&schema::SPAN),
                        allow_list,
                    )
                }
                Some(FieldKind::Message(nested_spec)) => {
                    self.redact_message(nested_spec, field.as_bytes(), allow_list)
                }
                Some(FieldKind::Text) => {
                    match allow_list.and_then(|list| list.hide_text(message_spec, field)) {
                        Some(replacement) => self.replace_text(field.as_bytes(), replacement),
                        None if message_spec.is_same(&schema::SCOPE_BODY) => {
                            self.redact_name(field.as_bytes())
                        }
                        None => self.redact_text(field.as_bytes()),
                    }
                }
                Some(_) => None,
                None => self.redact_unknown_field(field),
            }
        })
    }

    #[inline]
    fn redact_attribute(
        &mut self,
        bytes: &[u8],
        is_span_attribute: bool,
        allow_list: Option<&AllowList<'_>>,
    ) -> Option<Vec<u8>> {
        let name = Attribute::parse(bytes).key;
        let is_identifier = is_span_attribute
            && IDENTIFIER_ATTRIBUTES
                .iter()
                .any(|identifier| identifier.as_bytes() == name);
        if is_identifier && allow_list.is_none() {
            return None;
        }
        let context = ValueContext {
            name,
            key: classify_name(name),
            parent_name: None,
        };
        map_fields(bytes, |field| match (field.number, field.as_bytes()) {
            (KEY, key) if allow_list.is_some_and(|list| !list.allows_key(key)) => {
                self.replace_text(key, MARKER)
            }
            (KEY, key) => self.redact_name(key),
            (VALUE, value)
                if allow_list.is_some_and(|list| !list.allows_value(name, AnyValue(value))) =>
            {
                self.replace_value(AnyValue(value))
            }
            (VALUE, value) if is_identifier && AnyValue(value).as_text().is_some() => None,
            (VALUE, value) => self.redact_value(AnyValue(value), context),
            _ => self.redact_unknown_field(field),
        })
    }

    fn redact_value(&mut self, value: AnyValue<'_>, context: ValueContext<'_>) -> Option<Vec<u8>> {
        if self.is_sensitive(value, context) {
            return self.replace_value(value);
        }
        let mut sibling_classifier = SiblingClassifier::with_parent_key(
            context
                .key
                .filter(|_| context.parent_name != Some(SCHEMA_PROPERTIES)),
        );
        map_fields(value.0, |field| match field.number {
            STRING | BYTES => self.redact_text(field.as_bytes()),
            ARRAY | KVLIST => {
                map_fields(field.as_bytes(), |item| match (field.number, item.number) {
                    (ARRAY, VALUES) => {
                        let item = AnyValue(item.as_bytes());

                        self.redact_value(
                            item,
                            ValueContext {
                                name: &[],
                                key: sibling_classifier.classify_next_value(&[], item.as_text()),
                                parent_name: Some(&[]),
                            },
                        )
                    }
                    (_, VALUES) => {
                        self.redact_member(item.as_bytes(), context.name, &mut sibling_classifier)
                    }
                    _ => self.redact_unknown_field(item),
                })
            }
            _ => self.redact_unknown_field(field),
        })
    }

    fn redact_member(
        &mut self,
        bytes: &[u8],
        parent_name: &[u8],
        sibling_classifier: &mut SiblingClassifier,
    ) -> Option<Vec<u8>> {
        let Attribute { key: name, value } = Attribute::parse(bytes);
        let context = ValueContext {
            name,
            key: sibling_classifier.classify_next_value(name, value.as_text()),
            parent_name: Some(parent_name),
        };
        map_fields(bytes, |field| match field.number {
            KEY => self.redact_text(field.as_bytes()),
            VALUE => self.redact_value(AnyValue(field.as_bytes()), context),
            _ => self.redact_unknown_field(field),
        })
    }

    /// Whether `value` is replaced entirely: because of its key, or because it is a number that a
    /// pattern matches.
    #[inline]
    fn is_sensitive(&self, value: AnyValue<'_>, context: ValueContext<'_>) -> bool {
        let key = context.key.filter(|_| self.rules.detects_secrets);
        if key.is_none() && !self.rules.has_patterns() {
            return false;
        }
        let Some(field) = value.find_variant() else {
            return false;
        };
        let matches_pattern = |number: u64| {
            (context.parent_name.is_some() || number >= MIN_CARD_NUMBER)
                && self
                    .rules
                    .redact_text(itoa::Buffer::new().format(number as i64).as_bytes())
                    .is_some()
        };
        match field.number {
            STRING | BYTES => key.is_some_and(|key| key.hides_text(field.as_bytes())),
            INT => {
                key.is_some_and(CredentialKey::hides_numbers) || matches_pattern(field.as_integer())
            }
            DOUBLE => key.is_some_and(CredentialKey::hides_numbers),
            KVLIST if context.parent_name == Some(SCHEMA_PROPERTIES) => false,
            ARRAY | KVLIST => {
                key.is_some_and(CredentialKey::hides_lists_and_maps) && !field.as_bytes().is_empty()
            }
            _ => false,
        }
    }

    fn replace_value(&mut self, value: AnyValue<'_>) -> Option<Vec<u8>> {
        // Other fields can precede a string that is empty or a marker, and they must be replaced
        // too.
        let text = value
            .as_text()
            .filter(|_| wire::iter_fields(value.0).count() == 1);
        Some(wire::encode_field(
            STRING,
            &self.replace_text(text.unwrap_or(value.0), MARKER)?,
        ))
    }

    fn replace_text(&mut self, text: &[u8], replacement: &str) -> Option<Vec<u8>> {
        let is_changed =
            !text.is_empty() && text != replacement.as_bytes() && self.permit.reserve_for_text(0);
        is_changed.then(|| self.record_replacement(text, replacement.into()))
    }

    #[inline]
    fn redact_text(&mut self, text: &[u8]) -> Option<Vec<u8>> {
        self.redact_text_with_rules(self.rules, text)
    }

    /// Programs read attribute keys and scope names, so `redact.patterns` and `redact.personal` do
    /// not apply to them.
    #[inline]
    fn redact_name(&mut self, name: &[u8]) -> Option<Vec<u8>> {
        self.redact_text_with_rules(&self.rules.without_patterns(), name)
    }

    /// A field from a newer OTLP version is emptied, since it may be a message that a marker would
    /// corrupt. No allow-list covers it, so it is always emptied while content is hidden.
    fn redact_unknown_field(&mut self, field: &Field<'_>) -> Option<Vec<u8>> {
        if self.hides_content {
            return self.replace_text(field.as_bytes(), "");
        }
        self.redact_text(field.as_bytes()).map(|_| Vec::new())
    }

    #[inline]
    fn redact_text_with_rules(
        &mut self,
        rules: &RedactionRules<'_>,
        text: &[u8],
    ) -> Option<Vec<u8>> {
        let redacted_text = (rules.may_change_text(text)
            && self.permit.reserve_for_text(text.len()))
        .then(|| rules.redact_text(text))??;
        Some(self.record_replacement(text, redacted_text))
    }

    /// Returns `new_value`. Once `remaining_growth` is exhausted, it returns a replacement that is
    /// no longer than `old_value`.
    fn record_replacement(&mut self, old_value: &[u8], new_value: Vec<u8>) -> Vec<u8> {
        self.replacement_count += 1;
        match self
            .remaining_growth
            .checked_sub(new_value.len().saturating_sub(old_value.len()))
        {
            Some(remaining_bytes) => {
                self.remaining_growth = remaining_bytes;
                new_value
            }
            None if old_value.len() >= MARKER.len() + 2 => MARKER.into(),
            None => Vec::new(),
        }
    }
}
