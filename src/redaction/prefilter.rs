//! A hashed set of three-byte sequences, each with tag bits, and a search for them that costs one
//! table read a byte.
//!
//! It is built at compile time. The multi-pattern searchers of the usual crates have no SIMD for
//! Wasm, and each VM would have to build theirs. A hash collision gives a false match, never a
//! missed one.

/// The table takes 16 KiB, so that it fits in the L1 cache.
const HASH_BIT_COUNT: u32 = 14;
/// The low byte is zero, so the product ignores the fourth byte of a little-endian word. Of many
/// random multipliers, this gave the fewest collisions with English, source code and the Runtime's
/// attributes.
const HASH_MULTIPLIER: u32 = 0xc2ac_f500;
/// How many offsets are tested with one branch.
const BLOCK_STRIDE: usize = 8;
const BLOCK_LENGTH: usize = BLOCK_STRIDE + 2;

pub(super) struct Prefilter {
    tags_by_hash: [u8; 1 << HASH_BIT_COUNT],
}

const fn hash_triple(word: u32) -> usize {
    (word.wrapping_mul(HASH_MULTIPLIER) >> (u32::BITS - HASH_BIT_COUNT)) as usize
}

#[expect(
    clippy::indexing_slicing,
    reason = "a hash is always within the table, and the rest runs at compile time"
)]
impl Prefilter {
    pub const EMPTY: Self = Self {
        tags_by_hash: [0; 1 << HASH_BIT_COUNT],
    };

    /// Adds the first three bytes of `pattern`.
    pub const fn add_pattern(&mut self, pattern: &[u8], tag: u8) {
        self.tags_by_hash
            [hash_triple(u32::from_le_bytes([pattern[0], pattern[1], pattern[2], 0]))] |= tag;
    }

    pub const fn add_patterns(&mut self, mut patterns: &[&str], tag: u8) {
        while let [pattern, rest @ ..] = patterns {
            self.add_pattern(pattern.as_bytes(), tag);
            patterns = rest;
        }
    }

    /// Adds the start of the lower-case `word` as it is, capitalised, and in upper case.
    pub const fn add_word(&mut self, word: &str, tag: u8) {
        let word = word.as_bytes();
        self.add_pattern(word, tag);
        self.add_pattern(&[word[0].to_ascii_uppercase(), word[1], word[2]], tag);
        self.add_pattern(
            &[
                word[0].to_ascii_uppercase(),
                word[1].to_ascii_uppercase(),
                word[2].to_ascii_uppercase(),
            ],
            tag,
        );
    }

    #[inline(always)]
    fn get_tags(&self, word: u32) -> u8 {
        self.tags_by_hash[hash_triple(word)]
    }

    /// Returns the union of the tags at each offset of `block`.
    #[inline(always)]
    fn get_block_tags(&self, block: &[u8; BLOCK_LENGTH]) -> u8 {
        let [.., byte_0, byte_1, byte_2, byte_3] = *block;
        let last_tags = self.get_tags(u32::from_le_bytes([byte_0, byte_1, byte_2, byte_3]) >> 8);
        block.array_windows().fold(last_tags, |tags, word| {
            tags | self.get_tags(u32::from_le_bytes(*word))
        })
    }

    /// Returns the first offset in `text`, at or after `start_offset`, that has any tag in
    /// `tag_mask`, and its tags in `tag_mask`.
    #[inline(always)]
    pub fn find_candidate(
        &self,
        text: &[u8],
        start_offset: usize,
        tag_mask: u8,
    ) -> Option<(usize, u8)> {
        let mut rest = text.get(start_offset..)?;
        while let Some(block) = rest.first_chunk()
            && self.get_block_tags(block) & tag_mask == 0
        {
            rest = rest.get(BLOCK_STRIDE..)?;
        }
        if rest.len() < BLOCK_LENGTH
            && let Some(block) = text.last_chunk()
            && self.get_block_tags(block) & tag_mask == 0
        {
            return None;
        }
        for (index, word) in rest.array_windows().enumerate() {
            let tags = self.get_tags(u32::from_le_bytes(*word)) & tag_mask;
            if tags != 0 {
                return Some((text.len() - rest.len() + index, tags));
            }
        }
        let [byte_0, byte_1, byte_2] = *rest.last_chunk()?;
        let tags = self.get_tags(u32::from_le_bytes([byte_0, byte_1, byte_2, 0])) & tag_mask;
        (tags != 0).then(|| (text.len() - 3, tags))
    }
}
