//! Spans with an invalid field.

use std::slice::from_ref;

use prost::Message;
use serde_json::{Value, json};
use stand_ins::otlp::{ExportReply, Status, WireFormat, build_runtime_export, to_json};
use stand_ins::turn::TurnGenerator;

use crate::fixture::Fixture;

#[tokio::test]
async fn invalid_field_is_dropped_with_warning() {
    let (fixture, mut generator) = (Fixture::start_with_defaults().await, TurnGenerator::new(1));
    let failed_span = generator.generate_span("failed");
    let mut body: Value =
        serde_json::from_str(&to_json(&build_runtime_export(from_ref(&failed_span)))).unwrap();
    body["resourceSpans"][0]["scopeSpans"][0]["spans"][0]["status"] =
        json!({"code": 2, "message": {"error": "boom"}});
    let partial_success = &fixture
        .envoy
        .build_call("POST", "/v1/traces")
        .with_json(&body)
        .send_request()
        .await
        .parse_json()["partialSuccess"];
    assert!(
        partial_success["rejectedSpans"] == "0"
            && partial_success["errorMessage"]
                .to_string()
                .contains("message"),
        "{partial_success}"
    );
    let stored_trace = fixture
        .wait_for_spans(&failed_span.trace_id, from_ref(&failed_span))
        .await;
    assert_eq!(
        stored_trace.spans[0].status,
        Some(Status {
            code: 2,
            message: r#"{"error":"boom"}"#.into()
        })
    );

    let mut linked_span = generator.generate_span("linked");
    linked_span.links.push(Default::default());
    linked_span.links[0].span_id = vec![1; 3];
    let reply = fixture
        .envoy
        .build_export_call(
            WireFormat::Protobuf,
            &build_runtime_export(from_ref(&linked_span)),
        )
        .send_request()
        .await;
    let partial_success = ExportReply::decode(reply.body)
        .unwrap()
        .partial_success
        .unwrap();
    assert!(
        partial_success.rejected_spans == 0 && partial_success.error_message.contains("links"),
        "{partial_success:?}"
    );
    assert_eq!(
        fixture
            .wait_for_spans(&linked_span.trace_id, from_ref(&linked_span))
            .await
            .spans[0]
            .links,
        []
    );
    assert_eq!(fixture.envoy.get_metric("spans_rejected").await, 0);
}
