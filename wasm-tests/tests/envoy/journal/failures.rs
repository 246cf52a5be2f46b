//! A journal that is full, unavailable or corrupt.

use std::fs;
use std::slice::from_ref;
use std::time::{Duration, Instant};

use harness::envoy::{Envoy, Signal};

use super::{list_journal_objects, wait_for_journal_health};
use crate::fixture::{Fixture, export_foreign_span, generate_tool_span, generate_turn};

/// Asserts that turns are accepted and delivered during an outage of `duration`, and are journaled
/// after it.
async fn assert_outage_is_lossless(
    duration: Duration,
    cause: &str,
    set_outage: impl Fn(&Envoy, bool),
) {
    let mut fixture = Fixture::start_with_launch(|launch| launch.with_journal()).await;
    let (overlapping_turn, open_turn) =
        (generate_turn(1), generate_turn(2).with_extended_duration());
    fixture.envoy.export_spans(overlapping_turn.steps()).await;
    set_outage(&fixture.envoy, true);
    let start = Instant::now();
    fixture
        .envoy
        .export_spans(&[from_ref(overlapping_turn.root()), open_turn.steps()].concat())
        .await;
    wait_for_journal_health(&fixture.envoy, "failing").await;
    fixture.envoy.wait_for_metric("journal_failing", 1).await;
    fixture.envoy.wait_for_log(&["the journal at", cause]).await;
    fixture.wait_for_complete_trace(&overlapping_turn).await;
    for seed in (3..).take_while(|_| start.elapsed() < duration) {
        fixture
            .wait_for_complete_trace(&fixture.export_turn(seed).await)
            .await;
    }
    set_outage(&fixture.envoy, false);
    wait_for_journal_health(&fixture.envoy, "healthy").await;

    fixture.envoy.restart_process().await;
    fixture.envoy.export_spans(from_ref(open_turn.root())).await;
    export_foreign_span(&fixture.envoy, &generate_tool_span(&overlapping_turn)).await;
    fixture.wait_for_complete_trace(&open_turn).await;
    fixture
        .wait_for_spans(
            &overlapping_turn.trace_id,
            &[
                overlapping_turn.spans.clone(),
                vec![generate_tool_span(&overlapping_turn)],
            ]
            .concat(),
        )
        .await;
}

#[tokio::test]
async fn full_disk_loses_no_span() {
    let set_store_full =
        |envoy: &Envoy, is_full: bool| envoy.limit_object_size(is_full.then_some(0));
    assert_outage_is_lossless(Duration::from_secs(15), "disk is full", set_store_full).await;
}

/// The launcher serves the directory, so its calls hang while it is stopped.
#[tokio::test]
async fn hung_journal_loses_no_span() {
    let set_store_hung = |envoy: &Envoy, is_hung| {
        envoy.signal_launcher(if is_hung { Signal::STOP } else { Signal::CONT })
    };
    assert_outage_is_lossless(
        Duration::from_secs(60),
        "could not be reached",
        set_store_hung,
    )
    .await;
}

#[tokio::test]
async fn corrupt_object_is_skipped_and_reported() {
    let mut fixture = Fixture::start_with_launch(|launch| launch.with_journal()).await;
    let (delivered_turn, open_turn) = (
        fixture.export_turn(1).await,
        generate_turn(2).with_extended_duration(),
    );
    fixture
        .envoy
        .wait_for_state(&delivered_turn.trace_id, "delivered")
        .await;
    fixture.envoy.export_spans(open_turn.steps()).await;
    fixture.envoy.kill_processes();
    let contains_trace_id = |path: &_| {
        fs::read(path)
            .unwrap()
            .windows(16)
            .any(|bytes| bytes == delivered_turn.trace_id)
    };
    let corrupt_path = list_journal_objects(&fixture.envoy)
        .into_iter()
        .find(contains_trace_id)
        .unwrap();
    fs::write(&corrupt_path, &fs::read(&corrupt_path).unwrap()[..500]).unwrap();

    fixture.envoy.restart_process().await;
    fixture.envoy.export_spans(from_ref(open_turn.root())).await;
    export_foreign_span(&fixture.envoy, &generate_tool_span(&delivered_turn)).await;
    fixture
        .envoy
        .wait_for_metric("journal_objects_damaged", 1)
        .await;
    fixture
        .envoy
        .wait_for_log(&[
            "damaged",
            corrupt_path.file_name().unwrap().to_str().unwrap(),
        ])
        .await;
    fixture.envoy.flush_traces().await;
    let store = fixture.ingest.lock_store();
    assert_eq!(
        (
            store.count_complete_turns(&[open_turn, delivered_turn.clone()]),
            store.list_continuations(&delivered_turn.trace_id).len()
        ),
        (2, 1)
    );
}
