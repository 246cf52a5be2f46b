//! The config for a self-managed Envoy, used with `wholetrace store`.

use std::fs;
use std::path::Path;

use harness::envoy::{
    Envoy, LaunchConfig, build_program_command, get_module_path, resolve_project_path,
};
use serde_json::{Value, json};
use stand_ins::glassray::{Glassray, IngestOptions};
use stand_ins::http::{TlsIdentity, find_free_port};
use stand_ins::otlp::to_hex;
use stand_ins::runtime::{self, Runtime};
use stand_ins::wait::wait_until;
use tempfile::TempDir;

/// The shipped file with its addresses and paths changed, and the admin port that the harness
/// needs.
fn load_minimal_bootstrap(
    launch: &LaunchConfig,
    runtime_port: u16,
    ingest_port: u16,
    directory: &Path,
) -> Value {
    let mut text = fs::read_to_string(resolve_project_path("envoy/minimal/envoy.yaml")).unwrap();
    let ports = [
        (4318, launch.ports.otlp),
        (8080, launch.ports.public_port),
        (4000, runtime_port),
        (443, ingest_port),
    ];
    let ports = ports.map(|(shipped_text, port)| {
        (
            format!("port_value: {shipped_text} "),
            format!("port_value: {port} "),
        )
    });
    let other_replacements = [
        ("app.glassray.ai", "localhost".into()),
        (
            r#""journal": {"#,
            format!(
                r#""receive": {{"port": {}}}, "journal": {{"#,
                launch.ports.otlp
            ),
        ),
        ("/etc/ssl/certs", directory.display().to_string()),
        ("/var/lib/wholetrace", directory.display().to_string()),
        (
            "/opt/wholetrace/wholetrace.wasm",
            get_module_path().display().to_string(),
        ),
    ];
    for (shipped_text, local_text) in ports.into_iter().chain(
        other_replacements.map(|(shipped_text, local_text)| (shipped_text.into(), local_text)),
    ) {
        assert!(text.contains(&shipped_text), "{shipped_text}");
        text = text.replace(&shipped_text, &local_text);
    }
    let mut bootstrap: Value = serde_norway::from_str(&text).unwrap();
    bootstrap["admin"] = json!({"address": {"socket_address": {"address": "127.0.0.1", "port_value": launch.ports.admin}}});
    bootstrap
}

#[tokio::test]
async fn minimal_config_survives_kill() {
    let (directory, identity) = (
        TempDir::new().unwrap(),
        TlsIdentity::new("localhost").unwrap(),
    );
    fs::write(
        directory.path().join("ca-certificates.crt"),
        &identity.authority_pem,
    )
    .unwrap();
    let ingest = Glassray::start_server(IngestOptions {
        tls: Some(identity),
        ..IngestOptions::default()
    })
    .await;
    let runtime = Runtime::start_server(find_free_port()).await;
    let mut store = tokio::process::Command::from(build_program_command());
    let _store = store
        .arg("store")
        .arg(directory.path())
        .kill_on_drop(true)
        .spawn()
        .unwrap();
    wait_until("the store", async || {
        directory.path().join("run/store.sock").exists()
    })
    .await;
    let launch = LaunchConfig::new("sidecar");
    let bootstrap = load_minimal_bootstrap(&launch, runtime.port, ingest.port, directory.path());
    let mut envoy =
        Envoy::start_process(&launch.with_bootstrap_patch(move |rendered_bootstrap| {
            rendered_bootstrap.clone_from(&bootstrap)
        }))
        .await;

    let status = envoy
        .build_call("GET", "/wholetrace/status")
        .with_header("host", "rebind.example");
    let export = envoy
        .build_call("POST", "/v1/traces")
        .with_header("origin", "null")
        .with_header("content-type", "application/json");
    for web_page_call in [status, export] {
        assert_eq!(web_page_call.send_request().await.status, 403);
    }

    let reply = runtime::build_message_call(envoy.ports.public_port, "s1")
        .send_request()
        .await;
    let turn = runtime.list_turns("s1").remove(0);
    assert!(
        reply
            .get_header("traceresponse")
            .contains(&to_hex(&turn.trace_id)),
        "{reply:?}"
    );
    wait_until("the edge span", async || {
        !envoy.get_trace_status(&turn.trace_id).await.is_null()
    })
    .await;
    envoy.export_spans(turn.steps()).await;
    envoy.restart_process().await;
    envoy.export_spans(std::slice::from_ref(turn.root())).await;

    wait_until("the complete turn", async || {
        ingest.lock_store().has_spans(&turn.trace_id, &turn.spans)
    })
    .await;
    let store = ingest.lock_store();
    assert_eq!(
        (
            store.attempts.len(),
            store.traces[&turn.trace_id].list_edge_spans().len()
        ),
        (1, 1)
    );
}
