//! The status pages, the log and the metrics report why a turn was not delivered.

use std::collections::BTreeSet;

use harness::envoy::resolve_project_path;
use serde_json::json;
use stand_ins::otlp::to_hex;

use crate::fixture::{Fixture, generate_turn, sleep_past_settle};
use crate::search::build_trace_path;

async fn assert_cause_is_reported(fixture: &Fixture, trace_id: &[u8], cause: &[&str]) {
    fixture.envoy.wait_for_log(cause).await;
    sleep_past_settle().await;
    for path in ["/wholetrace/status", &build_trace_path(trace_id)] {
        let page = fixture
            .envoy
            .build_call("GET", path)
            .with_header("accept", "text/html")
            .send_request()
            .await
            .to_text();
        assert!(
            cause.iter().all(|token| page.contains(token)),
            "{cause:?} is not in {page}"
        );
    }
    assert_eq!(
        fixture.envoy.find_log_lines(cause).len(),
        1,
        "expected one log line for all retries"
    );
}

#[tokio::test]
async fn invalid_ingest_key_is_reported() {
    let fixture =
        Fixture::start_with_launch(|launch| launch.with_env("GLASSRAY_API_KEY", "mistyped-key"))
            .await;
    let turn = fixture.export_turn(1).await;
    assert_cause_is_reported(&fixture, &turn.trace_id, &["ingest.api_key_env", "401"]).await;
    assert!(!fixture.envoy.read_log().contains("mistyped-key"));
}

#[tokio::test]
async fn stopped_ingest_is_reported() {
    let mut fixture = Fixture::start_with_defaults().await;
    fixture.ingest.stop_server().await;
    let turn = fixture.export_turn(1).await;
    assert_cause_is_reported(&fixture, &turn.trace_id, &["ingest.cluster"]).await;
}

#[tokio::test]
async fn unclosed_turn_is_reported() {
    let fixture = Fixture::start_with_config(json!({"assemble": {"idle": "2s"}})).await;
    let turn = generate_turn(1);
    fixture.envoy.export_spans(turn.steps()).await;
    assert_cause_is_reported(
        &fixture,
        &turn.trace_id,
        &[&to_hex(&turn.trace_id), &turn.id, "invoke_agent"],
    )
    .await;
}

/// The names of the module's and Envoy's metrics in `text`.
fn extract_metric_names(text: &str) -> BTreeSet<&str> {
    let tokens =
        text.split(|character: char| !character.is_ascii_alphanumeric() && character != '_');
    tokens
        .filter(|token| token.starts_with("wholetrace_") || token.starts_with("envoy_"))
        .collect()
}

#[tokio::test]
async fn dashboard_and_alert_metrics_are_exported() {
    let fixture = Fixture::start_with_defaults().await;
    fixture.export_turn(1).await;
    fixture.envoy.wait_for_metric("traces_delivered", 1).await;
    let scrape = fixture
        .envoy
        .build_call("GET", "/metrics")
        .send_request()
        .await
        .to_text();
    let scraped_names = extract_metric_names(&scrape);
    for file in ["dashboard.json", "alerts.yaml"] {
        let text =
            std::fs::read_to_string(resolve_project_path("envoy/monitoring").join(file)).unwrap();
        let referenced_names = extract_metric_names(&text);
        assert!(
            !referenced_names.is_empty() && referenced_names.is_subset(&scraped_names),
            "{file} uses {:?}",
            referenced_names.difference(&scraped_names)
        );
    }
}
