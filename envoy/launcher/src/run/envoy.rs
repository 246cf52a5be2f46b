//! Envoy's process, which never outlives the launcher.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Seek, Write};
use std::os::unix::process::ExitStatusExt;
use std::time::Duration;

use anyhow::{Context, Result};
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::process::{
    Pid, Signal, getpid, getppid, kill_process, set_parent_process_death_signal,
};
use serde_json::{Value, json};
use tokio::process::{Child, Command};
use wholetrace::config::SOURCES_VARIABLE;

use crate::settings::{PluginConfig, Variables};

/// Time between SIGTERM and SIGKILL.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(10);

pub struct EnvoyProcess(Child);

impl EnvoyProcess {
    pub fn spawn(
        variables: &Variables,
        plugin: &PluginConfig,
        bootstrap: &Value,
        arguments: &[OsString],
    ) -> Result<Self> {
        // In memory and not on the command line, since it may hold a bucket's credentials.
        let mut input = File::from(memfd_create("bootstrap", MemfdFlags::CLOEXEC)?);
        input.write_all(bootstrap.to_string().as_bytes())?;
        input.rewind()?;

        let mut command = Command::new(&variables.envoy_program);
        command
            .args(["--config-path", "/dev/fd/0", "--disable-hot-restart"])
            .stdin(input);
        for (option, value) in [
            ("--concurrency", variables.worker_count.to_string().as_str()),
            (
                "--component-log-level",
                "main:warn,config:warn,runtime:warn",
            ),
            ("--file-flush-interval-msec", "1000"),
        ] {
            // Envoy refuses an option that is given twice.
            if !arguments.iter().any(|argument| argument == option) {
                command.args([option, value]);
            }
        }
        command
            .args(arguments)
            .env(SOURCES_VARIABLE, json!(plugin.sources.0).to_string());
        // A separate process group, so that Ctrl-C does not reach Envoy before the flush.
        command.process_group(0);
        if is_validation(arguments) {
            // Envoy makes no xDS request in validation mode.
            command.envs(
                plugin
                    .files
                    .keys
                    .iter()
                    .map(|(name, key)| (name, key.expose_secret())),
            );
        }

        let launcher_pid = getpid();
        let set_death_signal = move || {
            set_parent_process_death_signal(Some(Signal::KILL))?;
            if getppid() == Some(launcher_pid) {
                Ok(())
            } else {
                Err(io::ErrorKind::Interrupted.into())
            }
        };
        // SAFETY: the closure only makes system calls, and neither allocates nor locks.
        unsafe { command.pre_exec(set_death_signal) };
        let describe_spawn_error = || {
            format!(
                "no Envoy at '{}': set ENVOY, or use ./build.sh run, which installs one",
                variables.envoy_program
            )
        };
        command.spawn().map(Self).with_context(describe_spawn_error)
    }

    pub fn pid(&self) -> Option<Pid> {
        Pid::from_raw(self.0.id()?.try_into().ok()?)
    }

    /// Returns the exit code, or 128 plus the signal number, as a shell does.
    pub async fn wait_for_exit(&mut self) -> Result<i32> {
        let status = self.0.wait().await?;
        Ok(status
            .code()
            .or(status.signal().map(|signal| 128 + signal))
            .unwrap_or(1))
    }

    pub async fn terminate_process(&mut self) -> Result<()> {
        if let Some(pid) = self.pid() {
            kill_process(pid, Signal::TERM)?;
        }
        if tokio::time::timeout(SHUTDOWN_TIMEOUT, self.0.wait())
            .await
            .is_err()
        {
            self.0.kill().await?;
        }
        Ok(())
    }
}

/// Whether `arguments` contains `--mode validate`, in which Envoy only validates its configuration.
pub fn is_validation(arguments: &[OsString]) -> bool {
    arguments
        .windows(2)
        .any(|pair| pair == ["--mode", "validate"])
}
