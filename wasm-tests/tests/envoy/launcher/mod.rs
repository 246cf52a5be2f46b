//! The `wholetrace` program.

mod commands;
mod directory;
mod error_messages;
mod lifetime;
pub mod object_store_client;
mod refusals;
mod reloading;

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use harness::envoy::{Envoy, LaunchConfig};
use stand_ins::wait::wait_until;

/// Asserts that the program exits immediately, with a line that contains all of `substrings`.
/// Returns that line.
pub async fn assert_launch_is_refused(launch: &LaunchConfig, substrings: &[&str]) -> String {
    let mut envoy = Envoy::spawn_launcher(launch, "serve");
    wait_until("the program's first line", async || {
        envoy.read_log().ends_with('\n')
    })
    .await;
    assert!(
        !envoy.read_log().contains("wholetrace: proxying"),
        "the program started, and did not refuse with {substrings:?}"
    );
    let status = envoy.wait_for_exit().await;
    let log = envoy.read_log();
    assert_eq!((status.code(), log.lines().count()), (Some(2), 1), "{log}");
    assert!(
        substrings.iter().all(|substring| log.contains(substring)),
        "{substrings:?} is not in {log}"
    );
    log
}

/// Waits until the launcher has logged `text` `expected_count` times.
async fn wait_for_launcher_log(envoy: &Envoy, text: &str, expected_count: usize) {
    let is_match = |line: &&str| line.starts_with("wholetrace: ") && line.contains(text);
    wait_until(&format!("{text:?} {expected_count} times"), async || {
        envoy.read_log().lines().filter(is_match).count() == expected_count
    })
    .await;
}

/// Requires `secret` in no log, config dump, status, command line or temporary file.
pub async fn assert_secret_is_not_exposed(envoy: &Envoy, secret: &str) {
    let mut outputs = vec![envoy.read_log(), envoy.get_status().await.to_string()];
    for path in ["/config_dump?include_eds", "/server_info"] {
        let reply = envoy.send_admin_request("GET", path).await;
        assert_eq!(reply.status, 200);
        outputs.push(reply.to_text());
    }
    for pid in [envoy.get_envoy_pid(), envoy.launcher_pid()] {
        outputs.push(fs::read_to_string(format!("/proc/{pid}/cmdline")).unwrap());
    }
    outputs.extend(
        list_files_recursively(envoy.temporary_dir())
            .iter()
            .map(|path| fs::read_to_string(path).unwrap()),
    );
    for text in outputs {
        assert_eq!(text.lines().find(|line| line.contains(secret)), None);
    }
}

fn list_files_recursively(directory: &Path) -> Vec<PathBuf> {
    let paths = fs::read_dir(directory)
        .unwrap()
        .map(|entry| entry.unwrap().path());
    paths
        .flat_map(|path| {
            if path.is_dir() {
                list_files_recursively(&path)
            } else {
                vec![path]
            }
        })
        .collect()
}

fn read_file_mode(path: &Path) -> u32 {
    fs::metadata(path).unwrap().permissions().mode() & 0o777
}
