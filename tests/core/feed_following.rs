//! Following the feed of turns, and re-sending a time range of it.

use serde_json::json;
use wholetrace::http::{Call, Response};
use wholetrace::metrics::Gauge;
use wholetrace::receiver::backfill::{self, BackfillRequest};
use wholetrace::sharing::message::QueryKind;
use wholetrace::time::{Instant, Timestamp};

use crate::bucket::build_journal_config;
use crate::fixture::*;
use crate::spans::*;

fn create_following_fixture(mut overrides: serde_json::Value) -> Fixture {
    (overrides["runtime"], overrides["journal"]) = (build_runtime_config(), build_journal_config());
    overrides["runtime"]["follow"] = json!(true);
    let mut fixture = Fixture::new(overrides);
    fixture.advance_time(1);
    fixture
}

/// Records a turn of two spans in `trace` that ends now in the Runtime. Returns the spans without
/// exporting them.
fn run_turn_in_trace(fixture: &mut Fixture, trace: u64, turn: u64) -> [Span; 2] {
    let spans = [
        build_chat_span(trace, turn + 1, turn),
        build_root_span(trace, turn),
    ]
    .map(|span| span.with_time_range(fixture.now, fixture.now));
    fixture.record_spans(&spans);
    fixture
        .feed
        .ended_turns
        .push((turn.to_string(), fixture.now));
    spans
}

fn run_turn(fixture: &mut Fixture, trace: u64) -> [Span; 2] {
    run_turn_in_trace(fixture, trace, 10 * trace)
}

fn get_turn_counts(fixture: &mut Fixture) -> [u64; 6] {
    let turns = fixture.get_status()["feed"]["turns"].clone();
    [
        "ran",
        "delivered",
        "recovered",
        "sampled_out",
        "missing",
        "waiting",
    ]
    .map(|name| turns[name].as_u64().unwrap())
}

fn fail_turn_reads(call: &Call) -> u32 {
    if get_header(call, ":path").ends_with("/trace") {
        503
    } else {
        200
    }
}

#[test]
fn only_unexported_turns_are_backfilled() {
    let mut fixture = create_following_fixture(json!({}));
    let [complete_turn, _, rootless_turn] = [1, 2, 3].map(|trace| run_turn(&mut fixture, trace));
    fixture.post_batch(build_edge_batch(2, 2)).unwrap();
    fixture.advance_time(10);
    fixture
        .post_batch(build_batch(
            &[&complete_turn[..], &rootless_turn[..1]].concat(),
        ))
        .unwrap();
    fixture.advance_time(30);
    assert_eq!(
        [1, 2, 3].map(|trace| fixture.ingest.list_span_ids(trace)),
        [vec![10, 11], vec![2, 20, 21], vec![30, 31]]
    );
    assert_eq!(
        (
            fixture.feed.read_count,
            fixture.ingest.request_count,
            get_turn_counts(&mut fixture)
        ),
        (2, 3, [3, 1, 2, 0, 0, 0])
    );
}

#[test]
fn sampled_out_turn_is_never_backfilled() {
    let mut fixture = create_following_fixture(
        json!({ "sample": { "rate": 0.0 }, "assemble": { "idle": "1s", "retain": "1s" } }),
    );
    let turn = run_turn(&mut fixture, 1);
    fixture.post_batch(build_batch(&turn)).unwrap();
    fixture.advance_time(100);
    assert_eq!(
        (fixture.feed.read_count, get_turn_counts(&mut fixture)),
        (0, [1, 0, 0, 1, 0, 0])
    );
}

#[test]
fn turn_status_survives_handover_and_restart() {
    let changes: [fn(Fixture) -> Fixture; 2] = [Fixture::restart_assembler, |mut fixture| {
        fixture.hand_over_state(2);
        fixture
    }];
    for change in changes {
        let mut fixture = create_following_fixture(
            json!({ "sample": { "rate": 0.0 }, "assemble": { "idle": "1s", "retain": "1s" } }),
        );
        let (sampled_out_turn, [step_span, root_span]) =
            (run_turn(&mut fixture, 1), run_turn(&mut fixture, 2));
        // The feed lists these turns only after `change` is applied.
        let ended_turns = std::mem::take(&mut fixture.feed.ended_turns);
        fixture.post_batch(build_batch(&sampled_out_turn)).unwrap();
        fixture.ledger.record_refusal(Instant(fixture.now));
        fixture.status_for_call = fail_turn_reads;
        fixture
            .post_batch(build_batch(&[root_span.clone().with_error_status()]))
            .unwrap();
        fixture.advance_time(60);
        assert_eq!(
            (
                fixture.ingest.list_all_span_ids(),
                fixture.get_gauge(Gauge::TracesHeld)
            ),
            (vec![root_span.id()], 0)
        );

        let mut fixture = change(fixture);
        fixture.status_for_call = |_| 200;
        fixture.feed.ended_turns = ended_turns;
        fixture.advance_time(60);
        assert_eq!(
            (
                fixture.ingest.list_span_ids(2),
                get_turn_counts(&mut fixture)
            ),
            (vec![root_span.id(), step_span.id()], [2, 0, 1, 1, 0, 0])
        );
    }
}

#[test]
fn catch_up_keeps_ids_without_duplicates() {
    let mut fixture = create_following_fixture(json!({}));
    let delivered_turn = run_turn(&mut fixture, 1);
    fixture.post_batch(build_batch(&delivered_turn)).unwrap();
    run_turn(&mut fixture, 2);
    fixture.advance_time(10);
    for trace in 3..3000 {
        fixture.now += 29_000;
        run_turn(&mut fixture, trace);
    }
    let mut fixture = fixture.restart_assembler();
    fixture.advance_time(40);
    assert!((1..3000).all(|trace| fixture.ingest.list_span_ids(trace).len() == 2));
    assert_eq!(
        (
            fixture.feed.read_count,
            fixture.ingest.request_count,
            fixture.get_status()["feed"]["behind_seconds"].clone()
        ),
        (2998, 2999, json!(0))
    );
}

#[test]
fn cursor_waits_for_unreadable_turn() {
    let mut fixture = create_following_fixture(json!({}));
    fixture.status_for_call = fail_turn_reads;
    (1..=50).for_each(|trace| _ = run_turn(&mut fixture, trace));
    fixture.advance_time(100);
    assert!(fixture.get_status()["feed"]["behind_seconds"].as_u64() > Some(60));
    // The journal and the feed account for about 150 calls. Without backoff, the reads would make
    // twice as many.
    assert!(
        fixture.call_times.len() < 220,
        "expected fewer than 220 calls, got {}",
        fixture.call_times.len()
    );
    fixture.hand_over_state(2);
    fixture.advance_time(30);
    let mut fixture = fixture.restart_assembler();
    fixture.advance_time(30);
    assert_eq!(get_turn_counts(&mut fixture), [50, 0, 50, 0, 0, 0]);
}

#[test]
fn partial_turn_is_completed_when_readable() {
    let mut fixture = create_following_fixture(json!({}));
    let turn = run_turn(&mut fixture, 1);
    fixture.ledger.record_refusal(Instant(fixture.now));
    fixture.status_for_call = fail_turn_reads;
    fixture.post_batch(build_batch(&turn[1..])).unwrap();
    fixture.advance_time(40);
    assert_eq!(fixture.ingest.list_span_ids(1), [10]);
    fixture.status_for_call = |_| 200;
    fixture.advance_time(60);
    assert_eq!(
        (
            fixture.ingest.list_span_ids(1),
            get_turn_counts(&mut fixture)
        ),
        (vec![10, 11], [1, 0, 1, 0, 0, 0])
    );
}

#[test]
fn deleted_turn_is_counted_as_missing() {
    let mut fixture = create_following_fixture(json!({}));
    fixture
        .feed
        .ended_turns
        .push(("deleted".into(), fixture.now));
    fixture.advance_time(60);
    assert_eq!(
        (fixture.feed.read_count, get_turn_counts(&mut fixture)),
        (1, [1, 0, 0, 0, 1, 0])
    );
}

#[test]
fn refused_cursor_resumes_without_loss_or_history() {
    let mut fixture = create_following_fixture(json!({}));
    fixture.now -= 10_000;
    run_turn(&mut fixture, 1);
    fixture.now += 10_000;
    run_turn(&mut fixture, 2);
    fixture.advance_time(40);
    run_turn(&mut fixture, 3);
    fixture.advance_time(6);
    fixture.feed.tenant_id += 1;
    fixture.advance_time(40);
    assert_eq!(
        (fixture.ingest.list_all_span_ids(), fixture.feed.read_count),
        (vec![20, 21, 30, 31], 2)
    );
}

#[test]
fn newly_available_feed_is_followed() {
    let mut fixture = create_following_fixture(json!({}));
    fixture.feed.is_absent = true;
    let mut fixture = fixture.restart_assembler();
    fixture.advance_time(10);
    run_turn(&mut fixture, 1);
    fixture.advance_time(100);
    assert_eq!(fixture.get_status()["feed"]["health"], "unavailable");
    fixture.feed.is_absent = false;
    fixture.advance_time(200);
    run_turn(&mut fixture, 2);
    fixture.advance_time(40);
    assert_eq!(fixture.ingest.list_all_span_ids(), [20, 21]);
}

fn run_resend(fixture: &mut Fixture, body: serde_json::Value) -> serde_json::Value {
    let Ok(BackfillRequest::Matching(resend_filter)) =
        backfill::parse_request(body.to_string().as_bytes(), Timestamp(fixture.now))
    else {
        panic!("{body}")
    };
    fixture.send_query(QueryKind::ResendMatching(resend_filter));
    assert_eq!(fixture.poll_reply().unwrap().status, 202);
    fixture.advance_time(10);
    let progress = fixture.get_status()["resend"].clone();
    json!(["state", "matched", "sent", "skipped"].map(|name| &progress[name]))
}

#[test]
fn range_resend_erases_only_with_replace() {
    let mut fixture = create_following_fixture(json!({}));
    fixture.now -= 3_600_000;
    run_turn(&mut fixture, 3);
    run_turn_in_trace(&mut fixture, 1, 40);
    fixture.now += 3_600_000;
    let (turn_with_tool, turn_without_tool) =
        (run_turn(&mut fixture, 1), run_turn(&mut fixture, 2));
    fixture
        .post_batch(build_batch(
            &[
                &turn_with_tool[..],
                &turn_without_tool,
                &[build_span(1, 12, 11)],
            ]
            .concat(),
        ))
        .unwrap();
    fixture.advance_time(1000);

    assert_eq!(
        run_resend(&mut fixture, json!({ "since": "30m" })),
        json!(["done", 2, 1, 1])
    );
    assert_eq!(
        run_resend(
            &mut fixture,
            json!({ "since": "2 hours ago", "until": "30m" })
        ),
        json!(["done", 2, 2, 0])
    );
    assert_eq!(
        (
            fixture.ingest.list_span_ids(3),
            fixture.ingest.list_continuation_span_ids(1),
            fixture.ingest.erased_span_ids.len()
        ),
        (vec![30, 31], vec![40, 41], 0)
    );
    assert_eq!(
        run_resend(&mut fixture, json!({ "since": "30m", "replace": true })),
        json!(["done", 2, 2, 0])
    );
    assert!(fixture.ingest.erased_span_ids.contains(&12));
}

#[test]
fn resend_times_are_parsed_or_refused() {
    let parse_age = |text: &str| match backfill::parse_request(
        json!({ "since": text }).to_string().as_bytes(),
        Timestamp(EPOCH),
    ) {
        Ok(BackfillRequest::Matching(resend_filter)) => Some(EPOCH - resend_filter.min_ended_at),
        _ => None,
    };
    for text in [
        "1h",
        " 60 min ago ",
        "2027-01-15T07:00:00Z",
        "2027-01-15 09:00:00.000+02:00",
    ] {
        assert_eq!(parse_age(text), Some(3_600_000), "{text}");
    }
    assert_eq!(
        [
            "15M",
            "60",
            "2027-01-15T07:00:00",
            "2030-01-01T00:00:00Z",
            ""
        ]
        .map(parse_age),
        [None; 5]
    );
}

#[test]
fn full_disk_restart_loses_no_turn() {
    let mut fixture = create_following_fixture(json!({}));
    fixture.bucket.capacity = Some(0);
    fixture.advance_time(100);
    let delivered_turn = run_turn(&mut fixture, 1);
    fixture
        .post_batch(build_batch(
            &[
                &delivered_turn[..],
                &[build_span(1, 12, 10).with_time_range(fixture.now, fixture.now)],
            ]
            .concat(),
        ))
        .unwrap();
    fixture.advance_time(30);
    run_turn(&mut fixture, 2);
    fixture.now += 3_600_000;

    let mut fixture = fixture.restart_assembler();
    fixture.bucket.capacity = None;
    fixture.advance_time(60);
    assert_eq!(
        (
            fixture.ingest.list_span_ids(1),
            fixture.ingest.erased_span_ids.len()
        ),
        (vec![10, 11, 12], 0)
    );
    // The delivered turn is indistinguishable from the undelivered one.
    assert_eq!(
        [1, 2].map(|trace| fixture.ingest.list_continuation_span_ids(trace)),
        [[10, 11], [20, 21]]
    );
    assert_eq!(get_turn_counts(&mut fixture), [2, 0, 2, 0, 0, 0]);
}

/// Runs a replica whose shards all route to the process `owner`. Returns the number of turn status
/// queries that it sent.
fn run_assembler_with_owner(fixture: &mut Fixture, owner: u64, seconds: u64) -> usize {
    const DELIVERED_REPLY: &[u8] = b"ended\x03";
    let mut query_count = 0;
    for _ in 0..seconds * 10 {
        fixture.now += 100;
        for (id, call) in fixture.step_assembler() {
            let body = match get_header(&call, ":path") {
                "/wholetrace/owner" | "/wholetrace/adopt" => owner.to_le_bytes().into(),
                "/wholetrace/ended" => {
                    query_count += 1;
                    DELIVERED_REPLY.into()
                }
                _ => {
                    let response = fixture.handle_call(&call);
                    fixture.deliver_response(id, &response);
                    continue;
                }
            };
            fixture.deliver_response(
                id,
                &Response {
                    body,
                    ..build_status_response(200)
                },
            );
        }
    }
    query_count
}

fn create_replica() -> Fixture {
    let mut config = json!({
        "assemblers": { "cluster": "assemblers" },
        "runtime": build_runtime_config(),
        "journal": build_journal_config(),
    });
    config["runtime"]["follow"] = json!(true);
    Fixture::new(config)
}

#[test]
fn possibly_used_id_waits_for_absent_owner() {
    let mut fixture = create_replica();
    let own_instance = fixture.ledger.instance_id;
    run_assembler_with_owner(&mut fixture, own_instance + 1, 30);
    let earlier_spans =
        [build_root_span(1, 10).with_time_range(fixture.now - 9000, fixture.now - 8000)];
    run_assembler_with_owner(&mut fixture, own_instance, 5);
    fixture.export_spans(&earlier_spans);
    fixture.export_spans(&[build_root_span(2, 20).with_time_range(fixture.now, fixture.now)]);
    run_assembler_with_owner(&mut fixture, own_instance, 280);
    assert_eq!(fixture.ingest.list_all_span_ids(), [20]);
    run_assembler_with_owner(&mut fixture, own_instance, 30);
    assert_eq!(fixture.ingest.list_continuation_span_ids(1), [10]);
}

#[test]
fn turn_is_resolved_after_shard_moves() {
    let mut fixture = create_replica();
    let own_instance = fixture.ledger.instance_id;
    run_assembler_with_owner(&mut fixture, own_instance, 30);
    run_turn(&mut fixture, 1);
    run_assembler_with_owner(&mut fixture, own_instance, 10);
    let query_count = run_assembler_with_owner(&mut fixture, own_instance + 1, 30);
    assert_eq!(
        (
            fixture.feed.read_count,
            query_count,
            get_turn_counts(&mut fixture)
        ),
        (1, 1, [1, 0, 1, 0, 0, 0])
    );
}

fn get_verdict(fixture: &mut Fixture) -> serde_json::Value {
    fixture.get_status()["completeness"]["verdict"].clone()
}

fn get_headline(fixture: &mut Fixture) -> String {
    fixture.get_status()["completeness"]["message"]
        .as_str()
        .unwrap()
        .into()
}

/// The two ways to replace an assembler: a restart and a handover.
const ASSEMBLER_REPLACEMENTS: [fn(Fixture) -> Fixture; 2] =
    [Fixture::restart_assembler, |mut fixture| {
        fixture.hand_over_state(2);
        fixture
    }];

fn fail_ingest(call: &Call) -> u32 {
    if call.cluster == "ingest" { 503 } else { 200 }
}

/// Fails each read of a turn of traces 1 to 20 with `STATUS`.
fn fail_first_turns<const STATUS: u32>(call: &Call) -> u32 {
    let turn = get_header(call, ":path")
        .strip_suffix("/trace")
        .and_then(|path| path.rsplit('/').next()?.parse().ok());
    if turn.is_some_and(|turn: u64| turn <= 200) {
        STATUS
    } else {
        200
    }
}

#[test]
fn missing_turn_is_restored_and_counted_once() {
    for replace_assembler in ASSEMBLER_REPLACEMENTS {
        let mut fixture = create_following_fixture(json!({}));
        // The first turn keeps the cursor from advancing, so the missing turn is listed again.
        run_turn(&mut fixture, 1);
        fixture.status_for_call = fail_first_turns::<500>;
        let late_turn = [build_chat_span(30, 301, 300), build_root_span(30, 300)]
            .map(|span| span.with_time_range(fixture.now, fixture.now));
        fixture.feed.ended_turns.push(("300".into(), fixture.now));
        fixture.advance_time(40);
        assert_eq!(get_turn_counts(&mut fixture), [2, 0, 0, 0, 1, 1]);

        let mut fixture = replace_assembler(fixture);
        fixture.status_for_call = |_| 200;
        fixture.advance_time(40);
        assert_eq!(get_turn_counts(&mut fixture), [2, 0, 1, 0, 1, 0]);
        let expected = json!([{ "session": "session/1", "turn": "300", "cause": "not_found" }]);
        assert_eq!(fixture.get_status()["feed"]["missing_turns"], expected);

        fixture.export_spans(&late_turn);
        fixture.advance_time(20);
        let mut fixture = replace_assembler(fixture);
        fixture.advance_time(20);
        assert_eq!(get_verdict(&mut fixture), "complete");
    }
}

#[test]
fn missing_turns_beyond_limit_survive_compaction() {
    let mut fixture = create_following_fixture(json!({}));
    fixture.feed.ended_turns = (0..10_050)
        .map(|turn| (format!("deleted-{turn}"), fixture.now))
        .collect();
    fixture.advance_time(200);
    for trace in 1..5 {
        let turn = run_turn(&mut fixture, trace);
        fixture.post_batch(build_batch(&turn)).unwrap();
        fixture.now += 3_600_000;
        fixture.advance_time(20);
    }
    let mut fixture = fixture.restart_assembler();
    fixture.advance_time(20);
    assert_eq!(fixture.get_status()["feed"]["turns"]["missing"], 10_050);
}

#[test]
fn disabling_follow_clears_missing_turns() {
    let mut fixture = create_following_fixture(json!({}));
    fixture
        .feed
        .ended_turns
        .push(("deleted".into(), fixture.now));
    fixture.advance_time(40);
    for (runtime_section, verdict) in [
        (json!(null), "incomplete"),
        (build_runtime_config(), "complete"),
    ] {
        let follow_disabled_settings = build_settings(
            json!({ "runtime": runtime_section, "journal": build_journal_config() }),
        );
        for next_settings in [follow_disabled_settings, fixture.settings.clone()] {
            fixture
                .assembler
                .apply_settings(&next_settings, Instant(fixture.now));
            fixture.advance_time(10);
        }
        assert_eq!(get_verdict(&mut fixture), verdict);
    }
}

#[test]
fn pending_turns_survive_replacement_during_outage() {
    for replace_assembler in ASSEMBLER_REPLACEMENTS {
        let mut fixture = create_following_fixture(json!({}));
        fixture.status_for_call = fail_ingest;
        for trace in 1..=3 {
            let turn = run_turn(&mut fixture, trace);
            fixture.post_batch(build_batch(&turn)).unwrap();
        }
        fixture.advance_time(100);
        let mut fixture = replace_assembler(fixture);
        fixture.status_for_call = fail_ingest;
        fixture.advance_time(30);
        let headline = get_headline(&mut fixture);
        assert!(
            headline.starts_with("Ingest outage")
                && headline.ends_with("3 of 3 turns are waiting."),
            "{headline}"
        );

        fixture.status_for_call = |_| 200;
        fixture.advance_time(30);
        assert_eq!(get_turn_counts(&mut fixture), [3, 3, 0, 0, 0, 0]);
        assert_eq!(get_verdict(&mut fixture), "complete");
    }
}

#[test]
fn headline_names_runtime_and_journal_outages() {
    let mut fixture = create_following_fixture(json!({}));
    fixture.status_for_call = fail_turn_reads;
    run_turn(&mut fixture, 1);
    fixture.advance_time(60);
    assert!(
        get_headline(&mut fixture).starts_with("Runtime outage"),
        "{}",
        get_headline(&mut fixture)
    );

    let mut fixture = fixture.restart_assembler();
    fixture.status_for_call = |call| if call.cluster == "journal" { 503 } else { 200 };
    fixture.advance_time(10);
    assert!(
        get_headline(&mut fixture).starts_with("Journal outage"),
        "{}",
        get_headline(&mut fixture)
    );
}

#[test]
fn unlisted_turns_are_counted_for_one_day() {
    let mut fixture = create_following_fixture(json!({}));
    let late_exported_turn = run_turn(&mut fixture, 1);
    let [unlisted_turn, late_listed_turn] = [2, 3].map(|trace| {
        [build_root_span(trace, 10 * trace).with_time_range(fixture.now, fixture.now)]
    });
    fixture.export_spans(&[build_root_span(4, 40).with_time_range(EPOCH - 9000, EPOCH - 8000)]);
    fixture.export_spans(&late_listed_turn);
    for _ in 0..2 {
        fixture.export_spans(&unlisted_turn);
        fixture.advance_time(20);
    }
    assert_eq!(fixture.get_status()["feed"]["unlisted_turns"], 2);
    fixture
        .post_batch(build_batch(&late_exported_turn))
        .unwrap();
    fixture.feed.ended_turns.push(("30".into(), fixture.now));
    fixture.advance_time(30);

    let mut fixture = fixture.restart_assembler();
    fixture.advance_time(30);
    assert_eq!(fixture.get_status()["feed"]["unlisted_turns"], 1);
    assert_eq!(get_verdict(&mut fixture), "unknown");
    fixture.now += 24 * 3_600_000;
    fixture.advance_time(10);
    assert_eq!(get_verdict(&mut fixture), "complete");
}

#[test]
fn failing_recoveries_back_off_independently() {
    let responders: [fn(&Call) -> u32; 5] = [
        fail_first_turns::<0>,
        fail_first_turns::<403>,
        fail_first_turns::<404>,
        fail_first_turns::<429>,
        fail_first_turns::<500>,
    ];
    for responder in responders {
        let mut fixture = create_following_fixture(json!({}));
        fixture.status_for_call = responder;
        for trace in 1..=120 {
            run_turn(&mut fixture, trace);
        }
        fixture.advance_time(35);
        assert_eq!(get_turn_counts(&mut fixture), [120, 0, 100, 0, 0, 20]);
    }
}

#[test]
fn unreadable_turn_is_missing_after_an_hour() {
    let mut fixture = create_following_fixture(json!({}));
    fixture.status_for_call = fail_first_turns::<500>;
    run_turn(&mut fixture, 1);
    for (minutes, missing_count) in [(50, 0), (15, 1)] {
        for _ in 0..minutes / 5 {
            fixture.advance_time(300);
        }
        assert_eq!(
            fixture.get_status()["feed"]["turns"]["missing"],
            missing_count
        );
    }
    assert_eq!(
        fixture.get_status()["feed"]["missing_turns"][0]["cause"],
        "read_failed"
    );
}

#[test]
fn turn_reads_resume_after_outage() {
    let mut fixture = create_following_fixture(json!({}));
    fixture.status_for_call = fail_turn_reads;
    for trace in 1..=120 {
        run_turn(&mut fixture, trace);
    }
    fixture.advance_time(30);
    fixture.status_for_call = fail_first_turns::<500>;
    fixture.advance_time(40);
    assert_eq!(get_turn_counts(&mut fixture), [120, 0, 100, 0, 0, 20]);
}

#[test]
fn failing_backfills_delay_no_other_trace() {
    let mut fixture = Fixture::new(json!({ "runtime": build_runtime_config() }));
    fixture.ledger.record_refusal(Instant(fixture.now));
    for trace in 1..=120 {
        fixture.record_spans(&[build_chat_span(trace, 10 * trace + 1, 10 * trace)]);
        fixture.export_spans(&[build_root_span(trace, 10 * trace)]);
    }
    // Each read of the first turn times out, and every other read takes 1 s, so the queue takes
    // over a minute to drain.
    let mut in_flight_calls = Vec::new();
    for _ in 0..2000 {
        fixture.now += 100;
        for (id, call) in fixture.step_assembler() {
            let is_timeout = get_header(&call, ":path").ends_with("/10/trace");
            let (latency, response) = if is_timeout {
                (10_000, build_status_response(504))
            } else {
                (1000, fixture.handle_call(&call))
            };
            in_flight_calls.push((fixture.now + latency, id, response));
        }
        let now = fixture.now;
        for (_, id, response) in in_flight_calls.extract_if(.., |(due_at, ..)| *due_at <= now) {
            fixture.deliver_response(id, &response);
        }
    }
    assert_eq!(fixture.ingest.list_all_span_ids().len(), 1 + 2 * 119);
}

#[test]
fn failing_turns_do_not_stop_resend() {
    let mut fixture = create_following_fixture(json!({ "receive": { "max_body": "4KiB" } }));
    fixture.status_for_call = fail_first_turns::<500>;
    fixture.now -= 3_600_000;
    for trace in 1..=121 {
        run_turn(&mut fixture, trace);
    }
    fixture.now += 3_600_000;
    fixture.record_spans(
        &(2000..2050)
            .map(|id| build_chat_span(121, id, 1210))
            .collect::<Vec<_>>(),
    );
    assert_eq!(
        run_resend(&mut fixture, json!({ "since": "2h" })),
        json!(["running", 121, 100, 0])
    );
    assert_eq!(fixture.get_status()["resend"]["failed"], 1);
    fixture.advance_time(150);
    let progress = fixture.get_status()["resend"].clone();
    assert_eq!(
        json!([
            progress["state"],
            progress["failed"],
            fixture.feed.read_count
        ]),
        json!(["failed", 21, 101])
    );
}
