//! The four listeners.

use std::net::SocketAddr;

use serde_json::{Value, json};

use super::builders::{
    build_any, build_extension, build_http_filter, build_socket_address, merge_objects,
};
use super::cross_site::{build_browser_refusals, build_public_host_refusal, match_header};
use crate::settings::Variables;

/// The Runtime's routes that callers may reach: name, match type and path.
const PUBLIC_ROUTES: [(&str, &str, &str); 6] = [
    ("api", "prefix", "/v1/"),
    ("health", "path", "/health"),
    ("ready", "path", "/ready"),
    ("openapi", "path", "/openapi.json"),
    ("openapi", "prefix", "/openapi/"),
    (
        "oauth",
        "path_separated_prefix",
        "/.well-known/oauth-protected-resource",
    ),
];

/// Logs the route name instead of the path, which may contain a secret or personal data.
const ACCESS_LOG_FORMAT: &str = "[%START_TIME%] %REQ(:METHOD)% %ROUTE_NAME% %RESPONSE_CODE% \
                                 %RESPONSE_FLAGS% %DURATION%ms %RESP(traceresponse)%\n";

pub fn build_otlp_listener(variables: &Variables, wasm_filter: &Value) -> Value {
    let match_exact_header =
        |name, value| json!([{"name": name, "string_match": {"exact": value}}]);
    let health =
        json!({"pass_through_mode": false, "headers": match_exact_header(":path", "/ready")});
    let connection_manager = json!({
        "generate_request_id": false,
        "request_headers_timeout": "30s",
        // Exceeds the flush timeout, and bounds how long a stalled upload reserves memory.
        "stream_idle_timeout": "60s",
        "http_filters": [
            wasm_filter,
            build_http_filter("health_check", "HealthCheck", health),
            // Keeps the router from responding while the filter reads a body. The filter empties
            // each chunk, so this size does not limit an export. It limits what Envoy buffers of a
            // request that the filter passes through, outside wholetrace's budget.
            build_http_filter("buffer", "Buffer", json!({"max_request_bytes": 32_768})),
            build_router_filter(),
        ],
    });
    let mut routes = build_browser_refusals(&json!({"path": "/metrics"}));
    routes.push(json!({
        "match": {"path": "/metrics", "headers": match_exact_header(":method", "GET")},
        "route": {"cluster": "admin", "prefix_rewrite": "/stats/prometheus"},
    }));
    build_listener(
        "otlp",
        variables.otlp_address,
        connection_manager,
        json!({"routes": routes}),
    )
}

/// Forwards to Envoy's admin interface, except for cross-site browser requests.
pub fn build_admin_listener(variables: &Variables) -> Value {
    let connection_manager = json!({"generate_request_id": false, "http_filters": [build_http_filter("lua", "Lua", json!({})), build_router_filter()]});
    let any_path = json!({"prefix": "/"});
    // No timeout: a large config dump is slow, and `/tap` streams.
    let build_admin_route = |path_match: Value| json!({"match": path_match, "route": {"cluster": "admin", "timeout": "0s"}});
    let mut routes = build_browser_refusals(&any_path);
    // A scraper or a probe may use any `Host`, as on the OTLP listener.
    routes.extend(
        ["/stats/prometheus", "/ready"].map(|path| build_admin_route(json!({"path": path}))),
    );
    routes.push(build_public_host_refusal(&any_path));
    let quit_route = build_admin_route(
        json!({"path": "/quitquitquit", "headers": [match_header(":method", "POST")]}),
    );
    let script = json!({"source_code": {"inline_string": include_str!("admin_quit.lua")}});
    let script = build_any("envoy.extensions.filters.http.lua.v3.LuaPerRoute", script);
    routes.push(merge_objects(
        quit_route,
        json!({"typed_per_filter_config": {"envoy.filters.http.lua": script}}),
    ));
    routes.push(build_admin_route(any_path));
    // Envoy's own statistics already have the prefix `admin`.
    build_listener(
        "admin_proxy",
        variables.admin_address,
        connection_manager,
        json!({"routes": routes}),
    )
}

/// Turns each OTLP/gRPC call into a protobuf POST to the OTLP listener.
pub fn build_grpc_listener(variables: &Variables) -> Value {
    let bridge = json!({"content_type": "application/x-protobuf", "withhold_grpc_frames": true});
    let connection_manager = json!({
        "codec_type": "HTTP2",
        "generate_request_id": false,
        "http_filters": [
            // The bridge derives the gRPC error code from the HTTP status, and frames its
            // google.rpc.Status as if it were the reply. This moves the code and the reason to the
            // trailers.
            build_http_filter("lua", "Lua", json!({"default_source_code": {"inline_string": include_str!("grpc_status.lua")}})),
            build_http_filter("grpc_http1_reverse_bridge", "FilterConfig", bridge),
            build_router_filter(),
        ],
    });
    let export_route = json!({
        "match": {"prefix": "/opentelemetry.proto.collector."},
        "route": {"cluster": "otlp", "timeout": "60s"},
    });
    build_listener(
        "grpc",
        variables.grpc_address,
        connection_manager,
        json!({"routes": [export_route]}),
    )
}

pub fn build_public_listener(
    address: SocketAddr,
    variables: &Variables,
    wasm_filter: &Value,
) -> Value {
    let connection_manager = json!({
        // /v1/../x must not reach the Runtime, but an id may hold %2F.
        "normalize_path": true,
        "path_with_escaped_slashes_action": "KEEP_UNCHANGED",
        "request_headers_timeout": "30s",
        // An A2A call may be idle for 5 minutes.
        "stream_idle_timeout": "600s",
        "access_log": [build_extension(
            "envoy.access_loggers.stdout",
            "access_loggers.stream.v3.StdoutAccessLog",
            json!({"log_format": {"text_format_source": {"inline_string": ACCESS_LOG_FORMAT}}}),
        )],
        "http_filters": [build_http_filter("cors", "Cors", json!({})), wasm_filter, build_router_filter()],
    });
    let origins: Vec<_> = variables
        .cors_origins
        .iter()
        .map(|origin| json!({"exact": origin.to_string()}))
        .collect();
    let cors = json!({
        "allow_origin_string_match": origins,
        "allow_methods": "GET, POST, PUT, PATCH, DELETE",
        "allow_headers": "*",
        "expose_headers": "*",
        "max_age": "600",
    });
    // No timeout: a stream lasts as long as its turn. An unlisted Host would get 421.
    let runtime = json!({"cluster": "runtime", "timeout": "0s", "host_rewrite_literal": variables.runtime_host});
    let routes = PUBLIC_ROUTES
        .map(|(name, kind, path)| json!({"name": name, "match": {kind: path}, "route": runtime}));
    let cors = build_any("envoy.extensions.filters.http.cors.v3.CorsPolicy", cors);
    let virtual_host = json!({"name": "runtime", "typed_per_filter_config": {"envoy.filters.http.cors": cors}, "routes": routes});
    // Otherwise the filter sets `traceresponse` only once a worker has observed that no tracer
    // changes the trace id.
    let metadata = json!({"filter_metadata": {"wholetrace": {"envoy_tracer": false}}});
    merge_objects(
        build_listener("public", address, connection_manager, virtual_host),
        json!({"metadata": metadata}),
    )
}

fn build_listener(
    name: &str,
    address: SocketAddr,
    connection_manager: Value,
    virtual_host: Value,
) -> Value {
    let virtual_host = merge_objects(json!({"name": name, "domains": ["*"]}), virtual_host);
    let connection_manager = build_extension(
        "envoy.filters.network.http_connection_manager",
        "filters.network.http_connection_manager.v3.HttpConnectionManager",
        merge_objects(
            connection_manager,
            json!({"stat_prefix": name, "route_config": {"virtual_hosts": [virtual_host]}}),
        ),
    );
    json!({"name": name, "address": build_socket_address(address.ip(), address.port()), "filter_chains": [{"filters": [connection_manager]}]})
}

fn build_router_filter() -> Value {
    build_http_filter("router", "Router", json!({"suppress_envoy_headers": true}))
}
