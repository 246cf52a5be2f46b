//! Spans from other producers: duplicated, with a shared id, or with an unexported parent.

use std::slice::from_ref;

use stand_ins::glassray::StoredTrace;
use stand_ins::otlp::{Span, Status};
use stand_ins::turn::TurnGenerator;

use crate::backfill::{generate_long_turn, start_fixture_after_turns};
use crate::fixture::Fixture;

const SPAN_KIND_SERVER: i32 = 2;
const SPAN_KIND_CLIENT: i32 = 3;
const SPAN_KIND_CONSUMER: i32 = 5;

/// Exports `spans` one at a time and then `top_span`, which completes the trace.
async fn export_spans_in_order(
    fixture: &Fixture,
    spans: [&Span; 2],
    top_span: &Span,
) -> StoredTrace {
    for span in spans.into_iter().chain([top_span]) {
        fixture.export_caller_span(span).await;
    }
    fixture
        .wait_for_spans(&top_span.trace_id, from_ref(top_span))
        .await
}

#[tokio::test]
async fn duplicate_with_latest_end_time_wins() {
    let (fixture, mut generator) = (Fixture::start_with_defaults().await, TurnGenerator::new(1));
    for (order, expected_index) in [([0, 1], 1), ([1, 0], 1), ([1, 2], 1)] {
        let top_span = generator.generate_span("GET /basket");
        let span = generator.generate_child_span(&top_span, "load basket");
        let copies = [
            Span {
                end_time_unix_nano: 0,
                status: None,
                ..span.clone()
            },
            Span {
                status: Some(Status {
                    code: 2,
                    message: "boom".into(),
                }),
                ..span.clone()
            },
            span,
        ];
        let trace =
            export_spans_in_order(&fixture, order.map(|index| &copies[index]), &top_span).await;
        assert_eq!(
            trace.find_span(&copies[0].span_id),
            Some(&copies[expected_index]),
            "copies in the order {order:?}"
        );
    }
}

#[tokio::test]
async fn backfilled_duplicate_wins_tie() {
    let turn = generate_long_turn(1);
    let fixture = start_fixture_after_turns(from_ref(&turn), true).await;
    let mut exported_spans = turn.spans[3..].to_vec();
    // A Runtime that has restarted exports its tool calls again without their arguments.
    exported_spans[0]
        .attributes
        .retain(|pair| pair.key != "gen_ai.tool.call.arguments");
    fixture.envoy.export_spans(&exported_spans).await;
    let trace = fixture.wait_for_complete_trace(&turn).await;
    let stored_span = trace.find_span(&exported_spans[0].span_id).unwrap();
    assert!(
        stored_span
            .attributes
            .iter()
            .any(|pair| pair.key == "input.value"),
        "{stored_span:?}"
    );
}

#[tokio::test]
async fn shared_id_client_and_server_are_kept() {
    let (fixture, mut generator) = (Fixture::start_with_defaults().await, TurnGenerator::new(1));
    for order in [[0, 1], [1, 0]] {
        let top_span = generator.generate_span("GET /basket");
        let client = Span {
            kind: SPAN_KIND_CLIENT,
            ..generator.generate_child_span(&top_span, "call stock")
        };
        let shared_id_spans = [
            client.clone(),
            Span {
                kind: SPAN_KIND_SERVER,
                name: "serve stock".into(),
                ..client.clone()
            },
        ];
        let trace = export_spans_in_order(
            &fixture,
            order.map(|index| &shared_id_spans[index]),
            &top_span,
        )
        .await;
        assert_eq!(
            (
                trace.find_span(&client.span_id),
                trace.collect_span_ids().len()
            ),
            (Some(&client), 3),
            "order {order:?}"
        );
        let server = trace
            .spans
            .iter()
            .find(|span| span.name == "serve stock")
            .unwrap();
        assert_eq!(server.parent_span_id, client.span_id);
    }
}

#[tokio::test]
async fn orphan_server_span_is_top_span() {
    let (fixture, mut generator) = (Fixture::start_with_defaults().await, TurnGenerator::new(1));
    for kinds in [
        &[SPAN_KIND_SERVER][..],
        &[SPAN_KIND_CONSUMER],
        &[SPAN_KIND_SERVER, SPAN_KIND_SERVER, SPAN_KIND_CONSUMER],
    ] {
        let load_balancer_span = generator.generate_span("never exported");
        let mut spans: Vec<_> = kinds
            .iter()
            .map(|&kind| Span {
                kind,
                ..generator.generate_child_span(&load_balancer_span, "top")
            })
            .collect();
        spans.push(generator.generate_child_span(&spans[0], "SELECT basket"));
        fixture.envoy.export_spans(&spans).await;
        let trace = fixture
            .wait_for_spans(&load_balancer_span.trace_id, &spans)
            .await;
        assert_eq!(
            trace
                .spans
                .iter()
                .filter(|span| span.parent_span_id.is_empty())
                .count(),
            1,
            "{kinds:?}"
        );
    }
}
