//! The cost of a span on each code path.

use std::time::Duration;

use harness::envoy::{Discovery, Envoy, get_module_path};
use stand_ins::http::find_free_port;
use stand_ins::runtime::Runtime;
use stand_ins::turn::now_nanos;
use stand_ins::wait::wait_until;
use tempfile::TempDir;
use tokio::time::sleep;

use crate::exporter::Exporter;
use crate::figures::Measurements;
use crate::input::{
    Inputs, TurnGroup, WireFormat, Workload, count_spans, count_turns, list_traces,
};
use crate::sink::{Sink, group_by_trace};
use crate::subject::{RunningSubject, Subject, create_launch, start_envoy, with_floor_filter};
use crate::usage::{read_cpu_micros, read_proxy_cpu_micros};

/// Long enough for queues to empty and metrics to be updated.
const SETTLE_DELAY: Duration = Duration::from_secs(1);

pub async fn measure_streaming(
    subject: Subject,
    load: Workload,
    inputs: &mut Inputs,
    sink: &Sink,
) -> Measurements {
    let groups = inputs.get_groups(load);
    measure_cpu_per_span(&subject.start(sink, None).await, load.wire, groups, sink).await
}

async fn measure_cpu_per_span(
    running: &RunningSubject,
    wire: WireFormat,
    groups: &[TurnGroup],
    sink: &Sink,
) -> Measurements {
    let exporter = running.create_exporter(wire);
    let (warm_up, measured) = groups.split_at(groups.len().div_ceil(10));
    exporter.send_steps(warm_up).await;
    sink.receive_traces(&list_traces(warm_up), || ()).await;

    let before = running.measure_cpu();
    exporter.send_steps(measured).await;
    let after = sink
        .receive_traces(&list_traces(measured), || running.measure_cpu())
        .await;
    [
        ("cpu", (after - before) / count_spans(measured)),
        ("sent", sink.received_bytes() as f64 / count_spans(groups)),
    ]
    .into()
}

/// Measures the I/O cost in Envoy, the kernel and the launcher, with a filter that decodes nothing.
pub async fn measure_io_baseline(
    load: Workload,
    has_journal: bool,
    inputs: &mut Inputs,
    sink: &Sink,
) -> Measurements {
    let launch = match has_journal {
        true => with_floor_filter(
            create_launch("sidecar", sink).with_journal(),
            "exports and journal",
        ),
        false => with_floor_filter(create_launch("sidecar", sink), "exports"),
    };
    let groups = inputs.get_groups(load);
    let envoy = start_envoy(&launch).await;
    let exporter = Exporter::from_envoy(load.wire, &envoy);
    let mut push_count = 0;
    let mut measure_cpu_after = async |groups: &[TurnGroup]| {
        for group in groups {
            let trace_count = group.traces.len();
            let export_count = group.steps.len();
            for (index, batch) in group.steps.iter().enumerate() {
                let batch_trace_count = (trace_count + index) / export_count;
                exporter
                    .with_header("traces", &batch_trace_count.to_string())
                    .send_batch(batch)
                    .await;
            }
            push_count += trace_count;
        }
        wait_until("every push", async || sink.unread_count() == push_count).await;
        read_proxy_cpu_micros(&envoy)
    };
    let (warm_up, measured) = groups.split_at(groups.len().div_ceil(10));
    let before = measure_cpu_after(warm_up).await;
    let after = measure_cpu_after(measured).await;
    [("cpu", (after - before) / count_spans(measured))].into()
}

/// Measures traces per second, with all traces due at about the same time.
pub async fn measure_high_latency_ingest(subject: Subject, inputs: &mut Inputs) -> Measurements {
    let groups = inputs.get_groups(Workload {
        span_count: 92_160,
        ..Workload::PLAIN
    });
    let sink = &Sink::start(Duration::from_millis(300)).await;
    let running = subject.start(sink, None).await;
    running
        .create_exporter(WireFormat::Protobuf)
        .send_steps(groups)
        .await;
    wait_until("every trace", async || {
        sink.unread_count() >= count_turns(groups) as usize
    })
    .await;
    sink.receive_traces(&list_traces(groups), || ()).await;
    [("rate", count_turns(groups) / sink.busy_time().as_secs_f64())].into()
}

pub async fn measure_large_trace(spans: usize, inputs: &mut Inputs, sink: &Sink) -> Measurements {
    let trace = std::slice::from_ref(inputs.get_large_trace(spans));
    let running = Subject::Journaled.start(sink, None).await;
    let before = running.measure_cpu();
    running
        .create_exporter(WireFormat::Json)
        .send_steps(trace)
        .await;
    let after = sink
        .receive_split_traces(&trace[0].traces, || running.measure_cpu())
        .await;
    [("cpu", (after - before) / count_spans(trace))].into()
}

/// Opens every turn, measures resident memory, and then closes every turn.
pub async fn measure_open_turns(
    subject: Subject,
    load: Workload,
    inputs: &mut Inputs,
    sink: &Sink,
) -> Measurements {
    let hold_duration = Duration::from_secs(4) + Duration::from_secs(12).mul_f64(inputs.scale);
    let groups = inputs.get_groups(load);
    let running = subject.start(sink, Some(hold_duration)).await;
    let exporter = running.create_exporter(load.wire);

    sleep(SETTLE_DELAY).await;
    let before = running.measure_cpu();
    let empty_bytes = running.measure_resident_bytes();
    exporter.send_steps(groups).await;
    sleep(2 * SETTLE_DELAY).await;
    let full_bytes = running.measure_resident_bytes();
    assert_eq!(
        sink.unread_count(),
        0,
        "traces were sent before memory was measured"
    );
    exporter.send_roots(groups).await;
    let after = sink
        .receive_traces(&list_traces(groups), || running.measure_cpu())
        .await;

    let memory = (full_bytes - empty_bytes) / (count_spans(groups) - count_turns(groups));
    [
        ("memory", memory),
        ("cpu", (after - before) / count_spans(groups)),
    ]
    .into()
}

/// Exports only the roots, so that a trace is whole only if its turn was read back.
pub async fn measure_backfill(inputs: &Inputs, sink: &Sink) -> Measurements {
    let runtime = Runtime::start_server(find_free_port()).await;
    let groups: Vec<_> = Workload::PLAIN
        .generate_turns(inputs.seed, inputs.scale)
        .map(|turns| {
            runtime.record_turns(&turns);
            let roots: Vec<_> = turns.iter().map(|turn| turn.root().clone()).collect();
            let traces = group_by_trace(turns.iter().flat_map(|turn| &turn.spans));
            TurnGroup {
                steps: vec![WireFormat::Json.encode_spans(&roots)],
                roots: Vec::new(),
                traces,
            }
        })
        .collect();
    let envoy = start_envoy(
        &create_launch("sidecar", sink)
            .with_upstreams(runtime.port, sink.port)
            .with_backfill(true),
    )
    .await;
    measure_cpu_per_span(
        &RunningSubject::Envoys(vec![envoy]),
        WireFormat::Json,
        &groups,
        sink,
    )
    .await
}

/// Exports nothing, so that every turn is found in the feed and read back.
pub async fn measure_feed(inputs: &Inputs, sink: &Sink) -> Measurements {
    let runtime = Runtime::start_server(find_free_port()).await;
    let launch = create_launch("sidecar", sink)
        .with_journal()
        .with_upstreams(runtime.port, sink.port)
        .with_backfill(true);
    let envoy = start_envoy(&launch).await;
    wait_until("the feed", async || {
        envoy.get_status().await["feed"]["health"] == "following"
    })
    .await;
    let turns: Vec<_> = Workload::PLAIN
        .generate_turns(inputs.seed, inputs.scale)
        .flatten()
        .map(|turn| turn.with_end_time(now_nanos()))
        .collect();
    let expected = group_by_trace(turns.iter().flat_map(|turn| &turn.spans));

    let before = read_proxy_cpu_micros(&envoy);
    runtime.record_in_feed(&turns);
    let after = sink
        .receive_traces(&[&expected], || read_proxy_cpu_micros(&envoy))
        .await;
    [(
        "cpu",
        (after - before) / expected.values().map(Vec::len).sum::<usize>() as f64,
    )]
    .into()
}

pub async fn measure_handover(inputs: &mut Inputs, sink: &Sink) -> Measurements {
    let budget_fraction = inputs.scale.min(1.0) * 0.6;
    let groups = inputs.get_groups(Workload::with_open_turns(100_000));
    let module_directory = TempDir::new().expect("cannot create a temporary directory");
    let envoy =
        start_envoy(&create_launch("sidecar", sink).with_discovery(Discovery::Filter)).await;
    let exporter = Exporter::from_envoy(WireFormat::Protobuf, &envoy);
    let empty_handover_cpu = upgrade_module(&envoy, &module_directory, b'a').await;

    // A sample estimates how many groups fill the budget.
    let sample_size = groups.len().div_ceil(20);
    exporter.send_steps(&groups[..sample_size]).await;
    sleep(SETTLE_DELAY).await;
    let sample_fraction =
        envoy.get_metric("held_bytes").await as f64 / envoy.get_metric("budget_bytes").await as f64;
    let held_groups = &groups[..((sample_size as f64 * budget_fraction / sample_fraction)
        as usize)
        .clamp(sample_size, groups.len())];
    exporter.send_steps(&held_groups[sample_size..]).await;
    sleep(SETTLE_DELAY).await;

    let full_handover_cpu = upgrade_module(&envoy, &module_directory, b'b').await;
    // All the roots at once would exceed the budget.
    for chunk in held_groups.chunks(16) {
        exporter.send_roots(chunk).await;
        sink.receive_traces(&list_traces(chunk), || ()).await;
    }
    [(
        "cpu",
        (full_handover_cpu - empty_handover_cpu)
            / (count_spans(held_groups) - count_turns(held_groups)),
    )]
    .into()
}

/// Pushes a module that differs by `marker`, and returns the CPU time from its load to the end of
/// the handover.
async fn upgrade_module(envoy: &Envoy, directory: &TempDir, marker: u8) -> f64 {
    let path = directory.path().join(format!("{marker}.wasm"));
    let custom_section = [0, 2, 1, marker];
    std::fs::write(
        &path,
        [
            std::fs::read(get_module_path()).expect("cannot read the module"),
            custom_section.into(),
        ]
        .concat(),
    )
    .expect("cannot write the module");
    let upgraded = envoy
        .launch
        .clone()
        .with_env("WHOLETRACE_WASM", path.display());
    // No VM is the assembler until the receive port has had a request, so this comes first.
    let held_trace_count = envoy.get_status().await["held"]["traces"].clone();
    let handover_count = envoy.get_metric("handovers").await;

    envoy.push_config(&upgraded).await;
    // Starts after the load, since compilation time varies by more than a handover costs.
    let before = read_cpu_micros(envoy.get_envoy_pid());
    wait_until("the handover", async || {
        // Each poll costs Envoy CPU time, so the interval is long.
        sleep(SETTLE_DELAY).await;
        envoy.get_metric("handovers").await > handover_count
            && envoy.get_status().await["held"]["traces"] == held_trace_count
    })
    .await;
    read_cpu_micros(envoy.get_envoy_pid()) - before
}
