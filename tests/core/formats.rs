//! Data written by a released module loads completely in this one. Never regenerate a fixture.

use prost::Message as _;
use serde_json::json;
use wholetrace::metrics::{Counter, Gauge};
use wholetrace::otlp::span::Role;
use wholetrace::record;
use wholetrace::sharing::lease::Lease;
use wholetrace::sharing::ledger::Ledger;
use wholetrace::sharing::message::{Message, Payload, QueryKind, QueryReply};
use wholetrace::sharing::vm_registry::VmRegistry;
use wholetrace::time::Instant;

use crate::fixture::*;
use crate::spans::*;

/// Written by version 0.1.0. State at 1,030 s: trace 1 released; trace 2 delivered; trace 3 open
/// with an edge span; trace 4 complete, with one failed push.
const FORMAT_1: &[u8] = include_bytes!("fixtures/state-format-1.bin");

#[test]
fn format_1_state_loads_completely() {
    let mut fixture = Fixture::new(json!({}));
    fixture.now += 1_030_000;
    fixture
        .assembler
        .handle_handover(FORMAT_1, Instant::ZERO, Instant(fixture.now));
    assert_eq!(
        (
            fixture.get_gauge(Gauge::TracesHeld),
            fixture.get_gauge(Gauge::SpansHeld)
        ),
        (3, 2)
    );
    assert_eq!(fixture.get_trace_status(4)["sends"][0]["outcome"], "failed");

    let steered_root = build_root_span(33, 30);
    fixture.export_spans(&[
        build_root_span(1, 10),
        build_span(1, 12, 10),
        build_span(2, 22, 20),
        steered_root,
    ]);
    fixture.advance_time(10);
    let ingest = &fixture.ingest;
    assert_eq!(
        (
            ingest.list_span_ids(1),
            ingest.list_continuation_span_ids(1)
        ),
        (vec![], vec![12])
    );
    assert_eq!(
        (
            ingest.list_span_ids(2),
            ingest.list_span_ids(3),
            ingest.list_span_ids(4)
        ),
        (vec![20, 22], vec![3, 30, 31], vec![40])
    );
    assert_eq!(
        ingest.get_root(3).get_attribute("glassray.customer"),
        Some(&build_string_value("acme"))
    );
    assert_eq!(fixture.get_counter(Counter::SpansDuplicate), 1);
}

#[test]
fn network_state_is_validated() {
    let offset = FORMAT_1
        .windows(7)
        .position(|window| window == b"span 31")
        .unwrap();
    let mut corrupt_state = FORMAT_1.to_vec();
    corrupt_state[offset] = 0xff;
    assert_eq!(
        record::clear_invalid_spans(&mut record::decode_snapshot(FORMAT_1).unwrap().into()),
        0
    );
    assert_eq!(
        record::clear_invalid_spans(&mut record::decode_snapshot(&corrupt_state).unwrap().into()),
        1
    );
    assert!(
        record::decode_snapshot(b"\x08\x63")
            .err()
            .unwrap()
            .to_string()
            .contains("format 99")
    );
}

/// Includes the fields added to format 1 since 0.1.0. State at 1,030 s: trace 1 released under a
/// continuation id, its own id possibly used; trace 2 delivered after a smaller push got no
/// response, and so due to be repeated.
const FORMAT_1_WITH_ID_STATE: &[u8] = include_bytes!("fixtures/state-format-1-with-id-state.bin");

#[test]
fn format_1_keeps_id_state_and_repeat() {
    let mut fixture = Fixture::new(json!({}));
    fixture.now += 1_030_000;
    fixture
        .assembler
        .handle_handover(FORMAT_1_WITH_ID_STATE, Instant::ZERO, Instant(fixture.now));
    assert_eq!(
        fixture.get_trace_status(1)["continues_because"],
        "maybe_sent_complete"
    );
    fixture.advance_time(60);
    assert_eq!(
        (
            fixture.ingest.list_span_ids(2),
            fixture.get_counter(Counter::TracesSentRepeat)
        ),
        (vec![20, 21], 1)
    );
}

/// Asserts that `T` has no field after `last_tag`. `fixture` has every field set. A new field would
/// be lost whenever an older module rewrote the value.
fn assert_schema_is_frozen<T: prost::Message + Default>(fixture: &[u8], last_tag: u8) {
    assert_eq!(T::decode(fixture).unwrap().encode_to_vec(), fixture);
    for tag in last_tag + 1..16 {
        let with_extra_field = [fixture, &[tag << 3, 1]].concat();
        assert_eq!(
            T::decode(with_extra_field.as_slice())
                .unwrap()
                .encode_to_vec(),
            fixture,
            "the schema has a new field with tag {tag}"
        );
    }
}

#[test]
fn shared_value_schemas_are_frozen() {
    assert_schema_is_frozen::<Ledger>(include_bytes!("fixtures/ledger.bin"), 9);
    assert_schema_is_frozen::<Lease>(include_bytes!("fixtures/lease.bin"), 7);
    assert_schema_is_frozen::<VmRegistry>(include_bytes!("fixtures/roster.bin"), 1);
}

/// Version 0.1.0's message for a forwarded batch: a `chat` under trace 2, of a turn that belongs to
/// trace 1.
const SPANS_MESSAGE: &[u8] = include_bytes!("fixtures/message-spans.bin");

#[test]
fn batch_tolerates_unknown_role_and_tag() {
    let (Some(Payload::Spans(batch)), cost) = Message::decode_payload(SPANS_MESSAGE) else {
        panic!("expected Payload::Spans")
    };
    let (_, _, key, span) = batch.iter_spans().next().unwrap();
    let mut future_message = SPANS_MESSAGE.to_vec();
    future_message[span.as_ptr().addr() - SPANS_MESSAGE.as_ptr().addr() - 1] = 200;
    future_message.splice(..0, [99, 1, 0, 0, 0, 7]);
    for bytes in [SPANS_MESSAGE.to_vec(), future_message] {
        let mut fixture = Fixture::new(json!({}));
        fixture.handle_message(&Message {
            bytes,
            cost_bytes: cost,
        });
        fixture.export_spans(&[build_root_span(2, 10)]);
        fixture.advance_time(10);
        assert_eq!(
            (key.role, fixture.ingest.list_span_ids(1)),
            (Role::Chat, vec![10, 11])
        );
    }
}

#[test]
fn query_and_reply_formats_are_stable() {
    let fixture = include_bytes!("fixtures/message-query.bin");
    let (Some(Payload::Query(query)), 0) = Message::decode_payload(fixture) else {
        panic!("expected a query payload")
    };
    assert!(query.kind == Some(QueryKind::Flush(true)));
    // The last byte is the kind. Version 0.2.0 reads 3, which the fixture has, and 4.
    assert_eq!(
        Message::from_query(&query).bytes,
        [&fixture[..fixture.len() - 1], &[4]].concat()
    );
    let fixture = include_bytes!("fixtures/query-reply.bin");
    let reply = QueryReply::decode(fixture.as_slice()).unwrap();
    assert_eq!(
        (
            reply.reply_to.request_id,
            reply.reply.status,
            reply.encode_to_vec()
        ),
        (9, 200, fixture.into())
    );
}
