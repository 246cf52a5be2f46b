//! Paused, answered and steered turns, and how they are reported to the operator.

use serde_json::json;
use stand_ins::otlp::format_traceparent;
use stand_ins::runtime;
use stand_ins::turn::{ContentFormat, TurnGenerator, TurnShape};
use stand_ins::wait::wait_until;

use crate::fixture::{Fixture, collect_spans};
use crate::trace_presentation::start_paused_turn;

async fn start_with_short_idle() -> Fixture {
    Fixture::start_with_config(json!({"assemble": {"idle": "4s"}}))
        .await
        .with_runtime_export()
}

fn list_warnings(fixture: &Fixture) -> Vec<String> {
    fixture
        .envoy
        .read_log()
        .lines()
        .filter(|line| line.contains("[warning][wasm]"))
        .map(String::from)
        .collect()
}

#[tokio::test]
async fn paused_turn_logs_no_warning() {
    let fixture = start_with_short_idle().await;
    let (turn, _) = start_paused_turn(&fixture, "s").await;
    fixture.envoy.wait_for_state(&turn.trace_id, "paused").await;
    assert_eq!(list_warnings(&fixture), [""; 0]);

    // A turn that stalls without a pause marker is still reported.
    fixture.set_pause_after("stalled", 2);
    fixture.start_turn("stalled", None).await;
    wait_until("a warning", async || {
        list_warnings(&fixture)
            .iter()
            .any(|line| line.contains("is sent unfinished"))
    })
    .await;
}

#[tokio::test]
async fn instrumented_approval_leaves_no_pending_trace() {
    let fixture = start_with_short_idle().await;
    let (turn, _) = start_paused_turn(&fixture, "s").await;
    let caller = TurnGenerator::new(1).generate_span("POST /api/approve");
    let approval = runtime::build_command_call(
        fixture.envoy.ports.public_port,
        "s",
        &json!({"type": "approve"}),
    );
    assert_eq!(
        approval
            .with_header(
                "traceparent",
                format_traceparent(&caller.trace_id, &caller.span_id)
            )
            .send_request()
            .await
            .status,
        200
    );
    fixture.export_caller_span(&caller).await;
    fixture.wait_for_complete_trace(&turn).await;
    fixture
        .wait_for_spans(&caller.trace_id, std::slice::from_ref(&caller))
        .await;
    fixture
        .envoy
        .wait_for_state(&caller.trace_id, "delivered")
        .await;
    wait_until("an empty waiting list", async || {
        fixture.envoy.get_status().await["oldest"] == json!([])
    })
    .await;
    assert_eq!(list_warnings(&fixture), [""; 0]);
}

#[tokio::test]
async fn steered_turn_input_is_first_message() {
    let fixture = Fixture::start_with_launch(|launch| launch.with_backfill(true))
        .await
        .with_runtime_export();
    fixture.set_pause_after("s", 2);
    let initial_turn = fixture.start_turn("s", None).await;
    wait_until("the turn to stall", async || {
        fixture.envoy.get_metric("spans_accepted").await == 2
    })
    .await;
    let turn = fixture
        .send_message(
            "s",
            runtime::build_steering_call(fixture.envoy.ports.public_port, "s", "and be brief"),
        )
        .await;
    fixture.runtime.resume_turn("s");
    assert_eq!(
        fixture
            .wait_for_spans(&initial_turn.trace_id, &turn.spans)
            .await
            .get_tag("input.value"),
        TurnShape::default().user_input
    );
}

#[tokio::test]
async fn status_counts_turns_by_content_presence() {
    let (fixture, mut generator) = (Fixture::start_with_defaults().await, TurnGenerator::new(1));
    let mut turns = generator.generate_turns(
        3,
        &TurnShape {
            content: ContentFormat::Off,
            ..TurnShape::default()
        },
    );
    turns.extend(generator.generate_turns(2, &TurnShape::default()));
    fixture.envoy.export_spans(&collect_spans(&turns)).await;
    fixture
        .envoy
        .wait_for_metric("traces_delivered", turns.len())
        .await;
    let status = fixture.envoy.get_status().await;
    assert_eq!(
        [
            &status["turns_without_content"],
            &status["turns_with_content"]
        ],
        [3, 2]
    );
    let page = fixture
        .envoy
        .build_call("GET", "/wholetrace/status")
        .with_header("accept", "text/html")
        .send_request()
        .await
        .to_text();
    assert!(page.contains("3 of 5 turns came with no content"), "{page}");
}
