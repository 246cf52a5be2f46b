//! Reading a turn back from the Runtime's log.

use std::slice::from_ref;

use harness::envoy::{Envoy, Signal};
use serde_json::json;
use stand_ins::otlp::to_hex;
use stand_ins::turn::{Turn, TurnGenerator, TurnShape};
use stand_ins::wait::wait_until;

use crate::fixture::{
    Fixture, assert_one_request_each, assert_turns_are_complete, export_spans_with_retry,
    sleep_past_settle,
};
use crate::shaping::assert_turn_is_shaped;

pub fn count_reads(fixture: &Fixture) -> usize {
    fixture
        .runtime
        .list_requests()
        .iter()
        .filter(|request| request.uri().path().ends_with("/trace"))
        .count()
}

/// A turn that will still be running when an Envoy has started, however slow the machine.
pub fn generate_long_turn(seed: u64) -> Turn {
    TurnGenerator::new(seed)
        .generate_turn(&TurnShape::default())
        .with_extended_duration()
}

/// Starts Envoy after `turns` began, so that it cannot tell which spans it missed.
pub async fn start_fixture_after_turns(turns: &[Turn], backfill: bool) -> Fixture {
    let fixture = Fixture::start_with_launch(|launch| launch.with_backfill(backfill)).await;
    fixture.runtime.record_turns(turns);
    fixture
}

#[tokio::test]
async fn sigkill_mid_turn_loses_no_span() {
    let mut fixture = Fixture::start_with_launch(|launch| launch.with_backfill(true))
        .await
        .with_runtime_export();
    let mut turns = Vec::new();
    for session in (0..100).map(|index| format!("s{index}")) {
        fixture.set_pause_after(&session, 3);
        turns.push(fixture.start_turn(&session, None).await);
    }
    wait_until("half of each turn", async || {
        fixture.runtime.get_export_totals().acknowledged_count == 300
    })
    .await;
    fixture.envoy.signal_envoy_and_wait(Signal::KILL).await;
    fixture.envoy = Envoy::start_process(&fixture.envoy.launch).await;
    turns
        .iter()
        .for_each(|turn| fixture.runtime.resume_turn(&turn.session));
    assert_one_request_each(&fixture.ingest, &turns).await;
    for turn in &turns {
        assert_turn_is_shaped(
            &fixture.wait_for_complete_trace(turn).await,
            turn.root(),
            turn,
        );
    }
    assert_eq!(
        (
            count_reads(&fixture),
            fixture.runtime.get_export_totals().acknowledged_count
        ),
        (100, 600),
        "expected one read for each turn, without a request span"
    );
    fixture.envoy.wait_for_metric("spans_backfilled", 300).await;
}

#[tokio::test]
async fn only_possibly_incomplete_turn_is_backfilled() {
    let mut generator = TurnGenerator::new(1);
    let mut steered_turn = generator
        .generate_session_turn("people/Zoë 100%", &TurnShape::default())
        .with_extended_duration();
    steered_turn.apply_steering(4, &generator.generate_id(16), &generator.generate_id(8));
    let fixture = start_fixture_after_turns(from_ref(&steered_turn), true).await;
    fixture.runtime.fail_reads(2);
    fixture.envoy.export_spans(&steered_turn.spans[2..]).await;
    let unambiguous_turn = fixture.export_turn(2).await;
    assert_one_request_each(&fixture.ingest, &[steered_turn.clone(), unambiguous_turn]).await;
    steered_turn.spans = steered_turn.to_logged_spans();
    assert_turn_is_shaped(
        &fixture.wait_for_complete_trace(&steered_turn).await,
        steered_turn.root(),
        &steered_turn,
    );
    assert_eq!(count_reads(&fixture), 3);
}

#[tokio::test]
async fn failed_backfill_marks_trace_partial() {
    for backfill in [false, true] {
        let turn = generate_long_turn(1);
        let fixture = start_fixture_after_turns(from_ref(&turn), backfill).await;
        fixture.runtime.fail_reads(usize::MAX);
        fixture.envoy.export_spans(&turn.spans[3..]).await;
        fixture.envoy.wait_for_metric("traces_delivered", 1).await;
        // With backfill on, the last process may have flushed the turn's start under its own id.
        let trace = match backfill {
            true => fixture
                .ingest
                .lock_store()
                .list_continuations(&turn.trace_id)
                .remove(0),
            false => {
                fixture
                    .wait_for_spans(&turn.trace_id, &turn.spans[3..])
                    .await
            }
        };
        assert_eq!(
            (trace.spans.len(), trace.get_tag("wholetrace.partial")),
            (3, json!(true))
        );
        let read_count = count_reads(&fixture);
        sleep_past_settle().await;
        assert_eq!(
            (count_reads(&fixture), read_count > 0),
            (read_count, backfill)
        );
        fixture
            .envoy
            .wait_for_metric("backfills_failed", backfill.into())
            .await;
    }
}

#[tokio::test]
async fn turns_evicted_under_pressure_are_completed() {
    let fixture = Fixture::start_with_launch(|launch| {
        launch
            .with_backfill(true)
            .with_config(json!({"assemble": {"memory": "4MiB"}}))
    })
    .await;
    let turns = TurnGenerator::new(1).generate_turns(
        60,
        &TurnShape {
            padding_bytes: 30_000,
            ..TurnShape::default()
        },
    );
    fixture.runtime.record_turns(&turns);
    for turn in &turns {
        export_spans_with_retry(&fixture.envoy, turn.steps()).await;
    }
    for turn in &turns {
        export_spans_with_retry(&fixture.envoy, from_ref(turn.root())).await;
    }
    assert_turns_are_complete(&fixture.ingest, &turns).await;
    assert!(fixture.envoy.get_metric("traces_sent_pressure").await > 0);
}

#[tokio::test]
async fn backfill_endpoint_fetches_requested_turn() {
    let turn = generate_long_turn(1);
    let fixture = start_fixture_after_turns(from_ref(&turn), true).await;
    let request_backfill = async |body| {
        fixture
            .envoy
            .build_call("POST", "/wholetrace/backfill")
            .with_json(&body)
            .send_request()
            .await
    };
    let valid_body = json!({"session": turn.session, "turn": turn.id});
    let refusals = [
        (json!({"session": "unknown", "turn": turn.id}), 404),
        (json!({"session": turn.session, "turn": "unknown"}), 404),
        (json!({"turn": turn.id}), 400),
        (json!("text"), 400),
    ];
    for (body, status) in refusals {
        assert_eq!(
            request_backfill(body.clone()).await.status,
            status,
            "{body}"
        );
    }
    fixture.runtime.fail_reads(usize::MAX);
    assert_eq!(request_backfill(valid_body.clone()).await.status, 502);
    fixture.runtime.fail_reads(0);
    assert_eq!(
        request_backfill(valid_body).await.parse_json(),
        json!({"trace_id": to_hex(&turn.trace_id), "spans": 6})
    );
    assert_turn_is_shaped(
        &fixture.wait_for_complete_trace(&turn).await,
        turn.root(),
        &turn,
    );
    assert_eq!(
        fixture.runtime.get_export_totals().queued_count,
        0,
        "a read created a request span"
    );
}
