//! A map with a capacity in bytes, which evicts its oldest entries.

use std::collections::VecDeque;
use std::hash::Hash;

use crate::ids::{Map, create_seeded_map};

/// Entries are evicted one generation at a time, which avoids per-entry timestamps and rehashing.
const GENERATION_COUNT: usize = 4;

struct Generation<K, V> {
    entries: Map<K, V>,
    /// Heap bytes that the values own, excluding the table's allocation.
    heap_bytes: usize,
}

impl<K: Eq + Hash, V> Generation<K, V> {
    fn compute_memory_bytes(&self) -> usize {
        self.entries.allocation_size() + self.heap_bytes
    }
}

pub struct GenerationalCache<K, V> {
    /// Newest first.
    generations: VecDeque<Generation<K, V>>,
    measure_heap: fn(&V) -> usize,
    hash_seed: u64,
    pub capacity_bytes: usize,
}

impl<K: Eq + Hash, V> GenerationalCache<K, V> {
    pub fn new(capacity_bytes: usize, hash_seed: u64, measure_heap: fn(&V) -> usize) -> Self {
        Self {
            generations: VecDeque::new(),
            measure_heap,
            hash_seed,
            capacity_bytes,
        }
    }

    pub fn compute_memory_bytes(&self) -> usize {
        self.generations
            .iter()
            .map(Generation::compute_memory_bytes)
            .sum()
    }

    pub fn get(&self, key: &K) -> Option<&V> {
        self.generations
            .iter()
            .find_map(|generation| generation.entries.get(key))
    }

    pub fn remove(&mut self, key: &K) -> Option<V> {
        self.generations.iter_mut().find_map(|generation| {
            let value = generation.entries.remove(key)?;
            generation.heap_bytes -= (self.measure_heap)(&value);
            Some(value)
        })
    }

    /// Applies `mutate_value`, which must not increase the heap size, to the value of `key`. The
    /// entry stays in its generation.
    pub fn shrink_value(&mut self, key: &K, mutate_value: impl FnOnce(&mut V)) {
        if let Some((value, heap_bytes)) = self.generations.iter_mut().find_map(|generation| {
            Some((generation.entries.get_mut(key)?, &mut generation.heap_bytes))
        }) {
            *heap_bytes -= (self.measure_heap)(value);
            mutate_value(value);
            *heap_bytes += (self.measure_heap)(value);
        }
    }

    /// Shadows any older entry for `key`. Calls `on_evict` for each evicted entry.
    pub fn insert(&mut self, key: K, value: V, on_evict: impl FnMut((K, V))) {
        let generation_capacity = self.capacity_bytes / GENERATION_COUNT;
        let has_capacity = |newest_generation: &Generation<K, V>| {
            let is_at_capacity =
                newest_generation.entries.len() == newest_generation.entries.capacity();
            newest_generation.compute_memory_bytes()
                + if is_at_capacity {
                    newest_generation.entries.allocation_size()
                } else {
                    0
                }
                < generation_capacity
        };
        if !self.generations.front().is_some_and(has_capacity) {
            self.generations
                .retain(|generation| !generation.entries.is_empty());
            self.generations.push_front(Generation {
                entries: create_seeded_map(self.hash_seed),
                heap_bytes: 0,
            });
        }
        if let Some(newest_generation) = self.generations.front_mut() {
            newest_generation.heap_bytes += (self.measure_heap)(&value);
            newest_generation.heap_bytes -= newest_generation
                .entries
                .insert(key, value)
                .as_ref()
                .map_or(0, self.measure_heap);
        }
        self.evict_excess_entries(on_evict);
    }

    /// Evicts the oldest generations until the size is within `capacity_bytes`.
    pub fn evict_excess_entries(&mut self, mut on_evict: impl FnMut((K, V))) {
        while self.compute_memory_bytes() > self.capacity_bytes
            && let Some(oldest_generation) = self.generations.pop_back()
        {
            oldest_generation
                .entries
                .into_iter()
                .for_each(&mut on_evict);
        }
    }

    /// Oldest generation first.
    pub fn iter(&self) -> impl Iterator<Item = (&K, &V)> {
        self.generations
            .iter()
            .rev()
            .flat_map(|generation| &generation.entries)
    }

    pub fn keys(&self) -> impl Iterator<Item = &K> {
        self.iter().map(|(key, _)| key)
    }
}
