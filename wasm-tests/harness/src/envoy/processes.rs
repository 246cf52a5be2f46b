//! Signals, exit status and memory usage of the Envoy and launcher processes.

use std::fs;
use std::process::ExitStatus;
use std::time::{Duration, Instant};

use rustix::process::{Pid, Resource, Rlimit, Signal, kill_process, prlimit};
use stand_ins::wait::{wait_until, wait_until_some};

use super::Envoy;

impl Envoy {
    /// The process id of Envoy, not of the launcher.
    pub fn get_envoy_pid(&self) -> u32 {
        self.parse_logged_pid()
            .expect("the launcher has started Envoy")
    }

    pub fn launcher_pid(&self) -> u32 {
        self.launcher.id()
    }

    fn parse_logged_pid(&self) -> Option<u32> {
        self.read_log().lines().find_map(|line| {
            line.split_once("wholetrace: Envoy is process ")?
                .1
                .parse()
                .ok()
        })
    }

    /// Signals Envoy directly, as a mesh does, so there is no flush. Waits for both processes to
    /// exit.
    pub async fn signal_envoy_and_wait(&mut self, signal: Signal) -> ExitStatus {
        kill_process(to_pid(self.get_envoy_pid()), signal).expect("cannot signal Envoy");
        self.wait_for_exit().await
    }

    /// Signals only the launcher, as a user does. Waits for both processes to exit.
    pub async fn signal_launcher_and_wait(&mut self, signal: Signal) -> ExitStatus {
        self.signal_launcher(signal);
        let status = self.wait_for_exit().await;
        wait_until("Envoy to exit with its launcher", async || {
            !is_running(self.get_envoy_pid())
        })
        .await;
        status
    }

    pub fn signal_launcher(&self, signal: Signal) {
        kill_process(to_pid(self.launcher_pid()), signal).expect("cannot signal the launcher");
    }

    /// Sends SIGKILL to the launcher and Envoy, unless they have exited.
    pub fn kill_processes(&mut self) {
        if !matches!(self.launcher.try_wait(), Ok(None)) {
            return;
        }
        let envoy_pid = self.parse_logged_pid();
        // The kernel propagates the signal to Envoy.
        let _ = self.launcher.kill();
        let _ = self.launcher.wait();
        let deadline = Instant::now() + Duration::from_secs(30);
        while envoy_pid.is_some_and(is_running) && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(5));
        }
    }

    /// Returns the launcher's exit status, which equals Envoy's if Envoy exited first.
    pub async fn wait_for_exit(&mut self) -> ExitStatus {
        wait_until_some("the launcher to exit", async || {
            self.launcher.try_wait().expect("cannot poll the launcher")
        })
        .await
    }

    /// Simulates a full disk for journal objects larger than `bytes`. `None` removes the limit.
    pub fn limit_object_size(&self, bytes: Option<u64>) {
        let limit = Rlimit {
            current: bytes,
            maximum: None,
        };
        prlimit(Some(to_pid(self.launcher_pid())), Resource::Fsize, limit)
            .expect("cannot set the file size limit");
    }

    pub fn read_resident_bytes(&self) -> u64 {
        read_resident_bytes(self.get_envoy_pid())
    }

    /// Peak resident set size, in bytes.
    pub fn read_peak_resident_bytes(&self) -> u64 {
        read_memory_field(self.get_envoy_pid(), "VmHWM:")
    }
}

fn to_pid(raw_pid: u32) -> Pid {
    Pid::from_raw(raw_pid as i32).expect("the process id is valid")
}

/// An orphan can remain a zombie indefinitely, and its main thread can be a zombie before the other
/// threads exit.
fn is_running(pid: u32) -> bool {
    let status = fs::read_to_string(format!("/proc/{pid}/status"));
    status.is_ok_and(|status| !status.contains("State:\tZ") || !status.contains("Threads:\t1\n"))
}

pub fn read_resident_bytes(pid: u32) -> u64 {
    read_memory_field(pid, "VmRSS:")
}

fn read_memory_field(pid: u32, label: &str) -> u64 {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).expect("the process is running");
    let line = status
        .lines()
        .find_map(|line| line.strip_prefix(label)?.strip_suffix("kB"));
    line.and_then(|kib| kib.trim().parse::<u64>().ok())
        .expect("the process status has the memory field")
        << 10
}
