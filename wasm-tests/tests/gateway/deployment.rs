//! The chart installed by Helm, with its pods and the gateway's running between the stand-ins.

use std::sync::Arc;
use std::time::Duration;

use harness::envoy::{Envoy, LaunchConfig, Signal};
use harness::kubernetes::{Node, RUNTIME_CHART, Release, build_tool_command};
use serde_json::json;
use stand_ins::glassray::{self, Glassray, IngestOptions};
use stand_ins::http::{Server, build_url, find_free_port};
use stand_ins::runtime::{self, ExportTarget, Runtime};
use stand_ins::wait::wait_until;
use tokio::net::{TcpListener, TcpStream};

use crate::api::{POD_ADDRESS, get_objects, run_command_line, set_endpoint, upgrade_release};
use crate::proxy::Proxy;
use crate::registry::{self, Registry};

pub const REPLICA_COUNT: usize = 2;
pub const ORIGIN: &str = "https://app.example.com";

pub struct TestDeployment {
    pub release: Release,
    pub proxy: Proxy,
    pub assemblers: Vec<Envoy>,
    pub ingest: Glassray,
    pub runtime: Runtime,
    pub node: Node,
    _registry: Server,
}

impl TestDeployment {
    /// Starts without a pull secret, and without backfill, which would mask span loss.
    pub async fn start_deployment() -> Self {
        let routes = std::fs::read_to_string("/proc/net/route").unwrap();
        assert!(
            routes.lines().count() <= 1 && std::fs::exists("/sds").unwrap(),
            "run ./build.sh test gateway"
        );
        let _registry = Server::start_listener(registry::PORT, None, Arc::new(Registry)).await;
        let (ingest, mut runtime) = (
            Glassray::start_server(IngestOptions::default()).await,
            Runtime::start_server(find_free_port()).await,
        );
        tokio::spawn(forward_connections(
            TcpListener::bind((POD_ADDRESS, 4000)).await.unwrap(),
            runtime.port,
        ));

        let host = format!("localhost:{}", registry::PORT);
        run_command_line(
            "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=localhost -addext \
             subjectAltName=DNS:localhost -keyout /key -out /cert",
        );
        run_command_line(
            "kubectl create secret tls wholetrace-tls -n nylorun --key /key --cert /cert",
        );
        run_command_line(&format!(
            "kubectl create secret generic wholetrace -n nylorun --from-literal \
             GLASSRAY_API_KEY={}",
            glassray::KEY
        ));
        run_command_line(&format!(
            "kubectl create secret docker-registry registry -n nylorun --docker-server {host} \
             --docker-username test --docker-password test"
        ));
        run_command_line(&format!("helm install nylorun {RUNTIME_CHART} -n nylorun"));
        set_endpoint("nylorun-runtime", "api", 4000, false);
        let release = Release::new("envoy-gateway").with_values(json!({
            "image": {"repository": format!("{host}/wholetrace")},
            "assemblers": {"replicas": REPLICA_COUNT},
            "runtime": {"backfill": false},
            "corsOrigins": [ORIGIN],
            "config": {"assemble": {"settle": "2s"}},
        }));
        upgrade_release(&release);

        let node = Node::new(get_objects("nylorun", "statefulsets,configmaps,secrets"));
        let token = Some(node.get_secret("wholetrace-token", "WHOLETRACE_TOKEN"));
        runtime.start_exporter(ExportTarget {
            url: build_url(4318, "/v1/traces"),
            token,
            batch_delay: Duration::from_millis(200),
        });
        let proxy = Proxy::start_gateway().await;
        let mut deployment = Self {
            release,
            proxy,
            assemblers: Vec::new(),
            ingest,
            runtime,
            node,
            _registry,
        };
        for launch in deployment.build_launches() {
            deployment
                .assemblers
                .push(Envoy::start_process(&launch).await);
            set_endpoint("wholetrace", "otlp-http", launch.ports.otlp, false);
        }
        wait_until("the gateway to serve", async || {
            run_curl("/health", &[]).await.contains(" 200")
        })
        .await;
        wait_until("the gateway to discover the assemblers", async || {
            deployment.proxy.count_healthy_assemblers().await == REPLICA_COUNT
        })
        .await;
        deployment
    }

    fn build_launches(&mut self) -> Vec<LaunchConfig> {
        let launches: Vec<_> = (0..REPLICA_COUNT)
            .map(|index| create_assembler_pod(&mut self.node, index))
            .collect();
        let addresses: Vec<_> = launches
            .iter()
            .map(|launch| format!("{POD_ADDRESS}:{}", launch.ports.otlp))
            .collect();
        let set_addresses = |launch: LaunchConfig| {
            let launch = launch
                .with_upstreams(self.runtime.port, self.ingest.port)
                .with_env("WHOLETRACE_OTLP_ADDRESS", "0.0.0.0");
            launch.with_env("WHOLETRACE_ASSEMBLERS", addresses.join(","))
        };
        launches.into_iter().map(set_addresses).collect()
    }
}

fn create_assembler_pod(node: &mut Node, index: usize) -> LaunchConfig {
    let workload = node
        .objects
        .get("StatefulSet", "wholetrace-assemblers")
        .clone();
    node.create_pod(&workload, &format!("wholetrace-assemblers-{index}"))
}

/// Replaces a pod as Kubernetes does: marks it as terminating, sends SIGTERM, and reuses its volume
/// claim.
pub async fn restart_assembler(assembler: &mut Envoy, proxy: &Proxy) {
    set_endpoint("wholetrace", "otlp-http", assembler.ports.otlp, true);
    assert!(
        assembler
            .signal_launcher_and_wait(Signal::TERM)
            .await
            .success(),
        "{}",
        assembler.read_log()
    );
    assembler.restart_process().await;
    set_endpoint("wholetrace", "otlp-http", assembler.ports.otlp, false);
    wait_until("the gateway to rediscover the assembler", async || {
        proxy.count_healthy_assemblers().await == REPLICA_COUNT
    })
    .await;
}

/// Returns the response headers of a request to the public listener.
pub async fn run_curl(path: &str, arguments: &[&str]) -> String {
    let mut curl = build_tool_command("curl");
    curl.args([
        "-s",
        "--max-time",
        "30",
        "--cacert",
        "/cert",
        "--dump-header",
        "-",
        "--output",
        "/dev/null",
    ]);
    curl.args([
        "-H",
        &format!("host: {}", runtime::HOST),
        &format!("https://localhost:8443{path}"),
    ])
    .args(arguments);
    String::from_utf8(
        tokio::process::Command::from(curl)
            .output()
            .await
            .unwrap()
            .stdout,
    )
    .unwrap()
}

/// The stand-in listens only on 127.0.0.1.
async fn forward_connections(listener: TcpListener, port: u16) {
    while let Ok((mut caller, _)) = listener.accept().await {
        let mut runtime = TcpStream::connect(("127.0.0.1", port)).await.unwrap();
        tokio::spawn(async move { tokio::io::copy_bidirectional(&mut caller, &mut runtime).await });
    }
}
