//! Handles a config file that is empty at startup, when there is no last valid version in memory.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use crate::settings::{
    EMPTY_FILE_ERROR, JournalLocation, ParsedFiles, PluginConfig, Variables, WatchedFile,
};

/// How long a program that rewrites the config file may leave it empty or incomplete.
pub const REWRITE_TIMEOUT: Duration = Duration::from_secs(6);
const POLL_INTERVAL: Duration = Duration::from_millis(200);

/// Waits up to [`REWRITE_TIMEOUT`] for an empty config file. Fails if it stays empty and had
/// settings in the last run.
pub async fn check_empty_config(variables: &Variables) -> Result<()> {
    let file = WatchedFile::Config;
    let Some(path) = variables.file_paths.get(&file) else {
        return Ok(());
    };
    let is_empty = || {
        ParsedFiles::default()
            .with_contents(file, &WatchedFile::read_contents(path))
            .is_ok_and(|files| files.overlay.is_none())
    };
    let age = fs::metadata(path)
        .and_then(|metadata| metadata.modified())
        .ok()
        .and_then(|time| time.elapsed().ok());
    let deadline = Instant::now() + REWRITE_TIMEOUT.saturating_sub(age.unwrap_or_default());
    if is_empty() {
        while is_empty() && Instant::now() < deadline {
            tokio::time::sleep(POLL_INTERVAL).await;
        }
        // Lets a write in progress finish.
        tokio::time::sleep(POLL_INTERVAL).await;
    }
    if is_empty() {
        let had_settings = matches!(&variables.state_directory, Some(Ok(directory)) if get_marker_path(directory).exists());
        ensure!(!had_settings, "{file}: {EMPTY_FILE_ERROR}");
        log!("{file} is empty or has only comments, so it sets nothing");
    }
    Ok(())
}

/// Records for the next start whether the config file has settings. The marker needs a journal
/// directory.
pub fn record_file_use(plugin: &PluginConfig) {
    let Some(JournalLocation::Directory(directory)) = &plugin.journal else {
        return;
    };
    let marker = get_marker_path(directory);
    let result = match (plugin.files.has_settings(), marker.exists()) {
        (true, false) => fs::write(&marker, ""),
        (false, true) => fs::remove_file(&marker),
        _ => Ok(()),
    };
    if let Err(error) = result {
        log!("cannot update {}: {error}", marker.display());
    }
}

fn get_marker_path(state_directory: &Path) -> PathBuf {
    state_directory.join("run/config-file-has-settings")
}
