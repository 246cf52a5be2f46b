//! Digests of the trace ids whose tombstones were evicted. No later push may use those ids.

use crate::cache::GenerationalCache;

/// A caller may reuse its own id. An id that the filter or the Runtime generated is rarely reused,
/// so it is evicted first.
pub struct EvictedIdSet {
    caller_ids: GenerationalCache<u64, ()>,
    generated_ids: GenerationalCache<u64, ()>,
    pub capacity_bytes: usize,
}

impl EvictedIdSet {
    pub fn new(seed: u64) -> Self {
        Self {
            caller_ids: GenerationalCache::new(0, seed, |()| 0),
            generated_ids: GenerationalCache::new(0, seed, |()| 0),
            capacity_bytes: 0,
        }
    }

    pub fn compute_memory_bytes(&self) -> usize {
        self.caller_ids.compute_memory_bytes() + self.generated_ids.compute_memory_bytes()
    }

    pub fn contains(&self, digest: u64) -> bool {
        self.caller_ids
            .get(&digest)
            .or_else(|| self.generated_ids.get(&digest))
            .is_some()
    }

    pub fn is_generated_id(&self, digest: u64) -> bool {
        self.generated_ids.get(&digest).is_some()
    }

    pub fn insert(&mut self, digest: u64, is_generated: bool) {
        self.caller_ids.capacity_bytes = self.capacity_bytes;
        if !is_generated && self.caller_ids.get(&digest).is_none() {
            self.caller_ids.insert(digest, (), drop);
        }
        self.generated_ids.capacity_bytes = self
            .capacity_bytes
            .saturating_sub(self.caller_ids.compute_memory_bytes());
        if is_generated && !self.contains(digest) {
            self.generated_ids.insert(digest, (), drop);
        }
        self.generated_ids.evict_excess_entries(drop);
    }

    /// Oldest first.
    pub fn iter(&self, is_generated: bool) -> impl Iterator<Item = u64> {
        if is_generated {
            &self.generated_ids
        } else {
            &self.caller_ids
        }
        .keys()
        .copied()
    }

    pub fn remove(&mut self, digests: &[u64]) {
        for digest in digests {
            self.caller_ids.remove(digest);
            self.generated_ids.remove(digest);
        }
    }
}
