//! The systems under test, behind one interface.

use std::time::Duration;

use futures_util::future::join_all;
use harness::envoy::{Envoy, LaunchConfig, read_resident_bytes, resolve_project_path};
use serde_json::json;
use stand_ins::wait::wait_until;

use crate::collector::Collector;
use crate::exporter::Exporter;
use crate::input::WireFormat;
use crate::perf_map;
use crate::sink::Sink;
use crate::usage::read_cpu_micros;

/// The delay before a trace is sent, unless a trial needs a longer one.
pub const SEND_DELAY: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum OutputFormat {
    Protobuf,
    Json,
    /// Protobuf, 32 traces to a request.
    Batched,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Subject {
    Filter(OutputFormat),
    /// The default deployment: with the journal, in a directory that the launcher serves.
    Journaled,
    Collector(OutputFormat),
    /// With as many senders as wholetrace's maximum number of requests in flight. The default is
    /// 10.
    ConcurrentCollector,
    /// An edge in front of three assemblers.
    Forwarding,
}

/// The shipped config and number of workers, with no journal, and the sink as both the Runtime and
/// the ingest.
pub fn create_launch(role: &'static str, sink: &Sink) -> LaunchConfig {
    let mut launch = LaunchConfig::new(role).with_upstreams(sink.port, sink.port);
    launch.worker_count = 2;
    launch.with_config(json!({"assemble": {"settle": format!("{}ms", SEND_DELAY.as_millis())}}))
}

/// Replaces the module with the filter of `dev/bench/floor`, which makes only the host calls that
/// `calls` names.
pub fn with_floor_filter(launch: LaunchConfig, calls: &'static str) -> LaunchConfig {
    let module = resolve_project_path("target/bench/floor.wasm");
    launch.with_plugin_patch(move |plugin| {
        plugin["vm_config"]["code"]["local"]["filename"] = json!(module);
        plugin["configuration"]["value"] = json!(calls);
    })
}

pub async fn start_envoy(launch: &LaunchConfig) -> Envoy {
    let envoy = Envoy::start_process(launch).await;
    perf_map::write_perf_map(envoy.get_envoy_pid());
    envoy
}

pub enum RunningSubject {
    /// The first receives the exports.
    Envoys(Vec<Envoy>),
    Collector(Collector),
}

impl Subject {
    /// `hold_duration` is how long the subject must be able to hold a large number of open turns.
    pub async fn start(self, sink: &Sink, hold_duration: Option<Duration>) -> RunningSubject {
        match self {
            Self::Collector(output) => {
                let wait_duration = hold_duration.unwrap_or(SEND_DELAY);
                RunningSubject::Collector(
                    Collector::start(&sink.url(), output == OutputFormat::Json, wait_duration, 10)
                        .await,
                )
            }
            Self::ConcurrentCollector => RunningSubject::Collector(
                Collector::start(&sink.url(), false, SEND_DELAY, 512).await,
            ),
            Self::Journaled => RunningSubject::Envoys(vec![
                start_envoy(&create_launch("sidecar", sink).with_journal()).await,
            ]),
            Self::Filter(output) => {
                let ingest = match output {
                    OutputFormat::Protobuf => json!({}),
                    OutputFormat::Json => json!({"encoding": "json"}),
                    OutputFormat::Batched => json!({"traces_per_request": 32}),
                };
                let config_patch = json!({"ingest": ingest, "assemble": {"memory": hold_duration.map(|_| "768MiB")}});
                RunningSubject::Envoys(vec![
                    start_envoy(&create_launch("sidecar", sink).with_config(config_patch)).await,
                ])
            }
            Self::Forwarding => {
                let assemblers = [(); 3].map(|()| create_launch("assembler", sink));
                let ports = assemblers.each_ref().map(|assembler| assembler.ports.otlp);
                let mut envoys =
                    join_all(assemblers.map(async |assembler| {
                        start_envoy(&assembler.with_assemblers(&ports)).await
                    }))
                    .await;
                for envoy in &envoys {
                    let is_ready = async || {
                        envoy
                            .get_stat("cluster.assemblers.membership_healthy")
                            .await
                            == ports.len() as u64
                    };
                    wait_until("healthy assemblers", is_ready).await;
                }
                envoys.insert(
                    0,
                    start_envoy(&create_launch("edge", sink).with_assemblers(&ports)).await,
                );
                RunningSubject::Envoys(envoys)
            }
        }
    }
}

impl RunningSubject {
    pub fn create_exporter(&self, wire: WireFormat) -> Exporter {
        match self {
            Self::Envoys(envoys) => Exporter::from_envoy(wire, &envoys[0]),
            Self::Collector(collector) => {
                Exporter::new(wire, collector.http_port, collector.grpc_port)
            }
        }
    }

    /// The sum of `usage` over its processes.
    fn sum_usage(&self, measure_usage: fn(u32) -> f64) -> f64 {
        match self {
            Self::Envoys(envoys) => envoys
                .iter()
                .flat_map(|envoy| [envoy.launcher_pid(), envoy.get_envoy_pid()])
                .map(measure_usage)
                .sum(),
            Self::Collector(collector) => {
                measure_usage(collector.process.id().expect("the Collector exited"))
            }
        }
    }

    pub fn measure_cpu(&self) -> f64 {
        self.sum_usage(read_cpu_micros)
    }

    pub fn measure_resident_bytes(&self) -> f64 {
        self.sum_usage(|pid| read_resident_bytes(pid) as f64)
    }
}
