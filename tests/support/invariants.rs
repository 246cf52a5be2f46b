//! The invariants of a `TraceStore`, recomputed from its traces.

use std::collections::BTreeSet;

use wholetrace::config::Settings;
use wholetrace::ids::Shard;
use wholetrace::otlp::span::Role;
use wholetrace::store::TraceStore;
use wholetrace::store::schedule::{Schedule, ScheduleSlot};
use wholetrace::store::sessions::SessionIndex;
use wholetrace::store::spans::SpanTotals;
use wholetrace::store::stage::Stage;
use wholetrace::store::trace::Trace;

const STAGES: [Stage; 9] = [
    Stage::Waiting,
    Stage::ToRead,
    Stage::Reading,
    Stage::Ready,
    Stage::ReadyForResend,
    Stage::Sending,
    Stage::Skipped,
    Stage::Delivered,
    Stage::Unfinished,
];

pub fn assert_invariants(store: &TraceStore) {
    assert_schedule_matches(store);
    assert_indexes_match(store);
    for (trace, stage) in store.iter() {
        let id = trace.id();
        assert!(
            store.shards().contains(Shard::from_id(&id.0)),
            "the shard of trace {id} is not listed"
        );
        assert!(
            store.tombstones().traces.get(&id).is_none(),
            "trace {id} has a second tombstone"
        );
        assert_stage_matches(trace, stage, store.settings());
        assert_totals_match(trace);
        assert_parts_match(trace);
    }
}

fn assert_schedule_matches(store: &TraceStore) {
    let mut expected = Schedule::default();
    for stage in STAGES {
        for (scheduled_at, id) in store.schedule().iter_newest_first(stage) {
            assert_eq!(store.get_stage(id), Some(stage), "the stage of trace {id}");
            expected.move_trace(
                id,
                None,
                Some(ScheduleSlot::new(
                    store.get(id).unwrap(),
                    stage,
                    scheduled_at,
                )),
            );
        }
    }
    assert_eq!(
        expected.count_traces(&STAGES),
        store.trace_count(),
        "the number of scheduled traces"
    );
    assert!(
        expected == *store.schedule(),
        "the schedule's totals do not match the traces"
    );
}

fn assert_indexes_match(store: &TraceStore) {
    let mut held_sessions = SessionIndex::default();
    for (trace, _) in store.iter() {
        held_sessions.add_trace(trace.id(), trace.sessions());
    }
    assert!(
        held_sessions == *store.sessions(),
        "the session index does not match the held traces"
    );

    let mut released_sessions = SessionIndex::default();
    for (id, tombstone) in store.tombstones().traces.iter() {
        released_sessions.add_trace(*id, &tombstone.sessions);
    }
    assert!(
        released_sessions == *store.tombstones().sessions(),
        "the session index does not match the tombstones"
    );

    for (turn, id) in store.turn_index() {
        assert!(
            store
                .get(*id)
                .is_some_and(|trace| trace.turns().contains_key(turn)),
            "trace {id} lacks an indexed turn"
        );
    }
}

fn assert_stage_matches(trace: &Trace, stage: Stage, settings: &Settings) {
    let id = trace.id();
    let is_in_flight = trace.history().push_log().is_in_flight();
    assert_eq!(
        is_in_flight,
        stage == Stage::Sending,
        "trace {id} is in stage {stage:?}"
    );
    if trace.undelivered_count() > 0 {
        let is_releasable = stage == Stage::Delivered
            || stage == Stage::Unfinished && !trace.is_sampled_out(settings);
        assert!(
            !is_releasable,
            "trace {id} could be released with undelivered spans"
        );
        let is_due = trace.timing().is_dirty || is_in_flight || !trace.has_sendable_spans(settings);
        assert!(
            is_due,
            "trace {id} has undelivered spans, but no push is due or in flight"
        );
    }
}

fn assert_totals_match(trace: &Trace) {
    let mut expected = SpanTotals::default();
    for (_, span) in trace.history().spans().iter() {
        expected.total_bytes += span.bytes.len();
        expected.undelivered_count += u32::from(span.placement.is_undelivered);
        if span.role == Role::Edge {
            expected.edge_count += 1;
        } else {
            expected.exported_bytes += span.bytes.len();
            expected.gen_ai_count += u32::from(span.role != Role::Plain);
        }
    }
    assert_eq!(
        trace.history().spans().totals(),
        expected,
        "the span totals of trace {}",
        trace.id()
    );
    let has_open_turn = trace.turns().values().any(|turn| turn.is_open());
    assert_eq!(
        trace.turns().has_open_turn(),
        has_open_turn,
        "the open turns of trace {}",
        trace.id()
    );
}

fn assert_parts_match(trace: &Trace) {
    let history = trace.history();
    let open_parts: Vec<_> = history
        .push_log()
        .parts
        .iter()
        .filter(|part| part.is_open)
        .collect();
    assert!(
        open_parts.len() <= 1,
        "trace {} has {} open parts",
        trace.id(),
        open_parts.len()
    );
    let listed_ids: BTreeSet<_> = open_parts
        .iter()
        .flat_map(|part| part.span_ids.iter().copied())
        .collect();
    let member_ids = history
        .spans()
        .iter()
        .filter(|(_, span)| span.placement.is_in_open_part())
        .map(|(id, _)| id);
    assert_eq!(
        listed_ids,
        member_ids.collect(),
        "the members of the open part of trace {}",
        trace.id()
    );
}
