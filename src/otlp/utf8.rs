//! Repairs invalid UTF-8, with bounded growth.

const REPLACEMENT_CHARACTER: &str = "\u{fffd}";
/// U+FFFD has three bytes, so without this limit a request of only invalid bytes would triple in
/// size.
const MAX_REPLACEMENT_COUNT: usize = 32_768;

/// Returns an upper bound on what repair adds to `input_bytes` bytes of a request, longer length
/// prefixes included.
pub(super) fn compute_max_growth(input_bytes: usize) -> usize {
    4 * input_bytes.min(MAX_REPLACEMENT_COUNT) + 16
}

/// Replaces the first `MAX_REPLACEMENT_COUNT` invalid sequences of a request by U+FFFD, and later
/// ones by `?`.
#[derive(Default)]
pub(super) struct Utf8Repairer {
    replacement_count: usize,
}

impl Utf8Repairer {
    pub fn copy_text(&mut self, text: &[u8], mut write_chunk: impl FnMut(&str)) {
        for chunk in text.utf8_chunks() {
            write_chunk(chunk.valid());
            if !chunk.invalid().is_empty() {
                write_chunk(if self.replacement_count < MAX_REPLACEMENT_COUNT {
                    REPLACEMENT_CHARACTER
                } else {
                    "?"
                });
                self.replacement_count += 1;
            }
        }
    }
}
