//! The CPU usage of a proxy with no traffic.

use std::iter::once;
use std::time::Duration;

use futures_util::future::join_all;
use serde_json::json;
use tokio::time::sleep;

use super::requests::build_bare_proxy;
use crate::exporter::Exporter;
use crate::figures::Measurements;
use crate::input::{Inputs, WireFormat, Workload, count_turns};
use crate::sink::Sink;
use crate::subject::{create_launch, start_envoy, with_floor_filter};
use crate::usage::{read_cpu_micros, read_proxy_cpu_micros};

/// Two of Envoy's periods for flushing its statistics.
const MEASUREMENT_WINDOW: Duration = Duration::from_secs(10);

/// Bare Envoy, an empty proxy, one that holds 100,000 traces, and one whose filter does nothing,
/// side by side.
pub async fn measure_idle_cpu(inputs: &mut Inputs, sink: &Sink) -> Measurements {
    let groups = inputs.get_groups(Workload::with_open_turns(100_000));
    let build_proxy = || {
        create_launch("sidecar", sink)
            .with_journal()
            .with_config(json!({"assemble": {"memory": "768MiB"}}))
    };
    let envoys = join_all(
        [
            build_bare_proxy(sink),
            build_proxy(),
            build_proxy(),
            with_floor_filter(build_proxy(), ""),
        ]
        .iter()
        .map(start_envoy),
    )
    .await;
    envoys[1].get_status().await;
    Exporter::from_envoy(WireFormat::Protobuf, &envoys[2])
        .send_steps(groups)
        .await;
    envoys[2]
        .wait_for_metric("traces_held", count_turns(groups) as usize)
        .await;
    // Each trace is examined once when its timer expires, which must not count as idle CPU.
    sleep(Duration::from_secs(4)).await;

    // The launcher is excluded for bare Envoy, which does not need it.
    let measure_cpu = || {
        once(read_cpu_micros(envoys[0].get_envoy_pid()))
            .chain(envoys[1..].iter().map(read_proxy_cpu_micros))
            .collect::<Vec<_>>()
    };
    let before = measure_cpu();
    sleep(MEASUREMENT_WINDOW).await;
    let after = measure_cpu();
    let compute_cpu_rate =
        |index: usize| (after[index] - before[index]) / 1000.0 / MEASUREMENT_WINDOW.as_secs_f64();
    [
        ("bare", compute_cpu_rate(0)),
        ("empty", compute_cpu_rate(1)),
        ("holding", compute_cpu_rate(2)),
        ("floor", compute_cpu_rate(3)),
    ]
    .into()
}
