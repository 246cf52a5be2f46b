//! `wholetrace check`, `status` and `resend`.

use std::process::Stdio;
use std::time::Duration;

use harness::envoy::{Envoy, build_program_command};
use serde_json::{Value, json};
use stand_ins::http::{build_url, find_free_port};
use stand_ins::otlp::to_hex;
use stand_ins::runtime::ReadFault;
use stand_ins::turn::now_nanos;
use stand_ins::wait::wait_until;
use tokio::process::Command;

use crate::fixture::{Fixture, assert_turns_are_complete, generate_turn};

const TOKEN: &str = "command-token";
const NANOS_PER_MINUTE: u64 = 60_000_000_000;

#[derive(Debug)]
struct CommandOutput {
    status: i32,
    stdout: String,
    stderr: String,
}

impl CommandOutput {
    fn assert_status_and_text(&self, status: i32, substrings: &[&str]) {
        let is_in_output =
            |substring: &&str| self.stdout.contains(substring) || self.stderr.contains(substring);
        assert!(
            self.status == status && substrings.iter().all(is_in_output),
            "{status} and {substrings:?}: {self:#?}"
        );
    }

    fn parse_json(&self) -> Value {
        serde_json::from_str(&self.stdout).unwrap_or_else(|_| panic!("{self:#?}"))
    }
}

async fn run_command(command: &mut Command) -> CommandOutput {
    let output = command.stdin(Stdio::null()).kill_on_drop(true).output();
    let output = tokio::time::timeout(Duration::from_secs(90), output)
        .await
        .expect("the command timed out")
        .unwrap();
    let [stdout, stderr] =
        [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    CommandOutput {
        status: output.status.code().unwrap(),
        stdout,
        stderr,
    }
}

/// Gives `command` the environment variables of `proxy`.
fn add_proxy_variables(proxy: &Envoy, mut command: Command) -> Command {
    command
        .env("WHOLETRACE_OTLP_PORT", proxy.ports.otlp.to_string())
        .env("WHOLETRACE_TOKEN", TOKEN);
    command
}

async fn run_wholetrace(proxy: &Envoy, arguments: &[&str]) -> CommandOutput {
    run_command(add_proxy_variables(proxy, build_program_command().into()).args(arguments)).await
}

async fn start_fixture() -> Fixture {
    Fixture::start_with_launch(|launch| {
        launch
            .with_journal()
            .with_backfill(true)
            .with_env("WHOLETRACE_TOKEN", TOKEN)
    })
    .await
}

#[tokio::test]
async fn check_exit_code_reflects_findings() {
    let fixture = start_fixture().await;
    run_wholetrace(&fixture.envoy, &["check"])
        .await
        .assert_status_and_text(0, &["ingest      ok", "runtime     ok", "journal     ok"]);
    fixture.runtime.set_tenant_closed(true);
    run_wholetrace(&fixture.envoy, &["check"])
        .await
        .assert_status_and_text(1, &["runtime     FAILED", "tenant"]);
    let output = run_wholetrace(&fixture.envoy, &["check", "--json"]).await;
    assert_eq!(
        (output.status, &output.parse_json()["checks"][1]["outcome"]),
        (1, &json!("failed"))
    );
}

#[tokio::test]
async fn usage_or_connection_error_exits_2() {
    let fixture = start_fixture().await;
    let (unreachable_url, ingest_url) = (
        build_url(find_free_port(), ""),
        build_url(fixture.ingest.port, ""),
    );
    for command in [
        &["check"][..],
        &["status"],
        &["status", "s"],
        &["resend", "--since", "1h"],
    ] {
        let run_command_with_url =
            async |url| run_wholetrace(&fixture.envoy, &[command, &["--url", url]].concat()).await;
        run_command_with_url(&unreachable_url)
            .await
            .assert_status_and_text(2, &["cannot reach a proxy", &unreachable_url]);
        run_command_with_url(&ingest_url)
            .await
            .assert_status_and_text(2, &["not the receive port"]);
        run_command_with_url("https://127.0.0.1")
            .await
            .assert_status_and_text(2, &["plain HTTP"]);
        let mut unauthorized_command =
            add_proxy_variables(&fixture.envoy, build_program_command().into());
        run_command(
            unauthorized_command
                .args(command)
                .env("WHOLETRACE_TOKEN", "other"),
        )
        .await
        .assert_status_and_text(2, &["WHOLETRACE_TOKEN"]);
    }
    run_wholetrace(&fixture.envoy, &["resend"])
        .await
        .assert_status_and_text(2, &["--since"]);
    run_wholetrace(&fixture.envoy, &["resend", "--since", "yesterday"])
        .await
        .assert_status_and_text(2, &["since: expected"]);
    run_wholetrace(&fixture.envoy, &["status", " "])
        .await
        .assert_status_and_text(2, &["session id"]);
    for address in [
        format!("127.0.0.1:{}", fixture.envoy.ports.otlp),
        build_url(fixture.envoy.ports.otlp, "/wholetrace/status"),
    ] {
        let mut remote_command = Command::from(build_program_command());
        run_command(
            remote_command
                .args(["status", "--url", &address])
                .env("WHOLETRACE_TOKEN", TOKEN),
        )
        .await
        .assert_status_and_text(0, &["Ingest"]);
    }
}

#[tokio::test]
async fn status_prints_traces_and_escapes_controls() {
    let fixture = start_fixture().await;
    let (delivered_turn, mut open_turn) = (generate_turn(1), generate_turn(2));
    open_turn
        .spans
        .iter_mut()
        .for_each(|span| span.name = "\x1b[2Jchat".into());
    fixture
        .envoy
        .export_spans(&[&delivered_turn.spans, open_turn.steps()].concat())
        .await;
    fixture
        .runtime
        .record_in_feed(std::slice::from_ref(&delivered_turn));
    wait_until("the feed's turn", async || {
        fixture.envoy.get_status().await["feed"]["turns"]["delivered"] == 1
    })
    .await;

    let output = run_wholetrace(&fixture.envoy, &["status"]).await;
    output.assert_status_and_text(
        0,
        &[
            "Every turn that the Runtime ran has arrived",
            "1 ran, 1 delivered",
            &to_hex(&open_turn.trace_id),
            "[2Jchat",
        ],
    );
    assert!(!output.stdout.contains('\x1b'));
    assert_eq!(
        run_wholetrace(&fixture.envoy, &["status", "--json"])
            .await
            .parse_json()["completeness"]["verdict"],
        "complete"
    );
    let id = to_hex(&delivered_turn.trace_id);
    for search_id in [&id, &delivered_turn.id, &delivered_turn.session] {
        run_wholetrace(&fixture.envoy, &["status", search_id])
            .await
            .assert_status_and_text(0, &[&id, "(complete, 6 spans): delivered (200)"]);
    }
    run_wholetrace(&fixture.envoy, &["status", &open_turn.session])
        .await
        .assert_status_and_text(0, &["open", "waits for", &open_turn.id]);
    run_wholetrace(&fixture.envoy, &["status", "nobody"])
        .await
        .assert_status_and_text(1, &["no held or recently released trace"]);
    let output = run_wholetrace(&fixture.envoy, &["status", "nobody", "--json"]).await;
    assert_eq!(
        (output.status, &output.parse_json()["traces"]),
        (1, &json!([]))
    );
}

#[tokio::test]
async fn resend_waits_and_reports_outcome() {
    let fixture = start_fixture().await;
    let ages = [("a", 10), ("b", 20), ("b", 90), ("c", 200)];
    let historical_turns = fixture.runtime.add_historical_turns(
        ages.map(|(session, age)| (session.into(), now_nanos() - age * NANOS_PER_MINUTE)),
    );
    let turns: Vec<_> = historical_turns
        .iter()
        .map(|historical_turn| historical_turn.generate_turn())
        .collect();

    let output = run_wholetrace(&fixture.envoy, &["resend", "--since", "1h"]).await;
    assert_eq!(
        (output.status, &*output.stdout, &*output.stderr),
        (0, "2 matched, 2 sent, 0 skipped, 0 failed\n", "")
    );
    assert_turns_are_complete(&fixture.ingest, &turns[..2]).await;
    let output = run_wholetrace(
        &fixture.envoy,
        &["resend", "--session", "b", "--until", "1h", "--json"],
    )
    .await;
    assert_eq!(
        (
            output.status,
            &output.parse_json()["state"],
            &output.parse_json()["sent"]
        ),
        (0, &json!("done"), &json!(1))
    );
    assert_turns_are_complete(&fixture.ingest, &turns[..3]).await;
    assert_eq!(fixture.ingest.lock_store().traces.len(), 3);

    run_wholetrace(&fixture.envoy, &["resend", "--session", "nobody"])
        .await
        .assert_status_and_text(1, &["no such session"]);
    run_wholetrace(
        &fixture.envoy,
        &["resend", "--session", "a", "--until", "1h"],
    )
    .await
    .assert_status_and_text(1, &["no such turn"]);
    fixture
        .runtime
        .inject_read_faults(usize::MAX, ReadFault::Status(403));
    run_wholetrace(&fixture.envoy, &["resend", "--session", "c"])
        .await
        .assert_status_and_text(1, &["1 failed", "403"]);
}

#[tokio::test]
async fn resend_shows_progress_bar_on_tty() {
    let fixture = start_fixture().await;
    fixture.runtime.add_historical_turns(
        (0..20).map(|index| (format!("s{index}"), now_nanos() - 10 * NANOS_PER_MINUTE)),
    );
    fixture.runtime.set_read_latency(Duration::from_millis(200));
    // util-linux's `script` gives it a terminal.
    let mut script = add_proxy_variables(&fixture.envoy, Command::new("script"));
    script
        .env("PROGRAM", build_program_command().get_program())
        .env("TERM", "xterm")
        .env("SHELL", "/bin/sh");
    script.args([
        "--quiet",
        "--return",
        "--command",
        r#""$PROGRAM" resend --since 1h"#,
        "/dev/null",
    ]);
    run_command(&mut script)
        .await
        .assert_status_and_text(0, &["█", "/20 turns", "20 matched, 20 sent"]);
}
