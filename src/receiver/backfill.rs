//! The body of `POST /wholetrace/backfill`: one turn, or the turns of a time range or of a session.

use std::fmt;

use serde::Deserialize;

use crate::sharing::message::{Resend, ResendFilter};
use crate::time::{Timestamp, parse_rfc3339};

const EXPECTED_BODY_MESSAGE: &str =
    r#"expected {"session": "...", "turn": "..."}, {"since": "2h"} or {"session": "..."}"#;

pub enum BackfillRequest {
    Turn(Resend),
    Matching(ResendFilter),
}

#[derive(Debug)]
pub enum BackfillRequestError {
    InvalidJson(serde_json::Error),
    /// The fields select neither a turn, a time range nor a session.
    InvalidSelector,
    EmptySession,
    InvalidTime {
        field_name: &'static str,
    },
    InvalidRange,
}

impl fmt::Display for BackfillRequestError {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::InvalidJson(error) => write!(formatter, "{EXPECTED_BODY_MESSAGE}: {error}"),
            Self::InvalidSelector => formatter.write_str(EXPECTED_BODY_MESSAGE),
            Self::EmptySession => formatter.write_str("session must be an id"),
            Self::InvalidTime { field_name } => write!(
                formatter,
                r#"{field_name}: expected a duration ago such as "2h", or a time such as "2027-01-02T10:00:00Z""#
            ),
            Self::InvalidRange => {
                formatter.write_str("since must come before until, and before now")
            }
        }
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct BackfillBody {
    session: Option<String>,
    turn: Option<String>,
    since: Option<String>,
    until: Option<String>,
    #[serde(default)]
    replace: bool,
    #[serde(default)]
    routed_to: String,
    #[serde(default, rename = "imports")]
    is_import: bool,
}

pub fn parse_request(body: &[u8], now: Timestamp) -> Result<BackfillRequest, BackfillRequestError> {
    let BackfillBody {
        session,
        turn,
        since: since_text,
        until: until_text,
        replace: should_replace,
        routed_to,
        is_import,
    } = serde_json::from_slice(body).map_err(BackfillRequestError::InvalidJson)?;
    match (session, turn) {
        (Some(session), Some(turn)) if since_text.is_none() && until_text.is_none() => {
            Ok(BackfillRequest::Turn(Resend {
                session,
                turn,
                replace: should_replace,
                routed_to,
                is_import,
            }))
        }
        (Some(session), None) if session.is_empty() => Err(BackfillRequestError::EmptySession),
        (session, None) if session.is_some() || since_text.is_some() => {
            let min_ended_at =
                since_text.map_or(Ok(Timestamp::ZERO), |text| parse_time("since", &text, now))?;
            let max_ended_at =
                until_text.map_or(Ok(Timestamp::MAX), |text| parse_time("until", &text, now))?;
            if min_ended_at > max_ended_at.min(now) {
                return Err(BackfillRequestError::InvalidRange);
            }
            Ok(BackfillRequest::Matching(ResendFilter {
                min_ended_at: min_ended_at.0,
                max_ended_at: max_ended_at.0,
                session_id: session,
                should_replace,
            }))
        }
        _ => Err(BackfillRequestError::InvalidSelector),
    }
}

/// `text` is an RFC 3339 time, or a duration before `now`.
fn parse_time(
    field_name: &'static str,
    text: &str,
    now: Timestamp,
) -> Result<Timestamp, BackfillRequestError> {
    let duration_text = text.trim().trim_end_matches("ago").trim_end();
    // humantime parses `15M` as months, but users usually mean minutes.
    let age = humantime::parse_duration(duration_text)
        .ok()
        .filter(|_| !duration_text.ends_with('M'));
    parse_rfc3339(text.trim())
        .or_else(|| Some(now - u64::try_from(age?.as_millis()).ok()?))
        .ok_or(BackfillRequestError::InvalidTime { field_name })
}
