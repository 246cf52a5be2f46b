//! After a clean restart, the new process must not erase what the last one flushed.

use std::slice::from_ref;

use futures_util::future::join_all;
use harness::envoy::{Envoy, Signal};
use serde_json::json;
use stand_ins::otlp::{Span, WireFormat, build_runtime_export};
use stand_ins::runtime::ReadFault;
use stand_ins::turn::Turn;
use stand_ins::wait::wait_until;

use crate::fixture::{
    Fixture, add_customer_tag, assert_trace_is_tagged, export_foreign_span, generate_tool_span,
    generate_turn, sleep_past_settle, start_turn_via_proxy,
};

/// The Runtime is down, rejects the key, or has lost the session.
const READ_FAILURE_STATUSES: [u16; 3] = [500, 401, 404];

async fn restart_envoy(fixture: &mut Fixture) {
    fixture.envoy.signal_envoy_and_wait(Signal::TERM).await;
    fixture.envoy = Envoy::start_process(&fixture.envoy.launch).await;
}

/// Flushes the first span of a turn and restarts. From then on the Runtime answers each read with
/// `status`.
async fn restart_envoy_mid_turn(status: u16) -> (Fixture, Turn) {
    let config_changes = json!({"assemble": {"idle": "2s", "retain": "1s"}});
    let mut fixture =
        Fixture::start_with_launch(|launch| launch.with_backfill(true).with_config(config_changes))
            .await;
    let turn = generate_turn(1);
    let first_spans = turn.spans[..1].to_vec();
    let mut running_turn = turn.clone();
    running_turn.spans.truncate(1);
    fixture.runtime.record_turns(&[running_turn]);
    fixture.envoy.export_spans(&first_spans).await;
    fixture.envoy.flush_for_shutdown().await;
    assert_eq!(
        fixture
            .ingest
            .lock_store()
            .count_missing_spans(&first_spans),
        0
    );
    restart_envoy(&mut fixture).await;
    fixture
        .runtime
        .inject_read_faults(usize::MAX, ReadFault::Status(status));
    (fixture, turn)
}

/// Waits for `span` to be stored, and returns how many of `earlier_spans` are then in no trace.
async fn count_erased_spans(fixture: &Fixture, span: &Span, earlier_spans: &[Span]) -> usize {
    wait_until(&format!("{} to be stored", span.name), async || {
        fixture
            .ingest
            .lock_store()
            .count_missing_spans(from_ref(span))
            == 0
    })
    .await;
    sleep_past_settle().await;
    fixture
        .ingest
        .lock_store()
        .count_missing_spans(earlier_spans)
}

#[tokio::test]
async fn failed_backfill_preserves_flushed_spans() {
    let outcomes = join_all(READ_FAILURE_STATUSES.map(async |status| {
        let (fixture, turn) = restart_envoy_mid_turn(status).await;
        let second_chat = &turn.spans[2];
        fixture.envoy.export_spans(from_ref(second_chat)).await;
        (
            (
                status,
                count_erased_spans(&fixture, second_chat, &turn.spans[..1]).await,
            ),
            fixture,
        )
    }));
    let (erased_counts, _fixtures): (Vec<_>, Vec<_>) = outcomes.await.into_iter().unzip();
    assert_eq!(
        erased_counts,
        READ_FAILURE_STATUSES.map(|status| (status, 0)),
        "erased span counts, by read status"
    );
}

#[tokio::test]
async fn late_continuation_span_preserves_flushed_spans() {
    let outcomes = join_all(READ_FAILURE_STATUSES.map(async |status| {
        let (fixture, turn) = restart_envoy_mid_turn(status).await;
        fixture.envoy.export_spans(&turn.spans[1..]).await;
        fixture
            .envoy
            .wait_for_state(&turn.trace_id, "released")
            .await;
        let missing_count = fixture.ingest.lock_store().count_missing_spans(&turn.spans);
        let late_span = generate_tool_span(&turn);
        export_foreign_span(&fixture.envoy, &late_span).await;
        (
            (
                status,
                missing_count,
                count_erased_spans(&fixture, &late_span, &turn.spans).await,
            ),
            fixture,
        )
    }));
    let (erased_counts, _fixtures): (Vec<_>, Vec<_>) = outcomes.await.into_iter().unzip();
    let expected = READ_FAILURE_STATUSES.map(|status| (status, 0, 0));
    assert_eq!(
        erased_counts, expected,
        "missing span counts before and after the late span, by read status"
    );
}

/// A generated turn ends some seconds from now. This one has ended already.
fn generate_ended_turn() -> Turn {
    let mut turn = generate_turn(1);
    let start = turn.root().start_time_unix_nano;
    for span in &mut turn.spans {
        (span.start_time_unix_nano, span.end_time_unix_nano) = (start, start + 1000);
    }
    turn
}

#[tokio::test]
async fn retried_root_preserves_flushed_turn() {
    let mut fixture =
        Fixture::start_with_launch(|launch| add_customer_tag(launch).with_backfill(true)).await;
    let tagged_turn = start_turn_via_proxy(&fixture.envoy, &fixture.runtime, "s", None).await;
    let mut turn = generate_ended_turn();
    turn.apply_steering(0, &tagged_turn.trace_id, &tagged_turn.root().parent_span_id);
    let tool = generate_tool_span(&turn);
    fixture.envoy.export_spans(turn.steps()).await;
    export_foreign_span(&fixture.envoy, &tool).await;

    fixture.runtime.record_turns(from_ref(&turn));
    fixture.envoy.flush_for_shutdown().await;
    let root = fixture.envoy.build_export_call(
        WireFormat::Json,
        &build_runtime_export(from_ref(turn.root())),
    );
    assert_eq!(root.send_request().await.status, 503);
    let all_spans = [&turn.spans, from_ref(&tool)].concat();
    assert!(
        fixture
            .ingest
            .lock_store()
            .has_spans(&turn.trace_id, &all_spans),
        "the flush must backfill the turn and send it complete"
    );

    restart_envoy(&mut fixture).await;
    assert_eq!(root.send_request().await.status, 200);
    wait_until("the root to be processed", async || {
        fixture.envoy.get_metric("spans_delivered").await
            + fixture.envoy.get_metric("spans_duplicate").await
            > 0
    })
    .await;
    sleep_past_settle().await;
    let store = fixture.ingest.lock_store();
    assert!(
        store.has_spans(&turn.trace_id, &all_spans),
        "{:?}",
        store.violations
    );
    assert_trace_is_tagged(&store.traces[&turn.trace_id]);
}
