//! Istio's access log and tracer leak no secret of a path. This translates the chart's Telemetry
//! for real Envoy.

use std::io;
use std::sync::{Arc, Mutex};

use bytes::Bytes;
use harness::envoy::bootstrap::{get_connection_manager_mut, merge_json};
use harness::envoy::{Envoy, LaunchConfig, resolve_project_path};
use harness::kubernetes::{Release, as_items};
use hyper::{Request, Response};
use opentelemetry_proto::tonic::collector::trace::v1::ExportTraceServiceRequest;
use opentelemetry_proto::tonic::trace::v1::Span;
use prost::Message;
use serde_json::{Value, json};
use stand_ins::http::{Body, Call, Handler, Server, build_response, build_url, find_free_port};
use stand_ins::wait::wait_until;

const SECRET: &str = "s3cret";
const SECRET_PATHS: [&str; 14] = [
    "/v1/file-links/s3cret",
    "/v1/artifact-links/s3cret",
    "/v1/webhooks/s3cret",
    "/v1/file-links/s3cret/?download=1",
    "/V1/File-Links/s3cret",
    "/v1/WEBHOOKS/s3cret",
    "/v1/file%2Dlinks/s3cret",
    "/v1/%66ile-%6c%69%6E%6b%73/s3cret",
    "/v1/%77%65%62%68%6f%6F%6b%73/s3cret",
    "/v1/file-links%2Fs3cret",
    "/v1/file-links;a/s3cret",
    "//v1//file-links//s3cret",
    "/v1/sessions/../file-links/s3cret",
    "/prefix/v1/file-links/s3cret",
];
const LOGGED_PATHS: [&str; 5] = [
    "/health",
    "/v1/files/f/links",
    "/v1/agents/a/webhooks",
    "/v1/sessions/ann%40example.com%2Flinks/commands",
    "/v1/turns?sessionId=file-links/",
];

/// Answers every request with 200, and records the spans of each export.
#[derive(Default)]
struct TraceBackend {
    spans: Mutex<Vec<Span>>,
}

impl Handler for TraceBackend {
    async fn handle_request(
        self: Arc<Self>,
        request: Request<Bytes>,
    ) -> io::Result<Response<Body>> {
        let export = ExportTraceServiceRequest::decode(request.into_body())?;
        let scopes = export
            .resource_spans
            .into_iter()
            .flat_map(|resource| resource.scope_spans);
        self.spans
            .lock()
            .unwrap()
            .extend(scopes.flat_map(|scope| scope.spans));
        Ok(build_response(200, "application/x-protobuf", ""))
    }
}

/// The settings of an HTTP connection manager for `telemetry`, in a mesh that has a tracer and does
/// not normalize paths.
fn translate_telemetry(telemetry: &Value) -> Value {
    let filter = json!({"name": "envoy.access_loggers.extension_filters.cel", "typed_config": {
        "@type": "type.googleapis.com/envoy.extensions.access_loggers.filters.cel.v3.ExpressionFilter",
        "expression": telemetry["accessLogging"][0]["filter"]["expression"],
    }});
    let access_log = json!({"name": "stdout", "filter": {"extension_filter": filter}, "typed_config": {
        "@type": "type.googleapis.com/envoy.extensions.access_loggers.stream.v3.StdoutAccessLog",
        "log_format": {"text_format_source": {"inline_string": "path=%REQ(:PATH)%\n"}},
    }});
    let provider = json!({"name": "envoy.tracers.opentelemetry", "typed_config": {
        "@type": "type.googleapis.com/envoy.config.trace.v3.OpenTelemetryConfig",
        "service_name": "mesh",
        "http_service": {"http_uri": {"uri": "http://localhost/v1/traces", "cluster": "runtime", "timeout": "5s"}},
    }});
    let custom_tags: Vec<_> = as_items(&telemetry["tracing"])
        .iter()
        .flat_map(|tracing| tracing["customTags"].as_object().unwrap())
        .map(|(name, tag)| json!({"tag": name, "literal": tag["literal"]}))
        .collect();
    json!({
        "normalize_path": false,
        "access_log": [access_log],
        "tracing": {"provider": provider, "custom_tags": custom_tags},
    })
}

/// Sends a request for each path, and returns the access log and the tracer's spans.
async fn request_all_paths(mode: &str, envoy_version: &str) -> (String, Vec<Span>) {
    let settings = translate_telemetry(
        &Release::new(mode)
            .render_chart()
            .get("Telemetry", "wholetrace")["spec"],
    );
    let backend = Arc::new(TraceBackend::default());
    let backend_port = find_free_port();
    let _server = Server::start_listener(backend_port, None, backend.clone()).await;
    let mut launch = LaunchConfig::new("sidecar")
        .with_upstreams(backend_port, find_free_port())
        .with_bootstrap_patch(move |bootstrap| {
            merge_json(get_connection_manager_mut(bootstrap, "public"), &settings);
            let flush_each_span = json!({"tracing.opentelemetry": {"min_flush_spans": 1}});
            bootstrap["layered_runtime"] =
                json!({"layers": [{"name": "static", "static_layer": flush_each_span}]});
        });
    launch.binary = resolve_project_path(&format!("target/tools/envoy-{envoy_version}"));
    // One worker logs the requests in order, so the last path's line follows all others.
    launch.worker_count = 1;
    let envoy = Envoy::start_process(&launch).await;
    for path in SECRET_PATHS.iter().chain(&LOGGED_PATHS) {
        Call::new_get(&build_url(envoy.ports.public_port, path))
            .send_request()
            .await;
    }
    let is_logged = |path: &&str| envoy.read_log().contains(&format!("path={path}\n"));
    wait_until("a log line for each of LOGGED_PATHS", async || {
        LOGGED_PATHS.iter().all(is_logged)
    })
    .await;
    let request_count = SECRET_PATHS.len() + LOGGED_PATHS.len();
    wait_until("a span for each request", async || {
        backend.spans.lock().unwrap().len() == request_count
    })
    .await;
    let spans = backend.spans.lock().unwrap().clone();
    (envoy.read_log(), spans)
}

#[tokio::test]
async fn istio_logs_and_traces_no_secret() {
    for (mode, envoy_version) in [("istio-sidecars", "1.36"), ("istio-waypoint", "1.40")] {
        let (log, spans) = request_all_paths(mode, envoy_version).await;
        let leaked_lines: Vec<_> = log.lines().filter(|line| line.contains(SECRET)).collect();
        let leaked_span_count = spans
            .iter()
            .filter(|span| format!("{span:?}").contains(SECRET))
            .count();
        assert_eq!(
            (leaked_lines, leaked_span_count),
            (vec![], 0),
            "{mode} on Envoy {envoy_version}"
        );
    }
}
