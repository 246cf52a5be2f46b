//! A trace that is never idle, because its caller sends the same `traceparent` with every turn.

use std::time::{Duration, Instant};

use serde_json::json;
use stand_ins::otlp::{WireFormat, build_runtime_export};
use stand_ins::turn::{Turn, TurnGenerator};

use crate::fixture::{Fixture, SETTLE_TIME};

const IDLE_TIMEOUT: Duration = Duration::from_secs(2);
const TIMING_MARGIN: Duration = Duration::from_secs(5);
/// Over so many periods of `IDLE_TIMEOUT`, sending the whole trace in each would cost more than
/// five times its size.
const PERIOD_COUNT: u32 = 12;

#[tokio::test]
async fn busy_trace_has_bounded_latency_and_bytes() {
    let fixture = Fixture::start_with_config(
        json!({"assemble": {"idle": format!("{}s", IDLE_TIMEOUT.as_secs())}}),
    )
    .await;
    let caller = TurnGenerator::new(1).generate_span("worker");
    let (start, mut exported_bytes) = (Instant::now(), 0);
    let (mut pending_turns, mut all_spans): (Vec<(Instant, Turn)>, _) = (Vec::new(), Vec::new());
    while start.elapsed() < IDLE_TIMEOUT * PERIOD_COUNT || !pending_turns.is_empty() {
        if start.elapsed() < IDLE_TIMEOUT * PERIOD_COUNT {
            let turn = fixture
                .start_turn(&format!("s{}", all_spans.len()), Some(&caller))
                .await;
            let export = build_runtime_export(&turn.spans);
            exported_bytes += WireFormat::Protobuf.encode_export(&export).len();
            fixture
                .envoy
                .send_export_with_format(WireFormat::Protobuf, &export)
                .await;
            all_spans.extend_from_slice(&turn.spans);
            pending_turns.push((Instant::now(), turn));
        }
        tokio::time::sleep(SETTLE_TIME / 4).await;
        pending_turns
            .retain(|(_, turn)| fixture.ingest.lock_store().count_missing_spans(&turn.spans) > 0);
        let is_overdue = pending_turns
            .first()
            .is_some_and(|(exported_at, _)| exported_at.elapsed() > IDLE_TIMEOUT + TIMING_MARGIN);
        assert!(
            !is_overdue,
            "{} finished turns are held, the first for longer than `idle`",
            pending_turns.len()
        );
    }
    fixture.envoy.flush_traces().await;
    let store = fixture.ingest.lock_store();
    assert_eq!(store.count_missing_spans(&all_spans), 0);
    assert!(
        store.protobuf_bytes <= 5 * exported_bytes,
        "{} bytes sent for {exported_bytes}",
        store.protobuf_bytes
    );
}
