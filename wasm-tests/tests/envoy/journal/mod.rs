//! The journal, through the launcher.

mod failures;
pub mod kills;
mod restarts;
mod soak;
mod traffic;

use std::fs;
use std::path::PathBuf;

use harness::envoy::{Envoy, LaunchConfig};
use serde_json::json;
use stand_ins::wait::wait_until;

/// The launcher's own defaults, with a tag.
pub fn apply_journal_defaults(launch: LaunchConfig) -> LaunchConfig {
    let propagate_config = json!({"tags": {"glassray.customer": {"value": "acme"}}});
    launch
        .with_journal()
        .with_env("WHOLETRACE_ASSEMBLE", "")
        .with_env("WHOLETRACE_PROPAGATE", propagate_config)
}

pub async fn wait_for_journal_health(envoy: &Envoy, health: &str) {
    wait_until(&format!("the journal to be {health}"), async || {
        envoy.get_status().await["journal"]["health"] == health
    })
    .await;
}

/// Sorted by name.
fn list_journal_objects(envoy: &Envoy) -> Vec<PathBuf> {
    let mut paths: Vec<_> = fs::read_dir(envoy.launch.get_state_dir().join("journal"))
        .unwrap()
        .flatten()
        .map(|entry| entry.path())
        .collect();
    paths.sort();
    paths
}
