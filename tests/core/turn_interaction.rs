//! Turns that a user pauses or steers.

use serde_json::json;

use crate::fixture::*;
use crate::spans::*;

fn build_marker(id: u64, turn: u64, name: &str) -> Span {
    Span {
        name: name.into(),
        ..build_turn_span(1, id, turn, name)
    }
}

#[test]
fn trace_pauses_when_all_open_turns_pause() {
    let mut fixture = Fixture::new(json!({}));
    for (span, state) in [
        (build_chat_span(1, 11, 10), "open"),
        (build_marker(12, 10, "turn.paused"), "paused"),
        (build_chat_span(1, 21, 20), "open"),
        (build_root_span(1, 20), "paused"),
        (build_marker(13, 10, "command.approve"), "open"),
    ] {
        fixture.export_spans(&[span]);
        fixture.advance_time(1000);
        fixture.hand_over_state(2);
        assert_eq!(fixture.get_trace_status(1)["state"], state);
    }
}

#[test]
fn caller_span_waits_for_paused_turn() {
    let mut fixture = Fixture::new(json!({}));
    fixture.export_spans(&[build_span(1, 3, 0)]);
    fixture.export_spans(&[build_marker(11, 10, "turn.paused")]);
    fixture.advance_time(1000);
    assert_eq!(
        (
            fixture.ingest.request_count,
            fixture.ingest.list_span_ids(1)
        ),
        (1, vec![3, 11])
    );
}

#[test]
fn queued_turn_joins_delivered_command_trace() {
    let mut fixture = Fixture::new(json!({}));
    fixture.post_batch(build_edge_batch(1, 2)).unwrap();
    fixture.export_spans(&[build_span(1, 3, 0)]);
    fixture.advance_time(86_400);
    assert_eq!(
        [
            &fixture.get_status()["oldest"],
            &fixture.get_trace_status(1)["state"]
        ],
        [&json!([]), &json!("delivered")]
    );
    fixture.export_spans(&[build_root_span(1, 10)]);
    fixture.advance_time(10);
    assert_eq!(fixture.ingest.list_span_ids(1), [2, 3, 10]);
}

#[test]
fn steered_turn_backfills_original_input() {
    let build_root_with_input = |trace, input_text| {
        build_root_span(trace, 10)
            .with_attribute("gen_ai.input.messages", build_string_value(input_text))
    };
    let responders: [fn(&wholetrace::http::Call) -> u32; 2] = [
        |_| 200,
        |call| if call.cluster == "ingest" { 200 } else { 401 },
    ];
    for (responder, expected_input) in responders.into_iter().zip(["first", "second"]) {
        let mut fixture = Fixture::new(json!({"runtime": build_runtime_config()}));
        fixture.status_for_call = responder;
        fixture.export_spans(&[build_chat_span(1, 11, 10)]);
        fixture.record_spans(&[build_root_with_input(1, "first")]);
        fixture
            .post_batch(build_batch(&[build_root_with_input(2, "second")]))
            .unwrap();
        fixture.advance_time(10);
        let root = fixture.ingest.get_root(1);
        assert_eq!(
            (
                root.get_attribute("input.value"),
                root.get_attribute("wholetrace.partial")
            ),
            (Some(&build_string_value(expected_input)), None)
        );
    }
}
