//! Messages to a busy session: they steer the running turn, or queue and become the next one.

use serde_json::json;
use stand_ins::otlp::{Id, Span};

use crate::support::{
    Caller, Session, TOOL, get_message_text, get_turn_id, list_names, share_fixture,
};

fn list_trace_ids(spans: &[Span]) -> Vec<&Id> {
    spans.iter().map(|span| &span.trace_id).collect()
}

fn list_span_ids(spans: &[Span]) -> Vec<&Id> {
    spans.iter().map(|span| &span.span_id).collect()
}

#[tokio::test]
async fn steering_changes_trace_at_next_model_call() {
    let (fixture, _guard) = share_fixture().await;
    let session = Session::open_conversation(fixture).await;
    let [first_caller, steering_caller] = [Caller::generate_caller(), Caller::generate_caller()];
    let turn_id = session.start_turn(&first_caller).await;
    let request = fixture.model.take_request(&first_caller.text).await;
    session.send_message(&steering_caller, Some("steer")).await;
    request.call_tool(TOOL, json!({"id": 7}));
    fixture
        .model
        .take_request(&steering_caller.text)
        .await
        .call_tool(TOOL, json!({"id": 8}));
    fixture
        .model
        .take_request(&steering_caller.text)
        .await
        .reply_with_text("Done.");

    let spans = fixture.collector.wait_for_turn(&turn_id).await;
    assert_eq!(
        list_trace_ids(&spans),
        [
            &[&first_caller.trace_id; 2][..],
            &[&steering_caller.trace_id; 4]
        ]
        .concat()
    );
    let root = &spans[5];
    assert_eq!(spans[0].parent_span_id, root.span_id);
    assert_eq!(get_message_text(root, "input"), steering_caller.text);
    fixture
        .collector
        .assert_spans_are_linked(&root.parent_span_id, &steering_caller.span_id)
        .await;
    assert_eq!(
        fixture.tools.list_parent_ids(&first_caller.trace_id).len(),
        2,
        "tools get the first message's trace"
    );

    let logged_spans = fixture.read_turn(&session.id, &turn_id).await;
    assert_eq!(list_span_ids(&logged_spans), list_span_ids(&spans));
    assert_eq!(list_trace_ids(&logged_spans), [&first_caller.trace_id; 6]);
    assert_eq!(
        get_message_text(&logged_spans[5], "input"),
        first_caller.text
    );
    fixture
        .collector
        .assert_spans_are_linked(&logged_spans[5].parent_span_id, &first_caller.span_id)
        .await;
}

#[tokio::test]
async fn late_steering_starts_another_turn() {
    let (fixture, _guard) = share_fixture().await;
    let session = Session::open_conversation(fixture).await;
    let [first_caller, steering_caller] = [Caller::generate_caller(), Caller::generate_caller()];
    let turn_id = session.start_turn(&first_caller).await;
    let request = fixture.model.take_request(&first_caller.text).await;
    session.send_message(&steering_caller, Some("steer")).await;
    request.reply_with_text("Done.");
    fixture
        .model
        .take_request(&steering_caller.text)
        .await
        .reply_with_text("Noted.");

    assert_eq!(
        list_trace_ids(&fixture.collector.wait_for_turn(&turn_id).await),
        [&first_caller.trace_id; 2]
    );
    let next_turn_spans = fixture
        .collector
        .wait_for_turn_with_input(&steering_caller.text)
        .await;
    assert_eq!(
        list_trace_ids(&next_turn_spans),
        [&steering_caller.trace_id; 2]
    );
}

#[tokio::test]
async fn queued_messages_become_one_turn() {
    let (fixture, _guard) = share_fixture().await;
    let session = Session::open_conversation(fixture).await;
    let [first_caller, second_caller, third_caller] = [
        Caller::generate_caller(),
        Caller::generate_caller(),
        Caller::generate_caller(),
    ];
    let turn_id = session.start_turn(&first_caller).await;
    let request = fixture.model.take_request(&first_caller.text).await;
    for caller in [&second_caller, &third_caller] {
        assert_eq!(session.send_message(caller, None).await["status"], "queued");
    }
    let rejected_command =
        session.build_command(json!({"type": "message", "content": "Now?", "delivery": "reject"}));
    assert_eq!(rejected_command.send_request().await.status, 409);
    request.reply_with_text("Done.");
    let request = fixture.model.take_request(&third_caller.text).await;
    assert!(request.has_user_message(&second_caller.text));
    request.call_tool(TOOL, json!({"id": 7}));
    fixture
        .model
        .take_request(&third_caller.text)
        .await
        .reply_with_text("Both done.");

    assert_eq!(
        list_trace_ids(&fixture.collector.wait_for_turn(&turn_id).await),
        [&first_caller.trace_id; 2]
    );
    let spans = fixture
        .collector
        .wait_for_turn_with_input(&third_caller.text)
        .await;
    assert_eq!(
        list_names(&spans),
        ["chat", "execute_tool", "chat", "invoke_agent"]
    );
    assert_eq!(list_trace_ids(&spans), [&third_caller.trace_id; 4]);
    assert_eq!(
        fixture.tools.list_parent_ids(&second_caller.trace_id).len(),
        1,
        "tools get the first queued message's trace"
    );

    let logged_spans = fixture
        .read_turn(&session.id, &get_turn_id(&spans[0]))
        .await;
    assert_eq!(list_span_ids(&logged_spans), list_span_ids(&spans));
    assert_eq!(list_trace_ids(&logged_spans), [&second_caller.trace_id; 4]);
    assert_eq!(
        get_message_text(&logged_spans[3], "input"),
        second_caller.text
    );
}
