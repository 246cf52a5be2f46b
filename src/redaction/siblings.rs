//! How a credential's name applies to the values beside it and beneath it in a list or a map.

use super::secrets::key::CredentialKey;
use super::secrets::names::{self, classify_name};
use super::secrets::value_class::ValueClass;

/// A longer item of a list is not read as a name.
const MAX_ITEM_NAME_LENGTH: usize = 64;

/// Classifies the values of one list or map in order. One value can name a later one as a
/// credential: `{"name": "DB_PASSWORD", "value": ...}`, `["--token", ...]` and `["x-api-key",
/// ...]`.
#[derive(Default)]
pub(super) struct SiblingClassifier {
    /// The key that an earlier value named, which applies to a later value.
    pending_key: Option<CredentialKey>,
    /// The key of the enclosing list or map, if it is inherited.
    inherited_key: Option<CredentialKey>,
    has_items: bool,
}

impl SiblingClassifier {
    /// Creates the classifier for a list or a map whose own key is `parent_key`.
    pub fn with_parent_key(parent_key: Option<CredentialKey>) -> Self {
        Self {
            inherited_key: parent_key.filter(|key| key.is_inherited()),
            ..Self::default()
        }
    }

    /// Returns the next value's key. `name` is the value's name, which is empty in a list. `text`
    /// is the value, if it is a string.
    #[inline]
    pub fn classify_next_value(
        &mut self,
        name: &[u8],
        text: Option<&[u8]>,
    ) -> Option<CredentialKey> {
        let key = if name.is_empty() {
            self.classify_item(text)
        } else {
            self.classify_member(name, text)
        };
        match self.inherited_key {
            Some(inherited_key)
                if key.is_none_or(|key| key.threshold > inherited_key.threshold)
                    && names::can_inherit_key(name) =>
            {
                Some(inherited_key)
            }
            _ => key,
        }
    }

    #[inline]
    fn classify_member(&mut self, name: &[u8], text: Option<&[u8]>) -> Option<CredentialKey> {
        if names::is_label(name) {
            self.pending_key = text.and_then(classify_name).or(self.pending_key);
        } else if self.pending_key.is_some() && names::is_value_name(name) {
            return self.pending_key.take();
        }
        classify_name(name)
    }

    fn classify_item(&mut self, text: Option<&[u8]>) -> Option<CredentialKey> {
        let is_first_item = !std::mem::replace(&mut self.has_items, true);
        let pending_key = self.pending_key.take();
        let Some(item) = text.filter(|text| text.len() <= MAX_ITEM_NAME_LENGTH) else {
            return pending_key;
        };
        let is_option = item.starts_with(b"--") && !item.contains(&b'=');
        self.pending_key = classify_name(item).map(|key| match (is_option, is_first_item) {
            (true, _) => key,
            // The list may also be one of names, such as `["password", "email"]`.
            (false, true) => key.raise_threshold(ValueClass::Mixed),
            (false, false) => key.raise_threshold(ValueClass::Generated),
        });
        pending_key.filter(|_| !is_option)
    }
}

/// In a JSON Schema, such as a tool's definition, a map under this name describes a value and is
/// not one.
pub(super) const SCHEMA_PROPERTIES: &[u8] = b"properties";
