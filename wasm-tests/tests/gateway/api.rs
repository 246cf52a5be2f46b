//! The test's own kube-apiserver, and what the missing controllers would write to it.

use std::fs;

use harness::kubernetes::{CHART, Objects, Release, as_items, build_tool_command, run_command};
use serde_json::{Value, json};
use tempfile::NamedTempFile;

/// Every pod's address. Each has ports of its own.
pub const POD_ADDRESS: &str = "10.0.0.1";

/// Runs a command line that has no quoting.
pub fn run_command_line(line: &str) -> String {
    let mut arguments = line.split_whitespace();
    run_command(build_tool_command(arguments.next().unwrap()).args(arguments))
}

pub fn get_objects(namespace: &str, kinds: &str) -> Objects {
    let list: Value = serde_json::from_str(&run_command_line(&format!(
        "kubectl get {kinds} -n {namespace} -o json"
    )))
    .unwrap();
    Objects(as_items(&list["items"]).to_vec())
}

pub fn upgrade_release(release: &Release) {
    let values = release.write_values_file();
    run_command_line(&format!(
        "helm upgrade --install wholetrace {CHART} -n nylorun -f {}",
        values.path().display()
    ));
}

/// Publishes `port` as the endpoint of the named port of `service`, and whether its pod is
/// terminating.
pub fn set_endpoint(service: &str, name: &str, port: u16, is_stopping: bool) {
    let slice = json!({
        "apiVersion": "discovery.k8s.io/v1",
        "kind": "EndpointSlice",
        "metadata": {"name": format!("{service}-{port}"), "labels": {"kubernetes.io/service-name": service}},
        "addressType": "IPv4",
        "ports": [{"name": name, "port": port}],
        "endpoints": [{
            "addresses": [POD_ADDRESS],
            "conditions": {"ready": !is_stopping, "serving": true, "terminating": is_stopping},
        }],
    });
    let file = NamedTempFile::new().unwrap();
    fs::write(&file, slice.to_string()).unwrap();
    run_command_line(&format!(
        "kubectl apply -n nylorun -f {}",
        file.path().display()
    ));
}

/// The reason of each condition that the controller has given objects of these kinds, where it is
/// not true.
pub fn list_failed_conditions(kinds: &str) -> Vec<String> {
    let mut failures = Vec::new();
    for object in get_objects("nylorun", kinds).0 {
        let status = &object["status"];
        let parents = as_items(&status["ancestors"])
            .iter()
            .chain(as_items(&status["parents"]));
        let conditions: Vec<_> = parents
            .flat_map(|parent| as_items(&parent["conditions"]))
            .collect();
        failures.extend(
            conditions
                .is_empty()
                .then(|| format!("{} has no status", object["kind"])),
        );
        let is_failed = |condition: &&&Value| {
            condition["status"] != "True"
                || condition["observedGeneration"] != object["metadata"]["generation"]
        };
        failures.extend(
            conditions
                .iter()
                .filter(is_failed)
                .map(|condition| condition.to_string()),
        );
    }
    failures
}
