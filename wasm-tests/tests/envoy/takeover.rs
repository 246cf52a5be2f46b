//! When the assembler's VM traps, another VM takes over.

use std::slice::from_ref;

use harness::envoy::get_module_path;
use stand_ins::http::Client;
use stand_ins::wait::wait_until;
use tempfile::NamedTempFile;
use wasmparser::{Parser, Payload, TypeRef};

use crate::fixture::{Fixture, assert_one_request_each, export_spans_with_retry, generate_turn};

/// No input traps the module, so this copy has `unreachable` at the start of one exported function.
fn build_trapping_module(function: &str) -> NamedTempFile {
    let mut module = std::fs::read(get_module_path()).unwrap();
    let (mut import_count, mut index, mut bodies) = (0, None, Vec::new());
    for payload in Parser::new(0).parse_all(&module) {
        match payload.unwrap() {
            Payload::ImportSection(imports) => {
                import_count = imports
                    .into_imports()
                    .flatten()
                    .filter(|import| matches!(import.ty, TypeRef::Func(_)))
                    .count();
            }
            Payload::ExportSection(exports) => {
                index = exports
                    .into_iter()
                    .flatten()
                    .find(|export| export.name == function)
                    .map(|export| export.index);
            }
            Payload::CodeSectionEntry(body) => bodies.push(body.range()),
            _ => {}
        }
    }
    // Zeros read as "no locals" and then as `unreachable`. The last byte ends the function.
    let body = &bodies[index.expect("the module exports the function") as usize - import_count];
    module[body.start as usize..body.end as usize - 1].fill(0);
    let file = NamedTempFile::new().unwrap();
    std::fs::write(&file, module).unwrap();
    file
}

#[tokio::test]
async fn trap_triggers_takeover_and_backfill() {
    let module = build_trapping_module("proxy_on_request_trailers");
    let mut fixture = Fixture::start_with_launch(|mut launch| {
        // The only worker is the assembler.
        launch.worker_count = 1;
        launch
            .with_backfill(true)
            .with_env("WHOLETRACE_WASM", module.path().display())
    })
    .await;
    let open_turn = generate_turn(1).with_extended_duration();
    fixture.runtime.record_turns(from_ref(&open_turn));
    fixture.envoy.export_spans(open_turn.steps()).await;
    fixture.envoy.wait_for_metric("spans_held", 5).await;

    let trailer_call = fixture
        .envoy
        .build_call("POST", "/v1/traces")
        .with_json(&serde_json::json!({}))
        .with_trailer("x-end", "1");
    assert_eq!(
        trailer_call
            .send_request_with_client(&Client::new_http2())
            .await
            .unwrap()
            .status,
        503
    );
    wait_until("the trap in the log", async || {
        fixture.envoy.find_trap_line().is_some()
    })
    .await;
    fixture.envoy.may_trap = true;

    export_spans_with_retry(&fixture.envoy, from_ref(open_turn.root())).await;
    fixture.envoy.wait_for_metric("takeovers", 1).await;
    assert_one_request_each(&fixture.ingest, &[open_turn, fixture.export_turn(2).await]).await;
    fixture.envoy.wait_for_metric("spans_held", 0).await;
}
