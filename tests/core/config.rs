//! Configuration parsing, and the error messages for invalid settings.

use serde_json::json;
use wholetrace::config::Settings;

const INGEST_SECTION: &str =
    r#""ingest": {"cluster": "g", "url": "https://g.example/", "api_key_env": "KEY"}"#;

fn load_settings(text: &str) -> Result<Settings, String> {
    Settings::from_bytes(text.as_bytes(), |name| {
        (name == "KEY").then(|| "s3cret\r\n".into())
    })
    .map_err(|error| error.to_string())
}

fn load_settings_with_section(section: &str) -> Result<Settings, String> {
    load_settings(&format!("{{{INGEST_SECTION}, {section}}}"))
}

#[test]
fn durations_and_sizes_are_parsed() {
    for (text, millis) in [
        ("90s", 90_000),
        ("1h30m", 5_400_000),
        ("1h 30m", 5_400_000),
        ("1.5s", 1500),
        (" 2 min ", 120_000),
    ] {
        assert_eq!(
            load_settings_with_section(&format!(r#""assemble": {{"idle": "{text}"}}"#))
                .unwrap()
                .assemble
                .idle
                .0,
            millis,
            "{text}"
        );
    }
    for (json, bytes) in [
        (r#""256Mi""#, 256 << 20),
        (r#""256MiB""#, 256 << 20),
        (r#""1 GB""#, 1_000_000_000),
        ("2097152", 2 << 20),
    ] {
        assert_eq!(
            load_settings_with_section(&format!(r#""assemble": {{"memory": {json}}}"#))
                .unwrap()
                .assemble
                .memory
                .0,
            bytes,
            "{json}"
        );
    }
}

#[test]
fn key_is_trimmed_and_omitted_from_summary() {
    let settings = load_settings(&format!(
        "\u{feff}{{{}}}\r\n",
        INGEST_SECTION.replace("example/", "example/in?token=s3cret")
    ))
    .unwrap();
    assert_eq!(
        settings.ingest_key.as_ref().unwrap().expose_secret(),
        "s3cret"
    );
    assert!(
        settings.format_summary().contains("https://g.example/in")
            && !settings.format_summary().contains("s3cret")
    );
}

#[test]
fn error_names_path_and_expectation() {
    for (section, path, expected) in [
        (
            r#""assemble": {"setle": "1s"}"#,
            "assemble.setle",
            "`settle`",
        ),
        (
            r#""assemble": {"settle": 6}"#,
            "assemble.settle",
            "with its unit",
        ),
        (r#""assemble": {"idle": "15M"}"#, "assemble.idle", "30 days"),
        (r#""assemble": {"memory": 256}"#, "assemble.memory", "1MiB"),
        (
            r#""receive": {"port": 70000}"#,
            "receive.port",
            "65535, got 70000",
        ),
        (
            r#""receive": {"max_body": "lots"}"#,
            "receive.max_body",
            "a size",
        ),
        (
            r#""receive": {"token_env": "UNSET"}"#,
            "receive.token_env",
            "UNSET is unset",
        ),
        (
            r#""runtime": {"cluster": "r", "url": "r:4000", "api_key_env": "KEY"}"#,
            "runtime.url",
            "http or https",
        ),
        (
            r#""runtime": {"cluster": "r", "url": "http://r?a=b", "api_key_env": "KEY"}"#,
            "runtime.url",
            "no query",
        ),
        (
            r#""runtime": {"cluster": "r", "url": "http://r"}"#,
            "runtime",
            "`api_key_env`",
        ),
        (
            r#""propagate": {"tags": {"a": {"header": "x y"}}}"#,
            "propagate.tags.a.header",
            "a header name",
        ),
        (
            r#""propagate": {"tags": {"a": {"claim": "x"}}}"#,
            "propagate.tags.a",
            r#""property""#,
        ),
        (
            r#""propagate": {"tags": {"a": "acme"}}"#,
            "propagate.tags.a",
            "`value`",
        ),
        (
            r#""redact": {"patterns": ["a", "(b"]}"#,
            "redact.patterns[1]",
            "unclosed group",
        ),
        (
            r#""redact": {"patterns": ["(?=a)b"]}"#,
            "redact.patterns[0]",
            "look-around",
        ),
        (
            r#""redact": {"patterns": ["a*"]}"#,
            "redact.patterns[0]",
            "empty text",
        ),
        (
            r#""redact": {"patterns": ["(a{1000}){1000}"]}"#,
            "redact.patterns[0]",
            "1 MiB",
        ),
        (
            r#""redact": {"personal": ["phone"]}"#,
            "redact.personal[0]",
            r#""email" or "card", got "phone""#,
        ),
        (r#""sample": {"rate": 10}"#, "sample.rate", "from 0 to 1"),
        (
            r#""sample": {"keep_costlier_than": -1}"#,
            "sample.keep_costlier_than",
            "dollars",
        ),
    ] {
        let error = load_settings_with_section(section).err().unwrap();
        assert!(
            error.starts_with(&format!("{path}: ")) && error.contains(expected),
            "{error}"
        );
    }
    assert!(load_settings("{}").err().unwrap().contains("at least one"));
    assert!(load_settings(" ").err().unwrap().contains("empty"));
}

#[test]
fn misplaced_secret_is_not_echoed() {
    for invalid_section in [
        INGEST_SECTION.replace("KEY", "glr_s3cret"),
        INGEST_SECTION.replace("g.example", "me:s3cret@g.example"),
    ] {
        assert!(
            !load_settings(&format!("{{{invalid_section}}}"))
                .err()
                .unwrap()
                .contains("s3cret")
        );
    }
}

#[test]
fn pattern_is_omitted_from_summary_and_errors() {
    assert!(
        !load_settings_with_section(r#""redact": {"patterns": ["s3cret"]}"#)
            .unwrap()
            .format_summary()
            .contains("s3cret")
    );
    assert!(
        !load_settings_with_section(r#""redact": {"patterns": ["(s3cret"]}"#)
            .err()
            .unwrap()
            .contains("s3cret")
    );
}

fn load_pattern(pattern: &str) -> Result<Settings, String> {
    load_settings_with_section(&format!(r#""redact": {}"#, json!({"patterns": [pattern]})))
}

fn load_hidden_value(value: &str) -> Result<Settings, String> {
    load_settings_with_section(&format!(
        r#""redact": {}"#,
        json!({"hide_content_for": {"tenant": [value]}})
    ))
}

#[test]
fn error_names_key_actual_and_expected() {
    for (section, expected) in [
        (
            r#""redact": {"content": false}"#,
            r#"redact.content: expected "keep" or "hide", got false"#,
        ),
        (
            r#""redact": {"content": null}"#,
            r#"redact.content: expected "keep" or "hide", got null"#,
        ),
        (
            r#""redact": {"secrets": "off"}"#,
            r#"redact.secrets: expected true or false, got "off""#,
        ),
        (
            r#""redact": [false]"#,
            "redact: expected an object, got a list",
        ),
        (
            r#""redact": {"personal": ["email, card"]}"#,
            r#"redact.personal[0]: expected "email" or "card", got "email, card""#,
        ),
        (
            r#""redact": {"hide_content_for": {"a": [7]}}"#,
            "redact.hide_content_for.a[0]: expected a string in quotes, got 7",
        ),
        (
            r#""sample": {"rate": 10}"#,
            "sample.rate: expected a fraction from 0 to 1, got 10",
        ),
        (
            r#""sample": {"rate": "10%"}"#,
            r#"sample.rate: expected a number, got "10%""#,
        ),
    ] {
        assert_eq!(load_settings_with_section(section).err().unwrap(), expected);
    }
}

#[test]
fn misplaced_secret_is_in_no_error() {
    const OWN_KEY: &str = "correct-horse-battery";
    for secret in [
        OWN_KEY,
        "glr_4kX9mQ2vTz7LpW1c",
        "0b6f1c52-9d1e-4c7a-8f33-5a1de9c07b42",
        r"ORD-\d+",
    ] {
        for sections in [
            json!({"sample": secret}),
            json!({"sample": {secret: 1}}),
            json!({"assemble": {"idle": secret}}),
            json!({"redact": {"personal": [secret]}}),
            json!({"redact": {"patterns": secret}}),
            json!({"redact": {"patterns": [{secret: 1}]}}),
        ] {
            let text = sections
                .to_string()
                .replacen('{', &format!("{{{INGEST_SECTION}, "), 1);
            let error = Settings::from_bytes(text.as_bytes(), |_| Some(OWN_KEY.into()))
                .err()
                .unwrap()
                .to_string();
            assert!(!error.contains(&secret[..4]), "{error}");
        }
    }
    assert!(
        !load_settings_with_section(r#""redact": {"patterns": [4111111111111111]}"#)
            .err()
            .unwrap()
            .contains("4111")
    );
    assert!(
        !load_settings(r#""s3cret""#)
            .err()
            .unwrap()
            .contains("s3cret")
    );
}

#[test]
fn invalid_utf8_is_refused() {
    let latin1 =
        b"{\"assemblers\": {\"cluster\": \"a\"}, \"redact\": {\"patterns\": [\"M\xfcller\"]}}";
    assert!(
        Settings::from_bytes(latin1, |_| None)
            .err()
            .unwrap()
            .message
            .contains("UTF-8")
    );
}

#[test]
fn duplicate_key_is_refused_at_any_depth() {
    for (section, path) in [
        (r#""redact": {"content": "hide"}, "redact": {}"#, "redact"),
        (
            r#""redact": {"content": "hide", "cont\u0065nt": "keep"}"#,
            "redact.content",
        ),
        (
            r#""redact": {"hide_content_for": {"a.b": ["c"], "a.b": []}}"#,
            "redact.hide_content_for.a.b",
        ),
        (
            r#""propagate": {"tags": {"a": {"header": "b", "header": "c"}}}"#,
            "propagate.tags.a.header",
        ),
    ] {
        let error = load_settings_with_section(section).err().unwrap();
        assert!(
            error.starts_with(&format!(
                "{path}: expected each key once, got a duplicate at line 1"
            )),
            "{error}"
        );
    }
}

#[test]
fn misspelled_pattern_is_refused_with_correction() {
    for (pattern, expected_hint) in [
        ("\u{8}s3cret\u{8}", r"write \\b"),
        ("s3cret\u{a0}1", r"\x{A0}"),
        ("s3cret\n", "final newline"),
        ("/s3cret/", "write PATTERN"),
        ("/s3cret[/]x\\/y/gim", "write (?im)PATTERN"),
        ("/s3cret/[0-9]+/i", "write (?i)PATTERN"),
        (r#"r"s3cret\d""#, "no quotes"),
        ("“s3cret”", "straight quotes"),
        (r"s3cret-\\d{8}", r"expected \d, got \\d"),
        (r"\\bs3cret\\b", r"expected \b, got \\b"),
        (r"s3cret\\.com", r"expected \., got \\."),
        ("s3cret[:digit:]+", "[[:digit:]]"),
        ("s3cret|$[0-9]+", "text after $"),
        ("(s3cret^2)", "before ^"),
        ("s3cret-$REGION", "expands no variable"),
        ("${s3cret}", "expands no variable"),
        ("%s3cret%", "expands no variable"),
    ] {
        let error = load_pattern(pattern)
            .err()
            .unwrap_or_else(|| panic!("expected an error for pattern {pattern:?}"));
        assert!(
            error.starts_with("redact.patterns[0]: ") && error.contains(expected_hint),
            "{pattern:?}: {error}"
        );
        assert!(!error.contains("s3cret"), "{error}");
    }
}

#[test]
fn valid_patterns_load() {
    for pattern in [
        r"\bPAT-[0-9]{6}\b",
        r"(?i)^ORD-\d+$",
        r"(?:^|,)a(?:,|$)b?",
        r"(?m)^a$\n^b",
        "a\nb",
        "(?x) a # comment\n",
        r"\$[0-9]+|[$]USD|\$\{[A-Z]+\}",
        r"/patients/[0-9]+/",
        r"/api/v1/ids",
        r"/home/\w+",
        r"[/]private/",
        r"C:\\Users\\bob\\data\\.*",
        r"CORP\\\w+",
        r"[[:alpha:][:digit:]]{8}",
    ] {
        assert_eq!(load_pattern(pattern).err(), None, "{pattern}");
    }
}

#[test]
fn variable_reference_is_refused_everywhere() {
    for reference in [
        "${env:CUSTOMER}",
        "${CUSTOMER:-acme}",
        "eu-${customer}",
        "$CUSTOMER",
        "$customer",
        "eu-$CUSTOMER",
        "$(CUSTOMER)",
        "$env:CUSTOMER",
        "{env:CUSTOMER}",
        "%CUSTOMER%",
        "eu-%CUSTOMER%",
        "%REQ(x-customer)%",
        "{{ .Values.customer }}",
        "<%= ENV['CUSTOMER'] %>",
    ] {
        let error = load_hidden_value(reference)
            .err()
            .unwrap_or_else(|| panic!("expected an error for variable reference {reference}"));
        assert!(
            error.contains("expands no variable") && error.contains(reference),
            "{error}"
        );
    }
    assert!(
        load_settings_with_section(r#""redact": {"hide_content_for": {"${TAG}": []}}"#)
            .err()
            .unwrap()
            .contains("expands no variable")
    );
    for literal in [
        "Ke$ha",
        "A$ 5",
        "100% Pure",
        "caf%C3%A9%20bar",
        "AT&T (US)",
        "team:eu",
    ] {
        assert_eq!(load_hidden_value(literal).err(), None, "{literal}");
    }
}

#[test]
fn hidden_value_that_cannot_match_is_refused() {
    for value in [
        "",
        " ",
        "acme-*",
        "^acme",
        "/acme/i",
        "[acme]",
        "\"acme\"",
        "“acme”",
        "acme\u{200b}",
    ] {
        let error = load_hidden_value(value)
            .err()
            .unwrap_or_else(|| panic!("expected an error for hidden value {value:?}"));
        assert!(
            error.starts_with("redact.hide_content_for.tenant[0]: expected "),
            "{error}"
        );
    }
}

#[test]
fn joined_hidden_value_also_lists_its_parts() {
    let settings = load_hidden_value(" Acme, Inc.;globex\n").unwrap();
    for expected in ["Acme", "globex", "Acme, Inc.;globex"] {
        assert!(
            settings.redact.hide_content_for["tenant"]
                .iter()
                .any(|value| value == expected),
            "{expected}"
        );
    }
}

#[test]
fn mistyped_hidden_tag_is_refused() {
    let load_tag = |name: &str| {
        let tags = json!({"glassray.customer": {"header": "x-customer"}});
        load_settings_with_section(&format!(
            r#""propagate": {{"tags": {tags}}}, "redact": {}"#,
            json!({"hide_content_for": {name: ["a"]}})
        ))
    };
    for name in [
        "glassray.custmer",
        "Glassray.Customer",
        "glassray_customer",
        "X-Customer",
    ] {
        assert!(
            load_tag(name)
                .err()
                .unwrap()
                .ends_with("`glassray.customer`"),
            "{name}"
        );
    }
    for name in ["", "user.id ", "patterns"] {
        assert!(
            load_tag(name)
                .err()
                .unwrap()
                .contains("expected a tag's name"),
            "{name}"
        );
    }
    for name in ["glassray.customer", "user.id"] {
        assert_eq!(load_tag(name).err(), None);
    }
}
