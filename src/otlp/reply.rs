//! Encodes wholetrace's OTLP responses, and parses those of the ingest.

use opentelemetry_proto::tonic::collector::trace::v1::{
    ExportTracePartialSuccess, ExportTraceServiceResponse,
};
use prost::Message;
use serde::de::IgnoredAny;
use serde_json::json;
use serde_json::value::RawValue;

use super::encoding::Encoding;
use super::rejected::RejectionSummary;
use super::wire;
use crate::http::Reply;

/// `google.rpc.Status`.
#[derive(prost::Message, serde::Deserialize)]
struct RpcStatus {
    #[prost(int32, tag = "1")]
    code: i32,
    #[prost(string, tag = "2")]
    message: String,
}

pub fn encode_success(encoding: Encoding, rejections: &RejectionSummary) -> Vec<u8> {
    match (encoding, rejections.format_message()) {
        (Encoding::Json, None) => b"{}".to_vec(),
        (Encoding::Json, Some(message)) => {
            let partial_success = json!({ "rejectedSpans": rejections.span_count.to_string(), "errorMessage": message });
            json!({ "partialSuccess": partial_success })
                .to_string()
                .into_bytes()
        }
        (Encoding::Protobuf, message) => {
            let create_partial_success = |error_message| ExportTracePartialSuccess {
                rejected_spans: rejections.span_count as i64,
                error_message,
            };
            ExportTraceServiceResponse {
                partial_success: message.map(create_partial_success),
            }
            .encode_to_vec()
        }
    }
}

impl Encoding {
    /// Returns an error reply whose body is a `google.rpc.Status` in this encoding.
    pub fn create_error_reply(self, http_status: u32, message: &str) -> Reply {
        let code = match http_status {
            401 => 16,       // UNAUTHENTICATED
            403 => 7,        // PERMISSION_DENIED
            404 => 5,        // NOT_FOUND
            405 | 415 => 12, // UNIMPLEMENTED
            413 => 8,        // RESOURCE_EXHAUSTED
            500.. => 14,     // UNAVAILABLE
            _ => 3,          // INVALID_ARGUMENT
        };
        let body = match self {
            Self::Json => json!({ "code": code, "message": message })
                .to_string()
                .into_bytes(),
            Self::Protobuf => RpcStatus {
                code,
                message: message.into(),
            }
            .encode_to_vec(),
        };
        Reply::new(http_status, self.media_type(), body)
    }
}

/// Returns the message of a body that [`Encoding::create_error_reply`] wrote, in either encoding.
pub fn parse_error_message(body: &[u8]) -> Option<String> {
    serde_json::from_slice(body)
        .or_else(|_| RpcStatus::decode(body))
        .ok()
        .map(|status| status.message)
}

/// An `ExportTraceServiceResponse` in JSON. `opentelemetry-proto` does not read its count from a
/// string.
#[derive(serde::Deserialize)]
struct JsonResponse {
    #[serde(rename = "partialSuccess", alias = "partial_success")]
    partial_success: Option<JsonPartialSuccess>,
    // OTLP requires readers to ignore unknown members, but other servers report errors in these.
    error: Option<IgnoredAny>,
    errors: Option<IgnoredAny>,
    message: Option<IgnoredAny>,
}

#[derive(serde::Deserialize)]
struct JsonPartialSuccess {
    #[serde(rename = "rejectedSpans", alias = "rejected_spans")]
    rejected_spans: Option<Box<RawValue>>,
}

/// Returns the number of rejected spans in a successful response, in either encoding. `None` if
/// `body` is no OTLP response.
pub fn parse_rejected_count(body: &[u8]) -> Option<u64> {
    if body.trim_ascii_start().starts_with(b"{")
        && let Ok(reply) = serde_json::from_slice::<JsonResponse>(body)
    {
        let is_error_response = reply.error.or(reply.errors).or(reply.message).is_some();
        return match reply
            .partial_success
            .map(|partial_success| partial_success.rejected_spans)
        {
            None if is_error_response => None,
            Some(Some(rejected_count)) => rejected_count.get().trim_matches('"').parse().ok(),
            _ => Some(0),
        };
    }
    // Plain text can be valid protobuf, made of unknown fields.
    const PARTIAL_SUCCESS_FIELD_NUMBER: u32 = 1;
    if wire::iter_fields(body).any(|field| field.number != PARTIAL_SUCCESS_FIELD_NUMBER) {
        return None;
    }
    let partial_success = ExportTraceServiceResponse::decode(body)
        .ok()?
        .partial_success;
    partial_success
        .map_or(0, |success| success.rejected_spans)
        .try_into()
        .ok()
}
