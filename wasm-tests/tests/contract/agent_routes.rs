//! Turns that AG-UI, A2A and MCP start. Each request stays open while its turn runs.

use http_body_util::BodyExt;
use serde_json::{Value, json};
use stand_ins::http::{Call, Client, get_header};
use stand_ins::otlp::Span;

use crate::support::{
    AGENT, APPROVAL_TOOL, Caller, Fixture, generate_unique_text, get_attribute, get_turn_id,
    send_successful_call, share_fixture,
};

/// `protocol` is `ag-ui`, `a2a` or `mcp`.
fn build_agent_call(fixture: &Fixture, protocol: &str, caller: &Caller, body: &Value) -> Call {
    let call = fixture
        .target
        .build_call("POST", &format!("/v1/{protocol}/agents/{AGENT}"))
        .with_json(body);
    caller
        .add_traceparent(call)
        .with_header("nylorun-subject", "user-1")
        .with_header("nylorun-scopes", "sessions:own")
}

fn build_ag_ui_call(fixture: &Fixture, caller: &Caller) -> Call {
    let message =
        json!({"id": generate_unique_text("message"), "role": "user", "content": caller.text});
    let body = json!({"threadId": generate_unique_text("thread"), "runId": "run-1", "messages": [message]});
    build_agent_call(fixture, "ag-ui", caller, &body)
}

/// Sends `call`, answers its turn's model call, and returns the body of the reply.
async fn run_turn(fixture: &Fixture, caller: &Caller, call: Call) -> Value {
    let answer_model_call = async {
        fixture
            .model
            .take_request(&caller.text)
            .await
            .reply_with_text("Done.")
    };
    tokio::join!(send_successful_call(call), answer_model_call).0
}

/// Requires the caller's turn to be exported, and readable by the ids on its spans. Returns its
/// root.
async fn assert_turn_readable(fixture: &Fixture, caller: &Caller) -> Span {
    let spans = fixture
        .collector
        .wait_for_turn_with_input(&caller.text)
        .await;
    let root = spans.last().unwrap();
    let session_id = get_attribute(root, "gen_ai.conversation.id");
    assert_eq!(
        fixture
            .read_turn(session_id.as_str().unwrap(), &get_turn_id(root))
            .await,
        spans
    );
    root.clone()
}

#[tokio::test]
async fn ag_ui_streams_until_turn_ends() {
    let (fixture, _guard) = share_fixture().await;
    let caller = Caller::generate_caller();
    let (response_parts, mut events) = build_ag_ui_call(fixture, &caller)
        .open_stream(&Client::new_http1())
        .await
        .unwrap()
        .into_parts();
    assert!(
        get_header(&response_parts.headers, "content-type").starts_with("text/event-stream"),
        "{response_parts:?}"
    );
    let first_event = events.frame().await.unwrap().unwrap().into_data().unwrap();
    assert!(String::from_utf8_lossy(&first_event).contains("RUN_STARTED"));
    fixture
        .model
        .take_request(&caller.text)
        .await
        .reply_with_text("Done.");
    assert!(
        String::from_utf8_lossy(&events.collect().await.unwrap().to_bytes())
            .contains("RUN_FINISHED")
    );

    let root = assert_turn_readable(fixture, &caller).await;
    assert_eq!(root.trace_id, caller.trace_id);
    fixture
        .collector
        .assert_spans_are_linked(&root.parent_span_id, &caller.span_id)
        .await;
}

#[tokio::test]
async fn ag_ui_stream_ends_when_turn_pauses() {
    let (fixture, _guard) = share_fixture().await;
    let caller = Caller::generate_caller();
    let call = build_ag_ui_call(fixture, &caller);
    let pause_turn = async {
        fixture
            .model
            .take_request(&caller.text)
            .await
            .call_tool(APPROVAL_TOOL, json!({"id": 7}))
    };
    let (reply, ()) = tokio::join!(call.send_request(), pause_turn);
    assert!(reply.to_text().contains("RUN_FINISHED"), "{reply:?}");
    assert!(
        fixture.tools.list_parent_ids(&caller.trace_id).is_empty(),
        "the tool ran with no approval"
    );
}

#[tokio::test]
async fn a2a_answers_when_turn_ends() {
    let (fixture, _guard) = share_fixture().await;
    let caller = Caller::generate_caller();
    let message = json!({"messageId": generate_unique_text("message"), "role": "ROLE_USER", "parts": [{"text": caller.text}]});
    let body =
        json!({"jsonrpc": "2.0", "id": 1, "method": "SendMessage", "params": {"message": message}});
    let call = build_agent_call(fixture, "a2a", &caller, &body).with_header("a2a-version", "1.0");
    assert_eq!(
        run_turn(fixture, &caller, call).await["result"]["task"]["status"]["state"],
        "TASK_STATE_COMPLETED"
    );

    let root = assert_turn_readable(fixture, &caller).await;
    assert_eq!(root.trace_id, caller.trace_id);
    fixture
        .collector
        .assert_spans_are_linked(&root.parent_span_id, &caller.span_id)
        .await;
}

#[tokio::test]
async fn mcp_ignores_traceparent() {
    let (fixture, _guard) = share_fixture().await;
    let caller = Caller::generate_caller();
    let parameters = json!({"name": "run_agent", "arguments": {"message": caller.text}});
    let body = json!({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": parameters});
    let call = build_agent_call(fixture, "mcp", &caller, &body)
        .with_header("accept", "application/json, text/event-stream");
    let reply = run_turn(fixture, &caller, call).await;
    assert!(
        reply["result"]["content"][0]["text"]
            .as_str()
            .unwrap()
            .contains("completed"),
        "{reply}"
    );

    let root = assert_turn_readable(fixture, &caller).await;
    assert_ne!(root.trace_id, caller.trace_id);
    assert!(root.parent_span_id.is_empty());
}
