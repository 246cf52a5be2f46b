//! Edge cases of redaction: which values are replaced and which are kept.

use opentelemetry_proto::tonic::common::v1::{AnyValue, ArrayValue, KeyValueList};
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use prost::Message;
use serde_json::{Value as Json, json};
use wholetrace::config::Settings;
use wholetrace::metrics::{Counter, MetricBuffer};
use wholetrace::otlp::batch::{Batch, BatchSource};
use wholetrace::redaction::{MARKER, redact_batch};

use crate::samples::{generate_credential_free_texts, generate_leaks};
use crate::spans::*;

const OWN_KEY: &str = "the/ingest=key";

pub fn build_redaction_settings(redact_section: Json) -> Settings {
    let config = json!({
        "ingest": {"cluster": "g", "url": "http://g", "api_key_env": "KEY"},
        "redact": redact_section,
    });
    Settings::from_bytes(config.to_string().as_bytes(), |_| Some(OWN_KEY.into())).unwrap()
}

fn decode_single_span(batch: &Batch) -> Span {
    Span::decode(batch.as_view().iter_spans().next().unwrap().3).unwrap()
}

fn redact_span(span: Span, settings: &Settings) -> Span {
    decode_single_span(&redact_batch(
        build_batch(&[span]),
        settings,
        &mut MetricBuffer::default(),
    ))
}

pub fn redact_value(key: &str, value: Value, settings: &Settings) -> Value {
    redact_span(build_span(1, 1, 0).with_attribute(key, value), settings)
        .get_attribute(key)
        .unwrap()
        .clone()
}

pub fn redact_text(input: &str, settings: &Settings) -> String {
    let Value::StringValue(output) = redact_value("note", build_string_value(input), settings)
    else {
        panic!("expected a string value")
    };
    output
}

pub fn to_otlp_value(json: &Json) -> Value {
    match json {
        Json::Array(items) => Value::ArrayValue(ArrayValue {
            values: items
                .iter()
                .map(|item| AnyValue {
                    value: Some(to_otlp_value(item)),
                })
                .collect(),
        }),
        Json::Object(members) => Value::KvlistValue(KeyValueList {
            values: members
                .iter()
                .map(|(key, value)| build_attribute(key, to_otlp_value(value)))
                .collect(),
        }),
        Json::String(string) => build_string_value(string),
        Json::Number(number) => Value::IntValue(number.as_i64().unwrap()),
        scalar => Value::BoolValue(*scalar == true),
    }
}

/// Yields `text`, then `text` nested in a JSON string at increasing depths.
pub fn iter_json_nestings(text: &str) -> impl Iterator<Item = String> {
    std::iter::successors(Some(text.to_owned()), |inner| {
        Some(json!({"out": [inner, 1]}).to_string())
    })
    .take(4)
}

#[test]
fn credentials_are_redacted_at_any_nesting() {
    let (settings, mut failed_outputs) = (build_redaction_settings(json!({})), Vec::new());
    for leak in generate_leaks(&mut fastrand::Rng::with_seed(1)) {
        let unnested_output = redact_text(&leak.text, &settings);
        for (input, expected) in
            iter_json_nestings(&leak.text).zip(iter_json_nestings(&unnested_output))
        {
            let output = redact_text(&input, &settings);
            if output.contains(&leak.secret) || !output.contains(MARKER) || output != expected {
                failed_outputs.push(output);
            }
        }
        let is_json = |text: &str| serde_json::from_str::<Json>(text).is_ok();
        assert_eq!(
            is_json(&unnested_output),
            is_json(&leak.text),
            "{unnested_output}"
        );
    }
    assert_eq!(failed_outputs, [""; 0]);
}

#[test]
fn only_credential_is_replaced() {
    let settings = build_redaction_settings(json!({}));
    for (input, expected) in [
        (
            "GET /a?token=abc123&page=2 HTTP/1.1",
            "GET /a?token=§&page=2 HTTP/1.1",
        ),
        (
            "POSTGRES_PASSWORD=postgres\nTERM=xterm",
            "POSTGRES_PASSWORD=§\nTERM=xterm",
        ),
        (
            "DB_PASSWORD=correct.horse -H 'X-Api-Key: letters'",
            "DB_PASSWORD=§ -H 'X-Api-Key: §'",
        ),
        ("password: swordfish\nuser: bob", "password: §\nuser: bob"),
        ("db://u:p@ss@host/x", "db://u:§@host/x"),
        ("-H \"Cookie: a=1; b=2\" -v", "-H \"Cookie: §\" -v"),
        (
            "Authorization: Bearer abc123, then",
            "Authorization: Bearer §, then",
        ),
        ("as Basic dXNlcjpzZXNhbWU= here", "as Basic § here"),
        (
            "{ \"passcode\" : 1234,\n \"n\": 1.50 }",
            "{ \"passcode\" : \"§\",\n \"n\": 1.50 }",
        ),
        (
            r#"{"secret":{"a":["}"]},"b":"\u00e9"}"#,
            r#"{"secret":"§","b":"\u00e9"}"#,
        ),
        ("it is the/ingest=key.", "it is §."),
        (r#"["the\/ingest\u003dkey"]"#, r#"["§"]"#),
    ] {
        assert_eq!(redact_text(input, &settings), expected.replace('§', MARKER));
    }
}

#[test]
fn truncated_json_leaks_no_secret() {
    let settings = build_redaction_settings(json!({}));
    let full_text =
        iter_json_nestings(r#"{"a":"é\n","password":"ZZ\"ZZ\ud83d\udce6ZZ","b":[true,-1.5]}"#)
            .nth(2)
            .unwrap();
    for prefix_length in
        (0..=full_text.len()).filter(|prefix_length| full_text.is_char_boundary(*prefix_length))
    {
        let output = redact_text(&full_text[..prefix_length], &settings);
        assert!(!output.contains('Z'), "{output}");
    }
}

#[test]
fn credential_keys_match_any_spelling() {
    let settings = build_redaction_settings(json!({}));
    let keys = "password Passwd db.password user_pwd apiKey APIKEY X-API-Key api.key accessToken \
                id_token jwt client_secret SecretString secret_key_base \
                http.request.header.authorization Set-Cookie privateKey AWS_SECRET_ACCESS_KEY \
                password2 user[password] passwordConfirmation Ocp-Apim-Subscription-Key \
                API_KEY_STAGING db.password.primary ssn customerSSN credit_card creditCardNumber";
    for key in keys.split(' ').chain(["API Key"]) {
        assert_eq!(
            redact_value(key, build_string_value("x"), &settings),
            build_string_value(MARKER),
            "{key}"
        );
        let wrap_in_json = |value: Json| json!({"a": [{key: value}]});
        let (input, expected) = (wrap_in_json(json!(["x"])), wrap_in_json(json!(MARKER)));
        assert_eq!(
            redact_value("args", to_otlp_value(&input), &settings),
            to_otlp_value(&expected)
        );
        assert_eq!(
            redact_text(&input.to_string(), &settings),
            expected.to_string()
        );
    }
    let build_named_pairs = |value| {
        to_otlp_value(
            &json!([{"name": "DB_PASSWORD", "value": value}, "--api-key", value, "--dry", "x"]),
        )
    };
    assert_eq!(
        redact_value("args", build_named_pairs("x"), &settings),
        build_named_pairs(MARKER)
    );
}

#[test]
fn non_secret_data_is_not_copied() {
    let settings = build_redaction_settings(json!({"personal": ["email", "card"]}));
    let texts = generate_credential_free_texts(0, &mut fastrand::Rng::with_seed(2));
    let changed_outputs = texts
        .iter()
        .flat_map(|text| iter_json_nestings(text))
        .filter_map(|input| Some(redact_text(&input, &settings)).filter(|output| *output != input));
    assert_eq!(changed_outputs.collect::<Vec<_>>(), [""; 0]);

    let maps = texts
        .iter()
        .filter(|text| !text.contains('.'))
        .filter_map(|text| serde_json::from_str(text).ok());
    let values = maps.map(|map| to_otlp_value(&map)).chain(
        texts
            .iter()
            .map(|sample_text| build_string_value(sample_text)),
    );
    let original_batch = build_batch(
        &values
            .map(|value| build_chat_span(1, 2, 1).with_attribute("note", value))
            .collect::<Vec<_>>(),
    );
    let (address, mut metric_buffer) =
        (original_batch.as_view().0.as_ptr(), MetricBuffer::default());
    assert_eq!(
        redact_batch(original_batch, &settings, &mut metric_buffer)
            .as_view()
            .0
            .as_ptr(),
        address
    );
    assert_eq!(metric_buffer.get(Counter::ValuesRedacted), 0);
}

#[test]
fn personal_data_and_patterns_are_opt_in() {
    let card = ["4242"; 4];
    let (unspaced_number, spaced_number) = (card.concat(), card.join(" "));
    let opt_in_settings = build_redaction_settings(
        json!({"secrets": false, "personal": ["email", "card"], "patterns": ["ORD-\\d+", "^é+$"]}),
    );
    for (input, expected) in [
        ("to <zoë.o'hara+x@mail.example.org>.".into(), "to <§>."),
        (
            format!("in 2024 {spaced_number}, {}", card.join("-")),
            "in 2024 §, §",
        ),
        (
            format!(r#"{{"n":{unspaced_number},"ORD-1":"\u00e9\u00e9"}}"#),
            r#"{"n":"§","§":"§"}"#,
        ),
        (format!("ORD-{} ok", "7".repeat(5000)), "§ ok"),
    ] {
        assert_eq!(
            redact_text(&input, &opt_in_settings),
            expected.replace('§', MARKER)
        );
        assert_eq!(
            redact_text(&input, &build_redaction_settings(json!({}))),
            input
        );
    }
    let non_matching_text = format!(
        "4242424242424241 0.{unspaced_number} a{unspaced_number} react@18.2.0 logo@2x.png \
         password=abc123"
    );
    assert_eq!(
        redact_text(&non_matching_text, &opt_in_settings),
        non_matching_text
    );
    assert_eq!(
        redact_value(
            "n",
            Value::IntValue(unspaced_number.parse().unwrap()),
            &opt_in_settings
        ),
        build_string_value(MARKER)
    );
}

#[test]
fn catch_all_pattern_keeps_assembly_keys() {
    let (original_batch, settings) = (
        build_chat_span(1, 2, 1),
        build_redaction_settings(json!({"patterns": ["."]})),
    );
    let redacted_batch = redact_batch(
        build_batch(std::slice::from_ref(&original_batch)),
        &settings,
        &mut MetricBuffer::default(),
    );
    assert_eq!(
        decode_single_span(&redacted_batch).attributes,
        original_batch.attributes
    );
    assert!(
        redacted_batch
            .as_view()
            .iter_keys()
            .eq(build_batch(&[original_batch]).as_view().iter_keys())
    );
    assert_eq!(redact_text(&"a".repeat(1000), &settings), MARKER);
}

#[test]
fn redacted_batch_keeps_routing_and_counts() {
    let mut original_batch = build_batch(&[
        build_chat_span(1, 2, 1),
        build_chat_span(1, 3, 1)
            .with_attribute("note", build_string_value("password=abc123 token=def456")),
    ]);
    let (source, mut metric_buffer) = (
        BatchSource {
            is_forwarded: true,
            export_gap_end: None,
        },
        MetricBuffer::default(),
    );
    original_batch.push_routing(source, &[7; 32]);
    let redacted_batch = redact_batch(
        original_batch,
        &build_redaction_settings(json!({})),
        &mut metric_buffer,
    );
    let (retained_source, routes) = redacted_batch.as_view().read_routing();
    assert_eq!(
        (
            retained_source,
            routes.count(),
            redacted_batch.counts().span_count,
            metric_buffer.get(Counter::ValuesRedacted)
        ),
        (source, 1, 2, 1)
    );
}

/// At this size a quadratic scan would take hours.
#[test]
fn repetitive_text_has_linear_cost() {
    let settings = build_redaction_settings(
        json!({"personal": ["email", "card"], "patterns": [".*[^A-Z]~|Q"]}),
    );
    let units = "token=a(|token=\"|pwd=abcd&|sk-|eyJaaaaaaaaa-|://a:b/|--token|</\
                 token>|-----BEGIN |[|QAAAAAAA|a@|4242-|\\";
    let other_units = [
        "pwd:pwd|a1b2c3|",
        "a,pwd\n",
        "(a,pwd)values(",
        "pwd: |\n",
        "<pwd>",
        "KEY_",
        "\x1b[0m",
        "/ABSKq7Xw",
    ];
    for unit in units.split('|').chain(other_units) {
        let input = unit.repeat((1 << 20) / unit.len());
        assert!(
            redact_text(&input, &settings).len() <= 2 * input.len() + 64,
            "{unit}"
        );
    }
}

fn any_text() -> impl Strategy<Value = String> {
    let mut rng = fastrand::Rng::with_seed(3);
    let mut samples: Vec<_> = generate_leaks(&mut rng)
        .into_iter()
        .map(|leak| leak.text)
        .collect();
    samples.extend(generate_credential_free_texts(0, &mut rng));
    let fragment = prop_oneof![
        (prop::sample::select(samples), 1..200_usize).prop_map(|(text, prefix_length)| text
            [..text.floor_char_boundary(prefix_length)]
            .into()),
        r#"[ "'\\{}\[\]:=,&@aé📦1\n]{0,4}|\x1b\[[0-3]m|password|token|a@b\.cd|\[REDACTED\]"#,
    ];
    prop::collection::vec(fragment, 0..5).prop_map(|fragments| fragments.concat())
}

fn any_json() -> impl Strategy<Value = Json> {
    let leaf =
        prop_oneof![3 => any_text().prop_map(Json::from), 1 => any::<i64>().prop_map(Json::from)];
    leaf.prop_recursive(4, 24, 4, |inner| {
        prop_oneof![
            prop::collection::vec(inner.clone(), 0..4).prop_map(Json::from),
            prop::collection::vec((any_text(), inner.clone()), 0..4).prop_map(Json::from_iter),
            inner.prop_map(|json| json.to_string().into()),
        ]
    })
}

#[test]
fn redaction_is_valid_and_idempotent() {
    let all_rules = json!({
        "personal": ["email", "card"],
        "patterns": ["\\ba", "\\d{5}", "[A-Z]+\\W", "\",\""],
    });
    let settings = [
        json!({}),
        all_rules,
        json!({"content": "hide", "allow_attributes": ["note"]}),
    ]
    .map(build_redaction_settings);
    let config = Config {
        rng_seed: RngSeed::Fixed(4),
        cases: 1000,
        failure_persistence: None,
        ..Config::default()
    };
    proptest!(config, |(name in any_text(), json in any_json(), settings_index in 0..3_usize)| {
        let json_text = json!([json]).to_string();
        let span = Span {
            name,
            ..build_chat_span(1, 2, 1)
        }
        .with_attribute("input.value", to_otlp_value(&json))
        .with_attribute("note", build_string_value(&json_text));
        let redacted_batch = redact_batch(
            build_batch(std::slice::from_ref(&span)),
            &settings[settings_index],
            &mut MetricBuffer::default(),
        );
        let (redacted_span, bytes) = (
            decode_single_span(&redacted_batch),
            redacted_batch.as_view().0.to_vec(),
        );
        prop_assert!(
            build_batch(std::slice::from_ref(&redacted_span)).as_view().iter_keys().eq(
                build_batch(&[span]).as_view().iter_keys()
            )
        );
        let Some(Value::StringValue(note)) = redacted_span.get_attribute("note") else {
            panic!("expected a string value")
        };
        prop_assert!(serde_json::from_str::<Json>(note).is_ok(), "{note}");
        prop_assert!(
            redact_batch(
                redacted_batch,
                &settings[settings_index],
                &mut MetricBuffer::default(),
            ).into_bytes() == bytes
        );
    });
}
