//! The pod specs that the chart renders.

use std::collections::BTreeSet;

use harness::kubernetes::{
    Node, Objects, Release, as_items, as_text, find_container, find_variable, get_pod_template,
    iter_containers,
};
use serde_json::{Value, json};

use crate::MODES;

fn iter_workloads(objects: &Objects) -> impl Iterator<Item = &Value> {
    ["Deployment", "StatefulSet", "Pod"]
        .into_iter()
        .flat_map(|kind| objects.iter_kind(kind))
}

#[test]
fn content_capture_is_opt_in() {
    for mode in MODES {
        let get_capture_variables = |values| {
            let objects = Release::new(mode)
                .with_values(values)
                .render_chart_with_runtime(false);
            let runtime = find_container(objects.get("Deployment", "nylorun-runtime"), "runtime");
            assert_eq!(
                find_variable(runtime, "OTEL_TRACES_SAMPLER"),
                Some("always_off")
            );
            let value = |name| {
                find_variable(
                    runtime,
                    &format!("OTEL_INSTRUMENTATION_GENAI_CAPTURE_{name}"),
                )
                .map(String::from)
            };
            ["CONTENT", "MESSAGE_CONTENT"].map(value)
        };
        assert_eq!(get_capture_variables(json!({})), [None, None], "{mode}");
        assert_eq!(
            get_capture_variables(json!({"runtime": {"captureContent": true}})).map(Option::unwrap),
            ["SPAN_ONLY", "true"]
        );
    }
}

/// The kubelet refuses a container under `runAsNonRoot` whose image runs as root, as Envoy's and
/// ours do.
#[test]
fn containers_have_uid_and_pull_secret() {
    for mode in MODES {
        let objects = Release::new(mode)
            .with_values(json!({"imagePullSecrets": [{"name": "registry"}]}))
            .render_chart_with_runtime(true);
        let is_wholetrace_container = |container: &&Value| {
            as_text(&container["name"]).starts_with("wholetrace") || container["name"] == "check"
        };
        let wholetrace_containers: Vec<_> = iter_workloads(&objects)
            .flat_map(|pod| {
                iter_containers(pod)
                    .filter(is_wholetrace_container)
                    .map(move |wholetrace_containers| (pod, wholetrace_containers))
            })
            .collect();
        assert!(wholetrace_containers.len() >= 3, "{mode}");
        for (pod, container) in wholetrace_containers {
            let spec = &get_pod_template(pod)["spec"];
            assert!(
                container["securityContext"]["runAsUser"].as_u64() > Some(0),
                "{mode}: {container}"
            );
            assert!(
                spec["securityContext"]["fsGroup"].is_u64(),
                "a new volume belongs to root"
            );
            assert_eq!(spec["imagePullSecrets"], json!([{"name": "registry"}]));
        }
    }
}

#[test]
fn sidecar_follows_init_and_receives_ingress() {
    let ingress = json!({"ingress": {"enabled": true, "host": "agents.example.com"}});
    let objects = Release::new("sidecar")
        .with_runtime_values(ingress)
        .render_chart_with_runtime(false);
    let names: Vec<_> = iter_containers(objects.get("Deployment", "nylorun-runtime"))
        .map(|container| &container["name"])
        .collect();
    assert_eq!(names, ["wholetrace-install", "wholetrace", "runtime"]);
    let path = &objects.get("Ingress", "nylorun-runtime")["spec"]["rules"][0]["http"]["paths"][0];
    assert_eq!(
        path["backend"]["service"],
        json!({"name": "wholetrace", "port": {"name": "http"}})
    );
}

#[test]
fn token_is_shared_across_namespaces() {
    let release = Release {
        namespace: "tracing",
        ..Release::new("envoy-gateway")
    };
    let objects = release
        .with_values(json!({"runtime": {"namespace": "ai"}}))
        .render_chart_with_runtime(false);
    let tokens: Vec<_> = objects
        .iter_kind("Secret")
        .filter(|secret| secret["metadata"]["name"] == "wholetrace-token")
        .collect();
    let namespaces: BTreeSet<_> = tokens
        .iter()
        .map(|secret| as_text(&secret["metadata"]["namespace"]))
        .collect();
    assert_eq!(
        Vec::from_iter(namespaces),
        ["ai", "envoy-gateway-system", "tracing"]
    );
    let node = Node::new(objects.clone());
    assert!(
        tokens
            .iter()
            .all(|secret| secret["data"] == tokens[0]["data"])
    );
    let header = format!(
        "Authorization=Bearer {}",
        node.get_secret("wholetrace-token", "WHOLETRACE_TOKEN")
    );
    let runtime = find_container(objects.get("Deployment", "nylorun-runtime"), "runtime");
    let entries: Vec<_> = as_items(&runtime["env"])
        .iter()
        .filter(|entry| entry.to_string().contains("WHOLETRACE_TOKEN"))
        .collect();
    let variables = node.resolve_variables(&json!({"env": entries}), "pod");
    assert!(variables.contains(&("OTEL_EXPORTER_OTLP_HEADERS".into(), header)));
}

#[test]
fn bucket_prefix_is_stable_per_replica() {
    let values = json!({"journal": {"bucket": {"url": "https://b.s3.example.com/journals/", "region": "eu-west-1"}}});
    let url = |mode, kind, name, pod| {
        let objects = Release::new(mode)
            .with_values(values.clone())
            .render_chart_with_runtime(false);
        assert!(
            !objects
                .0
                .iter()
                .any(|object| object.to_string().contains("wholetrace-journal")),
            "a journal volume is rendered in addition to the bucket"
        );
        let mut node = Node::new(objects.clone());
        node.set_secret(
            "wholetrace",
            &[
                ("AWS_ACCESS_KEY_ID", "id"),
                ("AWS_SECRET_ACCESS_KEY", "secret"),
            ],
        );
        let variables =
            node.resolve_variables(find_container(objects.get(kind, name), "wholetrace"), pod);
        variables
            .into_iter()
            .find(|(name, _)| name == "WHOLETRACE_BUCKET_URL")
            .unwrap()
            .1
    };
    let base = "https://b.s3.example.com/journals/nylorun";
    assert_eq!(
        url("proxy", "StatefulSet", "wholetrace-assemblers", "pod-1"),
        format!("{base}/pod-1")
    );
    assert_eq!(
        url("sidecar", "Deployment", "nylorun-runtime", "pod-1"),
        format!("{base}/wholetrace-sidecar")
    );
}

#[test]
fn scale_down_is_ordered_with_grace_period() {
    let objects = Release::new("proxy").render_chart();
    let assemblers = objects.get("StatefulSet", "wholetrace-assemblers");
    assert_eq!(assemblers["spec"]["podManagementPolicy"], "OrderedReady");
    let drain_seconds: u64 = find_variable(
        find_container(assemblers, "wholetrace"),
        "WHOLETRACE_DRAIN_SECONDS",
    )
    .unwrap()
    .parse()
    .unwrap();
    assert!(
        get_pod_template(assemblers)["spec"]["terminationGracePeriodSeconds"].as_u64()
            > Some(drain_seconds + 25)
    );
    assert_eq!(
        as_items(&assemblers["spec"]["volumeClaimTemplates"]).len(),
        1
    );
}
