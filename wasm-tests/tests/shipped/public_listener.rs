//! The proxy in front of the Runtime.

use harness::envoy::{Envoy, LaunchConfig};
use stand_ins::http::{Call, build_url, find_free_port, get_header};
use stand_ins::runtime::{self, Runtime};
use stand_ins::wait::wait_until;

async fn start_proxy(cors_origins: &str) -> (Runtime, Envoy) {
    let runtime = Runtime::start_server(find_free_port()).await;
    let launch = LaunchConfig::new("sidecar")
        .with_upstreams(runtime.port, find_free_port())
        .with_env("WHOLETRACE_CORS_ORIGINS", cors_origins);
    (runtime, Envoy::start_process(&launch).await)
}

#[tokio::test]
async fn only_public_paths_reach_runtime() {
    let (runtime, envoy) = start_proxy("").await;
    let public_paths = [
        "/health",
        "/ready",
        "/openapi.json",
        "/openapi/v1.json",
        "/.well-known/oauth-protected-resource",
        "/.well-known/oauth-protected-resource/v1/mcp",
        "/v1/sessions/a%2Fb/items?after=1",
    ];
    let private_paths = [
        "/",
        "/metrics",
        "/health/x",
        "/v1",
        "/v1/../private",
        "/v1/%2e%2e/private",
        "/wholetrace/status",
    ];
    let similar_paths = [
        "/openapi.jsonx",
        "/openapi/../private",
        "/.well-known/oauth-protected-resourcex",
    ];
    for path in private_paths.into_iter().chain(similar_paths) {
        assert_eq!(
            Call::new_get(&build_url(envoy.ports.public_port, path))
                .send_request()
                .await
                .status,
            404,
            "{path}"
        );
    }
    for path in public_paths {
        Call::new_get(&build_url(envoy.ports.public_port, path))
            .with_header("host", "agents.example.com")
            .send_request()
            .await;
    }
    let requests = runtime.list_requests();
    let received_requests: Vec<_> = requests
        .iter()
        .map(|request| {
            (
                request.uri().to_string(),
                get_header(request.headers(), "host"),
            )
        })
        .collect();
    assert_eq!(
        received_requests,
        public_paths.map(|path| (path.to_owned(), runtime::HOST))
    );
}

#[tokio::test]
async fn access_log_omits_paths_and_keys() {
    let (_runtime, envoy) = start_proxy("").await;
    let paths = [
        "/v1/file-links/s3cret",
        "/v1/artifact-links/s3cret",
        "/v1/webhooks/s3cret",
        "/v1/sessions?key=s3cret",
    ];
    for path in paths {
        Call::new_get(&build_url(envoy.ports.public_port, path))
            .with_bearer_token("s3cret")
            .send_request()
            .await;
    }
    wait_until("the access log", async || {
        envoy.read_log().matches(" GET api ").count() == paths.len()
    })
    .await;
    assert!(!envoy.read_log().contains("s3cret"));
}

#[tokio::test]
async fn cors_allows_only_listed_origins() {
    const APP: &str = "https://app.example.com";
    for (origins, origin, expected_origin) in [
        (APP, APP, APP),
        (APP, "https://other.example.com", ""),
        ("", APP, ""),
    ] {
        let (_runtime, envoy) = start_proxy(origins).await;
        let preflight = runtime::build_call(
            "OPTIONS",
            envoy.ports.public_port,
            "/v1/sessions/s/commands",
        )
        .with_header("access-control-request-method", "POST")
        .with_header(
            "access-control-request-headers",
            "authorization, traceparent",
        );
        for call in [
            preflight,
            runtime::build_message_call(envoy.ports.public_port, "s"),
        ] {
            assert_eq!(
                call.with_header("origin", origin)
                    .send_request()
                    .await
                    .get_header("access-control-allow-origin"),
                expected_origin
            );
        }
    }
}
