//! Parses and validates a request's path and headers.

use super::cross_site;
use super::error::RequestError;
use crate::backfill::TURN_STATUS_PATH;
use crate::budget::Budget;
use crate::cluster::{
    ADOPT_PATH, BACKFILL_PATH, CHECK_PATH, FIND_PATH, FORWARD_PATH, FORWARDED_HEADER, OWNER_PATH,
    TURNS_PATH,
};
use crate::config::{Settings, Size};
use crate::delivery::GLASSRAY_PATH;
use crate::http::Reply;
use crate::ids::TraceId;
use crate::otlp::coding::ContentCoding;
use crate::otlp::{self, Encoding};
use crate::sharing::ledger::Refusal;

const GRPC_PREFIX: &str = "/opentelemetry.proto.collector.";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Endpoint {
    Export,
    /// An OTLP/gRPC export, which Envoy's bridge has unframed.
    GrpcExport,
    UnsupportedSignal,
    Flush {
        is_stopping: bool,
    },
    Backfill,
    Check,
    Status,
    Find,
    /// `None` if what follows `/traces/` is not a trace id.
    Trace(Option<TraceId>),
    // Between proxies.
    Forward,
    Turns,
    TurnStatus,
    Adopt,
    Owner,
    /// Under `/wholetrace/`.
    Unknown,
    WrongPath,
}

impl Endpoint {
    /// For a path on the receive port. `None` for the two that Envoy itself serves there.
    pub fn from_path(path: &[u8]) -> Option<Self> {
        let mut path_and_query = str::from_utf8(path).unwrap_or("-").splitn(2, '?');
        Some(match path_and_query.next()?.trim_end_matches('/') {
            // SDKs differ in whether they add the path, and an exporter may have been pointed at
            // Glassray before.
            "/v1/traces" | "" | "/v1/traces/v1/traces" | GLASSRAY_PATH => Self::Export,
            "/ready" | "/metrics" => return None,
            // A browser requests this with the status page.
            "/favicon.ico" => Self::Unknown,
            "/v1/metrics" | "/v1/logs" => Self::UnsupportedSignal,
            "/wholetrace/flush" => match path_and_query.next() {
                None | Some("" | "stopping=false") => Self::Flush { is_stopping: false },
                Some("stopping" | "stopping=true") => Self::Flush { is_stopping: true },
                Some(_) => Self::Unknown,
            },
            BACKFILL_PATH => Self::Backfill,
            "/wholetrace" | "/wholetrace/status" => Self::Status,
            CHECK_PATH => Self::Check,
            FIND_PATH => Self::Find,
            FORWARD_PATH => Self::Forward,
            TURNS_PATH => Self::Turns,
            TURN_STATUS_PATH => Self::TurnStatus,
            ADOPT_PATH => Self::Adopt,
            OWNER_PATH => Self::Owner,
            path => match (
                path.strip_prefix("/wholetrace/traces/"),
                path.strip_prefix(GRPC_PREFIX),
            ) {
                (Some(trace_id_hex), _) => Self::Trace(TraceId::from_hex(trace_id_hex.as_bytes())),
                (_, Some("trace.v1.TraceService/Export")) => Self::GrpcExport,
                (_, Some(_)) => Self::UnsupportedSignal,
                _ if path.starts_with("/wholetrace/") => Self::Unknown,
                _ => Self::WrongPath,
            },
        })
    }

    pub fn accepts_spans(self) -> bool {
        matches!(self, Self::Export | Self::GrpcExport | Self::Forward)
    }

    /// Whether an exporter may post to it, perhaps by mistake.
    fn is_exporter_path(self) -> bool {
        matches!(
            self,
            Self::Export | Self::GrpcExport | Self::UnsupportedSignal | Self::WrongPath
        )
    }

    /// The endpoint's maximum body size. `None` if the limit for exports applies.
    fn get_max_body_bytes(self) -> Option<usize> {
        match self {
            Self::Export | Self::GrpcExport | Self::Forward | Self::Adopt => None,
            // A shard's part of the turns of the largest export.
            Self::Turns | Self::TurnStatus => Some(1 << 20),
            _ => Some(4 << 10),
        }
    }

    fn get_allowed_method(self) -> &'static str {
        match self {
            Self::Status | Self::Find | Self::Trace(_) | Self::Owner => "GET",
            _ => "POST",
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Request {
    pub endpoint: Endpoint,
    /// Of the body, and of the reply.
    pub encoding: Encoding,
    pub coding: ContentCoding,
    pub content_length: Option<usize>,
    pub accepts_html: bool,
    /// It came from another proxy, and must not be forwarded again.
    pub was_forwarded: bool,
    /// It has the token if one is set, and is not refused as a web page's.
    pub is_authorized: bool,
}

impl Request {
    /// Also returns an error if the headers alone make the request invalid.
    pub fn from_headers(
        endpoint: Endpoint,
        headers: &[(String, Vec<u8>)],
        settings: &Settings,
    ) -> (Self, Option<RequestError>) {
        let get_header = |name: &str| {
            headers
                .iter()
                .find(|(header_name, _)| header_name == name)
                .map(|(_, value)| str::from_utf8(value).unwrap_or("?"))
        };
        let encoding = get_header("content-type").and_then(Encoding::from_content_type);
        let coding_header = match endpoint {
            Endpoint::GrpcExport => "grpc-encoding",
            _ => "content-encoding",
        };
        let coding = ContentCoding::from_name(get_header(coding_header).unwrap_or_default());
        let content_length = get_header("content-length")
            .and_then(|length_text| Some(Size(length_text.parse().ok()?).to_usize()));
        let access_result = check_access(endpoint, get_header, settings);
        let request = Self {
            is_authorized: access_result.is_ok(),
            content_length,
            endpoint,
            encoding: encoding.unwrap_or(Encoding::Json),
            coding: coding.unwrap_or_default(),
            accepts_html: endpoint.get_allowed_method() == "GET"
                && get_header("accept")
                    .is_some_and(|media_types| media_types.contains("text/html")),
            was_forwarded: get_header(FORWARDED_HEADER).is_some(),
        };
        let error = match endpoint {
            _ if let Err(error) = access_result => Some(error),
            Endpoint::UnsupportedSignal => Some(RequestError::UnsupportedSignal),
            Endpoint::WrongPath => Some(RequestError::WrongPath),
            Endpoint::Unknown => Some(RequestError::UnknownPath),
            _ if get_header(":method") != Some(endpoint.get_allowed_method()) => {
                Some(RequestError::MethodNotAllowed {
                    allowed_method: endpoint.get_allowed_method(),
                })
            }
            _ if endpoint.accepts_spans() && encoding.is_none() => {
                Some(RequestError::UnsupportedContentType)
            }
            _ if coding.is_none() => Some(RequestError::UnsupportedCoding {
                header_name: coding_header,
            }),
            _ => content_length.and_then(|body_size| request.check_size(body_size, settings).err()),
        };
        (request, error)
    }

    /// The maximum body size, both on the wire and inflated.
    pub fn compute_size_limit(&self, settings: &Settings) -> usize {
        let export_limit = settings
            .receive
            .max_body
            .to_usize()
            .min(Budget::from_settings(settings).span_bytes);
        self.endpoint
            .get_max_body_bytes()
            .unwrap_or(usize::MAX)
            .min(export_limit)
    }

    /// The peak memory for decoding a body of `body_size` bytes, including the body.
    pub fn estimate_decode_memory(&self, body_size: usize, settings: &Settings) -> usize {
        otlp::estimate_decode_memory(
            self.encoding,
            body_size,
            Budget::from_settings(settings).span_bytes,
        )
        .saturating_add(body_size)
    }

    /// The minimum memory for decoding, from `Content-Length`.
    pub fn estimate_min_memory(&self, settings: &Settings) -> usize {
        self.estimate_decode_memory(
            self.content_length
                .filter(|_| self.endpoint.accepts_spans())
                .unwrap_or(0),
            settings,
        )
    }

    pub fn check_size(&self, body_size: usize, settings: &Settings) -> Result<(), RequestError> {
        (body_size <= self.compute_size_limit(settings))
            .ok_or_else(|| self.create_size_error(settings))
    }

    /// The error for a body over [`Self::compute_size_limit`]. It names the limit that applies.
    pub(super) fn create_size_error(&self, settings: &Settings) -> RequestError {
        match self.compute_size_limit(settings) {
            limit_bytes if self.endpoint.get_max_body_bytes() == Some(limit_bytes) => {
                RequestError::OverEndpointLimit { limit_bytes }
            }
            limit_bytes if limit_bytes < settings.receive.max_body.to_usize() => {
                Refusal::OverBudget.into()
            }
            _ => RequestError::OverMaxBody,
        }
    }

    /// Encodes `error` in the request's encoding.
    pub fn create_error_reply(&self, error: &RequestError, settings: &Settings) -> Reply {
        let reply = self
            .encoding
            .create_error_reply(error.get_http_status(), &error.describe_error(settings));
        match error {
            RequestError::MethodNotAllowed { allowed_method } => Reply {
                allow_header: (*allowed_method).into(),
                ..reply
            },
            _ => reply,
        }
    }
}

fn check_access<'a>(
    endpoint: Endpoint,
    get_header: impl Fn(&str) -> Option<&'a str>,
    settings: &Settings,
) -> Result<(), RequestError> {
    let is_post = get_header(":method") == Some("POST");
    let is_export = is_post && endpoint.is_exporter_path();
    let bearer_credentials = get_header("authorization")
        .and_then(|value| value.split_once(' '))
        .filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"));
    match &settings.bearer_token {
        Some(token)
            if !token.is_equal_to(
                bearer_credentials
                    .map_or("", |(_, value)| value.trim())
                    .as_bytes(),
            ) =>
        {
            Err(RequestError::InvalidToken)
        }
        // A browser extension or a proxy may add the token to all of an operator's requests.
        Some(_) if is_post && !is_export && cross_site::is_from_web_page(&get_header) => {
            Err(RequestError::CrossOrigin)
        }
        None if cross_site::is_from_web_page(&get_header) => Err(RequestError::CrossOrigin),
        // An exporter may use any `Host`: a browser's POST always has an `Origin`.
        None if !is_export && cross_site::may_be_dns_rebinding(&get_header) => {
            Err(RequestError::UntrustedHost)
        }
        _ => Ok(()),
    }
}
