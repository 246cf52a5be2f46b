//! A fake of the Runtime's `/health` endpoint and its feed of turns.

use std::time::{Duration, UNIX_EPOCH};

use serde_json::json;
use wholetrace::http::{Call, Response};

use crate::fixture::{build_status_response, get_header};

#[derive(Default)]
pub struct Feed {
    /// The id and end time of each turn.
    pub ended_turns: Vec<(String, u64)>,
    pub is_absent: bool,
    /// A cursor with a different tenant id is rejected.
    pub tenant_id: usize,
    pub read_count: usize,
}

impl Feed {
    /// Returns `None` if `call` is a read of a turn.
    pub fn handle_call(&mut self, call: &Call) -> Option<Response> {
        let build_json_response = |code, body: serde_json::Value| {
            Some(Response {
                body: body.to_string().into(),
                ..build_status_response(code)
            })
        };
        let path = get_header(call, ":path");
        if path == "/health" {
            let features = if self.is_absent {
                vec![]
            } else {
                vec!["turns"]
            };
            return build_json_response(
                200,
                json!({ "protocol": { "min": 16, "max": 18, "features": features } }),
            );
        }
        let Some(query) = path.strip_prefix("/v1/turns?limit=500") else {
            self.read_count += 1;
            return None;
        };
        let cursor = query
            .strip_prefix("&changedAfter=")
            .map(|cursor| cursor.split_once("%3D").unwrap());
        let start = match cursor.map(|(tenant, start)| (tenant.parse(), start.parse().unwrap())) {
            Some((tenant, _)) if tenant != Ok(self.tenant_id) => {
                return build_json_response(400, json!({ "error": "cursor_mismatch" }));
            }
            cursor => cursor.map_or(0, |(_, start)| start),
        };
        let rows = self
            .ended_turns
            .iter()
            .skip(start)
            .take(500)
            .map(|(turn, ended_at)| {
                let ended_at =
                    humantime::format_rfc3339_millis(UNIX_EPOCH + Duration::from_millis(*ended_at))
                        .to_string();
                json!({
                    "turnId": turn,
                    "sessionId": "session/1",
                    "status": "completed",
                    "endedAt": ended_at,
                    "changedAt": ended_at,
                })
            });
        let end = self.ended_turns.len().min(start + 500);
        let cursor = format!("{}={end}", self.tenant_id);
        build_json_response(
            200,
            json!({
                "turns": rows.collect::<Vec<_>>(),
                "cursor": cursor,
                "hasMore": end < self.ended_turns.len(),
            }),
        )
    }
}
