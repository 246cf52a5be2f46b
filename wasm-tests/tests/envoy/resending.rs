//! Resending a delivered trace: after a delayed push overwrote it, or on an operator's request.

use std::slice::from_ref;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use harness::envoy::{Envoy, LaunchConfig};
use serde_json::json;
use stand_ins::glassray::{Glassray, IngestFault};
use stand_ins::http::Reply;
use stand_ins::otlp::to_hex;
use stand_ins::runtime::Runtime;
use stand_ins::turn::{Turn, TurnGenerator};
use stand_ins::wait::wait_until;

use crate::fixture::{
    Fixture, add_customer_tag, assert_trace_is_tagged, export_foreign_span, generate_tool_span,
    sleep_past_settle, start_turn_via_proxy,
};
use crate::fleet::Fleet;

#[tokio::test]
async fn delayed_push_overwrite_is_repaired() {
    const REPAIR_DEADLINE: Duration = Duration::from_secs(70);
    const TIMING_MARGIN: Duration = Duration::from_secs(10);
    let fixture = Fixture::start_with_defaults().await;
    let first_push = Arc::new(OnceLock::new());
    let first_push_writer = first_push.clone();
    fixture.ingest.inject_faults(move |_| {
        first_push_writer
            .set(Instant::now())
            .ok()
            .map(|()| IngestFault::DelayedCommit(Duration::from_secs(36)))
    });
    let turn = fixture.export_turn(1).await;
    wait_until("the first push", async || first_push.get().is_some()).await;
    let late_span = generate_tool_span(&turn);
    export_foreign_span(&fixture.envoy, &late_span).await;

    wait_until("the first push to be stored", async || {
        fixture
            .ingest
            .lock_store()
            .push_span_counts
            .get(&turn.trace_id)
            .is_some_and(|sizes| sizes.contains(&turn.spans.len()))
    })
    .await;
    fixture
        .wait_for_spans(
            &turn.trace_id,
            &[&turn.spans, from_ref(&late_span)].concat(),
        )
        .await;
    let elapsed_time = first_push.get().unwrap().elapsed();
    assert!(
        elapsed_time < REPAIR_DEADLINE + TIMING_MARGIN,
        "the trace was complete only after {elapsed_time:?}"
    );
    fixture
        .envoy
        .wait_for_state(&turn.trace_id, "delivered")
        .await;
    // The overlap and the erasure that is now repaired were noted, and are expected here.
    fixture.ingest.lock_store().violations.clear();
}

fn set_short_retention(launch: LaunchConfig) -> LaunchConfig {
    add_customer_tag(launch)
        .with_backfill(true)
        .with_config(json!({"assemble": {"retain": "1s"}}))
}

/// The proxy that receives the traffic and the operator's requests, and its upstreams.
struct TestDeployment<'a> {
    proxy: &'a Envoy,
    ingest: &'a Glassray,
    runtime: &'a Runtime,
}

impl TestDeployment<'_> {
    async fn request_resend(&self, turn: &Turn, should_replace: bool) -> Reply {
        let mut body = json!({"session": turn.session, "turn": turn.id});
        if should_replace {
            body["replace"] = json!(true);
        }
        self.proxy
            .build_call("POST", "/wholetrace/backfill")
            .with_json(&body)
            .send_request()
            .await
    }

    fn count_pushes(&self, turn: &Turn) -> usize {
        self.ingest.lock_store().push_span_counts[&turn.trace_id].len()
    }

    async fn assert_is_resent(&self, turn: &Turn, should_replace: bool) {
        let initial_count = self.count_pushes(turn);
        let reply = self.request_resend(turn, should_replace).await;
        assert_eq!(
            (reply.status, &reply.parse_json()["trace_id"]),
            (200, &json!(to_hex(&turn.trace_id))),
            "{reply:?}"
        );
        wait_until("another push under the turn's own id", async || {
            self.count_pushes(turn) > initial_count
        })
        .await;
        self.proxy.wait_for_state(&turn.trace_id, "released").await;
        let store = self.ingest.lock_store();
        assert!(
            store.has_spans(&turn.trace_id, &turn.spans)
                && store.list_continuations(&turn.trace_id).is_empty()
        );
        assert_trace_is_tagged(&store.traces[&turn.trace_id]);
    }

    async fn check_standalone_turn(&self) {
        let turn = start_turn_via_proxy(self.proxy, self.runtime, "alone", None).await;
        self.proxy.export_spans(&turn.spans).await;
        self.proxy.wait_for_state(&turn.trace_id, "released").await;
        // The second iteration checks that a push does not consume the edge span.
        for _ in 0..2 {
            self.assert_is_resent(&turn, false).await;
        }
        assert_eq!(self.ingest.lock_store().violations, [""; 0]);
    }

    async fn check_multi_producer_turns(&self) {
        let caller = TurnGenerator::new(1).generate_span("POST /checkout");
        for (session, caller) in [("called", Some(&caller)), ("with-a-tool", None)] {
            let turn = start_turn_via_proxy(self.proxy, self.runtime, session, caller).await;
            self.proxy.export_spans(turn.steps()).await;
            export_foreign_span(
                self.proxy,
                &caller.cloned().unwrap_or_else(|| generate_tool_span(&turn)),
            )
            .await;
            self.proxy.export_spans(from_ref(turn.root())).await;
            self.proxy.wait_for_state(&turn.trace_id, "released").await;

            let initial_count = self.ingest.lock_store().attempts.len();
            let refusal = self.request_resend(&turn, false).await;
            assert!(
                refusal.status == 409 && refusal.to_text().contains("replace"),
                "{refusal:?}"
            );
            sleep_past_settle().await;
            assert_eq!(
                self.ingest.lock_store().attempts.len(),
                initial_count,
                "a refused request led to a push"
            );
            assert_eq!(
                self.proxy.get_trace_status(&turn.trace_id).await["state"],
                "released"
            );

            self.assert_is_resent(&turn, true).await;
            let expected_violation = format!("a push of {} erased spans", to_hex(&turn.trace_id));
            assert_eq!(
                std::mem::take(&mut self.ingest.lock_store().violations),
                [expected_violation]
            );
        }
    }
}

fn to_test_deployment(fixture: &Fixture) -> TestDeployment<'_> {
    TestDeployment {
        proxy: &fixture.envoy,
        ingest: &fixture.ingest,
        runtime: &fixture.runtime,
    }
}

#[tokio::test]
async fn released_turn_is_resent_with_tags() {
    to_test_deployment(&Fixture::start_with_launch(set_short_retention).await)
        .check_standalone_turn()
        .await;
}

#[tokio::test]
async fn resend_erases_foreign_spans_only_with_replace() {
    to_test_deployment(&Fixture::start_with_launch(set_short_retention).await)
        .check_multi_producer_turns()
        .await;
}

#[tokio::test]
async fn resend_works_through_edge() {
    let fleet = Fleet::start_proxies(1, 1, "assembler", set_short_retention).await;
    let deployment = TestDeployment {
        proxy: &fleet.edges[0],
        ingest: &fleet.ingest,
        runtime: &fleet.runtime,
    };
    deployment.check_standalone_turn().await;
    deployment.check_multi_producer_turns().await;
}
