//! The kinds of message that are redacted as a unit.

use crate::otlp::span::Role;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum MessagePart {
    Resource,
    Scope,
    Span,
    EdgeSpan,
}

impl MessagePart {
    pub fn from_role(role: Role) -> Self {
        match role {
            Role::Edge => Self::EdgeSpan,
            _ => Self::Span,
        }
    }
}
