//! The journal's size, failure handling and format. The simulation covers process kills.

use serde_json::json;
use wholetrace::http::{Reply, Response};
use wholetrace::metrics::{Counter, Gauge};
use wholetrace::sharing::message::{Acknowledgement, QueryKind};

use crate::bucket::{Bucket, build_journal_config};
use crate::fixture::*;
use crate::spans::*;

const MIB: usize = 1 << 20;

fn create_journaled_fixture(assemble_section: serde_json::Value) -> Fixture {
    let mut fixture =
        Fixture::new(json!({ "journal": build_journal_config(), "assemble": assemble_section }));
    fixture.advance_time(1);
    fixture
}

fn restart_and_load_journal(fixture: Fixture) -> Fixture {
    let mut fixture = fixture.restart_assembler();
    fixture.advance_time(3);
    fixture
}

fn get_journal_health(fixture: &mut Fixture) -> serde_json::Value {
    fixture.get_status()["journal"]["health"].clone()
}

/// Exports as a worker does, and returns whether that is acknowledged within `seconds`.
fn export_and_acknowledge_spans(fixture: &mut Fixture, spans: &[Span], seconds: u64) -> bool {
    fixture.export_spans(spans);
    fixture.send_query(QueryKind::Acknowledge(Acknowledgement {
        reply: Reply::from_bytes(Vec::new()),
        posted_at: fixture.now,
    }));
    assert!(
        fixture.poll_reply().is_none() || get_journal_health(fixture) != "healthy",
        "the export was acknowledged before the journal write"
    );
    fixture.advance_time(seconds);
    fixture.poll_reply().is_some()
}

/// Exports ten complete turns of 100 kB per second, starting at trace `first_trace`.
fn generate_load(
    fixture: &mut Fixture,
    first_trace: u64,
    seconds: u64,
    mut assert_state: impl FnMut(&mut Fixture),
) {
    for elapsed_seconds in 0..seconds {
        let traces = (0..10).map(|index| first_trace + 10 * elapsed_seconds + index);
        let turns = traces.map(|trace| {
            build_root_span(trace, trace)
                .with_time_range(fixture.now, fixture.now)
                .with_padding(100_000)
        });
        fixture.export_spans(&turns.collect::<Vec<_>>());
        fixture.advance_time(1);
        assert_state(fixture);
    }
}

#[test]
fn journal_size_and_write_amplification_are_bounded() {
    let mut fixture = create_journaled_fixture(json!({ "memory": "32MiB" }));
    fixture.post_batch(build_edge_batch(1, 1)).unwrap();
    fixture.export_spans(&[build_chat_span(1, 11, 10)]);
    generate_load(&mut fixture, 100, 300, |fixture| {
        let (size, held_bytes) = (
            fixture.bucket.sum_object_bytes(),
            fixture.get_gauge(Gauge::HeldBytes) as usize,
        );
        assert!(
            size <= 2 * held_bytes + 64 * MIB,
            "journal size {size} exceeds the limit for held_bytes={held_bytes}"
        );
    });
    assert!(
        fixture.bucket.bytes_written < 330_000_000,
        "wrote {} bytes for 300 MB of spans, expected under 330 MB",
        fixture.bucket.bytes_written
    );
    assert!(
        !fixture
            .bucket
            .objects
            .contains_key("segment-00000000000000000005")
    );

    fixture.advance_time(10);
    let (mut fixture, replayed_span) = (
        restart_and_load_journal(fixture),
        build_root_span(100, 100).with_padding(100_000),
    );
    let push_count = fixture.ingest.request_count;
    fixture.export_spans(&[build_root_span(1, 10), replayed_span]);
    fixture.advance_time(10);
    assert_eq!(
        (
            fixture.ingest.list_span_ids(1),
            fixture.ingest.request_count
        ),
        (vec![1, 10, 11], push_count + 1)
    );
    assert_eq!(
        fixture
            .ingest
            .get_root(1)
            .get_attribute("glassray.customer"),
        Some(&build_string_value("acme"))
    );
}

#[test]
fn idle_process_deletes_released_spans() {
    let mut fixture = create_journaled_fixture(json!({}));
    let has_text = |fixture: &Fixture| {
        fixture
            .bucket
            .objects
            .values()
            .any(|bytes| bytes.windows(7).any(|bytes| bytes == b"my plan"))
    };
    fixture.export_spans(&[
        build_root_span(1, 10).with_attribute("note", build_string_value("my plan")),
        build_chat_span(2, 21, 20),
    ]);
    fixture.advance_time(800);
    assert!(has_text(&fixture));
    fixture.advance_time(1100);
    assert!(!has_text(&fixture));
    fixture.advance_time(4000);
    let written_bytes = fixture.bucket.bytes_written;
    fixture.advance_time(10_000);
    assert_eq!(
        fixture.bucket.bytes_written, written_bytes,
        "an idle process wrote to the journal"
    );
}

#[test]
fn small_writes_keep_object_count_bounded() {
    let mut fixture = create_journaled_fixture(json!({}));
    for id in 1..6000 {
        fixture.export_spans(&[build_chat_span(id % 50 + 1, 100 + id, id % 50 + 1)]);
        fixture.advance_time(0);
        assert!(fixture.bucket.objects.len() < 4200);
    }
    assert_eq!(
        restart_and_load_journal(fixture).get_gauge(Gauge::SpansHeld),
        5999
    );
}

#[test]
fn kill_between_segments_keeps_acknowledged_spans() {
    for segment_count in 0..8 {
        let mut fixture = create_journaled_fixture(json!({}));
        assert!(export_and_acknowledge_spans(
            &mut fixture,
            &[build_chat_span(1, 11, 10)],
            0
        ));
        let large_spans: Vec<_> = (20..30)
            .map(|id| build_chat_span(1, id, 10).with_padding(MIB))
            .collect();
        fixture.export_spans(&large_spans);
        for _ in 0..segment_count {
            for (id, call) in fixture.step_assembler() {
                assert!(call.body.len() < 4 * MIB);
                let response = fixture.handle_call(&call);
                fixture.deliver_response(id, &response);
            }
        }
        let mut fixture = restart_and_load_journal(fixture);
        fixture.export_spans(&[&large_spans[..], &[build_root_span(1, 10)]].concat());
        fixture.advance_time(10);
        assert_eq!(
            (
                fixture.ingest.list_span_ids(1).len(),
                fixture.ingest.traces.len()
            ),
            (12, 1),
            "segment_count={segment_count}"
        );
    }
}

#[test]
fn sends_wait_for_journal_load() {
    let mut fixture = create_journaled_fixture(json!({}));
    assert!(export_and_acknowledge_spans(
        &mut fixture,
        &[build_chat_span(1, 11, 10)],
        0
    ));
    let mut fixture = fixture.restart_assembler();
    fixture.status_for_call = |call| if call.cluster == "journal" { 503 } else { 200 };
    assert!(export_and_acknowledge_spans(
        &mut fixture,
        &[build_root_span(1, 10)],
        60
    ));
    assert_eq!(
        (
            fixture.ingest.request_count,
            get_journal_health(&mut fixture),
            fixture.get_gauge(Gauge::JournalFailing)
        ),
        (0, json!("failing"), 1)
    );
    fixture.status_for_call = |_| 200;
    fixture.advance_time(20);
    assert_eq!(
        (
            fixture.ingest.list_span_ids(1),
            get_journal_health(&mut fixture)
        ),
        (vec![10, 11], json!("healthy"))
    );
}

#[test]
fn stop_before_load_uses_continuation_ids() {
    let mut fixture = create_journaled_fixture(json!({})).restart_assembler();
    fixture.status_for_call = |call| if call.cluster == "journal" { 503 } else { 200 };
    fixture.export_spans(&[build_root_span(1, 10).with_time_range(fixture.now, fixture.now)]);
    fixture.send_query(QueryKind::Flush(true));
    fixture.advance_time(20);
    assert_eq!(
        (
            fixture.poll_reply().unwrap().status,
            fixture.ingest.list_span_ids(1),
            fixture.ingest.list_continuation_span_ids(1)
        ),
        (200, vec![], vec![10])
    );
}

#[test]
fn pushes_during_outage_survive_kill() {
    let mut fixture = create_journaled_fixture(json!({}));
    let (start, step) = (fixture.now, |id, timestamp| {
        build_chat_span(1, id, 10).with_time_range(timestamp, timestamp)
    });
    assert!(export_and_acknowledge_spans(
        &mut fixture,
        &[
            step(11, start),
            build_root_span(2, 20).with_time_range(start, start)
        ],
        0
    ));
    fixture.status_for_call = |call| if call.cluster == "journal" { 503 } else { 200 };
    assert!(export_and_acknowledge_spans(
        &mut fixture,
        &[
            build_root_span(1, 10).with_time_range(start, start + 1),
            build_span(2, 21, 20),
            build_root_span(3, 30)
        ],
        30
    ));
    assert_eq!(
        (
            fixture.ingest.list_span_ids(1),
            fixture.ingest.list_continuation_span_ids(2),
            fixture.ingest.list_span_ids(3)
        ),
        (vec![10, 11], vec![20, 21], vec![30])
    );

    let mut fixture = restart_and_load_journal(fixture);
    fixture.export_spans(&[build_span(3, 31, 30)]);
    fixture.advance_time(2000);
    assert_eq!(
        (
            fixture.ingest.erased_span_ids.len(),
            fixture.ingest.list_continuation_span_ids(3)
        ),
        (0, vec![31])
    );
}

#[test]
fn compaction_frees_space_on_small_disk() {
    let mut fixture =
        create_journaled_fixture(json!({ "memory": "16MiB", "retain": "1s", "settle": "1s" }));
    fixture.bucket.capacity = Some(20 * MIB);
    fixture.export_spans(&[build_chat_span(1, 11, 10)]);
    let mut failing_seconds = 0;
    generate_load(&mut fixture, 100, 22, |fixture| {
        failing_seconds += fixture.get_gauge(Gauge::JournalFailing)
    });
    fixture.advance_time(40);
    assert_eq!(
        (
            failing_seconds > 0,
            get_journal_health(&mut fixture),
            fixture.ingest.traces.len()
        ),
        (true, json!("healthy"), 220)
    );
    let mut fixture = restart_and_load_journal(fixture);
    fixture.export_spans(&[build_root_span(1, 10)]);
    fixture.advance_time(10);
    assert_eq!(
        (
            fixture.ingest.list_span_ids(1),
            fixture.get_counter(Counter::JournalObjectsDamaged)
        ),
        (vec![10, 11], 0)
    );
}

#[test]
fn corrupt_object_is_skipped_without_erasure() {
    let prepare_fixture = || {
        let mut fixture = create_journaled_fixture(json!({}));
        fixture.hand_over_state(2);
        for spans in [
            &[build_chat_span(1, 11, 10), build_chat_span(2, 21, 20)][..],
            &[build_root_span(1, 10)],
            &[build_span(1, 12, 11)],
        ] {
            fixture.export_spans(spans);
            fixture.advance_time(10);
        }
        fixture
    };
    let names: Vec<_> = prepare_fixture()
        .bucket
        .objects
        .into_keys()
        .filter(|name| name != "complete")
        .collect();
    assert!(names.len() > 8 && names[0] == "head-a");
    for name in names {
        let mut fixture = prepare_fixture();
        fixture.bucket.objects.get_mut(&name).unwrap().pop();
        let mut fixture = restart_and_load_journal(fixture);
        fixture.export_spans(&[
            build_span(1, 13, 11),
            build_root_span(2, 20).with_time_range(EPOCH, fixture.now),
        ]);
        fixture.advance_time(1000);
        assert_eq!(
            (
                fixture.get_counter(Counter::JournalObjectsDamaged),
                fixture.ingest.erased_span_ids.len()
            ),
            (1, 0),
            "{name}"
        );
        assert!(
            [13, 20]
                .iter()
                .all(|id| fixture.ingest.list_all_span_ids().contains(id)),
            "{name}"
        );
        assert_eq!(
            restart_and_load_journal(fixture).get_counter(Counter::JournalObjectsDamaged),
            0,
            "corrupt object {name} is still in the journal"
        );
    }
}

#[test]
fn idle_probe_interval_follows_retry_after() {
    let count_probes_per_minute = |retry_after: Option<&str>| {
        let (mut fixture, mut probe_count) = (create_journaled_fixture(json!({})), 0);
        for _ in 0..60 {
            fixture.now += 1000;
            for (id, call) in fixture.step_assembler() {
                probe_count += 1;
                let response = Response {
                    retry_after: retry_after.map(String::from),
                    ..fixture.handle_call(&call)
                };
                fixture.deliver_response(id, &response);
            }
        }
        probe_count
    };
    assert_eq!(
        [None, Some("3"), Some("3600")].map(count_probes_per_minute),
        [60, 20, 20]
    );
}

#[test]
fn second_writer_is_refused() {
    let mut first_writer = create_journaled_fixture(json!({}));
    first_writer.export_spans(&[build_root_span(1, 10)]);
    first_writer.advance_time(1);
    let mut second_writer = Fixture::with_seed(first_writer.settings.clone(), 2);
    second_writer.export_spans(&[build_root_span(2, 20)]);
    for _ in 0..100 {
        (second_writer.now, second_writer.bucket) =
            (first_writer.now, std::mem::take(&mut first_writer.bucket));
        second_writer.advance_time(0);
        (first_writer.now, first_writer.bucket) = (
            first_writer.now + 200,
            std::mem::take(&mut second_writer.bucket),
        );
        first_writer.advance_time(0);
    }
    assert_eq!(
        (
            get_journal_health(&mut first_writer),
            get_journal_health(&mut second_writer)
        ),
        (json!("healthy"), json!("refused"))
    );
    assert_eq!(
        (
            first_writer.ingest.list_all_span_ids(),
            second_writer.ingest.list_all_span_ids()
        ),
        (vec![10], vec![20])
    );
}

#[test]
fn stale_writer_is_fenced() {
    let mut first_writer = create_journaled_fixture(json!({}));
    let mut second_writer = Fixture::with_seed(first_writer.settings.clone(), 2);
    second_writer.bucket = first_writer.bucket.clone();
    second_writer.advance_time(5);
    generate_load(&mut second_writer, 100, 5, |_| {});
    second_writer.advance_time(2000);
    (first_writer.now, first_writer.bucket) = (second_writer.now, second_writer.bucket.clone());
    assert!(export_and_acknowledge_spans(
        &mut first_writer,
        &[build_root_span(1, 10)],
        1
    ));
    assert_eq!(
        (
            get_journal_health(&mut first_writer),
            first_writer.bucket.objects
        ),
        (json!("refused"), second_writer.bucket.objects)
    );
}

#[test]
fn html_response_is_refused_as_journal() {
    let mut fixture = Fixture::new(json!({ "journal": build_journal_config() }));
    for _ in 0..100 {
        for (id, _) in fixture.step_assembler() {
            fixture.deliver_response(
                id,
                &Response {
                    body: b"<html>Sign in</html>".into(),
                    ..build_status_response(200)
                },
            );
        }
    }
    assert!(
        fixture.get_status()["journal"]["last_error"]
            .as_str()
            .unwrap()
            .contains("journal.url")
    );
    assert_eq!(get_journal_health(&mut fixture), "refused");
}

#[test]
fn caller_supplied_ids_are_evicted_last() {
    let mut fixture =
        create_journaled_fixture(json!({ "memory": "1MiB", "retain": "1s", "settle": "1s" }));
    let caller_child = Span {
        parent_span_id: vec![7; 8],
        ..build_root_span(1, 1)
    };
    fixture.export_spans(&[caller_child, build_root_span(2, 2)]);
    for first_trace in (100..20_000).step_by(100) {
        fixture.export_spans(
            &(first_trace..first_trace + 100)
                .map(|trace| build_root_span(trace, trace))
                .collect::<Vec<_>>(),
        );
        fixture.advance_time(2);
    }
    fixture.advance_time(200);
    let mut fixture = restart_and_load_journal(fixture);
    assert_eq!(
        (
            fixture.get_trace_status(1)["continues_because"].clone(),
            fixture.get_trace_status(2)["state"].clone()
        ),
        (json!("forgotten"), json!(null))
    );
}

/// The fixture's state at 1,030 s: trace 1 released; trace 2 delivered; trace 3 open with an edge
/// span, and a span that a later segment added; trace 4 in flight under a continuation id. It has
/// been compacted once. Never regenerate it.
#[test]
fn format_1_journal_loads_completely() {
    let mut fixture = Fixture::new(json!({ "journal": build_journal_config() }));
    (fixture.now, fixture.bucket) = (EPOCH + 1_030_000, Bucket::from_fixture("journal-format-1"));
    let mut fixture = restart_and_load_journal(fixture);
    fixture.export_spans(&[
        build_root_span(1, 10),
        build_span(1, 12, 10),
        build_span(2, 22, 20),
        build_root_span(33, 30),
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
            ingest.list_continuation_span_ids(4)
        ),
        (vec![20, 22], vec![3, 30, 31, 32], vec![40])
    );
    assert_eq!(
        ingest.get_root(3).get_attribute("glassray.customer"),
        Some(&build_string_value("acme"))
    );
    assert!(
        ingest
            .traces
            .keys()
            .any(|id| id.to_string() == "000000000000000451c13468d232c9e9")
    );
    assert_eq!(
        (
            fixture.get_counter(Counter::SpansDuplicate),
            fixture.get_counter(Counter::JournalObjectsDamaged)
        ),
        (1, 0)
    );
}

#[test]
fn kill_right_after_recovery_keeps_trace_ids() {
    let mut fixture = create_journaled_fixture(json!({}));
    fixture.status_for_call = |call| if call.cluster == "journal" { 507 } else { 200 };
    assert!(export_and_acknowledge_spans(
        &mut fixture,
        &[build_root_span(1, 10)],
        30
    ));
    fixture.status_for_call = |_| 200;
    // The process is killed at the first step that reports the journal as healthy, before that
    // step's calls are served.
    loop {
        fixture.now += 100;
        let calls = fixture.step_assembler();
        if fixture.get_gauge(Gauge::JournalFailing) == 0 {
            break;
        }
        for (id, call) in calls {
            let response = fixture.handle_call(&call);
            fixture.deliver_response(id, &response);
        }
    }
    let mut fixture = restart_and_load_journal(fixture);
    fixture.export_spans(&[build_span(1, 11, 10)]);
    fixture.advance_time(10);
    assert_eq!(fixture.ingest.list_span_ids(1), vec![10, 11]);
}

#[test]
fn fully_journaled_trace_keeps_id_in_outage() {
    let mut fixture = create_journaled_fixture(json!({ "settle": "15s" }));
    let now = fixture.now;
    assert!(export_and_acknowledge_spans(
        &mut fixture,
        &[build_root_span(1, 10).with_time_range(now, now)],
        0
    ));
    assert!(export_and_acknowledge_spans(
        &mut fixture,
        &[build_span(1, 11, 10).with_time_range(now, now)],
        0
    ));
    fixture.status_for_call = |call| if call.cluster == "journal" { 503 } else { 200 };
    fixture.advance_time(30);
    assert_eq!(fixture.ingest.list_span_ids(1), [10, 11]);
}

#[test]
fn quick_restart_after_outage_reads_turn_back() {
    let mut fixture = Fixture::new(
        json!({ "journal": build_journal_config(), "runtime": build_runtime_config() }),
    );
    fixture.advance_time(1);
    let started_at = fixture.now;
    let build_step = |id| build_chat_span(1, id, 10).with_time_range(started_at, started_at);
    assert!(export_and_acknowledge_spans(
        &mut fixture,
        &[build_step(11)],
        0
    ));
    fixture.status_for_call = |call| if call.cluster == "journal" { 503 } else { 200 };
    assert!(export_and_acknowledge_spans(
        &mut fixture,
        &[build_step(12)],
        2
    ));

    let mut fixture = restart_and_load_journal(fixture);
    fixture.export_spans(&[build_root_span(1, 10).with_time_range(started_at, fixture.now)]);
    fixture.advance_time(30);
    assert_eq!(fixture.ingest.list_span_ids(1), [10, 11, 12]);
}
