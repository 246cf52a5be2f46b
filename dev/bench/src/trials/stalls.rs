//! The maximum latency of a proxied request while its worker runs one large task.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use harness::envoy::{Envoy, LaunchConfig};
use serde_json::json;
use stand_ins::http::Client;
use stand_ins::wait::wait_until;
use tokio::time::sleep;

use super::requests::{Route, send_request};
use crate::exporter::Exporter;
use crate::figures::Measurements;
use crate::input::{
    ContentKind, Inputs, WireFormat, Workload, count_spans, count_turns, list_traces,
};
use crate::sink::Sink;
use crate::subject::{create_launch, start_envoy};
use crate::usage::read_proxy_cpu_micros;

/// With one worker, every request shares the assembler's thread.
fn build_single_worker_proxy(sink: &Sink) -> LaunchConfig {
    let mut launch = create_launch("sidecar", sink)
        .with_journal()
        .with_config(json!({"assemble": {"retain": "1s"}}));
    launch.worker_count = 1;
    launch
}

/// Returns the maximum latency, in milliseconds, of sequential requests while `work` runs.
async fn measure_max_latency(envoy: &Envoy, work: impl Future<Output = ()>) -> f64 {
    let call = Route::Untraced.create_call(envoy);
    let client = Client::new_http1();
    let is_done = Arc::new(AtomicBool::new(false));
    let is_done_in_task = is_done.clone();
    send_request(&call, &client).await;
    let requests = tokio::spawn(async move {
        let mut max_latency = Duration::ZERO;
        while !is_done_in_task.load(Ordering::Relaxed) {
            let start = Instant::now();
            send_request(&call, &client).await;
            max_latency = max_latency.max(start.elapsed());
            sleep(Duration::from_millis(1)).await;
        }
        max_latency
    });
    work.await;
    is_done.store(true, Ordering::Relaxed);
    requests
        .await
        .expect("the request task panicked")
        .as_secs_f64()
        * 1000.0
}

async fn measure_idle_latency(envoy: &Envoy) -> f64 {
    wait_for_journal(envoy).await;
    measure_max_latency(envoy, sleep(Duration::from_secs(1))).await
}

async fn wait_for_journal(envoy: &Envoy) {
    wait_until("the journal", async || {
        envoy.get_status().await["journal"]["healthy"] == true
    })
    .await;
}

/// Measures from the trace's first export until its release.
pub async fn measure_large_trace(inputs: &mut Inputs, sink: &Sink) -> Measurements {
    let trace = inputs.get_large_trace(200_000);
    let envoy = start_envoy(&build_single_worker_proxy(sink)).await;
    let idle_latency = measure_idle_latency(&envoy).await;
    let work = async {
        Exporter::from_envoy(WireFormat::Json, &envoy)
            .send_steps(std::slice::from_ref(trace))
            .await;
        envoy.wait_for_metric("traces_released", 1).await;
    };
    let max_latency = measure_max_latency(&envoy, work).await;
    sink.receive_split_traces(&trace.traces, || ()).await;
    [("rest", idle_latency), ("longest", max_latency)].into()
}

/// Exports of 8 MiB of JSON, with and without content, starting on a cold VM.
pub async fn measure_large_exports(inputs: &mut Inputs, sink: &Sink) -> Measurements {
    let envoy = start_envoy(&build_single_worker_proxy(sink)).await;
    let idle_latency = measure_idle_latency(&envoy).await;
    let mut max_latency = 0.0_f64;
    for (text, turns_per_group) in [(ContentKind::Short, 460), (ContentKind::Excerpts, 230)] {
        let load = Workload {
            wire: WireFormat::Json,
            content_kind: text,
            span_count: 1,
            turns_per_group,
            batch_size: usize::MAX,
            ..Workload::PLAIN
        };
        let groups = inputs.get_groups(load);
        let mut sizes = groups
            .iter()
            .flat_map(|group| &group.steps)
            .map(|export| export.len());
        assert!(
            sizes.all(|size| size >= 8 << 20),
            "an export is under 8 MiB"
        );
        max_latency = max_latency.max(
            measure_max_latency(
                &envoy,
                Exporter::from_envoy(WireFormat::Json, &envoy).send_steps(groups),
            )
            .await,
        );
        sink.receive_traces(&list_traces(groups), || ()).await;
    }
    [("rest", idle_latency), ("longest", max_latency)].into()
}

/// Open turns fill most of the budget. Short-lived turns trigger a compaction, and a new process
/// loads the journal.
pub async fn measure_journal(inputs: &mut Inputs, sink: &Sink) -> Measurements {
    const OPEN_TURNS: Workload = Workload::with_open_turns(40_000);
    const CLOSED_TURNS: Workload = Workload {
        span_count: 300_000,
        ..Workload::PLAIN
    };
    let is_full_size = inputs.scale >= 1.0;
    let [open_groups, closed_groups] = inputs.get_group_pair([OPEN_TURNS, CLOSED_TURNS]);
    let mut envoy = start_envoy(&build_single_worker_proxy(sink)).await;
    let idle_latency = measure_idle_latency(&envoy).await;
    let exporter = Exporter::from_envoy(WireFormat::Protobuf, &envoy);
    exporter.send_steps(open_groups).await;

    let first_segment = envoy
        .launch
        .get_state_dir()
        .join(format!("journal/segment-{:020}", 0));
    assert!(first_segment.exists(), "the journal was compacted too soon");
    let mut compaction_latency = 0.0_f64;
    for chunk in closed_groups.chunks(8) {
        compaction_latency =
            compaction_latency.max(measure_max_latency(&envoy, exporter.send_steps(chunk)).await);
        sink.receive_traces(&list_traces(chunk), || ()).await;
        if !first_segment.exists() {
            break;
        }
    }
    assert!(
        !first_segment.exists() || !is_full_size,
        "the journal was not compacted"
    );
    envoy
        .wait_for_metric("traces_held", count_turns(open_groups) as usize)
        .await;

    envoy.restart_process().await;
    let load_latency = measure_max_latency(&envoy, wait_for_journal(&envoy)).await;

    // Loads again without requests, whose CPU time would distort the measurement.
    envoy.restart_process().await;
    let before = read_proxy_cpu_micros(&envoy);
    wait_for_journal(&envoy).await;
    let cpu = (read_proxy_cpu_micros(&envoy) - before)
        / (count_spans(open_groups) - count_turns(open_groups));

    // All the roots at once would exceed the budget.
    for chunk in open_groups.chunks(16) {
        Exporter::from_envoy(WireFormat::Protobuf, &envoy)
            .send_roots(chunk)
            .await;
        sink.receive_traces(&list_traces(chunk), || ()).await;
    }
    [
        ("rest", idle_latency),
        ("compacting", compaction_latency),
        ("loading", load_latency),
        ("cpu", cpu),
    ]
    .into()
}
