//! The Runtime's content capture is unchanged unless the operator enables it.

use std::process::Command;

use harness::envoy::resolve_project_path;

/// The capture variables that the Compose settings export, or `None` if they refuse the setting.
fn list_capture_variables(setting: &str) -> Option<Vec<String>> {
    let mut shell = Command::new("/bin/sh");
    shell
        .args(["-c", ". \"$0\" && /usr/bin/env"])
        .arg(resolve_project_path("envoy/compose/runtime-env.sh"))
        .env_clear();
    let output = shell
        .env("WHOLETRACE_TOKEN", "token")
        .env("WHOLETRACE_CAPTURE_CONTENT", setting)
        .output()
        .unwrap();
    let variables = String::from_utf8(output.stdout).unwrap();
    let names = variables
        .lines()
        .filter_map(|line| line.strip_prefix("OTEL_INSTRUMENTATION_GENAI_CAPTURE_"));
    let mut capture_variables: Vec<_> = names.map(String::from).collect();
    capture_variables.sort();
    output.status.success().then_some(capture_variables)
}

#[test]
fn capture_setting_covers_all_runtime_versions() {
    assert_eq!(
        [
            list_capture_variables(""),
            list_capture_variables("false"),
            list_capture_variables("yes")
        ],
        [Some(Vec::new()), Some(Vec::new()), None]
    );
    assert_eq!(
        list_capture_variables("true").unwrap(),
        ["CONTENT=SPAN_ONLY", "MESSAGE_CONTENT=true"]
    );
}
