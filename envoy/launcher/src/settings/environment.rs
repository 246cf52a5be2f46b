//! Reads and parses one environment variable.
//!
//! An error names the variable and never quotes its value, which may be a key by mistake.

use std::env::VarError;
use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use serde_json::Value;
use wholetrace::config::Config;
use wholetrace::http::Secret;

/// Trims whitespace, since a Kubernetes Secret often ends in a newline. An empty variable is
/// treated as unset.
pub fn read_text(name: &str) -> Result<Option<String>> {
    match std::env::var(name) {
        Ok(value) if is_service_link(name, &value) => Ok(None),
        Ok(value) => Ok(Some(value.trim().to_owned()).filter(|value| !value.is_empty())),
        Err(VarError::NotPresent) => Ok(None),
        Err(VarError::NotUnicode(_)) => bail!("{name} must be UTF-8"),
    }
}

/// Kubernetes gives each pod `WHOLETRACE_PORT=tcp://10.0.0.1:8080` for a Service named
/// `wholetrace`.
fn is_service_link(name: &str, value: &str) -> bool {
    let has_service = |service| std::env::var_os(format!("{service}_SERVICE_HOST")).is_some();
    value.starts_with("tcp://") && name.strip_suffix("_PORT").is_some_and(has_service)
}

pub fn parse_variable<T>(
    name: &str,
    default: &str,
    expected: &str,
    parse: impl Fn(&str) -> Option<T>,
) -> Result<T> {
    parse(read_text(name)?.as_deref().unwrap_or(default))
        .with_context(|| format!("{name} must be {expected}"))
}

pub fn read_list<T>(
    name: &str,
    expected: &str,
    parse: impl Fn(&str) -> Option<T>,
) -> Result<Vec<T>> {
    parse_variable(name, "", expected, |text| {
        text.split(',')
            .map(str::trim)
            .filter(|item| !item.is_empty())
            .map(&parse)
            .collect()
    })
}

pub fn read_port(name: &str, default: &str) -> Result<u16> {
    parse_variable(name, default, "a port from 1 to 65535", |text| {
        text.parse().ok().filter(|port| *port > 0)
    })
}

pub fn read_path(name: &str) -> Result<Option<PathBuf>> {
    read_text(name)?
        .map(std::path::absolute)
        .transpose()
        .with_context(|| format!("{name} must be a path"))
}

pub fn read_ca_path(name: &str) -> Result<PathBuf> {
    Ok(read_path(name)?.unwrap_or_else(|| "/etc/ssl/certs/ca-certificates.crt".into()))
}

pub fn read_json_object(name: &str) -> Result<Option<Value>> {
    let Some(text) = read_text(name)? else {
        return Ok(None);
    };
    match Config::parse_json(&text) {
        Ok(value) if value.is_object() => Ok(Some(value)),
        Ok(_) => bail!("{name} must be a JSON object"),
        Err(error) if error.is_data() => bail!("{name}: {error}"),
        Err(error) => bail!("{name} must be a JSON object: {error}"),
    }
}

pub fn read_secret(name: &str) -> Result<Option<Secret>> {
    read_text(name)?
        .map(|text| parse_key(&text).context(name.to_owned()))
        .transpose()
}

pub fn parse_key(text: &str) -> Result<Secret> {
    match text.trim_start_matches('\u{feff}').trim() {
        "" => bail!("it is empty"),
        // As a token, this text would be guessable.
        key if key.starts_with("${") && key.ends_with('}')
            || key.starts_with("$(") && key.ends_with(')') =>
        {
            bail!("expected the key itself, got a reference to a variable that was not expanded")
        }
        key => Secret::new(key).context("expected the key alone, in ASCII with no spaces"),
    }
}
