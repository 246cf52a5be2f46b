//! Following the Runtime's feed of turns.

use std::cell::Cell;
use std::slice::from_ref;
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use futures_util::future::join_all;
use harness::cpu::reserve_cpu;
use harness::envoy::{Envoy, LaunchConfig};
use serde_json::json;
use stand_ins::glassray::Glassray;
use stand_ins::otlp::{WireFormat, build_runtime_export};
use stand_ins::runtime::{self, BATCH_DELAY, CursorFault, ExportTarget, Runtime, TurnScript};
use stand_ins::turn::{Turn, TurnGenerator, TurnShape};
use stand_ins::wait::wait_until;
use tokio::time::sleep;

use crate::fixture::{
    Fixture, assert_spans_stored_once, assert_turns_are_complete, collect_spans,
    export_spans_with_retry,
};
use crate::fleet::Fleet;
use crate::journal::apply_journal_defaults;
use crate::journal::kills::kill_ten_times;

const OUTAGE_DURATION: Duration = Duration::from_secs(120);

fn enable_feed_following(launch: LaunchConfig) -> LaunchConfig {
    apply_journal_defaults(launch).with_backfill(true)
}

fn get_past_timestamp_nanos(seconds: u64) -> u64 {
    (SystemTime::now() - Duration::from_secs(seconds))
        .duration_since(UNIX_EPOCH)
        .unwrap()
        .as_nanos() as u64
}

async fn wait_for_feed_health(envoy: &Envoy, health: &str) {
    wait_until(&format!("the feed to be {health}"), async || {
        envoy.get_status().await["feed"]["health"] == health
    })
    .await;
}

/// Starts four turns a second in the Runtime itself, as triggers do, while `disruption` runs.
/// Returns them.
async fn run_turns_during(runtime: &Runtime, disruption: impl Future<Output = ()>) -> Vec<Turn> {
    let (is_done, mut sessions) = (Cell::new(false), Vec::new());
    let load = async {
        while !is_done.get() {
            let session = format!("s{}", sessions.len());
            runtime.set_script(
                &session,
                TurnScript {
                    span_interval: Duration::from_millis(700),
                    ..TurnScript::default()
                },
            );
            assert_eq!(
                runtime::build_message_call(runtime.port, &session)
                    .send_request()
                    .await
                    .status,
                200
            );
            sessions.push(session);
            sleep(Duration::from_millis(250)).await;
        }
    };
    tokio::join!(load, async {
        disruption.await;
        is_done.set(true);
    });
    sessions
        .iter()
        .flat_map(|session| runtime.list_turns(session))
        .collect()
}

async fn assert_every_turn_once(ingest: &Glassray, runtime: &Runtime, turns: &[Turn]) {
    assert_spans_stored_once(ingest, &collect_spans(turns)).await;
    let (dropped_count, complete_count) = (
        runtime.get_export_totals().dropped_count,
        ingest.lock_store().count_complete_turns(turns),
    );
    println!(
        "{} turns, {complete_count} under their own ids, with {dropped_count} spans dropped and \
         {} reads",
        turns.len(),
        runtime.count_reads()
    );
    assert!(
        dropped_count > 1000,
        "the exporter dropped too few spans for a valid test"
    );
    assert_eq!(ingest.lock_store().violations, [""; 0]);
}

#[tokio::test(flavor = "multi_thread")]
async fn kills_and_outage_store_each_turn_once() {
    let mut fixture = Fixture::start_with_launch(enable_feed_following).await;
    fixture.runtime.start_exporter(ExportTarget {
        url: fixture.envoy.build_traces_url(),
        token: None,
        batch_delay: BATCH_DELAY,
    });
    wait_for_feed_health(&fixture.envoy, "following").await;
    let disruption = async {
        kill_ten_times(&mut fixture.envoy, &fixture.ingest, || {}).await;
        fixture.envoy.kill_processes();
        sleep(OUTAGE_DURATION).await;
        fixture.envoy.restart_process().await;
    };
    let turns = run_turns_during(&fixture.runtime, disruption).await;
    assert_every_turn_once(&fixture.ingest, &fixture.runtime, &turns).await;
    assert_turns_are_complete(&fixture.ingest, &turns).await;
    assert!(fixture.runtime.get_peak_read_count() <= 2);
}

#[tokio::test(flavor = "multi_thread")]
async fn three_assemblers_store_each_turn_once() {
    let Fleet {
        mut edges,
        mut owners,
        ingest,
        mut runtime,
    } = Fleet::start_proxies(1, 3, "assembler", enable_feed_following).await;
    runtime.start_exporter(ExportTarget {
        url: edges[0].build_traces_url(),
        token: edges[0].launch.get_token(),
        batch_delay: BATCH_DELAY,
    });
    join_all(
        owners
            .iter()
            .map(|owner| wait_for_feed_health(owner, "following")),
    )
    .await;
    // Ten kills, before, during and after a two-minute edge outage. A kill 3 s after a restart
    // interrupts the recovery of traces.
    let disruption = async {
        let mut kill_owners = async |kills: &[(u64, usize, u64)]| {
            for &(delay_seconds, index, downtime_seconds) in kills {
                sleep(Duration::from_secs(delay_seconds)).await;
                owners[index].kill_processes();
                sleep(Duration::from_secs(downtime_seconds)).await;
                owners[index].restart_process().await;
            }
        };
        kill_owners(&[(8, 0, 0), (8, 1, 12), (3, 2, 0)]).await;
        edges[0].kill_processes();
        tokio::join!(
            sleep(OUTAGE_DURATION),
            kill_owners(&[(8, 2, 40), (3, 0, 0), (8, 1, 12), (8, 0, 4), (8, 2, 0)])
        );
        edges[0].restart_process().await;
        kill_owners(&[(8, 0, 4), (3, 1, 0)]).await;
    };
    let turns = run_turns_during(&runtime, disruption).await;
    assert_every_turn_once(&ingest, &runtime, &turns).await;
}

async fn assert_none_is_read(
    proxy: &Envoy,
    assemblers: &[Envoy],
    ingest: &Glassray,
    runtime: &Runtime,
) {
    join_all(
        assemblers
            .iter()
            .map(|assembler| wait_for_feed_health(assembler, "following")),
    )
    .await;
    let (mut generator, shape) = (
        TurnGenerator::new(1),
        TurnShape {
            step_count: 1,
            ..TurnShape::default()
        },
    );
    for _ in 0..50 {
        let turns = generator.generate_turns(200, &shape);
        runtime.record_in_feed(&turns);
        export_spans_with_retry(proxy, &collect_spans(&turns)).await;
    }
    wait_until("the feed to account for every turn", async || {
        let statuses = join_all(assemblers.iter().map(Envoy::get_status)).await;
        statuses
            .iter()
            .flat_map(|status| status["feed"]["turns"]["delivered"].as_u64())
            .sum::<u64>()
            == 10_000
    })
    .await;
    assert_eq!(
        (runtime.count_reads(), ingest.lock_store().traces.len()),
        (0, 10_000)
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn delivered_turns_are_not_backfilled() {
    let _cpu = reserve_cpu().await;
    let fixture = Fixture::start_with_launch(enable_feed_following).await;
    assert_none_is_read(
        &fixture.envoy,
        from_ref(&fixture.envoy),
        &fixture.ingest,
        &fixture.runtime,
    )
    .await;
    let fleet = Fleet::start_proxies(1, 3, "assembler", enable_feed_following).await;
    assert_none_is_read(
        &fleet.edges[0],
        &fleet.owners,
        &fleet.ingest,
        &fleet.runtime,
    )
    .await;
}

#[tokio::test]
async fn refusal_on_other_edge_triggers_backfill() {
    let limit_body_size = |launch: LaunchConfig| {
        enable_feed_following(launch).with_config(json!({"receive": {"max_body": "64KiB"}}))
    };
    let fleet = Fleet::start_proxies(2, 1, "assembler", limit_body_size).await;
    let turn = TurnGenerator::new(1).generate_turn(&TurnShape::default());
    fleet.runtime.record_turns(from_ref(&turn));
    let oversized_turn = TurnGenerator::new(2).generate_turn(&TurnShape {
        padding_bytes: 100_000,
        ..TurnShape::default()
    });
    let batch = build_runtime_export(&[turn.steps(), &oversized_turn.spans].concat());
    let refusal = fleet.edges[0]
        .build_export_call(WireFormat::JsonGzip, &batch)
        .send_request()
        .await;
    assert_eq!(refusal.status, 413);
    // The Runtime's next batch comes after its delay.
    sleep(BATCH_DELAY).await;
    fleet.edges[1].export_spans(from_ref(turn.root())).await;
    assert_turns_are_complete(&fleet.ingest, &[turn]).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn history_is_sent_only_on_resend() {
    let mut fixture = Fixture::start_with_launch(|launch| launch.with_journal()).await;
    fixture
        .runtime
        .add_historical_turns((0..99_900).map(|index| {
            (
                format!("old-{}", index % 999),
                get_past_timestamp_nanos(200_000 - index),
            )
        }));
    let recent_turns = fixture.runtime.add_historical_turns((0..100).map(|index| {
        (
            format!("recent-{index}"),
            get_past_timestamp_nanos(3000 - 20 * index),
        )
    }));
    fixture.envoy.launch = fixture.envoy.launch.clone().with_backfill(true);
    fixture.envoy.restart_process().await;
    wait_for_feed_health(&fixture.envoy, "following").await;
    let unexported_turns = TurnGenerator::new(1).generate_turns(1, &TurnShape::default());
    fixture.runtime.record_in_feed(&unexported_turns);
    let start = Instant::now();
    assert_turns_are_complete(&fixture.ingest, &unexported_turns).await;
    println!("a turn that was never exported took {:?}", start.elapsed());
    assert_eq!(
        (
            fixture.runtime.count_reads(),
            fixture.ingest.lock_store().traces.len()
        ),
        (1, 1)
    );

    let reply = fixture
        .envoy
        .build_call("POST", "/wholetrace/backfill")
        .with_json(&json!({"since": "1h"}))
        .send_request()
        .await;
    assert_eq!(reply.status, 202);
    wait_until("the re-send", async || {
        fixture.envoy.get_status().await["resend"]["state"] == "done"
    })
    .await;
    assert_turns_are_complete(
        &fixture.ingest,
        &recent_turns
            .iter()
            .map(|historical_turn| historical_turn.generate_turn())
            .collect::<Vec<_>>(),
    )
    .await;
    assert_eq!(fixture.ingest.lock_store().traces.len(), 101);
}

#[tokio::test]
async fn session_resend_is_routed_to_owners() {
    let fleet = Fleet::start_proxies(0, 2, "assembler", enable_feed_following).await;
    let sessions = ["people/Zoë", "another"].into_iter().cycle().take(20);
    let historical_turns = fleet.runtime.add_historical_turns(
        sessions.map(|session| (session.into(), get_past_timestamp_nanos(100_000))),
    );
    let reply = fleet.owners[0]
        .build_call("POST", "/wholetrace/backfill")
        .with_json(&json!({"session": "people/Zoë"}))
        .send_request()
        .await;
    assert_eq!(reply.status, 202);
    wait_until("the re-send", async || {
        fleet.owners[0].get_status().await["resend"]["state"] == "done"
    })
    .await;
    assert_turns_are_complete(
        &fleet.ingest,
        &historical_turns
            .iter()
            .step_by(2)
            .map(|historical_turn| historical_turn.generate_turn())
            .collect::<Vec<_>>(),
    )
    .await;
    assert_eq!(fleet.ingest.lock_store().traces.len(), 10);
}

#[tokio::test]
async fn feed_errors_log_once_without_loss() {
    let fixture =
        Fixture::start_with_launch(|launch| launch.with_journal().with_backfill(true)).await;
    wait_for_feed_health(&fixture.envoy, "following").await;
    let unexported_turns = TurnGenerator::new(1).generate_turns(2, &TurnShape::default());
    fixture.runtime.record_in_feed(&unexported_turns);
    fixture.runtime.invalidate_cursors(CursorFault::Mismatch);
    assert_turns_are_complete(&fixture.ingest, &unexported_turns).await;

    fixture.runtime.set_feed_enabled(false);
    wait_for_feed_health(&fixture.envoy, "unavailable").await;
    fixture
        .wait_for_complete_trace(&fixture.export_turn(2).await)
        .await;
    fixture.envoy.wait_for_log(&["has no feed of turns"]).await;
    assert_eq!(
        [&["refused the feed's cursor"][..], &["feed of turns"]]
            .map(|words| fixture.envoy.find_log_lines(words).len()),
        [1, 1]
    );
}
