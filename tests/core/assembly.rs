//! When traces are pushed, and under which trace ids.

use serde_json::json;
use wholetrace::metrics::{Counter, Gauge};
use wholetrace::sharing::ledger::Refusal;
use wholetrace::sharing::message::{QueryKind, Resend};
use wholetrace::time::Instant;

use crate::fixture::*;
use crate::spans::*;

const MIB: usize = 1 << 20;
const PARTIAL_KEY: &str = "wholetrace.partial";

fn create_backfill_fixture() -> Fixture {
    Fixture::new(json!({ "runtime": build_runtime_config() }))
}

#[test]
fn trace_is_sent_when_complete_and_settled() {
    let mut fixture = Fixture::new(json!({}));
    fixture.post_batch(build_edge_batch(1, 2)).unwrap();
    fixture.export_spans(&[build_span(1, 1, 0)]);
    fixture.advance_time(60);
    fixture.export_spans(&[build_chat_span(1, 11, 10)]);
    fixture.advance_time(60);
    fixture.export_spans(&[build_root_span(1, 10)]);
    fixture.advance_time(5);
    assert_eq!(fixture.ingest.request_count, 0);
    fixture.advance_time(2);
    assert_eq!(
        (
            fixture.ingest.request_count,
            fixture.ingest.list_span_ids(1)
        ),
        (1, vec![1, 2, 10, 11])
    );
    assert_eq!(fixture.ingest.get_root(1).get_attribute(PARTIAL_KEY), None);
}

#[test]
fn turnless_trace_requires_top_span_and_parents() {
    let mut fixture = Fixture::new(json!({}));
    let remote_child = Span {
        flags: 0x300,
        ..build_span(2, 20, 99)
    };
    fixture.export_spans(&[
        build_span(1, 10, 0),
        build_span(1, 12, 11),
        remote_child,
        build_span(3, 30, 99),
    ]);
    fixture.advance_time(10);
    assert_eq!(fixture.ingest.list_all_span_ids(), [20]);
    assert_eq!(
        fixture.get_trace_status(1)["waiting_for"][0],
        "the missing parent span 000000000000000b"
    );
    fixture.export_spans(&[build_span(1, 11, 10)]);
    fixture.advance_time(10);
    assert_eq!(fixture.ingest.list_all_span_ids(), [10, 11, 12, 20]);
    fixture.advance_time(900);
    assert_eq!(fixture.ingest.list_span_ids(3), [30]);
}

#[test]
fn edge_spans_alone_are_never_sent() {
    let mut fixture = Fixture::new(json!({}));
    fixture.post_batch(build_edge_batch(1, 2)).unwrap();
    assert_eq!(fixture.flush_traces(), 200);
    fixture.advance_time(2000);
    assert_eq!(
        (
            fixture.ingest.request_count,
            fixture.get_gauge(Gauge::TracesHeld),
            fixture.get_gauge(Gauge::HeldBytes)
        ),
        (0, 0, 0)
    );
}

#[test]
fn steering_caller_trace_is_sent_independently() {
    let mut fixture = Fixture::new(json!({}));
    fixture.export_spans(&[build_chat_span(1, 11, 10), build_span(2, 20, 0)]);
    fixture.post_batch(build_edge_batch(2, 21)).unwrap();
    fixture.export_spans(&[build_root_span(2, 10)]);
    fixture.advance_time(10);
    assert_eq!(
        (
            fixture.ingest.list_span_ids(1),
            fixture.ingest.list_span_ids(2)
        ),
        (vec![10, 11], vec![20, 21])
    );
}

#[test]
fn released_trace_deduplicates_and_continues() {
    let mut fixture = Fixture::new(json!({}));
    fixture.export_spans(&[build_chat_span(1, 11, 10), build_root_span(1, 10)]);
    fixture.advance_time(1000);
    assert_eq!(fixture.get_trace_status(1)["state"], "released");
    fixture.export_spans(&[build_chat_span(1, 11, 10), build_span(1, 12, 11)]);
    fixture.advance_time(10);
    fixture.export_spans(&[build_span(1, 13, 11)]);
    fixture.advance_time(10);
    assert_eq!(
        (
            fixture.ingest.list_span_ids(1),
            fixture.ingest.list_continuation_span_ids(1)
        ),
        (vec![10, 11], vec![12, 13])
    );
    assert_eq!(
        (
            fixture.ingest.traces.len(),
            fixture.get_counter(Counter::SpansDuplicate)
        ),
        (2, 1)
    );
}

#[test]
fn evicted_id_is_not_erased() {
    let mut fixture = Fixture::new(json!({ "assemble": { "memory": "1MiB", "retain": "1s" } }));
    for first_trace in (1..1200).step_by(100) {
        fixture.export_spans(
            &(first_trace..first_trace + 100)
                .map(|trace| build_span(trace, trace, 0))
                .collect::<Vec<_>>(),
        );
        fixture.advance_time(10);
    }
    assert_eq!(
        fixture.get_trace_status(1)["span_count"],
        0,
        "expected no held spans for trace 1"
    );
    fixture.export_spans(&[build_span(1, 5000, 0)]);
    fixture.advance_time(10);
    assert_eq!(
        (
            fixture.ingest.list_span_ids(1),
            fixture.ingest.list_continuation_span_ids(1)
        ),
        (vec![1], vec![5000])
    );
}

#[test]
fn oversized_trace_is_split_keeping_root_id() {
    let mut fixture = Fixture::new(json!({}));
    // Control characters are six bytes each in JSON, which is what Glassray measures.
    let escaped_spans = (100..110).map(|id| {
        build_chat_span(1, id, 10)
            .with_attribute("noise", build_string_value(&"\u{1}".repeat(MIB / 4)))
    });
    fixture.export_spans(
        &escaped_spans
            .chain((110..130).map(|id| build_chat_span(1, id, 10).with_padding(MIB - 1000)))
            .collect::<Vec<_>>(),
    );
    fixture.advance_time(1000);
    fixture.export_spans(&[build_root_span(1, 10).with_padding(MIB / 2)]);
    fixture.advance_time(10);
    assert_eq!(
        fixture.ingest.list_all_span_ids(),
        [10].into_iter().chain(100..130).collect::<Vec<_>>()
    );
    assert_eq!(
        (
            fixture.ingest.get_root(1).id(),
            fixture.ingest.erased_span_ids.len()
        ),
        (10, 0)
    );
    for spans in fixture.ingest.traces.values() {
        assert!(serde_json::to_vec(&build_request(spans)).unwrap().len() < 16 * MIB);
    }
}

#[test]
fn trace_within_limit_is_not_split() {
    let mut fixture = Fixture::new(json!({}));
    let escaped_spans = (100..400).map(|id| {
        build_chat_span(1, id, 10)
            .with_attribute("noise", build_string_value(&"\u{1}".repeat(1000)))
    });
    fixture.export_spans(
        &escaped_spans
            .chain([
                build_chat_span(1, 400, 10).with_padding(12 * MIB),
                build_root_span(1, 10),
            ])
            .collect::<Vec<_>>(),
    );
    fixture.advance_time(10);
    assert_eq!(
        (
            fixture.ingest.list_span_ids(1).len(),
            fixture.ingest.request_count
        ),
        (302, 1)
    );
}

#[test]
fn small_spans_fill_each_push() {
    let mut fixture = Fixture::new(json!({}));
    fixture.export_spans(
        &(100..100_100)
            .map(|id| build_span(1, id, 10).with_padding(100))
            .chain([build_root_span(1, 10)])
            .collect::<Vec<_>>(),
    );
    fixture.advance_time(10);
    assert_eq!(
        (
            fixture.ingest.list_all_span_ids().len(),
            fixture.ingest.request_count
        ),
        (100_001, 4)
    );
}

#[test]
fn pressure_releases_then_sends_then_refuses() {
    let mut fixture = Fixture::new(json!({ "assemble": { "memory": "1MiB" } }));
    fixture.export_spans(&[build_root_span(1, 10).with_padding(400_000)]);
    fixture.advance_time(10);
    fixture.export_spans(&[
        build_chat_span(2, 21, 20).with_padding(300_000),
        build_chat_span(3, 31, 30).with_padding(200_000),
    ]);
    fixture.advance_time(10);
    assert_eq!(
        (
            fixture.get_trace_status(1)["state"].as_str(),
            fixture.ingest.request_count
        ),
        (Some("released"), 1)
    );
    fixture.export_spans(&[build_chat_span(4, 41, 40).with_padding(200_000)]);
    fixture.advance_time(10);
    assert_eq!(
        (
            fixture.ingest.list_all_span_ids(),
            fixture.ingest.list_continuation_span_ids(2)
        ),
        (vec![10, 21], vec![21])
    );

    fixture.status_for_call = |_| 503;
    fixture.export_spans(&[build_chat_span(5, 51, 50).with_padding(300_000)]);
    assert_eq!(
        fixture.post_batch(build_batch(&[
            build_chat_span(6, 61, 60).with_padding(200_000)
        ])),
        Err(Refusal::MemoryFull)
    );
    assert_eq!(
        fixture.post_batch(build_batch(&[build_chat_span(6, 61, 60).with_padding(MIB)])),
        Err(Refusal::OverBudget)
    );

    fixture.status_for_call = |_| 200;
    fixture.export_spans(&[build_root_span(2, 20)]);
    fixture.advance_time(30);
    assert_eq!(
        (
            fixture.ingest.list_span_ids(2),
            fixture.ingest.get_root(2).get_attribute(PARTIAL_KEY)
        ),
        (vec![20], Some(&Value::BoolValue(true)))
    );
}

#[test]
fn backfill_reclaims_released_id_with_tags() {
    let mut fixture = Fixture::new(
        json!({ "runtime": build_runtime_config(), "assemble": { "memory": "1MiB" } }),
    );
    fixture.post_batch(build_edge_batch(1, 2)).unwrap();
    fixture.export_spans(&[
        build_chat_span(1, 11, 10).with_padding(400_000),
        build_chat_span(2, 21, 20).with_padding(300_000),
    ]);
    fixture.advance_time(10);
    assert_eq!(
        (
            fixture.ingest.list_span_ids(1),
            fixture.get_trace_status(1)["state"].as_str()
        ),
        (vec![11], Some("released"))
    );
    fixture.export_spans(&[build_root_span(1, 10)]);
    fixture.advance_time(10);
    assert_eq!(
        (
            fixture.ingest.list_span_ids(1),
            fixture.ingest.list_continuation_span_ids(1)
        ),
        (vec![2, 10, 11], vec![])
    );
    assert_eq!(
        (
            fixture
                .ingest
                .get_root(1)
                .get_attribute("glassray.customer"),
            fixture.ingest.get_root(1).get_attribute(PARTIAL_KEY)
        ),
        (Some(&build_string_value("acme")), None)
    );
}

#[test]
fn flushed_spans_survive_restart() {
    for was_sent_at_idle in [false, true] {
        let mut fixture = Fixture::new(json!({}));
        fixture.export_spans(&[build_chat_span(1, 11, 10)]);
        fixture.advance_time(if was_sent_at_idle { 1000 } else { 1 });
        assert_eq!(fixture.flush_traces(), 200);
        let mut fixture = fixture.restart_assembler();
        fixture.export_spans(&[build_root_span(1, 10)]);
        fixture.advance_time(10);
        let expected = if was_sent_at_idle {
            (vec![11], vec![10, 11])
        } else {
            (vec![10], vec![11])
        };
        assert_eq!(
            (
                fixture.ingest.list_span_ids(1),
                fixture.ingest.list_continuation_span_ids(1)
            ),
            expected
        );
    }
}

#[test]
fn late_span_after_restart_preserves_turn() {
    for parent in [0, 11] {
        let mut fixture = Fixture::new(json!({}));
        fixture.export_spans(&[build_chat_span(1, 11, 10), build_root_span(1, 10)]);
        fixture.flush_traces();
        let late_span = Span {
            end_time_unix_nano: fixture.now * 1_000_000,
            ..build_span(1, 12, parent)
        };
        let mut fixture = fixture.restart_assembler();
        fixture.export_spans(&[late_span]);
        fixture.advance_time(1000);
        assert_eq!(
            (
                fixture.ingest.list_span_ids(1),
                fixture.ingest.list_continuation_span_ids(1)
            ),
            (vec![10, 11], vec![12])
        );
    }
}

#[test]
fn flush_uses_continuation_only_for_unfetchable_spans() {
    let mut fixture = create_backfill_fixture();
    fixture.export_spans(&[build_span(1, 1, 0), build_chat_span(1, 11, 10)]);
    assert_eq!(fixture.flush_traces(), 200);
    assert_eq!(
        (
            fixture.ingest.list_span_ids(1),
            fixture.ingest.list_continuation_span_ids(1)
        ),
        (vec![11], vec![1])
    );
    let mut fixture = fixture.restart_assembler();
    fixture.export_spans(&[build_root_span(1, 10)]);
    fixture.advance_time(10);
    assert_eq!(
        (
            fixture.ingest.list_span_ids(1),
            fixture.ingest.get_root(1).get_attribute(PARTIAL_KEY)
        ),
        (vec![10, 11], None)
    );
}

#[test]
fn failed_backfill_neither_blocks_nor_erases() {
    let mut fixture = create_backfill_fixture();
    fixture.export_spans(&[build_chat_span(1, 11, 10)]);
    fixture.flush_traces();
    let mut fixture = fixture.restart_assembler();
    fixture.status_for_call = |call| if call.cluster == "runtime" { 500 } else { 200 };
    fixture.export_spans(&[build_root_span(1, 10)]);
    fixture.advance_time(30);
    assert_eq!(
        (
            fixture.ingest.list_span_ids(1),
            fixture.ingest.list_continuation_span_ids(1)
        ),
        (vec![11], vec![10])
    );
    assert_eq!(
        (
            fixture.call_times.len(),
            fixture.get_counter(Counter::BackfillsFailed)
        ),
        (5 + 1, 1)
    );

    fixture.status_for_call = |_| 200;
    fixture.send_query(QueryKind::Resend(Resend {
        session: "session/1".into(),
        turn: "10".into(),
        ..Resend::default()
    }));
    fixture.advance_time(1);
    assert_eq!(
        (
            fixture.ingest.list_span_ids(1),
            fixture.ingest.get_root(1).get_attribute(PARTIAL_KEY)
        ),
        (vec![10, 11], None)
    );
}

#[test]
fn unknown_turn_is_sent_partial() {
    let mut fixture = create_backfill_fixture().restart_assembler();
    fixture
        .post_batch(build_batch(&[build_root_span(1, 10)]))
        .unwrap();
    fixture.advance_time(10);
    assert_eq!(
        (
            fixture.ingest.list_continuation_span_ids(1),
            fixture.get_counter(Counter::BackfillsFailed)
        ),
        (vec![10], 1)
    );
}

#[test]
fn only_turn_overlapping_refusal_is_backfilled() {
    let mut fixture = create_backfill_fixture();
    fixture.export_spans(&[build_root_span(1, 10)]);
    fixture.record_spans(&[build_chat_span(2, 21, 20)]);
    fixture.ledger.record_refusal(Instant(fixture.now));
    fixture.export_spans(&[build_root_span(2, 20)]);
    fixture.advance_time(10);
    assert_eq!(
        (
            fixture.ingest.list_all_span_ids(),
            fixture.get_counter(Counter::Backfills)
        ),
        (vec![10, 20, 21], 1)
    );
}

#[test]
fn lost_root_is_backfilled_at_idle() {
    let mut fixture = create_backfill_fixture();
    fixture.export_spans(&[build_chat_span(1, 11, 10)]);
    fixture.record_spans(&[build_root_span(1, 10)]);
    fixture.advance_time(1000);
    assert_eq!(
        (
            fixture.ingest.list_span_ids(1),
            fixture.ingest.request_count
        ),
        (vec![10, 11], 1)
    );
}

#[test]
fn skipped_trace_is_retained_for_late_turn() {
    let mut fixture = Fixture::new(json!({ "ingest": { "only_agent_traces": true } }));
    fixture.export_spans(&[build_span(1, 1, 0), build_span(2, 2, 0)]);
    fixture.advance_time(60);
    fixture.export_spans(&[build_root_span(1, 10)]);
    fixture.advance_time(2000);
    assert_eq!(
        (
            fixture.ingest.list_all_span_ids(),
            fixture.get_counter(Counter::SpansDroppedNotAgent)
        ),
        (vec![1, 10], 1)
    );
}

#[test]
fn failed_flush_returns_503() {
    let mut fixture = Fixture::new(json!({}));
    fixture.status_for_call = |_| 401;
    fixture.export_spans(&[build_root_span(1, 10)]);
    assert_eq!(
        (fixture.flush_traces(), fixture.get_gauge(Gauge::SpansHeld)),
        (503, 1)
    );
}

#[test]
fn missing_exports_are_reported_until_turn_arrives() {
    let mut fixture = Fixture::new(json!({}));
    let run_and_get_missing_gauge = |fixture: &mut Fixture, seconds| {
        fixture.advance_time(seconds);
        fixture.get_gauge(Gauge::ExportsMissing)
    };
    fixture.post_batch(build_edge_batch(1, 1)).unwrap();
    fixture.export_spans(&[build_span(1, 2, 0)]);
    assert_eq!(
        (
            run_and_get_missing_gauge(&mut fixture, 100),
            run_and_get_missing_gauge(&mut fixture, 30)
        ),
        (0, 1)
    );
    assert_eq!(fixture.get_status()["exports_missing_seconds"], 130);

    fixture.export_spans(&[build_root_span(1, 10)]);
    fixture.post_batch(build_edge_batch(2, 1)).unwrap();
    assert_eq!(
        run_and_get_missing_gauge(&mut fixture, 200),
        0,
        "a single command without a turn must not count as missing exports"
    );
    (3..5).for_each(|trace| fixture.post_batch(build_edge_batch(trace, 1)).unwrap());
    assert_eq!(run_and_get_missing_gauge(&mut fixture, 1), 1);
}
