//! Which traces `sample.rate` keeps, and how sampled-out traces are handled.

use serde_json::json;
use wholetrace::config::{Duration, Sample};
use wholetrace::ids::{Id, Shard, TraceId};
use wholetrace::metrics::{Counter, Gauge};
use wholetrace::sampling::{is_sampled, should_keep_trace};

use crate::fixture::{Fixture, build_runtime_config};
use crate::spans::*;

#[test]
fn sampling_is_uniform_across_ids_and_shards() {
    for shift in [0, 32, 64, 100] {
        let ids: Vec<TraceId> = (1..=50_000_u128)
            .map(|index| Id((index << shift).to_be_bytes()))
            .collect();
        let select_ids = |rate| {
            ids.iter()
                .copied()
                .filter(|id| is_sampled(*id, rate))
                .collect::<Vec<_>>()
        };
        let sampled_ids = select_ids(0.1);
        assert!(
            (4700..5300).contains(&sampled_ids.len()),
            "{}",
            sampled_ids.len()
        );
        assert!(sampled_ids.iter().all(|id| is_sampled(*id, 0.2)));
        assert!(
            (100..220).contains(
                &sampled_ids
                    .iter()
                    .filter(|id| Shard::from_id(&id.0) == Shard(0))
                    .count()
            )
        );
        assert_eq!(
            (select_ids(0.0).len(), select_ids(1.0).len()),
            (0, ids.len())
        );
    }
}

/// Replicas of different versions must make the same sampling decision.
#[test]
fn sampling_decision_is_stable() {
    assert_eq!(
        (1..60)
            .filter(|index| is_sampled(build_trace_id(*index), 0.1))
            .collect::<Vec<_>>(),
        [2, 17, 20, 29, 48, 59]
    );
}

#[test]
fn failed_slow_and_expensive_traces_are_kept() {
    let sample = Sample {
        rate: 0.0,
        keep_slower_than: Some(Duration(1000)),
        keep_costlier_than: Some(1.0),
    };
    let add_cost = |span: Span, dollars| {
        span.with_attribute("nylorun.usage.cost_usd", Value::DoubleValue(dollars))
    };
    let build_span_ending_at = |millis: u64| Span {
        end_time_unix_nano: (EPOCH + millis) * 1_000_000,
        ..build_chat_span(1, 11, 10)
    };
    let failed_span = build_span(1, 12, 10).with_error_status();
    for (spans, expected) in [
        (vec![build_root_span(1, 10), failed_span], true),
        (
            vec![
                build_root_span(1, 10)
                    .with_attribute("nylorun.turn.status", build_string_value("failed")),
            ],
            true,
        ),
        (
            vec![
                build_root_span(1, 10)
                    .with_attribute("nylorun.turn.status", build_string_value("cancelled")),
            ],
            false,
        ),
        (
            vec![build_root_span(1, 10), build_span_ending_at(1002)],
            true,
        ),
        (
            vec![
                Span {
                    start_time_unix_nano: 0,
                    ..build_root_span(1, 10)
                },
                build_span_ending_at(1000),
            ],
            false,
        ),
        (
            vec![
                add_cost(build_root_span(1, 10), 0.6),
                add_cost(build_chat_span(1, 11, 10), 0.6),
            ],
            false,
        ),
        (
            vec![
                add_cost(build_chat_span(1, 12, 10), 0.6),
                add_cost(build_chat_span(1, 11, 10), 0.6),
            ],
            true,
        ),
        (
            vec![
                add_cost(build_root_span(1, 10), 0.6),
                build_span(1, 2, 10).with_attribute("glassray.usage.cost", Value::IntValue(1)),
            ],
            true,
        ),
    ] {
        let batch = build_batch(&spans);
        let held_spans: Vec<_> = batch
            .as_view()
            .iter_spans()
            .map(|(_, _, key, bytes)| (key.role, bytes))
            .collect();
        assert_eq!(
            should_keep_trace(&sample, build_trace_id(1), held_spans.iter().copied()),
            expected,
            "{spans:?}"
        );
    }
}

fn create_zero_rate_fixture(mut config: serde_json::Value) -> Fixture {
    config["sample"] = json!({"rate": 0});
    Fixture::new(config)
}

#[test]
fn late_failure_sends_skipped_trace() {
    let mut fixture = create_zero_rate_fixture(json!({}));
    fixture.export_spans(&[build_chat_span(1, 11, 10), build_root_span(1, 10)]);
    fixture.advance_time(60);
    fixture.hand_over_state(2);
    assert_eq!(
        (fixture.flush_traces(), fixture.ingest.request_count),
        (200, 0)
    );
    assert_eq!(
        [
            &fixture.get_trace_status(1)["state"],
            &fixture.get_trace_status(1)["leaves_in_seconds"]
        ],
        [&json!("skipped"), &json!(null)]
    );
    fixture.export_spans(&[build_span(1, 12, 11).with_error_status()]);
    fixture.advance_time(10);
    assert_eq!(fixture.ingest.list_span_ids(1), [10, 11, 12]);
    fixture.advance_time(3600);
    fixture.export_spans(&[build_span(1, 13, 11)]);
    fixture.advance_time(1000);
    assert_eq!(
        (
            fixture.ingest.list_continuation_span_ids(1),
            fixture.get_counter(Counter::SpansDroppedSampled)
        ),
        (vec![13], 0)
    );
}

#[test]
fn open_turn_failing_late_is_sent_complete() {
    let mut fixture = create_zero_rate_fixture(json!({}));
    fixture.export_spans(&[build_chat_span(1, 11, 10)]);
    assert_eq!(fixture.flush_traces(), 200);
    fixture.advance_time(86_400);
    assert_eq!(
        (
            fixture.ingest.request_count,
            &fixture.get_status()["oldest"]
        ),
        (0, &json!([]))
    );
    assert_eq!(
        [
            &fixture.get_status()["held"]["skipped_spans"],
            &fixture.get_trace_status(1)["state"]
        ],
        [&json!(1), &json!("skipped")]
    );
    fixture.export_spans(&[build_root_span(1, 10).with_error_status()]);
    fixture.advance_time(10);
    assert_eq!(fixture.ingest.list_span_ids(1), [10, 11]);
}

#[test]
fn released_skipped_trace_keeps_turn_record() {
    let mut fixture = create_zero_rate_fixture(json!({"runtime": build_runtime_config()}));
    fixture.export_spans(&[build_chat_span(1, 11, 10), build_root_span(1, 10)]);
    fixture.advance_time(3600);
    assert_eq!(
        [Counter::SpansDroppedSampled, Counter::SpansDroppedNotAgent]
            .map(|counter| fixture.get_counter(counter)),
        [2, 0]
    );
    assert_eq!(
        (
            fixture.get_gauge(Gauge::TracesHeld),
            fixture.call_times.len()
        ),
        (0, 0)
    );
    fixture.hand_over_state(2);
    // Only the retained turn record shows that the turn has ended, which trace it belongs to, and
    // that it needs a backfill read.
    fixture.export_spans(&[build_chat_span(2, 12, 10).with_error_status()]);
    fixture.advance_time(10);
    assert_eq!(fixture.ingest.list_span_ids(1), [10, 11, 12]);
}

#[test]
fn backfilled_failure_keeps_trace() {
    let mut fixture = create_zero_rate_fixture(json!({"runtime": build_runtime_config()}));
    fixture.export_spans(&[build_chat_span(1, 11, 10)]);
    fixture.record_spans(&[build_root_span(1, 10).with_error_status()]);
    fixture.advance_time(1000);
    assert_eq!(fixture.ingest.list_span_ids(1), [10, 11]);
}

#[test]
fn sampled_out_traces_are_evicted_during_outage() {
    let mut fixture = create_zero_rate_fixture(json!({"assemble": {"memory": "1MiB"}}));
    fixture.status_for_call = |_| 503;
    fixture.export_spans(&[build_root_span(1000, 9).with_error_status()]);
    for trace in 1..200 {
        let turn = trace * 10;
        fixture.export_spans(
            &[
                build_chat_span(trace, turn + 1, turn).with_padding(20_000),
                build_root_span(trace, turn),
            ][..1 + trace as usize % 2],
        );
        fixture.advance_time(1);
    }
    assert!(fixture.get_counter(Counter::SpansDroppedSampled) > 200);
    fixture.status_for_call = |_| 200;
    fixture.advance_time(600);
    assert_eq!(fixture.ingest.list_all_span_ids(), [9]);
}
