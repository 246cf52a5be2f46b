//! Each setting is either parsed as intended or refused.

use std::fs;
use std::time::{Duration, Instant};

use harness::envoy::{Discovery, Envoy, LaunchConfig, build_program_command};
use serde_json::{Value, json};
use stand_ins::glassray;
use stand_ins::http::find_free_port;
use stand_ins::otlp::{WireFormat, build_attributes, build_export};
use stand_ins::turn::{ANSWER, Turn};
use stand_ins::wait::wait_until;
use tempfile::NamedTempFile;

use crate::check_endpoint::{assert_check_fails, assert_outcomes};
use crate::fixture::{Fixture, generate_turn};
use crate::fleet::{configure_as_only_assembler, wait_for_healthy_members};
use crate::launcher::assert_launch_is_refused;

const HIDE_CONTENT: &str = "assemble:\n  idle: 10m\nredact:\n  content: hide\n";

fn write_file(text: &str) -> NamedTempFile {
    let file = NamedTempFile::new().unwrap();
    fs::write(&file, text).unwrap();
    file
}

fn use_config_file(launch: LaunchConfig, file: &NamedTempFile) -> LaunchConfig {
    launch.with_env("WHOLETRACE_CONFIG_FILE", file.path().display())
}

/// Gives the module `text` as its configuration, with no check by the launcher.
fn set_module_config(launch: &LaunchConfig, text: String) -> LaunchConfig {
    launch
        .clone()
        .with_plugin_patch(move |plugin| plugin["configuration"]["value"] = json!(text))
}

async fn is_content_sent(fixture: &Fixture, turn: &Turn) -> bool {
    format!("{:?}", fixture.wait_for_complete_trace(turn).await).contains(ANSWER)
}

/// Waits until the status shows a rejected change whose message contains all of `substrings`, and
/// returns that message.
async fn wait_for_rejection(proxy: &Envoy, substrings: &[&str]) -> String {
    let get_message = async || {
        proxy.get_status().await["rejected_change"]["message"]
            .as_str()
            .unwrap_or("")
            .to_owned()
    };
    wait_until(
        &format!("a rejected change with {substrings:?}"),
        async || {
            let message = get_message().await;
            substrings
                .iter()
                .all(|substring| message.contains(substring))
        },
    )
    .await;
    get_message().await
}

/// Requires the rejection in `check`, in each form of the status, and in the metric.
async fn assert_rejection_is_reported(proxy: &Envoy, cause: &str) {
    wait_until("the check to fail", async || {
        proxy
            .build_call("POST", "/wholetrace/check")
            .send_request()
            .await
            .status
            == 503
    })
    .await;
    wait_for_rejection(proxy, &[cause]).await;
    assert_check_fails(proxy, "settings", &[cause]).await;
    assert_eq!(proxy.get_metric("config_rejected").await, 1);
    let page = proxy
        .build_call("GET", "/wholetrace/status")
        .with_header("accept", "text/html")
        .send_request()
        .await
        .to_text();
    assert!(page.contains(&cause.replace('"', "&quot;")), "{page}");
    for (subcommand, exit_code) in [("check", 1), ("status", 0)] {
        let mut command = tokio::process::Command::from(build_program_command());
        let output = command
            .arg(subcommand)
            .env("WHOLETRACE_OTLP_PORT", proxy.ports.otlp.to_string())
            .output()
            .await;
        let output = output.unwrap();
        assert_eq!(output.status.code(), Some(exit_code), "{output:?}");
        assert!(
            String::from_utf8_lossy(&output.stdout).contains(cause),
            "{output:?}"
        );
    }
}

async fn wait_for_no_rejection(proxy: &Envoy) {
    proxy.wait_for_metric("config_rejected", 0).await;
    assert_eq!(proxy.get_status().await["rejected_change"], Value::Null);
    assert_outcomes(proxy, &["ingest ok", "runtime off", "journal off"]).await;
}

#[tokio::test]
async fn rules_persist_during_config_file_rewrite() {
    const REWRITE_DURATION: Duration = Duration::from_secs(3);
    let file = write_file(HIDE_CONTENT);
    let fixture = Fixture::start_with_launch(|launch| use_config_file(launch, &file)).await;
    let mut turns = Vec::new();
    let (first_half, _) = HIDE_CONTENT.split_once("  content").unwrap();
    for incomplete_text in ["", first_half] {
        fs::write(&file, incomplete_text).unwrap();
        let start = Instant::now();
        while start.elapsed() < REWRITE_DURATION {
            turns.push(fixture.export_turn(turns.len() as u64).await);
            tokio::time::sleep(REWRITE_DURATION / 15).await;
        }
    }
    fs::write(&file, "# redact:\n#   content: hide\n---\n").unwrap();
    for turn in &turns {
        assert!(
            !is_content_sent(&fixture, turn).await,
            "content was sent during the rewrite"
        );
    }
    wait_for_rejection(&fixture.envoy, &["only comments", "{}"]).await;
    fs::remove_file(&file).unwrap();
    wait_for_rejection(&fixture.envoy, &["WHOLETRACE_CONFIG_FILE", "No such file"]).await;
    assert!(!is_content_sent(&fixture, &fixture.export_turn(100).await).await);

    fs::write(&file, "{}").unwrap();
    wait_for_no_rejection(&fixture.envoy).await;
    let mut seed = 100;
    wait_until("content to be sent", async || {
        seed += 1;
        is_content_sent(&fixture, &fixture.export_turn(seed).await).await
    })
    .await;
}

#[tokio::test]
async fn empty_config_at_startup_removes_no_rule() {
    let file = write_file(HIDE_CONTENT);
    let mut fixture =
        Fixture::start_with_launch(|launch| use_config_file(launch, &file).with_journal()).await;
    fixture.envoy.kill_processes();

    fs::write(&file, "").unwrap();
    file.as_file()
        .set_modified(std::time::SystemTime::UNIX_EPOCH)
        .unwrap();
    assert_launch_is_refused(
        &fixture.envoy.launch,
        &["WHOLETRACE_CONFIG_FILE", "empty", "{}"],
    )
    .await;

    // With no journal there is no record of earlier settings, but a start still waits for a rewrite
    // to end.
    fs::write(&file, "").unwrap();
    let launch = fixture
        .envoy
        .launch
        .clone()
        .with_env("WHOLETRACE_STATE_DIR", "none");
    let finish_rewrite = async {
        tokio::time::sleep(Duration::from_secs(1)).await;
        fs::write(&file, HIDE_CONTENT).unwrap();
    };
    (fixture.envoy, ()) = tokio::join!(Envoy::start_process(&launch), finish_rewrite);
    assert!(!is_content_sent(&fixture, &fixture.export_turn(1).await).await);
    assert!(
        !fixture.envoy.read_log().contains("applied the change"),
        "the launcher started with the empty config file"
    );
}

#[tokio::test]
async fn launcher_rejection_is_reported_until_reverted() {
    let config = write_file(HIDE_CONTENT);
    let key = write_file(glassray::KEY);
    let fixture = Fixture::start_with_launch(|launch| {
        use_config_file(launch, &config).with_env("GLASSRAY_API_KEY_FILE", key.path().display())
    })
    .await;

    fs::write(&config, "redact:\n  content: false\n").unwrap();
    let cause = r#"WHOLETRACE_CONFIG_FILE: redact.content: expected "keep" or "hide", got false"#;
    assert_rejection_is_reported(&fixture.envoy, cause).await;
    assert!(!is_content_sent(&fixture, &fixture.export_turn(1).await).await);

    fs::write(&config, HIDE_CONTENT).unwrap();
    fs::write(&key, "Bearer new-key").unwrap();
    assert_rejection_is_reported(
        &fixture.envoy,
        "GLASSRAY_API_KEY_FILE: expected the key alone",
    )
    .await;
    assert!(
        !fixture.envoy.read_log().contains("new-key")
            && !fixture
                .envoy
                .get_status()
                .await
                .to_string()
                .contains("new-key")
    );

    fs::write(&key, glassray::KEY).unwrap();
    wait_for_no_rejection(&fixture.envoy).await;
}

#[tokio::test]
async fn edge_reports_its_own_rejected_change() {
    let assembler = Fixture::start_with_launch(configure_as_only_assembler).await;
    let file = write_file("{}");
    let edge = Envoy::start_process(&use_config_file(
        LaunchConfig::new("edge").with_assemblers(&[assembler.envoy.ports.otlp]),
        &file,
    ))
    .await;
    wait_for_healthy_members([&assembler.envoy, &edge].into_iter(), 1).await;
    fs::write(&file, "redact: {personal: email}").unwrap();
    wait_for_rejection(&edge, &["redact.personal"]).await;
    assert_rejection_is_reported(
        &edge,
        r#"redact.personal: expected a list, such as ["a", "b"], got "email""#,
    )
    .await;
    wait_for_no_rejection(&assembler.envoy).await;
}

#[tokio::test]
async fn module_rejection_is_reported_until_replaced() {
    for discovery in [Discovery::Filter, Discovery::Listeners] {
        let fixture = Fixture::start_with_launch(|launch| launch.with_discovery(discovery)).await;
        let build_content_config = |content| {
            fixture
                .envoy
                .launch
                .clone()
                .with_config(json!({"redact": {"content": content}}))
        };
        fixture
            .envoy
            .publish_config(&build_content_config("hidden"));
        assert_rejection_is_reported(
            &fixture.envoy,
            r#"redact.content: expected "keep" or "hide", got "hidden""#,
        )
        .await;
        fixture
            .envoy
            .push_config(&build_content_config("hide"))
            .await;
        wait_for_no_rejection(&fixture.envoy).await;
    }
}

/// Asserts that both the launcher and the standalone module refuse each case's JSON members, with
/// all of its expected substrings. Text that starts with `PAT-` or `ORD-` must not be logged.
async fn assert_refused_by_both(cases: &[(&str, &[&str])]) {
    let launch = LaunchConfig::new("edge")
        .with_assemblers(&[find_free_port()])
        .with_discovery(Discovery::Filter);
    let envoy = Envoy::start_process(&launch).await;
    let own_sections = format!(
        r#""assemblers": {{"cluster": "assemblers"}}, "receive": {{"port": {}}}"#,
        launch.ports.otlp
    );
    let get_count = async |outcome| {
        envoy
            .get_stat(&format!(
                "extension_config_discovery.http_filter.envoy.filters.http.wasm.update_{outcome}"
            ))
            .await
    };
    for (index, (sections, substrings)) in (1..).zip(cases) {
        envoy.publish_config(&set_module_config(
            &launch,
            format!("{{{own_sections}, {sections}}}"),
        ));
        wait_until("Envoy to process the push", async || {
            get_count("rejected").await + get_count("success").await > index
        })
        .await;
        assert_eq!(
            get_count("rejected").await,
            index,
            "the module loaded {sections}"
        );
        let message = wait_for_rejection(&envoy, substrings).await;
        assert!(
            ["PAT-", "ORD-"]
                .iter()
                .all(|text| !message.contains(text) && !envoy.read_log().contains(text))
        );
        assert_file_is_refused(&format!("{{{sections}}}"), substrings).await;
    }
}

async fn assert_file_is_refused(text: &str, substrings: &[&str]) {
    let file = write_file(text);
    let log = assert_launch_is_refused(
        &use_config_file(LaunchConfig::new("sidecar"), &file),
        substrings,
    )
    .await;
    assert!(
        log.contains("WHOLETRACE_CONFIG_FILE") && !log.contains("PAT-") && !log.contains("ORD-"),
        "{log}"
    );
}

#[tokio::test]
async fn pattern_that_cannot_match_is_refused() {
    assert_refused_by_both(&[
        (
            r#""redact": {"patterns": ["\bPAT-[0-9]{6}\b"]}"#,
            &["redact.patterns[0]", r"write \\b"],
        ),
        (
            r#""redact": {"patterns": ["a", "/ORD-[0-9]+/i"]}"#,
            &["redact.patterns[1]", "write (?i)PATTERN"],
        ),
    ])
    .await;
    for (text, cause) in [
        (
            r#"redact: {patterns: ["\bPAT-[0-9]{6}\b"]}"#,
            "single quotes",
        ),
        (r"redact: {patterns: ['PAT-\\d{6}']}", "one backslash"),
        ("redact:\n  patterns:\n    - /ORD-[0-9]+/i", "(?i)"),
        (
            "redact:\n  patterns:\n    - |\n      ORD-[0-9]+\n",
            "final newline",
        ),
        ("redact:\n  patterns:\n    - ORD- #[0-9]+", "comment"),
        (
            "redact:\n  patterns:\n    - ORD-[0-9]+\n      - PAT-[0-9]+",
            "indentation",
        ),
        ("redact:\n  patterns: ORD-[0-9]+", "expected a list"),
    ] {
        assert_file_is_refused(text, &["redact.patterns", cause]).await;
    }
    assert_file_is_refused(
        r#"redact: {patterns: ["PAT-\d{6}"]}"#,
        &["line 1", "single quotes"],
    )
    .await;
}

#[tokio::test]
async fn variable_reference_is_refused() {
    assert_refused_by_both(&[
        (
            r#""redact": {"hide_content_for": {"glassray.customer": ["${env:PRIVATE_CUSTOMER}"]}}"#,
            &[
                "redact.hide_content_for.glassray.customer[0]",
                "expands no variable",
                "${env:PRIVATE_CUSTOMER}",
            ],
        ),
        (
            r#""propagate": {"tags": {"team": {"value": "eu-$TEAM"}}}"#,
            &["propagate.tags.team.value", "eu-$TEAM"],
        ),
    ])
    .await;
    let launch = LaunchConfig::new("sidecar").with_env("WHOLETRACE_TOKEN", "$(TOKEN)");
    assert_launch_is_refused(&launch, &["WHOLETRACE_TOKEN", "not expanded"]).await;
}

#[tokio::test]
async fn duplicate_key_is_refused() {
    assert_refused_by_both(&[
        (
            r#""redact": {"hide_content_for": {"tenant": ["a"], "tenant": ["b"]}}"#,
            &["hide_content_for.tenant: ", "duplicate"],
        ),
        (
            r#""redact": {"content": "hide"}, "redact": {"personal": ["email"]}"#,
            &["redact: ", "duplicate"],
        ),
    ])
    .await;
    assert_file_is_refused(
        "redact:\n  content: hide\nredact:\n  secrets: true",
        &["redact", "duplicate"],
    )
    .await;
    assert_file_is_refused(
        "redact:\n  hide_content_for:\n    a: [b]\n    a: [c]",
        &["hide_content_for", "duplicate"],
    )
    .await;
    let launch = LaunchConfig::new("sidecar").with_env(
        "WHOLETRACE_PROPAGATE",
        r#"{"trust_caller": false, "trust_caller": true}"#,
    );
    assert_launch_is_refused(
        &launch,
        &["WHOLETRACE_PROPAGATE", "trust_caller", "duplicate"],
    )
    .await;
}

#[tokio::test]
async fn other_yaml_mistakes_are_refused() {
    for (text, cause) in [
        (
            "redact:\n  content:\n",
            r#"redact.content: expected "keep" or "hide", got """#,
        ),
        ("redact:\ncontent: hide\n", "content: unknown key"),
        ("redcat:\n", "redcat: unknown key"),
        ("redact: []", "redact: expected an object"),
        (
            "redact:\n  secrets: yes",
            r#"expected true or false, got "yes""#,
        ),
        (
            "redact:\n  hide_content_for:\n    tenant: [1e3]",
            "tenant[0]: expected a string in quotes",
        ),
        (
            "redact:\n  hide_content_for:\n    tenant: [true]",
            "got true",
        ),
        (
            "redact:\n  hide_content_for:\n    tenant: [!ENV TENANT]",
            "YAML tag",
        ),
        (
            "redact:\n  hide_content_for:\n    tenant:\n      - acme\n        globex",
            "tenant[0]: expected a value on one line",
        ),
        (
            "redact:\n  hide_content_for:\n    tenant: [acme]\n    personal: [email]",
            "indentation",
        ),
        (
            "sample: {rate: 1}\n---\nredact: {content: hide}",
            "one YAML document",
        ),
        (
            "sample: {rate: .nan}",
            "sample.rate: expected a finite number",
        ),
    ] {
        assert_file_is_refused(text, &[cause]).await;
    }
}

#[tokio::test]
async fn comma_joined_or_padded_values_hide_content() {
    let file = write_file(
        "redact:\n  hide_content_for:\n    tenant:\n      - acme, globex\n      - ' initech '\n",
    );
    let fixture = Fixture::start_with_launch(|launch| use_config_file(launch, &file)).await;
    let cases = [
        ("acme", false),
        ("globex", false),
        ("initech", false),
        ("other", true),
    ]
    .into_iter()
    .zip((1..).map(generate_turn));
    let cases: Vec<_> = cases.collect();
    for ((tenant, _), turn) in &cases {
        let mut export = build_export("nylorun-runtime", "@nylorun/runtime", &turn.spans);
        export.resource_spans[0]
            .resource
            .as_mut()
            .unwrap()
            .attributes
            .extend(build_attributes(json!({"tenant": tenant})));
        fixture
            .envoy
            .send_export_with_format(WireFormat::Json, &export)
            .await;
    }
    for ((tenant, expected), turn) in &cases {
        assert_eq!(is_content_sent(&fixture, turn).await, *expected, "{tenant}");
    }
}

#[tokio::test]
async fn empty_section_is_ignored_and_null_removes() {
    let file = write_file(
        "runtime:\n  # follow: false\njournal:\npropagate:\n  tags:\nredact:\n  patterns:\n    # \
         - a\n",
    );
    let tags = json!({"tags": {"glassray.customer": {"value": "acme"}}});
    let fixture = Fixture::start_with_launch(|launch| {
        use_config_file(launch, &file)
            .with_backfill(true)
            .with_journal()
            .with_env("WHOLETRACE_PROPAGATE", tags)
    })
    .await;
    assert_outcomes(&fixture.envoy, &["ingest ok", "runtime ok", "journal ok"]).await;
    fixture
        .envoy
        .wait_for_log(&[r#""glassray.customer":{"value":"acme"}"#])
        .await;

    for null in ["null", "~"] {
        let file = write_file(&format!("runtime: {null}\n"));
        let output = use_config_file(fixture.envoy.launch.clone(), &file)
            .build_command()
            .arg("--print")
            .output()
            .unwrap();
        let bootstrap = String::from_utf8(output.stdout).unwrap();
        assert!(
            bootstrap.contains(r#""ingest":"#) && !bootstrap.contains(r#""runtime":"#),
            "{bootstrap}"
        );
    }
}

#[tokio::test]
async fn mistyped_variable_is_refused() {
    for (name, value, expected) in [
        (
            "WHOLETRACE_CONFIG_FLIE",
            "rules.yaml",
            "expected WHOLETRACE_CONFIG_FILE",
        ),
        (
            "WHOLETRACE_CONFIG_PATH",
            "rules.yaml",
            "expected WHOLETRACE_CONFIG_FILE",
        ),
        ("WHOLETRACE_CONFIG_FILE", "", "empty"),
        (
            "WHOLETRACE_REDACT",
            r#"{"content": "hide"}"#,
            "WHOLETRACE_CONFIG_FILE",
        ),
        (
            "wholetrace_token",
            "made-up-token",
            "expected WHOLETRACE_TOKEN",
        ),
        ("RUNTIME_APIKEY", "made-up-key", "expected RUNTIME_API_KEY"),
    ] {
        let log = assert_launch_is_refused(
            &LaunchConfig::new("sidecar").with_env(name, value),
            &[name, expected],
        )
        .await;
        assert!(!log.contains("made-up"), "{log}");
    }
}

#[tokio::test]
async fn service_variables_and_unrelated_names_are_accepted() {
    // An assembler opens no public port, so the default of WHOLETRACE_PORT is not bound.
    let mut launch = LaunchConfig::new("assembler");
    for (name, value) in [
        ("WHOLETRACE_SERVICE_HOST", "127.0.0.1"),
        ("WHOLETRACE_SERVICE_PORT_OTLP_HTTP", "4318"),
        ("WHOLETRACE_PORT", "tcp://127.0.0.1:8080"),
        ("WHOLETRACE_PORT_8080_TCP_PORT", "8080"),
        ("WHOLETRACE_ASSEMBLERS_PORT", "tcp://127.0.0.1:4318"),
        ("RUNTIME_PORT", "tcp://127.0.0.1:4000"),
        ("WHOLETRACE_CAPTURE_CONTENT", "true"),
        ("WHOLETRACE_CONFIG_DIR", "config"),
        ("WHOLETRACE_IMAGE_TAG", "latest"),
    ] {
        launch = launch.with_env(name, value);
    }
    assert_eq!(
        Envoy::start_process(&launch).await.get_status().await["role"],
        "assembler"
    );
}

#[tokio::test]
async fn new_key_applies_after_tmpdir_is_cleaned() {
    let key = write_file("mistyped-key");
    let fixture = Fixture::start_with_launch(|launch| {
        launch.with_env("GLASSRAY_API_KEY_FILE", key.path().display())
    })
    .await;
    let turn = fixture.export_turn(1).await;
    fixture.envoy.wait_for_log(&["401"]).await;
    for entry in fs::read_dir(fixture.envoy.temporary_dir()).unwrap() {
        let path = entry.unwrap().path();
        if path.is_dir() {
            fs::remove_dir_all(path).unwrap();
        }
    }
    fs::write(&key, glassray::KEY).unwrap();
    wait_until("the launcher to process the key", async || {
        ["applied the change", "stays in use"]
            .iter()
            .any(|outcome| fixture.envoy.read_log().contains(outcome))
    })
    .await;
    assert!(
        fixture
            .envoy
            .read_log()
            .contains("applied the change to GLASSRAY_API_KEY_FILE")
    );
    fixture.wait_for_complete_trace(&turn).await;
}
