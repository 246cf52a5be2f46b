//! The post-renderer patches the objects that the Runtime's release has, and fails when a patch has
//! no target.

use harness::kubernetes::{Objects, Release, as_items, find_container, find_variable};
use serde_json::{Value, json};

const GENERAL_HEADERS: &str = "OTEL_EXPORTER_OTLP_HEADERS";
const TRACES_HEADERS: &str = "OTEL_EXPORTER_OTLP_TRACES_HEADERS";
const TOKEN_HEADER: &str = "Authorization=Bearer $(WHOLETRACE_TOKEN)";
const POLICY: &str = "nylorun-runtime-worker";

fn is_port_listed(policy: &Value, port: u16) -> bool {
    as_items(&policy["spec"]["ingress"])
        .iter()
        .flat_map(|rule| as_items(&rule["ports"]))
        .any(|entry| entry["port"] == port)
}

fn get_runtime_container(objects: &Objects) -> &Value {
    find_container(objects.get("Deployment", "nylorun-runtime"), "runtime")
}

#[test]
fn ports_are_added_to_the_worker_policy() {
    for (mode, port) in [
        ("sidecar", 8080),
        ("istio-waypoint", 15008),
        ("istio-sidecars", 15090),
    ] {
        for is_older in [false, true] {
            let objects = Release::new(mode).render_chart_with_runtime(is_older);
            assert!(
                is_port_listed(objects.get("NetworkPolicy", POLICY), port),
                "{mode}, is_older={is_older}"
            );
        }
    }
}

#[test]
fn patch_without_target_fails() {
    let deployment = ("Deployment", "nylorun-runtime");
    let service = ("Service", "nylorun-runtime");
    let policy = ("NetworkPolicy", POLICY);
    let component_label = "/spec/template/metadata/labels/app.kubernetes.io~1component";
    let component_selector = "/spec/podSelector/matchLabels/app.kubernetes.io~1component";
    for (mode, (kind, name), pointer, replacement, expected_message) in [
        (
            "sidecar",
            policy,
            "/metadata/name",
            json!("other"),
            "no NetworkPolicy named nylorun-runtime-worker",
        ),
        (
            "istio-waypoint",
            policy,
            "/metadata/name",
            json!("other"),
            "Set runtime.networkPolicy",
        ),
        (
            "istio-sidecars",
            policy,
            component_selector,
            json!("other"),
            "does not select the pod",
        ),
        (
            "proxy",
            deployment,
            "/metadata/name",
            json!("other"),
            "no Deployment named nylorun-runtime",
        ),
        (
            "proxy",
            deployment,
            "/spec/template/spec/containers/0/name",
            json!("other"),
            "no container named runtime",
        ),
        (
            "sidecar",
            deployment,
            component_label,
            json!("other"),
            "runtime.podLabels",
        ),
        (
            "istio-waypoint",
            service,
            "/metadata/name",
            json!("other"),
            "no Service named nylorun-runtime",
        ),
        (
            "istio-sidecars",
            service,
            "/spec/ports/0/port",
            json!(80),
            "no port 4000",
        ),
    ] {
        let release = Release::new(mode);
        let mut objects = release.render_runtime(false);
        *objects.get_mut(kind, name).pointer_mut(pointer).unwrap() = replacement;
        let error = release.post_render(&objects).err();
        assert!(
            error
                .as_ref()
                .is_some_and(|error| error.contains(expected_message)),
            "{kind} {pointer}: {error:?}"
        );
    }
}

#[test]
fn policy_name_is_configurable() {
    let release =
        Release::new("sidecar").with_values(json!({"runtime": {"networkPolicy": "custom"}}));
    let mut objects = release.render_runtime(false);
    objects.get_mut("NetworkPolicy", POLICY)["metadata"]["name"] = json!("custom");
    assert!(is_port_listed(
        release
            .post_render(&objects)
            .unwrap()
            .get("NetworkPolicy", "custom"),
        8080
    ));
}

#[test]
fn policy_none_adds_no_policy() {
    let release =
        Release::new("sidecar").with_values(json!({"runtime": {"networkPolicy": "none"}}));
    let mut objects = release.render_runtime(false);
    objects.0.retain(|object| object["kind"] != "NetworkPolicy");
    let objects = release
        .post_render(&objects)
        .unwrap()
        .concat_objects(release.render_chart());
    assert_eq!(objects.iter_kind("NetworkPolicy").count(), 0);
}

#[test]
fn long_release_name_is_truncated() {
    let prefix = "a".repeat(39);
    let release = Release::new("sidecar")
        .with_values(json!({"runtime": {"release": format!("{prefix}-production")}}));
    let objects = release.render_chart_with_runtime(false);
    assert!(is_port_listed(
        objects.get("NetworkPolicy", &format!("{prefix}-runtime-worker")),
        8080
    ));
}

#[test]
fn sidecar_redirects_only_runtime_ingress_paths() {
    let release = Release::new("sidecar");
    let build_ingress = |services: [Value; 3]| {
        let paths = services.map(|service| json!({"path": "/", "backend": {"service": service}}));
        let rules = json!([{"host": "a.example.com"}, {"http": {"paths": paths}}]);
        let metadata = json!({"name": "public", "namespace": "nylorun"});
        json!({"apiVersion": "networking.k8s.io/v1", "kind": "Ingress", "metadata": metadata, "spec": {"rules": rules}})
    };
    let studio = json!({"name": "nylorun-studio", "port": {"name": "http"}});
    let runtime = json!({"name": "nylorun-runtime", "port": {"number": 4000}});
    let proxy = json!({"name": "wholetrace", "port": {"name": "http"}});
    let mut objects = release.render_runtime(false);
    objects
        .0
        .push(build_ingress([studio.clone(), runtime.clone(), runtime]));
    let patched_objects = release.post_render(&objects).unwrap();
    assert_eq!(
        *patched_objects.get("Ingress", "public"),
        build_ingress([studio, proxy.clone(), proxy])
    );
}

#[test]
fn existing_variables_are_fully_replaced() {
    let source = json!({"configMapKeyRef": {"name": "telemetry", "key": "sampler"}});
    let variables = json!([{"name": "OTEL_TRACES_SAMPLER", "valueFrom": source}, {"name": "WHOLETRACE_TOKEN", "value": "old"}]);
    let release =
        Release::new("sidecar").with_runtime_values(json!({"extraEnv": {"runtime": variables}}));
    let objects = release.render_chart_with_runtime(false);
    let runtime = get_runtime_container(&objects);
    assert_eq!(
        find_variable(runtime, "OTEL_TRACES_SAMPLER"),
        Some("always_off")
    );
    for entry in as_items(&runtime["env"]) {
        assert!(
            entry.get("value").is_none() || entry.get("valueFrom").is_none(),
            "{entry}"
        );
    }
}

/// The Runtime sends the general headers with its metrics too, and reads the headers for traces
/// only from 0.56 on.
#[test]
fn existing_otlp_headers_are_kept_for_metrics() {
    let variables = json!([{"name": GENERAL_HEADERS, "value": "api-key=metrics"}]);
    let release =
        Release::new("sidecar").with_runtime_values(json!({"extraEnv": {"runtime": variables}}));
    let mut objects = release.render_runtime(false);
    for (version, expected_headers) in [
        ("0.56.0-beta", [Some("api-key=metrics"), Some(TOKEN_HEADER)]),
        ("0.55.0-beta", [Some(TOKEN_HEADER), None]),
    ] {
        objects.get_mut("Deployment", "nylorun-runtime")["metadata"]["labels"]["app.kubernetes.io/version"] =
            json!(version);
        let patched_objects = release.post_render(&objects).unwrap();
        let headers = [GENERAL_HEADERS, TRACES_HEADERS]
            .map(|name| find_variable(get_runtime_container(&patched_objects), name));
        assert_eq!(headers, expected_headers, "{version}");
    }
}
