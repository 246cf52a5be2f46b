//! The clusters of the upstream services, and of Envoy's own listeners.

use std::path::Path;

use serde_json::{Value, json};

use super::builders::{build_any, build_extension, build_socket_address, merge_objects};
use crate::settings::{Url, Variables};

pub fn build_otlp_cluster(variables: &Variables) -> Value {
    let address = variables.local_otlp_address();
    build_cluster(
        "otlp",
        [build_socket_address(address.ip(), address.port())],
        build_http2_options(),
    )
}

pub fn build_admin_cluster(variables: &Variables) -> Value {
    build_cluster("admin", [build_admin_address(variables)], json!({}))
}

/// Envoy's admin interface cannot refuse a request, so it has an abstract Unix socket, which no
/// browser reaches. That has the scope and the lifetime of a loopback port, and needs no directory.
pub fn build_admin_address(variables: &Variables) -> Value {
    json!({"pipe": {"path": format!("@wholetrace-admin-{}", variables.admin_address.port())}})
}

pub fn build_runtime_cluster(variables: &Variables) -> Value {
    let address = &variables.runtime_url.address;
    let fields = json!({
        "type": "STRICT_DNS",
        "dns_lookup_family": "V4_PREFERRED",
        // Every open stream holds a connection, and the default allows only 1,024.
        "circuit_breakers": {
            "thresholds": [{"max_connections": 50_000, "max_pending_requests": 50_000, "max_requests": 50_000}],
        },
    });
    // Node closes an idle connection after about 5 s; a request that races with that would fail.
    let http = build_http1_options(json!({"common_http_protocol_options": {"idle_timeout": "4s"}}));
    build_cluster(
        "runtime",
        [build_socket_address(&address.host, address.port)],
        merge_objects(fields, http),
    )
}

/// A callout is hashed on its :authority, which names a shard, so every proxy picks the same owner.
pub fn build_assemblers_cluster(variables: &Variables) -> Value {
    let dns = json!({"dns_lookup_family": "V4_PREFERRED", "dns_refresh_rate": "2s"});
    let fields = json!({
        "cluster_type": build_extension("envoy.cluster.dns", "clusters.dns.v3.DnsCluster", dns),
        "lb_policy": "MAGLEV",
        "connect_timeout": "2s",
        "ignore_health_on_host_removal": true,
        "common_lb_config": {
            // In panic mode Envoy would route to assemblers that are shutting down.
            "healthy_panic_threshold": {"value": 0},
            // The default delays a health change by 1 s, during which proxies disagree on shard
            // owners.
            "update_merge_window": "0s",
        },
        "health_checks": [{
            "http_health_check": {"path": "/ready", "codec_client_type": "HTTP2"},
            "interval": "1s",
            "no_traffic_interval": "1s",
            "timeout": "5s",
            "healthy_threshold": 1,
            "unhealthy_threshold": 2,
        }],
    });
    let addresses = variables
        .assemblers
        .iter()
        .map(|address| build_socket_address(&address.host, address.port));
    build_cluster(
        "assemblers",
        addresses,
        merge_objects(fields, build_http2_options()),
    )
}

pub fn build_glassray_cluster(variables: &Variables, url: &Url) -> Value {
    let keepalive = json!({"connection_keepalive": {"interval": "30s", "timeout": "10s"}});
    let alpn_options =
        build_protocol_options(json!({"auto_config": {"http2_protocol_options": keepalive}}));
    merge_objects(
        build_remote_cluster("glassray", url, &variables.glassray_ca_file),
        if url.is_tls { alpn_options } else { json!({}) },
    )
}

/// For an `https` URL, Envoy verifies the certificate against `ca_file` and the host name.
pub(super) fn build_remote_cluster(name: &str, url: &Url, ca_file: &Path) -> Value {
    let host = &url.address.host;
    let san_matchers =
        ["DNS", "IP_ADDRESS"].map(|kind| json!({"san_type": kind, "matcher": {"exact": host}}));
    let tls = json!({
        "sni": host,
        "common_tls_context": {
            "tls_params": {"tls_maximum_protocol_version": "TLSv1_3"},
            "validation_context": {
                "trusted_ca": {"filename": ca_file.to_string_lossy()},
                "match_typed_subject_alt_names": san_matchers,
            },
        },
    });
    let tls = build_extension(
        "envoy.transport_sockets.tls",
        "transport_sockets.tls.v3.UpstreamTlsContext",
        tls,
    );
    let fields = json!({
        "type": "LOGICAL_DNS",
        "dns_lookup_family": "V4_PREFERRED",
        "transport_socket": url.is_tls.then_some(tls),
    });
    build_cluster(name, [build_socket_address(host, url.address.port)], fields)
}

pub(super) fn build_cluster(
    name: &str,
    addresses: impl IntoIterator<Item = Value>,
    fields: Value,
) -> Value {
    let endpoints: Vec<_> = addresses
        .into_iter()
        .map(|address| json!({"endpoint": {"address": address}}))
        .collect();
    let load_assignment = json!({"cluster_name": name, "endpoints": [{"lb_endpoints": endpoints}]});
    merge_objects(
        json!({"name": name, "load_assignment": load_assignment}),
        fields,
    )
}

pub(super) fn build_http1_options(options: Value) -> Value {
    build_protocol_options(merge_objects(
        json!({"explicit_http_config": {"http_protocol_options": {}}}),
        options,
    ))
}

fn build_http2_options() -> Value {
    build_protocol_options(json!({"explicit_http_config": {"http2_protocol_options": {}}}))
}

fn build_protocol_options(options: Value) -> Value {
    const TYPE_NAME: &str = "envoy.extensions.upstreams.http.v3.HttpProtocolOptions";
    json!({"typed_extension_protocol_options": {TYPE_NAME: build_any(TYPE_NAME, options)}})
}
