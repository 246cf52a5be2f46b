//! A small HTTP client and server on loopback.

mod client;
mod ports;
mod server;
mod tls;

use std::convert::Infallible;

use bytes::Bytes;
pub use client::{Call, Client, Reply};
use http_body_util::combinators::BoxBody;
pub use ports::find_free_port;
pub use server::{Handler, Server, build_response};
pub use tls::TlsIdentity;

pub type Body = BoxBody<Bytes, Infallible>;
pub type Error = Box<dyn std::error::Error + Send + Sync>;

pub fn build_url(port: u16, path: &str) -> String {
    format!("http://127.0.0.1:{port}{path}")
}

/// Whether `POST /wholetrace/check` caused the request. Every start runs a check, so the stand-ins
/// do not record these requests.
pub fn is_check_request(headers: &hyper::HeaderMap) -> bool {
    get_header(headers, "user-agent") == "wholetrace-check"
}

/// A header's first value, or "" when it is absent or not text.
pub fn get_header<'a>(headers: &'a hyper::HeaderMap, name: &str) -> &'a str {
    headers
        .get(name)
        .and_then(|value| value.to_str().ok())
        .unwrap_or_default()
}
