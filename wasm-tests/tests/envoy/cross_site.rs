//! Cross-site browser requests, on every port except the Runtime's API.

use harness::envoy::Envoy;
use stand_ins::http::{Call, Client, Reply, build_url};
use stand_ins::otlp::{WireFormat, build_runtime_export, to_hex};
use stand_ins::{glassray, runtime};

use crate::fixture::{Fixture, generate_turn};
use crate::fleet::{configure_as_only_assembler, wait_for_healthy_members};

type Headers = &'static [(&'static str, &'static str)];

const USER_AGENT: (&str, &str) = (
    "user-agent",
    "Mozilla/5.0 (X11; Linux x86_64; rv:146.0) Gecko/20100101 Firefox/146.0",
);
const LANGUAGE: (&str, &str) = ("accept-language", "en-US,en;q=0.5");
const CROSS_SITE: (&str, &str) = ("sec-fetch-site", "cross-site");

/// Refused with any method, on every path.
const WEB_PAGE_REQUESTS: [Headers; 9] = [
    // A `no-cors` fetch, and a form.
    &[
        ("origin", "https://page.example"),
        CROSS_SITE,
        ("sec-fetch-mode", "no-cors"),
        ("sec-fetch-dest", "empty"),
    ],
    &[
        ("origin", "https://page.example"),
        CROSS_SITE,
        ("sec-fetch-mode", "navigate"),
        ("sec-fetch-dest", "document"),
    ],
    // A sandboxed frame, a local file, or `Referrer-Policy: no-referrer`.
    &[("origin", "null")],
    // A page on another port of this machine.
    &[("origin", "http://localhost:3000"), ("host", "localhost")],
    &[
        ("sec-fetch-site", "same-site"),
        ("sec-fetch-dest", "script"),
    ],
    // DNS rebinding.
    &[
        ("origin", "http://rebind.example:4318"),
        ("host", "rebind.example:4318"),
    ],
    // An image, a frame, and a browser that sends no destination.
    &[
        CROSS_SITE,
        ("sec-fetch-mode", "no-cors"),
        ("sec-fetch-dest", "image"),
    ],
    &[
        CROSS_SITE,
        ("sec-fetch-mode", "navigate"),
        ("sec-fetch-dest", "iframe"),
    ],
    &[CROSS_SITE],
];

/// A same-origin `GET` after DNS rebinding. The page may replace `User-Agent` and empty
/// `Accept-Language`.
const REBINDING_REQUESTS: [Headers; 5] = [
    &[("host", "rebind.example:4318"), USER_AGENT, LANGUAGE],
    &[
        ("host", "rebind.example"),
        ("user-agent", "Prometheus/3.9.0"),
        ("accept-language", ""),
    ],
    &[("host", "rebind.example"), USER_AGENT],
    &[("host", "intranet:4318"), USER_AGENT],
    &[
        ("host", "rebind.internal"),
        ("user-agent", "curl/8.17.0"),
        LANGUAGE,
    ],
];

const PUBLIC_HOSTS: [&str; 10] = [
    "rebind.example",
    "rebind.example.:4318",
    "REBIND.EXAMPLE:4318",
    "localhost.rebind.example:4318",
    "127.0.0.1.rebind.example",
    "rebind.notlocalhost",
    "wholetrace.nylorun.svc.rebind.example",
    "rebind.notinternal:4318",
    "rebind.cluster-local",
    "shard-1.wholetrace.example",
];
const PRIVATE_HOSTS: [&str; 7] = [
    "wholetrace",
    "wholetrace:4318",
    "wholetrace.nylorun.svc:4318",
    "wholetrace.nylorun.svc.cluster.local.:4318",
    "Assemblers.Internal:4318",
    "host.docker.internal:9901",
    "shard-1.wholetrace",
];
/// The port differs from the listener's after a port-forward.
const LITERAL_HOSTS: [&str; 8] = [
    "localhost",
    "localhost:14318",
    "localhost.:4318",
    "traces.localhost:4318",
    "127.0.0.1:14318",
    "192.0.2.7",
    "[::1]:4318",
    "[::ffff:192.0.2.7]",
];

/// An operator's browser: an address that was typed, a link on the page itself, and a link on
/// another site.
const NAVIGATIONS: [Headers; 4] = [
    &[
        USER_AGENT,
        LANGUAGE,
        ("sec-fetch-site", "none"),
        ("sec-fetch-dest", "document"),
    ],
    &[
        USER_AGENT,
        LANGUAGE,
        ("sec-fetch-site", "same-origin"),
        ("sec-fetch-dest", "document"),
    ],
    &[
        USER_AGENT,
        LANGUAGE,
        CROSS_SITE,
        ("sec-fetch-mode", "navigate"),
        ("sec-fetch-dest", "document"),
    ],
    // A browser sends no `Sec-Fetch-*` over plain HTTP, except to loopback.
    &[USER_AGENT, LANGUAGE],
];

const GRPC_PATH: &str = "/opentelemetry.proto.collector.trace.v1.TraceService/Export";

fn add_headers(call: Call, headers: &[(&'static str, &str)]) -> Call {
    headers
        .iter()
        .fold(call, |call, (name, value)| call.with_header(name, value))
}

/// Sends a request with no body.
async fn assert_status(
    method: &str,
    port: u16,
    path: &str,
    headers: &[(&'static str, &str)],
    expected: u16,
) {
    let reply = add_headers(Call::new(method, &build_url(port, path)), headers)
        .send_request()
        .await;
    assert_eq!(
        reply.status, expected,
        "{method} {path} with {headers:?}: {reply:?}"
    );
}

/// Asserts the `GET` rules for a path that serves private data.
async fn assert_read_is_guarded(port: u16, path: &str) {
    for host in PUBLIC_HOSTS {
        assert_status("GET", port, path, &[("host", host)], 403).await;
    }
    assert_browser_read_is_guarded(port, path).await;
}

/// Asserts the `GET` rules that apply to every path.
async fn assert_browser_read_is_guarded(port: u16, path: &str) {
    for headers in WEB_PAGE_REQUESTS.into_iter().chain(REBINDING_REQUESTS) {
        assert_status("GET", port, path, headers, 403).await;
    }
    for host in PRIVATE_HOSTS.into_iter().chain(LITERAL_HOSTS) {
        assert_status("GET", port, path, &[("host", host)], 200).await;
    }
    for (host, navigation) in LITERAL_HOSTS
        .into_iter()
        .zip(NAVIGATIONS.into_iter().cycle())
    {
        assert_status(
            "GET",
            port,
            path,
            &[navigation, &[("host", host)]].concat(),
            200,
        )
        .await;
    }
}

async fn export_turn_over_grpc(envoy: &Envoy, seed: u64, headers: Headers) -> Reply {
    let message =
        WireFormat::Protobuf.encode_export(&build_runtime_export(&generate_turn(seed).spans));
    let frame = [&[0][..], &(message.len() as u32).to_be_bytes(), &message].concat();
    let call = Call::new_post(&build_url(envoy.ports.grpc, GRPC_PATH))
        .with_header("content-type", "application/grpc");
    add_headers(call, headers)
        .with_body(frame)
        .with_chunked_encoding()
        .send_request_with_client(&Client::new_http2())
        .await
        .unwrap()
}

#[tokio::test]
async fn admin_port_refuses_web_pages() {
    let mut fixture = Fixture::start_with_launch(|launch| launch.with_backfill(true)).await;
    let port = fixture.envoy.ports.admin;
    let form_without_origin: Headers = &[CROSS_SITE, ("sec-fetch-dest", "document")];
    let other_requests = [form_without_origin, &[("host", "rebind.example:9901")]];
    for path in [
        "/logging?level=debug",
        "/quitquitquit",
        "/healthcheck/fail",
        "/drain_listeners",
    ] {
        for headers in WEB_PAGE_REQUESTS
            .into_iter()
            .chain(REBINDING_REQUESTS)
            .chain(other_requests)
        {
            assert_status("POST", port, path, headers, 403).await;
        }
    }
    assert_read_is_guarded(port, "/server_info").await;
    assert_status(
        "GET",
        port,
        "/stats/prometheus/../../config_dump",
        &[("host", "rebind.example")],
        403,
    )
    .await;

    // At the debug level, Envoy would log the keys of these calls.
    assert_eq!(
        fixture
            .envoy
            .build_call("POST", "/wholetrace/check")
            .send_request()
            .await
            .status,
        200
    );
    assert!(
        !fixture
            .envoy
            .send_admin_request("POST", "/logging")
            .await
            .to_text()
            .contains(": debug")
    );
    assert!(
        ![glassray::KEY, runtime::KEY]
            .iter()
            .any(|key| fixture.envoy.read_log().contains(key))
    );

    assert_status("GET", fixture.envoy.ports.otlp, "/ready", &[], 200).await;
    assert_status(
        "POST",
        port,
        "/healthcheck/fail",
        &[("user-agent", "curl/8.17.0")],
        200,
    )
    .await;
    assert_status("GET", fixture.envoy.ports.otlp, "/ready", &[], 503).await;
    assert_status(
        "POST",
        port,
        "/quitquitquit",
        &[("user-agent", "curl/8.17.0")],
        200,
    )
    .await;
    assert!(fixture.envoy.wait_for_exit().await.success());
}

#[tokio::test]
async fn metrics_refuse_only_browsers() {
    let fixture = Fixture::start_with_defaults().await;
    let ports = fixture.envoy.ports;
    for (port, path) in [(ports.otlp, "/metrics"), (ports.admin, "/stats/prometheus")] {
        assert_browser_read_is_guarded(port, &format!("{path}?filter=wasmcustom")).await;
        let headers = [
            ("host", "traces.example.com"),
            ("user-agent", "Prometheus/3.9.0"),
            ("accept-encoding", "gzip"),
        ];
        let reply = add_headers(Call::new_get(&build_url(port, path)), &headers)
            .send_request()
            .await;
        assert!(
            reply.to_text().contains("wholetrace_spans_accepted"),
            "{path}: {reply:?}"
        );
        assert_status(
            "GET",
            port,
            "/ready",
            &[
                ("host", "traces.example.com"),
                ("user-agent", "kube-probe/1.37"),
            ],
            200,
        )
        .await;
    }
}

#[tokio::test]
async fn status_without_token_refuses_web_pages() {
    let fixture = Fixture::start_with_launch(configure_as_only_assembler).await;
    wait_for_healthy_members(std::iter::once(&fixture.envoy), 1).await;
    let port = fixture.envoy.ports.otlp;
    let trace_id = to_hex(&fixture.export_turn(1).await.trace_id);
    let trace_path = format!("/wholetrace/traces/{trace_id}");
    let find_path = format!("/wholetrace/find?q={trace_id}");
    for path in [
        "/wholetrace/status",
        &trace_path,
        &find_path,
        "/wholetrace/owner",
    ] {
        assert_read_is_guarded(port, path).await;
    }
    // A page can add the header that replicas send.
    let replica_headers: Headers = &[("host", "rebind.example"), ("wholetrace-forwarded", "1")];
    for name in [
        "flush?stopping",
        "backfill",
        "check",
        "forward",
        "turns",
        "ended",
        "adopt",
    ] {
        for headers in WEB_PAGE_REQUESTS.into_iter().chain([replica_headers]) {
            assert_status("POST", port, &format!("/wholetrace/{name}"), headers, 403).await;
        }
    }

    // A wrong path would put the page's text in the status, and fire an alert.
    assert_status("POST", port, "/text-of-a-page", &[("origin", "null")], 403).await;
    assert_status("GET", port, "/text-of-a-page", REBINDING_REQUESTS[0], 403).await;
    assert!(
        !fixture
            .envoy
            .get_status()
            .await
            .to_string()
            .contains("text-of-a-page")
    );
}

#[tokio::test]
async fn exports_without_token_refuse_web_pages() {
    let fixture = Fixture::start_with_defaults().await;
    let refused_turn = generate_turn(1);
    let export = build_runtime_export(&refused_turn.spans);
    for headers in WEB_PAGE_REQUESTS {
        // HTTP/2, because an early response over HTTP/1.1 races with the rest of the upload.
        let call = add_headers(
            fixture.envoy.build_export_call(WireFormat::Json, &export),
            headers,
        );
        let reply = call
            .send_request_with_client(&Client::new_http2())
            .await
            .unwrap();
        assert_eq!(reply.status, 403, "{headers:?}: {reply:?}");
        assert_status(
            "OPTIONS",
            fixture.envoy.ports.otlp,
            "/v1/traces",
            headers,
            403,
        )
        .await;
    }
    let reply = export_turn_over_grpc(&fixture.envoy, 1, &[("origin", "null")]).await;
    assert!(
        reply.get_header("grpc-message").contains("web pages"),
        "{reply:?}"
    );
    // A browser speaks only HTTP/1.1 without TLS.
    let http1_call =
        WireFormat::Protobuf.build_call(&build_url(fixture.envoy.ports.grpc, GRPC_PATH), &export);
    assert!(
        http1_call
            .send_request_with_client(&Client::new_http1())
            .await
            .is_err()
    );

    let node_fetch: Headers = &[
        ("user-agent", "node"),
        ("accept-language", "*"),
        ("sec-fetch-mode", "cors"),
    ];
    let call = add_headers(
        fixture.envoy.build_export_call(
            WireFormat::Json,
            &build_runtime_export(&generate_turn(2).spans),
        ),
        node_fetch,
    );
    assert_eq!(
        call.with_header("host", "traces.example.com")
            .send_request()
            .await
            .status,
        200
    );
    assert_eq!(
        export_turn_over_grpc(&fixture.envoy, 3, &[])
            .await
            .get_header("grpc-status"),
        "0"
    );
    fixture.envoy.flush_traces().await;
    let store = fixture.ingest.lock_store();
    assert_eq!(
        store.count_complete_turns(&[generate_turn(2), generate_turn(3)]),
        2
    );
    assert!(!store.traces.contains_key(&refused_turn.trace_id));
}

#[tokio::test]
async fn token_allows_any_host() {
    let fixture =
        Fixture::start_with_launch(|launch| launch.with_env("WHOLETRACE_TOKEN", "made-up-token"))
            .await;
    let port = fixture.envoy.ports.otlp;
    let authorization = ("authorization", "Bearer made-up-token");
    for headers in REBINDING_REQUESTS {
        assert_status("GET", port, "/wholetrace/status", headers, 401).await;
        assert_status(
            "GET",
            port,
            "/wholetrace/status",
            &[headers, &[authorization]].concat(),
            200,
        )
        .await;
        assert_status("GET", port, "/metrics", headers, 403).await;
    }
    assert_status(
        "POST",
        port,
        "/wholetrace/flush",
        &[authorization, ("host", "traces.example.com")],
        200,
    )
    .await;
    assert_status(
        "POST",
        port,
        "/wholetrace/flush",
        &[authorization, ("origin", "null")],
        403,
    )
    .await;
    // A browser's SDK, behind the user's own proxy that adds the token.
    let export = fixture.envoy.build_export_call(
        WireFormat::Json,
        &build_runtime_export(&generate_turn(1).spans),
    );
    assert_eq!(
        export
            .with_header("origin", "https://shop.example")
            .send_request()
            .await
            .status,
        200
    );
}
