//! Finds held and released traces by a trace id, a turn id or a session id. It uses only indexes,
//! and never scans the store.

use std::cmp::Reverse;

use serde::{Deserialize, Serialize};

use super::inspect::{self, TraceState};
use crate::ids::{SessionKey, Shard, ShardSet, TraceId, TurnKey};
use crate::propagation::TraceParent;
use crate::store::TraceStore;
use crate::store::intake;
use crate::time::{Instant, SECOND};

const MAX_MATCHES: usize = 100;
/// The maximum number of a session's traces that one search examines.
const MAX_EXAMINED_TRACES: usize = 4096;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum IdKind {
    Trace,
    Turn,
    Session,
}

#[derive(Serialize, Deserialize)]
pub struct SearchMatch {
    pub trace_id: TraceId,
    /// The kind of id by which the query matched this trace.
    #[serde(rename = "matched")]
    pub matched_id_kind: IdKind,
    /// Empty once the trace is released.
    pub name: String,
    pub state: TraceState,
    #[serde(rename = "spans")]
    pub span_count: usize,
    /// Seconds since its last span arrived. `None` if no tombstone has that time.
    #[serde(rename = "quiet_seconds")]
    pub idle_seconds: Option<u64>,
    pub waiting_for: Vec<String>,
}

#[derive(Default, Serialize, Deserialize)]
pub struct SearchMatches {
    /// Newest first.
    pub traces: Vec<SearchMatch>,
    pub has_more: bool,
}

impl SearchMatches {
    /// Adds the matches of another shard, and truncates the list to `MAX_MATCHES`.
    pub fn merge_matches(&mut self, other_matches: Self) {
        self.traces.extend(other_matches.traces);
        self.traces
            .sort_by_key(|trace| (trace.idle_seconds.unwrap_or(u64::MAX), trace.trace_id));
        self.has_more |= other_matches.has_more || self.traces.len() > MAX_MATCHES;
        self.traces.truncate(MAX_MATCHES);
    }
}

/// Returns the traces in `shards` that match `query`, which is one id as the user entered it.
pub fn find_traces(
    store: &TraceStore,
    query: &str,
    shards: ShardSet,
    now: Instant,
) -> SearchMatches {
    let lowercase_query = query.to_ascii_lowercase();
    let is_known_trace =
        |id: &TraceId| store.get(*id).is_some() || store.tombstones().get(*id).is_some();
    let find_turn_trace =
        |turn_id: &str| intake::find_trace_of_turn(store, TurnKey::from_id(turn_id.as_bytes()));
    let session_key = SessionKey::from_id(query.as_bytes());
    let mut session_traces = store
        .sessions()
        .iter_traces(session_key)
        .chain(store.tombstones().sessions().iter_traces(session_key));

    let mut candidates: Vec<_> = (parse_trace_id(&lowercase_query)
        .filter(is_known_trace)
        .map(|id| (id, IdKind::Trace))
        .into_iter())
    .chain(
        find_turn_trace(query)
            .or_else(|| find_turn_trace(&lowercase_query))
            .map(|id| (id, IdKind::Turn)),
    )
    .chain(
        session_traces
            .by_ref()
            .take(MAX_EXAMINED_TRACES)
            .map(|id| (id, IdKind::Session)),
    )
    .filter(|(id, _)| shards.contains(Shard::from_id(&id.0)))
    .map(|(id, id_kind)| (Reverse(get_last_arrival_time(store, id)), id, id_kind))
    .collect();
    candidates.sort_by_key(|(arrival_time, id, _)| (*arrival_time, *id));
    candidates.dedup_by_key(|(_, id, _)| *id);

    let has_more = candidates.len() > MAX_MATCHES || session_traces.next().is_some();
    let traces = candidates.into_iter().take(MAX_MATCHES).map(
        |(Reverse(arrival_time), trace_id, matched_id_kind)| {
            // A released trace that was never sent has no tombstone, only entries in the turn
            // index.
            let (name, state, span_count, wait_causes) =
                match inspect::get_summary(store, trace_id, now) {
                    Some(summary) => (
                        summary.name,
                        summary.state,
                        summary.span_count,
                        summary.waiting_for,
                    ),
                    None => (
                        String::new(),
                        TraceState::Skipped,
                        0,
                        vec!["nothing: it was skipped, and then released".into()],
                    ),
                };
            SearchMatch {
                trace_id,
                matched_id_kind,
                name,
                state,
                span_count,
                idle_seconds: arrival_time
                    .map(|arrival_time| now.duration_since(arrival_time) / SECOND),
                waiting_for: wait_causes,
            }
        },
    );
    SearchMatches {
        traces: traces.collect(),
        has_more,
    }
}

/// Parses a bare id, or a `traceparent` or `traceresponse` with or without the header's name.
fn parse_trace_id(lowercase_query: &str) -> Option<TraceId> {
    let header_value = lowercase_query.rsplit(':').next()?.as_bytes();
    TraceId::from_hex(lowercase_query.as_bytes())
        .or_else(|| Some(TraceParent::parse_header(header_value)?.trace_id))
}

fn get_last_arrival_time(store: &TraceStore, id: TraceId) -> Option<Instant> {
    match store.get(id) {
        Some(trace) => Some(trace.timing().last_arrival_at),
        None => Some(store.tombstones().traces.get(&id)?.last_arrival_at)
            .filter(|arrival_time| *arrival_time > Instant::ZERO),
    }
}
