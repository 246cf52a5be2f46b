//! Trace id selection when an earlier process may have pushed under the trace's own id.

use serde_json::json;

use crate::fixture::*;
use crate::spans::*;

const MILLIS_PER_MINUTE: u64 = 60_000;

/// Returns a fixture that restarted 30 minutes after `EPOCH`, and its start time.
fn create_restarted_fixture(has_backfill: bool) -> (Fixture, u64) {
    let mut fixture = Fixture::new(if has_backfill {
        json!({ "runtime": build_runtime_config() })
    } else {
        json!({})
    });
    fixture.now += 30 * MILLIS_PER_MINUTE;
    let fixture = fixture.restart_assembler();
    let started_at = fixture.now;
    (fixture, started_at)
}

fn build_marker(id: u64, name: &str, timestamp: u64) -> Span {
    Span {
        name: name.into(),
        ..build_turn_span(1, id, 10, name)
    }
    .with_time_range(timestamp, timestamp)
}

/// Returns why the last push used a continuation id, or null if it used the trace's own id.
fn get_continuation_cause(fixture: &mut Fixture) -> serde_json::Value {
    fixture.advance_time(1000);
    fixture.get_trace_status(1)["sends"]
        .as_array()
        .unwrap()
        .last()
        .unwrap()["continued_because"]
        .clone()
}

#[test]
fn span_times_determine_continuation_cause() {
    type SpanBuilder = fn(u64) -> Vec<Span>;
    let cases: [(SpanBuilder, Option<&str>); 10] = [
        (
            |started_at| {
                vec![build_root_span(1, 10).with_time_range(started_at + 1, started_at + 9)]
            },
            None,
        ),
        (
            |started_at| {
                vec![
                    build_root_span(1, 10)
                        .with_time_range(started_at - MILLIS_PER_MINUTE, started_at + 9),
                ]
            },
            None,
        ),
        (
            |started_at| {
                vec![
                    build_span(1, 1, 0).with_time_range(started_at - 9, started_at - 8),
                    build_root_span(1, 10).with_time_range(started_at - 7, started_at + 9),
                ]
            },
            None,
        ),
        (
            |started_at| {
                vec![build_root_span(1, 10).with_time_range(started_at - 9, started_at - 1)]
            },
            Some("maybe_sent_complete"),
        ),
        (
            |started_at| {
                vec![
                    build_span(1, 1, 0)
                        .with_time_range(started_at - 1, started_at + MILLIS_PER_MINUTE),
                ]
            },
            Some("maybe_sent_complete"),
        ),
        (
            |started_at| {
                vec![
                    build_span(1, 1, 0).with_time_range(started_at - 9, started_at + 9),
                    build_root_span(1, 10).with_time_range(started_at + 1, started_at + 8),
                ]
            },
            Some("maybe_sent_complete"),
        ),
        (
            |started_at| {
                vec![
                    build_root_span(1, 10)
                        .with_time_range(started_at - 15 * MILLIS_PER_MINUTE, started_at + 9),
                ]
            },
            Some("maybe_sent_idle"),
        ),
        (
            |started_at| {
                vec![
                    build_marker(11, "turn.paused", started_at + 1),
                    build_marker(12, "command.approve", started_at + 2),
                ]
            },
            None,
        ),
        (
            |started_at| {
                vec![build_chat_span(1, 11, 10).with_time_range(started_at - 1, started_at + 9)]
            },
            Some("maybe_sent_open"),
        ),
        (
            |started_at| {
                vec![
                    build_marker(11, "command.respond", started_at + 1),
                    build_marker(12, "turn.paused", started_at + 2),
                ]
            },
            Some("maybe_sent_open"),
        ),
    ];
    for (case, (spans, expected)) in cases.into_iter().enumerate() {
        let mut fixture = Fixture::new(json!({ "assemble": { "retain": "1h" } }));
        fixture.now += 30 * MILLIS_PER_MINUTE;
        let mut fixture = fixture.restart_assembler();
        fixture.export_spans(&spans(fixture.now));
        assert_eq!(
            get_continuation_cause(&mut fixture),
            json!(expected),
            "case {case}"
        );
        assert_eq!(
            fixture.ingest.list_span_ids(1).is_empty(),
            expected.is_some(),
            "case {case}"
        );
    }
}

#[test]
fn open_turn_needs_backfill_for_own_id() {
    for (runtime_status, expected) in [
        (200, None),
        (500, Some("maybe_sent_open")),
        (401, Some("maybe_sent_open")),
    ] {
        let (mut fixture, started_at) = create_restarted_fixture(true);
        fixture.export_spans(&[
            build_chat_span(1, 11, 10).with_time_range(started_at + 1, started_at + 9)
        ]);
        fixture.status_for_call = match runtime_status {
            200 => |_| 200,
            500 => |call| if call.cluster == "runtime" { 500 } else { 200 },
            _ => |call| if call.cluster == "runtime" { 401 } else { 200 },
        };
        fixture.advance_time(100);
        assert_eq!(
            get_continuation_cause(&mut fixture),
            json!(expected),
            "{runtime_status}"
        );
    }
}

#[test]
fn turn_from_other_trace_uses_continuation() {
    let (mut fixture, started_at) = create_restarted_fixture(true);
    fixture.record_spans(&[build_root_span(2, 10).with_time_range(started_at - 9, started_at + 9)]);
    fixture
        .post_batch(build_batch(&[
            build_root_span(1, 10).with_time_range(started_at - 9, started_at + 9)
        ]))
        .unwrap();
    fixture.advance_time(10);
    assert_eq!(
        (
            fixture.ingest.list_span_ids(1),
            fixture.ingest.list_continuation_span_ids(1)
        ),
        (vec![], vec![10])
    );
}

#[test]
fn possibly_used_state_survives_release_and_handover() {
    let (mut fixture, started_at) = create_restarted_fixture(false);
    fixture.export_spans(&[build_root_span(1, 10).with_time_range(started_at - 9, started_at - 1)]);
    fixture.advance_time(1000);
    fixture.hand_over_state(2);
    let detail = fixture.get_trace_status(1);
    assert_eq!(
        (&detail["state"], &detail["continues_because"]),
        (&json!("released"), &json!("maybe_sent_complete"))
    );
    fixture.export_spans(&[build_span(1, 12, 0).with_time_range(fixture.now, fixture.now)]);
    fixture.advance_time(10);
    assert_eq!(
        (
            fixture.ingest.list_span_ids(1),
            fixture.ingest.list_continuation_span_ids(1)
        ),
        (vec![], vec![10, 12])
    );
}

#[test]
fn refused_spans_invalidate_backfilled_own_id() {
    let (mut fixture, started_at) = create_restarted_fixture(true);
    fixture.status_for_call = |call| {
        if call.cluster == "ingest"
            && group_and_validate_traces(call).contains_key(&build_trace_id(1))
        {
            400
        } else {
            200
        }
    };
    fixture.export_spans(&[build_root_span(1, 10).with_time_range(started_at - 9, started_at + 9)]);
    fixture.advance_time(10);
    fixture.now += 10_000;
    let (id, _) = fixture
        .step_assembler()
        .into_iter()
        .find(|(_, call)| !group_and_validate_traces(call).is_empty())
        .unwrap();
    fixture.deliver_response(id, &crate::delivery::create_rejection(1));
    assert_eq!(fixture.get_trace_status(1)["state"], "dropped");
    fixture.status_for_call = |_| 200;
    fixture.export_spans(&[build_span(1, 12, 10).with_time_range(started_at + 1, started_at + 2)]);
    fixture.advance_time(10);
    assert_eq!(
        (
            fixture.ingest.list_span_ids(1),
            fixture.ingest.list_continuation_span_ids(1)
        ),
        (vec![], vec![12])
    );
}

#[test]
fn read_back_root_starts_overdue_timer() {
    let mut fixture = Fixture::new(
        json!({ "runtime": build_runtime_config(), "assemble": { "settle": "5s", "idle": "20s" } }),
    );
    let now = fixture.now;
    fixture.export_spans(&[build_chat_span(1, 11, 10).with_time_range(now, now)]);
    fixture.record_spans(&[build_root_span(1, 10).with_time_range(now, now)]);
    fixture.status_for_call = |call| if call.cluster == "ingest" { 503 } else { 200 };
    fixture.advance_time(21);
    fixture.status_for_call = |_| 200;
    for id in 100..120 {
        fixture.export_spans(&[build_chat_span(1, id, 20).with_time_range(now, now)]);
        fixture.advance_time(1);
    }
    assert_eq!(fixture.ingest.list_span_ids(1)[..2], [10, 11]);
}
