//! Validation of the chart's values, and the settings that reach the module.

use harness::envoy::{Envoy, LaunchConfig, resolve_project_path};
use harness::kubernetes::{Node, Objects, Release, as_items, as_text};
use serde_json::{Value, json};

use crate::MODES;

#[test]
fn invalid_value_error_names_key() {
    for (values, cause) in [
        (json!({"mode": "istio"}), "mode"),
        (json!({"image": null}), "image.repository"),
        (
            json!({"image": {"repository": "example.com/wholetrace:0.2.0"}}),
            "repository",
        ),
        (json!({"assembler": {"replicas": 2}}), "assembler"),
        (json!({"assemblers": {"replicas": 0}}), "replicas"),
        (
            json!({"runtime": {"captureContent": "false"}}),
            "captureContent",
        ),
        (
            json!({"config": {"redact": {"secret": false}}}),
            "config.redact.secret: expected one of",
        ),
        (
            json!({"config": {"sampling": {"rate": 0.5}}}),
            "config.sampling: expected one of",
        ),
        (
            json!({"config": {"journal": {"url": "http://shared"}}}),
            "config.journal.url",
        ),
        (
            json!({"journal": {"bucket": {"url": "https://b.example.com"}}}),
            "journal.bucket.region",
        ),
        (
            json!({"mode": "sidecar", "runtime": {"namespace": "other"}}),
            "the Runtime's namespace",
        ),
        (
            json!({"mode": "envoy-gateway", "monitoring": {"alerts": true}}),
            "monitoring.podMonitors",
        ),
    ] {
        let error = Release::new("proxy")
            .with_values(values.clone())
            .try_render_chart()
            .err();
        assert!(
            error.as_ref().is_some_and(|error| error.contains(cause)),
            "{values}: {error:?}"
        );
    }
}

/// As in a values file whose entries are all commented out.
#[test]
fn null_list_or_map_is_accepted() {
    for mode in MODES {
        let mut release = Release::new(mode);
        for name in [
            "config",
            "imagePullSecrets",
            "corsOrigins",
            "nodeSelector",
            "tolerations",
            "podAnnotations",
        ] {
            release.values[name] = Value::Null;
        }
        release.values["networkPolicy"] = json!({"exporters": null, "scrapers": null});
        release.values["monitoring"] = json!({"dashboard": true, "labels": null});
        let objects = release.render_chart_with_runtime(false);
        assert_eq!(
            objects.get("ConfigMap", "wholetrace")["data"],
            json!({"assembler.yaml": "{}", "edge.yaml": "{}"})
        );
    }
}

#[test]
fn chart_version_matches_image() {
    let chart =
        std::fs::read_to_string(resolve_project_path("envoy/helm/wholetrace/Chart.yaml")).unwrap();
    let chart: Value = serde_norway::from_str(&chart).unwrap();
    assert_eq!(
        [&chart["version"], &chart["appVersion"]],
        [env!("CARGO_PKG_VERSION"); 2]
    );
}

/// The launch configs of the release's launchers, and of an edge with the module config that a mesh
/// or gateway would supply.
fn build_launches(node: &mut Node, objects: &Objects) -> Vec<LaunchConfig> {
    let workloads = objects
        .iter_kind("StatefulSet")
        .chain(objects.iter_kind("Deployment"));
    let workloads =
        workloads.filter(|workload| workload.to_string().contains("wholetrace-install"));
    let mut launches: Vec<_> = workloads
        .map(|workload| node.create_pod(workload, as_text(&workload["metadata"]["name"])))
        .collect();

    let istio_configs = objects.iter_kind("WasmPlugin").map(|plugin| {
        let names = as_items(&plugin["spec"]["vmConfig"]["env"])
            .iter()
            .map(|variable| variable["name"].clone());
        (&plugin["spec"]["pluginConfig"], names.collect::<Value>())
    });
    let gateway_configs = objects
        .iter_kind("EnvoyExtensionPolicy")
        .map(|policy| &policy["spec"]["wasm"][0]);
    for (config, names) in istio_configs
        .chain(gateway_configs.map(|wasm| (&wasm["config"], wasm["env"]["hostKeys"].clone())))
    {
        assert_eq!(config["redact"]["personal"], json!(["email"]));
        let edge = LaunchConfig::new("edge")
            .with_env("WHOLETRACE_CONFIG", config)
            .with_env("WHOLETRACE_OTLP_PORT", 4318);
        launches.push(as_items(&names).iter().fold(edge, |edge, name| {
            edge.with_env(as_text(name).to_owned().leak(), "token")
        }));
    }
    launches
}

#[tokio::test]
async fn quoted_config_loads_in_every_mode() {
    let config = json!({
        "ingest": {"encoding": "json"},
        "assemble": {"memory": 268_435_456},
        "redact": {"personal": ["email"], "patterns": ["it's \\d+: \"#\\$(X)\\{\\{"]},
        "sample": {"rate": 0.5},
        "propagate": {"tags": {"glassray.customer": {"header": "x-customer"}}},
    });
    for mode in MODES {
        let values = json!({"config": config, "corsOrigins": ["https://a.example.com", "http://localhost:3000"]});
        let objects = Release::new(mode)
            .with_values(values)
            .render_chart_with_runtime(false);
        let mut node = Node::new(objects.clone());
        node.set_secret(
            "wholetrace",
            &[("GLASSRAY_API_KEY", "key"), ("RUNTIME_API_KEY", "key")],
        );
        let launches = build_launches(&mut node, &objects);
        assert_eq!(launches.len(), if mode == "sidecar" { 1 } else { 2 });
        for (mut launch, version) in launches
            .into_iter()
            .flat_map(|launch| [(launch.clone(), "1.36"), (launch, "1.40")])
        {
            launch.binary = resolve_project_path(&format!("target/tools/envoy-{version}"));
            let mut envoy = Envoy::spawn_launcher(&launch.with_assemblers(&[1]), "validate");
            assert!(
                envoy.wait_for_exit().await.success(),
                "{mode} on {version}: {}",
                envoy.read_log()
            );
        }
    }
}
