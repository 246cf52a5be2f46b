//! Compares wholetrace with the OpenTelemetry Collector, bare Envoy and Envoy's tracer.
//!
//! The method is in docs/performance.md.

mod collector;
mod content;
mod exporter;
mod figures;
mod input;
mod options;
mod perf_map;
mod report;
mod rows;
mod sink;
mod subject;
mod trials;
mod usage;

use std::collections::HashMap;
use std::fs;
use std::process::ExitCode;
use std::time::Instant;

use figures::Measurements;
use harness::envoy::resolve_project_path;
use input::Inputs;
use options::{BenchOptions, USAGE};
use report::RowResult;
use rows::{Row, TrialMetric};
use trials::Trial;

#[tokio::main]
async fn main() -> ExitCode {
    match BenchOptions::parse(std::env::args().skip(1)) {
        Ok(Some(options)) => run_benchmark(&options).await,
        Ok(None) => {
            println!("{USAGE}\n\nRows:");
            for row in rows::list_rows() {
                println!(
                    "  {:18}{}, beside: {}",
                    row.name, row.description, row.baseline_label
                );
            }
        }
        Err(error) => {
            eprintln!("bench: {error}; see --help");
            return ExitCode::from(2);
        }
    }
    ExitCode::SUCCESS
}

async fn run_benchmark(options: &BenchOptions) {
    let results = run_trials(options).await;
    let runs = |(trial, name): TrialMetric| {
        results[&trial]
            .iter()
            .map(|measurements| measurements[name])
            .collect()
    };
    let outcomes: Vec<_> = options
        .rows
        .iter()
        .map(|row| RowResult {
            row,
            measured: runs(row.measured),
            baseline: runs(row.baseline),
        })
        .collect();

    let BenchOptions {
        run_count: runs,
        seed,
        scale,
        ..
    } = options;
    let table = format!(
        "{}\nMedians of {runs} runs, seed {seed}, scale {scale}.\n",
        report::render_table(&outcomes)
    );
    let directory = resolve_project_path("target/bench");
    fs::create_dir_all(&directory).expect("cannot create target/bench");
    fs::write(directory.join("results.md"), &table).expect("cannot write results.md");
    fs::write(
        directory.join("ratios.svg"),
        report::render_chart(&outcomes),
    )
    .expect("cannot write ratios.svg");
    println!("{table}");
    eprintln!("Wrote target/bench/results.md and target/bench/ratios.svg");
}

async fn run_trials(options: &BenchOptions) -> HashMap<Trial, Vec<Measurements>> {
    let mut inputs = Inputs::new(options.seed, options.scale);
    let mut trials = list_distinct_trials(&options.rows);
    let mut results = HashMap::<_, Vec<_>>::new();
    for run in 1..=options.run_count {
        for (name, trial) in &trials {
            eprint!("run {run}/{} {name:40}", options.run_count);
            let start = Instant::now();
            let measurements = trial.run(&mut inputs).await;
            eprintln!("{measurements:.2?} in {:.1?}", start.elapsed());
            results.entry(*trial).or_default().push(measurements);
        }
        trials.reverse();
    }
    results
}

/// Labels each distinct trial with the name of the first row that uses it.
fn list_distinct_trials(rows: &[Row]) -> Vec<(String, Trial)> {
    let mut trials = Vec::new();
    for row in rows {
        for (label, (trial, _)) in [
            ("wholetrace", row.measured),
            (row.baseline_label, row.baseline),
        ] {
            if trials.iter().all(|(_, existing)| *existing != trial) {
                trials.push((format!("{}, {label}", row.name), trial));
            }
        }
    }
    trials
}
