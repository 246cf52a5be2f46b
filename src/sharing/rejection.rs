//! The last rejected configuration change, which every VM reports until a later change loads.

use crate::config::Settings;
use crate::time::Instant;

#[derive(Clone, PartialEq, prost::Message)]
pub struct RejectedChange {
    /// Names the invalid key. Contains no secret.
    #[prost(string, tag = "1")]
    pub message: String,
    #[prost(uint64, tag = "2")]
    pub rejected_at: u64,
}

#[derive(Clone, PartialEq, prost::Message)]
pub struct RejectionState {
    /// The [`Settings::revision`] that loaded last.
    #[prost(fixed64, tag = "1")]
    revision: u64,
    #[prost(message, optional, tag = "2")]
    pub rejected_change: Option<RejectedChange>,
}

impl RejectionState {
    /// Each VM loads the same revision independently, and again after a trap. Only the first load
    /// is recorded.
    pub fn record_load(&mut self, settings: &Settings, now: Instant) {
        if self.revision == settings.revision {
            return;
        }
        self.revision = settings.revision;
        match &settings.launcher_rejection {
            Some(message) => self.record_rejection(message, now),
            None => self.rejected_change = None,
        }
    }

    pub fn record_rejection(&mut self, message: &str, now: Instant) {
        if self
            .rejected_change
            .as_ref()
            .is_none_or(|change| change.message != message)
        {
            self.rejected_change = Some(RejectedChange {
                message: message.into(),
                rejected_at: now.0,
            });
        }
    }
}
