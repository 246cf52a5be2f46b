//! Shares a rejected configuration change with the other VMs, and updates the `config_rejected`
//! gauge.

use super::clock::MonotonicClock;
use super::host::{Host, Metric};
use super::shared::SharedValue;
use crate::config::Settings;
use crate::metrics::Gauge;
use crate::sharing::rejection::{RejectedChange, RejectionState};
use crate::time::Instant;

/// Call when a configuration fails to load. Envoy then destroys this VM, and the others keep their
/// settings.
pub fn record_rejection(host: &impl Host, error: &str) {
    // Envoy ignores a push of the configuration that it already runs, so no VM can see a rollback.
    let message = format!(
        "{error}. To clear this, push a configuration that differs from the one in use, or restart"
    );
    let now = MonotonicClock::new(host).read_instant(host);
    update_state(host, |state| state.record_rejection(&message, now));
}

pub fn record_load(host: &impl Host, settings: &Settings, now: Instant) {
    update_state(host, |state| state.record_load(settings, now));
}

pub fn read_rejected_change(host: &impl Host) -> Option<RejectedChange> {
    RejectionState::read_value(host).rejected_change
}

fn update_state(host: &impl Host, mutator: impl FnMut(&mut RejectionState)) {
    RejectionState::update_value(host, mutator);
    host.report_metric(
        Metric::Gauge(Gauge::ConfigRejected),
        read_rejected_change(host).is_some().into(),
    );
}
