//! One occurrence of a credential's name in free text, with the text on each side of it.

use std::ops::Range;

use super::bytes::{
    is_name_byte, skip_suffix_while, skip_while, take_prefix, take_suffix, take_suffix_after,
    take_suffix_while, take_while,
};
use super::key::CredentialKey;
use super::names;
use super::words::MAX_NAME_LENGTH;

/// A credential's name in a text. The finders that take one return a range of `text_after`.
#[derive(Clone, Copy)]
pub(super) struct NameOccurrence<'a> {
    pub key: CredentialKey,
    pub text_before: &'a [u8],
    pub spelling: &'a [u8],
    pub text_after: &'a [u8],
}

impl<'a> NameOccurrence<'a> {
    /// Classifies the name around `word_range`, and sets `name_end` to where it ends.
    pub fn classify_occurrence(
        text: &'a [u8],
        word_range: &Range<usize>,
        name_end: &mut usize,
    ) -> Option<Self> {
        let suffix = take_while(
            take_prefix(text.get(word_range.end..)?, MAX_NAME_LENGTH),
            is_name_byte,
        );
        let suffix = skip_suffix_while(suffix, |byte| byte == b'.');
        *name_end = word_range.end + suffix.len();
        let (text_through_name, text_after) = text.split_at_checked(*name_end)?;
        let context = take_suffix(
            text_through_name,
            *name_end - word_range.start + MAX_NAME_LENGTH,
        );
        let key =
            names::classify_name_from(context, context.len() - (*name_end - word_range.start))?;
        // As in `token.py:41`.
        let extension = take_suffix_while(suffix, |byte| byte.is_ascii_lowercase());
        let is_key = matches!(text_after, [b'=' | b'"' | b'\\', ..] | [b' ', b'=', ..]);
        if key.has_suffix
            && !is_key
            && extension.len() <= 4
            && take_suffix(suffix, extension.len() + 1).starts_with(b".")
        {
            return None;
        }
        let spelling = take_suffix_while(context, is_name_byte);
        // As in `arn:aws:secretsmanager:eu-west-1:123456789012:secret:shop`.
        if text_after.starts_with(b":")
            && take_suffix_while(context, |byte| is_name_byte(byte) || byte == b':')
                .starts_with(b"arn:")
        {
            return None;
        }
        Some(Self {
            key,
            text_before: text.get(..*name_end - spelling.len())?,
            spelling,
            text_after,
        })
    }

    /// Returns the text before the name on its line, limited to the last `2 * MAX_NAME_LENGTH`
    /// bytes.
    pub fn get_line_prefix(&self) -> &'a [u8] {
        take_suffix_after(take_suffix(self.text_before, 2 * MAX_NAME_LENGTH), b'\n')
    }

    pub fn is_upper_case(&self) -> bool {
        !self.spelling.iter().any(u8::is_ascii_lowercase)
    }

    /// Whether the name may have a value once the JSON around it is decoded: as a key, or by a
    /// syntax that needs lines.
    pub fn may_have_escaped_value(&self) -> bool {
        let window = take_prefix(self.text_after, MAX_NAME_LENGTH);
        let gap = take_while(window, |byte| !byte.is_ascii_alphanumeric());
        let is_variable = gap == b" " && self.is_upper_case();
        let text_after_words = skip_while(window, |byte| {
            is_name_byte(byte) || b" ()[]?".contains(&byte)
        });
        is_variable
            || matches!(gap, [b',' | b';'] | [b' ', b' ', ..] | [b'<', b'/'])
            || gap
                .iter()
                .any(|byte| b"\"\\:|".contains(byte) || !byte.is_ascii())
            || skip_while(text_after_words, |byte| byte == b'\\').starts_with(b"\"")
    }
}
