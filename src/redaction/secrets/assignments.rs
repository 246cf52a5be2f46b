//! Values that a known syntax binds to a credential's name, so that even a plain word is the
//! credential: `KEY=...`, `key: ...`, `--key ...`, `ENV KEY ...`, `PASSWORD '...'`,
//! `<key>...</key>` and `name: key, value: ...`.

use std::ops::Range;

use super::adjacent::{Token, extend_over_list, split_token};
use super::bytes::{
    contains_word, is_blank, is_name_byte, shift_range, skip_suffix_while, skip_while, take_prefix,
    take_suffix, take_suffix_while, take_until, take_while,
};
use super::key::KeyKind;
use super::names::{is_credential_variable, is_label, is_value_name};
use super::occurrence::NameOccurrence;
use super::values::{self, AssignmentSyntax, is_placeholder, is_quote};

/// How many bytes before or after a name are read to recognise its syntax.
const MAX_CONTEXT_LENGTH: usize = 128;

pub(super) fn find_value(name: &NameOccurrence<'_>) -> Option<Range<usize>> {
    find_assigned_value(name)
        .or_else(|| find_argument(name))
        .or_else(|| find_element(name))
        .or_else(|| find_labelled_value(name))
}

/// Converts `range`, a range of `rest`, to a range of `name.after`. `rest` is a suffix of
/// `name.after`.
fn rebase_range(name: &NameOccurrence<'_>, rest: &[u8], range: Range<usize>) -> Range<usize> {
    shift_range(range, name.text_after.len() - rest.len())
}

/// Skips what closes a name or its separator: bytes of `predicate`, and closing tags such as
/// `</b>`.
fn skip_closing_markup(text: &[u8], predicate: impl Fn(u8) -> bool) -> &[u8] {
    let window = take_prefix(text, MAX_CONTEXT_LENGTH);
    let mut rest = skip_while(window, &predicate);
    while let Some((Token::Tag([b'/', ..]), text_after_tag)) = split_token(rest) {
        rest = skip_while(text_after_tag, &predicate);
    }
    take_suffix(text, text.len() - (window.len() - rest.len()))
}

/// Finds the value after `=`, `:`, `:=` or `=>`.
fn find_assigned_value(name: &NameOccurrence<'_>) -> Option<Range<usize>> {
    let rest = skip_closing_markup(name.text_after, |byte| {
        is_blank(byte) || is_quote(byte) || b"\\]*".contains(&byte)
    });
    let padding = take_prefix(name.text_after, name.text_after.len() - rest.len());
    let enclosing_quote = name
        .text_before
        .last()
        .copied()
        .filter(|byte| is_quote(*byte));
    let (value, syntax) = match rest {
        [b'=', b'=', ..] | [b':', b':', ..] => return None,
        // A test runner's result line.
        [b':', ..] if name.spelling == b"PASS" => return None,
        [b'=', b'>', value @ ..] => (value, AssignmentSyntax::Arrow),
        [b':', b'=', value @ ..] | [b'<', b'-', value @ ..] => (value, AssignmentSyntax::Spaced),
        [b':', text_after_colon @ ..] => {
            let value = match text_after_colon {
                [b'*', b'*', value @ ..] | [b'_', b'_', value @ ..] if value.starts_with(b" ") => {
                    value
                }
                _ => skip_closing_markup(text_after_colon, |_| false),
            };
            let is_emphasised =
                value.len() < text_after_colon.len() || matches!(padding, [.., b'*' | b'>']);
            let starts_line = name
                .get_line_prefix()
                .iter()
                .all(|byte| is_blank(*byte) || b"-*>".contains(byte));
            let is_quoted_header = enclosing_quote.is_some() && name.spelling.contains(&b'-');
            let is_line =
                value.starts_with(b" ") && (starts_line || is_emphasised || is_quoted_header);
            (
                value,
                if is_line {
                    AssignmentSyntax::Line
                } else {
                    AssignmentSyntax::Spaced
                },
            )
        }
        [b'=', value @ ..] if padding.last().is_some_and(|byte| is_blank(*byte)) => {
            (value, AssignmentSyntax::Spaced)
        }
        [b'=', value @ ..] => (value, AssignmentSyntax::Unspaced),
        _ => return None,
    };
    let value = match syntax {
        AssignmentSyntax::Unspaced => value,
        _ => skip_while(value, is_blank),
    };
    let mut range = match value {
        [b'|' | b'>', ..] if syntax != AssignmentSyntax::Unspaced => {
            find_block_scalar(value, name)?
        }
        _ => values::find_value(value, name.key, name.spelling, syntax, enclosing_quote)?,
    };
    if value.starts_with(b"[") {
        range.end = extend_over_list(value, range.end);
    }
    Some(rebase_range(name, value, range))
}

/// `text` starts with the `|` or `>` of a YAML block scalar, whose value is the more indented lines
/// after it.
fn find_block_scalar(text: &[u8], name: &NameOccurrence<'_>) -> Option<Range<usize>> {
    let header = take_while(take_prefix(text, 8), |byte| {
        b"|>+- \r".contains(&byte) || byte.is_ascii_digit()
    });
    let block = text.get(header.len()..)?.strip_prefix(b"\n")?;
    let indentation_width = take_while(take_prefix(block, MAX_CONTEXT_LENGTH), is_blank).len();
    let first_line = take_until(
        take_prefix(block.get(indentation_width..)?, MAX_CONTEXT_LENGTH),
        b'\n',
    )
    .trim_ascii();
    let is_nested = indentation_width
        > take_while(name.get_line_prefix(), |byte| {
            is_blank(byte) || byte == b'-'
        })
        .len();
    if !is_nested || is_placeholder(first_line) || !name.key.hides_text(first_line) {
        return None;
    }
    let is_in_block = |line: &&[u8]| {
        line.trim_ascii().is_empty() || take_while(line, is_blank).len() >= indentation_width
    };
    let block_length = block
        .split_inclusive(|byte| *byte == b'\n')
        .take_while(is_in_block)
        .map(<[u8]>::len)
        .sum();
    Some(shift_range(
        indentation_width..take_prefix(block, block_length).trim_ascii_end().len(),
        text.len() - block.len(),
    ))
}

/// Finds the value after a space: the argument of an option or a declaration, or a quoted password.
fn find_argument(name: &NameOccurrence<'_>) -> Option<Range<usize>> {
    const DECLARATION_KEYWORDS: &[&str] = &["env", "set", "setx", "setenv", "export", "#define"];
    let value = skip_while(name.text_after.strip_prefix(b" ")?, is_blank);
    let mut line_words = name
        .get_line_prefix()
        .split(|byte| is_blank(*byte))
        .filter(|word| !word.is_empty());
    let starts_with_keyword = line_words
        .next()
        .is_some_and(|word| contains_word(word, DECLARATION_KEYWORDS))
        && line_words.all(|word| word.starts_with(b"-"));
    // The log of a build has `ENV` after other words.
    let is_declaration =
        (starts_with_keyword || name.text_before.ends_with(b" ENV ")) && name.is_upper_case();
    let is_option = name.spelling.starts_with(b"--");
    let is_quoted_password = name.key.kind == KeyKind::Password
        && name.key.is_unambiguous()
        && matches!(
            skip_while(take_prefix(value, 8), |byte| byte == b'\\'),
            [b'\'' | b'"', ..] | [b'E' | b'N', b'\'', ..]
        );
    // `--token TOKEN` is a usage message.
    let parameter = take_while(take_prefix(value, MAX_CONTEXT_LENGTH), |byte| {
        byte.is_ascii_uppercase() || byte == b'_'
    });
    let is_parameter = is_option && is_credential_variable(parameter);
    if !(is_option || is_declaration || is_quoted_password)
        || value.starts_with(b"-")
        || is_parameter
    {
        return None;
    }
    Some(rebase_range(
        name,
        value,
        values::find_value(
            value,
            name.key,
            name.spelling,
            AssignmentSyntax::Option,
            None,
        )?,
    ))
}

/// Finds the text of an XML element whose tag is `name`.
fn find_element(name: &NameOccurrence<'_>) -> Option<Range<usize>> {
    let prefix = take_suffix(name.text_before, MAX_CONTEXT_LENGTH);
    let prefix = prefix.strip_suffix(b":").map_or(prefix, |namespace| {
        skip_suffix_while(namespace, is_name_byte)
    });
    if !prefix.ends_with(b"<") {
        return None;
    }
    let attributes = take_while(
        take_prefix(name.text_after, 4 * MAX_CONTEXT_LENGTH),
        |byte| byte != b'>' && byte != b'<',
    );
    let element_content = name
        .text_after
        .get(attributes.len()..)?
        .strip_prefix(b">")?;
    let element_content = element_content
        .strip_prefix(b"<![CDATA[")
        .unwrap_or(element_content);
    let (value, end_tag) = element_content.split_at(take_until(element_content, b'<').len());
    let end_tag_name = take_until(
        take_prefix(end_tag.strip_prefix(b"</")?, MAX_CONTEXT_LENGTH),
        b'>',
    );
    let value = value.strip_suffix(b"]]>").unwrap_or(value);
    let is_secret = end_tag_name.ends_with(name.spelling)
        && name.key.hides_text(value.trim_ascii())
        && !is_placeholder(value.trim_ascii());
    is_secret.then(|| rebase_range(name, element_content, 0..value.len()))
}

/// Finds the `value` of a record in which `name` is itself the value of a `name` or `key` member.
fn find_labelled_value(name: &NameOccurrence<'_>) -> Option<Range<usize>> {
    let prefix = take_suffix(name.text_before, MAX_CONTEXT_LENGTH);
    let separator_text = take_suffix_while(prefix, |byte| !is_name_byte(byte));
    let label = take_suffix_while(
        take_prefix(prefix, prefix.len() - separator_text.len()),
        is_name_byte,
    );
    if !is_label(label) || !separator_text.iter().any(|byte| b":=>".contains(byte)) {
        return None;
    }
    let window = take_prefix(name.text_after, MAX_CONTEXT_LENGTH);
    let mut rest = window;
    loop {
        let (token, text_after_token) = split_token(rest)?;
        let start_offset = window.len() - rest.len();
        let (start_offset, spelling) = match token {
            Token::Word(word) if is_value_name(word) => (start_offset, word),
            Token::Tag(tag) if is_value_name(tag) => (start_offset + 1, tag),
            Token::Word(word) if is_label(word) => return None,
            Token::Tag(tag) if !tag.starts_with(b"/") => return None,
            Token::Punctuation(b'}' | b')' | b'>') => return None,
            _ => {
                rest = text_after_token;
                continue;
            }
        };
        let text_after = name.text_after.get(start_offset + spelling.len()..)?;
        let value_name = NameOccurrence {
            key: name.key,
            text_before: name.text_after.get(..start_offset)?,
            spelling,
            text_after,
        };
        let range = find_assigned_value(&value_name).or_else(|| find_element(&value_name))?;
        return Some(rebase_range(name, text_after, range));
    }
}
