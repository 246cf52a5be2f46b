//! The text output: each trace that would be sent with its changes, then what would not be sent,
//! then the totals.

use std::collections::BTreeSet;
use std::fmt;
use std::io::{self, Write};

use anyhow::Result;
use serde_json::{Value, json};
use wholetrace::ids::TraceId;
use wholetrace::otlp::batch::Batch;
use wholetrace::otlp::span::{Role, SpanHeader};
use wholetrace::sharing::message::Message;

use super::changes::{SpanComponent, ValueChange, list_changes};
use super::config::{PreviewConfig, RedactionRule};
use super::diff::Operation;
use super::matching::{InputSpans, SpanVersion, decode_request, group_by_trace, list_latest_spans};
use super::pipeline::assemble_request;
use super::terminal::{escape_text, truncate_value};

/// `messages` are the redacted copies of `batches`, and `request` is the assembler's output for
/// them.
pub fn write_report(
    output: impl Write,
    batches: &[Batch],
    messages: &[Message],
    request: &[u8],
    config: &PreviewConfig,
) -> Result<()> {
    let settings = config.load_settings(&[])?;
    let assemble_with = |patch| decode_request(&assemble_request(messages, config, patch)?);
    let inputs = InputSpans::new(batches, messages);
    let mut report = Report {
        output,
        inputs: &inputs,
        rules: config.list_rules(&settings)?,
        is_sent: vec![false; inputs.spans.len()],
        redacted_count: 0,
        shaped_count: 0,
    };

    // `hide_content_for` applies to the traces that differ without it.
    let tag_rule = config.load_tag_rule()?;
    let unhidden = (!settings.redact.hide_content_for.is_empty())
        .then(|| assemble_with(json!({"redact": {"hide_content_for": null}})))
        .transpose()?;
    let unhidden_traces = unhidden
        .as_ref()
        .map(|batch| group_by_trace(list_latest_spans(batch)));
    let sent = decode_request(request)?;
    let mut traces = Vec::from_iter(group_by_trace(list_latest_spans(&sent)));
    traces.sort_by_cached_key(|(_, spans)| {
        spans
            .iter()
            .filter_map(|span| inputs.find_source(span))
            .min()
    });
    for (id, spans) in &traces {
        let is_hidden = unhidden_traces
            .as_ref()
            .is_some_and(|unhidden| unhidden.get(id) != Some(spans));
        report.write_trace(*id, spans, is_hidden.then_some(&tag_rule))?;
    }

    let unsent_count = report.is_sent.iter().filter(|is_sent| !**is_sent).count();
    if unsent_count > 0 {
        report.write_unsent_spans(&sent, settings.sample.rate, assemble_with)?;
    }
    let Report {
        redacted_count,
        shaped_count,
        ..
    } = report;
    Ok(report.write_line(format_args!(
        "{} of {} would be sent, in {}. Redaction changes {}, and shaping {shaped_count}.",
        inputs.spans.len() - unsent_count,
        format_count(inputs.spans.len(), "span"),
        format_count(traces.len(), "trace"),
        format_count(redacted_count, "value"),
    ))?)
}

struct Report<'a, W> {
    output: W,
    inputs: &'a InputSpans<'a>,
    rules: Vec<RedactionRule>,
    /// For each of `inputs`, whether a trace that was written has it.
    is_sent: Vec<bool>,
    redacted_count: usize,
    shaped_count: usize,
}

impl<W: Write> Report<'_, W> {
    /// All output passes here, since most lines have a span's text.
    fn write_line(&mut self, line: fmt::Arguments<'_>) -> io::Result<()> {
        writeln!(self.output, "{}", escape_text(&line.to_string()))
    }

    fn write_trace(
        &mut self,
        id: TraceId,
        spans: &[SpanVersion<'_>],
        tag_rule: Option<&RedactionRule>,
    ) -> io::Result<()> {
        let span_count = format_count(spans.len(), "span");
        self.write_line(format_args!(
            "trace {id} {}: {span_count} sent",
            format_trace_name(spans)
        ))?;
        if tag_rule.is_some() {
            let cause =
                "a tag in redact.hide_content_for has a listed value, or the file does not give it";
            self.write_line(format_args!("  content is hidden: {cause}"))?;
        }
        // The spans of an export share their resource and their scope, which are listed once.
        let mut listed_parts = BTreeSet::new();
        for sent in spans {
            let span_heading = format!("span {} {}", sent.key.id, format_span_name(sent));
            let Some(index) = self.inputs.find_source(sent) else {
                self.write_line(format_args!("  {span_heading} is added [shaping]"))?;
                continue;
            };
            self.is_sent[index] = true;
            let input = &self.inputs.spans[index];
            for (part, prefix) in [
                (SpanComponent::Resource, "resource of "),
                (SpanComponent::Scope, "scope of "),
                (SpanComponent::Span, ""),
            ] {
                if !listed_parts.insert(part.select_bytes(&input.decoded).as_ptr()) {
                    continue;
                }
                let changes = list_changes(part, input, sent, &self.rules, tag_rule);
                if !changes.is_empty() {
                    self.write_line(format_args!("  {prefix}{span_heading}"))?;
                }
                for change in changes {
                    self.write_change(change)?;
                }
            }
        }
        self.write_line(format_args!(""))
    }

    fn write_change(
        &mut self,
        ValueChange {
            rule_names,
            operation,
            path,
            value,
        }: ValueChange,
    ) -> io::Result<()> {
        match rule_names {
            Some(_) => self.redacted_count += 1,
            None => self.shaped_count += 1,
        }
        let rule_names = rule_names.as_deref().unwrap_or("shaping");
        let verb = match operation {
            Operation::Changed => "changes",
            Operation::Added => "adds",
            Operation::Removed => "removes",
        };
        let value = value.map(|value| format!(" = {value}")).unwrap_or_default();
        self.write_line(format_args!(
            "    [{rule_names}] {verb} {}{value}",
            truncate_value(&path)
        ))
    }

    /// Finds each cause by assembling again with one more filter turned off.
    fn write_unsent_spans(
        &mut self,
        sent: &Batch,
        rate: f64,
        assemble_with: impl Fn(Value) -> Result<Batch>,
    ) -> Result<()> {
        let inputs = self.inputs;
        let causes = [
            (None, "the file has another copy, which is sent".to_owned()),
            (
                Some(json!({"sample": null})),
                format!("sampled out (sample.rate={rate})"),
            ),
            (
                Some(json!({"sample": null, "ingest": {"only_agent_traces": false}})),
                "no span has a gen_ai attribute (ingest.only_agent_traces)".into(),
            ),
        ];
        let unsent = inputs
            .spans
            .iter()
            .zip(&self.is_sent)
            .filter(|(_, is_sent)| !**is_sent);
        let mut unexplained: Vec<_> = unsent.map(|(input, _)| input.redacted).collect();
        for (patch, cause) in causes {
            let ids = match patch {
                _ if unexplained.is_empty() => break,
                Some(patch) => inputs.collect_source_ids(&assemble_with(patch)?),
                None => inputs.collect_source_ids(sent),
            };
            let explained =
                unexplained.extract_if(.., |span| ids.contains(&(span.key.trace, span.key.id)));
            self.write_unsent_traces(explained, &cause)?;
        }
        let (edge_spans, large_spans) = unexplained
            .into_iter()
            .partition::<Vec<_>, _>(|span| span.key.role == Role::Edge);
        self.write_unsent_traces(
            edge_spans,
            "an edge span is sent only with an exported span",
        )?;
        self.write_unsent_traces(large_spans, "over the ingest's size limit")?;
        Ok(self.write_line(format_args!(""))?)
    }

    fn write_unsent_traces<'a>(
        &mut self,
        spans: impl IntoIterator<Item = SpanVersion<'a>>,
        cause: &str,
    ) -> io::Result<()> {
        for (id, spans) in group_by_trace(spans) {
            let span_count = format_count(spans.len(), "span");
            self.write_line(format_args!(
                "trace {id} {}: {span_count} not sent: {cause}",
                format_trace_name(&spans)
            ))?;
        }
        Ok(())
    }
}

fn format_span_name(span: &SpanVersion<'_>) -> String {
    format!(
        "\"{}\"",
        truncate_value(&String::from_utf8_lossy(SpanHeader::parse(span.span).name))
    )
}

/// Returns the name of the root, or else of a turn's root.
fn format_trace_name(spans: &[SpanVersion<'_>]) -> String {
    let root = spans.iter().min_by_key(|span| {
        (
            SpanHeader::parse(span.span).parent_id.is_some(),
            span.key.role != Role::TurnRoot,
        )
    });
    root.map(format_span_name).unwrap_or_default()
}

fn format_count(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}
