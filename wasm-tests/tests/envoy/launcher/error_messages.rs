//! Under the launcher, the module's error messages name the variable to fix and the requested URL.

use harness::envoy::{Envoy, LaunchConfig};
use serde_json::json;
use stand_ins::http::{build_url, find_free_port};

use crate::fixture::{Fixture, generate_turn};

#[tokio::test]
async fn ingest_error_names_variable_and_url() {
    let fixture =
        Fixture::start_with_launch(|launch| launch.with_env("GLASSRAY_API_KEY", "mistyped-key"))
            .await;
    fixture.export_turn(1).await;
    fixture
        .envoy
        .wait_for_log(&[
            "401",
            "(GLASSRAY_API_KEY)",
            &build_url(fixture.ingest.port, "/"),
        ])
        .await;

    let unreachable_url = build_url(find_free_port(), "/v1/traces");
    let fixture =
        Fixture::start_with_launch(|launch| launch.with_env("GLASSRAY_URL", &unreachable_url))
            .await;
    fixture.export_turn(1).await;
    fixture
        .envoy
        .wait_for_log(&["GLASSRAY_URL", &unreachable_url])
        .await;
}

#[tokio::test]
async fn runtime_error_names_variable_and_url() {
    let unreachable_url = build_url(find_free_port(), "");
    for (name, value, substrings) in [
        (
            "RUNTIME_API_KEY",
            "mistyped-key",
            ["(RUNTIME_API_KEY)", "401"],
        ),
        (
            "RUNTIME_URL",
            &unreachable_url,
            ["RUNTIME_URL", &unreachable_url],
        ),
    ] {
        let fixture =
            Fixture::start_with_launch(|launch| launch.with_backfill(true).with_env(name, value))
                .await;
        let call = fixture
            .envoy
            .build_call("POST", "/wholetrace/backfill")
            .with_json(&json!({"session": "s", "turn": generate_turn(1).id}));
        let reply_text = call.send_request().await.to_text();
        assert!(
            substrings
                .iter()
                .all(|substring| reply_text.contains(substring)),
            "{reply_text}"
        );
    }
}

#[tokio::test]
async fn assembler_error_names_variable() {
    let edge =
        Envoy::start_process(&LaunchConfig::new("edge").with_assemblers(&[find_free_port()])).await;
    let reply_text = edge
        .build_call("GET", "/wholetrace/traces/4bf92f3577b34da6a3ce929d0e0e4736")
        .send_request()
        .await
        .to_text();
    assert!(reply_text.contains("WHOLETRACE_ASSEMBLERS"), "{reply_text}");
}
