//! Span content for the benchmark: excerpts of this project's manual and source.

use std::fs;
use std::path::Path;

use harness::envoy::resolve_project_path;
use serde_json::{Value, json};
use stand_ins::otlp::{Span, build_attributes};

pub struct Excerpts {
    prose: String,
    code: String,
    rng: fastrand::Rng,
}

impl Excerpts {
    pub fn new(seed: u64) -> Self {
        let prose = read_files_recursively(&resolve_project_path("docs"), "md");
        let code = read_files_recursively(&resolve_project_path("src"), "rs");
        Self {
            prose,
            code,
            rng: fastrand::Rng::with_seed(seed),
        }
    }

    /// Fills the messages of `span` with prose, and its tool result with code.
    pub fn fill_span(&mut self, span: &mut Span) {
        for attribute in &mut span.attributes {
            let value = match attribute.key.as_str() {
                "gen_ai.input.messages" => {
                    create_message("user", select_excerpt(&self.prose, &mut self.rng))
                }
                "gen_ai.output.messages" => {
                    create_message("assistant", select_excerpt(&self.prose, &mut self.rng))
                }
                "gen_ai.tool.call.result" => {
                    json!({"path": "lib.rs", "text": select_excerpt(&self.code, &mut self.rng)})
                }
                _ => continue,
            };
            *attribute = build_attributes(json!({&attribute.key: value})).remove(0);
        }
    }
}

fn create_message(role: &str, text: &str) -> Value {
    json!([{"role": role, "parts": [{"type": "text", "content": text}]}])
}

/// Returns a slice of `text` with a log-uniform size from 32 bytes to 8 KiB.
fn select_excerpt<'a>(text: &'a str, rng: &mut fastrand::Rng) -> &'a str {
    let size = (5.0 + 8.0 * rng.f64()).exp2() as usize;
    let start = rng.usize(..text.len() - size);
    &text[text.floor_char_boundary(start)..text.floor_char_boundary(start + size)]
}

fn read_files_recursively(path: &Path, extension: &str) -> String {
    if path.is_dir() {
        let entries = fs::read_dir(path).expect("cannot list the directory");
        let mut paths: Vec<_> = entries
            .map(|entry| entry.expect("cannot list the directory").path())
            .collect();
        paths.sort();
        paths
            .iter()
            .map(|path| read_files_recursively(path, extension))
            .collect()
    } else if path.extension().is_some_and(|actual| actual == extension) {
        fs::read_to_string(path).expect("cannot read the file")
    } else {
        String::new()
    }
}
