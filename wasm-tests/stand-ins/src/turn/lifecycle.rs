//! A turn, and its modification by a caller, a steering message or a cancellation.

use super::content::{add_content, build_messages};
use super::steps::OUTPUT_MESSAGES_KEY;
use super::{ContentFormat, RuntimeVersion};
use crate::otlp::{Id, Span, Status};

#[derive(Clone, Debug)]
pub struct Turn {
    pub session: String,
    pub id: String,
    /// The trace of the first span that is exported.
    pub trace_id: Id,
    /// In the order of export: the `invoke_agent` span is last.
    pub spans: Vec<Span>,
    pub(super) content: ContentFormat,
    pub(super) version: RuntimeVersion,
    /// The original root, saved when a later message modifies it.
    pub(super) first_root: Option<Span>,
}

pub(super) const INPUT_MESSAGES_KEY: &str = "gen_ai.input.messages";

impl Turn {
    pub fn root(&self) -> &Span {
        self.spans.last().expect("a turn has a root")
    }

    /// Every span but the root.
    pub fn steps(&self) -> &[Span] {
        &self.spans[..self.spans.len() - 1]
    }

    /// The same turn as a child of a caller's span.
    pub fn with_parent(mut self, parent: &Span) -> Self {
        self.move_to_trace(0, &parent.trace_id, &parent.span_id);
        self
    }

    /// The same turn, but it ends five minutes later.
    pub fn with_extended_duration(mut self) -> Self {
        self.root_mut().end_time_unix_nano += 300_000_000_000;
        self
    }

    /// The same turn, moved in time so that it ends at `nanos` since the Unix epoch.
    pub fn with_end_time(mut self, nanos: u64) -> Self {
        let end = self.root().end_time_unix_nano;
        for span in &mut self.spans {
            span.start_time_unix_nano = span.start_time_unix_nano + nanos - end;
            span.end_time_unix_nano = span.end_time_unix_nano + nanos - end;
        }
        self
    }

    /// A later message moves the exported spans from index `start_index` on into its trace, and the
    /// root under `parent_id`.
    pub fn apply_steering(&mut self, start_index: usize, trace_id: &[u8], parent_id: &[u8]) {
        self.save_first_root();
        self.move_to_trace(start_index, trace_id, parent_id);
    }

    /// A later message's text becomes the input of the exported root.
    pub fn set_root_input(&mut self, text: &str) {
        self.save_first_root();
        let content = self.content;
        self.root_mut()
            .attributes
            .retain(|pair| pair.key != INPUT_MESSAGES_KEY);
        add_content(
            self.root_mut(),
            content,
            INPUT_MESSAGES_KEY,
            build_messages("user", text),
        );
    }

    /// Ends the turn after its first `step_count` spans, with no answer and no status code. A
    /// subagent that is still running gets no span.
    pub fn cancel_after_steps(&mut self, step_count: usize) {
        self.spans.drain(step_count..self.spans.len() - 1);
        let end = self
            .steps()
            .last()
            .map_or(self.root().start_time_unix_nano, |step| {
                step.end_time_unix_nano
            });
        self.set_status("cancelled");
        let root = self.root_mut();
        root.attributes
            .retain(|pair| pair.key != OUTPUT_MESSAGES_KEY && pair.key != "error.type");
        root.status = Some(Status::default());
        root.end_time_unix_nano = end;
    }

    /// The trace id of the first message, which is propagated to tools and returned by reads.
    pub fn first_trace_id(&self) -> &Id {
        &self.first_root.as_ref().unwrap_or(self.root()).trace_id
    }

    /// The spans that a read of the log returns: the exported span ids, with the first message and
    /// its trace id.
    pub fn to_logged_spans(&self) -> Vec<Span> {
        let mut root = self.root().clone();
        if let Some(first_root) = &self.first_root {
            root.parent_span_id = first_root.parent_span_id.clone();
            root.attributes
                .retain(|pair| pair.key != INPUT_MESSAGES_KEY);
            root.attributes.extend(
                first_root
                    .attributes
                    .iter()
                    .filter(|pair| pair.key == INPUT_MESSAGES_KEY)
                    .cloned(),
            );
        }
        let spans = self.steps().iter().chain([&root]);
        spans
            .map(|span| Span {
                trace_id: self.first_trace_id().clone(),
                ..span.clone()
            })
            .collect()
    }

    pub(crate) fn move_to_trace(&mut self, start_index: usize, trace_id: &[u8], parent_id: &[u8]) {
        for span in &mut self.spans[start_index..] {
            span.trace_id = trace_id.into();
        }
        self.root_mut().parent_span_id = parent_id.into();
        self.trace_id = self.spans[0].trace_id.clone();
    }

    fn save_first_root(&mut self) {
        self.first_root = self.first_root.take().or_else(|| Some(self.root().clone()));
    }

    pub(super) fn root_mut(&mut self) -> &mut Span {
        self.spans.last_mut().expect("a turn has a root")
    }
}
