//! Historical turns. Each is stored as a seed and generated on read, so that a test can have
//! 100,000.

use super::feed::FeedRow;
use crate::turn::{AGENT, COST_PER_CALL, Turn, TurnGenerator, TurnShape, TurnTotals};

/// The duration that the feed reports for a historical turn, in nanoseconds.
const TURN_DURATION_NANOS: u64 = 10_000_000_000;

#[derive(Clone, Debug)]
pub struct HistoricalTurn {
    pub session: String,
    pub id: String,
    /// Nanoseconds since the Unix epoch.
    pub ended_at: u64,
    seed: u64,
}

impl HistoricalTurn {
    pub(super) fn new(session: String, ended_at: u64) -> Self {
        let seed = fastrand::u64(..);
        Self {
            session,
            id: TurnGenerator::new(seed).generate_turn_id(),
            ended_at,
            seed,
        }
    }

    /// Deterministic: every call returns the same spans.
    pub fn generate_turn(&self) -> Turn {
        TurnGenerator::new(self.seed)
            .generate_session_turn(&self.session, &TurnShape::default())
            .with_end_time(self.ended_at)
    }

    pub(super) fn to_feed_row(&self) -> FeedRow {
        FeedRow {
            session: self.session.clone(),
            turn_id: self.id.clone(),
            agent: AGENT.into(),
            status: "completed".into(),
            totals: Some(TurnTotals {
                steps: 3,
                tokens: 900,
                cost_usd: 3.0 * COST_PER_CALL,
            }),
            started_at: self.ended_at - TURN_DURATION_NANOS,
            changed_at: self.ended_at,
        }
    }
}
