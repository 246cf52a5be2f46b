//! Classifies a connection failure by the body of Envoy's local 503 or 504.

use crate::config::Url;
use crate::http::Response;

pub const BAD_CERTIFICATE_MESSAGE: &str =
    "has a certificate that is not trusted, has expired, or is for another name";
/// Envoy 1.40 has one message for all three causes.
pub const TLS_FAILURE_MESSAGE: &str =
    "refused the connection, does not speak TLS, or has a bad certificate";
const CONNECTION_REFUSED_MESSAGE: &str = "refused the connection";

/// Like [`Response::describe_status`], but names the cause of a failed connection to `url` if Envoy
/// reported one. It never quotes the body, which may be the upstream's.
pub(super) fn describe_outcome(response: &Response, url: &Url) -> String {
    let body = String::from_utf8_lossy(response.body.get(..1024).unwrap_or(&response.body));
    let causes_by_pattern = [
        ("CERTIFICATE_VERIFY_FAILED", BAD_CERTIFICATE_MESSAGE),
        ("Connection refused", CONNECTION_REFUSED_MESSAGE),
        (
            "remote connection failure",
            if url.is_https() {
                TLS_FAILURE_MESSAGE
            } else {
                CONNECTION_REFUSED_MESSAGE
            },
        ),
        (
            "connection timeout",
            "did not accept the connection before the timeout",
        ),
        (
            "no healthy upstream",
            "has a name that does not resolve, or no healthy host",
        ),
        (
            "upstream request timeout",
            "did not respond before the timeout",
        ),
    ];
    causes_by_pattern
        .into_iter()
        .find(|(pattern, _)| matches!(response.status, 503 | 504) && body.contains(pattern))
        .map_or_else(|| response.describe_status(), |(_, cause)| cause.into())
}
