//! The status pages, as JSON and in a real browser.

use std::process::Stdio;
use std::slice::from_ref;
use std::time::Duration;

use harness::envoy::resolve_project_path;
use serde_json::json;
use stand_ins::http::build_url;
use stand_ins::otlp::to_hex;
use stand_ins::runtime::TurnScript;
use stand_ins::turn::{MODEL, TurnGenerator, TurnShape, now_nanos};
use stand_ins::wait::wait_until;
use tokio::process::Command;

use crate::fixture::{Fixture, collect_spans, generate_turn};
use crate::search::{build_find_path, build_trace_path};

const MARKUP: &str = r#"</title><img src=x onerror="alert(1)"><script>alert(2)</script>"#;

/// Returns the page's DOM as loaded by Chromium, and saves a screenshot to
/// `target/screenshots/<name>.png`.
async fn load_page_dom(fixture: &Fixture, path: &str, name: &str) -> String {
    let (profile, screenshots) = (
        tempfile::tempdir().unwrap(),
        resolve_project_path("target/screenshots"),
    );
    std::fs::create_dir_all(&screenshots).unwrap();
    let mut chromium = Command::new("chromium");
    chromium.args([
        "--headless",
        "--disable-gpu",
        "--disable-quic",
        "--no-first-run",
        "--disable-sync",
    ]);
    chromium.args([
        "--disable-background-networking",
        "--disable-component-update",
        "--no-proxy-server",
    ]);
    chromium.arg("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1");
    chromium.args(
        rustix::process::geteuid()
            .is_root()
            .then_some("--no-sandbox"),
    );
    chromium.arg(format!("--user-data-dir={}", profile.path().display()));
    chromium.arg(format!("--screenshot={}/{name}.png", screenshots.display()));
    chromium.args([
        "--window-size=1100,940",
        "--dump-dom",
        &build_url(fixture.envoy.ports.otlp, path),
    ]);
    let output = chromium.stdin(Stdio::null()).kill_on_drop(true).output();
    let output = tokio::time::timeout(Duration::from_secs(90), output)
        .await
        .expect("Chromium timed out")
        .expect("chromium is on PATH");
    assert!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&output.stderr)
    );
    String::from_utf8(output.stdout).unwrap()
}

#[tokio::test]
async fn pages_escape_markup_and_omit_attributes() {
    let fixture = Fixture::start_with_defaults().await;
    let mut turn = generate_turn(1);
    turn.spans
        .iter_mut()
        .for_each(|span| span.name = format!("{MARKUP} {}", span.name));
    fixture.envoy.export_spans(turn.steps()).await;
    fixture.envoy.wait_for_state(&turn.trace_id, "open").await;
    for (path, name) in [
        ("/wholetrace/status".into(), "status-markup"),
        (build_trace_path(&turn.trace_id), "trace-markup"),
    ] {
        let dom = load_page_dom(&fixture, &path, name).await;
        assert!(
            dom.contains("&lt;script&gt;alert(2)") && dom.contains(&to_hex(&turn.trace_id)),
            "{dom}"
        );
        assert!(!dom.contains("<img") && !dom.contains("<script"), "{dom}");
        assert!(
            !dom.contains("http://") && !dom.contains("https://"),
            "the page is not self-contained"
        );
        for output in [
            dom,
            fixture
                .envoy
                .build_call("GET", &path)
                .send_request()
                .await
                .to_text(),
        ] {
            assert!(
                ["One moment", "anthropic", "Lyon", "stand-in-"]
                    .iter()
                    .all(|private_text| !output.contains(private_text)),
                "{output}"
            );
        }
    }
}

#[tokio::test]
async fn pages_track_trace_state() {
    let fixture = Fixture::start_with_defaults().await;
    let mut generator = TurnGenerator::new(1);
    let delivered_turn = fixture.start_turn("delivered", None).await;
    fixture.envoy.export_spans(&delivered_turn.spans).await;
    fixture
        .envoy
        .wait_for_state(&delivered_turn.trace_id, "delivered")
        .await;
    let open_turn = generator.generate_turn(&TurnShape {
        step_count: 5,
        ..TurnShape::default()
    });
    let unexported_parent = generator.generate_span("never exported");
    let orphan = generator.generate_child_span(&unexported_parent, "SELECT parcels");
    fixture
        .envoy
        .export_spans(&[open_turn.steps(), &[orphan]].concat())
        .await;
    fixture.envoy.wait_for_metric("spans_held", 10).await;

    // Each request is a new connection, so every worker gets some.
    for _ in 0..16 {
        let status = fixture.envoy.get_status().await;
        assert_eq!(
            (
                &status["held"]["waiting"],
                &status["ingest"]["healthy"],
                &status["memory"]["budget"]
            ),
            (&json!(2), &json!(true), &json!(256 << 20))
        );
        assert!(
            status["memory"]["used"].as_u64().unwrap() > 0
                && status["oldest"]
                    .to_string()
                    .contains(&to_hex(&open_turn.trace_id))
        );
    }
    for (trace_id, awaited_id) in [
        (&open_turn.trace_id, open_turn.id.clone()),
        (
            &unexported_parent.trace_id,
            to_hex(&unexported_parent.span_id),
        ),
    ] {
        let trace = fixture.envoy.get_trace_status(trace_id).await;
        assert!(
            trace["waiting_for"].to_string().contains(&awaited_id),
            "{trace}"
        );
        assert!(
            (800.0..=900.0).contains(&trace["leaves_in_seconds"].as_f64().unwrap()),
            "{trace}"
        );
    }
    let trace = fixture
        .envoy
        .get_trace_status(&delivered_turn.trace_id)
        .await;
    assert_eq!(
        (&trace["sends"][0]["reason"], &trace["sends"][0]["spans"]),
        (&json!("complete"), &json!(7)),
        "{trace}"
    );
    assert!(
        collect_spans(from_ref(&delivered_turn))
            .iter()
            .all(|span| trace["spans"].to_string().contains(&to_hex(&span.span_id)))
    );
    assert!(fixture.envoy.get_trace_status(&[7; 16]).await.is_null());
    assert_eq!(
        fixture
            .envoy
            .build_call("GET", "/wholetrace/traces/%3Cb%3E")
            .send_request()
            .await
            .status
            / 100,
        4
    );

    assert!(
        load_page_dom(&fixture, "/wholetrace/status", "status-waiting")
            .await
            .contains(&to_hex(&open_turn.trace_id))
    );
    assert!(
        load_page_dom(
            &fixture,
            &build_trace_path(&open_turn.trace_id),
            "trace-open"
        )
        .await
        .contains(&open_turn.id)
    );
    assert_eq!(
        load_page_dom(
            &fixture,
            &build_trace_path(&delivered_turn.trace_id),
            "trace-delivered"
        )
        .await
        .matches(&format!(">chat {MODEL}<"))
        .count(),
        3
    );
}

#[tokio::test]
async fn status_page_shows_completeness_first() {
    let fixture = Fixture::start_with_launch(|launch| launch.with_journal().with_backfill(true))
        .await
        .with_runtime_export();
    wait_until("the feed", async || {
        fixture.envoy.get_status().await["feed"]["health"] == "following"
    })
    .await;
    let (unexported_turn, mut turns) = (generate_turn(1), Vec::new());
    fixture.runtime.record_in_feed(from_ref(&unexported_turn));
    fixture.runtime.set_script(
        "paused",
        TurnScript {
            shape: TurnShape {
                needs_approval: true,
                ..TurnShape::default()
            },
            ..TurnScript::default()
        },
    );
    let paused_turn = fixture.start_turn("paused", None).await;
    for session in ["s-1", "s-2", "s-3"] {
        turns.push(fixture.start_turn(session, None).await);
    }
    wait_until("a recovered turn", async || {
        fixture.envoy.get_status().await["feed"]["turns"]["recovered"] == 1
    })
    .await;
    wait_until("every turn", async || {
        fixture.envoy.get_status().await["completeness"]["verdict"] == "complete"
    })
    .await;

    let dom = load_page_dom(&fixture, "/wholetrace/status", "status").await;
    let expected_sequence = [
        "Every turn that the Runtime ran has arrived.",
        "<b>4</b>turns ran",
        "<b>1</b>recovered",
        ">following<",
        "<dt>Last delivery</dt>",
        &to_hex(&paused_turn.trace_id),
        "Recent traces",
        &to_hex(&unexported_turn.trace_id),
    ];
    assert!(
        expected_sequence
            .iter()
            .try_fold(&*dom, |remaining_text, text| Some(
                remaining_text.split_once(text)?.1
            ))
            .is_some(),
        "{dom}"
    );
    assert!(!dom.contains("None since"), "{dom}");
    assert!(
        load_page_dom(&fixture, &build_trace_path(&turns[0].trace_id), "trace")
            .await
            .contains("Sends")
    );

    fixture.runtime.add_historical_turns(
        (0..400).map(|index| (format!("old-{index}"), now_nanos() - 600_000_000_000)),
    );
    fixture.runtime.set_read_latency(Duration::from_secs(1));
    let resend = fixture
        .envoy
        .build_call("POST", "/wholetrace/backfill")
        .with_json(&json!({"since": "1h", "until": "5m"}));
    assert_eq!(resend.send_request().await.status, 202);
    wait_until("the list", async || {
        fixture.envoy.get_status().await["resend"]["is_listed"] == true
    })
    .await;
    fixture.runtime.fail_feed_requests(usize::MAX);
    fixture.envoy.wait_for_metric("feed_failing", 1).await;
    let dom = load_page_dom(&fixture, "/wholetrace/status", "status-troubled").await;
    assert!(
        ["feed cannot be read", "answered 503", r#"max="400""#]
            .iter()
            .all(|text| dom.contains(text)),
        "{dom}"
    );
}

#[tokio::test]
async fn search_finds_session_and_escapes_input() {
    let fixture = Fixture::start_with_defaults().await;
    let turn = TurnGenerator::new(1).generate_session_turn(MARKUP, &TurnShape::default());
    fixture.envoy.export_spans(&turn.spans).await;
    fixture
        .envoy
        .wait_for_state(&turn.trace_id, "delivered")
        .await;
    let match_page = load_page_dom(&fixture, &build_find_path(MARKUP), "search").await;
    assert!(
        match_page.contains(&format!(r#"href="{}""#, build_trace_path(&turn.trace_id))),
        "{match_page}"
    );
    assert!(
        match_page.contains(r#"action="/wholetrace/find""#) && match_page.contains(r#"name="q""#),
        "{match_page}"
    );
    let no_match_page = load_page_dom(
        &fixture,
        &build_find_path(&format!("x\">{MARKUP}")),
        "search-unknown",
    )
    .await;
    assert!(
        no_match_page.contains("No held or recently released trace"),
        "{no_match_page}"
    );
    for dom in [match_page, no_match_page] {
        // The serializer does not escape `<` inside the search input's quoted value.
        let (prefix, suffix) = dom.split_once(" value=\"").unwrap();
        let remaining_text = [prefix, suffix.split_once('"').unwrap().1].concat();
        assert!(
            !remaining_text.contains("<img") && !remaining_text.contains("<script"),
            "{dom}"
        );
    }
}
