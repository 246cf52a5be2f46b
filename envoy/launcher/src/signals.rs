//! Handlers for SIGTERM, SIGINT and SIGHUP.

use std::io;

use futures_util::future::select_all;
use rustix::process::Signal as Number;
use tokio::signal::unix::{Signal, SignalKind, signal};

/// Once this is created, these signals no longer terminate the process.
pub struct StopSignals(Vec<Signal>);

impl StopSignals {
    pub fn register_handlers() -> io::Result<Self> {
        // A write past `ulimit -f` then fails as it does on a full disk.
        drop(signal(SignalKind::from_raw(Number::XFSZ.as_raw()))?);
        let hangup = (!is_sighup_ignored()).then(SignalKind::hangup);
        let kinds = [SignalKind::terminate(), SignalKind::interrupt()]
            .into_iter()
            .chain(hangup);
        kinds.map(signal).collect::<Result<_, _>>().map(Self)
    }

    pub async fn wait_for_signal(&mut self) {
        select_all(self.0.iter_mut().map(|signal| Box::pin(signal.recv()))).await;
    }
}

/// SIGHUP is the lowest bit of the mask of ignored signals.
fn is_sighup_ignored() -> bool {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let mask = status
        .lines()
        .find_map(|line| u64::from_str_radix(line.strip_prefix("SigIgn:")?.trim(), 16).ok());
    mask.is_some_and(|mask| mask & 1 == 1)
}
