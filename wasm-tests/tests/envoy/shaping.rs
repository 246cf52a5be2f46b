//! The shape of a turn as Glassray reads it, for any producer.

use std::collections::HashSet;

use serde_json::{Value, json};
use stand_ins::glassray::{IngestOptions, StoredTrace};
use stand_ins::otlp::{JSON, Span, get_scalar, to_hex};
use stand_ins::runtime::{self, TurnScript};
use stand_ins::turn::{
    AGENT, ANSWER, COST_PER_CALL, ContentFormat, FAILURE_MESSAGE, MODEL, Turn, TurnGenerator,
    TurnShape, build_tool_arguments, build_tool_result,
};
use stand_ins::wait::wait_until;

use crate::fixture::{Fixture, generate_turn};

/// A caller's span that stays open for longer than any turn, as one that streams the answer does.
pub fn extend_span_duration(span: Span) -> Span {
    Span {
        end_time_unix_nano: span.start_time_unix_nano + 600_000_000_000,
        ..span
    }
}

/// Requires one tree under `root`, with no key twice and the turns' cost.
pub fn assert_single_tree(trace: &StoredTrace, root: &Span, turns: &[&Turn]) {
    let root_ids: Vec<_> = trace
        .iter_all_spans()
        .filter(|span| span.parent_span_id.is_empty())
        .map(|span| &span.span_id)
        .collect();
    assert_eq!(
        root_ids,
        [&root.span_id],
        "the root should be {}",
        root.name
    );
    for span in trace.iter_all_spans() {
        let ancestors =
            std::iter::successors(Some(span), |span| trace.find_span(&span.parent_span_id));
        assert_eq!(
            ancestors.take(20).last().unwrap().span_id,
            root.span_id,
            "{} is not under the root",
            span.name
        );
        let keys: HashSet<_> = span.attributes.iter().map(|pair| &pair.key).collect();
        assert_eq!(
            keys.len(),
            span.attributes.len(),
            "duplicate attribute key in {span:?}"
        );
    }
    for sent_span in turns.iter().flat_map(|turn| &turn.spans) {
        let stored_span = trace.find_span(&sent_span.span_id).unwrap();
        let is_linked = stored_span
            .links
            .iter()
            .any(|link| link.span_id == sent_span.parent_span_id);
        assert!(
            stored_span.parent_span_id == sent_span.parent_span_id
                || sent_span.parent_span_id.is_empty()
                || is_linked,
            "{} lost its parent",
            sent_span.name
        );
    }
    let cost: f64 = turns
        .iter()
        .map(|turn| {
            get_scalar(&turn.root().attributes, "nylorun.usage.cost_usd")
                .as_f64()
                .unwrap()
        })
        .sum();
    assert!(
        (trace.sum_cost() - cost).abs() < 1e-12,
        "{} is not {cost}",
        trace.sum_cost()
    );
    assert_eq!(
        [
            trace.get_tag("session.id"),
            trace.get_tag("glassray.agent"),
            trace.get_tag("wholetrace.partial")
        ],
        [json!(turns[0].session), json!(AGENT), Value::Null]
    );
}

/// As `assert_single_tree`, for one turn of the default shape, and checks each attribute.
pub fn assert_turn_is_shaped(trace: &StoredTrace, root: &Span, turn: &Turn) {
    assert_single_tree(trace, root, &[turn]);
    for span in [root, turn.root()] {
        let displayed_io = StoredTrace::get_displayed_io(trace.find_span(&span.span_id).unwrap());
        assert_eq!(
            displayed_io,
            [json!(TurnShape::default().user_input), json!(ANSWER)],
            "in {}",
            span.name
        );
    }
    assert_eq!(
        ["nylorun.turn.status", "service.version"].map(|key| trace.get_tag(key)),
        ["completed", "3"]
    );
    assert_eq!(
        trace.get_tag("gen_ai.agent.id"),
        get_scalar(&turn.root().attributes, "gen_ai.agent.id")
    );
    let read_attribute = |index: usize, key| {
        get_scalar(
            &trace
                .find_span(&turn.spans[index].span_id)
                .unwrap()
                .attributes,
            key,
        )
    };
    let parse_attribute = |index, key| {
        serde_json::from_str::<Value>(read_attribute(index, key).as_str().expect(key)).expect(key)
    };
    let chat_keys = [
        "gen_ai.request.model",
        "glassray.usage.cost",
        "gen_ai.usage.cache_read_input_tokens",
        "gen_ai.usage.cache_read.input_tokens",
    ];
    assert_eq!(
        chat_keys.map(|key| read_attribute(0, key)),
        [json!(MODEL), json!(COST_PER_CALL), json!(1800), Value::Null]
    );
    assert_eq!(
        read_attribute(0, "gen_ai.response.finish_reason"),
        "tool-calls"
    );
    assert_eq!(
        parse_attribute(0, "gen_ai.output.messages")[0]["parts"][0]["content"],
        "One moment."
    );
    assert_eq!(
        [
            parse_attribute(1, "input.value"),
            parse_attribute(1, "output.value")
        ],
        [build_tool_arguments(), build_tool_result()]
    );
}

async fn check_caller_variants(fixture: &Fixture, request_span: bool) {
    let mut generator = TurnGenerator::new(u64::from(request_span));
    let mut cases = Vec::new();
    for (has_caller, is_exported) in [(false, false), (true, true), (true, false)] {
        let session = format!("caller-{has_caller}-{is_exported}-{request_span}");
        fixture.runtime.set_script(
            &session,
            TurnScript {
                has_request_span: request_span,
                ..TurnScript::default()
            },
        );
        let caller =
            has_caller.then(|| extend_span_duration(generator.generate_span("POST /checkout")));
        let turn = fixture.start_turn(&session, caller.as_ref()).await;
        let exported_caller = caller.filter(|_| is_exported);
        if let Some(caller) = &exported_caller {
            fixture.export_caller_span(caller).await;
        }
        cases.push((turn, exported_caller));
    }
    for (turn, exported_caller) in cases {
        let trace = fixture.wait_for_complete_trace(&turn).await;
        assert_turn_is_shaped(
            &trace,
            exported_caller.as_ref().unwrap_or(turn.root()),
            &turn,
        );
        assert_eq!(
            trace.spans.len(),
            7 + usize::from(request_span) + usize::from(exported_caller.is_some()),
            "{}",
            turn.session
        );
    }
}

async fn check_content_formats(fixture: &Fixture) {
    let export_and_fetch_trace = async |seed, shape: TurnShape| {
        let turn = TurnGenerator::new(seed).generate_turn(&shape);
        fixture.envoy.export_spans(&turn.spans).await;
        let trace = fixture.wait_for_complete_trace(&turn).await;
        assert_single_tree(&trace, turn.root(), &[&turn]);
        (trace, turn)
    };
    let build_shape = |content| TurnShape {
        content,
        ..TurnShape::default()
    };
    let ((text_trace, text_turn), (truncated_trace, _), (empty_trace, _), (failed_trace, _)) = tokio::join!(
        export_and_fetch_trace(20, build_shape(ContentFormat::Text)),
        export_and_fetch_trace(21, build_shape(ContentFormat::TruncatedText)),
        export_and_fetch_trace(22, build_shape(ContentFormat::Off)),
        export_and_fetch_trace(
            23,
            TurnShape {
                is_failed: true,
                ..TurnShape::default()
            }
        ),
    );
    assert_turn_is_shaped(&text_trace, text_turn.root(), &text_turn);
    assert_eq!(
        StoredTrace::get_displayed_io(truncated_trace.root().unwrap())[1],
        ANSWER[..ANSWER.len() - 5]
    );
    assert_eq!(
        [
            empty_trace.get_tag("input.value"),
            empty_trace.get_tag("output.value")
        ],
        [Value::Null, Value::Null]
    );
    assert_eq!(
        [
            failed_trace.get_tag("error.message"),
            failed_trace.get_tag("output.value")
        ],
        [json!(FAILURE_MESSAGE), Value::Null]
    );
}

/// The second turn and then the caller arrive after a push, so each push is shaped separately.
async fn check_multiple_turns(fixture: &Fixture) {
    let caller = extend_span_duration(TurnGenerator::new(30).generate_span("POST /chat"));
    let first_turn = TurnGenerator::new(31)
        .generate_turn(&TurnShape {
            user_input: "First question".into(),
            is_failed: true,
            ..TurnShape::default()
        })
        .with_parent(&caller);
    fixture.envoy.export_spans(&first_turn.spans).await;
    assert_single_tree(
        &fixture.wait_for_complete_trace(&first_turn).await,
        first_turn.root(),
        &[&first_turn],
    );
    let second_turn = generate_turn(32).with_parent(&caller);
    fixture.envoy.export_spans(&second_turn.spans).await;
    let trace_without_caller = fixture.wait_for_complete_trace(&second_turn).await;
    fixture.export_caller_span(&caller).await;
    let trace_with_caller = fixture
        .wait_for_spans(&caller.trace_id, std::slice::from_ref(&caller))
        .await;
    for (trace, root) in [
        (
            &trace_without_caller,
            &trace_without_caller.synthetic_spans[0],
        ),
        (&trace_with_caller, &caller),
    ] {
        assert_single_tree(trace, root, &[&first_turn, &second_turn]);
        assert_eq!(
            [trace.get_tag("input.value"), trace.get_tag("output.value")],
            ["First question", ANSWER]
        );
    }
    let [cover] = &trace_with_caller.synthetic_spans[..] else {
        panic!(
            "expected only the cover span, got {:?}",
            trace_with_caller.synthetic_spans
        )
    };
    assert_eq!(
        (&*cover.name, &cover.span_id),
        (
            "multiple turns",
            &trace_without_caller.synthetic_spans[0].span_id
        )
    );
    assert_eq!(cover.parent_span_id, caller.span_id);
    assert_eq!(
        trace_with_caller
            .find_span(&first_turn.root().span_id)
            .unwrap()
            .parent_span_id,
        caller.span_id
    );
}

async fn check_steered_turn(fixture: &Fixture) {
    fixture.set_pause_after("steered", 2);
    let initial_turn = fixture.start_turn("steered", None).await;
    wait_until("the turn to pause", async || {
        fixture.envoy.get_trace_status(&initial_turn.trace_id).await["spans"]
            .as_array()
            .is_some_and(|spans| spans.len() == 3)
    })
    .await;
    let turn = fixture
        .send_message(
            "steered",
            runtime::build_steering_call(
                fixture.envoy.ports.public_port,
                "steered",
                &TurnShape::default().user_input,
            ),
        )
        .await;
    fixture.runtime.resume_turn("steered");
    assert_ne!(turn.root().trace_id, initial_turn.trace_id);
    assert_turn_is_shaped(
        &fixture
            .wait_for_spans(&initial_turn.trace_id, &turn.spans)
            .await,
        turn.root(),
        &turn,
    );
    fixture.envoy.flush_traces().await;
    assert_eq!(
        (
            fixture.count_pushes(&initial_turn.trace_id),
            fixture.count_pushes(&turn.root().trace_id)
        ),
        (1, 0)
    );
}

async fn check_all_producers(fixture: Fixture) {
    let fixture = fixture.with_runtime_export();
    tokio::join!(
        check_caller_variants(&fixture, false),
        check_caller_variants(&fixture, true),
        check_content_formats(&fixture),
        check_multiple_turns(&fixture)
    );
    check_steered_turn(&fixture).await;
}

async fn start_with_coach() -> Fixture {
    Fixture::start_with_ingest(
        IngestOptions {
            emulates_coach: true,
            ..IngestOptions::default()
        },
        |launch| launch.with_env("GLASSRAY_ENCODING", "json"),
    )
    .await
}

#[tokio::test]
async fn turns_are_shaped_as_protobuf() {
    check_all_producers(Fixture::start_with_defaults().await).await;
}

#[tokio::test]
async fn turns_are_shaped_as_coach_json() {
    check_all_producers(start_with_coach().await).await;
}

#[tokio::test]
async fn edge_case_values_match_coach_schema() {
    let fixture = start_with_coach().await;
    let span = TurnGenerator::new(1).generate_span("odd");
    let attributes = r#"[{"key":"nan","value":{"doubleValue":"NaN"}},{"key":"none"},{"key":"cut","value":{"stringValue":"cut \ud83d"}},
        {"key":"deep","value":{"kvlistValue":{"values":[{"key":"none"},{"key":"inf","value":{"doubleValue":"-Infinity"}}]}}}]"#;
    let ids = format!(
        r#""trace_id":"{}","span_id":"{}""#,
        to_hex(&span.trace_id).to_uppercase(),
        to_hex(&span.span_id)
    );
    let body = format!(
        r#"{{"resource_spans":[{{"scope_spans":[{{"spans":[{{{ids},"name":"odd","attributes":{attributes}}}]}}]}}]}}"#
    );
    let reply = fixture
        .envoy
        .build_call("POST", "/v1/traces")
        .with_header("content-type", JSON)
        .with_body(body)
        .send_request()
        .await;
    assert_eq!(reply.to_text(), "{}");
    let trace = fixture
        .wait_for_spans(&span.trace_id.clone(), &[span])
        .await;
    assert_eq!(
        [trace.get_tag("nan"), trace.get_tag("cut")],
        ["NaN", "cut \u{fffd}"]
    );
}
