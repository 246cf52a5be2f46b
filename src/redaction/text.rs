//! Redacts one text: as JSON if it is JSON, and otherwise by the ranges that the finders give.

use std::ops::Range;

use memchr::memmem;

use super::marker::MARKER;
use super::memory::{MAX_TEXT_BYTES, compute_max_text_growth};
use super::secrets::bytes::is_word_byte;
use super::{json, patterns, secrets};
use crate::config::{Pattern, Personal, Settings};
use crate::otlp::splice::Splice;

/// A shorter key would match inside ordinary words.
const MIN_OWN_KEY_LENGTH: usize = 8;
/// A marker can change how the adjacent text is classified, so a changed text is scanned again, up
/// to this many scans in total.
const MAX_PASS_COUNT: usize = 5;
/// The maximum depth of JSON inside JSON strings.
const MAX_NESTING_DEPTH: usize = 8;
/// Each level is a copy, so a text over 4 MiB is allowed only as many levels as fit in this many
/// bytes.
const MAX_NESTED_BYTES: usize = 2 * MAX_TEXT_BYTES;

#[derive(Clone, Copy, Default)]
pub(super) struct RedactionRules<'a> {
    pub detects_secrets: bool,
    /// Those of wholetrace's own keys that may occur in the batch.
    own_keys: [Option<&'a [u8]>; 3],
    personal_data_kinds: &'a [Personal],
    patterns: &'a [Pattern],
}

impl<'a> RedactionRules<'a> {
    pub fn new(settings: &'a Settings, batch: &[u8]) -> Self {
        let redact_config = &settings.redact;
        let keys = settings
            .iter_keys()
            .map(|key| key.expose_secret().as_bytes())
            .filter(|key| key.len() >= MIN_OWN_KEY_LENGTH);
        // One fast search of the whole batch avoids a search of each text.
        let mut present_keys = keys.filter(|key| {
            redact_config.secrets && memmem::find(batch, find_unescapable_part(key)).is_some()
        });

        Self {
            detects_secrets: redact_config.secrets,
            own_keys: std::array::from_fn(|_| present_keys.next()),
            personal_data_kinds: &redact_config.personal,
            patterns: &redact_config.patterns,
        }
    }

    pub fn has_patterns(&self) -> bool {
        !self.personal_data_kinds.is_empty() || !self.patterns.is_empty()
    }

    pub fn without_patterns(&self) -> Self {
        Self {
            personal_data_kinds: &[],
            patterns: &[],
            ..*self
        }
    }

    /// The only scan that most text gets. It accounts for JSON escapes, and allocates nothing.
    #[inline]
    pub fn may_change_text(&self, text: &[u8]) -> bool {
        self.has_patterns()
            || matches!(self.own_keys, [Some(_), ..])
            || self.detects_secrets && secrets::may_contain_secret(text)
    }

    /// Returns the redacted text, or `None` if `text` is unchanged. It is idempotent.
    pub fn redact_text(&self, text: &[u8]) -> Option<Vec<u8>> {
        let mut redacted_text: Option<Vec<u8>> = None;
        for _ in 0..MAX_PASS_COUNT {
            let current_text = redacted_text.as_deref().unwrap_or(text);
            if current_text.len() > MAX_TEXT_BYTES.min(text.len() + compute_max_text_growth(text)) {
                break;
            }
            match self.run_redaction_pass(
                current_text,
                MAX_NESTING_DEPTH.min(MAX_NESTED_BYTES / current_text.len().max(1)),
            ) {
                Some(pass_output) => redacted_text = Some(pass_output),
                None => return redacted_text,
            }
        }
        Some(if json::is_json(text) {
            json::create_quoted_marker()
        } else {
            MARKER.into()
        })
    }

    /// `remaining_depth` is how many more levels of JSON may be decoded.
    fn run_redaction_pass(&self, text: &[u8], remaining_depth: usize) -> Option<Vec<u8>> {
        if !json::is_json(text) {
            self.redact_plain_text(text)
        } else if remaining_depth > 0 {
            let redact_nested_text = |text: &[u8]| {
                self.may_change_text(text)
                    .then(|| self.run_redaction_pass(text, remaining_depth - 1))?
            };
            json::redact_json(text, self.detects_secrets, redact_nested_text)
        } else {
            Some(json::create_quoted_marker()).filter(|marker| marker != text)
        }
    }

    fn redact_plain_text(&self, text: &[u8]) -> Option<Vec<u8>> {
        let max_range_count = compute_max_text_growth(text) / 4 + 48;
        let ranges: Vec<_> = self
            .own_keys
            .into_iter()
            .flatten()
            .flat_map(|key| memmem::find_iter(text, key).map(|offset| offset..offset + key.len()))
            .chain(secrets::find_secrets(
                if self.detects_secrets { text } else { &[] },
                max_range_count,
            ))
            .chain(
                self.personal_data_kinds
                    .iter()
                    .flat_map(|kind| patterns::find_personal_data(*kind, text)),
            )
            .chain(
                self.patterns
                    .iter()
                    .flat_map(|pattern| patterns::find_matches(&pattern.regex, text)),
            )
            .filter(|range| !range.is_empty())
            .take(max_range_count)
            .collect();
        if ranges.len() == max_range_count {
            return Some(MARKER.into());
        }
        let mut splice = Splice::new(text);
        for range in merge_ranges(ranges, text)
            .into_iter()
            .filter(|range| text.get(range.clone()) != Some(MARKER.as_bytes()))
        {
            splice
                .replace_range(range)
                .extend_from_slice(MARKER.as_bytes());
            if splice.measure_growth() > compute_max_text_growth(text) {
                return Some(MARKER.into());
            }
        }
        splice.into_output()
    }
}

/// Sorts `ranges`, and merges those that overlap each other or an existing marker in `text`.
fn merge_ranges(mut ranges: Vec<Range<usize>>, text: &[u8]) -> Vec<Range<usize>> {
    if !ranges.is_empty() {
        ranges.extend(memmem::find_iter(text, MARKER).map(|offset| offset..offset + MARKER.len()));
    }
    ranges.sort_unstable_by_key(|range| range.start);
    ranges.dedup_by(|next_range, previous_range| {
        let is_overlapping = next_range.start < previous_range.end;
        if is_overlapping {
            previous_range.end = previous_range.end.max(next_range.end);
        }
        is_overlapping
    });
    ranges
}

/// Returns the longest part of `key` that no JSON writer escapes.
fn find_unescapable_part(key: &[u8]) -> &[u8] {
    key.split(|byte| !is_word_byte(*byte))
        .max_by_key(|part| part.len())
        .unwrap_or(key)
}
