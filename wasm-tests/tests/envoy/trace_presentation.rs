//! How Glassray displays a turn that has an instrumented caller or does not complete normally.

use serde_json::{Value, json};
use stand_ins::glassray::StoredTrace;
use stand_ins::otlp::{Span, build_attributes};
use stand_ins::runtime::{self, TurnScript};
use stand_ins::turn::{
    AGENT, ContentFormat, FAILURE_MESSAGE, FAILURE_TYPE, Turn, TurnGenerator, TurnShape,
};

use crate::fixture::Fixture;
use crate::shaping::{assert_turn_is_shaped, extend_span_duration};

#[tokio::test]
async fn load_balanced_caller_tags_reach_root() {
    let fixture = Fixture::start_with_defaults().await.with_runtime_export();
    let mut generator = TurnGenerator::new(1);
    for (session, is_root) in [("short", false), ("long", true)] {
        let attributes = build_attributes(
            json!({"user.id": "u-17", "glassray.customer": "acme", "url.path": "/chat"}),
        );
        let caller = Span {
            parent_span_id: generator.generate_id(8),
            attributes,
            ..generator.generate_span("POST /api/chat")
        };
        let caller = if is_root {
            extend_span_duration(caller)
        } else {
            caller
        };
        let turn = fixture.start_turn(session, Some(&caller)).await;
        fixture.export_caller_span(&caller).await;
        let trace = fixture
            .wait_for_spans(
                &turn.trace_id,
                &[&turn.spans[..], std::slice::from_ref(&caller)].concat(),
            )
            .await;
        assert_turn_is_shaped(&trace, if is_root { &caller } else { turn.root() }, &turn);
        assert_eq!(
            [trace.get_tag("user.id"), trace.get_tag("glassray.customer")],
            ["u-17", "acme"]
        );
        assert_eq!(trace.get_tag("url.path").is_null(), !is_root);
    }
}

/// Starts a turn that pauses after its first model call, and waits until its spans so far are
/// delivered.
pub async fn start_paused_turn(fixture: &Fixture, session: &str) -> (Turn, StoredTrace) {
    fixture.runtime.set_script(
        session,
        TurnScript {
            shape: TurnShape {
                needs_approval: true,
                ..TurnShape::default()
            },
            ..TurnScript::default()
        },
    );
    let turn = fixture.start_turn(session, None).await;
    let trace = fixture
        .wait_for_spans(&turn.trace_id, &turn.spans[..2])
        .await;
    (turn, trace)
}

#[tokio::test]
async fn paused_turn_has_provisional_root() {
    let fixture = Fixture::start_with_config(json!({"assemble": {"idle": "2s"}}))
        .await
        .with_runtime_export();
    let (turn, paused_trace) = start_paused_turn(&fixture, "s").await;
    let root = paused_trace.root().unwrap();
    assert_eq!(
        (&root.span_id, &*root.name),
        (&turn.root().span_id, "invoke_agent")
    );
    assert_eq!(
        [
            paused_trace.get_agent_name(),
            paused_trace.get_tag("nylorun.turn.status")
        ],
        ["nylorun-runtime", "paused"]
    );
    assert!(
        root.attributes
            .iter()
            .all(|pair| !pair.key.contains("usage"))
    );

    runtime::build_command_call(
        fixture.envoy.ports.public_port,
        "s",
        &json!({"type": "approve"}),
    )
    .send_request()
    .await;
    let finished_trace = fixture.wait_for_complete_trace(&turn).await;
    assert_eq!(
        [
            finished_trace.get_agent_name(),
            finished_trace.get_tag("nylorun.turn.status")
        ],
        [AGENT, "completed"]
    );
    assert_eq!(finished_trace.synthetic_spans, []);
}

#[tokio::test]
async fn root_reports_failure_or_cancellation() {
    let fixture = Fixture::start_with_defaults().await;
    let mut generator = TurnGenerator::new(1);
    let mut cases = Vec::new();
    for has_caller in [false, true] {
        for (content, status, message) in [
            (ContentFormat::Off, "failed", FAILURE_TYPE),
            (ContentFormat::Structured, "failed", FAILURE_MESSAGE),
            (ContentFormat::Off, "cancelled", "the turn was cancelled"),
        ] {
            let mut turn = generator.generate_turn(&TurnShape {
                content,
                is_failed: status == "failed",
                ..TurnShape::default()
            });
            if status == "cancelled" {
                turn.cancel_after_steps(2);
            }
            let mut root = turn.root().clone();
            if has_caller {
                root = extend_span_duration(generator.generate_span("POST /api/chat"));
                turn = turn.with_parent(&root);
            }
            let spans = [&turn.spans[..], std::slice::from_ref(&root)].concat();
            fixture.envoy.export_spans(&spans).await;
            cases.push((root, spans, [status, message]));
        }
    }
    for (root, spans, expected) in cases {
        let trace = fixture.wait_for_spans(&root.trace_id, &spans).await;
        let stored_root = trace.root().unwrap();
        assert_eq!(
            (
                &stored_root.span_id,
                stored_root.status.as_ref().unwrap().code
            ),
            (&root.span_id, 2)
        );
        assert_eq!(
            [
                trace.get_tag("nylorun.turn.status"),
                trace.get_tag("error.message")
            ],
            expected.map(Value::from)
        );
    }
}
