//! The launcher and its Envoy exit together.

use std::net::TcpStream;

use harness::envoy::{Envoy, LaunchConfig, Signal};
use serde_json::json;
use stand_ins::wait::wait_until;
use tempfile::NamedTempFile;
use tokio::signal::unix::{SignalKind, signal};

use super::object_store_client::ObjectStoreClient;
use super::wait_for_launcher_log;
use crate::fixture::Fixture;

#[tokio::test]
async fn launcher_and_envoy_exit_together() {
    let mut envoy = Envoy::start_process(&LaunchConfig::new("sidecar").with_journal()).await;
    envoy.signal_launcher_and_wait(Signal::KILL).await;
    assert!(TcpStream::connect(("127.0.0.1", envoy.ports.otlp)).is_err());
    envoy.restart_process().await;
    assert_eq!(
        envoy.signal_envoy_and_wait(Signal::KILL).await.code(),
        Some(137)
    );
}

#[tokio::test]
async fn draining_assembler_is_unready_but_serves_journal() {
    let launch = LaunchConfig::new("assembler")
        .with_journal()
        .with_env("WHOLETRACE_DRAIN_SECONDS", 8);
    let (launch, object_client) =
        ObjectStoreClient::add_listener(launch.clone().with_assemblers(&[launch.ports.otlp]), "");
    let mut envoy = Envoy::start_process(&launch).await;
    envoy.signal_launcher(Signal::TERM);
    wait_until("the health check to fail", async || {
        envoy
            .build_call("GET", "/ready")
            .send_request()
            .await
            .status
            == 503
    })
    .await;
    envoy.signal_launcher(Signal::INT);
    assert_eq!(
        object_client
            .put_object("test", "written while stopping")
            .await,
        200
    );
    assert!(envoy.wait_for_exit().await.success());
    wait_for_launcher_log(&envoy, "flushing", 1).await;
}

#[tokio::test]
async fn incomplete_flush_exits_1() {
    // If the tests run under nohup, the launcher would inherit an ignored SIGHUP. It inherits no
    // handler.
    drop(signal(SignalKind::hangup()).unwrap());
    let mut fixture = Fixture::start_with_launch(|launch| {
        launch.with_env("WHOLETRACE_ASSEMBLE", json!({"settle": "10m"}))
    })
    .await;
    fixture.ingest.stop_server().await;
    fixture.export_turn(1).await;
    assert_eq!(
        fixture
            .envoy
            .signal_launcher_and_wait(Signal::HUP)
            .await
            .code(),
        Some(1)
    );
    wait_for_launcher_log(&fixture.envoy, "the flush did not finish", 1).await;
}

#[tokio::test]
async fn invalid_module_terminates_launcher() {
    let (module, config) = (NamedTempFile::new().unwrap(), NamedTempFile::new().unwrap());
    std::fs::write(&module, b"\0asm, and then no module").unwrap();
    let launch = LaunchConfig::new("sidecar").with_env("WHOLETRACE_WASM", module.path().display());
    for launch in [
        launch.clone(),
        launch.with_env("WHOLETRACE_CONFIG_FILE", config.path().display()),
    ] {
        let mut envoy = Envoy::spawn_launcher(&launch, "serve");
        assert!(!envoy.wait_for_exit().await.success());
        assert!(
            envoy.read_log().lines().count() < 25,
            "{}",
            envoy.read_log()
        );
    }
}
