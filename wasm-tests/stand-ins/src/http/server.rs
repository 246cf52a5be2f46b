use std::io;
use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::service::service_fn;
use hyper::{Request, Response, body::Incoming};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use hyper_util::server::conn::auto;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpListener;
use tokio::task::JoinSet;

use super::{Body, TlsIdentity};

/// Approximately Node's keep-alive timeout.
const IDLE_TIMEOUT: Duration = Duration::from_secs(5);

pub trait Handler: Send + Sync + 'static {
    /// Answers a request whose body has been read. An error drops the connection with no reply.
    fn handle_request(
        self: Arc<Self>,
        request: Request<Bytes>,
    ) -> impl Future<Output = io::Result<Response<Body>>> + Send;
}

/// Serves HTTP/1.1 and HTTP/2 on loopback. Dropping it closes the port and every connection.
pub struct Server(JoinSet<()>);

impl Server {
    pub async fn start_listener(
        port: u16,
        tls: Option<&TlsIdentity>,
        handler: Arc<impl Handler>,
    ) -> Self {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, port)).await;
        let listener =
            listener.unwrap_or_else(|error| panic!("cannot listen on port {port}: {error}"));
        let tls = tls.map(|identity| identity.acceptor.clone());
        let mut task = JoinSet::new();
        task.spawn(async move {
            let mut connections = JoinSet::new();
            loop {
                let (stream, _) = listener.accept().await.expect("cannot accept a connection");
                let (tls, handler) = (tls.clone(), handler.clone());
                connections.spawn(async move {
                    stream.set_nodelay(true)?;
                    match tls {
                        Some(tls) => serve_connection(tls.accept(stream).await?, handler).await,
                        None => serve_connection(stream, handler).await,
                    }
                });
                while connections.try_join_next().is_some() {}
            }
        });
        Self(task)
    }

    /// Returns once the port is closed.
    pub async fn stop_listener(&mut self) {
        self.0.shutdown().await;
    }
}

async fn serve_connection(
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    handler: Arc<impl Handler>,
) -> io::Result<()> {
    let service = service_fn(move |request: Request<Incoming>| {
        let handler = handler.clone();
        async move {
            let (head, body) = request.into_parts();
            let body = body.collect().await.map_err(io::Error::other)?.to_bytes();
            handler
                .handle_request(Request::from_parts(head, body))
                .await
        }
    });
    let mut builder = auto::Builder::new(TokioExecutor::new());
    builder
        .http1()
        .timer(TokioTimer::new())
        .header_read_timeout(IDLE_TIMEOUT);
    builder
        .serve_connection(TokioIo::new(stream), service)
        .await
        .map_err(io::Error::other)
}

pub fn build_response(status: u16, content_type: &str, body: impl Into<Bytes>) -> Response<Body> {
    let response = Response::builder()
        .status(status)
        .header("content-type", content_type);
    response
        .body(Full::new(body.into()).boxed())
        .expect("the response is valid")
}
