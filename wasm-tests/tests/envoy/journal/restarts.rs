//! With a journal and no Runtime key, a restart changes nothing.

use std::slice::from_ref;

use harness::envoy::{Discovery, Signal};
use stand_ins::glassray::{self, IngestFault};
use stand_ins::turn::TurnGenerator;
use stand_ins::wait::wait_until;

use super::{apply_journal_defaults, wait_for_journal_health};
use crate::fixture::{
    Fixture, add_customer_tag, assert_trace_is_tagged, assert_turns_are_complete,
    export_foreign_span, generate_tool_span, generate_turn, run_with_export_load,
    sleep_past_settle, start_turn_via_proxy,
};
use crate::pushes::build_upgraded_module;

#[tokio::test]
async fn turns_and_tags_survive_restart() {
    for is_clean in [false, true] {
        let mut fixture = Fixture::start_with_launch(apply_journal_defaults).await;
        let caller = TurnGenerator::new(1).generate_span("POST /chat");
        let earlier_turn =
            start_turn_via_proxy(&fixture.envoy, &fixture.runtime, "earlier", Some(&caller)).await;
        let open_turn = start_turn_via_proxy(&fixture.envoy, &fixture.runtime, "open", None).await;
        fixture
            .envoy
            .export_spans(&[&earlier_turn.spans[..], &open_turn.spans[..3]].concat())
            .await;
        if is_clean {
            assert!(
                fixture
                    .envoy
                    .signal_launcher_and_wait(Signal::TERM)
                    .await
                    .success()
            );
            let store = fixture.ingest.lock_store();
            assert_eq!(
                (
                    store.count_complete_turns(from_ref(&earlier_turn)),
                    store.traces.len()
                ),
                (1, 1),
                "only complete traces may be sent"
            );
        }
        fixture.envoy.restart_process().await;

        // The conversation continues under its trace id, and a tool's span arrives late.
        let later_turn =
            start_turn_via_proxy(&fixture.envoy, &fixture.runtime, "later", Some(&caller)).await;
        fixture
            .envoy
            .export_spans(&[&later_turn.spans[..], &open_turn.spans[3..]].concat())
            .await;
        export_foreign_span(&fixture.envoy, &generate_tool_span(&earlier_turn)).await;
        assert_trace_is_tagged(&fixture.wait_for_complete_trace(&open_turn).await);
        let all_spans = [
            earlier_turn.spans.clone(),
            later_turn.spans,
            vec![generate_tool_span(&earlier_turn)],
        ]
        .concat();
        assert_eq!(
            fixture
                .wait_for_spans(&caller.trace_id, &all_spans)
                .await
                .get_tag("glassray.customer"),
            "acme"
        );
        assert_eq!(fixture.ingest.lock_store().traces.len(), 2);
    }
}

#[tokio::test]
async fn restart_with_valid_key_delivers_backlog() {
    let mut fixture = Fixture::start_with_launch(|launch| {
        launch.with_journal().with_env("GLASSRAY_API_KEY", "wrong")
    })
    .await;
    let turns = [fixture.export_turn(1).await, fixture.export_turn(2).await];
    wait_until("a refusal", async || {
        !fixture.ingest.lock_store().attempts.is_empty()
    })
    .await;
    assert!(
        fixture
            .envoy
            .signal_launcher_and_wait(Signal::TERM)
            .await
            .success()
    );
    fixture.envoy.launch = fixture
        .envoy
        .launch
        .clone()
        .with_env("GLASSRAY_API_KEY", glassray::KEY);
    fixture.envoy.restart_process().await;
    assert_turns_are_complete(&fixture.ingest, &turns).await;
}

#[tokio::test]
async fn continuation_id_is_stable_across_kill() {
    let old_span = TurnGenerator::new(1).generate_span("from before the start");
    let mut fixture = Fixture::start_with_launch(|launch| launch.with_journal()).await;
    fixture
        .ingest
        .inject_faults(|_| Some(IngestFault::DroppedResponse));
    export_foreign_span(&fixture.envoy, &old_span).await;
    wait_until("a push", async || {
        !fixture.ingest.lock_store().traces.is_empty()
    })
    .await;
    fixture.envoy.kill_processes();
    fixture.ingest.inject_faults(|_| None);
    fixture.envoy.restart_process().await;
    fixture.envoy.wait_for_metric("traces_delivered", 1).await;
    let store = fixture.ingest.lock_store();
    assert_eq!(
        (
            store.list_continuations(&old_span.trace_id).len(),
            store.traces.len()
        ),
        (1, 1)
    );
}

#[tokio::test]
async fn upgraded_module_resumes_journal() {
    let mut fixture = Fixture::start_with_launch(|launch| {
        add_customer_tag(launch)
            .with_journal()
            .with_discovery(Discovery::Listeners)
    })
    .await;
    let (open_turn, delivered_turn) = (
        start_turn_via_proxy(&fixture.envoy, &fixture.runtime, "open", None).await,
        generate_turn(1),
    );
    fixture
        .envoy
        .export_spans(&[open_turn.steps(), &delivered_turn.spans].concat())
        .await;
    let module = build_upgraded_module(1);
    let upgrade = async {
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
    };
    let turns = run_with_export_load(from_ref(&fixture.envoy), &fixture.runtime, upgrade).await;
    wait_for_journal_health(&fixture.envoy, "healthy").await;
    fixture.envoy.restart_process().await;
    fixture
        .envoy
        .export_spans(&[open_turn.root().clone(), delivered_turn.root().clone()])
        .await;
    assert_trace_is_tagged(&fixture.wait_for_complete_trace(&open_turn).await);
    assert_turns_are_complete(&fixture.ingest, &turns).await;
    sleep_past_settle().await;
    assert_eq!(
        (
            fixture.count_pushes(&delivered_turn.trace_id),
            fixture.envoy.get_metric("journal_objects_damaged").await
        ),
        (1, 0)
    );
}
