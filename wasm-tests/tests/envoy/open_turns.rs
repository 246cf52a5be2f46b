//! Invariants under expensive input: held turns are delivered, new turns are accepted, and memory
//! is bounded.

use harness::envoy::Envoy;
use stand_ins::glassray::Glassray;
use stand_ins::http::{Call, Client};
use stand_ins::otlp::{PROTOBUF, Span};
use stand_ins::turn::{Turn, TurnGenerator, TurnShape};
use stand_ins::wait::wait_until;

use crate::fixture::{collect_spans, export_spans_with_retry, generate_turn};

/// The limit on one Envoy's peak resident memory, with the default settings and four workers.
const MAX_RESIDENT_BYTES: u64 = 1 << 30;

pub struct OpenTurns(Vec<Turn>);

impl OpenTurns {
    pub async fn export_steps(envoy: &Envoy) -> Self {
        let turns = TurnGenerator::new(50).generate_turns(50, &TurnShape::default());
        envoy
            .export_spans(
                &turns
                    .iter()
                    .flat_map(|turn| turn.steps().to_vec())
                    .collect::<Vec<_>>(),
            )
            .await;
        Self(turns)
    }

    /// Closes the turns and exports another through the first of `proxies`, and checks them all.
    pub async fn assert_delivered_within_memory_limit(self, proxies: &[&Envoy], ingest: &Glassray) {
        let new_turn = generate_turn(51);
        let roots = self.0.iter().map(|turn| turn.root().clone());
        export_spans_with_retry(
            proxies[0],
            &roots.chain(new_turn.spans.clone()).collect::<Vec<_>>(),
        )
        .await;
        assert_spans_are_stored(
            proxies,
            ingest,
            &[collect_spans(&self.0), new_turn.spans].concat(),
        )
        .await;
        for proxy in proxies {
            let peak_bytes = proxy.read_peak_resident_bytes();
            println!("peak resident memory: {} MiB", peak_bytes >> 20);
            assert!(
                peak_bytes <= MAX_RESIDENT_BYTES,
                "{} MiB were resident",
                peak_bytes >> 20
            );
        }
    }
}

pub async fn assert_spans_are_stored(proxies: &[&Envoy], ingest: &Glassray, spans: &[Span]) {
    wait_until(&format!("{} spans", spans.len()), async || {
        proxies
            .iter()
            .for_each(|proxy| assert_eq!(proxy.find_trap_line(), None));
        ingest.lock_store().count_missing_spans(spans) == 0
    })
    .await;
}

pub fn build_protobuf_post(envoy: &Envoy, path: &str, body: Vec<u8>) -> Call {
    envoy
        .build_call("POST", path)
        .with_header("content-type", PROTOBUF)
        .with_body(body)
}

/// Returns whether `call` was accepted. Otherwise, asserts a temporary or permanent refusal for its
/// size.
pub async fn send_call_allowing_refusal(call: &Call) -> bool {
    // HTTP/2, because an early response over HTTP/1.1 races with the rest of the upload.
    let reply = call
        .send_request_with_client(&Client::new_http2())
        .await
        .unwrap();
    let is_retryable = reply.status == 503 && !reply.get_header("retry-after").is_empty();
    assert!(
        [200, 413].contains(&reply.status) || is_retryable,
        "{}: {:.200}",
        reply.status,
        reply.to_text()
    );
    reply.status == 200
}
