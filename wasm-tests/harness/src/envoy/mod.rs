//! Real Envoy, started by the `wholetrace` program.

pub mod bootstrap;
mod discovery;
mod launch;
mod processes;
mod requests;

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, TcpStream};
use std::path::Path;
use std::process::{Child, Stdio};
use std::time::Duration;

pub use discovery::Discovery;
pub use launch::{
    LaunchConfig, Ports, build_program_command, get_module_path, get_program_path,
    resolve_project_path,
};
pub use processes::read_resident_bytes;
pub use rustix::process::Signal;
use stand_ins::http::{Call, Client, build_url};
use stand_ins::wait::wait_until;
use tempfile::TempDir;

use crate::cpu::reserve_cpu;

/// What Envoy logs when a module panics or traps.
const TRAP_LOG_PATTERNS: [&str; 4] = [
    "panicked at",
    "Uncaught RuntimeError",
    "Proxy-Wasm plugin in-VM backtrace",
    "Caught Segmentation",
];

/// A running Envoy and its launcher. Dropping it terminates both, and panics if the module trapped.
pub struct Envoy {
    pub launch: LaunchConfig,
    pub ports: Ports,
    /// Set by tests that inject a trap.
    pub may_trap: bool,
    launcher: Child,
    directory: TempDir,
}

impl Envoy {
    /// Starts Envoy and waits until it is ready.
    pub async fn start_process(launch: &LaunchConfig) -> Self {
        let _cpu = reserve_cpu().await;
        Self::spawn_launcher(launch, "serve")
            .wait_until_ready()
            .await
    }

    /// Starts Envoy in a `--mode` and does not wait for it.
    pub fn spawn_launcher(launch: &LaunchConfig, mode: &str) -> Self {
        let directory = TempDir::new().expect("cannot create a temporary directory");
        let mut command = launch.build_patched_command(directory.path());
        let log = || {
            File::options()
                .create(true)
                .append(true)
                .open(directory.path().join("log"))
                .expect("cannot open the log")
        };
        let launcher = command
            .args(["--mode", mode])
            .stdin(Stdio::null())
            .stdout(log())
            .stderr(log())
            .spawn();
        let launcher = launcher.unwrap_or_else(|error| {
            panic!(
                "cannot run {:?}: {error}; run ./build.sh",
                command.get_program()
            )
        });
        Self {
            launch: launch.clone(),
            ports: launch.ports,
            may_trap: false,
            launcher,
            directory,
        }
    }

    /// Restarts with the same `LaunchConfig`, and so the same ports and journal. Kills Envoy first
    /// if it is running.
    pub async fn restart_process(&mut self) {
        self.kill_processes();
        *self = Self::start_process(&self.launch).await;
    }

    async fn wait_until_ready(mut self) -> Self {
        wait_until("Envoy to start", async || {
            assert_eq!(
                self.launcher.try_wait().expect("cannot poll Envoy"),
                None,
                "Envoy exited during startup"
            );
            let reply = Call::new_get(&build_url(self.ports.admin, "/ready"))
                .send_request_with_client(&Client::new_http1())
                .await;
            reply.is_ok_and(|reply| reply.status == 200)
                && self.get_stat("listener_manager.workers_started").await == 1
        })
        .await;
        self
    }

    /// Publishes the config rendered from `launch`, without waiting. Envoy may reject it.
    pub fn publish_config(&self, launch: &LaunchConfig) {
        self.launch
            .discovery
            .publish_resources(&mut launch.render_bootstrap(), self.directory.path());
    }

    /// Publishes the config rendered from `launch`, and waits until Envoy has accepted it.
    pub async fn push_config(&self, launch: &LaunchConfig) {
        let discovery = self.launch.discovery;
        let initial_count = self.get_stat(discovery.get_success_counter_name()).await;
        self.publish_config(launch);
        wait_until("the config push to be accepted", async || {
            self.get_stat(discovery.get_success_counter_name()).await > initial_count
                && self
                    .get_stat("listener_manager.total_listeners_warming")
                    .await
                    == 0
        })
        .await;
    }

    /// The launcher's `TMPDIR`.
    pub fn temporary_dir(&self) -> &Path {
        self.directory.path()
    }

    pub fn read_log(&self) -> String {
        String::from_utf8_lossy(
            &fs::read(self.directory.path().join("log")).expect("cannot read the log"),
        )
        .into()
    }

    /// The first log line that reports a panic or a trap.
    pub fn find_trap_line(&self) -> Option<String> {
        self.read_log()
            .lines()
            .find(|line| {
                TRAP_LOG_PATTERNS
                    .iter()
                    .any(|pattern| line.contains(pattern))
            })
            .map(String::from)
    }

    /// The module's log lines that contain all of `substrings`.
    pub fn find_log_lines(&self, substrings: &[&str]) -> Vec<String> {
        let log = self.read_log();
        let messages = log
            .lines()
            .filter_map(|line| line.split_once("wasm log")?.1.split_once(": "));
        messages
            .map(|(_, message)| message.to_owned())
            .filter(|message| {
                substrings
                    .iter()
                    .all(|substring| message.contains(substring))
            })
            .collect()
    }

    /// A blocking admin request, for use in `drop`.
    fn send_blocking_admin_request(&self, path: &str) -> io::Result<String> {
        let mut stream = TcpStream::connect((Ipv4Addr::LOCALHOST, self.ports.admin))?;
        stream.set_read_timeout(Some(Duration::from_secs(5)))?;
        write!(
            stream,
            "GET {path} HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n"
        )?;
        let mut reply = String::new();
        stream.read_to_string(&mut reply)?;
        Ok(reply)
    }

    fn print_diagnostics(&self, is_running: bool) {
        let log = self.read_log();
        let is_irrelevant = |line: &&str| {
            line.contains("][info][") && !line.contains("wasm log") || line.contains("Z] POST api")
        };
        let lines: Vec<_> = log.lines().filter(|line| !is_irrelevant(line)).collect();
        eprintln!(
            "--- Envoy on {:?}\n{}",
            self.ports,
            lines[lines.len().saturating_sub(25)..].join("\n")
        );
        if is_running
            && let Ok(stats) = self.send_blocking_admin_request("/stats?filter=wasmcustom")
        {
            let module_stats = stats
                .lines()
                .filter_map(|line| line.strip_prefix("wasmcustom.wholetrace_"));
            eprintln!(
                "{}",
                module_stats
                    .filter(|line| !line.ends_with(": 0") && !line.contains("P0"))
                    .collect::<Vec<_>>()
                    .join(", ")
            );
        }
    }
}

impl Drop for Envoy {
    fn drop(&mut self) {
        let is_running = matches!(self.launcher.try_wait(), Ok(None));
        let trap = self.find_trap_line().filter(|_| !self.may_trap);
        if std::thread::panicking() || trap.is_some() {
            self.print_diagnostics(is_running);
        }
        self.kill_processes();
        assert!(
            std::thread::panicking() || trap.is_none(),
            "the module trapped: {trap:?}"
        );
    }
}
