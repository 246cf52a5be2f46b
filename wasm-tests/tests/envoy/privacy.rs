//! Private data appears in no request, log or page, and other data is sent unchanged.

use harness::envoy::Envoy;
use opentelemetry_proto::tonic::trace::v1::span::{Event, Link};
use serde_json::{Value, json};
use stand_ins::glassray::{self, IngestOptions, StoredTrace};
use stand_ins::otlp::{
    Span, Status, WireFormat, build_attributes, build_export, get_scalar, to_hex,
};
use stand_ins::runtime;
use stand_ins::samples::{Leak, generate_credential_free_texts, generate_leaks};
use stand_ins::turn::{ANSWER, Turn, TurnGenerator, TurnShape};
use stand_ins::wait::wait_until;

use crate::fixture::{Fixture, build_launch_config, generate_turn, wait_for_edge_span};
use crate::fleet::{configure_as_only_assembler, wait_for_healthy_members};
use crate::shaping::assert_single_tree;

const REDACTION_MARKER: &str = "[REDACTED]";
const TOKEN: &str = "the-receive-token";

fn generate_all_leaks(seed: u64) -> Vec<Leak> {
    let configured_keys = [glassray::KEY, runtime::KEY, TOKEN].map(|key| Leak {
        text: format!("saw {key}"),
        secret: key.into(),
    });
    generate_leaks(&mut fastrand::Rng::with_seed(seed))
        .into_iter()
        .chain(configured_keys)
        .collect()
}

/// Generates a turn with `text` in every field that can contain text.
fn generate_turn_with_text(text: &str, generator: &mut TurnGenerator) -> Turn {
    let mut turn = generator.generate_turn(&TurnShape {
        user_input: text.into(),
        ..TurnShape::default()
    });
    let nested_json = json!({"steps": [{"command": text}], text: 1});
    let text_attributes = build_attributes(
        json!({"plain": text, "nested": nested_json, "json": nested_json.to_string()}),
    );
    let tool = &mut turn.spans[1];
    tool.attributes
        .retain(|pair| pair.key != "gen_ai.tool.call.arguments");
    tool.attributes.extend(
        build_attributes(json!({"gen_ai.tool.call.arguments": nested_json}))
            .into_iter()
            .chain(text_attributes.clone()),
    );
    tool.name = text.into();
    tool.status = Some(Status {
        code: 2,
        message: text.into(),
    });
    tool.events = vec![Event {
        name: text.into(),
        attributes: text_attributes.clone(),
        ..Event::default()
    }];
    tool.links = vec![Link {
        trace_id: vec![1; 16],
        span_id: vec![1; 8],
        attributes: text_attributes,
        ..Link::default()
    }];
    turn
}

async fn assert_secrets_are_absent(fixture: &Fixture, turns: &[Turn], leaks: &[Leak]) {
    let mut observed_output = fixture.envoy.read_log()
        + &fixture
            .envoy
            .send_admin_request("GET", "/config_dump")
            .await
            .to_text();
    let mut pages = vec!["/wholetrace/status".to_owned()];
    for turn in turns {
        let trace = fixture.wait_for_complete_trace(turn).await;
        let tool = trace.find_span(&turn.spans[1].span_id).unwrap();
        for key in ["json", "input.value"] {
            let text = get_scalar(&tool.attributes, key);
            assert!(
                serde_json::from_str::<Value>(text.as_str().unwrap())
                    .unwrap()
                    .to_string()
                    .contains(REDACTION_MARKER)
            );
        }
        pages.push(format!("/wholetrace/traces/{}", to_hex(&turn.trace_id)));
    }
    for (page, accept_header) in pages
        .iter()
        .flat_map(|page| [(page, "text/html"), (page, "application/json")])
    {
        observed_output += &fixture
            .envoy
            .build_call("GET", page)
            .with_header("accept", accept_header)
            .send_request()
            .await
            .to_text();
    }
    let sent_text =
        String::from_utf8_lossy(&fixture.ingest.lock_store().received_bytes).into_owned();
    assert!(sent_text.contains(REDACTION_MARKER));
    observed_output += &sent_text;
    let leaked_texts: Vec<_> = leaks
        .iter()
        .filter(|leak| observed_output.contains(&leak.secret))
        .map(|leak| &leak.text)
        .collect();
    assert_eq!(leaked_texts, [""; 0]);
}

async fn start_with_all_keys(changes: Value) -> Fixture {
    Fixture::start_with_ingest(build_recording_options(), |launch| {
        launch
            .with_backfill(true)
            .with_env("WHOLETRACE_TOKEN", TOKEN)
            .with_config(changes)
    })
    .await
}

fn build_recording_options() -> IngestOptions {
    IngestOptions {
        records_bodies: true,
        ..IngestOptions::default()
    }
}

#[tokio::test]
async fn exported_credentials_never_leak() {
    let (mut generator, leaks) = (TurnGenerator::new(1), generate_all_leaks(1));
    for (format, encoding) in [
        (WireFormat::Json, "protobuf"),
        (WireFormat::Protobuf, "json"),
    ] {
        let (fixture, mut turns) = (
            start_with_all_keys(json!({"ingest": {"encoding": encoding}})).await,
            Vec::new(),
        );
        for Leak { text, .. } in &leaks {
            let turn = generate_turn_with_text(text, &mut generator);
            let mut export = build_export(text, text, &turn.spans);
            export.resource_spans[0].scope_spans[0]
                .scope
                .as_mut()
                .unwrap()
                .attributes = build_attributes(json!({"a": text}));
            fixture.envoy.send_export_with_format(format, &export).await;
            turns.push(turn);
        }
        assert_secrets_are_absent(&fixture, &turns, &leaks).await;
        wait_until("the redaction count", async || {
            fixture.envoy.get_metric("values_redacted").await >= 20 * leaks.len() as u64
        })
        .await;
    }
}

#[tokio::test]
async fn backfilled_credentials_never_leak() {
    let (mut generator, leaks) = (TurnGenerator::new(2), generate_all_leaks(2));
    let fixture = start_with_all_keys(json!({"assemble": {"idle": "1s"}})).await;
    let mut turns = Vec::new();
    for Leak { text, .. } in &leaks {
        let [requested_turn, partially_exported_turn] =
            [(); 2].map(|()| generate_turn_with_text(text, &mut generator));
        fixture
            .runtime
            .record_turns(&[requested_turn.clone(), partially_exported_turn.clone()]);
        let name = json!({"session": requested_turn.session, "turn": requested_turn.id});
        assert_eq!(
            fixture
                .envoy
                .build_call("POST", "/wholetrace/backfill")
                .with_json(&name)
                .send_request()
                .await
                .status,
            200
        );
        fixture
            .envoy
            .export_spans(&partially_exported_turn.spans[..1])
            .await;
        turns.extend([requested_turn, partially_exported_turn]);
    }
    assert_secrets_are_absent(&fixture, &turns, &leaks).await;
}

#[tokio::test]
async fn edge_redacts_before_forwarding() {
    let fixture = Fixture::start_with_ingest(build_recording_options(), |launch| {
        configure_as_only_assembler(launch).with_config(json!({"redact": {"secrets": false}}))
    })
    .await;
    let edge = build_launch_config("edge", &fixture.runtime, &fixture.ingest)
        .with_assemblers(&[fixture.envoy.ports.otlp]);
    let edge = Envoy::start_process(
        &edge.with_config(json!({"propagate": {"tags": {"note": {"header": "x-note"}}}})),
    )
    .await;
    wait_for_healthy_members([&fixture.envoy, &edge].into_iter(), 1).await;
    let Leak { text, secret } = &generate_all_leaks(3)[0];
    let command = json!({"type": "message", "content": text});
    let turn = fixture
        .send_message(
            "s",
            runtime::build_command_call(edge.ports.public_port, "s", &command)
                .with_header("x-note", text),
        )
        .await;
    wait_for_edge_span(&fixture.envoy, &turn).await;
    edge.export_spans(&turn.spans).await;
    let trace = fixture.wait_for_complete_trace(&turn).await;
    assert_eq!(
        [trace.get_tag("note"), trace.get_tag("input.value")],
        ["use [REDACTED] now"; 2]
    );
    assert!(!String::from_utf8_lossy(&fixture.ingest.lock_store().received_bytes).contains(secret));
}

#[tokio::test]
async fn non_sensitive_text_is_unchanged() {
    let fixture = Fixture::start_with_defaults().await;
    let texts = generate_credential_free_texts(1 << 20, &mut fastrand::Rng::with_seed(1));
    let text_attributes =
        json!({"each": texts, "joined": texts.join("\n"), "json": json!(texts).to_string()});
    let span = Span {
        attributes: build_attributes(text_attributes),
        ..TurnGenerator::new(1).generate_span("ordinary")
    };
    fixture.export_caller_span(&span).await;
    let trace = fixture
        .wait_for_spans(&span.trace_id, std::slice::from_ref(&span))
        .await;
    assert!(trace.spans == [span]);
    assert_eq!(fixture.envoy.get_metric("values_redacted").await, 0);
}

fn assert_content_visibility(trace: &StoredTrace, turn: &Turn, is_hidden: bool) {
    assert_single_tree(trace, turn.root(), &[turn]);
    let sent_text = format!("{trace:?}");
    for content_text in ["colis", ANSWER, "One moment", "in transit"] {
        assert_eq!(
            sent_text.contains(content_text),
            !is_hidden,
            "{content_text} in {}",
            turn.session
        );
    }
    assert_eq!(trace.get_tag("input.value") == REDACTION_MARKER, is_hidden);
    let get_input_tokens = |span: &Span| get_scalar(&span.attributes, "gen_ai.usage.input_tokens");
    assert_eq!(
        get_input_tokens(trace.find_span(&turn.spans[0].span_id).unwrap()),
        get_input_tokens(&turn.spans[0])
    );
}

#[tokio::test]
async fn hidden_content_keeps_structure_and_usage() {
    let fixture = Fixture::start_with_config(json!({"redact": {"content": "hide"}})).await;
    let turn = fixture.export_turn(1).await;
    assert_content_visibility(&fixture.wait_for_complete_trace(&turn).await, &turn, true);
}

#[tokio::test]
async fn listed_or_unknown_tag_hides_content() {
    let fixture = Fixture::start_with_config(json!({
        "propagate": {"tags": {"glassray.customer": {"header": "x-customer"}}},
        "redact": {"hide_content_for": {"glassray.customer": ["acme"]}},
    }))
    .await;
    let mut cases = Vec::new();
    for (index, (customer, is_hidden)) in [("acme", true), ("other", false), ("", true)]
        .into_iter()
        .enumerate()
    {
        let tag = build_attributes(json!({"glassray.customer": customer}));
        let session = format!("header-{customer}");
        let header_tagged_turn = fixture
            .send_message(
                &session,
                fixture
                    .build_message(&session, None)
                    .with_header("x-customer", customer),
            )
            .await;
        wait_for_edge_span(&fixture.envoy, &header_tagged_turn).await;
        fixture.envoy.export_spans(&header_tagged_turn.spans).await;

        let caller = Span {
            attributes: tag.clone(),
            ..TurnGenerator::new(10 + index as u64).generate_span("POST /chat")
        };
        let caller_tagged_turn = generate_turn(20 + index as u64).with_parent(&caller);
        fixture
            .envoy
            .export_spans(&[&caller_tagged_turn.spans[..], &[caller]].concat())
            .await;

        let resource_tagged_turn = generate_turn(30 + index as u64);
        let mut export = build_export(
            "nylorun-runtime",
            "@nylorun/runtime",
            &resource_tagged_turn.spans,
        );
        export.resource_spans[0]
            .resource
            .as_mut()
            .unwrap()
            .attributes
            .extend(tag);
        fixture
            .envoy
            .send_export_with_format(WireFormat::Json, &export)
            .await;
        cases.extend(
            [header_tagged_turn, caller_tagged_turn, resource_tagged_turn]
                .map(|turn| (turn, is_hidden)),
        );
    }
    for (turn, is_hidden) in cases {
        assert_content_visibility(
            &fixture.wait_for_complete_trace(&turn).await,
            &turn,
            is_hidden,
        );
    }
}
