//! Module upgrades in quick succession. Each module's memory stays until its listeners have
//! drained.

use std::time::Duration;

use harness::cpu::reserve_cpu;
use harness::envoy::Discovery;
use stand_ins::otlp::{WireFormat, build_runtime_export};
use stand_ins::turn::{TurnGenerator, TurnShape};
use stand_ins::wait::wait_until;
use tokio::time::{sleep, timeout};

use crate::fixture::{Fixture, assert_turns_are_complete, export_spans_with_retry};
use crate::pushes::{build_upgraded_module, open_event_stream};

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn rapid_upgrades_stay_within_memory_limit() {
    const SHIPPED_MEMORY_LIMIT: u64 = 1536 << 20;
    const HANDOVER_TIMEOUT: Duration = Duration::from_secs(3);
    let cpu = reserve_cpu().await;
    let fixture = Fixture::start_with_launch(|mut launch| {
        launch.drain_seconds = 45;
        launch.with_discovery(Discovery::Listeners)
    })
    .await;
    let turns = TurnGenerator::new(1).generate_turns(
        500,
        &TurnShape {
            padding_bytes: 100_000,
            ..TurnShape::default()
        },
    );
    for batch in turns.chunks(10) {
        let steps: Vec<_> = batch
            .iter()
            .flat_map(|turn| turn.steps().to_vec())
            .collect();
        let export = fixture
            .envoy
            .build_export_call(WireFormat::Protobuf, &build_runtime_export(&steps));
        wait_until("free queue capacity", async || {
            export.send_request().await.status == 200
        })
        .await;
    }
    fixture
        .envoy
        .wait_for_metric("spans_held", 5 * turns.len())
        .await;
    let assert_within_memory_limit = || {
        let peak_bytes = fixture.envoy.read_peak_resident_bytes();
        assert!(
            peak_bytes < SHIPPED_MEMORY_LIMIT,
            "{} MiB were resident",
            peak_bytes >> 20
        );
    };

    let (modules, mut streams): (Vec<_>, _) =
        ((1..=7).map(build_upgraded_module).collect(), Vec::new());
    for module in &modules {
        streams.push(open_event_stream(&fixture, &format!("agent{}", streams.len())).await);
        let initial_handover_count = fixture.envoy.get_metric("handovers").await;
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
        // An upgrade may be deferred, so wait for a handover but do not require one.
        _ = timeout(
            HANDOVER_TIMEOUT,
            wait_until("a handover", async || {
                fixture.envoy.get_metric("handovers").await > initial_handover_count
            }),
        )
        .await;
        sleep(Duration::from_secs(1)).await;
    }
    assert_within_memory_limit();
    drop(cpu);

    // State that remains in an old module must be handed over when that module is unloaded.
    wait_until("the old listeners to drain", async || {
        fixture
            .envoy
            .get_stat("listener_manager.total_listeners_draining")
            .await
            == 0
    })
    .await;
    export_spans_with_retry(
        &fixture.envoy,
        &turns
            .iter()
            .map(|turn| turn.root().clone())
            .collect::<Vec<_>>(),
    )
    .await;
    assert_turns_are_complete(&fixture.ingest, &turns).await;
    assert_within_memory_limit();
}
