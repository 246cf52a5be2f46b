//! The shipped dashboard and alerts, against a real scrape.

use std::collections::BTreeSet;

use harness::envoy::{Envoy, LaunchConfig, resolve_project_path};
use stand_ins::http::{Call, build_url};

/// Returns the identifiers that start with `wholetrace_`.
fn extract_metric_names(text: &str) -> BTreeSet<&str> {
    let tokens =
        text.split(|character: char| !character.is_ascii_alphanumeric() && character != '_');
    tokens
        .filter(|token| token.starts_with("wholetrace_"))
        .collect()
}

#[tokio::test]
async fn dashboard_and_alert_metrics_need_no_token() {
    let envoy =
        Envoy::start_process(&LaunchConfig::new("sidecar").with_env("WHOLETRACE_TOKEN", "token"))
            .await;
    let scrape = Call::new_get(&build_url(envoy.ports.otlp, "/metrics"))
        .send_request()
        .await
        .to_text();
    let samples = scrape
        .lines()
        .filter(|line| line.starts_with("wholetrace_"));
    let scraped_names: BTreeSet<_> = samples.flat_map(extract_metric_names).collect();

    for file in [
        "envoy/monitoring/dashboard.json",
        "envoy/monitoring/alerts.yaml",
    ] {
        let text = std::fs::read_to_string(resolve_project_path(file)).unwrap();
        let referenced_names = extract_metric_names(&text);
        assert!(!referenced_names.is_empty(), "{file} uses no metric");
        let missing_names: Vec<_> = referenced_names.difference(&scraped_names).collect();
        assert!(
            missing_names.is_empty(),
            "{file} uses {missing_names:?}, but the scrape has only {scraped_names:?}"
        );
    }
}
