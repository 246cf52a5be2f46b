//! The settings that Istio and Envoy Gateway need. tests/gateway runs the real Envoy Gateway.

use harness::kubernetes::{Release, as_items, as_text};
use serde_json::json;

const IMAGE: &str = concat!(
    "oci://registry.example.com:5000/wholetrace:",
    env!("CARGO_PKG_VERSION")
);

#[test]
fn waypoint_filter_precedes_fault_delay() {
    assert_eq!(
        Release::new("istio-waypoint")
            .render_chart()
            .get("WasmPlugin", "wholetrace")["spec"]["phase"],
        "AUTHZ"
    );
}

#[test]
fn access_log_filter_names_provider() {
    for mode in ["istio-sidecars", "istio-waypoint"] {
        let objects = Release::new(mode).render_chart();
        let logging = &objects.get("Telemetry", "wholetrace")["spec"]["accessLogging"][0];
        assert_eq!(logging["providers"], json!([{"name": "envoy"}]));
    }
}

#[test]
fn private_registry_has_scheme_and_pull_secret() {
    let render_mode = |mode| {
        Release::new(mode)
            .with_values(json!({"imagePullSecrets": [{"name": "registry"}]}))
            .render_chart()
    };
    for objects in ["istio-sidecars", "istio-waypoint"].map(render_mode) {
        let plugin = &objects.get("WasmPlugin", "wholetrace")["spec"];
        assert_eq!(
            [&plugin["url"], &plugin["imagePullSecret"]],
            [IMAGE, "registry"]
        );
    }
    let objects = render_mode("envoy-gateway");
    let image =
        &objects.get("EnvoyExtensionPolicy", "wholetrace")["spec"]["wasm"][0]["code"]["image"];
    assert_eq!(
        [&image["url"], &image["pullSecretRef"]["name"]],
        [IMAGE, "registry"]
    );
}

#[test]
fn gateway_routes_only_required_paths() {
    let objects = Release::new("envoy-gateway").render_chart();
    let is_routed = |route, path: &str| {
        let rule = &objects.get("HTTPRoute", route)["spec"]["rules"][0];
        let matches_value = |kind, value: &str| match kind {
            "Exact" => path == value,
            _ => format!("{path}/").starts_with(&format!("{}/", value.trim_end_matches('/'))),
        };
        let mut paths = as_items(&rule["matches"]).iter().map(|rule| &rule["path"]);
        rule["matches"].is_null()
            || paths.any(|rule| matches_value(as_text(&rule["type"]), as_text(&rule["value"])))
    };
    for path in [
        "/v1/traces",
        "/",
        "/v1/traces/v1/traces",
        "/api/public/otel/v1/traces",
        "/wholetrace/status",
    ] {
        assert!(is_routed("wholetrace-otlp", path), "{path}");
    }
    for path in ["/other", "/metrics", "/ready"] {
        assert!(!is_routed("wholetrace-otlp", path), "{path}");
    }
    for path in [
        "/v1/x",
        "/openapi.json",
        "/openapi/v1.json",
        "/.well-known/oauth-protected-resource/v1/mcp",
    ] {
        assert!(is_routed("wholetrace-runtime", path), "{path}");
    }
    assert!(!is_routed("wholetrace-runtime", "/metrics"));
}
