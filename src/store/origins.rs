//! Resources and scopes, each stored once however many spans have it.

use std::cell::Cell;
use std::hash::BuildHasher;
use std::rc::{Rc, Weak};

use foldhash::fast::FixedState;
use hashbrown::HashTable;

use crate::budget::ORIGIN_COST;
use crate::redaction::RulesFingerprint;

/// A resource or a scope. It stops being charged when the last span that has it is dropped.
pub struct Origin {
    pub bytes: Box<[u8]>,
    /// The rules that it and all its spans were redacted under. Kept here, it costs a span no
    /// memory.
    pub rules_fingerprint: RulesFingerprint,
    /// Sorts the spans of a request into their groups.
    pub serial_number: u32,
    total_memory_bytes: Rc<Cell<usize>>,
}

impl Drop for Origin {
    fn drop(&mut self) {
        self.total_memory_bytes
            .update(|total_bytes| total_bytes - self.bytes.len() - ORIGIN_COST);
    }
}

pub struct Origins {
    origins_by_hash: HashTable<(u64, Weak<Origin>)>,
    hasher: FixedState,
    memory_bytes: Rc<Cell<usize>>,
    serial_number: u32,
}

impl Origins {
    pub fn new(seed: u64) -> Self {
        Self {
            origins_by_hash: HashTable::new(),
            hasher: FixedState::with_seed(seed),
            memory_bytes: Rc::default(),
            serial_number: 0,
        }
    }

    pub fn intern_origin(
        &mut self,
        bytes: &[u8],
        rules_fingerprint: RulesFingerprint,
    ) -> Rc<Origin> {
        let hash = self.hasher.hash_one(bytes);
        let mut candidate_origins = self
            .origins_by_hash
            .iter_hash(hash)
            .filter_map(|(_, origin)| origin.upgrade());
        if let Some(origin) = candidate_origins
            .find(|origin| origin.rules_fingerprint == rules_fingerprint && *origin.bytes == *bytes)
        {
            return origin;
        }
        if self.origins_by_hash.len() == self.origins_by_hash.capacity() {
            self.origins_by_hash
                .retain(|(_, origin)| origin.strong_count() > 0);
            // Doubles the capacity, so that the cost of `retain` is amortized.
            self.origins_by_hash
                .reserve(self.origins_by_hash.len(), |(hash, _)| *hash);
        }
        self.memory_bytes
            .update(|total_bytes| total_bytes + bytes.len() + ORIGIN_COST);
        self.serial_number = self.serial_number.wrapping_add(1);
        let origin = Rc::new(Origin {
            bytes: bytes.into(),
            rules_fingerprint,
            serial_number: self.serial_number,
            total_memory_bytes: self.memory_bytes.clone(),
        });
        self.origins_by_hash
            .entry(
                hash,
                |(_, existing_origin)| existing_origin.strong_count() == 0,
                |(hash, _)| *hash,
            )
            .insert((hash, Rc::downgrade(&origin)));
        origin
    }

    pub fn memory_bytes(&self) -> usize {
        self.memory_bytes.get()
    }
}
