//! The `traceparent` header, whose form `traceresponse` shares.

use crate::ids::{Id, SpanId, TraceId};

const FLAG_SAMPLED: u8 = 0x01;
const FLAG_RANDOM_TRACE_ID: u8 = 0x02;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TraceParent {
    pub trace_id: TraceId,
    pub parent_id: SpanId,
    pub flags: u8,
}

impl TraceParent {
    pub(super) fn new_root(trace_id: TraceId, parent_id: SpanId) -> Self {
        Self {
            trace_id,
            parent_id,
            flags: FLAG_SAMPLED | FLAG_RANDOM_TRACE_ID,
        }
    }

    pub fn parse_header(header: &[u8]) -> Option<Self> {
        let mut header_fields = header.trim_ascii().split(|byte| *byte == b'-');
        let [version] = decode_lower_hex(header_fields.next()?)?;
        let trace_id = Id::from_bytes(&decode_lower_hex::<16>(header_fields.next()?)?)?;
        let parent_id = Id::from_bytes(&decode_lower_hex::<8>(header_fields.next()?)?)?;
        let [flags] = decode_lower_hex(header_fields.next()?)?;
        // A later version may add fields. A comma means that a proxy joined two headers.
        let is_valid = match version {
            0 => header_fields.next().is_none(),
            0xff => false,
            _ => !header.contains(&b','),
        };
        // The specification requires unknown flags to be cleared in the outgoing header.
        is_valid.then_some(Self {
            trace_id,
            parent_id,
            flags: flags & (FLAG_SAMPLED | FLAG_RANDOM_TRACE_ID),
        })
    }

    pub fn to_header(&self) -> String {
        [
            "00",
            const_hex::Buffer::<16>::new().format(&self.trace_id.0),
            const_hex::Buffer::<8>::new().format(&self.parent_id.0),
            const_hex::Buffer::<1>::new().format(&[self.flags]),
        ]
        .join("-")
    }
}

fn decode_lower_hex<const N: usize>(text: &[u8]) -> Option<[u8; N]> {
    let is_lower_hex = text
        .iter()
        .all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'));
    const_hex::decode_to_array(text)
        .ok()
        .filter(|_| is_lower_hex)
}
