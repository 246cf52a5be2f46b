//! The Wasm filter that loads the module.

use serde_json::{Map, Value, json};
use wholetrace::config::{CONFIG_ENTRY, SOURCES_VARIABLE};

use super::builders::{build_any, build_http_filter};
use crate::settings::{KEY_VARIABLES, PluginConfig, Variables};

const FILTER_NAME: &str = "envoy.filters.http.wasm";

/// The static filter. It contains no key: the module reads keys from Envoy's environment.
pub fn build_static_filter(variables: &Variables, plugin: &PluginConfig) -> Value {
    build_filter(
        variables,
        build_any(
            "google.protobuf.StringValue",
            json!({"value": plugin.config_json}),
        ),
    )
}

/// The filter with the keys from key files, in a `GenericSecret`, whose values Envoy omits from a
/// config dump.
pub fn build_filter_with_secrets(variables: &Variables, plugin: &PluginConfig) -> Value {
    let sources = json!(plugin.sources.0).to_string();
    let keys = plugin
        .files
        .keys
        .iter()
        .map(|(name, key)| (*name, key.expose_secret()));
    let entries = keys.chain([
        (CONFIG_ENTRY, plugin.config_json.as_str()),
        (SOURCES_VARIABLE, sources.as_str()),
    ]);
    let secrets: Map<_, _> = entries
        .map(|(name, text)| (name.into(), json!({"inline_string": text})))
        .collect();
    build_filter(
        variables,
        build_any(
            "envoy.extensions.transport_sockets.tls.v3.GenericSecret",
            json!({"secrets": secrets}),
        ),
    )
}

/// An ECDS subscription to the filter at `source`. An update replaces the filter without draining a
/// listener.
pub fn build_ecds_filter(source: Value) -> Value {
    let type_url = "type.googleapis.com/envoy.extensions.filters.http.wasm.v3.Wasm";
    json!({"name": FILTER_NAME, "config_discovery": {"config_source": source, "type_urls": [type_url]}})
}

fn build_filter(variables: &Variables, configuration: Value) -> Value {
    let variable_names: Vec<_> = KEY_VARIABLES
        .into_iter()
        .chain([SOURCES_VARIABLE])
        .collect();
    let config = json!({
        "name": "wholetrace",
        "failure_policy": "FAIL_RELOAD",
        "configuration": configuration,
        "vm_config": {
            "vm_id": "wholetrace",
            "runtime": "envoy.wasm.runtime.v8",
            "code": {"local": {"filename": variables.module_path.to_string_lossy()}},
            "environment_variables": {"host_env_keys": variable_names},
        },
    });
    build_http_filter("wasm", "Wasm", json!({"config": config}))
}
