//! Each push uses the current redaction rules, and unchanged rules cause no rescan.

use serde_json::{Value as Json, json};
use wholetrace::assembler::Assembler;
use wholetrace::cluster::{self, EdgeRelays};
use wholetrace::metrics::{Counter, MetricBuffer};
use wholetrace::otlp::batch::Batch;
use wholetrace::redaction::{MARKER, RulesFingerprint, redact_batch};
use wholetrace::sharing::message::{QueryKind, Resend};
use wholetrace::time::Instant;

use super::{collect_pushed_bytes, contains_text, redact_and_post_batch};
use crate::bucket::build_journal_config;
use crate::fixture::*;
use crate::spans::*;

/// The tag value in the edge spans of [`build_edge_batch`].
const PRIVATE_TEXT: &str = "acme";

#[derive(Clone, Copy, Debug)]
enum Rollout {
    ConfigUpdate,
    Restart,
    Handover,
}

const ROLLOUTS: [Rollout; 3] = [Rollout::ConfigUpdate, Rollout::Restart, Rollout::Handover];

fn start_fixture(config: Json) -> Fixture {
    let mut fixture = Fixture::new(config);
    fixture.advance_time(1);
    fixture
}

fn apply_rollout(mut fixture: Fixture, rollout: Rollout, config: Json) -> Fixture {
    fixture.settings = build_settings(config);
    match rollout {
        Rollout::ConfigUpdate => fixture
            .assembler
            .apply_settings(&fixture.settings, Instant(fixture.now)),
        Rollout::Restart => fixture = fixture.restart_assembler(),
        Rollout::Handover => {
            let old_assembler = std::mem::replace(
                &mut fixture.assembler,
                Assembler::new(fixture.settings.clone(), 2),
            );
            fixture.merge_assembler(old_assembler);
        }
    }
    fixture.status_for_call = |_| 200;
    fixture
}

fn make_private_turn(trace: u64) -> Batch {
    build_batch(&[
        build_root_span(trace, 10 * trace).with_attribute("note", build_string_value(PRIVATE_TEXT))
    ])
}

/// Leaves trace 1 released with an edge span, trace 2 delivered, and trace 3 refused with 503.
fn build_backlog(fixture: &mut Fixture, export_batch: fn(&mut Fixture, Batch)) {
    export_batch(fixture, build_edge_batch(1, 2));
    export_batch(fixture, build_batch(&[build_root_span(1, 10)]));
    fixture.advance_time(3600);
    assert_eq!(fixture.get_counter(Counter::TracesReleased), 1);
    export_batch(fixture, make_private_turn(2));
    fixture.advance_time(10);
    fixture.status_for_call = |call| if call.cluster == "ingest" { 503 } else { 200 };
    export_batch(fixture, make_private_turn(3));
    fixture.advance_time(10);
}

/// Causes a push of each trace of [`build_backlog`], and returns the requests.
fn push_backlog(fixture: &mut Fixture) -> Vec<u8> {
    redact_and_post_batch(
        fixture,
        build_batch(&[build_span(1, 11, 10), build_span(2, 21, 20)]),
    );
    let sent_bytes = collect_pushed_bytes(fixture);
    let ingest = &fixture.ingest;
    assert_eq!(
        (
            ingest.list_continuation_span_ids(1),
            ingest.list_span_ids(2),
            ingest.list_span_ids(3)
        ),
        (vec![11], vec![20, 21], vec![30])
    );
    sent_bytes
}

#[test]
fn new_rules_apply_to_every_stored_span() {
    for rollout in ROLLOUTS {
        let mut fixture = start_fixture(
            json!({"journal": build_journal_config(), "redact": {"patterns": ["other"]}}),
        );
        build_backlog(&mut fixture, redact_and_post_batch);
        let mut fixture = apply_rollout(
            fixture,
            rollout,
            json!({"journal": build_journal_config(), "redact": {"patterns": [PRIVATE_TEXT]}}),
        );
        assert!(
            !contains_text(&push_backlog(&mut fixture), PRIVATE_TEXT),
            "{rollout:?}"
        );
        assert_eq!(
            fixture.get_counter(Counter::ValuesRedacted),
            3,
            "{rollout:?}"
        );
    }
}

/// The spans are marked with the current rules fingerprint without being scanned, so a rescan would
/// count their three matches.
#[test]
fn unchanged_rules_cause_no_rescan() {
    let export_unscanned_batch = |fixture: &mut Fixture, mut batch: Batch| {
        batch.mark_redacted(RulesFingerprint::from_settings(&fixture.settings).0);
        fixture.post_batch(batch).unwrap();
    };
    let build_config = |memory| {
        json!({
            "journal": build_journal_config(),
            "assemble": {"memory": memory},
            "redact": {"patterns": [PRIVATE_TEXT]},
        })
    };
    for rollout in ROLLOUTS {
        let mut fixture = start_fixture(build_config("64MiB"));
        build_backlog(&mut fixture, export_unscanned_batch);
        assert_eq!(fixture.get_counter(Counter::ValuesRedacted), 0);
        let mut fixture = apply_rollout(fixture, rollout, build_config("128MiB"));
        assert!(contains_text(&push_backlog(&mut fixture), PRIVATE_TEXT));
        assert_eq!(
            fixture.get_counter(Counter::ValuesRedacted),
            0,
            "{rollout:?}"
        );
    }
}

#[test]
fn fingerprint_changes_with_each_rule() {
    let hide_rules = json!({"content": "hide"});
    let configs = [
        json!({}),
        json!({"receive": {"token_env": "KEY"}}),
        json!({"redact": {"secrets": false}}),
        json!({"redact": {"personal": ["email"]}}),
        json!({"redact": {"personal": ["card"]}}),
        json!({"redact": {"patterns": ["ab"]}}),
        json!({"redact": {"patterns": ["a", "b"]}}),
        json!({"redact": hide_rules}),
        json!({"redact": hide_rules, "propagate": {"tags": {"plan": {"value": "gold"}}}}),
        json!({"redact": {"content": "hide", "allow_attributes": ["plan"]}}),
        json!({"redact": {"content": "hide", "hide_content_for": {"plan": ["gold"]}}}),
    ];
    let fingerprints = configs
        .clone()
        .map(|config| RulesFingerprint::from_settings(&build_settings(config)));
    for (index, fingerprint) in fingerprints.iter().enumerate() {
        assert!(
            !fingerprints[..index].contains(fingerprint),
            "{}",
            configs[index]
        );
    }
}

#[test]
fn new_rules_apply_to_a_queued_batch() {
    let mut fixture = Fixture::new(json!({"redact": {"content": "hide"}}));
    fixture
        .post_batch(redact_batch(
            make_private_turn(1),
            &build_settings(json!({})),
            &mut MetricBuffer::default(),
        ))
        .unwrap();
    collect_pushed_bytes(&mut fixture);
    assert_eq!(
        fixture.ingest.get_root(1).get_attribute("note"),
        Some(&build_string_value(MARKER))
    );
}

#[test]
fn new_rules_apply_to_journal_blocked_request() {
    for rules in [
        json!({"content": "hide"}),
        json!({"hide_content_for": {"user.id": ["7"]}}),
    ] {
        let mut fixture = start_fixture(json!({"journal": build_journal_config()}));
        redact_and_post_batch(&mut fixture, make_private_turn(1));
        fixture.advance_time(5);
        fixture.now += 2000;
        let calls = fixture.step_assembler();
        assert!(calls.iter().all(|(_, call)| call.cluster == "journal"));
        assert_eq!(
            fixture.get_counter(Counter::IngestRequests),
            1,
            "expected one ingest request to be built already"
        );

        let mut fixture = apply_rollout(
            fixture,
            Rollout::ConfigUpdate,
            json!({"journal": build_journal_config(), "redact": rules}),
        );
        for (id, call) in calls {
            let response = fixture.handle_call(&call);
            fixture.deliver_response(id, &response);
        }
        assert!(!contains_text(
            &collect_pushed_bytes(&mut fixture),
            PRIVATE_TEXT
        ));
        assert_eq!(fixture.ingest.list_span_ids(1), [10]);
    }
}

#[test]
fn new_rules_apply_to_restored_edge_spans() {
    let mut fixture = Fixture::new(json!({"runtime": build_runtime_config()}));
    redact_and_post_batch(&mut fixture, build_edge_batch(1, 2));
    fixture.export_spans(&[build_root_span(1, 10)]);
    fixture.advance_time(3600);
    let config = json!({"runtime": build_runtime_config(), "redact": {"patterns": [PRIVATE_TEXT]}});
    let mut fixture = apply_rollout(fixture, Rollout::ConfigUpdate, config);
    fixture.send_query(QueryKind::Resend(Resend {
        session: "session/1".into(),
        turn: "10".into(),
        ..Resend::default()
    }));
    let sent_bytes = collect_pushed_bytes(&mut fixture);
    assert!(
        contains_text(&sent_bytes, "glassray.customer")
            && !contains_text(&sent_bytes, PRIVATE_TEXT)
    );
    assert_eq!(fixture.ingest.list_span_ids(1), [2, 10]);
}

#[test]
fn new_rules_apply_to_queued_edge_spans() {
    let load_settings =
        |rules| build_settings(json!({"assemblers": {"cluster": "a"}, "redact": rules}));
    let (mut relays, mut metric_buffer) = (EdgeRelays::default(), MetricBuffer::default());
    relays.add_batch(
        redact_batch(
            build_edge_batch(1, 2),
            &load_settings(json!({})),
            &mut metric_buffer,
        ),
        Instant(EPOCH),
    );
    let changed_settings = load_settings(json!({"patterns": [PRIVATE_TEXT]}));
    relays.redact_stale_batches(&changed_settings, &mut metric_buffer);
    let calls = relays.poll_calls(
        &changed_settings,
        &cluster::create_route_cache(1),
        Instant(EPOCH),
    );
    assert!(
        contains_text(&calls[0].1.body, MARKER) && !contains_text(&calls[0].1.body, PRIVATE_TEXT)
    );
}

#[test]
fn large_trace_is_redacted_incrementally() {
    const SPAN_COUNT: u64 = 100;
    let mut fixture = Fixture::new(json!({}));
    let spans: Vec<_> = (1..=SPAN_COUNT)
        .map(|id| build_span(1, id, u64::from(id > 1)).with_padding(50_000))
        .collect();
    redact_and_post_batch(&mut fixture, build_batch(&spans));
    let mut fixture = apply_rollout(
        fixture,
        Rollout::ConfigUpdate,
        json!({"redact": {"content": "hide"}}),
    );
    fixture.now += 10_000;
    let call = loop {
        let initial_count = fixture.get_counter(Counter::ValuesRedacted);
        fixture
            .assembler
            .handle_timeout(&fixture.ledger, Instant(fixture.now));
        let call = fixture.assembler.poll_call(Instant(fixture.now));
        let redacted_bytes =
            (fixture.get_counter(Counter::ValuesRedacted) - initial_count) * 50_000;
        assert!(
            redacted_bytes < 1 << 20,
            "one step scanned {redacted_bytes} bytes"
        );
        match call {
            Some((_, call)) => break call,
            None => assert!(fixture.assembler.has_pushes_to_plan() && redacted_bytes > 0),
        }
    };
    assert_eq!(
        (
            decode_spans(&call.body).len() as u64,
            fixture.get_counter(Counter::ValuesRedacted)
        ),
        (SPAN_COUNT, SPAN_COUNT)
    );
}
