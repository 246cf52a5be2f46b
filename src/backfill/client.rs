//! The Runtime's client: request paths, protocol negotiation, the concurrency limit and typed
//! errors.

use std::collections::VecDeque;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::Value;

use crate::budget::Budget;
use crate::config::Settings;
use crate::http::{Call, Response};
use crate::otlp::batch::Batch;
use crate::otlp::{self, DecodeError, Encoding};
use crate::store::TurnName;
use crate::time::{Millis, SECOND};

pub const READ_TIMEOUT: Millis = 10 * SECOND;
/// Reads share a pool of four database connections with the Runtime's own work.
const MAX_READS_IN_FLIGHT: usize = 2;
/// The newest version of the Runtime's protocol that is tested. A 426 response lists the supported
/// ones.
pub const DEFAULT_PROTOCOL_VERSION: u64 = 23;
const RESERVED_CHARACTERS: &AsciiSet = &NON_ALPHANUMERIC
    .remove(b'-')
    .remove(b'_')
    .remove(b'.')
    .remove(b'~');
/// Unsampled, so that the Runtime creates no span for the read.
const UNSAMPLED_TRACEPARENT: &str = "00-77686f6c657472616365000000000001-0000000000000001-00";

pub enum ReadTarget {
    Turn(TurnName),
    Health,
    /// The page after `cursor`, which is empty for the first page.
    Feed {
        cursor: String,
        session_id: Option<String>,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ReadError {
    /// An id is not a valid path segment, or `runtime` is not configured.
    InvalidId,
    NotFound,
    CursorRejected,
    OverMaxBody,
    OverMemoryBudget,
    /// The turn would fit in the budget without the undelivered spans that are held now.
    OutOfMemory,
    InvalidResponse,
    /// Any other response but 200, by its status.
    Http(u32),
}

impl ReadError {
    /// For a response other than 200.
    pub fn from_response(response: &Response) -> Self {
        let body = String::from_utf8_lossy(&response.body);
        match response.status {
            400 if body.contains("cursor_") => Self::CursorRejected,
            404 if body.contains("Session not found") => Self::NotFound,
            status => Self::Http(status),
        }
    }

    /// Whether a retry may succeed with no change of settings. Every route is 404 while the
    /// Runtime's tenant is closed.
    pub fn is_transient(self) -> bool {
        matches!(
            self,
            Self::OutOfMemory | Self::InvalidResponse | Self::Http(0 | 404 | 408 | 429 | 500..)
        )
    }

    pub fn describe_error(self, settings: &Settings) -> String {
        let message = match self {
            Self::InvalidId => "session and turn must each be an id",
            Self::NotFound => "the Runtime has no such session or turn",
            Self::CursorRejected => "the Runtime refused the cursor of its feed of turns",
            Self::OverMaxBody => "the turn is larger than receive.max_body",
            Self::OverMemoryBudget => "the turn is larger than assemble.memory",
            Self::OutOfMemory => {
                "the turn does not fit in memory beside the undelivered spans: raise \
                 assemble.memory"
            }
            Self::InvalidResponse => {
                "the response does not have the Runtime's format: check runtime.url"
            }
            Self::Http(status) => {
                return describe_http_error(
                    status,
                    &Response {
                        status,
                        ..Response::default()
                    }
                    .describe_status(),
                    settings,
                );
            }
        };
        settings.sources.annotate_keys(message)
    }
}

/// `outcome_description` is a phrase like those of [`Response::describe_status`].
pub fn describe_http_error(status: u32, outcome_description: &str, settings: &Settings) -> String {
    let advice = match status {
        404 => "that its tenant is open, and the path of runtime.url",
        426 => "its version",
        401 | 403 => "the key in runtime.api_key_env",
        0 | 408 | 429 | 500.. => "the address and health of runtime.cluster",
        _ => "that runtime.url has a host that it lists",
    };
    let url = settings
        .runtime
        .as_ref()
        .map(|runtime_settings| runtime_settings.url.to_string())
        .unwrap_or_default();
    format!(
        "the Runtime at {url} {outcome_description}: check {}",
        settings.sources.annotate_keys(advice)
    )
}

pub struct RuntimeRead<P> {
    target: ReadTarget,
    purpose: P,
    is_retry: bool,
    has_renegotiated: bool,
}

/// `P` is the caller's purpose for a read, which it gets back with the result.
pub struct RuntimeClient<P> {
    protocol_version: u64,
    queued_reads: VecDeque<RuntimeRead<P>>,
    in_flight_count: usize,
    /// Queued or in flight.
    has_retry: bool,
}

impl<P> Default for RuntimeClient<P> {
    fn default() -> Self {
        Self {
            protocol_version: DEFAULT_PROTOCOL_VERSION,
            queued_reads: VecDeque::new(),
            in_flight_count: 0,
            has_retry: false,
        }
    }
}

impl<P> RuntimeClient<P> {
    pub fn has_queued_reads(&self) -> bool {
        !self.queued_reads.is_empty()
    }

    /// Whether a new read would start at once.
    pub fn has_capacity(&self) -> bool {
        self.in_flight_count + self.queued_reads.len() < MAX_READS_IN_FLIGHT
    }

    /// One retry runs at a time, so that reads which always time out cannot occupy every slot.
    pub fn can_retry(&self) -> bool {
        !self.has_retry
    }

    pub fn submit_read(&mut self, target: ReadTarget, purpose: P, is_retry: bool) {
        self.has_retry |= is_retry;
        self.queued_reads.push_back(RuntimeRead {
            target,
            purpose,
            is_retry,
            has_renegotiated: false,
        });
    }

    /// The next read and its call. Pass the read to [`Self::finish_read`], at once if it has no
    /// call.
    pub fn poll_read(&mut self, settings: &Settings) -> Option<(RuntimeRead<P>, Option<Call>)> {
        let read = self
            .queued_reads
            .pop_front_if(|_| self.in_flight_count < MAX_READS_IN_FLIGHT)?;
        self.in_flight_count += 1;
        let call = format_path(&read.target)
            .and_then(|path| create_call(settings, &path, self.protocol_version));
        Some((read, call))
    }

    /// Returns the read's purpose and the response's body, or `None` if the read is repeated with
    /// another protocol.
    pub fn finish_read<'a>(
        &mut self,
        read: RuntimeRead<P>,
        response: Option<&'a Response>,
    ) -> Option<(P, Result<&'a [u8], ReadError>)> {
        let body = match response {
            None => Err(ReadError::InvalidId),
            Some(Response {
                status: 200, body, ..
            }) => Ok(body.as_slice()),
            Some(Response {
                status: 426, body, ..
            }) if !read.has_renegotiated
                && let Some(protocol_version) = negotiate_protocol(body) =>
            {
                self.protocol_version = protocol_version;
                self.requeue_read(RuntimeRead {
                    has_renegotiated: true,
                    ..read
                });
                return None;
            }
            Some(response) => Err(ReadError::from_response(response)),
        };
        self.in_flight_count -= 1;
        self.has_retry &= !read.is_retry;
        Some((read.purpose, body))
    }

    /// For a read in flight whose response is discarded.
    pub fn requeue_read(&mut self, read: RuntimeRead<P>) {
        self.in_flight_count -= 1;
        self.queued_reads.push_front(read);
    }

    pub fn drain_queue(&mut self) -> impl Iterator<Item = P> {
        self.queued_reads.drain(..).map(|read| read.purpose)
    }
}

/// `None` if an id is not a valid path segment.
fn format_path(target: &ReadTarget) -> Option<String> {
    let encode_segment =
        |id| (!matches!(id, "" | "." | "..")).then(|| utf8_percent_encode(id, RESERVED_CHARACTERS));
    let format_parameter = |parameter_name, value: &str| match value {
        "" => String::new(),
        _ => format!(
            "&{parameter_name}={}",
            utf8_percent_encode(value, RESERVED_CHARACTERS)
        ),
    };
    Some(match target {
        ReadTarget::Turn(TurnName {
            session_id: session,
            turn_id: turn,
        }) => format!(
            "/v1/sessions/{}/turns/{}/trace",
            encode_segment(session)?,
            encode_segment(turn)?
        ),
        ReadTarget::Health => "/health".into(),
        ReadTarget::Feed {
            cursor,
            session_id: session,
        } => format!(
            "/v1/turns?limit=500{}{}",
            format_parameter("changedAfter", cursor),
            format_parameter("sessionId", session.as_deref().unwrap_or_default())
        ),
    })
}

/// `None` if `runtime` is not configured.
pub fn create_call(settings: &Settings, path: &str, protocol_version: u64) -> Option<Call> {
    let runtime_settings = settings.runtime.as_ref()?;
    let path = [&runtime_settings.url.path, path].concat();
    let call = Call::new(
        &runtime_settings.cluster,
        "GET",
        runtime_settings.url.authority.clone(),
        path,
        READ_TIMEOUT,
    )
    .with_bearer_token(settings.runtime_key.as_ref())
    .with_header("nylorun-protocol", protocol_version.to_string())
    .with_header("traceparent", UNSAMPLED_TRACEPARENT);
    Some(call)
}

pub fn decode_turn(body: &[u8], settings: &Settings) -> Result<Batch, ReadError> {
    if body.len() > settings.receive.max_body.to_usize() {
        return Err(ReadError::OverMaxBody);
    }
    match otlp::decode_export(
        Encoding::Json,
        body,
        Budget::from_settings(settings).span_bytes,
    ) {
        Ok(decoded_export)
            if decoded_export
                .batch
                .as_view()
                .iter_keys()
                .all(|key| key.turn.is_none()) =>
        {
            Err(ReadError::NotFound)
        }
        Ok(decoded_export) => Ok(decoded_export.batch),
        Err(DecodeError::TooLarge) => Err(ReadError::OverMemoryBudget),
        Err(_) => Err(ReadError::InvalidResponse),
    }
}

/// Of the versions in the body of `/health` or of a 426 response, the nearest to
/// [`DEFAULT_PROTOCOL_VERSION`].
pub fn negotiate_protocol(body: &[u8]) -> Option<u64> {
    let body: Value = serde_json::from_slice(body).ok()?;
    let get_bound = |bound_name| find_protocol(&body)?.get(bound_name)?.as_u64();
    Some(
        DEFAULT_PROTOCOL_VERSION
            .max(get_bound("min")?)
            .min(get_bound("max")?),
    )
}

/// Whether the body of `/health` lists the feed as a feature. `None` if it is not the Runtime's.
pub fn has_feed(health_body: &[u8]) -> Option<bool> {
    let body: Value = serde_json::from_slice(health_body).ok()?;
    let features = find_protocol(&body)?
        .get("features")
        .and_then(Value::as_array);
    Some(features.is_some_and(|features| features.iter().any(|feature| feature == "turns")))
}

/// `protocol`, at the top level of the body or inside its error object.
fn find_protocol(body: &Value) -> Option<&Value> {
    body.get("protocol")
        .or_else(|| body.as_object()?.values().find_map(find_protocol))
}
