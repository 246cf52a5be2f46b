//! An ingest that fails some traces and accepts the others.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use serde_json::json;
use stand_ins::glassray::IngestFault;
use stand_ins::turn::{TurnGenerator, TurnShape};
use stand_ins::wait::wait_until;

use crate::fixture::{Fixture, assert_turns_are_complete, collect_spans};

#[tokio::test]
async fn blocked_traces_delay_no_others() {
    /// Allows for `settle` and a loaded machine. A backoff of the whole ingest for each blocked
    /// trace exceeds it.
    const MAX_DELAY: Duration = Duration::from_secs(15);
    let fixture = Fixture::start_with_defaults().await;
    let turns = TurnGenerator::new(1).generate_turns(480, &TurnShape::default());
    let blocked_ids: HashSet<_> = turns
        .iter()
        .step_by(20)
        .map(|turn| turn.trace_id.clone())
        .collect();
    let allowed_turns: Vec<_> = turns
        .iter()
        .filter(|turn| !blocked_ids.contains(&turn.trace_id))
        .cloned()
        .collect();
    fixture.ingest.inject_faults(move |ids| {
        ids.iter()
            .any(|id| blocked_ids.contains(id))
            .then_some(IngestFault::Status(403))
    });

    for batch in turns.chunks(20) {
        fixture.envoy.export_spans(&collect_spans(batch)).await;
    }
    let exported_at = Instant::now();
    assert_turns_are_complete(&fixture.ingest, &allowed_turns).await;
    assert!(
        exported_at.elapsed() < MAX_DELAY,
        "the other traces took {:?}",
        exported_at.elapsed()
    );

    // From here on, only blocked traces are sent.
    let retry_count = fixture.envoy.get_metric("ingest_retries").await;
    wait_until("further retries", async || {
        fixture.envoy.get_metric("ingest_retries").await >= retry_count + 48
    })
    .await;
    let status = &fixture.envoy.get_status().await["ingest"];
    assert_eq!(
        (&status["health"], &status["failing_traces"]),
        (&json!("healthy"), &json!(24)),
        "{status}"
    );
    let last_error = status["last_error"].as_str().unwrap();
    assert!(
        last_error.contains("403") && !last_error.to_lowercase().contains("key"),
        "{last_error}"
    );
    assert_eq!(fixture.envoy.find_log_lines(&["403", "key"]), [""; 0]);

    fixture.ingest.inject_faults(|_| None);
    fixture.envoy.flush_traces().await;
    assert_turns_are_complete(&fixture.ingest, &turns).await;
}

#[tokio::test]
async fn random_400_responses_drop_nothing() {
    let fixture = Fixture::start_with_defaults().await;
    let mut rng = fastrand::Rng::with_seed(1);
    let mut faults = (0..350).map(move |_| rng.bool().then_some(IngestFault::Status(400)));
    fixture
        .ingest
        .inject_faults(move |_| faults.next().flatten());
    let turns = TurnGenerator::new(1).generate_turns(200, &TurnShape::default());
    fixture.envoy.export_spans(&collect_spans(&turns)).await;
    wait_until("an empty backlog", async || {
        fixture.envoy.get_metric("spans_delivered").await > 0
            && fixture.envoy.get_metric("spans_held").await == 0
    })
    .await;
    assert_eq!(
        fixture.ingest.lock_store().count_complete_turns(&turns),
        turns.len()
    );
}

#[tokio::test]
async fn rejected_turns_are_missing_until_resent() {
    let fixture = Fixture::start_with_launch(|launch| launch.with_backfill(true)).await;
    wait_until("the feed", async || {
        fixture.envoy.get_status().await["feed"]["health"] == "following"
    })
    .await;
    let turns = TurnGenerator::new(1).generate_turns(5, &TurnShape::default());
    let span_count = turns[0].spans.len();
    fixture
        .ingest
        .inject_faults(move |_| Some(IngestFault::FullRejection(span_count as i64)));
    fixture.runtime.record_in_feed(&turns);
    fixture.envoy.export_spans(&collect_spans(&turns)).await;
    wait_until("a status for every turn", async || {
        let counts = &fixture.envoy.get_status().await["feed"]["turns"];
        counts["ran"] == turns.len() && counts["waiting"] == 0
    })
    .await;
    let status = fixture.envoy.get_status().await;
    assert_eq!(status["completeness"]["verdict"], "incomplete");
    assert_eq!(status["feed"]["turns"]["missing"], turns.len());
    assert_eq!(fixture.envoy.get_metric("spans_delivered").await, 0);

    fixture.ingest.inject_faults(|_| None);
    let reply = fixture
        .envoy
        .build_call("POST", "/wholetrace/backfill")
        .with_json(&json!({"since": "1h"}))
        .send_request()
        .await;
    assert_eq!(reply.status, 202);
    assert_turns_are_complete(&fixture.ingest, &turns).await;
    wait_until("a complete verdict", async || {
        fixture.envoy.get_status().await["completeness"]["verdict"] == "complete"
    })
    .await;
}
