//! One replica, which receives requests from its peers and then sends all its traces.

#[path = "../../tests/support/allocations.rs"]
mod allocations;
#[path = "../../tests/support/invariants.rs"]
mod invariants;

use std::rc::Rc;

use allocations::measure_peak_bytes;
use invariants::assert_invariants;
use wholetrace::assembler::Assembler;
use wholetrace::config::Settings;
use wholetrace::http::Response;
use wholetrace::metrics::Gauge;
use wholetrace::otlp::{self, Encoding};
use wholetrace::receiver::{Endpoint, Exchange, ExchangeStep, MemoryReserver, Request, Worker};
use wholetrace::sharing::ledger::{Ledger, Refusal};
use wholetrace::sharing::message::{Message, Query, QueryKind, ReplyTo};
use wholetrace::time::Instant;

/// Constant allowance for a reply's text and the initial capacity of tables, which do not scale
/// with the input.
const SLACK_BYTES: usize = 16 << 10;
/// The memory estimates assume 32-bit pointers, and a table is briefly allocated twice while it
/// grows.
const NATIVE_FACTOR: usize = 4;

/// Grants every reservation, and records the reserved sizes.
#[derive(Default)]
struct RecordingReserver {
    temporary_bytes: usize,
    held_bytes: usize,
}

impl MemoryReserver for RecordingReserver {
    fn reserve_callback_memory(&mut self, bytes: usize) -> Result<(), Refusal> {
        self.temporary_bytes = self.temporary_bytes.max(bytes);
        Ok(())
    }

    fn reserve_request_memory(&mut self, bytes: usize) -> Result<(), Refusal> {
        self.held_bytes += bytes;
        Ok(())
    }
}

pub struct Replica {
    settings: Rc<Settings>,
    assembler: Assembler,
    worker: Worker,
    now: Instant,
}

impl Replica {
    pub fn new() -> Self {
        let config = br#"{
            "ingest": {"cluster": "ingest", "url": "http://ingest", "api_key_env": "KEY", "compression": "none"},
            "runtime": {"cluster": "runtime", "url": "http://runtime", "api_key_env": "KEY"},
            "assemblers": {"cluster": "assemblers"},
            "assemble": {"memory": "16MiB"}
        }"#;
        thread_local!(static SETTINGS: std::cell::OnceCell<Rc<Settings>> = const { std::cell::OnceCell::new() });
        let load_settings =
            || Rc::new(Settings::from_bytes(config, |_| Some("made-up-key".into())).unwrap());
        let settings = SETTINGS.with(|settings| settings.get_or_init(load_settings).clone());
        Self {
            assembler: Assembler::new(settings.clone(), 1),
            settings,
            worker: Worker::new(1),
            now: Instant(1_800_001_030_000),
        }
    }

    /// Any call that the request makes to another replica gets `peer_response`.
    pub fn handle_request(&mut self, endpoint: Endpoint, body: &[u8], peer_response: &Response) {
        let headers = [
            (":method", "POST"),
            ("content-type", "application/x-protobuf"),
        ];
        let forwarded = (endpoint != Endpoint::Export).then_some(("wholetrace-forwarded", "1"));
        let headers: Vec<_> = headers
            .into_iter()
            .chain(forwarded)
            .map(|(name, value)| (name.into(), value.into()))
            .collect();
        let (request, None) = Request::from_headers(endpoint, &headers, &self.settings) else {
            return;
        };
        if request.check_size(body.len(), &self.settings).is_err() {
            return;
        }
        let mut exchange = Exchange::new(request, self.settings.clone());
        let mut reserver = RecordingReserver::default();
        let body = body.to_vec();
        let size = body.len();
        let (mut step, peak) = measure_peak_bytes(|| {
            exchange.on_body(body, &mut self.worker, &mut reserver, self.now)
        });
        let limit =
            NATIVE_FACTOR * (reserver.temporary_bytes + reserver.held_bytes + size) + SLACK_BYTES;
        assert!(
            peak <= limit,
            "{endpoint:?} allocated {peak} bytes, expected at most {limit}"
        );
        let mut pending_count = 0;
        while let ExchangeStep::Call(calls) = step {
            pending_count = (pending_count + calls.len())
                .checked_sub(1)
                .expect("the request never gets a response");
            step = exchange.on_response(peer_response.clone(), &mut self.worker);
        }
        match step {
            ExchangeStep::Post(message, _) => self.handle_message(&message),
            ExchangeStep::Query(kind, _) => self.send_query(kind),
            _ => {}
        }
    }

    fn send_query(&mut self, kind: QueryKind) {
        let query = Query {
            reply_to: ReplyTo::default(),
            kind: Some(kind),
            ..Query::default()
        };
        self.handle_message(&Message::from_query(&query));
    }

    fn handle_message(&mut self, message: &Message) {
        let before = self.assembler.count_unevictable_bytes();
        let (_, peak) =
            measure_peak_bytes(|| self.assembler.handle_message(&message.bytes, self.now));
        let limit = NATIVE_FACTOR
            * (message.cost_bytes + self.assembler.read_gauge(Gauge::HeldBytes, self.now) as usize)
            + 4 * SLACK_BYTES;
        assert!(
            peak <= limit,
            "a message allocated {peak} bytes, expected at most {limit}"
        );
        let growth = self
            .assembler
            .count_unevictable_bytes()
            .saturating_sub(before);
        assert!(
            before > 0 || growth <= message.cost_bytes,
            "a message was charged {} and holds {growth}",
            message.cost_bytes
        );
        assert_invariants(self.assembler.store());
    }

    /// Checks that the accepted spans survive a handover, and are sent as valid requests.
    pub fn drain(mut self) {
        self.send_query(QueryKind::Status(()));
        let mut successor = Assembler::new(self.settings.clone(), 2);
        while let Some(chunk) = self.assembler.poll_handover(self.now) {
            successor.handle_handover(&chunk, Instant::ZERO, self.now);
        }
        self.assembler = successor;
        self.send_query(QueryKind::Flush(false));
        for _ in 0..4 {
            while self.assembler.handle_timeout(&Ledger::default(), self.now) {}
            while let Some((id, call)) = self.assembler.poll_call(self.now) {
                let is_push = call.cluster == "ingest";
                if is_push {
                    let decoded = otlp::decode_export(Encoding::Protobuf, &call.body, usize::MAX)
                        .expect("a push is valid");
                    assert_eq!(
                        decoded.rejections.span_count, 0,
                        "{}",
                        decoded.rejections.span_reason
                    );
                }
                let response = Response {
                    status: if is_push { 200 } else { 401 },
                    ..Response::default()
                };
                self.assembler.handle_response(id, response, self.now);
            }
            assert_invariants(self.assembler.store());
            self.now = self.now + 61_000;
        }
    }
}
