//! Traces and spans that are too large for one request to the ingest.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use harness::cpu::reserve_cpu;
use serde_json::json;
use stand_ins::glassray::{IngestFault, IngestOptions, RequestLimit};
use stand_ins::otlp::{Span, build_attributes, get_scalar};
use stand_ins::turn::Turn;
use stand_ins::wait::wait_until;

use crate::fixture::{Fixture, generate_turn};

const USER_INPUT: &str = "What is in this picture?";

fn create_image(bytes: usize) -> String {
    let mut data = vec![0; bytes / 4 * 3];
    fastrand::Rng::with_seed(bytes as u64).fill(&mut data);
    STANDARD.encode(data)
}

/// A turn with `span_count` more model calls, each of which has `content`.
fn create_large_turn(seed: u64, span_count: u64, content: &str) -> Turn {
    let mut turn = generate_turn(seed);
    for index in 0..span_count {
        let mut call = Span {
            span_id: (seed << 32 | index).to_be_bytes().into(),
            ..turn.spans[0].clone()
        };
        call.attributes
            .extend(build_attributes(json!({"attachment": content})));
        turn.spans.insert(1, call);
    }
    turn
}

async fn export_and_verify_turn(fixture: &Fixture, turn: &Turn) {
    fixture.envoy.export_spans(&turn.spans).await;
    wait_until("every span", async || {
        fixture.ingest.lock_store().count_missing_spans(&turn.spans) == 0
    })
    .await;
    let store = fixture.ingest.lock_store();
    assert_eq!(
        store.traces[&turn.trace_id].root().unwrap().span_id,
        turn.root().span_id
    );
    assert!(
        store
            .count_span_copies()
            .values()
            .all(|copy_count| *copy_count == 1),
        "a span is stored twice"
    );
}

fn count_refusals(fixture: &Fixture) -> usize {
    fixture
        .ingest
        .lock_store()
        .attempts
        .iter()
        .filter(|attempt| attempt.status == 413)
        .count()
}

#[tokio::test]
async fn oversized_trace_is_split() {
    for write_mode in ["replace", "merge"] {
        let options = IngestOptions {
            merges_pushes: write_mode == "merge",
            ..IngestOptions::default()
        };
        let config = json!({"ingest": {"write_mode": write_mode}});
        let fixture =
            Fixture::start_with_ingest(options, |launch| launch.with_config(config)).await;
        let image = create_image(300_000);
        export_and_verify_turn(&fixture, &create_large_turn(1, 20, &image)).await;
        let refusal_count = count_refusals(&fixture);
        fixture
            .envoy
            .wait_for_log(&["answers 413 to a request of over about 4."])
            .await;
        export_and_verify_turn(&fixture, &create_large_turn(2, 17, &image)).await;
        export_and_verify_turn(&fixture, &create_large_turn(3, 14, &image)).await;
        assert_eq!(
            count_refusals(&fixture),
            refusal_count,
            "the request size limit was not cached"
        );
        assert_eq!(
            fixture.ingest.lock_store().traces.len(),
            if write_mode == "merge" { 3 } else { 5 }
        );
    }
}

#[tokio::test]
async fn limit_applies_before_or_after_compression() {
    for (limit, is_text_split) in [
        (RequestLimit::WireBytes(1 << 20), false),
        (RequestLimit::DecompressedBytes(1 << 20), true),
    ] {
        let options = IngestOptions {
            emulates_coach: true,
            request_limit: Some(limit),
            ..IngestOptions::default()
        };
        let fixture = Fixture::start_with_ingest(options, |launch| {
            launch.with_config(json!({"ingest": {"encoding": "json"}}))
        })
        .await;
        export_and_verify_turn(&fixture, &create_large_turn(1, 20, &create_image(150_000))).await;
        let text = create_large_turn(2, 20, &"Some \"words\". ".repeat(10_000));
        export_and_verify_turn(&fixture, &text).await;
        assert_eq!(
            !fixture
                .ingest
                .lock_store()
                .list_continuations(&text.trace_id)
                .is_empty(),
            is_text_split
        );
    }
}

#[tokio::test]
async fn constant_413_splits_no_trace() {
    let fixture = Fixture::start_with_defaults().await;
    let large_turn = create_large_turn(1, 10, &create_image(100_000));
    fixture
        .ingest
        .inject_faults(|_| Some(IngestFault::Status(413)));
    fixture.envoy.export_spans(&large_turn.spans).await;
    wait_until("a failing ingest", async || {
        fixture.envoy.get_status().await["ingest"]["health"] == "failing"
    })
    .await;
    fixture.ingest.inject_faults(|_| None);
    fixture.wait_for_complete_trace(&large_turn).await;
    assert_eq!(fixture.ingest.lock_store().traces.len(), 1);
}

#[tokio::test]
async fn images_are_truncated_before_text() {
    let _cpu = reserve_cpu().await;
    let fixture = Fixture::start_with_defaults().await;
    for (seed, images) in [
        (1, vec![create_image(900_000); 20]),
        (2, vec![create_image(17 << 20)]),
    ] {
        let parts = images
            .iter()
            .map(|image| json!({"type": "blob", "modality": "image", "content": image}));
        let parts: Vec<_> = parts
            .chain([json!({"type": "text", "content": USER_INPUT})])
            .collect();
        let messages = json!([{"role": "user", "parts": parts}]);
        let messages = if images.len() == 1 {
            messages.to_string().into()
        } else {
            messages
        };
        let mut turn = generate_turn(seed);
        turn.spans[0]
            .attributes
            .extend(build_attributes(json!({"gen_ai.input.messages": messages})));
        fixture.envoy.export_spans(&turn.spans).await;
        let trace = fixture.wait_for_complete_trace(&turn).await;
        let get_value = |key| {
            get_scalar(
                &trace.find_span(&turn.spans[0].span_id).unwrap().attributes,
                key,
            )
        };
        let messages: serde_json::Value =
            serde_json::from_str(get_value("gen_ai.input.messages").as_str().unwrap()).unwrap();
        assert_eq!(messages[0]["parts"][images.len()]["content"], USER_INPUT);
        assert_eq!(
            get_value("gen_ai.usage.input_tokens"),
            get_scalar(&turn.spans[0].attributes, "gen_ai.usage.input_tokens")
        );
        assert_eq!(
            (
                get_value("wholetrace.trimmed"),
                fixture.count_pushes(&turn.trace_id)
            ),
            (json!(true), 1)
        );
    }
}
