//! The turns of one trace, with a count of the open ones, so that scheduling never iterates over
//! them.

use std::ops::Deref;

use super::turn::{Coverage, Turn, TurnPhase, TurnState};
use crate::ids::{Map, SpanId, TurnKey};

pub struct Turns {
    turns_by_key: Map<TurnKey, Turn>,
    open_count: u32,
}

impl Deref for Turns {
    type Target = Map<TurnKey, Turn>;

    fn deref(&self) -> &Self::Target {
        &self.turns_by_key
    }
}

impl Turns {
    pub fn new(turns_by_key: Map<TurnKey, Turn>) -> Self {
        Self {
            open_count: count_open_turns(&turns_by_key),
            turns_by_key,
        }
    }

    pub fn has_open_turn(&self) -> bool {
        self.open_count > 0
    }

    /// Adds the span `id`, which proves `phase`, to its turn. Calls `create_turn` for the turn's
    /// first span.
    #[inline]
    pub fn on_span(
        &mut self,
        key: TurnKey,
        id: SpanId,
        phase: TurnPhase,
        create_turn: impl FnOnce() -> Turn,
    ) -> &mut Turn {
        let turn = self.turns_by_key.entry(key).or_insert_with(|| {
            let turn = create_turn();
            self.open_count += u32::from(turn.is_open());
            turn
        });
        self.open_count -= u32::from(turn.is_open() && phase != TurnPhase::Open);
        turn.on_span(id, phase);
        turn
    }

    /// Applies a journal record that adds spans to a held turn. A closed turn stays closed, and a
    /// suspect one suspect.
    pub fn restore_turn(&mut self, key: TurnKey, saved_turn: Turn) {
        if let Some(turn) = self.turns_by_key.get_mut(&key) {
            self.open_count -= u32::from(turn.is_open() && !saved_turn.is_open());
            let TurnState {
                sample_span_id,
                phase,
                coverage,
                ..
            } = turn.state();
            *turn = Turn::from_state(TurnState {
                sample_span_id,
                phase: phase.max(saved_turn.state().phase),
                coverage: match coverage {
                    Coverage::Suspect => Coverage::Suspect,
                    Coverage::Verified | Coverage::Unchecked => saved_turn.state().coverage,
                },
                ..saved_turn.state()
            });
        }
    }

    pub fn reopen_turn(&mut self, key: TurnKey) {
        if let Some(turn) = self.turns_by_key.get_mut(&key) {
            self.open_count += u32::from(!turn.is_open());
            turn.mark_open();
        }
    }

    /// The caller must not open or close the turn, here or in [`Self::values_mut`].
    pub fn get_mut(&mut self, key: TurnKey) -> Option<&mut Turn> {
        self.turns_by_key.get_mut(&key)
    }

    pub fn values_mut(&mut self) -> impl Iterator<Item = &mut Turn> {
        self.turns_by_key.values_mut()
    }

    /// Removes the closed turns for which `predicate` is true, and returns their keys.
    pub fn remove_closed_turns(&mut self, predicate: impl Fn(&TurnKey) -> bool) -> Vec<TurnKey> {
        self.turns_by_key
            .extract_if(|key, turn| !turn.is_open() && predicate(key))
            .map(|(key, _)| key)
            .collect()
    }

    pub fn merge_from(&mut self, other: Self) {
        for (key, turn) in other.turns_by_key {
            self.turns_by_key
                .entry(key)
                .and_modify(|existing_turn| existing_turn.merge_from(turn))
                .or_insert(turn);
        }
        self.open_count = count_open_turns(&self.turns_by_key);
    }
}

fn count_open_turns(turns: &Map<TurnKey, Turn>) -> u32 {
    turns.values().filter(|turn| turn.is_open()).count() as u32
}
