use std::time::Duration;

use bytes::Bytes;
use http_body_util::{BodyExt, Full, StreamBody};
use hyper::body::{Frame, Incoming};
use hyper::header::HeaderValue;
use hyper::{HeaderMap, Request, Response};
use hyper_util::client::legacy::{self, connect::HttpConnector};
use hyper_util::rt::TokioExecutor;
use serde_json::Value;

use super::{Body, Error};

/// Longer than any reply that the filter may defer.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(60);

/// A pool of connections that are kept alive.
#[derive(Clone)]
pub struct Client(legacy::Client<HttpConnector, Body>);

impl Client {
    pub fn new_http1() -> Self {
        Self::new(false)
    }

    pub fn new_http2() -> Self {
        Self::new(true)
    }

    fn new(is_http2: bool) -> Self {
        let mut connector = HttpConnector::new();
        connector.set_nodelay(true);
        Self(
            legacy::Client::builder(TokioExecutor::new())
                .http2_only(is_http2)
                .build(connector),
        )
    }
}

/// A request that can be sent any number of times.
#[derive(Clone)]
pub struct Call {
    request: Request<Bytes>,
    is_chunked: bool,
    trailers: Option<HeaderMap>,
}

impl Call {
    pub fn new(method: &str, url: &str) -> Self {
        let request = Request::builder()
            .method(method)
            .uri(url)
            .body(Bytes::new())
            .expect("the method and URL are valid");
        Self {
            request,
            is_chunked: false,
            trailers: None,
        }
    }

    pub fn new_get(url: &str) -> Self {
        Self::new("GET", url)
    }

    pub fn new_post(url: &str) -> Self {
        Self::new("POST", url)
    }

    /// Appends a header, keeping any with the same name.
    pub fn with_header(mut self, name: &'static str, value: impl AsRef<[u8]>) -> Self {
        let value = HeaderValue::from_bytes(value.as_ref()).expect("the header value is valid");
        self.request.headers_mut().append(name, value);
        self
    }

    /// Sets a header, replacing any of the same name.
    pub fn replace_header(mut self, name: &'static str, value: impl AsRef<[u8]>) -> Self {
        self.request.headers_mut().remove(name);
        self.with_header(name, value)
    }

    pub fn with_bearer_token(self, token: &str) -> Self {
        self.with_header("authorization", format!("Bearer {token}"))
    }

    pub fn with_body(mut self, body: impl Into<Bytes>) -> Self {
        *self.request.body_mut() = body.into();
        self
    }

    pub fn with_json(self, body: &Value) -> Self {
        self.with_header("content-type", "application/json")
            .with_body(body.to_string())
    }

    /// Sends the body with no `Content-Length`.
    pub fn with_chunked_encoding(self) -> Self {
        Self {
            is_chunked: true,
            ..self
        }
    }

    /// Ends the request with a trailer. For HTTP/2.
    pub fn with_trailer(mut self, name: &'static str, value: &'static str) -> Self {
        self.trailers
            .get_or_insert_default()
            .append(name, HeaderValue::from_static(value));
        self.with_chunked_encoding()
    }

    /// Sends the request on a new connection, so that calls are distributed over Envoy's workers.
    pub async fn send_request(&self) -> Reply {
        let reply = self.send_request_with_client(&Client::new_http1()).await;
        reply.unwrap_or_else(|error| panic!("{} failed: {error:?}", self.request.uri()))
    }

    pub async fn send_request_with_client(&self, client: &Client) -> Result<Reply, Error> {
        let exchange = async {
            let (head, body) = self.open_stream(client).await?.into_parts();
            let body = body.collect().await?;
            let mut headers = head.headers;
            headers.extend(body.trailers().cloned().unwrap_or_default());
            Ok(Reply {
                status: head.status.as_u16(),
                headers,
                body: body.to_bytes(),
            })
        };
        tokio::time::timeout(REQUEST_TIMEOUT, exchange).await?
    }

    /// Sends the request and returns once the response headers arrive. The body is streamed.
    pub async fn open_stream(&self, client: &Client) -> Result<Response<Incoming>, Error> {
        let request = self.request.clone().map(|body| {
            if !self.is_chunked {
                return Full::new(body).boxed();
            }
            let chunks = body
                .chunks(16 << 10)
                .map(|chunk| Frame::data(body.slice_ref(chunk)));
            let frames: Vec<_> = chunks
                .chain(self.trailers.clone().map(Frame::trailers))
                .map(Ok)
                .collect();
            StreamBody::new(futures_util::stream::iter(frames)).boxed()
        });
        Ok(tokio::time::timeout(REQUEST_TIMEOUT, client.0.request(request)).await??)
    }
}

#[derive(Debug)]
pub struct Reply {
    pub status: u16,
    /// The headers and any trailers.
    pub headers: HeaderMap,
    pub body: Bytes,
}

impl Reply {
    pub fn get_header(&self, name: &str) -> &str {
        super::get_header(&self.headers, name)
    }

    pub fn to_text(&self) -> String {
        String::from_utf8_lossy(&self.body).into()
    }

    pub fn parse_json(&self) -> Value {
        serde_json::from_slice(&self.body).unwrap_or_else(|error| panic!("{error} in {self:?}"))
    }
}
