//! An invalid setting stops the program before Envoy starts, with one line that names the variable.

use std::net::TcpListener;

use futures_util::future::select_all;
use harness::envoy::{Envoy, LaunchConfig};
use serde_json::json;
use stand_ins::http::{Call, build_url, find_free_port};
use stand_ins::wait::wait_until;
use tempfile::NamedTempFile;

use super::assert_launch_is_refused;
use crate::fixture::Fixture;

#[tokio::test]
async fn second_instance_on_same_ports_is_refused() {
    let fixture = Fixture::start_with_defaults().await;
    let second_launch = fixture
        .envoy
        .launch
        .clone()
        .with_env("WHOLETRACE_ADMIN_PORT", find_free_port());
    assert_launch_is_refused(
        &second_launch,
        &[
            "WHOLETRACE_OTLP_PORT",
            &fixture.envoy.ports.otlp.to_string(),
        ],
    )
    .await;
    fixture
        .wait_for_complete_trace(&fixture.export_turn(1).await)
        .await;
}

#[tokio::test]
async fn concurrent_start_refuses_one_instance() {
    let launch = LaunchConfig::new("sidecar");
    let launches = [
        launch
            .clone()
            .with_env("WHOLETRACE_ADMIN_PORT", find_free_port()),
        launch,
    ];
    let mut instances = launches.map(|launch| Envoy::spawn_launcher(&launch, "serve"));
    let (status, refused_index, _) = select_all(
        instances
            .iter_mut()
            .map(|instance| Box::pin(instance.wait_for_exit())),
    )
    .await;
    assert_eq!(status.code(), Some(2));
    assert!(
        instances[refused_index]
            .read_log()
            .contains("WHOLETRACE_OTLP_PORT")
    );
    wait_until("the other instance to start Envoy", async || {
        instances[1 - refused_index]
            .read_log()
            .contains("Envoy is process")
    })
    .await;
}

#[tokio::test]
async fn port_in_use_is_reported() {
    let conflicting_listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = conflicting_listener
        .local_addr()
        .unwrap()
        .port()
        .to_string();
    for name in [
        "WHOLETRACE_PORT",
        "WHOLETRACE_OTLP_PORT",
        "WHOLETRACE_GRPC_PORT",
        "WHOLETRACE_ADMIN_PORT",
    ] {
        assert_launch_is_refused(
            &LaunchConfig::new("sidecar").with_env(name, &port),
            &[name, &port, "in use"],
        )
        .await;
    }
    let launch = LaunchConfig::new("sidecar");
    let duplicate_port_launch = launch
        .clone()
        .with_env("WHOLETRACE_GRPC_PORT", launch.ports.otlp);
    assert_launch_is_refused(
        &duplicate_port_launch,
        &["WHOLETRACE_OTLP_PORT", "WHOLETRACE_GRPC_PORT"],
    )
    .await;
}

#[tokio::test]
async fn invalid_variable_is_reported_with_cause() {
    for (name, value, cause) in [
        ("WHOLETRACE_ASSEMBLE", r#"{"setle": "1s"}"#, "`settle`"),
        (
            "WHOLETRACE_ASSEMBLE",
            r#"{"memory": "plenty"}"#,
            "assemble.memory",
        ),
        ("WHOLETRACE_ASSEMBLE", "{settle: 1s}", "JSON object"),
        (
            "WHOLETRACE_PROPAGATE",
            r#"{"tags": {"a.b": {"header": "no good"}}}"#,
            "a header name",
        ),
        ("WHOLETRACE_CONFIG", r#"{"ingets": {}}"#, "`ingest`"),
        ("WHOLETRACE_PORT", "tcp://127.0.0.1:8080", "1 to 65535"),
        ("WHOLETRACE_WORKERS", "0", "positive integer"),
        ("WHOLETRACE_ASSEMBLERS", "localhost", "host:port"),
        ("WHOLETRACE_WASM", "/dev/null", "no module"),
        ("WHOLETRACE_STATE_DIR", "/dev/null/state", "Not a directory"),
        ("WHOLETRACE_CONFIG_FILE", "no-such-file", "No such file"),
        ("GLASSRAY_API_KEY", "", "OpenTelemetry source"),
        ("GLASSRAY_API_KEY", "Bearer key", "no spaces"),
        ("GLASSRAY_API_KEY_FILE", "/dev/null", "empty"),
        ("GLASSRAY_URL", "localhost", "a URL"),
        ("GLASSRAY_ENCODING", "xml", "protobuf or json"),
        ("RUNTIME_URL", "https://localhost", "plain HTTP"),
        ("ENVOY", "no-such-program", "no Envoy"),
    ] {
        assert_launch_is_refused(
            &LaunchConfig::new("sidecar").with_env(name, value),
            &[name, cause],
        )
        .await;
    }
    let bucket = LaunchConfig::new("sidecar").with_env(
        "WHOLETRACE_BUCKET_URL",
        build_url(find_free_port(), "/bucket"),
    );
    assert_launch_is_refused(&bucket, &["WHOLETRACE_BUCKET_REGION"]).await;
    assert_launch_is_refused(
        &bucket.with_env("AWS_REGION", "us-east-1"),
        &["AWS_ACCESS_KEY_ID"],
    )
    .await;
    let tls = LaunchConfig::new("sidecar")
        .with_env("GLASSRAY_URL", "https://localhost")
        .with_env("GLASSRAY_CA_FILE", "/dev/null");
    assert_launch_is_refused(&tls, &["GLASSRAY_CA_FILE"]).await;
}

#[tokio::test]
async fn invalid_config_file_error_names_key() {
    let file = NamedTempFile::new().unwrap();
    for (text, cause) in [
        ("assemble:\n  setle: 1s", "assemble.setle"),
        ("asemble: {settle: 1s}", "`assemble`"),
        ("assemble: {settle: 1s}\nassemble: {idle: 1m}", "duplicate"),
        ("assemble: [", "YAML or JSON"),
        ("just some words", "sections"),
        ("receive: {port: 1}", "WHOLETRACE_OTLP_PORT"),
        ("ingest: {cluster: elsewhere}", "ingest.cluster"),
        ("ingest: {api_key_env: MY_KEY}", "GLASSRAY_API_KEY"),
    ] {
        std::fs::write(&file, text).unwrap();
        let launch =
            LaunchConfig::new("sidecar").with_env("WHOLETRACE_CONFIG_FILE", file.path().display());
        assert_launch_is_refused(&launch, &["WHOLETRACE_CONFIG_FILE", cause]).await;
    }
}

#[tokio::test]
async fn config_cannot_disable_token() {
    let launch = LaunchConfig::new("sidecar").with_env("WHOLETRACE_TOKEN", "token");
    let ingest = json!({"cluster": "glassray", "url": build_url(find_free_port(), ""), "api_key_env": "GLASSRAY_API_KEY"});
    let config = json!({"receive": {"port": launch.ports.otlp}, "ingest": ingest});
    let envoy = Envoy::start_process(&launch.with_env("WHOLETRACE_CONFIG", config)).await;
    let status = Call::new("GET", &build_url(envoy.ports.otlp, "/wholetrace/status"));
    assert_eq!(status.clone().send_request().await.status, 401);
    assert_eq!(
        status
            .with_bearer_token("token")
            .send_request()
            .await
            .status,
        200
    );

    let file = NamedTempFile::new().unwrap();
    std::fs::write(&file, "receive: {token_env: null}").unwrap();
    let launch = LaunchConfig::new("sidecar").with_env("WHOLETRACE_TOKEN", "token");
    let launch = launch.with_env("WHOLETRACE_CONFIG_FILE", file.path().display());
    assert_launch_is_refused(
        &launch,
        &[
            "WHOLETRACE_CONFIG_FILE",
            "receive.token_env",
            "WHOLETRACE_TOKEN",
        ],
    )
    .await;
}
