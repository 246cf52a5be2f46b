//! Wall clock steps between two processes that use the same journal.

use prost::Message;
use serde_json::json;

use crate::bucket::{Bucket, build_journal_config};
use crate::fake_host::Clock;
use crate::fixture::{build_settings, build_status_response};
use crate::proxy::{Proxy, ProxyOutput};
use crate::spans::*;

/// Exports `span`, and serves the proxy's calls for `duration`. Returns the push count.
fn export_span_and_count_pushes(
    proxy: &mut Proxy,
    clock: &Clock,
    bucket: &mut Bucket,
    span: Span,
    duration: u64,
    answers_pushes: bool,
) -> usize {
    let headers = [
        (":method", "POST"),
        (":path", "/v1/traces"),
        ("content-type", "application/x-protobuf"),
    ];
    proxy.send_request(
        &headers,
        build_request(&[span.with_time_range(EPOCH, EPOCH)]).encode_to_vec(),
    );
    let end = clock.get() + duration;
    let mut push_count = 0;
    while proxy.next_event_at() < end {
        clock.set(proxy.next_event_at());
        proxy.run_next_event();
        for output in std::mem::take(&mut proxy.outputs) {
            let ProxyOutput::Call(caller, call) = output else {
                continue;
            };
            if call.cluster == "journal" {
                proxy.send_response(caller, bucket.handle_call(&call));
                continue;
            }
            push_count += 1;
            if answers_pushes {
                proxy.send_response(caller, build_status_response(200));
            }
        }
    }
    push_count
}

#[test]
fn backward_step_does_not_delay_repeat() {
    let clock = Clock::new(EPOCH.into());
    let settings = build_settings(json!({ "journal": build_journal_config() }));
    let mut bucket = Bucket::default();
    let mut proxy = Proxy::start_process(&clock, settings.clone(), 1);
    assert_eq!(
        export_span_and_count_pushes(
            &mut proxy,
            &clock,
            &mut bucket,
            build_root_span(1, 10),
            10_000,
            false
        ),
        1
    );

    // The unanswered push may be stored after the larger one, which must therefore be repeated
    // within a minute.
    let mut proxy = Proxy::start_with_clock_offset(&clock, settings, 2, -3_600_000);
    export_span_and_count_pushes(
        &mut proxy,
        &clock,
        &mut bucket,
        build_chat_span(1, 11, 10),
        90_000,
        true,
    );
    let assembler = proxy
        .iter_nodes()
        .find_map(|node| node.get_assembler())
        .unwrap();
    assert!(
        !assembler.has_traces_to_send(),
        "the repeat is still pending 90 s after the restart"
    );
}
