//! A tokenizer for JSON text that may be truncated or malformed.

use std::ops::Range;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Token {
    OpenBracket,
    CloseBracket,
    Separator,
    Text,
    /// A string with no closing quote.
    TruncatedText,
    Number,
    Literal,
    Invalid,
}

impl Token {
    /// Returns 1 for an opening bracket, -1 for a closing one, and otherwise 0.
    #[inline]
    pub fn get_depth_change(self) -> isize {
        isize::from(self == Self::OpenBracket) - isize::from(self == Self::CloseBracket)
    }
}

/// Yields each token with its range in `json`.
pub struct Tokens<'a> {
    json: &'a [u8],
    /// The end of the last token.
    pub offset: usize,
}

impl<'a> Tokens<'a> {
    pub fn new(json: &'a [u8]) -> Self {
        Self { json, offset: 0 }
    }
}

impl Iterator for Tokens<'_> {
    type Item = (Token, Range<usize>);

    fn next(&mut self) -> Option<Self::Item> {
        let remaining_bytes = self.json.get(self.offset..)?.trim_ascii_start();
        let measure_word = || {
            remaining_bytes
                .iter()
                .take_while(|byte| byte.is_ascii_alphanumeric() || b"+-.".contains(byte))
                .count()
        };
        let (token, length) = match remaining_bytes.first()? {
            b'{' | b'[' => (Token::OpenBracket, 1),
            b'}' | b']' => (Token::CloseBracket, 1),
            b',' | b':' => (Token::Separator, 1),
            b'"' => match measure_string(remaining_bytes) {
                Some(length) => (Token::Text, length),
                None => (Token::TruncatedText, remaining_bytes.len()),
            },
            _ => (
                classify_word(remaining_bytes.get(..measure_word())?),
                measure_word().max(1),
            ),
        };
        let start = self.json.len() - remaining_bytes.len();
        self.offset = start + length;
        Some((token, start..self.offset))
    }
}

fn measure_string(string: &[u8]) -> Option<usize> {
    let mut offset = 1;
    loop {
        offset += memchr::memchr2(b'"', b'\\', string.get(offset..)?)?;
        match string.get(offset)? {
            b'"' => return Some(offset + 1),
            _ => offset += 2,
        }
    }
}

fn classify_word(word: &[u8]) -> Token {
    match word {
        [] => Token::Invalid,
        [b'-' | b'0'..=b'9', ..] if word.iter().all(|byte| b"0123456789+-.eE".contains(byte)) => {
            Token::Number
        }
        _ if ["true", "false", "null"]
            .iter()
            .any(|literal| literal.as_bytes().starts_with(word)) =>
        {
            Token::Literal
        }
        _ => Token::Invalid,
    }
}
