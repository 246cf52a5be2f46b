//! Durations, sizes and URLs in their human-readable forms.

use std::fmt;

use bytesize::ByteSize;
use serde::de::{Error, Unexpected};
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::Value;

use super::pattern::Pattern;
use crate::time::{DAY, Millis};

/// Fails with `expected_description` if `parser` returns `None`.
fn parse_value<'de, D: Deserializer<'de>, T>(
    deserializer: D,
    expected_description: &str,
    parser: fn(&Value) -> Option<T>,
) -> Result<T, D::Error> {
    let value = Value::deserialize(deserializer)?;
    parser(&value).ok_or_else(|| {
        Error::invalid_value(Unexpected::Other(&value.to_string()), &expected_description)
    })
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Duration(pub Millis);

impl<'de> Deserialize<'de> for Duration {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        parse_value(
            deserializer,
            r#"a duration of at most 30 days, with its unit, such as "90s" or "1h30m""#,
            |value| {
                let millis = humantime::parse_duration(value.as_str()?.trim())
                    .ok()?
                    .as_millis()
                    .try_into()
                    .ok()?;
                // The limit also catches `15M`, which means months.
                (millis <= 30 * DAY).then_some(Self(millis))
            },
        )
    }
}

impl fmt::Display for Duration {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        humantime::format_duration(std::time::Duration::from_millis(self.0)).fmt(f)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Size(pub u64);

impl Size {
    pub const fn from_mib(mebibytes: u64) -> Self {
        Self(mebibytes << 20)
    }

    pub fn from_bytes(byte_count: usize) -> Self {
        Self(byte_count as u64)
    }

    pub fn to_usize(self) -> usize {
        self.0.try_into().unwrap_or(usize::MAX)
    }
}

impl<'de> Deserialize<'de> for Size {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        parse_value(
            deserializer,
            r#"a size such as "256MiB" or "1 GB""#,
            |value| {
                value
                    .as_u64()
                    .or_else(|| Some(value.as_str()?.trim().parse::<ByteSize>().ok()?.0))
                    .map(Self)
            },
        )
    }
}

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&ByteSize(self.0).to_string().replace(".0 ", " "))
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Url {
    scheme: String,
    pub authority: String,
    /// With its query, and with no final slash. Empty for an origin alone.
    pub path: String,
}

impl Url {
    pub fn is_https(&self) -> bool {
        self.scheme == "https"
    }

    fn parse_url(text: &str) -> Option<Self> {
        let uri: http::Uri = text.trim().parse().ok()?;
        Some(Self {
            scheme: uri
                .scheme_str()
                .filter(|scheme| matches!(*scheme, "http" | "https"))?
                .into(),
            authority: Some(uri.authority()?.as_str())
                .filter(|authority| !authority.contains('@'))?
                .into(),
            path: uri
                .path_and_query()?
                .to_string()
                .trim_end_matches('/')
                .into(),
        })
    }
}

impl<'de> Deserialize<'de> for Url {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        // The text is not quoted back, since it may hold a password.
        let expected_description = r#"expected an http or https URL with no user or password, such as "https://app.glassray.ai""#;
        Self::parse_url(&String::deserialize(deserializer)?)
            .ok_or_else(|| Error::custom(expected_description))
    }
}

/// Omits the query, which may hold a secret.
impl fmt::Display for Url {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{}://{}{}",
            self.scheme,
            self.authority,
            self.path.split('?').next().unwrap_or_default()
        )
    }
}

macro_rules! impl_serialize_as_string {
    ($($value:ident: $schema:tt,)*) => {$(
        impl Serialize for $value {
            fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.collect_str(self)
            }
        }

        #[cfg(test)]
        impl schemars::JsonSchema for $value {
            fn inline_schema() -> bool {
                true
            }

            fn schema_name() -> std::borrow::Cow<'static, str> {
                stringify!($value).into()
            }

            fn json_schema(_: &mut schemars::SchemaGenerator) -> schemars::Schema {
                schemars::json_schema!($schema)
            }
        }
    )*};
}

impl_serialize_as_string! {
    Duration: { "title": "duration", "type": "string" },
    Pattern: { "type": "string", "minLength": 1 },
    Size: { "title": "size", "type": ["string", "integer"] },
    Url: { "title": "URL", "type": "string", "pattern": "^\\s*https?://" },
}
