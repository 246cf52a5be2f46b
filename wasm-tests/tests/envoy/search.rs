//! `GET /wholetrace/find`.

use std::time::{Duration, Instant};

use harness::cpu::reserve_cpu;
use harness::envoy::{Envoy, LaunchConfig};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::{Value, json};
use stand_ins::http::find_free_port;
use stand_ins::otlp::{WireFormat, build_runtime_export, format_traceparent, to_hex};
use stand_ins::turn::{ContentFormat, TurnGenerator, TurnShape};

use crate::fixture::{Fixture, assert_turns_are_complete, collect_spans};
use crate::fleet::Fleet;

pub fn build_find_path(id: &str) -> String {
    format!(
        "/wholetrace/find?q={}",
        utf8_percent_encode(id, NON_ALPHANUMERIC)
    )
}

pub fn build_trace_path(trace_id: &[u8]) -> String {
    format!("/wholetrace/traces/{}", to_hex(trace_id))
}

/// The ids of the traces that are found, sorted.
async fn find_trace_ids(proxy: &Envoy, id: &str) -> Vec<String> {
    let search_result = proxy
        .build_call("GET", &build_find_path(id))
        .send_request()
        .await
        .parse_json();
    assert_eq!(search_result["error"], Value::Null);
    let traces = search_result["traces"]
        .as_array()
        .unwrap_or_else(|| panic!("{search_result}"));
    sort_ids(
        traces
            .iter()
            .map(|trace| trace["trace_id"].as_str().unwrap().into()),
    )
}

fn sort_ids(ids: impl Iterator<Item = String>) -> Vec<String> {
    let mut ids: Vec<_> = ids.collect();
    ids.sort();
    ids
}

#[tokio::test]
async fn released_trace_is_searchable_after_kill() {
    let mut fixture = Fixture::start_with_launch(|launch| {
        launch
            .with_journal()
            .with_config(json!({"assemble": {"retain": "1s"}}))
    })
    .await;
    let turn =
        TurnGenerator::new(1).generate_session_turn("users/Zoë & co+1", &TurnShape::default());
    fixture.envoy.export_spans(&turn.spans).await;
    fixture
        .envoy
        .wait_for_state(&turn.trace_id, "released")
        .await;
    // The acknowledgement of this export implies that the release is journaled.
    fixture.export_turn(2).await;
    fixture.envoy.restart_process().await;
    let (id, header) = (
        to_hex(&turn.trace_id),
        format_traceparent(&turn.trace_id, &turn.root().span_id),
    );
    for search_text in [
        id.to_uppercase(),
        header.to_uppercase(),
        format!("traceresponse: {header}\r\n"),
        turn.id.to_uppercase(),
        format!(" \"{}\" ", turn.id),
        turn.session.clone(),
    ] {
        assert_eq!(
            find_trace_ids(&fixture.envoy, &search_text).await,
            [&*id],
            "{search_text}"
        );
    }
    let form_result = fixture
        .envoy
        .build_call("GET", "/wholetrace/find?q=users%2FZo%C3%AB+%26+co%2B1")
        .send_request()
        .await
        .parse_json();
    let search_result = &form_result["traces"][0];
    assert_eq!(
        [
            &search_result["matched"],
            &search_result["state"],
            &search_result["spans"]
        ],
        [&json!("session"), &json!("released"), &json!(6)]
    );
    assert_eq!(find_trace_ids(&fixture.envoy, "users/Zoë").await, [""; 0]);
    for query in [
        "",
        "?q=",
        "?q=+",
        "?id=1",
        &format!("?q={}", "x".repeat(2000)),
    ] {
        assert_eq!(
            fixture
                .envoy
                .build_call("GET", &format!("/wholetrace/find{query}"))
                .send_request()
                .await
                .status,
            400,
            "{query}"
        );
    }
}

#[tokio::test]
async fn session_search_spans_all_assemblers() {
    let fleet = Fleet::start_proxies(1, 3, "assembler", |launch| launch).await;
    let mut generator = TurnGenerator::new(1);
    let turns: Vec<_> = (0..40)
        .map(|index| {
            generator.generate_session_turn(["a/b", "c"][index % 2], &TurnShape::default())
        })
        .collect();
    fleet.edges[0].export_spans(&collect_spans(&turns)).await;
    assert_turns_are_complete(&fleet.ingest, &turns).await;
    for proxy in fleet.edges.iter().chain(&fleet.owners) {
        assert_eq!(
            find_trace_ids(proxy, "a/b").await,
            sort_ids(turns.iter().step_by(2).map(|turn| to_hex(&turn.trace_id)))
        );
        for turn in &turns[..4] {
            assert_eq!(
                find_trace_ids(proxy, &turn.id).await,
                [to_hex(&turn.trace_id)]
            );
        }
    }
    for owner in &fleet.owners {
        assert_ne!(owner.get_status().await["held"]["traces"], 0);
    }
}

#[tokio::test]
async fn search_without_assemblers_returns_503() {
    let edge =
        Envoy::start_process(&LaunchConfig::new("edge").with_assemblers(&[find_free_port()])).await;
    let reply = edge
        .build_call("GET", &build_find_path("s"))
        .send_request()
        .await;
    assert!(
        reply.status == 503 && reply.to_text().contains("WHOLETRACE_ASSEMBLERS"),
        "{reply:?}"
    );
}

#[tokio::test]
async fn search_among_100k_traces_is_fast() {
    let _cpu = reserve_cpu().await;
    let fixture = Fixture::start_with_config(json!({"assemble": {"memory": "512MiB"}})).await;
    let (mut generator, shape) = (
        TurnGenerator::new(1),
        TurnShape {
            step_count: 1,
            content: ContentFormat::Off,
            ..TurnShape::default()
        },
    );
    for _ in 0..100 {
        let session = |index| if index == 0 { "few" } else { "many" };
        let steps = (0..1000).map(|index| {
            generator
                .generate_session_turn(session(index), &shape)
                .spans
                .remove(0)
        });
        fixture
            .envoy
            .send_export_with_format(
                WireFormat::Protobuf,
                &build_runtime_export(&steps.collect::<Vec<_>>()),
            )
            .await;
    }
    fixture.envoy.wait_for_metric("traces_held", 100_000).await;
    for (session, expected_count) in [("few", 100), ("many", 100), ("none", 0)] {
        // The minimum of many samples, since the machine is shared.
        let mut min_latency = Duration::MAX;
        for _ in 0..30 {
            let start = Instant::now();
            assert_eq!(
                find_trace_ids(&fixture.envoy, session).await.len(),
                expected_count
            );
            min_latency = min_latency.min(start.elapsed());
        }
        assert!(
            min_latency < Duration::from_millis(25),
            "{session} took {min_latency:?}"
        );
    }
}
