//! The journal's objects. Every later module must read what this one writes.
//!
//! The journal is a run of numbered segments, which never change, and two copies of a head that
//! says where the run begins. Each object is the letters `WTJ`, a format version, a checksum of the
//! rest, a length-delimited protobuf header, and in a segment the store's records.

use prost::Message;
use twox_hash::XxHash3_64;

use crate::time::{Millis, SECOND};

const MAGIC_BYTES: [u8; 3] = *b"WTJ";
pub const FORMAT_VERSION: u8 = 1;
const PREFIX_LENGTH: usize = MAGIC_BYTES.len() + 1 + 8;

pub const HEAD_NAMES: [&str; 2] = ["head-a", "head-b"];
/// Exists while the journal is complete. Deleting it works on a full disk, where nothing can be
/// written.
pub const MARKER_NAME: &str = "complete";
/// The `promised_until` of a process that has stopped cleanly.
pub const NO_EXPIRY: Millis = Millis::MAX;
/// A failed call is retried for this long before any export is acknowledged without the journal.
pub const UNHEALTHY_TIMEOUT: Millis = SECOND;

/// A writer never leaves this many consecutive segments missing, so a gap of this length is the
/// end.
pub const END_GAP_LENGTH: u64 = 8;

pub fn format_segment_name(segment_number: u64) -> String {
    format!("segment-{segment_number:020}")
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, prost::Enumeration)]
pub enum SegmentKind {
    Records = 0,
    /// A new process asks to be the writer. A writer that is alive objects by writing the next
    /// segment.
    Claim = 1,
    /// No writer objected to the claim.
    Takeover = 2,
}

#[derive(Clone, Copy, PartialEq, Message)]
pub struct SegmentHeader {
    #[prost(uint64, tag = "1")]
    pub number: u64,
    #[prost(fixed64, tag = "2")]
    pub writer_id: u64,
    #[prost(enumeration = "SegmentKind", tag = "3")]
    pub kind: i32,
    #[prost(uint64, tag = "4")]
    pub written_at: u64,
    /// Until then, the writer makes no push that the journal has no record of. Zero while it is
    /// behind.
    #[prost(uint64, tag = "5")]
    pub promised_until: u64,
    /// The last time at which the writer is known to have accepted exports.
    #[prost(uint64, tag = "6")]
    pub last_serving_at: u64,
    /// The marker had been written.
    #[prost(bool, tag = "7")]
    pub has_marker: bool,
}

#[derive(Clone, Copy, PartialEq, Message)]
pub struct Head {
    /// The first valid segment.
    #[prost(uint64, tag = "1")]
    pub first_segment: u64,
    /// The segments from here up to `first_segment` may not have been deleted yet.
    #[prost(uint64, tag = "2")]
    pub first_undeleted_segment: u64,
    /// Every segment from `first_segment` up to here has been written.
    #[prost(uint64, tag = "3")]
    pub next_segment: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FormatError {
    Damaged,
    UnsupportedVersion(u8),
}

pub fn encode_object(header: &impl Message, records: &[u8]) -> Vec<u8> {
    let mut object = Vec::with_capacity(PREFIX_LENGTH + header.encoded_len() + 2 + records.len());
    object.resize(PREFIX_LENGTH, 0);
    object.extend_from_slice(&header.encode_length_delimited_to_vec());
    object.extend_from_slice(records);
    let (prefix, remaining_bytes) = object.split_at_mut(PREFIX_LENGTH);
    prefix.copy_from_slice(
        &[
            &MAGIC_BYTES[..],
            &[FORMAT_VERSION],
            &compute_checksum(FORMAT_VERSION, remaining_bytes),
        ]
        .concat(),
    );
    object
}

/// The header, and the records after it.
pub fn decode_object<H: Message + Default>(object: &[u8]) -> Result<(H, &[u8]), FormatError> {
    let (&[magic @ .., version], remaining_bytes) = object
        .split_first_chunk::<4>()
        .ok_or(FormatError::Damaged)?;
    let (expected_checksum, mut remaining_bytes) = remaining_bytes
        .split_first_chunk()
        .ok_or(FormatError::Damaged)?;
    if magic != MAGIC_BYTES || *expected_checksum != compute_checksum(version, remaining_bytes) {
        return Err(FormatError::Damaged);
    }
    if version != FORMAT_VERSION {
        return Err(FormatError::UnsupportedVersion(version));
    }
    let header =
        H::decode_length_delimited(&mut remaining_bytes).map_err(|_| FormatError::Damaged)?;
    Ok((header, remaining_bytes))
}

/// A segment whose header has another `number` is damaged too.
pub fn decode_segment(
    object: &[u8],
    expected_number: u64,
) -> Result<(SegmentHeader, &[u8]), FormatError> {
    let (header, records) = decode_object::<SegmentHeader>(object)?;
    (header.number == expected_number)
        .then_some((header, records))
        .ok_or(FormatError::Damaged)
}

fn compute_checksum(version: u8, bytes: &[u8]) -> [u8; 8] {
    XxHash3_64::oneshot_with_seed(version.into(), bytes).to_le_bytes()
}

/// What is known of one segment that has been written.
#[derive(Clone, Copy, PartialEq, Message)]
pub struct Segment {
    #[prost(uint64, tag = "1")]
    pub number: u64,
    #[prost(uint64, tag = "2")]
    pub size_bytes: u64,
    #[prost(uint64, tag = "3")]
    pub written_at: u64,
}

/// A writer's state, which the next module gets in a handover. Its times are
/// [`crate::time::Instant`]s.
#[derive(Clone, PartialEq, Message)]
pub struct WriterPosition {
    /// A digest of the journal's cluster and URL.
    #[prost(fixed64, tag = "1")]
    pub address_digest: u64,
    #[prost(fixed64, tag = "2")]
    pub writer_id: u64,
    /// Oldest first.
    #[prost(message, repeated, tag = "3")]
    pub segments: Vec<Segment>,
    #[prost(uint64, tag = "4")]
    pub next_segment: u64,
    /// As in the head.
    #[prost(uint64, tag = "5")]
    pub first_undeleted_segment: u64,
    #[prost(uint64, tag = "6")]
    pub promised_until: u64,
    /// The journal lacks changes that are no longer in the dirty queue.
    #[prost(bool, tag = "7")]
    pub is_behind: bool,
    /// Every change was durable.
    #[prost(bool, tag = "8")]
    pub is_durable: bool,
}
