//! Launch configuration of one Envoy: the launcher's settings, and patches to its bootstrap.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;

use serde_json::{Value, json};
use stand_ins::http::{build_url, find_free_port};
use stand_ins::{glassray, runtime};
use tempfile::TempDir;

use super::{Discovery, bootstrap};
use crate::s3;

/// Resolves `relative_path` against the repository root.
pub fn resolve_project_path(relative_path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("../..")
        .join(relative_path)
}

/// The module under test.
pub fn get_module_path() -> PathBuf {
    read_path_variable("WHOLETRACE_WASM", "dist/wholetrace.wasm")
}

/// A command for the `wholetrace` program under test. It inherits none of the user's keys or
/// addresses.
pub fn build_program_command() -> Command {
    build_clean_command(&get_program_path())
}

pub fn get_program_path() -> PathBuf {
    read_path_variable("WHOLETRACE_PROGRAM", "dist/wholetrace")
}

fn build_clean_command(program_path: &Path) -> Command {
    let mut command = Command::new(program_path);
    command
        .env_clear()
        .env("PATH", std::env::var_os("PATH").unwrap_or_default());
    command
}

fn read_path_variable(variable: &str, default_path: &str) -> PathBuf {
    std::env::var_os(variable).map_or_else(|| resolve_project_path(default_path), PathBuf::from)
}

#[derive(Clone, Copy, Debug)]
pub struct Ports {
    pub public_port: u16,
    pub otlp: u16,
    pub grpc: u16,
    pub admin: u16,
}

type BootstrapPatch = Arc<dyn Fn(&mut Value) + Send + Sync>;

#[derive(Clone)]
pub struct LaunchConfig {
    pub ports: Ports,
    pub binary: PathBuf,
    pub program_path: PathBuf,
    pub worker_count: usize,
    pub discovery: Discovery,
    /// Drain time of a listener after a config push replaces it.
    pub drain_seconds: u64,
    role: &'static str,
    env: BTreeMap<&'static str, String>,
    patches: Vec<BootstrapPatch>,
    envoy_arguments: Vec<String>,
    /// Removed with the last clone of this launch.
    temporary_dir: Option<Arc<TempDir>>,
}

impl LaunchConfig {
    /// `role` is `sidecar`, `edge` or `assembler`. By default, the upstreams are closed loopback
    /// ports and the journal is disabled.
    pub fn new(role: &'static str) -> Self {
        let [public_port, otlp, grpc, admin] = [(); 4].map(|()| find_free_port());
        let launch = Self {
            ports: Ports {
                public_port,
                otlp,
                grpc,
                admin,
            },
            binary: read_path_variable("ENVOY", "target/tools/envoy"),
            program_path: get_program_path(),
            worker_count: 4,
            discovery: Discovery::Static,
            drain_seconds: 60,
            role,
            env: BTreeMap::new(),
            patches: Vec::new(),
            envoy_arguments: Vec::new(),
            temporary_dir: None,
        };
        launch
            .with_env("WHOLETRACE_PORT", public_port)
            .with_env("WHOLETRACE_OTLP_PORT", otlp)
            .with_env("WHOLETRACE_GRPC_PORT", grpc)
            .with_env("WHOLETRACE_ADMIN_PORT", admin)
            .with_env("WHOLETRACE_WASM", get_module_path().display())
            .with_env("WHOLETRACE_STATE_DIR", "none")
            .with_env("GLASSRAY_API_KEY", glassray::KEY)
            .with_upstreams(find_free_port(), find_free_port())
    }

    pub fn role(&self) -> &str {
        self.role
    }

    /// Sets a variable for the launcher and for Envoy.
    pub fn with_env(mut self, name: &'static str, value: impl ToString) -> Self {
        self.env.insert(name, value.to_string());
        self
    }

    pub fn with_upstreams(self, runtime_port: u16, glassray_port: u16) -> Self {
        self.with_env("RUNTIME_URL", build_url(runtime_port, ""))
            .with_env("GLASSRAY_URL", build_url(glassray_port, ""))
    }

    pub fn with_backfill(self, is_enabled: bool) -> Self {
        self.with_env(
            "RUNTIME_API_KEY",
            if is_enabled { runtime::KEY } else { "" },
        )
    }

    /// Keeps a journal in a new private directory, which the clones of this launch share.
    pub fn with_journal(self) -> Self {
        let launch = Self {
            temporary_dir: Some(Arc::new(
                TempDir::new().expect("cannot create a temporary directory"),
            )),
            ..self
        };
        let state_dir = launch.get_state_dir();
        launch.with_env("WHOLETRACE_STATE_DIR", state_dir.display())
    }

    /// Journal objects are the files in its `journal` subdirectory.
    pub fn get_state_dir(&self) -> PathBuf {
        self.temporary_dir
            .as_ref()
            .expect("the launch config has a journal")
            .path()
            .join("state")
    }

    /// Keeps a journal under `prefix` in the server's bucket.
    pub fn with_bucket(self, server: &s3::S3Server, prefix: &str) -> Self {
        self.with_env("WHOLETRACE_BUCKET_URL", server.build_object_url(prefix))
            .with_env("WHOLETRACE_BUCKET_REGION", s3::REGION)
            .with_env("AWS_ACCESS_KEY_ID", s3::ACCESS_KEY_ID)
            .with_env("AWS_SECRET_ACCESS_KEY", s3::SECRET_ACCESS_KEY)
    }

    pub fn with_envoy_arguments(mut self, arguments: &[&str]) -> Self {
        self.envoy_arguments
            .extend(arguments.iter().map(|argument| argument.to_string()));
        self
    }

    /// Enables forwarding to the assemblers whose receive ports are `ports`.
    pub fn with_assemblers(self, ports: &[u16]) -> Self {
        let addresses: Vec<_> = ports
            .iter()
            .map(|port| format!("127.0.0.1:{port}"))
            .collect();
        self.with_env("WHOLETRACE_ASSEMBLERS", addresses.join(","))
    }

    pub fn with_discovery(self, discovery: Discovery) -> Self {
        Self { discovery, ..self }
    }

    /// Changes the rendered bootstrap.
    pub fn with_bootstrap_patch(
        mut self,
        patch: impl Fn(&mut Value) + Send + Sync + 'static,
    ) -> Self {
        self.patches.push(Arc::new(patch));
        self
    }

    /// Changes the Wasm plugin's Envoy settings on every listener.
    pub fn with_plugin_patch(self, patch: impl Fn(&mut Value) + Send + Sync + 'static) -> Self {
        self.with_bootstrap_patch(move |rendered_bootstrap| {
            bootstrap::iter_wasm_filters_mut(rendered_bootstrap)
                .for_each(|filter| patch(&mut filter["typed_config"]["config"]))
        })
    }

    /// Merges `changes` into the plugin's JSON configuration.
    pub fn with_config(self, changes: Value) -> Self {
        self.with_plugin_patch(move |plugin| {
            let text = &mut plugin["configuration"]["value"];
            let mut config =
                serde_json::from_str(text.as_str().expect("the value is a string")).expect("JSON");
            bootstrap::merge_json(&mut config, &changes);
            *text = json!(config.to_string());
        })
    }

    /// The receive port's bearer token, when it has one.
    pub fn get_token(&self) -> Option<String> {
        self.env
            .get("WHOLETRACE_TOKEN")
            .map(|token| token.trim().into())
    }

    /// The shipped bootstrap for these settings, patched.
    pub fn render_bootstrap(&self) -> Value {
        let output = self
            .build_command()
            .arg("--print")
            .output()
            .expect("cannot run the wholetrace program; run ./build.sh");
        assert!(
            output.status.success(),
            "{}",
            String::from_utf8_lossy(&output.stderr)
        );
        let mut rendered_bootstrap =
            serde_norway::from_slice(&output.stdout).expect("the bootstrap is YAML");
        self.inline_credentials(&mut rendered_bootstrap);
        self.patches
            .iter()
            .for_each(|patch| patch(&mut rendered_bootstrap));
        rendered_bootstrap
    }

    /// Adds static bucket credentials. The printed bootstrap uses Envoy's credential discovery,
    /// which tests must not trigger.
    fn inline_credentials(&self, rendered_bootstrap: &mut Value) {
        const PROVIDER_POINTER: &str = "/typed_extension_protocol_options/envoy.extensions.\
                                        upstreams.http.v3.HttpProtocolOptions/http_filters/0/\
                                        typed_config/credential_provider";
        for provider in bootstrap::get_clusters_mut(rendered_bootstrap)
            .iter_mut()
            .filter_map(|cluster| cluster.pointer_mut(PROVIDER_POINTER))
        {
            let (id, secret) = (
                &self.env["AWS_ACCESS_KEY_ID"],
                &self.env["AWS_SECRET_ACCESS_KEY"],
            );
            let inline_credential = json!({"access_key_id": id, "secret_access_key": secret});
            bootstrap::merge_json(
                provider,
                &json!({"environment_credential_provider": null, "inline_credential": inline_credential}),
            );
        }
    }

    /// `wholetrace run ROLE` with these settings, and no patch.
    pub fn build_command(&self) -> Command {
        let mut command = build_clean_command(&self.program_path);
        command
            .args(["run", self.role])
            .env("ENVOY", &self.binary)
            .env("WHOLETRACE_WORKERS", self.worker_count.to_string());
        command.envs(&self.env);
        command
    }

    /// As `build_command`, with the patches applied through files in `directory`. A patched Envoy
    /// reloads no config file or key file.
    pub(super) fn build_patched_command(&self, directory: &Path) -> Command {
        let mut command = self.build_command();
        command
            .env("TMPDIR", directory)
            .args(["--", "--file-flush-interval-msec", "200"])
            .args(&self.envoy_arguments);
        if self.discovery == Discovery::Listeners {
            command.args([
                "--drain-time-s",
                &self.drain_seconds.to_string(),
                "--drain-strategy",
                "immediate",
            ]);
        }
        if !self.patches.is_empty() || self.discovery != Discovery::Static {
            let (mut bootstrap, path) = (self.render_bootstrap(), directory.join("bootstrap.json"));
            self.discovery.publish_resources(&mut bootstrap, directory);
            std::fs::write(&path, bootstrap.to_string()).expect("cannot write the bootstrap");
            command.env(
                "ENVOY",
                resolve_project_path("wasm-tests/harness/patched-envoy.sh"),
            );
            command
                .env("REAL_ENVOY", &self.binary)
                .env("PATCHED_BOOTSTRAP", path);
        }
        command
    }
}
