//! Maps each configuration key to the variable that sets it, for the error messages of the module
//! and the launcher.

use std::collections::BTreeMap;

use serde_json::Value;
use wholetrace::config::Sources;

use super::files::WatchedFile;
use super::variables::Variables;

pub fn collect_sources(variables: &Variables, overlay: &Value) -> Sources {
    let mut sources = BTreeMap::new();
    let mut set_source =
        |key: &str, source: &str| sources.insert(key.to_owned(), source.to_owned());
    for (key, variable) in [
        ("ingest.url", "GLASSRAY_URL"),
        ("ingest.encoding", "GLASSRAY_ENCODING"),
        ("runtime.url", "RUNTIME_HOST"),
        ("propagate", "WHOLETRACE_PROPAGATE"),
        ("assemble", "WHOLETRACE_ASSEMBLE"),
    ] {
        set_source(
            key,
            if variables.config.is_some() {
                "WHOLETRACE_CONFIG"
            } else {
                variable
            },
        );
    }

    // The source of a cluster is the variable that sets its address.
    let has_url_override = overlay.pointer("/ingest/url").is_some();
    let ingest = if has_url_override {
        WatchedFile::Config.to_string()
    } else {
        "GLASSRAY_URL".into()
    };
    set_source("ingest.cluster", &format!("{ingest}, GLASSRAY_CA_FILE"));
    set_source(
        "runtime.cluster",
        &format!("RUNTIME_URL={}", variables.runtime_url),
    );
    set_source(
        "journal",
        if variables.bucket.is_some() {
            "WHOLETRACE_BUCKET_URL"
        } else {
            "WHOLETRACE_STATE_DIR"
        },
    );

    for (key, name) in [
        ("ingest.api_key_env", "GLASSRAY_API_KEY"),
        ("runtime.api_key_env", "RUNTIME_API_KEY"),
    ] {
        if variables.file_paths.contains_key(&WatchedFile::Key(name)) {
            set_source(key, &WatchedFile::Key(name).to_string());
        }
    }
    for (name, section) in overlay.as_object().into_iter().flatten() {
        // `cluster` and `*_env` only refer to a cluster or a variable, so an error must name that
        // instead.
        let keys = section
            .as_object()
            .into_iter()
            .flatten()
            .map(|(key, _)| key);
        for key in keys.filter(|key| *key != "cluster" && !key.ends_with("_env")) {
            set_source(&format!("{name}.{key}"), &WatchedFile::Config.to_string());
        }
    }
    Sources(sources)
}
