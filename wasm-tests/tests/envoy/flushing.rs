//! A flush has a 25 s timeout, and must prioritize undelivered spans.

use std::time::{Duration, Instant};

use futures_util::future::join_all;
use harness::cpu::reserve_cpu;
use serde_json::json;
use stand_ins::glassray::IngestFault;
use stand_ins::otlp::Id;
use stand_ins::runtime::ReadFault;
use stand_ins::turn::{TurnGenerator, TurnShape};
use stand_ins::wait::wait_until;

use crate::fixture::{Fixture, add_customer_tag, assert_trace_is_tagged, collect_spans};

#[tokio::test]
async fn flush_times_out_on_hung_runtime() {
    let fixture = Fixture::start_with_launch(|launch| launch.with_backfill(true)).await;
    fixture
        .runtime
        .inject_read_faults(usize::MAX, ReadFault::Hang);
    let turns = TurnGenerator::new(1).generate_turns(100, &TurnShape::default());
    let steps: Vec<_> = turns
        .iter()
        .flat_map(|turn| turn.steps().to_vec())
        .collect();
    fixture.envoy.export_spans(&steps).await;
    let start = Instant::now();
    fixture.envoy.flush_traces().await;
    assert!(
        start.elapsed() < Duration::from_secs(10),
        "the flush waited for a read timeout: {:?}",
        start.elapsed()
    );
    assert_eq!(fixture.ingest.lock_store().count_missing_spans(&steps), 0);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn flush_prioritizes_undelivered_spans() {
    const MAX_IN_FLIGHT: usize = 32;
    let _cpu = reserve_cpu().await;
    let fixture =
        Fixture::start_with_config(json!({"assemble": {"settle": "10m", "idle": "3s"}})).await;
    let mut generator = TurnGenerator::new(1);
    for _ in 0..10 {
        let open_turns = generator.generate_turns(
            500,
            &TurnShape {
                step_count: 1,
                ..TurnShape::default()
            },
        );
        fixture
            .envoy
            .export_spans(
                &open_turns
                    .iter()
                    .map(|turn| turn.spans[0].clone())
                    .collect::<Vec<_>>(),
            )
            .await;
    }
    fixture.envoy.wait_for_metric("spans_delivered", 5000).await;
    fixture.ingest.lock_store().attempts.clear();
    fixture
        .ingest
        .inject_faults(|_| Some(IngestFault::Delay(Duration::from_millis(300))));

    let finished_turns = generator.generate_turns(200, &TurnShape::default());
    fixture
        .envoy
        .export_spans(&collect_spans(&finished_turns))
        .await;
    // Resending the open turns can exceed the flush timeout, so the response is not checked.
    let flush_call = fixture.envoy.build_call("POST", "/wholetrace/flush");
    tokio::select! {
        _ = flush_call.send_request() => {}
        () = wait_until("the finished turns", async || {
            fixture.ingest.lock_store().count_complete_turns(&finished_turns) == finished_turns.len()
        }) => {}
    }
    let store = fixture.ingest.lock_store();
    assert_eq!(
        store.count_complete_turns(&finished_turns),
        finished_turns.len()
    );
    let is_finished = |id: &Id| finished_turns.iter().any(|turn| turn.trace_id == *id);
    let mut push_order: Vec<_> = store
        .attempts
        .iter()
        .map(|push| (push.received_at, push.trace_ids.iter().any(is_finished)))
        .collect();
    push_order.sort_unstable();
    let preceding_open_count = push_order
        .iter()
        .rev()
        .skip_while(|(_, is_finished)| !is_finished)
        .filter(|(_, is_finished)| !is_finished)
        .count();
    assert!(
        preceding_open_count <= 2 * MAX_IN_FLIGHT,
        "{preceding_open_count} delivered turns were sent before a finished one"
    );
}

#[tokio::test]
async fn shutdown_flush_includes_latest_edge_spans() {
    let fixture = Fixture::start_with_launch(|launch| {
        add_customer_tag(launch).with_config(json!({"assemble": {"settle": "10m"}}))
    })
    .await;
    // The turns come first, since edge spans alone are never sent and the flush refuses exports.
    let mut generator = TurnGenerator::new(1);
    let callers = [(); 5].map(|()| generator.generate_span("POST /checkout"));
    let turns = callers.each_ref().map(|caller| {
        generator
            .generate_turn(&TurnShape::default())
            .with_parent(caller)
    });
    fixture.envoy.export_spans(&collect_spans(&turns)).await;
    join_all(
        turns
            .iter()
            .zip(&callers)
            .map(|(turn, caller)| fixture.start_turn(&turn.session, Some(caller))),
    )
    .await;
    fixture.envoy.flush_for_shutdown().await;
    let traces = fixture.ingest.lock_store().traces.clone();

    fixture
        .envoy
        .wait_for_metric("edge_spans", turns.len())
        .await;
    assert_eq!(fixture.envoy.get_metric("edge_spans_dropped").await, 0);
    turns
        .iter()
        .for_each(|turn| assert_trace_is_tagged(&traces[&turn.trace_id]));
}
