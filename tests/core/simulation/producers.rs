//! The Runtime's log and exporter, and the exporter of its callers and tools.

use prost::Message;
use wholetrace::ids::{Id, TraceId};
use wholetrace::propagation::TraceParent;

use super::coverage::Promise;
use super::disturbances;
use super::history::{Export, SpanRecord};
use super::workload::{SpanTraces, TraceKey, Workload, WorkloadEvent};
use super::world::World;
use crate::spans::*;

const RETRY_DELAYS: [u64; 3] = [500, 1000, 2000];
/// By exporter: the Runtime's, and a stock SDK's.
const MAX_BATCH_DELAYS: [u64; 2] = [2000, 5000];
const NANOS_PER_MILLI: u64 = 1_000_000;

pub fn schedule_workload(world: &mut World, workload: Workload) {
    for (time, event) in workload.events {
        world.schedule_action(time - EPOCH, |world| match event {
            WorkloadEvent::Command {
                traces,
                caller_span_id,
            } => send_command(world, traces, caller_span_id),
            WorkloadEvent::SpanEnd { traces, span } => end_span(world, traces, *span),
        });
    }
}

fn get_trace_id(world: &World, trace_key: TraceKey) -> TraceId {
    world
        .producers
        .trace_ids
        .get(&trace_key)
        .copied()
        .unwrap_or(build_trace_id(trace_key))
}

/// While the proxy is down, the caller reaches the Runtime directly.
fn send_command(world: &mut World, traces: SpanTraces, caller_span_id: Option<u64>) {
    let to_trace_parent = |span_id: u64| TraceParent {
        trace_id: build_trace_id(traces.exported_trace_key),
        parent_id: Id(span_id.to_be_bytes()),
        flags: 1,
    };
    let now = world.now();
    if let Some(proxy) = &mut world.machines[0].proxy {
        // The proxy asserts that the node does not hold the request.
        let context = proxy.send_command(caller_span_id.map(to_trace_parent));
        world.coverage.record_check(Promise::TrafficIsUnaffected);
        world.log_event(|_| format!("a command under {}", context.trace_id));
        world
            .producers
            .trace_ids
            .insert(traces.exported_trace_key, context.trace_id);
        let record = SpanRecord {
            trace_id: context.trace_id,
            export_trace_id: context.trace_id,
            turn_id: None,
            is_edge: true,
            is_head: true,
            is_failed: false,
            size: 0,
            started_at: now,
            ended_at: now,
            acknowledged_at: None,
            first_stored_at: None,
            loss_limit: None,
            was_held_at_kill: false,
        };
        world
            .history
            .spans
            .insert(u64::from_be_bytes(context.parent_id.0), record);
    }
    if traces.exported_trace_key != traces.original_trace_key {
        let target = get_trace_id(world, traces.original_trace_key);
        world
            .history
            .steering_targets
            .insert(get_trace_id(world, traces.exported_trace_key), target);
    }
}

fn end_span(world: &mut World, traces: SpanTraces, span: Span) {
    let original_trace_id = get_trace_id(world, traces.original_trace_key);
    let export_trace_id = get_trace_id(world, traces.exported_trace_key);
    let now = world.now();
    let turn_id = match span.get_attribute("nylorun.turn.id") {
        Some(Value::StringValue(turn_id)) => Some(turn_id.parse::<u64>().unwrap()),
        _ => None,
    };
    if let Some(turn_id) = turn_id {
        let logged_span = Span {
            trace_id: original_trace_id.0.into(),
            ..span.clone()
        };
        world
            .producers
            .turn_log
            .entry(turn_id.to_string())
            .or_default()
            .push(logged_span);
        if span.id() == turn_id {
            world
                .producers
                .feed
                .ended_turns
                .push((turn_id.to_string(), now));
        }
    }
    let record = SpanRecord {
        trace_id: original_trace_id,
        export_trace_id,
        turn_id,
        is_edge: false,
        is_head: turn_id.is_none() && span.parent_span_id.is_empty(),
        is_failed: span.status.is_some(),
        size: span.encoded_len(),
        started_at: span.start_time_unix_nano / NANOS_PER_MILLI,
        ended_at: now,
        acknowledged_at: None,
        first_stored_at: None,
        loss_limit: None,
        was_held_at_kill: false,
    };
    world.history.spans.insert(span.id(), record);
    let exporter_index = usize::from(turn_id.is_none());
    world.producers.exporters[exporter_index].queue.push(Span {
        trace_id: export_trace_id.0.into(),
        ..span
    });
    schedule_batch(world, exporter_index);
}

fn schedule_batch(world: &mut World, exporter_index: usize) {
    let exporter = &mut world.producers.exporters[exporter_index];
    if exporter.is_busy || exporter.queue.is_empty() {
        return;
    }
    exporter.is_busy = true;
    let delay = world.rng.u64(..MAX_BATCH_DELAYS[exporter_index]);
    world.schedule_action(delay, move |world| {
        let batch = std::mem::take(&mut world.producers.exporters[exporter_index].queue);
        world.producers.sent_batches.push(batch.clone());
        export_batch_with_retry(world, batch, 0, Some(exporter_index));
    });
}

/// Exports a batch that was exported before.
pub fn export_duplicate_batch(world: &mut World, batch: Vec<Span>) {
    export_batch_with_retry(world, batch, 0, None);
}

/// Drops the batch after the last of `RETRY_DELAYS`.
fn export_batch_with_retry(
    world: &mut World,
    batch: Vec<Span>,
    retry_count: usize,
    exporter_index: Option<usize>,
) {
    let headers = [
        (":method", "POST"),
        (":path", "/v1/traces"),
        ("content-type", "application/x-protobuf"),
    ];
    let sent_at = world.now();
    world.send_request(
        0,
        &headers,
        build_request(&batch).encode_to_vec(),
        move |world, response| {
            world.log_event(|_| {
                format!(
                    "an export got {}: {}",
                    response.status,
                    format_spans(&batch)
                )
            });
            let export = Export {
                interval: sent_at..=world.now(),
                span_ids: batch.iter().map(Span::id).collect(),
            };
            if response.status == 200 {
                record_acknowledgement(world, &export);
            }
            world.history.exports.push(export);
            match (response.status, RETRY_DELAYS.get(retry_count)) {
                (0 | 503, Some(delay)) => {
                    let retry_export = move |world: &mut World| {
                        export_batch_with_retry(world, batch, retry_count + 1, exporter_index)
                    };
                    return world.schedule_action(*delay, retry_export);
                }
                (0 | 200 | 413 | 503, _) => {}
                (status, _) => panic!("an export got the unexpected status {status}"),
            }
            if let Some(index) = exporter_index {
                world.producers.exporters[index].is_busy = false;
                schedule_batch(world, index);
            }
        },
    );
}

fn record_acknowledgement(world: &mut World, export: &Export) {
    for span_id in &export.span_ids {
        world
            .history
            .spans
            .get_mut(span_id)
            .unwrap()
            .acknowledged_at
            .get_or_insert(*export.interval.end());
    }
    if world.scenario.replica_count == 0 {
        world.record_acceptance(0, &export.span_ids, *export.interval.start());
    }
    world.producers.acknowledged_export_count += 1;
    if world.scenario.exports_before_kill == Some(world.producers.acknowledged_export_count) {
        let trace_id = world.history.spans[&export.span_ids[0]].trace_id;
        disturbances::schedule_owner_kill(world, trace_id);
    }
}

/// For the log of a replayed schedule.
pub fn format_spans(spans: &[Span]) -> String {
    let descriptions = spans.iter().map(|span| {
        let kind = match (
            span.get_attribute("gen_ai.operation.name"),
            span.get_attribute("http.route"),
        ) {
            (Some(Value::StringValue(operation)), _) => operation,
            (_, Some(_)) => "edge",
            _ => "span",
        };
        let to_offset = |nanos: u64| {
            (nanos / NANOS_PER_MILLI)
                .checked_signed_diff(EPOCH)
                .unwrap()
        };
        let [start, end] = [span.start_time_unix_nano, span.end_time_unix_nano].map(to_offset);
        let root_label = if span.parent_span_id.is_empty() {
            "root "
        } else {
            ""
        };
        let synthetic_label = if span.get_attribute("wholetrace.made").is_some() {
            "synthetic "
        } else {
            ""
        };
        format!(
            "{synthetic_label}{root_label}{kind} {} of {} {start}-{end}",
            span.id() % 100_000,
            const_hex::encode(&span.trace_id[6..8])
        )
    });
    descriptions.collect::<Vec<_>>().join(", ")
}
