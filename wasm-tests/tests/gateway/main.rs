//! The chart under Envoy Gateway's real controller. `./build.sh test gateway` runs this in
//! namespaces of its own.

mod api;
mod deployment;
mod proxy;
mod registry;

use std::cell::Cell;
use std::time::Duration;

use deployment::{ORIGIN, TestDeployment, restart_assembler, run_curl};
use harness::kubernetes::Release;
use proxy::Proxy;
use serde_json::json;
use stand_ins::glassray::Glassray;
use stand_ins::http::{Call, build_url};
use stand_ins::runtime::{Runtime, TurnScript};
use stand_ins::turn::Turn;
use stand_ins::wait::wait_until;
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;
use tokio::time::{sleep, timeout};

const POLICIES: &str = "httproutes,envoyextensionpolicies,backendtrafficpolicies,\
                        clienttrafficpolicies,securitypolicies";
/// The missing-module alert depends on this metric.
const METRIC: &str = "\nwholetrace_spans_accepted";

/// One test, since there is one control plane and each step builds on the last.
#[tokio::test(flavor = "multi_thread")]
async fn chart_works_with_real_controller() {
    let mut deployment = TestDeployment::start_deployment().await;
    check_fail_open(&deployment).await;
    check_module_loads_with_pull_secret(&mut deployment).await;
    check_served_paths(&deployment).await;
    check_policy_change_and_restart(&mut deployment).await;
    assert!(
        !deployment
            .proxy
            .read_log()
            .contains("Uncaught RuntimeError"),
        "the module trapped"
    );
}

async fn check_fail_open(deployment: &TestDeployment) {
    let turn = start_turn(&deployment.runtime, "failed-open").await;
    assert_turns_are_complete(&deployment.ingest, &[turn]).await;
    let scrape = deployment.proxy.scrape_metrics().await;
    assert!(scrape.contains("envoy_server_live") && !scrape.contains(METRIC));
}

async fn check_module_loads_with_pull_secret(deployment: &mut TestDeployment) {
    deployment.release = deployment
        .release
        .clone()
        .with_values(json!({"imagePullSecrets": [{"name": "registry"}]}));
    set_tag(deployment.release.clone(), &deployment.proxy, "before").await;
    wait_until("the module's metrics", async || {
        deployment.proxy.scrape_metrics().await.contains(METRIC)
    })
    .await;
    assert_eq!(api::list_failed_conditions(POLICIES), [""; 0]);
}

async fn check_served_paths(deployment: &TestDeployment) {
    let (initial_bytes, mut uploads) = (deployment.proxy.read_memory_usage(), Vec::new());
    for path in ["/other", "/metrics", "/ready", "/v1/traces"] {
        let mut upload = TcpStream::connect(("127.0.0.1", 4318)).await.unwrap();
        let head = format!(
            "POST {path} HTTP/1.1\r\nhost: a\r\ncontent-length: {}\r\n\r\n",
            61 << 20
        );
        // Envoy may have responded and closed the connection, or have stopped reading it.
        _ = timeout(
            Duration::from_secs(10),
            upload.write_all(&[head.as_bytes(), &vec![0; 60 << 20]].concat()),
        )
        .await;
        uploads.push(upload);
    }
    let growth_mib = deployment
        .proxy
        .read_memory_usage()
        .saturating_sub(initial_bytes)
        >> 20;
    assert!(
        growth_mib < 30,
        "unfinished posts with no token hold {growth_mib} MiB"
    );
    assert_eq!(
        Call::new_get(&build_url(4318, "/metrics"))
            .send_request()
            .await
            .status,
        404
    );
    assert_eq!(
        Call::new_get(&build_url(4318, "/wholetrace/status"))
            .send_request()
            .await
            .status,
        401
    );

    let public_paths = [
        "/openapi.json",
        "/openapi/v1.json",
        "/.well-known/oauth-protected-resource/a",
        "/v1/webhooks/SECRET",
    ];
    for path in public_paths
        .into_iter()
        .chain(["/metrics", "/wholetrace/status"])
    {
        run_curl(path, &[]).await;
        let has_arrived = deployment
            .runtime
            .list_requests()
            .iter()
            .any(|request| request.uri().path() == path);
        assert_eq!(has_arrived, public_paths.contains(&path), "{path}");
    }
    let preflight = [
        "-XOPTIONS",
        &format!("-Horigin: {ORIGIN}"),
        "-Haccess-control-request-method: POST",
    ];
    assert!(
        run_curl("/v1/sessions", &preflight)
            .await
            .contains(&format!("access-control-allow-origin: {ORIGIN}"))
    );
    wait_until("the access log", async || {
        deployment.proxy.read_log().contains("Z] OPTIONS")
    })
    .await;
    assert!(!deployment.proxy.read_log().contains("SECRET"));
    assert!(
        !deployment
            .proxy
            .send_admin_request("/config_dump")
            .await
            .contains(
                &deployment
                    .node
                    .get_secret("wholetrace-token", "WHOLETRACE_TOKEN")
            )
    );
}

async fn check_policy_change_and_restart(deployment: &mut TestDeployment) {
    let TestDeployment {
        release,
        proxy,
        assemblers,
        ingest,
        runtime,
        ..
    } = deployment;
    let paused_sessions: Vec<_> = (0..40).map(|number| format!("paused-{number}")).collect();
    let mut turns = Vec::new();
    for session in &paused_sessions {
        runtime.set_script(
            session,
            TurnScript {
                pause_after_steps: Some(2),
                ..TurnScript::default()
            },
        );
        turns.push(start_turn(runtime, session).await);
    }
    for assembler in &*assemblers {
        wait_until("each assembler to hold open turns", async || {
            assembler.get_metric("spans_held").await > 0
        })
        .await;
        assert_eq!(
            assembler.get_metric("spans_rehomed").await,
            0,
            "the gateway and the assemblers agree on owners"
        );
    }

    let is_done = Cell::new(false);
    let load = async {
        while !is_done.get() {
            turns.push(start_turn(runtime, &format!("meanwhile-{}", turns.len())).await);
            sleep(Duration::from_millis(200)).await;
        }
    };
    tokio::join!(load, async {
        set_tag(release.clone(), proxy, "after").await;
        restart_assembler(&mut assemblers[1], proxy).await;
        is_done.set(true);
    });
    paused_sessions
        .iter()
        .for_each(|session| runtime.resume_turn(session));
    assert_turns_are_complete(ingest, &turns).await;

    let store = ingest.lock_store();
    let traces: Vec<_> = turns
        .iter()
        .map(|turn| &store.traces[&turn.trace_id])
        .collect();
    assert!(
        traces
            .iter()
            .all(|trace| trace.list_edge_spans().len() == 1),
        "a turn lacks its edge span"
    );
    assert!(
        traces[..paused_sessions.len()]
            .iter()
            .all(|trace| trace.get_tag("glassray.flow") == "before")
    );
    assert_eq!(traces[traces.len() - 1].get_tag("glassray.flow"), "after");
    assert_eq!(
        (
            store.traces.len(),
            runtime.get_export_totals().dropped_count
        ),
        (turns.len() + 1, 0)
    );
}

/// Changes the policy with `helm upgrade`, and returns once the gateway's listeners have it.
async fn set_tag(release: Release, proxy: &Proxy, value: &str) {
    let release = release.with_values(
        json!({"config": {"propagate": {"tags": {"glassray.flow": {"value": value}}}}}),
    );
    tokio::task::spawn_blocking(move || api::upgrade_release(&release))
        .await
        .unwrap();
    wait_until("both listeners to have the policy", async || {
        let listeners = proxy
            .send_admin_request("/config_dump?resource=dynamic_listeners&mask=active_state")
            .await;
        listeners
            .matches(&format!(r#"\"value\":\"{value}\""#))
            .count()
            >= 2
    })
    .await;
}

async fn start_turn(runtime: &Runtime, session: &str) -> Turn {
    let authorization = format!("-Hauthorization: Bearer {}", stand_ins::runtime::KEY);
    let body = stand_ins::runtime::add_request_ids(&json!({"type": "message"})).to_string();
    let message = [
        "-Hcontent-type: application/json",
        "-Hnylorun-protocol: 23",
        &authorization,
        "--data",
        &body,
    ];
    let head = run_curl(&format!("/v1/sessions/{session}/commands"), &message).await;
    assert!(head.starts_with("HTTP/2 200"), "{head}");
    runtime.list_turns(session).pop().unwrap()
}

async fn assert_turns_are_complete(ingest: &Glassray, turns: &[Turn]) {
    wait_until(&format!("{} complete turns", turns.len()), async || {
        ingest.lock_store().count_complete_turns(turns) == turns.len()
    })
    .await;
    assert_eq!(ingest.lock_store().violations, [""; 0]);
}
