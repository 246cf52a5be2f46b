//! A stand-in for the kubelet: runs the launcher according to a pod's spec, with directories as
//! volumes.

use std::collections::HashMap;
use std::fs;
use std::path::PathBuf;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};
use tempfile::TempDir;

use super::{Objects, as_items, as_text, find_container, get_pod_template, run_command};
use crate::envoy::{LaunchConfig, build_program_command, get_module_path};

/// These variables contain cluster hostnames, which tests replace with loopback addresses.
const ADDRESS_VARIABLES: [&str; 5] = [
    "GLASSRAY_URL",
    "RUNTIME_URL",
    "WHOLETRACE_ASSEMBLERS",
    "WHOLETRACE_ADDRESS",
    "WHOLETRACE_OTLP_ADDRESS",
];

pub struct Node {
    /// The source of the pods' ConfigMaps and Secrets.
    pub objects: Objects,
    /// A pod keeps its ports when it is replaced.
    base_launches: HashMap<String, LaunchConfig>,
    directory: TempDir,
}

impl Node {
    pub fn new(objects: Objects) -> Self {
        Self {
            objects,
            base_launches: HashMap::new(),
            directory: TempDir::new().expect("cannot create a temporary directory"),
        }
    }

    /// Recreates `pod` of `workload`, keeping only its volume claims, and runs its init container.
    pub fn create_pod(&mut self, workload: &Value, pod: &str) -> LaunchConfig {
        let _ = fs::remove_dir_all(self.directory.path().join(pod));
        self.sync_volumes(workload, pod);
        let (install_container, launcher) = (
            find_container(workload, "wholetrace-install"),
            find_container(workload, "wholetrace"),
        );
        let path = |container, path: &str| self.resolve_mount_path(workload, pod, container, path);
        assert_eq!(
            install_container["command"][0], "/wholetrace",
            "unexpected program path in the image"
        );
        let arguments = [
            as_text(&install_container["command"][1]).into(),
            path(install_container, as_text(&install_container["command"][2])),
        ];
        run_command(
            build_program_command()
                .args(arguments)
                .env("WHOLETRACE_WASM", get_module_path()),
        );
        let installed_path = path(launcher, as_text(&launcher["command"][0]));
        assert!(installed_path.is_file() && path(launcher, "/tmp").is_dir());

        let role = as_text(&launcher["command"][2]).to_owned().leak();
        let mut launch = self
            .base_launches
            .get(pod)
            .cloned()
            .unwrap_or_else(|| LaunchConfig::new(role));
        let base_launch = launch.clone();
        launch.worker_count = 2;
        launch = launch.with_env("GLASSRAY_API_KEY", "");
        launch = launch.with_env(
            "WHOLETRACE_WASM",
            installed_path.with_extension("wasm").display(),
        );
        for (name, value) in self.resolve_variables(launcher, pod) {
            let value = if value.starts_with('/') {
                path(launcher, &value).display().to_string()
            } else {
                value
            };
            if !ADDRESS_VARIABLES.contains(&name.as_str()) {
                launch = launch.with_env(name.leak(), value);
            }
        }
        self.base_launches.insert(pod.into(), base_launch);
        launch
    }

    /// Brings the pod's projected volumes up to date with [`Self::objects`].
    pub fn sync_volumes(&self, workload: &Value, pod: &str) {
        for volume in as_items(&get_pod_template(workload)["spec"]["volumes"]) {
            let directory = self.create_volume_directory(workload, pod, &volume["name"]);
            for source in as_items(&volume["projected"]["sources"]) {
                for item in as_items(&source["secret"]["items"]) {
                    let value =
                        self.get_secret(as_text(&source["secret"]["name"]), as_text(&item["key"]));
                    fs::write(directory.join(as_text(&item["path"])), value)
                        .expect("cannot write the file");
                }
                for item in as_items(&source["configMap"]["items"]) {
                    let data = &self
                        .objects
                        .get("ConfigMap", as_text(&source["configMap"]["name"]))["data"];
                    fs::write(
                        directory.join(as_text(&item["path"])),
                        as_text(&data[as_text(&item["key"])]),
                    )
                    .expect("cannot write the file");
                }
            }
        }
    }

    /// A container's variables in their order, with every reference resolved.
    pub fn resolve_variables(&self, container: &Value, pod: &str) -> Vec<(String, String)> {
        let mut variables = Vec::new();
        for variable in as_items(&container["env"]) {
            let value = if let Some(secret) = variable.pointer("/valueFrom/secretKeyRef") {
                self.get_secret(as_text(&secret["name"]), as_text(&secret["key"]))
            } else if let Some(field) = variable.pointer("/valueFrom/fieldRef/fieldPath") {
                if field == "metadata.name" {
                    pod.into()
                } else {
                    String::new()
                }
            } else {
                Self::expand_references(variable["value"].as_str().unwrap_or_default(), &variables)
            };
            variables.push((as_text(&variable["name"]).into(), value));
        }
        variables
    }

    /// Replaces each `$(NAME)`.
    pub fn expand_references(text: &str, variables: &[(String, String)]) -> String {
        variables.iter().fold(text.into(), |text, (name, value)| {
            text.replace(&format!("$({name})"), value)
        })
    }

    pub fn get_secret(&self, name: &str, key: &str) -> String {
        let bytes = BASE64_STANDARD
            .decode(as_text(&self.objects.get("Secret", name)["data"][key]))
            .expect("the value is valid base64");
        String::from_utf8(bytes).expect("the value is valid UTF-8")
    }

    /// Creates or replaces a Secret.
    pub fn set_secret(&mut self, name: &str, data: &[(&str, &str)]) {
        let data: Value = data
            .iter()
            .map(|(key, value)| (*key, BASE64_STANDARD.encode(value)))
            .collect();
        self.objects.0.insert(
            0,
            json!({"kind": "Secret", "metadata": {"name": name}, "data": data}),
        );
    }

    /// Maps a container path to a host path. The container's root is read-only and empty, so the
    /// path must be in a volume.
    fn resolve_mount_path(
        &self,
        workload: &Value,
        pod: &str,
        container: &Value,
        path: &str,
    ) -> PathBuf {
        let host_path = as_items(&container["volumeMounts"])
            .iter()
            .find_map(|mount| {
                assert_eq!(
                    mount["subPath"],
                    Value::Null,
                    "the kubelet never updates a subPath"
                );
                let relative_path = path
                    .strip_prefix(as_text(&mount["mountPath"]))?
                    .trim_start_matches('/');
                Some(
                    self.create_volume_directory(workload, pod, &mount["name"])
                        .join(relative_path),
                )
            });
        host_path.unwrap_or_else(|| panic!("no volume contains {path}"))
    }

    fn create_volume_directory(&self, workload: &Value, pod: &str, name: &Value) -> PathBuf {
        let volume = as_items(&get_pod_template(workload)["spec"]["volumes"])
            .iter()
            .find(|volume| volume["name"] == *name);
        let relative_directory =
            match volume.map(|volume| volume["persistentVolumeClaim"]["claimName"].as_str()) {
                Some(Some(claim)) => {
                    as_text(&self.objects.get("PersistentVolumeClaim", claim)["metadata"]["name"])
                        .into()
                }
                Some(None) => format!("{pod}/{}", as_text(name)),
                None => {
                    assert_eq!(
                        workload["spec"]["volumeClaimTemplates"][0]["metadata"]["name"],
                        *name
                    );
                    format!("{}-{pod}", as_text(name))
                }
            };
        let directory = self.directory.path().join(relative_directory);
        fs::create_dir_all(&directory).expect("cannot create the volume directory");
        directory
    }
}
