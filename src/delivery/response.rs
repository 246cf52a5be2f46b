//! Classifies the ingest's responses.

use crate::http::Response;
use crate::otlp::reply::parse_rejected_count;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ExportError {
    /// A 2xx whose body is no OTLP response.
    InvalidBody,
    Redirect,
    BadRequest,
    Unauthorized,
    PayloadTooLarge,
    UnsupportedMediaType,
    OtherClientError,
    /// No response, 408, 429 or 5xx.
    Unavailable,
}

impl ExportError {
    /// The settings to check if a request with no span gets this error. For a push, the trace may
    /// be the cause.
    pub fn get_advice(self) -> &'static str {
        match self {
            Self::InvalidBody => {
                "the body is no OTLP response, and may be a sign-in page; check ingest.url"
            }
            Self::Redirect => "a redirect is not followed; check ingest.url",
            Self::BadRequest => {
                "check ingest.url, and that ingest.cluster uses TLS if the address needs it"
            }
            Self::Unauthorized => "check the key in ingest.api_key_env",
            Self::PayloadTooLarge => {
                "check ingest.url, and the body limit of any proxy before the ingest"
            }
            Self::UnsupportedMediaType => {
                "check ingest.encoding and ingest.compression (Glassray Coach takes only json)"
            }
            Self::OtherClientError => "check ingest.url",
            Self::Unavailable => {
                "if this lasts, check the address, TLS name and health of ingest.cluster"
            }
        }
    }
}

/// Returns the number of spans that the ingest reports as rejected.
pub fn parse_response(response: &Response) -> Result<u64, ExportError> {
    match response.status {
        200..300 => parse_rejected_count(&response.body).ok_or(ExportError::InvalidBody),
        300..400 => Err(ExportError::Redirect),
        400 => Err(ExportError::BadRequest),
        401 | 403 => Err(ExportError::Unauthorized),
        413 => Err(ExportError::PayloadTooLarge),
        415 => Err(ExportError::UnsupportedMediaType),
        0 | 408 | 429 | 500.. => Err(ExportError::Unavailable),
        _ => Err(ExportError::OtherClientError),
    }
}
