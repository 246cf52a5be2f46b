//! The traces that a merging ingest stores under each `ingest.write_mode`.

use serde_json::json;
use wholetrace::metrics::Counter;

use crate::bucket::build_journal_config;
use crate::fixture::*;
use crate::spans::*;

fn create_fixture(write_mode: &str, mut settings: serde_json::Value) -> Fixture {
    settings["ingest"] = json!({ "write_mode": write_mode });
    let mut fixture = Fixture::new(settings);
    fixture.ingest.merges_pushes = true;
    fixture.advance_time(1);
    fixture
}

fn get_parent(fixture: &Fixture, id: u64) -> u64 {
    u64::from_be_bytes(
        fixture
            .ingest
            .get_span(1, id)
            .parent_span_id
            .as_slice()
            .try_into()
            .unwrap(),
    )
}

#[test]
fn cover_stays_under_a_late_caller() {
    let disruptions: [fn(Fixture) -> Fixture; 3] = [
        std::convert::identity,
        Fixture::restart_assembler,
        |mut fixture| {
            fixture.hand_over_state(2);
            fixture
        },
    ];
    for (write_mode, apply_disruption) in ["replace", "merge"]
        .into_iter()
        .flat_map(|mode| disruptions.map(|disruption| (mode, disruption)))
    {
        let mut fixture = create_fixture(write_mode, json!({ "journal": build_journal_config() }));
        let start = fixture.now;
        for turn in [10, 20] {
            fixture.export_spans(&[Span {
                name: "invoke_agent support".into(),
                ..build_root_span(1, turn)
                    .with_parent(1)
                    .with_time_range(fixture.now, fixture.now + 1)
            }]);
            fixture.advance_time(9);
        }
        let cover = fixture.ingest.get_root(1).clone();
        assert_eq!(
            (cover.get_attribute("wholetrace.made"), &*cover.name),
            (Some(&build_string_value("cover")), "multiple turns")
        );
        let mut fixture = apply_disruption(fixture);
        fixture.advance_time(3);
        fixture.export_spans(&[build_span(1, 1, 0).with_time_range(start, fixture.now)]);
        fixture.advance_time(10);
        assert_eq!(
            (
                fixture.ingest.get_root(1).id(),
                [10, 20, cover.id()].map(|id| get_parent(&fixture, id))
            ),
            (1, [1; 3])
        );
        assert_eq!(
            fixture.ingest.get_span(1, cover.id()).attributes.len(),
            1,
            "the cover kept the attributes of a root"
        );
    }
}

#[test]
fn late_spans_join_a_released_trace() {
    for should_restart in [false, true] {
        let mut fixture = create_fixture("merge", json!({ "journal": build_journal_config() }));
        let set_start_times = |span: Span| span.with_time_range(EPOCH + 1000, EPOCH + 1001);
        fixture.post_batch(build_edge_batch(1, 2)).unwrap();
        fixture.export_spans(
            &[
                build_chat_span(1, 11, 10),
                build_root_span(1, 10).with_parent(2),
            ]
            .map(set_start_times),
        );
        fixture.advance_time(2000);
        assert_eq!(fixture.get_trace_status(1)["state"], "released");
        let original_root = fixture.ingest.get_root(1).clone();
        let mut fixture = if should_restart {
            fixture.restart_assembler()
        } else {
            fixture
        };
        for (late_span, parent) in [
            (build_span(1, 30, 11), 11),
            (build_span(1, 31, 0), 10),
            (build_span(1, 32, 999), 10),
            (build_chat_span(1, 12, 10), 10),
            (build_root_span(1, 40).with_parent(998), 10),
        ] {
            fixture.export_spans(&[set_start_times(late_span.clone())]);
            fixture.advance_time(2000);
            assert_eq!(
                (
                    fixture.ingest.get_root(1),
                    get_parent(&fixture, late_span.id())
                ),
                (&original_root, parent)
            );
            assert_eq!(
                fixture
                    .ingest
                    .get_span(1, late_span.id())
                    .get_attribute("glassray.customer"),
                Some(&build_string_value("acme"))
            );
        }
        assert_eq!(
            (
                fixture.ingest.traces.len(),
                fixture.get_counter(Counter::TracesContinued)
            ),
            (1, 0)
        );
    }
}

#[test]
fn real_root_replaces_a_released_provisional_root() {
    let mut fixture = create_fixture("merge", json!({}));
    fixture.post_batch(build_edge_batch(1, 2)).unwrap();
    fixture.export_spans(&[build_chat_span(1, 11, 10).with_time_range(fixture.now, fixture.now)]);
    fixture.advance_time(1000);
    fixture.advance_time(8 * 86_400);
    assert_eq!(fixture.get_trace_status(1)["state"], "released");
    fixture.export_spans(&[build_root_span(1, 10)
        .with_parent(2)
        .with_time_range(EPOCH + 1000, fixture.now)]);
    fixture.advance_time(10);
    let root = fixture.ingest.get_root(1);
    assert_eq!(
        (
            root.get_attribute("wholetrace.made"),
            root.get_attribute("glassray.customer")
        ),
        (None, Some(&build_string_value("acme")))
    );
    assert_eq!(fixture.ingest.list_all_span_ids(), [2, 10, 11]);
}

#[test]
fn restart_with_no_journal_adds_no_root() {
    let tool_call = Span {
        kind: 2,
        ..build_span(1, 30, 11)
    };
    for late_span in [tool_call, build_chat_span(1, 12, 10)] {
        let mut fixture = create_fixture("merge", json!({}));
        let set_start_times = |span: Span| span.with_time_range(EPOCH + 1000, EPOCH + 1001);
        fixture.export_spans(
            &[build_chat_span(1, 11, 10), build_root_span(1, 10)].map(set_start_times),
        );
        fixture.advance_time(10);
        let original_root = fixture.ingest.get_root(1).clone();
        let mut fixture = fixture.restart_assembler();
        for id in [late_span.id(), late_span.id() + 1] {
            fixture.export_spans(&[set_start_times(Span {
                span_id: id.to_be_bytes().into(),
                ..late_span.clone()
            })]);
            fixture.advance_time(1000);
            assert_eq!(
                (
                    fixture.ingest.get_root(1),
                    &fixture.ingest.get_span(1, id).parent_span_id
                ),
                (&original_root, &late_span.parent_span_id)
            );
        }
    }
}

#[test]
fn turn_flushed_before_restart_is_one_trace() {
    let mut fixture = create_fixture("merge", json!({}));
    fixture.export_spans(
        &[build_chat_span(1, 11, 10), build_span(1, 30, 11)]
            .map(|span| span.with_time_range(fixture.now, fixture.now)),
    );
    assert_eq!(fixture.flush_traces(), 200);
    let mut fixture = fixture.restart_assembler();
    fixture.export_spans(&[
        build_chat_span(1, 12, 10).with_time_range(fixture.now, fixture.now),
        build_root_span(1, 10).with_time_range(EPOCH + 1000, fixture.now),
    ]);
    fixture.advance_time(10);
    assert_eq!(
        (fixture.ingest.list_span_ids(1), fixture.ingest.traces.len()),
        (vec![10, 11, 12, 30], 1)
    );
    assert_eq!(
        fixture.ingest.get_root(1).get_attribute("wholetrace.made"),
        None
    );
}
