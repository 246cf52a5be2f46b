//! The ingest of every trial. It buffers request bodies, and decodes them once the sender is idle.

use std::collections::{HashMap, HashSet};
use std::io::{self, Read};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use bytes::Bytes;
use flate2::read::GzDecoder;
use hyper::{Request, Response};
use prost::Message;
use stand_ins::http::{self, Body, Handler, Server, build_response, get_header};
use stand_ins::otlp::{Export, Id, JSON, PROTOBUF, Span};
use stand_ins::{glassray, wait};

/// Each trace's span ids, sorted.
pub type SpanIdsByTrace = HashMap<Id, Vec<Id>>;

pub fn group_by_trace<'a>(spans: impl IntoIterator<Item = &'a Span>) -> SpanIdsByTrace {
    let mut traces = SpanIdsByTrace::new();
    for span in spans {
        traces
            .entry(span.trace_id.clone())
            .or_default()
            .push(span.span_id.clone());
    }
    for ids in traces.values_mut() {
        ids.sort();
    }
    traces
}

pub struct Sink {
    pub port: u16,
    pushes: Arc<PushRecorder>,
    _server: Server,
}

#[derive(Default)]
struct PushRecorder {
    unread: Mutex<Vec<Request<Bytes>>>,
    /// The times of the first and the last response, and the total body size in bytes.
    totals: Mutex<Option<(Instant, Instant, usize)>>,
    latency: Duration,
}

impl Handler for PushRecorder {
    /// A path other than the ingest's is a proxied request, for which the sink is the Runtime.
    async fn handle_request(
        self: Arc<Self>,
        request: Request<Bytes>,
    ) -> io::Result<Response<Body>> {
        let reply = match get_header(request.headers(), "content-type") {
            JSON => build_response(200, JSON, "{}"),
            _ => build_response(200, PROTOBUF, ""),
        };
        if request.uri().path() == glassray::INGEST_PATH
            && !http::is_check_request(request.headers())
        {
            if !self.latency.is_zero() {
                tokio::time::sleep(self.latency).await;
            }
            let now = Instant::now();
            let mut totals = self.totals.lock().unwrap();
            let (first_response_at, _, bytes) = totals.unwrap_or((now, now, 0));
            *totals = Some((first_response_at, now, bytes + request.body().len()));
            self.unread.lock().unwrap().push(request);
        }
        Ok(reply)
    }
}

impl Sink {
    /// The sink responds to each push after `latency`.
    pub async fn start(latency: Duration) -> Self {
        let port = http::find_free_port();
        let pushes = Arc::new(PushRecorder {
            latency,
            ..PushRecorder::default()
        });
        let _server = Server::start_listener(port, None, pushes.clone()).await;
        Self {
            port,
            pushes,
            _server,
        }
    }

    pub fn url(&self) -> String {
        http::build_url(self.port, glassray::INGEST_PATH)
    }

    pub fn unread_count(&self) -> usize {
        self.pushes.unread.lock().unwrap().len()
    }

    /// The time from the arrival of the first push to the response to the last.
    pub fn busy_time(&self) -> Duration {
        let (first_response_at, last_response_at, _) = self
            .pushes
            .totals
            .lock()
            .unwrap()
            .expect("the sink received no push");
        last_response_at - first_response_at + self.pushes.latency
    }

    pub fn received_bytes(&self) -> usize {
        self.pushes
            .totals
            .lock()
            .unwrap()
            .map_or(0, |(.., bytes)| bytes)
    }

    /// Waits until no push has arrived for 150 ms, so that decoding never competes with the subject
    /// for CPU.
    pub async fn read_pushes(&self) -> impl Iterator<Item = Vec<Span>> {
        wait::wait_until("a push", async || self.unread_count() > 0).await;
        let mut previous_count = 0;
        while previous_count != self.unread_count() {
            previous_count = self.unread_count();
            tokio::time::sleep(Duration::from_millis(150)).await;
        }
        std::mem::take(&mut *self.pushes.unread.lock().unwrap())
            .into_iter()
            .map(|push| decode_spans(&push))
    }

    /// Returns once every trace in `expected` has arrived, and panics unless each arrived complete,
    /// in one push. The result is the value of `measure` after the last arrival, before that push
    /// was decoded.
    pub async fn receive_traces<T>(
        &self,
        expected: &[&SpanIdsByTrace],
        measure: impl Fn() -> T,
    ) -> T {
        let mut missing: HashMap<_, _> = expected.iter().copied().flatten().collect();
        loop {
            let pushes = self.read_pushes().await;
            let measurement = measure();
            for (id, span_ids) in pushes.flat_map(|spans| group_by_trace(&spans)) {
                let expected_ids = missing
                    .remove(&id)
                    .expect("a trace arrived twice, or under another id");
                assert!(
                    *expected_ids == span_ids,
                    "a trace arrived with {} spans, expected {}",
                    span_ids.len(),
                    expected_ids.len()
                );
            }
            if missing.is_empty() {
                return measurement;
            }
        }
    }

    /// As [`Self::receive_traces`], for traces that are too large for one push.
    pub async fn receive_split_traces<T>(
        &self,
        expected: &SpanIdsByTrace,
        measure: impl Fn() -> T,
    ) -> T {
        let mut missing: HashSet<_> = expected.values().flatten().collect();
        loop {
            let pushes = self.read_pushes().await;
            let measurement = measure();
            for span in pushes.flatten() {
                missing.remove(&span.span_id);
            }
            if missing.is_empty() {
                return measurement;
            }
        }
    }
}

fn decode_spans(push: &Request<Bytes>) -> Vec<Span> {
    let mut body = Vec::new();
    match get_header(push.headers(), "content-encoding") {
        "gzip" => GzDecoder::new(&push.body()[..])
            .read_to_end(&mut body)
            .map(drop)
            .expect("a push is not valid gzip"),
        _ => body.extend_from_slice(push.body()),
    }
    let export: Export = match get_header(push.headers(), "content-type") {
        JSON => serde_json::from_slice(&body).expect("a push is not OTLP JSON"),
        _ => Export::decode(&body[..]).expect("a push is not OTLP protobuf"),
    };
    export
        .resource_spans
        .into_iter()
        .flat_map(|resource| resource.scope_spans)
        .flat_map(|scope| scope.spans)
        .collect()
}

#[cfg(test)]
mod tests {
    use stand_ins::otlp::{WireFormat, build_runtime_export};
    use stand_ins::turn::{TurnGenerator, TurnShape};

    use super::*;

    #[tokio::test]
    #[should_panic(expected = "a trace arrived with 5 spans, expected 6")]
    async fn missing_span_fails_benchmark() {
        let sink = Sink::start(Duration::ZERO).await;
        let turn = TurnGenerator::new(1).generate_turn(&TurnShape::default());
        WireFormat::ProtobufGzip
            .build_call(&sink.url(), &build_runtime_export(turn.steps()))
            .send_request()
            .await;
        sink.receive_traces(&[&group_by_trace(&turn.spans)], || ())
            .await;
    }
}
