//! The feed of turns: one row for each turn, which moves to the end at each change.

use std::collections::{BTreeMap, HashMap};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::time::{Duration, UNIX_EPOCH};

use percent_encoding::percent_decode_str;
use serde_json::{Value, json};

use crate::otlp::get_scalar;
use crate::turn::{Turn, TurnTotals, now_nanos};

const DEFAULT_LIMIT: usize = 100;
const MAX_LIMIT: usize = 500;

pub struct FeedRow {
    pub session: String,
    pub turn_id: String,
    pub agent: String,
    pub status: String,
    /// `None` until the turn ends.
    pub totals: Option<TurnTotals>,
    /// Nanoseconds since the Unix epoch.
    pub started_at: u64,
    pub changed_at: u64,
}

impl FeedRow {
    /// `status` is `running` or `paused`.
    pub fn from_open_turn(turn: &Turn, status: &str) -> Self {
        Self {
            session: turn.session.clone(),
            turn_id: turn.id.clone(),
            agent: turn.get_root_run().path,
            status: status.into(),
            totals: None,
            started_at: turn.root().start_time_unix_nano,
            changed_at: now_nanos(),
        }
    }

    /// A generated turn's spans can end in the future, but no row does.
    pub fn from_ended_turn(turn: &Turn) -> Self {
        let status = get_scalar(&turn.root().attributes, "nylorun.turn.status");
        let row = Self::from_open_turn(turn, status.as_str().unwrap_or("completed"));
        let changed_at = row.changed_at.min(turn.root().end_time_unix_nano);
        Self {
            changed_at,
            totals: Some(turn.sum_totals()),
            ..row
        }
    }

    fn to_json(&self) -> Value {
        let format_time = |nanos| {
            humantime::format_rfc3339_millis(UNIX_EPOCH + Duration::from_nanos(nanos)).to_string()
        };
        let totals = self
            .totals
            .map(|sum| json!({"steps": sum.steps, "tokens": sum.tokens, "costUsd": sum.cost_usd}));
        json!({
            "turnId": self.turn_id, "sessionId": self.session, "agent": self.agent, "status": self.status,
            "startedAt": format_time(self.started_at), "endedAt": totals.is_some().then(|| format_time(self.changed_at)),
            "changedAt": format_time(self.changed_at), "totals": totals, "a2a": null,
        })
    }
}

pub struct FeedQuery {
    cursor: Option<String>,
    pub session: Option<String>,
    limit: usize,
}

impl FeedQuery {
    /// `None` for an unknown parameter, or a `limit` that is no positive integer.
    pub fn parse_query(text: &str) -> Option<Self> {
        let mut query = Self {
            cursor: None,
            session: None,
            limit: DEFAULT_LIMIT,
        };
        for pair in text.split('&').filter(|pair| !pair.is_empty()) {
            let (name, value) = pair.split_once('=').unwrap_or((pair, ""));
            let value = percent_decode_str(&value.replace('+', " "))
                .decode_utf8_lossy()
                .into_owned();
            match (name, value.parse()) {
                ("changedAfter", _) => query.cursor = Some(value),
                ("sessionId", _) => query.session = Some(value),
                ("limit", Ok(limit @ 1..)) => query.limit = MAX_LIMIT.min(limit),
                _ => return None,
            }
        }
        Some(query)
    }
}

/// The reason for rejecting previously issued cursors.
#[derive(Clone, Copy, Debug)]
pub enum CursorFault {
    Invalid,
    /// The cursor belongs to another tenant.
    Mismatch,
}

pub struct Feed {
    pub is_enabled: bool,
    /// How many of the next requests are answered with 503.
    pub remaining_failures: usize,
    /// Keyed by the number of the commit that last changed the row.
    rows: BTreeMap<u64, FeedRow>,
    commit_by_turn_id: HashMap<String, u64>,
    /// Encoded in each cursor. Changing this field makes issued cursors invalid, and changing
    /// `tenant_id` makes them another tenant's.
    cursor_version: u64,
    tenant_id: u64,
}

impl Default for Feed {
    fn default() -> Self {
        let (rows, commit_of_turn) = Default::default();
        Self {
            is_enabled: true,
            remaining_failures: 0,
            rows,
            commit_by_turn_id: commit_of_turn,
            cursor_version: 1,
            tenant_id: fastrand::u64(..),
        }
    }
}

impl Feed {
    pub fn commit_row(&mut self, row: FeedRow) {
        let commit = self
            .rows
            .last_key_value()
            .map_or(1, |(last_commit, _)| last_commit + 1);
        if let Some(previous_commit) = self.commit_by_turn_id.insert(row.turn_id.clone(), commit) {
            self.rows.remove(&previous_commit);
        }
        self.rows.insert(commit, row);
    }

    pub fn invalidate_cursors(&mut self, fault: CursorFault) {
        match fault {
            CursorFault::Invalid => self.cursor_version += 1,
            CursorFault::Mismatch => self.tenant_id = fastrand::u64(..),
        }
    }

    /// The error is the code of a 400.
    pub fn read_page(&self, query: &FeedQuery) -> Result<Value, &'static str> {
        let FeedQuery {
            cursor,
            session,
            limit,
        } = query;
        let scope = compute_hash((self.tenant_id, session));
        let last_read_commit = cursor
            .as_ref()
            .map_or(Ok(0), |cursor| self.decode_cursor(cursor, scope))?;
        let is_in_scope = |row: &FeedRow| {
            session
                .as_ref()
                .is_none_or(|session| *session == row.session)
        };
        let mut remaining_rows = self
            .rows
            .range(last_read_commit + 1..)
            .filter(|(_, row)| is_in_scope(row));
        let page: Vec<_> = remaining_rows.by_ref().take(*limit).collect();
        let cursor = self.encode_cursor(
            page.last().map_or(last_read_commit, |(commit, _)| **commit),
            scope,
        );
        let turns: Vec<_> = page.iter().map(|(_, row)| row.to_json()).collect();
        Ok(json!({"turns": turns, "cursor": cursor, "hasMore": remaining_rows.next().is_some()}))
    }

    /// The encoding is not sortable, and contains characters that a query must escape.
    fn encode_cursor(&self, commit: u64, scope: u64) -> String {
        format!(
            "{:x}+{scope:x}/{:x}==",
            compute_hash((self.cursor_version, commit, scope)),
            commit.reverse_bits()
        )
    }

    fn decode_cursor(&self, cursor: &str, scope: u64) -> Result<u64, &'static str> {
        let numbers = cursor
            .split(['+', '/', '='])
            .filter_map(|part| u64::from_str_radix(part, 16).ok());
        let [_, cursor_scope, commit] = numbers.collect::<Vec<_>>()[..] else {
            return Err("cursor_invalid");
        };
        let commit = commit.reverse_bits();
        if cursor != self.encode_cursor(commit, cursor_scope) {
            return Err("cursor_invalid");
        }
        if cursor_scope == scope {
            Ok(commit)
        } else {
            Err("cursor_mismatch")
        }
    }
}

fn compute_hash(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}
