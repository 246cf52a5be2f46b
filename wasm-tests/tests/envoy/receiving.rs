//! The receive port: every transport, the specification's responses, and malformed or oversized
//! bodies.

use std::io::Write;
use std::time::Instant;

use flate2::write::{GzEncoder, ZlibEncoder};
use flate2::{Compress, Compression, Crc, FlushCompress};
use harness::cpu::reserve_cpu;
use prost::Message;
use serde_json::json;
use stand_ins::http::{Call, Client};
use stand_ins::otlp::{
    ExportReply, JSON, PROTOBUF, Span, WireFormat, build_runtime_export, to_hex,
};
use stand_ins::turn::{TurnGenerator, TurnShape};

use crate::fixture::{Fixture, assert_one_request_each, assert_turns_are_complete, generate_turn};

/// `google.rpc.Status`.
#[derive(Message)]
struct RpcStatus {
    #[prost(string, tag = "2")]
    message: String,
}

fn build_post(fixture: &Fixture, media_type: &str, body: impl Into<Vec<u8>>) -> Call {
    fixture
        .envoy
        .build_call("POST", "/v1/traces")
        .with_header("content-type", media_type)
        .with_body(body.into())
}

/// Bodies of 6 MB, well past any of Envoy's buffer limits.
pub async fn check_large_bodies(fixture: &Fixture) {
    let mut generator = TurnGenerator::new(30);
    let mut turns = Vec::new();
    type Framing = fn(Call) -> Call;
    let transports: [(WireFormat, Client, Framing); 5] = [
        (WireFormat::Json, Client::new_http1(), |call| call),
        (
            WireFormat::Protobuf,
            Client::new_http1(),
            Call::with_chunked_encoding,
        ),
        (WireFormat::JsonGzip, Client::new_http1(), |call| {
            call.with_header("expect", "100-continue")
        }),
        (WireFormat::ProtobufGzip, Client::new_http2(), |call| call),
        (WireFormat::Protobuf, Client::new_http2(), |call| {
            call.with_trailer("x-checksum", "none")
        }),
    ];
    for (format, client, framing) in transports {
        let turn = generator.generate_turn(&TurnShape {
            padding_bytes: 2_000_000,
            ..TurnShape::default()
        });
        let reply = framing(
            fixture
                .envoy
                .build_export_call(format, &build_runtime_export(&turn.spans)),
        )
        .send_request_with_client(&client)
        .await
        .unwrap();
        let expected_body = if format.is_json() { "{}" } else { "" };
        assert_eq!(
            (
                reply.status,
                reply.get_header("content-type"),
                &*reply.to_text()
            ),
            (200, format.content_type(), expected_body),
            "{format:?}"
        );
        turns.push(turn);
    }
    assert_turns_are_complete(&fixture.ingest, &turns).await;
}

#[tokio::test]
async fn large_bodies_are_accepted_on_all_transports() {
    check_large_bodies(&Fixture::start_with_unlimited_ingest(|launch| launch).await).await;
}

#[tokio::test]
async fn other_codings_and_empty_exports_are_accepted() {
    let fixture = Fixture::start_with_defaults().await;
    let turns = [1, 2, 3].map(generate_turn);
    let [uncompressed_body, deflate_input, zstd_input] = turns
        .each_ref()
        .map(|turn| WireFormat::Json.encode_export(&build_runtime_export(&turn.spans)));
    let mut zlib = ZlibEncoder::new(Vec::new(), Compression::fast());
    zlib.write_all(&deflate_input).unwrap();
    // A zstd frame with a 128 KiB window and one raw block.
    let block_header = ((zstd_input.len() as u32) << 3 | 1).to_le_bytes();
    let zstd = [
        &[0x28, 0xb5, 0x2f, 0xfd, 0, 0x38],
        &block_header[..3],
        &zstd_input,
    ]
    .concat();
    let calls = [
        build_post(
            &fixture,
            "Application/JSON; charset=utf-8",
            uncompressed_body,
        ),
        build_post(&fixture, JSON, zlib.finish().unwrap())
            .with_header("content-encoding", "deflate"),
        build_post(&fixture, JSON, zstd).with_header("content-encoding", "zstd"),
        build_post(&fixture, JSON, "{}"),
        build_post(&fixture, PROTOBUF, ""),
    ];
    for (case_index, call) in calls.iter().enumerate() {
        let reply = call.send_request().await;
        assert_eq!(reply.status, 200, "case {case_index}: {reply:?}");
    }
    assert_one_request_each(&fixture.ingest, &turns).await;
}

#[tokio::test]
async fn invalid_request_is_refused_with_reason() {
    let fixture = Fixture::start_with_config(json!({"receive": {"max_body": "1MiB"}})).await;
    let open_turn = generate_turn(1);
    fixture.envoy.export_spans(open_turn.steps()).await;
    let encoded_export =
        WireFormat::Protobuf.encode_export(&build_runtime_export(&generate_turn(2).spans));
    let spaces = vec![b' '; 2 << 20];
    let mut gzip_encoder = GzEncoder::new(Vec::new(), Compression::fast());
    gzip_encoder.write_all(&spaces).unwrap();
    let build_other_call =
        |method, path| fixture.envoy.build_call(method, path).with_json(&json!({}));
    let refusals = [
        (
            build_post(&fixture, JSON, r#"{"resourceSpans":[{"scopeSpans":}]}"#),
            400,
            "column 33",
        ),
        (
            build_post(
                &fixture,
                PROTOBUF,
                &encoded_export[..encoded_export.len() - 9],
            ),
            400,
            "protobuf",
        ),
        (
            build_post(&fixture, JSON, "{}").with_header("content-encoding", "gzip"),
            400,
            "gzip",
        ),
        (build_post(&fixture, JSON, spaces.clone()), 413, "max_body"),
        (
            build_post(&fixture, JSON, spaces).with_chunked_encoding(),
            413,
            "max_body",
        ),
        (
            build_post(&fixture, JSON, gzip_encoder.finish().unwrap())
                .with_header("content-encoding", "gzip"),
            413,
            "max_body",
        ),
        (build_post(&fixture, "text/plain", "{}"), 415, JSON),
        (
            build_post(&fixture, JSON, "{}").with_header("content-encoding", "br"),
            415,
            "gzip",
        ),
        (
            build_post(&fixture, JSON, "{}").with_header("content-encoding", b"\xff"),
            415,
            "gzip",
        ),
        (build_other_call("PUT", "/v1/traces"), 405, "POST"),
        (build_other_call("POST", "/v1/metrics"), 404, "traces"),
        (build_other_call("POST", "/v1/logs"), 404, "traces"),
    ];
    for (case_index, (call, status, expected_text)) in refusals.into_iter().enumerate() {
        // HTTP/2, because an early response over HTTP/1.1 races with the rest of the upload.
        let reply = call
            .send_request_with_client(&Client::new_http2())
            .await
            .unwrap();
        let message = match reply.get_header("content-type") {
            PROTOBUF => RpcStatus::decode(reply.body.clone()).unwrap().message,
            _ => reply.parse_json()["message"].as_str().unwrap().into(),
        };
        assert!(
            reply.status == status
                && message
                    .to_lowercase()
                    .contains(&expected_text.to_lowercase()),
            "case {case_index}: {reply:?}"
        );
    }

    let invalid_span = Span {
        span_id: vec![0; 8],
        ..open_turn.root().clone()
    };
    let mixed_export = build_runtime_export(&[invalid_span, open_turn.root().clone()]);
    for format in [WireFormat::Json, WireFormat::Protobuf] {
        let reply = fixture
            .envoy
            .build_export_call(format, &mixed_export)
            .send_request()
            .await;
        let (rejected_count, reason) = match format {
            WireFormat::Json => {
                let partial_success = &reply.parse_json()["partialSuccess"];
                (
                    partial_success["rejectedSpans"]
                        .to_string()
                        .replace('"', ""),
                    partial_success["errorMessage"].to_string(),
                )
            }
            _ => {
                let partial_success = ExportReply::decode(reply.body.clone())
                    .unwrap()
                    .partial_success
                    .unwrap();
                (
                    partial_success.rejected_spans.to_string(),
                    partial_success.error_message,
                )
            }
        };
        assert!(
            reply.status == 200 && rejected_count == "1" && reason.to_lowercase().contains("id"),
            "{reply:?}"
        );
    }
    assert_one_request_each(&fixture.ingest, &[open_turn]).await;
    fixture.envoy.wait_for_metric("spans_rejected", 2).await;
}

/// A gzip stream of 1 GiB of spaces, made by repeating one self-contained block.
fn build_gzip_bomb() -> Vec<u8> {
    let (mib_chunk, mut block) = (vec![b' '; 1 << 20], Vec::with_capacity(1 << 16));
    Compress::new(Compression::best(), false)
        .compress_vec(&mib_chunk, &mut block, FlushCompress::Full)
        .unwrap();
    let mut crc = Crc::new();
    (0..1024).for_each(|_| crc.update(&mib_chunk));
    let (header, last_block) = ([0x1f, 0x8b, 8, 0, 0, 0, 0, 0, 0, 0xff], [3, 0]);
    [
        &header[..],
        &block.repeat(1024),
        &last_block,
        &crc.sum().to_le_bytes(),
        &crc.amount().to_le_bytes(),
    ]
    .concat()
}

fn encode_field(tag: u32, value: Vec<u8>) -> Vec<u8> {
    let mut field = Vec::new();
    prost::encoding::bytes::encode(tag, &value, &mut field);
    field
}

#[tokio::test]
async fn bombs_and_deep_nesting_are_refused() {
    const DEPTH: usize = 20_000;
    let _cpu = reserve_cpu().await;
    let fixture = Fixture::start_with_defaults().await;
    let open_turn = generate_turn(1);
    fixture.envoy.export_spans(open_turn.steps()).await;
    let span = TurnGenerator::new(2).generate_span("deep");

    let value = format!(
        "{}{{}}{}",
        r#"{"arrayValue":{"values":["#.repeat(DEPTH),
        "]}}".repeat(DEPTH)
    );
    let ids = format!(
        r#""traceId":"{}","spanId":"{}""#,
        to_hex(&span.trace_id),
        to_hex(&span.span_id)
    );
    let json = format!(
        r#"{{"resourceSpans":[{{"scopeSpans":[{{"spans":[{{{ids},"attributes":[{{"key":"k","value":{value}}}]}}]}}]}}]}}"#
    );
    let value = (0..DEPTH).fold(Vec::new(), |inner, _| {
        encode_field(5, encode_field(1, inner))
    });
    let attribute = encode_field(
        9,
        [encode_field(1, b"k".into()), encode_field(2, value)].concat(),
    );
    let protobuf = [2, 2, 1]
        .into_iter()
        .fold([span.encode_to_vec(), attribute].concat(), |inner, tag| {
            encode_field(tag, inner)
        });

    let initial_bytes = fixture.envoy.read_resident_bytes();
    let cases = [
        (
            "1 GiB of gzip",
            build_post(&fixture, JSON, build_gzip_bomb()).with_header("content-encoding", "gzip"),
            &[413][..],
            "max_body",
        ),
        (
            "deep JSON",
            build_post(&fixture, JSON, json),
            &[200, 400],
            "64",
        ),
        (
            "deep protobuf",
            build_post(&fixture, PROTOBUF, protobuf),
            &[200, 400],
            "64",
        ),
    ];
    for (name, call, statuses, limit) in cases {
        let start = Instant::now();
        let reply = call.send_request().await;
        println!("{name}: {} after {:?}", reply.status, start.elapsed());
        assert!(
            statuses.contains(&reply.status) && reply.to_text().contains(limit),
            "{name}: {reply:?}"
        );
    }
    let growth_mib = fixture
        .envoy
        .read_resident_bytes()
        .saturating_sub(initial_bytes)
        >> 20;
    println!("resident memory grew by {growth_mib} MiB");
    assert!(growth_mib < 256, "memory growth exceeds the budget");
    fixture.envoy.export_spans(&open_turn.spans[5..]).await;
    assert_one_request_each(&fixture.ingest, &[open_turn]).await;
}
