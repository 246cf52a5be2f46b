//! The requests to the receive port whose path wholetrace does not serve.

const MAX_PATH_LENGTH: usize = 80;

#[derive(Clone, PartialEq, prost::Message)]
pub struct WrongPaths {
    #[prost(uint64, tag = "1")]
    pub request_count: u64,
    /// Truncated by [`truncate_path`].
    #[prost(string, tag = "2")]
    pub last_path: String,
    #[prost(uint64, tag = "3")]
    pub last_request_at: u64,
}

/// Returns the first two segments of `path`, escaped. The rest of a path intended for the Runtime
/// may contain a secret.
pub fn truncate_path(path: &[u8]) -> String {
    let path = path.split(|byte| *byte == b'?').next().unwrap_or_default();
    let third_slash = path
        .iter()
        .enumerate()
        .filter(|(_, byte)| **byte == b'/')
        .nth(2);
    let end_index = third_slash
        .map_or(path.len(), |(index, _)| index + 1)
        .min(MAX_PATH_LENGTH);
    format!(
        "{}{}",
        path.get(..end_index).unwrap_or(path).escape_ascii(),
        if end_index < path.len() { "..." } else { "" }
    )
}
