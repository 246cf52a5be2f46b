//! A copy-on-write byte buffer with replaced ranges. It allocates nothing until the first
//! replacement.

use std::ops::Range;

use super::wire::{self, Field, Value};

/// The copy of a source up to this size is allocated once.
const MAX_INITIAL_CAPACITY: usize = 16 << 10;

pub struct Splice<'a> {
    source: &'a [u8],
    copied_end: usize,
    output: Option<Vec<u8>>,
}

impl<'a> Splice<'a> {
    pub fn new(source: &'a [u8]) -> Self {
        Self {
            source,
            copied_end: 0,
            output: None,
        }
    }

    /// Omits `range`, and returns the buffer to append its replacement to. Ranges must be passed in
    /// ascending order.
    pub fn replace_range(&mut self, range: Range<usize>) -> &mut Vec<u8> {
        // The capacity is capped, because each message around a nested value would otherwise
        // allocate the full size.
        let output = self.output.get_or_insert_with(|| {
            Vec::with_capacity(self.source.len().min(MAX_INITIAL_CAPACITY) + 16)
        });
        output.extend_from_slice(
            self.source
                .get(self.copied_end..range.start)
                .unwrap_or_default(),
        );
        self.copied_end = range.end;
        output
    }

    /// Returns how many bytes the replacements so far have added.
    pub fn measure_growth(&self) -> usize {
        self.output
            .as_ref()
            .map_or(0, |output| output.len().saturating_sub(self.copied_end))
    }

    /// `None` if nothing was replaced.
    pub fn into_output(self) -> Option<Vec<u8>> {
        let mut output = self.output?;
        let remaining_bytes = self.source.get(self.copied_end..).unwrap_or_default();
        output.reserve_exact(remaining_bytes.len());
        output.extend_from_slice(remaining_bytes);
        Some(output)
    }
}

/// Calls `transform_field` for each length-delimited field, and replaces the payloads that it
/// returns. `None` if it returns none.
#[inline(always)]
pub fn map_fields(
    message: &[u8],
    mut transform_field: impl FnMut(&Field<'_>) -> Option<Vec<u8>>,
) -> Option<Vec<u8>> {
    let mut splice = Splice::new(message);
    let mut field_start = 0;
    for field in wire::iter_fields(message) {
        let field_end = field_start + field.raw_bytes.len();
        if matches!(field.value, Value::Bytes(_))
            && let Some(payload) = transform_field(&field)
        {
            wire::put_bytes(
                splice.replace_range(field_start..field_end),
                field.number,
                &payload,
            );
        }
        field_start = field_end;
    }
    splice.into_output()
}
