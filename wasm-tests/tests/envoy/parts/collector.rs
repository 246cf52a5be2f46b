//! A real Collector: behind wholetrace, as in the shipped recipe for a second backend, and in front
//! of it.

use std::process::Stdio;

use harness::envoy::resolve_project_path;
use serde_json::json;
use stand_ins::glassray::{Glassray, IngestFault, IngestOptions, KEY};
use stand_ins::http::{build_url, find_free_port};
use stand_ins::otlp::{WireFormat, build_runtime_export};
use stand_ins::turn::{TurnGenerator, TurnShape};
use stand_ins::wait::wait_until;
use tokio::net::TcpStream;
use tokio::process::Command;

use crate::fixture::{Fixture, assert_one_request_each, assert_turns_are_complete};
use crate::shaping::assert_turn_is_shaped;

#[tokio::test]
async fn both_backends_survive_either_outage() {
    let port = find_free_port();
    let fixture =
        Fixture::start_with_launch(|launch| launch.with_env("GLASSRAY_URL", build_url(port, "")))
            .await;
    let mut second_backend = Glassray::start_server(IngestOptions::default()).await;
    let mut command = Command::new(resolve_project_path("target/peer/otelcol"));
    command
        .env_clear()
        .arg("--config")
        .arg(resolve_project_path("envoy/collector/collector.yaml"))
        .envs([
            ("COLLECTOR_ADDRESS", format!("127.0.0.1:{port}")),
            ("COLLECTOR_GLASSRAY_URL", build_url(fixture.ingest.port, "")),
            ("GLASSRAY_API_KEY", KEY.into()),
            ("SECOND_BACKEND_URL", second_backend.build_ingest_url()),
            ("SECOND_BACKEND_KEY", KEY.into()),
        ]);
    let _collector = command
        .stderr(Stdio::null())
        .kill_on_drop(true)
        .spawn()
        .expect("run ./build.sh tools collector");
    wait_until("the Collector", async || {
        TcpStream::connect(("127.0.0.1", port)).await.is_ok()
    })
    .await;

    second_backend.stop_server().await;
    let mut refusals = [503, 429].into_iter();
    fixture
        .ingest
        .inject_faults(move |_| refusals.next().map(IngestFault::Status));
    let mut generator = TurnGenerator::new(1);
    let turns = generator.generate_turns(30, &TurnShape::default());
    for batch in generator.interleave_spans(&turns).chunks(40) {
        fixture.envoy.export_spans(batch).await;
    }
    assert_turns_are_complete(&fixture.ingest, &turns).await;
    second_backend.resume_server().await;
    assert_turns_are_complete(&second_backend, &turns).await;
    for backend in [&fixture.ingest, &second_backend] {
        assert_turn_is_shaped(
            &backend.lock_store().traces[&turns[0].trace_id],
            turns[0].root(),
            &turns[0],
        );
    }
}

#[tokio::test]
async fn collector_exports_over_http_and_grpc() {
    for exporter in ["otlp_http", "otlp_grpc"] {
        let fixture = Fixture::start_with_defaults().await;
        let port = find_free_port();
        let target = if exporter == "otlp_grpc" {
            fixture.envoy.ports.grpc
        } else {
            fixture.envoy.ports.otlp
        };
        let config = json!({
            "receivers": {"otlp": {"protocols": {"http": {"endpoint": format!("127.0.0.1:{port}")}}}},
            "exporters": {exporter: {"endpoint": build_url(target, ""), "tls": {"insecure": true}}},
            "service": {"telemetry": {"metrics": {"level": "none"}}, "pipelines": {"traces": {"receivers": ["otlp"], "exporters": [exporter]}}},
        });
        let mut command = Command::new(resolve_project_path("target/peer/otelcol"));
        command
            .env_clear()
            .arg(format!("--config=yaml:{config}"))
            .stderr(Stdio::null())
            .kill_on_drop(true);
        let _collector = command.spawn().expect("run ./build.sh tools collector");
        wait_until("the Collector", async || {
            TcpStream::connect(("127.0.0.1", port)).await.is_ok()
        })
        .await;

        let mut generator = TurnGenerator::new(1);
        let turns = generator.generate_turns(
            100,
            &TurnShape {
                padding_bytes: 5000,
                ..TurnShape::default()
            },
        );
        for batch in generator.interleave_spans(&turns).chunks(150) {
            assert_eq!(
                WireFormat::Json
                    .build_call(&build_url(port, "/v1/traces"), &build_runtime_export(batch))
                    .send_request()
                    .await
                    .status,
                200
            );
        }
        assert_one_request_each(&fixture.ingest, &turns).await;
    }
}
