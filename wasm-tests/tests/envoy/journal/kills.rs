//! Kills at random times, mixed with clean restarts and ingest outages.

use std::time::Duration;

use harness::envoy::{Envoy, Signal};
use stand_ins::glassray::{Glassray, IngestFault};
use tokio::time::sleep;

use super::traffic::TrafficGenerator;
use super::{apply_journal_defaults, wait_for_journal_health};
use crate::fixture::Fixture;
use crate::fleet::{Fleet, wait_for_healthy_members};

fn set_outage(ingest: &Glassray, is_down: bool) {
    ingest.inject_faults(move |_| is_down.then_some(IngestFault::Status(503)));
}

/// Ten kills and two clean restarts. The ingest is down through a quarter of them.
pub async fn kill_ten_times(
    envoy: &mut Envoy,
    ingest: &Glassray,
    mut on_process_exit: impl FnMut(),
) {
    let seed = fastrand::u64(..);
    println!("kill schedule seed: {seed}");
    let mut rng = fastrand::Rng::with_seed(seed);
    for round in 0..12 {
        set_outage(ingest, round % 4 == 1);
        // Every third kill can occur while the journal is loading.
        if round % 3 != 2 {
            wait_for_journal_health(envoy, "healthy").await;
        }
        sleep(Duration::from_millis(
            rng.u64(..if round % 3 == 2 { 2000 } else { 7000 }),
        ))
        .await;
        on_process_exit();
        if round == 4 || round == 9 {
            assert!(envoy.signal_launcher_and_wait(Signal::TERM).await.success());
        }
        envoy.kill_processes();
        on_process_exit();
        envoy.restart_process().await;
    }
}

pub async fn assert_acknowledged_spans_survive_kills(mut fixture: Fixture) {
    let traffic = TrafficGenerator::from_proxy(&fixture.envoy);
    let kill_sequence = kill_ten_times(&mut fixture.envoy, &fixture.ingest, || {
        traffic.exit_count.update(|exit_count| exit_count + 1)
    });
    traffic
        .run_callers_during(&fixture.runtime, kill_sequence)
        .await;
    traffic
        .assert_acknowledged_are_stored(&fixture.ingest, &[&fixture.envoy])
        .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn directory_journal_survives_ten_kills() {
    assert_acknowledged_spans_survive_kills(
        Fixture::start_with_launch(apply_journal_defaults).await,
    )
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn killed_assembler_recovers_without_loss() {
    let mut fleet = Fleet::start_proxies(1, 3, "assembler", apply_journal_defaults).await;
    let traffic = TrafficGenerator::from_proxy(&fleet.edges[0]);
    let kill_sequence = async {
        for (index, downtime_seconds) in [(0, 0), (1, 15), (2, 4)] {
            sleep(Duration::from_secs(12)).await;
            traffic.exit_count.update(|exit_count| exit_count + 1);
            fleet.owners[index].kill_processes();
            sleep(Duration::from_secs(downtime_seconds)).await;
            fleet.owners[index].restart_process().await;
            wait_for_healthy_members(fleet.edges.iter().chain(&fleet.owners), 3).await;
        }
        sleep(Duration::from_secs(12)).await;
    };
    traffic
        .run_callers_during(&fleet.runtime, kill_sequence)
        .await;
    // While a replica is down, another may replace a trace whose id is reused. The trace must
    // eventually be complete.
    let erasures = std::mem::take(&mut fleet.ingest.lock_store().violations);
    println!("{} pushes erased spans temporarily", erasures.len());
    assert!(
        erasures
            .iter()
            .all(|violation| violation.ends_with("erased spans")),
        "{erasures:?}"
    );
    traffic
        .assert_acknowledged_are_stored(&fleet.ingest, &fleet.owners.iter().collect::<Vec<_>>())
        .await;
}
