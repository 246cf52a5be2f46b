//! A request to a Runtime route that can start a turn, from its headers to its edge span.

use std::rc::Rc;

use rand_core::Rng;

use super::host::Host;
use crate::config::{Settings, TagSource};
use crate::metrics::MetricBuffer;
use crate::propagation::edge::EdgeSpan;
use crate::propagation::tracer::{NO_TRACER_PROPERTY, TracerState};
use crate::propagation::{Route, TraceContext};

pub struct TracedRequest {
    edge_span: EdgeSpan,
    settings: Rc<Settings>,
    /// See [`TracerState::is_marked_sampled`].
    is_marked_sampled: bool,
    /// The response status, once the response headers have arrived.
    response_status: Option<u32>,
}

impl TracedRequest {
    /// Rewrites the request's trace context. Returns `None` unless the method is POST.
    pub fn start_span(
        host: &impl Host,
        route: Route,
        settings: &Rc<Settings>,
        rng: &mut impl Rng,
        metrics: &mut MetricBuffer,
    ) -> Option<Self> {
        // Read all headers, because a lookup by name hides duplicates.
        let headers = host.get_request_headers();
        let get_header_values = |name: &str| -> Vec<&[u8]> {
            headers
                .iter()
                .filter(|(header_name, _)| header_name.eq_ignore_ascii_case(name))
                .map(|(_, value)| value.as_slice())
                .collect()
        };
        if get_header_values(":method") != [b"POST"] {
            return None;
        }
        let tracestates = get_header_values("tracestate");
        let context = TraceContext::new(
            &get_header_values("traceparent"),
            &tracestates,
            settings.propagate.trust_caller,
            rng,
        );
        metrics.increment_counter(context.outcome_counter);
        host.set_request_header(
            "traceparent",
            Some(&context.outgoing_traceparent.to_header()),
        );
        if tracestates != context.tracestate.as_ref().map(String::as_bytes).as_slice() {
            host.set_request_header("tracestate", context.tracestate.as_deref());
        }

        let mut edge_span = EdgeSpan::new(context, route, host.read_wall_clock_nanos());
        for (name, source) in &settings.propagate.tags {
            match source {
                TagSource::Header(header) => {
                    edge_span.add_tag(name, &get_header_values(header).join(&b','))
                }
                TagSource::Value(value) => edge_span.add_tag(name, value.as_bytes()),
                // Read in `finish_span`, after later filters have set their properties.
                TagSource::Property(_) => {}
            }
        }

        Some(Self {
            edge_span,
            settings: settings.clone(),
            is_marked_sampled: get_header_values("x-request-id")
                .into_iter()
                .any(TracerState::is_marked_sampled),
            response_status: None,
        })
    }

    pub fn on_response_headers(&mut self, host: &impl Host, tracer_state: TracerState) {
        self.response_status = host.get_response_status();
        // The upstream `traceparent` is readable only in the access log phase, so omit
        // `traceresponse` if Envoy's tracer may have replaced it.
        if !self.edge_span.context.is_new_trace()
            || tracer_state.is_confirmed_absent(self.is_marked_sampled, || {
                host.get_property(&NO_TRACER_PROPERTY)
            })
        {
            host.set_response_header(
                "traceresponse",
                &self.edge_span.context.outgoing_traceparent.to_header(),
            );
        }
    }

    /// Returns the edge span and the response status, or `None` if the status is 400 or above.
    pub fn finish_span(
        self,
        host: &impl Host,
        tracer_state: &mut TracerState,
    ) -> Option<(EdgeSpan, Option<u32>)> {
        let Self {
            mut edge_span,
            settings,
            is_marked_sampled: is_marked,
            response_status: status,
        } = self;
        if status.is_some_and(|status| status >= 400) {
            return None;
        }
        // Envoy's tracer continues a caller's trace, so only a newly started trace can change its
        // id.
        if edge_span.context.is_new_trace() {
            let announced_trace_id = edge_span.context.outgoing_traceparent.trace_id;
            if let Some(traceparent) = host.get_request_header("traceparent") {
                edge_span.context.adopt_upstream_trace_id(&traceparent);
            }
            if status.is_some() {
                tracer_state.record_request(
                    is_marked,
                    edge_span.context.outgoing_traceparent.trace_id != announced_trace_id,
                );
            }
        }
        for (name, source) in &settings.propagate.tags {
            if let TagSource::Property(path) = source
                && let Some(value) =
                    host.get_property(&path.iter().map(String::as_str).collect::<Vec<_>>())
            {
                edge_span.add_property_tag(name, &value);
            }
        }
        Some((edge_span, status))
    }
}
