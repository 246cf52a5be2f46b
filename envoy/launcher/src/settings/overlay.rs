//! The config file's YAML or JSON, as a JSON merge patch for the configuration that the variables
//! make.

use std::sync::LazyLock;

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde_json::{Map, Value};
use serde_norway::Value as Yaml;
use wholetrace::config::Config;

/// A program that writes YAML, such as Helm, may wrap a string of this length over several lines.
const MIN_WRAPPED_LENGTH: usize = 48;

/// Generated from the configuration's types. It distinguishes a collection from a scalar.
static SCHEMA: LazyLock<Value> = LazyLock::new(|| {
    serde_json::from_str(include_str!("../../../config.schema.json")).unwrap_or_default()
});

/// `None` if `text` is empty or has only comments. No error quotes a value.
pub fn parse_overlay(text: &str) -> Result<Option<Value>> {
    let text = text.trim_start_matches('\u{feff}');
    // Not all JSON is YAML to its parser.
    let overlay = match Config::parse_json(text) {
        Ok(json) => json,
        Err(error) if error.is_data() => return Err(error.into()),
        Err(_) => parse_yaml(text)?,
    };
    ensure!(
        overlay.is_object() || overlay.is_null(),
        "expected sections of the configuration, such as `assemble:`"
    );
    Ok(Some(overlay).filter(Value::is_object))
}

fn parse_yaml(text: &str) -> Result<Value> {
    let document = parse_document(text)?;
    if document.is_null() {
        return Ok(Value::Null);
    }
    // The parser gives the same value for `key: null` and for `key:`. In this copy only the second
    // is null.
    let null_spellings = ["null", "Null", "NULL", "~"];
    let text_without_nulls = null_spellings.iter().fold(text.to_owned(), |text, null| {
        text.replace(null, &format!("{null}_"))
    });
    let without_nulls = parse_document(&text_without_nulls).unwrap_or_else(|_| document.clone());
    let converter = YamlConverter {
        text,
        unfolded_text: text.split_whitespace().collect::<Vec<_>>().join(" "),
    };
    converter.convert_value(&document, &without_nulls, &SCHEMA, "")
}

fn parse_document(text: &str) -> Result<Yaml> {
    let mut document: Yaml = serde_norway::from_str(text).map_err(describe_yaml_error)?;
    document.apply_merge().map_err(describe_yaml_error)?;
    Ok(document)
}

fn describe_yaml_error(error: serde_norway::Error) -> anyhow::Error {
    let message = error.to_string();
    let line = error.location().map_or(0, |location| location.line());
    if message.starts_with("redact.patterns") {
        // The parser's message may quote the pattern.
        anyhow!("redact.patterns: expected a list of strings in single quotes, at line {line}")
    } else if message.contains("more than one document") {
        anyhow!(
            "expected one YAML document, got several; remove each `---` after the first setting"
        )
    } else if message.contains("while parsing a quoted scalar")
        && message.contains("found unknown escape")
    {
        anyhow!(
            r"expected YAML or JSON, got an unknown escape at line {line}; write \\ in double quotes, or use single quotes in YAML"
        )
    } else {
        anyhow!("expected YAML or JSON: {message}")
    }
}

struct YamlConverter<'a> {
    text: &'a str,
    /// `text` with one space for each run of whitespace, which is how YAML joins a value's lines.
    unfolded_text: String,
}

impl YamlConverter<'_> {
    /// `without_nulls` and `schema` are for the same `path` as `value`.
    fn convert_value(
        &self,
        value: &Yaml,
        without_nulls: &Yaml,
        schema: &Value,
        path: &str,
    ) -> Result<Value> {
        Ok(match value {
            // A key or an item with no value. The module then reports the expected type, or an
            // unknown key.
            Yaml::Null if without_nulls.is_null() => Value::from(""),
            Yaml::Null => Value::Null,
            Yaml::Bool(boolean) => Value::from(*boolean),
            Yaml::Number(number) => {
                // JSON has only null for these, which would remove the key.
                ensure!(
                    number.is_finite(),
                    "{path}: expected a finite number, got {number}"
                );
                serde_json::to_value(number)?
            }
            Yaml::String(string) => {
                if self.is_unintended_fold(string) {
                    bail!(
                        "{path}: expected a value on one line, got several; check each `-` and \
                         its indentation"
                    );
                }
                if schema.get("enum").is_none() && self.is_truncated_by_comment(string) {
                    bail!(
                        "{path}: expected the whole item, but YAML takes ` #` for a comment; put \
                         it in single quotes"
                    );
                }
                Value::from(string.as_str())
            }
            Yaml::Sequence(items) => {
                let mut array = Vec::new();
                for (index, item) in items.iter().enumerate() {
                    let item_path = format!("{path}[{index}]");
                    array.push(self.convert_value(
                        item,
                        &without_nulls[index],
                        &schema["items"],
                        &item_path,
                    )?);
                }
                Value::from(array)
            }
            Yaml::Mapping(members) => {
                Value::from(self.convert_mapping(members, without_nulls, schema, path)?)
            }
            Yaml::Tagged(_) => {
                bail!(
                    "{path}: expected a value, got a YAML tag; put a value that starts with ! in \
                     quotes"
                )
            }
        })
    }

    /// Omits each key that has no value and whose schema is a collection.
    fn convert_mapping(
        &self,
        members: &serde_norway::Mapping,
        without_nulls: &Yaml,
        schema: &Value,
        path: &str,
    ) -> Result<Map<String, Value>> {
        let mut object = Map::new();
        let copies = without_nulls
            .as_mapping()
            .into_iter()
            .flat_map(serde_norway::Mapping::values);
        for ((key, member), copy) in members
            .iter()
            .zip(copies.chain(std::iter::repeat(&Yaml::Null)))
        {
            let key = key.as_str().with_context(|| {
                format!("{path}: expected keys that are strings; put this one in quotes")
            })?;
            let member_schema = schema["properties"]
                .get(key)
                .unwrap_or(&schema["additionalProperties"]);
            if member.is_null() && copy.is_null() && is_collection(member_schema) {
                continue;
            }
            // An unknown key may be a misplaced secret.
            let display_key = if member_schema.is_object() { key } else { "*" };
            let member_path = if path.is_empty() {
                display_key.to_owned()
            } else {
                format!("{path}.{display_key}")
            };
            object.insert(
                key.to_owned(),
                self.convert_value(member, copy, member_schema, &member_path)?,
            );
        }
        Ok(object)
    }

    /// Whether YAML has folded `string` from several lines that were meant as several items.
    fn is_unintended_fold(&self, string: &str) -> bool {
        let string = string.trim_end();
        let is_folded = !self.text.contains(string) && self.unfolded_text.contains(string);
        let is_own_item = |part: &str| {
            self.text
                .lines()
                .any(|line| line.trim().strip_prefix("- ") == Some(part))
        };
        is_folded
            && (string.len() < MIN_WRAPPED_LENGTH || string.split(" - ").skip(1).any(is_own_item))
    }

    /// Whether `string` is a list item such as `- Order #[0-9]+`, whose end YAML has parsed as a
    /// comment.
    fn is_truncated_by_comment(&self, string: &str) -> bool {
        let item_with_comment = format!("- {string} #");
        let mut comments = self.text.split(&item_with_comment).skip(1);
        comments.any(|comment| comment.starts_with(|first: char| !first.is_whitespace()))
    }
}

fn is_collection(schema: &Value) -> bool {
    let has_type = |name| schema["type"] == name || schema["type"][0] == name;
    has_type("object")
        || has_type("array")
        || schema["oneOf"]
            .as_array()
            .is_some_and(|kinds| kinds.iter().all(is_collection))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn valid_yaml_converts_to_json() {
        let long_pattern =
            "(?i)(north|south|east|west) regional medical centre - record number [0-9]+";
        let wrapped = format!(
            "redact:\n  patterns:\n  - {}",
            long_pattern.replace(" number", "\n    number")
        );
        for (text, expected) in [
            (
                "---\nredact:\r\n  personal: [email] # pii\r\n...\n",
                json!({"redact": {"personal": ["email"]}}),
            ),
            (
                "redact:\n  personal:\n  - email #pii",
                json!({"redact": {"personal": ["email"]}}),
            ),
            (
                "redact:\n  patterns:\n  - null~ # a comment",
                json!({"redact": {"patterns": ["null~"]}}),
            ),
            (&wrapped, json!({"redact": {"patterns": [long_pattern]}})),
            (
                "runtime:\njournal: ~\nsample: NULL",
                json!({"journal": null, "sample": null}),
            ),
            (
                "propagate:\n  tags:\n    a:\n    b: null",
                json!({"propagate": {"tags": {"b": null}}}),
            ),
            (
                "redact:\n  hide_content_for:\n    a: &list [no, 007]\n    <<: {b: *list}",
                json!({"redact": {"hide_content_for": {"a": ["no", "007"], "b": ["no", "007"]}}}),
            ),
        ] {
            assert_eq!(parse_overlay(text).unwrap(), Some(expected), "{text}");
        }
    }

    #[test]
    fn empty_files_yield_no_overlay() {
        for text in [
            include_str!("../../../compose/config/wholetrace.yaml"),
            "",
            "\u{feff}\r\n",
            "---\n",
        ] {
            assert_eq!(parse_overlay(text).unwrap(), None, "{text:?}");
        }
    }
}
