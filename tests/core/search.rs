//! Finding traces by a trace id, a turn id or a session id.

use serde_json::{Value, json};
use wholetrace::sharing::message::{QueryKind, Search};

use crate::fixture::*;
use crate::spans::*;

fn run_search(fixture: &mut Fixture, text: &str) -> Value {
    fixture.send_query(QueryKind::Find(Search {
        search_text: text.into(),
        shard: None,
    }));
    serde_json::from_slice(&fixture.poll_reply().unwrap().body).unwrap()
}

/// Returns the trace id and state of each match.
fn find_traces(fixture: &mut Fixture, text: &str) -> Vec<(Value, Value)> {
    let search_result = run_search(fixture, text);
    search_result["traces"]
        .as_array()
        .unwrap()
        .iter()
        .map(|summary| (summary["trace_id"].clone(), summary["state"].clone()))
        .collect()
}

fn build_match(trace: u64, state: &str) -> (Value, Value) {
    (json!(build_trace_id(trace)), json!(state))
}

fn set_session_id(mut span: Span, session: &str) -> Span {
    span.attributes
        .retain(|pair| pair.key != "gen_ai.conversation.id");
    span.with_attribute("gen_ai.conversation.id", build_string_value(session))
}

#[test]
fn released_trace_is_searchable_after_restart() {
    let mut fixture =
        Fixture::new(json!({"journal": {"cluster": "journal", "url": "http://bucket/state"}}));
    fixture.advance_time(1);
    fixture.export_spans(&[
        build_chat_span(1, 11, 10),
        build_root_span(1, 10),
        set_session_id(build_root_span(1, 15), "other"),
    ]);
    fixture.advance_time(10);
    fixture.advance_time(1000);
    fixture.export_spans(&[build_chat_span(2, 21, 20)]);
    fixture.advance_time(10);
    for stage in 0..3 {
        assert_eq!(
            find_traces(&mut fixture, "session/1"),
            [build_match(2, "open"), build_match(1, "released")],
            "stage {stage}"
        );
        for id in ["other", "10", &build_trace_id(1).to_string()] {
            assert_eq!(
                find_traces(&mut fixture, id),
                [build_match(1, "released")],
                "{id} at stage {stage}"
            );
        }
        assert_eq!(
            (
                find_traces(&mut fixture, "20"),
                find_traces(&mut fixture, "session")
            ),
            (vec![build_match(2, "open")], vec![])
        );
        match stage {
            0 => fixture.hand_over_state(2),
            _ => fixture = fixture.restart_assembler(),
        }
        fixture.advance_time(10);
    }
}

#[test]
fn reopened_trace_keeps_session() {
    let mut fixture = Fixture::new(json!({}));
    fixture.export_spans(&[build_root_span(1, 10)]);
    fixture.advance_time(10);
    fixture.advance_time(1000);
    fixture.export_spans(&[build_span(1, 12, 10)]);
    assert_eq!(
        find_traces(&mut fixture, "session/1"),
        [build_match(1, "settling")]
    );
}

#[test]
fn sampled_out_turn_is_found_as_skipped() {
    let mut fixture = Fixture::new(json!({"sample": {"rate": 0.0}}));
    fixture.export_spans(&[build_root_span(1, 10)]);
    fixture.advance_time(10);
    fixture.advance_time(4000);
    assert_eq!(fixture.get_status()["held"]["traces"], 0);
    assert_eq!(find_traces(&mut fixture, "10"), [build_match(1, "skipped")]);
}

#[test]
fn session_search_returns_newest_hundred() {
    let mut fixture = Fixture::new(json!({}));
    for trace in 1..=150 {
        fixture.export_spans(&[build_chat_span(trace, 1000 + trace, trace)]);
        fixture.now += 1000;
    }
    let expected_matches: Vec<_> = (51..=150)
        .rev()
        .map(|trace| build_match(trace, "open"))
        .collect();
    assert_eq!(
        (
            find_traces(&mut fixture, "session/1"),
            &run_search(&mut fixture, "session/1")["has_more"]
        ),
        (expected_matches, &json!(true))
    );
}

#[test]
fn unknown_trace_message_mentions_eviction() {
    let message = Fixture::new(json!({})).get_trace_status(1)["message"].to_string();
    assert!(
        message.contains("evicted") && !message.contains("since it started"),
        "{message}"
    );
}
