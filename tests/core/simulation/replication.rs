//! Which machines hold a copy of each span, and whether that copy would survive a crash.

use std::collections::{BTreeMap, BTreeSet};

use super::history::SpanId;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Durability {
    /// The journal has the span, or the guarantees require that it does.
    Durable,
    /// It was accepted with no journal or a failing one, and has not been written since.
    Volatile,
}

#[derive(Clone, Default)]
struct MachineCopies {
    accepted_spans: BTreeMap<SpanId, Durability>,
    journaled_span_ids: BTreeSet<SpanId>,
}

pub struct SpanCopies {
    machines: Vec<MachineCopies>,
}

impl SpanCopies {
    pub fn new(machine_count: usize) -> Self {
        Self {
            machines: vec![MachineCopies::default(); machine_count],
        }
    }

    /// The machine has answered 200 to an export, a forward or a migration with these spans.
    pub fn record_acceptance(
        &mut self,
        machine_index: usize,
        span_ids: &[SpanId],
        durability: Durability,
    ) {
        let MachineCopies {
            accepted_spans: accepted,
            journaled_span_ids: journaled,
        } = &mut self.machines[machine_index];
        for span_id in span_ids {
            accepted.insert(
                *span_id,
                if journaled.contains(span_id) {
                    Durability::Durable
                } else {
                    durability
                },
            );
        }
    }

    pub fn record_journal_write(&mut self, machine_index: usize, span_ids: &[SpanId]) {
        let MachineCopies {
            accepted_spans: accepted,
            journaled_span_ids: journaled,
        } = &mut self.machines[machine_index];
        for span_id in span_ids {
            journaled.insert(*span_id);
            accepted
                .entry(*span_id)
                .and_modify(|durability| *durability = Durability::Durable);
        }
    }

    /// Returns those of `span_ids` of which no machine has a copy now.
    pub fn remove_copies(&mut self, machine_index: usize, span_ids: &[SpanId]) -> Vec<SpanId> {
        for span_id in span_ids {
            self.machines[machine_index].accepted_spans.remove(span_id);
            self.machines[machine_index]
                .journaled_span_ids
                .remove(span_id);
        }
        span_ids
            .iter()
            .copied()
            .filter(|span_id| self.count_copies(*span_id) == 0)
            .collect()
    }

    pub fn count_copies(&self, span_id: SpanId) -> usize {
        self.machines
            .iter()
            .filter(|machine| machine.accepted_spans.contains_key(&span_id))
            .count()
    }

    pub fn list_journaled_spans(&self) -> BTreeSet<SpanId> {
        self.machines
            .iter()
            .flat_map(|machine| &machine.journaled_span_ids)
            .copied()
            .collect()
    }

    pub fn iter_copies(&self, machine_index: usize) -> impl Iterator<Item = (SpanId, Durability)> {
        self.machines[machine_index]
            .accepted_spans
            .iter()
            .map(|(span_id, durability)| (*span_id, *durability))
    }
}
