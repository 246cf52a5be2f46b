//! `POST /wholetrace/check`, and the launcher's use of it.

use std::fs;

use harness::envoy::{Envoy, LaunchConfig};
use serde_json::{Value, json};
use stand_ins::glassray::{self, IngestOptions};
use stand_ins::http::{TlsIdentity, build_url, find_free_port};
use stand_ins::runtime;
use stand_ins::wait::wait_until;

use crate::fixture::Fixture;
use crate::fleet::Fleet;
use crate::journal::wait_for_journal_health;

fn enable_all_features(launch: LaunchConfig) -> LaunchConfig {
    launch.with_journal().with_backfill(true)
}

/// The status, and each finding as `part outcome: message`.
async fn run_check(proxy: &Envoy) -> (u16, Vec<String>) {
    let reply = proxy
        .build_call("POST", "/wholetrace/check")
        .send_request()
        .await;
    assert!(
        [glassray::KEY, runtime::KEY, "mistyped"]
            .iter()
            .all(|key| !reply.to_text().contains(key)),
        "{reply:?}"
    );
    let format_line = |finding: &Value| {
        let [part, outcome, message] =
            ["part", "outcome", "message"].map(|name| finding[name].as_str().unwrap());
        format!("{part} {outcome}: {message}")
    };
    assert_eq!(reply.parse_json()["ok"], reply.status == 200, "{reply:?}");
    (
        reply.status,
        reply.parse_json()["checks"]
            .as_array()
            .unwrap()
            .iter()
            .map(format_line)
            .collect(),
    )
}

pub async fn assert_outcomes(proxy: &Envoy, expected: &[&str]) {
    let (status, lines) = run_check(proxy).await;
    let outcomes: Vec<_> = lines
        .iter()
        .map(|format_line| format_line.split(':').next().unwrap())
        .collect();
    assert_eq!((status, &outcomes[..]), (200, expected), "{lines:#?}");
}

/// Asserts that only `part` fails, with a message that contains all of `substrings`.
pub async fn assert_check_fails(proxy: &Envoy, part: &str, substrings: &[&str]) {
    let (status, lines) = run_check(proxy).await;
    let failures: Vec<_> = lines
        .iter()
        .filter(|format_line| format_line.contains(" failed: "))
        .collect();
    assert_eq!((status, failures.len()), (503, 1), "{lines:#?}");
    assert!(
        failures[0].starts_with(part)
            && substrings
                .iter()
                .all(|substring| failures[0].contains(substring)),
        "{lines:#?}"
    );
}

#[tokio::test]
async fn valid_setup_passes_without_side_effects() {
    for encoding in ["protobuf", "json"] {
        let fixture = Fixture::start_with_launch(|launch| {
            enable_all_features(launch).with_env("GLASSRAY_ENCODING", encoding)
        })
        .await;
        for part in ["ingest", "runtime", "journal"] {
            wait_until("the launcher to log the check result", async || {
                fixture
                    .envoy
                    .read_log()
                    .contains(&format!("check {part}: ok: "))
            })
            .await;
        }
        assert_outcomes(&fixture.envoy, &["ingest ok", "runtime ok", "journal ok"]).await;
        assert_eq!(
            fixture.envoy.get_status().await["ingest"]["health"],
            "untried"
        );
        assert_eq!(fixture.ingest.lock_store().check_count, 2);
        assert!(fixture.ingest.lock_store().traces.is_empty());
        let mut objects = fs::read_dir(fixture.envoy.launch.get_state_dir().join("journal"))
            .unwrap()
            .flatten();
        assert!(objects.all(|object| !object.file_name().to_string_lossy().contains("check")));
        let cross_origin_call = fixture
            .envoy
            .build_call("POST", "/wholetrace/check")
            .with_header("origin", "https://a.example");
        assert_eq!(cross_origin_call.send_request().await.status, 403);
    }
    assert_outcomes(
        &Fixture::start_with_defaults().await.envoy,
        &["ingest ok", "runtime off", "journal off"],
    )
    .await;
}

#[tokio::test]
async fn invalid_key_is_reported_and_nonfatal() {
    let fixture = Fixture::start_with_launch(|launch| {
        enable_all_features(launch).with_env("GLASSRAY_API_KEY", "mistyped")
    })
    .await;
    assert_check_fails(
        &fixture.envoy,
        "ingest",
        &[
            "401",
            "(GLASSRAY_API_KEY)",
            &fixture.ingest.build_ingest_url(),
        ],
    )
    .await;

    let fixture = Fixture::start_with_launch(|launch| {
        enable_all_features(launch).with_env("RUNTIME_API_KEY", "mistyped")
    })
    .await;
    wait_until("the launcher to log the check result", async || {
        fixture.envoy.read_log().contains("check runtime: failed: ")
    })
    .await;
    for has_feed in [true, false] {
        fixture.runtime.set_feed_enabled(has_feed);
        assert_check_fails(
            &fixture.envoy,
            "runtime",
            &["401", "(RUNTIME_API_KEY)", runtime::HOST],
        )
        .await;
    }
    fixture
        .wait_for_complete_trace(&fixture.export_turn(1).await)
        .await;
}

#[tokio::test]
async fn invalid_encoding_is_reported() {
    let fixture = Fixture::start_with_ingest(
        IngestOptions {
            emulates_coach: true,
            ..IngestOptions::default()
        },
        enable_all_features,
    )
    .await;
    assert_check_fails(&fixture.envoy, "ingest", &["415", "(GLASSRAY_ENCODING)"]).await;
}

#[tokio::test]
async fn invalid_url_is_reported() {
    let (port, unreachable_url) = (find_free_port(), build_url(find_free_port(), ""));
    let build_options = || IngestOptions {
        port: Some(port),
        ..IngestOptions::default()
    };
    let fixture = Fixture::start_with_ingest(build_options(), |launch| {
        launch.with_env("GLASSRAY_URL", build_url(port, "/v2"))
    })
    .await;
    assert_check_fails(
        &fixture.envoy,
        "ingest",
        &["404", "(GLASSRAY_URL)", &build_url(port, "/v2")],
    )
    .await;

    let fixture =
        Fixture::start_with_launch(|launch| launch.with_env("GLASSRAY_URL", &unreachable_url))
            .await;
    assert_check_fails(
        &fixture.envoy,
        "ingest",
        &["refused the connection", "GLASSRAY_URL", &unreachable_url],
    )
    .await;

    let fixture = Fixture::start_with_launch(|launch| {
        enable_all_features(launch).with_env("RUNTIME_HOST", "unlisted.test")
    })
    .await;
    assert_check_fails(
        &fixture.envoy,
        "runtime",
        &["421", "(RUNTIME_HOST)", "http://unlisted.test"],
    )
    .await;

    let ingest_url = build_url(fixture.ingest.port, "");
    let envoy = Envoy::start_process(
        &LaunchConfig::new("sidecar")
            .with_upstreams(fixture.ingest.port, fixture.ingest.port)
            .with_backfill(true),
    )
    .await;
    assert_check_fails(
        &envoy,
        "runtime",
        &["not a Runtime", "RUNTIME_URL", &ingest_url],
    )
    .await;
}

#[tokio::test]
async fn invalid_certificate_is_reported() {
    for (name, is_trusted) in [
        ("other.test", true),
        ("localhost", false),
        ("localhost", true),
    ] {
        let (identity, file, port) = (
            TlsIdentity::new(name).unwrap(),
            tempfile::NamedTempFile::new().unwrap(),
            find_free_port(),
        );
        let authority = if is_trusted {
            identity.clone()
        } else {
            TlsIdentity::new(name).unwrap()
        };
        fs::write(&file, authority.authority_pem).unwrap();
        let address = format!("https://localhost:{port}");
        let options = IngestOptions {
            port: Some(port),
            tls: Some(identity),
            ..IngestOptions::default()
        };
        let enable_tls = |launch: LaunchConfig| {
            launch
                .with_env("GLASSRAY_URL", &address)
                .with_env("GLASSRAY_CA_FILE", file.path().display())
        };
        let fixture = Fixture::start_with_ingest(options, enable_tls).await;
        match (name, is_trusted) {
            ("localhost", true) => assert_eq!(run_check(&fixture.envoy).await.0, 200),
            _ => {
                assert_check_fails(
                    &fixture.envoy,
                    "ingest",
                    &["certificate", "GLASSRAY_CA_FILE", &address],
                )
                .await;
                wait_until("the launcher to log the check result", async || {
                    fixture
                        .envoy
                        .read_log()
                        .contains("certificate that is not trusted")
                })
                .await;
            }
        }
    }
}

#[tokio::test]
async fn unavailable_runtime_is_reported() {
    let unreachable_url = build_url(find_free_port(), "");
    let fixture = Fixture::start_with_launch(|launch| {
        enable_all_features(launch).with_env("RUNTIME_URL", &unreachable_url)
    })
    .await;
    assert_check_fails(
        &fixture.envoy,
        "runtime",
        &["refused the connection", "RUNTIME_URL", &unreachable_url],
    )
    .await;

    let fixture = Fixture::start_with_launch(enable_all_features).await;
    fixture.runtime.set_tenant_closed(true);
    assert_check_fails(&fixture.envoy, "runtime", &["404", "tenant"]).await;
    fixture.runtime.set_tenant_closed(false);
    fixture.runtime.fail_feed_requests(usize::MAX);
    assert_check_fails(&fixture.envoy, "runtime", &["503"]).await;
    fixture.runtime.set_feed_enabled(false);
    assert_outcomes(
        &fixture.envoy,
        &["ingest ok", "runtime warning", "journal ok"],
    )
    .await;
}

#[tokio::test]
async fn unusable_journal_is_reported() {
    let fixture = Fixture::start_with_launch(enable_all_features).await;
    wait_for_journal_health(&fixture.envoy, "healthy").await;
    fixture.envoy.limit_object_size(Some(0));
    assert_check_fails(
        &fixture.envoy,
        "journal",
        &["a write failed", "disk is full", "(WHOLETRACE_STATE_DIR)"],
    )
    .await;

    let unreachable_url = build_url(find_free_port(), "/journal");
    let config = tempfile::NamedTempFile::new().unwrap();
    fs::write(
        &config,
        json!({"journal": {"url": unreachable_url}}).to_string(),
    )
    .unwrap();
    let fixture = Fixture::start_with_launch(|launch| {
        launch.with_env("WHOLETRACE_CONFIG_FILE", config.path().display())
    })
    .await;
    assert_check_fails(
        &fixture.envoy,
        "journal",
        &[
            "refused the connection",
            "WHOLETRACE_CONFIG_FILE",
            &unreachable_url,
        ],
    )
    .await;
}

#[tokio::test]
async fn edge_delegates_check_to_assembler() {
    let fleet = Fleet::start_proxies(1, 1, "assembler", |launch| launch.with_backfill(true)).await;
    assert_outcomes(
        &fleet.edges[0],
        &["assemblers ok", "ingest ok", "runtime ok", "journal off"],
    )
    .await;
    fleet.runtime.set_tenant_closed(true);
    assert_check_fails(&fleet.edges[0], "runtime", &["tenant"]).await;

    let isolated_edge =
        Envoy::start_process(&LaunchConfig::new("edge").with_assemblers(&[find_free_port()])).await;
    assert_check_fails(&isolated_edge, "assemblers", &["WHOLETRACE_ASSEMBLERS"]).await;
}
