//! Request latency on a worker that also receives spans.

use std::time::{Duration, Instant};

use harness::envoy::Envoy;
use stand_ins::http::Client;
use tokio::task::JoinSet;
use tokio::time::interval;

use super::requests::{Route, send_request};
use crate::exporter::Exporter;
use crate::figures::{Measurements, compute_quantile};
use crate::input::{BATCH_SIZE, Inputs, WireFormat, Workload, count_spans, list_traces};
use crate::sink::Sink;
use crate::subject::{create_launch, start_envoy};

const SPANS_PER_SECOND: f64 = 20_000.0;
const LOAD: Workload = Workload {
    wire: WireFormat::Json,
    span_count: 100_000,
    ..Workload::PLAIN
};

pub async fn measure_latency(inputs: &mut Inputs, sink: &Sink) -> Measurements {
    let groups = inputs.get_groups(LOAD);
    let duration = Duration::from_secs_f64(count_spans(groups) / SPANS_PER_SECOND);
    let envoy = start_envoy(&create_launch("sidecar", sink)).await;
    // Enough connections that both workers have some.
    let clients = [(); 32].map(|()| Client::new_http1());
    measure_p99(&envoy, &clients, duration / 10).await;
    let idle_p99 = measure_p99(&envoy, &clients, duration / 2).await;

    let exporter = Exporter::from_envoy(LOAD.wire, &envoy);
    let export = async {
        let start = Instant::now();
        let mut ticker = interval(Duration::from_secs_f64(
            BATCH_SIZE as f64 / SPANS_PER_SECOND,
        ));
        for batch in groups.iter().flat_map(|group| &group.steps) {
            ticker.tick().await;
            exporter.send_batch(batch).await;
        }
        assert!(
            start.elapsed() < duration.mul_f64(1.05) + Duration::from_millis(250),
            "the export rate fell below {SPANS_PER_SECOND} spans/s"
        );
    };
    let (loaded_p99, ()) = tokio::join!(measure_p99(&envoy, &clients, duration), export);
    sink.receive_traces(&list_traces(groups), || ()).await;
    [("idle", idle_p99), ("loaded", loaded_p99)].into()
}

/// Returns the p99 latency in milliseconds. The load is open-loop, so a stall counts for every
/// request that it delays.
async fn measure_p99(envoy: &Envoy, clients: &[Client], duration: Duration) -> f64 {
    let call = Route::Traced.create_call(envoy);
    let mut ticker = interval(Duration::from_millis(1));
    let mut requests = JoinSet::new();
    for client in clients.iter().cycle().take(duration.as_millis() as usize) {
        ticker.tick().await;
        let call = call.clone();
        let client = client.clone();
        let start = Instant::now();
        requests.spawn(async move {
            send_request(&call, &client).await;
            start.elapsed().as_secs_f64() * 1000.0
        });
    }
    compute_quantile(&requests.join_all().await, 0.99)
}
