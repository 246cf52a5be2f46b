//! The module's configuration: built from the variables, merged with the config file, and
//! validated.

use std::path::PathBuf;

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde_json::{Value, json};
use wholetrace::config::{ConfigError, Settings, Sources};
use wholetrace::http::Secret;

use super::address::Url;
use super::files::{ParsedFiles, WatchedFile};
use super::role::Role;
use super::sources::collect_sources;
use super::variables::{KEY_VARIABLES, Variables};

/// The value of `journal.url` that selects the state directory.
const DIRECTORY_URL: &str = "http://journal";

/// The endpoint of the cluster `journal`.
#[derive(Clone, PartialEq)]
pub enum JournalLocation {
    Directory(PathBuf),
    Remote(Url),
}

pub struct PluginConfig {
    /// The configuration as JSON. It contains no key.
    pub config_json: String,
    /// `config_json` as the module will parse it, with a placeholder for each key that is not set.
    pub settings: Settings,
    pub files: ParsedFiles,
    pub sources: Sources,
    /// The endpoint of the cluster `glassray`.
    pub glassray_url: Url,
    pub journal: Option<JournalLocation>,
}

impl PluginConfig {
    pub fn new(variables: &Variables, files: ParsedFiles) -> Result<Self> {
        let overlay = files.overlay.clone().unwrap_or_else(|| json!({}));
        let base = build_base_config(variables, &overlay);
        let mut config = base.clone();
        json_patch::merge(&mut config, &overlay);
        let attribute_error = |error: ConfigError| {
            let is_in_base = load_settings(&base, variables, &files)
                .err()
                .is_some_and(|other| other == error);
            let base_sources = collect_sources(variables, &json!({}));
            let variable = base_sources
                .get_source(&error.path)
                .unwrap_or("WHOLETRACE_CONFIG");
            anyhow!(
                "{}: {error}",
                if is_in_base {
                    variable.into()
                } else {
                    WatchedFile::Config.to_string()
                }
            )
        };
        let settings = load_settings(&config, variables, &files).map_err(attribute_error)?;
        check_overlay(&overlay, &settings, variables).context(WatchedFile::Config)?;

        let parse_origin = |key, url| {
            Url::from_origin(url).with_context(|| format!("{key}: expected a valid host and port"))
        };
        let glassray = match settings
            .ingest
            .as_ref()
            .filter(|_| overlay.pointer("/ingest/url").is_some())
        {
            Some(ingest) => parse_origin("ingest.url", &ingest.url).context(WatchedFile::Config)?,
            None => variables.glassray_url.clone(),
        };
        let journal = match settings
            .journal
            .as_ref()
            .filter(|journal| journal.cluster == "journal")
        {
            Some(journal) if journal.url.to_string() == DIRECTORY_URL => {
                let directory = variables
                    .state_directory
                    .clone()
                    .context("journal.url needs WHOLETRACE_STATE_DIR")?;
                Some(JournalLocation::Directory(
                    directory.map_err(anyhow::Error::msg)?,
                ))
            }
            Some(journal) => Some(JournalLocation::Remote(parse_origin(
                "journal.url",
                &journal.url,
            )?)),
            None => None,
        };
        let sources = collect_sources(variables, &overlay);
        Ok(Self {
            config_json: config.to_string(),
            settings,
            files,
            sources,
            glassray_url: glassray,
            journal,
        })
    }

    /// Fails if a required key or CA file is missing. `run --print` requires neither.
    pub fn check_keys_and_certificates(&self, variables: &Variables) -> Result<()> {
        let is_journal_tls =
            matches!(&self.journal, Some(JournalLocation::Remote(url)) if url.is_tls);
        for (is_used, name, path) in [
            (
                self.glassray_url.is_tls && variables.role != Role::Edge,
                "GLASSRAY_CA_FILE",
                &variables.glassray_ca_file,
            ),
            (
                is_journal_tls,
                "WHOLETRACE_BUCKET_CA_FILE",
                &variables.bucket_ca_file,
            ),
        ] {
            let has_certificates = || {
                std::fs::read(path)
                    .is_ok_and(|pem| String::from_utf8_lossy(&pem).contains("-----BEGIN"))
            };
            ensure!(
                !is_used || has_certificates(),
                "no PEM certificates at {}: set {name}",
                path.display()
            );
        }
        let is_missing = |name: &&'static str| {
            !variables.has_key(name)
                && self
                    .settings
                    .iter_key_variables()
                    .any(|(_, variable_name)| variable_name == *name)
        };
        match KEY_VARIABLES.into_iter().find(is_missing) {
            Some("GLASSRAY_API_KEY") => {
                bail!(
                    "set GLASSRAY_API_KEY or GLASSRAY_API_KEY_FILE to the key of an OpenTelemetry \
                     source in Glassray"
                )
            }
            Some(name) => bail!("set {name}, which the configuration names"),
            None => Ok(()),
        }
    }
}

fn build_base_config(variables: &Variables, overlay: &Value) -> Value {
    let is_assembler = variables.role != Role::Edge;
    let mut config = variables.config.clone().unwrap_or_else(|| {
        let mut sections = json!({
            "receive": {"port": variables.otlp_address.port()},
            "propagate": variables.propagate,
            "assemble": variables.assemble,
            "ingest": is_assembler.then(|| json!({
                "cluster": "glassray",
                "url": variables.glassray_url.to_string(),
                "api_key_env": "GLASSRAY_API_KEY",
                "encoding": variables.glassray_encoding,
            })),
            "runtime": (is_assembler && variables.has_key("RUNTIME_API_KEY")).then(|| json!({
                "cluster": "runtime",
                "url": format!("http://{}", variables.runtime_host),
                "api_key_env": "RUNTIME_API_KEY",
            })),
            "assemblers": (!variables.assemblers.is_empty()).then(|| json!({"cluster": "assemblers"})),
        });
        if let Some(sections) = sections.as_object_mut() {
            sections.retain(|_, section| !section.is_null());
        }
        sections
    });
    let receive = &mut config["receive"];
    if receive.is_null() {
        *receive = json!({});
    }
    if receive.is_object()
        && receive["token_env"].is_null()
        && variables.has_key("WHOLETRACE_TOKEN")
    {
        receive["token_env"] = json!("WHOLETRACE_TOKEN");
    }
    let has_default = variables.bucket.is_some() || variables.state_directory.is_some();
    if is_assembler
        && config.get("journal").is_none()
        && (has_default || overlay.pointer("/journal/url").is_some())
    {
        let url = variables
            .bucket
            .as_ref()
            .map_or(DIRECTORY_URL.into(), |bucket| bucket.url.to_string());
        config["journal"] = json!({"cluster": "journal", "url": url});
    }
    config
}

fn load_settings(
    config: &Value,
    variables: &Variables,
    files: &ParsedFiles,
) -> Result<Settings, ConfigError> {
    let read_key = |name: &str| {
        let key = files.keys.get(name).or(variables.keys.get(name));
        Some(key.map_or("key", Secret::expose_secret).to_owned())
    };
    let settings = Settings::from_bytes(config.to_string().as_bytes(), read_key)?;
    if let Some((path, _)) = settings
        .iter_key_variables()
        .find(|(_, name)| !KEY_VARIABLES.contains(name))
    {
        return Err(ConfigError::new(
            path,
            format!("expected one of {}", KEY_VARIABLES.join(", ")),
        ));
    }
    if variables.has_key("WHOLETRACE_TOKEN") && settings.bearer_token.is_none() {
        return Err(ConfigError::new(
            "receive.token_env",
            "expected WHOLETRACE_TOKEN, which is set and would be ignored",
        ));
    }
    match variables.otlp_address.port() {
        port if port == settings.receive.port => Ok(settings),
        port => {
            let message = format!(
                "expected {port}, which is WHOLETRACE_OTLP_PORT, got {}",
                settings.receive.port
            );
            Err(ConfigError::new("receive.port", message))
        }
    }
}

/// Rejects an `overlay` that names a cluster that this Envoy lacks, which the module cannot detect.
fn check_overlay(overlay: &Value, settings: &Settings, variables: &Variables) -> Result<()> {
    let clusters = [
        ("glassray", variables.role != Role::Edge),
        ("runtime", true),
        ("assemblers", !variables.assemblers.is_empty()),
        (
            "journal",
            settings
                .journal
                .as_ref()
                .is_some_and(|journal| journal.cluster == "journal"),
        ),
    ];
    let clusters: Vec<_> = clusters
        .into_iter()
        .filter_map(|(name, exists)| exists.then_some(name))
        .collect();
    for (name, section) in overlay.as_object().into_iter().flatten() {
        let is_defined = section["cluster"]
            .as_str()
            .is_none_or(|cluster| clusters.contains(&cluster));
        ensure!(
            is_defined,
            "{name}.cluster: expected one of {}",
            clusters.join(", ")
        );
    }
    Ok(())
}
