#![no_main]

use std::sync::LazyLock;

use wholetrace::config::Settings;
use wholetrace::metrics::MetricBuffer;
use wholetrace::otlp::batch::Batch;
use wholetrace::otlp::span::find_text_attribute;
use wholetrace::otlp::{self, Encoding};
use wholetrace::redaction::redact_batch;

static SETTINGS: LazyLock<[Settings; 3]> = LazyLock::new(|| {
    let patterns = r#"{"personal": ["email", "card"], "patterns": ["\\bid\\W+\\d+"]}"#;
    [
        "{}",
        patterns,
        r#"{"content": "hide", "allow_attributes": ["note"]}"#,
    ]
    .map(|redact| {
        let ingest = r#"{"cluster": "g", "url": "http://g", "api_key_env": "KEY"}"#;
        let config = format!(r#"{{"ingest": {ingest}, "redact": {redact}}}"#);
        Settings::from_bytes(config.as_bytes(), |_| Some("own-key-1".into()))
            .expect("the config is valid")
    })
});

fn create_note_batch(note: &str) -> Batch {
    let attributes = serde_json::json!([{"key": "note", "value": {"stringValue": note}}]);
    let span = serde_json::json!({"traceId": "1".repeat(32), "spanId": "1".repeat(16), "attributes": attributes});
    let request = serde_json::json!({"resourceSpans": [{"scopeSpans": [{"spans": [span]}]}]});
    otlp::decode_export(Encoding::Json, request.to_string().as_bytes(), usize::MAX)
        .expect("the request is valid")
        .batch
}

fn redact_twice(batch: Batch, settings: &Settings) -> Batch {
    let first_pass = redact_batch(batch, settings, &mut MetricBuffer::default());
    let before = first_pass.as_view().0.to_vec();
    let second_pass = redact_batch(first_pass, settings, &mut MetricBuffer::default());
    assert!(
        second_pass.as_view().0 == before,
        "a second pass changed it"
    );
    second_pass
}

// The input is used as an attribute's text, and as a protobuf export.
libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let note = String::from_utf8_lossy(input);
    let is_json = |text: &str| serde_json::from_str::<&serde_json::value::RawValue>(text).is_ok();
    for settings in SETTINGS.iter() {
        let batch = redact_twice(create_note_batch(&note), settings);
        let (.., span) = batch.as_view().iter_spans().next().expect("the span stays");
        let after = str::from_utf8(find_text_attribute(span, "note").expect("it stays text"))
            .expect("it stays UTF-8");
        assert!(after.len() <= 2 * note.len() + 128);
        assert!(
            !note.starts_with(['{', '[', '"']) || !is_json(&note) || is_json(after),
            "{after}"
        );

        if let Ok(decoded) = otlp::decode_export(Encoding::Protobuf, input, usize::MAX) {
            wholetrace_fuzz::shape_and_encode(&redact_twice(decoded.batch, settings));
        }
    }
});
