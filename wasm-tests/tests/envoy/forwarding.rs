//! Any number of replicas: each trace has one owner.

use futures_util::future::join_all;
use harness::envoy::{Envoy, Signal};
use serde_json::json;
use stand_ins::http::{Call, build_url};
use stand_ins::otlp::{WireFormat, build_runtime_export, to_hex};
use stand_ins::runtime;
use stand_ins::turn::{Turn, TurnGenerator, TurnShape};
use stand_ins::wait::wait_until;

use crate::fixture::{
    Fixture, assert_one_request_each, assert_turns_are_complete, collect_spans,
    export_random_batches, generate_turn, run_with_export_load, sleep_past_settle,
};
use crate::fleet::{
    Fleet, add_assembler, build_member_launch, restart_assembler, wait_for_healthy_members,
};

/// Each seventh turn is steered.
fn generate_mixed_turns(count: usize) -> Vec<Turn> {
    let mut generator = TurnGenerator::new(1);
    let mut turns = generator.generate_turns(count, &TurnShape::default());
    for turn in turns.iter_mut().step_by(7) {
        turn.apply_steering(
            generator.rng.usize(1..6),
            &generator.generate_id(16),
            &generator.generate_id(8),
        );
    }
    turns
}

#[tokio::test]
async fn multiple_replicas_send_one_request_per_turn() {
    let mut fleet = Fleet::start_proxies(2, 3, "assembler", |launch| launch).await;
    let mut turns = generate_mixed_turns(999);
    turns.push(TurnGenerator::new(2).generate_turn(&TurnShape {
        padding_bytes: 1_000_000,
        ..TurnShape::default()
    }));
    let export_tasks = turns.chunks(125).zip(10..).map(async |(turn_group, seed)| {
        export_random_batches(
            &fleet.edges,
            &TurnGenerator::new(seed).interleave_spans(turn_group),
            seed,
        )
        .await
    });
    join_all(export_tasks).await;
    join_all(
        fleet
            .edges
            .iter_mut()
            .map(|edge| edge.signal_envoy_and_wait(Signal::KILL)),
    )
    .await;
    assert_one_request_each(&fleet.ingest, &turns).await;
    let delivered_counts = join_all(
        fleet
            .owners
            .iter()
            .map(|owner| owner.get_metric("traces_delivered")),
    )
    .await;
    assert!(
        delivered_counts
            .iter()
            .all(|delivered_count| *delivered_count > 0)
            && delivered_counts.iter().sum::<u64>() == 1000,
        "{delivered_counts:?}"
    );
    let rehomed_counts = join_all(
        fleet
            .owners
            .iter()
            .map(|owner| owner.get_metric("spans_rehomed")),
    )
    .await;
    assert_eq!(rehomed_counts, [0; 3], "the proxies disagreed about owners");
}

async fn wait_for_delivery(assembler: &Envoy) {
    wait_until("the new assembler to deliver a trace", async || {
        assembler.get_metric("traces_delivered").await > 0
    })
    .await;
}

async fn restart_and_scale_up(backfill: bool) -> (Fleet, Vec<Turn>) {
    let mut fleet =
        Fleet::start_proxies(2, 3, "assembler", |launch| launch.with_backfill(backfill)).await;
    let fourth_launch =
        build_member_launch("assembler", &fleet.runtime, &fleet.ingest).with_backfill(backfill);
    let turns = run_with_export_load(&fleet.edges, &fleet.runtime, async {
        for index in 0..3 {
            restart_assembler(&fleet.edges, &mut fleet.owners, index).await;
            wait_for_delivery(&fleet.owners[index]).await;
        }
        add_assembler(&fleet.edges, &mut fleet.owners, fourth_launch).await;
        wait_for_delivery(&fleet.owners[3]).await;
    })
    .await;
    let spans = collect_spans(&turns);
    wait_until("every acknowledged span", async || {
        fleet.ingest.lock_store().count_missing_spans(&spans) == 0
    })
    .await;
    sleep_past_settle().await;
    let store = fleet.ingest.lock_store();
    println!(
        "{} of {} turns complete under their own id, in {} requests",
        store.count_complete_turns(&turns),
        turns.len(),
        store.attempts.len()
    );
    assert_eq!(
        (store.count_missing_spans(&spans), &store.violations[..]),
        (0, &[][..])
    );
    drop(store);
    (fleet, turns)
}

#[tokio::test]
async fn rolling_restart_and_scale_up_are_lossless() {
    restart_and_scale_up(false).await;
}

#[tokio::test]
async fn rolling_restart_with_backfill_completes_turns() {
    let (fleet, turns) = restart_and_scale_up(true).await;
    assert_turns_are_complete(&fleet.ingest, &turns).await;
}

#[tokio::test]
async fn symmetric_replicas_share_turns_tags_and_status() {
    let tags = json!({"propagate": {"tags": {"glassray.customer": {"value": "acme"}}}});
    let fleet =
        Fleet::start_proxies(0, 3, "sidecar", |launch| launch.with_config(tags.clone())).await;
    let mut turns = generate_mixed_turns(100);
    for index in 0..12 {
        let session = format!("s{index}");
        runtime::build_message_call(fleet.owners[index % 3].ports.public_port, &session)
            .send_request()
            .await;
        turns.extend(fleet.runtime.list_turns(&session));
    }
    for turn in &turns[100..] {
        for replica in &fleet.owners {
            wait_until("any replica to report the trace", async || {
                !replica.get_trace_status(&turn.trace_id).await.is_null()
            })
            .await;
        }
    }
    export_random_batches(
        &fleet.owners,
        &TurnGenerator::new(2).interleave_spans(&turns),
        2,
    )
    .await;
    assert_one_request_each(&fleet.ingest, &turns).await;
    assert!(turns[100..].iter().all(|turn| {
        fleet.ingest.lock_store().traces[&turn.trace_id].get_tag("glassray.customer") == "acme"
    }));
    let accepted_counts = join_all(
        fleet
            .owners
            .iter()
            .map(|replica| replica.get_metric("spans_accepted")),
    )
    .await;
    assert_eq!(
        accepted_counts.iter().sum::<u64>(),
        6 * turns.len() as u64,
        "a span was forwarded more than once"
    );
}

#[tokio::test]
async fn edge_acknowledges_only_after_owner() {
    let mut fleet = Fleet::start_proxies(1, 1, "assembler", |launch| launch).await;
    let edge = &fleet.edges[0];
    let turn = generate_turn(1);
    edge.export_spans(turn.steps()).await;
    edge.wait_for_state(&turn.trace_id, "open").await;
    fleet.owners[0].signal_envoy_and_wait(Signal::KILL).await;
    let call = edge.build_export_call(WireFormat::Json, &build_runtime_export(&turn.spans));
    let early_response = call.send_request().await;
    wait_for_healthy_members([edge].into_iter(), 0).await;
    for reply in [early_response, call.send_request().await] {
        assert!(
            reply.status == 503 && !reply.get_header("retry-after").is_empty(),
            "{reply:?}"
        );
    }
    edge.wait_for_log(&["assemblers.cluster"]).await;
}

#[tokio::test]
async fn token_guards_all_receive_paths() {
    let fixture =
        Fixture::start_with_launch(|launch| launch.with_env("WHOLETRACE_TOKEN", "right")).await;
    let trace = format!("/wholetrace/traces/{}", to_hex(&generate_turn(1).trace_id));
    let body = WireFormat::Json.encode_export(&build_runtime_export(&generate_turn(1).spans));
    let guarded_routes = [
        ("POST", "/v1/traces"),
        ("POST", "/wholetrace/flush?stopping"),
        ("POST", "/wholetrace/backfill"),
        ("GET", "/wholetrace/status"),
        ("GET", &trace),
    ];
    for (method, path) in guarded_routes {
        let call = Call::new(method, &build_url(fixture.envoy.ports.otlp, path))
            .with_header("content-type", "application/json")
            .with_body(body.clone());
        for call in [
            call.clone().with_bearer_token("wrong"),
            call.clone().with_bearer_token("righ"),
            call.clone().with_bearer_token("right2"),
            call,
        ] {
            assert_eq!(call.send_request().await.status, 401, "{path}");
        }
    }
    assert_one_request_each(&fixture.ingest, &[fixture.export_turn(2).await]).await;
}

#[tokio::test]
async fn graceful_stop_transfers_open_turns() {
    let mut fleet = Fleet::start_proxies(1, 2, "assembler", |launch| launch).await;

    let turns = generate_mixed_turns(100);
    let (first_halves, second_halves): (Vec<_>, Vec<_>) =
        turns.iter().map(|turn| turn.spans.split_at(3)).unzip();
    fleet.edges[0].export_spans(&first_halves.concat()).await;
    wait_until("the assembler to hold spans", async || {
        fleet.owners[0].get_metric("spans_held").await > 0
    })
    .await;
    assert!(
        fleet.owners[0]
            .signal_launcher_and_wait(Signal::TERM)
            .await
            .success()
    );
    fleet.edges[0].export_spans(&second_halves.concat()).await;
    assert_one_request_each(&fleet.ingest, &turns).await;
}
