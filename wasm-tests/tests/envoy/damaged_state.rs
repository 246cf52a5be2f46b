//! Stored state in which one span does not validate.

use std::fs;
use std::slice::from_ref;

use harness::envoy::{Envoy, Signal};
use prost::Message;
use stand_ins::otlp::{PROTOBUF, Span};
use stand_ins::turn::now_nanos;
use stand_ins::wait::wait_until;
use twox_hash::XxHash3_64;

use crate::fixture::{Fixture, export_foreign_span, generate_tool_span, generate_turn};
use crate::fleet::Fleet;

/// Zeroes the id of `span` in each segment that has the span, and recomputes that segment's
/// checksum.
fn damage_journaled_span(envoy: &Envoy, span: &Span) {
    let encoded_ids = [&span.trace_id[..], &[0x12, 8], &span.span_id].concat();
    let mut damaged_count = 0;
    for entry in fs::read_dir(envoy.launch.get_state_dir().join("journal")).unwrap() {
        let path = entry.unwrap().path();
        let mut segment = fs::read(&path).unwrap();
        let Some(offset) = segment
            .windows(encoded_ids.len())
            .position(|bytes| bytes == encoded_ids)
        else {
            continue;
        };
        segment[offset + 18..][..8].fill(0);
        let checksum = XxHash3_64::oneshot_with_seed(segment[3].into(), &segment[12..]);
        segment[4..12].copy_from_slice(&checksum.to_le_bytes());
        fs::write(path, segment).unwrap();
        damaged_count += 1;
    }
    assert_eq!(damaged_count, 1);
}

#[tokio::test]
async fn invalid_journaled_span_is_skipped_alone() {
    let mut fixture = Fixture::start_with_launch(|launch| launch.with_journal()).await;
    let open_turn = generate_turn(1).with_extended_duration();
    fixture.envoy.export_spans(open_turn.steps()).await;
    let delivered_turn = fixture.export_turn(2).await;
    fixture
        .envoy
        .wait_for_state(&delivered_turn.trace_id, "delivered")
        .await;
    assert!(
        fixture
            .envoy
            .signal_launcher_and_wait(Signal::TERM)
            .await
            .success()
    );
    damage_journaled_span(&fixture.envoy, &open_turn.spans[0]);
    damage_journaled_span(&fixture.envoy, &delivered_turn.spans[0]);

    fixture.envoy.restart_process().await;
    let late_span = generate_tool_span(&delivered_turn);
    fixture.envoy.export_spans(from_ref(open_turn.root())).await;
    export_foreign_span(&fixture.envoy, &late_span).await;
    fixture.envoy.wait_for_metric("traces_delivered", 2).await;
    assert!(
        fixture
            .ingest
            .lock_store()
            .has_spans(&open_turn.trace_id, &open_turn.spans[1..])
    );
    assert!(
        fixture
            .ingest
            .lock_store()
            .has_spans(&delivered_turn.trace_id, &delivered_turn.spans)
    );
    assert_eq!(
        fixture
            .ingest
            .lock_store()
            .count_missing_spans(from_ref(&late_span)),
        0
    );
    fixture.envoy.wait_for_metric("spans_damaged", 2).await;
}

/// The fields of the state format 1 that a shard move needs.
#[derive(Message)]
struct Snapshot {
    #[prost(uint32, tag = "1")]
    version: u32,
    #[prost(bytes = "vec", repeated, tag = "2")]
    origins: Vec<Vec<u8>>,
    #[prost(message, repeated, tag = "3")]
    traces: Vec<SavedTrace>,
}

#[derive(Message)]
struct SavedTrace {
    #[prost(bytes = "vec", tag = "1")]
    id: Vec<u8>,
    #[prost(message, repeated, tag = "2")]
    spans: Vec<SavedSpan>,
    #[prost(uint64, tag = "9")]
    last_arrival: u64,
}

#[derive(Message)]
struct SavedSpan {
    #[prost(bytes = "vec", tag = "1")]
    bytes: Vec<u8>,
    #[prost(uint32, tag = "4")]
    flags: u32,
}

const SENT_UNDER_OWN_ID: u32 = 1;
const UNDELIVERED: u32 = 1 << 4;

/// Saves `spans`, each with `flags`, and truncates the first.
fn save_damaged_trace(spans: &[Span], flags: u32) -> SavedTrace {
    let mut saved_spans: Vec<_> = spans
        .iter()
        .map(|span| SavedSpan {
            bytes: span.encode_to_vec(),
            flags,
        })
        .collect();
    saved_spans[0].bytes.truncate(20);
    SavedTrace {
        id: spans[0].trace_id.clone(),
        spans: saved_spans,
        last_arrival: now_nanos() / 1_000_000,
    }
}

#[tokio::test]
async fn invalid_migrated_span_is_skipped_alone() {
    let fleet = Fleet::start_proxies(0, 1, "assembler", |launch| launch).await;
    let owner = &fleet.owners[0];
    let open_turn = generate_turn(1);
    let delivered_turn = generate_turn(2);
    let traces = vec![
        save_damaged_trace(open_turn.steps(), UNDELIVERED),
        save_damaged_trace(&delivered_turn.spans, SENT_UNDER_OWN_ID),
    ];
    let snapshot = Snapshot {
        version: 1,
        origins: vec![Vec::new()],
        traces,
    };
    let call = owner
        .build_call("POST", "/wholetrace/adopt")
        .with_header("content-type", PROTOBUF);
    let reply = call
        .with_header("wholetrace-forwarded", "1")
        .with_body(snapshot.encode_to_vec())
        .send_request()
        .await;
    assert_eq!(reply.status, 200, "{reply:?}");

    let late_span = generate_tool_span(&delivered_turn);
    owner.export_spans(from_ref(open_turn.root())).await;
    export_foreign_span(owner, &late_span).await;
    wait_until("the open turn", async || {
        fleet
            .ingest
            .lock_store()
            .has_spans(&open_turn.trace_id, &open_turn.spans[1..])
    })
    .await;
    wait_until("the late span", async || {
        fleet
            .ingest
            .lock_store()
            .count_missing_spans(from_ref(&late_span))
            == 0
    })
    .await;
    assert!(
        !fleet
            .ingest
            .lock_store()
            .traces
            .contains_key(&delivered_turn.trace_id),
        "a push erased the damaged span"
    );
    owner.wait_for_metric("spans_damaged", 2).await;
}
