//! The rendered pods, run in real Envoy between the stand-ins.

use futures_util::future::join_all;
use harness::envoy::bootstrap::{find_item_by_name, get_clusters_mut, merge_json};
use harness::envoy::{Envoy, LaunchConfig, Signal, build_program_command};
use harness::kubernetes::{Node, Release, as_items, as_text, find_container};
use serde_json::{Value, json};
use stand_ins::glassray::{self, Glassray, IngestOptions};
use stand_ins::http::{build_url, find_free_port};
use stand_ins::runtime::{self, Runtime};
use stand_ins::turn::{Turn, TurnGenerator, TurnShape};
use stand_ins::wait::wait_until;

struct TestDeployment {
    node: Node,
    ingest: Glassray,
    runtime: Runtime,
}

/// Disables backfill, which would mask span loss.
fn build_release(mode: &str) -> Release {
    Release::new(mode).with_values(
        json!({"runtime": {"backfill": false}, "config": {"assemble": {"settle": "2s"}}}),
    )
}

impl TestDeployment {
    async fn new(mode: &str, key: &str) -> Self {
        let mut node = Node::new(build_release(mode).render_chart_with_runtime(false));
        node.set_secret("wholetrace", &[("GLASSRAY_API_KEY", key)]);
        Self {
            node,
            ingest: Glassray::start_server(IngestOptions::default()).await,
            runtime: Runtime::start_server(find_free_port()).await,
        }
    }

    fn get_workload(&self, name: &str) -> Value {
        self.node
            .objects
            .get(
                if name.ends_with("assemblers") {
                    "StatefulSet"
                } else {
                    "Deployment"
                },
                name,
            )
            .clone()
    }

    fn create_pod(&mut self, workload: &str, suffix: usize) -> LaunchConfig {
        let launch = self.node.create_pod(
            &self.get_workload(workload),
            &format!("{workload}-{suffix}"),
        );
        launch.with_upstreams(self.runtime.port, self.ingest.port)
    }

    /// Returns the edge and the assemblers.
    async fn start_proxy(
        &mut self,
        replicas: usize,
        configure_edge: fn(LaunchConfig) -> LaunchConfig,
    ) -> (Envoy, Vec<Envoy>) {
        let mut launches: Vec<_> = (0..replicas)
            .map(|index| self.create_pod("wholetrace-assemblers", index))
            .collect();
        let ports: Vec<_> = launches.iter().map(|launch| launch.ports.otlp).collect();
        launches.push(configure_edge(self.create_pod("wholetrace-edges", 0)));
        let mut pods = join_all(
            launches
                .into_iter()
                .map(async |launch| Envoy::start_process(&launch.with_assemblers(&ports)).await),
        )
        .await;
        for pod in &pods {
            wait_for_healthy_members(pod, replicas).await;
        }
        (pods.pop().unwrap(), pods)
    }

    /// Exports the turns' roots, and asserts that each turn is complete, in one push and under no
    /// other id.
    async fn complete_turns(&self, proxy: &Envoy, turns: &[Turn]) {
        proxy
            .export_spans(
                &turns
                    .iter()
                    .map(|turn| turn.root().clone())
                    .collect::<Vec<_>>(),
            )
            .await;
        wait_until("complete turns", async || {
            self.ingest.lock_store().count_complete_turns(turns) == turns.len()
        })
        .await;
        let store = self.ingest.lock_store();
        assert_eq!(store.violations, [""; 0]);
        assert_eq!(
            store.push_span_counts.values().map(Vec::len).sum::<usize>(),
            turns.len()
        );
    }
}

async fn wait_for_healthy_members(proxy: &Envoy, count: usize) {
    wait_until("the assemblers", async || {
        proxy
            .get_stat("cluster.assemblers.membership_healthy")
            .await
            == count as u64
    })
    .await;
}

/// Exports all but the roots.
async fn export_open_turns(proxy: &Envoy) -> Vec<Turn> {
    let turns = TurnGenerator::new(1).generate_turns(100, &TurnShape::default());
    proxy
        .export_spans(
            &turns
                .iter()
                .flat_map(|turn| turn.steps().to_vec())
                .collect::<Vec<_>>(),
        )
        .await;
    turns
}

#[tokio::test]
async fn scale_down_transfers_buffered_spans() {
    let mut deployment = TestDeployment::new("proxy", glassray::KEY).await;
    let (edge, mut assemblers) = deployment.start_proxy(3, |edge| edge).await;
    let turns = export_open_turns(&edge).await;
    // OrderedReady termination: the highest ordinal first, and the next as soon as it has exited.
    for terminating_replica in assemblers[1..].iter_mut().rev() {
        wait_until("the assembler to hold spans", async || {
            terminating_replica.get_metric("spans_held").await > 0
        })
        .await;
        assert!(
            terminating_replica
                .signal_launcher_and_wait(Signal::TERM)
                .await
                .success(),
            "{}",
            terminating_replica.read_log()
        );
    }
    assemblers[0]
        .wait_for_metric(
            "spans_held",
            turns.iter().map(|turn| turn.steps().len()).sum(),
        )
        .await;
    deployment.complete_turns(&edge, &turns).await;
}

#[tokio::test]
async fn assembler_journal_survives_pod_replacement() {
    let mut deployment = TestDeployment::new("proxy", glassray::KEY).await;
    let (edge, mut assemblers) = deployment.start_proxy(1, |edge| edge).await;
    let turns = export_open_turns(&edge).await;
    assert!(
        assemblers[0]
            .signal_launcher_and_wait(Signal::TERM)
            .await
            .success(),
        "{}",
        assemblers[0].read_log()
    );
    let launch = deployment
        .create_pod("wholetrace-assemblers", 0)
        .with_assemblers(&[assemblers[0].ports.otlp]);
    assemblers[0] = Envoy::start_process(&launch).await;
    wait_for_healthy_members(&edge, 1).await;
    deployment.complete_turns(&edge, &turns).await;
}

#[tokio::test]
async fn sidecar_journal_survives_pod_replacement() {
    let mut deployment = TestDeployment::new("sidecar", glassray::KEY).await;
    let mut sidecar = Envoy::start_process(&deployment.create_pod("nylorun-runtime", 1)).await;
    let turns = export_open_turns(&sidecar).await;
    sidecar.kill_processes();
    let sidecar = Envoy::start_process(&deployment.create_pod("nylorun-runtime", 2)).await;
    deployment.complete_turns(&sidecar, &turns).await;
}

#[tokio::test]
async fn key_and_config_updates_reach_running_pods() {
    let mut deployment = TestDeployment::new("proxy", "a-wrong-key").await;
    let (edge, _assemblers) = deployment.start_proxy(1, |edge| edge).await;
    let turn = TurnGenerator::new(1).generate_turn(&TurnShape::default());
    edge.export_spans(&turn.spans).await;
    wait_until("a refusal", async || {
        deployment
            .ingest
            .lock_store()
            .attempts
            .iter()
            .any(|attempt| attempt.status == 401)
    })
    .await;

    let upgraded_release = build_release("proxy").with_values(
        json!({"config": {"propagate": {"tags": {"glassray.flow": {"value": "new"}}}}}),
    );
    deployment.node.objects = upgraded_release
        .render_chart()
        .concat_objects(deployment.node.objects);
    deployment
        .node
        .set_secret("wholetrace", &[("GLASSRAY_API_KEY", glassray::KEY)]);
    for name in ["wholetrace-assemblers", "wholetrace-edges"] {
        deployment
            .node
            .sync_volumes(&deployment.get_workload(name), &format!("{name}-0"));
    }
    wait_until("delivery of the backlog", async || {
        deployment
            .ingest
            .lock_store()
            .has_spans(&turn.trace_id, &turn.spans)
    })
    .await;
    let mut sessions = (0..).map(|number| format!("s{number}"));
    wait_until("a turn with the new tag", async || {
        let session = sessions.next().unwrap();
        assert_eq!(
            runtime::build_message_call(edge.ports.public_port, &session)
                .send_request()
                .await
                .status,
            200
        );
        edge.export_spans(&deployment.runtime.list_turns(&session)[0].spans)
            .await;
        deployment
            .ingest
            .lock_store()
            .traces
            .values()
            .any(|trace| trace.get_tag("glassray.flow") == "new")
    })
    .await;
}

/// Istio calls a TCP port over HTTP/1.1, and a waypoint hashes the addresses of its tunnels and not
/// of the pods.
#[tokio::test]
async fn owner_mismatch_keeps_turns_complete() {
    let mut deployment = TestDeployment::new("proxy", glassray::KEY).await;
    let emulate_waypoint = |edge: LaunchConfig| {
        edge.with_bootstrap_patch(|bootstrap| {
            let changes = json!({"typed_extension_protocol_options": null, "maglev_lb_config": {"table_size": 251}});
            merge_json(find_item_by_name(get_clusters_mut(bootstrap), "assemblers"), &changes);
        })
    };
    let (edge, assemblers) = deployment.start_proxy(2, emulate_waypoint).await;
    deployment
        .complete_turns(&edge, &export_open_turns(&edge).await)
        .await;
    // The ports determine which of the two assemblers received the other's traces.
    let count_rehomed_spans = async || {
        assemblers[0].get_metric("spans_rehomed").await
            + assemblers[1].get_metric("spans_rehomed").await
    };
    wait_until("spans to be forwarded", async || {
        count_rehomed_spans().await > 0
    })
    .await;
}

#[tokio::test]
async fn helm_test_requires_valid_key() {
    for (key, status) in [(glassray::KEY, 0), ("a-wrong-key", 1)] {
        let mut deployment = TestDeployment::new("proxy", key).await;
        let (_edge, assemblers) = deployment.start_proxy(1, |edge| edge).await;
        // Once an export is acknowledged, the journal has been loaded.
        export_open_turns(&assemblers[0]).await;
        let check_container = find_container(
            deployment.node.objects.get("Pod", "wholetrace-check-0"),
            "check",
        );
        let [_, arguments @ .., _address] = as_items(&check_container["command"]) else {
            panic!("{check_container}")
        };
        let mut command = tokio::process::Command::from(build_program_command());
        command
            .args(arguments.iter().map(as_text))
            .arg(build_url(assemblers[0].ports.otlp, ""));
        let output = command
            .envs(deployment.node.resolve_variables(check_container, "pod"))
            .output()
            .await
            .unwrap();
        assert_eq!(output.status.code(), Some(status), "{output:?}");
    }
}
