//! An entry of `redact.patterns`. It is compiled during deserialization, so an invalid one fails
//! the load.

use regex_automata::meta::Regex;
use regex_syntax::hir::{Hir, HirKind, Look};
use serde::de::Error;
use serde::{Deserialize, Deserializer};
use twox_hash::XxHash3_64;

use super::error::PatternError;

/// Matching time grows with the size of the compiled form.
const MAX_COMPILED_SIZE: usize = 1 << 20;
/// Python's raw strings, and typographic quotes.
const QUOTE_PAIRS: [(&str, &str); 4] = [("r\"", "\""), ("r'", "'"), ("“", "”"), ("‘", "’")];

#[derive(Clone)]
pub struct Pattern {
    pub regex: Regex,
    /// A hash of the source text, which is not kept.
    pub digest: u64,
}

impl<'de> Deserialize<'de> for Pattern {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let source = String::deserialize(deserializer)?;

        Ok(Self {
            regex: compile_pattern(&source).map_err(Error::custom)?,
            digest: XxHash3_64::oneshot(source.as_bytes()),
        })
    }
}

fn compile_pattern(source: &str) -> Result<Regex, PatternError> {
    check_common_mistakes(source)?;
    let hir = regex_automata::util::syntax::parse(source)
        .map_err(|error| PatternError::Syntax(error.into()))?;
    if has_misplaced_anchor(&hir) {
        return Err(PatternError::MisplacedAnchor);
    }
    let regex_config = Regex::config().nfa_size_limit(Some(MAX_COMPILED_SIZE));
    match Regex::builder()
        .configure(regex_config)
        .build_from_hir(&hir)
    {
        Ok(regex) if regex.is_match("") => Err(PatternError::MatchesEmpty),
        Ok(regex) => Ok(regex),
        Err(_) => Err(PatternError::TooLarge),
    }
}

/// Refuses a valid regular expression that cannot match what its author meant.
fn check_common_mistakes(pattern: &str) -> Result<(), PatternError> {
    Err(match pattern {
        _ if pattern.contains('\u{8}') => PatternError::Backspace,
        _ if let Some(character) = pattern.chars().find(|character| is_unprintable(*character)) => {
            PatternError::Unprintable(character.into())
        }
        _ if pattern.ends_with('\n') && !pattern.contains("(?x") => PatternError::FinalNewline,
        _ if let Some(flags) = parse_literal_flags(pattern) => {
            PatternError::Delimited(flags.replace(|flag| !"imsx".contains(flag), ""))
        }
        _ if QUOTE_PAIRS
            .into_iter()
            .any(|(prefix, suffix)| pattern.strip_circumfix(prefix, suffix).is_some()) =>
        {
            PatternError::Quoted
        }
        _ if let Some(escape_character) = find_double_escape(pattern) => {
            PatternError::DoubleEscape(escape_character)
        }
        _ if let Some(name) = find_bare_posix_class(pattern) => PatternError::BarePosixClass(name),
        _ => return Ok(()),
    })
}

/// The name of a class such as `[:digit:]` that is not inside brackets.
fn find_bare_posix_class(pattern: &str) -> Option<&'static str> {
    [
        "alnum", "alpha", "digit", "lower", "space", "upper", "xdigit",
    ]
    .into_iter()
    .find(|name| {
        pattern
            .match_indices(&format!("[:{name}:]"))
            .any(|(index, _)| !is_in_class(pattern, index))
    })
}

/// Whether `character` is invisible, as produced by an escape in double quotes or by pasted text.
fn is_unprintable(character: char) -> bool {
    matches!(
        character,
        '\u{a0}' | '\u{200b}' | '\u{2028}' | '\u{2029}' | '\u{feff}'
    ) || character.is_control() && !matches!(character, '\t' | '\n' | '\r')
}

/// The flags, if `pattern` is written as a literal of JavaScript or Perl, such as `/ORD-[0-9]+/i`.
fn parse_literal_flags(pattern: &str) -> Option<&str> {
    let (body, flags) = pattern.trim().strip_prefix('/')?.rsplit_once('/')?;
    // A literal escapes its slashes, and a path such as `/api/v1/ids` does not.
    let is_path = body.match_indices('/').any(|(index, _)| {
        !is_in_class(body, index)
            && !body
                .get(..index)
                .is_some_and(|preceding_text| preceding_text.ends_with('\\'))
    });
    let has_only_flags =
        |allowed_flags: &str| flags.chars().all(|flag| allowed_flags.contains(flag));
    let is_literal = if is_path {
        !flags.is_empty() && has_only_flags("gi")
    } else {
        has_only_flags("gimsuxy")
    };
    is_literal.then_some(flags)
}

/// Whether the byte at `index` is inside brackets.
fn is_in_class(pattern: &str, index: usize) -> bool {
    let preceding_text = pattern.get(..index).unwrap_or_default();
    preceding_text.matches('[').count() > preceding_text.matches(']').count()
}

/// Returns the `d` of `\\d`, which occurs when a pattern is copied from JSON into YAML's single
/// quotes. `C:\\data` does not count.
fn find_double_escape(pattern: &str) -> Option<char> {
    pattern.split(r"\\").skip(1).find_map(|remaining_text| {
        let mut characters = remaining_text.chars();
        let escape_character = characters.next()?;
        let next_character = characters.next().unwrap_or(' ');
        let is_class = "bdswBDSW".contains(escape_character) && !next_character.is_lowercase();
        let is_dot = escape_character == '.' && !"*+?{".contains(next_character);
        (is_class || is_dot).then_some(escape_character)
    })
}

/// Whether some branch needs text after the end of the input, or before its start.
fn has_misplaced_anchor(hir: &Hir) -> bool {
    if let HirKind::Concat(parts) = hir.kind() {
        let needs_text = |part: &Hir| {
            part.properties()
                .minimum_len()
                .is_some_and(|length| length > 0)
        };
        let mut parts_from_end_anchor = parts
            .iter()
            .skip_while(|part| !part.properties().look_set_suffix().contains(Look::End));
        let mut parts_from_start_anchor = parts
            .iter()
            .rev()
            .skip_while(|part| !part.properties().look_set_prefix().contains(Look::Start));
        if parts_from_end_anchor.next().is_some() && parts_from_end_anchor.any(needs_text)
            || parts_from_start_anchor.next().is_some() && parts_from_start_anchor.any(needs_text)
        {
            return true;
        }
    }
    hir.kind().subs().iter().any(has_misplaced_anchor)
}

/// Never shows the pattern, which may contain the text that it hides.
impl std::fmt::Display for Pattern {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("(not shown)")
    }
}

impl std::fmt::Debug for Pattern {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        std::fmt::Display::fmt(self, f)
    }
}
