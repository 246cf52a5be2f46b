//! The text that replaces a redacted value.

pub const MARKER: &str = "[REDACTED]";
