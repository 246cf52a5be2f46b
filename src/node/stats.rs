//! Reports the core's counters, histograms and gauges to the host.

use super::host::{Host, Metric};
use crate::metrics::{Counter, Gauge, Histogram, MetricBuffer};

pub fn report_counters(host: &impl Host, metrics: &mut MetricBuffer) {
    // Envoy rejects an increment of zero.
    for (counter, count) in Counter::ALL
        .iter()
        .zip(metrics.take_counts())
        .filter(|(_, count)| *count > 0)
    {
        host.report_metric(Metric::Counter(*counter), count);
    }
    metrics
        .delivery_delays
        .drain(..)
        .for_each(|delay| host.report_metric(Metric::Histogram(Histogram::DeliveryDelay), delay));
}

/// Reports the assembler's gauges. The VM that loads or rejects a configuration sets
/// [`Gauge::ConfigRejected`].
pub fn report_gauges(host: &impl Host, read_gauge: impl Fn(Gauge) -> u64) {
    for gauge in Gauge::ALL
        .iter()
        .filter(|gauge| **gauge != Gauge::ConfigRejected)
    {
        host.report_metric(Metric::Gauge(*gauge), read_gauge(*gauge));
    }
}
