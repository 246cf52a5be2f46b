//! Buffers a request body. It allocates for the bytes received, and never for `Content-Length`.

use crate::time::{Instant, Millis, SECOND};

/// A chunk's list entry and allocator header. They count, since a chunk may be one byte.
const CHUNK_OVERHEAD_BYTES: usize = 64;
/// Above an exporter's default timeout of 10 s, and below the listener's stream idle timeout.
pub(super) const UPLOAD_TIMEOUT: Millis = 55 * SECOND;
/// An upload below this rate is slow.
pub(super) const MIN_BYTES_PER_SECOND: usize = 256 << 10;

pub struct Body {
    chunks: Vec<Vec<u8>>,
    received_bytes: usize,
    started_at: Instant,
    /// The time of the last rate sample, and the bytes received by then.
    last_sample: (Instant, usize),
    is_slow: bool,
}

impl Body {
    pub fn new(now: Instant) -> Self {
        Self {
            chunks: Vec::new(),
            received_bytes: 0,
            started_at: now,
            last_sample: (now, 0),
            is_slow: false,
        }
    }

    pub fn compute_chunk_cost(chunk_size: usize) -> usize {
        chunk_size.saturating_add(CHUNK_OVERHEAD_BYTES)
    }

    /// Counts a chunk of `chunk_size` bytes, even if it is discarded. Returns the total received.
    pub fn count_chunk(&mut self, chunk_size: usize) -> usize {
        self.received_bytes = self.received_bytes.saturating_add(chunk_size);
        self.received_bytes
    }

    pub fn push_chunk(&mut self, chunk: Vec<u8>) {
        self.chunks.push(chunk);
    }

    pub fn is_overdue(&self, now: Instant) -> bool {
        now >= self.started_at + UPLOAD_TIMEOUT
    }

    pub fn is_slow(&mut self, now: Instant) -> bool {
        let (sampled_at, sampled_bytes) = self.last_sample;
        if now >= sampled_at + SECOND {
            self.is_slow = self.received_bytes - sampled_bytes < MIN_BYTES_PER_SECOND;
            self.last_sample = (now, self.received_bytes);
        }
        self.is_slow
    }

    pub fn clear_chunks(&mut self) {
        self.chunks = Vec::new();
    }

    /// Concatenates the chunks, which briefly doubles the body's memory.
    pub fn join_chunks(&mut self) -> Vec<u8> {
        match <[_; 1]>::try_from(std::mem::take(&mut self.chunks)) {
            Ok([chunk]) => chunk,
            Err(chunks) => chunks.concat(),
        }
    }
}
