//! The format of the Runtime's feed of turns, in which a turn's row is repeated at each change.

use serde::Deserialize;

use super::client::ReadError;
use crate::store::TurnName;
use crate::time::{Timestamp, parse_rfc3339};

pub struct EndedTurn {
    pub turn_name: TurnName,
    pub ended_at: Timestamp,
}

pub struct FeedPage {
    pub row_count: usize,
    pub ended_turns: Vec<EndedTurn>,
    /// The time of its latest change, or zero.
    pub changed_at: Timestamp,
    pub cursor: String,
    pub has_more: bool,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct PageBody {
    turns: Vec<TurnRow>,
    cursor: String,
    has_more: bool,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct TurnRow {
    turn_id: String,
    session_id: String,
    status: String,
    ended_at: Option<String>,
    changed_at: String,
}

pub fn parse_page(body: &[u8]) -> Result<FeedPage, ReadError> {
    let PageBody {
        turns,
        cursor,
        has_more,
    } = serde_json::from_slice(body).map_err(|_| ReadError::InvalidResponse)?;
    let mut page = FeedPage {
        row_count: turns.len(),
        ended_turns: Vec::new(),
        changed_at: Timestamp::ZERO,
        cursor,
        has_more: has_more && !turns.is_empty(),
    };
    for row in turns {
        let changed_at = parse_rfc3339(&row.changed_at).ok_or(ReadError::InvalidResponse)?;
        page.changed_at = page.changed_at.max(changed_at);
        if !matches!(row.status.as_str(), "running" | "paused") {
            let ended_at = row
                .ended_at
                .as_deref()
                .and_then(parse_rfc3339)
                .unwrap_or(changed_at);
            page.ended_turns.push(EndedTurn {
                turn_name: TurnName {
                    session_id: row.session_id,
                    turn_id: row.turn_id,
                },
                ended_at,
            });
        }
    }
    Ok(page)
}
