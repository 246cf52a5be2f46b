//! A changed config file or key file applies with no restart.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::PathBuf;
use std::slice::from_ref;
use std::time::{Duration, Instant};

use harness::envoy::{LaunchConfig, Signal, resolve_project_path};
use http_body_util::BodyExt;
use serde_json::json;
use stand_ins::glassray::{self, Glassray, IngestOptions};
use stand_ins::http::build_url;
use stand_ins::runtime;
use stand_ins::turn::{TurnGenerator, TurnShape};
use tempfile::TempDir;

use super::{assert_secret_is_not_exposed, wait_for_launcher_log};
use crate::fixture::{
    Fixture, assert_spans_stored_once, assert_turns_are_complete, collect_spans, generate_turn,
};
use crate::pushes::open_event_stream;

/// One file, as Kubernetes mounts it: a link through `..data`, which is a link that each update
/// replaces.
struct MountedFile(TempDir);

impl MountedFile {
    fn new(text: &str) -> Self {
        let mounted_file = Self(TempDir::new().unwrap());
        symlink("..data/file", mounted_file.path()).unwrap();
        mounted_file.replace_atomically(text);
        mounted_file
    }

    fn path(&self) -> PathBuf {
        self.0.path().join("file")
    }

    fn replace_atomically(&self, text: &str) {
        let (version, link) = (
            TempDir::new_in(&self.0).unwrap().keep(),
            self.0.path().join("..data_tmp"),
        );
        fs::write(version.join("file"), text).unwrap();
        symlink(version, &link).unwrap();
        fs::rename(link, self.0.path().join("..data")).unwrap();
    }
}

async fn assert_key_reload_delivers_backlog(
    configure_launch: impl FnOnce(LaunchConfig) -> LaunchConfig,
) {
    let key = MountedFile::new("mistyped-key");
    let fixture = Fixture::start_with_launch(|launch| {
        configure_launch(launch)
            .with_env("GLASSRAY_API_KEY", "")
            .with_env("GLASSRAY_API_KEY_FILE", key.path().display())
    })
    .await;
    let stream = open_event_stream(&fixture, "agent").await;
    let turns = TurnGenerator::new(1).generate_turns(50, &TurnShape::default());
    fixture.envoy.export_spans(&collect_spans(&turns)).await;
    fixture
        .envoy
        .wait_for_log(&["401", "(GLASSRAY_API_KEY_FILE)"])
        .await;

    let start = Instant::now();
    key.replace_atomically(&format!("{}\n", glassray::KEY));
    wait_for_launcher_log(
        &fixture.envoy,
        "applied the change to GLASSRAY_API_KEY_FILE",
        1,
    )
    .await;
    assert!(start.elapsed() < Duration::from_secs(10));
    assert_spans_stored_once(&fixture.ingest, &collect_spans(&turns)).await;
    assert_eq!(
        fixture
            .envoy
            .get_stat("listener_manager.listener_modified")
            .await,
        0,
        "a listener was drained"
    );
    fixture.runtime.resume_turn("agent");
    stream
        .into_body()
        .collect()
        .await
        .expect("the stream ends cleanly");
    for secret in ["mistyped-key", glassray::KEY] {
        assert_secret_is_not_exposed(&fixture.envoy, secret).await;
    }
}

#[tokio::test]
async fn key_reload_delivers_backlog_without_draining() {
    assert_key_reload_delivers_backlog(|launch| launch).await;
}

#[tokio::test]
async fn key_reload_works_on_envoy_1_36() {
    assert_key_reload_delivers_backlog(|launch| {
        launch.with_env(
            "ENVOY",
            resolve_project_path("target/tools/envoy-1.36").display(),
        )
    })
    .await;
}

#[tokio::test]
async fn invalid_file_keeps_last_valid_config() {
    let (config, key) = (
        MountedFile::new("assemble:\n  memory: 64MiB\n"),
        MountedFile::new("mistyped-key"),
    );
    let mut fixture = Fixture::start_with_launch(|launch| {
        let launch = launch
            .with_env("WHOLETRACE_CONFIG_FILE", config.path().display())
            .with_env("WHOLETRACE_TOKEN", "token");
        launch.with_env("RUNTIME_API_KEY_FILE", key.path().display())
    })
    .await;
    fixture
        .envoy
        .wait_for_metric("budget_bytes", 64 << 20)
        .await;
    let (open_turn, recorded_turn) = (generate_turn(1), generate_turn(2));
    fixture.runtime.record_turns(from_ref(&recorded_turn));
    fixture.envoy.export_spans(open_turn.steps()).await;
    let _stream = open_event_stream(&fixture, "agent").await;

    fs::write(config.path(), "assemble: {memroy: 32MiB}").unwrap();
    wait_for_launcher_log(&fixture.envoy, "WHOLETRACE_CONFIG_FILE: assemble.memroy", 1).await;
    key.replace_atomically(runtime::KEY);
    wait_for_launcher_log(
        &fixture.envoy,
        "applied the change to RUNTIME_API_KEY_FILE",
        1,
    )
    .await;
    fs::remove_file(key.path()).unwrap();
    wait_for_launcher_log(&fixture.envoy, "RUNTIME_API_KEY_FILE: cannot read", 1).await;
    let backfill = json!({"session": recorded_turn.session, "turn": recorded_turn.id});
    assert_eq!(
        fixture
            .envoy
            .build_call("POST", "/wholetrace/backfill")
            .with_json(&backfill)
            .send_request()
            .await
            .status,
        200
    );
    assert_eq!(fixture.envoy.get_metric("budget_bytes").await, 64 << 20);

    // The second value restores the settings that the open stream still references.
    for mib in [32, 64] {
        config
            .replace_atomically(&json!({"assemble": {"memory": format!("{mib}MiB")}}).to_string());
        fixture
            .envoy
            .wait_for_metric("budget_bytes", mib << 20)
            .await;
    }
    config.replace_atomically("journal: {url: 'http://localhost/other'}");
    wait_for_launcher_log(&fixture.envoy, "needs a restart", 1).await;
    fixture.envoy.export_spans(from_ref(open_turn.root())).await;
    fixture.wait_for_complete_trace(&open_turn).await;
    wait_for_launcher_log(&fixture.envoy, "assemble.memroy", 1).await;
    assert!(
        fixture
            .envoy
            .signal_launcher_and_wait(Signal::TERM)
            .await
            .success()
    );
}

#[tokio::test]
async fn ingest_url_reload_updates_cluster() {
    let config = MountedFile::new("");
    let mut fixture = Fixture::start_with_launch(|launch| {
        launch.with_env("WHOLETRACE_CONFIG_FILE", config.path().display())
    })
    .await;
    fixture.ingest.stop_server().await;
    let turn = fixture.export_turn(1).await;
    let other_ingest = Glassray::start_server(IngestOptions::default()).await;
    config.replace_atomically(&format!(
        "ingest:\n  url: {}\n",
        build_url(other_ingest.port, "")
    ));
    assert_turns_are_complete(&other_ingest, &[turn]).await;
}
