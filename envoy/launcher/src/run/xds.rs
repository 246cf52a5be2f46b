//! The server side of Envoy's REST xDS protocol, with long polling, on an abstract Unix socket.
//!
//! Such a socket has no file that a cleanup of `/tmp` could remove, and no key is ever written to
//! disk.

use std::convert::Infallible;
use std::io;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{self, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use serde_json::{Value, json};
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::watch;

/// How long a request waits for a new version. Envoy's own timeout must be longer.
pub const LONG_POLL_TIMEOUT: Duration = Duration::from_secs(30);
const ACCEPT_RETRY_DELAY: Duration = Duration::from_secs(1);

/// The resources of one type.
#[derive(Default)]
pub struct Subscription(watch::Sender<SubscriptionState>);

/// Versions start at 1.
#[derive(Default)]
struct SubscriptionState {
    resources: Vec<Value>,
    published_version: u64,
    sent_version: u64,
    /// The last version that Envoy accepted or rejected.
    processed_version: u64,
    accepted_version: u64,
}

impl Subscription {
    /// `build_resources` takes the new version.
    pub fn publish_resources(&self, build_resources: impl FnOnce(u64) -> Vec<Value>) {
        self.0.send_modify(|state| {
            state.published_version += 1;
            state.resources = build_resources(state.published_version);
        });
    }

    /// Waits until Envoy has processed the last published version, and returns whether it accepted
    /// it.
    pub async fn wait_for_acceptance(&self) -> bool {
        let mut receiver = self.0.subscribe();
        let state = receiver
            .wait_for(|state| state.processed_version == state.published_version)
            .await;
        state.is_ok_and(|state| state.accepted_version == state.published_version)
    }

    /// Envoy polls again once it has processed a response, and sends the last version that it
    /// accepted. Returns the next response, or `None` if there is no new version within
    /// [`LONG_POLL_TIMEOUT`].
    async fn poll_response(&self, accepted_version: u64) -> Option<String> {
        self.0.send_modify(|state| {
            state.processed_version = state.sent_version;
            state.accepted_version = accepted_version;
        });
        let mut receiver = self.0.subscribe();
        let new_version = receiver.wait_for(|state| state.published_version > state.sent_version);
        drop(
            tokio::time::timeout(LONG_POLL_TIMEOUT, new_version)
                .await
                .ok()?
                .ok()?,
        );
        let mut response = None;
        self.0.send_modify(|state| {
            state.sent_version = state.published_version;
            response = Some(json!({"version_info": state.sent_version.to_string(), "resources": state.resources}));
        });
        response.as_ref().map(Value::to_string)
    }
}

#[derive(Default)]
pub struct XdsServer {
    pub clusters: Subscription,
    pub filter: Subscription,
}

impl XdsServer {
    /// Serves until the process exits.
    pub fn spawn(socket_name: &str) -> io::Result<Arc<Self>> {
        let listener = net::UnixListener::bind_addr(&SocketAddr::from_abstract_name(socket_name)?)?;
        listener.set_nonblocking(true)?;
        let server = Arc::new(Self::default());
        tokio::spawn(
            server
                .clone()
                .accept_connections(UnixListener::from_std(listener)?),
        );
        Ok(server)
    }

    async fn accept_connections(self: Arc<Self>, listener: UnixListener) -> Infallible {
        loop {
            match listener.accept().await {
                Ok((stream, _)) if is_trusted_peer(&stream) => {
                    tokio::spawn(self.clone().serve_connection(stream));
                }
                Ok(_) => {}
                Err(error) => {
                    log!("cannot accept Envoy's xDS connection: {error}");
                    tokio::time::sleep(ACCEPT_RETRY_DELAY).await;
                }
            }
        }
    }

    async fn serve_connection(self: Arc<Self>, stream: UnixStream) -> hyper::Result<()> {
        let service = service_fn(|request| self.handle_request(request));
        http1::Builder::new()
            .serve_connection(TokioIo::new(stream), service)
            .await
    }

    async fn handle_request(&self, request: Request<Incoming>) -> Result<Response<String>> {
        let subscription = match request.uri().path() {
            "/v3/discovery:clusters" => &self.clusters,
            "/v3/discovery:extension_configs" => &self.filter,
            _ => {
                return Ok(Response::builder()
                    .status(StatusCode::NOT_FOUND)
                    .body(String::new())?);
            }
        };
        let body: Value = serde_json::from_slice(&request.into_body().collect().await?.to_bytes())?;
        let accepted_version = body["version_info"]
            .as_str()
            .map_or(Ok(0), str::parse)
            .context("version_info")?;
        Ok(match subscription.poll_response(accepted_version).await {
            Some(response) => Response::new(response),
            None => Response::builder()
                .status(StatusCode::NOT_MODIFIED)
                .body(String::new())?,
        })
    }
}

/// An abstract socket has no permissions, and the filter contains keys. So the peer must have the
/// launcher's user and be visible in its PID namespace, which another container of the pod is not.
fn is_trusted_peer(stream: &UnixStream) -> bool {
    let user_id = rustix::process::geteuid().as_raw();
    stream
        .peer_cred()
        .is_ok_and(|peer| peer.uid() == user_id && peer.pid().is_some_and(|pid| pid > 0))
}
