//! The `tracestate` header.

const MAX_MEMBER_COUNT: usize = 32;
/// The Runtime discards a longer header entirely.
const MAX_HEADER_LENGTH: usize = 512;
/// Longer members are removed first when the header exceeds `MAX_HEADER_LENGTH`.
const LONG_MEMBER_LENGTH: usize = 128;

/// Joins the header's lines and trims the result. `None` if it is empty or invalid.
pub(super) fn normalize_header(lines: &[&[u8]]) -> Option<String> {
    let raw_members = lines
        .iter()
        .flat_map(|line| line.split(|byte| *byte == b','))
        .map(<[u8]>::trim_ascii);
    let mut members: Vec<&str> = Vec::new();
    for (index, member) in raw_members.filter(|member| !member.is_empty()).enumerate() {
        let member = str::from_utf8(member).ok()?;
        let (key, value) = member.split_once('=')?;
        if index == MAX_MEMBER_COUNT
            || !is_valid_member_key(key.as_bytes())
            || !is_valid_member_value(value.as_bytes())
        {
            return None;
        }
        // Of members with the same key, the leftmost is the most recent.
        if !members.iter().any(|existing_member| {
            existing_member
                .strip_prefix(key)
                .is_some_and(|remaining_text| remaining_text.starts_with('='))
        }) {
            members.push(member);
        }
    }
    while members.iter().map(|member| member.len() + 1).sum::<usize>() > MAX_HEADER_LENGTH + 1 {
        let long_member_index = members
            .iter()
            .rposition(|member| member.len() > LONG_MEMBER_LENGTH);
        members.remove(long_member_index.unwrap_or(members.len() - 1));
    }
    (!members.is_empty()).then(|| members.join(","))
}

fn is_valid_member_key(key: &[u8]) -> bool {
    matches!(key.first(), Some(b'a'..=b'z' | b'0'..=b'9'))
        && key.len() <= 256
        && key.iter().all(
            |byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'_' | b'-' | b'*' | b'/' | b'@'),
        )
}

fn is_valid_member_value(value: &[u8]) -> bool {
    (1..=256).contains(&value.len())
        && value
            .iter()
            .all(|byte| matches!(byte, b' '..=b'~') && *byte != b'=')
}
