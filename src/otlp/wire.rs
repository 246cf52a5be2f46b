//! Reading and writing protobuf fields in place.

use prost::encoding::{decode_varint, encode_varint};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Value<'a> {
    Varint(u64),
    Fixed64(u64),
    Bytes(&'a [u8]),
    Fixed32(u32),
}

impl Value<'_> {
    #[inline(always)]
    fn wire_type(self) -> u64 {
        match self {
            Self::Varint(_) => 0,
            Self::Fixed64(_) => 1,
            Self::Bytes(_) => 2,
            Self::Fixed32(_) => 5,
        }
    }
}

#[derive(Clone, Copy)]
pub struct Field<'a> {
    pub number: u32,
    pub value: Value<'a>,
    /// The encoded field, tag included, for copying it unchanged.
    pub raw_bytes: &'a [u8],
}

impl<'a> Field<'a> {
    pub fn as_bytes(&self) -> &'a [u8] {
        match self.value {
            Value::Bytes(bytes) => bytes,
            _ => &[],
        }
    }

    pub fn as_integer(&self) -> u64 {
        match self.value {
            Value::Varint(scalar) | Value::Fixed64(scalar) => scalar,
            Value::Fixed32(scalar) => scalar.into(),
            Value::Bytes(_) => 0,
        }
    }
}

/// An iterator over the fields of one message. It stops before a malformed field, which then
/// remains in `remaining_bytes`.
#[derive(Clone)]
pub struct Fields<'a> {
    pub remaining_bytes: &'a [u8],
}

pub fn iter_fields(message: &[u8]) -> Fields<'_> {
    Fields {
        remaining_bytes: message,
    }
}

/// Yields the payloads of the repeated field `field_number`.
pub fn iter_payloads(message: &[u8], field_number: u32) -> impl Iterator<Item = &[u8]> {
    iter_fields(message)
        .filter(move |field| field.number == field_number)
        .map(|field| field.as_bytes())
}

/// Returns the payload of the singular field `field_number`, or an empty slice if it is unset. The
/// last occurrence counts.
pub fn get_payload(message: &[u8], field_number: u32) -> &[u8] {
    iter_payloads(message, field_number)
        .last()
        .unwrap_or_default()
}

#[inline(always)]
fn read_varint(bytes: &[u8]) -> Option<(u64, &[u8])> {
    match bytes {
        [byte @ ..0x80, remaining_bytes @ ..] => Some((u64::from(*byte), remaining_bytes)),
        _ => read_long_varint(bytes),
    }
}

#[inline(never)]
fn read_long_varint(mut bytes: &[u8]) -> Option<(u64, &[u8])> {
    Some((decode_varint(&mut bytes).ok()?, bytes))
}

impl<'a> Iterator for Fields<'a> {
    type Item = Field<'a>;

    #[inline(always)]
    fn next(&mut self) -> Option<Field<'a>> {
        if self.remaining_bytes.is_empty() {
            return None;
        }
        let (key, remaining_bytes) = read_varint(self.remaining_bytes)?;
        let number = u32::try_from(key).ok().filter(|key| *key >= 8)? >> 3;
        let (value, remaining_bytes) = match key & 7 {
            2 => {
                let (length, remaining_bytes) = read_varint(remaining_bytes)?;
                let (bytes, remaining_bytes) =
                    remaining_bytes.split_at_checked(length.try_into().ok()?)?;
                (Value::Bytes(bytes), remaining_bytes)
            }
            0 => read_varint(remaining_bytes)
                .map(|(scalar, remaining_bytes)| (Value::Varint(scalar), remaining_bytes))?,
            1 => remaining_bytes
                .split_first_chunk()
                .map(|(scalar, remaining_bytes)| {
                    (Value::Fixed64(u64::from_le_bytes(*scalar)), remaining_bytes)
                })?,
            5 => remaining_bytes
                .split_first_chunk()
                .map(|(scalar, remaining_bytes)| {
                    (Value::Fixed32(u32::from_le_bytes(*scalar)), remaining_bytes)
                })?,
            _ => return None,
        };
        let raw_bytes = self
            .remaining_bytes
            .get(..self.remaining_bytes.len() - remaining_bytes.len())?;
        self.remaining_bytes = remaining_bytes;
        Some(Field {
            number,
            value,
            raw_bytes,
        })
    }
}

#[inline(always)]
fn put_varint(output: &mut Vec<u8>, mut scalar: u64) {
    while scalar >= 0x80 {
        output.push(scalar as u8 | 0x80);
        scalar >>= 7;
    }
    output.push(scalar as u8);
}

#[inline(always)]
pub fn put_field(output: &mut Vec<u8>, field_number: u32, value: Value<'_>) {
    put_varint(output, u64::from(field_number) << 3 | value.wire_type());
    match value {
        Value::Varint(scalar) => put_varint(output, scalar),
        Value::Fixed64(scalar) => output.extend_from_slice(&scalar.to_le_bytes()),
        Value::Fixed32(scalar) => output.extend_from_slice(&scalar.to_le_bytes()),
        Value::Bytes(bytes) => {
            put_varint(output, bytes.len() as u64);
            append_bytes(output, bytes);
        }
    }
}

/// `extend_from_slice`, optimized for short slices. V8 calls out of Wasm for each copy of
/// non-constant size.
#[inline]
pub fn append_bytes(output: &mut Vec<u8>, bytes: &[u8]) {
    /// Copies between `N` and `2 * N` bytes as two chunks that overlap.
    #[inline(always)]
    fn copy_overlapping_chunks<const N: usize>(output: &mut Vec<u8>, bytes: &[u8]) {
        if let (Some(first_chunk), Some(last_chunk)) =
            (bytes.first_chunk::<N>(), bytes.last_chunk::<N>())
        {
            let end_offset = output.len() + bytes.len();
            output.extend_from_slice(first_chunk);
            output.truncate(end_offset - N);
            output.extend_from_slice(last_chunk);
        }
    }
    match bytes.len() {
        4..8 => copy_overlapping_chunks::<4>(output, bytes),
        8..16 => copy_overlapping_chunks::<8>(output, bytes),
        16..32 => copy_overlapping_chunks::<16>(output, bytes),
        32..64 => copy_overlapping_chunks::<32>(output, bytes),
        _ => output.extend_from_slice(bytes),
    }
}

#[inline]
pub fn put_bytes(output: &mut Vec<u8>, field_number: u32, bytes: &[u8]) {
    put_field(output, field_number, Value::Bytes(bytes));
}

/// A length-delimited field whose length is not known yet.
#[must_use]
pub struct OpenField(usize);

#[inline(always)]
pub fn open_field(output: &mut Vec<u8>, field_number: u32) -> OpenField {
    put_varint(output, u64::from(field_number) << 3 | 2);
    output.push(0);
    OpenField(output.len())
}

#[inline(always)]
pub fn close_field(output: &mut Vec<u8>, OpenField(payload_start): OpenField) {
    let length = output.len() - payload_start;
    match output.get_mut(payload_start - 1) {
        Some(length_prefix) if length < 0x80 => *length_prefix = length as u8,
        _ => widen_length_prefix(output, payload_start, length),
    }
}

/// Shifts the payload at `payload_start` to insert a length prefix of several bytes.
#[inline(never)]
fn widen_length_prefix(output: &mut Vec<u8>, payload_start: usize, length: usize) {
    let extra_bytes = prost::length_delimiter_len(length) - 1;
    output.extend_from_slice(&[0; 8]);
    output.copy_within(
        payload_start..payload_start + length,
        payload_start + extra_bytes,
    );
    output.truncate(payload_start + extra_bytes + length);
    if let Some(mut length_prefix) = output.get_mut(payload_start - 1..payload_start + extra_bytes)
    {
        encode_varint(length as u64, &mut length_prefix);
    }
}

#[inline]
pub fn put_nested_field<T>(
    output: &mut Vec<u8>,
    field_number: u32,
    write_payload: impl FnOnce(&mut Vec<u8>) -> T,
) -> T {
    let field = open_field(output, field_number);
    let result = write_payload(output);
    close_field(output, field);
    result
}

/// Returns a message whose only field is `field_number`, with `payload`.
pub fn encode_field(field_number: u32, payload: &[u8]) -> Vec<u8> {
    let mut message = Vec::new();
    put_bytes(&mut message, field_number, payload);
    message
}
