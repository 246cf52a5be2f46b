//! The request with which a replica asks a trace's owner about turns that have ended, and its
//! response.
//!
//! A response is `RESPONSE_PREFIX`, one status byte for each turn, and then one [`MissingCause`]
//! byte for each. Version 0.2.0 neither writes nor reads the causes.

use prost::Message;
use serde::Serialize;

use crate::ids::{Id, TraceId, TurnKey};
use crate::otlp::wire;
use crate::store::TurnName;

pub const TURN_STATUS_PATH: &str = "/wholetrace/ended";
pub const MAX_TURNS_PER_REQUEST: usize = 1000;
const RESPONSE_PREFIX: &[u8] = b"ended";

/// Also part of the saved verdict.
#[derive(Clone, PartialEq, Message)]
pub struct TurnStatusRequest {
    #[prost(string, tag = "1")]
    pub session_id: String,
    #[prost(string, tag = "2")]
    pub turn_id: String,
    /// Empty until it is known.
    #[prost(bytes = "vec", tag = "3")]
    pub trace_id_bytes: Vec<u8>,
    /// A [`crate::time::Timestamp`].
    #[prost(uint64, tag = "4")]
    pub ended_at: u64,
    /// The grace period for its export has passed, so the owner recovers it if it is absent.
    #[prost(bool, tag = "5")]
    pub is_overdue: bool,
}

impl TurnStatusRequest {
    pub fn to_turn_key(&self) -> TurnKey {
        TurnKey::from_id(self.turn_id.as_bytes())
    }

    pub fn to_turn_name(&self) -> TurnName {
        TurnName {
            session_id: self.session_id.clone(),
            turn_id: self.turn_id.clone(),
        }
    }

    pub fn parse_trace_id(&self) -> Option<TraceId> {
        Id::from_bytes(&self.trace_id_bytes)
    }

    pub fn append_to_body(&self, body: &mut Vec<u8>) {
        wire::put_bytes(body, 1, &self.encode_to_vec());
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, prost::Enumeration)]
#[serde(rename_all = "snake_case")]
pub enum MissingCause {
    Unknown = 0,
    NotFound = 1,
    OverMaxBody = 2,
    OverMemory = 3,
    ReadFailed = 4,
    Rejected = 5,
}

impl MissingCause {
    pub fn describe_status(self) -> &'static str {
        match self {
            Self::Unknown => "for a cause that is in the log",
            Self::NotFound => "because the Runtime no longer has it",
            Self::OverMaxBody => "because it is larger than receive.max_body",
            Self::OverMemory => "because it is larger than assemble.memory",
            Self::ReadFailed => "because every read of it from the Runtime failed",
            Self::Rejected => "because the ingest rejected it",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TurnStatus {
    Waiting,
    /// It is being read from the Runtime.
    Recovering,
    /// It is complete and in the journal, and waits for the ingest.
    Held,
    Delivered,
    SampledOut,
    Missing(MissingCause),
}

impl TurnStatus {
    /// The status byte and the cause byte.
    fn to_bytes(self) -> (u8, u8) {
        match self {
            Self::Waiting => (0, 0),
            Self::Recovering => (1, 0),
            Self::Held => (2, 0),
            Self::Delivered => (3, 0),
            Self::SampledOut => (4, 0),
            Self::Missing(cause) => (5, cause as u8),
        }
    }

    fn from_bytes(status: u8, cause: u8) -> Self {
        match status {
            1 => Self::Recovering,
            2 => Self::Held,
            3 => Self::Delivered,
            4 => Self::SampledOut,
            5 => Self::Missing(MissingCause::try_from(i32::from(cause)).unwrap_or_default()),
            _ => Self::Waiting,
        }
    }
}

pub fn create_response(
    request_body: &[u8],
    mut get_status: impl FnMut(TurnStatusRequest) -> TurnStatus,
) -> Vec<u8> {
    let (statuses, causes): (Vec<_>, Vec<_>) = wire::iter_payloads(request_body, 1)
        .take(MAX_TURNS_PER_REQUEST)
        .map(TurnStatusRequest::decode)
        .map(|request| {
            request
                .map_or(TurnStatus::Waiting, &mut get_status)
                .to_bytes()
        })
        .unzip();
    [RESPONSE_PREFIX, &statuses, &causes].concat()
}

/// `None` unless `body` is the response to a request for `turn_count` turns.
pub fn parse_response(body: &[u8], turn_count: usize) -> Option<impl Iterator<Item = TurnStatus>> {
    let (statuses, causes) = body
        .strip_prefix(RESPONSE_PREFIX)?
        .split_at_checked(turn_count)?;
    let causes = causes.iter().chain(std::iter::repeat(&0));
    Some(
        statuses
            .iter()
            .zip(causes)
            .map(|(status, cause)| TurnStatus::from_bytes(*status, *cause)),
    )
}
