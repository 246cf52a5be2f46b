//! Spans that another module or replica accepted without redacting them.

use opentelemetry_proto::tonic::common::v1::InstrumentationScope;
use prost::Message as _;
use serde_json::json;
use wholetrace::metrics::Counter;
use wholetrace::otlp::{self, Encoding};
use wholetrace::receiver::{Endpoint, Exchange, ExchangeStep, MemoryReserver, Worker};
use wholetrace::redaction::MARKER;
use wholetrace::sharing::ledger::Refusal;
use wholetrace::time::Instant;

use crate::fixture::*;
use crate::spans::*;

const SECRET: &str = "made-up-0123";

fn contains_text(bytes: &[u8], text: &str) -> bool {
    memchr::memmem::find(bytes, text.as_bytes()).is_some()
}

/// An open turn with a credential in its span, its resource and its scope.
fn build_leaking_export() -> Vec<u8> {
    let mut request = build_request(&[
        build_chat_span(1, 11, 10).with_attribute("password", build_string_value(SECRET))
    ]);
    let (group, attributes) = (
        &mut request.resource_spans[0],
        vec![build_attribute("password", build_string_value(SECRET))],
    );
    group
        .resource
        .as_mut()
        .unwrap()
        .attributes
        .extend(attributes.clone());
    group.scope_spans[0].scope = Some(InstrumentationScope {
        attributes,
        ..Default::default()
    });
    request.encode_to_vec()
}

fn create_fixture_with_secret(config: serde_json::Value) -> Fixture {
    let mut fixture = Fixture::new(config);
    fixture
        .post_batch(
            otlp::decode_export(Encoding::Protobuf, build_leaking_export(), usize::MAX)
                .unwrap()
                .batch,
        )
        .unwrap();
    fixture
}

fn take_handover_state(mut fixture: Fixture) -> Vec<u8> {
    fixture
        .assembler
        .poll_handover(Instant(fixture.now))
        .unwrap()
}

fn build_unredacted_state() -> Vec<u8> {
    let state = take_handover_state(create_fixture_with_secret(
        json!({"redact": {"secrets": false}}),
    ));
    assert!(contains_text(&state, SECRET));
    state
}

fn assert_values_are_redacted(mut fixture: Fixture) {
    assert_eq!(fixture.get_counter(Counter::ValuesRedacted), 3);
    assert_eq!(fixture.flush_traces(), 200);
    assert_eq!(fixture.ingest.list_all_span_ids(), [11]);
    let state = take_handover_state(fixture);
    assert!(
        !contains_text(&state, SECRET)
            && contains_text(&state, MARKER)
            && contains_text(&state, "service.name")
    );
}

#[test]
fn older_worker_batch_is_redacted() {
    assert_values_are_redacted(create_fixture_with_secret(json!({})));
}

#[test]
fn handover_state_is_redacted() {
    let mut fixture = Fixture::new(json!({}));
    fixture.assembler.handle_handover(
        &build_unredacted_state(),
        Instant::ZERO,
        Instant(fixture.now),
    );
    assert_values_are_redacted(fixture);
}

#[test]
fn released_trace_tags_are_redacted() {
    let (mut old_fixture, mut new_fixture) = (
        Fixture::new(json!({})),
        Fixture::new(json!({"redact": {"patterns": ["acme"]}})),
    );
    old_fixture.post_batch(build_edge_batch(1, 2)).unwrap();
    old_fixture.export_spans(&[build_root_span(1, 10)]);
    old_fixture.advance_time(3600);
    assert_eq!(old_fixture.get_counter(Counter::TracesReleased), 1);
    new_fixture.merge_assembler(old_fixture.assembler);
    let state = take_handover_state(new_fixture);
    assert!(!contains_text(&state, "acme") && contains_text(&state, "glassray.customer"));
}

struct FixedMemoryReserver(usize);

impl MemoryReserver for FixedMemoryReserver {
    fn reserve_callback_memory(&mut self, bytes: usize) -> Result<(), Refusal> {
        if bytes <= self.0 {
            Ok(())
        } else {
            Err(Refusal::NoWorkingMemory {
                required_bytes: bytes,
            })
        }
    }

    fn reserve_request_memory(&mut self, bytes: usize) -> Result<(), Refusal> {
        self.reserve_callback_memory(bytes)
    }
}

fn handle_request(endpoint: Endpoint, body: Vec<u8>, memory_limit: usize) -> Result<Vec<u8>, u32> {
    // Only a replica accepts requests from other proxies, and it would forward an export.
    let settings = build_settings(if endpoint == Endpoint::Export {
        json!({})
    } else {
        json!({ "assemblers": { "cluster": "assemblers" } })
    });
    let headers = [
        (":method", "POST"),
        ("content-type", "application/x-protobuf"),
    ];
    let headers = headers
        .map(|(name, value)| (name.to_owned(), value.as_bytes().to_vec()))
        .to_vec();
    let (request, _) = wholetrace::receiver::Request::from_headers(endpoint, &headers, &settings);
    match Exchange::new(request, settings).on_body(
        body,
        &mut Worker::new(1),
        &mut FixedMemoryReserver(memory_limit),
        Instant::ZERO,
    ) {
        ExchangeStep::Post(message, _) => Ok(message.bytes),
        ExchangeStep::Reject(error) => Err(error.get_http_status()),
        _ => panic!("expected ExchangeStep::Post or ExchangeStep::Reject"),
    }
}

#[test]
fn request_is_redacted_before_queueing_or_refused() {
    for (endpoint, body) in [
        (Endpoint::Export, build_leaking_export()),
        (Endpoint::Forward, build_leaking_export()),
        (Endpoint::Adopt, build_unredacted_state()),
    ] {
        let queued_bytes = handle_request(endpoint, body.clone(), usize::MAX).unwrap();
        assert!(!contains_text(&queued_bytes, SECRET) && contains_text(&queued_bytes, MARKER));
        assert_eq!(handle_request(endpoint, body, 1 << 20), Err(503));
    }
    assert!(
        handle_request(
            Endpoint::Export,
            build_request(&[build_chat_span(1, 11, 10)]).encode_to_vec(),
            1 << 20
        )
        .is_ok()
    );
}
