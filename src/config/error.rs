//! Why a configuration is refused.

use std::fmt;

/// Its text is `path: message`. Neither part quotes a key or a pattern.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ConfigError {
    /// The invalid setting, such as `redact.patterns[1]`. Empty if the error concerns the whole
    /// text.
    pub path: String,
    pub message: String,
}

impl ConfigError {
    pub fn new(path: &str, message: impl fmt::Display) -> Self {
        Self {
            path: path.into(),
            message: message.to_string(),
        }
    }
}

impl fmt::Display for ConfigError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.path.as_str() {
            "" => f.write_str(&self.message),
            path => write!(f, "{path}: {}", self.message),
        }
    }
}

impl std::error::Error for ConfigError {}

/// Why an entry of `redact.patterns` is refused. Its text never quotes the pattern.
pub(super) enum PatternError {
    Backspace,
    /// With the code point.
    Unprintable(u32),
    FinalNewline,
    /// A literal such as `/a/i`, with those of its flags that have an inline form.
    Delimited(String),
    Quoted,
    DoubleEscape(char),
    BarePosixClass(&'static str),
    MisplacedAnchor,
    Syntax(Box<regex_syntax::Error>),
    TooLarge,
    MatchesEmpty,
}

impl fmt::Display for PatternError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Backspace => f.write_str(
                r"expected a word boundary, got a backspace, which \b means in double quotes; write \\b there, or use single quotes in YAML",
            ),
            Self::Unprintable(code_point) => write!(
                f,
                r"expected visible characters, got U+{code_point:04X}; to match it, write \x{{{code_point:X}}} in single quotes"
            ),
            Self::FinalNewline => f.write_str(
                r"expected no final newline, which YAML's | and > add; use single quotes, and \n to match a newline",
            ),
            Self::Delimited(flags) => write!(
                f,
                "expected a pattern with no delimiters, got /PATTERN/; write {}PATTERN, or [/] to match a first slash",
                if flags.is_empty() { String::new() } else { format!("(?{flags})") }
            ),
            Self::Quoted => f.write_str(
                "expected a pattern with no quotes of its own; write 'PATTERN' in YAML, with straight quotes",
            ),
            Self::DoubleEscape(escape_character) => write!(
                f,
                r"expected \{escape_character}, got \\{escape_character}; write one backslash outside double quotes, or [\\] to match a backslash"
            ),
            Self::BarePosixClass(name) => write!(f, "expected [[:{name}:]], got [:{name}:]"),
            Self::MisplacedAnchor => f.write_str(
                r"expected a pattern that can match, got text after $ or before ^; write [$] or \^ to match that character (wholetrace expands no variable)",
            ),
            // Only the kind, because the error's own text quotes the pattern.
            Self::Syntax(error) => match &**error {
                regex_syntax::Error::Parse(error) => write!(f, "expected a regular expression: {}", error.kind()),
                regex_syntax::Error::Translate(error) => write!(f, "expected a regular expression: {}", error.kind()),
                _ => f.write_str("expected a regular expression"),
            },
            Self::TooLarge => f.write_str("expected a regular expression of at most 1 MiB when compiled"),
            Self::MatchesEmpty => f.write_str("expected a pattern that does not match empty text"),
        }
    }
}
