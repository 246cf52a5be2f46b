//! An ingest URL that points to a different service.

use stand_ins::glassray::IngestFault;
use stand_ins::turn::{TurnGenerator, TurnShape};
use stand_ins::wait::wait_until;

use crate::fixture::{Fixture, assert_turns_are_complete, collect_spans, sleep_past_settle};

/// Asserts that all spans are retained and health is bad while every request gets `fault`, and that
/// all are delivered afterwards.
async fn assert_fault_is_lossless(fault: IngestFault, status: &str) {
    let fixture = Fixture::start_with_defaults().await;
    fixture.ingest.inject_faults(move |_| Some(fault));
    let turns = TurnGenerator::new(1).generate_turns(10, &TurnShape::default());
    fixture.envoy.export_spans(&collect_spans(&turns)).await;
    wait_until("the first requests", async || {
        !fixture.ingest.lock_store().attempts.is_empty()
    })
    .await;
    sleep_past_settle().await;
    assert_eq!(
        (
            fixture.envoy.get_metric("spans_held").await,
            fixture.envoy.get_metric("spans_delivered").await
        ),
        (60, 0)
    );
    fixture.envoy.wait_for_log(&[status, "ingest.url"]).await;
    let ingest = &fixture.envoy.get_status().await["ingest"];
    assert!(
        ingest["healthy"] == false && ingest["last_error"].to_string().contains("ingest.url"),
        "{ingest}"
    );
    assert_eq!(fixture.envoy.get_metric("ingest_healthy").await, 0);

    fixture.ingest.inject_faults(|_| None);
    fixture.envoy.flush_traces().await;
    assert_turns_are_complete(&fixture.ingest, &turns).await;
    fixture.envoy.wait_for_metric("ingest_healthy", 1).await;
}

#[tokio::test]
async fn constant_400_loses_no_span() {
    assert_fault_is_lossless(IngestFault::Status(400), "400").await;
}

#[tokio::test]
async fn login_page_is_not_acknowledgement() {
    assert_fault_is_lossless(IngestFault::LoginPage, "200").await;
}

#[tokio::test]
async fn untried_ingest_is_not_healthy() {
    let fixture = Fixture::start_with_defaults().await;
    let ingest = &fixture.envoy.get_status().await["ingest"];
    assert!(
        ingest["healthy"] == false && ingest["health"] == "untried",
        "{ingest}"
    );
    assert_eq!(fixture.envoy.get_metric("ingest_healthy").await, 0);
}
