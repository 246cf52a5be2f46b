//! The configuration as untyped JSON, and error messages that quote it.

use std::collections::BTreeSet;
use std::fmt;

use serde::de::{Error, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::Value;

use crate::config::error::ConfigError;

/// A pattern may contain the text that it hides, so no message quotes a value under this path.
pub const PATTERNS_PATH: &str = "redact.patterns";

/// Parses `text`. A duplicate key is an error of the category `Data`, whose message starts with the
/// key's path.
pub fn parse_json(text: &str) -> Result<Value, serde_json::Error> {
    let document = serde_json::from_str(text)?;
    match serde_path_to_error::deserialize(&mut serde_json::Deserializer::from_str(text)) {
        Ok(UniqueKeys) => Ok(document),
        Err(error) => {
            let path = ConfigNode::from_document(&document)
                .resolve_error_path(error.path())
                .path;
            Err(Error::custom(format_args!("{path}: {}", error.inner())))
        }
    }
}

/// A value of the document, and its path.
#[derive(Clone)]
pub struct ConfigNode<'a> {
    pub path: String,
    /// `Null` if the document has no value at `path`.
    pub value: &'a Value,
}

impl<'a> ConfigNode<'a> {
    pub fn from_document(document: &'a Value) -> Self {
        Self {
            path: String::new(),
            value: document,
        }
    }

    pub fn get_member(&self, key: &str) -> Self {
        let separator = if self.path.is_empty() { "" } else { "." };
        let display_key = if is_safe_to_show(key) {
            key.escape_debug().to_string()
        } else {
            "(not shown)".into()
        };
        Self {
            path: format!("{}{separator}{display_key}", self.path),
            value: self.value.get(key).unwrap_or(&Value::Null),
        }
    }

    pub fn get_item(&self, index: usize) -> Self {
        Self {
            path: format!("{}[{index}]", self.path),
            value: self.value.get(index).unwrap_or(&Value::Null),
        }
    }

    /// Returns the node at `dotted_path`, such as `sample.rate`.
    pub fn resolve_dotted_path(&self, dotted_path: &str) -> Self {
        dotted_path
            .split('.')
            .fold(self.clone(), |config_node, key| config_node.get_member(key))
    }

    pub fn resolve_error_path(&self, path: &serde_path_to_error::Path) -> Self {
        use serde_path_to_error::Segment;
        path.iter()
            .fold(self.clone(), |config_node, segment| match segment {
                Segment::Seq { index } => config_node.get_item(*index),
                Segment::Map { key } | Segment::Enum { variant: key } => {
                    config_node.get_member(key)
                }
                Segment::Unknown => config_node,
            })
    }

    /// Empty unless the value is an object.
    pub fn list_members(&self) -> Vec<(&'a str, Self)> {
        self.value
            .as_object()
            .into_iter()
            .flat_map(|object| object.keys())
            .map(|key| (key.as_str(), self.get_member(key)))
            .collect()
    }

    /// Empty unless the value is an array.
    pub fn list_items(&self) -> Vec<Self> {
        (0..self.value.as_array().map_or(0, Vec::len))
            .map(|index| self.get_item(index))
            .collect()
    }

    pub fn require_valid_value(
        &self,
        is_valid: bool,
        expected_description: &str,
    ) -> Result<(), ConfigError> {
        is_valid.ok_or_else(|| self.create_mismatch_error(expected_description))
    }

    /// As in `redact.content: expected "keep" or "hide", got false`.
    pub fn create_mismatch_error(&self, expected_description: &str) -> ConfigError {
        self.create_error(&format!(
            "expected {expected_description}, got {}",
            self.describe_value()
        ))
    }

    pub fn create_error(&self, message: &str) -> ConfigError {
        ConfigError::new(&self.path, message)
    }

    /// Fails with `message` unless `is_valid`. Unlike [`Self::require_valid_value`], it does not
    /// quote the value.
    pub fn require_condition(&self, is_valid: bool, message: &str) -> Result<(), ConfigError> {
        is_valid.ok_or_else(|| self.create_error(message))
    }

    fn describe_value(&self) -> String {
        // The whole document may be a key file, a URL may hold a password, and a key may be pasted
        // for its variable.
        let is_sensitive = self.path.is_empty()
            || self.path.starts_with(PATTERNS_PATH)
            || self.path.ends_with(".url")
            || self.path.ends_with("_env");
        match self.value {
            Value::Array(items) if items.is_empty() => "an empty list".into(),
            Value::Array(_) => "a list".into(),
            Value::Object(_) => "an object".into(),
            Value::String(text) if is_sensitive || !is_safe_to_show(text) => {
                "a string (not shown)".into()
            }
            Value::Number(_) if is_sensitive => "a number (not shown)".into(),
            value => value.to_string(),
        }
    }
}

/// False for text that may be a misplaced key, pattern or URL.
pub fn is_safe_to_show(text: &str) -> bool {
    let is_random_token = |word: &str| {
        let digit_count = word.bytes().filter(u8::is_ascii_digit).count();
        word.len() > 20 || word.len() >= 10 && (1..word.len()).contains(&digit_count)
    };
    let mut words = text.split(|character: char| !character.is_ascii_alphanumeric());
    text.len() <= 80 && !text.contains('\\') && !text.contains("://") && !words.any(is_random_token)
}

/// Deserializes from any value in which no object has a key twice.
struct UniqueKeys;

/// Fails on any value, so that the error's path ends with the duplicate key.
struct DuplicateKey;

impl<'de> Deserialize<'de> for DuplicateKey {
    fn deserialize<D: Deserializer<'de>>(_: D) -> Result<Self, D::Error> {
        Err(Error::custom("expected each key once, got a duplicate"))
    }
}

impl<'de> Deserialize<'de> for UniqueKeys {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Self)
    }
}

macro_rules! accept_scalars {
    ($($method:ident($($scalar:ty)?),)*) => {$(
        fn $method<E>(self, $(_: $scalar)?) -> Result<Self, E> {
            Ok(self)
        }
    )*};
}

impl<'de> Visitor<'de> for UniqueKeys {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a JSON value")
    }

    accept_scalars! { visit_unit(), visit_bool(bool), visit_i64(i64), visit_u64(u64), visit_f64(f64), visit_str(&str), }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Self, A::Error> {
        while items.next_element::<Self>()?.is_some() {}
        Ok(self)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut members: A) -> Result<Self, A::Error> {
        let mut keys = BTreeSet::new();
        while let Some(key) = members.next_key::<String>()? {
            if keys.insert(key) {
                members.next_value::<Self>()?;
            } else {
                members.next_value::<DuplicateKey>()?;
            }
        }
        Ok(self)
    }
}
