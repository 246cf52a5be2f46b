//! Passes each accepted input through shaping and both encoders, which assume valid input.

use std::sync::LazyLock;

use wholetrace::config::Settings;
use wholetrace::glassray::{Document, Member};
use wholetrace::ids::Id;
use wholetrace::otlp::batch::Batch;
use wholetrace::otlp::span::Role;
use wholetrace::otlp::{self, Encoding, json_out};

static SETTINGS: LazyLock<[Settings; 2]> = LazyLock::new(|| {
    ["{}", r#"{"hide_content_for": {"user.id": ["7"]}}"#].map(|redact| {
        let config = format!(r#"{{"assemblers": {{"cluster": "a"}}, "redact": {redact}}}"#);
        Settings::from_bytes(config.as_bytes(), |_| None).expect("the config is valid")
    })
});

pub fn decode_and_encode(encoding: Encoding, body: &[u8]) {
    if let Ok(decoded) = otlp::decode_export(encoding, body, usize::MAX) {
        shape_and_encode(&decoded.batch);
    }
}

pub fn shape_and_encode(batch: &Batch) {
    let spans = batch.as_view().iter_spans();
    let members: Vec<_> = spans
        .map(|(resource, scope, key, bytes)| Member {
            id: key.id,
            role: key.role,
            bytes,
            resource,
            scope,
        })
        .collect();
    let edges = members
        .iter()
        .filter(|member| member.role == Role::Edge)
        .map(|member| member.bytes)
        .collect();
    let received_count = members.len();
    let settings = &SETTINGS[received_count % 2];
    let continues = Some(Id([2; 16]));
    let document = Document {
        id: Id([1; 16]),
        original_trace_id: continues,
        is_partial: true,
        members,
        edge_spans: edges,
        settings,
        had_cover: true,
        other_spans: None,
    };
    let mut request = Vec::new();
    document.write_to_request(&mut request);

    let round_trip = otlp::decode_export(Encoding::Protobuf, &request, usize::MAX)
        .expect("the request is valid");
    let span_count = round_trip.batch.counts().span_count;
    assert!(
        span_count >= received_count && round_trip.rejections.span_count == 0,
        "{}",
        round_trip.rejections.span_reason
    );
    let mut json = Vec::new();
    json_out::write_request(&mut json, &request);
    serde_json::from_slice::<&serde_json::value::RawValue>(&json).expect("the JSON is valid");
    let round_trip =
        otlp::decode_export(Encoding::Json, &json, usize::MAX).expect("the JSON is a request");
    assert_eq!(
        round_trip.batch.counts().span_count,
        span_count,
        "{}",
        round_trip.rejections.span_reason
    );
}
