//! The OpenTelemetry Collector, tuned for the same workload, as the baseline.

use std::net::{Ipv4Addr, TcpStream};
use std::time::Duration;

use harness::envoy::resolve_project_path;
use serde_json::json;
use stand_ins::http::find_free_port;
use stand_ins::wait::wait_until;
use tokio::process::{Child, Command};

pub struct Collector {
    pub http_port: u16,
    pub grpc_port: u16,
    pub process: Child,
}

impl Collector {
    pub async fn start(
        sink_url: &str,
        is_json_output: bool,
        wait_duration: Duration,
        sender_count: usize,
    ) -> Self {
        let http_port = find_free_port();
        let grpc_port = find_free_port();
        let build_endpoint = |port| json!({"endpoint": format!("127.0.0.1:{port}")});
        let config = json!({
            "receivers": {"otlp": {"protocols": {"http": build_endpoint(http_port), "grpc": build_endpoint(grpc_port)}}},
            "processors": {"groupbytrace": {"wait_duration": format!("{}ms", wait_duration.as_millis())}},
            "exporters": {"otlp_http": {
                "traces_endpoint": sink_url,
                "encoding": if is_json_output { "json" } else { "proto" },
                "compression": "gzip",
                "compression_params": {"level": 1},
                // Go keeps 2 idle connections by default, fewer than `sender_count`, and would
                // reconnect constantly.
                "keepalive": {"max_idle_conns": 1000, "max_idle_conns_per_host": 1000},
                "sending_queue": {"queue_size": 1_000_000, "num_consumers": sender_count},
            }},
            "service": {
                "telemetry": {"metrics": {"level": "none"}, "logs": {"level": "error"}},
                "pipelines": {"traces": {"receivers": ["otlp"], "processors": ["groupbytrace"], "exporters": ["otlp_http"]}},
            },
        });
        let mut command = Command::new(resolve_project_path("target/peer/otelcol"));
        command
            .env_clear()
            .arg(format!("--config=yaml:{config}"))
            .kill_on_drop(true);
        let mut process = command
            .spawn()
            .expect("cannot run the Collector, which ./build.sh bench builds");
        wait_until("the Collector to start", async || {
            assert_eq!(
                process.try_wait().expect("cannot poll the Collector"),
                None,
                "the Collector exited"
            );
            [http_port, grpc_port]
                .iter()
                .all(|port| TcpStream::connect((Ipv4Addr::LOCALHOST, *port)).is_ok())
        })
        .await;
        Self {
            http_port,
            grpc_port,
            process,
        }
    }
}
