//! The errors of a request on the receive port, each with its HTTP status and its message.

use std::io;

use super::backfill::BackfillRequestError;
use super::body::{MIN_BYTES_PER_SECOND, UPLOAD_TIMEOUT};
use super::cross_site::{HOST_MESSAGE, ORIGIN_MESSAGE};
use crate::config::{Settings, Size};
use crate::otlp::DecodeError;
use crate::otlp::coding::ContentCoding;
use crate::record::SnapshotError;
use crate::sharing::ledger::Refusal;
use crate::time::SECOND;

#[derive(Debug)]
pub enum RequestError {
    InvalidToken,
    CrossOrigin,
    UntrustedHost,
    /// An export of metrics or logs.
    UnsupportedSignal,
    /// A path outside `/wholetrace/`.
    WrongPath,
    UnknownPath,
    MethodNotAllowed {
        allowed_method: &'static str,
    },
    UnsupportedContentType,
    UnsupportedCoding {
        header_name: &'static str,
    },
    OverEndpointLimit {
        limit_bytes: usize,
    },
    OverMaxBody,
    Refused(Refusal),
    UploadTimeout,
    SlowUpload,
    CorruptBody(ContentCoding, io::Error),
    /// The cause may quote a value of the export.
    InvalidExport {
        cause: String,
    },
    InvalidState(SnapshotError),
    InvalidTraceId,
    InvalidBackfill(BackfillRequestError),
    /// An edge cannot report the progress of a re-send of several turns.
    ResendAtEdge,
    NoIngest,
    NoAssemblers,
    ForwardFailed {
        status: u32,
        cause: String,
    },
}

impl RequestError {
    pub fn get_http_status(&self) -> u32 {
        match self {
            Self::CorruptBody(..)
            | Self::InvalidExport { .. }
            | Self::InvalidState(_)
            | Self::InvalidTraceId
            | Self::InvalidBackfill(_)
            | Self::ResendAtEdge => 400,
            Self::InvalidToken => 401,
            Self::CrossOrigin | Self::UntrustedHost => 403,
            Self::UnsupportedSignal | Self::WrongPath | Self::UnknownPath => 404,
            Self::MethodNotAllowed { .. } => 405,
            Self::OverEndpointLimit { .. }
            | Self::OverMaxBody
            | Self::Refused(Refusal::OverBudget) => 413,
            Self::UnsupportedContentType | Self::UnsupportedCoding { .. } => 415,
            Self::Refused(_) | Self::UploadTimeout | Self::SlowUpload => 503,
            Self::NoIngest | Self::NoAssemblers => 508,
            Self::ForwardFailed { status, .. } => *status,
        }
    }

    /// The message for the client. It names the limit from `settings` that the request exceeded.
    pub fn describe_error(&self, settings: &Settings) -> String {
        match self {
            Self::InvalidToken => "this port needs the bearer token from the variable that \
                                   receive.token_env names"
                .into(),
            Self::CrossOrigin => ORIGIN_MESSAGE.into(),
            Self::UntrustedHost => HOST_MESSAGE.into(),
            Self::UnsupportedSignal => "wholetrace accepts only traces; set \
                                        OTEL_EXPORTER_OTLP_TRACES_ENDPOINT, not the general \
                                        endpoint"
                .into(),
            Self::WrongPath => {
                "wholetrace accepts OTLP at /v1/traces; check the exporter's URL".into()
            }
            Self::UnknownPath => "unknown path; the paths under /wholetrace/ are status, \
                                  find?q={id}, traces/{id}, check, backfill, flush and \
                                  flush?stopping"
                .into(),
            Self::MethodNotAllowed { allowed_method } => {
                format!("this path accepts only {allowed_method}")
            }
            Self::UnsupportedContentType => {
                "Content-Type must be application/x-protobuf or application/json".into()
            }
            Self::UnsupportedCoding { header_name } => {
                format!("{header_name} must be gzip, zstd, deflate or identity")
            }
            Self::OverEndpointLimit { limit_bytes } => format!(
                "this path accepts a body of at most {}",
                Size::from_bytes(*limit_bytes)
            ),
            Self::OverMaxBody => format!(
                "the body is over receive.max_body ({}); send smaller batches, or raise it",
                settings.receive.max_body
            ),
            Self::Refused(Refusal::MemoryFull) => format!(
                "assemble.memory ({}) is full of undelivered spans; retry",
                settings.assemble.memory
            ),
            Self::Refused(Refusal::NoWorkingMemory { required_bytes }) => format!(
                "cannot reserve {} to decode this body, as other workers hold the shared working \
                 memory; retry, or send smaller batches",
                Size::from_bytes(required_bytes >> 20 << 20)
            ),
            Self::Refused(Refusal::Stopping) => "this proxy is stopping; retry".into(),
            Self::Refused(Refusal::OverBudget) => format!(
                "this batch could never fit in assemble.memory ({}); send smaller batches, or \
                 raise it",
                settings.assemble.memory
            ),
            Self::UploadTimeout => format!(
                "the body did not arrive within {} s; retry",
                UPLOAD_TIMEOUT / SECOND
            ),
            Self::SlowUpload => format!(
                "this upload is slower than {}/s, and memory is low; retry",
                Size::from_bytes(MIN_BYTES_PER_SECOND)
            ),
            Self::CorruptBody(coding, error) => {
                format!("the body does not inflate as {coding:?}: {error}")
            }
            Self::InvalidExport { cause } | Self::ForwardFailed { cause, .. } => cause.clone(),
            Self::InvalidState(cause) => format!("this state cannot be adopted: {cause}"),
            Self::InvalidTraceId => "a trace id is 32 hex digits".into(),
            Self::InvalidBackfill(error) => error.to_string(),
            Self::ResendAtEdge => "an edge cannot re-send a session or a time range; send this \
                                   request to an assembler"
                .into(),
            Self::NoIngest => {
                "this proxy has no `ingest`, but assemblers.cluster routes to it".into()
            }
            Self::NoAssemblers => "this assembler has no `assemblers` (WHOLETRACE_ASSEMBLERS), so \
                                   it refuses forwarded spans. Set the same list as on its edges"
                .into(),
        }
    }
}

impl From<Refusal> for RequestError {
    fn from(refusal: Refusal) -> Self {
        Self::Refused(refusal)
    }
}

impl From<DecodeError> for RequestError {
    fn from(error: DecodeError) -> Self {
        match error {
            DecodeError::TooLarge => Self::Refused(Refusal::OverBudget),
            DecodeError::InvalidRequest(cause) => Self::InvalidExport { cause },
        }
    }
}
