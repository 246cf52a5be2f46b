//! Transcodes OTLP/JSON to protobuf as a stream, without building a tree.

mod error;
mod lenient;
mod scalar;
mod strict;

use std::borrow::Cow;

use serde::de::Deserializer;

use super::error::DecodeError;
use super::rejected::RejectionSummary;
use super::schema;
use super::utf8::{Utf8Repairer, compute_max_growth};
use lenient::LenientTranscoder;
use strict::{ObjectVisitor, ProtobufWriter, parse_json};

pub(super) fn transcode_body(
    body: Cow<'_, [u8]>,
    max_output_bytes: usize,
) -> Result<(Vec<u8>, RejectionSummary), DecodeError> {
    if let Ok(text) = simdutf8::basic::from_utf8(&body) {
        return transcode_text(text, max_output_bytes);
    }
    let mut text = String::with_capacity(body.len() + compute_max_growth(body.len()));
    Utf8Repairer::default().copy_text(&body, |text_chunk| text.push_str(text_chunk));
    drop(body);
    transcode_text(&text, max_output_bytes)
}

fn transcode_text(
    text: &str,
    max_output_bytes: usize,
) -> Result<(Vec<u8>, RejectionSummary), DecodeError> {
    let text = text.trim_start_matches('\u{feff}');
    // Protobuf exceeds its JSON only by the length prefixes of long strings, so this buffer is
    // never reallocated.
    let output = Vec::with_capacity(text.len() + text.len() / 4096 + 64);
    let mut sink = ProtobufWriter {
        output,
        depth: 0,
        last_span_end: 0,
        max_output_bytes,
        is_over_limit: false,
    };
    if text.is_empty()
        || parse_json(text, |deserializer| {
            deserializer.deserialize_any(ObjectVisitor(&mut sink, &schema::REQUEST))
        })
        .is_ok()
    {
        return Ok((sink.output, RejectionSummary::default()));
    }
    if sink.is_over_limit {
        return Err(DecodeError::TooLarge);
    }
    sink.output.clear();
    sink.last_span_end = 0;
    let mut lenient_transcoder = LenientTranscoder {
        sink: &mut sink,
        rejections: RejectionSummary::default(),
    };
    match (
        lenient_transcoder.write_request(text),
        lenient_transcoder.rejections,
    ) {
        (Ok(()), rejections) => Ok((sink.output, rejections)),
        _ if sink.is_over_limit => Err(DecodeError::TooLarge),
        (Err(error), _) => Err(DecodeError::InvalidRequest(format!(
            "not an OTLP/JSON trace export: {error}"
        ))),
    }
}
