//! Passwords that a command takes with no credential's name: `curl -u user:...`, `mysql -p...`,
//! `IDENTIFIED BY '...'`.

use std::ops::Range;

use super::bytes::{
    contains_substring, is_word_byte, shift_range, take_prefix, take_suffix, take_while,
};
use super::command_options::{ArgumentKind, PASSWORD_OPTIONS};
use super::key::{CredentialKey, KeyKind};
use super::value_class::{ValueClass, is_random};
use super::values::{self, AssignmentSyntax};

/// How many bytes before an option are searched for its command.
const MAX_COMMAND_LENGTH: usize = 512;
const MAX_USER_LENGTH: usize = 128;
const PASSWORD_KEY: CredentialKey = CredentialKey {
    kind: KeyKind::Password,
    threshold: ValueClass::Plain,
    has_suffix: false,
};

/// Returns the range of the password after the option at `option_offset`.
pub(super) fn find_password(text: &[u8], option_offset: usize) -> Option<Range<usize>> {
    let rest = text.get(option_offset..)?;
    let (option, argument_kind, commands) = PASSWORD_OPTIONS.iter().find(|(option, ..)| {
        option.as_bytes().first() == rest.first() && rest.starts_with(option.as_bytes())
    })?;
    // It includes the space that ends the command's name.
    let mut preceding_text = take_suffix(text.get(..=option_offset)?, MAX_COMMAND_LENGTH);
    let mut value = rest.get(option.len()..)?;
    match argument_kind {
        ArgumentKind::UserAndPassword => {
            let user_name = take_while(take_prefix(value, MAX_USER_LENGTH), |byte| {
                byte != b':' && !byte.is_ascii_whitespace()
            });
            value = value.get(user_name.len()..)?.strip_prefix(b":")?;
        }
        ArgumentKind::Separate if value.starts_with(b"-") => return None,
        ArgumentKind::Separate => {
            preceding_text = get_last_command(take_suffix(preceding_text, MAX_COMMAND_LENGTH / 4))
        }
        ArgumentKind::Literal => {
            let word = take_while(take_prefix(value, MAX_USER_LENGTH), is_word_byte);
            if !matches!(value, [b'\'' | b'"' | b'\\', ..]) && !is_random(word) {
                return None;
            }
        }
        ArgumentKind::Attached => {}
    }
    let has_command = commands
        .iter()
        .any(|command| contains_substring(preceding_text, command));
    if !has_command && !commands.is_empty() {
        return None;
    }
    Some(shift_range(
        values::find_value(value, PASSWORD_KEY, &[], AssignmentSyntax::Unspaced, None)?,
        text.len() - value.len(),
    ))
}

/// Returns what follows the last line break, pipe or list operator of a shell script.
fn get_last_command(script: &[u8]) -> &[u8] {
    let is_operator = |byte_pair: &[u8; 2]| {
        matches!(byte_pair, [b'&' | b'|' | b';', b' '])
            || byte_pair[1] == b'\n' && byte_pair[0] != b'\\'
    };
    let start_offset = script
        .array_windows()
        .rposition(is_operator)
        .map_or(0, |offset| offset + 1);
    script.get(start_offset..).unwrap_or_default()
}
