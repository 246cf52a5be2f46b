//! Serves a proxy's calls, with injected faults: as the ingest, the Runtime, the journal's store
//! and the replicas.

use std::collections::BTreeSet;

use prost::Message;
use wholetrace::http::{Call, Response};
use wholetrace::ids::{Id, TraceId};

use super::coverage::Promise;
use super::disk::DISK_FULL;
use super::history::{Migration, Push, PushedSpan, WaitKind};
use super::producers::format_spans;
use super::workload::CREDENTIAL;
use super::world::World;
use crate::fixture::{
    build_read_response, build_status_response, get_header, group_and_validate_traces,
    group_by_trace,
};
use crate::proxy::CallOrigin;
use crate::spans::*;

const GLASSRAY_SIZE_LIMIT: usize = 16 << 20;
/// The documented maxima of the wait after a failed call.
const MAX_INGEST_BACKOFF: u64 = 10_000;
const MAX_TRACE_BACKOFF: u64 = 60_000;
/// After failures of this many traces in a row, the assembler sends one push a second.
const FAILURE_THRESHOLD: usize = 3;
/// After a backoff, one request must succeed before the others follow.
const RECOVERY_PROBE_TIME: u64 = 2000;
const MAX_READ_BACKOFF: u64 = 8000;
const MAX_JOURNAL_BACKOFF: u64 = 2000;
/// After a failed probe or migration, two more probes must confirm the owner.
const MAX_MIGRATION_BACKOFF: u64 = 5000;
/// After this, an assembler repeats a push whose response a handover abandoned.
const MAX_IN_FLIGHT_TIME: u64 = 9000;

/// Returns a response to the process that made a call.
#[derive(Clone, Copy)]
struct Responder {
    machine_index: usize,
    generation: u64,
    caller: CallOrigin,
    sent_at: u64,
    /// Envoy answers 504 then.
    deadline: u64,
}

impl Responder {
    fn send_response(self, world: &mut World, delay: u64, response: Response) {
        let remaining_time = self.deadline.saturating_sub(world.now());
        world.schedule_action(delay.min(remaining_time), move |world| {
            let machine = &mut world.machines[self.machine_index];
            if let Some(proxy) = machine
                .proxy
                .as_mut()
                .filter(|_| machine.generation == self.generation)
            {
                proxy.send_response(
                    self.caller,
                    if delay < remaining_time {
                        response
                    } else {
                        build_status_response(504)
                    },
                );
            }
        });
    }

    /// Lets the machine's traces wait from the call until `backoff` after its response, which comes
    /// after `delay`.
    fn record_wait(self, world: &mut World, kind: WaitKind, delay: u64, backoff: u64) {
        let answered_at = world.now().saturating_add(delay).min(self.deadline);
        world.history.add_wait(
            self.machine_index,
            kind,
            self.sent_at..=answered_at + backoff,
        );
    }
}

pub fn serve_call(world: &mut World, machine_index: usize, caller: CallOrigin, call: Call) {
    let generation = world.machines[machine_index].generation;
    let sent_at = world.now();
    let responder = Responder {
        machine_index,
        generation,
        caller,
        sent_at,
        deadline: sent_at + call.timeout,
    };
    if !call.body.is_empty() {
        world.coverage.record_check(Promise::CredentialsAreRedacted);
        let offset = memchr::memmem::find(&call.body, CREDENTIAL.as_bytes());
        assert_eq!(
            offset, None,
            "a call to the cluster {} contains the credential",
            call.cluster
        );
    }
    match call.cluster.as_str() {
        "ingest" => serve_ingest_call(world, responder, &call),
        "runtime" => serve_runtime_call(world, responder, &call),
        "journal" => serve_journal_call(world, responder, call),
        _ => serve_replica_call(world, responder, call),
    }
}

struct IngestOutcome {
    status: u32,
    response_delay: u64,
    /// `None` if the request is not stored.
    storage_delay: Option<u64>,
    /// The ingest rejects the request for some of its spans, and takes other requests.
    is_rejection: bool,
}

fn is_rejected(spans: &[Span]) -> bool {
    spans.iter().any(|span| span.id() % 7 == 0)
}

fn choose_ingest_outcome(world: &mut World, call: &Call, has_rejected_span: bool) -> IngestOutcome {
    let latency = world.rng.u64(1..400);
    let failure = IngestOutcome {
        status: 503,
        response_delay: latency,
        storage_delay: None,
        is_rejection: false,
    };
    if world
        .scenario
        .max_request_bytes
        .is_some_and(|limit| call.body.len() > limit)
    {
        IngestOutcome {
            status: 413,
            ..failure
        }
    } else if world.should_inject_fault(world.scenario.has_ingest_faults, 6) {
        IngestOutcome {
            status: [429, 500, 503, 401][world.rng.usize(..4)],
            ..failure
        }
    } else if world.should_inject_fault(world.scenario.has_ingest_faults, 6) {
        IngestOutcome {
            storage_delay: Some(latency),
            ..failure
        }
    } else if world.should_inject_fault(world.scenario.has_late_pushes, 3) {
        let response_delay = if world.rng.bool() {
            latency
        } else {
            call.timeout
        };
        IngestOutcome {
            status: 504,
            response_delay,
            storage_delay: Some(world.rng.u64(1000..55_000)),
            ..failure
        }
    } else if let Some(status) = world.scenario.rejection_status
        && world.should_inject_fault(has_rejected_span, 1)
    {
        IngestOutcome {
            status,
            is_rejection: true,
            ..failure
        }
    } else {
        IngestOutcome {
            status: 200,
            storage_delay: Some(latency),
            ..failure
        }
    }
}

fn serve_ingest_call(world: &mut World, responder: Responder, call: &Call) {
    let traces = if world.scenario.is_merge_mode {
        group_by_trace(call)
    } else {
        group_and_validate_traces(call)
    };
    let outcome =
        choose_ingest_outcome(world, call, traces.values().any(|spans| is_rejected(spans)));
    for (trace_id, spans) in traces {
        record_push(world, responder, trace_id, &spans, &outcome);
    }
    // A rejection must delay no other trace, unless nothing else has succeeded.
    let recent_pushes = world
        .history
        .pushes
        .iter()
        .rev()
        .filter(|push| push.machine_index == responder.machine_index);
    let failed_trace_ids: BTreeSet<_> = recent_pushes
        .take_while(|push| push.status != 200)
        .map(|push| push.own_trace_id)
        .collect();
    if outcome.status != 200
        && (!outcome.is_rejection || failed_trace_ids.len() >= FAILURE_THRESHOLD)
    {
        responder.record_wait(
            world,
            WaitKind::Push,
            outcome.response_delay,
            MAX_INGEST_BACKOFF + RECOVERY_PROBE_TIME,
        );
    }
    responder.send_response(
        world,
        outcome.response_delay,
        build_status_response(outcome.status),
    );
}

fn record_push(
    world: &mut World,
    responder: Responder,
    trace_id: TraceId,
    spans: &[Span],
    outcome: &IngestOutcome,
) {
    let Responder {
        machine_index,
        generation,
        sent_at,
        ..
    } = responder;
    let IngestOutcome {
        status,
        response_delay,
        storage_delay,
        ..
    } = *outcome;
    world.log_event(|_| {
        let spans = format_spans(spans);
        format!(
            "proxy {machine_index} pushes {trace_id}: status={status} \
             storage_delay={storage_delay:?}: {spans}"
        )
    });
    let size = spans.iter().map(Span::encoded_len).sum();
    assert!(
        size < GLASSRAY_SIZE_LIMIT,
        "Glassray would skip the push of {trace_id}, which has {size} bytes"
    );

    let machine = &mut world.machines[machine_index];
    let is_only_request = machine.in_flight_trace_ids.insert(trace_id);
    let has_new_assembler = machine
        .lease_lost_at
        .is_some_and(|time| sent_at < time + 30_000);
    assert!(
        is_only_request || has_new_assembler,
        "two requests are in flight for {trace_id}"
    );
    world.schedule_action(response_delay.min(MAX_IN_FLIGHT_TIME), move |world| {
        if world.machines[machine_index].generation == generation {
            world.machines[machine_index]
                .in_flight_trace_ids
                .remove(&trace_id);
        }
    });

    let own_trace_id = match spans
        .iter()
        .find_map(|span| span.get_attribute("wholetrace.continues"))
    {
        Some(Value::StringValue(hex)) => Id(const_hex::decode_to_array(hex).unwrap()),
        _ => trace_id,
    };
    let to_pushed_span = |span: &Span| PushedSpan {
        is_root: span.parent_span_id.is_empty(),
        is_synthetic: span.get_attribute("wholetrace.made").is_some(),
        has_tag: span.get_attribute("glassray.customer").is_some(),
    };
    let push = Push {
        trace_id,
        own_trace_id,
        machine_index,
        sent_at,
        answered_at: sent_at + response_delay,
        stored_at: storage_delay.map(|delay| sent_at + delay),
        status,
        size,
        spans: spans
            .iter()
            .map(|span| (span.id(), to_pushed_span(span)))
            .collect(),
    };
    if status != 200 {
        let has_failed = |earlier_push: &&Push| {
            earlier_push.own_trace_id == own_trace_id && earlier_push.status != 200
        };
        let failure_count = world.history.pushes.iter().filter(has_failed).count();
        let backoff = (500 << failure_count.min(8)).min(MAX_TRACE_BACKOFF) + RECOVERY_PROBE_TIME;
        world.history.add_wait(
            machine_index,
            WaitKind::Retry(own_trace_id),
            sent_at..=push.answered_at + backoff,
        );
    }
    if let Some(delay) = storage_delay {
        let span_ids: Vec<_> = push.iter_real_span_ids().collect();
        world.schedule_action(delay, move |world| {
            for span_id in span_ids {
                let span = world
                    .history
                    .spans
                    .get_mut(&span_id)
                    .expect("a push has a span that nobody produced");
                span.first_stored_at.get_or_insert(sent_at + delay);
            }
        });
    }
    world.history.pushes.push(push);
}

fn serve_runtime_call(world: &mut World, responder: Responder, call: &Call) {
    let path = get_header(call, ":path");
    let turn_id = path
        .strip_suffix("/trace")
        .and_then(|prefix| prefix.rsplit('/').next()?.parse::<u64>().ok());
    let mut latency = world.rng.u64(1..300);
    let mut response = world
        .producers
        .feed
        .handle_call(call)
        .unwrap_or_else(|| build_read_response(&world.producers.turn_log, call));
    let mut backoff = 0;
    if world.should_inject_fault(world.scenario.has_runtime_faults, 2) {
        match world.rng.usize(..6) {
            0 => latency = u64::MAX,
            // A turn that the Runtime no longer has is missing for good.
            1 if world.scenario.follows_feed => {}
            1 => {
                response = Response {
                    body: br#"{"message":"Session not found"}"#.into(),
                    ..build_status_response(404)
                }
            }
            index => response = build_status_response([401, 404, 500, 503][index - 2]),
        }
        backoff = MAX_READ_BACKOFF;
        world.history.unread_turn_ids.extend(turn_id);
    }
    if let Some(turn_id) = turn_id.filter(|_| backoff == 0) {
        world
            .history
            .reads
            .push((turn_id, responder.sent_at + latency));
    }
    if turn_id.is_some() || backoff > 0 {
        responder.record_wait(world, WaitKind::Push, latency, backoff);
    } else if path.starts_with("/v1/turns") {
        world.disks[responder.machine_index]
            .feed_read_at
            .get_or_insert(responder.sent_at + latency);
    }
    world.log_event(|_| {
        format!(
            "proxy {}'s {path} gets {} after {latency}",
            responder.machine_index, response.status
        )
    });
    responder.send_response(world, latency, response);
}

fn serve_journal_call(world: &mut World, responder: Responder, call: Call) {
    let index = responder.machine_index;
    let latency = world.rng.u64(1..=world.scenario.max_journal_latency);
    let is_put = get_header(&call, ":method") == "PUT";
    let disk = &world.disks[index];
    let is_in_outage = world.now() < disk.outage_until;
    if is_in_outage && (is_put || disk.outage_status != DISK_FULL) {
        return fail_journal_call(world, responder, &call, latency, disk.outage_status);
    }
    if !world.should_inject_fault(world.scenario.has_journal_faults, 12) {
        let storage_delay = world.rng.u64(..=latency);
        return world.schedule_action(storage_delay, move |world| {
            let response = apply_journal_call(world, responder, &call);
            let name = get_object_name(&call);
            let is_intact_segment =
                name.starts_with("segment") && !world.disks[index].damaged_segments.contains(name);
            if is_intact_segment && !is_in_outage && matches!(response.status, 200 | 404) {
                world.disks[index].record_success(responder.sent_at + latency);
            }
            responder.send_response(world, latency - storage_delay, response);
        });
    }
    match world.rng.u8(..4) {
        0 => fail_journal_call(world, responder, &call, latency, 503),
        1 => {
            fail_journal_call(world, responder, &call, latency, 500);
            world.schedule_action(latency, move |world| {
                _ = apply_journal_call(world, responder, &call)
            });
        }
        2 => {
            fail_journal_call(world, responder, &call, call.timeout, 504);
            let storage_delay = world.rng.u64(..20_000);
            world.schedule_action(storage_delay, move |world| {
                _ = apply_journal_call(world, responder, &call)
            });
        }
        _ => {
            fail_journal_call(world, responder, &call, latency, 503);
            let torn_write = Call {
                body: call.body[..call.body.len() / 2].into(),
                ..call.clone()
            };
            if get_header(&call, "if-none-match") == "*"
                && world.disks[index].bucket.handle_call(&torn_write).status == 200
            {
                world.log_event(|_| format!("{} is torn", get_object_name(&call)));
                world.disks[index]
                    .damaged_segments
                    .insert(get_object_name(&call).into());
            }
        }
    }
}

fn get_object_name(call: &Call) -> &str {
    get_header(call, ":path").trim_start_matches("/state/")
}

fn fail_journal_call(
    world: &mut World,
    responder: Responder,
    call: &Call,
    delay: u64,
    failure_status: u32,
) {
    let index = responder.machine_index;
    world.log_event(|_| {
        let method = get_header(call, ":method");
        format!(
            "proxy {index}'s {method} {} gets {failure_status} after {delay}",
            get_object_name(call)
        )
    });
    world.schedule_action(delay, move |world| {
        let now = world.now();
        world.disks[index].record_failure(responder.sent_at, failure_status, now);
    });
    // The call may be part of a load, which then goes on.
    let load_time = if get_header(call, ":method") == "DELETE" {
        0
    } else {
        world.scenario.get_max_load_time()
    };
    responder.record_wait(
        world,
        WaitKind::Intake,
        delay,
        MAX_JOURNAL_BACKOFF + load_time,
    );
    responder.send_response(world, delay, build_status_response(failure_status));
}

fn apply_journal_call(world: &mut World, responder: Responder, call: &Call) -> Response {
    let index = responder.machine_index;
    let name = get_object_name(call);
    let method = get_header(call, ":method");
    let now = world.now();
    let disk = &mut world.disks[index];
    let response = disk.bucket.handle_call(call);
    match (method, name.starts_with("segment")) {
        ("PUT", true) if response.status == 200 => {
            disk.last_segment_at = now;
            disk.has_saved_cursor |= disk
                .feed_read_at
                .is_some_and(|time| time < responder.sent_at);
            disk.damaged_segments.remove(name);
            world
                .span_copies
                .record_journal_write(index, &world.history.find_span_ids(&call.body));
        }
        ("DELETE", true) => disk
            .damaged_segments
            .retain(|damaged_name| damaged_name.as_str() > name),
        _ => {}
    }
    if method != "GET" {
        world.log_event(|_| {
            format!(
                "proxy {index}'s {method} {name} of {} bytes: {}",
                call.body.len(),
                response.status
            )
        });
    }
    response
}

fn serve_replica_call(world: &mut World, responder: Responder, call: Call) {
    const NETWORK_LATENCY: u64 = 2;
    let shard_index = get_header(&call, ":authority")
        .trim_start_matches("shard-")
        .trim_end_matches(".wholetrace");
    let owner_index = world.shard_owners[shard_index.parse::<usize>().unwrap()];
    let source_index = responder.machine_index;
    let is_probe = get_header(&call, ":path") == "/wholetrace/owner";
    let is_migration = get_header(&call, ":path") == "/wholetrace/adopt";
    let is_request_lost = world.should_inject_fault(world.scenario.has_cluster_faults, 20);
    let is_response_lost = world.should_inject_fault(world.scenario.has_cluster_faults, 20);
    let span_ids = world.history.find_span_ids(&call.body);
    if is_migration {
        world.log_event(|_| {
            format!(
                "proxy {source_index} passes {span_ids:?} of shard {shard_index} to {owner_index}"
            )
        });
    }
    let handle_response = move |world: &mut World, mut response: Response| {
        if response.status == 200 {
            world.record_acceptance(owner_index, &span_ids, responder.sent_at);
        }
        if is_response_lost || response.status == 0 {
            response = build_status_response(503);
        }
        if response.status != 200 || is_migration {
            responder.record_wait(
                world,
                WaitKind::Push,
                NETWORK_LATENCY,
                if response.status == 200 {
                    0
                } else {
                    MAX_MIGRATION_BACKOFF
                },
            );
        }
        if is_migration && response.status == 200 && source_index != owner_index {
            world.span_copies.remove_copies(source_index, &span_ids);
            let trace_ids = span_ids
                .iter()
                .map(|span_id| world.history.spans[span_id].trace_id)
                .collect();
            world.history.migrations.push(Migration {
                source_index,
                finished_at: world.now(),
                trace_ids,
            });
        }
        responder.send_response(world, NETWORK_LATENCY, response);
    };
    if is_request_lost {
        return handle_response(world, build_status_response(503));
    }
    let headers = call
        .headers
        .iter()
        .map(|(name, value)| (*name, value.as_str()));
    if !is_probe {
        return world.send_request(
            owner_index,
            &headers.collect::<Vec<_>>(),
            call.body,
            handle_response,
        );
    }
    // The answer to a probe does not depend on its shard, so concurrent probes of one machine share
    // one request.
    world.machines[owner_index]
        .probe_handlers
        .push(Box::new(handle_response));
    if world.machines[owner_index].probe_handlers.len() == 1 {
        world.send_request(
            owner_index,
            &headers.collect::<Vec<_>>(),
            call.body,
            move |world, response| {
                for handler in std::mem::take(&mut world.machines[owner_index].probe_handlers) {
                    handler(world, response.clone());
                }
            },
        );
    }
}
