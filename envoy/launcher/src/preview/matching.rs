//! Pairs the spans of a request with the spans of the file that they came from.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, anyhow};
use wholetrace::ids::{Id, SpanId, TraceId};
use wholetrace::otlp::batch::{Batch, BatchView};
use wholetrace::otlp::span::{SpanHeader, SpanKey};
use wholetrace::otlp::{self, Encoding};
use wholetrace::sharing::message::{Message, Payload};

/// A span at one stage, with its resource and its scope, in protobuf.
#[derive(Clone, Copy, PartialEq)]
pub struct SpanVersion<'a> {
    pub key: SpanKey,
    pub resource: &'a [u8],
    pub scope: &'a [u8],
    pub span: &'a [u8],
}

pub struct InputSpan<'a> {
    pub decoded: SpanVersion<'a>,
    pub redacted: SpanVersion<'a>,
}

/// A span's id, kind and end time. Shaping changes none of them, and they distinguish two copies of
/// a span.
type SpanIdentity = (SpanId, u64, u64);

/// The spans of the file, in its order.
pub struct InputSpans<'a> {
    pub spans: Vec<InputSpan<'a>>,
    indexes: BTreeMap<(SpanIdentity, TraceId), usize>,
}

impl<'a> InputSpans<'a> {
    /// Each of `messages` is the redacted copy of one of `batches`.
    pub fn new(batches: &'a [Batch], messages: &'a [Message]) -> Self {
        let decoded = batches.iter().flat_map(|batch| list_spans(batch.as_view()));
        let redacted =
            messages
                .iter()
                .flat_map(|message| match Message::decode_payload(&message.bytes) {
                    (Some(Payload::Spans(batch)), _) => list_spans(batch),
                    _ => list_spans(BatchView(&[])),
                });
        let spans: Vec<_> = decoded
            .zip(redacted)
            .map(|(decoded, redacted)| InputSpan { decoded, redacted })
            .collect();
        let mut indexes = BTreeMap::new();
        for (index, InputSpan { decoded, .. }) in spans.iter().enumerate() {
            // The store gives the second id to a server's span that shares its id with the
            // client's.
            for id in [decoded.key.id, decoded.key.id.derive_server_span_id()] {
                indexes
                    .entry((identify_span(id, decoded.span), decoded.key.trace))
                    .or_insert(index);
            }
        }
        Self { spans, indexes }
    }

    /// The index of the span that `sent` came from. `None` if shaping synthesized it.
    pub fn find_source(&self, sent: &SpanVersion<'_>) -> Option<usize> {
        let identity = identify_span(sent.key.id, sent.span);
        // A steered turn and a continuation id change the trace id.
        let find_in_any_trace = || {
            let ((found_identity, _), index) =
                self.indexes.range((identity, Id([0; 16]))..).next()?;
            (*found_identity == identity).then_some(index)
        };
        self.indexes
            .get(&(identity, sent.key.trace))
            .or_else(find_in_any_trace)
            .copied()
    }

    /// The ids in the file of the spans that `sent` has.
    pub fn collect_source_ids(&self, sent: &Batch) -> BTreeSet<(TraceId, SpanId)> {
        let sources = list_spans(sent.as_view()).filter_map(|span| self.find_source(&span));
        sources
            .map(|index| self.spans[index].decoded.key)
            .map(|key| (key.trace, key.id))
            .collect()
    }
}

fn identify_span(id: SpanId, span: &[u8]) -> SpanIdentity {
    let header = SpanHeader::parse(span);
    (id, header.kind, header.end_nanos)
}

fn list_spans(batch: BatchView<'_>) -> impl Iterator<Item = SpanVersion<'_>> {
    batch
        .iter_spans()
        .map(|(resource, scope, key, span)| SpanVersion {
            key,
            resource,
            scope,
            span,
        })
}

/// The last copy of each span, since a trace near the size limit is pushed more than once.
pub fn list_latest_spans(sent: &Batch) -> Vec<SpanVersion<'_>> {
    let mut seen_ids = BTreeSet::new();
    let mut spans: Vec<_> = list_spans(sent.as_view()).collect();
    spans.reverse();
    spans.retain(|span| seen_ids.insert((span.key.trace, span.key.id)));
    spans.reverse();
    spans
}

pub fn decode_request(request: &[u8]) -> Result<Batch> {
    let decoded = otlp::decode_export(Encoding::Protobuf, request, usize::MAX);
    Ok(decoded
        .map_err(|error| anyhow!("the assembler's request does not decode: {error:?}"))?
        .batch)
}

pub fn group_by_trace<'a>(
    spans: impl IntoIterator<Item = SpanVersion<'a>>,
) -> BTreeMap<TraceId, Vec<SpanVersion<'a>>> {
    let mut traces: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for span in spans {
        traces.entry(span.key.trace).or_default().push(span);
    }
    traces
}
