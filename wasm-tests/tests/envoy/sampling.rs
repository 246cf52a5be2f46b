//! Whole traces are sampled by their id, and failed ones are always kept.

use serde_json::json;
use stand_ins::otlp::{Span, Status};
use stand_ins::turn::{ContentFormat, TurnGenerator, TurnShape};
use stand_ins::wait::wait_until;

use crate::fixture::{Fixture, assert_turns_are_complete, collect_spans, export_spans_with_retry};

async fn start_with_sampling(sample: serde_json::Value) -> Fixture {
    // Spans count as dropped once their trace is released, after `idle` and `retain`.
    Fixture::start_with_config(
        json!({"sample": sample, "assemble": {"idle": "10s", "retain": "10s"}}),
    )
    .await
}

#[tokio::test]
async fn sampling_keeps_rate_and_all_failures() {
    let fixture = start_with_sampling(json!({"rate": 0.1})).await;
    let (mut generator, shape) = (
        TurnGenerator::new(1),
        TurnShape {
            step_count: 2,
            content: ContentFormat::Off,
            ..TurnShape::default()
        },
    );
    let (successful_turns, failed_turns) = (
        generator.generate_turns(5000, &shape),
        generator.generate_turns(
            100,
            &TurnShape {
                is_failed: true,
                ..shape
            },
        ),
    );
    let spans = generator.interleave_spans(&[&successful_turns[..], &failed_turns].concat());
    for batch in spans.chunks(512) {
        export_spans_with_retry(&fixture.envoy, batch).await;
    }
    assert_turns_are_complete(&fixture.ingest, &failed_turns).await;
    wait_until("every span to be delivered or dropped", async || {
        fixture.envoy.get_metric("spans_delivered").await
            + fixture.envoy.get_metric("spans_dropped_sampled").await
            == spans.len() as u64
    })
    .await;
    let store = fixture.ingest.lock_store();
    let sampled_count = store.count_complete_turns(&successful_turns);
    println!("{sampled_count} of 5,000 successful turns were delivered");
    assert!(
        (425..575).contains(&sampled_count),
        "{sampled_count} of 5,000"
    );
    assert_eq!(
        store.traces.len(),
        sampled_count + failed_turns.len(),
        "a trace was partially delivered"
    );
}

#[tokio::test]
async fn slow_or_expensive_turn_is_kept() {
    let mut generator = TurnGenerator::new(2);
    for rule in [
        json!({"rate": 0, "keep_slower_than": "20s"}),
        json!({"rate": 0, "keep_costlier_than": 0.05}),
    ] {
        let fixture = start_with_sampling(rule).await;
        let (small_turn, large_turn) = (
            generator.generate_turn(&TurnShape::default()),
            generator.generate_turn(&TurnShape {
                step_count: 20,
                ..TurnShape::default()
            }),
        );
        fixture
            .envoy
            .export_spans(&collect_spans(&[small_turn.clone(), large_turn.clone()]))
            .await;
        fixture.wait_for_complete_trace(&large_turn).await;
        let late_spans = [generator.generate_child_span(large_turn.root(), "late")];
        fixture.envoy.export_spans(&late_spans).await;
        fixture
            .wait_for_spans(&large_turn.trace_id, &late_spans)
            .await;
        fixture
            .envoy
            .wait_for_metric("spans_dropped_sampled", small_turn.spans.len())
            .await;
        assert_eq!(fixture.count_pushes(&small_turn.trace_id), 0);
    }
}

#[tokio::test]
async fn late_failure_keeps_entire_trace() {
    let fixture = start_with_sampling(json!({"rate": 0})).await;
    let turn = fixture.export_turn(1).await;
    fixture
        .envoy
        .wait_for_state(&turn.trace_id, "skipped")
        .await;
    let status = Some(Status {
        code: 2,
        message: "timed out".into(),
    });
    fixture
        .envoy
        .export_spans(&[Span {
            status,
            ..TurnGenerator::new(9).generate_child_span(turn.root(), "tool")
        }])
        .await;
    fixture.wait_for_complete_trace(&turn).await;
}
