//! The unusable spans and fields of an export, as reported to its sender.

use std::fmt::Display;

/// The counts of rejected spans and fields, each with the reason for the first.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct RejectionSummary {
    pub span_count: u64,
    pub span_reason: String,
    /// Fields that were omitted or kept as text, in a span, resource or scope that was otherwise
    /// accepted.
    pub field_count: u64,
    pub field_reason: String,
}

impl RejectionSummary {
    pub(super) fn add_span(&mut self, reason: impl Display) {
        if self.span_count == 0 {
            self.span_reason = reason.to_string();
        }
        self.span_count += 1;
    }

    pub(super) fn add_field(&mut self, name: &str, reason: impl Display) {
        if self.field_count == 0 {
            self.field_reason = format!("{name}: {reason}");
        }
        self.field_count += 1;
    }

    /// Returns the `errorMessage` of a partial success. `None` if nothing was rejected.
    pub fn format_message(&self) -> Option<String> {
        let Self {
            span_count,
            span_reason: reason,
            field_count,
            field_reason,
        } = self;
        let format_warning = || {
            format!(
                "unusable fields omitted or kept as text: {field_count}, the first in \
                 {field_reason}"
            )
        };
        match (span_count, field_count) {
            (0, 0) => None,
            (_, 0) => Some(reason.clone()),
            (0, _) => Some(format_warning()),
            _ => Some(format!("{reason}; {}", format_warning())),
        }
    }
}
