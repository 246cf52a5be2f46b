//! The core's HTTP types: outbound calls, their responses, and replies to inbound requests.

use std::time::UNIX_EPOCH;

use serde::Serialize;
use subtle::ConstantTimeEq;

use crate::time::{Millis, SECOND, Timestamp};

/// Has no `Debug` or `Display`, so that it cannot reach a log by accident.
#[derive(Clone)]
pub struct Secret(String);

impl Secret {
    /// Returns `None` unless `key` is printable ASCII without spaces, as a header value requires.
    pub fn new(key: &str) -> Option<Self> {
        key.bytes()
            .all(|byte| byte.is_ascii_graphic())
            .then(|| Self(key.into()))
    }

    pub fn expose_secret(&self) -> &str {
        &self.0
    }

    pub fn is_equal_to(&self, candidate_key: &[u8]) -> bool {
        self.0.as_bytes().ct_eq(candidate_key).into()
    }
}

#[derive(Clone)]
pub struct Call {
    pub cluster: String,
    /// Pseudo-headers included.
    pub headers: Vec<(&'static str, String)>,
    pub body: Vec<u8>,
    pub timeout: Millis,
}

impl Call {
    pub fn new(
        cluster: &str,
        method: &str,
        authority: String,
        path: String,
        timeout: Millis,
    ) -> Self {
        let mut headers = Vec::with_capacity(8);
        headers.extend([
            (":method", method.into()),
            (":authority", authority),
            (":path", path),
        ]);
        Self {
            cluster: cluster.into(),
            headers,
            body: Vec::new(),
            timeout,
        }
    }

    pub fn with_header(mut self, name: &'static str, value: impl Into<String>) -> Self {
        self.headers.push((name, value.into()));
        self
    }

    pub fn with_bearer_token(self, key: Option<&Secret>) -> Self {
        match key {
            Some(key) => {
                self.with_header("authorization", ["Bearer ", key.expose_secret()].concat())
            }
            None => self,
        }
    }

    pub fn with_body(mut self, content_type: &str, body: Vec<u8>) -> Self {
        self.body = body;
        self.with_header("content-type", content_type)
    }
}

#[derive(Clone, Debug, Default)]
pub struct Response {
    /// Zero if there was no response: an unknown cluster, no healthy host, or a reset.
    pub status: u32,
    pub retry_after: Option<String>,
    pub body: Vec<u8>,
}

impl Response {
    pub fn is_success(&self) -> bool {
        (200..300).contains(&self.status)
    }

    /// Returns the delay in `Retry-After`, which is a number of seconds or an HTTP date.
    pub fn parse_retry_after(&self, now: Timestamp) -> Option<Millis> {
        let header_value = self.retry_after.as_deref()?;
        if let Ok(delay_seconds) = header_value.trim().parse::<u64>() {
            return Some(delay_seconds.saturating_mul(SECOND));
        }
        let time_since_epoch = httpdate::parse_http_date(header_value)
            .ok()?
            .duration_since(UNIX_EPOCH)
            .ok()?;
        Some((time_since_epoch.as_secs() * SECOND).saturating_sub(now.0))
    }

    /// Describes the status for a log line or the status page. Omits the body, which may echo a key
    /// or a span.
    pub fn describe_status(&self) -> String {
        match self.status {
            0 => "could not be reached".into(),
            status @ (503 | 504) => format!("could not be reached, or answered {status}"),
            status => format!("answered {status}"),
        }
    }
}

/// A reply to a request on the receive port.
#[derive(Clone, PartialEq, prost::Message)]
pub struct Reply {
    #[prost(uint32, tag = "1")]
    pub status: u32,
    #[prost(string, tag = "2")]
    pub content_type: String,
    #[prost(bytes = "vec", tag = "3")]
    pub body: Vec<u8>,
    /// The `Allow` header, for status 405.
    #[prost(string, tag = "4")]
    pub allow_header: String,
}

impl Reply {
    pub const JSON_CONTENT_TYPE: &str = "application/json";
    pub const HTML_CONTENT_TYPE: &str = "text/html; charset=utf-8";

    pub fn new(status: u32, content_type: &str, body: Vec<u8>) -> Self {
        Self {
            status,
            content_type: content_type.into(),
            body,
            allow_header: String::new(),
        }
    }

    pub fn from_bytes(body: Vec<u8>) -> Self {
        Self::new(200, "application/octet-stream", body)
    }

    pub fn from_json(status: u32, value: &impl Serialize) -> Self {
        let mut body = serde_json::to_vec_pretty(value).unwrap_or_default();
        body.push(b'\n');
        Self::new(status, Self::JSON_CONTENT_TYPE, body)
    }

    pub fn list_headers(&self) -> Vec<(&str, &str)> {
        let mut headers = vec![("content-type", self.content_type.as_str())];
        match self.status {
            401 => headers.push(("www-authenticate", "Bearer")),
            405 => headers.push(("allow", &self.allow_header)),
            503 => headers.push(("retry-after", "1")),
            _ => {}
        }
        if self.content_type == Self::HTML_CONTENT_TYPE {
            let content_security_policy =
                "default-src 'none'; style-src 'unsafe-inline'; form-action 'self'";
            headers.push(("content-security-policy", content_security_policy));
            headers.push(("cache-control", "no-store"));
        }
        headers
    }
}
