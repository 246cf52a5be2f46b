//! The W3C trace context of one request.

use rand_core::Rng;

use super::traceparent::TraceParent;
use super::tracestate;
use crate::ids::Id;
use crate::metrics::Counter;

/// The context that a request arrived with, and the one that is sent upstream.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TraceContext {
    /// The `traceparent` to send upstream. Its parent id is the edge span's id.
    pub outgoing_traceparent: TraceParent,
    /// The `tracestate` to send upstream, or `None` to remove the header.
    pub tracestate: Option<String>,
    /// The edge span's parent if it is in the same trace, and otherwise a link.
    pub caller_traceparent: Option<TraceParent>,
    pub outcome_counter: Counter,
}

impl TraceContext {
    /// `traceparents` and `tracestates` hold every value of those headers, in the order received.
    pub fn new(
        traceparents: &[&[u8]],
        tracestates: &[&[u8]],
        is_caller_trusted: bool,
        rng: &mut impl Rng,
    ) -> Self {
        let caller_traceparent = match traceparents {
            [header] => TraceParent::parse_header(header),
            _ => None,
        };
        let edge_span_id = Id::generate_random_id(rng);
        match caller_traceparent {
            Some(incoming_traceparent) if is_caller_trusted => Self {
                outgoing_traceparent: TraceParent {
                    parent_id: edge_span_id,
                    ..incoming_traceparent
                },
                tracestate: tracestate::normalize_header(tracestates),
                caller_traceparent,
                outcome_counter: Counter::ContextContinued,
            },
            _ => Self {
                outgoing_traceparent: TraceParent::new_root(
                    Id::generate_random_id(rng),
                    edge_span_id,
                ),
                tracestate: None,
                caller_traceparent,
                outcome_counter: match (caller_traceparent, traceparents) {
                    (None, [_, ..]) => Counter::ContextInvalid,
                    _ => Counter::ContextStarted,
                },
            },
        }
    }

    pub fn is_new_trace(&self) -> bool {
        self.outcome_counter != Counter::ContextContinued
    }

    /// Adopts the trace id of `upstream_header`, the `traceparent` that the Runtime received.
    /// Envoy's tracer rewrites that header after all filters. The edge span keeps its own span id,
    /// since the header's is that of Envoy's span.
    pub fn adopt_upstream_trace_id(&mut self, upstream_header: &[u8]) {
        if let Some(upstream_traceparent) = TraceParent::parse_header(upstream_header) {
            self.outgoing_traceparent = TraceParent {
                parent_id: self.outgoing_traceparent.parent_id,
                ..upstream_traceparent
            };
        }
    }
}
