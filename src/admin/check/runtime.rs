//! Reads the Runtime's protocol version and features, and then tests the key with a read.

use serde_json::Value;

use super::connection::describe_outcome;
use super::finding::{CheckOutcome, CheckTarget, Finding};
use super::step::{CALL_TIMEOUT, CheckStep};
use crate::backfill::client::{self, ReadError};
use crate::config::Settings;
use crate::http::{Call, Response};

/// With no feed, the key is tested on a session that does not exist.
const NONEXISTENT_TURN_PATH: &str = "/v1/sessions/wholetrace-check/turns/none/trace";

#[derive(Clone, Copy)]
pub(super) enum RuntimeStage {
    Health,
    Read {
        protocol_version: u64,
        has_feed: bool,
    },
}

fn create_finding_step(
    outcome: CheckOutcome,
    message: impl Into<String>,
) -> CheckStep<RuntimeStage> {
    CheckStep::Done(Finding::new(CheckTarget::Runtime, outcome, message))
}

fn create_call_step(
    stage: RuntimeStage,
    path: &str,
    protocol_version: u64,
    settings: &Settings,
) -> CheckStep<RuntimeStage> {
    match client::create_call(settings, path, protocol_version) {
        Some(call) => CheckStep::Call(
            stage,
            Call {
                timeout: CALL_TIMEOUT,
                ..call
            },
        ),
        None => create_finding_step(
            CheckOutcome::Off,
            "backfill is off, so a turn that the Runtime fails to export is lost. Set \
             RUNTIME_API_KEY, or `runtime`",
        ),
    }
}

pub(super) fn start_check(settings: &Settings) -> CheckStep<RuntimeStage> {
    create_call_step(
        RuntimeStage::Health,
        "/health",
        client::DEFAULT_PROTOCOL_VERSION,
        settings,
    )
}

pub(super) fn handle_response(
    stage: RuntimeStage,
    response: &Response,
    settings: &Settings,
) -> CheckStep<RuntimeStage> {
    let Some(runtime_settings) = &settings.runtime else {
        return start_check(settings);
    };
    let url = &runtime_settings.url;
    let body = serde_json::from_slice::<Value>(&response.body).unwrap_or_default();
    let report_wrong_server = || {
        let advice = settings
            .sources
            .annotate_keys("check runtime.cluster and runtime.url");
        create_finding_step(
            CheckOutcome::Failed,
            format!(
                "the server at {url} {}, but is not a Runtime: {advice}",
                response.describe_status()
            ),
        )
    };
    let read_error = match response.status {
        200 => client::decode_turn(&response.body, settings).err(),
        _ => Some(ReadError::from_response(response)),
    };
    match (stage, response.status) {
        (RuntimeStage::Health, 200..421) => {
            let Some(protocol_version) = client::negotiate_protocol(&response.body) else {
                return report_wrong_server();
            };
            let has_feed = client::has_feed(&response.body) == Some(true);
            create_call_step(
                RuntimeStage::Read {
                    protocol_version,
                    has_feed,
                },
                if has_feed {
                    "/v1/turns?limit=1"
                } else {
                    NONEXISTENT_TURN_PATH
                },
                protocol_version,
                settings,
            )
        }
        (
            RuntimeStage::Read {
                protocol_version,
                has_feed: true,
            },
            200,
        ) if body.get("turns").is_some_and(Value::is_array) => create_finding_step(
            CheckOutcome::Ok,
            format!(
                "the Runtime at {url} accepts the key, uses protocol {protocol_version}, and has the feed"
            ),
        ),
        (
            RuntimeStage::Read {
                protocol_version,
                has_feed: false,
            },
            _,
        ) if read_error == Some(ReadError::NotFound) => create_finding_step(
            CheckOutcome::Warning,
            format!(
                "the Runtime at {url} accepts the key and uses protocol {protocol_version}, but has no \
                 feed of turns, so a turn that it never exports is lost. Upgrade it"
            ),
        ),
        (_, 200) => report_wrong_server(),
        _ if let Some(ReadError::Http(status)) = read_error => create_finding_step(
            CheckOutcome::Failed,
            client::describe_http_error(status, &describe_outcome(response, url), settings),
        ),
        _ => create_finding_step(
            CheckOutcome::Failed,
            read_error
                .map(|read_error| read_error.describe_error(settings))
                .unwrap_or_default(),
        ),
    }
}
