//! Config pushes and module upgrades.

use std::slice::from_ref;
use std::time::Duration;

use harness::envoy::{Discovery, get_module_path};
use hyper::{Response, body::Incoming};
use serde_json::json;
use stand_ins::http::{Client, get_header};
use stand_ins::otlp::{JSON, PROTOBUF};
use stand_ins::runtime;
use stand_ins::turn::{TurnGenerator, TurnShape};
use stand_ins::wait::wait_until;
use tempfile::NamedTempFile;
use tokio::time::sleep;

use crate::fixture::{
    Fixture, assert_one_request_each, assert_spans_stored_once, collect_spans, generate_turn,
    run_with_export_load,
};

/// The module with an empty custom section appended, which Envoy treats as a new module.
pub fn build_upgraded_module(version: u8) -> NamedTempFile {
    let section = [0, 2, 1, b'a' + version];
    let file = NamedTempFile::new().unwrap();
    std::fs::write(
        &file,
        [std::fs::read(get_module_path()).unwrap(), section.into()].concat(),
    )
    .unwrap();
    file
}

/// Pushes `count` configs, upgrading the module halfway, while turns flow.
pub async fn push_configs_under_load(fixture: &Fixture, count: usize) {
    *fixture.ingest.lock_store() = Default::default();
    let module_file = build_upgraded_module(1);
    let long_turns = TurnGenerator::new(50).generate_turns(20, &TurnShape::default());
    for turn in &long_turns {
        fixture.envoy.export_spans(turn.steps()).await;
    }
    let mut turns = run_with_export_load(from_ref(&fixture.envoy), &fixture.runtime, async {
        let mut launch = fixture.envoy.launch.clone();
        for index in 0..=count {
            launch = match index == count / 2 {
                true => launch.with_env("WHOLETRACE_WASM", module_file.path().display()),
                false => {
                    launch.with_config(json!({"assemble": {"retain": format!("{}m", 20 + index)}}))
                }
            };
            fixture.envoy.push_config(&launch).await;
            sleep(Duration::from_millis(250)).await;
        }
    })
    .await;
    fixture
        .envoy
        .wait_for_metric("spans_held", 5 * long_turns.len())
        .await;
    assert!(fixture.envoy.get_metric("handovers").await >= 1);
    fixture
        .envoy
        .export_spans(&collect_spans(&long_turns))
        .await;
    turns.extend(long_turns);
    assert_one_request_each(&fixture.ingest, &turns).await;
    assert!(
        fixture
            .ingest
            .lock_store()
            .traces
            .values()
            .all(|trace| trace.get_tag("wholetrace.partial").is_null())
    );
    fixture.envoy.wait_for_metric("spans_held", 0).await;
}

#[tokio::test]
async fn config_pushes_and_upgrade_are_lossless() {
    push_configs_under_load(
        &Fixture::start_with_launch(|launch| launch.with_discovery(Discovery::Listeners)).await,
        20,
    )
    .await;
}

/// An event stream that keeps the present listener, and its root contexts, alive.
pub async fn open_event_stream(fixture: &Fixture, agent: &str) -> Response<Incoming> {
    fixture.set_pause_after(agent, 0);
    let call = runtime::build_call(
        "POST",
        fixture.envoy.ports.public_port,
        &format!("/v1/ag-ui/agents/{agent}"),
    );
    call.open_stream(&Client::new_http1()).await.unwrap()
}

#[tokio::test]
async fn pushed_key_applies_while_listener_drains() {
    let wrong_key = json!({"ingest": {"api_key_env": "RUNTIME_API_KEY"}, "runtime": null});
    let fixture = Fixture::start_with_launch(|launch| {
        launch
            .with_backfill(true)
            .with_config(wrong_key)
            .with_discovery(Discovery::Listeners)
    })
    .await;
    let _stream = open_event_stream(&fixture, "agent").await;
    let turns = TurnGenerator::new(1).generate_turns(50, &TurnShape::default());
    fixture.envoy.export_spans(&collect_spans(&turns)).await;
    fixture
        .envoy
        .wait_for_log(&["ingest.api_key_env", "401"])
        .await;
    fixture
        .envoy
        .push_config(
            &fixture
                .envoy
                .launch
                .clone()
                .with_config(json!({"ingest": {"api_key_env": "GLASSRAY_API_KEY"}})),
        )
        .await;
    assert_spans_stored_once(&fixture.ingest, &collect_spans(&turns)).await;
    assert_eq!(
        fixture
            .envoy
            .get_stat("http.public.downstream_rq_active")
            .await,
        1,
        "the stream is still open"
    );
}

#[tokio::test]
async fn rollback_applies_and_invalid_push_is_ignored() {
    let fixture =
        Fixture::start_with_launch(|launch| launch.with_discovery(Discovery::Listeners)).await;
    let module_file = build_upgraded_module(1);
    let initial_launch = fixture.envoy.launch.clone();
    let json_launch = initial_launch.clone().with_env("GLASSRAY_ENCODING", "json");
    let upgraded_launch = json_launch
        .clone()
        .with_env("WHOLETRACE_WASM", module_file.path().display());
    let open_turn = generate_turn(0);
    fixture.envoy.export_spans(open_turn.steps()).await;
    let (mut streams, mut seed) = (Vec::new(), 0);
    let mut wait_for_encoding = async |media_type: &str| {
        wait_until(&format!("a delivery as {media_type}"), async || {
            seed += 1;
            fixture
                .wait_for_complete_trace(&fixture.export_turn(seed).await)
                .await;
            get_header(
                &fixture.ingest.lock_store().attempts.last().unwrap().headers,
                "content-type",
            ) == media_type
        })
        .await;
    };
    for (launch, media_type) in [
        (&json_launch, JSON),
        (&initial_launch, PROTOBUF),
        (&upgraded_launch, JSON),
        (&initial_launch, PROTOBUF),
    ] {
        streams.push(open_event_stream(&fixture, &format!("agent{}", streams.len())).await);
        fixture.envoy.push_config(launch).await;
        wait_for_encoding(media_type).await;
    }
    fixture
        .envoy
        .publish_config(&json_launch.with_config(json!({"assemble": {"setle": "1s"}})));
    fixture.envoy.wait_for_log(&["assemble.setle"]).await;
    wait_for_encoding(PROTOBUF).await;
    fixture.envoy.export_spans(from_ref(open_turn.root())).await;
    fixture.wait_for_complete_trace(&open_turn).await;
}
