//! Required connections are allowed, existing ones stay allowed, and no others are opened.

use harness::kubernetes::{Release, as_items, as_text, find_container, find_variable};
use serde_json::{Value, json};

use crate::MODES;
use crate::cluster::{Cluster, Pod, TUNNEL_PORT};

/// Calls `check_cluster` for every mode with a newer and an older Runtime, then with custom names
/// and in a separate namespace.
fn for_each_cluster(check_cluster: impl Fn(&Release, &Cluster, bool)) {
    for mode in MODES {
        let same_namespace_release = Release::new(mode).with_values(
            json!({"assemblers": {"replicas": 2}, "monitoring": {"podMonitors": true}}),
        );
        let other_namespace_release = Release {
            name: "traces",
            namespace: if mode == "sidecar" { "ai" } else { "tracing" },
            ..same_namespace_release.clone()
        };
        let other_namespace_release = other_namespace_release
            .with_values(json!({"runtime": {"release": "agents", "namespace": "ai"}}));
        for (release, is_older) in [
            (&same_namespace_release, false),
            (&same_namespace_release, true),
            (&other_namespace_release, false),
        ] {
            println!("{mode} in {}, older: {is_older}", release.namespace);
            check_cluster(
                release,
                &Cluster::new(release.render_chart_with_runtime(is_older)),
                is_older,
            );
        }
    }
}

fn get_runtime_deployment<'a>(release: &Release, cluster: &'a Cluster) -> &'a Value {
    cluster.objects.get(
        "Deployment",
        &format!("{}-runtime", release.runtime_release()),
    )
}

fn is_wholetrace_object(object: &Value) -> bool {
    object["metadata"]["labels"]["app.kubernetes.io/name"] == "wholetrace"
}

fn build_external_pod() -> Pod {
    Pod::new("elsewhere", json!({}))
}

/// Each address that the rendered objects give a pod, with that pod.
fn list_configured_connections(release: &Release, cluster: &Cluster) -> Vec<(Pod, String)> {
    let (objects, runtime) = (&cluster.objects, get_runtime_deployment(release, cluster));
    let endpoint = find_variable(
        find_container(runtime, "runtime"),
        "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT",
    )
    .unwrap();
    let mut connections = vec![(Pod::from_object(runtime), endpoint.to_owned())];
    let workloads = objects
        .iter_kind("StatefulSet")
        .chain(objects.iter_kind("Deployment"));
    for workload in workloads.filter(|workload| is_wholetrace_object(workload)) {
        let addresses = ["RUNTIME_URL", "WHOLETRACE_ASSEMBLERS"]
            .map(|name| find_variable(find_container(workload, "wholetrace"), name));
        connections
            .extend(addresses.map(|address| (Pod::from_object(workload), address.unwrap().into())));
    }
    connections.extend(objects.iter_kind("Pod").map(|test| {
        (
            Pod::from_object(test),
            as_text(&find_container(test, "check")["command"][3]).into(),
        )
    }));
    for plugin in objects.iter_kind("WasmPlugin") {
        let name = as_text(&plugin["spec"]["pluginConfig"]["assemblers"]["cluster"]);
        let ["outbound", port, "", host] = name.split('|').collect::<Vec<_>>()[..] else {
            panic!("{name}")
        };
        connections.push((
            cluster.gateway.clone().unwrap_or(Pod::from_object(runtime)),
            format!("{host}:{port}"),
        ));
    }
    for route in objects.iter_kind("HTTPRoute") {
        let backend = &route["spec"]["rules"][0]["backendRefs"][0];
        let namespace = as_text(
            backend
                .get("namespace")
                .unwrap_or(&route["metadata"]["namespace"]),
        );
        let address = format!(
            "{}.{namespace}.svc:{}",
            as_text(&backend["name"]),
            backend["port"]
        );
        connections.push((cluster.gateway.clone().unwrap(), address));
    }
    connections
}

#[test]
fn required_connections_are_allowed() {
    for_each_cluster(|release, cluster, _| {
        let service_host = format!("{}.{}.svc", release.name, release.namespace);
        let public_address = match release.mode() {
            "proxy" | "sidecar" => format!("{service_host}:8080"),
            "envoy-gateway" => format!("{}-public.envoy-gateway-system.svc:443", release.name),
            _ => format!(
                "{}-runtime.{}.svc:4000",
                release.runtime_release(),
                release.runtime_namespace()
            ),
        };
        let runtime = Pod::from_object(get_runtime_deployment(release, cluster));
        let build_meshed_pod = |namespace| {
            Pod::new(
                namespace,
                json!({"istio.io/dataplane-mode": runtime.labels["istio.io/dataplane-mode"]}),
            )
        };
        let mut connections = list_configured_connections(release, cluster);
        connections.push((build_meshed_pod("elsewhere"), public_address));
        connections.extend([4317, 4318].map(|port| {
            (
                build_meshed_pod(release.runtime_namespace()),
                format!("{service_host}:{port}"),
            )
        }));
        connections.push((
            runtime.clone(),
            format!("{}-gateway:4100", release.runtime_release()),
        ));
        for (source, address) in connections {
            assert!(
                cluster.is_reachable(&source, &address),
                "{source:?} cannot reach {address}"
            );
        }

        for monitor in cluster
            .objects
            .iter_kind("PodMonitor")
            .map(|monitor| &monitor["spec"])
        {
            let endpoint = &monitor["podMetricsEndpoints"][0];
            let port = match (
                endpoint["relabelings"][0]["replacement"].as_str(),
                as_text(&endpoint["port"]),
            ) {
                (Some(address), _) => address.trim_start_matches("$1:").parse().unwrap(),
                (_, "otlp-http") => 4318,
                (_, "http-envoy-prom") => 15090,
                (_, "metrics") => 19001,
                (_, name) => panic!("no port is named {name}"),
            };
            for pod in cluster.select_pods(
                as_text(&monitor["namespaceSelector"]["matchNames"][0]),
                &monitor["selector"],
            ) {
                assert!(
                    cluster.is_connection_allowed(&build_meshed_pod("monitoring"), &pod, port),
                    "{pod:?} cannot be scraped on {port}"
                );
            }
        }
    });
}

#[test]
fn runtime_port_access_is_unchanged() {
    for_each_cluster(|release, upgraded_cluster, is_older| {
        let original_cluster = Cluster::new(release.render_runtime(is_older));
        let (name, namespace) = (release.runtime_release(), release.runtime_namespace());
        let pod = |cluster: &Cluster, component: &str| {
            let labels = json!({"app.kubernetes.io/instance": name, "app.kubernetes.io/component": component});
            match component {
                "stranger" => build_external_pod(),
                "restate" | "app" => Pod::new(namespace, labels),
                _ => cluster
                    .select_pods(namespace, &json!({"matchLabels": labels}))
                    .remove(0),
            }
        };
        let ports = [
            ("runtime", 4000),
            ("runtime", 4200),
            ("runtime", 9080),
            ("runtime", 9464),
            ("gateway", 4100),
        ];
        for source in ["stranger", "app", "restate", "harness", "gateway"] {
            for (destination, port) in ports
                .into_iter()
                .chain([("runtime", TUNNEL_PORT), ("gateway", 4200)])
            {
                let [was_allowed, is_allowed] =
                    [&original_cluster, upgraded_cluster].map(|cluster| {
                        cluster.is_connection_allowed(
                            &pod(cluster, source),
                            &pod(cluster, destination),
                            port,
                        )
                    });
                assert_eq!(
                    was_allowed, is_allowed,
                    "from {source} to {destination} on {port}"
                );
            }
        }
    });
}

#[test]
fn external_pod_cannot_reach_otlp_or_metrics() {
    for_each_cluster(|release, cluster, _| {
        let mut pods = cluster.select_pods(
            release.namespace,
            &json!({"matchLabels": cluster.objects.get("Service", release.name)["spec"]["selector"]}),
        );
        pods.extend(
            cluster
                .objects
                .iter_kind("StatefulSet")
                .filter(|workload| is_wholetrace_object(workload))
                .map(Pod::from_object),
        );
        pods.extend(cluster.gateway.clone().filter(|pod| !pod.is_ambient()));
        for (pod, port) in pods
            .iter()
            .flat_map(|pod| [4317, 4318, 19001, TUNNEL_PORT].map(|port| (pod, port)))
        {
            assert!(
                !cluster.is_connection_allowed(&build_external_pod(), pod, port),
                "{pod:?} on {port}"
            );
        }
    });
}

#[test]
fn listed_exporter_is_allowed() {
    let peer =
        json!({"namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": "elsewhere"}}});
    for mode in MODES {
        let release =
            Release::new(mode).with_values(json!({"networkPolicy": {"exporters": [peer]}}));
        assert!(
            Cluster::new(release.render_chart_with_runtime(false))
                .is_reachable(&build_external_pod(), "wholetrace.nylorun.svc:4318"),
            "{mode}"
        );
    }
}

#[test]
fn istio_hops_all_use_mtls() {
    for mode in ["istio-sidecars", "istio-waypoint"] {
        let release = Release::new(mode);
        let cluster = Cluster::new(release.render_chart_with_runtime(false));
        for (source, destination, _) in list_configured_connections(&release, &cluster)
            .iter()
            .flat_map(|(source, address)| cluster.resolve_hops(source, address))
        {
            assert!(
                source.is_meshed() && destination.is_meshed(),
                "{mode}: from {source:?} to {destination:?}"
            );
        }
        assert_eq!(cluster.objects.iter_kind("PeerAuthentication").count(), 0);
        assert!(
            cluster
                .objects
                .iter_kind("DestinationRule")
                .all(|rule| !rule.to_string().contains("\"tls\""))
        );

        let launcher = find_container(
            cluster.objects.get("StatefulSet", "wholetrace-assemblers"),
            "wholetrace",
        );
        let [url, host] =
            ["RUNTIME_URL", "RUNTIME_HOST"].map(|name| find_variable(launcher, name).unwrap());
        assert_eq!(
            url,
            format!("http://{host}"),
            "with a Host that Istio does not know, a read has no mTLS"
        );

        for name in ["wholetrace", "wholetrace-assemblers"] {
            let ports = as_items(&cluster.objects.get("Service", name)["spec"]["ports"]);
            let port = ports.iter().find(|port| port["port"] == 4318).unwrap();
            assert_eq!(
                port["appProtocol"], "tcp",
                "as HTTP, a hop to a pod's own address has no mTLS"
            );
        }
    }
}

#[test]
fn kubelet_can_probe_ambient_assembler() {
    let objects = Release::new("istio-waypoint").render_chart();
    let rules = as_items(&objects.get("NetworkPolicy", "wholetrace-assemblers")["spec"]["ingress"]);
    let rule = rules
        .iter()
        .find(|rule| rule["from"][0]["ipBlock"]["cidr"] == "169.254.7.127/32")
        .unwrap();
    let probe = &find_container(
        objects.get("StatefulSet", "wholetrace-assemblers"),
        "wholetrace",
    )["readinessProbe"];
    assert_eq!(rule["ports"][0]["port"], probe["httpGet"]["port"]);
}
