//! Reads a span's key, header and attributes from its protobuf bytes.

use std::ops::Range;

use super::attribute::{self, AnyValue, Attribute};
use super::schema::{self, number::*};
use super::validate::{ValidationError, Validator, check_fields_consumed};
use super::wire::{self, Value};
use crate::ids::{Id, SpanId, TraceId, TurnKey};

pub const TURN_ID: &str = "nylorun.turn.id";
pub const SESSION_ID: &str = "gen_ai.conversation.id";
pub const OPERATION_NAME_ATTRIBUTE: &str = "gen_ai.operation.name";
pub const TURN_STATUS: &str = "nylorun.turn.status";
/// The ids of the agents from the turn's own to a subagent, joined by `/`.
pub const AGENT_PATH: &str = "nylorun.agent.path";
const SUBAGENT_STATUS: &str = "nylorun.subagent.status";
/// The instrumentation scope that marks an edge span, from this proxy or another.
pub const EDGE_SCOPE: &str = "wholetrace";

pub const KIND_SERVER: u64 = 2;
pub const KIND_CLIENT: u64 = 3;
pub const KIND_CONSUMER: u64 = 5;
pub const STATUS_ERROR: u64 = 2;
pub const FLAG_HAS_IS_REMOTE: u32 = 0x100;
pub const FLAG_IS_REMOTE: u32 = 0x200;

/// The function of a span in a turn.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Plain,
    /// Another producer's span with `gen_ai.*` attributes.
    GenAi,
    Edge,
    /// The `invoke_agent` span of the turn itself, which the Runtime exports when the turn ends.
    TurnRoot,
    /// The `invoke_agent` span of a subagent's run within the turn.
    Subagent,
    Chat,
    Tool,
    /// Any other span of a turn.
    Marker,
}

impl Role {
    pub fn is_in_turn(self) -> bool {
        !matches!(self, Self::Plain | Self::GenAi | Self::Edge)
    }

    /// Whether the span belongs to a turn and is not its root.
    pub fn is_turn_step(self) -> bool {
        self.is_in_turn() && self != Self::TurnRoot
    }

    /// Classifies an `invoke_agent` span of a turn as [`Self::TurnRoot`] or [`Self::Subagent`].
    pub(super) fn classify_agent_span(span: &[u8]) -> Self {
        let has_attribute = |key| find_span_attribute(span, key).is_some();
        let is_subagent = !has_attribute(TURN_STATUS)
            && (has_attribute(SUBAGENT_STATUS) || has_attribute(AGENT_PATH));
        if is_subagent {
            Self::Subagent
        } else {
            Self::TurnRoot
        }
    }
}

/// A zero-length span that records that a turn paused for user input, or received it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum InteractionMarker {
    Paused,
    Answered,
}

impl InteractionMarker {
    pub fn from_span_name(name: &[u8]) -> Option<Self> {
        match name {
            b"turn.paused" => Some(Self::Paused),
            // Before protocol 20, the Runtime used the two `command.*` names.
            b"interaction.answered" | b"command.approve" | b"command.respond" => {
                Some(Self::Answered)
            }
            _ => None,
        }
    }
}

/// The fields by which the assembler indexes a span.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SpanKey {
    pub trace: TraceId,
    pub id: SpanId,
    pub role: Role,
    pub turn: Option<TurnKey>,
}

/// The unvalidated fields from which a [`SpanKey`] is derived.
#[derive(Default)]
struct RawKeyFields<'a> {
    trace_id: &'a [u8],
    span_id: &'a [u8],
    parent_span_id: &'a [u8],
    name: &'a [u8],
    turn_id: &'a [u8],
    operation: Option<&'a [u8]>,
    has_gen_ai_attribute: bool,
}

impl SpanKey {
    /// Returns the key of `span`, and whether its parent id is all zeros. If there is a
    /// `validator`, it checks each field.
    #[inline(always)]
    pub fn parse(
        span: &[u8],
        has_edge_scope: bool,
        mut validator: Option<&mut Validator>,
    ) -> Result<(Self, bool), ValidationError> {
        let mut raw_fields = RawKeyFields::default();
        let mut fields = wire::iter_fields(span);
        for field in &mut fields {
            if let Some(validator) = &mut validator {
                validator.validate_field(&schema::SPAN, &field, 0)?;
            }
            match field.number {
                ATTRIBUTES => {
                    let Attribute { key, value } = Attribute::parse(field.as_bytes());
                    if key == TURN_ID.as_bytes() {
                        raw_fields.turn_id = value.as_text().unwrap_or_default();
                    } else if key == OPERATION_NAME_ATTRIBUTE.as_bytes() {
                        raw_fields.operation = value.as_text();
                    }
                    raw_fields.has_gen_ai_attribute |= key.starts_with(b"gen_ai.");
                }
                TRACE_ID => raw_fields.trace_id = field.as_bytes(),
                SPAN_ID => raw_fields.span_id = field.as_bytes(),
                PARENT_SPAN_ID => raw_fields.parent_span_id = field.as_bytes(),
                NAME => raw_fields.name = field.as_bytes(),
                _ => {}
            }
        }
        check_fields_consumed(&fields)?;
        let trace_id =
            Id::from_bytes(raw_fields.trace_id).ok_or(ValidationError::InvalidId("traceId", 16))?;
        let id =
            Id::from_bytes(raw_fields.span_id).ok_or(ValidationError::InvalidId("spanId", 8))?;
        let has_zero_parent = !raw_fields.parent_span_id.is_empty()
            && raw_fields.parent_span_id.iter().all(|byte| *byte == 0);
        let role = match raw_fields
            .operation
            .or_else(|| raw_fields.name.split(|byte| *byte == b' ').next())
        {
            _ if has_edge_scope => Role::Edge,
            _ if raw_fields.turn_id.is_empty() && raw_fields.has_gen_ai_attribute => Role::GenAi,
            _ if raw_fields.turn_id.is_empty() => Role::Plain,
            Some(b"invoke_agent") => Role::classify_agent_span(span),
            Some(b"chat") => Role::Chat,
            Some(b"execute_tool") => Role::Tool,
            _ => Role::Marker,
        };

        Ok((
            Self {
                trace: trace_id,
                id,
                role,
                turn: role
                    .is_in_turn()
                    .then(|| TurnKey::from_id(raw_fields.turn_id)),
            },
            has_zero_parent,
        ))
    }
}

/// A span's own fields, without its attributes, events and links.
#[derive(Clone, Copy, Default)]
pub struct SpanHeader<'a> {
    pub trace_id: Option<TraceId>,
    pub parent_id: Option<SpanId>,
    pub name: &'a [u8],
    pub kind: u64,
    pub start_nanos: u64,
    pub end_nanos: u64,
    pub status: &'a [u8],
    pub flags: u32,
}

impl<'a> SpanHeader<'a> {
    pub fn parse(span: &'a [u8]) -> Self {
        let mut header = Self::default();
        for field in wire::iter_fields(span) {
            match field.number {
                ATTRIBUTES => {}
                TRACE_ID => header.trace_id = Id::from_bytes(field.as_bytes()),
                PARENT_SPAN_ID => header.parent_id = Id::from_bytes(field.as_bytes()),
                NAME => header.name = field.as_bytes(),
                KIND => header.kind = field.as_integer(),
                START => header.start_nanos = field.as_integer(),
                END => header.end_nanos = field.as_integer(),
                STATUS => header.status = field.as_bytes(),
                FLAGS => header.flags = field.as_integer() as u32,
                _ => {}
            }
        }
        header
    }

    /// Whether the span is the first of its trace in its process, in which case its parent may
    /// never be exported.
    pub fn is_local_root(&self) -> bool {
        self.parent_id.is_none()
            || self.flags & FLAG_IS_REMOTE != 0
            || matches!(self.kind, KIND_SERVER | KIND_CONSUMER)
    }

    pub fn has_failed(&self) -> bool {
        wire::iter_fields(self.status)
            .any(|field| field.number == STATUS_CODE && field.as_integer() == STATUS_ERROR)
    }
}

pub fn find_span_attribute<'a>(span: &'a [u8], key: &str) -> Option<AnyValue<'a>> {
    attribute::find_attribute(span, ATTRIBUTES, key)
}

pub fn find_text_attribute<'a>(span: &'a [u8], key: &str) -> Option<&'a [u8]> {
    find_span_attribute(span, key)?.as_text()
}

/// Whether `scope`, a `ScopeSpans` message without its spans, is that of edge spans.
pub fn is_edge_scope(scope: &[u8]) -> bool {
    wire::get_payload(wire::get_payload(scope, SCOPE), SCOPE_NAME) == EDGE_SCOPE.as_bytes()
}

/// Returns a new span with the fields that every span has. `time_range` is in nanoseconds.
pub fn encode_header(
    trace_id: TraceId,
    span_id: SpanId,
    name: &[u8],
    kind: u64,
    time_range: Range<u64>,
) -> Vec<u8> {
    let mut span = Vec::with_capacity(512);
    wire::put_bytes(&mut span, TRACE_ID, &trace_id.0);
    wire::put_bytes(&mut span, SPAN_ID, &span_id.0);
    wire::put_bytes(&mut span, NAME, name);
    wire::put_field(&mut span, KIND, Value::Varint(kind));
    wire::put_field(&mut span, START, Value::Fixed64(time_range.start));
    wire::put_field(&mut span, END, Value::Fixed64(time_range.end));
    span
}

pub fn put_link(span: &mut Vec<u8>, trace_id: TraceId, span_id: SpanId) {
    wire::put_nested_field(span, LINKS, |link| {
        wire::put_bytes(link, TRACE_ID, &trace_id.0);
        wire::put_bytes(link, SPAN_ID, &span_id.0);
    });
}
