//! OTLP/gRPC, through Envoy's bridge.

use percent_encoding::percent_decode_str;
use prost::Message;
use serde_json::json;
use stand_ins::http::{Call, Client, Reply, build_url};
use stand_ins::otlp::{ExportReply, WireFormat, build_runtime_export};
use stand_ins::turn::{Turn, TurnGenerator, TurnShape};

use crate::fixture::{Fixture, assert_one_request_each, generate_turn};

const TRACE_SERVICE: &str = "trace.v1.TraceService";
const TOKEN: &str = "token";

const OK: &str = "0";
const INVALID_ARGUMENT: &str = "3";
const RESOURCE_EXHAUSTED: &str = "8";
const UNIMPLEMENTED: &str = "12";
const UNAVAILABLE: &str = "14";
const UNAUTHENTICATED: &str = "16";

async fn start_fixture() -> Fixture {
    let config = json!({"receive": {"max_body": "8MiB"}});
    Fixture::start_with_unlimited_ingest(|launch| {
        launch
            .with_env("WHOLETRACE_TOKEN", TOKEN)
            .with_config(config)
    })
    .await
}

async fn call_grpc(
    fixture: &Fixture,
    service: &str,
    token: &str,
    format: WireFormat,
    message: &[u8],
) -> Reply {
    let frame = [
        &[u8::from(format.is_gzip())][..],
        &(message.len() as u32).to_be_bytes(),
        message,
    ]
    .concat();
    let call = Call::new_post(&build_url(
        fixture.envoy.ports.grpc,
        &format!("/opentelemetry.proto.collector.{service}/Export"),
    ));
    let call = call
        .with_header("content-type", "application/grpc")
        .with_header("te", "trailers")
        .with_bearer_token(token);
    let call = call.with_header(
        "grpc-encoding",
        if format.is_gzip() { "gzip" } else { "identity" },
    );
    call.with_body(frame)
        .with_chunked_encoding()
        .send_request_with_client(&Client::new_http2())
        .await
        .unwrap()
}

async fn send_grpc_export(
    fixture: &Fixture,
    token: &str,
    format: WireFormat,
    turn: &Turn,
) -> Reply {
    call_grpc(
        fixture,
        TRACE_SERVICE,
        token,
        format,
        &format.encode_export(&build_runtime_export(&turn.spans)),
    )
    .await
}

fn generate_padded_turn(padding: usize) -> Turn {
    TurnGenerator::new(2).generate_turn(&TurnShape {
        padding_bytes: padding,
        ..TurnShape::default()
    })
}

#[tokio::test]
async fn plain_gzip_and_partial_exports_are_accepted() {
    let (fixture, turns) = (
        start_fixture().await,
        [generate_turn(1), generate_padded_turn(2_000_000)],
    );
    for (format, turn) in [WireFormat::Protobuf, WireFormat::ProtobufGzip]
        .into_iter()
        .zip(&turns)
    {
        let reply = send_grpc_export(&fixture, TOKEN, format, turn).await;
        assert_eq!(
            (reply.get_header("grpc-status"), &reply.body[..]),
            (OK, &[0; 5][..]),
            "{reply:?}"
        );
    }
    assert_one_request_each(&fixture.ingest, &turns).await;

    let mut turn_without_id = generate_turn(3);
    turn_without_id.spans[0].span_id.clear();
    let reply = send_grpc_export(&fixture, TOKEN, WireFormat::Protobuf, &turn_without_id).await;
    let partial_success = ExportReply::decode(&reply.body[5..])
        .unwrap()
        .partial_success
        .unwrap();
    assert_eq!(
        (
            reply.get_header("grpc-status"),
            partial_success.rejected_spans
        ),
        (OK, 1)
    );
}

#[tokio::test]
async fn refusal_has_grpc_status_and_message() {
    let (fixture, uncompressed_format) = (start_fixture().await, WireFormat::Protobuf);
    let mut refusals = vec![
        (
            send_grpc_export(&fixture, "", uncompressed_format, &generate_turn(1)).await,
            UNAUTHENTICATED,
            "receive.token_env",
        ),
        (
            call_grpc(
                &fixture,
                TRACE_SERVICE,
                TOKEN,
                uncompressed_format,
                b"\x0a\x7f",
            )
            .await,
            INVALID_ARGUMENT,
            "at byte 0",
        ),
        (
            send_grpc_export(
                &fixture,
                TOKEN,
                uncompressed_format,
                &generate_padded_turn(3_000_000),
            )
            .await,
            RESOURCE_EXHAUSTED,
            "receive.max_body",
        ),
        (
            call_grpc(
                &fixture,
                "metrics.v1.MetricsService",
                TOKEN,
                uncompressed_format,
                b"",
            )
            .await,
            UNIMPLEMENTED,
            "only traces",
        ),
    ];
    assert_eq!(
        fixture
            .envoy
            .build_call("POST", "/wholetrace/flush?stopping")
            .send_request()
            .await
            .status,
        200
    );
    refusals.push((
        send_grpc_export(&fixture, TOKEN, uncompressed_format, &generate_turn(1)).await,
        UNAVAILABLE,
        "stopping",
    ));
    for (reply, code, reason) in refusals {
        let message = percent_decode_str(reply.get_header("grpc-message")).decode_utf8_lossy();
        assert!(
            reply.get_header("grpc-status") == code && message.contains(reason),
            "{reason}: {reply:?}"
        );
        // A gRPC client would parse a body as the response message, and report a decode error.
        assert!(reply.status == 200 && reply.body.is_empty(), "{reply:?}");
    }
}
