//! Splits an OTLP file into export requests. The module's decoder reads each one.

use std::borrow::Cow;

use anyhow::{Result, anyhow, ensure};
use serde::de::IgnoredAny;
use serde_json::value::RawValue;
use wholetrace::config::Size;
use wholetrace::otlp::Encoding;
use wholetrace::otlp::coding::{ContentCoding, InflateError};

const MAX_INFLATED_SIZE: Size = Size::from_mib(1024);

/// The body of one export request.
pub struct Export<'a> {
    /// The start position in the file, such as `line 3`.
    pub location: String,
    pub encoding: Encoding,
    pub body: Cow<'a, [u8]>,
}

/// Decompresses `bytes`, and converts text that has a byte order mark to UTF-8 without one.
pub fn unpack_bytes(bytes: Cow<'_, [u8]>) -> Result<Cow<'_, [u8]>> {
    let coding = match *bytes {
        [0x1f, 0x8b, ..] => ContentCoding::Gzip,
        [0x28, 0xb5, 0x2f, 0xfd, ..] => ContentCoding::Zstd,
        _ => ContentCoding::Identity,
    };
    let bytes = match coding {
        ContentCoding::Identity => bytes,
        _ => Cow::Owned(
            coding
                .inflate_body(&bytes, MAX_INFLATED_SIZE.to_usize())
                .map_err(|error| match error {
                    InflateError::TooLarge => {
                        anyhow!("the decompressed size exceeds {MAX_INFLATED_SIZE}; split the file")
                    }
                    InflateError::Corrupt(error) => {
                        anyhow!("it does not decompress as {coding:?}: {error}")
                    }
                })?,
        ),
    };
    Ok(match &*bytes {
        [0xef, 0xbb, 0xbf, text @ ..] => text.to_vec().into(),
        [0xff, 0xfe, text @ ..] => String::from_utf16le_lossy(text).into_bytes().into(),
        [0xfe, 0xff, text @ ..] => String::from_utf16be_lossy(text).into_bytes().into(),
        _ => bytes,
    })
}

/// `file` is the result of [`unpack_bytes`]. An error in the list affects only that export.
pub fn split_exports(file: &[u8]) -> Result<Vec<Result<Export<'_>>>> {
    // Protobuf has no field number 0, so this is the high byte of a length.
    if let [0..8, ..] = file {
        return Ok(split_records(file));
    }
    if detect_encoding(file) == Encoding::Protobuf {
        return Ok(vec![Ok(Export {
            location: "byte 0".into(),
            encoding: Encoding::Protobuf,
            body: file.into(),
        })]);
    }
    ensure!(!file.trim_ascii().is_empty(), "it is empty");
    if let Ok(items) = serde_json::from_slice::<Vec<&RawValue>>(file) {
        let exports = items.into_iter().enumerate().map(|(index, item)| {
            let body = item.get().as_bytes().into();
            Ok(Export {
                location: format!("index {index}"),
                encoding: Encoding::Json,
                body,
            })
        });
        return Ok(exports.collect());
    }
    let exports = split_json(file);
    let has_object = exports.iter().any(|export| export.body.starts_with(b"{"));
    ensure!(
        has_object,
        r#"expected OTLP traces in protobuf, or in JSON objects such as {{"resourceSpans": [...]}}"#
    );
    Ok(exports.into_iter().map(Ok).collect())
}

/// A protobuf request starts with the byte of a line feed, so that alone does not exclude JSON. But
/// it has its spans in fields with the key 0x12, a control character that JSON must escape.
fn detect_encoding(body: &[u8]) -> Encoding {
    if body.starts_with(b"\n") && body.contains(&0x12) {
        Encoding::Protobuf
    } else {
        Encoding::Json
    }
}

/// Each record follows its length in 4 big-endian bytes. The Collector's file exporter writes this
/// with `format: proto` or with `compression`.
fn split_records(file: &[u8]) -> Vec<Result<Export<'_>>> {
    let mut exports = Vec::new();
    let mut rest = file;
    while !rest.is_empty() {
        let location = format!("byte {}", file.len() - rest.len());
        let split = rest.split_first_chunk().and_then(|(length, tail)| {
            let length = usize::try_from(u32::from_be_bytes(*length))
                .ok()
                .filter(|length| *length > 0)?;
            tail.split_at_checked(length)
        });
        let Some((record, tail)) = split else {
            exports.push(Err(anyhow!(
                "{location}: expected a 4-byte length, and a record of that length"
            )));
            break;
        };
        exports.push(match unpack_bytes(record.into()) {
            Ok(body) => Ok(Export {
                location,
                encoding: detect_encoding(&body),
                body,
            }),
            Err(error) => Err(error.context(location)),
        });
        rest = tail;
    }
    exports
}

/// One export for each top-level value, on one line or many.
fn split_json(file: &[u8]) -> Vec<Export<'_>> {
    let mut values = serde_json::Deserializer::from_slice(file).into_iter::<IgnoredAny>();
    let mut ends = Vec::new();
    while let Some(Ok(_)) = values.next() {
        ends.push(values.byte_offset());
    }
    // After a syntax error, each line that starts with a brace is taken to start a value.
    let parsed_size = ends.last().copied().unwrap_or(0);
    ends.extend((parsed_size..file.len()).filter(|index| file[*index..].starts_with(b"\n{")));
    ends.push(file.len());

    let count_lines = |text: &[u8]| text.iter().filter(|byte| **byte == b'\n').count();
    let mut exports = Vec::new();
    let mut start = 0;
    let mut line_number = 1;
    for end in ends {
        let body = file[start..end].trim_ascii_start();
        line_number += count_lines(&file[start..end - body.len()]);
        if !body.is_empty() {
            let location = format!("line {line_number}");
            exports.push(Export {
                location,
                encoding: Encoding::Json,
                body: body.into(),
            });
        }
        line_number += count_lines(body);
        start = end;
    }
    exports
}
