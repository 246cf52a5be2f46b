//! The status's verdict on the feed's turns, and the isolation of reads that fail.

use std::slice::from_ref;
use std::time::{Duration, Instant};

use harness::cpu::reserve_cpu;
use harness::envoy::{Discovery, Envoy, LaunchConfig, Signal};
use serde_json::{Value, json};
use stand_ins::runtime::ReadFault;
use stand_ins::turn::{Turn, TurnGenerator, TurnShape};
use stand_ins::wait::{wait_until, wait_until_some};

use crate::fixture::{Fixture, assert_turns_are_complete, collect_spans};
use crate::pushes::build_upgraded_module;

async fn start_with_feed_following(
    configure_launch: impl FnOnce(LaunchConfig) -> LaunchConfig,
) -> Fixture {
    let fixture = Fixture::start_with_launch(|launch| {
        configure_launch(launch.with_journal().with_backfill(true))
    })
    .await;
    wait_for_feed(&fixture.envoy).await;
    fixture
}

/// Returns the first status for which `condition` holds.
async fn wait_for_status(
    envoy: &Envoy,
    description: &str,
    condition: impl Fn(&Value) -> bool,
) -> Value {
    wait_until_some(description, async || {
        Some(envoy.get_status().await).filter(&condition)
    })
    .await
}

async fn wait_for_feed(envoy: &Envoy) -> Value {
    wait_for_status(envoy, "the feed", |status| {
        status["feed"]["health"] == "following"
    })
    .await
}

async fn wait_for_turn_count(envoy: &Envoy, name: &str, count: usize) -> Value {
    wait_for_status(envoy, &format!("{count} turns {name}"), |status| {
        status["feed"]["turns"][name] == count
    })
    .await
}

fn get_headline(status: &Value) -> &str {
    status["completeness"]["message"].as_str().unwrap()
}

fn count_reads(fixture: &Fixture, turn: &Turn) -> usize {
    fixture
        .runtime
        .list_requests()
        .iter()
        .filter(|request| request.uri().path().contains(&turn.id))
        .count()
}

#[tokio::test]
async fn missing_turn_survives_restart_and_handover() {
    let mut fixture =
        start_with_feed_following(|launch| launch.with_discovery(Discovery::Listeners)).await;
    let turn = TurnGenerator::new(1).generate_turn(&TurnShape::default());
    fixture
        .runtime
        .set_read_fault(&turn, Some(ReadFault::Status(404)));
    fixture.runtime.record_in_feed(from_ref(&turn));
    wait_for_turn_count(&fixture.envoy, "missing", 1).await;
    fixture.runtime.set_read_fault(&turn, None);
    let assert_turns_are_missing = |status: Value| {
        assert_eq!(status["completeness"]["verdict"], "incomplete", "{status}");
        assert_eq!(status["feed"]["turns"]["missing"], 1);
        assert_eq!(status["feed"]["missing_turns"][0]["turn"], turn.id);
    };

    fixture.envoy.signal_launcher_and_wait(Signal::TERM).await;
    fixture.envoy.restart_process().await;
    assert_turns_are_missing(wait_for_feed(&fixture.envoy).await);

    let module = build_upgraded_module(1);
    fixture
        .envoy
        .push_config(
            &fixture
                .envoy
                .launch
                .clone()
                .with_env("WHOLETRACE_WASM", module.path().display()),
        )
        .await;
    fixture.envoy.wait_for_metric("handovers", 1).await;
    assert_turns_are_missing(wait_for_feed(&fixture.envoy).await);

    let resend = fixture
        .envoy
        .build_call("POST", "/wholetrace/backfill")
        .with_json(&json!({"since": "1h"}));
    assert_eq!(resend.send_request().await.status, 202);
    let status = wait_for_turn_count(&fixture.envoy, "recovered", 1).await;
    assert_eq!(status["completeness"]["verdict"], "complete");
    assert_eq!(
        fixture.ingest.lock_store().count_missing_spans(&turn.spans),
        0
    );
}

#[tokio::test]
async fn unlisted_turns_are_counted() {
    let fixture = start_with_feed_following(|launch| launch).await;
    let turns = TurnGenerator::new(1).generate_turns(5, &TurnShape::default());
    fixture.runtime.record_in_feed(&turns[..2]);
    fixture.envoy.export_spans(&collect_spans(&turns)).await;
    wait_for_turn_count(&fixture.envoy, "delivered", 2).await;

    let is_reported = |status: &Value| status["completeness"]["verdict"] == "unknown";
    let status =
        wait_for_status(&fixture.envoy, "a verdict other than complete", is_reported).await;
    assert_eq!(status["feed"]["unlisted_turns"], 3);
    let headline = get_headline(&status);
    assert!(
        headline.contains("3 turns") && headline.contains(status["feed"]["url"].as_str().unwrap()),
        "{headline}"
    );
}

#[tokio::test]
async fn headline_reports_ingest_outage() {
    let mut fixture = start_with_feed_following(|launch| launch).await;
    fixture.ingest.stop_server().await;
    let turns = TurnGenerator::new(1).generate_turns(30, &TurnShape::default());
    fixture.runtime.record_in_feed(&turns);
    fixture.envoy.export_spans(&collect_spans(&turns)).await;
    wait_for_status(&fixture.envoy, "a failed push", |status| {
        status["ingest"]["health"] == "failing"
    })
    .await;

    let status = wait_for_turn_count(&fixture.envoy, "waiting", 30).await;
    let headline = get_headline(&status);
    assert_eq!(status["completeness"]["verdict"], "pending");
    assert!(
        headline.starts_with("Ingest outage") && headline.contains("30 of 30"),
        "{headline}"
    );
    assert!(headline.contains("could not be reached"), "{headline}");

    fixture.ingest.resume_server().await;
    let status = wait_for_turn_count(&fixture.envoy, "delivered", 30).await;
    assert_eq!(
        get_headline(&status),
        "Every turn that the Runtime ran has arrived."
    );
}

#[tokio::test]
async fn failing_reads_delay_no_other_turn() {
    let fixture = start_with_feed_following(|launch| launch).await;
    let turns = TurnGenerator::new(1).generate_turns(120, &TurnShape::default());
    let (unreadable_turns, readable_turns) = turns.split_at(20);
    for (turn, status) in unreadable_turns
        .iter()
        .zip([500, 503, 400, 403, 429].into_iter().cycle())
    {
        fixture
            .runtime
            .set_read_fault(turn, Some(ReadFault::Status(status)));
    }
    fixture.runtime.record_in_feed(&turns);
    wait_until("the first read", async || fixture.runtime.count_reads() > 0).await;
    let first_read_at = Instant::now();
    assert_turns_are_complete(&fixture.ingest, readable_turns).await;
    assert!(
        first_read_at.elapsed() < Duration::from_secs(30),
        "recovery took {:?}",
        first_read_at.elapsed()
    );

    let status = wait_for_turn_count(&fixture.envoy, "recovered", 100).await;
    assert_eq!(status["feed"]["turns"]["waiting"], 20);
    let max_read_count = unreadable_turns
        .iter()
        .map(|turn| count_reads(&fixture, turn))
        .max();
    assert!(
        max_read_count <= Some(8),
        "one turn was read {max_read_count:?} times"
    );
}

#[tokio::test]
async fn oversized_turn_is_read_only_once() {
    let _cpu = reserve_cpu().await;
    let fixture = start_with_feed_following(|launch| {
        launch.with_config(json!({"receive": {"max_body": "1MiB"}}))
    })
    .await;
    let mut generator = TurnGenerator::new(1);
    // The second is also over the 32 MiB at which Envoy resets a call by default.
    let turns = [2 << 20, 40 << 20].map(|size| {
        let mut turn = generator.generate_turn(&TurnShape::default());
        turn.spans[0].name = "x".repeat(size);
        turn
    });
    fixture.runtime.record_in_feed(&turns);

    let status = wait_for_turn_count(&fixture.envoy, "missing", 2).await;
    assert_eq!(
        turns.each_ref().map(|turn| count_reads(&fixture, turn)),
        [1, 1]
    );
    assert_eq!(status["completeness"]["verdict"], "incomplete");
    assert!(
        get_headline(&status).contains("receive.max_body"),
        "{status}"
    );
}
