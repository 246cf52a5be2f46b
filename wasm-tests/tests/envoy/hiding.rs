//! What is sent while content is hidden, and which rules apply to a backlog.

use std::fs;
use std::slice::from_ref;

use harness::envoy::{Discovery, Envoy, LaunchConfig, resolve_project_path};
use opentelemetry_proto::tonic::trace::v1::span::{Event, Link};
use serde_json::{Value, json};
use stand_ins::glassray::{IngestFault, IngestOptions, StoredTrace};
use stand_ins::otlp::{Span, Status, WireFormat, build_attributes, build_export, get_scalar};
use stand_ins::turn::{ANSWER, Turn, TurnGenerator, TurnShape};
use stand_ins::wait::{wait_until, wait_until_some};

use crate::fixture::{
    Fixture, build_launch_config, export_foreign_span, generate_tool_span, generate_turn,
    wait_for_edge_span,
};
use crate::fleet::{configure_as_only_assembler, wait_for_healthy_members};
use crate::pushes::build_upgraded_module;

const REDACTION_MARKER: &str = "[REDACTED]";
const PROMPT: &str = "Is my diagnosis in the letter to Zelda?";
const EMAIL: &str = "zelda@example.org";

async fn start_recording_fixture(
    configure_launch: impl FnOnce(LaunchConfig) -> LaunchConfig,
) -> Fixture {
    Fixture::start_with_ingest(
        IngestOptions {
            records_bodies: true,
            ..IngestOptions::default()
        },
        configure_launch,
    )
    .await
}

/// Checks every request body since the last [`clear_received_bytes`], including those that the
/// ingest refused.
fn assert_not_received(fixture: &Fixture, texts: &[&str]) {
    let received_text =
        String::from_utf8_lossy(&fixture.ingest.lock_store().received_bytes).into_owned();
    assert!(
        received_text.contains(REDACTION_MARKER),
        "nothing was redacted"
    );
    let leaked_texts: Vec<_> = texts
        .iter()
        .filter(|text| received_text.contains(**text))
        .collect();
    assert!(
        leaked_texts.is_empty(),
        "the ingest received {leaked_texts:?}"
    );
}

fn clear_received_bytes(fixture: &Fixture) {
    fixture.ingest.lock_store().received_bytes.clear();
}

/// Starts a turn whose request has `value` in the header `x-tag`, and waits until its edge span is
/// held.
async fn start_tagged_turn(fixture: &Fixture, session: &str, value: &str) -> Turn {
    let turn = fixture
        .send_message(
            session,
            fixture
                .build_message(session, None)
                .with_header("x-tag", value),
        )
        .await;
    wait_for_edge_span(&fixture.envoy, &turn).await;
    turn
}

async fn wait_for_continuation(fixture: &Fixture, trace_id: &[u8]) -> StoredTrace {
    wait_until_some("a continuation", async || {
        fixture
            .ingest
            .lock_store()
            .list_continuations(trace_id)
            .pop()
    })
    .await
}

#[tokio::test]
async fn hide_covers_all_producers_and_fields() {
    let fixture = start_recording_fixture(|launch| {
        launch.with_config(json!({"redact": {"content": "hide"}}))
    })
    .await;
    let content = build_attributes(json!({
        "pydantic_ai.all_messages": json!([{"role": "user", "content": PROMPT}]).to_string(),
        "gcp.vertex.agent.llm_request": PROMPT,
        "user_prompt": PROMPT,
        "llm.openai.messages": [PROMPT],
        "mastra.agent_run.input": {"messages": [{"content": PROMPT}]},
        "llm.invocation_parameters": PROMPT,
        PROMPT: 1,
    }));
    let turn = generate_turn(1);
    let mut span = generate_tool_span(&turn);
    span.name = PROMPT.into();
    span.trace_state = "user=Zelda".into();
    span.status = Some(Status {
        code: 2,
        message: PROMPT.into(),
    });
    span.attributes = build_attributes(
        json!({"gen_ai.request.model": "gpt-5", "retry_count": 2, "stream": true}),
    );
    span.attributes.extend(content.clone());
    span.events = vec![Event {
        name: PROMPT.into(),
        attributes: content.clone(),
        ..Event::default()
    }];
    span.links = vec![Link {
        trace_id: vec![1; 16],
        span_id: vec![1; 8],
        attributes: content.clone(),
        ..Link::default()
    }];
    let mut request = build_export("shop", "pydantic-ai", from_ref(&span));
    let group = &mut request.resource_spans[0];
    group
        .resource
        .as_mut()
        .unwrap()
        .attributes
        .extend(content.clone());
    group.scope_spans[0].scope.as_mut().unwrap().attributes = content;
    fixture
        .envoy
        .send_export_with_format(WireFormat::Protobuf, &request)
        .await;
    fixture.envoy.export_spans(&turn.spans).await;

    let trace = fixture
        .wait_for_spans(&turn.trace_id, &[&turn.spans[..], from_ref(&span)].concat())
        .await;
    assert_not_received(&fixture, &["Zelda", ANSWER]);
    let sent_attributes = &trace.find_span(&span.span_id).unwrap().attributes;
    let retained_values = ["gen_ai.request.model", "retry_count", "stream"]
        .map(|key| get_scalar(sent_attributes, key));
    assert_eq!(retained_values, [json!("gpt-5"), json!(2), json!(true)]);
}

#[tokio::test]
async fn hidden_turn_keeps_metadata_and_allowed_attributes() {
    let fixture = Fixture::start_with_config(json!({
        "propagate": {"tags": {"plan": {"header": "x-tag"}}},
        "redact": {"content": "hide", "allow_attributes": ["order.state", "shop.*"]},
    }))
    .await;
    let turn = start_tagged_turn(&fixture, "session", "gold").await;
    let mut span = generate_tool_span(&turn);
    span.attributes = build_attributes(
        json!({"order.state": "paid", "shop.region": "north", "order.note": PROMPT}),
    );
    export_foreign_span(&fixture.envoy, &span).await;
    fixture.envoy.export_spans(&turn.spans).await;

    let trace = fixture
        .wait_for_spans(&turn.trace_id, &[&turn.spans[..], from_ref(&span)].concat())
        .await;
    assert_eq!(trace.root().unwrap().name, turn.root().name);
    assert_eq!(
        trace.get_agent_name(),
        get_scalar(&turn.root().attributes, "gen_ai.agent.name")
    );
    let tags =
        ["plan", "session.id", "nylorun.turn.status", "input.value"].map(|key| trace.get_tag(key));
    assert_eq!(tags, ["gold", "session", "completed", REDACTION_MARKER]);
    assert_eq!(
        trace.sum_cost(),
        turn.spans
            .iter()
            .filter(|span| span.name.starts_with("chat"))
            .map(read_cost)
            .sum::<f64>()
    );
    let model = get_scalar(
        &trace.find_span(&turn.spans[0].span_id).unwrap().attributes,
        "gen_ai.request.model",
    );
    assert_eq!(
        model,
        get_scalar(&turn.spans[0].attributes, "gen_ai.response.model")
    );
    let sent_attributes = &trace.find_span(&span.span_id).unwrap().attributes;
    assert_eq!(
        ["order.state", "shop.region", "order.note"].map(|key| get_scalar(sent_attributes, key)),
        ["paid", "north", REDACTION_MARKER]
    );
}

fn read_cost(span: &Span) -> f64 {
    get_scalar(&span.attributes, "nylorun.usage.cost_usd")
        .as_f64()
        .unwrap()
}

#[tokio::test]
async fn hide_content_for_ignores_case_and_quoting() {
    let fixture = Fixture::start_with_config(json!({
        "propagate": {"tags": {"glassray.customer": {"header": "x-tag"}}},
        "redact": {"hide_content_for": {"glassray.customer": ["acme", "Müller AG"]}},
    }))
    .await;
    let mut cases = Vec::new();
    for (customer, is_hidden) in [
        ("Acme", true),
        ("other, ACME", true),
        ("\"acme\"", true),
        ("M%C3%9CLLER%20AG", true),
        ("acme2", false),
    ] {
        let turn = start_tagged_turn(&fixture, &format!("session-{}", cases.len()), customer).await;
        fixture.envoy.export_spans(&turn.spans).await;
        cases.push((turn, customer, is_hidden));
    }
    for (turn, customer, is_hidden) in cases {
        let trace = fixture.wait_for_complete_trace(&turn).await;
        assert_eq!(
            format!("{trace:?}").contains(ANSWER),
            !is_hidden,
            "{customer}"
        );
        assert_eq!(trace.get_tag("glassray.customer"), customer);
    }
}

#[derive(Clone, Copy)]
enum Rollout {
    ConfigUpdate,
    Restart,
    Handover,
}

/// Turns `redact_section` on while the assembler has one trace of each kind that can still be
/// pushed.
async fn assert_rules_apply_to_backlog(
    rollout: Rollout,
    redact_section: Value,
    private_texts: &[&str],
) {
    let config = json!({"propagate": {"tags": {"user.id": {"header": "x-tag"}}}});
    let mut fixture = start_recording_fixture(|launch| {
        configure_as_only_assembler(launch)
            .with_journal()
            .with_discovery(Discovery::Listeners)
            .with_config(config)
    })
    .await;
    let edge = build_launch_config("edge", &fixture.runtime, &fixture.ingest)
        .with_assemblers(&[fixture.envoy.ports.otlp]);
    let edge = Envoy::start_process(&edge).await;
    wait_for_healthy_members([&fixture.envoy, &edge].into_iter(), 1).await;

    // A trace is released at once only while `retain` is short.
    let initial_launch = fixture.envoy.launch.clone();
    let released_turn = start_tagged_turn(&fixture, "released", EMAIL).await;
    fixture.envoy.export_spans(&released_turn.spans).await;
    fixture
        .envoy
        .push_config(
            &initial_launch
                .clone()
                .with_config(json!({"assemble": {"retain": "1ms"}})),
        )
        .await;
    fixture.envoy.wait_for_metric("traces_released", 1).await;
    fixture
        .envoy
        .push_config(
            &initial_launch
                .clone()
                .with_config(json!({"assemble": {"memory": "100MiB"}})),
        )
        .await;
    fixture
        .envoy
        .wait_for_metric("budget_bytes", 100 << 20)
        .await;

    let shape = TurnShape {
        user_input: format!("{PROMPT} Write to {EMAIL}"),
        ..TurnShape::default()
    };
    let mut generator = TurnGenerator::new(1);
    let [retained_turn, failed_turn, forwarded_turn, open_turn] =
        [(); 4].map(|()| generator.generate_turn(&shape));
    fixture.envoy.export_spans(&retained_turn.spans).await;
    fixture
        .envoy
        .wait_for_state(&retained_turn.trace_id, "delivered")
        .await;
    fixture
        .ingest
        .inject_faults(|_| Some(IngestFault::Status(503)));
    fixture
        .envoy
        .export_spans(&[&failed_turn.spans[..], open_turn.steps()].concat())
        .await;
    edge.export_spans(&forwarded_turn.spans).await;
    wait_until("a failed push", async || {
        fixture.envoy.get_metric("ingest_retries").await > 0
    })
    .await;

    // The changed budget indicates that the assembler has applied the new settings.
    let changed_launch = initial_launch
        .with_config(json!({"redact": redact_section, "assemble": {"memory": "200MiB"}}));
    let module = build_upgraded_module(1);
    match rollout {
        Rollout::ConfigUpdate => fixture.envoy.push_config(&changed_launch).await,
        Rollout::Handover => {
            fixture
                .envoy
                .push_config(&changed_launch.with_env("WHOLETRACE_WASM", module.path().display()))
                .await
        }
        Rollout::Restart => {
            fixture.envoy.launch = changed_launch;
            fixture.envoy.restart_process().await;
            wait_for_healthy_members([&fixture.envoy].into_iter(), 1).await;
        }
    }
    fixture
        .envoy
        .wait_for_metric("budget_bytes", 200 << 20)
        .await;
    clear_received_bytes(&fixture);
    fixture.ingest.inject_faults(|_| None);
    fixture.envoy.export_spans(from_ref(open_turn.root())).await;
    export_foreign_span(&fixture.envoy, &generate_tool_span(&retained_turn)).await;
    export_foreign_span(&fixture.envoy, &generate_tool_span(&released_turn)).await;

    for turn in [&failed_turn, &forwarded_turn, &open_turn] {
        fixture.wait_for_complete_trace(turn).await;
    }
    fixture
        .wait_for_spans(
            &retained_turn.trace_id,
            &[
                &retained_turn.spans[..],
                &[generate_tool_span(&retained_turn)],
            ]
            .concat(),
        )
        .await;
    let user = wait_for_continuation(&fixture, &released_turn.trace_id)
        .await
        .get_tag("user.id");
    assert_eq!(
        user,
        if private_texts.contains(&EMAIL) {
            REDACTION_MARKER
        } else {
            EMAIL
        }
    );
    assert_not_received(&fixture, private_texts);
}

#[tokio::test]
async fn hide_applies_to_backlog_after_reload() {
    assert_rules_apply_to_backlog(
        Rollout::ConfigUpdate,
        json!({"content": "hide"}),
        &[PROMPT, ANSWER],
    )
    .await;
}

#[tokio::test]
async fn personal_applies_to_backlog_after_reload() {
    assert_rules_apply_to_backlog(
        Rollout::ConfigUpdate,
        json!({"personal": ["email"]}),
        &[EMAIL],
    )
    .await;
}

#[tokio::test]
async fn new_rules_apply_to_backlog_after_restart() {
    let redact_section = json!({"content": "hide", "personal": ["email"]});
    assert_rules_apply_to_backlog(Rollout::Restart, redact_section, &[PROMPT, ANSWER, EMAIL]).await;
}

#[tokio::test]
async fn new_rules_apply_to_backlog_after_handover() {
    let redact_section = json!({"content": "hide", "personal": ["email"]});
    assert_rules_apply_to_backlog(Rollout::Handover, redact_section, &[PROMPT, ANSWER, EMAIL])
        .await;
}

/// Written by version 0.2.0 with its clock at 2026-01-01. Its only tombstone has this trace id and
/// this `user.id`.
const AGED_JOURNAL: &str = "tests/core/fixtures/journal-with-aged-tags";
const AGED_TRACE_ID: [u8; 16] = [0, 0, 0, 0, 0, 0, 0, 1, 0, 0, 0, 0, 0, 0, 0, 1];
const AGED_USER_ID: &str = "user-4711";

#[tokio::test]
async fn tombstone_tags_expire_from_memory_and_disk() {
    let fixture = Fixture::start_with_launch(|launch| {
        let launch = launch.with_journal();
        let directory = launch.get_state_dir().join("journal");
        fs::create_dir_all(&directory).unwrap();
        for entry in fs::read_dir(resolve_project_path(AGED_JOURNAL))
            .unwrap()
            .flatten()
        {
            fs::copy(entry.path(), directory.join(entry.file_name())).unwrap();
        }
        assert!(is_in_journal(&launch, AGED_USER_ID));
        launch
    })
    .await;
    wait_until("the tombstone", async || {
        !fixture
            .envoy
            .get_trace_status(&AGED_TRACE_ID)
            .await
            .is_null()
    })
    .await;
    wait_until("user.id to be removed from the journal", async || {
        !is_in_journal(&fixture.envoy.launch, AGED_USER_ID)
    })
    .await;

    // The rest of the tombstone remains, so a late span still cannot erase the trace.
    let late_span = Span {
        trace_id: AGED_TRACE_ID.into(),
        ..TurnGenerator::new(1).generate_span("late")
    };
    export_foreign_span(&fixture.envoy, &late_span).await;
    assert_eq!(
        wait_for_continuation(&fixture, &AGED_TRACE_ID)
            .await
            .get_tag("user.id"),
        Value::Null
    );
}

fn is_in_journal(launch: &LaunchConfig, text: &str) -> bool {
    let entries = fs::read_dir(launch.get_state_dir().join("journal"))
        .unwrap()
        .flatten();
    // The assembler may delete an object between the listing and the read.
    let mut objects = entries.filter_map(|entry| fs::read(entry.path()).ok());
    objects.any(|object| String::from_utf8_lossy(&object).contains(text))
}
