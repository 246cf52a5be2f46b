//! The OTLP trace messages as one table, which drives the validator and both JSON directions.

/// The maximum nesting depth of an attribute's value.
pub const MAX_DEPTH: usize = 64;

/// Field numbers that code refers to.
pub mod number {
    pub const RESOURCE_SPANS: u32 = 1;
    pub const RESOURCE: u32 = 1;
    pub const SCOPE_SPANS: u32 = 2;
    pub const RESOURCE_ATTRIBUTES: u32 = 1;
    pub const SCOPE: u32 = 1;
    pub const SPANS: u32 = 2;
    pub const SCOPE_NAME: u32 = 1;

    pub const TRACE_ID: u32 = 1;
    pub const SPAN_ID: u32 = 2;
    pub const TRACE_STATE: u32 = 3;
    pub const PARENT_SPAN_ID: u32 = 4;
    pub const NAME: u32 = 5;
    pub const KIND: u32 = 6;
    pub const START: u32 = 7;
    pub const END: u32 = 8;
    pub const ATTRIBUTES: u32 = 9;
    pub const LINKS: u32 = 13;
    pub const STATUS: u32 = 15;
    pub const FLAGS: u32 = 16;
    pub const STATUS_MESSAGE: u32 = 2;
    pub const STATUS_CODE: u32 = 3;
    pub const EVENT_NAME: u32 = 2;

    pub const KEY: u32 = 1;
    pub const VALUE: u32 = 2;
    pub const STRING: u32 = 1;
    pub const BOOL: u32 = 2;
    pub const INT: u32 = 3;
    pub const DOUBLE: u32 = 4;
    pub const ARRAY: u32 = 5;
    pub const KVLIST: u32 = 6;
    pub const BYTES: u32 = 7;
    pub const VALUES: u32 = 1;
}
use number::*;

#[derive(Clone, Copy)]
pub enum FieldKind {
    Text,
    Bytes,
    /// With its size in bytes.
    Id(usize),
    Bool,
    Int64,
    Double,
    Uint32,
    Fixed32,
    Fixed64,
    /// The prefix of the names, and the names in the order of their numbers.
    Enum(&'static str, &'static [&'static str]),
    Message(&'static MessageSpec),
}

pub struct FieldSpec {
    pub number: u32,
    pub name: &'static str,
    pub kind: FieldKind,
    pub repeated: bool,
}

pub struct MessageSpec {
    pub fields: &'static [FieldSpec],
    /// Maps a field's JSON name, its `snake_case` form or its name before OTLP 1.0 to its number.
    /// Zero for an unknown name.
    pub get_field_number: fn(&[u8]) -> u32,
}

impl MessageSpec {
    #[inline]
    pub fn get_field(&self, field_number: u32) -> Option<&'static FieldSpec> {
        // Numbers have no gaps, so the offset from the first is the index.
        self.fields
            .get(field_number.checked_sub(self.fields.first()?.number)? as usize)
    }

    pub fn is_same(&self, other_spec: &MessageSpec) -> bool {
        std::ptr::eq(self, other_spec)
    }
}

macro_rules! messages {
    ($($message:ident { $($number:expr, $name:literal $(| $alias:literal)*, $kind:expr $(, $repeated:ident)?;)* })*) => {
        $(pub static $message: MessageSpec = MessageSpec {
            fields: &[$(FieldSpec {
                number: $number,
                name: $name,
                kind: $kind,
                repeated: false $(|| $repeated)?,
            }),*],
            get_field_number: |name| {
                $(if name == $name.as_bytes() { return $number; })*
                $($(if name == $alias.as_bytes() { return $number; })*)*
                0
            },
        };)*
    };
}
const REPEATED: bool = true;

messages! {
    REQUEST {
        RESOURCE_SPANS, "resourceSpans" | "resource_spans", FieldKind::Message(&RESOURCE_GROUP), REPEATED;
    }
    RESOURCE_GROUP {
        RESOURCE, "resource", FieldKind::Message(&RESOURCE_BODY);
        SCOPE_SPANS, "scopeSpans" | "scope_spans" | "instrumentationLibrarySpans" | "instrumentation_library_spans",
            FieldKind::Message(&SCOPE_GROUP), REPEATED;
        3, "schemaUrl" | "schema_url", FieldKind::Text;
    }
    RESOURCE_BODY {
        RESOURCE_ATTRIBUTES, "attributes", FieldKind::Message(&KEY_VALUE), REPEATED;
        2, "droppedAttributesCount" | "dropped_attributes_count", FieldKind::Uint32;
        3, "entityRefs" | "entity_refs", FieldKind::Message(&ENTITY_REF), REPEATED;
    }
    ENTITY_REF {
        1, "schemaUrl" | "schema_url", FieldKind::Text;
        2, "type", FieldKind::Text;
        3, "idKeys" | "id_keys", FieldKind::Text, REPEATED;
        4, "descriptionKeys" | "description_keys", FieldKind::Text, REPEATED;
    }
    SCOPE_GROUP {
        SCOPE, "scope" | "instrumentationLibrary" | "instrumentation_library", FieldKind::Message(&SCOPE_BODY);
        SPANS, "spans", FieldKind::Message(&SPAN), REPEATED;
        3, "schemaUrl" | "schema_url", FieldKind::Text;
    }
    SCOPE_BODY {
        SCOPE_NAME, "name", FieldKind::Text;
        2, "version", FieldKind::Text;
        3, "attributes", FieldKind::Message(&KEY_VALUE), REPEATED;
        4, "droppedAttributesCount" | "dropped_attributes_count", FieldKind::Uint32;
    }
    SPAN {
        TRACE_ID, "traceId" | "trace_id", FieldKind::Id(16);
        SPAN_ID, "spanId" | "span_id", FieldKind::Id(8);
        TRACE_STATE, "traceState" | "trace_state", FieldKind::Text;
        PARENT_SPAN_ID, "parentSpanId" | "parent_span_id", FieldKind::Id(8);
        NAME, "name", FieldKind::Text;
        KIND, "kind", FieldKind::Enum("SPAN_KIND_", &["UNSPECIFIED", "INTERNAL", "SERVER", "CLIENT", "PRODUCER", "CONSUMER"]);
        START, "startTimeUnixNano" | "start_time_unix_nano", FieldKind::Fixed64;
        END, "endTimeUnixNano" | "end_time_unix_nano", FieldKind::Fixed64;
        ATTRIBUTES, "attributes", FieldKind::Message(&KEY_VALUE), REPEATED;
        10, "droppedAttributesCount" | "dropped_attributes_count", FieldKind::Uint32;
        11, "events", FieldKind::Message(&EVENT), REPEATED;
        12, "droppedEventsCount" | "dropped_events_count", FieldKind::Uint32;
        LINKS, "links", FieldKind::Message(&LINK), REPEATED;
        14, "droppedLinksCount" | "dropped_links_count", FieldKind::Uint32;
        STATUS, "status", FieldKind::Message(&STATUS_BODY);
        FLAGS, "flags", FieldKind::Fixed32;
        17, "type", FieldKind::Text;
    }
    EVENT {
        1, "timeUnixNano" | "time_unix_nano", FieldKind::Fixed64;
        EVENT_NAME, "name", FieldKind::Text;
        3, "attributes", FieldKind::Message(&KEY_VALUE), REPEATED;
        4, "droppedAttributesCount" | "dropped_attributes_count", FieldKind::Uint32;
    }
    LINK {
        TRACE_ID, "traceId" | "trace_id", FieldKind::Id(16);
        SPAN_ID, "spanId" | "span_id", FieldKind::Id(8);
        TRACE_STATE, "traceState" | "trace_state", FieldKind::Text;
        4, "attributes", FieldKind::Message(&KEY_VALUE), REPEATED;
        5, "droppedAttributesCount" | "dropped_attributes_count", FieldKind::Uint32;
        6, "flags", FieldKind::Fixed32;
    }
    STATUS_BODY {
        STATUS_MESSAGE, "message", FieldKind::Text;
        STATUS_CODE, "code", FieldKind::Enum("STATUS_CODE_", &["UNSET", "OK", "ERROR"]);
    }
    KEY_VALUE {
        KEY, "key", FieldKind::Text;
        VALUE, "value", FieldKind::Message(&ANY_VALUE);
    }
    ANY_VALUE {
        STRING, "stringValue" | "string_value", FieldKind::Text;
        BOOL, "boolValue" | "bool_value", FieldKind::Bool;
        INT, "intValue" | "int_value", FieldKind::Int64;
        DOUBLE, "doubleValue" | "double_value", FieldKind::Double;
        ARRAY, "arrayValue" | "array_value", FieldKind::Message(&ARRAY_VALUE);
        KVLIST, "kvlistValue" | "kvlist_value", FieldKind::Message(&KVLIST_VALUE);
        BYTES, "bytesValue" | "bytes_value", FieldKind::Bytes;
    }
    ARRAY_VALUE {
        VALUES, "values", FieldKind::Message(&ANY_VALUE), REPEATED;
    }
    KVLIST_VALUE {
        VALUES, "values", FieldKind::Message(&KEY_VALUE), REPEATED;
    }
}

/// Whether `message_spec` is unusable without the field `field_number`. Any other unusable field is
/// omitted.
pub fn is_essential_field(message_spec: &MessageSpec, field_number: u32) -> bool {
    match field_number {
        TRACE_ID | SPAN_ID | PARENT_SPAN_ID | START | END if message_spec.is_same(&SPAN) => true,
        TRACE_ID | SPAN_ID if message_spec.is_same(&LINK) => true,
        RESOURCE_SPANS if message_spec.is_same(&REQUEST) => true,
        SCOPE_SPANS if message_spec.is_same(&RESOURCE_GROUP) => true,
        SPANS if message_spec.is_same(&SCOPE_GROUP) => true,
        _ => {
            message_spec.is_same(&KEY_VALUE)
                || message_spec.is_same(&ANY_VALUE)
                || is_collection(message_spec)
        }
    }
}

#[inline]
pub fn is_collection(message_spec: &MessageSpec) -> bool {
    message_spec.is_same(&ARRAY_VALUE) || message_spec.is_same(&KVLIST_VALUE)
}

/// Returns the depth inside `message_spec`, or `None` if it exceeds `MAX_DEPTH`. Only lists and
/// maps add to the depth.
#[inline]
pub fn increment_depth(message_spec: &MessageSpec, depth: usize) -> Option<usize> {
    let depth = depth + usize::from(is_collection(message_spec));
    (depth <= MAX_DEPTH).then_some(depth)
}
