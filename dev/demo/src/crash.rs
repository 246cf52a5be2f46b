//! `kill -9` in the middle of turns, and no restart until the Runtime has dropped their export.

use harness::envoy::{Envoy, LaunchConfig};
use stand_ins::glassray::{Glassray, IngestOptions};
use stand_ins::http::find_free_port;
use stand_ins::runtime::{BATCH_DELAY, ExportTarget, Runtime};
use stand_ins::wait::wait_until;

use crate::turns::{TURN_COUNT, print_report, start_turns};

/// Turns that start while wholetrace is down, as a trigger's turns do, so only the Runtime's feed
/// lists them.
const UNPROXIED_TURN_COUNT: usize = 4;

/// Returns whether every turn arrived, although the exporter dropped spans.
pub async fn run_crash_scenario() -> bool {
    let ingest = Glassray::start_server(IngestOptions::default()).await;
    let mut runtime = Runtime::start_server(find_free_port()).await;
    let launch = LaunchConfig::new("sidecar")
        .with_upstreams(runtime.port, ingest.port)
        .with_journal()
        .with_backfill(true);
    let mut envoy = Envoy::start_process(&launch).await;
    wait_until("wholetrace to follow the feed", async || {
        envoy.get_status().await["feed"]["health"] == "following"
    })
    .await;
    runtime.start_exporter(ExportTarget {
        url: envoy.build_traces_url(),
        token: None,
        batch_delay: BATCH_DELAY,
    });

    let mut turns = start_turns(
        &runtime,
        envoy.ports.public_port,
        0..TURN_COUNT - UNPROXIED_TURN_COUNT,
    )
    .await;
    wait_until("the first export", async || {
        runtime.get_export_totals().acknowledged_count > 0
    })
    .await;
    envoy.kill_processes();
    println!(
        "  kill -9, with {} turns begun and {} delivered",
        turns.len(),
        ingest.lock_store().count_complete_turns(&turns)
    );

    turns.extend(
        start_turns(
            &runtime,
            runtime.port,
            TURN_COUNT - UNPROXIED_TURN_COUNT..TURN_COUNT,
        )
        .await,
    );
    let span_count: usize = turns.iter().map(|turn| turn.spans.len()).sum();
    let is_export_finished = async || {
        runtime.get_export_totals().acknowledged_count + runtime.get_export_totals().dropped_count
            == span_count
    };
    wait_until("the exporter to exhaust its retries", is_export_finished).await;
    let dropped_count = runtime.get_export_totals().dropped_count;
    println!(
        "  {UNPROXIED_TURN_COUNT} more turns ran meanwhile, and the Runtime's exporter dropped \
         {dropped_count} of {span_count} spans"
    );

    println!("  starting wholetrace again");
    envoy.restart_process().await;
    wait_until("every turn to arrive", async || {
        ingest.lock_store().count_complete_turns(&turns) == TURN_COUNT
    })
    .await;
    print_report(&ingest, &turns) && dropped_count > 0
}
