//! The Helm chart's objects, and its pods run as processes.

mod node;
mod release;

use std::process::Command;

pub use node::Node;
pub use release::{CHART, RUNTIME_CHART, Release};
use serde_json::{Value, json};

use crate::envoy::resolve_project_path;

#[derive(Clone, Default)]
pub struct Objects(pub Vec<Value>);

impl Objects {
    /// `namespace` is the default for objects that specify none.
    pub fn parse_manifest(manifest: &str, namespace: &str) -> Self {
        let parse_document = |text| {
            serde_norway::from_str::<Value>(text)
                .unwrap_or_else(|error| panic!("{error} in {text}"))
        };
        let mut objects: Vec<_> = manifest
            .split("\n---\n")
            .map(parse_document)
            .filter(Value::is_object)
            .collect();
        for metadata in objects
            .iter_mut()
            .filter_map(|object| object["metadata"].as_object_mut())
        {
            metadata.entry("namespace").or_insert(json!(namespace));
        }
        Self(objects)
    }

    pub fn iter_kind(&self, kind: &str) -> impl Iterator<Item = &Value> {
        self.0.iter().filter(move |object| object["kind"] == kind)
    }

    pub fn get(&self, kind: &str, name: &str) -> &Value {
        self.iter_kind(kind)
            .find(|object| object["metadata"]["name"] == name)
            .unwrap_or_else(|| panic!("no {kind} {name}"))
    }

    pub fn get_mut(&mut self, kind: &str, name: &str) -> &mut Value {
        let object = self
            .0
            .iter_mut()
            .find(|object| object["kind"] == kind && object["metadata"]["name"] == name);
        object.unwrap_or_else(|| panic!("no {kind} {name}"))
    }

    pub fn concat_objects(mut self, other: Self) -> Self {
        self.0.extend(other.0);
        self
    }
}

/// The items of a list that may be absent.
pub fn as_items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

pub fn as_text(value: &Value) -> &str {
    value
        .as_str()
        .unwrap_or_else(|| panic!("{value} is not a string"))
}

/// The metadata and spec of a Pod, or of a workload's pods.
pub fn get_pod_template(object: &Value) -> &Value {
    object.pointer("/spec/template").unwrap_or(object)
}

pub fn iter_containers(object: &Value) -> impl Iterator<Item = &Value> {
    let spec = &get_pod_template(object)["spec"];
    as_items(&spec["initContainers"])
        .iter()
        .chain(as_items(&spec["containers"]))
}

pub fn find_container<'a>(object: &'a Value, name: &str) -> &'a Value {
    iter_containers(object)
        .find(|container| container["name"] == name)
        .unwrap_or_else(|| panic!("no container {name}"))
}

/// The literal value of a container's variable.
pub fn find_variable<'a>(container: &'a Value, name: &str) -> Option<&'a str> {
    as_items(&container["env"])
        .iter()
        .find(|variable| variable["name"] == name)?["value"]
        .as_str()
}

/// A program that `./build.sh test` puts on `PATH`, run in the checkout.
pub fn build_tool_command(name: &str) -> Command {
    let mut command = Command::new(name);
    command.current_dir(resolve_project_path(""));
    command
}

/// Returns the stdout of `command`, or its stderr if it fails.
pub fn capture_output(command: &mut Command) -> Result<String, String> {
    let output = command
        .output()
        .unwrap_or_else(|error| panic!("cannot run {:?}: {error}", command.get_program()));
    let [stdout, stderr] =
        [output.stdout, output.stderr].map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
    if output.status.success() {
        Ok(stdout)
    } else {
        Err(stderr + &stdout)
    }
}

pub fn run_command(command: &mut Command) -> String {
    capture_output(command).unwrap_or_else(|error| panic!("{command:?} failed: {error}"))
}
