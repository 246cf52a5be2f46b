//! The memory budget, and behavior when a limit is exceeded.

use std::slice::from_ref;
use std::time::{Duration, Instant};

use harness::cpu::reserve_cpu;
use serde_json::json;
use stand_ins::http::Client;
use stand_ins::otlp::{WireFormat, build_runtime_export, to_hex};
use stand_ins::turn::{Turn, TurnGenerator, TurnShape};
use stand_ins::wait::wait_until_some;

use crate::fixture::{
    Fixture, assert_spans_stored_once, collect_spans, export_spans_with_retry, sleep_past_settle,
};

const DEFAULT_BUDGET: u64 = 256 << 20;

/// Whether the turns were acknowledged. Anything else must be a retryable refusal.
async fn try_export_turns(fixture: &Fixture, turns: &[Turn]) -> bool {
    let reply = fixture
        .envoy
        .build_export_call(
            WireFormat::Protobuf,
            &build_runtime_export(&collect_spans(turns)),
        )
        .send_request()
        .await;
    assert!(
        reply.status == 200 || reply.status == 503 && !reply.get_header("retry-after").is_empty(),
        "{reply:?}"
    );
    reply.status == 200
}

#[tokio::test]
async fn overload_during_outage_stays_within_budget() {
    const BUDGET: usize = 4 << 20;
    let mut fixture = Fixture::start_with_config(json!({"assemble": {"memory": "4MiB"}})).await;
    fixture.ingest.stop_server().await;
    let (mut generator, shape) = (
        TurnGenerator::new(1),
        TurnShape {
            padding_bytes: 10_000,
            ..TurnShape::default()
        },
    );
    let (mut accepted_spans, mut refused_spans) = (Vec::new(), Vec::new());
    for _ in 0..10 * BUDGET / (5 * 3 * shape.padding_bytes) {
        let turns = generator.generate_turns(5, &shape);
        if try_export_turns(&fixture, &turns).await {
            &mut accepted_spans
        } else {
            &mut refused_spans
        }
        .extend(collect_spans(&turns));
        assert!(fixture.envoy.get_metric("held_bytes").await <= BUDGET as u64);
    }
    println!(
        "{} spans accepted, {} refused",
        accepted_spans.len(),
        refused_spans.len()
    );
    assert!(
        accepted_spans.len() / 2 * shape.padding_bytes > BUDGET / 3 && !refused_spans.is_empty()
    );

    let oversized_turn = generator.generate_turn(&TurnShape {
        padding_bytes: BUDGET,
        ..TurnShape::default()
    });
    let reply = fixture
        .envoy
        .build_export_call(
            WireFormat::ProtobufGzip,
            &build_runtime_export(&oversized_turn.spans),
        )
        .with_chunked_encoding();
    let reply = reply
        .send_request_with_client(&Client::new_http2())
        .await
        .unwrap();
    assert!(
        reply.status == 413 && reply.to_text().contains("assemble.memory"),
        "{reply:?}"
    );

    fixture.ingest.resume_server().await;
    assert_spans_stored_once(&fixture.ingest, &accepted_spans).await;
    assert_eq!(
        fixture
            .ingest
            .lock_store()
            .count_missing_spans(&refused_spans),
        refused_spans.len(),
        "a refused batch was partially accepted"
    );
    fixture
        .envoy
        .wait_for_metric("spans_delivered", accepted_spans.len())
        .await;
    assert!(
        try_export_turns(&fixture, &generator.generate_turns(5, &shape)).await,
        "exports must be accepted after memory is freed"
    );
}

#[tokio::test]
async fn pressure_sends_early_and_deduplicates_replays() {
    let fixture = Fixture::start_with_config(json!({"assemble": {"memory": "4MiB"}})).await;
    let turns = TurnGenerator::new(1).generate_turns(
        100,
        &TurnShape {
            padding_bytes: 30_000,
            ..TurnShape::default()
        },
    );
    for turn in &turns {
        export_spans_with_retry(&fixture.envoy, turn.steps()).await;
    }
    for turn in &turns {
        export_spans_with_retry(&fixture.envoy, &turn.spans).await;
    }
    assert_spans_stored_once(&fixture.ingest, &collect_spans(&turns)).await;
    assert!(fixture.envoy.get_metric("traces_sent_pressure").await > 0);
    fixture.envoy.wait_for_metric("spans_duplicate", 500).await;
    fixture.envoy.wait_for_metric("spans_delivered", 600).await;
}

#[tokio::test]
async fn released_trace_uses_continuation_id() {
    let fixture = Fixture::start_with_config(json!({"assemble": {"retain": "1s"}})).await;
    let turn = fixture.export_turn(1).await;
    fixture
        .envoy
        .wait_for_state(&turn.trace_id, "released")
        .await;
    fixture.envoy.export_spans(&turn.spans).await;
    sleep_past_settle().await;
    assert_eq!(
        fixture.ingest.lock_store().attempts.len(),
        1,
        "a replay was sent"
    );

    let late_span = TurnGenerator::new(2).generate_child_span(turn.root(), "late");
    fixture
        .envoy
        .export_spans(&[&turn.spans, from_ref(&late_span)].concat())
        .await;
    let continuation = wait_until_some("a continuation", async || {
        fixture
            .ingest
            .lock_store()
            .list_continuations(&turn.trace_id)
            .pop()
    })
    .await;
    assert_eq!(to_hex(&continuation.id[..8]), to_hex(&turn.trace_id[..8]));
    assert!(
        continuation
            .root()
            .unwrap()
            .links
            .iter()
            .any(|link| link.trace_id == turn.trace_id)
    );
    assert_spans_stored_once(&fixture.ingest, &[turn.spans, vec![late_span]].concat()).await;
}

#[tokio::test]
async fn oversized_trace_is_split_keeping_root_id() {
    let _cpu = reserve_cpu().await;
    for encoding in ["protobuf", "json"] {
        let fixture =
            Fixture::start_with_launch(|launch| launch.with_env("GLASSRAY_ENCODING", encoding))
                .await;
        let turn = TurnGenerator::new(1).generate_turn(&TurnShape {
            step_count: 120,
            padding_bytes: 200_000,
            ..TurnShape::default()
        });
        for batch in turn.spans.chunks(40) {
            fixture
                .envoy
                .send_export_with_format(WireFormat::Protobuf, &build_runtime_export(batch))
                .await;
        }
        assert_spans_stored_once(&fixture.ingest, &turn.spans).await;
        let store = fixture.ingest.lock_store();
        assert_eq!(
            store.traces[&turn.trace_id].root().unwrap().span_id,
            turn.root().span_id
        );
        assert_eq!(
            store.list_continuations(&turn.trace_id).len(),
            store.traces.len() - 1
        );
    }
}

fn generate_turn_batch(generator: &mut TurnGenerator) -> Vec<Turn> {
    generator.generate_turns(
        42,
        &TurnShape {
            step_count: 6,
            ..TurnShape::default()
        },
    )
}

fn assert_growth_is_within_budget(initial_bytes: u64, final_bytes: u64) {
    let growth_bytes = final_bytes.saturating_sub(initial_bytes);
    println!(
        "resident memory grew by {} MiB, {:.2} times the budget",
        growth_bytes >> 20,
        growth_bytes as f64 / DEFAULT_BUDGET as f64
    );
    assert!(growth_bytes <= DEFAULT_BUDGET * 3 / 2);
}

#[tokio::test]
async fn full_budget_overhead_is_within_half() {
    let _cpu = reserve_cpu().await;
    let mut fixture = Fixture::start_with_defaults().await;
    fixture.ingest.stop_server().await;
    let initial_bytes = fixture.envoy.read_resident_bytes();
    let (mut generator, mut batch_count) = (TurnGenerator::new(1), 0);
    // A refusal can also mean a full queue, so continue until the budget is exhausted.
    while try_export_turns(&fixture, &generate_turn_batch(&mut generator)).await
        || fixture.envoy.get_metric("held_bytes").await < DEFAULT_BUDGET * 2 / 3
    {
        batch_count += 1;
        assert!(batch_count < 3000, "the budget never fills");
    }
    println!(
        "{} spans held",
        fixture.envoy.get_metric("spans_held").await
    );
    assert_growth_is_within_budget(initial_bytes, fixture.envoy.read_resident_bytes());
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "takes 10 minutes"]
async fn memory_stays_flat_in_soak() {
    let fixture = Fixture::start_with_defaults().await;
    let initial_bytes = fixture.envoy.read_resident_bytes();
    let (mut generator, mut peaks) = (TurnGenerator::new(1), Vec::new());
    for minute in 1..=10 {
        let (start, mut peak) = (Instant::now(), 0);
        while start.elapsed() < Duration::from_secs(60) {
            try_export_turns(&fixture, &generate_turn_batch(&mut generator)).await;
            peak = peak.max(fixture.envoy.read_resident_bytes());
            *fixture.ingest.lock_store() = Default::default();
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        println!(
            "minute {minute}: {} MiB resident, {} traces delivered",
            peak >> 20,
            fixture.envoy.get_metric("traces_delivered").await
        );
        peaks.push(peak);
    }
    assert!(
        fixture.envoy.get_metric("traces_released").await > 0,
        "the budget never filled"
    );
    assert_growth_is_within_budget(initial_bytes, peaks[9]);
    assert!(
        peaks[9] <= peaks[5] + DEFAULT_BUDGET / 20,
        "resident memory is still growing"
    );
}
