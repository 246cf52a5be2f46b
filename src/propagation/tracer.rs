//! Decides whether to send `traceresponse` for a trace that the filter started.
//!
//! Envoy's tracer replaces `traceparent` after all filters, and the filter can detect that only
//! after the response is sent. So the header is sent only with evidence that no tracer is enabled.

/// The property of a listener whose metadata says `wholetrace: {envoy_tracer: false}`.
pub const NO_TRACER_PROPERTY: [&str; 5] = [
    "xds",
    "listener_metadata",
    "filter_metadata",
    "wholetrace",
    "envoy_tracer",
];

/// What one worker has observed of Envoy's tracer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum TracerState {
    #[default]
    Unknown,
    /// A request kept its `traceparent`. A request marked as sampled would indicate that a tracer
    /// was enabled since.
    Absent,
    /// A marked request also kept its `traceparent`, so a downstream proxy sets the marks.
    DownstreamOnly,
    /// This is final, since listeners with and without a tracer may share the worker.
    Present,
}

impl TracerState {
    /// Whether an Envoy marked the request as sampled, in the UUID version digit of `request_id`
    /// (`x-request-id`).
    pub fn is_marked_sampled(request_id: &[u8]) -> bool {
        request_id.len() == 36 && matches!(request_id.get(14), Some(b'9' | b'a' | b'b'))
    }

    /// Whether no tracer will replace this request's `traceparent`. `read_property` returns the
    /// value of [`NO_TRACER_PROPERTY`].
    pub fn is_confirmed_absent(
        self,
        is_marked_sampled: bool,
        read_property: impl FnOnce() -> Option<Vec<u8>>,
    ) -> bool {
        match self {
            Self::Unknown => !is_marked_sampled && read_property().as_deref() == Some(&[0]),
            Self::Absent => !is_marked_sampled,
            Self::DownstreamOnly => true,
            Self::Present => false,
        }
    }

    /// Call it when the Runtime has responded. `was_replaced` is whether the request's
    /// `traceparent` was changed.
    pub fn record_request(&mut self, is_marked_sampled: bool, was_replaced: bool) {
        let observed_state = match (was_replaced, is_marked_sampled) {
            (true, _) => Self::Present,
            (false, true) => Self::DownstreamOnly,
            (false, false) => Self::Absent,
        };
        *self = observed_state.max(*self);
    }
}
