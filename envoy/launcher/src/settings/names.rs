//! Detects a misspelled variable name, which would otherwise be ignored silently.

use std::collections::BTreeMap;

use anyhow::{Result, bail};
use wholetrace::config::Config;

const CONFIG_FILE: &str = "WHOLETRACE_CONFIG_FILE";

/// The launcher's own variables. A test compares them with the manual.
const SETTINGS: [&str; 30] = [
    "ENVOY",
    "GLASSRAY_API_KEY",
    "GLASSRAY_API_KEY_FILE",
    "GLASSRAY_CA_FILE",
    "GLASSRAY_ENCODING",
    "GLASSRAY_URL",
    "RUNTIME_API_KEY",
    "RUNTIME_API_KEY_FILE",
    "RUNTIME_HOST",
    "RUNTIME_URL",
    "WHOLETRACE_ADDRESS",
    "WHOLETRACE_ADMIN_PORT",
    "WHOLETRACE_ASSEMBLE",
    "WHOLETRACE_ASSEMBLERS",
    "WHOLETRACE_BUCKET_CA_FILE",
    "WHOLETRACE_BUCKET_REGION",
    "WHOLETRACE_BUCKET_URL",
    "WHOLETRACE_CONFIG",
    CONFIG_FILE,
    "WHOLETRACE_CORS_ORIGINS",
    "WHOLETRACE_DRAIN_SECONDS",
    "WHOLETRACE_GRPC_PORT",
    "WHOLETRACE_OTLP_ADDRESS",
    "WHOLETRACE_OTLP_PORT",
    "WHOLETRACE_PORT",
    "WHOLETRACE_PROPAGATE",
    "WHOLETRACE_STATE_DIR",
    "WHOLETRACE_TOKEN",
    "WHOLETRACE_WASM",
    "WHOLETRACE_WORKERS",
];

/// Read by the Compose file, which may share a shell with the launcher.
const COMPOSE_CONFIG_DIRECTORY: &str = "WHOLETRACE_CONFIG_DIR";

/// After `WHOLETRACE_`, these start the name of a rule that only the configuration can set.
const RULE_PREFIXES: [&str; 6] = [
    "REDACT",
    "HIDE",
    "SAMPL",
    "PATTERN",
    "ASSEMBLE_",
    "PROPAGATE_",
];
/// After `WHOLETRACE_`, each of these substrings suggests that `WHOLETRACE_CONFIG_FILE` was
/// intended.
const CONFIG_FILE_WORDS: [&str; 4] = ["CONF", "CFG", "SETTINGS", "YAML"];

type Environment = BTreeMap<String, String>;

pub fn check_environment() -> Result<()> {
    let to_text = |text: std::ffi::OsString| text.to_string_lossy().trim().to_owned();
    // A name keeps its spaces, since `NAME =value` in an env file sets another variable.
    check_names(
        &std::env::vars_os()
            .map(|(name, value)| (name.to_string_lossy().into(), to_text(value)))
            .collect(),
    )
}

fn check_names(environment: &Environment) -> Result<()> {
    for (name, value) in environment {
        // As after `WHOLETRACE_CONFIG_FILE=$UNSET`, which would otherwise start with no rules.
        if value.is_empty() && [CONFIG_FILE, "WHOLETRACE_CONFIG"].contains(&name.as_str()) {
            bail!("{name} is set but empty; give it a value, or unset it");
        }
        let is_recognized = SETTINGS.contains(&name.as_str()) || name == COMPOSE_CONFIG_DIRECTORY;
        if value.is_empty() || is_recognized || is_service_variable(name, value) {
            continue;
        }
        let normalized_name = name.trim().to_ascii_uppercase().replace(['-', '.'], "_");
        if let Some(intended) = find_intended_setting(&normalized_name, environment) {
            bail!("{name:?} is not a setting; expected {intended}. Rename it, or unset it");
        }
        let suffix = normalized_name
            .strip_prefix("WHOLETRACE_")
            .unwrap_or_default();
        if RULE_PREFIXES
            .iter()
            .any(|prefix| suffix.starts_with(prefix))
        {
            bail!("{name:?} is not a setting; put its key in the file that {CONFIG_FILE} names");
        }
    }
    Ok(())
}

/// Kubernetes sets these for each Service in a pod's namespace.
fn is_service_variable(name: &str, value: &str) -> bool {
    let has_protocol = ["TCP", "UDP", "SCTP"].iter().any(|protocol| {
        name.ends_with("_PORT")
            && value.starts_with(&format!("{}://", protocol.to_ascii_lowercase()))
            || name.contains("_PORT_") && name.contains(&format!("_{protocol}"))
    });
    has_protocol || name.ends_with("_SERVICE_HOST") || name.contains("_SERVICE_PORT")
}

fn find_intended_setting(name: &str, environment: &Environment) -> Option<&'static str> {
    // `GLASSRAY_API_KEY_2` beside `GLASSRAY_API_KEY` is a second value, and no typo.
    let unnumbered_name = name.trim_end_matches(|last: char| last.is_ascii_digit() || last == '_');
    if unnumbered_name != name && environment.contains_key(unnumbered_name) {
        return None;
    }
    let distances = SETTINGS
        .into_iter()
        .filter_map(|setting| Some((Config::count_typos(name, setting)?, setting)));
    if let Some((_, nearest)) = distances.min() {
        return Some(nearest);
    }

    let suffix = name.strip_prefix("WHOLETRACE_");
    let is_other_form = |setting: &&str| {
        let has_extra_prefix = suffix == Some(setting) && *setting != "ENVOY";
        let stem = setting.trim_end_matches("_FILE");
        let names_file = name.strip_suffix("_FILE").or(name.strip_suffix("_PATH")) == Some(stem)
            && stem != "ENVOY";
        (has_extra_prefix || names_file) && !environment.contains_key(*setting)
    };
    let names_config_file =
        suffix.is_some_and(|suffix| CONFIG_FILE_WORDS.iter().any(|word| suffix.contains(word)));
    if names_config_file {
        return (!environment.contains_key(CONFIG_FILE)).then_some(CONFIG_FILE);
    }
    SETTINGS.into_iter().rfind(is_other_form)
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    fn check_variables(variables: &[(&str, &str)]) -> Result<()> {
        check_names(
            &variables
                .iter()
                .map(|(name, value)| (name.to_string(), value.to_string()))
                .collect(),
        )
    }

    #[test]
    fn settings_match_documentation() {
        let manual = include_str!("../../../../docs/launcher.md");
        let first_cells = manual
            .lines()
            .filter_map(|line| line.strip_prefix("| `")?.split('|').next());
        let is_variable = |word: &&str| {
            word.len() > 1
                && word
                    .bytes()
                    .all(|byte| byte.is_ascii_uppercase() || byte == b'_')
        };
        let documented: BTreeSet<_> = first_cells
            .flat_map(|cell| cell.split('`'))
            .filter(is_variable)
            .filter(|word| *word != "ROLE")
            .collect();
        assert_eq!(documented, BTreeSet::from(SETTINGS));
    }

    #[test]
    fn single_typos_are_rejected() {
        for setting in SETTINGS {
            let mut typos = vec![
                setting.to_ascii_lowercase(),
                format!("{setting} "),
                format!("{setting}X"),
            ];
            for index in 0..setting.len() - 1 {
                let mut swapped = setting.as_bytes().to_vec();
                swapped.swap(index, index + 1);
                typos.push(String::from_utf8(swapped).unwrap());
                typos.push([&setting[..index], &setting[index + 1..]].concat());
                typos.push([&setting[..index], "Q", &setting[index + 1..]].concat());
            }
            for typo in typos
                .iter()
                .filter(|typo| !SETTINGS.contains(&typo.as_str()))
            {
                assert!(
                    check_variables(&[(typo, "value")]).is_err(),
                    "{typo} is accepted"
                );
            }
        }
    }

    #[test]
    fn setting_aliases_are_rejected() {
        for (name, expected) in [
            ("WHOLETRACE_CONFIG_PATH", CONFIG_FILE),
            ("WHOLETRACE_CFG_FILE", CONFIG_FILE),
            ("WHOLETRACE_FILE_CONFIG", CONFIG_FILE),
            ("WHOLE_TRACE_CONFIGFILE", CONFIG_FILE),
            ("WHOLETRACE_REDACT", CONFIG_FILE),
            ("WHOLETRACE_HIDE_CONTENT", CONFIG_FILE),
            ("WHOLETRACE_TOKEN_FILE", "expected WHOLETRACE_TOKEN."),
            ("WHOLETRACE_RUNTIME_API_KEY", "expected RUNTIME_API_KEY."),
            ("RUNTIME_API_KEY_PATH", "expected RUNTIME_API_KEY_FILE."),
        ] {
            let error = check_variables(&[(name, "value")]).unwrap_err().to_string();
            assert!(error.contains(name) && error.contains(expected), "{error}");
        }
    }

    #[test]
    fn unrelated_names_are_accepted() {
        for name in [
            "WHOLETRACE_CAPTURE_CONTENT",
            "WHOLETRACE_CONFIG_DIR",
            "WHOLETRACE_PROGRAM",
            "WHOLETRACE_SOURCES",
            "WHOLETRACE_VERSION",
            "WHOLETRACE_URL",
            "WHOLETRACE_HOST",
            "WHOLETRACE_CONFIG_SERVICE_HOST",
            "WHOLETRACE_PORT_4318_TCP_ADDR",
            "GLASSRAY_ENDPOINT",
            "RUNTIME_CHART",
            "RUNTIME_DIR",
            "RUNTIME_PORT",
            "ENV",
            "ENVOY_UID",
            "REAL_ENVOY",
        ] {
            check_variables(&[(name, "value")]).unwrap();
        }
        check_variables(&[("WHOLETRACE_OTEL_PORT", "tcp://127.0.0.1:4318")]).unwrap();
        check_variables(&[("GLASSRAY_API_KEY", "a"), ("GLASSRAY_API_KEY_2", "b")]).unwrap();
        check_variables(&[(CONFIG_FILE, "a"), ("WHOLETRACE_CONFIG_CHECKSUM", "b")]).unwrap();
    }
}
