//! A validated configuration, with its keys read from the environment.

mod deserializer;
mod document;
mod references;
mod tags;

use std::ops::Deref;

use serde_json::Value;

use super::error::ConfigError;
use super::generic_secret::{self, CONFIG_ENTRY};
use super::sections::Config;
use super::sources::{SOURCES_VARIABLE, Sources};
use super::values::Size;
use crate::http::Secret;
use document::ConfigNode;

/// A shorter key could match part of an ordinary word in an error message.
const MIN_MASKED_KEY_LENGTH: usize = 8;

#[derive(Clone)]
pub struct Settings {
    config: Config,
    pub ingest_key: Option<Secret>,
    pub runtime_key: Option<Secret>,
    pub bearer_token: Option<Secret>,
    pub sources: Sources,
    /// A hash of the version, the configuration's text and the keys. It changes with the formatting
    /// of the text too.
    pub fingerprint: u64,
    /// A hash of `fingerprint` and the bytes that Envoy passed, so it differs for each of the
    /// launcher's pushes.
    pub revision: u64,
    /// Why the launcher rejected a later change, and pushed these settings again.
    pub launcher_rejection: Option<String>,
}

impl Deref for Settings {
    type Target = Config;

    fn deref(&self) -> &Config {
        &self.config
    }
}

impl Settings {
    /// The `GenericSecret` entry that holds [`Self::launcher_rejection`].
    pub const REJECTION_ENTRY: &str = "rejection";

    /// Parses and validates `bytes`, which are JSON or a `GenericSecret`. `get_variable` returns an
    /// environment variable's value.
    pub fn from_bytes(
        bytes: &[u8],
        get_variable: impl Fn(&str) -> Option<String>,
    ) -> Result<Self, ConfigError> {
        let entries = generic_secret::decode_entries(bytes);
        let get_variable = |name: &str| entries.get(name).cloned().or_else(|| get_variable(name));
        let text = match entries.get(CONFIG_ENTRY) {
            Some(text) => text,
            None => str::from_utf8(bytes).map_err(|error| {
                ConfigError::new("", format_args!("expected JSON in UTF-8: {error}"))
            })?,
        };
        let text = text.trim_start_matches('\u{feff}');
        if text.trim().is_empty() {
            return Err(ConfigError::new(
                "",
                "expected a JSON object with `ingest`, `assemblers` or both, got empty text",
            ));
        }
        let document = Config::parse_json(text).map_err(|error| ConfigError::new("", error))?;
        let config = Config::from_document(&document)
            .map_err(|error| mask_keys(error, &document, get_variable))?;

        let [ingest_key, runtime_key, token] = config.list_key_settings().map(|(path, name)| {
            name.map(|name| read_secret(path, name, get_variable))
                .transpose()
        });
        let mut settings = Self {
            ingest_key: ingest_key?,
            runtime_key: runtime_key?,
            bearer_token: token?,
            sources: Sources::from_config(&config, get_variable(SOURCES_VARIABLE).as_deref()),
            config,
            fingerprint: 0,
            revision: 0,
            launcher_rejection: entries.get(Self::REJECTION_ENTRY).cloned(),
        };
        let keys = settings.iter_keys().map(Secret::expose_secret);
        let fingerprint_input: String = [env!("CARGO_PKG_VERSION"), text]
            .into_iter()
            .chain(keys)
            .collect();
        settings.fingerprint = twox_hash::XxHash3_64::oneshot(fingerprint_input.as_bytes());
        settings.revision = twox_hash::XxHash3_64::oneshot_with_seed(settings.fingerprint, bytes);
        Ok(settings)
    }

    /// Yields the ingest key, the Runtime key and the token, where they are set.
    pub fn iter_keys(&self) -> impl Iterator<Item = &Secret> {
        [&self.ingest_key, &self.runtime_key, &self.bearer_token]
            .into_iter()
            .flatten()
    }

    /// Returns every setting, defaults included, as one line of JSON that contains no secret.
    pub fn format_summary(&self) -> String {
        serde_json::to_string(&self.config).unwrap_or_default()
    }
}

/// Removes from `error` the value of each variable that `document` names.
fn mask_keys(
    mut error: ConfigError,
    document: &Value,
    get_variable: impl Fn(&str) -> Option<String>,
) -> ConfigError {
    let sections = ConfigNode::from_document(document).list_members();
    for key in sections
        .iter()
        .flat_map(|(_, section)| section.list_members())
        .filter(|(key, _)| key.ends_with("_env"))
        .filter_map(|(_, entry)| entry.value.as_str())
        .filter_map(get_variable)
        .filter(|key| key.trim().len() >= MIN_MASKED_KEY_LENGTH)
    {
        error.path = error.path.replace(key.trim(), "(not shown)");
        error.message = error.message.replace(key.trim(), "(not shown)");
    }
    error
}

fn read_secret(
    path: &str,
    name: &str,
    get_variable: impl Fn(&str) -> Option<String>,
) -> Result<Secret, ConfigError> {
    // An unconventional `name` may be the key itself, pasted in place of its variable, so it is not
    // shown.
    let is_conventional_name = name
        .bytes()
        .all(|byte| matches!(byte, b'A'..=b'Z' | b'0'..=b'9' | b'_'));
    let display_name = if is_conventional_name && document::is_safe_to_show(name) {
        name
    } else {
        "(not shown)"
    };
    match get_variable(name).as_deref().map(str::trim) {
        None | Some("") => Err(ConfigError::new(
            path,
            format_args!(
                "the environment variable {display_name} is unset or empty; set it for Envoy, and \
                 list it in vm_config.environment_variables.host_env_keys"
            ),
        )),
        Some(key) => Secret::new(key).ok_or_else(|| {
            ConfigError::new(
                path,
                format_args!(
                    "expected the variable {display_name} to hold the key alone, in ASCII with no \
                     spaces"
                ),
            )
        }),
    }
}

impl Config {
    /// Parses a configuration or a part of one. A duplicate key is an error for which `is_data` is
    /// true.
    pub fn parse_json(text: &str) -> Result<Value, serde_json::Error> {
        document::parse_json(text)
    }

    fn from_document(document: &Value) -> Result<Self, ConfigError> {
        let root_node = ConfigNode::from_document(document);
        references::check_references(&root_node)?;
        tags::check_source_types(&root_node)?;
        let mut config: Self = deserializer::deserialize_document(document)?;
        config.validate_config(&root_node)?;
        tags::add_value_parts(&mut config.redact.hide_content_for);
        Ok(config)
    }

    fn validate_config(&self, document: &ConfigNode<'_>) -> Result<(), ConfigError> {
        document.require_condition(
            self.ingest.is_some() || self.assemblers.is_some(),
            "ingest, assemblers: expected at least one of them",
        )?;
        let require_at_path = |is_valid, path, expected| {
            document
                .resolve_dotted_path(path)
                .require_valid_value(is_valid, expected)
        };
        for (path, cluster) in [
            (
                "ingest.cluster",
                self.ingest.as_ref().map(|ingest| &ingest.cluster),
            ),
            (
                "runtime.cluster",
                self.runtime.as_ref().map(|runtime| &runtime.cluster),
            ),
            (
                "assemblers.cluster",
                self.assemblers
                    .as_ref()
                    .map(|assemblers| &assemblers.cluster),
            ),
            (
                "journal.cluster",
                self.journal.as_ref().map(|journal| &journal.cluster),
            ),
        ] {
            require_at_path(
                cluster.is_none_or(|name| !name.trim().is_empty()),
                path,
                "the name of an Envoy cluster",
            )?;
        }
        let has_query = self
            .runtime
            .as_ref()
            .is_some_and(|runtime| runtime.url.path.contains('?'));
        require_at_path(!has_query, "runtime.url", "a URL with no query")?;
        let traces_per_request = self
            .ingest
            .as_ref()
            .map_or(1, |ingest| ingest.traces_per_request);
        require_at_path(
            traces_per_request > 0,
            "ingest.traces_per_request",
            "at least 1",
        )?;
        require_at_path(
            self.receive.port > 0,
            "receive.port",
            "a port from 1 to 65535",
        )?;
        let max_body_range = Size(1024)..=Size::from_mib(128);
        require_at_path(
            max_body_range.contains(&self.receive.max_body),
            "receive.max_body",
            r#"from "1KiB" to "128MiB""#,
        )?;
        require_at_path(
            self.assemble.memory >= Size::from_mib(1),
            "assemble.memory",
            r#"at least "1MiB""#,
        )?;
        require_at_path(
            (0.0..=1.0).contains(&self.sample.rate),
            "sample.rate",
            "a fraction from 0 to 1",
        )?;
        let cost_threshold = self.sample.keep_costlier_than.unwrap_or_default();
        require_at_path(
            cost_threshold >= 0.0,
            "sample.keep_costlier_than",
            "an amount in dollars, 0 or more",
        )?;
        tags::check_sources(self, document)?;
        tags::check_hidden_tags(self, document)
    }
}
