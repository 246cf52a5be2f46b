//! Reading turns back from a Runtime that is not ready, is overloaded, or has another version.

use std::slice::from_ref;
use std::time::Duration;

use serde_json::json;
use stand_ins::http::get_header;
use stand_ins::turn::{RuntimeVersion, TurnGenerator, TurnShape};
use stand_ins::wait::wait_until;

use crate::backfill::{count_reads, generate_long_turn, start_fixture_after_turns};
use crate::fixture::{Fixture, assert_turns_are_complete};
use crate::fleet::Fleet;
use crate::shaping::assert_turn_is_shaped;

#[tokio::test]
async fn closed_tenant_404_is_retried() {
    let turn = generate_long_turn(1);
    let fixture = start_fixture_after_turns(from_ref(&turn), true).await;
    fixture.runtime.set_tenant_closed(true);
    fixture.envoy.export_spans(&turn.spans[3..]).await;
    wait_until("a second read, or a push", async || {
        count_reads(&fixture) > 1 || !fixture.ingest.lock_store().attempts.is_empty()
    })
    .await;
    assert!(
        count_reads(&fixture) > 1,
        "the turn was sent without another read"
    );
    fixture.runtime.set_tenant_closed(false);
    fixture.wait_for_complete_trace(&turn).await;
}

#[tokio::test]
async fn assembler_limits_concurrent_reads_to_two() {
    for replica_count in [1, 3] {
        let turns: Vec<_> = (0..8 * replica_count as u64)
            .map(generate_long_turn)
            .collect();
        let fleet = Fleet::start_proxies(0, replica_count, "sidecar", |launch| {
            launch.with_backfill(true)
        })
        .await;
        fleet.runtime.record_turns(&turns);
        fleet.runtime.set_read_latency(Duration::from_millis(400));
        let trailing_spans: Vec<_> = turns
            .iter()
            .flat_map(|turn| turn.spans[3..].to_vec())
            .collect();
        fleet.owners[0].export_spans(&trailing_spans).await;
        assert_turns_are_complete(&fleet.ingest, &turns).await;
        let peak_read_count = fleet.runtime.get_peak_read_count();
        assert!(
            peak_read_count <= 2 * replica_count,
            "{replica_count} replicas had {peak_read_count} reads at once"
        );
    }
}

#[tokio::test]
async fn reads_renegotiate_protocol_version() {
    let fixture = Fixture::start_with_launch(|launch| {
        launch
            .with_backfill(true)
            .with_config(json!({"runtime": {"follow": false}}))
    })
    .await;
    let mut generator = TurnGenerator::new(1);
    // Each version, and the `Nylorun-Protocol` of each request that one read then takes.
    let stages: [(_, &[_]); 4] = [
        (RuntimeVersion::Protocol23, &["23"]),
        (RuntimeVersion::Protocol18, &["23", "18"]),
        (RuntimeVersion::Protocol18, &["18"]),
        (RuntimeVersion::Protocol23, &["18", "23"]),
    ];
    for (version, expected_protocols) in stages {
        fixture.runtime.set_version(version);
        let turn = generator.generate_turn(&TurnShape {
            version,
            ..TurnShape::default()
        });
        fixture.runtime.record_turns(from_ref(&turn));
        let earlier_count = fixture.runtime.list_requests().len();
        let backfill_call = fixture
            .envoy
            .build_call("POST", "/wholetrace/backfill")
            .with_json(&json!({"session": turn.session, "turn": turn.id}));
        assert_eq!(backfill_call.send_request().await.status, 200);
        assert_turn_is_shaped(
            &fixture.wait_for_complete_trace(&turn).await,
            turn.root(),
            &turn,
        );
        let requests = fixture.runtime.list_requests().split_off(earlier_count);
        let protocols: Vec<_> = requests
            .iter()
            .map(|request| get_header(request.headers(), "nylorun-protocol"))
            .collect();
        assert_eq!(protocols, expected_protocols);

        let check_result = fixture
            .envoy
            .build_call("POST", "/wholetrace/check")
            .send_request()
            .await
            .to_text();
        assert!(
            check_result.contains(&format!("uses protocol {}", protocols[protocols.len() - 1])),
            "{check_result}"
        );
    }
}
