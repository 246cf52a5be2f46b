//! Retries, backoff, and the isolation of a failing trace from a failing ingest.

use std::ops::RangeInclusive;

use serde_json::json;
use wholetrace::assembler::CallId;
use wholetrace::http::{Call, Response};
use wholetrace::metrics::{Counter, Gauge};

use crate::fixture::*;
use crate::spans::*;

/// The lowest trace number that the test firewall blocks.
const FIRST_BLOCKED_TRACE: u64 = 10_000;

fn export_traces(fixture: &mut Fixture, traces: RangeInclusive<u64>) {
    fixture.export_spans(
        &traces
            .map(|trace| build_root_span(trace, trace))
            .collect::<Vec<_>>(),
    );
}

fn create_fixture(trace_count: u64, overrides: serde_json::Value) -> Fixture {
    let mut fixture = Fixture::new(overrides);
    export_traces(&mut fixture, 1..=trace_count);
    fixture
}

fn has_blocked_trace(call: &Call) -> bool {
    decode_spans(&call.body)
        .iter()
        .any(|span| span.id() >= FIRST_BLOCKED_TRACE)
}

fn has_spans(call: &Call) -> bool {
    !decode_spans(&call.body).is_empty()
}

/// Runs for `seconds` in ticks of 100 ms. `get_fault` gives the response to a call that the ingest
/// does not accept.
fn run_assembler_with_faults(
    fixture: &mut Fixture,
    seconds: u64,
    mut get_fault: impl FnMut(&Call) -> Option<Response>,
) {
    for _ in 0..seconds * 10 {
        fixture.now += 100;
        while let calls = fixture.step_assembler()
            && !calls.is_empty()
        {
            for (id, call) in calls {
                let response = get_fault(&call).unwrap_or_else(|| fixture.handle_call(&call));
                fixture.deliver_response(id, &response);
            }
        }
    }
}

fn run_assembler_with_firewall(fixture: &mut Fixture, seconds: u64, fault: &Response) {
    run_assembler_with_faults(fixture, seconds, |call| {
        has_blocked_trace(call).then(|| fault.clone())
    });
}

fn list_faults() -> Vec<Response> {
    let mut faults = [
        0, 302, 400, 401, 403, 404, 408, 413, 415, 422, 429, 500, 503, 504,
    ]
    .map(build_status_response)
    .to_vec();
    faults.push(Response {
        body: b"<title>Sign in</title>".into(),
        ..build_status_response(200)
    });
    faults
}

/// Returns `ingest.health` and `ingest.last_error` from the status. Asserts that `ingest.healthy`
/// and `Gauge::IngestHealthy` agree with `ingest.health`.
fn get_health(fixture: &mut Fixture) -> (String, String) {
    let ingest = &fixture.get_status()["ingest"];
    let is_healthy = ingest["health"] == "healthy";
    assert_eq!(
        (&ingest["healthy"], fixture.get_gauge(Gauge::IngestHealthy)),
        (&json!(is_healthy), is_healthy.into())
    );
    (
        ingest["health"].as_str().unwrap().into(),
        ingest["last_error"].as_str().unwrap_or_default().into(),
    )
}

fn assert_ingest_is_failing(fixture: &mut Fixture, expected_text: &str) {
    let (health, error) = get_health(fixture);
    assert!(
        health == "failing" && error.contains(expected_text),
        "{health}: {error}"
    );
}

/// Asserts that the status reports `failing_count` failing traces and a healthy ingest, and that
/// its error names no setting.
fn assert_failures_are_isolated(fixture: &mut Fixture, failing_count: u64) {
    let (health, error) = get_health(fixture);
    assert!(
        health == "healthy" && !error.contains("check") && error.contains("trace"),
        "{health}: {error}"
    );
    assert_eq!(
        fixture.get_status()["ingest"]["failing_traces"],
        failing_count
    );
}

/// Returns a fixture with one trace, whose first push received `response`.
fn create_fixture_after_response(response: &Response) -> Fixture {
    let mut fixture = create_fixture(1, json!({}));
    fixture.now += 6000;
    let (id, _) = fixture.step_assembler().remove(0);
    fixture.deliver_response(id, response);
    fixture
}

pub fn create_rejection(span_count: u64) -> Response {
    Response {
        body: json!({"partialSuccess": {"rejectedSpans": span_count}})
            .to_string()
            .into(),
        ..build_status_response(200)
    }
}

#[test]
fn outage_backs_off_all_traces() {
    for fault in list_faults() {
        let mut fixture = create_fixture(60, json!({}));
        run_assembler_with_faults(&mut fixture, 100, |_| Some(fault.clone()));
        let call_count = fixture.call_times.len();
        assert!(
            (32 + 20..32 + 40).contains(&call_count),
            "unexpected call count {call_count} for status {}",
            fault.status
        );
        assert_ingest_is_failing(&mut fixture, "check");
        fixture.advance_time(11);
        assert_eq!(
            (
                fixture.ingest.request_count,
                fixture.get_gauge(Gauge::IngestHealthy)
            ),
            (60, 1)
        );
    }
}

#[test]
fn outage_with_successful_probes_is_throttled() {
    let mut fixture = create_fixture(60, json!({}));
    run_assembler_with_faults(&mut fixture, 100, |call| {
        has_spans(call).then(|| build_status_response(503))
    });
    assert!(
        fixture.call_times.len() < 32 + 2 * 100,
        "call count {} exceeds the limit",
        fixture.call_times.len()
    );
    assert_ingest_is_failing(&mut fixture, "503");
    fixture.advance_time(2);
    assert_eq!(fixture.ingest.request_count, 60);
}

#[test]
fn outage_ends_despite_failing_probes() {
    let mut fixture = create_fixture(50, json!({}));
    run_assembler_with_faults(&mut fixture, 100, |_| Some(build_status_response(503)));
    run_assembler_with_faults(&mut fixture, 11, |call| {
        (!has_spans(call)).then(|| build_status_response(400))
    });
    assert_eq!(
        (fixture.ingest.request_count, get_health(&mut fixture).0),
        (50, "healthy".into())
    );
}

#[test]
fn retry_after_takes_seconds_or_date() {
    for header in ["120", "Fri, 15 Jan 2027 08:02:06 GMT"] {
        let mut fixture = create_fixture_after_response(&Response {
            retry_after: Some(header.into()),
            ..build_status_response(429)
        });
        fixture.advance_time(119);
        assert_eq!(fixture.call_times.len(), 1);
        fixture.advance_time(2);
        assert_eq!(fixture.ingest.request_count, 1);
    }
}

#[test]
fn repeated_retry_after_pauses_all_traces() {
    let mut fixture = create_fixture(60, json!({}));
    run_assembler_with_faults(&mut fixture, 60, |_| {
        Some(Response {
            retry_after: Some("60".into()),
            ..build_status_response(429)
        })
    });
    assert_eq!(fixture.call_times.len(), 32);
    assert_ingest_is_failing(&mut fixture, "429");
    fixture.advance_time(7);
    assert_eq!(fixture.ingest.request_count, 60);
}

#[test]
fn config_update_ends_backoff() {
    let mut fixture = create_fixture(3, json!({}));
    fixture.status_for_call = |call| {
        if get_header(call, ":path") == "/right" {
            200
        } else {
            404
        }
    };
    fixture.advance_time(100);
    assert!(
        fixture.get_trace_status(1)["waiting_for"][0]
            .as_str()
            .unwrap()
            .contains("ingest.url")
    );
    let settings = build_settings(json!({ "ingest": { "url": "http://ingest/right" } }));
    fixture
        .assembler
        .apply_settings(&settings, wholetrace::time::Instant(fixture.now));
    fixture.advance_time(1);
    assert_eq!(fixture.ingest.request_count, 3);
}

#[test]
fn blocked_traces_delay_no_other_traces() {
    let mut faults = list_faults();
    faults.push(Response {
        retry_after: Some("30".into()),
        ..build_status_response(429)
    });
    for fault in faults {
        let mut fixture = Fixture::new(json!({ "assemble": { "settle": "1s" } }));
        for elapsed_seconds in 0..5 {
            export_traces(
                &mut fixture,
                19 * elapsed_seconds + 1..=19 * elapsed_seconds + 19,
            );
            export_traces(
                &mut fixture,
                FIRST_BLOCKED_TRACE + elapsed_seconds..=FIRST_BLOCKED_TRACE + elapsed_seconds,
            );
            run_assembler_with_firewall(&mut fixture, 1, &fault);
            assert_eq!(
                fixture.ingest.request_count as u64,
                19 * elapsed_seconds + 19,
                "status {}",
                fault.status
            );
            assert_failures_are_isolated(&mut fixture, elapsed_seconds + 1);
        }
        run_assembler_with_firewall(&mut fixture, 10, &fault);
        assert_failures_are_isolated(&mut fixture, 5);
        fixture.advance_time(61);
        assert_eq!(
            (
                fixture.ingest.request_count,
                &fixture.get_status()["ingest"]["failing_traces"]
            ),
            (100, &json!(0))
        );
    }
}

#[test]
fn probe_distinguishes_blocked_trace_from_revoked_key() {
    let mut fixture = create_fixture(1, json!({}));
    fixture.advance_time(10);
    export_traces(&mut fixture, FIRST_BLOCKED_TRACE..=FIRST_BLOCKED_TRACE);
    run_assembler_with_firewall(&mut fixture, 60, &build_status_response(403));
    assert_failures_are_isolated(&mut fixture, 1);
    run_assembler_with_faults(&mut fixture, 12, |_| Some(build_status_response(403)));
    assert_ingest_is_failing(&mut fixture, "ingest.api_key_env");
    run_assembler_with_firewall(&mut fixture, 12, &build_status_response(403));
    assert_failures_are_isolated(&mut fixture, 1);
}

#[test]
fn burst_of_blocked_traces_is_bypassed() {
    for (delay_seconds, max_delay_seconds) in [(1, 6), (120, 3)] {
        let mut fixture = Fixture::new(json!({ "assemble": { "settle": "1s" } }));
        export_traces(
            &mut fixture,
            FIRST_BLOCKED_TRACE..=FIRST_BLOCKED_TRACE + 100,
        );
        run_assembler_with_firewall(&mut fixture, delay_seconds, &build_status_response(403));
        assert!(!get_health(&mut fixture).1.contains("key"));
        export_traces(&mut fixture, 1..=10);
        // At least 32 blocked traces get their first attempt each second.
        run_assembler_with_firewall(&mut fixture, max_delay_seconds, &build_status_response(403));
        assert_eq!(fixture.ingest.request_count, 10);
    }
}

#[test]
fn recovery_bypasses_blocked_traces() {
    let mut fixture = create_fixture(1, json!({}));
    export_traces(&mut fixture, FIRST_BLOCKED_TRACE..=FIRST_BLOCKED_TRACE + 50);
    run_assembler_with_firewall(&mut fixture, 60, &build_status_response(403));
    export_traces(&mut fixture, 2..=10);
    run_assembler_with_faults(&mut fixture, 120, |_| Some(build_status_response(503)));
    run_assembler_with_firewall(&mut fixture, 12, &build_status_response(403));
    assert_eq!(fixture.ingest.request_count, 10);
}

#[test]
fn pending_retries_do_not_exhaust_concurrency() {
    let mut fixture = create_fixture(1, json!({}));
    export_traces(
        &mut fixture,
        FIRST_BLOCKED_TRACE..=FIRST_BLOCKED_TRACE + 100,
    );
    run_assembler_with_firewall(&mut fixture, 200, &build_status_response(504));
    export_traces(&mut fixture, 2..=2);
    run_assembler_with_firewall(&mut fixture, 7, &build_status_response(504));
    fixture.now += 60_000;
    let pending_retries: Vec<CallId> = fixture
        .step_assembler()
        .into_iter()
        .filter(|(_, call)| has_spans(call))
        .map(|(id, _)| id)
        .collect();
    assert!(
        pending_retries.len() >= 16,
        "expected at least 16 retries in flight, got {}",
        pending_retries.len()
    );
    export_traces(&mut fixture, 3..=100);
    run_assembler_with_faults(&mut fixture, 6, |_| None);
    assert_eq!(fixture.ingest.request_count, 100);
}

#[test]
fn blocked_trace_is_isolated_from_shared_request() {
    let mut fixture = create_fixture(4, json!({ "ingest": { "traces_per_request": 5 } }));
    export_traces(&mut fixture, FIRST_BLOCKED_TRACE..=FIRST_BLOCKED_TRACE);
    run_assembler_with_firewall(&mut fixture, 7, &build_status_response(400));
    assert_eq!(
        (
            fixture.ingest.list_all_span_ids(),
            fixture.get_gauge(Gauge::SpansHeld)
        ),
        (vec![1, 2, 3, 4], 1)
    );
}

#[test]
fn random_failures_drop_no_spans() {
    for fault in list_faults() {
        let mut fixture = Fixture::new(json!({}));
        let mut rng = fastrand::Rng::with_seed(fault.status.into());
        for elapsed_seconds in 0..25 {
            export_traces(
                &mut fixture,
                8 * elapsed_seconds + 1..=8 * elapsed_seconds + 8,
            );
            run_assembler_with_faults(&mut fixture, 1, |_| rng.bool().then(|| fault.clone()));
        }
        fixture.advance_time(35);
        assert_eq!(
            fixture.ingest.list_all_span_ids().len(),
            200,
            "status {}",
            fault.status
        );
    }
}

#[test]
fn isolated_trace_expires_after_one_day() {
    let firewalls: [fn(&Call) -> u32; 4] = [
        |call| if has_blocked_trace(call) { 400 } else { 200 },
        |call| if has_blocked_trace(call) { 403 } else { 200 },
        |call| if has_blocked_trace(call) { 413 } else { 200 },
        |call| if has_blocked_trace(call) { 500 } else { 200 },
    ];
    for firewall in firewalls {
        let mut fixture = Fixture::new(json!({}));
        fixture.status_for_call = firewall;
        export_traces(&mut fixture, FIRST_BLOCKED_TRACE..=FIRST_BLOCKED_TRACE);
        fixture.advance_time(10);
        for hour in 0..=25 {
            assert_eq!(
                fixture.get_counter(Counter::SpansDroppedExpired),
                u64::from(hour > 24),
                "hour {hour}"
            );
            export_traces(&mut fixture, hour + 1..=hour + 1);
            fixture.advance_time(6);
            assert_eq!(fixture.ingest.list_span_ids(hour + 1), [hour + 1]);
            fixture.advance_time(3600);
        }
        assert_eq!(fixture.get_status()["ingest"]["failing_traces"], 0);
    }
}

#[test]
fn long_outage_expires_no_traces() {
    let outages: [fn(&Call) -> u32; 2] = [|_| 500, |call| if has_spans(call) { 400 } else { 200 }];
    for outage in outages {
        let mut fixture = create_fixture(2, json!({}));
        fixture.status_for_call = outage;
        fixture.advance_time(3 * 86_400);
        assert_eq!(fixture.get_gauge(Gauge::SpansHeld), 2);
    }
}

#[test]
fn intermittent_outage_expires_no_traces() {
    let mut fixture = Fixture::new(json!({}));
    fixture.status_for_call = |call| if has_blocked_trace(call) { 400 } else { 200 };
    export_traces(&mut fixture, FIRST_BLOCKED_TRACE..=FIRST_BLOCKED_TRACE + 9);
    for day in 1..=3 {
        export_traces(&mut fixture, day..=day);
        fixture.advance_time(86_400);
    }
    assert_eq!(
        (
            fixture.ingest.request_count,
            fixture.get_gauge(Gauge::SpansHeld)
        ),
        (3, 10)
    );
}

#[test]
fn rejected_spans_drop_their_trace() {
    let bodies: [&[u8]; 2] = [
        br#"{"partialSuccess":{"rejectedSpans":"1"}}"#,
        b"\x0a\x02\x08\x01",
    ];
    for body in bodies {
        let mut fixture = create_fixture_after_response(&Response {
            body: body.into(),
            ..build_status_response(200)
        });
        fixture.advance_time(60);
        let counters = [
            Counter::SpansRejectedByIngest,
            Counter::SpansDroppedRefused,
            Counter::SpansDelivered,
        ];
        assert_eq!(
            (
                counters.map(|counter| fixture.get_counter(counter)),
                fixture.call_times.len()
            ),
            ([1, 1, 0], 1)
        );
        assert_eq!(fixture.get_trace_status(1)["state"], "dropped");
        assert_ingest_is_failing(&mut fixture, "rejected");
    }
}

#[test]
fn only_partial_rejection_reserves_trace_id() {
    for (rejected_count, expected_ids) in [(1, vec![10, 11]), (2, vec![12])] {
        let mut fixture = Fixture::new(json!({}));
        fixture.export_spans(&[build_span(1, 11, 10), build_span(1, 10, 0)]);
        fixture.now += 6000;
        let (id, call) = fixture.step_assembler().remove(0);
        if rejected_count == 1 {
            fixture.handle_call(&call);
        }
        fixture.deliver_response(id, &create_rejection(rejected_count));
        assert_eq!(fixture.get_trace_status(1)["state"], "dropped");
        fixture.export_spans(&[build_span(1, 12, 0)]);
        assert_eq!(fixture.flush_traces(), 200);
        assert_eq!(
            (
                fixture.ingest.list_span_ids(1),
                fixture.ingest.erased_span_ids.len()
            ),
            (expected_ids, 0)
        );
    }
}

#[test]
fn shared_rejection_drops_only_its_traces() {
    for blocked_count in [1, 5] {
        let mut fixture = Fixture::new(json!({ "ingest": { "traces_per_request": 5 } }));
        export_traces(
            &mut fixture,
            FIRST_BLOCKED_TRACE + blocked_count - 5..=FIRST_BLOCKED_TRACE + blocked_count - 1,
        );
        run_assembler_with_firewall(&mut fixture, 10, &create_rejection(blocked_count));
        let counters = [
            Counter::SpansRejectedByIngest,
            Counter::SpansDroppedRefused,
            Counter::SpansDelivered,
        ];
        assert_eq!(
            counters.map(|counter| fixture.get_counter(counter)),
            [blocked_count, blocked_count, 5 - blocked_count]
        );
        assert_eq!(
            fixture.get_trace_status(FIRST_BLOCKED_TRACE)["state"],
            "dropped"
        );
    }
}

#[test]
fn ingest_is_not_healthy_before_first_request() {
    let mut fixture = create_fixture(1, json!({}));
    assert_eq!(get_health(&mut fixture).0, "untried");
    fixture.advance_time(10);
    assert_eq!(get_health(&mut fixture).0, "healthy");
}

#[test]
fn wrong_ingest_url_loses_no_spans() {
    for (status_for_call, traces_per_request) in [((|_| 400) as fn(&Call) -> u32, 1), (|_| 413, 10)]
    {
        let mut fixture = create_fixture(
            1,
            json!({ "ingest": { "traces_per_request": traces_per_request } }),
        );
        fixture.advance_time(10);
        fixture.status_for_call = status_for_call;
        export_traces(&mut fixture, 2..=100);
        for _ in 0..60 {
            fixture.advance_time(10);
        }
        assert_eq!(fixture.get_gauge(Gauge::SpansHeld), 99);
        assert!(
            fixture.call_times.len() < 33 + 200,
            "call count {} exceeds the limit",
            fixture.call_times.len()
        );
        assert_ingest_is_failing(&mut fixture, "ingest.url");
        fixture.status_for_call = |_| 200;
        fixture.advance_time(11);
        assert_eq!(
            (
                fixture.ingest.list_all_span_ids().len(),
                get_health(&mut fixture).0
            ),
            (100, "healthy".into())
        );
    }
}

#[test]
fn only_otlp_response_acknowledges() {
    let invalid_responses: [(u32, &[u8]); 8] = [
        (200, b"<!DOCTYPE html><title>Sign in</title>"),
        (200, b"\n<html></html>"),
        (200, b"hi hi "),
        (200, br#"{"error":"sign in"}"#),
        (200, b"[1]"),
        (202, b"Accepted"),
        (302, b""),
        (307, b""),
    ];
    for (status_code, body) in invalid_responses {
        let mut fixture = create_fixture(1, json!({}));
        run_assembler_with_faults(&mut fixture, 8, |_| {
            Some(Response {
                body: body.into(),
                ..build_status_response(status_code)
            })
        });
        assert_eq!(
            fixture.get_gauge(Gauge::SpansHeld),
            1,
            "{status_code} {}",
            body.escape_ascii()
        );
        assert_ingest_is_failing(&mut fixture, "ingest.url");
    }
    let valid_bodies: [&[u8]; 6] = [
        b"",
        b"{ }\n",
        br#"{"partialSuccess":null}"#,
        br#"{"partialSuccess":{}}"#,
        br#"{"later":1}"#,
        b"\x0a\x03\x12\x01w",
    ];
    for body in valid_bodies {
        let mut fixture = create_fixture_after_response(&Response {
            body: body.into(),
            ..build_status_response(200)
        });
        let health = get_health(&mut fixture).0;
        assert_eq!(
            (fixture.get_gauge(Gauge::SpansHeld), health),
            (0, "healthy".into()),
            "{}",
            body.escape_ascii()
        );
    }
}
