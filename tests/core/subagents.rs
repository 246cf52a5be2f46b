//! Turns that run subagents, each of which has an `invoke_agent` span of its own.

use serde_json::json;
use wholetrace::sharing::message::Message;
use wholetrace::time::Instant;

use crate::bucket::{Bucket, build_journal_config};
use crate::fixture::*;
use crate::spans::*;

const SUBAGENT_PATH: &str = "support/researcher";

fn with_output(span: Span, output: &str) -> Span {
    span.with_attribute(
        "gen_ai.output.messages",
        build_string_value(&json!([{"role": "assistant", "content": output}]).to_string()),
    )
}

fn create_root() -> Span {
    with_output(build_root_span(1, 10), "turn output")
        .with_attribute("nylorun.turn.status", build_string_value("completed"))
}

fn create_marker(id: u64, name: &str) -> Span {
    Span {
        name: name.into(),
        ..build_turn_span(1, id, 10, name)
    }
}

fn list_synthetic_ids(fixture: &Fixture) -> Vec<u64> {
    let spans = fixture.ingest.traces.values().flatten();
    spans
        .filter(|span| span.get_attribute("wholetrace.made").is_some())
        .map(Span::id)
        .collect()
}

#[test]
fn root_has_turn_output_and_status() {
    let mut fixture = Fixture::new(json!({}));
    let failed_span = build_subagent_span(1, 14, 10, SUBAGENT_PATH)
        .with_attribute("error.type", build_string_value("delegation.failed"))
        .with_error_status();
    let completed_span = with_output(
        build_subagent_span(1, 12, 10, SUBAGENT_PATH),
        "subagent output",
    );
    fixture.export_spans(&[
        build_chat_span(1, 11, 10),
        build_subagent_chat_span(1, 13, 10, 12),
        completed_span,
        failed_span,
        create_root(),
    ]);
    fixture.advance_time(10);
    let root = fixture.ingest.get_root(1);
    assert_eq!(
        (root.id(), root.get_attribute("output.value"), &root.status),
        (10, Some(&build_string_value("turn output")), &None)
    );
    assert_eq!(
        (
            root.get_attribute("gen_ai.agent.id"),
            list_synthetic_ids(&fixture)
        ),
        (None, vec![])
    );
    assert_eq!(
        fixture.ingest.get_span(1, 12).get_attribute("output.value"),
        Some(&build_string_value("subagent output"))
    );
    assert_eq!(
        fixture
            .ingest
            .get_span(1, 14)
            .get_attribute("error.message"),
        Some(&build_string_value("delegation.failed"))
    );
    assert_eq!(fixture.get_status()["turns_with_content"], 1);
}

#[test]
fn provisional_root_has_the_turns_id() {
    let build_nested_span = || build_subagent_span(1, 7, 10, "support/researcher/reader");
    for (spans, status) in [
        (
            vec![
                build_chat_span(1, 11, 10),
                build_subagent_span(1, 12, 10, SUBAGENT_PATH),
            ],
            "running",
        ),
        (
            vec![
                build_subagent_chat_span(1, 5, 10, 4),
                build_chat_span(1, 11, 10),
            ],
            "running",
        ),
        (
            vec![
                build_subagent_chat_span(1, 5, 10, 4),
                build_subagent_chat_span(1, 8, 10, 6),
                build_subagent_span(1, 12, 10, SUBAGENT_PATH),
            ],
            "running",
        ),
        (
            vec![
                build_nested_span().with_parent(4),
                build_subagent_chat_span(1, 8, 10, 7),
                build_chat_span(1, 11, 10),
            ],
            "running",
        ),
        (
            vec![
                build_subagent_chat_span(1, 5, 10, 4),
                create_marker(13, "turn.paused"),
            ],
            "paused",
        ),
        (
            vec![
                create_marker(13, "turn.paused"),
                create_marker(14, "interaction.answered"),
            ],
            "running",
        ),
    ] {
        let mut fixture = Fixture::new(json!({}));
        fixture.export_spans(&spans);
        fixture.advance_time(60);
        assert_eq!(
            fixture.ingest.request_count, 0,
            "an open turn was pushed as complete"
        );
        fixture.advance_time(1000);
        assert_eq!(
            (
                fixture.ingest.get_root(1).id(),
                list_synthetic_ids(&fixture)
            ),
            (10, vec![10])
        );
        assert_eq!(
            fixture
                .ingest
                .get_root(1)
                .get_attribute("nylorun.turn.status"),
            Some(&build_string_value(status))
        );
    }
}

#[test]
fn running_subagent_is_not_turn_root() {
    let mut fixture = Fixture::new(json!({}));
    fixture.export_spans(&[
        build_subagent_chat_span(1, 5, 10, 4),
        build_subagent_chat_span(1, 6, 10, 4),
    ]);
    fixture.advance_time(1000);
    assert_eq!(
        (
            fixture.ingest.list_span_ids(1),
            list_synthetic_ids(&fixture)
        ),
        (vec![5, 6], vec![])
    );
}

#[test]
fn lost_root_is_recovered_after_a_subagent() {
    let mut settings = json!({"runtime": build_runtime_config()});
    settings["runtime"]["follow"] = json!(true);
    let mut fixture = Fixture::new(settings);
    fixture.advance_time(1);
    let spans = [
        build_chat_span(1, 11, 10),
        build_subagent_span(1, 12, 10, SUBAGENT_PATH),
        create_root(),
    ]
    .map(|span| span.with_time_range(fixture.now, fixture.now));
    fixture.export_spans(&spans[..2]);
    fixture.record_spans(&spans[2..]);
    fixture.feed.ended_turns.push(("10".into(), fixture.now));
    fixture.advance_time(60);
    assert_eq!(
        (
            fixture.ingest.list_span_ids(1),
            fixture.ingest.request_count
        ),
        (vec![10, 11, 12], 1)
    );
}

/// Version 0.1.0 skips a span with an unknown role, and version 0.2.0 gives a subagent span the
/// root's role.
#[test]
fn agent_spans_share_one_role_number() {
    let get_role_number = |span: Span| {
        let message = Message::from_batch(build_batch(std::slice::from_ref(&span))).bytes;
        message[memchr::memmem::find(&message, &prost::Message::encode_to_vec(&span)).unwrap() - 1]
    };
    assert_eq!(
        [
            get_role_number(create_root()),
            get_role_number(build_subagent_span(1, 12, 10, SUBAGENT_PATH))
        ],
        [3, 3]
    );
}

/// Version 0.2.0 wrote both fixtures at 20 s. It classified subagent 12 of trace 1 as a root and
/// delivered that trace. It stored subagent 22 of trace 2 in a record that only adds spans. Never
/// regenerate the fixtures.
#[test]
fn subagent_stored_as_root_is_reclassified() {
    let loaders: [fn(&mut Fixture); 2] = [
        |fixture| fixture.bucket = Bucket::from_fixture("journal-with-subagents"),
        |fixture| {
            fixture.assembler.handle_handover(
                include_bytes!("fixtures/state-with-subagents.bin"),
                Instant::ZERO,
                Instant(fixture.now),
            )
        },
    ];
    for (load_state, settings) in loaders
        .into_iter()
        .zip([json!({"journal": build_journal_config()}), json!({})])
    {
        let mut fixture = Fixture::new(settings);
        fixture.now += 21_000;
        load_state(&mut fixture);
        fixture.advance_time(60);
        assert_eq!(
            [
                &fixture.get_trace_status(1)["state"],
                &fixture.get_trace_status(2)["state"]
            ],
            ["open", "open"]
        );
        assert_eq!(fixture.ingest.request_count, 0);
        fixture.export_spans(&[create_root(), build_root_span(2, 20)]);
        fixture.advance_time(10);
        assert_eq!(
            (
                fixture.ingest.list_span_ids(1),
                fixture.ingest.list_span_ids(2)
            ),
            (vec![10, 11, 12], vec![20, 21, 22])
        );
        assert_eq!(
            (
                fixture.ingest.get_root(1).id(),
                fixture.ingest.get_root(2).id()
            ),
            (10, 20)
        );
    }
}
