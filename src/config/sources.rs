//! The variable or file that sets each key, so that a message can name it.

use std::collections::BTreeMap;

use super::sections::Config;

/// Holds [`Sources`] as a JSON object. The launcher sets it.
pub const SOURCES_VARIABLE: &str = "WHOLETRACE_SOURCES";

/// The source of each key, such as `ingest.url`, or of each section, such as `assemble`.
#[derive(Clone, Debug, Default)]
pub struct Sources(pub BTreeMap<String, String>);

impl Sources {
    pub(super) fn from_config(config: &Config, json: Option<&str>) -> Self {
        let variables = config
            .iter_key_variables()
            .map(|(key, variable)| (key.to_owned(), variable.to_owned()));
        let launcher_sources: BTreeMap<_, _> = json
            .and_then(|json| serde_json::from_str(json).ok())
            .unwrap_or_default();
        // A later entry replaces an earlier one.
        Self(variables.chain(launcher_sources).collect())
    }

    /// Returns the source of `key`, or else of its nearest enclosing section.
    pub fn get_source(&self, key: &str) -> Option<&str> {
        let mut paths = std::iter::successors(Some(key), |path| Some(path.rsplit_once('.')?.0));
        paths.find_map(|path| self.0.get(path)).map(String::as_str)
    }

    /// Returns `text` with each key's source after the key, as in "check ingest.url
    /// (GLASSRAY_URL)".
    pub fn annotate_keys(&self, text: &str) -> String {
        let annotate_word = |word: &str| {
            let key = word.trim_matches(|character: char| character.is_ascii_punctuation());
            match self.get_source(key).filter(|_| key.contains('.')) {
                Some(source) => word.replacen(key, &format!("{key} ({source})"), 1),
                None => word.into(),
            }
        };
        text.split(' ')
            .map(annotate_word)
            .collect::<Vec<_>>()
            .join(" ")
    }
}
