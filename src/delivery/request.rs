//! Builds the calls to the ingest, and formats their errors.

use super::compression::GzipEncoder;
use crate::config::{Compression, Ingest, Settings, Url};
use crate::http::Call;
use crate::otlp::schema::number::{RESOURCE, RESOURCE_ATTRIBUTES, RESOURCE_SPANS};
use crate::otlp::{Encoding, attribute, json_out, wire};
use crate::time::{Millis, SECOND};

pub const GLASSRAY_PATH: &str = "/api/public/otel/v1/traces";
const REQUEST_TIMEOUT: Millis = 30 * SECOND;
/// An open circuit sends no push while a probe is in flight.
const HEALTH_PROBE_TIMEOUT: Millis = 10 * SECOND;

/// Turns a protobuf request into a call in the ingest's encoding, which is yet to be compressed.
pub fn create_push_call(settings: &Settings, protobuf_body: Vec<u8>) -> Option<Call> {
    let body = match settings.ingest.as_ref()?.encoding {
        Encoding::Protobuf => protobuf_body,
        Encoding::Json => {
            let mut json_body = Vec::with_capacity(2 * protobuf_body.len());
            json_out::write_request(&mut json_body, &protobuf_body);
            json_body
        }
    };
    create_post_call(settings, body)
}

pub fn is_gzip_enabled(settings: &Settings) -> bool {
    settings
        .ingest
        .as_ref()
        .is_some_and(|ingest| matches!(ingest.compression, Compression::Gzip))
}

/// A call that stores nothing, with the key, encoding and compression of a push.
pub fn create_health_probe(settings: &Settings) -> Option<Call> {
    let body: &[u8] = match settings.ingest.as_ref()?.encoding {
        Encoding::Json => br#"{"resourceSpans":[]}"#,
        // One empty resource, since a server may answer an empty body without a look at its type.
        Encoding::Protobuf => b"\x0a\x00",
    };
    let mut call = Call {
        timeout: HEALTH_PROBE_TIMEOUT,
        ..create_post_call(settings, body.into())?
    };
    if is_gzip_enabled(settings) {
        GzipEncoder::default().compress_chunk(&mut call);
    }
    Some(call)
}

/// A call that stores nothing, with a body of slightly more than `padding_bytes` that is not to be
/// compressed.
pub fn create_size_probe(settings: &Settings, padding_bytes: usize) -> Option<Call> {
    let mut protobuf_body = Vec::new();
    wire::put_nested_field(&mut protobuf_body, RESOURCE_SPANS, |buffer| {
        wire::put_nested_field(buffer, RESOURCE, |buffer| {
            attribute::put_text_attribute(
                buffer,
                RESOURCE_ATTRIBUTES,
                "wholetrace.size_probe",
                &vec![b'0'; padding_bytes],
            );
        });
    });
    create_push_call(settings, protobuf_body)
}

fn create_post_call(settings: &Settings, body: Vec<u8>) -> Option<Call> {
    let ingest = settings.ingest.as_ref()?;
    let url = resolve_url(ingest);
    let call = Call::new(
        &ingest.cluster,
        "POST",
        url.authority,
        url.path,
        REQUEST_TIMEOUT,
    );
    Some(
        call.with_bearer_token(settings.ingest_key.as_ref())
            .with_body(ingest.encoding.media_type(), body),
    )
}

pub fn format_url(settings: &Settings) -> String {
    settings
        .ingest
        .as_ref()
        .map(|ingest| resolve_url(ingest).to_string())
        .unwrap_or_default()
}

/// Each setting in `advice` is followed by the variable that sets it.
/// `outcome_description` is a phrase like those of `Response::describe_status`.
pub fn format_error(settings: &Settings, outcome_description: &str, advice: &str) -> String {
    format!(
        "the ingest at {} {outcome_description}: {}",
        format_url(settings),
        settings.sources.annotate_keys(advice)
    )
}

fn resolve_url(ingest: &Ingest) -> Url {
    let mut url = ingest.url.clone();
    if url.path.is_empty() {
        url.path = GLASSRAY_PATH.into();
    }
    url
}
