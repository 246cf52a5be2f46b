//! Request validation on the receive port, and memory reservations in the ledger.

use serde_json::json;
use wholetrace::backfill::client::{ReadTarget, RuntimeClient};
use wholetrace::budget::Budget;
use wholetrace::http::Response;
use wholetrace::receiver::{Endpoint, Exchange, ExchangeStep, Request, RequestError, Worker};
use wholetrace::sharing::ledger::{Ledger, Refusal};
use wholetrace::store::TurnName;
use wholetrace::time::Instant;

use crate::fake_host::Clock;
use crate::fixture::*;
use crate::proxy::{Proxy, ProxyOutput};
use crate::spans::EPOCH;

fn get_refusal_status(method: &str, path: &str, extra_headers: &[(&str, &str)]) -> Option<u32> {
    let headers = [(":method", method)]
        .into_iter()
        .chain(extra_headers.iter().copied())
        .chain([("authorization", "bearer key")]);
    let headers: Vec<_> = headers
        .map(|(name, value)| (name.to_owned(), value.into()))
        .collect();
    let settings = build_settings(json!({ "receive": { "token_env": "KEY" } }));
    Request::from_headers(
        Endpoint::from_path(path.as_bytes()).unwrap(),
        &headers,
        &settings,
    )
    .1
    .map(|error| error.get_http_status())
}

#[test]
fn invalid_headers_are_refused_before_body() {
    let json = ("content-type", "Application/JSON; charset=utf-8");
    assert_eq!(
        get_refusal_status(
            "POST",
            "/v1/traces/?a=b",
            &[json, ("content-encoding", "GZIP")]
        ),
        None
    );
    assert_eq!(
        get_refusal_status(
            "GET",
            "/wholetrace/status",
            &[("authorization", "Bearer keyy")]
        ),
        Some(401)
    );
    assert_eq!(
        get_refusal_status(
            "POST",
            "/wholetrace/flush?stopping",
            &[("origin", "https://page.example")]
        ),
        Some(403)
    );
    assert_eq!(
        get_refusal_status("POST", "/wholetrace/flush?stoping", &[]),
        Some(404)
    );
    assert_eq!(
        get_refusal_status("GET", "/wholetrace/flush", &[]),
        Some(405)
    );
    assert_eq!(
        get_refusal_status(
            "POST",
            "/v1/traces",
            &[json, ("content-length", "99999999999")]
        ),
        Some(413)
    );
    assert_eq!(
        get_refusal_status("POST", "/v1/traces", &[json, ("content-encoding", "br")]),
        Some(415)
    );
}

/// The step after an empty body for `endpoint`, under the default settings.
fn route_empty_request(endpoint: Endpoint) -> ExchangeStep {
    let settings = build_settings(json!({}));
    let mut exchange = Exchange::new(Request::from_headers(endpoint, &[], &settings).0, settings);
    exchange.on_body(
        Vec::new(),
        &mut Worker::new(1),
        &mut UnlimitedMemoryReserver,
        Instant::ZERO,
    )
}

#[test]
fn unknown_endpoint_returns_404_after_body() {
    for endpoint in [
        Endpoint::UnsupportedSignal,
        Endpoint::Unknown,
        Endpoint::WrongPath,
    ] {
        let step = route_empty_request(endpoint);
        assert!(
            matches!(step, ExchangeStep::Reject(error) if error.get_http_status() == 404),
            "{endpoint:?}"
        );
    }
}

#[test]
fn stalled_upload_gets_retryable_status() {
    let clock = Clock::new(EPOCH.into());
    let mut proxy = Proxy::start_process(&clock, build_settings(json!({})), 1);
    proxy.send_request_headers(&[
        (":method", "POST"),
        (":path", "/v1/traces"),
        ("content-type", "application/json"),
    ]);
    while proxy.outputs.is_empty() && clock.get() < EPOCH + 60_000 {
        clock.set(proxy.next_event_at());
        proxy.run_next_event();
    }
    let Some(ProxyOutput::Reply(_, reply)) = proxy.outputs.pop() else {
        panic!("expected ProxyOutput::Reply")
    };
    let body: serde_json::Value = serde_json::from_slice(&reply.body).unwrap();
    const UNAVAILABLE: u64 = 14;
    assert_eq!(
        (
            reply.status,
            body["code"].as_u64(),
            (clock.get() - EPOCH) / 1000
        ),
        (503, Some(UNAVAILABLE), 55)
    );
}

#[test]
fn dead_vm_reservation_expires() {
    let budget = Budget::from_settings(&build_settings(json!({})));
    let mut ledger = Ledger::default();
    assert_eq!(
        ledger.set_reservation(1, budget.span_bytes, budget, Instant::ZERO),
        Ok(())
    );
    assert_eq!(
        (
            ledger.set_reservation(2, 1, budget, Instant(1000)),
            ledger.admit_message(1, budget, Instant(1000))
        ),
        (Err(Refusal::MemoryFull), Err(Refusal::MemoryFull))
    );
    assert_eq!(
        ledger.admit_message(budget.span_bytes, budget, Instant(31_000)),
        Ok(())
    );
}

#[test]
fn read_encodes_ids_and_renegotiates_protocol() {
    let settings = build_settings(json!({ "runtime": build_runtime_config() }));
    let mut client = RuntimeClient::default();
    for session in ["..", "a/é\n"] {
        client.submit_read(
            ReadTarget::Turn(TurnName {
                session_id: session.into(),
                turn_id: "t?1".into(),
            }),
            (),
            false,
        );
    }
    assert!(client.poll_read(&settings).unwrap().1.is_none());
    let (read_call, _) = client.poll_read(&settings).unwrap();
    let upgrade = Response {
        body: br#"{"protocol":{"min":24,"max":26}}"#.into(),
        ..build_status_response(426)
    };
    assert_eq!(client.finish_read(read_call, Some(&upgrade)), None);
    let call = client.poll_read(&settings).unwrap().1.unwrap();
    assert_eq!(
        get_header(&call, ":path"),
        "/v1/sessions/a%2F%C3%A9%0A/turns/t%3F1/trace"
    );
    assert_eq!(get_header(&call, "nylorun-protocol"), "24");
}

#[test]
fn forwards_need_assemblers_setting() {
    for endpoint in [
        Endpoint::Forward,
        Endpoint::Adopt,
        Endpoint::Owner,
        Endpoint::Turns,
        Endpoint::TurnStatus,
    ] {
        let step = route_empty_request(endpoint);
        assert!(
            matches!(step, ExchangeStep::Reject(RequestError::NoAssemblers)),
            "{endpoint:?}"
        );
    }
}
