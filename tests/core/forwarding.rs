//! Migration of held traces when their shard changes owner.

use serde_json::json;
use wholetrace::http::Response;
use wholetrace::metrics::{Counter, Gauge};
use wholetrace::otlp::batch::BatchSource;
use wholetrace::record;
use wholetrace::sharing::message::Message;

use crate::fixture::*;
use crate::spans::*;

fn create_replica(seed: u64) -> Fixture {
    Fixture::with_seed(
        build_settings(json!({ "assemblers": { "cluster": "assemblers" } })),
        seed,
    )
}

fn post_forwarded_spans(fixture: &mut Fixture, spans: &[Span]) {
    let mut batch = build_batch(spans);
    batch.push_routing(
        BatchSource {
            is_forwarded: true,
            export_gap_end: None,
        },
        &[],
    );
    fixture.post_batch(batch).unwrap();
}

/// Runs both replicas for `seconds`. `replicas[owner]` owns every shard, and both push to the
/// ingest of `replicas[0]`.
fn run_replicas(replicas: &mut [Fixture; 2], owner: usize, adoption_status: u32, seconds: u64) {
    for _ in 0..seconds * 10 {
        for index in 0..2 {
            replicas[index].now += 100;
            for (id, call) in replicas[index].step_assembler() {
                let instance = Response {
                    body: replicas[owner].ledger.instance_id.to_le_bytes().into(),
                    ..build_status_response(200)
                };
                let response = match get_header(&call, ":path") {
                    "/wholetrace/owner" => instance,
                    "/wholetrace/adopt" if adoption_status == 200 => {
                        assert_eq!(
                            record::clear_invalid_spans(
                                &mut record::decode_snapshot(&call.body).unwrap().into()
                            ),
                            0
                        );
                        let cost = record::estimate_cost(&call.body).unwrap();
                        replicas[owner]
                            .handle_message(&Message::from_adopted_state(call.body, cost));
                        instance
                    }
                    "/wholetrace/adopt" => build_status_response(adoption_status),
                    _ => replicas[0].handle_call(&call),
                };
                replicas[index].deliver_response(id, &response);
            }
        }
    }
}

#[test]
fn traces_migrate_with_their_shard() {
    let mut replicas = [create_replica(1), create_replica(2)];
    post_forwarded_spans(
        &mut replicas[0],
        &[
            build_chat_span(1, 11, 10),
            build_root_span(2, 20),
            build_root_span(3, 30),
        ],
    );
    run_replicas(&mut replicas, 0, 200, 10);
    post_forwarded_spans(
        &mut replicas[1],
        &[build_root_span(1, 10), build_span(2, 21, 20)],
    );
    run_replicas(&mut replicas, 1, 200, 10);
    let ingest = &replicas[0].ingest;
    assert_eq!(
        (
            ingest.list_span_ids(1),
            ingest.list_span_ids(2),
            ingest.request_count,
            ingest.erased_span_ids.len()
        ),
        (vec![10, 11], vec![20, 21], 4, 0)
    );
    assert_eq!(
        (
            replicas[0].get_gauge(Gauge::HeldBytes),
            replicas[0].get_counter(Counter::SpansRehomed)
        ),
        (0, 1)
    );
}

#[test]
fn transient_owner_mismatch_moves_no_trace() {
    let mut replicas = [create_replica(1), create_replica(2)];
    post_forwarded_spans(&mut replicas[0], &[build_chat_span(1, 11, 10)]);
    run_replicas(&mut replicas, 1, 200, 1);
    run_replicas(&mut replicas, 0, 200, 10);
    assert_eq!(replicas[0].get_counter(Counter::SpansRehomed), 0);
}

#[test]
fn conflicting_parts_are_merged_and_resent() {
    let mut replicas = [create_replica(1), create_replica(2)];
    post_forwarded_spans(&mut replicas[0], &[build_span(1, 1, 0)]);
    post_forwarded_spans(&mut replicas[1], &[build_root_span(1, 10)]);
    run_replicas(&mut replicas, 1, 503, 10);
    assert_eq!(replicas[0].ingest.list_span_ids(1).len(), 1);
    run_replicas(&mut replicas, 1, 200, 5);
    assert_eq!(replicas[0].ingest.list_span_ids(1), [1, 10]);
}
