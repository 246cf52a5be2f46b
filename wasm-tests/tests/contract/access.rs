//! The protocol version, the keys, the `Host`, and the responses for unknown ids.

use serde_json::json;
use stand_ins::runtime::add_request_ids;

use crate::support::{AGENT, Session, generate_unique_text, send_successful_call, share_fixture};

#[tokio::test]
async fn only_protocol_23_is_accepted() {
    let (fixture, _guard) = share_fixture().await;
    let health = send_successful_call(fixture.target.build_bare_call("GET", "/health")).await;
    assert_eq!(
        [&health["protocol"]["min"], &health["protocol"]["max"]],
        [23, 23]
    );
    assert!(
        health["protocol"]["features"]
            .as_array()
            .unwrap()
            .contains(&json!("turns"))
    );

    let routes = [
        ("GET", "/v1/turns".into()),
        ("GET", "/v1/sessions/s/turns/t/trace".into()),
        ("POST", "/v1/sessions/s/commands".into()),
        ("POST", format!("/v1/ag-ui/agents/{AGENT}")),
        ("POST", format!("/v1/a2a/agents/{AGENT}")),
    ];
    for (method, path) in routes {
        let call = fixture.target.build_unversioned_call(method, &path);
        for call in [
            call.clone().with_header("nylorun-protocol", "18"),
            call.clone().with_header("nylorun-protocol", "24"),
            call,
        ] {
            let reply = call.send_request().await;
            assert_eq!(
                (reply.status, &reply.parse_json()["protocol"]),
                (426, &health["protocol"]),
                "{path}"
            );
        }
    }
}

#[tokio::test]
async fn reads_need_application_key_and_listed_host() {
    let (fixture, _guard) = share_fixture().await;
    let target = &fixture.target;
    let refusals = [
        (
            target
                .build_bare_call("GET", "/v1/turns")
                .with_header("nylorun-protocol", "23"),
            401,
        ),
        (
            target
                .build_call("GET", "/v1/turns")
                .replace_header("authorization", "Bearer mistyped"),
            401,
        ),
        (target.build_management_call("GET", "/v1/turns"), 403),
        (
            target
                .build_call("GET", "/v1/turns")
                .replace_header("host", "unlisted.example:4000"),
            421,
        ),
        (
            target
                .build_bare_call("GET", "/health")
                .replace_header("host", "unlisted.example:4000"),
            421,
        ),
    ];
    for (call, expected_status) in refusals {
        let reply = call.send_request().await;
        assert_eq!(reply.status, expected_status, "{reply:?}");
    }
}

#[tokio::test]
async fn unknown_session_and_turn_replies_differ() {
    let (fixture, _guard) = share_fixture().await;
    let unknown_id = generate_unique_text("unknown");
    let message = add_request_ids(&json!({"type": "message", "content": "Hello"}));
    for call in [
        fixture
            .target
            .build_call("GET", &format!("/v1/sessions/{unknown_id}/turns/t/trace")),
        fixture
            .target
            .build_call("GET", &format!("/v1/turns?sessionId={unknown_id}")),
        fixture
            .target
            .build_call("POST", &format!("/v1/sessions/{unknown_id}/commands"))
            .with_json(&message),
    ] {
        let reply = call.send_request().await;
        assert_eq!(
            (reply.status, &reply.parse_json()["message"]),
            (404, &json!("Session not found"))
        );
    }
    assert_eq!(
        fixture
            .read_turn(&Session::open_conversation(fixture).await.id, &unknown_id)
            .await,
        []
    );
}

#[tokio::test]
async fn command_requires_request_ids() {
    let (fixture, _guard) = share_fixture().await;
    let command = Session::open_conversation(fixture)
        .await
        .build_command(json!({}));
    assert_eq!(
        command
            .with_body(json!({"type": "message", "content": "Hello"}).to_string())
            .send_request()
            .await
            .status,
        400
    );
}
