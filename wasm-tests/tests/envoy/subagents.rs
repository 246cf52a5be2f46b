//! Turns that run subagents.

use std::slice::from_ref;

use serde_json::{Value, json};
use stand_ins::glassray::StoredTrace;
use stand_ins::otlp::{Span, get_scalar};
use stand_ins::runtime::TurnScript;
use stand_ins::turn::{
    AGENT, ANSWER, FAILURE_MESSAGE, PAUSED_MARKER, RuntimeVersion, SUBAGENT_ANSWER, Subagent, Turn,
    TurnGenerator, TurnShape,
};
use stand_ins::wait::wait_until;

use crate::fixture::{Fixture, collect_spans};
use crate::shaping::assert_single_tree;

fn build_shape(subagent: Subagent) -> TurnShape {
    TurnShape {
        subagent: Some(subagent),
        ..TurnShape::default()
    }
}

fn build_nested_subagent() -> Subagent {
    Subagent {
        subagent: Some(Box::default()),
        ..Subagent::default()
    }
}

fn is_subagent_run(span: &Span) -> bool {
    !get_scalar(&span.attributes, "nylorun.subagent.status").is_null()
}

/// The turn's spans up to and including the first that matches.
fn take_spans_until(turn: &Turn, is_last: impl Fn(&Span) -> bool) -> Vec<Span> {
    turn.spans[..=turn.spans.iter().position(is_last).unwrap()].to_vec()
}

/// Requires one completed turn under its own root, with its own question and answer.
fn assert_trace_is_completed(trace: &StoredTrace, turn: &Turn) {
    assert_single_tree(trace, turn.root(), &[turn]);
    let root = trace.root().unwrap();
    assert_eq!(root.name, format!("invoke_agent {AGENT}"));
    assert_eq!(
        StoredTrace::get_displayed_io(root),
        [json!(TurnShape::default().user_input), json!(ANSWER)]
    );
    assert_eq!(
        [
            trace.get_tag("nylorun.turn.status"),
            trace.get_tag("error.message")
        ],
        [json!("completed"), Value::Null]
    );
    assert_eq!(root.status.as_ref().unwrap().code, 1);
    let agent_runs = trace
        .iter_all_spans()
        .filter(|span| span.name.starts_with("invoke_agent"));
    assert_eq!(
        agent_runs.count(),
        1 + turn
            .spans
            .iter()
            .filter(|span| is_subagent_run(span))
            .count()
    );
}

#[tokio::test]
async fn subagent_is_child_of_turn() {
    let fixture = Fixture::start_with_defaults().await.with_runtime_export();
    fixture.runtime.set_script(
        "s",
        TurnScript {
            shape: build_shape(Subagent::default()),
            ..TurnScript::default()
        },
    );
    let mut turns = vec![fixture.start_turn("s", None).await];

    let mut generator = TurnGenerator::new(1);
    turns.push(generator.generate_turn(&build_shape(Subagent::default())));
    turns.push(generator.generate_turn(&build_shape(build_nested_subagent())));
    // An older Runtime's root has `gen_ai.agent.id`, as a subagent's spans do.
    turns.push(generator.generate_turn(&TurnShape {
        version: RuntimeVersion::Protocol18,
        ..build_shape(Subagent::default())
    }));
    // 0.88 makes every subagent's span a child of the root, whatever started it.
    let mut flattened_turn = generator.generate_turn(&build_shape(build_nested_subagent()));
    let root_id = flattened_turn.root().span_id.clone();
    for span in flattened_turn
        .spans
        .iter_mut()
        .filter(|span| is_subagent_run(span))
    {
        span.parent_span_id = root_id.clone();
    }
    turns.push(flattened_turn);
    fixture
        .envoy
        .export_spans(&generator.interleave_spans(&turns[1..]))
        .await;

    for turn in &turns {
        let trace = fixture.wait_for_complete_trace(turn).await;
        assert_trace_is_completed(&trace, turn);
        assert_eq!(
            (
                &trace.synthetic_spans[..],
                fixture.count_pushes(&turn.trace_id)
            ),
            (&[][..], 1)
        );
        for run_span in trace.spans.iter().filter(|span| is_subagent_run(span)) {
            assert_eq!(StoredTrace::get_displayed_io(run_span)[1], SUBAGENT_ANSWER);
        }
    }
}

#[tokio::test]
async fn failed_subagent_does_not_fail_turn() {
    let fixture = Fixture::start_with_defaults().await;
    let failing_subagent = Subagent {
        is_failed: true,
        ..Subagent::default()
    };
    let nested_failing_subagent = Subagent {
        subagent: Some(Box::new(failing_subagent.clone())),
        ..Subagent::default()
    };
    let mut generator = TurnGenerator::new(1);
    let turns = [failing_subagent, nested_failing_subagent]
        .map(|subagent| generator.generate_turn(&build_shape(subagent)));
    fixture.envoy.export_spans(&collect_spans(&turns)).await;
    for turn in &turns {
        let trace = fixture.wait_for_complete_trace(turn).await;
        assert_trace_is_completed(&trace, turn);
        let failed_run = trace
            .find_span(
                &take_spans_until(turn, is_subagent_run)
                    .pop()
                    .unwrap()
                    .span_id,
            )
            .unwrap();
        let status = failed_run.status.as_ref().unwrap();
        assert_eq!((status.code, &*status.message), (2, FAILURE_MESSAGE));
        assert_eq!(
            get_scalar(&failed_run.attributes, "error.type"),
            "delegation.failed"
        );
    }
}

/// A turn of which only a prefix has been exported.
struct OpenTurn {
    description: &'static str,
    turn: Turn,
    prefix: Vec<Span>,
    expected_status: &'static str,
}

/// Generate turns only after this: one that began before the process did gets a continuation id.
async fn start_with_short_idle() -> Fixture {
    Fixture::start_with_config(json!({"assemble": {"idle": "2s"}})).await
}

/// Requires each prefix to be pushed only at `assemble.idle`, under a provisional root, which the
/// real root replaces.
async fn assert_open_until_root(fixture: &Fixture, cases: &[OpenTurn]) {
    for case in cases {
        fixture.envoy.export_spans(&case.prefix).await;
    }
    for OpenTurn {
        description,
        turn,
        prefix,
        expected_status,
    } in cases
    {
        let trace = fixture.wait_for_spans(&turn.trace_id, prefix).await;
        let root = trace.root().unwrap();
        assert_eq!(
            root.span_id,
            turn.root().span_id,
            "{description}: the root is {}",
            root.name
        );
        assert_eq!(
            trace.get_tag("nylorun.turn.status"),
            *expected_status,
            "{description}"
        );
        assert_ne!(
            StoredTrace::get_displayed_io(root)[1],
            SUBAGENT_ANSWER,
            "{description}"
        );
    }
    fixture
        .envoy
        .wait_for_metric("traces_sent_idle", cases.len())
        .await;

    for case in cases {
        fixture
            .envoy
            .export_spans(&case.turn.spans[case.prefix.len()..])
            .await;
    }
    for case in cases {
        assert_trace_is_completed(
            &fixture.wait_for_complete_trace(&case.turn).await,
            &case.turn,
        );
    }
}

#[tokio::test]
async fn turn_stays_open_after_or_during_subagent() {
    let fixture = start_with_short_idle().await;
    type IsLast = fn(&Span) -> bool;
    let is_tool_call: IsLast = |span| span.name.starts_with("execute_tool");
    let is_pause: IsLast = |span| span.name == PAUSED_MARKER;
    let subagent_without_tools = Subagent {
        step_count: 1,
        ..Subagent::default()
    };
    let cases = [
        (
            "the subagent ended",
            Subagent::default(),
            is_subagent_run as IsLast,
            "running",
        ),
        (
            "the subagent failed",
            Subagent {
                is_failed: true,
                ..Subagent::default()
            },
            is_subagent_run,
            "running",
        ),
        (
            "the subagent runs",
            Subagent::default(),
            is_tool_call,
            "running",
        ),
        (
            "a nested subagent runs",
            build_nested_subagent(),
            is_tool_call,
            "running",
        ),
        (
            "a nested subagent ended",
            build_nested_subagent(),
            is_subagent_run,
            "running",
        ),
        (
            "paused after the subagent",
            subagent_without_tools,
            is_pause,
            "paused",
        ),
        (
            "paused in the subagent",
            Subagent::default(),
            is_pause,
            "paused",
        ),
        (
            "paused in a nested subagent",
            build_nested_subagent(),
            is_pause,
            "paused",
        ),
    ];
    let mut generator = TurnGenerator::new(1);
    let cases = cases.map(|(description, subagent, is_last, expected_status)| {
        let turn = generator.generate_turn(&TurnShape {
            needs_approval: expected_status == "paused",
            ..build_shape(subagent)
        });
        OpenTurn {
            description,
            prefix: take_spans_until(&turn, is_last),
            turn,
            expected_status,
        }
    });
    assert_open_until_root(&fixture, &cases).await;
}

#[tokio::test]
async fn answered_turn_is_running_for_all_markers() {
    let fixture = start_with_short_idle().await;
    let mut generator = TurnGenerator::new(1);
    let cases = ["interaction.answered", "command.approve", "command.respond"].map(|marker_name| {
        let mut turn = generator.generate_turn(&TurnShape {
            needs_approval: true,
            ..TurnShape::default()
        });
        turn.spans[2].name = marker_name.into();
        OpenTurn {
            description: marker_name,
            prefix: turn.spans[..3].to_vec(),
            turn,
            expected_status: "running",
        }
    });
    assert_open_until_root(&fixture, &cases).await;
}

#[tokio::test]
async fn turn_cancelled_during_subagent_is_complete() {
    let fixture = Fixture::start_with_defaults().await;
    // The subagent's calls have a parent that is never exported.
    let mut turn = TurnGenerator::new(1).generate_turn(&build_shape(Subagent::default()));
    turn.cancel_after_steps(3);
    fixture.envoy.export_spans(&turn.spans).await;
    let trace = fixture.wait_for_complete_trace(&turn).await;
    assert_eq!(trace.root().unwrap().span_id, turn.root().span_id);
    assert_eq!(
        [
            trace.get_tag("nylorun.turn.status"),
            trace.get_tag("wholetrace.partial")
        ],
        [json!("cancelled"), Value::Null]
    );
}

#[tokio::test]
async fn dropped_root_is_recovered_after_subagent() {
    let fixture =
        Fixture::start_with_launch(|launch| launch.with_journal().with_backfill(true)).await;
    wait_until("the feed to be followed", async || {
        fixture.envoy.get_status().await["feed"]["health"] == "following"
    })
    .await;
    let turn = TurnGenerator::new(1).generate_turn(&build_shape(Subagent::default()));
    fixture
        .envoy
        .export_spans(&take_spans_until(&turn, is_subagent_run))
        .await;
    fixture.runtime.record_in_feed(from_ref(&turn));
    assert_trace_is_completed(&fixture.wait_for_complete_trace(&turn).await, &turn);
    wait_until("a recovered turn", async || {
        fixture.envoy.get_status().await["feed"]["turns"]["recovered"] == 1
    })
    .await;
}
