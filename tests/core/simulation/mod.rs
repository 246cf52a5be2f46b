//! Seeded schedules of real nodes in several processes, checked against `docs/guarantees.md`.
//!
//! `SEED=123 cargo test -p wholetrace simulation -- --nocapture` replays one schedule, and logs its
//! events. `SCHEDULES=100000` runs more schedules.

mod coverage;
mod delay;
mod disk;
mod disturbances;
mod history;
mod limits;
mod producers;
mod promises;
mod replication;
mod scenario;
mod schedule;
mod upstreams;
mod workload;
mod world;

use std::io::Write;
use std::sync::atomic::{AtomicU64, Ordering};

use coverage::{Coverage, Limit, Promise};

const DEFAULT_SCHEDULE_COUNT: u64 = 10_000;
const THREAD_COUNT: usize = 2;
/// A thread stops after this many failed schedules.
const MAX_FAILURE_COUNT: usize = 10;

/// Each must be incremented in some schedule, or the simulation does not reach that code path.
const REQUIRED_COUNTERS: [&str; 21] = [
    "spans_duplicate",
    "spans_backfilled",
    "spans_rehomed",
    "spans_dropped_sampled",
    "traces_sent_late",
    "traces_sent_idle",
    "traces_sent_pressure",
    "traces_sent_flush",
    "traces_sent_backfill",
    "traces_sent_overdue",
    "traces_sent_repeat",
    "traces_continued",
    "traces_released",
    "ingest_retries",
    "backfills_failed",
    "exports_refused",
    "journal_calls_failed",
    "journal_objects_damaged",
    "turns_recovered",
    "handovers",
    "takeovers",
];

fn read_env_number(name: &str) -> Option<u64> {
    Some(
        std::env::var(name)
            .ok()?
            .parse()
            .unwrap_or_else(|_| panic!("{name} must be a number")),
    )
}

/// Runs the seeds below `schedule_count` that this thread claims. Returns their coverage and the
/// failed seeds.
fn run_schedules(next_seed: &AtomicU64, schedule_count: u64) -> (Coverage, Vec<u64>) {
    let mut total = Coverage::default();
    let mut failed_seeds = Vec::new();
    while failed_seeds.len() < MAX_FAILURE_COUNT {
        let seed = next_seed.fetch_add(1, Ordering::Relaxed);
        if seed >= schedule_count {
            break;
        }
        match std::panic::catch_unwind(|| schedule::run_schedule(seed, false)) {
            Ok(coverage) => total.merge_coverage(coverage),
            Err(_) => {
                println!("replay that with SEED={seed}");
                failed_seeds.push(seed);
            }
        }
    }
    (total, failed_seeds)
}

#[test]
fn schedules_satisfy_guarantees() {
    if let Some(seed) = read_env_number("SEED") {
        println!("{}", schedule::run_schedule(seed, true));
        return;
    }
    let schedule_count = read_env_number("SCHEDULES").unwrap_or(DEFAULT_SCHEDULE_COUNT);
    let next_seed = AtomicU64::new(0);
    let mut total = Coverage::default();
    let mut failed_seeds = Vec::new();
    std::thread::scope(|scope| {
        let threads =
            [(); THREAD_COUNT].map(|()| scope.spawn(|| run_schedules(&next_seed, schedule_count)));
        for thread in threads {
            let (coverage, seeds) = thread.join().unwrap();
            total.merge_coverage(coverage);
            failed_seeds.extend(seeds);
        }
    });
    // The test harness captures `println!`, and discards the output of a test that passes.
    writeln!(std::io::stdout(), "\n{total}").unwrap();
    assert!(
        failed_seeds.is_empty(),
        "the schedules with seeds {failed_seeds:?} failed"
    );

    let kill_count = total.get_schedule_count(Promise::CompleteAfterKill);
    assert!(
        kill_count * 2 >= schedule_count,
        "{kill_count} of {schedule_count} schedules checked a trace through a kill; expected at \
         least half"
    );
    for guarantee in Promise::ALL {
        assert!(
            total.get_schedule_count(guarantee) > 0,
            "no schedule checked {guarantee:?}"
        );
    }
    for counter in REQUIRED_COUNTERS {
        assert!(
            total.counters.contains(counter),
            "no schedule incremented the counter {counter}"
        );
    }
}

#[test]
fn every_limit_is_documented() {
    let guarantees = include_str!("../../../docs/guarantees.md");
    for limit in Limit::ALL {
        assert!(
            guarantees.contains(&format!("\n| {limit} |")),
            "docs/guarantees.md has no row \"{limit}\""
        );
    }
}
