//! An exporter with a mistyped URL, and an Envoy configuration that lacks a filter.

use harness::envoy::bootstrap::get_http_filters_mut;
use stand_ins::http::{Call, Client, build_url};
use stand_ins::otlp::{WireFormat, build_runtime_export};
use stand_ins::turn::Turn;

use crate::fixture::{Fixture, assert_one_request_each, generate_turn};

fn build_export_to_path(fixture: &Fixture, path: &str, turn: &Turn) -> Call {
    WireFormat::Json.build_call(
        &build_url(fixture.envoy.ports.otlp, path),
        &build_runtime_export(&turn.spans),
    )
}

#[tokio::test]
async fn common_export_path_mistakes_are_accepted() {
    let (fixture, turns) = (
        Fixture::start_with_defaults().await,
        [1, 2, 3].map(generate_turn),
    );
    for (path, turn) in ["/", "/v1/traces/v1/traces", "/api/public/otel/v1/traces"]
        .into_iter()
        .zip(&turns)
    {
        assert_eq!(
            build_export_to_path(&fixture, path, turn)
                .send_request()
                .await
                .status,
            200,
            "{path}"
        );
    }
    assert_one_request_each(&fixture.ingest, &turns).await;
}

#[tokio::test]
async fn unknown_path_is_refused_logged_and_counted() {
    let fixture = Fixture::start_with_defaults().await;
    let initial_wrong_paths = fixture.envoy.get_status().await["wrong_paths"].clone();
    for path in ["/ready", "/metrics"] {
        assert_eq!(
            fixture
                .envoy
                .build_call("GET", path)
                .send_request()
                .await
                .status,
            200,
            "{path}"
        );
    }
    for path in ["/v1/trace", "/otlp/v2/spans?tenant=1"] {
        // HTTP/2, because an early response over HTTP/1.1 races with the rest of the upload.
        let reply = build_export_to_path(&fixture, path, &generate_turn(1))
            .send_request_with_client(&Client::new_http2())
            .await
            .unwrap();
        assert!(
            reply.status == 404 && reply.to_text().contains("/v1/traces"),
            "{path}: {reply:?}"
        );
    }
    fixture.envoy.wait_for_log(&["wrong path"]).await;
    fixture
        .envoy
        .wait_for_metric("requests_wrong_path", 2)
        .await;
    assert_ne!(
        fixture.envoy.get_status().await["wrong_paths"],
        initial_wrong_paths
    );
}

#[tokio::test]
async fn missing_buffer_filter_is_logged() {
    let fixture = Fixture::start_with_launch(|launch| {
        launch.with_bootstrap_patch(|bootstrap| {
            get_http_filters_mut(bootstrap, "otlp")
                .retain(|filter| filter["name"] != "envoy.filters.http.buffer");
        })
    })
    .await;
    let reply = build_export_to_path(&fixture, "/v1/traces", &generate_turn(1))
        .send_request_with_client(&Client::new_http2())
        .await
        .unwrap();
    assert_eq!(
        reply.status, 404,
        "the router answers before the body has come"
    );
    fixture
        .envoy
        .wait_for_log(&["envoy.filters.http.buffer"])
        .await;
}
