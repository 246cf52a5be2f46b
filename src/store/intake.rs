//! Inserts spans into their traces: those that were exported, and those that were read from the
//! Runtime.

use std::collections::BTreeSet;
use std::rc::Rc;

use super::duplicates::{self, CopyRelation};
use super::events::{DirtyLevel, StoreEvent, StoreKey};
use super::id_selection::{ContinuationCause, OwnIdState};
use super::origins::Origin;
use super::provenance::SpanSource;
use super::spans::{Placement, StoredSpan};
use super::tombstones::Tombstone;
use super::trace_store::TraceStore;
use super::turn::FirstTrace;
use crate::ids::{Shard, SpanId, TraceId, TurnKey, TurnRoute, create_seeded_map};
use crate::otlp::batch::{BatchEntry, BatchView};
use crate::otlp::span::{KIND_SERVER, Role, SpanKey};
use crate::propagation::edge;
use crate::time::{Instant, Timestamp};

/// A span of a batch, with its resource and scope.
struct IncomingSpan<'a> {
    key: SpanKey,
    bytes: &'a [u8],
    resource: &'a Rc<Origin>,
    scope: &'a Rc<Origin>,
}

/// `batch` must have been redacted under the rules in force.
fn for_each_span(
    store: &mut TraceStore,
    batch: BatchView<'_>,
    mut visitor: impl FnMut(&mut TraceStore, IncomingSpan<'_>),
) {
    let mut resource = None;
    let mut scope = None;
    for entry in batch.iter_entries() {
        match (entry, &resource, &scope) {
            (BatchEntry::Resource(bytes), ..) => {
                resource = Some(
                    store
                        .origins
                        .intern_origin(bytes, store.rules_fingerprint()),
                )
            }
            (BatchEntry::Scope(bytes), ..) => {
                scope = Some(
                    store
                        .origins
                        .intern_origin(bytes, store.rules_fingerprint()),
                )
            }
            (BatchEntry::Span(key, bytes), Some(resource), Some(scope)) => visitor(
                store,
                IncomingSpan {
                    key,
                    bytes,
                    resource,
                    scope,
                },
            ),
            (BatchEntry::Span(..), ..) => {}
        }
    }
}

/// A turn stays with the trace that it was first seen under, though steering changes its spans'
/// trace id.
pub fn find_trace_of_turn(store: &TraceStore, turn: TurnKey) -> Option<TraceId> {
    store
        .get_trace_of_turn(turn)
        .or_else(|| Some(store.tombstones.released_turns.get(&turn)?.trace))
}

impl TraceStore {
    /// `batch` must have been redacted under [`Self::rules`].
    pub fn insert_exported_spans(&mut self, batch: BatchView<'_>, now: Instant) {
        let (batch_source, named_routes) = batch.read_routing();
        let mut routes = create_seeded_map(self.seed());
        routes.extend(named_routes.map(|route| (route.turn, route.trace)));
        let reported_gap_end = Timestamp(batch_source.export_gap_end.unwrap_or(0))
            .min(self.clock.to_timestamp(now) + 1);
        self.watermarks.edge_export_gap_end =
            self.watermarks.edge_export_gap_end.max(reported_gap_end);
        let mut export_gap_end = self
            .watermarks
            .last_refusal_at
            .max(self.watermarks.export_gap_end);
        if batch_source.is_forwarded && self.settings().runtime.is_some() {
            export_gap_end = export_gap_end.max(self.watermarks.edge_export_gap_end);
        }
        let span_source = SpanSource::Export { export_gap_end };
        let mut accepted_count = 0;
        let mut duplicate_count = 0;
        for_each_span(self, batch, |store, span| {
            let key = span.key;
            let id = key
                .turn
                .and_then(|turn| {
                    find_trace_of_turn(store, turn).or_else(|| routes.get(&turn).copied())
                })
                .unwrap_or(key.trace);
            let is_new = insert_exported_span(store, id, span, span_source, now);
            accepted_count += u64::from(key.role != Role::Edge);
            duplicate_count += u64::from(key.role != Role::Edge && !is_new);
            if is_new && id != key.trace && !batch_source.is_forwarded {
                mark_turn_moved(store, key.trace, now);
            }
        });
        self.emit_event(StoreEvent::SpansReceived {
            accepted_count,
            duplicate_count,
            backfilled_count: 0,
        });
    }

    /// The trace of a turn that is held, released or routed by this replica.
    pub fn find_trace_of_turn(&self, turn: TurnKey) -> Option<TraceId> {
        find_trace_of_turn(self, turn).or_else(|| self.tombstones.routes.get(&turn).copied())
    }

    /// Decides the trace of a turn, for a proxy that is about to forward its spans. The first
    /// `observed_route` route wins.
    pub fn route_turn(&mut self, observed_route: TurnRoute) -> TurnRoute {
        if self.tombstones.routes.get(&observed_route.turn).is_none() {
            self.shards
                .set_membership(Shard::from_id(&observed_route.turn.0), true);
            self.emit_event(StoreEvent::EntryChanged(
                StoreKey::Route(observed_route.turn),
                DirtyLevel::State,
            ));
        }
        TurnRoute {
            trace: self.tombstones.resolve_route(observed_route),
            ..observed_route
        }
    }
}

/// Returns whether there is one more span to deliver.
fn insert_exported_span(
    store: &mut TraceStore,
    id: TraceId,
    span: IncomingSpan<'_>,
    span_source: SpanSource,
    now: Instant,
) -> bool {
    let key = span.key;
    let trace = store.get(id);
    let placement = Placement {
        is_undelivered: key.role != Role::Edge,
        ..Placement::default()
    };
    let Some(stored_span) = trace.and_then(|trace| trace.history().spans().get(key.id)) else {
        let is_new = !store
            .get_tombstone(id)
            .is_some_and(|tombstone| tombstone.is_replay(key.id, span.bytes));
        if is_new {
            if trace.is_none() {
                store.ensure_trace(id, now);
            }
            insert_span(store, id, span, placement, span_source, now);
        }
        return is_new;
    };
    match duplicates::compare_copies(&stored_span.bytes, span.bytes, false) {
        CopyRelation::Replacement
            if (stored_span.role == Role::Edge) == (key.role == Role::Edge) =>
        {
            let was_delivered = !stored_span.placement.is_undelivered;
            insert_span(store, id, span, placement, span_source, now);
            was_delivered
        }
        CopyRelation::ServerSide | CopyRelation::ClientSide
            if stored_span.role != Role::Edge && key.role != Role::Edge =>
        {
            split_shared_id(store, id, span, span_source, now).unwrap_or(false)
        }
        _ => false,
    }
}

/// Keeps the client's span under the shared id, and the server's beneath it. Returns whether the
/// latter is new.
fn split_shared_id(
    store: &mut TraceStore,
    id: TraceId,
    span: IncomingSpan<'_>,
    span_source: SpanSource,
    now: Instant,
) -> Option<bool> {
    let history = store.get(id)?.history();
    let shared_id = span.key.id;
    let stored_span = history.spans().get(shared_id)?;
    let is_client = stored_span.parse_header().kind == KIND_SERVER;
    let (server_span, resource, scope) = if is_client {
        (
            &*stored_span.bytes,
            &stored_span.resource,
            &stored_span.scope,
        )
    } else {
        (span.bytes, span.resource, span.scope)
    };
    let (child_id, bytes) = duplicates::reparent_server_span(server_span, shared_id);
    let resource = &resource.clone();
    let scope = &scope.clone();
    let existing_span = history.spans().get(child_id);
    let is_later_copy = existing_span.map(|existing_span| {
        duplicates::compare_copies(&existing_span.bytes, &bytes, false) == CopyRelation::Replacement
    });
    let is_new = existing_span.map_or(!history.has_seen_span(child_id), |existing_span| {
        is_later_copy == Some(true) && !existing_span.placement.is_undelivered
    });
    if is_new || is_later_copy == Some(true) {
        let (key, _) = SpanKey::parse(&bytes, false, None).ok()?;
        let placement = Placement {
            is_undelivered: true,
            ..Placement::default()
        };
        insert_span(
            store,
            id,
            IncomingSpan {
                key,
                bytes: &bytes,
                resource,
                scope,
            },
            placement,
            span_source,
            now,
        );
    }
    if is_client {
        insert_span(store, id, span, Placement::default(), span_source, now);
    }
    Some(is_new)
}

fn insert_span(
    store: &mut TraceStore,
    id: TraceId,
    span: IncomingSpan<'_>,
    placement: Placement,
    span_source: SpanSource,
    now: Instant,
) {
    let IncomingSpan {
        key,
        bytes,
        resource,
        scope,
    } = span;
    let mut was_closed = None;
    if let Some(turn) = key
        .turn
        .filter(|turn| store.get_trace_of_turn(*turn) != Some(id))
    {
        was_closed = store
            .tombstones
            .released_turns
            .remove(&turn)
            .map(|released_turn| released_turn.is_closed);
        store.index_turn(turn, id);
    }

    let span = StoredSpan {
        bytes: bytes.into(),
        resource: resource.clone(),
        scope: scope.clone(),
        role: key.role,
        placement,
    };
    store.emit_event(StoreEvent::SpanAdded {
        trace: id,
        span: key.id,
        turn: key.turn,
    });
    store.update_trace_lazily(id, now, |trace| {
        trace.add_span(key, span, span_source, was_closed, now)
    });
}

/// The steering request's edge span may arrive before or after, so the trace is created if it is
/// absent.
fn mark_turn_moved(store: &mut TraceStore, id: TraceId, now: Instant) {
    if store
        .get(id)
        .is_none_or(|trace| !trace.provenance().has_turn_moved)
    {
        store.ensure_trace(id, now);
        store.update_trace_durably(id, now, |trace| trace.on_turn_moved());
    }
}

/// Why a push of `read_batch` under the trace's own id would erase stored spans, if it would.
pub fn find_erasure_cause(
    store: &TraceStore,
    id: TraceId,
    read_batch: BatchView<'_>,
) -> Option<ContinuationCause> {
    let trace = store.get(id);
    let tombstone = trace.map_or_else(
        || store.tombstones.get(id),
        |trace| trace.history().tombstone().cloned(),
    )?;
    if let OwnIdState::Closed(cause) = tombstone.own_id_state {
        return Some(cause);
    }
    let restorable_ids: BTreeSet<_> = read_batch
        .iter_keys()
        .chain(iter_edge_spans(&tombstone).map(|(key, _)| key))
        .map(|key| key.id)
        .collect();
    let is_held =
        |span_id: SpanId| trace.is_some_and(|trace| trace.history().spans().contains(span_id));
    let is_covered = tombstone
        .own_id_spans
        .as_slice()
        .iter()
        .all(|span_id| restorable_ids.contains(span_id) || is_held(*span_id));
    (!is_covered).then_some(ContinuationCause::Released)
}

fn iter_edge_spans(tombstone: &Tombstone) -> impl Iterator<Item = (SpanKey, &[u8])> {
    tombstone
        .edge_spans
        .iter()
        .filter_map(|edge_span| Some((SpanKey::parse(edge_span, true, None).ok()?.0, &**edge_span)))
}

/// Merges a read of one turn into a held trace. If `should_restore`, spans that were released are
/// held again, so that the whole trace can be pushed under its own id.
pub(super) fn merge_read_batch(
    store: &mut TraceStore,
    route: TurnRoute,
    read_batch: BatchView<'_>,
    should_restore: bool,
    now: Instant,
) {
    let id = route.trace;
    let Some(trace) = store.get(id) else { return };
    let tombstone = trace.history().tombstone().cloned().unwrap_or_default();
    let mut backfilled_count = 0;
    let mut merge_span = |store: &mut TraceStore, span: IncomingSpan<'_>| {
        if let Some(stored_span) = store
            .get(id)
            .and_then(|trace| trace.history().spans().get(span.key.id))
        {
            if stored_span.role == span.key.role
                && duplicates::compare_copies(&stored_span.bytes, span.bytes, true)
                    == CopyRelation::Replacement
            {
                insert_span(store, id, span, Placement::default(), SpanSource::Read, now);
            }
            return;
        }
        // A released span was counted when it was delivered.
        let is_new = span.key.role != Role::Edge && !tombstone.contains(span.key.id);
        if is_new || should_restore {
            backfilled_count += u64::from(is_new);

            let placement = Placement {
                is_undelivered: is_new,
                is_in_closed_part: tombstone.continuation_spans.contains(span.key.id),
                ..Placement::default()
            };
            insert_span(store, id, span, placement, SpanSource::Read, now);
        }
    };
    let (resource, scope) = edge::encode_resource_and_scope();
    let resource = &store
        .origins
        .intern_origin(&resource, tombstone.edge_rules_fingerprint);
    let scope = &store
        .origins
        .intern_origin(&scope, tombstone.edge_rules_fingerprint);
    iter_edge_spans(&tombstone).for_each(|(key, bytes)| {
        merge_span(
            store,
            IncomingSpan {
                key,
                bytes,
                resource,
                scope,
            },
        )
    });
    for_each_span(store, read_batch, |store, span| {
        if span.key.turn.is_none_or(|turn| turn == route.turn) {
            merge_span(store, span);
        }
    });

    let has_root = read_batch.iter_keys().any(|key| key.role == Role::TurnRoot);
    let is_first_trace = read_batch
        .iter_keys()
        .next()
        .is_some_and(|key| key.trace == id);
    let first_trace = if is_first_trace {
        FirstTrace::Current
    } else {
        FirstTrace::Other
    };
    store.emit_event(StoreEvent::SpansReceived {
        accepted_count: backfilled_count,
        duplicate_count: 0,
        backfilled_count,
    });
    store.update_trace_durably(id, now, |trace| {
        trace.on_read_event(route.turn, |turn| turn.on_read(has_root, first_trace))
    });
}
