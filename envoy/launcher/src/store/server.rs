//! `PUT`, `GET` and `DELETE` of `/<name>`.
//!
//! Each connection has a thread that does its own file I/O. Envoy keeps a few connections open, and
//! so a body goes from socket to file with no transfer between threads, and is never fully
//! buffered.

use std::convert::Infallible;
use std::fs::File;
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Duration;

use http_body_util::combinators::BoxBody;
use http_body_util::{BodyExt, StreamBody};
use hyper::body::{Bytes, Frame, Incoming};
use hyper::header::{ALLOW, CONTENT_LENGTH, HeaderValue, IF_NONE_MATCH, RETRY_AFTER};
use hyper::service::service_fn;
use hyper::{Method, Request, StatusCode};
use hyper_util::rt::TokioIo;

use super::objects::{ObjectDirectory, ObjectName};

const CHUNK_BYTES: usize = 256 << 10;

type Response = hyper::Response<BoxBody<Bytes, io::Error>>;

/// Which clients can connect to the socket.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ClientScope {
    /// Only the launcher's own Envoy, so its module can probe for a second writer less often.
    Exclusive,
    Shared,
}

struct ObjectServer {
    objects: ObjectDirectory,
    clients: ClientScope,
    /// Set from a failure until the next successful write, so that consecutive failures are logged
    /// once.
    is_failing: AtomicBool,
}

pub fn spawn_server(
    listener: UnixListener,
    objects: ObjectDirectory,
    clients: ClientScope,
) -> io::Result<()> {
    let server = Arc::new(ObjectServer {
        objects,
        clients,
        is_failing: AtomicBool::new(false),
    });
    let accept_connections = move || {
        for stream in listener.incoming() {
            let server = server.clone();
            if let Err(error) = stream.and_then(|stream| {
                thread::Builder::new().spawn(move || server.serve_connection(stream))
            }) {
                log!("the journal cannot accept a connection: {error}");
                thread::sleep(Duration::from_secs(1));
            }
        }
    };
    thread::Builder::new().spawn(accept_connections).map(drop)
}

impl ObjectServer {
    fn serve_connection(&self, stream: UnixStream) -> anyhow::Result<()> {
        stream.set_nonblocking(true)?;
        tokio::runtime::Builder::new_current_thread()
            .enable_io()
            .build()?
            .block_on(async {
                let stream = TokioIo::new(tokio::net::UnixStream::from_std(stream)?);
                let service = service_fn(async |request| {
                    Ok::<_, Infallible>(self.handle_request(request).await)
                });
                Ok(hyper::server::conn::http1::Builder::new()
                    .serve_connection(stream, service)
                    .await?)
            })
    }

    async fn handle_request(&self, request: Request<Incoming>) -> Response {
        let (head, mut body) = request.into_parts();
        let condition = head.headers.get(IF_NONE_MATCH);
        let result = match (
            &head.method,
            head.uri
                .path()
                .strip_prefix('/')
                .and_then(ObjectName::parse),
        ) {
            (_, None) => Ok(create_empty_response(StatusCode::BAD_REQUEST)),
            (&Method::PUT, _) if condition.is_some_and(|value| value != "*") => {
                Ok(create_empty_response(StatusCode::NOT_IMPLEMENTED))
            }
            (&Method::PUT, Some(name)) => {
                self.put_object(name, &mut body, condition.is_some()).await
            }
            (&Method::GET, Some(name)) => self
                .objects
                .open_object(name)
                .and_then(create_file_response),
            (&Method::DELETE, Some(name)) => self
                .objects
                .delete_object(name)
                .map(|()| create_empty_response(StatusCode::NO_CONTENT)),
            _ => Ok(with_header(
                create_empty_response(StatusCode::METHOD_NOT_ALLOWED),
                ALLOW,
                HeaderValue::from_static("PUT, GET, DELETE"),
            )),
        };
        // A response before the end of the request body would reach the module as a stream reset.
        while let Some(Ok(_)) = body.frame().await {}
        result.unwrap_or_else(|error| match error.kind() {
            ErrorKind::NotFound if head.method == Method::GET => self.create_not_found_response(),
            ErrorKind::AlreadyExists => create_empty_response(StatusCode::PRECONDITION_FAILED),
            ErrorKind::StorageFull | ErrorKind::QuotaExceeded | ErrorKind::FileTooLarge => {
                self.report_failure(StatusCode::INSUFFICIENT_STORAGE, &error)
            }
            _ => self.report_failure(StatusCode::INTERNAL_SERVER_ERROR, &error),
        })
    }

    async fn put_object(
        &self,
        name: ObjectName<'_>,
        body: &mut Incoming,
        create_only: bool,
    ) -> io::Result<Response> {
        let mut temp_file = self.objects.create_temp_file()?;
        while let Some(frame) = body.frame().await {
            let Ok(frame) = frame else {
                return Ok(create_empty_response(StatusCode::BAD_REQUEST));
            };
            temp_file
                .as_file_mut()
                .write_all(&frame.into_data().unwrap_or_default())?;
        }
        self.objects.commit_object(temp_file, name, create_only)?;
        self.is_failing.store(false, Ordering::Relaxed);
        Ok(create_empty_response(StatusCode::OK))
    }

    fn create_not_found_response(&self) -> Response {
        match self.clients {
            ClientScope::Exclusive => with_header(
                create_empty_response(StatusCode::NOT_FOUND),
                RETRY_AFTER,
                HeaderValue::from_static("3"),
            ),
            ClientScope::Shared => create_empty_response(StatusCode::NOT_FOUND),
        }
    }

    fn report_failure(&self, status: StatusCode, error: &io::Error) -> Response {
        if !self.is_failing.swap(true, Ordering::Relaxed) {
            log!(
                "the journal in {} fails: {error}",
                self.objects.path.display()
            );
        }
        create_empty_response(status)
    }
}

fn create_file_response(mut file: File) -> io::Result<Response> {
    let size = file.metadata()?.len();
    let chunks = std::iter::from_fn(move || {
        let mut chunk = Vec::with_capacity(CHUNK_BYTES);
        let read_result = (&mut file).take(CHUNK_BYTES as u64).read_to_end(&mut chunk);
        read_result
            .map(|byte_count| (byte_count > 0).then(|| Frame::data(chunk.into())))
            .transpose()
    });
    let body = StreamBody::new(futures_util::stream::iter(chunks)).boxed();
    Ok(with_header(
        Response::new(body),
        CONTENT_LENGTH,
        size.into(),
    ))
}

fn create_empty_response(status: StatusCode) -> Response {
    let mut response = Response::default();
    *response.status_mut() = status;
    response
}

fn with_header(
    mut response: Response,
    name: hyper::header::HeaderName,
    value: HeaderValue,
) -> Response {
    response.headers_mut().insert(name, value);
    response
}
