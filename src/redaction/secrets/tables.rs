//! Table columns whose header is a credential's name: in CSV, Markdown, a database client's output,
//! and SQL's `INSERT`.

use std::ops::{ControlFlow, Range};

use super::bytes::{
    contains_substring, is_blank, skip_suffix_while, skip_while, take_prefix, take_suffix,
    take_suffix_after, take_until, take_while,
};
use super::key::CredentialKey;
use super::names::classify_name;
use super::occurrence::NameOccurrence;
use super::value_class::{self, ValueClass};
use super::values::{is_placeholder, is_quote};

const MAX_HEADER_LENGTH: usize = 512;
const MAX_COLUMN_NAME_LENGTH: usize = 48;
const MAX_TUPLE_LENGTH: usize = 4096;
/// Later columns are not examined.
const MAX_COLUMN_COUNT: usize = 32;
/// The first of these that occurs in a header is its cell delimiter. Two spaces match any longer
/// run.
const CELL_DELIMITERS: &[&str] = &["│", "|", "\t", ",", ";", "  "];

#[derive(Clone, Copy, PartialEq, Eq)]
enum RowSyntax {
    /// A line with this delimiter.
    Line(&'static str),
    /// A parenthesised tuple of SQL.
    Tuple,
}

pub(super) struct Table<'a> {
    text: &'a [u8],
    syntax: RowSyntax,
    /// The offset of the first row.
    first_row_offset: usize,
    column_count: usize,
    column_keys: [Option<CredentialKey>; MAX_COLUMN_COUNT],
}

impl<'a> Table<'a> {
    /// Returns the table whose header has `name`. It sets `scan_end_offset` to the end of what it
    /// examined as a header.
    pub fn find_header(
        text: &'a [u8],
        name: &NameOccurrence<'_>,
        scan_end_offset: &mut usize,
    ) -> Option<Self> {
        let text_after_cell = skip_while(take_prefix(name.text_after, 8), |byte| {
            is_quote(byte) || byte == b'*'
        });
        let ends_cell = matches!(
            text_after_cell,
            [b'|' | b'\t' | b',' | b';' | b')' | b'\r' | b'\n' | 0xe2, ..]
                | [b' ', b' ' | b'|' | b'\n' | 0xe2, ..]
        );
        if !ends_cell {
            return None;
        }
        let name_end = text.len() - name.text_after.len();
        let preceding_text = take_suffix(text.get(..name_end)?, MAX_HEADER_LENGTH);
        let following_text = take_prefix(name.text_after, MAX_HEADER_LENGTH);
        let locate_header = |open_delimiter: u8, close_delimiter: u8| {
            name_end - take_suffix_after(preceding_text, open_delimiter).len()
                ..name_end + take_until(following_text, close_delimiter).len()
        };
        let column_list_range = locate_header(b'(', b')');
        let text_after_list = take_prefix(text.get(column_list_range.end..)?, 32)
            .strip_prefix(b")")
            .unwrap_or_default();
        if take_prefix(text_after_list.trim_ascii_start(), 6).eq_ignore_ascii_case(b"values") {
            *scan_end_offset = column_list_range.end;
            let first_row_offset = column_list_range.end + 1 + text_after_list.len()
                - text_after_list.trim_ascii_start().len()
                + 6;
            return Self::parse_header(text, column_list_range, RowSyntax::Tuple, first_row_offset);
        }
        let line_range = locate_header(b'\n', b'\n');
        *scan_end_offset = line_range.end;
        let header = text.get(line_range.clone())?.trim_ascii();
        let delimiter = CELL_DELIMITERS
            .iter()
            .find(|delimiter| contains_substring(header, delimiter))?;
        let table = Self::parse_header(
            text,
            line_range.clone(),
            RowSyntax::Line(delimiter),
            line_range.end + 1,
        )?;
        // If the line before has the same cells, this one is a row and the name labels a value
        // beside it.
        let previous_line_end = line_range.start.saturating_sub(1);
        let previous_line = take_suffix_after(
            take_suffix(text.get(..previous_line_end)?, MAX_HEADER_LENGTH),
            b'\n',
        );
        let is_row = !is_border(previous_line)
            && split_cells(previous_line, table.syntax).count() == table.column_count;
        // Markdown and database clients put a border under the header.
        let next_line = take_until(
            take_prefix(text.get(line_range.end + 1..)?, MAX_HEADER_LENGTH),
            b'\n',
        );
        let lacks_border =
            matches!(*delimiter, "|" | "│") && header.contains(&b' ') && !is_border(next_line);
        (!is_row && !lacks_border && text.get(line_range.end) == Some(&b'\n')).then_some(table)
    }

    fn parse_header(
        text: &'a [u8],
        header_range: Range<usize>,
        syntax: RowSyntax,
        first_row_offset: usize,
    ) -> Option<Self> {
        let is_code = |header: &[u8]| {
            header
                .iter()
                .any(|byte| matches!(byte, b'=' | b'{' | b'}' | b':'))
        };
        let header = text.get(header_range).filter(|header| !is_code(header))?;
        let mut table = Self {
            text,
            syntax,
            first_row_offset,
            column_count: 0,
            column_keys: [None; MAX_COLUMN_COUNT],
        };
        for cell_range in split_cells(header, syntax) {
            let column_name = header.get(cell_range)?;
            let is_name = column_name.len() <= MAX_COLUMN_NAME_LENGTH
                && value_class::classify_value(column_name) < ValueClass::Generated;
            if !is_name {
                return None;
            }
            if let Some(key) = table.column_keys.get_mut(table.column_count) {
                *key = classify_name(column_name).map(|key| match syntax {
                    RowSyntax::Tuple => key,
                    RowSyntax::Line(_) if key.is_unambiguous() => {
                        key.raise_threshold(ValueClass::Mixed)
                    }
                    RowSyntax::Line(_) => key.raise_threshold(ValueClass::Generated),
                });
            }
            table.column_count += 1;
        }
        (table.column_count > 1).then_some(table)
    }

    /// Passes the range of each credential in the rows to `report_range`, and returns the offset at
    /// which the rows end.
    pub fn scan_rows(
        &self,
        report_range: &mut dyn FnMut(Range<usize>) -> ControlFlow<()>,
    ) -> ControlFlow<(), usize> {
        let mut offset = self.first_row_offset;
        while let Some(row_range) = self.locate_row(offset) {
            let row = self.text.get(row_range.clone()).unwrap_or_default();
            offset = row_range.end + 1;
            if !is_border(row) {
                if split_cells(row, self.syntax).count() != self.column_count {
                    break;
                }
                for (cell_range, key) in split_cells(row, self.syntax).zip(self.column_keys) {
                    let value = row.get(cell_range.clone()).unwrap_or_default();
                    // In SQL, anything but a string is an expression or a parameter.
                    let is_literal = self.syntax != RowSyntax::Tuple
                        || take_prefix(row, cell_range.start).ends_with(b"'");
                    if is_literal
                        && key.is_some_and(|key| key.hides_text(value))
                        && !is_placeholder(value)
                    {
                        report_range(
                            row_range.start + cell_range.start..row_range.start + cell_range.end,
                        )?;
                    }
                }
            }
        }
        ControlFlow::Continue(offset)
    }

    /// Returns the range of the row at `offset`, without its parentheses or its line break.
    fn locate_row(&self, offset: usize) -> Option<Range<usize>> {
        let rest = self.text.get(offset..)?;
        if self.syntax != RowSyntax::Tuple {
            let line = take_until(rest, b'\n');
            return (!line.trim_ascii().is_empty()).then_some(offset..offset + line.len());
        }
        let tuple = skip_while(rest, |byte| byte == b',' || byte.is_ascii_whitespace())
            .strip_prefix(b"(")?;
        let tuple_offset = self.text.len() - tuple.len();
        let tuple = take_prefix(tuple, MAX_TUPLE_LENGTH);
        Some(
            tuple_offset
                ..tuple_offset
                    + find_unquoted_delimiter(tuple, ")", RowSyntax::Tuple).unwrap_or(tuple.len()),
        )
    }
}

/// Whether `line` is a border, such as `|---|---|`.
fn is_border(line: &[u8]) -> bool {
    !line.iter().any(u8::is_ascii_alphanumeric)
}

/// Returns the offset of the first `delimiter` that is outside quotes, and in SQL outside
/// parentheses.
fn find_unquoted_delimiter(row: &[u8], delimiter: &str, syntax: RowSyntax) -> Option<usize> {
    let mut is_quoted = false;
    let mut depth = 0_usize;
    row.iter().enumerate().position(|(offset, byte)| {
        let is_outside = !is_quoted && depth == 0;
        match (syntax, byte) {
            (RowSyntax::Tuple, b'\'') | (RowSyntax::Line("," | ";"), b'"') => {
                is_quoted = !is_quoted
            }
            (RowSyntax::Tuple, b'(') if !is_quoted => depth += 1,
            (RowSyntax::Tuple, b')') if !is_quoted => depth = depth.saturating_sub(1),
            _ => {}
        }
        is_outside
            && delimiter.as_bytes().first() == Some(byte)
            && row
                .get(offset..)
                .is_some_and(|rest| rest.starts_with(delimiter.as_bytes()))
    })
}

/// Returns the range of each cell of `row`, without the blanks, quotes and emphasis around it.
fn split_cells(row: &[u8], syntax: RowSyntax) -> impl Iterator<Item = Range<usize>> {
    let delimiter = match syntax {
        RowSyntax::Line(delimiter) => delimiter,
        RowSyntax::Tuple => ",",
    };
    let is_padding = |byte: u8| byte.is_ascii_whitespace() || is_quote(byte) || byte == b'*';
    let mut remaining_text = Some(row.trim_ascii_end());
    let row_end = row.trim_ascii_end().len();
    std::iter::from_fn(move || {
        let rest = skip_while(remaining_text?, |byte| delimiter == "  " && is_blank(byte));
        let delimiter_offset = find_unquoted_delimiter(rest, delimiter, syntax);
        remaining_text = delimiter_offset
            .and_then(|delimiter_offset| rest.get(delimiter_offset + delimiter.len()..));
        let cell = take_prefix(rest, delimiter_offset.unwrap_or(rest.len()));
        let cell_offset = row_end - rest.len() + take_while(cell, is_padding).len();
        Some(
            cell_offset
                ..cell_offset + skip_suffix_while(skip_while(cell, is_padding), is_padding).len(),
        )
    })
}
