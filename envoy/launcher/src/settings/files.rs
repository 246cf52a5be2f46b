//! The config file and the key files, which are reloaded when they change.

use std::collections::BTreeMap;
use std::fmt;
use std::fs::File;
use std::io::{ErrorKind, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use wholetrace::http::Secret;

use super::role::Role;
use super::{environment, overlay};

const MAX_FILE_BYTES: u64 = 1 << 20;

pub const EMPTY_FILE_ERROR: &str = "expected settings, got a file that is empty or has only \
                                    comments; write {} to remove the earlier settings";

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum WatchedFile {
    /// A key file, which overrides the variable of this name.
    Key(&'static str),
    Config,
}

impl WatchedFile {
    /// Returns the path of each file whose variable is set. An edge uses neither key file.
    pub fn read_paths(role: Role) -> Result<BTreeMap<Self, PathBuf>> {
        let keys = ["GLASSRAY_API_KEY", "RUNTIME_API_KEY"]
            .into_iter()
            .filter(|_| role != Role::Edge);
        let mut paths = BTreeMap::new();
        for file in keys.map(Self::Key).chain([Self::Config]) {
            paths.extend(environment::read_path(&file.to_string())?.map(|path| (file, path)));
        }
        Ok(paths)
    }

    /// An error omits `path`, which may be a key that was put in the wrong variable.
    pub fn read_contents(path: &Path) -> Result<String, String> {
        let mut text = String::new();
        match File::open(path)
            .and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_string(&mut text))
        {
            Ok(size) if size as u64 > MAX_FILE_BYTES => Err("the file is larger than 1 MiB".into()),
            Ok(_) => Ok(text),
            Err(error) if error.kind() == ErrorKind::InvalidData => {
                Err("expected a file in UTF-8".into())
            }
            Err(error) => Err(format!("cannot read the file: {error}")),
        }
    }
}

/// Writes the name of the variable that holds the file's path.
impl fmt::Display for WatchedFile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Key(name) => write!(f, "{name}_FILE"),
            Self::Config => f.write_str("WHOLETRACE_CONFIG_FILE"),
        }
    }
}

/// The parsed contents of the watched files.
#[derive(Clone, Default)]
pub struct ParsedFiles {
    pub keys: BTreeMap<&'static str, Secret>,
    /// `None` until the config file has contained more than comments.
    pub overlay: Option<Value>,
}

impl ParsedFiles {
    /// Replaces the contents of `file` with `contents`, a result of [`WatchedFile::read`].
    pub fn with_contents(
        mut self,
        file: WatchedFile,
        contents: &Result<String, String>,
    ) -> Result<Self> {
        let text = contents
            .as_ref()
            .map_err(|error| anyhow::anyhow!("{file}: {error}"))?;
        match file {
            WatchedFile::Key(name) => drop(
                self.keys
                    .insert(name, environment::parse_key(text).context(file)?),
            ),
            WatchedFile::Config => match overlay::parse_overlay(text).context(file)? {
                Some(overlay) => self.overlay = Some(overlay),
                None => ensure!(!self.has_settings(), "{file}: {EMPTY_FILE_ERROR}"),
            },
        }
        Ok(self)
    }

    /// Whether the config file sets any key.
    pub fn has_settings(&self) -> bool {
        self.overlay
            .as_ref()
            .and_then(Value::as_object)
            .is_some_and(|sections| !sections.is_empty())
    }
}

/// Whether the config file of `old` has a key or a list item that the one of `new` lacks.
pub fn removes_settings(old: &ParsedFiles, new: &ParsedFiles) -> bool {
    old.overlay
        .as_ref()
        .is_some_and(|old| has_removed_entry(old, new.overlay.as_ref().unwrap_or(&Value::Null)))
}

fn has_removed_entry(old: &Value, new: &Value) -> bool {
    match old {
        Value::Object(members) => members
            .iter()
            .any(|(key, old)| new.get(key).is_none_or(|new| has_removed_entry(old, new))),
        Value::Array(items) => new
            .as_array()
            .is_none_or(|new_items| items.iter().any(|item| !new_items.contains(item))),
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use super::overlay::parse_overlay;
    use super::*;

    #[test]
    fn truncation_is_rejected_or_removal() {
        let text = "redact:\n  hide_content_for:\n    tenant:\n      - acme\n      - globex\n  \
                    patterns:\n    - ORD-[0-9]+";
        let read_files = |text| {
            Ok::<_, anyhow::Error>(ParsedFiles {
                overlay: parse_overlay(text)?,
                ..ParsedFiles::default()
            })
        };
        let complete_files = read_files(text).unwrap();
        for length in 0..text.len() {
            let truncated = &text[..length];
            assert!(
                read_files(truncated)
                    .ok()
                    .is_none_or(|files| removes_settings(&complete_files, &files)),
                "{truncated}"
            );
        }
        let extended = format!("{text}\n    - PAT-[0-9]+\n  content: hide");
        assert!(!removes_settings(
            &complete_files,
            &read_files(&extended).unwrap()
        ));
    }
}
