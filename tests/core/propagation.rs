//! W3C Trace Context's grammar and processing model, and the routes that it applies to.

use chacha20::ChaCha8Rng;
use rand_core::SeedableRng;
use wholetrace::metrics::Counter;
use wholetrace::otlp::batch::Batch;
use wholetrace::propagation::edge::{self, EdgeSpan};
use wholetrace::propagation::{Route, TraceContext};

const TRACE_ID: &str = "4bf92f3577b34da6a3ce929d0e0e4736";
const PARENT_ID: &str = "00f067aa0ba902b7";

fn build_hop(traceparents: &[&str], tracestates: &[&str], is_caller_trusted: bool) -> TraceContext {
    fn to_byte_slices<'a>(lines: &[&'a str]) -> Vec<&'a [u8]> {
        lines.iter().map(|line| line.as_bytes()).collect()
    }
    TraceContext::new(
        &to_byte_slices(traceparents),
        &to_byte_slices(tracestates),
        is_caller_trusted,
        &mut ChaCha8Rng::from_seed([7; 32]),
    )
}

fn expand_traceparent(template: &str) -> String {
    template.replace('T', TRACE_ID).replace('P', PARENT_ID)
}

fn normalize_tracestate(lines: &[&str]) -> Option<String> {
    build_hop(&[&expand_traceparent("00-T-P-01")], lines, true).tracestate
}

#[test]
fn valid_context_continues_with_new_parent() {
    let valid_cases = [
        ("00-T-P-00", "00"),
        ("00-T-P-03", "03"),
        ("00-T-P-ff", "03"),
        (" 00-T-P-01\t", "01"),
        ("cc-T-P-01-more", "01"),
    ];
    for (template, flags) in valid_cases {
        let hop = build_hop(&[&expand_traceparent(template)], &[], true);
        assert_eq!(
            hop.outgoing_traceparent.to_header(),
            format!(
                "00-{TRACE_ID}-{}-{flags}",
                hop.outgoing_traceparent.parent_id
            ),
            "{template}"
        );
        assert_ne!(hop.outgoing_traceparent.parent_id.to_string(), PARENT_ID);
    }
}

#[test]
fn invalid_context_starts_new_trace() {
    let invalid_traceparents = [
        "",
        "00-T-P",
        "00-T-P-1",
        "00-T-P-01-",
        "ff-T-P-01",
        "0-T-P-01",
        "cc-T-P-01.x",
        "00-T0-P-01",
        "00-T-P-0x",
    ];
    let other_invalid_values = [
        "00-T-0000000000000000-01",
        "00-00000000000000000000000000000000-P-01",
        "cc-T-P-01-x,00-T-P-01",
        "00-0x{}-P-01",
    ];
    let mut cases: Vec<_> = invalid_traceparents
        .iter()
        .chain(&other_invalid_values)
        .map(|template| vec![expand_traceparent(template)])
        .collect();
    cases.extend([
        vec![expand_traceparent("00-T-P-01").to_uppercase()],
        vec![expand_traceparent("00-T-P-01"); 2],
    ]);
    for lines in cases {
        let hop = build_hop(
            &lines.iter().map(String::as_str).collect::<Vec<_>>(),
            &["a=1"],
            true,
        );
        assert_eq!(
            (
                hop.outcome_counter,
                hop.outgoing_traceparent.flags,
                hop.tracestate,
                hop.caller_traceparent
            ),
            (Counter::ContextInvalid, 3, None, None),
            "{lines:?}"
        );
    }
}

#[test]
fn untrusted_caller_is_only_linked() {
    let hop = build_hop(&[&expand_traceparent("00-T-P-01")], &["a=1"], false);
    assert_ne!(hop.outgoing_traceparent.trace_id.to_string(), TRACE_ID);
    assert_eq!(
        (
            hop.caller_traceparent.unwrap().trace_id.to_string(),
            hop.tracestate
        ),
        (TRACE_ID.into(), None)
    );
}

#[test]
fn tracestate_is_joined_and_validated() {
    assert_eq!(
        normalize_tracestate(&["a=1 ,\t, b@c= 2", "", "0/*_-=3,a=4"]).unwrap(),
        "a=1,b@c= 2,0/*_-=3"
    );
    let oversized_list = (0..33)
        .map(|index| format!("k{index}=1"))
        .collect::<Vec<_>>()
        .join(",");
    for invalid_tracestate in [
        "A=1",
        "@a=1",
        "a =1",
        "a=",
        "a",
        "a=b=c",
        "a=é",
        &format!("a={}", "v".repeat(257)),
        &oversized_list,
    ] {
        assert_eq!(
            normalize_tracestate(&[invalid_tracestate, "ok=1"]),
            None,
            "{invalid_tracestate}"
        );
    }
}

#[test]
fn tracestate_trims_long_members_first() {
    let build_member = |key: char, length: usize| format!("{key}={}", "v".repeat(length - 2));
    let trim_members = |members: &[String]| normalize_tracestate(&[&members.join(",")]).unwrap();
    assert_eq!(
        trim_members(&[build_member('a', 256), build_member('b', 255)]).len(),
        512
    );
    let short_members: Vec<_> = "bcdefg".chars().map(|key| build_member(key, 100)).collect();
    assert_eq!(
        trim_members(&[&[build_member('a', 129)], &short_members[..]].concat()),
        short_members[..5].join(",")
    );
}

#[test]
fn only_the_three_routes_match() {
    assert_eq!(
        Route::from_path(b"/v1/sessions/a%2Fb/commands?x=/y"),
        Some(Route::Command)
    );
    assert_eq!(
        Route::from_path(b"/v1/ag-ui/agents/\xff"),
        Some(Route::AgUi)
    );
    assert_eq!(Route::from_path(b"/v1/a2a/agents/a"), Some(Route::A2a));
    for unmatched_path in [
        "/v1/sessions//commands",
        "/v1/sessions/commands",
        "/v1/sessions/a/b/commands",
        "/v1/a2a/agents/a/card",
        "/v1/a2a/agents/",
    ] {
        assert_eq!(
            Route::from_path(unmatched_path.as_bytes()),
            None,
            "{unmatched_path}"
        );
    }
}

#[test]
fn scalar_property_becomes_text() {
    let values: [&[u8]; 5] = [
        b"12345678",
        &4711_f64.to_le_bytes(),
        &443_i64.to_le_bytes(),
        &[1],
        b"\x02\0\0\0a list",
    ];
    let (mut span, mut batch) = (
        EdgeSpan::new(build_hop(&[], &[], true), Route::A2a, 0),
        Batch::default(),
    );
    values
        .iter()
        .for_each(|value| span.add_property_tag("tag", value));
    span.finish_span(None, 0, &mut batch);
    let tags: Vec<_> = edge::iter_tags(batch.as_view().iter_spans().next().unwrap().3)
        .map(|tag| tag.value.as_text().unwrap())
        .collect();
    assert_eq!(tags, [&b"12345678"[..], b"4711", b"443", b"true"]);
}
