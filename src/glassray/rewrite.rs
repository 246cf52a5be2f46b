//! Writes each span of a push, changed where a rule applies and otherwise byte for byte.

use super::attributes::{self, AttributeAppender};
use super::document::Document;
use super::tags;
use super::tree::{SpanNode, SpanTree};
use crate::ids::SpanId;
use crate::otlp::attribute::Attribute;
use crate::otlp::request::RequestWriter;
use crate::otlp::schema::number::{
    ATTRIBUTES, PARENT_SPAN_ID, STATUS, STATUS_CODE, STATUS_MESSAGE, TRACE_ID,
};
use crate::otlp::span::{STATUS_ERROR, put_link};
use crate::otlp::wire::{self, Value};

pub(super) struct Rewriter<'a> {
    document: &'a Document<'a>,
    tree: &'a SpanTree<'a>,
    /// `None` if the ingest may have stored a root whose id is unknown to this process.
    root_id: Option<SpanId>,
    /// The attributes of the span being written.
    attributes_buffer: Vec<Attribute<'a>>,
}

impl<'a> Rewriter<'a> {
    pub fn new(
        document: &'a Document<'a>,
        tree: &'a SpanTree<'a>,
        root_id: Option<SpanId>,
    ) -> Self {
        Self {
            document,
            tree,
            root_id,
            attributes_buffer: Vec::with_capacity(32),
        }
    }

    /// Writes `node`. The root always gets the trace's tags, and any other span gets them if
    /// `adds_tags`.
    pub fn write_span(
        &mut self,
        node: &SpanNode<'a>,
        adds_tags: bool,
        writer: &mut RequestWriter<'a>,
    ) {
        let SpanNode { member, header } = node;
        let parent_id = self.select_parent(node);
        let is_unchanged = parent_id.is_some()
            && parent_id == header.parent_id
            && header.trace_id == Some(self.document.id);
        if is_unchanged && !adds_tags && !attributes::needs_rewrite(node) {
            writer.copy_span(member.resource, member.scope, member.bytes);
        } else {
            writer.write_span(member.resource, member.scope, |output| {
                self.rewrite_span(node, parent_id, adds_tags, output)
            });
        }
    }

    fn select_parent(&self, node: &SpanNode<'a>) -> Option<SpanId> {
        let SpanNode { member, header } = node;
        let is_in_another_request = |parent_id: SpanId| {
            // The parent of a turn's step has been sent, or the Runtime will export it.
            let other_spans = self.document.other_spans.as_ref();
            other_spans.is_some_and(|other_spans| {
                parent_id != member.id
                    && (member.role.is_turn_step() || (other_spans.contains_span)(parent_id))
            })
        };
        if self.root_id == Some(member.id) {
            None
        } else if self.tree.get_parent(node).is_some()
            || header.parent_id.is_some_and(is_in_another_request)
        {
            header.parent_id
        } else {
            self.root_id.or(header.parent_id)
        }
    }

    /// Copies the byte ranges between the replaced fields to `output`, and then appends the new
    /// fields.
    fn rewrite_span(
        &mut self,
        node: &SpanNode<'a>,
        parent_id: Option<SpanId>,
        adds_tags: bool,
        output: &mut Vec<u8>,
    ) {
        let SpanNode { member, header } = node;
        let has_new_trace_id = header.trace_id != Some(self.document.id);
        let is_reparented = parent_id != header.parent_id;
        let is_root = parent_id.is_none();
        if has_new_trace_id {
            wire::put_bytes(output, TRACE_ID, &self.document.id.0);
        }
        self.attributes_buffer.clear();
        let mut fields = wire::iter_fields(member.bytes);
        let mut pending_bytes = member.bytes;
        let mut status_field = &[][..];
        while let Some(field) = fields.next() {
            let is_replaced = match field.number {
                TRACE_ID => has_new_trace_id,
                PARENT_SPAN_ID => is_reparented,
                STATUS if is_root => {
                    status_field = field.raw_bytes;
                    true
                }
                ATTRIBUTES => {
                    let attribute = Attribute::parse(field.as_bytes());
                    self.attributes_buffer.push(attribute);
                    attributes::is_replaced(member.role, attribute)
                }
                _ => false,
            };
            if is_replaced {
                output.extend_from_slice(
                    pending_bytes
                        .get(
                            ..pending_bytes.len()
                                - fields.remaining_bytes.len()
                                - field.raw_bytes.len(),
                        )
                        .unwrap_or_default(),
                );
                pending_bytes = fields.remaining_bytes;
            }
        }
        output.extend_from_slice(pending_bytes);

        let mut appender = AttributeAppender::new(&mut self.attributes_buffer, output);
        appender.add_turn_attributes(node);
        if is_root || adds_tags {
            tags::add_trace_tags(self.document, node, self.tree, &mut appender);
        }
        let error_message = is_root
            .then(|| tags::add_root_attributes(self.document, node, self.tree, &mut appender))
            .flatten();
        match error_message.filter(|_| !header.has_failed()) {
            Some(message) => wire::put_nested_field(output, STATUS, |output| {
                wire::put_bytes(output, STATUS_MESSAGE, message);
                wire::put_field(output, STATUS_CODE, Value::Varint(STATUS_ERROR));
            }),
            None => output.extend_from_slice(status_field),
        }

        if is_reparented && let Some(parent_id) = parent_id {
            wire::put_bytes(output, PARENT_SPAN_ID, &parent_id.0);
        }
        let old_parent = header
            .trace_id
            .zip(header.parent_id)
            .filter(|_| is_reparented);
        if let Some((trace_id, parent_id)) = old_parent {
            put_link(output, trace_id, parent_id);
        }
        if let Some(original_trace_id) = self.document.original_trace_id.filter(|_| is_root)
            && old_parent.is_none_or(|(trace_id, _)| trace_id != original_trace_id)
        {
            put_link(
                output,
                original_trace_id,
                header.parent_id.unwrap_or(member.id),
            );
        }
    }
}
