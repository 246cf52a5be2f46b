//! Several proxies that forward to one another.

use futures_util::future::join_all;
use harness::envoy::bootstrap::set_small_buffers;
use harness::envoy::{Discovery, Envoy, LaunchConfig, Signal};
use stand_ins::glassray::{Glassray, IngestOptions};
use stand_ins::http::find_free_port;
use stand_ins::runtime::Runtime;
use stand_ins::wait::wait_until;

use crate::fixture::build_launch_config;

pub struct Fleet {
    pub edges: Vec<Envoy>,
    pub owners: Vec<Envoy>,
    pub ingest: Glassray,
    pub runtime: Runtime,
}

impl Fleet {
    /// Starts `edges` edges with 32 KiB buffers, and `owners` proxies of `role` that hold traces.
    pub async fn start_proxies(
        edges: usize,
        owners: usize,
        role: &'static str,
        configure_launch: impl Fn(LaunchConfig) -> LaunchConfig,
    ) -> Self {
        let (ingest, runtime) = (
            Glassray::start_server(IngestOptions::default()).await,
            Runtime::start_server(find_free_port()).await,
        );
        let owners: Vec<_> = (0..owners)
            .map(|_| build_member_launch(role, &runtime, &ingest))
            .collect();
        let edges: Vec<_> = (0..edges)
            .map(|_| {
                build_member_launch("edge", &runtime, &ingest)
                    .with_bootstrap_patch(set_small_buffers)
            })
            .collect();
        let ports: Vec<_> = owners.iter().map(|owner| owner.ports.otlp).collect();
        let start_envoy = async |launch: LaunchConfig| {
            Envoy::start_process(&configure_launch(launch.with_assemblers(&ports))).await
        };
        let owners = join_all(owners.into_iter().map(&start_envoy)).await;
        let edges = join_all(edges.into_iter().map(&start_envoy)).await;
        wait_for_healthy_members(edges.iter().chain(&owners), ports.len()).await;
        Self {
            edges,
            owners,
            ingest,
            runtime,
        }
    }
}

pub fn build_member_launch(
    role: &'static str,
    runtime: &Runtime,
    ingest: &Glassray,
) -> LaunchConfig {
    let mut launch = build_launch_config(role, runtime, ingest)
        .with_env("WHOLETRACE_TOKEN", "fleet-token")
        .with_discovery(Discovery::Assemblers);
    launch.worker_count = 2;
    launch
}

/// Configures the proxy as the only assembler, so that it accepts spans forwarded by an edge.
pub fn configure_as_only_assembler(launch: LaunchConfig) -> LaunchConfig {
    let port = launch.ports.otlp;
    launch.with_assemblers(&[port])
}

pub async fn wait_for_healthy_members(
    proxies: impl Iterator<Item = &Envoy>,
    expected_count: usize,
) {
    for proxy in proxies {
        wait_until(
            &format!("{expected_count} healthy assemblers"),
            async || {
                proxy
                    .get_stat("cluster.assemblers.membership_healthy")
                    .await
                    == expected_count as u64
            },
        )
        .await;
    }
}

/// Stops one assembler as the launcher does, and starts it again.
pub async fn restart_assembler(edges: &[Envoy], owners: &mut [Envoy], index: usize) {
    owners[index]
        .send_admin_request("POST", "/healthcheck/fail")
        .await;
    wait_for_healthy_members(edges.iter().chain(&*owners), owners.len() - 1).await;
    let reply = owners[index]
        .build_call("POST", "/wholetrace/flush?stopping")
        .send_request()
        .await;
    assert_eq!(reply.status, 200, "{reply:?}");
    owners[index].signal_envoy_and_wait(Signal::TERM).await;
    owners[index] = Envoy::start_process(&owners[index].launch).await;
    wait_for_healthy_members(edges.iter().chain(&*owners), owners.len()).await;
}

/// Starts an additional assembler, then publishes it to each proxy sequentially.
pub async fn add_assembler(edges: &[Envoy], owners: &mut Vec<Envoy>, new_member: LaunchConfig) {
    let ports: Vec<_> = owners
        .iter()
        .map(|owner| owner.ports.otlp)
        .chain([new_member.ports.otlp])
        .collect();
    let new_member = Envoy::start_process(&new_member.with_assemblers(&ports)).await;
    for proxy in edges.iter().chain(&*owners) {
        proxy
            .push_config(&proxy.launch.clone().with_assemblers(&ports))
            .await;
    }
    owners.push(new_member);
    wait_for_healthy_members(edges.iter().chain(&*owners), ports.len()).await;
}
