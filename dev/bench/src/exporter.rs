//! The sending side of a trial.

use bytes::Bytes;
use harness::envoy::Envoy;
use stand_ins::http::{self, Call, Client};

use crate::input::{TurnGroup, WireFormat};

const GRPC_PATH: &str = "/opentelemetry.proto.collector.trace.v1.TraceService/Export";

/// Posts one batch at a time on one connection, as the Runtime does.
pub struct Exporter {
    call: Call,
    client: Client,
}

impl Exporter {
    pub fn new(wire: WireFormat, http_port: u16, grpc_port: u16) -> Self {
        let post = Call::new_post(&http::build_url(http_port, "/v1/traces"))
            .with_header("content-type", wire.to_otlp_format().content_type());
        let call = match wire {
            WireFormat::Json | WireFormat::Protobuf => post,
            WireFormat::Gzip => post.with_header("content-encoding", "gzip"),
            WireFormat::Zstd => post.with_header("content-encoding", "zstd"),
            WireFormat::Grpc => Call::new_post(&http::build_url(grpc_port, GRPC_PATH))
                .with_header("content-type", "application/grpc")
                .with_header("te", "trailers"),
        };
        Self {
            call,
            client: if wire == WireFormat::Grpc {
                Client::new_http2()
            } else {
                Client::new_http1()
            },
        }
    }

    pub fn from_envoy(wire: WireFormat, envoy: &Envoy) -> Self {
        Self::new(wire, envoy.ports.otlp, envoy.ports.grpc)
    }

    pub fn with_header(&self, name: &'static str, value: &str) -> Self {
        Self {
            call: self.call.clone().with_header(name, value),
            client: self.client.clone(),
        }
    }

    pub async fn send_batch(&self, batch: &Bytes) {
        let reply = self
            .call
            .clone()
            .with_body(batch.clone())
            .send_request_with_client(&self.client)
            .await
            .expect("the export got no response");
        assert!(
            reply.status == 200 && ["", "0"].contains(&reply.get_header("grpc-status")),
            "an export was refused: {reply:?}"
        );
    }

    pub async fn send_steps(&self, groups: &[TurnGroup]) {
        for batch in groups.iter().flat_map(|group| &group.steps) {
            self.send_batch(batch).await;
        }
    }

    pub async fn send_roots(&self, groups: &[TurnGroup]) {
        for batch in groups.iter().flat_map(|group| &group.roots) {
            self.send_batch(batch).await;
        }
    }
}
