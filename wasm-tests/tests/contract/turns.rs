//! The spans of a plain, a failed, a cancelled and a paused turn, as exported and as read back.

use serde_json::{Value, json};
use stand_ins::turn::{TurnGenerator, TurnShape};

use crate::support::{
    AGENT, APPROVAL_TOOL, CACHED_TOKENS, COMPLETION_TOKENS, Caller, MODEL, PROMPT_TOKENS, Session,
    TOOL, TOOL_RESULT, assert_spans_match_turn, get_attribute, get_message_text, get_status_code,
    list_names, send_successful_call, share_fixture,
};

#[tokio::test]
async fn completed_turn_exports_expected_spans() {
    let (fixture, _guard) = share_fixture().await;
    let session = Session::open_conversation(fixture).await;
    let caller = Caller::generate_caller();
    let turn_id = session.start_turn(&caller).await;
    fixture
        .model
        .take_request(&caller.text)
        .await
        .call_tool(TOOL, json!({"id": 7}));
    let last_request = fixture.model.take_request(&caller.text).await;
    assert_eq!(
        list_names(&fixture.read_turn(&session.id, &turn_id).await),
        ["chat", "execute_tool"],
        "the root was exported before the turn ended"
    );
    last_request.reply_with_text("It left Lyon.");

    let spans = fixture.collector.wait_for_turn(&turn_id).await;
    assert_spans_match_turn(
        &spans,
        &TurnGenerator::new(1).generate_turn(&TurnShape {
            step_count: 2,
            ..TurnShape::default()
        }),
    );
    for span in &spans {
        assert_eq!(span.trace_id, caller.trace_id);
        assert_eq!(get_attribute(span, "gen_ai.conversation.id"), session.id);
    }
    let [chat, tool, _, root] = &spans[..] else {
        unreachable!()
    };
    fixture
        .collector
        .assert_spans_are_linked(&root.parent_span_id, &caller.span_id)
        .await;
    assert_eq!(
        [&root.name, &chat.name],
        [&format!("invoke_agent {AGENT}"), &format!("chat {MODEL}")]
    );
    assert_eq!(
        [
            get_message_text(root, "input"),
            get_message_text(root, "output")
        ],
        [&*caller.text, "It left Lyon."]
    );
    assert_eq!(get_attribute(root, "nylorun.turn.status"), "completed");
    assert_eq!(
        get_attribute(root, "nylorun.turn.tokens"),
        2 * (PROMPT_TOKENS + COMPLETION_TOKENS)
    );

    let usage = ["input_tokens", "cache_read.input_tokens", "output_tokens"]
        .map(|name| get_attribute(chat, &format!("gen_ai.usage.{name}")));
    assert_eq!(
        usage,
        [
            PROMPT_TOKENS - CACHED_TOKENS,
            CACHED_TOKENS,
            COMPLETION_TOKENS
        ]
    );
    assert_eq!(
        get_attribute(chat, "nylorun.usage.cost_usd"),
        Value::Null,
        "a custom model has no price"
    );

    assert_eq!(
        get_attribute(tool, "gen_ai.tool.call.arguments"),
        json!({"id": 7})
    );
    assert_eq!(get_attribute(tool, "gen_ai.tool.call.result"), TOOL_RESULT);
    let [tool_parent_id] = &fixture.tools.list_parent_ids(&caller.trace_id)[..] else {
        panic!("expected exactly one tool call")
    };
    fixture
        .collector
        .assert_spans_are_linked(tool_parent_id, &tool.span_id)
        .await;

    assert_eq!(fixture.read_turn(&session.id, &turn_id).await, spans);
}

#[tokio::test]
async fn unsampled_traceparent_does_not_stop_export() {
    let (fixture, _guard) = share_fixture().await;
    let session = Session::open_conversation(fixture).await;
    let caller = Caller::generate_caller();
    let unsampled_traceparent = format!(
        "00-{}-{}-00",
        const_hex::encode(&caller.trace_id),
        const_hex::encode(&caller.span_id)
    );
    let command = session.build_command(json!({"type": "message", "content": caller.text}));
    send_successful_call(command.with_header("traceparent", unsampled_traceparent)).await;
    fixture
        .model
        .take_request(&caller.text)
        .await
        .reply_with_text("Done.");
    let spans = fixture
        .collector
        .wait_for_turn_with_input(&caller.text)
        .await;
    assert_eq!(spans[1].trace_id, caller.trace_id);
}

#[tokio::test]
async fn failed_turn_exports_error_status() {
    let (fixture, _guard) = share_fixture().await;
    let session = Session::open_conversation(fixture).await;
    let caller = Caller::generate_caller();
    let turn_id = session.start_turn(&caller).await;
    fixture
        .model
        .take_request(&caller.text)
        .await
        .reply_with_error("scripted refusal");

    let spans = fixture.collector.wait_for_turn(&turn_id).await;
    let [chat, root] = &spans[..] else {
        panic!("expected a model call and the root, got {spans:#?}")
    };
    assert_eq!((&*chat.name, get_status_code(chat)), ("chat", 2));
    assert_eq!(
        get_attribute(chat, "gen_ai.usage.input_tokens"),
        Value::Null
    );
    assert_eq!(
        (
            get_attribute(root, "nylorun.turn.status"),
            get_status_code(root)
        ),
        (json!("failed"), 2)
    );
    assert_eq!(get_attribute(root, "error.type"), "model.invalid_request");
    assert!(
        root.status
            .as_ref()
            .unwrap()
            .message
            .contains("scripted refusal")
    );
    assert_eq!(get_message_text(root, "output"), Value::Null);
    session.wait_for_feed_status(&turn_id, "failed").await;
    assert_eq!(fixture.read_turn(&session.id, &turn_id).await, spans);
}

#[tokio::test]
async fn cancelled_turn_exports_unset_status() {
    let (fixture, _guard) = share_fixture().await;
    let session = Session::open_conversation(fixture).await;
    let caller = Caller::generate_caller();
    let turn_id = session.start_turn(&caller).await;
    fixture
        .model
        .take_request(&caller.text)
        .await
        .call_tool(TOOL, json!({"id": 7}));
    let _unanswered = fixture.model.take_request(&caller.text).await;
    session.cancel_turn().await;

    let spans = fixture.collector.wait_for_turn(&turn_id).await;
    let mut generated_turn = TurnGenerator::new(1).generate_turn(&TurnShape::default());
    generated_turn.cancel_after_steps(2);
    assert_spans_match_turn(&spans, &generated_turn);
    let root = &spans[2];
    assert_eq!(
        (
            get_attribute(root, "nylorun.turn.status"),
            get_status_code(root)
        ),
        (json!("cancelled"), 0)
    );
    assert_eq!(get_message_text(root, "output"), Value::Null);
    assert!(session.wait_for_feed_status(&turn_id, "cancelled").await["endedAt"].is_string());
    assert_eq!(fixture.read_turn(&session.id, &turn_id).await, spans);
}

#[tokio::test]
async fn paused_turn_exports_markers() {
    let (fixture, _guard) = share_fixture().await;
    let session = Session::open_conversation(fixture).await;
    let caller = Caller::generate_caller();
    let turn_id = session.start_turn(&caller).await;
    fixture
        .model
        .take_request(&caller.text)
        .await
        .call_tool(APPROVAL_TOOL, json!({"id": 7}));
    let paused_spans = fixture
        .collector
        .wait_for_named_span(&turn_id, "turn.paused")
        .await;
    assert_eq!(list_names(&paused_spans), ["chat", "turn.paused"]);
    assert_eq!(fixture.read_turn(&session.id, &turn_id).await, paused_spans);

    session.approve_tool_call().await;
    fixture
        .model
        .take_request(&caller.text)
        .await
        .reply_with_text("Refunded.");
    let spans = fixture.collector.wait_for_turn(&turn_id).await;
    assert_spans_match_turn(
        &spans,
        &TurnGenerator::new(1).generate_turn(&TurnShape {
            step_count: 2,
            needs_approval: true,
            ..TurnShape::default()
        }),
    );
    assert!(
        spans.iter().all(|span| span.trace_id == caller.trace_id),
        "the approval's trace is not used"
    );
    let [_, pause, answer, tool, _, root] = &spans[..] else {
        unreachable!()
    };
    assert_eq!(answer.name, "interaction.answered");
    for marker in [pause, answer] {
        assert_eq!(marker.start_time_unix_nano, marker.end_time_unix_nano);
    }
    assert!(
        tool.start_time_unix_nano < answer.start_time_unix_nano,
        "the tool's span includes the pause"
    );
    assert!(root.start_time_unix_nano < pause.start_time_unix_nano);
    assert_eq!(get_attribute(root, "nylorun.turn.status"), "completed");
}
