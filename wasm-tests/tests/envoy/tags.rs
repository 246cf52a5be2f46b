//! What the proxy adds to a trace, and whose context it trusts.

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD as BASE64;
use harness::envoy::bootstrap::{
    find_item_by_name, get_connection_manager_mut, get_http_filters_mut, get_listeners_mut,
};
use ring::hmac;
use serde_json::{Value, json};
use stand_ins::otlp::to_hex;
use stand_ins::turn::TurnGenerator;
use stand_ins::wait::wait_until;

use crate::fixture::{Fixture, sleep_past_settle};
use crate::shaping::{assert_turn_is_shaped, extend_span_duration};

const JWT_SECRET: &[u8] = b"a secret that only these tests know";

fn sign_jwt(claims: &Value) -> String {
    let signing_input = format!(
        "{}.{}",
        BASE64.encode(r#"{"alg":"HS256","typ":"JWT"}"#),
        BASE64.encode(claims.to_string())
    );
    let signature = hmac::sign(
        &hmac::Key::new(hmac::HMAC_SHA256, JWT_SECRET),
        signing_input.as_bytes(),
    );
    format!("{signing_input}.{}", BASE64.encode(signature))
}

fn build_jwt_authn_filter() -> Value {
    let keys = json!({"keys": [{"kty": "oct", "alg": "HS256", "k": BASE64.encode(JWT_SECRET)}]});
    json!({"name": "envoy.filters.http.jwt_authn", "typed_config": {
        "@type": "type.googleapis.com/envoy.extensions.filters.http.jwt_authn.v3.JwtAuthentication",
        "providers": {"app": {
            "local_jwks": {"inline_string": keys.to_string()},
            // `authorization` has the Runtime's key.
            "from_headers": [{"name": "x-jwt"}],
            "payload_in_metadata": "jwt",
        }},
        "rules": [{"match": {"prefix": "/"}, "requires": {"provider_name": "app"}}],
    }})
}

#[tokio::test]
async fn tags_resolve_from_header_constant_and_claim() {
    let tags = json!({
        "glassray.customer": {"property": ["metadata", "filter_metadata", "envoy.filters.http.jwt_authn", "jwt", "org"]},
        "glassray.flow": {"value": "returns"},
        "user.id": {"header": "X-User"},
        "absent": {"header": "x-absent"},
    });
    let fixture = Fixture::start_with_launch(|launch| {
        launch
            .with_config(json!({"propagate": {"tags": tags}}))
            .with_bootstrap_patch(|bootstrap| {
                get_http_filters_mut(bootstrap, "public").insert(0, build_jwt_authn_filter())
            })
    })
    .await
    .with_runtime_export();
    let caller = extend_span_duration(TurnGenerator::new(1).generate_span("POST /checkout"));
    for (session, caller, user) in [
        ("alone", None, &b"u-17"[..]),
        ("called", Some(&caller), b"u-\xff"),
    ] {
        let message = fixture
            .build_message(session, caller)
            .with_header("x-jwt", sign_jwt(&json!({"org": "acme"})));
        let turn = fixture
            .send_message(session, message.with_header("x-user", user))
            .await;
        if let Some(caller) = caller {
            fixture.export_caller_span(caller).await;
        }
        let trace = fixture.wait_for_complete_trace(&turn).await;
        assert_turn_is_shaped(&trace, caller.unwrap_or(turn.root()), &turn);
        let tag_values = ["glassray.customer", "glassray.flow", "user.id", "absent"]
            .map(|key| trace.get_tag(key));
        assert_eq!(
            tag_values,
            [
                json!("acme"),
                json!("returns"),
                json!(String::from_utf8_lossy(user)),
                Value::Null
            ]
        );
    }
}

/// Envoy's own tracer, exporting to `cluster`.
fn build_tracing_config(cluster: &str) -> Value {
    json!({"provider": {"name": "envoy.tracers.opentelemetry", "typed_config": {
        "@type": "type.googleapis.com/envoy.config.trace.v3.OpenTelemetryConfig",
        "service_name": "envoy",
        "http_service": {"http_uri": {"uri": "http://localhost/v1/traces", "cluster": cluster, "timeout": "5s"}},
    }}})
}

#[tokio::test]
async fn tags_and_turn_survive_envoy_tracer() {
    // The `otlp` cluster brings the tracer's spans to the filter; the Runtime refuses them.
    for cluster in ["runtime", "otlp"] {
        let fixture = Fixture::start_with_launch(|launch| {
            let launch = launch.with_config(
                json!({"propagate": {"tags": {"glassray.customer": {"value": "acme"}}}}),
            );
            launch.with_bootstrap_patch(move |bootstrap| {
                get_connection_manager_mut(bootstrap, "public")["tracing"] =
                    build_tracing_config(cluster)
            })
        })
        .await;
        let caller = extend_span_duration(TurnGenerator::new(1).generate_span("POST /checkout"));
        let (standalone_turn, called_turn) = (
            fixture.start_turn("alone", None).await,
            fixture.start_turn("called", Some(&caller)).await,
        );
        fixture.export_caller_span(&caller).await;
        if cluster == "otlp" {
            wait_until("the tracer's spans", async || {
                fixture.envoy.get_metric("spans_accepted").await == 3
            })
            .await;
        }
        sleep_past_settle().await;
        assert_eq!(
            fixture.ingest.lock_store().attempts.len(),
            0,
            "a trace was sent before its turn"
        );
        for (turn, root) in [
            (&standalone_turn, standalone_turn.root()),
            (&called_turn, &caller),
        ] {
            fixture.envoy.export_spans(&turn.spans).await;
            let trace = fixture.wait_for_complete_trace(turn).await;
            assert_turn_is_shaped(&trace, root, turn);
            assert_eq!(trace.get_tag("glassray.customer"), "acme");
            assert_eq!(
                trace.find_span(&turn.root().parent_span_id).is_some(),
                cluster == "otlp",
                "the tracer's span is the turn's parent"
            );
        }
    }
}

/// Returns which requests without a caller got `traceresponse`. Asserts that it names the trace
/// that the Runtime received.
async fn probe_traceresponse(tracing: Option<Value>, is_declared: bool) -> Vec<bool> {
    let fixture = Fixture::start_with_launch(|mut launch| {
        launch.worker_count = 1;
        launch.with_bootstrap_patch(move |bootstrap| {
            tracing.iter().for_each(|tracing| {
                get_connection_manager_mut(bootstrap, "public")["tracing"] = tracing.clone()
            });
            if !is_declared {
                find_item_by_name(get_listeners_mut(bootstrap), "public")["metadata"] = json!({});
            }
        })
    })
    .await;
    let mut header_presence = Vec::new();
    for count in 1..=3 {
        let session = format!("s{count}");
        let reply = fixture.build_message(&session, None).send_request().await;
        let header = reply.get_header("traceresponse");
        assert!(
            header.is_empty()
                || header.contains(&to_hex(&fixture.runtime.list_turns(&session)[0].trace_id)),
            "traceresponse names the wrong trace"
        );
        header_presence.push(!header.is_empty());
        fixture.envoy.wait_for_metric("edge_spans", count).await;
    }
    header_presence
}

#[tokio::test]
async fn traceresponse_is_correct_or_absent() {
    let mut unsampled_config = build_tracing_config("runtime");
    unsampled_config["random_sampling"] = json!({"value": 0});
    assert_eq!(
        probe_traceresponse(Some(build_tracing_config("runtime")), true).await,
        [false; 3]
    );
    assert_eq!(
        probe_traceresponse(Some(unsampled_config), false).await,
        [false; 3]
    );
    assert_eq!(probe_traceresponse(None, false).await, [false, true, true]);
    assert_eq!(probe_traceresponse(None, true).await, [true; 3]);
}

#[tokio::test]
async fn untrusted_caller_is_only_linked() {
    let fixture = Fixture::start_with_config(json!({"propagate": {"trust_caller": false}}))
        .await
        .with_runtime_export();
    let caller = extend_span_duration(TurnGenerator::new(1).generate_span("POST /checkout"));
    let turn = fixture
        .send_message(
            "s",
            fixture
                .build_message("s", Some(&caller))
                .with_header("tracestate", "vendor=1"),
        )
        .await;
    assert_ne!(to_hex(&turn.trace_id), to_hex(&caller.trace_id));
    assert!(
        !fixture.runtime.list_requests()[0]
            .headers()
            .contains_key("tracestate")
    );
    let trace = fixture.wait_for_complete_trace(&turn).await;
    assert_turn_is_shaped(&trace, turn.root(), &turn);
    assert!(
        trace.list_edge_spans()[0]
            .links
            .iter()
            .any(|link| link.trace_id == caller.trace_id && link.span_id == caller.span_id)
    );
}
