//! The Runtime's routes that can start a turn in the trace of their `traceparent`.
//!
//! `/v1/mcp/agents/{agentId}` starts turns too, but ignores that header, so an edge span for it
//! would join no turn.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Route {
    Command,
    AgUi,
    A2a,
}

impl Route {
    /// Matches the raw path, as the Runtime does: an id is one segment, and may hold `%2F`.
    pub fn from_path(path: &[u8]) -> Option<Self> {
        let path = path
            .strip_prefix(b"/v1/")?
            .split(|byte| *byte == b'?')
            .next()?;
        let (route, id) = if let Some(remaining_path) = path.strip_prefix(b"sessions/") {
            (Self::Command, remaining_path.strip_suffix(b"/commands")?)
        } else if let Some(id) = path.strip_prefix(b"ag-ui/agents/") {
            (Self::AgUi, id)
        } else {
            (Self::A2a, path.strip_prefix(b"a2a/agents/")?)
        };
        (!id.is_empty() && !id.contains(&b'/')).then_some(route)
    }

    pub fn get_span_name(self) -> &'static str {
        match self {
            Self::Command => "POST /v1/sessions/{sessionId}/commands",
            Self::AgUi => "POST /v1/ag-ui/agents/{agentId}",
            Self::A2a => "POST /v1/a2a/agents/{agentId}",
        }
    }

    pub fn get_path_template(self) -> &'static str {
        self.get_span_name()
            .strip_prefix("POST ")
            .unwrap_or_default()
    }
}
