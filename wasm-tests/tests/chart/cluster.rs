//! Computes pod-to-pod reachability from rendered Services and NetworkPolicies.

use harness::kubernetes::{Objects, as_items, as_text, get_pod_template};
use serde_json::{Value, json};

/// All traffic between ambient pods uses this port, regardless of the destination port.
pub const TUNNEL_PORT: u64 = 15008;

#[derive(Clone, Debug, PartialEq)]
pub struct Pod {
    pub namespace: String,
    pub labels: Value,
}

impl Pod {
    pub fn new(namespace: &str, labels: Value) -> Self {
        Self {
            namespace: namespace.into(),
            labels,
        }
    }

    pub fn from_object(object: &Value) -> Self {
        Self::new(
            as_text(&object["metadata"]["namespace"]),
            get_pod_template(object)["metadata"]["labels"].clone(),
        )
    }

    pub fn is_ambient(&self) -> bool {
        self.labels["istio.io/dataplane-mode"] == "ambient" || self.is_waypoint()
    }

    pub fn is_meshed(&self) -> bool {
        self.is_ambient() || self.labels["sidecar.istio.io/inject"] == "true"
    }

    fn is_waypoint(&self) -> bool {
        self.labels["gateway.istio.io/managed"].is_string()
    }
}

pub struct Cluster {
    pub objects: Objects,
    pub pods: Vec<Pod>,
    /// The pod that Istio or Envoy Gateway would create for the Gateway.
    pub gateway: Option<Pod>,
}

impl Cluster {
    pub fn new(mut objects: Objects) -> Self {
        let gateway = objects.iter_kind("Gateway").next().map(|gateway| {
            let (name, namespace) = (&gateway["metadata"]["name"], as_text(&gateway["metadata"]["namespace"]));
            if gateway["spec"]["gatewayClassName"] == "istio-waypoint" {
                let manager = "istio.io-mesh-controller";
                let labels =
                    json!({"gateway.networking.k8s.io/gateway-name": name, "gateway.istio.io/managed": manager});
                return Pod::new(namespace, labels);
            }
            let labels = json!({
                "gateway.envoyproxy.io/owning-gateway-name": name,
                "gateway.envoyproxy.io/owning-gateway-namespace": namespace,
            });
            Pod::new("envoy-gateway-system", labels)
        });
        let service = objects.iter_kind("EnvoyProxy").zip(&gateway).next().map(|(proxy, pod)| {
            let name = &proxy["spec"]["provider"]["kubernetes"]["envoyService"]["name"];
            let spec = json!({"selector": pod.labels, "ports": [{"port": 4318}, {"port": 8443}]});
            json!({"kind": "Service", "metadata": {"name": name, "namespace": pod.namespace}, "spec": spec})
        });
        objects.0.extend(service);
        let workloads = ["Deployment", "StatefulSet", "Pod"]
            .into_iter()
            .flat_map(|kind| objects.iter_kind(kind));
        Self {
            pods: workloads
                .map(Pod::from_object)
                .chain(gateway.clone())
                .collect(),
            gateway,
            objects,
        }
    }

    /// Whether the policies let `source` connect to this port of `destination`.
    pub fn is_connection_allowed(&self, source: &Pod, destination: &Pod, port: u64) -> bool {
        let port = if source.is_ambient() && destination.is_ambient() {
            TUNNEL_PORT
        } else {
            port
        };
        let is_peer = |peer: &Value| {
            let matches_namespace = match peer.get("namespaceSelector") {
                Some(selector) => matches_selector(
                    selector,
                    &json!({"kubernetes.io/metadata.name": source.namespace}),
                ),
                None => source.namespace == destination.namespace,
            };
            peer.get("ipBlock").is_none()
                && matches_namespace
                && matches_selector(&peer["podSelector"], &source.labels)
        };
        let is_allowed_by_rule = |rule: &Value| {
            let (peers, ports) = (as_items(&rule["from"]), as_items(&rule["ports"]));
            (peers.is_empty() || peers.iter().any(is_peer))
                && (ports.is_empty() || ports.iter().any(|port_spec| port_spec["port"] == port))
        };
        let policies = self.objects.iter_kind("NetworkPolicy").filter(|policy| {
            assert_eq!(policy["spec"]["policyTypes"], json!(["Ingress"]));
            policy["metadata"]["namespace"] == destination.namespace
                && matches_selector(&policy["spec"]["podSelector"], &destination.labels)
        });
        let policies: Vec<_> = policies.collect();
        policies.is_empty()
            || policies
                .iter()
                .flat_map(|policy| as_items(&policy["spec"]["ingress"]))
                .any(is_allowed_by_rule)
    }

    /// The hops from a pod to a Service's `host:port` or URL, each as its two ends and its port.
    pub fn resolve_hops(&self, source: &Pod, address: &str) -> Vec<(Pod, Pod, u64)> {
        let authority = address
            .trim_start_matches("http://")
            .split('/')
            .next()
            .unwrap();
        let (host, port) = authority.split_once(':').unwrap();
        let (mut source, port, mut hops) = (source.clone(), port.parse().unwrap(), Vec::new());
        let (name, namespace) = match host.split('.').collect::<Vec<_>>()[..] {
            ["127", ..] => return hops,
            [name, namespace, "svc", ..] => (name, namespace.to_owned()),
            [name] | [_, name] => (name, source.namespace.clone()),
            _ => panic!("{host} is not a Service name"),
        };
        let service = self.objects.get("Service", name);
        assert_eq!(service["metadata"]["namespace"], namespace, "{address}");
        let port_spec = as_items(&service["spec"]["ports"])
            .iter()
            .find(|port_spec| port_spec["port"] == port)
            .expect("the Service has the port");
        if let Some(name) = service["metadata"]["labels"]
            .get("istio.io/use-waypoint")
            .filter(|_| source.is_ambient())
        {
            let waypoint = self.gateway.clone().unwrap();
            assert_eq!(
                (
                    &waypoint.labels["gateway.networking.k8s.io/gateway-name"],
                    &waypoint.namespace
                ),
                (name, &namespace)
            );
            hops.push((
                std::mem::replace(&mut source, waypoint.clone()),
                waypoint,
                port,
            ));
        }
        let Some(selector) = service["spec"].get("selector") else {
            let route = &self.objects.get("VirtualService", name)["spec"]["http"][0]["route"][0]["destination"];
            return [
                hops,
                self.resolve_hops(
                    &source,
                    &format!("{}:{}", as_text(&route["host"]), route["port"]["number"]),
                ),
            ]
            .concat();
        };
        let pods = self.select_pods(&namespace, &json!({"matchLabels": selector}));
        hops.extend(pods.into_iter().map(|pod| {
            (
                source.clone(),
                pod,
                port_spec["targetPort"].as_u64().unwrap_or(port),
            )
        }));
        hops
    }

    pub fn select_pods(&self, namespace: &str, selector: &Value) -> Vec<Pod> {
        let is_selected =
            |pod: &&Pod| pod.namespace == namespace && matches_selector(selector, &pod.labels);
        let pods: Vec<_> = self.pods.iter().filter(is_selected).cloned().collect();
        assert!(!pods.is_empty(), "{selector} selects no pod in {namespace}");
        pods
    }

    pub fn is_reachable(&self, source: &Pod, address: &str) -> bool {
        self.resolve_hops(source, address)
            .iter()
            .all(|(source, destination, port)| {
                self.is_connection_allowed(source, destination, *port)
            })
    }
}

fn matches_selector(selector: &Value, labels: &Value) -> bool {
    assert_eq!(selector["matchExpressions"], Value::Null);
    selector["matchLabels"]
        .as_object()
        .into_iter()
        .flatten()
        .all(|(name, value)| labels[name] == *value)
}
