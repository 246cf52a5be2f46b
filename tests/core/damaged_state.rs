//! An invalid stored span is dropped without affecting other spans, in the journal, a handover and
//! a shard move.

use serde_json::json;
use twox_hash::XxHash3_64;
use wholetrace::metrics::Counter;
use wholetrace::receiver::{self, Endpoint, Exchange, ExchangeStep, Worker};
use wholetrace::sharing::message::{Message, QueryKind};
use wholetrace::time::Instant;

use crate::bucket::build_journal_config;
use crate::fixture::*;
use crate::spans::*;

#[derive(Clone, Copy, Debug, PartialEq)]
enum TransferPath {
    Journal,
    Handover,
    ShardMove,
}

#[derive(Clone, Copy, Debug)]
enum Corruption {
    ZeroSpanId,
    InvalidUtf8,
    InvalidLength,
}

#[derive(Clone, Copy, Debug)]
struct CorruptionCase {
    transfer: TransferPath,
    corruption: Corruption,
}

fn iter_cases() -> impl Iterator<Item = CorruptionCase> {
    let corruptions = [
        Corruption::ZeroSpanId,
        Corruption::InvalidUtf8,
        Corruption::InvalidLength,
    ];
    let transfers = [
        TransferPath::Journal,
        TransferPath::Handover,
        TransferPath::ShardMove,
    ];
    transfers.into_iter().flat_map(move |transfer| {
        corruptions.map(|corruption| CorruptionCase {
            transfer,
            corruption,
        })
    })
}

impl CorruptionCase {
    fn create_fixture(self, mut config: serde_json::Value) -> Fixture {
        if self.transfer == TransferPath::Journal {
            config["journal"] = build_journal_config();
        }
        let mut fixture = Fixture::new(config);
        fixture.advance_time(1);
        fixture
    }

    /// Corrupts span 11, whose encoding has its id, its parent id and its name in that order.
    fn corrupt_span(self, bytes: &mut [u8]) {
        let Some(name_offset) = memchr::memmem::find(bytes, b"span 11") else {
            return;
        };
        match self.corruption {
            Corruption::ZeroSpanId => bytes[name_offset - 13] = 0,
            Corruption::InvalidUtf8 => bytes[name_offset] = 0xff,
            Corruption::InvalidLength => bytes[name_offset - 1] = 0xff,
        }
    }

    /// Moves the state of `fixture` to a new assembler, and corrupts span 11 in transit.
    fn transfer_state(self, mut fixture: Fixture) -> Fixture {
        let mut chunks = Vec::new();
        if self.transfer == TransferPath::Journal {
            for object in fixture
                .bucket
                .objects
                .values_mut()
                .filter(|object| object.starts_with(b"WTJ"))
            {
                self.corrupt_span(object);
                let checksum = XxHash3_64::oneshot_with_seed(object[3].into(), &object[12..]);
                object[4..12].copy_from_slice(&checksum.to_le_bytes());
            }
        } else {
            chunks.extend(std::iter::from_fn(|| {
                fixture.assembler.poll_handover(Instant(fixture.now))
            }));
        }
        let mut fixture = fixture.restart_assembler();
        fixture.assembler.observe_ledger(&fixture.ledger);
        for mut chunk in chunks {
            self.corrupt_span(&mut chunk);
            if self.transfer == TransferPath::Handover {
                fixture
                    .assembler
                    .handle_handover(&chunk, Instant::ZERO, Instant(fixture.now));
            } else {
                let message = receive_migrated_state(chunk);
                fixture.admit_message(&message).unwrap();
                fixture.handle_message(&message);
            }
        }
        fixture.advance_time(3);
        assert_eq!(fixture.get_counter(Counter::SpansDamaged), 1, "{self:?}");
        fixture
    }
}

/// Returns the message that a worker posts for a peer's request with `body`.
fn receive_migrated_state(body: Vec<u8>) -> Message {
    let settings = build_settings(json!({ "assemblers": { "cluster": "assemblers" } }));
    let headers = vec![
        (":method".into(), b"POST".into()),
        ("content-type".into(), b"application/x-protobuf".into()),
    ];
    let (request, _) = receiver::Request::from_headers(Endpoint::Adopt, &headers, &settings);
    match Exchange::new(request, settings).on_body(
        body,
        &mut Worker::new(1),
        &mut UnlimitedMemoryReserver,
        Instant::ZERO,
    ) {
        ExchangeStep::Post(message, _) => message,
        _ => panic!("the worker refused the state"),
    }
}

/// Runs until a push is in flight, and has the ingest store it without answering.
fn store_push_without_response(fixture: &mut Fixture) {
    for _ in 0..1000 {
        fixture.now += 100;
        for (call_id, call) in fixture.step_assembler() {
            let response = fixture.handle_call(&call);
            if call.cluster == "ingest" {
                return;
            }
            fixture.deliver_response(call_id, &response);
        }
    }
    panic!("no push within 100 s");
}

#[test]
fn invalid_unsent_span_keeps_own_id() {
    for case in iter_cases() {
        let mut fixture = case.create_fixture(json!({}));
        fixture.post_batch(build_edge_batch(1, 1)).unwrap();
        fixture.export_spans(&[build_chat_span(1, 12, 10), build_chat_span(1, 11, 10)]);
        fixture.advance_time(1);
        let mut fixture = case.transfer_state(fixture);
        fixture.export_spans(&[build_root_span(1, 10)]);
        fixture.advance_time(10);
        assert_eq!(fixture.ingest.list_span_ids(1), [1, 10, 12], "{case:?}");
        assert_eq!(
            fixture
                .ingest
                .get_root(1)
                .get_attribute("glassray.customer"),
            Some(&build_string_value("acme")),
            "{case:?}"
        );
        assert!(
            fixture
                .ingest
                .get_root(1)
                .get_attribute("wholetrace.partial")
                .is_some(),
            "{case:?}"
        );
    }
}

#[test]
fn backfill_restores_unsent_span() {
    for case in iter_cases() {
        let mut fixture = case.create_fixture(json!({ "runtime": build_runtime_config() }));
        fixture.export_spans(&[build_chat_span(1, 12, 10)]);
        fixture.advance_time(1);
        fixture.export_spans(&[build_root_span(1, 10), build_chat_span(1, 11, 10)]);
        fixture.advance_time(1);
        let mut fixture = case.transfer_state(fixture);
        fixture.advance_time(10);
        assert_eq!(fixture.ingest.list_span_ids(1), [10, 11, 12], "{case:?}");
    }
}

#[test]
fn delivered_span_is_not_erased() {
    for case in iter_cases() {
        let mut fixture = case.create_fixture(json!({}));
        fixture.export_spans(&[build_root_span(1, 10), build_chat_span(1, 11, 10)]);
        fixture.advance_time(10);
        let mut fixture = case.transfer_state(fixture);
        fixture.export_spans(&[build_span(1, 13, 10)]);
        fixture.advance_time(10);
        assert_eq!(fixture.ingest.list_span_ids(1), [10, 11], "{case:?}");
        assert!(
            fixture.ingest.list_continuation_span_ids(1).contains(&13),
            "{case:?}"
        );

        // The tombstone still prevents reuse of the trace's own id after the trace is released.
        fixture.advance_time(3600);
        fixture.export_spans(&[build_span(1, 14, 10)]);
        fixture.advance_time(10);
        assert_eq!(
            (
                fixture.ingest.list_span_ids(1),
                fixture.ingest.erased_span_ids.len()
            ),
            (vec![10, 11], 0),
            "{case:?}"
        );
    }
}

#[test]
fn unconfirmed_span_is_not_erased() {
    let old_root = build_root_span(1, 10).with_time_range(EPOCH - 9000, EPOCH - 8000);
    // Cases: the open part under the trace's own id, the open part under a continuation id, and the
    // closed part of a flush.
    for (other_span, is_flushed) in [
        (build_root_span(1, 10), false),
        (old_root, false),
        (build_chat_span(1, 12, 10), true),
    ] {
        for case in iter_cases() {
            let mut fixture = case.create_fixture(json!({}));
            fixture.export_spans(&[other_span.clone(), build_chat_span(1, 11, 10)]);
            if is_flushed {
                fixture.send_query(QueryKind::Flush(false));
            }
            store_push_without_response(&mut fixture);
            let mut fixture = case.transfer_state(fixture);
            fixture.advance_time(1000);
            assert!(
                fixture.ingest.erased_span_ids.is_empty(),
                "{case:?}, span {}: {:?}",
                other_span.id(),
                fixture.ingest.erased_span_ids
            );
            assert_eq!(
                fixture.get_counter(Counter::SpansDelivered),
                1,
                "{case:?}, span {}",
                other_span.id()
            );
        }
    }
}

#[test]
fn tombstone_survives_invalid_span() {
    for case in iter_cases() {
        let mut fixture = case.create_fixture(json!({}));
        fixture.export_spans(&[build_root_span(1, 10)]);
        fixture.advance_time(3600);
        fixture.export_spans(&[build_span(1, 11, 10).with_time_range(fixture.now, fixture.now)]);
        fixture.advance_time(1);
        let mut fixture = case.transfer_state(fixture);
        fixture.export_spans(&[
            build_root_span(1, 10),
            build_span(1, 13, 10).with_time_range(fixture.now, fixture.now),
        ]);
        fixture.advance_time(10);
        assert_eq!(
            (
                fixture.ingest.list_span_ids(1),
                fixture.ingest.list_continuation_span_ids(1)
            ),
            (vec![10], vec![13]),
            "{case:?}"
        );
        assert_eq!(fixture.get_counter(Counter::SpansDuplicate), 1, "{case:?}");
    }
}
