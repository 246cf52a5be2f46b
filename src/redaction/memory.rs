//! Bounds on redaction's memory. It is reserved before allocation, and only when a value may need a
//! change.

/// Glassray cannot store a longer text, so one that may contain a match is replaced entirely.
pub(super) const MAX_TEXT_BYTES: usize = 16 << 20;
/// The maximum number of bytes that markers may add to one text.
const MAX_TEXT_GROWTH: usize = 1 << 20;

/// Returns how many bytes markers may add in total to `input_size` bytes of spans.
pub(super) fn compute_max_growth(input_size: usize) -> usize {
    input_size / 16 + (64 << 10)
}

/// Returns how many bytes markers may add to `text`. A text that would grow more is replaced
/// entirely.
pub(super) fn compute_max_text_growth(text: &[u8]) -> usize {
    text.len().min(MAX_TEXT_GROWTH) + 64
}

/// Returns the maximum size of the redacted copy. Longer length prefixes can add as many bytes as
/// the markers.
pub(super) fn compute_max_redacted_size(input_size: usize) -> usize {
    input_size.saturating_add(2 * compute_max_growth(input_size))
}

/// Returns the memory to rebuild one span, resource or scope of `part_size` bytes, in an input of
/// `input_size` bytes, while a text of `text_size` bytes is scanned.
fn estimate_working_memory(input_size: usize, part_size: usize, text_size: usize) -> usize {
    // Each nesting level of JSON in the text is a copy, and a long text is allowed fewer levels.
    let text_memory = text_size.min(MAX_TEXT_BYTES) * 4 + text_size.min(2 << 20) * 16;
    // A message, its enclosing message, and the enclosing message's previous buffer while that
    // doubles.
    let part_memory = part_size
        .saturating_add(2 * compute_max_growth(input_size))
        .saturating_mul(4);
    part_memory
        .saturating_add(text_memory)
        .saturating_add(2 << 20)
}

/// Returns the peak memory of redacting `input_size` bytes of spans, their copy included.
pub fn estimate_max_memory(input_size: usize) -> usize {
    compute_max_redacted_size(input_size)
        .saturating_add(estimate_working_memory(input_size, input_size, input_size))
}

/// The memory that one redaction pass has reserved so far.
pub(super) struct MemoryPermit<'a> {
    try_reserve: &'a mut dyn FnMut(usize) -> bool,
    input_size: usize,
    /// The size of the span, resource or scope that is being redacted.
    pub part_size: usize,
    reserved_bytes: usize,
    pub is_refused: bool,
}

impl<'a> MemoryPermit<'a> {
    pub fn new(input_size: usize, try_reserve: &'a mut dyn FnMut(usize) -> bool) -> Self {
        Self {
            try_reserve,
            input_size,
            part_size: 0,
            reserved_bytes: 0,
            is_refused: false,
        }
    }

    /// Reserves the memory to scan a text of `text_size` bytes and rebuild the current part. False
    /// once a reservation is refused.
    pub fn reserve_for_text(&mut self, text_size: usize) -> bool {
        let required_bytes = compute_max_redacted_size(self.input_size).saturating_add(
            estimate_working_memory(self.input_size, self.part_size, text_size),
        );
        if required_bytes > self.reserved_bytes && !self.is_refused {
            self.reserved_bytes = required_bytes;
            self.is_refused = !(self.try_reserve)(required_bytes);
        }
        !self.is_refused
    }
}
