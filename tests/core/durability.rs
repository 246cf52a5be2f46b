//! The journal during a handover, a migration and a stop.

use prost::Message as _;
use serde_json::json;
use wholetrace::http::{Reply, Response};
use wholetrace::metrics::{Counter, Gauge};
use wholetrace::record;
use wholetrace::sharing::message::{Acknowledgement, QueryKind};
use wholetrace::time::Instant;

use crate::bucket::{Bucket, build_journal_config};
use crate::fake_host::Clock;
use crate::fixture::*;
use crate::proxy::{Proxy, ProxyOutput};
use crate::spans::*;

/// One proxy process, with a journal and an ingest that respond immediately.
struct JournaledProxy {
    clock: Clock,
    proxy: Proxy,
    bucket: Bucket,
    ingest: FakeIngest,
}

impl JournaledProxy {
    fn start_proxy() -> Self {
        let clock = Clock::new(EPOCH.into());
        let proxy = Proxy::start_process(
            &clock,
            build_settings(json!({ "journal": build_journal_config() })),
            1,
        );
        Self {
            clock,
            proxy,
            bucket: Bucket::default(),
            ingest: FakeIngest::default(),
        }
    }

    fn export_spans(&mut self, spans: &[Span]) {
        let headers = [
            (":method", "POST"),
            (":path", "/v1/traces"),
            ("content-type", "application/x-protobuf"),
        ];
        self.proxy
            .send_request(&headers, build_request(spans).encode_to_vec());
    }

    fn run_next_event(&mut self) {
        self.clock.set(self.proxy.next_event_at());
        self.proxy.run_next_event();
        for output in std::mem::take(&mut self.proxy.outputs) {
            match output {
                ProxyOutput::Reply(_, reply) => assert_eq!(reply.status, 200),
                ProxyOutput::Call(caller, call) if call.cluster == "journal" => self
                    .proxy
                    .send_response(caller, self.bucket.handle_call(&call)),
                ProxyOutput::Call(caller, call) => self
                    .proxy
                    .send_response(caller, self.ingest.handle_push(&call)),
            }
        }
    }

    fn run_for_seconds(&mut self, seconds: u64) {
        let end = self.clock.get() + seconds * 1000;
        while self.clock.get() < end {
            self.run_next_event();
        }
    }

    fn count_held_traces(&self) -> u64 {
        let assemblers = self
            .proxy
            .iter_nodes()
            .filter_map(|node| node.get_assembler());
        assemblers
            .map(|assembler| assembler.read_gauge(Gauge::TracesHeld, Instant(self.clock.get())))
            .sum()
    }
}

#[test]
fn trap_during_handover_loses_no_span() {
    const TRACE_COUNT: u64 = 4;
    // Each trace is one chunk of the handover.
    for transferred_chunk_count in 1..=TRACE_COUNT {
        let mut process = JournaledProxy::start_proxy();
        process.export_spans(
            &(1..=TRACE_COUNT)
                .map(|trace| build_chat_span(trace, 10 + trace, 20 + trace).with_padding(1 << 20))
                .collect::<Vec<_>>(),
        );
        process.run_for_seconds(5);
        process.proxy.upgrade_module(100);
        while process.proxy.process().get_counter(Counter::Handovers) == 0
            || process.count_held_traces() < transferred_chunk_count
        {
            process.run_next_event();
        }
        process.proxy.trap_assembler();
        process.run_for_seconds(20);
        process.export_spans(
            &(1..=TRACE_COUNT)
                .map(|trace| build_root_span(trace, 20 + trace))
                .collect::<Vec<_>>(),
        );
        process.run_for_seconds(20);
        assert_eq!(
            process.ingest.list_all_span_ids(),
            [11, 12, 13, 14, 21, 22, 23, 24],
            "after {transferred_chunk_count} chunks"
        );
    }
}

/// Runs `tick_count` ticks of 100 ms. If `has_peer`, a peer owns every shard and never responds to
/// a chunk that contains spans. Returns the number of such chunks sent.
fn run_ticks_with_unresponsive_peer(
    fixture: &mut Fixture,
    has_peer: bool,
    tick_count: u64,
) -> usize {
    let mut chunk_count = 0;
    for _ in 0..tick_count {
        fixture.now += 100;
        for (id, call) in fixture.step_assembler() {
            let owner = fixture.ledger.instance_id + u64::from(has_peer);
            match get_header(&call, ":path") {
                "/wholetrace/adopt"
                    if record::count_undelivered_spans(
                        &record::decode_snapshot(&call.body).unwrap(),
                    ) > 0 =>
                {
                    chunk_count += 1
                }
                "/wholetrace/adopt" => fixture.deliver_response(id, &build_status_response(200)),
                "/wholetrace/owner" => fixture.deliver_response(
                    id,
                    &Response {
                        body: owner.to_le_bytes().into(),
                        ..build_status_response(200)
                    },
                ),
                _ => {
                    let response = fixture.handle_call(&call);
                    fixture.deliver_response(id, &response);
                }
            }
        }
    }
    chunk_count
}

#[test]
fn migration_delays_no_acknowledgement() {
    let mut fixture = Fixture::new(
        json!({ "journal": build_journal_config(), "assemblers": { "cluster": "assemblers" } }),
    );
    run_ticks_with_unresponsive_peer(&mut fixture, false, 20);
    fixture.export_spans(&[build_chat_span(1, 11, 10)]);
    // The trace receives a span before each step, so it is dirty when its chunk is sent, and again
    // while the chunk is in flight.
    let mut chunk_count = 0;
    for span_id in 100..200 {
        fixture.export_spans(&[build_chat_span(1, span_id, 10)]);
        fixture.send_query(QueryKind::Acknowledge(Acknowledgement {
            reply: Reply::from_bytes(Vec::new()),
            posted_at: fixture.now,
        }));
        chunk_count += run_ticks_with_unresponsive_peer(&mut fixture, true, 1);
        assert!(
            fixture.poll_reply().is_some(),
            "span {span_id} was not acknowledged within one step"
        );
    }
    assert!(chunk_count > 0);
    let mut fixture = fixture.restart_assembler();
    run_ticks_with_unresponsive_peer(&mut fixture, false, 50);
    assert_eq!(fixture.get_gauge(Gauge::SpansHeld), 101);
}

#[test]
fn shutdown_flush_fails_without_durable_journal() {
    let mut fixture = Fixture::new(json!({ "journal": build_journal_config() }));
    fixture.advance_time(1);
    // Each segment holds two of these spans, and takes four seconds to write.
    fixture.export_spans(
        &(1..=30)
            .map(|trace| build_chat_span(trace, 100 + trace, trace).with_padding(1 << 20))
            .collect::<Vec<_>>(),
    );
    fixture.ledger.stop_admission(Instant(fixture.now));
    fixture.send_query(QueryKind::Flush(true));
    for _ in 0..8 {
        let calls = fixture.step_assembler();
        fixture.now += 4000;
        for (id, call) in calls {
            let response = fixture.handle_call(&call);
            fixture.deliver_response(id, &response);
        }
    }
    let reply = fixture.poll_reply().unwrap();
    assert_eq!(reply.status, 503);
    assert!(
        String::from_utf8_lossy(&reply.body)
            .contains("the journal has not stored the latest changes")
    );
}
