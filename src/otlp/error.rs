//! The error for an export of which no span is accepted.

#[derive(Debug, PartialEq, Eq)]
pub enum DecodeError {
    /// The batch would exceed its size limit.
    TooLarge,
    /// The request cannot be parsed. The message gives the position, and may quote a value.
    InvalidRequest(String),
}
