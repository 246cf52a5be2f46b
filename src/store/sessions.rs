//! The sessions of each trace, and the index from a session to its traces.

use std::collections::BTreeSet;

use super::spans::StoredSpan;
use crate::budget::SESSION_COST;
use crate::ids::{Id, SessionKey, TraceId};
use crate::otlp::span::{SESSION_ID, find_text_attribute};

/// A caller may reuse one trace id indefinitely. Such a trace is indexed under its first sessions
/// only.
const MAX_SESSIONS: usize = 64;

/// In the order of arrival. None is ever removed.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Sessions(Box<[SessionKey]>);

impl Sessions {
    pub fn as_slice(&self) -> &[SessionKey] {
        &self.0
    }

    pub fn add_sessions(&mut self, sessions: impl IntoIterator<Item = SessionKey>) {
        for session in sessions {
            if self.0.len() < MAX_SESSIONS && !self.0.contains(&session) {
                self.0 = [&*self.0, &[session]].concat().into();
            }
        }
    }

    pub fn add_span_session(&mut self, span: &StoredSpan) {
        self.add_sessions(find_text_attribute(&span.bytes, SESSION_ID).map(SessionKey::from_id));
    }

    /// With their entries in a [`SessionIndex`].
    pub fn compute_memory_bytes(&self) -> usize {
        self.0.len() * SESSION_COST
    }
}

#[derive(Default, PartialEq, Eq)]
pub struct SessionIndex(BTreeSet<(SessionKey, TraceId)>);

impl SessionIndex {
    pub fn add_trace(&mut self, trace_id: TraceId, sessions: &Sessions) {
        self.0
            .extend(sessions.0.iter().map(|session| (*session, trace_id)));
    }

    pub fn remove(&mut self, trace_id: TraceId, sessions: &Sessions) {
        sessions
            .0
            .iter()
            .for_each(|session| _ = self.0.remove(&(*session, trace_id)));
    }

    pub fn iter_traces(&self, session: SessionKey) -> impl Iterator<Item = TraceId> {
        self.0
            .range((session, Id([0; _]))..=(session, Id([0xff; _])))
            .map(|(_, trace_id)| *trace_id)
    }
}
