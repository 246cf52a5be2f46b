//! Writes a protobuf export request, one span at a time.

use super::schema::number::{RESOURCE_SPANS, SCOPE_SPANS, SPANS};
use super::wire::{self, OpenField};

/// The spans of a protobuf export request.
pub fn iter_spans(request: &[u8]) -> impl Iterator<Item = &[u8]> {
    wire::iter_payloads(request, RESOURCE_SPANS)
        .flat_map(|resource| wire::iter_payloads(resource, SCOPE_SPANS))
        .flat_map(|scope| wire::iter_payloads(scope, SPANS))
}

/// Consecutive spans share a resource and a scope if they pass the same slices, compared by
/// address.
pub struct RequestWriter<'a> {
    output: Vec<u8>,
    /// The open resource and then the open scope, each with its own fields.
    open_groups: Vec<(&'a [u8], OpenField)>,
}

impl<'a> RequestWriter<'a> {
    /// Appends to `output`. The concatenation of two protobuf requests is a valid request.
    pub fn new(output: Vec<u8>) -> Self {
        Self {
            output,
            open_groups: Vec::new(),
        }
    }

    pub fn copy_span(&mut self, resource: &'a [u8], scope: &'a [u8], span: &[u8]) {
        self.enter_groups(resource, scope);
        wire::put_bytes(&mut self.output, SPANS, span);
    }

    pub fn write_span(
        &mut self,
        resource: &'a [u8],
        scope: &'a [u8],
        write_payload: impl FnOnce(&mut Vec<u8>),
    ) {
        self.enter_groups(resource, scope);
        wire::put_nested_field(&mut self.output, SPANS, write_payload);
    }

    pub fn into_bytes(mut self) -> Vec<u8> {
        self.close_groups(0);
        self.output
    }

    fn enter_groups(&mut self, resource: &'a [u8], scope: &'a [u8]) {
        for (depth, field_number, own_fields) in
            [(0, RESOURCE_SPANS, resource), (1, SCOPE_SPANS, scope)]
        {
            if self
                .open_groups
                .get(depth)
                .is_none_or(|(open_fields, _)| !std::ptr::eq(*open_fields, own_fields))
            {
                self.close_groups(depth);
                self.open_groups
                    .push((own_fields, wire::open_field(&mut self.output, field_number)));
                self.output.extend_from_slice(own_fields);
            }
        }
    }

    /// Closes the groups at `depth` and deeper, innermost first.
    fn close_groups(&mut self, depth: usize) {
        for (_, field) in self.open_groups.drain(depth..).rev() {
            wire::close_field(&mut self.output, field);
        }
    }
}
