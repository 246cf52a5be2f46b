//! The current settings, and variants of them that show which setting causes a change.

use std::collections::BTreeMap;
use std::rc::Rc;

use anyhow::Result;
use serde_json::{Value, json};
use wholetrace::config::{Content, Settings};
use wholetrace::http::Secret;

use crate::settings::{KEY_VARIABLES, ParsedFiles, PluginConfig, Role, Variables, WatchedFile};

/// Replaces a key that is not set. It is shorter than the minimum length of a key that redaction
/// matches.
const PLACEHOLDER_KEY: &str = "none";

pub struct PreviewConfig {
    /// The module's configuration.
    json: Value,
    /// Keyed by variable name. The module redacts its own keys, so the preview needs those that are
    /// set.
    keys: BTreeMap<&'static str, Secret>,
}

/// Settings with only one rule of `redact`.
pub struct RedactionRule {
    /// The path of the setting.
    pub name: String,
    pub settings: Settings,
}

impl PreviewConfig {
    /// Reads the variables and the files as `wholetrace run` does, but requires no key.
    pub fn from_environment() -> Result<Self> {
        let variables = Variables::from_environment(Role::Sidecar)?;
        let mut files = ParsedFiles::default();
        for (file, path) in &variables.file_paths {
            match files
                .clone()
                .with_contents(*file, &WatchedFile::read_contents(path))
            {
                Ok(with_file) => files = with_file,
                Err(error) if *file == WatchedFile::Config => return Err(error),
                Err(_) => {}
            }
        }
        let plugin = PluginConfig::new(&variables, files)?;
        let mut json: Value = serde_json::from_str(&plugin.config_json)?;
        if plugin.settings.ingest.is_none() {
            json["ingest"] =
                json!({"cluster": "none", "url": "http://none", "api_key_env": "GLASSRAY_API_KEY"});
        }
        let mut keys = variables.keys;
        keys.extend(plugin.files.keys);
        Ok(Self { json, keys })
    }

    /// Loads the configuration with each of `patches` applied as a JSON merge patch.
    pub fn load_settings(&self, patches: &[Value]) -> Result<Rc<Settings>> {
        self.load_patched_settings(patches).map(Rc::new)
    }

    fn load_patched_settings(&self, patches: &[Value]) -> Result<Settings> {
        let mut json = self.json.clone();
        for patch in patches {
            json_patch::merge(&mut json, patch);
        }
        let get_key = |name: &str| {
            let key = self
                .keys
                .get(name)
                .map_or(PLACEHOLDER_KEY, Secret::expose_secret);
            KEY_VARIABLES.contains(&name).then(|| key.to_owned())
        };
        Settings::from_bytes(json.to_string().as_bytes(), get_key).map_err(anyhow::Error::msg)
    }

    /// The rules of `redact` that are enabled in `settings`, except `hide_content_for`, which
    /// applies to whole traces.
    pub fn list_rules(&self, settings: &Settings) -> Result<Vec<RedactionRule>> {
        let mut sections = Vec::new();
        if settings.redact.secrets {
            sections.push(("redact.secrets".to_owned(), json!({"secrets": true})));
        }
        for kind in settings.redact.personal.iter().map(|kind| json!(kind)) {
            let name = format!("redact.personal: {}", kind.as_str().unwrap_or_default());
            sections.push((name, json!({"personal": [kind]})));
        }
        for (index, pattern) in self.json["redact"]["patterns"]
            .as_array()
            .into_iter()
            .flatten()
            .enumerate()
        {
            sections.push((
                format!("redact.patterns[{index}]"),
                json!({"patterns": [pattern]}),
            ));
        }
        if settings.redact.content == Content::Hide {
            sections.push(("redact.content".to_owned(), json!({"content": "hide"})));
        }
        sections
            .into_iter()
            .map(|(name, section)| self.load_rule(name, section))
            .collect()
    }

    /// The rule that `redact.hide_content_for` applies to a matching trace.
    pub fn load_tag_rule(&self) -> Result<RedactionRule> {
        self.load_rule("redact.hide_content_for".into(), json!({"content": "hide"}))
    }

    fn load_rule(&self, name: String, section: Value) -> Result<RedactionRule> {
        let no_rules =
            json!({"secrets": false, "personal": null, "patterns": null, "content": null});
        let settings =
            self.load_patched_settings(&[json!({"redact": no_rules}), json!({"redact": section})])?;
        Ok(RedactionRule { name, settings })
    }
}
