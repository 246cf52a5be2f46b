//! What the Runtime does with an export that is refused, and what can still be read afterwards.

use std::time::Duration;

use stand_ins::http::get_header;
use stand_ins::wait::wait_until;

use crate::support::{Caller, Collector, Fixture, Session, lock_fixture};

/// Runs a turn whose root is refused with `status`, until the Runtime has dropped that export.
/// Returns the turn's id.
async fn drop_root(fixture: &Fixture, session: &Session, status: u16) -> String {
    let caller = Caller::generate_caller();
    let turn_id = session.start_turn(&caller).await;
    fixture.collector.refuse_root(&turn_id, status);
    fixture
        .model
        .take_request(&caller.text)
        .await
        .reply_with_text("Done.");
    wait_until("an export of the root", async || {
        !fixture.collector.list_root_attempts(&turn_id).is_empty()
    })
    .await;
    // The Runtime posts one export at a time, so a later turn arrives only after it has dropped
    // this one.
    fixture
        .collector
        .wait_for_turn(&session.run_short_turn().await)
        .await;
    turn_id
}

fn list_retry_delays(collector: &Collector, turn_id: &str) -> Vec<Duration> {
    let attempts = collector.list_root_attempts(turn_id);
    attempts
        .array_windows()
        .map(|[earlier_attempt, later_attempt]| {
            later_attempt.received_at - earlier_attempt.received_at
        })
        .collect()
}

#[tokio::test]
async fn dropped_export_is_readable_after_three_retries() {
    let (fixture, _guard) = lock_fixture().await;
    let session = Session::open_conversation(fixture).await;
    let turn_id = drop_root(fixture, &session, 503).await;

    let delays = list_retry_delays(&fixture.collector, &turn_id);
    assert_eq!(delays.len(), 3, "{delays:?}");
    for (delay, minimum_millis) in delays.iter().zip([490, 990, 1990]) {
        assert!(delay.as_millis() >= minimum_millis, "{delays:?}");
    }
    let attempts = fixture.collector.list_root_attempts(&turn_id);
    assert!(
        attempts
            .iter()
            .all(|attempt| attempt.spans == attempts[0].spans)
    );
    let format =
        ["content-type", "content-encoding"].map(|name| get_header(&attempts[0].headers, name));
    assert_eq!(format, ["application/json", ""]);

    session.wait_for_feed_status(&turn_id, "completed").await;
    assert_eq!(
        fixture.read_turn(&session.id, &turn_id).await.last(),
        attempts[0].spans.last()
    );
}

#[tokio::test]
async fn export_is_not_retried_after_400() {
    let (fixture, _guard) = lock_fixture().await;
    let turn_id = drop_root(fixture, &Session::open_conversation(fixture).await, 400).await;
    assert_eq!(fixture.collector.list_root_attempts(&turn_id).len(), 1);
}
