//! An assembler on a virtual clock, with stand-ins for the ingest and the Runtime's log.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use serde_json::json;
use wholetrace::assembler::{Assembler, CallId};
use wholetrace::budget::Budget;
use wholetrace::config::Settings;
use wholetrace::http::Reply;
use wholetrace::http::{Call, Response};
use wholetrace::ids::{Id, TraceId};
use wholetrace::metrics::{Counter, Gauge};
use wholetrace::otlp::batch::Batch;
use wholetrace::receiver::MemoryReserver;
use wholetrace::sharing::ledger::{Ledger, Refusal};
use wholetrace::sharing::message::{Message, Query, QueryKind, ReplyTo};
use wholetrace::time::Instant;

use crate::bucket::Bucket;
use crate::feed::Feed;
use crate::invariants::assert_invariants;
use crate::spans::*;

pub fn build_settings(overrides: serde_json::Value) -> Rc<Settings> {
    let ingest = json!({
        "cluster": "ingest",
        "url": "http://ingest",
        "api_key_env": "KEY",
        "compression": "none",
    });
    let mut config = json!({ "ingest": ingest });
    for (section, keys) in overrides.as_object().unwrap() {
        let Some(keys) = keys.as_object() else {
            config[section] = keys.clone();
            continue;
        };
        for (key, value) in keys {
            config[section][key] = value.clone();
        }
    }
    Rc::new(Settings::from_bytes(config.to_string().as_bytes(), |_| Some("key".into())).unwrap())
}

pub fn build_runtime_config() -> serde_json::Value {
    json!({
        "cluster": "runtime",
        "url": "http://localhost:4000",
        "api_key_env": "KEY",
        "follow": false,
    })
}

pub fn build_status_response(status: u32) -> Response {
    Response {
        status,
        ..Response::default()
    }
}

pub fn get_header<'a>(call: &'a Call, name: &str) -> &'a str {
    call.headers
        .iter()
        .find(|(header_name, _)| *header_name == name)
        .map_or("", |(_, value)| value)
}

pub struct UnlimitedMemoryReserver;

impl MemoryReserver for UnlimitedMemoryReserver {
    fn reserve_callback_memory(&mut self, _: usize) -> Result<(), Refusal> {
        Ok(())
    }

    fn reserve_request_memory(&mut self, _: usize) -> Result<(), Refusal> {
        Ok(())
    }
}

/// Builds a healthy Runtime's response to `call`, which reads a turn from `runtime_log`.
pub fn build_read_response(runtime_log: &BTreeMap<String, Vec<Span>>, call: &Call) -> Response {
    let turn = get_header(call, ":path")
        .strip_prefix("/v1/sessions/session%2F1/turns/")
        .unwrap()
        .strip_suffix("/trace");
    let spans = runtime_log
        .get(turn.unwrap())
        .map_or(&[][..], Vec::as_slice);
    Response {
        body: serde_json::to_vec(&build_request(spans)).unwrap(),
        ..build_status_response(200)
    }
}

/// Stores the latest push of each trace id, and records each span that a push erased.
#[derive(Default)]
pub struct FakeIngest {
    /// Whether a push keeps the stored spans whose ids it omits.
    pub merges_pushes: bool,
    /// A larger request is answered 413, and counted in `refusal_count`.
    pub max_request_bytes: Option<usize>,
    pub refusal_count: usize,
    pub traces: BTreeMap<TraceId, Vec<Span>>,
    pub erased_span_ids: BTreeSet<u64>,
    pub request_count: usize,
    /// Total encoded size of the spans in all pushes.
    pub span_bytes: usize,
}

/// Like [`group_by_trace`], but asserts that each trace is a single tree.
pub fn group_and_validate_traces(call: &Call) -> BTreeMap<TraceId, Vec<Span>> {
    let traces = group_by_trace(call);
    traces.values().for_each(|spans| assert_single_tree(spans));
    traces
}

pub fn group_by_trace(call: &Call) -> BTreeMap<TraceId, Vec<Span>> {
    let mut traces: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for span in decode_spans(&call.body) {
        traces
            .entry(Id::from_bytes(&span.trace_id).unwrap())
            .or_default()
            .push(span);
    }
    traces
}

/// Filters out synthetic spans, which shaping adds and a later push may replace.
pub fn iter_original_spans<'a>(
    spans: impl IntoIterator<Item = &'a Span>,
) -> impl Iterator<Item = &'a Span> {
    spans
        .into_iter()
        .filter(|span| span.get_attribute("wholetrace.made").is_none())
}

/// Asserts that `spans` form a single tree, that each provisional span has a child, and that no
/// synthetic span has a usage attribute.
pub fn assert_single_tree(spans: &[Span]) {
    let ids: BTreeSet<_> = spans.iter().map(|span| &span.span_id).collect();
    let parent_ids: BTreeSet<_> = spans
        .iter()
        .map(|span| &span.parent_span_id)
        .filter(|id| !id.is_empty())
        .collect();
    assert_eq!(ids.len(), spans.len(), "duplicate span id in one push");
    assert_eq!(
        spans
            .iter()
            .filter(|span| span.parent_span_id.is_empty())
            .count(),
        1,
        "expected exactly one root span"
    );
    assert!(
        parent_ids.is_subset(&ids),
        "a parent span id is not in the push"
    );
    for synthetic_span in spans
        .iter()
        .filter(|span| span.get_attribute("wholetrace.made").is_some())
    {
        let is_cover =
            synthetic_span.get_attribute("wholetrace.made") == Some(&build_string_value("cover"));
        assert!(
            is_cover || parent_ids.contains(&synthetic_span.span_id),
            "a provisional span has no child"
        );
        assert!(
            synthetic_span
                .attributes
                .iter()
                .all(|pair| !pair.key.contains("usage")),
            "a synthetic span has a usage attribute"
        );
    }
}

impl FakeIngest {
    pub fn handle_push(&mut self, call: &Call) -> Response {
        if self
            .max_request_bytes
            .is_some_and(|limit| call.body.len() > limit)
        {
            self.refusal_count += 1;
            return build_status_response(413);
        }
        let traces = group_by_trace(call);
        self.request_count += usize::from(!traces.is_empty());
        for (id, mut spans) in traces {
            self.span_bytes += spans.iter().map(prost::Message::encoded_len).sum::<usize>();
            let ids: BTreeSet<_> = spans.iter().map(Span::id).collect();
            let previous_spans = self.traces.remove(&id).unwrap_or_default();
            let omitted_spans = previous_spans
                .into_iter()
                .filter(|span| !ids.contains(&span.id()));
            match self.merges_pushes {
                true => spans.extend(omitted_spans),
                false => {
                    assert_single_tree(&spans);
                    self.erased_span_ids
                        .extend(omitted_spans.map(|span| span.id()));
                }
            }
            self.traces.insert(id, spans);
        }
        build_status_response(200)
    }

    pub fn get_span(&self, trace: u64, id: u64) -> &Span {
        self.traces[&build_trace_id(trace)]
            .iter()
            .find(|span| span.id() == id)
            .unwrap()
    }

    pub fn list_span_ids(&self, trace: u64) -> Vec<u64> {
        sort_span_ids(
            self.traces
                .get(&build_trace_id(trace))
                .into_iter()
                .flatten(),
        )
    }

    pub fn list_continuation_span_ids(&self, trace: u64) -> Vec<u64> {
        let own_id = build_trace_id(trace);
        sort_span_ids(
            self.traces
                .iter()
                .filter(|(id, _)| id.0[..8] == own_id.0[..8] && **id != own_id)
                .flat_map(|(_, spans)| spans),
        )
    }

    pub fn list_all_span_ids(&self) -> Vec<u64> {
        sort_span_ids(self.traces.values().flatten())
    }

    pub fn get_root(&self, trace: u64) -> &Span {
        let roots: Vec<_> = self.traces[&build_trace_id(trace)]
            .iter()
            .filter(|span| span.parent_span_id.is_empty())
            .collect();
        assert_eq!(roots.len(), 1);
        roots[0]
    }
}

fn sort_span_ids<'a>(spans: impl Iterator<Item = &'a Span>) -> Vec<u64> {
    let mut ids: Vec<_> = iter_original_spans(spans).map(Span::id).collect();
    ids.sort_unstable();
    ids
}

pub struct Fixture {
    pub settings: Rc<Settings>,
    pub assembler: Assembler,
    pub ledger: Ledger,
    pub now: u64,
    pub ingest: FakeIngest,
    /// The Runtime's log, by turn id.
    pub runtime_log: BTreeMap<String, Vec<Span>>,
    pub feed: Feed,
    pub bucket: Bucket,
    /// Returns the HTTP status for each call in [`Self::advance_time`]. For 200, the stand-ins
    /// handle the call.
    pub status_for_call: fn(&Call) -> u32,
    /// The times of all calls.
    pub call_times: Vec<u64>,
    /// Counter totals of the assemblers that were merged into this one.
    counter_offsets: Vec<u64>,
}

impl Fixture {
    pub fn new(overrides: serde_json::Value) -> Self {
        Self::with_seed(build_settings(overrides), 1)
    }

    pub fn with_seed(settings: Rc<Settings>, seed: u64) -> Self {
        let mut ledger = Ledger::default();
        ledger.register_vm(seed << 1, Instant(EPOCH));
        Self {
            assembler: Assembler::new(settings.clone(), seed),
            settings,
            ledger,
            now: EPOCH,
            ingest: FakeIngest::default(),
            runtime_log: BTreeMap::new(),
            feed: Feed::default(),
            bucket: Bucket::default(),
            status_for_call: |_| 200,
            call_times: Vec::new(),
            counter_offsets: vec![0; Counter::ALL.len()],
        }
    }

    /// Simulates a process restart. The ingest, the Runtime and the bucket keep their state.
    pub fn restart_assembler(self) -> Self {
        let Self {
            settings,
            now,
            ingest,
            runtime_log,
            feed,
            bucket,
            ..
        } = self;
        let mut restarted_fixture = Self {
            now: now + 1000,
            ingest,
            runtime_log,
            feed,
            bucket,
            ..Self::with_seed(settings, now)
        };
        restarted_fixture
            .ledger
            .register_vm(0, Instant(restarted_fixture.now));
        restarted_fixture
    }

    pub fn admit_message(&mut self, message: &Message) -> Result<(), Refusal> {
        let admission = self.ledger.admit_message(
            message.cost_bytes,
            Budget::from_settings(&self.settings),
            Instant(self.now),
        );
        admission.inspect_err(|_| self.ledger.record_refusal(Instant(self.now)))
    }

    pub fn handle_message(&mut self, message: &Message) {
        self.assembler.observe_ledger(&self.ledger);
        let cost = self
            .assembler
            .handle_message(&message.bytes, Instant(self.now));
        self.ledger
            .on_dequeued(cost, self.assembler.count_unevictable_bytes());
    }

    pub fn post_batch(&mut self, batch: Batch) -> Result<(), Refusal> {
        let message = Message::from_batch(batch);
        self.admit_message(&message)?;
        self.handle_message(&message);
        Ok(())
    }

    pub fn record_spans(&mut self, spans: &[Span]) {
        for span in spans {
            if let Some(Value::StringValue(turn)) = span.get_attribute("nylorun.turn.id") {
                self.runtime_log
                    .entry(turn.clone())
                    .or_default()
                    .push(span.clone());
            }
        }
    }

    pub fn export_spans(&mut self, spans: &[Span]) {
        self.record_spans(spans);
        self.post_batch(build_batch(spans)).unwrap();
    }

    /// Steps the assembler, and returns the calls that it makes.
    pub fn step_assembler(&mut self) -> Vec<(CallId, Call)> {
        let mut calls = Vec::new();
        loop {
            let has_more = self
                .assembler
                .handle_timeout(&self.ledger, Instant(self.now));
            calls.extend(std::iter::from_fn(|| {
                self.assembler.poll_call(Instant(self.now))
            }));
            if !has_more && !self.assembler.has_pushes_to_plan() {
                break;
            }
        }
        assert_invariants(self.assembler.store());
        self.call_times.extend(calls.iter().map(|_| self.now));
        self.ledger
            .on_dequeued(0, self.assembler.count_unevictable_bytes());
        calls
    }

    /// Routes `call` to the stand-in for its cluster, and returns the response.
    pub fn handle_call(&mut self, call: &Call) -> Response {
        if call.cluster == "ingest" {
            return self.ingest.handle_push(call);
        }
        if call.cluster == "journal" {
            return self.bucket.handle_call(call);
        }
        self.feed
            .handle_call(call)
            .unwrap_or_else(|| build_read_response(&self.runtime_log, call))
    }

    pub fn deliver_response(&mut self, id: CallId, response: &Response) {
        self.assembler
            .handle_response(id, response.clone(), Instant(self.now));
        self.ledger
            .on_dequeued(0, self.assembler.count_unevictable_bytes());
    }

    /// Advances the clock by `seconds` in 100 equal steps, and responds to each call immediately.
    pub fn advance_time(&mut self, seconds: u64) {
        let end = self.now + seconds * 1000;
        loop {
            let calls = self.step_assembler();
            for (id, call) in &calls {
                let response = match (self.status_for_call)(call) {
                    200 => self.handle_call(call),
                    status_code => build_status_response(status_code),
                };
                self.deliver_response(*id, &response);
            }
            match calls.len() {
                0 if self.now >= end => return,
                0 => self.now += seconds * 10,
                _ => {}
            }
        }
    }

    pub fn send_query(&mut self, kind: QueryKind) {
        self.handle_message(&Message::from_query(&Query {
            reply_to: ReplyTo::default(),
            accepts_html: false,
            kind: Some(kind),
            wrong_paths: None,
            rejected_change: None,
        }));
    }

    pub fn poll_reply(&mut self) -> Option<Reply> {
        self.assembler
            .poll_reply(Instant(self.now))
            .map(|query_reply| query_reply.reply)
    }

    pub fn flush_traces(&mut self) -> u32 {
        self.send_query(QueryKind::Flush(false));
        self.advance_time(26);
        self.poll_reply().unwrap().status
    }

    pub fn get_status(&mut self) -> serde_json::Value {
        self.send_query(QueryKind::Status(()));
        serde_json::from_slice(&self.poll_reply().unwrap().body).unwrap()
    }

    pub fn get_trace_status(&mut self, trace: u64) -> serde_json::Value {
        self.send_query(QueryKind::Trace(build_trace_id(trace).0.into()));
        serde_json::from_slice(&self.poll_reply().unwrap().body).unwrap()
    }

    /// Moves all of `source`'s state and counts into this fixture's assembler.
    pub fn merge_assembler(&mut self, mut source: Assembler) {
        self.assembler.observe_ledger(&self.ledger);
        while let Some(chunk) = source.poll_handover(Instant(self.now)) {
            self.assembler
                .handle_handover(&chunk, Instant::ZERO, Instant(self.now));
        }
        assert_eq!(
            (
                source.read_gauge(Gauge::SpansHeld, Instant::ZERO),
                source.count_unevictable_bytes()
            ),
            (0, 0),
            "the source assembler still holds spans or bytes after the handover"
        );
        source
            .take_unanswered_messages(Instant(self.now))
            .into_iter()
            .for_each(|message| self.handle_message(&message));
        self.counter_offsets
            .iter_mut()
            .zip(source.metrics_mut().take_counts())
            .for_each(|(total, count)| *total += count);
        self.ledger
            .on_dequeued(0, self.assembler.count_unevictable_bytes());
    }

    pub fn hand_over_state(&mut self, seed: u64) {
        let old_assembler = std::mem::replace(
            &mut self.assembler,
            Assembler::new(self.settings.clone(), seed),
        );
        self.merge_assembler(old_assembler);
    }

    pub fn get_counter(&mut self, counter: Counter) -> u64 {
        self.counter_offsets[counter as usize] + self.assembler.metrics().get(counter)
    }

    pub fn get_gauge(&self, gauge: Gauge) -> u64 {
        self.assembler.read_gauge(gauge, Instant(self.now))
    }
}
