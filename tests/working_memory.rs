//! Inflating, decoding and redacting stay within their declared memory bounds. This is a separate
//! test binary because it sets the global allocator.

#[path = "support/allocations.rs"]
mod allocations;

use std::io::Read;

use allocations::measure_peak_bytes;
use flate2::{Compression, read::GzEncoder};
use wholetrace::assembler::Assembler;
use wholetrace::config::Settings;
use wholetrace::http::Response;
use wholetrace::metrics::MetricBuffer;
use wholetrace::otlp::batch::Batch;
use wholetrace::otlp::coding::{ContentCoding, InflateError};
use wholetrace::otlp::{self, DecodeError, Encoding, estimate_decode_memory, wire};
use wholetrace::redaction;
use wholetrace::sharing::ledger::Ledger;
use wholetrace::sharing::message::Message;
use wholetrace::time::Instant;

const BODY_SIZE: usize = 12 << 20;
const IDS: &str = r#""traceId":"AAAAAAAAAKsAAAAAAAAAAQ","spanId":"AAAAAAAAAM0""#;

/// Returns the decoded batch size and the peak allocated bytes. Asserts that the peak is within the
/// declared bound.
fn measure_decode(
    encoding: Encoding,
    body: Vec<u8>,
    limit: usize,
) -> (Result<usize, DecodeError>, usize) {
    let (size, declared_bytes) = (
        body.len(),
        estimate_decode_memory(encoding, body.len(), limit),
    );
    let (outcome, peak) = measure_peak_bytes(|| {
        otlp::decode_export(encoding, body, limit)
            .map(|decoded_export| decoded_export.batch.as_view().0.len())
    });
    println!("{encoding:?}: size={size} peak={peak} declared_bytes={declared_bytes}");
    assert!(
        peak <= declared_bytes,
        "{encoding:?}: size={size}: peak={peak} exceeds declared_bytes={declared_bytes}"
    );
    (outcome, peak)
}

fn build_filled_body(prefix: &str, unit: &[u8], suffix: &str) -> Vec<u8> {
    [
        prefix.as_bytes(),
        &unit.repeat(BODY_SIZE / unit.len()),
        suffix.as_bytes(),
    ]
    .concat()
}

fn build_json_spans(prefix: &str, unit: &[u8], suffix: &str) -> Vec<u8> {
    build_filled_body(
        &format!(r#"{{"resourceSpans":[{{"scopeSpans":[{{"spans":[{prefix}"#),
        unit,
        &format!("{suffix}]}}]}}]}}"),
    )
}

fn build_json_string(key: &str, unit: &[u8]) -> Vec<u8> {
    build_json_spans(&format!(r#"{{{IDS},"{key}":""#), unit, r#""}"#)
}

fn encode_field(number: u32, payload: &[u8]) -> Vec<u8> {
    let mut buffer = Vec::new();
    wire::put_bytes(&mut buffer, number, payload);
    buffer
}

fn build_protobuf_span(name: &[u8]) -> Vec<u8> {
    let name = if name.is_empty() {
        Vec::new()
    } else {
        encode_field(5, name)
    };
    encode_field(
        1,
        &encode_field(
            2,
            &encode_field(
                2,
                &[encode_field(1, &[1; 16]), encode_field(2, &[1; 8]), name].concat(),
            ),
        ),
    )
}

#[test]
fn invalid_utf8_uses_no_extra_memory() {
    let measure_json =
        |unit| measure_decode(Encoding::Json, build_json_string("name", unit), usize::MAX);
    let ((valid_size, valid_peak_bytes), (invalid_size, invalid_peak)) =
        (measure_json(b"x"), measure_json(b"\xff"));
    let (protobuf, _) = measure_decode(
        Encoding::Protobuf,
        build_protobuf_span(&vec![0xff; BODY_SIZE]),
        usize::MAX,
    );
    assert!(invalid_size.unwrap().max(protobuf.unwrap()) <= valid_size.unwrap() + (64 << 10));
    assert!(
        invalid_peak <= valid_peak_bytes + (512 << 10),
        "invalid_peak={invalid_peak} exceeds valid_peak_bytes={valid_peak_bytes} by over 512 KiB"
    );
}

#[test]
fn empty_resources_and_scopes_are_dropped() {
    for (encoding, body) in [
        (Encoding::Protobuf, build_filled_body("", b"\x0a\x00", "")),
        (
            Encoding::Protobuf,
            encode_field(1, &build_filled_body("", b"\x12\x00", "")),
        ),
        (
            Encoding::Protobuf,
            build_filled_body("", b"\x0a\x04\x12\x02\x12\x00", ""),
        ),
        (
            Encoding::Json,
            build_filled_body(r#"{"resourceSpans":["#, b"{},", "{}]}"),
        ),
        (
            Encoding::Json,
            build_filled_body(r#"{"resourceSpans":["#, br#"{"scopeSpans":[{}]},"#, "{}]}"),
        ),
    ] {
        assert_eq!(measure_decode(encoding, body, 0).0, Ok(0));
    }
}

#[test]
fn worst_case_inputs_stay_within_bound() {
    for (encoding, body) in [
        (
            Encoding::Protobuf,
            build_filled_body("", &build_protobuf_span(b""), ""),
        ),
        (
            Encoding::Protobuf,
            build_filled_body("", &build_protobuf_span(b"\xff"), ""),
        ),
        (
            Encoding::Json,
            build_json_spans("", format!("{{{IDS}}},").as_bytes(), "{}"),
        ),
        (Encoding::Json, build_json_string("name", b"some words\\n")),
        (Encoding::Json, build_json_string("status", b"\x7f")),
        (Encoding::Json, build_json_string("attributes", b"\x7f")),
        (Encoding::Json, build_json_string("kind", b"\x7f\\n")),
    ] {
        assert!(measure_decode(encoding, body, usize::MAX).0.unwrap() > 0);
    }
}

#[test]
fn size_limit_is_exact_and_aborts_decoding() {
    let build_json_body =
        |last_span| build_json_spans("", format!("{{{IDS}}},").as_bytes(), last_span);
    let protobuf = build_filled_body("", &build_protobuf_span(b""), "");
    for (encoding, body) in [
        (Encoding::Protobuf, protobuf),
        (Encoding::Json, build_json_body("null")),
    ] {
        let size = measure_decode(encoding, body.clone(), usize::MAX)
            .0
            .unwrap();
        assert_eq!(measure_decode(encoding, body.clone(), size).0, Ok(size));
        assert_eq!(
            measure_decode(encoding, body, size - 1).0,
            Err(DecodeError::TooLarge)
        );
    }
    assert_eq!(
        measure_decode(Encoding::Json, build_json_body("never reached"), 1000).0,
        Err(DecodeError::TooLarge)
    );
}

/// A frame with a window of `2^window_log` bytes, and `size` bytes in blocks of one repeated byte.
fn build_zstd_frame(window_log: u8, size: usize) -> Vec<u8> {
    let build_block =
        |is_last: u32| [&(128 << 13 | 0b10 | is_last).to_le_bytes()[..3], b" "].concat();
    [
        vec![0x28, 0xb5, 0x2f, 0xfd, 0, (window_log - 10) << 3],
        build_block(0).repeat((size >> 17) - 1),
        build_block(1),
    ]
    .concat()
}

#[test]
fn inflating_stays_within_the_bound() {
    const LIMIT: usize = 16 << 20;
    let build_gzip_body = |size| {
        let mut buffer = Vec::new();
        GzEncoder::new(&*vec![b' '; size], Compression::fast())
            .read_to_end(&mut buffer)
            .unwrap();
        buffer
    };
    for (coding, body, expected) in [
        (ContentCoding::Gzip, build_gzip_body(LIMIT), Some(LIMIT)),
        (ContentCoding::Gzip, build_gzip_body(LIMIT + 1), None),
        (
            ContentCoding::Zstd,
            build_zstd_frame(24, LIMIT),
            Some(LIMIT),
        ),
        (ContentCoding::Zstd, build_zstd_frame(24, 8 * LIMIT), None),
        (ContentCoding::Zstd, build_zstd_frame(27, 8 * LIMIT), None),
    ] {
        let (outcome, peak) = measure_peak_bytes(|| coding.inflate_body(&body, LIMIT));
        assert!(
            !matches!(outcome, Err(InflateError::Corrupt(_))),
            "{coding:?}"
        );
        assert_eq!(outcome.ok().map(|buffer| buffer.len()), expected);
        assert!(
            peak <= coding.estimate_inflate_memory(LIMIT),
            "{coding:?}: peak={peak} exceeds the estimate"
        );
    }
}

/// A span with one attribute, whose `AnyValue` is `value`.
fn build_span_with_value(value: &[u8]) -> Vec<u8> {
    let attribute = [encode_field(1, b"note"), encode_field(2, value)].concat();
    encode_field(
        1,
        &encode_field(
            2,
            &encode_field(
                2,
                &[
                    encode_field(1, &[1; 16]),
                    encode_field(2, &[1; 8]),
                    encode_field(9, &attribute),
                ]
                .concat(),
            ),
        ),
    )
}

/// Returns the bytes that redaction reserved. Asserts that its allocations never exceed the bytes
/// reserved so far.
fn measure_redaction(body: &[u8], redact_section: &str) -> usize {
    let config = format!(r#"{{"assemblers": {{"cluster": "a"}}, "redact": {redact_section}}}"#);
    let settings = Settings::from_bytes(config.as_bytes(), |_| None).unwrap();
    let batch = otlp::decode_export(Encoding::Protobuf, body, usize::MAX)
        .unwrap()
        .batch;
    let (size, mut reserved_bytes, mut metric_buffer) =
        (batch.as_view().0.len(), 0, MetricBuffer::default());
    assert!(batch.counts().span_count > 0);
    let reserve_memory = |bytes| {
        assert!(
            allocations::get_peak_bytes() <= reserved_bytes,
            "allocated {} bytes before reserving them",
            allocations::get_peak_bytes()
        );
        reserved_bytes = bytes;
        redaction::skip_memory_reservation(bytes)
    };
    let (_, peak) = measure_peak_bytes(|| {
        redaction::redact_batch_with_reservation(
            batch,
            &settings,
            &mut metric_buffer,
            reserve_memory,
        )
    });
    println!("redaction: size={size} peak={peak} reserved_bytes={reserved_bytes}");
    assert!(
        peak <= reserved_bytes && reserved_bytes <= redaction::estimate_max_memory(size),
        "expected peak={peak} <= reserved_bytes={reserved_bytes} <= the estimate for size={size}"
    );
    reserved_bytes
}

#[test]
fn redacting_clean_text_allocates_nothing() {
    assert_eq!(
        measure_redaction(
            &build_span_with_value(&encode_field(
                1,
                &build_filled_body("", b"Ratio: 3, max_tokens=5. ", "")
            )),
            "{}"
        ),
        0
    );
}

#[test]
fn redaction_stays_within_reservation() {
    const ALL_RULES: &str = r#"{"patterns": ["x"], "personal": ["email", "card"]}"#;
    for size in [100, 100_000, 2 << 20, 4_000_000, BODY_SIZE] {
        let build_text = |prefix: &str, unit: &str, suffix: &str| {
            [prefix, &unit.repeat(size / unit.len()), suffix].concat()
        };
        let wrap_in_json = |text: String| serde_json::json!([text]).to_string();
        for text in [
            build_text("", "pwd=abcd ", ""),
            build_text("pwd=abcd ", "[REDACTED]", ""),
            build_text("", "x........", ""),
            build_text("[\"pwd=abcd ", "\u{1}", "\"]"),
            build_text("[\"pwd=abcd ", "\\ud83d", ""),
            build_text("[", "{\"pwd\":1},", "1]"),
            (0..2).fold(build_text("pwd=abcd\n", "a", ""), |text, _| {
                wrap_in_json(text)
            }),
            (0..8).fold(build_text("pwd=abcd\n", "a", ""), |text, _| {
                wrap_in_json(text)
            }),
        ] {
            let body = build_span_with_value(&encode_field(1, text.as_bytes()));
            assert!(measure_redaction(&body, "{}").max(measure_redaction(&body, ALL_RULES)) > 0);
        }
    }
    let encode_list = |items: &[u8]| encode_field(5, items);
    let (secret, small_item) = (
        encode_field(1, &encode_field(1, b"pwd=abcd")),
        encode_field(1, &encode_field(1, b"x")),
    );
    let nested_value = (0..25).fold(encode_field(1, &vec![b'a'; BODY_SIZE]), |inner, _| {
        encode_list(&[&secret[..], &encode_field(1, &inner), &secret].concat())
    });
    for body in [
        build_span_with_value(&nested_value),
        build_span_with_value(&encode_list(&small_item.repeat(400_000))),
        build_span_with_value(&encode_list(&small_item.repeat(500))).repeat(2000),
    ] {
        assert!(measure_redaction(&body, ALL_RULES) > 0);
    }
}

/// Returns the bytes that one step allocates with `message_count` postponed messages, while the
/// journal is unavailable at startup.
fn measure_step_with_postponed_messages(message_count: usize) -> usize {
    let config = r#"{"ingest": {"cluster": "ingest", "url": "http://ingest", "api_key_env": "KEY"}, "journal": {"cluster": "journal", "url": "http://journal"}}"#;
    let mut assembler = Assembler::new(
        Settings::from_bytes(config.as_bytes(), |_| Some("key".into()))
            .unwrap()
            .into(),
        1,
    );
    let ledger = Ledger::default();
    let run_step = |assembler: &mut Assembler, seconds: u64| {
        let now = Instant(seconds * 1000);
        assembler.handle_timeout(&ledger, now);
        while let Some((id, _)) = assembler.poll_call(now) {
            assembler.handle_response(id, Response::default(), now);
        }
    };
    for _ in 0..message_count {
        assembler.handle_message(&Message::from_batch(Batch::default()).bytes, Instant(1000));
    }
    for seconds in 1..10 {
        run_step(&mut assembler, seconds);
    }
    measure_peak_bytes(|| run_step(&mut assembler, 10)).1
}

#[test]
fn step_cost_is_independent_of_postponed_messages() {
    assert_eq!(
        measure_step_with_postponed_messages(10_000),
        measure_step_with_postponed_messages(1)
    );
}
