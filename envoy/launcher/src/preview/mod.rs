//! `wholetrace preview`: what the module would send for an OTLP file. It has no rule of its own: it
//! runs the module's code under variants of the settings, and compares the results.

mod changes;
mod config;
mod diff;
mod input;
mod matching;
mod pipeline;
mod report;
mod terminal;

use std::io::{self, BufWriter, ErrorKind, Read, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use config::PreviewConfig;
use serde_json::json;
use terminal::{escape_json, escape_text};
use wholetrace::config::Settings;
use wholetrace::otlp::batch::Batch;
use wholetrace::otlp::json_out;
use wholetrace::sharing::message::Message;

pub const AFTER_HELP: &str = "The settings are those of `wholetrace run`, such as \
                              WHOLETRACE_CONFIG_FILE. No key is needed. The exit status is 0 if \
                              all of FILE was read, 1 if the proxy would refuse a part of it, and \
                              2 for an invalid setting or a file with no usable span.";

#[derive(clap::Args)]
pub struct PreviewArguments {
    /// Print what would be sent, as one OTLP/JSON request
    #[arg(long)]
    json: bool,
    /// OTLP traces in JSON, JSON Lines or protobuf, plain or compressed with gzip or zstd. - is
    /// standard input
    file: PathBuf,
}

/// The exports of a file that the proxy would accept.
#[derive(Default)]
struct DecodedFile {
    batches: Vec<Batch>,
    /// Whether it would refuse another export, or reject a span.
    is_incomplete: bool,
}

/// Returns the exit status.
pub fn run_preview(arguments: &PreviewArguments) -> Result<i32> {
    let config = PreviewConfig::from_environment()?;
    let settings = config.load_settings(&[])?;
    let file_name = match arguments.file.to_string_lossy().as_ref() {
        "-" => "standard input".to_owned(),
        path => escape_text(path),
    };
    let file = decode_file(&arguments.file, &file_name, &settings).context(file_name)?;
    let redacted = file
        .batches
        .iter()
        .map(|batch| pipeline::redact_entries(batch.as_view().iter_entries(), &settings));
    let messages: Vec<_> = redacted.map(Message::from_batch).collect();
    let request = pipeline::assemble_request(&messages, &config, json!({}))?;

    let mut output = BufWriter::new(io::stdout().lock());
    let write_result = if arguments.json {
        write_json(&mut output, &request)
    } else {
        report::write_report(&mut output, &file.batches, &messages, &request, &config)
    };
    match write_result.and_then(|()| Ok(output.flush()?)) {
        // A broken pipe, as after `| head`, is not an error.
        Err(error)
            if error
                .downcast_ref::<io::Error>()
                .is_none_or(|error| error.kind() != ErrorKind::BrokenPipe) =>
        {
            Err(error)
        }
        _ => Ok(file.is_incomplete.into()),
    }
}

/// Logs each export that the proxy would refuse or repair, under `file_name`.
fn decode_file(path: &Path, file_name: &str, settings: &Settings) -> Result<DecodedFile> {
    let bytes = input::unpack_bytes(read_file(path)?.into())?;
    // The decoder's messages may quote the file.
    let log_warning = |message: String| log!("{file_name}: {}", escape_text(&message));
    let mut file = DecodedFile::default();
    for export in input::split_exports(&bytes)? {
        let decoded = export.and_then(|export| {
            let location = format!("the export at {}", export.location);
            let decoded = pipeline::decode_export(export.encoding, export.body, settings);
            Ok((
                decoded.with_context(|| format!("{location} would be refused"))?,
                location,
            ))
        });
        match decoded {
            Ok((decoded, location)) => {
                match (
                    decoded.rejections.span_count,
                    decoded.rejections.format_message(),
                ) {
                    (_, None) => {}
                    (0, Some(message)) => {
                        log_warning(format!("{location} would be repaired: {message}"))
                    }
                    (span_count, Some(message)) => {
                        log_warning(format!(
                            "{location} would have {span_count} of its spans rejected: {message}"
                        ));
                        file.is_incomplete = true;
                    }
                }
                file.batches.push(decoded.batch);
            }
            Err(error) => {
                log_warning(format!("{error:#}"));
                file.is_incomplete = true;
            }
        }
    }
    let has_spans = file
        .batches
        .iter()
        .any(|batch| batch.counts().span_count > 0);
    ensure!(
        has_spans || !file.is_incomplete,
        "no span would be accepted"
    );
    ensure!(
        has_spans,
        "it has no span; expected OTLP traces, with spans under resourceSpans[].scopeSpans[]"
    );
    Ok(file)
}

fn read_file(path: &Path) -> io::Result<Vec<u8>> {
    if path != Path::new("-") {
        return std::fs::read(path);
    }
    let mut bytes = Vec::new();
    io::stdin().read_to_end(&mut bytes)?;
    Ok(bytes)
}

fn write_json(output: &mut impl Write, request: &[u8]) -> Result<()> {
    if request.is_empty() {
        log!("no trace would be sent; run this without --json to see why");
    }
    let mut json = Vec::new();
    json_out::write_request(&mut json, request);
    Ok(writeln!(
        output,
        "{}",
        escape_json(&String::from_utf8_lossy(&json))
    )?)
}
