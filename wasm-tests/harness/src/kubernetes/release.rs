//! The wholetrace chart and a stand-in for the Runtime's chart, rendered by Helm without a cluster.

use std::fs::File;
use std::process::Command;

use serde_json::{Value, json};
use tempfile::NamedTempFile;

use super::{Objects, as_items, as_text, build_tool_command, capture_output, run_command};
use crate::envoy::bootstrap::merge_json;
use crate::envoy::resolve_project_path;

pub const CHART: &str = "envoy/helm/wholetrace";
pub const RUNTIME_CHART: &str = "wasm-tests/deployments/runtime-chart";
/// The real chart of the Runtime requires this version.
const KUBERNETES_VERSION: &str = "1.37.0";

#[derive(Clone)]
pub struct Release {
    pub name: &'static str,
    pub namespace: &'static str,
    pub values: Value,
    /// The user's own values for the Runtime's release.
    pub runtime_values: Value,
}

impl Release {
    pub fn new(mode: &str) -> Self {
        let values =
            json!({"mode": mode, "image": {"repository": "registry.example.com:5000/wholetrace"}});
        Self {
            name: "wholetrace",
            namespace: "nylorun",
            values,
            runtime_values: json!({}),
        }
    }

    pub fn with_values(mut self, values: Value) -> Self {
        merge_json(&mut self.values, &values);
        self
    }

    pub fn with_runtime_values(mut self, values: Value) -> Self {
        merge_json(&mut self.runtime_values, &values);
        self
    }

    pub fn mode(&self) -> &str {
        as_text(&self.values["mode"])
    }

    pub fn runtime_release(&self) -> &str {
        self.values["runtime"]["release"]
            .as_str()
            .unwrap_or("nylorun")
    }

    pub fn runtime_namespace(&self) -> &str {
        self.values["runtime"]["namespace"]
            .as_str()
            .unwrap_or(self.namespace)
    }

    pub fn write_values_file(&self) -> NamedTempFile {
        write_temporary_file(&self.values.to_string())
    }

    /// Renders the release's objects, including those of `helm test`, and its notes.
    pub fn try_render_chart(&self) -> Result<(Objects, String), String> {
        let values = self.write_values_file();
        let arguments = [
            "install",
            self.name,
            CHART,
            "--namespace",
            self.namespace,
            "--dry-run=client",
            "-ojson",
        ];
        let release = capture_output(
            build_offline_helm_command()
                .args(arguments)
                .arg("--values")
                .arg(values.path()),
        )?;
        let release: Value = serde_json::from_str(&release).expect("JSON");
        let parts = as_items(&release["hooks"]).iter().chain([&release]);
        let objects =
            parts.map(|part| Objects::parse_manifest(as_text(&part["manifest"]), self.namespace));
        Ok((
            objects.fold(Objects::default(), Objects::concat_objects),
            as_text(&release["info"]["notes"]).into(),
        ))
    }

    pub fn render_chart(&self) -> Objects {
        self.try_render_chart()
            .unwrap_or_else(|error| panic!("{error}"))
            .0
    }

    /// Renders the Runtime's release without wholetrace's changes.
    pub fn render_runtime(&self, is_older: bool) -> Objects {
        Objects::parse_manifest(
            &run_command(&mut self.build_runtime_command(is_older)),
            self.runtime_namespace(),
        )
    }

    /// Both releases, the Runtime's upgraded as the docs say: with the notes as values, or with the
    /// post-renderer. An older chart has no `extraEnv`, so it takes the post-renderer in every
    /// mode.
    pub fn render_chart_with_runtime(&self, is_older: bool) -> Objects {
        let (objects, notes) = self
            .try_render_chart()
            .unwrap_or_else(|error| panic!("{error}"));
        let (notes, values, mut helm) = (
            write_temporary_file(&notes),
            self.write_values_file(),
            self.build_runtime_command(is_older),
        );
        if !is_older && ["proxy", "envoy-gateway"].contains(&self.mode()) {
            helm.arg("--values").arg(notes.path());
        } else {
            let arguments =
                [self.namespace, &values.path().to_string_lossy(), self.name].map(String::from);
            helm.env("HELM_PLUGINS", resolve_project_path("envoy/helm"))
                .args(["--post-renderer", "wholetrace"]);
            helm.args(arguments.map(|argument| format!("--post-renderer-args={argument}")));
        }
        objects.concat_objects(Objects::parse_manifest(
            &run_command(&mut helm),
            self.runtime_namespace(),
        ))
    }

    /// Runs the post-renderer on `runtime_objects`. Returns its stderr on failure.
    pub fn post_render(&self, runtime_objects: &Objects) -> Result<Objects, String> {
        let mut documents = Vec::new();
        for mut object in runtime_objects.0.clone() {
            // `Objects::parse` adds the namespace, but Helm does not.
            merge_json(&mut object, &json!({"metadata": {"namespace": null}}));
            documents.push(object.to_string());
        }
        let manifest = write_temporary_file(&documents.join("\n---\n"));
        let values = self.write_values_file();
        let mut command = Command::new(resolve_project_path("envoy/helm/post-renderer/render.sh"));
        command
            .env("KUBECONFIG", "/dev/null")
            .arg(self.namespace)
            .arg(values.path())
            .arg(self.name);
        command.stdin(File::open(&manifest).expect("cannot open the manifest"));
        Ok(Objects::parse_manifest(
            &capture_output(&mut command)?,
            self.runtime_namespace(),
        ))
    }

    /// The variables `RUNTIME_CHART` and `OLDER_RUNTIME_CHART` name real charts to render in place
    /// of the stand-in.
    fn build_runtime_command(&self, is_older: bool) -> Command {
        let variable = if is_older {
            "OLDER_RUNTIME_CHART"
        } else {
            "RUNTIME_CHART"
        };
        let chart = std::env::var(variable).unwrap_or_else(|_| RUNTIME_CHART.into());
        let mut helm = build_offline_helm_command();
        helm.args([
            "template",
            self.runtime_release(),
            &chart,
            "--namespace",
            self.runtime_namespace(),
        ]);
        helm.args([
            "--kube-version",
            KUBERNETES_VERSION,
            "--set-json",
            &self.runtime_values.to_string(),
        ]);
        helm.arg(format!("--set=older={is_older}"));
        helm
    }
}

fn build_offline_helm_command() -> Command {
    let mut helm = build_tool_command("helm");
    helm.env("KUBECONFIG", "/dev/null");
    helm
}

fn write_temporary_file(text: &str) -> NamedTempFile {
    let file = NamedTempFile::new().expect("cannot create a temporary file");
    std::fs::write(&file, text).expect("cannot write the temporary file");
    file
}
