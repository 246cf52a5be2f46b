//! The monitoring objects.

use std::fs;

use harness::envoy::resolve_project_path;
use harness::kubernetes::{Objects, Release, build_tool_command, run_command};
use serde_json::{Value, json};
use tempfile::TempDir;

fn render_chart_with_monitoring(mode: &str) -> Objects {
    let monitoring = json!({"podMonitors": true, "alerts": true, "dashboard": true, "labels": {"release": "kps"}});
    Release::new(mode)
        .with_values(json!({"monitoring": monitoring}))
        .render_chart()
}

#[test]
fn alerts_and_dashboard_match_shipped_files() {
    let read_file =
        |name| fs::read_to_string(resolve_project_path("envoy/monitoring").join(name)).unwrap();
    let objects = render_chart_with_monitoring("proxy");
    let (rules, dashboard) = (
        objects.get("PrometheusRule", "wholetrace"),
        objects.get("ConfigMap", "wholetrace-dashboard"),
    );
    assert_eq!(
        rules["spec"],
        serde_norway::from_str::<Value>(&read_file("alerts.yaml")).unwrap()
    );
    assert_eq!(
        dashboard["data"]["wholetrace.json"],
        read_file("dashboard.json")
    );
    for object in objects.iter_kind("PodMonitor").chain([rules, dashboard]) {
        assert_eq!(object["metadata"]["labels"]["release"], "kps");
    }
}

#[test]
fn failed_open_edge_fires_alert() {
    for objects in
        ["istio-sidecars", "istio-waypoint", "envoy-gateway"].map(render_chart_with_monitoring)
    {
        // The Prometheus Operator names a job after its PodMonitor.
        objects.get("PodMonitor", "wholetrace-edges");
        let series = |name, instance, value| {
            let series =
                format!(r#"{name}{{job="nylorun/wholetrace-edges", instance="{instance}"}}"#);
            json!({"series": series, "values": format!("{value}+0x10")})
        };
        let test = json!({"rule_files": ["rules.json"], "tests": [{
            "interval": "1m",
            "input_series": [
                series("up", "without", 1),
                series("up", "down", 0),
                series("up", "with", 1),
                series("wholetrace_spans_accepted", "with", 0),
            ],
            "promql_expr_test": [{
                "expr": r#"count by (instance) (ALERTS{alertname="WholetraceModuleMissing", alertstate="firing"})"#,
                "eval_time": "6m",
                "exp_samples": [{"labels": r#"{instance="without"}"#, "value": 1}],
            }],
        }]});
        let directory = TempDir::new().unwrap();
        fs::write(
            directory.path().join("rules.json"),
            objects.get("PrometheusRule", "wholetrace")["spec"].to_string(),
        )
        .unwrap();
        fs::write(directory.path().join("test.json"), test.to_string()).unwrap();
        run_command(
            build_tool_command("promtool")
                .args(["test", "rules"])
                .arg(directory.path().join("test.json")),
        );
    }
}
