//! Reloads the config file and the key files.
//!
//! They are read by path each second and compared by content, so it does not matter how one is
//! replaced: in place, by a rename, or by a symlink swap as Kubernetes does.
//!
//! The first half of a config file is often valid by itself. So a change that removes a setting
//! must be stable for [`REWRITE_TIMEOUT`] before it applies.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use serde_json::json;

use super::discovery::Discovery;
use super::empty_file::{self, REWRITE_TIMEOUT};
use crate::settings::{PluginConfig, Variables, WatchedFile, removes_settings};

const POLL_INTERVAL: Duration = Duration::from_secs(1);

pub type FileContents = BTreeMap<WatchedFile, Result<String, String>>;
/// The validation error of each file whose current contents are not in use.
type Rejections = BTreeMap<WatchedFile, String>;

pub fn read_files(paths: &BTreeMap<WatchedFile, PathBuf>) -> FileContents {
    paths
        .iter()
        .map(|(file, path)| (*file, WatchedFile::read_contents(path)))
        .collect()
}

/// Applies changes to the files, and keeps `current` equal to the plugin that Envoy runs. `handled`
/// is the contents at startup. Returns only if Envoy rejects the initial configuration.
pub async fn watch_files(
    variables: &Variables,
    discovery: &Discovery,
    current: &mut PluginConfig,
    mut handled: FileContents,
) -> Result<Infallible> {
    discovery
        .wait_for_acceptance()
        .await
        .context("check WHOLETRACE_WASM")?;
    let mut applied = handled.clone();
    let mut previous = handled.clone();
    let mut changed_at = Instant::now();
    let mut rejections = Rejections::new();
    loop {
        tokio::time::sleep(POLL_INTERVAL).await;
        let paths = variables.file_paths.clone();
        // On another thread, so that a blocked read does not delay shutdown.
        let contents = tokio::task::spawn_blocking(move || read_files(&paths)).await?;
        if contents != previous {
            // A write may be in progress until two consecutive reads are equal.
            previous = contents;
            changed_at = Instant::now();
            continue;
        }
        if contents == handled {
            continue;
        }
        let mut change = ConfigChange::from_contents(variables, current, &applied, &contents);
        let is_removal = change
            .plugin
            .as_ref()
            .is_some_and(|next| removes_settings(&current.files, &next.files));
        if is_removal && changed_at.elapsed() < REWRITE_TIMEOUT {
            continue;
        }
        handled = contents;

        let mut is_status_stale = change.rejections != rejections;
        if let Some(next) = change.plugin {
            match discovery
                .push_config(variables, &next, join_rejections(&change.rejections))
                .await
            {
                Ok(()) => {
                    let names: Vec<_> =
                        change.contents.keys().map(WatchedFile::to_string).collect();
                    log!("applied the change to {}", names.join(" and "));
                    empty_file::record_file_use(&next);
                    *current = next;
                    applied.append(&mut change.contents);
                    is_status_stale = false;
                }
                Err(error) => {
                    change.rejections.extend(
                        change
                            .contents
                            .keys()
                            .map(|file| (*file, format!("{file}: {error:#}"))),
                    );
                    is_status_stale = true;
                }
            }
        }
        for (_, cause) in change
            .rejections
            .iter()
            .filter(|(file, cause)| rejections.get(file) != Some(cause))
        {
            log!("{cause}. The last good one stays in use");
        }
        if is_status_stale
            && let Err(error) = discovery
                .push_config(variables, current, join_rejections(&change.rejections))
                .await
        {
            log!("cannot update rejected_change in the status: {error:#}");
        }
        rejections = change.rejections;
    }
}

/// The files that differ from those in use, partitioned into valid and rejected.
#[derive(Default)]
struct ConfigChange {
    /// With all of `contents` applied. `None` if there are none.
    plugin: Option<PluginConfig>,
    contents: FileContents,
    rejections: Rejections,
}

impl ConfigChange {
    /// Validates one file at a time, so that an error in one does not block a new key in another.
    fn from_contents(
        variables: &Variables,
        current: &PluginConfig,
        applied: &FileContents,
        contents: &FileContents,
    ) -> Self {
        let mut change = Self::default();
        for (file, content) in contents
            .iter()
            .filter(|(file, content)| applied.get(file) != Some(content))
        {
            match rebuild_plugin(
                variables,
                change.plugin.as_ref().unwrap_or(current),
                *file,
                content,
            ) {
                Ok(plugin) => {
                    change.plugin = Some(plugin);
                    change.contents.insert(*file, content.clone());
                }
                Err(error) => {
                    change.rejections.insert(*file, format!("{error:#}"));
                }
            }
        }
        change
    }
}

fn join_rejections(rejections: &Rejections) -> Option<String> {
    let causes: Vec<_> = rejections.values().map(String::as_str).collect();
    (!causes.is_empty()).then(|| causes.join(". "))
}

fn rebuild_plugin(
    variables: &Variables,
    current: &PluginConfig,
    file: WatchedFile,
    content: &Result<String, String>,
) -> Result<PluginConfig> {
    let plugin = PluginConfig::new(
        variables,
        current.files.clone().with_contents(file, content)?,
    )?;
    let is_same_journal = json!(plugin.settings.journal) == json!(current.settings.journal);
    ensure!(
        is_same_journal,
        "{file}: journal: a change to this section needs a restart"
    );
    plugin
        .check_keys_and_certificates(variables)
        .context(file)?;
    Ok(plugin)
}
