//! When a trace is sent, and that it is sent complete.

use std::slice::from_ref;

use futures_util::future::join_all;
use harness::cpu::reserve_cpu;
use serde_json::json;
use stand_ins::otlp::Span;
use stand_ins::turn::{TurnGenerator, TurnShape};

use crate::fixture::{
    Fixture, assert_one_request_each, export_random_batches, generate_turn, sleep_past_settle,
};

/// Half of the turns have a caller, whose root arrives first. Every tenth turn pauses before its
/// own root.
pub async fn check_interleaved_turns(fixture: &Fixture, count: usize) {
    let mut generator = TurnGenerator::new(1);
    let (mut turns, mut callers) = (Vec::new(), Vec::new());
    for index in 0..count {
        let caller = (index % 2 == 0).then(|| generator.generate_span("POST /checkout"));
        turns.push(
            fixture
                .start_turn(&format!("many-{index}"), caller.as_ref())
                .await,
        );
        callers.extend(caller);
    }
    export_random_batches(from_ref(&fixture.envoy), &callers, 0).await;
    let export_tasks = turns
        .chunks(count / 20)
        .zip(1..)
        .map(async |(turn_group, seed)| {
            let delayed_roots: Vec<_> = turn_group
                .iter()
                .step_by(10)
                .map(|turn| turn.root().clone())
                .collect();
            let mut spans = TurnGenerator::new(seed).interleave_spans(turn_group);
            spans.retain(|span| !delayed_roots.contains(span));
            export_random_batches(from_ref(&fixture.envoy), &spans, seed).await;
            sleep_past_settle().await;
            fixture.envoy.export_spans(&delayed_roots).await;
        });
    join_all(export_tasks).await;
    assert_one_request_each(&fixture.ingest, &turns).await;
    assert_eq!(fixture.ingest.lock_store().count_missing_spans(&callers), 0);
    let spans = count * 6 + callers.len();
    for (metric, value) in [
        ("spans_accepted", spans),
        ("spans_delivered", spans),
        ("spans_held", 0),
        ("traces_delivered", count),
        ("traces_sent_complete", count),
    ] {
        fixture.envoy.wait_for_metric(metric, value).await;
    }
}

/// Arrival orders that cause other tools to send a partial trace.
pub async fn check_out_of_order_arrivals(fixture: &Fixture) {
    let early_caller_case = async {
        let caller = TurnGenerator::new(10).generate_span("POST /checkout");
        let turn = fixture.start_turn("early-caller", Some(&caller)).await;
        fixture.export_caller_span(&caller).await;
        sleep_past_settle().await;
        assert_eq!(
            fixture.count_pushes(&turn.trace_id),
            0,
            "the caller's root was sent before its turn"
        );
        fixture.envoy.export_spans(&turn.spans).await;
        assert!(
            fixture
                .wait_for_complete_trace(&turn)
                .await
                .find_span(&caller.span_id)
                .is_some()
        );
        (turn.trace_id, 1)
    };
    let two_turns_case = async {
        let caller = TurnGenerator::new(11).generate_span("POST /checkout");
        let (first_turn, second_turn) = (
            generate_turn(12).with_parent(&caller),
            generate_turn(13).with_parent(&caller),
        );
        fixture
            .envoy
            .export_spans(&[&first_turn.spans, second_turn.steps()].concat())
            .await;
        sleep_past_settle().await;
        fixture
            .envoy
            .export_spans(from_ref(second_turn.root()))
            .await;
        fixture
            .wait_for_spans(
                &caller.trace_id,
                &[first_turn.spans, second_turn.spans].concat(),
            )
            .await;
        (caller.trace_id, 1)
    };
    let late_span = async {
        let turn = fixture.export_turn(14).await;
        fixture.wait_for_complete_trace(&turn).await;
        let late_child =
            TurnGenerator::new(15).generate_child_span(&turn.spans[1], "SELECT parcels");
        fixture.export_caller_span(&late_child).await;
        fixture
            .wait_for_spans(&turn.trace_id, &[turn.spans, vec![late_child]].concat())
            .await;
        (turn.trace_id, 2)
    };
    let replay_case = async {
        let turn = generate_turn(16);
        fixture.envoy.export_spans(turn.steps()).await;
        fixture.envoy.export_spans(&turn.spans).await;
        assert_eq!(
            fixture.wait_for_complete_trace(&turn).await.spans.len(),
            turn.spans.len()
        );
        fixture.envoy.export_spans(&turn.spans).await;
        (turn.trace_id, 1)
    };
    let no_turn_case = async {
        let mut generator = TurnGenerator::new(17);
        let top_span = generator.generate_span("GET /basket");
        let middle_span = generator.generate_child_span(&top_span, "load basket");
        let leaf_span = generator.generate_child_span(&middle_span, "SELECT basket");
        fixture
            .envoy
            .export_spans(&[top_span.clone(), leaf_span.clone()])
            .await;
        sleep_past_settle().await;
        fixture.export_caller_span(&middle_span).await;
        fixture
            .wait_for_spans(
                &leaf_span.trace_id.clone(),
                &[top_span, middle_span.clone(), leaf_span],
            )
            .await;
        (middle_span.trace_id, 1)
    };
    let remote_parent = async {
        const HAS_IS_REMOTE_AND_IS_REMOTE: u32 = 0x300;
        let mut generator = TurnGenerator::new(18);
        let unexported_parent = generator.generate_span("never exported");
        let top_span = Span {
            flags: HAS_IS_REMOTE_AND_IS_REMOTE,
            ..generator.generate_child_span(&unexported_parent, "GET /stock")
        };
        fixture.export_caller_span(&top_span).await;
        (
            fixture
                .wait_for_spans(&unexported_parent.trace_id, &[top_span])
                .await
                .id,
            1,
        )
    };
    let outcomes: [_; 6] = tokio::join!(
        early_caller_case,
        two_turns_case,
        late_span,
        replay_case,
        no_turn_case,
        remote_parent
    )
    .into();
    sleep_past_settle().await;
    for (case, (trace_id, expected_push_count)) in outcomes.iter().enumerate() {
        assert_eq!(
            fixture.count_pushes(trace_id),
            *expected_push_count,
            "case {case}"
        );
    }
    fixture.envoy.wait_for_metric("spans_duplicate", 11).await;
    fixture.envoy.wait_for_metric("traces_sent_late", 1).await;
}

#[tokio::test]
async fn interleaved_turns_use_one_request_each() {
    let _cpu = reserve_cpu().await;
    check_interleaved_turns(&Fixture::start_with_defaults().await, 1000).await;
}

#[tokio::test]
async fn out_of_order_spans_are_assembled() {
    check_out_of_order_arrivals(&Fixture::start_with_defaults().await).await;
}

#[tokio::test]
async fn idle_turn_is_resent_when_complete() {
    let fixture = Fixture::start_with_config(json!({"assemble": {"idle": "2s"}})).await;
    let edge_only_turn = fixture.start_turn("never-exported", None).await;
    let turn = generate_turn(1);
    fixture.envoy.export_spans(turn.steps()).await;
    fixture.wait_for_spans(&turn.trace_id, turn.steps()).await;
    fixture.envoy.export_spans(from_ref(turn.root())).await;
    fixture.wait_for_complete_trace(&turn).await;
    sleep_past_settle().await;
    assert_eq!(
        fixture.ingest.lock_store().push_span_counts[&turn.trace_id],
        [5, 6]
    );
    assert_eq!(
        fixture.count_pushes(&edge_only_turn.trace_id),
        0,
        "an edge span was sent alone"
    );
    fixture.envoy.wait_for_metric("traces_sent_idle", 1).await;
}

#[tokio::test]
async fn only_agent_traces_skips_probes() {
    let fixture = Fixture::start_with_config(
        json!({"ingest": {"only_agent_traces": true}, "assemble": {"idle": "5s", "retain": "5s"}}),
    )
    .await;
    let mut generator = TurnGenerator::new(1);
    let (probe_span, caller) = (
        generator.generate_span("GET /health"),
        generator.generate_span("POST /checkout"),
    );
    let turn = generator
        .generate_turn(&TurnShape::default())
        .with_parent(&caller);
    fixture
        .envoy
        .export_spans(&[&turn.spans[..], &[probe_span.clone(), caller.clone()]].concat())
        .await;
    fixture
        .envoy
        .wait_for_state(&probe_span.trace_id, "skipped")
        .await;
    assert_one_request_each(&fixture.ingest, from_ref(&turn)).await;
    assert!(
        fixture
            .wait_for_complete_trace(&turn)
            .await
            .find_span(&caller.span_id)
            .is_some()
    );
    fixture
        .envoy
        .wait_for_metric("spans_dropped_not_agent", 1)
        .await;
}
