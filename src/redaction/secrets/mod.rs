//! Finds credentials in free text, in one pass that stops only at triggers.
//!
//! To keep the scan linear, a finder may read an unbounded length only if it then succeeds, since
//! the scan resumes at the end of the match. Until then it reads a bounded length, or a range that
//! contains no other trigger of its kind.

mod adjacent;
mod assignments;
pub(super) mod bytes;
mod command_options;
mod commands;
mod formats;
pub(super) mod key;
pub(super) mod names;
mod occurrence;
mod prefixes;
mod tables;
mod terminal;
mod triggers;
pub(super) mod value_class;
mod values;
mod words;

use std::ops::{ControlFlow, Range};

use bytes::{
    SAMPLE_LENGTH, is_name_byte, is_token_byte, is_word_byte, shift_range, skip_while, take_prefix,
    take_while,
};
use occurrence::NameOccurrence;
use triggers::{
    ALL_TRIGGERS, NAME_TRIGGER, SYNTAX_TRIGGER, TERMINAL_TRIGGER, TOKEN_TRIGGER, TRIGGER_PREFILTER,
};

enum Finding {
    Secret(Range<usize>),
    /// No match yet, but there may be one after JSON or terminal escapes are decoded.
    NeedsDecoding,
}

/// One pass over `text`. It passes each finding to `on_finding`, until that returns `Break`.
struct Scanner<'a> {
    text: &'a [u8],
    on_finding: &'a mut dyn FnMut(Finding) -> ControlFlow<()>,
    /// The offset at which the search for triggers resumes.
    offset: usize,
    /// The end of the last name that was classified, and of the last table that was read. Neither
    /// is read twice.
    name_end: usize,
    table_end: usize,
    /// Whether `text` starts like JSON.
    may_be_json: bool,
}

#[inline(never)]
fn scan_text(
    text: &[u8],
    start_offset: usize,
    trigger_mask: u8,
    on_finding: &mut dyn FnMut(Finding) -> ControlFlow<()>,
) -> ControlFlow<()> {
    let mut scanner = Scanner {
        text,
        on_finding,
        offset: start_offset,
        name_end: 0,
        table_end: 0,
        may_be_json: matches!(text.trim_ascii_start(), [b'{' | b'[' | b'"', ..]),
    };
    while let Some((trigger_offset, trigger_tags)) =
        TRIGGER_PREFILTER.find_candidate(text, scanner.offset, trigger_mask)
    {
        scanner.offset = trigger_offset + 1;
        scanner.process_trigger(trigger_offset, trigger_tags)?;
    }
    ControlFlow::Continue(())
}

impl Scanner<'_> {
    #[inline]
    fn process_trigger(&mut self, trigger_offset: usize, trigger_tags: u8) -> ControlFlow<()> {
        let text = self.text;
        let (preceding_text, rest) = text.split_at_checked(trigger_offset).unwrap_or_default();
        if trigger_tags & TOKEN_TRIGGER != 0 && is_word_boundary(preceding_text) {
            if let Some(range) = find_token(text, trigger_offset) {
                return self.report_secret(range);
            }
            if self.may_be_json
                && is_json_escape(skip_while(take_prefix(rest, SAMPLE_LENGTH), is_token_byte))
            {
                (self.on_finding)(Finding::NeedsDecoding)?;
            }
        }
        if trigger_tags & SYNTAX_TRIGGER != 0 {
            if let Some(range) = find_secret_by_syntax(text, trigger_offset) {
                return self.report_secret(range);
            }
            if is_json_escape(rest) || rest.get(1..).is_some_and(is_json_escape) {
                (self.on_finding)(Finding::NeedsDecoding)?;
            }
        }
        if trigger_tags & TERMINAL_TRIGGER != 0 && terminal::is_sequence_near(text, trigger_offset)
        {
            (self.on_finding)(Finding::NeedsDecoding)?;
        }
        if trigger_tags & NAME_TRIGGER != 0
            && trigger_offset >= self.name_end
            && let Some(word_length) = words::measure_credential_word(preceding_text, rest)
        {
            return self.process_name(trigger_offset..trigger_offset + word_length);
        }
        ControlFlow::Continue(())
    }

    /// Looks for the values that belong to the name around the credential word at `word_range`.
    #[inline(never)]
    fn process_name(&mut self, word_range: Range<usize>) -> ControlFlow<()> {
        let text = self.text;
        let Some(name) = NameOccurrence::classify_occurrence(text, &word_range, &mut self.name_end)
        else {
            return ControlFlow::Continue(());
        };
        if value_class::is_inside_base64(text, word_range.start, word_range.end) {
            return ControlFlow::Continue(());
        }
        if word_range.start >= self.table_end
            && let Some(table) = tables::Table::find_header(text, &name, &mut self.table_end)
        {
            self.table_end =
                table.scan_rows(&mut |range| (self.on_finding)(Finding::Secret(range)))?;
        }
        match assignments::find_value(&name).or_else(|| adjacent::find_value(&name)) {
            Some(range) => {
                self.report_secret(shift_range(range, text.len() - name.text_after.len()))
            }
            None if self.may_be_json && name.may_have_escaped_value() => {
                (self.on_finding)(Finding::NeedsDecoding)
            }
            None => ControlFlow::Continue(()),
        }
    }

    fn report_secret(&mut self, range: Range<usize>) -> ControlFlow<()> {
        self.offset = self.offset.max(range.end);
        (self.on_finding)(Finding::Secret(range))
    }
}

#[inline(never)]
fn find_token(text: &[u8], trigger_offset: usize) -> Option<Range<usize>> {
    let (preceding_text, rest) = text.split_at_checked(trigger_offset)?;
    // Within base64, a word starts only after `/`, `+` or a line break. It has no `_`, `-` or `.`.
    let is_base64_data = matches!(
        preceding_text,
        [.., b'/' | b'+' | b'\n'] | [.., b'\\', b'n']
    ) && {
        let word = take_while(take_prefix(rest, SAMPLE_LENGTH), is_name_byte);
        word.iter().all(u8::is_ascii_alphanumeric)
            && value_class::is_inside_base64(text, trigger_offset, trigger_offset + word.len())
    };
    let prefixed_range = if is_base64_data {
        None
    } else {
        prefixes::find_prefixed_token(rest)
    };
    Some(shift_range(
        prefixed_range.or_else(|| formats::find_token(rest))?,
        trigger_offset,
    ))
}

#[inline(never)]
fn find_secret_by_syntax(text: &[u8], trigger_offset: usize) -> Option<Range<usize>> {
    match text.get(trigger_offset..)? {
        rest @ [b':', b'/', b'/', ..] => Some(shift_range(
            formats::find_url_password(rest)?,
            trigger_offset,
        )),
        [b'-', b'-', b'B', ..] => {
            let start_offset = trigger_offset.checked_sub(3)?;
            Some(shift_range(
                formats::find_private_key(text.get(start_offset..)?)?,
                start_offset,
            ))
        }
        _ => commands::find_password(text, trigger_offset),
    }
}

/// Some JSON writers escape `/`, `=` or `"`, which would hide a trigger.
fn is_json_escape(text: &[u8]) -> bool {
    matches!(
        text,
        [b'\\', b'/', ..] | [b'\\', b'u', b'0', b'0', b'0'..=b'7', ..]
    )
}

#[inline]
pub(super) fn may_contain_secret(text: &[u8]) -> bool {
    TRIGGER_PREFILTER
        .find_candidate(text, 0, ALL_TRIGGERS)
        .is_some_and(|(trigger_offset, _)| has_finding(text, trigger_offset, ALL_TRIGGERS))
}

fn has_finding(text: &[u8], start_offset: usize, trigger_mask: u8) -> bool {
    scan_text(text, start_offset, trigger_mask, &mut |_| {
        ControlFlow::Break(())
    })
    .is_break()
}

/// Returns the ranges of the credentials in `text`, in no order. It stops at `max_range_count` of
/// them.
pub(super) fn find_secrets(text: &[u8], max_range_count: usize) -> Vec<Range<usize>> {
    let mut ranges = Vec::new();
    if has_finding(text, 0, TERMINAL_TRIGGER) {
        collect_secrets(
            &terminal::strip_sequences(text),
            ALL_TRIGGERS,
            max_range_count,
            &mut ranges,
        );
        terminal::translate_ranges(text, &mut ranges);
        // A sequence may be all that divides a token from the word before it.
        collect_secrets(text, TOKEN_TRIGGER, max_range_count, &mut ranges);
    } else {
        collect_secrets(text, ALL_TRIGGERS, max_range_count, &mut ranges);
    }
    ranges
}

fn collect_secrets(
    text: &[u8],
    trigger_mask: u8,
    max_range_count: usize,
    ranges: &mut Vec<Range<usize>>,
) {
    _ = scan_text(text, 0, trigger_mask, &mut |finding| {
        match finding {
            _ if ranges.len() >= max_range_count => return ControlFlow::Break(()),
            Finding::Secret(range) if !range.is_empty() => ranges.push(range),
            Finding::Secret(_) | Finding::NeedsDecoding => {}
        }
        ControlFlow::Continue(())
    });
}

fn is_word_boundary(preceding_text: &[u8]) -> bool {
    match preceding_text {
        // An escape, in JSON or in a URL.
        [.., b'\\', b'n' | b'r' | b't' | b'b' | b'f']
        | [.., b'%', _, _]
        | [.., b'\\', b'u', _, _, _, _] => true,
        // With no word before it, as in a diff or in Markdown's italics.
        [prefix @ .., b'-' | b'_'] => {
            !prefix.last().is_some_and(|byte| is_word_byte(*byte)) || prefix.ends_with(b"\\n")
        }
        [] => true,
        [.., last_byte] => {
            !is_word_byte(*last_byte) || terminal::ends_with_sequence(preceding_text)
        }
    }
}
