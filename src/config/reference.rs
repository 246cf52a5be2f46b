//! Generates the schema and the two reference pages, and fails when those in the tree are stale.

use std::fmt::Write;
use std::path::Path;

use serde_json::Value;

use super::sections::Config;
use crate::metrics::{Counter, Gauge, Histogram, METRIC_NAME_PREFIX};

const GENERATED_SECTION_MARKER: &str =
    "<!-- Generated below this line: UPDATE=1 cargo test -p wholetrace reference -->\n";

fn check_generated_file(path: &str, generated_text: &str) {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join(path);
    let current_text = std::fs::read_to_string(&path).unwrap_or_default();
    let expected_text = match current_text.split_once(GENERATED_SECTION_MARKER) {
        Some((preamble, _)) => format!("{preamble}{GENERATED_SECTION_MARKER}{generated_text}"),
        None => generated_text.into(),
    };
    if std::env::var_os("UPDATE").is_some() {
        std::fs::write(&path, expected_text).unwrap();
    } else {
        assert!(
            current_text == expected_text,
            "{} is stale; run UPDATE=1 cargo test -p wholetrace reference",
            path.display()
        );
    }
}

fn generate_schema() -> Value {
    let mut schema = schemars::schema_for!(Config).to_value();
    schema["title"] = "wholetrace".into();
    schema["anyOf"] =
        serde_json::json!([{ "required": ["ingest"] }, { "required": ["assemblers"] }]);
    schema
}

fn describe_type(key_schema: &Value) -> String {
    if let Some(choices) = key_schema["enum"].as_array() {
        return choices
            .iter()
            .map(|choice| format!("`{choice}`"))
            .collect::<Vec<_>>()
            .join(" or ");
    }
    [
        &key_schema["title"],
        &key_schema["type"],
        &key_schema["type"][0],
    ]
    .iter()
    .find_map(|name| name.as_str())
    .unwrap()
    .into()
}

#[test]
fn schema_file_is_current() {
    check_generated_file(
        "envoy/config.schema.json",
        &format!("{:#}\n", generate_schema()),
    );
}

#[test]
fn configuration_page_is_current() {
    let mut page = String::new();
    for (name, section) in generate_schema()["properties"].as_object().unwrap() {
        let description = section["description"].as_str().unwrap();
        writeln!(
            page,
            "\n## `{name}`\n\n{description}\n\n| Key | Type | Default | Meaning \
             |\n|---|---|---|---|"
        )
        .unwrap();
        for (name, key_schema) in section["properties"].as_object().unwrap() {
            let default_value = key_schema
                .get("default")
                .map_or("required".into(), |default_value| {
                    format!("`{default_value}`")
                });
            let description = key_schema["description"].as_str().unwrap();
            writeln!(
                page,
                "| `{name}` | {} | {default_value} | {description} |",
                describe_type(key_schema)
            )
            .unwrap();
        }
    }
    check_generated_file("docs/configuration.md", &page);
}

#[test]
fn metrics_page_is_current() {
    let mut page = String::new();
    for (title, names, help_texts) in [
        ("Counters", Counter::NAMES, Counter::HELP),
        ("Gauges", Gauge::NAMES, Gauge::HELP),
        ("Histograms", Histogram::NAMES, Histogram::HELP),
    ] {
        writeln!(page, "\n## {title}\n\n| Name | Meaning |\n|---|---|").unwrap();
        for (name, help_text) in names.iter().zip(help_texts) {
            writeln!(page, "| `{METRIC_NAME_PREFIX}{name}` | {help_text} |").unwrap();
        }
    }
    check_generated_file("docs/metrics.md", &page);
}
