//! Pushes after a trace's first: repeats, later turns, and state merged from a handover.

use prost::Message as _;
use serde_json::json;
use wholetrace::assembler::Assembler;
use wholetrace::metrics::{Counter, Gauge};
use wholetrace::sharing::message::Message;
use wholetrace::store::{PlanOptions, TraceStore};
use wholetrace::time::Instant;

use crate::fixture::*;
use crate::spans::*;

#[test]
fn only_possibly_reordered_push_is_repeated() {
    for has_new_span in [true, false] {
        let mut fixture = Fixture::new(json!({}));
        fixture.export_spans(&[build_root_span(1, 10)]);
        fixture.now += 6000;
        let (id, unanswered_call) = fixture.step_assembler().remove(0);
        fixture.export_spans(&[if has_new_span {
            build_span(1, 11, 10)
        } else {
            build_root_span(1, 10)
        }]);
        fixture.now += 30_000;
        fixture.deliver_response(id, &build_status_response(504));
        fixture.advance_time(5);
        fixture.handle_call(&unanswered_call);
        assert_eq!(
            fixture.get_trace_status(1)["state"],
            if has_new_span {
                "settling"
            } else {
                "delivered"
            }
        );
        fixture.advance_time(30);
        assert_eq!(
            (
                fixture.ingest.list_span_ids(1).len(),
                fixture.ingest.request_count
            ),
            if has_new_span { (2, 3) } else { (1, 2) }
        );
    }
}

#[test]
fn possibly_stored_spans_survive_refusal() {
    let mut fixture = Fixture::new(json!({}));
    fixture.export_spans(&[build_root_span(1, 10)]);
    fixture.now += 6000;
    let (id, unanswered_call) = fixture.step_assembler().remove(0);
    fixture.handle_call(&unanswered_call);
    fixture.deliver_response(id, &build_status_response(503));
    fixture.status_for_call = |call| {
        if group_and_validate_traces(call).contains_key(&build_trace_id(1)) {
            400
        } else {
            200
        }
    };
    for other_trace in 2..28 {
        fixture.export_spans(&[build_root_span(other_trace, other_trace)]);
        fixture.advance_time(3600);
    }
    assert_eq!(fixture.get_counter(Counter::SpansDroppedExpired), 1);
    fixture.status_for_call = |_| 200;
    fixture.export_spans(&[build_span(1, 11, 10)]);
    fixture.advance_time(10);
    assert_eq!(
        (
            fixture.ingest.list_span_ids(1),
            fixture.ingest.list_continuation_span_ids(1)
        ),
        (vec![10], vec![11])
    );
}

#[test]
fn busy_trace_has_bounded_latency_and_bytes() {
    for interval_seconds in [1, 7, 400] {
        let mut fixture = Fixture::new(json!({ "assemble": { "idle": "5m" } }));
        let (mut received_bytes, mut ended_turns) = (0, Vec::new());
        for turn in (10..)
            .step_by(10)
            .take(if interval_seconds == 1 { 1500 } else { 60 })
        {
            // Each turn ends only after the next has begun.
            let spans = [
                build_chat_span(1, turn + 11, turn + 10).with_padding(300),
                build_root_span(1, turn),
            ];
            received_bytes += spans.iter().map(Span::encoded_len).sum::<usize>();
            fixture.export_spans(&spans[usize::from(interval_seconds > 1)..]);
            ended_turns.push((fixture.now, turn));
            fixture.advance_time(interval_seconds);
            let overdue_turn = ended_turns
                .iter()
                .rfind(|(ended_at, _)| ended_at + 300_000 <= fixture.now)
                .filter(|_| turn % 70 == 0);
            assert!(
                overdue_turn
                    .is_none_or(|(_, turn)| fixture.ingest.list_all_span_ids().contains(turn)),
                "overdue turn {overdue_turn:?} was not pushed"
            );
        }
        let stored_ids = fixture.ingest.list_all_span_ids();
        assert!(
            stored_ids.windows(2).all(|pair| pair[0] != pair[1]),
            "a span is stored twice"
        );
        for spans in fixture.ingest.traces.values() {
            let has_span =
                |id| crate::fixture::iter_original_spans(spans).any(|span| span.id() == id);
            assert!(
                crate::fixture::iter_original_spans(spans)
                    .all(|span| span.id() % 10 != 1 || has_span(span.id() - 1)),
                "a turn was split across trace ids"
            );
        }
        assert!(fixture.ingest.erased_span_ids.is_empty());
        assert!(
            fixture.ingest.span_bytes <= 5 * received_bytes,
            "pushed {} bytes, over 5 times received_bytes={received_bytes}",
            fixture.ingest.span_bytes
        );
    }
}

#[test]
fn abandoned_turn_is_released_after_one_week() {
    let mut fixture = Fixture::new(json!({}));
    fixture.export_spans(&[build_chat_span(1, 11, 10)]);
    fixture.advance_time(6 * 86_400);
    assert_eq!(
        (
            fixture.ingest.list_span_ids(1),
            fixture.get_gauge(Gauge::TracesHeld)
        ),
        (vec![11], 1)
    );
    fixture.advance_time(2 * 86_400);
    assert_eq!(fixture.get_gauge(Gauge::TracesHeld), 0);
}

#[test]
fn merged_incomplete_turn_is_backfilled() {
    let mut fixture = Fixture::new(json!({ "runtime": build_runtime_config() }));
    fixture.export_spans(&[build_chat_span(1, 11, 10)]);
    fixture.advance_time(1000);
    assert_eq!(fixture.get_counter(Counter::Backfills), 1);

    fixture.record_spans(&[build_chat_span(1, 12, 10), build_root_span(1, 10)]);
    fixture.ledger.record_refusal(Instant(fixture.now));
    let mut other_assembler = Assembler::new(fixture.settings.clone(), 2);
    other_assembler.observe_ledger(&fixture.ledger);
    other_assembler.handle_message(
        &Message::from_batch(build_batch(&[build_root_span(1, 10)])).bytes,
        Instant(fixture.now),
    );
    fixture.merge_assembler(other_assembler);
    fixture.advance_time(10);
    assert_eq!(fixture.ingest.list_span_ids(1), [10, 11, 12]);
}

#[test]
fn trimming_preserves_span_order() {
    let mut store = TraceStore::new(build_settings(json!({})), 1);
    store.insert_exported_spans(
        build_batch(&[11, 12, 13, 14].map(|id| build_chat_span(1, id, 10))).as_view(),
        Instant(EPOCH),
    );
    store.trim_span(
        build_trace_id(1),
        wholetrace::ids::Id(11u64.to_be_bytes()),
        10_000,
        Instant(EPOCH),
    );
    store.start_flush(false, Instant(EPOCH));
    let ((id, reason), mut request) = (
        store.find_next_ready_trace(Instant(EPOCH)).unwrap(),
        Vec::new(),
    );
    let options = PlanOptions {
        may_be_on_peer: false,
        is_journal_behind: false,
        ingest_limit: usize::MAX,
        push_bounds: None,
    };
    store
        .start_push(
            id,
            reason,
            options,
            &mut request,
            &mut Default::default(),
            Instant(EPOCH),
        )
        .unwrap();
    let sent_ids: Vec<_> = iter_original_spans(&decode_spans(&request))
        .map(Span::id)
        .filter(|id| *id != 11)
        .collect();
    assert_eq!(sent_ids, [12, 13, 14]);
}
