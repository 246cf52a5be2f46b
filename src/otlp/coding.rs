//! HTTP content codings: decompresses request bodies within a size limit.

use std::io::{self, Read};

use flate2::bufread::{MultiGzDecoder, ZlibDecoder};
use ruzstd::decoding::StreamingDecoder;
use ruzstd::decoding::errors::FrameDecoderError;

/// The decoder's window and tables, and a gzip header's name, comment and extra field.
const DEFLATE_STATE_BYTES: usize = 512 << 10;
/// The decoder's tables, and one block's literals and sequences.
const ZSTD_STATE_BYTES: usize = 6 << 20;
/// The largest window that zstd declares at levels up to 19, whatever the size of the input.
const DEFAULT_ZSTD_WINDOW_BYTES: usize = 8 << 20;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum ContentCoding {
    #[default]
    Identity,
    Gzip,
    Zlib,
    Zstd,
}

#[derive(Debug)]
pub enum InflateError {
    TooLarge,
    Corrupt(io::Error),
}

impl ContentCoding {
    pub fn from_name(name: &str) -> Option<Self> {
        match name.trim().to_ascii_lowercase().as_str() {
            "" | "identity" | "none" => Some(Self::Identity),
            "gzip" | "x-gzip" => Some(Self::Gzip),
            "deflate" | "zlib" => Some(Self::Zlib),
            "zstd" => Some(Self::Zstd),
            _ => None,
        }
    }

    /// Returns the peak memory of [`Self::inflate_body`] with `max_output_bytes`. It includes the
    /// output, and excludes the body.
    pub fn estimate_inflate_memory(self, max_output_bytes: usize) -> usize {
        // While a buffer grows to `size`, the previous buffer of half that size is still allocated.
        let compute_growth_peak = |size: usize| size.saturating_add(size / 2);
        let window_bytes = compute_max_zstd_window(max_output_bytes)
            .checked_next_power_of_two()
            .unwrap_or(usize::MAX);
        match self {
            Self::Identity => 0,
            Self::Gzip | Self::Zlib => {
                compute_growth_peak(max_output_bytes).saturating_add(DEFLATE_STATE_BYTES)
            }
            Self::Zstd => compute_growth_peak(max_output_bytes)
                .saturating_add(compute_growth_peak(window_bytes))
                .saturating_add(ZSTD_STATE_BYTES),
        }
    }

    /// Decompresses `body`. It fails as soon as the output exceeds `max_output_bytes`.
    pub fn inflate_body(
        self,
        body: &[u8],
        max_output_bytes: usize,
    ) -> Result<Vec<u8>, InflateError> {
        if self == Self::Identity || body.is_empty() {
            return Ok(body.into());
        }
        let mut output = Vec::with_capacity(compute_capacity(
            body.len().saturating_mul(8),
            max_output_bytes,
        ));
        let mut remaining_input = body;
        match self {
            Self::Gzip => read_with_limit(
                MultiGzDecoder::new(remaining_input),
                &mut output,
                max_output_bytes,
            )?,
            Self::Zlib => read_with_limit(
                ZlibDecoder::new(remaining_input),
                &mut output,
                max_output_bytes,
            )?,
            _ => {
                while !remaining_input.is_empty() {
                    let frame_decoder = StreamingDecoder::new_with_max_window_size(
                        &mut remaining_input,
                        compute_max_zstd_window(max_output_bytes) as u64,
                    )
                    .map_err(|error| match error {
                        FrameDecoderError::WindowSizeTooBig { .. } => InflateError::TooLarge,
                        error => InflateError::Corrupt(io::Error::other(error)),
                    });
                    read_with_limit(frame_decoder?, &mut output, max_output_bytes)?;
                }
            }
        }
        Ok(output)
    }
}

/// The decoder fills a frame's window before it produces output, so the window needs its own limit.
fn compute_max_zstd_window(max_output_bytes: usize) -> usize {
    max_output_bytes.max(DEFAULT_ZSTD_WINDOW_BYTES)
}

/// The result is never between `max_output_bytes / 2` and `max_output_bytes`, so the last
/// reallocation copies at most half of `max_output_bytes`.
fn compute_capacity(requested_bytes: usize, max_output_bytes: usize) -> usize {
    if requested_bytes > max_output_bytes / 2 {
        max_output_bytes
    } else {
        requested_bytes
    }
}

fn read_with_limit(
    mut reader: impl Read,
    output: &mut Vec<u8>,
    max_output_bytes: usize,
) -> Result<(), InflateError> {
    loop {
        let spare_capacity = output.capacity().min(max_output_bytes) - output.len();
        reader
            .by_ref()
            .take(spare_capacity as u64)
            .read_to_end(output)
            .map_err(InflateError::Corrupt)?;
        // One more byte is read separately, so that the buffer grows only if there is more output.
        let mut next_byte = [0];
        match reader.read(&mut next_byte).map_err(InflateError::Corrupt)? {
            0 => return Ok(()),
            _ if output.len() == max_output_bytes => return Err(InflateError::TooLarge),
            _ => output.reserve_exact(
                compute_capacity(output.len().saturating_mul(2), max_output_bytes) - output.len(),
            ),
        }
        output.extend_from_slice(&next_byte);
    }
}
