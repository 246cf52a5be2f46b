//! W3C Trace Context's processing model, as the Runtime sees its result.

use std::collections::HashSet;

use serde_json::json;
use stand_ins::http::get_header;
use stand_ins::otlp::{parse_traceparent, to_hex};
use stand_ins::runtime;
use stand_ins::wait::wait_until;

use crate::fixture::Fixture;
use crate::shaping::assert_turn_is_shaped;

const TRACE_ID: &str = "7d3b9c41e0a85f26b4c8d1907e5a3f62";
const PARENT_ID: &str = "a1c5e9037b2d4f68";

struct ForwardedContext {
    trace_id: String,
    flags: String,
    tracestate: Option<String>,
}

/// Sends these headers through the proxy, and checks what holds for every request.
async fn send_request_through_proxy(
    fixture: &Fixture,
    traceparents: &[Vec<u8>],
    tracestates: &[Vec<u8>],
) -> ForwardedContext {
    let call = traceparents
        .iter()
        .fold(fixture.build_message("w3c", None), |call, value| {
            call.with_header("traceparent", value)
        });
    let reply = tracestates
        .iter()
        .fold(call, |call, value| call.with_header("tracestate", value))
        .send_request()
        .await;
    assert_eq!(reply.status, 200);
    let request = fixture
        .runtime
        .list_requests()
        .pop()
        .expect("the Runtime received the request");
    let headers = request.headers();
    let traceparent = get_header(headers, "traceparent");
    let (trace_id, parent_id) = parse_traceparent(traceparent).expect(traceparent);
    assert_eq!(
        traceparent,
        format!(
            "00-{}-{}-{}",
            to_hex(&trace_id),
            to_hex(&parent_id),
            &traceparent[53..55]
        )
    );
    assert_ne!(to_hex(&parent_id), PARENT_ID);
    assert_eq!(reply.get_header("traceresponse"), traceparent);
    assert!(
        ["traceparent", "tracestate"]
            .iter()
            .all(|name| headers.get_all(*name).iter().count() <= 1),
        "{headers:?}"
    );
    let tracestate = headers
        .get("tracestate")
        .map(|value| String::from_utf8_lossy(value.as_bytes()).into());
    ForwardedContext {
        trace_id: to_hex(&trace_id),
        flags: traceparent[53..].into(),
        tracestate,
    }
}

/// `T` and `P` stand for the caller's ids.
fn expand_traceparent(pattern: &str) -> Vec<u8> {
    pattern
        .replace('T', TRACE_ID)
        .replace('P', PARENT_ID)
        .into()
}

pub async fn check_traceparent_rules(fixture: &Fixture) {
    let vendor_tracestate = [b"vendor=1".to_vec()];
    let valid_cases = [
        ("00-T-P-01", "01"),
        ("00-T-P-00", "00"),
        ("00-T-P-02", "02"),
        ("00-T-P-03", "03"),
        // Flags that this version does not define are propagated as zero.
        ("00-T-P-fd", "01"),
        (" \t00-T-P-01\t ", "01"),
        ("01-T-P-01", "01"),
        ("fe-T-P-01-fields-of-a-later-version", "01"),
    ];
    for (pattern, flags) in valid_cases {
        let forwarded_context =
            send_request_through_proxy(fixture, &[expand_traceparent(pattern)], &vendor_tracestate)
                .await;
        assert_eq!(
            (
                &*forwarded_context.trace_id,
                &*forwarded_context.flags,
                forwarded_context.tracestate.as_deref()
            ),
            (TRACE_ID, flags, Some("vendor=1")),
            "{pattern}"
        );
    }

    let (zero_trace_id_header, zero_parent_id_header) =
        (format!("00-{:032}-P-01", 0), format!("00-T-{:016}-01", 0));
    let (uppercase_trace_id_header, uppercase_parent_id_header) = (
        format!("00-{}-P-01", TRACE_ID.to_uppercase()),
        format!("00-T-{}-01", PARENT_ID.to_uppercase()),
    );
    let patterns = "ff-T-P-01 0-T-P-01 000-T-P-01 0g-T-P-01 0A-T-P-01 00-T-P-01- 00-T-P-01-more \
                     01-T-P-01.more 01-T-P-1 00-T-P 00-T-P-0g 00-T-P-0A 00-T-P-001 00-T0-P-01 \
                     00-T-P0-01 00-P-P-01 00_T_P_01";
    let patterns = patterns.split(' ').chain([
        &*zero_trace_id_header,
        &zero_parent_id_header,
        &uppercase_trace_id_header,
        &uppercase_parent_id_header,
    ]);
    let mut invalid_headers: Vec<_> = patterns
        .map(|pattern| vec![expand_traceparent(pattern)])
        .collect();
    invalid_headers.push(vec![expand_traceparent("00-T-P-01"); 2]);
    invalid_headers.push(vec![
        [expand_traceparent("00-T-P-"), b"\xff\xfe".to_vec()].concat(),
    ]);
    let mut seen_trace_ids = HashSet::from([TRACE_ID.to_owned()]);
    for headers in invalid_headers.iter().chain([&Vec::new()]) {
        let forwarded_context =
            send_request_through_proxy(fixture, headers, &vendor_tracestate).await;
        let case: Vec<_> = headers
            .iter()
            .map(|value| String::from_utf8_lossy(value))
            .collect();
        assert!(
            seen_trace_ids.insert(forwarded_context.trace_id),
            "no new trace for {case:?}"
        );
        assert_eq!(
            (&*forwarded_context.flags, forwarded_context.tracestate),
            ("03", None),
            "{case:?}"
        );
    }
    fixture
        .envoy
        .wait_for_metric("context_invalid", invalid_headers.len())
        .await;
}

#[tokio::test]
async fn only_valid_traceparent_is_continued() {
    let fixture = Fixture::start_with_defaults().await;
    check_traceparent_rules(&fixture).await;
    fixture.envoy.wait_for_metric("context_continued", 8).await;
    wait_until("the count of new traces", async || {
        fixture.envoy.get_metric("context_started").await >= 1
    })
    .await;
    assert_ne!(
        send_request_through_proxy(&fixture, &[Vec::new()], &[])
            .await
            .trace_id,
        TRACE_ID
    );
}

#[tokio::test]
async fn tracestate_is_joined_validated_and_trimmed() {
    let fixture = Fixture::start_with_defaults().await;
    let build_members = |count: usize, size: usize| {
        (0..count)
            .map(|index| format!("k{index:02}={}", "v".repeat(size - 4)))
            .collect::<Vec<_>>()
            .join(",")
    };
    let forward_tracestate = async |values: &[&[u8]]| {
        let values: Vec<_> = values.iter().map(|value| value.to_vec()).collect();
        let forwarded_context =
            send_request_through_proxy(&fixture, &[expand_traceparent("00-T-P-01")], &values).await;
        assert_eq!(
            forwarded_context.trace_id, TRACE_ID,
            "tracestate must not invalidate traceparent"
        );
        forwarded_context.tracestate.unwrap_or_default()
    };
    let long_member = format!("long={}", "x".repeat(200));
    let exact_cases: [(&[&str], &str); 9] = [
        (&["b=2,a=1"], "b=2,a=1"),
        (&["b=2", "a=1,c=3"], "b=2,a=1,c=3"),
        (&["a=1 ,\tb=2,, ,c= 3"], "a=1,b=2,c= 3"),
        (&["", "a=1"], "a=1"),
        (
            &["1tenant@system=x,a_-*/z=!~"],
            "1tenant@system=x,a_-*/z=!~",
        ),
        (&[&build_members(32, 8)], &build_members(32, 8)),
        (&[&long_member], &long_member),
        // Above 512 characters, members longer than 128 are removed first, then members from the
        // end.
        (
            &[&long_member, &build_members(4, 100)],
            &build_members(4, 100),
        ),
        (&[&build_members(8, 100)], &build_members(5, 100)),
    ];
    for (values, expected) in exact_cases {
        assert_eq!(
            forward_tracestate(
                &values
                    .iter()
                    .map(|value| value.as_bytes())
                    .collect::<Vec<_>>()
            )
            .await,
            expected,
            "{values:?}"
        );
    }

    // W3C lets a proxy drop the bad member or the whole header.
    let (long_key, long_value) = (
        format!("{}=1", "k".repeat(257)),
        format!("k={}", "v".repeat(257)),
    );
    let invalid_members: [&[u8]; 10] = [
        b"Upper=1",
        b"=1",
        b"novalue",
        b"empty=",
        b"a b=1",
        b"k=a=b",
        b"ok=2",
        b"k=\xff\xfe",
        long_key.as_bytes(),
        long_value.as_bytes(),
    ];
    for member in invalid_members {
        let forwarded_tracestate = forward_tracestate(&[b"ok=1", member]).await;
        assert!(
            ["", "ok=1"].contains(&&*forwarded_tracestate),
            "{forwarded_tracestate}"
        );
    }
    let forwarded_tracestate = forward_tracestate(&[build_members(33, 8).as_bytes()]).await;
    assert!(
        forwarded_tracestate.is_empty() || forwarded_tracestate == build_members(32, 8),
        "{forwarded_tracestate}"
    );
}

#[tokio::test]
async fn mcp_turn_is_delivered_without_edge_span() {
    let fixture = Fixture::start_with_defaults().await.with_runtime_export();
    let sent_traceparent = expand_traceparent("00-T-P-01");
    let body =
        json!({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": "run_agent"}});
    let call = runtime::build_call(
        "POST",
        fixture.envoy.ports.public_port,
        "/v1/mcp/agents/support",
    )
    .with_json(&body);
    let reply = call
        .with_header("traceparent", &sent_traceparent)
        .send_request()
        .await;
    assert_eq!((reply.status, reply.get_header("traceresponse")), (200, ""));
    assert_eq!(
        get_header(fixture.runtime.list_requests()[0].headers(), "traceparent").as_bytes(),
        sent_traceparent
    );

    let turn = fixture.runtime.list_turns("support").remove(0);
    assert_turn_is_shaped(
        &fixture.wait_for_complete_trace(&turn).await,
        turn.root(),
        &turn,
    );
    assert_eq!(fixture.envoy.get_metric("edge_spans").await, 0);
}
