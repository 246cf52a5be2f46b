//! The result of one step in the check of an upstream.

use super::finding::Finding;
use crate::http::Call;
use crate::time::{Millis, SECOND};

pub(super) const CALL_TIMEOUT: Millis = 4 * SECOND;

/// `S` identifies the call, and is passed back with its response.
pub(super) enum CheckStep<S> {
    Call(S, Call),
    Done(Finding),
}
