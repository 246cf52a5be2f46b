//! The CPU usage of a process, summed over its threads.

use std::time::Duration;

use harness::envoy::Envoy;
use nix::time::clock_getcpuclockid;
use nix::unistd::Pid;

/// User and system time, from the process's CPU clock.
pub fn read_cpu_micros(pid: u32) -> f64 {
    let time = clock_getcpuclockid(Pid::from_raw(pid as i32))
        .and_then(|clock| clock.now())
        .expect("cannot read the process's CPU clock");
    Duration::from(time).as_secs_f64() * 1e6
}

/// Envoy and its launcher, which also serves the journal.
pub fn read_proxy_cpu_micros(envoy: &Envoy) -> f64 {
    read_cpu_micros(envoy.get_envoy_pid()) + read_cpu_micros(envoy.launcher_pid())
}
