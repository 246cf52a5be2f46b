//! The Runtime's traffic is unmodified, and edge spans contain no private data.

use http_body_util::BodyExt;
use serde_json::json;
use stand_ins::http::{Client, get_header};
use stand_ins::otlp::{get_scalar, parse_traceparent};
use stand_ins::runtime;
use stand_ins::turn::TurnGenerator;

use crate::fixture::{Fixture, sleep_past_settle};

#[tokio::test]
async fn edge_spans_contain_no_private_data() {
    let fixture = Fixture::start_with_defaults().await.with_runtime_export();
    let routes = [
        "/v1/sessions/{sessionId}/commands",
        "/v1/ag-ui/agents/{agentId}",
        "/v1/a2a/agents/{agentId}",
    ];
    for (index, route) in routes.into_iter().enumerate() {
        let id = format!("Zoe%2FMoreau{index}");
        let path = route.replace("{sessionId}", &id).replace("{agentId}", &id) + "?name=Moreau";
        let call = runtime::build_call("POST", fixture.envoy.ports.public_port, &path)
            .with_header("x-name", "Moreau")
            .with_json(&runtime::add_request_ids(&json!({"type": "message"})));
        let turn = fixture
            .send_message(&format!("Zoe/Moreau{index}"), call)
            .await;
        let request = fixture.runtime.list_requests().pop().unwrap();
        assert_eq!(request.uri(), &*path);

        let trace = fixture.wait_for_complete_trace(&turn).await;
        let [edge] = trace.list_edge_spans()[..] else {
            panic!("expected exactly one edge span for {route}")
        };
        assert_eq!(
            parse_traceparent(get_header(request.headers(), "traceparent")),
            Some((trace.id.clone(), edge.span_id.clone()))
        );
        assert_eq!((&*edge.name, edge.kind), (&*format!("POST {route}"), 2));
        let values = [
            "http.request.method",
            "http.route",
            "http.response.status_code",
        ]
        .map(|key| get_scalar(&edge.attributes, key));
        assert_eq!(values, [json!("POST"), json!(route), json!(200)]);
        assert_eq!(edge.attributes.len(), 3, "{edge:?}");
        assert!(
            edge.start_time_unix_nano <= turn.root().start_time_unix_nano
                && edge.start_time_unix_nano <= edge.end_time_unix_nano
        );
    }
    assert!(!fixture.envoy.read_log().contains("Moreau"));
}

#[tokio::test]
async fn other_requests_pass_unmodified() {
    let fixture = Fixture::start_with_defaults().await;
    let other_routes = [
        ("GET", "/health"),
        ("GET", "/v1/sessions/s/commands"),
        ("POST", "/v1/sessions/s/commands/more"),
        ("POST", "/v1/sessions//commands"),
        ("POST", "/v1/sessions/s/other?x=/commands"),
        ("POST", "/v1/ag-ui/agents/a/runs"),
        ("POST", "/v1/a2a/agents/"),
        // The filter's own path, on a port that is not its own.
        ("POST", "/v1/traces"),
    ];
    for (method, path) in other_routes {
        let call = runtime::build_call(method, fixture.envoy.ports.public_port, path)
            .with_header("traceparent", "as sent")
            .with_header("tracestate", "As Sent");
        let reply = call.send_request().await;
        let request = fixture.runtime.list_requests().pop().expect(path);
        let context = ["traceparent", "tracestate"].map(|name| get_header(request.headers(), name));
        assert_eq!(
            (
                &*request.uri().to_string(),
                context,
                reply.get_header("traceresponse")
            ),
            (path, ["as sent", "As Sent"], "")
        );
    }
    for (method, path) in [("GET", "/wholetrace/status"), ("POST", "/wholetrace/flush")] {
        assert_eq!(
            runtime::build_call(method, fixture.envoy.ports.public_port, path)
                .send_request()
                .await
                .status,
            404
        );
    }
    assert_eq!(
        fixture
            .build_message("s", None)
            .with_body("not JSON")
            .send_request()
            .await
            .status,
        400
    );
    sleep_past_settle().await;
    assert_eq!(
        fixture.envoy.get_metric("edge_spans").await,
        0,
        "a failed request expects no turn"
    );

    let body: Vec<u8> = TurnGenerator::new(1).generate_id(28 << 20);
    runtime::build_call("POST", fixture.envoy.ports.public_port, "/v1/a2a/agents/a")
        .with_body(body.clone())
        .send_request()
        .await;
    assert!(fixture.runtime.list_requests().pop().unwrap().body() == &body);
}

#[tokio::test]
async fn event_stream_is_not_buffered() {
    let fixture = Fixture::start_with_defaults().await.with_runtime_export();
    fixture.set_pause_after("agent", 2);
    let call = runtime::build_call(
        "POST",
        fixture.envoy.ports.public_port,
        "/v1/ag-ui/agents/agent",
    );
    let (head, mut events) = call
        .open_stream(&Client::new_http1())
        .await
        .unwrap()
        .into_parts();
    assert!(head.headers.contains_key("traceresponse"));
    // The turn is not resumed until this first event has been received.
    let first_event = tokio::time::timeout(std::time::Duration::from_secs(30), events.frame())
        .await
        .expect("timed out waiting for the first event");
    assert_eq!(
        first_event.unwrap().unwrap().into_data().unwrap(),
        "data: {\"type\":\"RUN_STARTED\"}\n\n"
    );
    fixture.runtime.resume_turn("agent");
    assert!(
        events
            .collect()
            .await
            .unwrap()
            .to_bytes()
            .ends_with(b"RUN_FINISHED\"}\n\n")
    );
    assert_eq!(
        fixture
            .wait_for_complete_trace(&fixture.runtime.list_turns("agent")[0])
            .await
            .list_edge_spans()
            .len(),
        1
    );
}
