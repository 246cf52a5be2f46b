//! Steady turns with tags, callers' spans and reused trace ids, and what must be stored of them.

use std::cell::{Cell, RefCell};
use std::slice::from_ref;
use std::time::Duration;

use futures_util::future::join_all;
use harness::envoy::Envoy;
use stand_ins::glassray::{Glassray, IngestStore};
use stand_ins::http::{Call, Client};
use stand_ins::otlp::{
    Export, Span, WireFormat, build_export, build_runtime_export, format_traceparent,
};
use stand_ins::runtime::{self, Runtime};
use stand_ins::turn::{Turn, TurnGenerator};
use stand_ins::wait::wait_until;
use tokio::time::sleep;

const CALLER_COUNT: u64 = 8;
/// The number of callers that each reuse one trace id.
const REUSING_CALLER_COUNT: u64 = 2;

pub struct TrafficGenerator {
    public_port: u16,
    traces_url: String,
    token: Option<String>,
    /// The number of process exits.
    pub exit_count: Cell<usize>,
    is_done: Cell<bool>,
    pub acknowledged_spans: RefCell<Vec<Span>>,
    /// Fully acknowledged turns with a unique trace id, each with whether its tag is required.
    pub complete_turns: RefCell<Vec<(Turn, bool)>>,
}

impl TrafficGenerator {
    pub fn from_proxy(proxy: &Envoy) -> Self {
        Self {
            public_port: proxy.ports.public_port,
            traces_url: proxy.build_traces_url(),
            token: proxy.launch.get_token(),
            exit_count: Cell::new(0),
            is_done: Cell::new(false),
            acknowledged_spans: RefCell::default(),
            complete_turns: RefCell::default(),
        }
    }

    pub async fn run_callers_during(
        &self,
        runtime: &Runtime,
        disruption: impl Future<Output = ()>,
    ) {
        tokio::join!(
            join_all((0..CALLER_COUNT).map(|caller| self.run_caller(runtime, caller))),
            async {
                disruption.await;
                self.is_done.set(true);
            }
        );
    }

    async fn run_caller(&self, runtime: &Runtime, caller: u64) {
        let mut generator = TurnGenerator::new(1000 + caller);
        let reused_trace_id = (caller < REUSING_CALLER_COUNT).then(|| generator.generate_id(16));
        for session in (0..)
            .map(|index| format!("{caller}-{index}"))
            .take_while(|_| !self.is_done.get())
        {
            let new_span = generator.generate_span("POST /chat");
            let span = Span {
                trace_id: reused_trace_id.clone().unwrap_or(new_span.trace_id.clone()),
                ..new_span
            };
            let message = runtime::build_message_call(self.public_port, &session);
            let initial_exit_count = self.exit_count.get();
            let was_answered = try_send_call(&message.with_header(
                "traceparent",
                format_traceparent(&span.trace_id, &span.span_id),
            ))
            .await;
            sleep(Duration::from_millis(500)).await;
            let Some(turn) = runtime.list_turns(&session).pop() else {
                continue;
            };
            // The edge span is written within a tick, and so before an export that comes later.
            let mut is_fully_acknowledged = self
                .send_export_with_backoff(
                    &build_export("shop", "shop.http", from_ref(&span)),
                    from_ref(&span),
                )
                .await;
            let has_tag = was_answered
                && is_fully_acknowledged
                && self.exit_count.get() == initial_exit_count;
            for batch in turn.spans.chunks(2) {
                sleep(Duration::from_millis(generator.rng.u64(..600))).await;
                is_fully_acknowledged &= self
                    .send_export_with_backoff(&build_runtime_export(batch), batch)
                    .await;
            }
            self.complete_turns.borrow_mut().extend(
                (is_fully_acknowledged && reused_trace_id.is_none()).then_some((turn, has_tag)),
            );
        }
    }

    /// Stops retrying after as many attempts as the Runtime makes.
    async fn send_export_with_backoff(&self, request: &Export, spans: &[Span]) -> bool {
        let call = self.token.iter().fold(
            WireFormat::Json.build_call(&self.traces_url, request),
            |call, token| call.with_bearer_token(token),
        );
        for delay in [0, 500, 1000, 2000] {
            sleep(Duration::from_millis(delay)).await;
            if try_send_call(&call).await {
                self.acknowledged_spans
                    .borrow_mut()
                    .extend_from_slice(spans);
                return true;
            }
        }
        false
    }

    /// Turns whose root was in a dropped batch are still open, so `proxies` are flushed.
    pub async fn assert_acknowledged_are_stored(&self, ingest: &Glassray, proxies: &[&Envoy]) {
        let (acknowledged_spans, complete_turns) =
            (self.acknowledged_spans.take(), self.complete_turns.take());
        let is_stored =
            |store: &IngestStore, turn: &Turn| store.has_spans(&turn.trace_id, &turn.spans);
        wait_until("every complete turn", async || {
            complete_turns
                .iter()
                .all(|(turn, _)| is_stored(&ingest.lock_store(), turn))
        })
        .await;
        for proxy in proxies {
            proxy.flush_traces().await;
        }
        let (store, tagged_count) = (
            ingest.lock_store(),
            complete_turns
                .iter()
                .filter(|(_, has_tag)| *has_tag)
                .count(),
        );
        println!(
            "{} spans acknowledged, {} complete turns, {tagged_count} with a required tag",
            acknowledged_spans.len(),
            complete_turns.len()
        );
        assert_eq!(
            (
                store.count_missing_spans(&acknowledged_spans),
                &store.violations[..]
            ),
            (0, &[][..])
        );
        assert!(
            tagged_count >= 20,
            "too little traffic was acknowledged for a valid test"
        );
        for (turn, _) in complete_turns.iter().filter(|(_, has_tag)| *has_tag) {
            assert_eq!(
                store.traces[&turn.trace_id].get_tag("glassray.customer"),
                "acme"
            );
        }
    }
}

async fn try_send_call(call: &Call) -> bool {
    call.send_request_with_client(&Client::new_http1())
        .await
        .is_ok_and(|reply| reply.status == 200)
}
