//! A stored trace, as Glassray reads it.

use std::collections::{HashMap, HashSet};

use opentelemetry_proto::tonic::common::v1::KeyValue;
use prost::Message;
use serde_json::Value;

use crate::otlp::{Export, Id, Span, get_scalar};

#[derive(Clone, Debug)]
pub struct StoredTrace {
    pub id: Id,
    /// Excludes the synthetic spans that shaping adds.
    pub spans: Vec<Span>,
    pub(super) protobuf_bytes: usize,
    pub synthetic_spans: Vec<Span>,
    /// The first span with no parent.
    root_id: Option<Id>,
    /// The attributes of its resources, in the order sent.
    pub resource_attributes: Vec<KeyValue>,
    /// The scope name of each span.
    scope_names: HashMap<Id, String>,
}

impl StoredTrace {
    pub(super) fn new(id: Id, export: Export) -> Self {
        let protobuf_bytes = export.encoded_len();
        let resources = export
            .resource_spans
            .iter()
            .flat_map(|group| &group.resource);
        let resources = resources
            .flat_map(|resource| resource.attributes.clone())
            .collect();
        let mut trace = Self {
            id,
            spans: Vec::new(),
            protobuf_bytes,
            synthetic_spans: Vec::new(),
            root_id: None,
            resource_attributes: resources,
            scope_names: HashMap::new(),
        };
        for scope in export
            .resource_spans
            .into_iter()
            .flat_map(|resource| resource.scope_spans)
        {
            let name = scope.scope.unwrap_or_default().name;
            trace.scope_names.extend(
                scope
                    .spans
                    .iter()
                    .map(|span| (span.span_id.clone(), name.clone())),
            );
            trace.spans.extend(scope.spans);
        }
        trace.root_id = trace
            .spans
            .iter()
            .find(|span| span.parent_span_id.is_empty())
            .map(|span| span.span_id.clone());
        trace.synthetic_spans = trace
            .spans
            .extract_if(.., |span| {
                !get_scalar(&span.attributes, "wholetrace.made").is_null()
            })
            .collect();
        trace
    }

    /// Appends the spans of `stored_trace` whose ids this push lacks.
    pub(super) fn merge_trace(&mut self, stored_trace: &Self) {
        let ids: HashSet<_> = self
            .iter_all_spans()
            .map(|span| span.span_id.clone())
            .collect();
        let is_kept = |span: &&Span| !ids.contains(&span.span_id);
        for span in stored_trace.iter_all_spans().filter(is_kept) {
            self.scope_names.insert(
                span.span_id.clone(),
                stored_trace.scope_names[&span.span_id].clone(),
            );
            if span.parent_span_id.is_empty() {
                self.root_id.get_or_insert_with(|| span.span_id.clone());
            }
        }
        self.spans
            .extend(stored_trace.spans.iter().filter(is_kept).cloned());
        self.synthetic_spans
            .extend(stored_trace.synthetic_spans.iter().filter(is_kept).cloned());
        self.resource_attributes
            .extend_from_slice(&stored_trace.resource_attributes);
    }

    /// Glassray also counts a span with no operation as an agent run if its name contains `agent`.
    pub fn count_agent_runs(&self) -> usize {
        let is_agent_run =
            |span: &&Span| match get_scalar(&span.attributes, "gen_ai.operation.name") {
                Value::Null => span.name.to_lowercase().contains("agent"),
                operation => operation == "invoke_agent",
            };
        self.iter_all_spans().filter(is_agent_run).count()
    }

    pub fn iter_all_spans(&self) -> impl Iterator<Item = &Span> {
        self.synthetic_spans.iter().chain(&self.spans)
    }

    pub fn collect_span_ids(&self) -> HashSet<&Id> {
        self.spans.iter().map(|span| &span.span_id).collect()
    }

    pub fn find_span(&self, span_id: &[u8]) -> Option<&Span> {
        self.iter_all_spans().find(|span| span.span_id == span_id)
    }

    /// The first span with no parent, which gives the trace its name, input, output and tags.
    pub fn root(&self) -> Option<&Span> {
        self.find_span(self.root_id.as_ref()?)
    }

    pub fn get_agent_name(&self) -> Value {
        let candidates = [
            self.get_tag("glassray.agent"),
            get_scalar(&self.resource_attributes, "glassray.agent"),
        ];
        candidates
            .into_iter()
            .find(|name| !name.is_null())
            .unwrap_or_else(|| get_scalar(&self.resource_attributes, "service.name"))
    }

    /// The input and output displayed for `span`. String-valued messages take precedence over plain
    /// text.
    pub fn get_displayed_io(span: &Span) -> [Value; 2] {
        ["input", "output"].map(|direction| {
            match get_scalar(&span.attributes, &format!("gen_ai.{direction}.messages")) {
                Value::Null => get_scalar(&span.attributes, &format!("{direction}.value")),
                messages => messages,
            }
        })
    }

    /// A scalar attribute of the root, or null.
    pub fn get_tag(&self, key: &str) -> Value {
        self.root()
            .map_or(Value::Null, |root| get_scalar(&root.attributes, key))
    }

    pub fn sum_cost(&self) -> f64 {
        self.iter_all_spans()
            .filter_map(|span| get_scalar(&span.attributes, "glassray.usage.cost").as_f64())
            .sum()
    }

    /// The edge spans, which the filter generates.
    pub fn list_edge_spans(&self) -> Vec<&Span> {
        self.spans
            .iter()
            .filter(|span| self.scope_names[&span.span_id] == "wholetrace")
            .collect()
    }
}
