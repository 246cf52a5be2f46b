//! Runs the commands of docs/getting-started.md verbatim, from the release archive, against the
//! stand-ins.

mod shell_user;

use std::net::TcpStream;

use serde_json::json;
use shell_user::{DocumentationPage, ShellUser, Terminal};
use stand_ins::glassray::{Glassray, IngestOptions, KEY, StoredTrace};
use stand_ins::http::{Call, build_url};
use stand_ins::otlp::{format_traceparent, to_hex};
use stand_ins::runtime::{self, BATCH_DELAY, ExportTarget, Runtime, TurnScript};
use stand_ins::turn::Turn;
use stand_ins::wait::{wait_until, wait_until_some};

use crate::fixture::assert_turns_are_complete;

const RUNTIME_PORT: u16 = 4000;
const COACH_PORT: u16 = 5899;
const PUBLIC_PORT: u16 = 8080;
const TOOL_PORT: u16 = 8090;
const SESSION: &str = "s-1";
const APP_SESSION: &str = "s-2";

fn is_port_open(port: u16) -> bool {
    TcpStream::connect(("127.0.0.1", port)).is_ok()
}

async fn start_wholetrace(shell_user: &ShellUser, code: &str) -> Terminal {
    let terminal = shell_user.spawn_script(code);
    wait_until("the launcher's own check", async || {
        terminal
            .read_output()
            .contains("passed a write, a read and a delete")
    })
    .await;
    terminal
}

/// Configures the Runtime's exporter from the variables in `code`.
async fn configure_exporter(runtime: &mut Runtime, shell_user: &ShellUser, code: &str) {
    let variables = shell_user.run_script(&format!("{code}env")).await;
    let find_value = |prefix| {
        variables
            .lines()
            .find_map(|line| line.strip_prefix(prefix))
            .map(String::from)
    };
    let url = find_value("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT=").unwrap();
    let token = find_value("OTEL_EXPORTER_OTLP_HEADERS=Authorization=Bearer ");
    runtime.start_exporter(ExportTarget {
        url,
        token,
        batch_delay: BATCH_DELAY,
    });
}

fn get_last_turn(runtime: &Runtime, session: &str) -> Turn {
    runtime
        .list_turns(session)
        .pop()
        .expect("the session has a turn")
}

fn assert_all_ok(check_output: &str) {
    let is_ok = |part: &&str| {
        check_output
            .lines()
            .any(|line| line.split_whitespace().take(2).eq([*part, "ok"]))
    };
    assert!(
        ["ingest", "runtime", "journal"].iter().all(is_ok),
        "{check_output}"
    );
}

async fn run_coach_section(
    page: &mut DocumentationPage,
    shell_user: &ShellUser,
    runtime: &mut Runtime,
) {
    assert_eq!(
        page.take_code_block("Start Coach"),
        "npx @glassray/coach start\n"
    );
    let coach_server = Glassray::start_server(IngestOptions {
        port: Some(COACH_PORT),
        emulates_coach: true,
        ..IngestOptions::default()
    })
    .await;
    shell_user.write_home_file(".glassray/local-api-key", &format!("{KEY}\n"));

    let wholetrace = start_wholetrace(shell_user, &page.take_code_block("Start wholetrace")).await;
    assert_all_ok(
        &shell_user
            .run_script(&page.take_code_block("Check the setup"))
            .await,
    );
    configure_exporter(
        runtime,
        shell_user,
        &page.take_code_block("Point the Runtime at wholetrace"),
    )
    .await;
    shell_user
        .run_script(&page.take_code_block("Send a message"))
        .await;
    let turn = get_last_turn(runtime, SESSION);
    assert_turns_are_complete(&coach_server, std::slice::from_ref(&turn)).await;
    let trace = coach_server.lock_store().traces[&turn.trace_id].clone();
    assert!(trace.root().unwrap().name.starts_with("invoke_agent "));
    assert_eq!(trace.get_tag("input.value"), "Where is my parcel?");

    let (status, id) = (
        page.take_code_block("If the turn does not show"),
        to_hex(&turn.trace_id),
    );
    wait_until("the status", async || {
        shell_user
            .run_script(&status)
            .await
            .contains(&format!("{id}  delivered"))
    })
    .await;
    assert_eq!(
        runtime.get_export_totals().acknowledged_count,
        turn.spans.len()
    );
    wholetrace.send_sigint().await;
}

async fn run_app_and_tool_section(
    page: &mut DocumentationPage,
    shell_user: &ShellUser,
    runtime: &Runtime,
    glassray: &Glassray,
) {
    const HEADING: &str = "Trace an app and a tool";
    (0..3).for_each(|_| shell_user.write_program_file(&page.take_code_block(HEADING)));
    let mut terminal = shell_user.spawn_script(&page.take_code_block(HEADING));
    terminal.wait_for_success().await;
    // The stand-in calls no tool itself.
    let turn = get_last_turn(runtime, APP_SESSION);
    let tool_call = turn
        .spans
        .iter()
        .find(|span| span.name.starts_with("execute_tool"))
        .unwrap();
    let request = json!({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": "find_parcel"}});
    let call = Call::new_post(&build_url(TOOL_PORT, "/mcp")).with_json(&request);
    assert_eq!(
        call.with_header(
            "traceparent",
            format_traceparent(&turn.trace_id, &tool_call.span_id)
        )
        .send_request()
        .await
        .status,
        200
    );

    let has_span = |trace: &StoredTrace, name| trace.spans.iter().any(|span| span.name == name);
    let trace = wait_until_some("the spans of the app, the turn and the tool", async || {
        let store = glassray.lock_store();
        let trace = store
            .traces
            .get(&turn.trace_id)
            .filter(|_| store.has_spans(&turn.trace_id, &turn.spans))?;
        (has_span(trace, "ask support") && has_span(trace, "find parcel")).then(|| trace.clone())
    })
    .await;
    let tags = ["glassray.customer", "glassray.flow", "user.id"].map(|key| trace.get_tag(key));
    assert_eq!(tags, ["acme", "support", "u-17"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn getting_started_commands_run_verbatim() {
    for port in [
        RUNTIME_PORT,
        COACH_PORT,
        PUBLIC_PORT,
        TOOL_PORT,
        4317,
        4318,
        9901,
    ] {
        assert!(
            !is_port_open(port),
            "the page uses port {port}, which is in use"
        );
    }
    let (glassray, mut runtime) = (
        Glassray::start_server(IngestOptions::default()).await,
        Runtime::start_server(RUNTIME_PORT).await,
    );
    let (mut page, mut shell_user) = (
        DocumentationPage::read_page(),
        ShellUser::new(build_url(glassray.port, "")),
    );
    let unpack_script = page.take_code_block("Unpack the release");
    shell_user.unpack_archive(&unpack_script).await;
    run_coach_section(&mut page, &shell_user, &mut runtime).await;

    shell_user
        .run_script(&page.take_code_block("Write the settings"))
        .await;
    shell_user.write_home_file(".config/wholetrace/glassray-key", KEY);
    let start_script = page.take_code_block("Start wholetrace for Glassray");
    let wholetrace = start_wholetrace(&shell_user, &start_script).await;
    configure_exporter(
        &mut runtime,
        &shell_user,
        &page.take_code_block("Give the Runtime the token"),
    )
    .await;
    run_app_and_tool_section(&mut page, &shell_user, &runtime, &glassray).await;
    let watch_script = page.take_code_block("Watch it");
    wait_until("every turn", async || {
        shell_user
            .run_script(&watch_script)
            .await
            .contains("Every turn that the Runtime ran has arrived")
    })
    .await;
    page.assert_all_blocks_consumed();

    // The upgrade, with a turn open.
    let acknowledged_count = runtime.get_export_totals().acknowledged_count;
    runtime.set_script(
        SESSION,
        TurnScript {
            pause_after_steps: Some(2),
            ..TurnScript::default()
        },
    );
    assert_eq!(
        runtime::build_message_call(PUBLIC_PORT, SESSION)
            .with_header("x-customer", "acme")
            .send_request()
            .await
            .status,
        200
    );
    wait_until("the turn's first spans", async || {
        runtime.get_export_totals().acknowledged_count == acknowledged_count + 2
    })
    .await;
    shell_user.unpack_archive(&unpack_script).await;
    wholetrace.send_sigint().await;
    let wholetrace = start_wholetrace(&shell_user, &start_script).await;
    assert_all_ok(&shell_user.run_script(&watch_script).await);
    runtime.resume_turn(SESSION);
    let turn = get_last_turn(&runtime, SESSION);
    assert_turns_are_complete(&glassray, std::slice::from_ref(&turn)).await;
    assert_eq!(
        glassray.lock_store().traces[&turn.trace_id].get_tag("glassray.customer"),
        "acme"
    );
    wholetrace.send_sigint().await;
}
