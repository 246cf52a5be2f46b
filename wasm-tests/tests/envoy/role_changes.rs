//! A config push that turns a proxy which holds traces into an edge.

use harness::envoy::{Discovery, Envoy, LaunchConfig, Signal};
use serde_json::json;
use stand_ins::turn::{TurnGenerator, TurnShape};
use stand_ins::wait::wait_until;
use tokio::time::timeout;

use crate::fixture::{Fixture, SETTLE_TIME, assert_turns_are_complete, collect_spans};
use crate::fleet::wait_for_healthy_members;

#[tokio::test]
async fn demoted_proxy_transfers_turns_to_owner() {
    let owner = LaunchConfig::new("assembler");
    let owner_ports = [owner.ports.otlp];
    // The cluster is there from the start, since only listeners are pushed.
    let standalone_config = json!({"assemblers": null, "assemble": {"settle": "10m"}});
    let mut fixture = Fixture::start_with_launch(|launch| {
        launch
            .with_assemblers(&owner_ports)
            .with_config(standalone_config)
            .with_discovery(Discovery::Listeners)
    })
    .await;
    let turns = TurnGenerator::new(1).generate_turns(50, &TurnShape::default());
    let (finished_turns, open_turns) = turns.split_at(25);
    let (first_halves, second_halves): (Vec<_>, Vec<_>) =
        open_turns.iter().map(|turn| turn.spans.split_at(3)).unzip();
    let held_spans = [collect_spans(finished_turns), first_halves.concat()].concat();
    fixture.envoy.export_spans(&held_spans).await;
    fixture
        .envoy
        .wait_for_metric("spans_held", held_spans.len())
        .await;

    // The owner has not started, so the turns cannot be transferred.
    let edge_config = json!({"ingest": null, "assemblers": {"cluster": "assemblers"}});
    fixture
        .envoy
        .push_config(&fixture.envoy.launch.clone().with_config(edge_config))
        .await;
    fixture.envoy.wait_for_log(&["ingest", "owners"]).await;
    let flush_call = fixture.envoy.build_call("POST", "/wholetrace/flush");
    if let Ok(reply) = timeout(3 * SETTLE_TIME, flush_call.send_request()).await {
        assert_ne!(
            reply.status, 200,
            "a flush succeeded although no turn was transferred"
        );
    }

    let owner = owner
        .with_upstreams(fixture.runtime.port, fixture.ingest.port)
        .with_assemblers(&owner_ports);
    let owner =
        Envoy::start_process(&owner.with_config(json!({"assemble": {"settle": "1s"}}))).await;
    wait_for_healthy_members([&fixture.envoy, &owner].into_iter(), 1).await;
    wait_until("a flush to succeed", async || {
        flush_call.send_request().await.status == 200
    })
    .await;
    fixture.envoy.signal_envoy_and_wait(Signal::KILL).await;
    owner.export_spans(&second_halves.concat()).await;
    assert_turns_are_complete(&fixture.ingest, &turns).await;
}
