//! Settings, as Envoy loads them.

use harness::cpu::reserve_cpu;
use harness::envoy::{Envoy, LaunchConfig};
use serde_json::json;
use stand_ins::glassray;

use crate::fixture::Fixture;

#[tokio::test]
async fn invalid_config_error_names_key() {
    let _cpu = reserve_cpu().await;
    let build_launch = |changes| LaunchConfig::new("sidecar").with_config(changes);
    let cases = [
        (
            build_launch(json!({"assemble": {"setle": "1s"}})),
            ["assemble.setle", "settle"],
        ),
        (
            build_launch(json!({"assemble": {"memory": "plenty"}})),
            ["assemble.memory", "MiB"],
        ),
        (
            build_launch(json!({"ingest": {"encoding": "xml"}})),
            ["ingest.encoding", "protobuf"],
        ),
        (
            build_launch(json!({"ingest": null})),
            ["ingest", "assemblers"],
        ),
        (
            build_launch(json!({"ingest": {"api_key_env": "RUNTIME_API_KEY"}})),
            ["ingest.api_key_env", "RUNTIME_API_KEY"],
        ),
    ];
    for (launch, substrings) in cases {
        let mut envoy = Envoy::spawn_launcher(&launch, "serve");
        assert!(!envoy.wait_for_exit().await.success());
        assert!(
            !envoy.find_log_lines(&substrings).is_empty(),
            "no line has {substrings:?}"
        );
    }
}

#[tokio::test]
async fn units_are_parsed_and_keys_not_exposed() {
    let config_changes = json!({"assemble": {"idle": "1h30m", "retain": "90s", "memory": "64Mi"}, "receive": {"max_body": "4 MB"}});
    let fixture = Fixture::start_with_launch(|launch| {
        launch
            .with_config(config_changes)
            .with_backfill(true)
            .with_env("GLASSRAY_API_KEY", format!("{}\n", glassray::KEY))
            .with_env("WHOLETRACE_TOKEN", "stand-in-token\n")
    })
    .await;
    fixture
        .wait_for_complete_trace(&fixture.export_turn(1).await)
        .await;
    fixture
        .envoy
        .wait_for_metric("budget_bytes", 64 << 20)
        .await;
    assert_eq!(
        fixture
            .envoy
            .find_log_lines(&["wholetrace", env!("CARGO_PKG_VERSION")])
            .len(),
        1,
        "expected one log line at startup"
    );
    for output in [
        fixture.envoy.read_log(),
        fixture.envoy.get_status().await.to_string(),
        fixture
            .envoy
            .send_admin_request("GET", "/config_dump")
            .await
            .to_text(),
    ] {
        assert!(!output.contains("stand-in-"), "a key is exposed");
    }
}
