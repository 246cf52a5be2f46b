//! Single requests that are within `max_body`, but could use far more memory than their size.

use std::slice::from_ref;

use harness::cpu::reserve_cpu;
use stand_ins::otlp::{JSON, Span, WireFormat, build_attributes, build_runtime_export, to_json};
use stand_ins::turn::TurnGenerator;

use crate::fixture::{Fixture, generate_turn};
use crate::open_turns::{
    OpenTurns, assert_spans_are_stored, build_protobuf_post, send_call_allowing_refusal,
};

/// Peak resident memory of an Envoy that receives 60 MB of JSON whose strings consist of `byte`.
async fn measure_peak_memory(byte: u8) -> u64 {
    let fixture = Fixture::start_with_defaults().await;
    let open_turns = OpenTurns::export_steps(&fixture.envoy).await;
    let mut generator = TurnGenerator::new(1);
    let text = build_attributes(serde_json::json!({"text": "~"}));
    let spans: Vec<_> = (0..60)
        .map(|_| Span {
            attributes: text.clone(),
            ..generator.generate_span("large")
        })
        .collect();
    let json = to_json(&build_runtime_export(&spans));
    let body = json
        .split('~')
        .map(str::as_bytes)
        .collect::<Vec<_>>()
        .join(&vec![byte; 1_000_000][..]);
    assert!(
        send_call_allowing_refusal(
            &fixture
                .envoy
                .build_call("POST", "/v1/traces")
                .with_header("content-type", JSON)
                .with_body(body)
        )
        .await
    );
    assert_spans_are_stored(&[&fixture.envoy], &fixture.ingest, &spans).await;
    open_turns
        .assert_delivered_within_memory_limit(&[&fixture.envoy], &fixture.ingest)
        .await;
    fixture.envoy.read_peak_resident_bytes()
}

#[tokio::test]
async fn invalid_utf8_json_has_bounded_memory() {
    let _cpu = reserve_cpu().await;
    let (valid_peak, invalid_peak) = (
        measure_peak_memory(b'x').await,
        measure_peak_memory(0xff).await,
    );
    // Whether the assembler shares the decoding VM is random, and changes the peak by over twice
    // the body size.
    assert!(
        invalid_peak <= valid_peak + (200 << 20),
        "peak memory: {} MiB versus {} MiB",
        invalid_peak >> 20,
        valid_peak >> 20
    );
}

#[tokio::test]
async fn empty_resources_have_bounded_memory() {
    let _cpu = reserve_cpu().await;
    let fixture = Fixture::start_with_defaults().await;
    let open_turns = OpenTurns::export_steps(&fixture.envoy).await;
    for (count, turn) in [(1_000_000, generate_turn(1)), (9_600_000, generate_turn(2))] {
        let body = [
            b"\x0a\x00".repeat(count),
            WireFormat::Protobuf.encode_export(&build_runtime_export(&turn.spans)),
        ]
        .concat();
        assert!(
            send_call_allowing_refusal(&build_protobuf_post(&fixture.envoy, "/v1/traces", body))
                .await,
            "{count} were refused"
        );
        fixture.wait_for_complete_trace(&turn).await;
    }
    open_turns
        .assert_delivered_within_memory_limit(&[&fixture.envoy], &fixture.ingest)
        .await;
}

/// Under a hash that takes either half of an id, or folds the two, each insertion would search the
/// whole trace.
#[tokio::test]
async fn similar_span_ids_do_not_stall_insertion() {
    let _cpu = reserve_cpu().await;
    let fixture = Fixture::start_with_defaults().await;
    let open_turns = OpenTurns::export_steps(&fixture.envoy).await;
    let top_span = TurnGenerator::new(1).generate_span("top");
    let ids = (1..20_000_u64).flat_map(|index| [index, index << 32, index << 32 | index]);
    let child = |id: u64| Span {
        span_id: id.to_be_bytes().into(),
        parent_span_id: top_span.span_id.clone(),
        ..top_span.clone()
    };
    let spans: Vec<_> = ids.map(child).chain(from_ref(&top_span).to_vec()).collect();
    fixture
        .envoy
        .send_export_with_format(WireFormat::Protobuf, &build_runtime_export(&spans))
        .await;
    assert_spans_are_stored(&[&fixture.envoy], &fixture.ingest, &spans).await;
    open_turns
        .assert_delivered_within_memory_limit(&[&fixture.envoy], &fixture.ingest)
        .await;
}
