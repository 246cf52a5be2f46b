//! A tombstone's tags are removed after 30 days.

use serde_json::json;
use wholetrace::sharing::message::{QueryKind, Resend};

use super::{collect_pushed_bytes, contains_text};
use crate::bucket::build_journal_config;
use crate::fixture::*;
use crate::spans::*;

const HOUR_SECONDS: u64 = 3600;
const DAY_SECONDS: u64 = 24 * HOUR_SECONDS;

fn release_tagged_trace() -> Fixture {
    let mut fixture =
        Fixture::new(json!({"journal": build_journal_config(), "runtime": build_runtime_config()}));
    fixture.advance_time(1);
    fixture.post_batch(build_edge_batch(1, 2)).unwrap();
    fixture.export_spans(&[build_root_span(1, 10)]);
    fixture.advance_time(HOUR_SECONDS);
    fixture
}

fn has_tag_in_journal(fixture: &Fixture) -> bool {
    fixture
        .bucket
        .objects
        .values()
        .any(|object| contains_text(object, "acme"))
}

/// Exports a late span of trace 1, and returns whether its push has the tag.
fn has_tag_in_late_push(fixture: &mut Fixture, span_id: u64) -> bool {
    fixture.export_spans(&[build_span(1, span_id, 10)]);
    let sent_bytes = collect_pushed_bytes(fixture);
    assert!(
        fixture
            .ingest
            .list_continuation_span_ids(1)
            .contains(&span_id)
    );
    contains_text(&sent_bytes, "acme")
}

#[test]
fn id_reuse_does_not_extend_tag_expiry() {
    let mut fixture = release_tagged_trace();
    fixture.advance_time(29 * DAY_SECONDS);
    assert!(has_tag_in_journal(&fixture) && has_tag_in_late_push(&mut fixture, 11));
    fixture.advance_time(DAY_SECONDS + 2 * HOUR_SECONDS);
    assert!(!has_tag_in_journal(&fixture) && !has_tag_in_late_push(&mut fixture, 12));
}

#[test]
fn tags_expire_while_the_trace_is_held() {
    let mut fixture = release_tagged_trace();
    fixture.advance_time(29 * DAY_SECONDS);
    fixture.export_spans(&[build_chat_span(1, 21, 20)]);
    fixture.advance_time(DAY_SECONDS + 2 * HOUR_SECONDS);
    assert_ne!(fixture.get_trace_status(1)["state"], "released");
    assert!(!has_tag_in_journal(&fixture));
}

#[test]
fn expired_tags_are_removed_at_startup() {
    let mut fixture = release_tagged_trace();
    fixture.now += 31 * DAY_SECONDS * 1000;
    let mut fixture = fixture.restart_assembler();
    fixture.advance_time(5);
    assert!(!has_tag_in_journal(&fixture) && !has_tag_in_late_push(&mut fixture, 11));
}

#[test]
fn resend_after_expiry_erases_nothing() {
    let mut fixture = release_tagged_trace();
    fixture.advance_time(31 * DAY_SECONDS);
    fixture.send_query(QueryKind::Resend(Resend {
        session: "session/1".into(),
        turn: "10".into(),
        ..Resend::default()
    }));
    fixture.advance_time(60);
    assert_eq!(
        (
            fixture.poll_reply().unwrap().status,
            fixture.ingest.list_span_ids(1)
        ),
        (409, vec![2, 10])
    );
}
