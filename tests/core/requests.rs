//! Concurrency and compression of requests to the ingest.

use std::io::Read;

use flate2::read::GzDecoder;
use serde_json::json;
use wholetrace::http::Call;
use wholetrace::metrics::Gauge;
use wholetrace::time::Instant;

use crate::fixture::*;
use crate::spans::*;

/// Returns the request count of each round trip. The ingest responds with 429 to concurrent
/// requests beyond `capacity`.
fn measure_round_sizes(trace_count: u64, capacity: usize) -> Vec<usize> {
    let mut fixture = Fixture::new(json!({}));
    fixture.export_spans(
        &(1..=trace_count)
            .map(|trace| build_root_span(trace, trace))
            .collect::<Vec<_>>(),
    );
    fixture.now += 6000;
    let mut sizes = Vec::new();
    while fixture.get_gauge(Gauge::SpansHeld) > 0 {
        let calls = fixture.step_assembler();
        fixture.now += 300;
        for (index, (id, call)) in calls.iter().enumerate() {
            let response = if index < capacity {
                fixture.handle_call(call)
            } else {
                build_status_response(429)
            };
            fixture.deliver_response(*id, &response);
        }
        sizes.extend((!calls.is_empty()).then_some(calls.len()));
    }
    assert_eq!(fixture.ingest.list_all_span_ids().len() as u64, trace_count);
    sizes
}

#[test]
fn concurrency_doubles_per_round_up_to_cap() {
    let sizes = measure_round_sizes(2500, usize::MAX);
    assert_eq!(sizes[..7], [32, 64, 128, 256, 512, 512, 512]);
}

#[test]
fn concurrency_converges_after_429() {
    for capacity in [4, 50] {
        let sizes = measure_round_sizes(2500, capacity);
        let refused_count: usize = sizes.iter().map(|size| size.saturating_sub(capacity)).sum();
        assert!(
            refused_count < 2500 / 8,
            "{refused_count} requests were refused; round sizes: {sizes:?}"
        );
        assert!(sizes.len() < 2 * 2500 / capacity, "{sizes:?}");
    }
}

fn create_gzip_fixture(output: &str) -> Fixture {
    let mut fixture = Fixture::new(json!({ "ingest": { "compression": "gzip" } }));
    fixture.export_spans(&[
        build_chat_span(1, 11, 10).with_attribute("output", build_string_value(output)),
        build_root_span(1, 10),
    ]);
    fixture.now += 6000;
    fixture
}

fn decode_output_attribute(call: &Call) -> Value {
    let mut body = call.body.clone();
    if get_header(call, "content-encoding") == "gzip" {
        body.clear();
        GzDecoder::new(&call.body[..])
            .read_to_end(&mut body)
            .unwrap();
    }
    decode_spans(&body)
        .iter()
        .find_map(|span| span.get_attribute("output"))
        .unwrap()
        .clone()
}

#[test]
fn only_large_incompressible_body_skips_gzip() {
    let mut rng = fastrand::Rng::with_seed(1);
    for size in [
        100,
        60 << 10,
        100 << 10,
        (256 << 10) - 400,
        256 << 10,
        5 << 20,
    ] {
        let random_text: String = (0..size).map(|_| rng.alphanumeric()).collect();
        let compressible_text: String = (0..size / 8)
            .map(|_| ["parcels ", "arrived ", "in Lyon "][rng.usize(..3)])
            .collect();
        for (output, is_gzip) in [(compressible_text, true), (random_text, size < 64 << 10)] {
            let (_, call) = create_gzip_fixture(&output).step_assembler().remove(0);
            assert_eq!(
                get_header(&call, "content-encoding") == "gzip",
                is_gzip,
                "{size} bytes"
            );
            assert!(
                decode_output_attribute(&call) == build_string_value(&output),
                "{size} bytes"
            );
        }
    }
}

#[test]
fn incremental_compression_survives_handover() {
    let output = "parcels arrived ".repeat(1 << 18);
    let mut fixture = create_gzip_fixture(&output);
    for _ in 0..3 {
        fixture
            .assembler
            .handle_timeout(&fixture.ledger, Instant(fixture.now));
        assert!(
            fixture.assembler.poll_call(Instant(fixture.now)).is_none()
                && fixture.assembler.has_pushes_to_plan()
        );
    }
    fixture.hand_over_state(2);
    let calls = fixture.step_assembler();
    assert!(
        calls.len() == 1 && decode_output_attribute(&calls[0].1) == build_string_value(&output)
    );
}
