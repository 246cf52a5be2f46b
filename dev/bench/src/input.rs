//! Exports, encoded before the measurement starts. Every subject is sent the same bytes.

use std::collections::HashMap;
use std::time::Duration;

use bytes::Bytes;
use serde_json::json;
use stand_ins::otlp::{self, Span, build_attributes, build_runtime_export};
use stand_ins::turn::{Turn, TurnGenerator, TurnShape};

use crate::content::Excerpts;
use crate::sink::{SpanIdsByTrace, group_by_trace};

/// The Runtime's batch size.
pub const BATCH_SIZE: usize = 512;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum WireFormat {
    Json,
    Protobuf,
    Gzip,
    Zstd,
    Grpc,
}

impl WireFormat {
    pub fn to_otlp_format(self) -> otlp::WireFormat {
        match self {
            Self::Json => otlp::WireFormat::Json,
            Self::Gzip => otlp::WireFormat::ProtobufGzip,
            Self::Protobuf | Self::Zstd | Self::Grpc => otlp::WireFormat::Protobuf,
        }
    }

    pub fn encode_spans(self, spans: &[Span]) -> Bytes {
        let body = self
            .to_otlp_format()
            .encode_export(&build_runtime_export(spans));
        match self {
            Self::Zstd => zstd::encode_all(&body[..], 0)
                .expect("zstd compression failed")
                .into(),
            Self::Grpc => [&[0][..], &(body.len() as u32).to_be_bytes(), &body]
                .concat()
                .into(),
            _ => body.into(),
        }
    }
}

/// The content of messages and tool results.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ContentKind {
    Short,
    /// 16 KiB of random letters in each model call, which hardly compress.
    Letters,
    /// Prose and code of mixed sizes.
    Excerpts,
}

/// Concurrent turns, as encoded export batches.
pub struct TurnGroup {
    pub steps: Vec<Bytes>,
    /// Empty unless `separate_roots` is set. The turns stay open until these are sent.
    pub roots: Vec<Bytes>,
    pub traces: SpanIdsByTrace,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Workload {
    pub wire: WireFormat,
    /// The span count at scale 1. Rounded up to a multiple of the group size.
    pub span_count: usize,
    pub spans_per_turn: usize,
    pub turns_per_group: usize,
    pub batch_size: usize,
    pub content_kind: ContentKind,
    pub separate_roots: bool,
}

impl Workload {
    pub const PLAIN: Self = Self {
        wire: WireFormat::Protobuf,
        span_count: 46_080,
        spans_per_turn: 12,
        turns_per_group: 128,
        batch_size: BATCH_SIZE,
        content_kind: ContentKind::Short,
        separate_roots: false,
    };

    pub const fn with_open_turns(turn_count: usize) -> Self {
        Self {
            span_count: turn_count * 4,
            spans_per_turn: 4,
            turns_per_group: 500,
            separate_roots: true,
            ..Self::PLAIN
        }
    }

    /// Generates the turns of each group. They start at the current time, so they predate an Envoy
    /// that starts later.
    pub fn generate_turns(self, seed: u64, scale: f64) -> impl Iterator<Item = Vec<Turn>> {
        // Loads that one trial sends together must not share ids.
        let seed = seed ^ (self.turns_per_group as u64) << 32;
        let mut generator = TurnGenerator::new(seed);
        let mut excerpts = Excerpts::new(seed);
        let padding = if self.content_kind == ContentKind::Letters {
            16_384
        } else {
            0
        };
        let shape = TurnShape {
            step_count: self.spans_per_turn / 2,
            padding_bytes: padding,
            ..TurnShape::default()
        };
        let group_count = (self.span_count as f64 * scale
            / (self.spans_per_turn * self.turns_per_group) as f64)
            .ceil() as usize;
        (0..group_count.max(2)).map(move |_| {
            let mut turns = generator.generate_turns(self.turns_per_group, &shape);
            if self.content_kind == ContentKind::Excerpts {
                for span in turns.iter_mut().flat_map(|turn| &mut turn.spans) {
                    excerpts.fill_span(span);
                }
            }
            turns
        })
    }

    /// Generates the turns, and encodes them as exports.
    fn generate_groups(self, seed: u64, scale: f64) -> Vec<TurnGroup> {
        let mut interleaver = TurnGenerator::new(seed);
        self.generate_turns(seed, scale)
            .map(|turns| self.encode_group(interleaver.interleave_spans(&turns)))
            .collect()
    }

    /// Shifts `spans` one hour into the future, so that they start after every Envoy of the run.
    fn encode_group(self, mut spans: Vec<Span>) -> TurnGroup {
        const HOUR: u64 = Duration::from_secs(3600).as_nanos() as u64;
        for span in &mut spans {
            span.start_time_unix_nano += HOUR;
            span.end_time_unix_nano += HOUR;
        }
        let traces = group_by_trace(&spans);
        let (roots, steps): (Vec<_>, Vec<_>) = spans
            .into_iter()
            .partition(|span| self.separate_roots && span.parent_span_id.is_empty());
        let encode_batches = |spans: &[Span]| {
            spans
                .chunks(self.batch_size)
                .map(|batch| self.wire.encode_spans(batch))
                .collect()
        };
        TurnGroup {
            steps: encode_batches(&steps),
            roots: encode_batches(&roots),
            traces,
        }
    }
}

/// Generates one turn of `span_count` spans, most of them small spans of a tool, as JSON.
fn generate_large_trace(seed: u64, span_count: usize) -> TurnGroup {
    let mut generator = TurnGenerator::new(seed);
    let turn = generator.generate_turn(&TurnShape::default());
    let create_query_span = |row| Span {
        attributes: build_attributes(
            json!({"db.system.name": "postgresql", "db.query.text": format!("SELECT {row}")}),
        ),
        ..generator.generate_child_span(&turn.spans[1], "SELECT parcels")
    };
    let spans = (turn.spans.len()..span_count)
        .map(create_query_span)
        .chain(turn.spans.iter().cloned());
    Workload {
        wire: WireFormat::Json,
        ..Workload::PLAIN
    }
    .encode_group(spans.collect())
}

/// Caches each generated load for all trials and rounds.
pub struct Inputs {
    pub seed: u64,
    pub scale: f64,
    groups_by_load: HashMap<Workload, Vec<TurnGroup>>,
    large_traces: HashMap<usize, TurnGroup>,
}

impl Inputs {
    pub fn new(seed: u64, scale: f64) -> Self {
        Self {
            seed,
            scale,
            groups_by_load: HashMap::new(),
            large_traces: HashMap::new(),
        }
    }

    pub fn get_groups(&mut self, load: Workload) -> &[TurnGroup] {
        self.groups_by_load
            .entry(load)
            .or_insert_with(|| load.generate_groups(self.seed, self.scale))
    }

    pub fn get_group_pair(&mut self, loads: [Workload; 2]) -> [&[TurnGroup]; 2] {
        for load in loads {
            self.get_groups(load);
        }
        loads.map(|load| self.groups_by_load[&load].as_slice())
    }

    pub fn get_large_trace(&mut self, spans: usize) -> &TurnGroup {
        self.large_traces.entry(spans).or_insert_with(|| {
            generate_large_trace(self.seed, (spans as f64 * self.scale) as usize)
        })
    }
}

pub fn list_traces(groups: &[TurnGroup]) -> Vec<&SpanIdsByTrace> {
    groups.iter().map(|group| &group.traces).collect()
}

pub fn count_turns(groups: &[TurnGroup]) -> f64 {
    groups.iter().map(|group| group.traces.len()).sum::<usize>() as f64
}

pub fn count_spans(groups: &[TurnGroup]) -> f64 {
    groups
        .iter()
        .flat_map(|group| group.traces.values())
        .map(Vec::len)
        .sum::<usize>() as f64
}
