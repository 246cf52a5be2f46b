//! Runs the module's decoder, redaction and assembler, with a virtual clock and an ingest that
//! accepts every request.

use std::borrow::Cow;
use std::time::SystemTime;

use anyhow::{Result, anyhow, bail};
use serde_json::{Value, json};
use wholetrace::assembler::Assembler;
use wholetrace::budget::Budget;
use wholetrace::config::Settings;
use wholetrace::http::Response;
use wholetrace::metrics::MetricBuffer;
use wholetrace::otlp::batch::{Batch, BatchEntry};
use wholetrace::otlp::{self, DecodedExport, Encoding};
use wholetrace::receiver::{Endpoint, Request, RequestError};
use wholetrace::redaction;
use wholetrace::sharing::ledger::Ledger;
use wholetrace::sharing::message::Message;
use wholetrace::time::Instant;

use super::config::PreviewConfig;

/// Decodes one export, or says why the proxy would refuse it.
pub fn decode_export(
    encoding: Encoding,
    body: Cow<'_, [u8]>,
    settings: &Settings,
) -> Result<DecodedExport> {
    let (request, _) = Request::from_headers(Endpoint::Export, &[], settings);
    let to_error = |error: RequestError| anyhow!(error.describe_error(settings));
    request.check_size(body.len(), settings).map_err(to_error)?;
    otlp::decode_export(encoding, body, Budget::from_settings(settings).span_bytes)
        .map_err(|error| to_error(error.into()))
}

/// A redacted copy, which has the same spans in the same order.
pub fn redact_entries<'a>(
    entries: impl IntoIterator<Item = BatchEntry<'a>>,
    settings: &Settings,
) -> Batch {
    let mut batch = Batch::default();
    for entry in entries {
        match entry {
            BatchEntry::Resource(bytes) => batch.push_resource(bytes),
            BatchEntry::Scope(bytes) => batch.push_scope(bytes),
            BatchEntry::Span(key, bytes) => batch.push_span(key, bytes),
        }
    }
    redaction::redact_batch(batch, settings, &mut MetricBuffer::default())
}

/// Returns the assembler's requests for `messages`, joined into one protobuf request.
/// `patch` is a JSON merge patch for the configuration.
pub fn assemble_request(
    messages: &[Message],
    config: &PreviewConfig,
    patch: Value,
) -> Result<Vec<u8>> {
    let offline = json!({
        "ingest": {"encoding": "protobuf", "compression": "none"},
        // With `settle` equal to `idle`, all traces are due at once, and none is pushed early as
        // overdue.
        "assemble": {"settle": "15m", "idle": "15m", "retain": "15m", "memory": "768MiB"},
        "runtime": null,
        "assemblers": null,
        "journal": null,
    });
    let settings = config.load_settings(&[offline, patch])?;
    let mut assembler = Assembler::new(settings.clone(), 0);
    // A process that started before every span, so that no trace gets a continuation id for its
    // age.
    let ledger = Ledger::default();
    let now = Instant(SystemTime::UNIX_EPOCH.elapsed()?.as_millis().try_into()?);
    assembler.observe_ledger(&ledger);
    for message in messages {
        assembler.handle_message(&message.bytes, now);
    }
    if assembler.count_unevictable_bytes()
        > Budget::from_settings(&settings).get_early_send_threshold()
    {
        bail!("it has more spans than an assembler can hold at once; divide the file");
    }

    let now = now + settings.assemble.idle.0;
    let mut request = Vec::new();
    loop {
        let mut has_more = assembler.handle_timeout(&ledger, now);
        while let Some((call_id, call)) = assembler.poll_call(now) {
            request.extend_from_slice(&call.body);
            assembler.handle_response(
                call_id,
                Response {
                    status: 200,
                    ..Response::default()
                },
                now,
            );
            has_more = true;
        }
        if !has_more && !assembler.has_pushes_to_plan() {
            return Ok(request);
        }
    }
}
