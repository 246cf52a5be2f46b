//! Writes the marker object while the journal is complete, and deletes it while the journal is
//! behind.

use super::objects::{JournalRequest, ObjectStore, Operation};
use crate::http::Response;
use crate::time::{Instant, SECOND};

pub struct Marker {
    /// `None` until a call has succeeded.
    is_present: Option<bool>,
    /// `None` while a call is in flight.
    next_call_at: Option<Instant>,
}

impl Marker {
    pub fn new() -> Self {
        Self {
            is_present: None,
            next_call_at: Some(Instant::ZERO),
        }
    }

    pub fn is_present(&self) -> Option<bool> {
        self.is_present
    }

    pub fn poll_call(
        &mut self,
        should_exist: bool,
        object_store: &ObjectStore,
        now: Instant,
    ) -> Option<JournalRequest> {
        self.next_call_at
            .take_if(|due_at| *due_at <= now && self.is_present != Some(should_exist))?;
        self.is_present = None;
        Some((
            Operation::SetMarker(should_exist),
            object_store.set_marker(should_exist),
        ))
    }

    pub fn handle_response(&mut self, should_exist: bool, response: &Response, now: Instant) {
        self.is_present = (response.is_success() || !should_exist && response.status == 404)
            .then_some(should_exist);
        self.next_call_at = Some(if self.is_present.is_some() {
            now
        } else {
            now + SECOND
        });
    }
}
