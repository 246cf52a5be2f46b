//! Duplicate exports of a span, and different spans with the same span id.

use serde_json::json;
use wholetrace::metrics::Counter;

use crate::fixture::*;
use crate::spans::*;

fn build_unended_span(id: u64) -> Span {
    build_chat_span(1, id, 10)
}

fn build_ended_span(id: u64) -> Span {
    build_chat_span(1, id, 10)
        .with_time_range(EPOCH + 1, EPOCH + 9)
        .with_attribute("error.type", build_string_value("boom"))
}

#[test]
fn ended_duplicate_replaces_delivered_span() {
    let mut fixture = Fixture::new(json!({}));
    fixture.export_spans(&[build_unended_span(11), build_root_span(1, 10)]);
    fixture.advance_time(10);
    fixture.export_spans(&[build_ended_span(11), build_unended_span(11)]);
    fixture.advance_time(10);
    let stored_span = fixture.ingest.traces[&build_trace_id(1)]
        .iter()
        .find(|span| span.id() == 11)
        .unwrap();
    assert_eq!(
        stored_span.get_attribute("error.type"),
        Some(&build_string_value("boom"))
    );
    assert_eq!(
        (
            fixture.ingest.list_span_ids(1),
            fixture.ingest.request_count,
            fixture.get_counter(Counter::SpansDuplicate)
        ),
        (vec![10, 11], 2, 1)
    );
}

#[test]
fn ended_duplicate_of_released_span_is_sent() {
    let mut fixture = Fixture::new(json!({}));
    fixture.export_spans(&[build_unended_span(11), build_root_span(1, 10)]);
    fixture.advance_time(1000);
    fixture.hand_over_state(2);
    fixture.export_spans(&[build_unended_span(11)]);
    fixture.advance_time(10);
    assert_eq!(fixture.ingest.request_count, 1);
    for _ in 0..2 {
        fixture.export_spans(&[build_ended_span(11)]);
        fixture.advance_time(1000);
        assert_eq!(
            (
                fixture.ingest.list_span_ids(1),
                fixture.ingest.list_continuation_span_ids(1),
                fixture.ingest.request_count
            ),
            (vec![10, 11], vec![11], 2)
        );
    }
}
