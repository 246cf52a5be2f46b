//! A configuration that comes with its keys, inside Envoy's `GenericSecret` message.
//!
//! A process's environment cannot change, but a config push can bring this message, and Envoy
//! leaves its values out of every config dump.

use std::collections::BTreeMap;

use prost::Message;

/// The entry with the configuration's text. Every entry also overrides the environment variable of
/// the same name.
pub const CONFIG_ENTRY: &str = "config";

#[derive(Message)]
struct GenericSecret {
    #[prost(btree_map = "string, message", tag = "2")]
    secrets: BTreeMap<String, DataSource>,
}

#[derive(Clone, PartialEq, Message)]
struct DataSource {
    #[prost(string, tag = "3")]
    inline_string: String,
}

/// Returns the entries of the `GenericSecret` in `bytes`, or none if it is not one. No JSON text
/// starts with the map's tag, 0x12.
pub(super) fn decode_entries(bytes: &[u8]) -> BTreeMap<String, String> {
    bytes
        .starts_with(&[0x12])
        .then(|| GenericSecret::decode(bytes).ok())
        .flatten()
        .unwrap_or_default()
        .secrets
        .into_iter()
        .map(|(name, source)| (name, source.inline_string))
        .collect()
}
