//! Runs the demo's turns, and reports what the ingest stored.

use std::ops::Range;
use std::time::Duration;

use stand_ins::glassray::Glassray;
use stand_ins::runtime::{self, Runtime, TurnScript};
use stand_ins::turn::{Turn, TurnShape};
use stand_ins::wait::wait_until;

pub const TURN_COUNT: usize = 12;

/// Starts a turn in each session through `port`.
pub async fn start_turns(runtime: &Runtime, port: u16, sessions: Range<usize>) -> Vec<Turn> {
    let mut turns = Vec::new();
    for index in sessions {
        let session = format!("demo-{index}");
        let shape = TurnShape {
            step_count: 1 + index % 4,
            ..TurnShape::default()
        };
        runtime.set_script(
            &session,
            TurnScript {
                shape,
                span_interval: Duration::from_millis(450),
                ..TurnScript::default()
            },
        );
        let reply = runtime::build_message_call(port, &session)
            .send_request()
            .await;
        assert_eq!(reply.status, 200, "{reply:?}");
        turns.extend(runtime.list_turns(&session));
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
    turns
}

/// Returns the turns once they are exported.
pub async fn run_turns(runtime: &Runtime, port: u16) -> Vec<Turn> {
    let turns = start_turns(runtime, port, 0..TURN_COUNT).await;
    let spans: usize = turns.iter().map(|turn| turn.spans.len()).sum();
    wait_until("the Runtime's export", async || {
        runtime.get_export_totals().acknowledged_count == spans
    })
    .await;
    turns
}

/// Prints what the ingest stored, and returns whether every turn is complete.
pub fn print_report(ingest: &Glassray, turns: &[Turn]) -> bool {
    let store = ingest.lock_store();
    let spans: Vec<_> = turns.iter().flat_map(|turn| turn.spans.clone()).collect();
    let complete_count = store.count_complete_turns(turns);
    let stored_span_count = spans.len() - store.count_missing_spans(&spans);
    let input_count = store
        .traces
        .values()
        .filter(|trace| trace.get_tag("input.value").is_string())
        .count();
    println!(
        "  {complete_count} of {TURN_COUNT} turns whole, {stored_span_count} of {} spans kept, \
         {input_count} with an input to read",
        spans.len()
    );
    let erasure_count = store
        .violations
        .iter()
        .filter(|violation| violation.ends_with("erased spans"))
        .count();
    println!(
        "  {} requests; {erasure_count} times a push erased spans",
        store.attempts.len()
    );
    complete_count == TURN_COUNT
}
