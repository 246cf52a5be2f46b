//! `GET /wholetrace/find`. A session's traces may be in any shard, so the search is sent to each
//! shard's owner.

use percent_encoding::{NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};

use crate::admin::search::SearchMatches;
use crate::admin::status::{SearchResult, render};
use crate::cluster::{self, FIND_PATH};
use crate::config::Settings;
use crate::http::{Call, Reply, Response};
use crate::ids::{Shard, ShardSet};
use crate::sharing::message::Search;

const MAX_ID_BYTES: usize = 1024;

pub enum SearchError {
    MissingId,
    IdTooLong,
}

impl SearchError {
    pub fn describe_error(self) -> String {
        match self {
            Self::MissingId => "q must be a trace id, a turn id or a session id, as in \
                                /wholetrace/find?q=ID"
                .into(),
            Self::IdTooLong => format!("q is too long: an id has at most {MAX_ID_BYTES} bytes"),
        }
    }
}

pub fn parse_search(query_string: &str) -> Result<Search, SearchError> {
    let get_parameter = |name| {
        query_string
            .split('&')
            .find_map(|pair| pair.strip_prefix(name))
    };
    let text = get_parameter("q=").unwrap_or_default().replace('+', " ");
    // The status and the log show ids in quotes.
    let text = percent_decode_str(&text)
        .decode_utf8_lossy()
        .trim()
        .trim_matches('"')
        .to_owned();
    let shard = get_parameter("shard=").and_then(|shard| shard.parse().ok());
    match text.len() {
        0 => Err(SearchError::MissingId),
        1..=MAX_ID_BYTES => Ok(Search {
            search_text: text,
            shard,
        }),
        _ => Err(SearchError::IdTooLong),
    }
}

/// A search across all shards, with the merged responses so far.
pub struct DistributedSearch {
    search_result: SearchResult,
    pending_response_count: usize,
}

impl DistributedSearch {
    pub fn start_search(search: Search, settings: &Settings) -> (Self, Vec<Call>) {
        let encoded_search_text =
            utf8_percent_encode(&search.search_text, NON_ALPHANUMERIC).to_string();
        let create_call = |shard: Shard| {
            cluster::create_call(
                settings,
                shard,
                "GET",
                format!("{FIND_PATH}?q={encoded_search_text}&shard={}", shard.0),
            )
        };
        let calls: Vec<_> = ShardSet::ALL.iter().map(create_call).collect();
        (
            Self {
                search_result: SearchResult {
                    query: search.search_text,
                    matches: SearchMatches::default(),
                    error: None,
                },
                pending_response_count: calls.len(),
            },
            calls,
        )
    }

    /// Merges one response. Returns the reply after the last one.
    pub fn on_response(&mut self, response: &Response, accepts_html: bool) -> Option<Reply> {
        match serde_json::from_slice(&response.body)
            .ok()
            .filter(|_| response.is_success())
        {
            Some(matches) => self.search_result.matches.merge_matches(matches),
            None => self.search_result.error = Some(cluster::describe_failure(response)),
        }
        self.pending_response_count = self.pending_response_count.saturating_sub(1);
        (self.pending_response_count == 0)
            .then(|| render::render_search(&self.search_result, accepts_html))
    }
}
