//! A stand-in for Glassray's ingest, in which the latest push of a trace id replaces the one
//! before, or is merged with it.

mod decode;
mod store;
mod trace;

use std::io;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use bytes::Bytes;
use hyper::{Request, Response};
use prost::Message;
pub use store::{IngestAttempt, IngestStore};
pub use trace::StoredTrace;

use crate::http::{self, Body, Handler, Server, TlsIdentity, build_response};
use crate::otlp::{ExportReply, ExportTracePartialSuccess, Id, JSON};

pub const INGEST_PATH: &str = "/api/public/otel/v1/traces";
pub const KEY: &str = "stand-in-glassray-key";

#[derive(Clone, Copy, Debug)]
pub enum IngestFault {
    /// Responds with this status and stores nothing.
    Status(u16),
    /// Responds with 200 with a web page, as a gateway in front of it might, and stores nothing.
    LoginPage,
    /// Responds with 429 with this many seconds in `Retry-After`.
    RetryAfter(u64),
    /// Stores the push, then closes the connection without a response.
    DroppedResponse,
    /// Waits before it stores the push.
    Delay(Duration),
    /// Never responds, and stores the push after this delay, even if the client has disconnected.
    DelayedCommit(Duration),
    /// Stores the push, but reports this many spans as rejected.
    PartialRejection(i64),
    /// Reports this many spans as rejected, and stores nothing.
    FullRejection(i64),
}

type FaultInjector = Box<dyn FnMut(&[Id]) -> Option<IngestFault> + Send>;

/// A request over this size gets 413.
#[derive(Clone, Copy, Debug)]
pub enum RequestLimit {
    WireBytes(usize),
    DecompressedBytes(usize),
}

#[derive(Clone, Default)]
pub struct IngestOptions {
    /// Defaults to a free port.
    pub port: Option<u16>,
    pub tls: Option<TlsIdentity>,
    /// Behave as Coach, the vendor's local server: JSON only, a loopback `Host`, and a merge.
    pub emulates_coach: bool,
    /// Keep the stored spans whose ids a push lacks.
    pub merges_pushes: bool,
    /// Defaults to 4.5 MB, the limit in Glassray's SDK.
    pub request_limit: Option<RequestLimit>,
    /// Fill [`IngestStore::received_bytes`].
    pub records_bodies: bool,
}

pub struct Glassray {
    pub port: u16,
    server: Server,
    ingest: Arc<Ingest>,
}

struct Ingest {
    options: IngestOptions,
    store: Mutex<IngestStore>,
    fault_injector: Mutex<FaultInjector>,
}

impl Glassray {
    pub async fn start_server(options: IngestOptions) -> Self {
        let port = options.port.unwrap_or_else(http::find_free_port);
        let store = Mutex::new(IngestStore::new(
            options.merges_pushes || options.emulates_coach,
        ));
        let ingest = Arc::new(Ingest {
            options,
            store,
            fault_injector: Mutex::new(Box::new(|_| None)),
        });
        let server =
            Server::start_listener(port, ingest.options.tls.as_ref(), ingest.clone()).await;
        Self {
            port,
            server,
            ingest,
        }
    }

    pub fn build_ingest_url(&self) -> String {
        http::build_url(self.port, INGEST_PATH)
    }

    /// Closes the port and every connection. Stored traces are kept.
    pub async fn stop_server(&mut self) {
        self.server.stop_listener().await;
    }

    pub async fn resume_server(&mut self) {
        self.server = Server::start_listener(
            self.port,
            self.ingest.options.tls.as_ref(),
            self.ingest.clone(),
        )
        .await;
    }

    /// Calls `injector` with the trace ids of each later valid push, to select its fault.
    pub fn inject_faults(
        &self,
        injector: impl FnMut(&[Id]) -> Option<IngestFault> + Send + 'static,
    ) {
        *self.ingest.fault_injector.lock().unwrap() = Box::new(injector);
    }

    pub fn lock_store(&self) -> MutexGuard<'_, IngestStore> {
        self.ingest.store.lock().unwrap()
    }
}

impl Handler for Ingest {
    async fn handle_request(
        self: Arc<Self>,
        request: Request<Bytes>,
    ) -> io::Result<Response<Body>> {
        let is_check = http::is_check_request(request.headers());
        let mut attempt = IngestAttempt {
            received_at: Instant::now(),
            status: 200,
            headers: request.headers().clone(),
            trace_ids: Vec::new(),
        };
        if self.options.records_bodies {
            self.store
                .lock()
                .unwrap()
                .received_bytes
                .extend(decode::decompress_body(&request).unwrap_or_default());
        }
        let response = match decode::decode_traces(&request, &self.options) {
            Ok(traces) => {
                attempt.trace_ids = traces.iter().map(|trace| trace.id.clone()).collect();
                self.store.lock().unwrap().protobuf_bytes += traces
                    .iter()
                    .map(|trace| trace.protobuf_bytes)
                    .sum::<usize>();
                self.handle_push(traces, &attempt).await
            }
            Err(status) => Some(build_error_response(status)),
        };
        attempt.status = response
            .as_ref()
            .map_or(0, |response| response.status().as_u16());
        match is_check {
            true => self.store.lock().unwrap().check_count += 1,
            false => self.store.lock().unwrap().attempts.push(attempt),
        }
        response.ok_or(io::ErrorKind::ConnectionReset.into())
    }
}

impl Ingest {
    async fn handle_push(
        self: &Arc<Self>,
        traces: Vec<StoredTrace>,
        attempt: &IngestAttempt,
    ) -> Option<Response<Body>> {
        let fault = (!http::is_check_request(&attempt.headers))
            .then(|| self.fault_injector.lock().unwrap()(&attempt.trace_ids))
            .flatten();
        let mut reply = ExportReply::default();
        match fault {
            Some(IngestFault::Status(status)) => return Some(build_error_response(status)),
            Some(IngestFault::LoginPage) => {
                return Some(build_response(
                    200,
                    "text/html",
                    "<!DOCTYPE html><title>Sign in</title>",
                ));
            }
            Some(IngestFault::RetryAfter(seconds)) => {
                let mut response = build_error_response(429);
                response.headers_mut().insert("retry-after", seconds.into());
                return Some(response);
            }
            Some(IngestFault::Delay(delay)) => {
                self.store
                    .lock()
                    .unwrap()
                    .add_in_flight_traces(&attempt.trace_ids);
                tokio::time::sleep(delay).await;
                self.store
                    .lock()
                    .unwrap()
                    .remove_in_flight_traces(&attempt.trace_ids);
            }
            Some(IngestFault::DelayedCommit(delay)) => {
                let (ingest, trace_ids) = (self.clone(), attempt.trace_ids.clone());
                ingest
                    .store
                    .lock()
                    .unwrap()
                    .add_in_flight_traces(&trace_ids);
                // The server drops this request's future with its connection.
                tokio::spawn(async move {
                    tokio::time::sleep(delay).await;
                    let mut store = ingest.store.lock().unwrap();
                    store.remove_in_flight_traces(&trace_ids);
                    store.write_traces(traces);
                });
                return std::future::pending().await;
            }
            Some(
                IngestFault::PartialRejection(rejected_spans)
                | IngestFault::FullRejection(rejected_spans),
            ) => {
                reply.partial_success = Some(ExportTracePartialSuccess {
                    rejected_spans,
                    error_message: "over the plan's quota".into(),
                });
            }
            Some(IngestFault::DroppedResponse) | None => {}
        }
        if !matches!(fault, Some(IngestFault::FullRejection(_))) {
            self.store.lock().unwrap().write_traces(traces);
        }
        let media_type = http::get_header(&attempt.headers, "content-type");
        let body = match media_type {
            JSON => serde_json::to_vec(&reply).expect("cannot serialize the OTLP message"),
            _ => reply.encode_to_vec(),
        };
        (!matches!(fault, Some(IngestFault::DroppedResponse)))
            .then(|| build_response(200, media_type, body))
    }
}

fn build_error_response(status: u16) -> Response<Body> {
    build_response(status, JSON, r#"{"error":"refused"}"#)
}
