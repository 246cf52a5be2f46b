//! Plain HTTP client for Envoy's listeners.

use std::fmt::Display;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use http_body_util::BodyExt;
use hyper::header::{AUTHORIZATION, HOST};
use hyper::{Method, Request, StatusCode};
use hyper_util::rt::TokioIo;
use tokio::net::TcpStream;
use wholetrace::http::Secret;

/// Exceeds the timeouts of a flush and of a check.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(40);

/// Returns the response body. Fails unless the status is 2xx.
pub async fn fetch_body(
    method: Method,
    address: impl Display,
    path: &str,
    token: Option<&Secret>,
) -> Result<String> {
    let (status, body) =
        send_request(method, &address.to_string(), path, token, String::new()).await?;
    ensure!(
        status.is_success(),
        "http://{address}{path}: expected status 2xx, got {status}"
    );
    Ok(body)
}

/// Returns the status and the body of the response, whatever the status. `address` is `host:port`.
pub async fn send_request(
    method: Method,
    address: &str,
    path: &str,
    token: Option<&Secret>,
    body: String,
) -> Result<(StatusCode, String)> {
    let mut request = Request::builder()
        .method(method)
        .uri(path)
        .header(HOST, address);
    if let Some(token) = token {
        request = request.header(AUTHORIZATION, format!("Bearer {}", token.expose_secret()));
    }
    let response_future = async {
        let stream = TokioIo::new(TcpStream::connect(address).await?);
        let (mut sender, connection) = hyper::client::conn::http1::handshake(stream).await?;
        tokio::spawn(connection);
        let (head, body) = sender.send_request(request.body(body)?).await?.into_parts();
        Ok((
            head.status,
            String::from_utf8_lossy(&body.collect().await?.to_bytes()).into_owned(),
        ))
    };
    let describe_timeout = || format!("no response within {} s", REQUEST_TIMEOUT.as_secs());
    let result = tokio::time::timeout(REQUEST_TIMEOUT, response_future)
        .await
        .with_context(describe_timeout)
        .flatten();
    result.with_context(|| format!("http://{address}{path}"))
}
