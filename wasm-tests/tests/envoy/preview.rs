//! `wholetrace preview`.

use std::io::{Seek, Write};
use std::process::Command;

use harness::envoy::build_program_command;
use serde_json::{Value, json};
use stand_ins::glassray::{self, IngestOptions};
use stand_ins::otlp::{
    Export, JSON, Span, WireFormat, build_attributes, build_export, build_runtime_export,
    compress_gzip, to_hex, to_json,
};
use stand_ins::turn::{Turn, TurnGenerator, TurnShape};
use stand_ins::wait::wait_until;
use tempfile::NamedTempFile;

use crate::fixture::{Fixture, generate_tool_span, generate_turn};

const PASSWORD: &str = "n0t-a-real-passw0rd";

#[derive(Debug, PartialEq)]
struct Output {
    status: i32,
    stdout: String,
    stderr: String,
}

impl Output {
    /// Asserts that a line of stdout or stderr contains all of `substrings`.
    #[track_caller]
    fn assert_line(&self, substrings: &[&str]) {
        let mut lines = self.stdout.lines().chain(self.stderr.lines());
        let is_found =
            lines.any(|line| substrings.iter().all(|substring| line.contains(substring)));
        assert!(
            is_found,
            "no line has {substrings:?}:\n{}{}",
            self.stdout, self.stderr
        );
    }
}

fn write_temporary_file(bytes: impl AsRef<[u8]>) -> NamedTempFile {
    let mut file = NamedTempFile::new().unwrap();
    file.write_all(bytes.as_ref()).unwrap();
    file
}

fn run_command(command: &mut Command) -> Output {
    let output = command.output().unwrap();
    let [stdout, stderr] =
        [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    Output {
        status: output.status.code().unwrap(),
        stdout,
        stderr,
    }
}

/// Runs with no environment variable except the config file's.
fn run_preview(options: &[&str], config: Value, input: impl AsRef<[u8]>) -> Output {
    let config_file = write_temporary_file(config.to_string());
    let input_file = write_temporary_file(input);
    let mut command = build_program_command();
    command.env("WHOLETRACE_CONFIG_FILE", config_file.path());
    run_command(command.arg("preview").args(options).arg(input_file.path()))
}

fn to_json_lines(exports: &[Export]) -> String {
    exports
        .iter()
        .map(|export| to_json(export) + "\n")
        .collect()
}

/// A trace of one span that is not the Runtime's.
fn build_app_span(seed: u64, span_attributes: Value) -> Span {
    let span =
        TurnGenerator::new(seed).generate_child_span(generate_turn(seed).root(), "GET /orders");
    Span {
        parent_span_id: Vec::new(),
        attributes: build_attributes(span_attributes),
        ..span
    }
}

fn export_app_spans(spans: &[Span]) -> Export {
    build_export("shop", "shop.http", spans)
}

fn build_customer_turn(seed: u64, customer: &str, user_input: &str) -> Turn {
    let mut turn = TurnGenerator::new(seed).generate_turn(&TurnShape {
        user_input: user_input.into(),
        ..TurnShape::default()
    });
    turn.spans
        .last_mut()
        .unwrap()
        .attributes
        .extend(build_attributes(json!({"glassray.customer": customer})));
    turn
}

/// The `resourceSpans` of each JSON request in `requests`, sorted, since traces leave in any order.
fn list_resource_spans(requests: &[u8]) -> Vec<String> {
    let requests = serde_json::Deserializer::from_slice(requests).into_iter::<Value>();
    let groups = requests.flat_map(|request| {
        request.unwrap()["resourceSpans"]
            .as_array()
            .cloned()
            .unwrap_or_default()
    });
    let mut groups: Vec<_> = groups.map(|group| group.to_string()).collect();
    groups.sort();
    groups
}

#[tokio::test]
async fn json_output_matches_ingest_request() {
    let config = json!({
        "assemble": {"idle": "2s"},
        "ingest": {"encoding": "json"},
        "sample": {"rate": 0.7},
        "redact": {
            "personal": ["email"],
            "patterns": ["ORD-[0-9]+"],
            "hide_content_for": {"glassray.customer": ["acme"]},
        },
    });
    let config_file = write_temporary_file(config.to_string());
    let fixture = Fixture::start_with_ingest(
        IngestOptions {
            records_bodies: true,
            ..IngestOptions::default()
        },
        |launch| launch.with_env("WHOLETRACE_CONFIG_FILE", config_file.path().display()),
    )
    .await;

    let user_input = format!(
        "ORD-1234 for zoe@example.com, DB_PASSWORD={PASSWORD}, and {}",
        glassray::KEY
    );
    let mut turns: Vec<_> = (0..20)
        .map(|seed| build_customer_turn(seed, ["acme", "globex"][seed as usize % 2], &user_input))
        .collect();
    // Every fifth turn is steered into another trace, and every seventh never ends.
    for turn in turns.iter_mut().step_by(5) {
        turn.spans.last_mut().unwrap().trace_id.reverse();
    }
    let steps: Vec<_> = turns
        .iter()
        .flat_map(|turn| turn.steps().to_vec())
        .collect();
    let ended_turns = turns.iter().enumerate().filter(|(index, _)| index % 7 != 6);
    let roots: Vec<_> = ended_turns.map(|(_, turn)| turn.root().clone()).collect();
    let exports = [
        build_runtime_export(&steps),
        export_app_spans(&[generate_tool_span(&turns[1])]),
        build_runtime_export(&roots),
    ];
    let input = to_json_lines(&exports);
    for line in input.lines() {
        let call = fixture
            .envoy
            .build_call("POST", "/v1/traces")
            .with_header("content-type", JSON)
            .with_body(line.to_owned());
        assert_eq!(call.send_request().await.status, 200);
    }

    let input_file = write_temporary_file(&input);
    let mut command = build_program_command();
    command
        .env("WHOLETRACE_CONFIG_FILE", config_file.path())
        .env("GLASSRAY_API_KEY", glassray::KEY);
    let output = run_command(command.args(["preview", "--json"]).arg(input_file.path()));
    assert_eq!((output.status, output.stderr.as_str()), (0, ""));
    wait_until("every trace to be sent or sampled out", async || {
        let held_status = &fixture.envoy.get_status().await["held"];
        held_status["waiting"] == 0 && held_status["spans"] == held_status["skipped_spans"]
    })
    .await;
    let store = fixture.ingest.lock_store();
    assert_eq!(
        list_resource_spans(output.stdout.as_bytes()),
        list_resource_spans(&store.received_bytes)
    );

    assert!(
        (5..20).contains(&store.traces.len()),
        "{} traces",
        store.traces.len()
    );
    for expected in [
        "[REDACTED] for [REDACTED], DB_PASSWORD=[REDACTED], and [REDACTED]",
        "provisional",
    ] {
        assert!(output.stdout.contains(expected), "{expected}");
    }
}

#[test]
fn report_names_rule_of_each_change() {
    let long_text = format!("{0} ORD-77 {0} ORD-78 {0}", "lorem ipsum ".repeat(100));
    let mut span = build_app_span(
        1,
        json!({"db.password": PASSWORD, "note": "zoe@example.com has SKU-9", "log": long_text, "region": "eu"}),
    );
    span.events.push(Default::default());
    span.events[0].attributes = build_attributes(json!({"order": {"id": "ORD-12"}}));
    let mut app_export = export_app_spans(&[span]);
    app_export.resource_spans[0]
        .resource
        .as_mut()
        .unwrap()
        .attributes
        .extend(build_attributes(json!({"api_key": PASSWORD})));
    let input = to_json_lines(&[
        app_export,
        build_runtime_export(&generate_turn(2).spans),
        build_runtime_export(generate_turn(3).steps()),
    ]);

    let config = json!({"redact": {"personal": ["card", "email"], "patterns": ["ORD-[0-9]+", "SKU-[0-9]+"]}});
    let output = run_preview(&[], config, input);
    assert_eq!((output.status, output.stderr.as_str()), (0, ""));
    for line in [
        r#"[redact.secrets] changes attributes["db.password"] = "[REDACTED]""#,
        r#"[redact.secrets] changes resource.attributes["api_key"] = "[REDACTED]""#,
        r#"[redact.personal: email, redact.patterns[1]] changes attributes["note"] = "[REDACTED] has [REDACTED]""#,
        r#"[redact.patterns[0]] changes events[0].attributes["order"] = {"id":"[REDACTED]"}"#,
        r#"[shaping] adds attributes["input.value"] = "Où en est mon colis ? 📦""#,
        r#""invoke_agent" is added [shaping]"#,
        "12 of 12 spans would be sent, in 3 traces. Redaction changes 5 values",
    ] {
        output.assert_line(&[line]);
    }
    let log_line = output
        .stdout
        .lines()
        .find(|line| line.contains(r#"attributes["log"]"#))
        .unwrap();
    assert!(
        log_line.len() < 300 && log_line.matches("[REDACTED]").count() == 2,
        "{log_line}"
    );
    for forbidden_text in [PASSWORD, "zoe@", "ORD-", "region"] {
        assert!(!output.stdout.contains(forbidden_text), "{forbidden_text}");
    }
}

#[test]
fn report_attributes_hidden_content() {
    let turns = [
        build_customer_turn(1, "acme", "a private question"),
        build_customer_turn(2, "globex", "a public one"),
    ];
    let input = to_json_lines(
        &turns
            .each_ref()
            .map(|turn| build_runtime_export(&turn.spans)),
    );

    let by_tag_output = run_preview(
        &[],
        json!({"redact": {"hide_content_for": {"glassray.customer": ["acme"]}}}),
        &input,
    );
    let (acme_trace, globex_trace) = by_tag_output
        .stdout
        .split_once(&format!("trace {}", to_hex(&turns[1].trace_id)))
        .unwrap();
    assert!(
        acme_trace
            .contains(r#"[redact.hide_content_for] changes attributes["gen_ai.input.messages"]"#)
    );
    assert!(!acme_trace.contains("a private question"), "{acme_trace}");
    assert!(
        globex_trace.contains("a public one") && !globex_trace.contains("[redact"),
        "{globex_trace}"
    );

    let hide_all_output = run_preview(&[], json!({"redact": {"content": "hide"}}), &input);
    hide_all_output.assert_line(&[
        r#"[redact.content] changes attributes["gen_ai.input.messages"] = "[REDACTED]""#,
    ]);
    assert!(!hide_all_output.stdout.contains("a public one"));
}

#[test]
fn report_gives_cause_of_unsent_spans() {
    let failed_turn = TurnGenerator::new(1).generate_turn(&TurnShape {
        is_failed: true,
        ..TurnShape::default()
    });
    let sampled_turn = generate_turn(2);
    let probe_span = build_app_span(3, json!({}));
    let input = to_json_lines(&[
        build_runtime_export(&failed_turn.spans),
        build_runtime_export(&failed_turn.spans[..1]),
        build_runtime_export(&sampled_turn.spans),
        export_app_spans(std::slice::from_ref(&probe_span)),
    ]);
    let config = json!({"sample": {"rate": 0}, "ingest": {"only_agent_traces": true}});
    let output = run_preview(&[], config.clone(), input);
    assert_eq!(output.status, 0);
    output.assert_line(&[&to_hex(&failed_turn.trace_id), "spans sent"]);
    output.assert_line(&[
        &to_hex(&failed_turn.trace_id),
        "1 span not sent",
        "another copy",
    ]);
    output.assert_line(&[
        &to_hex(&sampled_turn.trace_id),
        "6 spans not sent",
        "sample.rate=0",
    ]);
    output.assert_line(&[
        &to_hex(&probe_span.trace_id),
        "1 span not sent",
        "ingest.only_agent_traces",
    ]);

    let empty_output = run_preview(
        &["--json"],
        config,
        to_json(&build_runtime_export(&sampled_turn.spans)),
    );
    assert_eq!(
        (empty_output.status, empty_output.stdout.as_str()),
        (0, "{}\n")
    );
    empty_output.assert_line(&["no trace would be sent"]);
}

#[test]
fn report_lists_trimmed_span_once() {
    let mut turn = generate_turn(1);
    turn.spans[1]
        .attributes
        .extend(build_attributes(json!({"page": "x".repeat(17 << 20)})));
    let output = run_preview(
        &[],
        json!({}),
        WireFormat::Protobuf.encode_export(&build_runtime_export(&turn.spans)),
    );
    output.assert_line(&[&to_hex(&turn.trace_id), "6 spans sent"]);
    output.assert_line(&[r#"[shaping] adds attributes["wholetrace.trimmed"]"#]);
}

#[test]
fn file_formats_give_same_request() {
    let turn = generate_turn(1);
    let exports = [
        build_runtime_export(turn.steps()),
        build_runtime_export(std::slice::from_ref(turn.root())),
    ];
    let json_lines = to_json_lines(&exports);
    let expected = run_preview(&["--json"], json!({}), &json_lines);
    assert_eq!((expected.status, expected.stderr.as_str()), (0, ""));
    assert!(
        turn.spans
            .iter()
            .all(|span| expected.stdout.contains(&to_hex(&span.span_id)))
    );

    let indented_json: String = exports
        .iter()
        .map(|export| format!("\n{:#}", json!(export)))
        .collect();
    let json_with_bom = format!("\u{feff}{}", json_lines.replace('\n', "\r\n\r\n"));
    let encode_exports = |format: WireFormat| {
        exports
            .each_ref()
            .map(|export| format.encode_export(export))
    };
    let prefix_lengths = |format| {
        encode_exports(format)
            .map(|body| [&(body.len() as u32).to_be_bytes(), &body[..]].concat())
            .concat()
    };
    for (name, input) in [
        (
            "one JSON request",
            WireFormat::Json.encode_export(&build_runtime_export(&turn.spans)),
        ),
        ("indented JSON", indented_json.into()),
        ("a JSON array", json!(exports).to_string().into()),
        (
            "JSON with no separator",
            encode_exports(WireFormat::Json).concat(),
        ),
        (
            "JSON Lines with metrics",
            format!("{{\"resourceMetrics\":[{{}}]}}\n{json_lines}").into(),
        ),
        ("UTF-8 with a BOM", json_with_bom.clone().into()),
        (
            "UTF-16LE",
            json_with_bom
                .encode_utf16()
                .flat_map(u16::to_le_bytes)
                .collect(),
        ),
        (
            "UTF-16BE",
            json_with_bom
                .encode_utf16()
                .flat_map(u16::to_be_bytes)
                .collect(),
        ),
        ("gzip with a BOM", compress_gzip(json_with_bom.as_bytes())),
        ("protobuf", encode_exports(WireFormat::Protobuf).concat()),
        (
            "protobuf in two gzip members",
            encode_exports(WireFormat::ProtobufGzip).concat(),
        ),
        ("protobuf records", prefix_lengths(WireFormat::Protobuf)),
        (
            "compressed JSON records",
            prefix_lengths(WireFormat::JsonGzip),
        ),
    ] {
        let output = run_preview(&["--json"], json!({}), input);
        assert_eq!((output.status, output.stderr.as_str()), (0, ""), "{name}");
        // Some formats encode default values explicitly, and the module preserves them.
        let parse_request =
            |output: &Output| serde_json::from_str::<Export>(&output.stdout).unwrap();
        assert_eq!(parse_request(&output), parse_request(&expected), "{name}");
    }

    let mut stdin = write_temporary_file(&json_lines).into_file();
    stdin.rewind().unwrap();
    assert_eq!(
        run_command(
            build_program_command()
                .args(["preview", "--json", "-"])
                .stdin(stdin)
        ),
        expected
    );
}

#[test]
fn invalid_export_is_skipped_alone() {
    let lines = [1, 2, 3].map(|seed| to_json(&build_runtime_export(&generate_turn(seed).spans)));
    let json_without_id = to_json(&export_app_spans(&[Span {
        span_id: Vec::new(),
        ..build_app_span(4, json!({}))
    }]));
    let input = format!(
        "# A comment\n{}\n{}\n{}\n{json_without_id}\n",
        lines[0],
        &lines[1][..200],
        lines[2]
    );
    let output = run_preview(&[], json!({}), input);
    assert_eq!(output.status, 1);
    output.assert_line(&["line 1 would be refused", "expected an object"]);
    output.assert_line(&["line 3 would be refused", "EOF"]);
    output.assert_line(&["line 5 would have 1 of its spans rejected"]);
    output.assert_line(&["12 of 12 spans would be sent, in 2 traces"]);

    let small_export = to_json(&export_app_spans(&[build_app_span(4, json!({}))]));
    let output = run_preview(
        &[],
        json!({"receive": {"max_body": "1KiB"}}),
        format!("{}\n{small_export}", lines[0]),
    );
    assert_eq!(output.status, 1);
    output.assert_line(&["line 1 would be refused", "receive.max_body"]);
}

#[test]
fn invalid_input_error_names_cause() {
    let protobuf =
        WireFormat::Protobuf.encode_export(&build_runtime_export(&generate_turn(1).spans));
    for (input, cause) in [
        (&b" \n"[..], "it is empty"),
        (b"trace_id,name\n", "expected OTLP traces"),
        (br#"{"resourceLogs": []}"#, "it has no span"),
        (&protobuf[..protobuf.len() / 2], "not an OTLP trace export"),
        (&compress_gzip(&protobuf)[..100], "does not decompress"),
        (b"\0\0\x01\0short", "4-byte length"),
    ] {
        let output = run_preview(&[], json!({}), input);
        assert_eq!((output.status, output.stdout.as_str()), (2, ""), "{cause}");
        output.assert_line(&[cause]);
    }
    let invalid_config_output = run_preview(&[], json!({"redact": {"patterns": ["("]}}), &protobuf);
    assert_eq!(
        (
            invalid_config_output.status,
            invalid_config_output.stdout.as_str()
        ),
        (2, "")
    );
    invalid_config_output.assert_line(&["WHOLETRACE_CONFIG_FILE", "redact.patterns"]);
    run_command(build_program_command().args(["preview", "/no/such/file.json"]))
        .assert_line(&["/no/such/file.json", "No such file"]);
}

#[test]
fn control_characters_are_escaped() {
    const TEXT: &str = "a\x1b[2J\r\nb\u{9b}1m\x7f\u{202e}c";
    let mut span = build_app_span(1, json!({TEXT: format!("{TEXT} password={PASSWORD}")}));
    span.name = TEXT.into();
    let input = to_json(&export_app_spans(&[span]));

    let report = run_preview(&[], json!({}), &input);
    let escaped_text = r"a\u{1b}[2J\r\nb\u{9b}1m\u{7f}\u{202e}c";
    report.assert_line(&["trace", escaped_text]);
    report.assert_line(&[&format!(
        r#"attributes["{escaped_text}"] = "{escaped_text} password=[REDACTED]""#
    )]);
    let request = run_preview(&["--json"], json!({}), &input);
    let parsed_request: Value = request.stdout.parse().unwrap();
    assert_eq!(
        parsed_request["resourceSpans"][0]["scopeSpans"][0]["spans"][0]["name"],
        TEXT
    );
    for output in [report, request] {
        assert!(
            !output
                .stdout
                .contains(|character: char| character.is_control() && character != '\n')
        );
    }
}
