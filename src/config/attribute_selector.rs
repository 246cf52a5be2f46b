//! An entry of `redact.allow_attributes`: an attribute's key, or `prefix.*` for every key under a
//! prefix.

use serde::de::{Error, Unexpected};
use serde::{Deserialize, Deserializer, Serialize};

/// Refused, because it would allow every message attribute while content is hidden.
const GEN_AI_WILDCARD: &str = "gen_ai.*";

#[derive(Clone, Debug, Serialize)]
#[cfg_attr(test, derive(schemars::JsonSchema), schemars(inline))]
pub struct AttributeSelector(String);

impl AttributeSelector {
    pub fn as_str(&self) -> &str {
        &self.0
    }

    pub fn matches_key(&self, key: &[u8]) -> bool {
        match self.0.strip_suffix('*') {
            Some(prefix) => key.starts_with(prefix.as_bytes()),
            None => key == self.0.as_bytes(),
        }
    }
}

impl<'de> Deserialize<'de> for AttributeSelector {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let text = String::deserialize(deserializer)?;
        let key = text.strip_suffix(".*").unwrap_or(&text);
        // These come from a glob, a regular expression, a variable, or several keys in one string.
        let is_invalid_character =
            |character: char| character.is_whitespace() || "*?,|\\^$".contains(character);
        let expected_description =
            if key.is_empty() || key.ends_with('.') || key.contains(is_invalid_character) {
                r#"one attribute key such as "order.state", or a prefix such as "order.*""#
            } else if text == GEN_AI_WILDCARD {
                "a key or a longer prefix, since this one includes gen_ai.input.messages"
            } else {
                return Ok(Self(text));
            };
        Err(Error::invalid_value(
            Unexpected::Str(&text),
            &expected_description,
        ))
    }
}
