//! The forms of credential that are replaced, and the ordinary values that are not.

use base64::Engine;
use base64::engine::general_purpose::{STANDARD, URL_SAFE_NO_PAD};
use serde_json::{Value, json};
use stand_ins::otlp::{Span, build_attributes};
use stand_ins::turn::TurnGenerator;

use crate::fixture::Fixture;

const MARKER: &str = "[REDACTED]";

fn generate_secret(length: usize) -> String {
    let mut rng = fastrand::Rng::with_seed(1);
    std::iter::repeat_with(|| rng.alphanumeric())
        .take(length)
        .collect()
}

/// Returns `value` as an attribute's own value, as a member of a map, and in JSON text.
fn build_attribute_variants(value: &Value) -> Value {
    json!({"plain": value, "nested": {"stdout": value}, "json": json!({"stdout": value}).to_string()})
}

/// Exports a span with the first attributes of each case, and requires the ingest to get the
/// second.
async fn assert_delivered_values(cases: &[(Value, Value)]) {
    let fixture = Fixture::start_with_defaults().await;
    let mut generator = TurnGenerator::new(1);
    let root = generator.generate_span("root");
    let mut spans = vec![root.clone()];
    for (input, _) in cases {
        spans.push(Span {
            attributes: build_attributes(input.clone()),
            ..generator.generate_child_span(&root, "case")
        });
    }
    fixture.envoy.export_spans(&spans).await;
    let trace = fixture.wait_for_spans(&root.trace_id, &spans).await;
    let mut failed_inputs = Vec::new();
    for ((input, expected), span) in cases.iter().zip(&spans[1..]) {
        if trace.find_span(&span.span_id).unwrap().attributes != build_attributes(expected.clone())
        {
            failed_inputs.push(input.to_string());
        }
    }
    assert!(
        failed_inputs.is_empty(),
        "not delivered as expected:\n{}",
        failed_inputs.join("\n")
    );
}

/// Returns a case in which `secret` stands for each `§` of `template`, and must be replaced.
fn build_case(template: &Value, secret: &str) -> (Value, Value) {
    let expand_template = |text: &str| {
        build_attribute_variants(
            &serde_json::from_str(&template.to_string().replace('§', text)).unwrap(),
        )
    };
    (expand_template(secret), expand_template(MARKER))
}

/// Returns a token in the Runtime's format: an ES384 JWT.
fn build_file_link_token() -> String {
    let header = json!({"alg": "ES384", "typ": "nylorun-artifact+jwt", "kid": "key-1"});
    let claims =
        json!({"aud": "nylorun-artifact", "sub": "artifact-1", "ver": 1, "exp": 1_800_000_000});
    [header.to_string(), claims.to_string(), generate_secret(96)]
        .map(|part| URL_SAFE_NO_PAD.encode(part))
        .join(".")
}

#[tokio::test]
async fn file_link_tokens_are_redacted() {
    let token = build_file_link_token();
    let mut cases = Vec::new();
    for path in ["/v1/file-links/", "/v1/artifact-links/", "/v1/webhooks/"] {
        // A JWT, a JWT that was truncated in its header, and an opaque token.
        for secret in [&token, &token[..60], &generate_secret(32)] {
            cases.push(build_case(&json!(format!("{path}§")), secret));
            cases.push(build_case(
                &json!(format!(
                    "[report](https://runtime.example{path}§?download=1)"
                )),
                secret,
            ));
        }
    }
    cases.push(build_case(
        &json!("/login?next=%2Fv1%2Ffile-links%2F§"),
        &token,
    ));
    cases.push(build_case(&json!("GET /v1/file-links/:token"), ""));
    assert_delivered_values(&cases).await;
}

#[tokio::test]
async fn credentials_are_redacted_in_any_markup() {
    let secret = generate_secret(44);
    let templates = [
        json!([["x-api-key", "§"]]),
        json!(r#"[["x-api-key", "§"]]"#),
        json!("**Password:** §"),
        json!("API_KEY_STAGING=§"),
        json!("db:\n  password: |\n    §\n  user: app"),
        json!("FROM alpine\nENV DB_PASSWORD §\n"),
        json!("CREATE USER app WITH PASSWORD '§';"),
    ];
    let mut cases: Vec<_> = templates
        .iter()
        .map(|template| build_case(template, &secret))
        .collect();
    cases.push(build_case(
        &json!("\u{1b}[32m§\u{1b}[0m"),
        &format!("ghp_{}", generate_secret(36)),
    ));
    cases.push(build_case(
        &json!("using §"),
        &format!("pylf_v1_us_{secret}"),
    ));
    let card_number = "4242".repeat(4);
    for (key, value) in [
        ("API_KEY_STAGING", &*secret),
        ("ssn", "123-45-6789"),
        ("credit_card", &card_number),
    ] {
        cases.push((json!({key: value}), json!({key: MARKER})));
        cases.push(build_case(&json!({key: "§"}), value));
    }
    assert_delivered_values(&cases).await;
}

#[tokio::test]
async fn non_secret_values_are_unchanged() {
    let image_base64 = STANDARD.encode(generate_secret(300));
    let values = [
        json!({"token": "Yes", "logprob": -0.02}),
        json!({"token": "USDC"}),
        json!({"prior_authorization": "approved"}),
        json!({"cookies": 12}),
        json!("https://example.com/sk-2024-annual-report-12345"),
        json!(format!(
            "data:image/png;base64,{image_base64}/AIza{}+{image_base64}",
            generate_secret(35)
        )),
    ];
    let cases: Vec<_> = values.iter().map(|value| build_case(value, "")).collect();
    assert_delivered_values(&cases).await;
}
