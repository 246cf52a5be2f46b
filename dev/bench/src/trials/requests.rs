//! What the filter adds to a proxied request, compared with bare Envoy and Envoy's own tracer.

use std::time::Duration;

use futures_util::future::join_all;
use harness::envoy::bootstrap::{
    find_item_by_name, get_clusters_mut, get_connection_manager_mut, get_http_filters_mut,
    get_listeners_mut, merge_json,
};
use harness::envoy::{Envoy, LaunchConfig};
use serde_json::{Value, json};
use stand_ins::http::{Call, Client};
use stand_ins::runtime;

use crate::figures::Measurements;
use crate::sink::Sink;
use crate::subject::{create_launch, start_envoy, with_floor_filter};
use crate::usage::read_cpu_micros;

const REQUEST_COUNT: f64 = 30_000.0;
const CONNECTION_COUNT: usize = 8;
/// Requests on each connection before the load switches to the next proxy.
const BURST_SIZE: usize = 125;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Route {
    Traced,
    Untraced,
}

impl Route {
    pub fn create_call(self, envoy: &Envoy) -> Call {
        let path = match self {
            Self::Traced => "/v1/sessions/s-1/commands",
            Self::Untraced => "/v1/sessions/s-1/artifacts",
        };
        runtime::build_call("POST", envoy.ports.public_port, path)
            .with_json(&json!({"type": "message"}))
    }
}

pub async fn send_request(call: &Call, client: &Client) {
    let reply = call
        .send_request_with_client(client)
        .await
        .expect("the request got no response");
    assert_eq!(reply.status, 200, "{reply:?}");
}

/// The public listener with no access log, and only the HTTP filters in `filters`.
fn build_proxy(sink: &Sink, filters: &'static [&str]) -> LaunchConfig {
    create_launch("sidecar", sink).with_bootstrap_patch(|bootstrap| {
        merge_json(
            get_connection_manager_mut(bootstrap, "public"),
            &json!({"access_log": null}),
        );
        get_http_filters_mut(bootstrap, "public").retain(|filter| {
            filters
                .iter()
                .any(|name| filter["name"] == format!("envoy.filters.http.{name}"))
        });
    })
}

pub fn build_bare_proxy(sink: &Sink) -> LaunchConfig {
    build_proxy(sink, &["router"]).with_bootstrap_patch(retain_public_listener)
}

/// A filter that only makes `calls` into Envoy: none, `traceparent` or `all`.
fn build_floor_proxy(sink: &Sink, calls: &'static str) -> LaunchConfig {
    with_floor_filter(
        build_proxy(sink, &["wasm", "router"]).with_bootstrap_patch(retain_public_listener),
        calls,
    )
}

/// The admin port stays too, since the harness reads the statistics there.
fn retain_public_listener(bootstrap: &mut Value) {
    get_listeners_mut(bootstrap)
        .retain(|listener| listener["name"] == "public" || listener["name"] == "admin_proxy");
}

/// Edge spans are released after `idle` and `retain`, and that work is counted too.
fn build_filter_proxy(sink: &Sink) -> LaunchConfig {
    build_proxy(sink, &["wasm", "router"])
        .with_config(json!({"assemble": {"idle": "500ms", "retain": "500ms"}}))
}

fn build_tracer_proxy(sink: &Sink, spans_per_batch: u32) -> LaunchConfig {
    let provider = json!({
        "name": "envoy.tracers.opentelemetry",
        "typed_config": {
            "@type": "type.googleapis.com/envoy.config.trace.v3.OpenTelemetryConfig",
            "service_name": "edge",
            "http_service": {"http_uri": {"uri": sink.url(), "cluster": "glassray", "timeout": "10s"}},
        },
    });
    let batching = json!({"tracing.opentelemetry": {"min_flush_spans": spans_per_batch, "flush_interval_ms": 1000}});
    build_bare_proxy(sink).with_bootstrap_patch(move |bootstrap: &mut Value| {
        get_connection_manager_mut(bootstrap, "public")["tracing"] = json!({"provider": provider});
        bootstrap["layered_runtime"] =
            json!({"layers": [{"name": "batching", "static_layer": batching}]});
        let http2 =
            find_item_by_name(get_clusters_mut(bootstrap), "otlp")["typed_extension_protocol_options"]
                .clone();
        find_item_by_name(get_clusters_mut(bootstrap), "glassray")["typed_extension_protocol_options"] =
            http2;
    })
}

/// Interleaves short bursts across the proxies, so that background load affects all of them
/// equally.
pub async fn measure_request_cpu(route: Route, scale: f64, sink: &Sink) -> Measurements {
    let mut launches = vec![build_bare_proxy(sink), build_filter_proxy(sink)];
    if route == Route::Traced {
        launches.extend([build_tracer_proxy(sink, 5), build_tracer_proxy(sink, 512)]);
        launches.extend(["", "traceparent", "all"].map(|calls| build_floor_proxy(sink, calls)));
    }
    let envoys = join_all(launches.iter().map(start_envoy)).await;
    // No VM is the assembler until the receive port has had a request.
    envoys[1].get_status().await;
    let clients = [(); CONNECTION_COUNT].map(|()| Client::new_http1());
    let measure_cpu_after = async |burst_count| {
        for envoy in envoys.iter().cycle().take(burst_count * envoys.len()) {
            let call = &route.create_call(envoy);
            join_all(clients.iter().map(async |client| {
                for _ in 0..BURST_SIZE {
                    send_request(call, client).await;
                }
            }))
            .await;
        }
        // Lets the last spans be exported or released.
        tokio::time::sleep(Duration::from_millis(2000)).await;
        envoys
            .iter()
            .map(|envoy| read_cpu_micros(envoy.get_envoy_pid()))
            .collect::<Vec<_>>()
    };

    let burst_count =
        (REQUEST_COUNT * scale / (CONNECTION_COUNT * BURST_SIZE) as f64).ceil() as usize;
    let before = measure_cpu_after(1).await;
    let after = measure_cpu_after(burst_count).await;
    let compute_cpu_per_request = |index: usize| {
        (after[index] - before[index]) / (burst_count * CONNECTION_COUNT * BURST_SIZE) as f64
    };

    let request_count = (1 + burst_count) * CONNECTION_COUNT * BURST_SIZE;
    let edge_span_count = envoys[1].get_metric("edge_spans").await as usize;
    if route == Route::Untraced {
        assert_eq!(edge_span_count, 0, "the other route was traced");
        return [
            ("bare", compute_cpu_per_request(0)),
            ("filter", compute_cpu_per_request(1)),
        ]
        .into();
    }
    assert_eq!(
        (
            edge_span_count,
            envoys[1].get_metric("edge_spans_dropped").await
        ),
        (request_count, 0),
        "the filter lost edge spans"
    );
    assert_eq!(
        envoys[1].get_status().await["held"]["traces"],
        0,
        "the filter still holds traces"
    );
    assert_eq!(
        sink.read_pushes()
            .await
            .map(|spans| spans.len())
            .sum::<usize>(),
        2 * request_count,
        "a tracer lost spans"
    );
    let names = [
        "filter",
        "tracer",
        "batching tracer",
        "empty filter",
        "header filter",
        "calling filter",
    ];
    names
        .into_iter()
        .zip(1..)
        .map(|(name, index)| {
            (
                name,
                compute_cpu_per_request(index) - compute_cpu_per_request(0),
            )
        })
        .collect()
}
