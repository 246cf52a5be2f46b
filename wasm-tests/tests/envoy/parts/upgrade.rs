//! A live upgrade from release 0.2.0: its program keeps running, and a config push replaces the
//! module.

use std::slice::from_ref;
use std::time::Duration;

use harness::envoy::{Discovery, get_module_path, get_program_path, resolve_project_path};
use serde_json::json;
use stand_ins::glassray::IngestFault;
use stand_ins::otlp::Span;
use stand_ins::turn::{Turn, TurnGenerator, TurnShape};
use stand_ins::wait::{wait_until, wait_until_some};

use crate::fixture::{
    Fixture, add_customer_tag, assert_spans_stored_once, assert_trace_is_tagged,
    assert_turns_are_complete, collect_spans, generate_tool_span, run_with_export_load,
    sleep_past_settle, start_turn_via_proxy,
};
use crate::journal::wait_for_journal_health;

/// Longer than the interval between exports under load, so that some push is always in flight.
const INGEST_LATENCY: Duration = Duration::from_millis(300);

/// One turn in each state that the old module can hand over.
struct HeldTurns {
    released_turn: Turn,
    delivered_turn: Turn,
    open_turn: Turn,
}

async fn start_old_release(discovery: Discovery, has_journal: bool) -> Fixture {
    let directory = resolve_project_path("target/releases/0.2.0");
    assert!(directory.exists(), "run ./build.sh tools release-0.2.0");
    Fixture::start_with_launch(|mut launch| {
        launch.program_path = directory.join("wholetrace");
        let launch = launch.with_env(
            "WHOLETRACE_WASM",
            directory.join("wholetrace.wasm").display(),
        );
        let launch = if has_journal {
            launch.with_journal()
        } else {
            launch
        };
        add_customer_tag(launch)
            .with_discovery(discovery)
            .with_config(json!({"assemble": {"retain": "1s"}}))
    })
    .await
}

/// Also raises `assemble.retain`, in Envoy and in `fixture.envoy.launch`.
async fn create_held_turns(fixture: &mut Fixture) -> HeldTurns {
    let released_turn =
        start_turn_via_proxy(&fixture.envoy, &fixture.runtime, "released", None).await;
    fixture.envoy.export_spans(&released_turn.spans).await;
    fixture
        .envoy
        .wait_for_state(&released_turn.trace_id, "released")
        .await;

    // The changed budget indicates that the assembler has applied the new settings.
    fixture.envoy.launch = fixture
        .envoy
        .launch
        .clone()
        .with_config(json!({"assemble": {"retain": "15m", "memory": "200MiB"}}));
    fixture.envoy.push_config(&fixture.envoy.launch).await;
    fixture
        .envoy
        .wait_for_metric("budget_bytes", 200 << 20)
        .await;

    let delivered_turn =
        start_turn_via_proxy(&fixture.envoy, &fixture.runtime, "delivered", None).await;
    let open_turn = start_turn_via_proxy(&fixture.envoy, &fixture.runtime, "open", None).await;
    fixture
        .envoy
        .export_spans(&[&delivered_turn.spans, open_turn.steps()].concat())
        .await;
    fixture
        .envoy
        .wait_for_state(&delivered_turn.trace_id, "delivered")
        .await;
    HeldTurns {
        released_turn,
        delivered_turn,
        open_turn,
    }
}

/// Upgrades while exports and pushes are in flight and the ingest refuses a backlog. Returns all of
/// those turns.
async fn upgrade_module_under_load(fixture: &Fixture) -> Vec<Turn> {
    let backlog = TurnGenerator::new(2).generate_turns(20, &TurnShape::default());
    let backlog_ids: Vec<_> = backlog.iter().map(|turn| turn.trace_id.clone()).collect();
    fixture.ingest.inject_faults(move |trace_ids| {
        Some(if backlog_ids.contains(&trace_ids[0]) {
            IngestFault::Status(503)
        } else {
            IngestFault::Delay(INGEST_LATENCY)
        })
    });
    fixture.envoy.export_spans(&collect_spans(&backlog)).await;
    wait_until("a refused push", async || {
        fixture.envoy.get_metric("ingest_retries").await > 0
    })
    .await;

    let upgrade = async {
        let handover_count = fixture.envoy.get_metric("handovers").await;
        fixture
            .envoy
            .push_config(
                &fixture
                    .envoy
                    .launch
                    .clone()
                    .with_env("WHOLETRACE_WASM", get_module_path().display()),
            )
            .await;
        wait_until("the handover", async || {
            fixture.envoy.get_metric("handovers").await > handover_count
        })
        .await;
    };
    let load = run_with_export_load(from_ref(&fixture.envoy), &fixture.runtime, upgrade).await;
    assert_eq!(
        fixture.ingest.lock_store().count_complete_turns(&backlog),
        0
    );
    fixture.ingest.inject_faults(|_| None);

    let turns = [backlog, load].concat();
    assert_turns_are_complete(&fixture.ingest, &turns).await;
    assert_eq!(fixture.envoy.get_metric("takeovers").await, 0);
    turns
}

/// Kills the old program, and starts the new program and module on its journal.
async fn replace_program(fixture: &mut Fixture) {
    wait_for_journal_health(&fixture.envoy, "healthy").await;
    fixture.envoy.kill_processes();
    fixture.envoy.launch = fixture
        .envoy
        .launch
        .clone()
        .with_env("WHOLETRACE_WASM", get_module_path().display());
    fixture.envoy.launch.program_path = get_program_path();
    fixture.envoy.restart_process().await;
    wait_for_journal_health(&fixture.envoy, "healthy").await;
    assert_eq!(fixture.envoy.get_metric("journal_objects_damaged").await, 0);
}

/// Requires each turn to have kept its state, its tags and its span ids. Returns every span of
/// these turns.
async fn assert_turn_state_is_preserved(fixture: &Fixture, held_turns: HeldTurns) -> Vec<Span> {
    let HeldTurns {
        released_turn,
        delivered_turn,
        open_turn,
    } = held_turns;
    for (turn, state) in [
        (&released_turn, "released"),
        (&delivered_turn, "delivered"),
        (&open_turn, "open"),
    ] {
        fixture.envoy.wait_for_state(&turn.trace_id, state).await;
    }
    let replay = [&released_turn.spans[..], &delivered_turn.spans].concat();
    let duplicate_count = fixture.envoy.get_metric("spans_duplicate").await as usize;
    fixture.envoy.export_spans(&replay).await;
    fixture
        .envoy
        .wait_for_metric("spans_duplicate", duplicate_count + replay.len())
        .await;
    sleep_past_settle().await;
    let push_counts = [&released_turn, &delivered_turn, &open_turn]
        .map(|turn| fixture.count_pushes(&turn.trace_id));
    assert_eq!(
        push_counts,
        [1, 1, 0],
        "the upgrade or a replay caused a push"
    );

    let delivered_trace_span = generate_tool_span(&delivered_turn);
    let released_trace_span =
        TurnGenerator::new(1).generate_child_span(released_turn.root(), "late");
    let late_spans = [
        delivered_trace_span.clone(),
        released_trace_span.clone(),
        open_turn.root().clone(),
    ];
    fixture.envoy.export_spans(&late_spans).await;
    assert_trace_is_tagged(
        &fixture
            .wait_for_spans(
                &delivered_turn.trace_id,
                &[&delivered_turn.spans, from_ref(&delivered_trace_span)].concat(),
            )
            .await,
    );
    assert_trace_is_tagged(&fixture.wait_for_complete_trace(&open_turn).await);
    let continuation = wait_until_some("a continuation", async || {
        fixture
            .ingest
            .lock_store()
            .list_continuations(&released_turn.trace_id)
            .pop()
    })
    .await;
    assert!(
        continuation
            .find_span(&released_trace_span.span_id)
            .is_some()
    );
    assert_trace_is_tagged(&fixture.wait_for_complete_trace(&released_turn).await);
    assert_eq!(fixture.count_pushes(&released_turn.trace_id), 1);
    [
        collect_spans(&[released_turn, delivered_turn, open_turn]),
        late_spans.into(),
    ]
    .concat()
}

async fn assert_upgrade_loses_nothing(discovery: Discovery, has_journal: bool) {
    let mut fixture = start_old_release(discovery, has_journal).await;
    let held_turns = create_held_turns(&mut fixture).await;
    let turns = upgrade_module_under_load(&fixture).await;
    if has_journal {
        fixture
            .envoy
            .wait_for_metric("spans_held", held_turns.open_turn.steps().len())
            .await;
        replace_program(&mut fixture).await;
    }
    let held_spans = assert_turn_state_is_preserved(&fixture, held_turns).await;
    assert_spans_stored_once(
        &fixture.ingest,
        &[held_spans, collect_spans(&turns)].concat(),
    )
    .await;
    assert_turns_are_complete(&fixture.ingest, &turns).await;
}

#[tokio::test]
async fn lds_upgrade_without_journal_loses_nothing() {
    assert_upgrade_loses_nothing(Discovery::Listeners, false).await;
}

#[tokio::test]
async fn lds_upgrade_with_journal_loses_nothing() {
    assert_upgrade_loses_nothing(Discovery::Listeners, true).await;
}

#[tokio::test]
async fn ecds_upgrade_without_journal_loses_nothing() {
    assert_upgrade_loses_nothing(Discovery::Filter, false).await;
}

#[tokio::test]
async fn ecds_upgrade_with_journal_loses_nothing() {
    assert_upgrade_loses_nothing(Discovery::Filter, true).await;
}
