//! Requests to the ingest, and handling of ingest failures.

use std::collections::HashMap;
use std::slice::from_ref;
use std::time::{Duration, Instant};

use serde_json::json;
use stand_ins::glassray::{IngestFault, IngestOptions};
use stand_ins::http::{TlsIdentity, find_free_port, get_header};
use stand_ins::otlp::{JSON, PROTOBUF, to_hex};
use stand_ins::turn::{TurnGenerator, TurnShape};
use stand_ins::wait::wait_until;
use tokio::time::sleep;

use crate::fixture::{
    Fixture, assert_spans_stored_once, assert_turns_are_complete, collect_spans, generate_turn,
};

#[tokio::test]
async fn tls_verifies_hostname_and_ca() {
    for (name, is_trusted, expects_delivery) in [
        ("localhost", true, true),
        ("other.test", true, false),
        ("localhost", false, false),
    ] {
        let identity = TlsIdentity::new(name).unwrap();
        let authority = if is_trusted {
            identity.clone()
        } else {
            TlsIdentity::new(name).unwrap()
        };
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, authority.authority_pem).unwrap();
        let port = find_free_port();
        let options = IngestOptions {
            port: Some(port),
            tls: Some(identity),
            ..IngestOptions::default()
        };
        let fixture = Fixture::start_with_ingest(options, |launch| {
            launch
                .with_env("GLASSRAY_URL", format!("https://localhost:{port}"))
                .with_env("GLASSRAY_CA_FILE", file.path().display())
        })
        .await;
        let turn = fixture.export_turn(1).await;
        if expects_delivery {
            fixture.wait_for_complete_trace(&turn).await;
            let headers = fixture.ingest.lock_store().attempts[0].headers.clone();
            assert_eq!(
                ["content-type", "content-encoding"].map(|name| get_header(&headers, name)),
                [PROTOBUF, "gzip"]
            );
        } else {
            wait_until("a refused certificate", async || {
                fixture
                    .envoy
                    .get_stats("cluster.glassray.ssl.fail_verify")
                    .await
                    .values()
                    .any(|count| *count > 0)
            })
            .await;
            wait_until("an unhealthy status", async || {
                fixture.envoy.get_status().await["ingest"]["health"] == "failing"
            })
            .await;
            assert_eq!(
                (
                    fixture.envoy.get_metric("spans_held").await,
                    fixture.ingest.lock_store().attempts.len()
                ),
                (6, 0)
            );
        }
    }
}

#[tokio::test]
async fn traces_share_uncompressed_json_request() {
    let fixture = Fixture::start_with_config(
        json!({"ingest": {"encoding": "json", "compression": "none", "traces_per_request": 10}}),
    )
    .await;
    let turns = TurnGenerator::new(1).generate_turns(40, &TurnShape::default());
    fixture.envoy.export_spans(&collect_spans(&turns)).await;
    assert_turns_are_complete(&fixture.ingest, &turns).await;
    let store = fixture.ingest.lock_store();
    assert!(
        store.attempts.len() < 40 && store.push_span_counts.values().all(|pushes| pushes == &[6])
    );
    for attempt in &store.attempts {
        assert_eq!(
            ["content-type", "content-encoding"].map(|name| get_header(&attempt.headers, name)),
            [JSON, ""]
        );
        assert!(attempt.trace_ids.len() <= 10);
    }
}

#[tokio::test]
async fn transient_faults_are_retried() {
    let fixture = Fixture::start_with_defaults().await;
    let faults = [
        IngestFault::Status(408),
        IngestFault::Status(429),
        IngestFault::Status(500),
        IngestFault::Status(503),
        IngestFault::DroppedResponse,
        IngestFault::RetryAfter(3),
    ];
    for (fault, seed) in faults.into_iter().zip(1..) {
        let mut pending_fault = Some(fault);
        fixture.ingest.inject_faults(move |_| pending_fault.take());
        let turn = fixture.export_turn(seed).await;
        fixture
            .envoy
            .wait_for_metric("traces_delivered", seed as usize)
            .await;
        fixture.wait_for_complete_trace(&turn).await;
    }
    fixture
        .envoy
        .wait_for_metric("ingest_retries", faults.len())
        .await;
    let store = fixture.ingest.lock_store();
    let [.., refused_attempt, retried_attempt] = &store.attempts[..] else {
        unreachable!()
    };
    assert!(
        retried_attempt.received_at - refused_attempt.received_at >= Duration::from_secs(3),
        "Retry-After was not honoured"
    );
}

#[tokio::test]
async fn rejected_trace_does_not_block_others() {
    let fixture = Fixture::start_with_defaults().await;
    let turns = TurnGenerator::new(1).generate_turns(30, &TurnShape::default());
    let faults = [
        IngestFault::Status(400),
        IngestFault::Status(413),
        IngestFault::Status(500),
        IngestFault::PartialRejection(2),
    ];
    let faults_by_trace: HashMap<_, _> = turns
        .iter()
        .map(|turn| turn.trace_id.clone())
        .zip(faults)
        .collect();
    fixture
        .ingest
        .inject_faults(move |trace_ids| faults_by_trace.get(trace_ids.first()?).copied());
    fixture
        .envoy
        .export_spans(&collect_spans(&turns[..4]))
        .await;
    wait_until("the first responses", async || {
        fixture.ingest.lock_store().attempts.len() >= 4
    })
    .await;
    fixture
        .envoy
        .export_spans(&collect_spans(&turns[4..]))
        .await;
    assert_turns_are_complete(&fixture.ingest, &turns[3..]).await;
    fixture
        .envoy
        .wait_for_metric("spans_dropped_refused", 6)
        .await;
    fixture
        .envoy
        .wait_for_log(&[&to_hex(&turns[3].trace_id), "rejected"])
        .await;
    fixture
        .envoy
        .wait_for_state(&turns[3].trace_id, "dropped")
        .await;
    fixture
        .envoy
        .wait_for_metric("spans_rejected_by_ingest", 2)
        .await;
    fixture.envoy.wait_for_metric("spans_held", 18).await;
    fixture.ingest.inject_faults(|_| None);
    fixture.envoy.flush_traces().await;
    assert_turns_are_complete(&fixture.ingest, &turns).await;
}

#[tokio::test]
async fn misconfiguration_is_reported_without_loss() {
    let fixture = Fixture::start_with_defaults().await;
    let settings = [
        (401, "ingest.api_key_env"),
        (403, "ingest.api_key_env"),
        (404, "ingest.url"),
        (415, "ingest.encoding"),
    ];
    for (status, setting) in settings {
        fixture
            .ingest
            .inject_faults(move |_| Some(IngestFault::Status(status)));
        let turn = fixture.export_turn(status.into()).await;
        wait_until(setting, async || {
            let error = fixture.envoy.get_status().await["ingest"]["last_error"].to_string();
            error.contains(setting) && error.contains(&status.to_string())
        })
        .await;
        fixture.ingest.inject_faults(|_| None);
        fixture.envoy.flush_traces().await;
        assert_eq!(fixture.ingest.lock_store().count_complete_turns(&[turn]), 1);
    }
}

#[tokio::test]
async fn concurrency_scales_but_serializes_each_trace() {
    let fixture = Fixture::start_with_defaults().await;
    fixture
        .ingest
        .inject_faults(|_| Some(IngestFault::Delay(Duration::from_secs(3))));
    let first_turn = fixture.export_turn(1).await;
    fixture
        .envoy
        .wait_for_state(&first_turn.trace_id, "sending")
        .await;
    // The ingest would store this newer version first, if it were sent at once.
    fixture.ingest.inject_faults(|_| None);
    let late_span = TurnGenerator::new(2).generate_child_span(first_turn.root(), "late");
    fixture.export_caller_span(&late_span).await;
    fixture
        .wait_for_spans(&first_turn.trace_id, from_ref(&late_span))
        .await;
    assert_eq!(
        fixture.ingest.lock_store().push_span_counts[&first_turn.trace_id],
        [6, 7]
    );

    fixture
        .ingest
        .inject_faults(|_| Some(IngestFault::Delay(Duration::from_secs(1))));
    let turns = TurnGenerator::new(3).generate_turns(300, &TurnShape::default());
    fixture.envoy.export_spans(&collect_spans(&turns)).await;
    assert_turns_are_complete(&fixture.ingest, &turns).await;
    let peak_in_flight = fixture.ingest.lock_store().peak_in_flight;
    assert!(peak_in_flight > 32, "{peak_in_flight} in flight");
}

#[tokio::test]
async fn rate_limited_ingest_causes_few_retries() {
    let fixture = Fixture::start_with_defaults().await;
    let mut accept_times: Vec<Instant> = Vec::new();
    fixture.ingest.inject_faults(move |_| {
        accept_times.retain(|accepted_at| accepted_at.elapsed() < Duration::from_millis(300));
        let has_capacity = accept_times.len() < 40;
        accept_times.extend(has_capacity.then(Instant::now));
        Some(if has_capacity {
            IngestFault::Delay(Duration::from_millis(300))
        } else {
            IngestFault::Status(429)
        })
    });
    let turns = TurnGenerator::new(1).generate_turns(600, &TurnShape::default());
    fixture.envoy.export_spans(&collect_spans(&turns)).await;
    assert_turns_are_complete(&fixture.ingest, &turns).await;
    let retry_count = fixture.envoy.get_metric("ingest_retries").await;
    assert!(retry_count < 150, "{retry_count} requests were refused");
}

#[tokio::test]
async fn ingest_outage_loses_no_span() {
    let mut fixture = Fixture::start_with_defaults().await;
    fixture
        .wait_for_complete_trace(&fixture.export_turn(0).await)
        .await;
    fixture.ingest.stop_server().await;
    let mut turns = vec![generate_turn(1)];
    fixture.envoy.export_spans(&turns[0].spans).await;
    let load = async {
        let mut generator = TurnGenerator::new(2);
        for _ in 0..30 {
            let new_turns = generator.generate_turns(10, &TurnShape::default());
            fixture.envoy.export_spans(&collect_spans(&new_turns)).await;
            turns.extend(new_turns);
            sleep(Duration::from_secs(1)).await;
        }
    };
    let flush_call = fixture.envoy.build_call("POST", "/wholetrace/flush");
    let ((), flush_reply) = tokio::join!(load, flush_call.send_request());
    assert_eq!(
        flush_reply.status, 503,
        "a flush that cannot deliver must report failure"
    );
    let request_count = fixture.envoy.get_metric("ingest_requests").await;
    println!(
        "{request_count} requests for {} traces during the outage",
        turns.len()
    );
    assert!(request_count < 100, "each trace must have its own backoff");
    fixture.ingest.resume_server().await;
    assert_turns_are_complete(&fixture.ingest, &turns).await;
    assert_spans_stored_once(&fixture.ingest, &collect_spans(&turns)).await;
    fixture.envoy.wait_for_metric("ingest_healthy", 1).await;
}
