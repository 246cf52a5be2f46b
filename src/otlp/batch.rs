//! Decoded spans, packed for the queue from a worker to the assembler.
//!
//! A batch is a sequence of entries: a tag, a 32-bit length and a payload. A resource or a scope
//! applies to the spans after it. During an upgrade each module reads the other's batches, so tags
//! and roles are only ever added, and a reader skips unknown tags.

use super::span::{Role, SpanKey};
use crate::ids::{Id, TraceId, TurnKey, TurnRoute};

const RESOURCE_TAG: u8 = 1;
const SCOPE_TAG: u8 = 2;
const SPAN_TAG: u8 = 3;
const ROUTES_TAG: u8 = 4;
const SOURCE_TAG: u8 = 5;
const RULES_FINGERPRINT_TAG: u8 = 6;

/// A span's payload starts with its trace id, span id, turn key and role.
const SPAN_KEY_SIZE: usize = 16 + 8 + 16 + 1;
/// The bytes that an entry adds to a resource or a scope. `SPAN_OVERHEAD_BYTES` is the same for a
/// span.
pub(super) const GROUP_OVERHEAD_BYTES: usize = 5;
pub(super) const SPAN_OVERHEAD_BYTES: usize = GROUP_OVERHEAD_BYTES + SPAN_KEY_SIZE;

/// Every `invoke_agent` span of a turn has the number 3, and [`decode_role`] reads the span to tell
/// which it is.
fn encode_role(role: Role) -> u8 {
    match role {
        Role::Plain => 0,
        Role::GenAi => 1,
        Role::Edge => 2,
        Role::TurnRoot | Role::Subagent => 3,
        Role::Chat => 4,
        Role::Tool => 5,
        Role::Marker => 6,
    }
}

#[inline]
fn decode_role(role_number: u8, span: &[u8]) -> Option<Role> {
    Some(match role_number {
        0 => Role::Plain,
        1 => Role::GenAi,
        2 => Role::Edge,
        3 => Role::classify_agent_span(span),
        4 => Role::Chat,
        5 => Role::Tool,
        6 => Role::Marker,
        _ => return None,
    })
}

/// How spans reached this proxy.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct BatchSource {
    /// They came through another proxy, so another replica may hold the rest of their trace.
    pub is_forwarded: bool,
    /// When the forwarding proxy last started or refused an export, if it sent that time.
    pub export_gap_end: Option<u64>,
}

pub enum BatchEntry<'a> {
    /// A `ResourceSpans` message without its scopes.
    Resource(&'a [u8]),
    /// A `ScopeSpans` message without its spans.
    Scope(&'a [u8]),
    Span(SpanKey, &'a [u8]),
}

/// The counts from which the memory cost of a batch is estimated.
#[derive(Clone, Copy, Debug, Default)]
pub struct BatchCounts {
    pub span_count: usize,
    /// An upper bound on the number of distinct traces, turns, resources and scopes.
    pub group_count: usize,
}

#[derive(Default)]
pub struct Batch {
    bytes: Vec<u8>,
    counts: BatchCounts,
    last_group: Option<(TraceId, Option<TurnKey>)>,
    rules_fingerprint: Option<u64>,
}

impl Batch {
    pub fn with_capacity(capacity_bytes: usize) -> Self {
        Self {
            bytes: Vec::with_capacity(capacity_bytes),
            ..Self::default()
        }
    }

    #[inline]
    fn write_entry_header(&mut self, tag: u8, length: usize) {
        let [length_byte_0, length_byte_1, length_byte_2, length_byte_3] =
            (length as u32).to_le_bytes();
        self.bytes.extend_from_slice(&[
            tag,
            length_byte_0,
            length_byte_1,
            length_byte_2,
            length_byte_3,
        ]);
    }

    fn push_group(&mut self, tag: u8, payload: &[u8]) {
        self.write_entry_header(tag, payload.len());
        self.bytes.extend_from_slice(payload);
        self.counts.group_count += 1;
    }

    pub fn push_resource(&mut self, resource: &[u8]) {
        self.push_group(RESOURCE_TAG, resource);
    }

    pub fn push_scope(&mut self, scope: &[u8]) {
        self.push_group(SCOPE_TAG, scope);
    }

    pub fn push_span(&mut self, key: SpanKey, span: &[u8]) {
        self.write_entry_header(SPAN_TAG, SPAN_KEY_SIZE + span.len());
        self.bytes.extend_from_slice(&key.trace.0);
        self.bytes.extend_from_slice(&key.id.0);
        self.bytes
            .extend_from_slice(&key.turn.map_or([0; 16], |turn| turn.0));
        self.bytes.push(encode_role(key.role));
        self.bytes.extend_from_slice(span);
        let group = Some((key.trace, key.turn));
        self.counts.span_count += 1;
        self.counts.group_count +=
            usize::from(std::mem::replace(&mut self.last_group, group) != group);
    }

    /// Appends the source of the spans, and `packed_routes`, which map their turns to traces.
    pub fn push_routing(&mut self, source: BatchSource, packed_routes: &[u8]) {
        // The second byte is reserved.
        let flags = [source.is_forwarded.into(), 0].into_iter();
        self.push_group(
            SOURCE_TAG,
            &flags
                .chain(source.export_gap_end.into_iter().flat_map(u64::to_le_bytes))
                .collect::<Vec<_>>(),
        );
        self.push_group(ROUTES_TAG, packed_routes);
    }

    /// Appends the entries that [`Self::push_routing`] wrote to `original_batch`.
    pub fn copy_routing(&mut self, original_batch: BatchView<'_>) {
        for (tag, payload) in original_batch
            .iter_payloads()
            .filter(|(tag, _)| matches!(*tag, SOURCE_TAG | ROUTES_TAG))
        {
            self.push_group(tag, payload);
        }
    }

    /// Records the fingerprint of the rules that the spans were redacted under.
    pub fn mark_redacted(&mut self, fingerprint: u64) {
        if self.rules_fingerprint.replace(fingerprint) != Some(fingerprint) {
            self.write_entry_header(RULES_FINGERPRINT_TAG, size_of::<u64>());
            self.bytes.extend_from_slice(&fingerprint.to_le_bytes());
        }
    }

    pub fn counts(&self) -> BatchCounts {
        self.counts
    }

    pub fn as_view(&self) -> BatchView<'_> {
        BatchView(&self.bytes)
    }

    pub fn into_bytes(self) -> Vec<u8> {
        self.bytes
    }
}

#[derive(Clone, Copy)]
pub struct BatchView<'a>(pub &'a [u8]);

impl<'a> BatchView<'a> {
    #[inline]
    fn iter_payloads(self) -> impl Iterator<Item = (u8, &'a [u8])> {
        let mut remaining_bytes = self.0;
        std::iter::from_fn(move || {
            let (
                &[
                    tag,
                    length_byte_0,
                    length_byte_1,
                    length_byte_2,
                    length_byte_3,
                ],
                tail,
            ) = remaining_bytes.split_first_chunk()?;
            let (payload, tail) = tail.split_at_checked(u32::from_le_bytes([
                length_byte_0,
                length_byte_1,
                length_byte_2,
                length_byte_3,
            ]) as usize)?;
            remaining_bytes = tail;
            Some((tag, payload))
        })
    }

    #[inline]
    pub fn iter_entries(self) -> impl Iterator<Item = BatchEntry<'a>> {
        self.iter_payloads().filter_map(|(tag, payload)| match tag {
            RESOURCE_TAG => Some(BatchEntry::Resource(payload)),
            SCOPE_TAG => Some(BatchEntry::Scope(payload)),
            SPAN_TAG => {
                let (trace_id, remaining_bytes) = payload.split_first_chunk()?;
                let (id, remaining_bytes) = remaining_bytes.split_first_chunk()?;
                let (turn, remaining_bytes) = remaining_bytes.split_first_chunk()?;
                let (role_number, span) = remaining_bytes.split_first()?;
                let key = match decode_role(*role_number, span) {
                    Some(role) => {
                        let turn = role.is_in_turn().then_some(TurnKey(*turn));
                        SpanKey {
                            trace: Id(*trace_id),
                            id: Id(*id),
                            role,
                            turn,
                        }
                    }
                    // An unknown role is from a newer module, so the role is derived from the span
                    // itself.
                    None => SpanKey::parse(span, false, None).ok()?.0,
                };
                Some(BatchEntry::Span(key, span))
            }
            _ => None,
        })
    }

    /// Yields the resource, the scope, the key and the bytes of each span.
    pub fn iter_spans(self) -> impl Iterator<Item = (&'a [u8], &'a [u8], SpanKey, &'a [u8])> {
        let mut resource = &[][..];
        let mut scope = &[][..];
        self.iter_entries().filter_map(move |entry| {
            match entry {
                BatchEntry::Resource(bytes) => resource = bytes,
                BatchEntry::Scope(bytes) => scope = bytes,
                BatchEntry::Span(key, bytes) => return Some((resource, scope, key, bytes)),
            }
            None
        })
    }

    pub fn iter_keys(self) -> impl Iterator<Item = SpanKey> {
        self.iter_spans().map(|(_, _, key, _)| key)
    }

    /// Whether [`Batch::mark_redacted`] recorded `fingerprint`. A worker of version 0.2.0 or
    /// earlier records none.
    pub fn is_redacted_under(self, fingerprint: u64) -> bool {
        self.iter_payloads().any(|(tag, payload)| {
            tag == RULES_FINGERPRINT_TAG && payload == fingerprint.to_le_bytes()
        })
    }

    pub fn read_routing(self) -> (BatchSource, impl Iterator<Item = TurnRoute>) {
        let mut source = BatchSource::default();
        let mut packed_routes = &[][..];
        for entry in self.iter_payloads() {
            match entry {
                (SOURCE_TAG, [forwarded_flag, _, remaining_bytes @ ..]) => {
                    source = BatchSource {
                        is_forwarded: *forwarded_flag != 0,
                        export_gap_end: remaining_bytes
                            .first_chunk()
                            .copied()
                            .map(u64::from_le_bytes),
                    };
                }
                (ROUTES_TAG, route_bytes) => packed_routes = route_bytes,
                _ => {}
            }
        }
        (source, TurnRoute::decode_routes(packed_routes))
    }
}
