//! What an ingest that merges pushes, as Coach does, shows under each `ingest.write_mode`.

use serde_json::{Value, json};
use stand_ins::glassray::IngestOptions;
use stand_ins::otlp::{Span, WireFormat, build_runtime_export, to_hex, to_json};
use stand_ins::turn::{TurnGenerator, TurnShape, now_nanos};
use stand_ins::wait::wait_until;

use crate::fixture::{
    Fixture, add_customer_tag, assert_trace_is_tagged, generate_tool_span, generate_turn,
};

async fn start_coach(mut config: Value) -> Fixture {
    config["ingest"]["encoding"] = json!("json");
    let options = IngestOptions {
        emulates_coach: true,
        records_bodies: true,
        ..IngestOptions::default()
    };
    Fixture::start_with_ingest(options, |launch| {
        add_customer_tag(launch).with_config(config)
    })
    .await
}

#[tokio::test]
async fn late_app_span_is_only_root() {
    for config in [json!({}), json!({"ingest": {"write_mode": "merge"}})] {
        let fixture = start_coach(config).await;
        let mut generator = TurnGenerator::new(1);
        let mut app_span = generator.generate_span("POST /api/chat");
        for _ in 0..2 {
            let mut turn = generator.generate_turn(&TurnShape::default());
            for span in &mut turn.spans {
                span.trace_id = app_span.trace_id.clone();
            }
            turn.spans.last_mut().unwrap().parent_span_id = app_span.span_id.clone();
            app_span.start_time_unix_nano = app_span
                .start_time_unix_nano
                .min(turn.root().start_time_unix_nano);
            app_span.end_time_unix_nano = now_nanos().max(turn.root().end_time_unix_nano);
            fixture.envoy.export_spans(&turn.spans).await;
            fixture
                .wait_for_spans(&app_span.trace_id, &turn.spans)
                .await;
        }
        fixture.export_caller_span(&app_span).await;
        let trace = fixture
            .wait_for_spans(&app_span.trace_id, std::slice::from_ref(&app_span))
            .await;
        let roots: Vec<_> = trace
            .iter_all_spans()
            .filter(|span| span.parent_span_id.is_empty())
            .map(|span| &span.name)
            .collect();
        assert_eq!((roots, trace.count_agent_runs()), (vec![&app_span.name], 2));
    }
}

#[tokio::test]
async fn late_spans_join_a_released_trace() {
    let fixture =
        start_coach(json!({"ingest": {"write_mode": "merge"}, "assemble": {"retain": "1s"}})).await;
    let turn = fixture.start_turn("session", None).await;
    fixture.envoy.export_spans(&turn.spans).await;
    let root = fixture
        .wait_for_complete_trace(&turn)
        .await
        .root()
        .unwrap()
        .clone();
    let parentless_span = Span {
        trace_id: turn.trace_id.clone(),
        ..TurnGenerator::new(7).generate_span("report")
    };
    for (late_span, parent) in [
        (generate_tool_span(&turn), &turn.spans[1]),
        (parentless_span, &root),
    ] {
        fixture
            .envoy
            .wait_for_state(&turn.trace_id, "released")
            .await;
        fixture.export_caller_span(&late_span).await;
        let trace = fixture
            .wait_for_spans(&turn.trace_id, std::slice::from_ref(&late_span))
            .await;
        assert_eq!(
            (
                trace.root(),
                &trace.find_span(&late_span.span_id).unwrap().parent_span_id
            ),
            (Some(&root), &parent.span_id)
        );
        assert_trace_is_tagged(&trace);
    }
    assert_eq!(
        fixture
            .ingest
            .lock_store()
            .traces
            .keys()
            .map(|id| to_hex(id))
            .collect::<Vec<_>>(),
        [to_hex(&turn.trace_id)]
    );
}

#[tokio::test]
async fn span_type_reaches_a_json_ingest() {
    let fixture = start_coach(json!({})).await;
    let export = build_runtime_export(&generate_turn(1).spans);
    let mut body: Value = serde_json::from_str(&to_json(&export)).unwrap();
    body["resourceSpans"][0]["scopeSpans"][0]["spans"][0]["type"] =
        json!("gen_ai.client.inference");
    assert_eq!(
        fixture
            .envoy
            .build_export_call(WireFormat::Json, &export)
            .with_body(body.to_string())
            .send_request()
            .await
            .status,
        200
    );
    wait_until("the push", async || {
        !fixture.ingest.lock_store().traces.is_empty()
    })
    .await;
    assert!(
        String::from_utf8_lossy(&fixture.ingest.lock_store().received_bytes)
            .contains(r#""type":"gen_ai.client.inference""#)
    );
}
