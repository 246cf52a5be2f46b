//! The calls between replicas.

use prost::Message;

use crate::cache::GenerationalCache;
use crate::config::Settings;
use crate::http::{Call, Reply, Response};
use crate::ids::{Shard, ShardSet, TraceId, TurnKey};
use crate::otlp;
use crate::otlp::batch::{Batch, BatchSource};
use crate::sharing::message::Resend;
use crate::time::{Millis, SECOND, Timestamp};

/// Spans for this replica's shards: an OTLP protobuf request, followed by [`RoutingMetadata`].
pub const FORWARD_PATH: &str = "/wholetrace/forward";
/// Resolves the trace id of each turn.
pub const TURNS_PATH: &str = "/wholetrace/turns";
/// Returns the instance id of a shard's owner.
pub const OWNER_PATH: &str = "/wholetrace/owner";
/// Transfers held state to a shard's new owner.
pub const ADOPT_PATH: &str = "/wholetrace/adopt";
pub const BACKFILL_PATH: &str = "/wholetrace/backfill";
pub const CHECK_PATH: &str = "/wholetrace/check";
pub const FIND_PATH: &str = "/wholetrace/find";
pub const FORWARDED_HEADER: &str = "wholetrace-forwarded";

const CALL_TIMEOUT: Millis = 4 * SECOND;
/// For calls that the owner acknowledges after a journal write. Below the Runtime's export timeout
/// of 10 s.
const JOURNALED_CALL_TIMEOUT: Millis = 8 * SECOND;

/// The trace id that an owner resolved for each turn, so that each turn is queried once.
pub type RouteCache = GenerationalCache<TurnKey, TraceId>;

pub fn create_route_cache(seed: u64) -> RouteCache {
    GenerationalCache::new(1 << 20, seed, |_| 0)
}

/// Fields that OTLP does not use, so that one decoder reads exports and forwarded requests.
#[derive(Message)]
pub(super) struct RoutingMetadata {
    /// Packed pairs of a steered turn and its trace.
    #[prost(bytes = "vec", tag = "1001")]
    pub encoded_routes: Vec<u8>,
    /// As in [`BatchSource`].
    #[prost(uint64, optional, tag = "1003")]
    pub export_gap_end: Option<u64>,
}

pub fn read_routing_metadata(body: &[u8], batch: &mut Batch) {
    let RoutingMetadata {
        encoded_routes,
        export_gap_end,
    } = RoutingMetadata::decode(body).unwrap_or_default();
    batch.push_routing(
        BatchSource {
            is_forwarded: true,
            export_gap_end,
        },
        &encoded_routes,
    );
}

/// Creates one call per shard that reports `export_gap_end`, since other spans of the refused turns
/// may arrive through another proxy.
pub fn create_refusal_notices(
    settings: &Settings,
    export_gap_end: Timestamp,
) -> impl Iterator<Item = Call> {
    let body = RoutingMetadata {
        export_gap_end: Some(export_gap_end.0),
        ..RoutingMetadata::default()
    }
    .encode_to_vec();
    ShardSet::ALL
        .iter()
        .map(move |shard| create_post_call(settings, shard, FORWARD_PATH, body.clone()))
}

pub fn create_call(settings: &Settings, shard: Shard, method: &str, path: String) -> Call {
    let cluster_name = settings
        .assemblers
        .as_ref()
        .map_or("", |assemblers| &assemblers.cluster);
    Call::new(
        cluster_name,
        method,
        format!("shard-{}.wholetrace", shard.0),
        path,
        CALL_TIMEOUT,
    )
    .with_header(FORWARDED_HEADER, "1")
    .with_bearer_token(settings.bearer_token.as_ref())
}

pub fn create_post_call(settings: &Settings, shard: Shard, path: &str, body: Vec<u8>) -> Call {
    Call {
        timeout: JOURNALED_CALL_TIMEOUT,
        ..create_call(settings, shard, "POST", path.into())
            .with_body(otlp::Encoding::Protobuf.media_type(), body)
    }
}

/// The owner responds without a journal write, so the shorter timeout applies.
pub(super) fn create_turns_query(
    settings: &Settings,
    shard: Shard,
    encoded_routes: Vec<u8>,
) -> Call {
    Call {
        timeout: CALL_TIMEOUT,
        ..create_post_call(settings, shard, TURNS_PATH, encoded_routes)
    }
}

/// Forwards an operator's re-send request to the owner of `shard`, which reads the Runtime before
/// it responds.
pub fn create_resend_call(
    settings: &Settings,
    shard: Shard,
    resend: &Resend,
    timeout: Millis,
) -> Call {
    let body = serde_json::to_vec(resend).unwrap_or_default();
    Call {
        timeout,
        ..create_call(settings, shard, "POST", BACKFILL_PATH.into())
            .with_body(Reply::JSON_CONTENT_TYPE, body)
    }
}

/// Relays an owner's JSON or HTML response to an operator unchanged. Any other response becomes a
/// 503.
pub fn convert_peer_response(response: Response, accepts_html: bool) -> Reply {
    match response.body.first() {
        Some(b'{') => Reply::new(response.status, Reply::JSON_CONTENT_TYPE, response.body),
        Some(b'<') if accepts_html => {
            Reply::new(response.status, Reply::HTML_CONTENT_TYPE, response.body)
        }
        _ => otlp::Encoding::Json.create_error_reply(503, &describe_failure(&response)),
    }
}

pub fn describe_failure(response: &Response) -> String {
    match otlp::reply::parse_error_message(&response.body).filter(|message| !message.is_empty()) {
        Some(message) => format!(
            "an assembler answered {}: {}",
            response.status,
            message.escape_debug()
        ),
        None => format!(
            "an assembler {}: check assemblers.cluster (WHOLETRACE_ASSEMBLERS) and its health",
            response.describe_status()
        ),
    }
}
