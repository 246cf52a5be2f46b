//! The effect of a re-send on the verdict, and events that occur while a re-send is in progress.

use serde_json::json;
use wholetrace::cluster;
use wholetrace::http::Response;
use wholetrace::ids::{Shard, TurnKey};
use wholetrace::metrics::Counter;
use wholetrace::receiver::backfill::{self, BackfillRequest};
use wholetrace::sharing::message::{Message, Query, QueryKind, ReplyTo};
use wholetrace::time::{Instant, Timestamp};

use crate::fixture::*;
use crate::spans::*;

fn parse_resend_query(body: &[u8], now: u64) -> QueryKind {
    match backfill::parse_request(body, Timestamp(now)).unwrap() {
        BackfillRequest::Turn(resend) => QueryKind::Resend(resend),
        BackfillRequest::Matching(resend_filter) => QueryKind::ResendMatching(resend_filter),
    }
}

const TURN_REQUEST: &[u8] = br#"{"session": "session/1", "turn": "10"}"#;
const LAST_DAY_REQUEST: &[u8] = br#"{"since": "1d"}"#;

fn build_turn_spans(now: u64) -> [Span; 2] {
    [build_chat_span(1, 11, 10), build_root_span(1, 10)].map(|span| span.with_time_range(now, now))
}

fn create_following_fixture(seed: u64, assemblers: serde_json::Value) -> Fixture {
    let mut config = json!({ "runtime": build_runtime_config(), "assemblers": assemblers });
    config["runtime"]["follow"] = json!(true);
    Fixture::with_seed(build_settings(config), seed)
}

fn get_verdict(fixture: &mut Fixture) -> serde_json::Value {
    let status = fixture.get_status();
    let turns = &status["feed"]["turns"];
    json!([
        status["completeness"]["verdict"],
        turns["ran"],
        turns["recovered"],
        turns["missing"]
    ])
}

#[test]
fn resent_turn_counts_only_after_delivery() {
    for request in [TURN_REQUEST, LAST_DAY_REQUEST] {
        let mut fixture = create_following_fixture(1, json!(null));
        let turn = build_turn_spans(fixture.now);
        fixture.feed.ended_turns.push(("10".into(), fixture.now));
        fixture.advance_time(600);
        assert_eq!(
            (get_verdict(&mut fixture), fixture.feed.read_count),
            (json!(["incomplete", 1, 0, 1]), 1)
        );

        fixture.record_spans(&turn);
        fixture.status_for_call = |call| if call.cluster == "ingest" { 503 } else { 200 };
        fixture.send_query(parse_resend_query(request, fixture.now));
        fixture.advance_time(10);
        assert_eq!(fixture.poll_reply().unwrap().status / 100, 2);
        assert_eq!(get_verdict(&mut fixture), json!(["incomplete", 1, 0, 1]));

        fixture.status_for_call = |_| 200;
        fixture.advance_time(20);
        assert_eq!(
            (get_verdict(&mut fixture), fixture.ingest.list_span_ids(1)),
            (json!(["complete", 1, 1, 0]), vec![10, 11])
        );
        assert_eq!(fixture.get_counter(Counter::TurnsMissing), 1);
    }
}

/// Runs both replicas for `seconds`. `replicas[1]` owns the shard of trace 1, and `replicas[0]`
/// owns all other shards.
fn run_replicas(replicas: &mut [Fixture; 2], seconds: u64) {
    let second_replica_call = cluster::create_call(
        &replicas[0].settings,
        Shard::from_id(&build_trace_id(1).0),
        "GET",
        String::new(),
    );
    let mut pending_queries = Vec::new();
    for index in (0..seconds * 10).flat_map(|_| 0..2) {
        replicas[index].now += 100;
        for (id, call) in replicas[index].step_assembler() {
            let owner = usize::from(
                get_header(&call, ":authority") == get_header(&second_replica_call, ":authority"),
            );
            let kind = match get_header(&call, ":path") {
                "/wholetrace/ended" => QueryKind::TurnStatus(call.body),
                "/wholetrace/backfill" => parse_resend_query(&call.body, 0),
                path => {
                    let response = match path {
                        "/wholetrace/owner" => Response {
                            body: replicas[owner].ledger.instance_id.to_le_bytes().into(),
                            ..build_status_response(200)
                        },
                        _ => replicas[index].handle_call(&call),
                    };
                    replicas[index].deliver_response(id, &response);
                    continue;
                }
            };
            pending_queries.push((index, id));
            let reply_to = ReplyTo {
                queue_id: pending_queries.len() as u32,
                ..ReplyTo::default()
            };
            replicas[owner].handle_message(&Message::from_query(&Query {
                reply_to,
                kind: Some(kind),
                ..Query::default()
            }));
        }
        while let Some(query_reply) = replicas[index]
            .assembler
            .poll_reply(Instant(replicas[index].now))
        {
            // The test's own requests have queue 0.
            if let Some((requester_index, id)) = query_reply
                .reply_to
                .queue_id
                .checked_sub(1)
                .map(|position| pending_queries[position as usize])
            {
                replicas[requester_index].deliver_response(
                    id,
                    &Response {
                        body: query_reply.reply.body,
                        ..build_status_response(query_reply.reply.status)
                    },
                );
            }
        }
    }
}

#[test]
fn resend_by_peer_updates_verdict() {
    assert!(Shard::from_id(&TurnKey::from_id(b"10").0) != Shard::from_id(&build_trace_id(1).0));
    let mut replicas =
        [1, 2].map(|seed| create_following_fixture(seed, json!({ "cluster": "assemblers" })));
    replicas
        .iter_mut()
        .for_each(|fixture| fixture.feed.ended_turns.push(("10".into(), fixture.now)));
    run_replicas(&mut replicas, 60);
    assert_eq!(
        get_verdict(&mut replicas[0]),
        json!(["incomplete", 1, 0, 1])
    );

    replicas
        .iter_mut()
        .for_each(|fixture| fixture.record_spans(&build_turn_spans(EPOCH)));
    replicas[1].send_query(parse_resend_query(LAST_DAY_REQUEST, replicas[1].now));
    run_replicas(&mut replicas, 10);
    assert_eq!(
        (
            replicas[1].ingest.list_span_ids(1),
            get_verdict(&mut replicas[0])
        ),
        (vec![10, 11], json!(["complete", 1, 1, 0]))
    );
}

#[test]
fn failed_resend_waits_for_calls_in_flight() {
    let mut fixture = Fixture::new(json!({ "runtime": build_runtime_config() }));
    fixture.feed.ended_turns = (0..600)
        .map(|turn| (turn.to_string(), fixture.now))
        .collect();
    fixture.send_query(parse_resend_query(LAST_DAY_REQUEST, fixture.now));
    assert_eq!(fixture.poll_reply().unwrap().status, 202);
    let (id, first_page) = fixture.step_assembler().remove(0);
    let response = fixture.handle_call(&first_page);
    fixture.deliver_response(id, &response);

    // The feed listing fails while a turn read is in flight. The job ends only after that read
    // returns.
    let [(page_id, _), (turn_id, _)] = fixture.step_assembler().try_into().ok().unwrap();
    for (id, expected_status) in [(page_id, 409), (turn_id, 202)] {
        fixture.deliver_response(id, &build_status_response(403));
        fixture.send_query(parse_resend_query(LAST_DAY_REQUEST, fixture.now));
        assert_eq!(fixture.poll_reply().unwrap().status, expected_status);
    }
    fixture.advance_time(10);
    assert_eq!(fixture.get_status()["resend"]["matched"], 600);
}

#[test]
fn pending_relay_is_retried_after_handover() {
    let mut fixture = Fixture::new(
        json!({ "runtime": build_runtime_config(), "assemblers": { "cluster": "assemblers" } }),
    );
    fixture.record_spans(&build_turn_spans(fixture.now));
    let serve_runtime_read = |fixture: &mut Fixture| {
        let (id, read_call) = fixture
            .step_assembler()
            .into_iter()
            .find(|(_, call)| call.cluster == "runtime")
            .expect("expected a call to the runtime cluster");
        let response = fixture.handle_call(&read_call);
        fixture.deliver_response(id, &response);
    };
    fixture.send_query(parse_resend_query(TURN_REQUEST, fixture.now));
    serve_runtime_read(&mut fixture);
    fixture.hand_over_state(2);
    serve_runtime_read(&mut fixture);
    let (id, _) = fixture
        .step_assembler()
        .into_iter()
        .find(|(_, call)| get_header(call, ":path") == "/wholetrace/backfill")
        .unwrap();
    fixture.deliver_response(
        id,
        &Response {
            body: b"{}".into(),
            ..build_status_response(200)
        },
    );
    assert_eq!(fixture.poll_reply().unwrap().status, 200);
}
