//! Checks that the stand-ins reproduce the failure modes that the other tests rely on.

use std::time::Duration;

use futures_util::future::join_all;
use serde_json::{Value, json};
use stand_ins::glassray::{Glassray, IngestFault, IngestOptions, KEY, RequestLimit};
use stand_ins::http::{Call, Reply, find_free_port};
use stand_ins::otlp::{
    Export, Span, WireFormat, build_runtime_export, format_traceparent, get_scalar, to_hex,
};
use stand_ins::runtime::{self, ExportTarget, Runtime, TurnScript};
use stand_ins::turn::{ContentFormat, RuntimeVersion, Turn, TurnGenerator, TurnShape};
use stand_ins::wait::wait_until;

use crate::fixture::generate_turn;

#[tokio::test]
async fn replacing_ingest_skips_and_detects_erasure() {
    let request_limit = Some(RequestLimit::DecompressedBytes(32_000_000));
    let ingest = Glassray::start_server(IngestOptions {
        request_limit,
        ..IngestOptions::default()
    })
    .await;
    let push = async |spans: &[Span]| {
        WireFormat::Protobuf
            .build_call(&ingest.build_ingest_url(), &build_runtime_export(spans))
            .with_bearer_token(KEY)
            .send_request()
            .await
            .status
    };
    let generate_padded_spans = |padding_bytes| {
        TurnGenerator::new(1)
            .generate_turn(&TurnShape {
                padding_bytes,
                ..TurnShape::default()
            })
            .spans
    };
    assert_eq!(
        [
            push(&generate_padded_spans(6_000_000)).await,
            push(&generate_padded_spans(11_000_000)).await
        ],
        [200, 413]
    );
    let span_without_value = json!({"traceId": to_hex(&[1; 16]), "spanId": to_hex(&[1; 8]), "attributes": [{"key": "k"}]});
    let call = WireFormat::Json
        .build_call(&ingest.build_ingest_url(), &build_runtime_export(&[]))
        .with_bearer_token(KEY);
    let body = json!({"resourceSpans": [{"scopeSpans": [{"spans": [span_without_value]}]}]});
    assert_eq!(
        call.with_body(body.to_string()).send_request().await.status,
        200
    );
    assert_eq!(ingest.lock_store().traces.len(), 0);

    let turn = generate_turn(2);
    assert_eq!(
        [push(turn.steps()).await, push(&turn.spans[5..]).await],
        [200, 200]
    );
    let store = ingest.lock_store();
    let violations: Vec<_> = store
        .violations
        .iter()
        .filter_map(|line| line.splitn(5, ' ').last())
        .collect();
    assert_eq!(
        (store.count_missing_spans(&turn.spans), violations),
        (5, vec!["has no root, or several", "erased spans"])
    );
}

#[tokio::test]
async fn merging_ingest_keeps_spans_and_limits_size() {
    let ingest = Glassray::start_server(IngestOptions {
        merges_pushes: true,
        ..IngestOptions::default()
    })
    .await;
    let push = async |spans: &[Span]| {
        WireFormat::Protobuf
            .build_call(&ingest.build_ingest_url(), &build_runtime_export(spans))
            .with_bearer_token(KEY)
            .send_request()
            .await
            .status
    };
    let large_turn = TurnGenerator::new(1).generate_turn(&TurnShape {
        padding_bytes: 1_600_000,
        ..TurnShape::default()
    });
    let turn = generate_turn(2);
    assert_eq!(
        [
            push(&large_turn.spans).await,
            push(&turn.spans[5..]).await,
            push(turn.steps()).await
        ],
        [413, 200, 200]
    );
    assert_eq!(ingest.lock_store().count_missing_spans(&turn.spans), 0);
    assert_eq!(ingest.lock_store().violations.len(), 0);

    let second_root = Span {
        span_id: vec![9; 8],
        ..turn.root().clone()
    };
    assert_eq!(
        (
            push(&[second_root]).await,
            ingest.lock_store().violations.len()
        ),
        (200, 1)
    );
}

async fn read_turn(runtime: &Runtime, session: &str, turn: &str) -> Reply {
    let call = runtime::build_call(
        "GET",
        runtime.port,
        &format!("/v1/sessions/{session}/turns/{turn}/trace"),
    );
    let unsampled_traceparent = format!("00-{}-{}-00", to_hex(&[1; 16]), to_hex(&[1; 8]));
    call.with_header("traceparent", unsampled_traceparent)
        .send_request()
        .await
}

async fn read_spans(runtime: &Runtime, turn: &Turn) -> Vec<Span> {
    let mut export: Export =
        serde_json::from_slice(&read_turn(runtime, &turn.session, &turn.id).await.body).unwrap();
    export.resource_spans.remove(0).scope_spans.remove(0).spans
}

/// A Runtime whose session `s` runs turns of this shape, with their content as text.
async fn start_scripted_runtime(pause_after_steps: Option<usize>, shape: TurnShape) -> Runtime {
    let runtime = Runtime::start_server(find_free_port()).await;
    let shape = TurnShape {
        content: ContentFormat::Text,
        user_input: "first".into(),
        ..shape
    };
    runtime.set_script(
        "s",
        TurnScript {
            shape,
            pause_after_steps,
            ..TurnScript::default()
        },
    );
    runtime
}

async fn send_call_in_trace(trace_byte: u8, call: Call) {
    assert_eq!(
        call.with_header(
            "traceparent",
            format_traceparent(&[trace_byte; 16], &[trace_byte; 8])
        )
        .send_request()
        .await
        .status,
        200
    );
}

async fn send_session_command(runtime: &Runtime, trace_byte: u8, command: Value) {
    send_call_in_trace(
        trace_byte,
        runtime::build_command_call(runtime.port, "s", &command),
    )
    .await;
}

async fn wait_for_span_count(runtime: &Runtime, count: usize) {
    wait_until(&format!("{count} spans"), async || {
        runtime.get_export_totals().queued_count == count
    })
    .await;
}

/// The trace id of each span, and the root's input.
fn get_trace_ids_and_input(spans: &[Span]) -> (Vec<u8>, String) {
    let input = get_scalar(&spans.last().unwrap().attributes, "gen_ai.input.messages");
    let input: Value = serde_json::from_str(input.as_str().unwrap()).unwrap();
    (
        spans.iter().map(|span| span.trace_id[0]).collect(),
        input[0]["parts"][0]["content"].as_str().unwrap().into(),
    )
}

#[tokio::test]
async fn steered_turn_export_and_read_differ() {
    let runtime = start_scripted_runtime(Some(2), TurnShape::default()).await;
    send_call_in_trace(1, runtime::build_message_call(runtime.port, "s")).await;
    wait_for_span_count(&runtime, 2).await;
    send_call_in_trace(2, runtime::build_steering_call(runtime.port, "s", "remark")).await;
    runtime.resume_turn("s");
    wait_for_span_count(&runtime, 6).await;
    let [turn] = &runtime.list_turns("s")[..] else {
        panic!("steering starts no turn")
    };
    assert_eq!(
        get_trace_ids_and_input(&turn.spans),
        (vec![1, 1, 2, 2, 2, 2], "remark".into())
    );
    assert_eq!(
        get_trace_ids_and_input(&read_spans(&runtime, turn).await),
        (vec![1; 6], "first".into())
    );
}

#[tokio::test]
async fn queued_messages_become_one_turn() {
    let runtime = start_scripted_runtime(Some(2), TurnShape::default()).await;
    for (trace_byte, text) in [(1, "first"), (2, "second"), (3, "third")] {
        send_session_command(
            &runtime,
            trace_byte,
            json!({"type": "message", "content": text}),
        )
        .await;
    }
    for spans in [8, 12] {
        runtime.resume_turn("s");
        wait_for_span_count(&runtime, spans).await;
    }
    let [running_turn, queued_turn] = &runtime.list_turns("s")[..] else {
        panic!("expected two turns")
    };
    assert_eq!(
        get_trace_ids_and_input(&running_turn.spans),
        (vec![1; 6], "first".into())
    );
    assert_eq!(
        get_trace_ids_and_input(&queued_turn.spans),
        (vec![3; 6], "third".into())
    );
    assert_eq!(
        get_trace_ids_and_input(&read_spans(&runtime, queued_turn).await),
        (vec![2; 6], "second".into())
    );
}

#[tokio::test]
async fn pause_and_cancel_produce_expected_spans() {
    let runtime = start_scripted_runtime(
        None,
        TurnShape {
            needs_approval: true,
            ..TurnShape::default()
        },
    )
    .await;
    for (answer, paused_at, ended_at) in [("respond", 2, 8), ("cancel", 10, 11)] {
        send_session_command(&runtime, 1, json!({"type": "message"})).await;
        wait_for_span_count(&runtime, paused_at).await;
        send_session_command(&runtime, 2, json!({"type": answer})).await;
        wait_for_span_count(&runtime, ended_at).await;
    }
    let [answered_turn, cancelled_turn] = &runtime.list_turns("s")[..] else {
        panic!("expected two turns")
    };
    let spans = read_spans(&runtime, answered_turn).await;
    let markers = spans
        .iter()
        .filter(|span| span.start_time_unix_nano == span.end_time_unix_nano);
    assert_eq!(
        markers.map(|span| &span.name).collect::<Vec<_>>(),
        ["turn.paused", "interaction.answered"]
    );
    let [_, _, root] = &read_spans(&runtime, cancelled_turn).await[..] else {
        panic!("expected a call, a marker and the root")
    };
    assert_eq!(
        (
            get_scalar(&root.attributes, "nylorun.turn.status"),
            root.status.as_ref().unwrap().code
        ),
        (json!("cancelled"), 0)
    );
}

#[tokio::test]
async fn older_version_uses_legacy_protocol_and_markers() {
    let runtime = start_scripted_runtime(
        None,
        TurnShape {
            needs_approval: true,
            ..TurnShape::default()
        },
    )
    .await;
    runtime.set_version(RuntimeVersion::Protocol18);
    let send_command = async |protocol: &str, kind: &str| {
        let call = runtime::build_command_call(runtime.port, "s", &json!({"type": kind}));
        call.replace_header("nylorun-protocol", protocol)
            .send_request()
            .await
            .status
    };
    assert_eq!(
        [
            send_command("23", "message").await,
            send_command("18", "message").await
        ],
        [426, 200]
    );
    wait_for_span_count(&runtime, 2).await;
    assert_eq!(
        [
            send_command("16", "message").await,
            send_command("16", "respond").await
        ],
        [409, 200]
    );
    assert_eq!(runtime.list_turns("s")[0].spans[2].name, "command.respond");
}

#[tokio::test]
async fn closed_tenant_and_unknown_session_return_404() {
    let (runtime, turn) = (
        Runtime::start_server(find_free_port()).await,
        generate_turn(1),
    );
    runtime.record_turns(std::slice::from_ref(&turn));
    for (is_closed, session, message) in [
        (true, &*turn.session, "Not found"),
        (false, "other", "Session not found"),
    ] {
        runtime.set_tenant_closed(is_closed);
        let reply = read_turn(&runtime, session, &turn.id).await;
        assert_eq!(
            (reply.status, &reply.parse_json()["message"]),
            (404, &json!(message))
        );
    }
    assert_eq!(read_spans(&runtime, &turn).await.len(), 6);
}

#[tokio::test]
async fn reads_time_out_on_exhausted_pool() {
    let runtime = Runtime::start_server(find_free_port()).await;
    let connection_permit = runtime.acquire_connections(4).await;
    for reply in join_all((0..3).map(|_| read_turn(&runtime, "s", "t"))).await {
        assert_eq!(
            (reply.status, &reply.parse_json()["code"]),
            (503, &json!("read_timeout"))
        );
    }
    drop(connection_permit);
    assert_eq!(
        (
            read_turn(&runtime, "s", "t").await.status,
            runtime.get_peak_read_count()
        ),
        (404, 3)
    );
}

#[tokio::test]
async fn full_export_queue_is_dropped() {
    let (mut runtime, ingest) = (
        Runtime::start_server(find_free_port()).await,
        Glassray::start_server(IngestOptions::default()).await,
    );
    ingest.inject_faults(|_| Some(IngestFault::Delay(Duration::from_secs(60))));
    runtime.start_exporter(ExportTarget {
        url: ingest.build_ingest_url(),
        token: Some(KEY.into()),
        batch_delay: Duration::from_millis(10),
    });
    runtime::build_message_call(runtime.port, "first")
        .send_request()
        .await;
    wait_until("a post to hang", async || {
        ingest.lock_store().peak_in_flight > 0
    })
    .await;
    let shape = TurnShape {
        step_count: 64,
        content: ContentFormat::Off,
        ..TurnShape::default()
    };
    for session in (0..64).map(|index| format!("s{index}")) {
        runtime.set_script(
            &session,
            TurnScript {
                shape: shape.clone(),
                span_interval: Duration::ZERO,
                ..TurnScript::default()
            },
        );
        runtime::build_message_call(runtime.port, &session)
            .send_request()
            .await;
    }
    wait_until("the queue to be dropped", async || {
        runtime.get_export_totals().dropped_count == 8192
    })
    .await;
}
