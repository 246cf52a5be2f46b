//! Invalid span times neither change a turn's trace id nor hide an earlier push.

use serde_json::json;

use crate::fixture::*;
use crate::spans::*;

const MILLIS_PER_HOUR: u64 = 3_600_000;

/// Maps a span's start and end, in nanoseconds, to what a faulty producer writes.
type TimeFault = fn(u64, u64) -> (u64, u64);

const UNIT_FAULTS: [TimeFault; 3] = [
    |start, end| (start / 1_000, end / 1_000),
    |start, end| (start / 1_000_000, end / 1_000_000),
    |start, end| (start / 1_000_000_000, end / 1_000_000_000),
];

const OTHER_FAULTS: [TimeFault; 7] = [
    |_, _| (0, 0),
    |_, end| (0, end),
    |_, _| (1, 2),
    |start, _| (start, 2),
    |start, _| (start, start - MILLIS_PER_HOUR * 1_000_000),
    |start, end| (start * 3, end * 3),
    |_, _| (u64::MAX, u64::MAX),
];

fn iter_faults() -> impl Iterator<Item = (usize, TimeFault)> {
    UNIT_FAULTS.into_iter().chain(OTHER_FAULTS).enumerate()
}

fn apply_fault(span: &Span, fault: TimeFault) -> Span {
    let (start_time_unix_nano, end_time_unix_nano) =
        fault(span.start_time_unix_nano, span.end_time_unix_nano);
    Span {
        start_time_unix_nano,
        end_time_unix_nano,
        ..span.clone()
    }
}

/// Returns a fixture with no journal, and its start time, which is 500 ms past a whole second.
fn start_process(has_backfill: bool) -> (Fixture, u64) {
    let mut fixture = Fixture::new(if has_backfill {
        json!({ "runtime": build_runtime_config() })
    } else {
        json!({})
    });
    fixture.now += 2 * MILLIS_PER_HOUR + 500;
    (
        fixture.restart_assembler(),
        EPOCH + 2 * MILLIS_PER_HOUR + 1500,
    )
}

/// A caller's span, a root, a step, a tool's span and its child, all from `start` to `end`.
fn create_trace(start: u64, end: u64) -> [Span; 5] {
    [
        build_span(1, 1, 0),
        build_root_span(1, 10).with_parent(1),
        build_chat_span(1, 11, 10),
        build_span(1, 12, 11),
        build_span(1, 13, 12),
    ]
    .map(|span| span.with_time_range(start, end))
}

fn assert_own_id(has_backfill: bool, create_spans: impl Fn(u64) -> Vec<Span>, case: &str) {
    let (mut fixture, started_at) = start_process(has_backfill);
    let spans = create_spans(started_at);
    fixture.export_spans(&spans);
    fixture.advance_time(1000);
    assert_eq!(
        (
            fixture.ingest.list_span_ids(1).len(),
            fixture.ingest.list_continuation_span_ids(1)
        ),
        (spans.len(), vec![]),
        "{case}"
    );
}

#[test]
fn single_invalid_timestamp_keeps_own_id() {
    for has_backfill in [false, true] {
        for (fault_index, fault) in iter_faults() {
            // In the caller's span, which may be older than the turn, only a wrong time unit can be
            // corrected.
            for span_index in usize::from(fault_index >= UNIT_FAULTS.len())..5 {
                let create_spans = |started_at| {
                    let mut spans = create_trace(started_at + 1, started_at + 9);
                    spans[span_index] = apply_fault(&spans[span_index], fault);
                    spans.to_vec()
                };
                assert_own_id(
                    has_backfill,
                    create_spans,
                    &format!("fault {fault_index} in span {span_index}"),
                );
            }
        }
    }
}

#[test]
fn open_turn_invalid_timestamp_keeps_own_id() {
    for (index, fault) in iter_faults() {
        let create_spans = |started_at| {
            let [_, _, step, tool_span, _] = create_trace(started_at + 1, started_at + 9);
            let faulty_step_span = apply_fault(
                &build_chat_span(1, 14, 10).with_time_range(started_at + 1, started_at + 9),
                fault,
            );
            vec![step, faulty_step_span, apply_fault(&tool_span, fault)]
        };
        assert_own_id(false, create_spans, &format!("fault {index}"));
    }
}

#[test]
fn skewed_tool_clock_keeps_own_id() {
    let create_spans = |started_at| {
        let mut spans = create_trace(started_at + 1, started_at + 9);
        spans[3..].clone_from_slice(
            &create_trace(started_at - MILLIS_PER_HOUR, started_at - MILLIS_PER_HOUR)[3..],
        );
        spans.to_vec()
    };
    assert_own_id(false, create_spans, "a tool's clock is an hour behind");
}

fn assert_continuation_id(create_spans: impl Fn(u64) -> Vec<Span>, case: &str) {
    let (mut fixture, started_at) = start_process(false);
    let spans = create_spans(started_at);
    fixture.export_spans(&spans);
    fixture.advance_time(1000);
    assert_eq!(
        (
            fixture.ingest.list_span_ids(1),
            fixture.ingest.list_continuation_span_ids(1).len()
        ),
        (vec![], spans.len()),
        "{case}"
    );
}

#[test]
fn invalid_timestamps_hide_no_earlier_push() {
    for (index, fault) in iter_faults() {
        let late_tool_span = |started_at| {
            // A span with a valid start time after the restart cannot have been pushed before it.
            let is_start_valid = fault(EPOCH * 1_000_000, 0).0 == EPOCH * 1_000_000;
            let start = if is_start_valid {
                started_at - 9
            } else {
                started_at + 1
            };
            vec![apply_fault(&create_trace(start, started_at + 9)[3], fault)]
        };
        assert_continuation_id(
            late_tool_span,
            &format!("fault {index} in a tool's span that comes alone"),
        );
        let old_turn = |started_at| {
            let [_, root, step, ..] = create_trace(started_at - 9000, started_at - 8000);
            vec![apply_fault(&root, fault), step]
        };
        assert_continuation_id(old_turn, &format!("fault {index} in an old turn's root"));
    }
    for (index, fault) in UNIT_FAULTS.into_iter().enumerate() {
        let reused_id = |started_at| {
            let mut spans = create_trace(started_at + 1, started_at + 9);
            spans[0] = apply_fault(
                &build_span(1, 1, 0).with_time_range(started_at - 9000, started_at + 9),
                fault,
            );
            spans.to_vec()
        };
        assert_continuation_id(
            reused_id,
            &format!("fault {index} in the span of a caller that began earlier"),
        );
    }
}

#[test]
fn parent_cycle_counts_as_predating_restart() {
    let create_spans = |started_at| {
        let root = build_root_span(1, 10).with_time_range(started_at + 1, started_at + 9);
        vec![
            root,
            build_span(1, 1, 2).with_time_range(EPOCH, EPOCH),
            build_span(1, 2, 1).with_time_range(EPOCH, EPOCH),
        ]
    };
    let (mut fixture, started_at) = start_process(false);
    fixture.ingest.merges_pushes = true;
    fixture.export_spans(&create_spans(started_at));
    fixture.advance_time(10);
    assert_eq!(fixture.ingest.list_continuation_span_ids(1), [1, 2, 10]);
}
