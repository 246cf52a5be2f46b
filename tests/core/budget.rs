//! The memory budget. `./build.sh test unit` also runs these as Wasm, with the module's 32-bit
//! sizes.

use std::cell::Cell;
use std::rc::Rc;

use prost::Message as _;
use serde_json::json;
use wholetrace::budget::{self, Budget};
use wholetrace::cluster::Relay;
use wholetrace::otlp::batch::{Batch, BatchCounts};
use wholetrace::record;
use wholetrace::sharing::ledger::{Ledger, Refusal};
use wholetrace::time::Instant;

use crate::fixture::*;
use crate::proxy::{Proxy, ProxyOutput};
use crate::spans::*;

#[test]
fn overflowing_cost_never_fits() {
    let budget = Budget::from_settings(&build_settings(json!({})));
    for group_count in [1_000_000, 9_600_000, usize::MAX / 2, usize::MAX] {
        for counts in [
            BatchCounts {
                span_count: 1,
                group_count,
            },
            BatchCounts {
                span_count: group_count.saturating_mul(10),
                group_count: 1,
            },
        ] {
            let cost = budget::estimate_batch_cost(1, counts);
            assert_eq!(
                Ledger::default().admit_message(cost, budget, Instant::ZERO),
                Err(Refusal::OverBudget),
                "{counts:?}"
            );
        }
    }
    let mut ledger = Ledger::default();
    assert_eq!(
        (
            ledger.admit_message(1, budget, Instant::ZERO),
            ledger.set_reservation(1, usize::MAX, budget, Instant::ZERO)
        ),
        (Ok(()), Err(Refusal::MemoryFull))
    );
}

#[test]
fn state_with_many_empty_traces_never_fits() {
    let budget = Budget::from_settings(&build_settings(json!({})));
    for trace_count in [4_500_000, 9_000_000, 27_000_000] {
        assert!(
            record::estimate_cost(&b"\x1a\x00".repeat(trace_count)) > Some(budget.span_bytes),
            "{trace_count}"
        );
    }
    // The state starts with an empty protobuf group under the unknown tag 100.
    let group_prefixed_state =
        [&b"\x08\x01\xa3\x06\xa4\x06"[..], &b"\x1a\x00".repeat(1000)].concat();
    assert!(
        record::decode_snapshot(&group_prefixed_state).is_ok()
            && record::estimate_cost(&group_prefixed_state).is_none()
    );
}

#[test]
fn relay_size_counts_each_resource_copy() {
    let (spans, resource) = (
        build_batch(
            &(1..=150)
                .map(|trace| build_span(trace, 1, 0))
                .collect::<Vec<_>>(),
        ),
        vec![0; 1 << 20],
    );
    let mut batch = Batch::default();
    for _ in 0..140 {
        batch.push_resource(&resource);
        batch.push_scope(&[]);
        spans
            .as_view()
            .iter_spans()
            .for_each(|(_, _, key, span)| batch.push_span(key, span));
    }
    // The total size of 32 copies of each overflows `u32`.
    assert!(Relay::estimate_parts_size(&batch) >= u32::MAX as usize);
}

fn run_one_second(proxy: &mut Proxy, clock: &Cell<u64>) {
    let end = clock.get() + 1000;
    while proxy.next_event_at() < end {
        clock.set(proxy.next_event_at());
        proxy.run_next_event();
    }
}

/// Sends 20 large exports, each to a random worker, and returns the HTTP statuses.
fn export_spans_to_workers(proxy: &mut Proxy, clock: &Cell<u64>) -> Vec<u32> {
    let headers = [
        (":method", "POST"),
        (":path", "/v1/traces"),
        ("content-type", "application/x-protobuf"),
    ];
    let body = build_request(&[build_chat_span(1, 11, 10).with_padding(24 << 20)]).encode_to_vec();
    for _ in 0..20 {
        run_one_second(proxy, clock);
        proxy.send_request(&headers, body.clone());
    }
    run_one_second(proxy, clock);
    let get_reply_status = |output| {
        if let ProxyOutput::Reply(_, reply) = output {
            Some(reply.status)
        } else {
            None
        }
    };
    proxy
        .outputs
        .drain(..)
        .filter_map(get_reply_status)
        .collect()
}

#[test]
fn only_one_worker_exceeds_shared_allowance() {
    let clock = Rc::new(Cell::new(EPOCH));
    let mut proxy = Proxy::start_process(&clock, build_settings(json!({})), 1);
    assert_eq!(export_spans_to_workers(&mut proxy, &clock), [200; 20]);

    // The main thread and one worker have exceeded the shared allowance, so the other worker cannot
    // reserve memory.
    let mut proxy = Proxy::start_process(&clock, build_settings(json!({})), 1);
    proxy
        .iter_nodes()
        .zip([190 << 20, 400 << 20])
        .for_each(|(node, bytes)| node.host().memory_bytes.set(bytes));
    let statuses = export_spans_to_workers(&mut proxy, &clock);
    assert!(
        statuses.contains(&200) && statuses.contains(&503),
        "{statuses:?}"
    );
}
