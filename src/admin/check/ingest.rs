//! Sends the ingest a request with no spans, and with the encoding and headers of a real one.

use super::connection::describe_outcome;
use super::finding::{CheckOutcome, CheckTarget, Finding};
use super::step::{CALL_TIMEOUT, CheckStep};
use crate::config::Settings;
use crate::delivery;
use crate::http::{Call, Response};

pub(super) fn start_check(settings: &Settings) -> CheckStep<()> {
    match delivery::create_health_probe(settings) {
        // The first call also makes the TLS connection.
        Some(call) => CheckStep::Call(
            (),
            Call {
                timeout: 2 * CALL_TIMEOUT,
                ..call
            },
        ),
        None => CheckStep::Done(Finding::new(
            CheckTarget::Ingest,
            CheckOutcome::Off,
            "there is no `ingest` section",
        )),
    }
}

pub(super) fn handle_response(response: &Response, settings: &Settings) -> CheckStep<()> {
    let Some(ingest_settings) = &settings.ingest else {
        return start_check(settings);
    };
    let (outcome, message) = match delivery::parse_response(response) {
        Ok(_) => (
            CheckOutcome::Ok,
            format!(
                "the ingest at {} accepts the key and {}",
                delivery::format_url(settings),
                ingest_settings.encoding.media_type()
            ),
        ),
        Err(error) => (
            CheckOutcome::Failed,
            delivery::format_error(
                settings,
                &describe_outcome(response, &ingest_settings.url),
                error.get_advice(),
            ),
        ),
    };
    CheckStep::Done(Finding::new(CheckTarget::Ingest, outcome, message))
}
