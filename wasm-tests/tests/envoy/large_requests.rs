//! Concurrent large requests, and large requests on the internal proxy-to-proxy paths.

use futures_util::future::join_all;
use harness::cpu::reserve_cpu;
use stand_ins::http::Client;
use stand_ins::otlp::{WireFormat, build_runtime_export};
use stand_ins::turn::{TurnGenerator, TurnShape};

use crate::fixture::{Fixture, collect_spans, export_spans_with_retry};
use crate::fleet::{configure_as_only_assembler, wait_for_healthy_members};
use crate::open_turns::{
    OpenTurns, assert_spans_are_stored, build_protobuf_post, send_call_allowing_refusal,
};

#[tokio::test]
async fn adopting_empty_traces_has_bounded_memory() {
    let _cpu = reserve_cpu().await;
    let fixture = Fixture::start_with_launch(configure_as_only_assembler).await;
    wait_for_healthy_members(std::iter::once(&fixture.envoy), 1).await;
    let open_turns = OpenTurns::export_steps(&fixture.envoy).await;
    // With no format version, and with one.
    for version in [&b""[..], b"\x08\x01"] {
        let body = [version, &b"\x1a\x00".repeat(4_500_000)].concat();
        let reply = build_protobuf_post(&fixture.envoy, "/wholetrace/adopt", body)
            .send_request_with_client(&Client::new_http2())
            .await
            .unwrap();
        assert!([200, 400, 413].contains(&reply.status), "{reply:?}");
    }
    open_turns
        .assert_delivered_within_memory_limit(&[&fixture.envoy], &fixture.ingest)
        .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn large_turn_queries_have_bounded_memory() {
    let _cpu = reserve_cpu().await;
    let fixture = Fixture::start_with_defaults().await;
    let open_turns = OpenTurns::export_steps(&fixture.envoy).await;
    let mut body = vec![0; 60_000_000];
    fastrand::Rng::with_seed(1).fill(&mut body);
    let call = build_protobuf_post(&fixture.envoy, "/wholetrace/turns", body);
    // Half concurrently, and half sequentially so that they are not refused for lack of memory.
    join_all((0..6).map(|_| send_call_allowing_refusal(&call))).await;
    for _ in 0..6 {
        send_call_allowing_refusal(&call).await;
    }
    open_turns
        .assert_delivered_within_memory_limit(&[&fixture.envoy], &fixture.ingest)
        .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn concurrent_large_exports_have_bounded_memory() {
    let _cpu = reserve_cpu().await;
    let fixture = Fixture::start_with_defaults().await;
    let open_turns = OpenTurns::export_steps(&fixture.envoy).await;
    let spans = collect_spans(&TurnGenerator::new(1).generate_turns(
        40,
        &TurnShape {
            padding_bytes: 490_000,
            ..TurnShape::default()
        },
    ));
    // Compressed, they arrive together, and every worker inflates and decodes one at the same time.
    for format in [WireFormat::Json, WireFormat::JsonGzip] {
        let call = fixture
            .envoy
            .build_export_call(format, &build_runtime_export(&spans));
        join_all((0..12).map(|_| send_call_allowing_refusal(&call))).await;
    }
    export_spans_with_retry(&fixture.envoy, &spans).await;
    assert_spans_are_stored(&[&fixture.envoy], &fixture.ingest, &spans).await;
    open_turns
        .assert_delivered_within_memory_limit(&[&fixture.envoy], &fixture.ingest)
        .await;
}
