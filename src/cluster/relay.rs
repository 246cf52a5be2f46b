//! Forwards one batch to its shard owners, in two rounds.
//!
//! A steered turn changes its trace id, and so would change owner. So the owner of each turn key
//! first resolves the turn's trace id, and the spans are then forwarded to the owner of that trace.

use std::collections::BTreeMap;
use std::rc::Rc;

use prost::Message;

use super::calls::{
    FORWARD_PATH, RouteCache, RoutingMetadata, create_post_call, create_turns_query,
    describe_failure,
};
use crate::config::Settings;
use crate::http::{Call, Response};
use crate::ids::{Shard, TraceId, TurnKey, TurnRoute};
use crate::otlp::batch::{Batch, BatchEntry};
use crate::otlp::request::RequestWriter;
use crate::time::Timestamp;

pub enum RelayProgress {
    /// Dispatch these calls, if any, and pass further responses to [`Relay::on_response`].
    Continue(Vec<Call>),
    /// Every owner has acknowledged.
    Done,
    /// `status` is for the exporter. Some parts may have been accepted; owners deduplicate a retry.
    Failed { status: u32, message: String },
}

pub struct Relay {
    settings: Rc<Settings>,
    pub(super) batch: Batch,
    routes: BTreeMap<TurnKey, TraceId>,
    export_gap_end: Timestamp,
    is_routing: bool,
    pending_call_count: usize,
    failure_response: Option<Response>,
}

/// A run of spans with the same resource and scope, in [`Relay::estimate_parts_size`].
#[derive(Default)]
struct SpanGroup {
    resource_size: usize,
    scope_size: usize,
    /// The number of parts that may repeat the resource and scope.
    copy_count: u8,
    last_key: Option<(TraceId, Option<TurnKey>)>,
}

impl Relay {
    /// An upper bound on the total size of the per-shard requests. Each repeats the resource and
    /// scope of its spans.
    pub fn estimate_parts_size(batch: &Batch) -> usize {
        let mut total_bytes = batch.as_view().0.len();
        let mut span_group = SpanGroup::default();
        for entry in batch.as_view().iter_entries() {
            match entry {
                BatchEntry::Resource(bytes) => {
                    span_group = SpanGroup {
                        resource_size: bytes.len(),
                        scope_size: span_group.scope_size,
                        ..SpanGroup::default()
                    }
                }
                BatchEntry::Scope(bytes) => {
                    span_group = SpanGroup {
                        resource_size: span_group.resource_size,
                        scope_size: bytes.len(),
                        ..SpanGroup::default()
                    }
                }
                BatchEntry::Span(key, _) => {
                    if span_group.last_key.replace((key.trace, key.turn))
                        != Some((key.trace, key.turn))
                        && span_group.copy_count < Shard::TOTAL_COUNT
                    {
                        span_group.copy_count += 1;
                        total_bytes = total_bytes
                            .saturating_add(span_group.resource_size + span_group.scope_size);
                    }
                }
            }
        }
        total_bytes
    }

    /// `batch` must not be empty. `export_gap_end` is the time when this proxy last started or
    /// refused an export.
    pub fn start_forwarding(
        settings: Rc<Settings>,
        batch: Batch,
        route_cache: &RouteCache,
        export_gap_end: Timestamp,
    ) -> (Self, Vec<Call>) {
        let mut routes = BTreeMap::new();
        let mut queries_by_shard: BTreeMap<Shard, Vec<u8>> = BTreeMap::new();
        for (turn, trace) in batch
            .as_view()
            .iter_keys()
            .filter_map(|key| Some((key.turn?, key.trace)))
        {
            routes.entry(turn).or_insert_with(|| {
                route_cache.get(&turn).copied().unwrap_or_else(|| {
                    TurnRoute { turn, trace }
                        .encode_into(queries_by_shard.entry(Shard::from_id(&turn.0)).or_default());
                    trace
                })
            });
        }
        let mut calls: Vec<_> = queries_by_shard
            .into_iter()
            .map(|(shard, encoded_routes)| create_turns_query(&settings, shard, encoded_routes))
            .collect();
        let mut relay = Self {
            settings,
            batch,
            routes,
            export_gap_end,
            is_routing: true,
            pending_call_count: calls.len(),
            failure_response: None,
        };
        if calls.is_empty() {
            calls = relay.create_forward_calls();
        }
        (relay, calls)
    }

    pub fn span_count(&self) -> u64 {
        self.batch.counts().span_count as u64
    }

    pub fn on_response(
        &mut self,
        response: &Response,
        route_cache: &mut RouteCache,
    ) -> RelayProgress {
        self.pending_call_count = self.pending_call_count.saturating_sub(1);
        if !response.is_success() {
            // Report a retryable failure in preference to a 413.
            if self
                .failure_response
                .as_ref()
                .is_none_or(|previous_failure| previous_failure.status == 413)
            {
                self.failure_response = Some(response.clone());
            }
        } else if self.is_routing {
            for TurnRoute { turn, trace } in TurnRoute::decode_routes(&response.body) {
                self.routes.insert(turn, trace);
                route_cache.insert(turn, trace, drop);
            }
        }
        match &self.failure_response {
            _ if self.pending_call_count > 0 => RelayProgress::Continue(Vec::new()),
            Some(failure_response) => RelayProgress::Failed {
                status: if failure_response.status == 413 {
                    413
                } else {
                    503
                },
                message: describe_failure(failure_response),
            },
            None if self.is_routing => RelayProgress::Continue(self.create_forward_calls()),
            None => RelayProgress::Done,
        }
    }

    fn create_forward_calls(&mut self) -> Vec<Call> {
        let mut parts_by_shard = BTreeMap::new();
        for (resource, scope, key, span) in self.batch.as_view().iter_spans() {
            let route = key.turn.and_then(|turn| {
                Some(TurnRoute {
                    turn,
                    trace: *self.routes.get(&turn)?,
                })
            });
            let shard = Shard::from_id(&route.map_or(key.trace, |route| route.trace).0);
            let (request_writer, encoded_routes) = parts_by_shard
                .entry(shard)
                .or_insert_with(|| (RequestWriter::new(Vec::new()), Vec::new()));
            request_writer.copy_span(resource, scope, span);
            if let Some(steered_route) = route.filter(|route| route.trace != key.trace) {
                steered_route.encode_into(encoded_routes);
            }
        }
        self.is_routing = false;
        self.pending_call_count = parts_by_shard.len();
        parts_by_shard
            .into_iter()
            .map(|(shard, (request_writer, routes))| {
                let mut body = request_writer.into_bytes();
                body.extend(
                    RoutingMetadata {
                        encoded_routes: routes,
                        export_gap_end: Some(self.export_gap_end.0),
                    }
                    .encode_to_vec(),
                );
                create_post_call(&self.settings, shard, FORWARD_PATH, body)
            })
            .collect()
    }
}
