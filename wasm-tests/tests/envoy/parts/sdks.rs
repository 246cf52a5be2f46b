//! The stock OpenTelemetry SDKs for Python and Node.js.

use harness::envoy::resolve_project_path;
use stand_ins::glassray::StoredTrace;
use stand_ins::http::build_url;
use stand_ins::otlp::to_hex;
use stand_ins::runtime::{self, TurnScript};
use stand_ins::turn::TurnShape;
use stand_ins::wait::wait_until;
use tokio::process::Command;

use crate::fixture::{Fixture, sleep_past_settle};
use crate::shaping::assert_turn_is_shaped;

const TURN_COUNT: usize = 10;

#[tokio::test]
async fn python_and_node_sdks_produce_complete_traces() {
    let fixture = Fixture::start_with_defaults().await;
    let (python, http_url, grpc_url) = (
        resolve_project_path("target/sdks/bin/python"),
        fixture.envoy.build_traces_url(),
        build_url(fixture.envoy.ports.grpc, ""),
    );
    let programs = [
        (python.clone(), vec!["export_turns.py", "http", &http_url]),
        (python, vec!["export_turns.py", "grpc", &grpc_url]),
        ("node".into(), vec!["export-turns.mjs", &http_url]),
    ];
    let mut trace_ids = Vec::new();
    for (program, arguments) in programs {
        let mut command = Command::new(program);
        command
            .args(&arguments)
            .arg(TURN_COUNT.to_string())
            .current_dir(resolve_project_path("wasm-tests/sdks"));
        let output = command
            .env_clear()
            .env("PATH", std::env::var("PATH").unwrap())
            .output()
            .await
            .expect("run ./build.sh tools python-sdk node-sdk");
        assert!(
            output.status.success(),
            "{arguments:?}: {}",
            String::from_utf8_lossy(&output.stderr)
        );
        trace_ids.extend(
            String::from_utf8(output.stdout)
                .unwrap()
                .lines()
                .map(|line| const_hex::decode(line).unwrap()),
        );
    }
    assert_eq!(trace_ids.len(), 3 * TURN_COUNT);
    fixture
        .envoy
        .wait_for_metric("traces_delivered", trace_ids.len())
        .await;
    sleep_past_settle().await;
    let store = fixture.ingest.lock_store();
    for id in &trace_ids {
        let trace = &store.traces[id];
        assert_eq!(
            (
                &store.push_span_counts[id][..],
                &*trace.root().unwrap().name
            ),
            (&[4][..], "invoke_agent support")
        );
        assert_eq!(
            trace
                .spans
                .iter()
                .map(|span| span.events.len())
                .sum::<usize>(),
            3
        );
    }
}

#[tokio::test]
async fn turn_is_root_under_short_sdk_span() {
    let fixture = Fixture::start_with_defaults().await.with_runtime_export();
    // Minutes long, so that the caller's span is the shorter on any machine.
    let shape = TurnShape {
        step_count: 60,
        ..TurnShape::default()
    };
    fixture.runtime.set_script(
        "s",
        TurnScript {
            shape,
            has_request_span: true,
            ..TurnScript::default()
        },
    );
    let mut command = Command::new(resolve_project_path("target/sdks/bin/python"));
    command
        .env_clear()
        .arg(resolve_project_path("wasm-tests/sdks/call_runtime.py"))
        .arg(fixture.envoy.build_traces_url());
    let output = command
        .arg(build_url(
            fixture.envoy.ports.public_port,
            "/v1/sessions/s/commands",
        ))
        .arg(runtime::KEY)
        .output()
        .await;
    let output = output.expect("run ./build.sh tools python-sdk node-sdk");
    assert!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&output.stderr)
    );

    let turn = fixture.runtime.list_turns("s").remove(0);
    assert_eq!(
        String::from_utf8_lossy(&output.stdout).trim(),
        to_hex(&turn.trace_id)
    );
    let has_caller =
        |trace: StoredTrace| trace.spans.iter().any(|span| span.name == "POST /api/chat");
    wait_until("the caller's span", async || {
        has_caller(fixture.wait_for_complete_trace(&turn).await)
    })
    .await;
    let trace = fixture.wait_for_complete_trace(&turn).await;
    assert_turn_is_shaped(&trace, turn.root(), &turn);
    assert_eq!(trace.get_tag("user.id"), "u-17");
}
