//! Gzip for a request's body, one chunk at a time, since the thread also serves the user's traffic.

use flate2::{Compress, FlushCompress, Status};

use crate::http::Call;

pub const CHUNK_BYTES: usize = 256 << 10;
/// A body of this size is compressed only if samples of it shrink.
const MIN_SAMPLED_BODY_BYTES: usize = 64 << 10;
const SAMPLE_COUNT: usize = 4;
const SAMPLE_BYTES: usize = 1 << 10;

/// At the fastest level. Reuse it: its state costs more to allocate than a trace does to compress.
pub struct GzipEncoder {
    compressor: Compress,
    compressed_body: Vec<u8>,
}

impl Default for GzipEncoder {
    fn default() -> Self {
        Self {
            compressor: Compress::new_gzip(flate2::Compression::fast(), 15),
            compressed_body: Vec::new(),
        }
    }
}

impl GzipEncoder {
    /// Returns whether `call` is ready to send. Until it is, pass no other call.
    pub fn compress_chunk(&mut self, call: &mut Call) -> bool {
        let input_offset = self.compressor.total_in() as usize;
        if input_offset == 0
            && call.body.len() >= MIN_SAMPLED_BODY_BYTES
            && !self.is_compressible(&call.body)
        {
            return true;
        }
        let remaining_bytes = call.body.get(input_offset..).unwrap_or_default();
        let (chunk, flush_mode) = match remaining_bytes.get(..CHUNK_BYTES) {
            Some(chunk) => (chunk, FlushCompress::None),
            None => (remaining_bytes, FlushCompress::Finish),
        };
        // At this level a byte takes nine bits at worst.
        self.compressed_body
            .reserve(chunk.len() + chunk.len() / 8 + 1024);
        match self
            .compressor
            .compress_vec(chunk, &mut self.compressed_body, flush_mode)
        {
            Ok(Status::StreamEnd) => {
                call.body = std::mem::take(&mut self.compressed_body);
                call.headers.push(("content-encoding", "gzip".into()));
            }
            Ok(_) => return false,
            Err(_) => self.compressed_body.clear(),
        }
        self.compressor.reset();
        true
    }

    /// Images and other encoded data are the slowest to compress, and do not shrink.
    fn is_compressible(&mut self, body: &[u8]) -> bool {
        let samples: Vec<_> = body
            .chunks_exact(body.len() / SAMPLE_COUNT)
            .filter_map(|section| section.get(section.len() / 2..)?.get(..SAMPLE_BYTES))
            .collect();
        let mut compressed_samples = Vec::with_capacity(SAMPLE_COUNT * SAMPLE_BYTES * 9 / 10);
        let status = self.compressor.compress_vec(
            &samples.concat(),
            &mut compressed_samples,
            FlushCompress::Finish,
        );
        self.compressor.reset();
        matches!(status, Ok(Status::StreamEnd))
    }
}
