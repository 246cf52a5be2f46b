//! One sidecar between the two stand-ins, and the checks that most tests share.

use std::time::Duration;

use harness::envoy::{Envoy, LaunchConfig};
use serde_json::json;
use stand_ins::glassray::{Glassray, IngestOptions, RequestLimit, StoredTrace};
use stand_ins::http::{Call, Client, find_free_port};
use stand_ins::otlp::{
    Span, WireFormat, build_export, build_runtime_export, format_traceparent, to_hex,
};
use stand_ins::runtime::{self, ExportTarget, Runtime, TurnScript};
use stand_ins::turn::{Turn, TurnGenerator, TurnShape};
use stand_ins::wait::wait_until;
use tokio::time::sleep;

pub const SETTLE_TIME: Duration = Duration::from_secs(1);

pub struct Fixture {
    pub envoy: Envoy,
    pub ingest: Glassray,
    pub runtime: Runtime,
}

/// The shipped config for `role` with these upstreams, and a short `settle`.
pub fn build_launch_config(
    role: &'static str,
    runtime: &Runtime,
    ingest: &Glassray,
) -> LaunchConfig {
    let assemble_section = json!({"settle": format!("{}s", SETTLE_TIME.as_secs())});
    LaunchConfig::new(role)
        .with_upstreams(runtime.port, ingest.port)
        .with_env("WHOLETRACE_ASSEMBLE", assemble_section)
}

impl Fixture {
    pub async fn start_with_defaults() -> Self {
        Self::start_with_launch(|launch| launch).await
    }

    pub async fn start_with_launch(
        configure_launch: impl FnOnce(LaunchConfig) -> LaunchConfig,
    ) -> Self {
        Self::start_with_ingest(IngestOptions::default(), configure_launch).await
    }

    pub async fn start_with_config(changes: serde_json::Value) -> Self {
        Self::start_with_launch(|launch| launch.with_config(changes)).await
    }

    /// For tests of large exports, whose traces would otherwise be split across requests.
    pub async fn start_with_unlimited_ingest(
        configure_launch: impl FnOnce(LaunchConfig) -> LaunchConfig,
    ) -> Self {
        let request_limit = Some(RequestLimit::WireBytes(usize::MAX));
        Self::start_with_ingest(
            IngestOptions {
                request_limit,
                ..IngestOptions::default()
            },
            configure_launch,
        )
        .await
    }

    pub async fn start_with_ingest(
        options: IngestOptions,
        configure_launch: impl FnOnce(LaunchConfig) -> LaunchConfig,
    ) -> Self {
        let (ingest, runtime) = (
            Glassray::start_server(options).await,
            Runtime::start_server(find_free_port()).await,
        );
        let envoy = Envoy::start_process(&configure_launch(build_launch_config(
            "sidecar", &runtime, &ingest,
        )))
        .await;
        Self {
            envoy,
            ingest,
            runtime,
        }
    }

    /// Enables the Runtime's exporter. Otherwise, a test exports spans itself, in the order it
    /// needs.
    pub fn with_runtime_export(mut self) -> Self {
        let batch_delay = Duration::from_millis(100);
        self.runtime.start_exporter(ExportTarget {
            url: self.envoy.build_traces_url(),
            token: None,
            batch_delay,
        });
        self
    }

    /// Builds a message request to the public listener, optionally within the span `caller`.
    pub fn build_message(&self, session: &str, caller: Option<&Span>) -> Call {
        build_message(&self.envoy, session, caller)
    }

    /// Sends `message` and returns the session's turn.
    pub async fn send_message(&self, session: &str, message: Call) -> Turn {
        assert_eq!(message.send_request().await.status, 200);
        self.runtime
            .list_turns(session)
            .pop()
            .expect("the session has a turn")
    }

    pub async fn start_turn(&self, session: &str, caller: Option<&Span>) -> Turn {
        self.send_message(session, self.build_message(session, caller))
            .await
    }

    /// Pauses each turn of `session` after its first `spans` spans.
    pub fn set_pause_after(&self, session: &str, spans: usize) {
        self.runtime.set_script(
            session,
            TurnScript {
                pause_after_steps: Some(spans),
                ..TurnScript::default()
            },
        );
    }

    /// Exports a span of the application that calls the Runtime.
    pub async fn export_caller_span(&self, span: &Span) {
        export_foreign_span(&self.envoy, span).await;
    }

    /// Exports a new turn and returns it.
    pub async fn export_turn(&self, seed: u64) -> Turn {
        let turn = generate_turn(seed);
        self.envoy.export_spans(&turn.spans).await;
        turn
    }

    /// Waits until the trace has all of `spans`.
    pub async fn wait_for_spans(&self, trace_id: &[u8], spans: &[Span]) -> StoredTrace {
        let description = format!("{} spans in trace {}", spans.len(), to_hex(trace_id));
        wait_until(&description, async || {
            self.ingest.lock_store().has_spans(trace_id, spans)
        })
        .await;
        self.ingest.lock_store().traces[trace_id].clone()
    }

    pub async fn wait_for_complete_trace(&self, turn: &Turn) -> StoredTrace {
        self.wait_for_spans(&turn.trace_id, &turn.spans).await
    }

    /// How many pushes of this trace were stored.
    pub fn count_pushes(&self, trace_id: &[u8]) -> usize {
        self.ingest
            .lock_store()
            .push_span_counts
            .get(trace_id)
            .map_or(0, Vec::len)
    }
}

impl Drop for Fixture {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            assert_eq!(self.ingest.lock_store().violations, [""; 0]);
        }
    }
}

pub fn generate_turn(seed: u64) -> Turn {
    TurnGenerator::new(seed).generate_turn(&TurnShape::default())
}

/// Tags the trace of every traced request. [`assert_trace_is_tagged`] checks the tag.
pub fn add_customer_tag(launch: LaunchConfig) -> LaunchConfig {
    launch.with_config(json!({"propagate": {"tags": {"glassray.customer": {"value": "acme"}}}}))
}

pub fn assert_trace_is_tagged(trace: &StoredTrace) {
    assert_eq!(
        (
            trace.get_tag("glassray.customer"),
            trace.list_edge_spans().len()
        ),
        (json!("acme"), 1),
        "the tag or the edge span is missing"
    );
}

/// Starts a turn through `proxy`, and returns it once its edge span is held.
pub async fn start_turn_via_proxy(
    proxy: &Envoy,
    runtime: &Runtime,
    session: &str,
    caller: Option<&Span>,
) -> Turn {
    assert_eq!(
        build_message(proxy, session, caller)
            .send_request()
            .await
            .status,
        200
    );
    let turn = runtime
        .list_turns(session)
        .pop()
        .expect("the session has a turn");
    wait_for_edge_span(proxy, &turn).await;
    turn
}

fn build_message(proxy: &Envoy, session: &str, caller: Option<&Span>) -> Call {
    let call = runtime::build_message_call(proxy.ports.public_port, session);
    caller.iter().fold(call, |call, span| {
        call.with_header(
            "traceparent",
            format_traceparent(&span.trace_id, &span.span_id),
        )
    })
}

/// A span from the service that the turn's first tool call reached.
pub fn generate_tool_span(turn: &Turn) -> Span {
    TurnGenerator::new(99).generate_child_span(&turn.spans[1], "GET /parcels")
}

/// Exports a span that is not the Runtime's.
pub async fn export_foreign_span(proxy: &Envoy, span: &Span) {
    proxy
        .send_export_with_format(
            WireFormat::Protobuf,
            &build_export("shop", "shop.http", std::slice::from_ref(span)),
        )
        .await;
}

pub fn collect_spans(turns: &[Turn]) -> Vec<Span> {
    turns.iter().flat_map(|turn| turn.spans.clone()).collect()
}

/// Sleeps past `settle`, so that an unexpected push would have been sent.
pub async fn sleep_past_settle() {
    sleep(SETTLE_TIME * 2).await;
}

/// Asserts that every turn is complete, with exactly one request for each.
pub async fn assert_one_request_each(ingest: &Glassray, turns: &[Turn]) {
    assert_turns_are_complete(ingest, turns).await;
    sleep_past_settle().await;
    assert_eq!(ingest.lock_store().attempts.len(), turns.len());
}

pub async fn assert_turns_are_complete(ingest: &Glassray, turns: &[Turn]) {
    wait_until(&format!("{} complete turns", turns.len()), async || {
        ingest.lock_store().count_complete_turns(turns) == turns.len()
    })
    .await;
    assert_eq!(ingest.lock_store().violations, [""; 0]);
}

/// Asserts that the ingest stores each span exactly once, under any trace id.
pub async fn assert_spans_stored_once(ingest: &Glassray, spans: &[Span]) {
    wait_until(&format!("all {} spans", spans.len()), async || {
        ingest.lock_store().count_missing_spans(spans) == 0
    })
    .await;
    sleep_past_settle().await;
    let store = ingest.lock_store();
    assert_eq!(store.count_missing_spans(spans), 0);
    assert_eq!(
        store
            .count_span_copies()
            .values()
            .filter(|copy_count| **copy_count > 1)
            .count(),
        0,
        "spans stored twice"
    );
}

/// Exports `spans` in order, in batches of random size and format, each to one of `proxies` at
/// random.
pub async fn export_random_batches(proxies: &[Envoy], mut spans: &[Span], seed: u64) {
    let mut rng = fastrand::Rng::with_seed(seed);
    while let Some(batch) = spans
        .split_off(..rng.usize(1..80).min(spans.len()))
        .filter(|batch| !batch.is_empty())
    {
        let format = WireFormat::ALL[rng.usize(..4)];
        proxies[rng.usize(..proxies.len())]
            .send_export_with_format(format, &build_runtime_export(batch))
            .await;
    }
}

/// Exports `spans`, retrying after a refusal or a connection error.
pub async fn export_spans_with_retry(envoy: &Envoy, spans: &[Span]) {
    let call = envoy.build_export_call(WireFormat::Json, &build_runtime_export(spans));
    wait_until("an export to be acknowledged", async || {
        let Ok(reply) = call.send_request_with_client(&Client::new_http1()).await else {
            return false;
        };
        assert!([200, 503].contains(&reply.status), "{reply:?}");
        reply.status == 200
    })
    .await;
}

/// Runs `disruption` while turns are exported to `proxies`, and returns the turns. Some turns are
/// always open.
pub async fn run_with_export_load(
    proxies: &[Envoy],
    runtime: &Runtime,
    disruption: impl Future<Output = ()>,
) -> Vec<Turn> {
    const OPEN_ROUND_COUNT: usize = 12;
    let (mut generator, mut rounds) = (TurnGenerator::new(77), Vec::new());
    let round_count = std::cell::Cell::new(0);
    let is_done = std::cell::Cell::new(false);
    let collect_roots = |turns: &[Turn]| {
        turns
            .iter()
            .map(|turn| turn.root().clone())
            .collect::<Vec<_>>()
    };
    let load = async {
        while !is_done.get() {
            let turns = generator.generate_turns(4, &TurnShape::default());
            runtime.record_turns(&turns);
            let mut batch: Vec<_> = turns
                .iter()
                .flat_map(|turn| turn.steps().to_vec())
                .collect();
            rounds.push(turns);
            batch.extend(
                rounds
                    .iter()
                    .rev()
                    .nth(OPEN_ROUND_COUNT)
                    .map(|earlier_round| collect_roots(earlier_round))
                    .unwrap_or_default(),
            );
            export_spans_with_retry(&proxies[rounds.len() % proxies.len()], &batch).await;
            round_count.set(rounds.len());
            sleep(Duration::from_millis(80)).await;
        }
    };
    tokio::join!(load, async {
        wait_until("the first turns to close", async || {
            round_count.get() > OPEN_ROUND_COUNT
        })
        .await;
        disruption.await;
        is_done.set(true);
    });
    for turns in rounds.iter().rev().take(OPEN_ROUND_COUNT) {
        export_spans_with_retry(&proxies[0], &collect_roots(turns)).await;
    }
    rounds.concat()
}

/// Waits until `proxy` finds the trace of `turn`, whose spans have not been exported.
pub async fn wait_for_edge_span(proxy: &Envoy, turn: &Turn) {
    wait_until("the edge span", async || {
        !proxy.get_trace_status(&turn.trace_id).await.is_null()
    })
    .await;
}
