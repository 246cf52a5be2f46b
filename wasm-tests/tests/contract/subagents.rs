//! A subagent's run is a second `invoke_agent` span in the turn, exported before the root.

use serde_json::{Value, json};
use stand_ins::turn::{Subagent, Turn, TurnGenerator, TurnShape};

use crate::support::{
    AGENT, APPROVAL_TOOL, COMPLETION_TOKENS, Caller, Fixture, PROMPT_TOKENS, SUBAGENT, Session,
    TOOL, assert_spans_match_turn, generate_unique_text, get_attribute, get_message_text,
    list_names, share_fixture,
};

/// A turn whose agent has just given the subagent a task.
struct Delegation {
    session: Session,
    turn_id: String,
    user_input: String,
    task: String,
}

async fn delegate_task(fixture: &'static Fixture) -> Delegation {
    let session = Session::open_conversation(fixture).await;
    let caller = Caller::generate_caller();
    let turn_id = session.start_turn(&caller).await;
    let task = generate_unique_text("task");
    fixture
        .model
        .take_request(&caller.text)
        .await
        .call_tool(SUBAGENT, json!({"task": task}));
    Delegation {
        session,
        turn_id,
        user_input: caller.text,
        task,
    }
}

fn generate_turn(subagent: Subagent, approval: bool) -> Turn {
    TurnGenerator::new(1).generate_turn(&TurnShape {
        step_count: 2,
        subagent: Some(subagent),
        needs_approval: approval,
        ..TurnShape::default()
    })
}

#[tokio::test]
async fn completed_subagent_exports_child_span() {
    let (fixture, _guard) = share_fixture().await;
    let Delegation {
        session,
        turn_id,
        user_input,
        task,
    } = delegate_task(fixture).await;
    fixture
        .model
        .take_request(&task)
        .await
        .call_tool(TOOL, json!({"id": 7}));
    fixture
        .model
        .take_request(&task)
        .await
        .reply_with_text("It is in transit.");
    let last_request = fixture.model.take_request(&user_input).await;
    // The subagent's span is exported while the turn still runs.
    let steps = fixture
        .collector
        .wait_for_named_span(&turn_id, &format!("invoke_agent {SUBAGENT}"))
        .await;
    let run_span = steps.last().unwrap();
    assert_eq!(
        get_attribute(run_span, "nylorun.subagent.status"),
        "completed"
    );
    assert_eq!(
        get_attribute(run_span, "nylorun.agent.path"),
        format!("{AGENT}/{SUBAGENT}")
    );
    assert_eq!(
        [
            get_message_text(run_span, "input"),
            get_message_text(run_span, "output")
        ],
        [Value::Null, json!("It is in transit.")]
    );
    last_request.reply_with_text("It left Lyon.");

    let spans = fixture.collector.wait_for_turn(&turn_id).await;
    assert_spans_match_turn(&spans, &generate_turn(Subagent::default(), false));
    let root = spans.last().unwrap();
    assert_eq!(get_message_text(root, "output"), "It left Lyon.");
    assert_eq!(
        get_attribute(root, "nylorun.turn.tokens"),
        4 * (PROMPT_TOKENS + COMPLETION_TOKENS)
    );
    assert_eq!(fixture.read_turn(&session.id, &turn_id).await, spans);
    let page = fixture.read_feed(&session.build_feed_filter()).await;
    assert_eq!(
        page["turns"].as_array().unwrap().len(),
        1,
        "a subagent's run has no row"
    );
}

#[tokio::test]
async fn failed_subagent_does_not_fail_turn() {
    let (fixture, _guard) = share_fixture().await;
    let Delegation {
        turn_id,
        user_input,
        task,
        ..
    } = delegate_task(fixture).await;
    fixture
        .model
        .take_request(&task)
        .await
        .reply_with_error("scripted refusal");
    fixture
        .model
        .take_request(&user_input)
        .await
        .reply_with_text("I could not find it.");

    let spans = fixture.collector.wait_for_turn(&turn_id).await;
    assert_spans_match_turn(
        &spans,
        &generate_turn(
            Subagent {
                step_count: 1,
                is_failed: true,
                subagent: None,
            },
            false,
        ),
    );
    let [_, _, run_span, _, root] = &spans[..] else {
        unreachable!()
    };
    assert_eq!(
        ["nylorun.subagent.status", "error.type"].map(|key| get_attribute(run_span, key)),
        ["failed", "delegation.failed"]
    );
    assert_eq!(get_attribute(root, "nylorun.turn.status"), "completed");
}

#[tokio::test]
async fn paused_subagent_leaves_two_parents_missing() {
    let (fixture, _guard) = share_fixture().await;
    let Delegation {
        session,
        turn_id,
        user_input,
        task,
    } = delegate_task(fixture).await;
    fixture
        .model
        .take_request(&task)
        .await
        .call_tool(APPROVAL_TOOL, json!({"id": 7}));
    let paused_spans = fixture
        .collector
        .wait_for_named_span(&turn_id, "turn.paused")
        .await;
    assert_eq!(list_names(&paused_spans), ["chat", "chat", "turn.paused"]);
    assert_ne!(
        paused_spans[1].parent_span_id,
        paused_spans[0].parent_span_id
    );
    assert_eq!(
        paused_spans[2].parent_span_id,
        paused_spans[0].parent_span_id
    );

    session.approve_tool_call().await;
    fixture
        .model
        .take_request(&task)
        .await
        .reply_with_text("Refunded.");
    fixture
        .model
        .take_request(&user_input)
        .await
        .reply_with_text("Done.");
    let spans = fixture.collector.wait_for_turn(&turn_id).await;
    assert_spans_match_turn(&spans, &generate_turn(Subagent::default(), true));
}

#[tokio::test]
async fn cancelled_subagent_exports_no_span() {
    let (fixture, _guard) = share_fixture().await;
    let Delegation {
        session,
        turn_id,
        task,
        ..
    } = delegate_task(fixture).await;
    fixture
        .model
        .take_request(&task)
        .await
        .call_tool(TOOL, json!({"id": 7}));
    let _unanswered = fixture.model.take_request(&task).await;
    session.cancel_turn().await;

    let spans = fixture.collector.wait_for_turn(&turn_id).await;
    let mut generated_turn = generate_turn(Subagent::default(), false);
    generated_turn.cancel_after_steps(3);
    assert_spans_match_turn(&spans, &generated_turn);
    assert_eq!(
        list_names(&spans),
        ["chat", "chat", "execute_tool", "invoke_agent"]
    );
    assert_eq!(fixture.read_turn(&session.id, &turn_id).await, spans);
}

#[tokio::test]
async fn nested_subagent_is_refused() {
    let (fixture, _guard) = share_fixture().await;
    let nested_tool =
        fixture.build_subagent_tool(SUBAGENT, &[fixture.build_subagent_tool("clerk", &[])]);
    let reply = fixture
        .build_publish_call(&format!("{AGENT}-nested"), nested_tool)
        .send_request()
        .await;
    assert!(
        reply.status == 400 && reply.to_text().contains("nested delegation"),
        "{reply:?}"
    );
}
