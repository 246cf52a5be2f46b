//! Flushing, and what the next process sends afterwards.

use std::slice::from_ref;

use harness::envoy::{Envoy, Signal};
use serde_json::json;
use stand_ins::glassray::{Glassray, IngestOptions};
use stand_ins::http::find_free_port;
use stand_ins::otlp::{WireFormat, build_runtime_export};
use stand_ins::runtime::Runtime;
use stand_ins::turn::{Turn, TurnGenerator, TurnShape};

use crate::fixture::{
    Fixture, assert_spans_stored_once, assert_turns_are_complete, build_launch_config,
    collect_spans, generate_turn,
};

#[tokio::test]
async fn signal_flushes_and_restart_erases_nothing() {
    for (signal, backfill) in [(Signal::TERM, false), (Signal::INT, true)] {
        let (ingest, runtime) = (
            Glassray::start_server(IngestOptions::default()).await,
            Runtime::start_server(find_free_port()).await,
        );
        let launch = build_launch_config("sidecar", &runtime, &ingest)
            .with_backfill(backfill)
            .with_env("WHOLETRACE_TOKEN", "token");
        let mut envoy = Envoy::start_process(
            &launch
                .clone()
                .with_env("WHOLETRACE_ASSEMBLE", json!({"settle": "10m"})),
        )
        .await;
        // The open turns must outlast the restart, even on a slow machine.
        let turns: Vec<_> = TurnGenerator::new(1)
            .generate_turns(40, &TurnShape::default())
            .into_iter()
            .map(Turn::with_extended_duration)
            .collect();
        runtime.record_turns(&turns);
        let (finished_turns, open_turns) = turns.split_at(20);
        let (first_halves, second_halves): (Vec<_>, Vec<_>) =
            open_turns.iter().map(|turn| turn.spans.split_at(3)).unzip();
        let acknowledged_spans = [collect_spans(finished_turns), first_halves.concat()].concat();
        envoy.export_spans(&acknowledged_spans).await;
        assert!(envoy.signal_launcher_and_wait(signal).await.success());
        assert_eq!(
            ingest.lock_store().count_missing_spans(&acknowledged_spans),
            0
        );
        assert_eq!(ingest.lock_store().count_complete_turns(finished_turns), 20);
        let continued_count = open_turns
            .iter()
            .filter(|turn| {
                !ingest
                    .lock_store()
                    .list_continuations(&turn.trace_id)
                    .is_empty()
            })
            .count();
        assert_eq!(continued_count, if backfill { 0 } else { 20 });

        let envoy = Envoy::start_process(&launch).await;
        envoy.export_spans(&second_halves.concat()).await;
        assert_spans_stored_once(&ingest, &collect_spans(&turns)).await;
        assert_turns_are_complete(&ingest, if backfill { &turns } else { finished_turns }).await;
    }
}

#[tokio::test]
async fn only_shutdown_flush_refuses_exports() {
    let fixture = Fixture::start_with_defaults().await;
    fixture.envoy.flush_traces().await;
    let open_turn = generate_turn(1);
    fixture.envoy.export_spans(open_turn.steps()).await;
    fixture.envoy.flush_traces().await;
    assert_eq!(
        fixture
            .ingest
            .lock_store()
            .count_missing_spans(open_turn.steps()),
        0
    );
    assert_eq!(
        fixture.count_pushes(&open_turn.trace_id),
        0,
        "the next process could erase these spans"
    );
    fixture.envoy.export_spans(from_ref(open_turn.root())).await;

    assert_eq!(
        fixture
            .envoy
            .build_call("POST", "/wholetrace/flush?stopping")
            .send_request()
            .await
            .status,
        200
    );
    assert_eq!(
        fixture
            .ingest
            .lock_store()
            .count_missing_spans(&open_turn.spans),
        0
    );
    for _ in 0..12 {
        let reply = fixture
            .envoy
            .build_export_call(
                WireFormat::Json,
                &build_runtime_export(&generate_turn(2).spans),
            )
            .send_request()
            .await;
        assert!(
            reply.status == 503 && !reply.get_header("retry-after").is_empty(),
            "{reply:?}"
        );
    }
    fixture.envoy.wait_for_metric("exports_refused", 12).await;
}

#[tokio::test]
async fn caller_span_after_restart_preserves_turn() {
    let mut fixture = Fixture::start_with_defaults().await;
    let caller = TurnGenerator::new(1).generate_span("POST /checkout");
    let turn = generate_turn(2).with_parent(&caller);
    fixture.envoy.export_spans(&turn.spans).await;
    fixture.wait_for_complete_trace(&turn).await;
    fixture.envoy.signal_envoy_and_wait(Signal::TERM).await;
    fixture.envoy = Envoy::start_process(&fixture.envoy.launch).await;
    fixture.export_caller_span(&caller).await;
    assert_spans_stored_once(&fixture.ingest, &[turn.spans, vec![caller]].concat()).await;
}
