//! Runs the same overlapping turns twice, straight to the ingest and through the filter in real
//! Envoy, and prints what the ingest stored in each case. Then kills the filter in the middle of
//! more turns.

mod crash;
mod turns;
mod waterfall;

use std::process::ExitCode;

use harness::envoy::{Envoy, LaunchConfig};
use stand_ins::glassray::{self, Glassray, IngestOptions};
use stand_ins::http::find_free_port;
use stand_ins::runtime::{BATCH_DELAY, ExportTarget, Runtime};
use stand_ins::wait::wait_until;
use turns::{TURN_COUNT, print_report, run_turns};

#[tokio::main]
async fn main() -> ExitCode {
    println!(
        "{TURN_COUNT} overlapping turns, with stand-ins for the Runtime and Glassray on loopback."
    );

    println!("\nStraight to the ingest, where each batch replaces the one before:");
    let ingest = Glassray::start_server(IngestOptions::default()).await;
    let mut runtime = Runtime::start_server(find_free_port()).await;
    runtime.start_exporter(ExportTarget {
        url: ingest.build_ingest_url(),
        token: Some(glassray::KEY.into()),
        batch_delay: BATCH_DELAY,
    });
    let turns = run_turns(&runtime, runtime.port).await;
    print_report(&ingest, &turns);

    println!("\nThrough wholetrace, in Envoy with the shipped config:");
    let ingest = Glassray::start_server(IngestOptions::default()).await;
    let mut runtime = Runtime::start_server(find_free_port()).await;
    let envoy = Envoy::start_process(
        &LaunchConfig::new("sidecar").with_upstreams(runtime.port, ingest.port),
    )
    .await;
    runtime.start_exporter(ExportTarget {
        url: envoy.build_traces_url(),
        token: None,
        batch_delay: BATCH_DELAY,
    });
    let turns = run_turns(&runtime, envoy.ports.public_port).await;
    wait_until("the traces to settle", async || {
        ingest.lock_store().traces.len() >= TURN_COUNT
    })
    .await;
    let are_all_complete = print_report(&ingest, &turns);

    println!("\nOne of them, as Glassray reads it:");
    waterfall::print_waterfall(&ingest.lock_store().traces[&turns[2].trace_id]);

    println!("\nThrough a crash, with the journal and the Runtime's key:");
    if crash::run_crash_scenario().await && are_all_complete {
        ExitCode::SUCCESS
    } else {
        ExitCode::FAILURE
    }
}
