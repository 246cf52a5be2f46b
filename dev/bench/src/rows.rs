//! The rows of the report. Rows that use the same trial share its runs.

use crate::input::{ContentKind, WireFormat, Workload};
use crate::subject::{OutputFormat, Subject};
use crate::trials::{Route, Trial};

/// A trial, and the name of one of its measurements.
pub type TrialMetric = (Trial, &'static str);

#[derive(Clone, Copy)]
pub enum RowTarget {
    None,
    /// The maximum ratio of the measured value to the baseline.
    MaxRatio(f64),
    /// The maximum difference between the measured value and the baseline.
    MaxDifference(f64),
    /// The maximum measured value.
    MaxValue(f64),
    /// The minimum measured value.
    MinValue(f64),
}

pub struct Row {
    pub name: &'static str,
    pub description: &'static str,
    pub unit: &'static str,
    pub measured: TrialMetric,
    pub baseline_label: &'static str,
    pub baseline: TrialMetric,
    pub target: RowTarget,
}

const FILTER: Subject = Subject::Filter(OutputFormat::Protobuf);
const COLLECTOR: Subject = Subject::Collector(OutputFormat::Protobuf);
const PLAIN_PATH_CPU: TrialMetric = (Trial::Spans(FILTER, Workload::PLAIN), "cpu");
const JSON: Workload = Workload {
    wire: WireFormat::Json,
    ..Workload::PLAIN
};
const PROSE: Workload = Workload {
    content_kind: ContentKind::Excerpts,
    ..JSON
};
const OPEN_TURN_COUNT: usize = 100_000;

fn build_row(
    name: &'static str,
    description: &'static str,
    unit: &'static str,
    measured: TrialMetric,
    (baseline_label, baseline): (&'static str, TrialMetric),
) -> Row {
    Row {
        name,
        description,
        unit,
        measured,
        baseline_label,
        baseline,
        target: RowTarget::None,
    }
}

fn build_collector_row(
    name: &'static str,
    description: &'static str,
    load: Workload,
    output: OutputFormat,
) -> Row {
    let select_cpu = |subject| (Trial::Spans(subject, load), "cpu");
    build_row(
        name,
        description,
        "µs",
        select_cpu(Subject::Filter(output)),
        ("Collector", select_cpu(Subject::Collector(output))),
    )
}

fn build_wire_format_row(name: &'static str, description: &'static str, wire: WireFormat) -> Row {
    build_collector_row(
        name,
        description,
        Workload {
            wire,
            ..Workload::PLAIN
        },
        OutputFormat::Protobuf,
    )
}

fn build_plain_path_row(name: &'static str, description: &'static str, trial: Trial) -> Row {
    build_row(
        name,
        description,
        "µs",
        (trial, "cpu"),
        ("plain path", PLAIN_PATH_CPU),
    )
}

fn with_max_ratio(ratio: f64, row: Row) -> Row {
    Row {
        target: RowTarget::MaxRatio(ratio),
        ..row
    }
}

pub fn list_rows() -> Vec<Row> {
    [
        list_span_rows(),
        list_floor_rows(),
        list_delivery_rows(),
        list_request_rows(),
        list_stall_rows(),
        list_scaling_rows(),
        list_other_path_rows(),
    ]
    .into_iter()
    .flatten()
    .collect()
}

fn list_span_rows() -> Vec<Row> {
    let build_journaled_row = |name, description, load| Row {
        measured: (Trial::Spans(Subject::Journaled, load), "cpu"),
        ..build_collector_row(name, description, load, OutputFormat::Protobuf)
    };
    let build_unjournaled_row = |name, description, load| {
        build_collector_row(name, description, load, OutputFormat::Protobuf)
    };
    let large_content_load = Workload {
        content_kind: ContentKind::Letters,
        span_count: 7_680,
        turns_per_group: 64,
        ..JSON
    };
    let single_span_load = Workload {
        batch_size: 1,
        span_count: 7_680,
        turns_per_group: 16,
        ..Workload::PLAIN
    };
    vec![
        with_max_ratio(
            0.5,
            build_journaled_row(
                "journal-prose",
                "CPU per span with the journal, JSON with prose",
                PROSE,
            ),
        ),
        with_max_ratio(
            0.33,
            build_journaled_row(
                "journal-json",
                "CPU per span with the journal, JSON in",
                JSON,
            ),
        ),
        with_max_ratio(
            0.33,
            build_journaled_row(
                "journal-protobuf",
                "CPU per span with the journal, protobuf in",
                Workload::PLAIN,
            ),
        ),
        with_max_ratio(
            0.33,
            build_unjournaled_row("prose", "CPU per span, JSON with prose", PROSE),
        ),
        with_max_ratio(
            0.6,
            build_unjournaled_row(
                "content",
                "CPU per span, 16 KiB outputs, JSON in",
                large_content_load,
            ),
        ),
        with_max_ratio(
            0.25,
            build_wire_format_row("json", "CPU per span, JSON in", WireFormat::Json),
        ),
        with_max_ratio(
            0.2,
            build_wire_format_row(
                "protobuf",
                "CPU per span, protobuf in",
                WireFormat::Protobuf,
            ),
        ),
        with_max_ratio(
            0.25,
            build_wire_format_row("gzip", "CPU per span, gzip protobuf in", WireFormat::Gzip),
        ),
        build_wire_format_row("zstd", "CPU per span, zstd protobuf in", WireFormat::Zstd),
        build_wire_format_row("grpc", "CPU per span, gRPC in", WireFormat::Grpc),
        build_unjournaled_row(
            "single",
            "CPU per span, one span a request",
            single_span_load,
        ),
        build_collector_row(
            "json-out",
            "CPU per span, JSON out",
            Workload::PLAIN,
            OutputFormat::Json,
        ),
    ]
}

fn list_floor_rows() -> Vec<Row> {
    let build_floor_row = |name, description, load, has_journal| Row {
        measured: (Trial::Floor { load, has_journal }, "cpu"),
        ..build_collector_row(name, description, load, OutputFormat::Protobuf)
    };
    vec![
        build_floor_row(
            "floor-prose",
            "CPU per span of only moving the bytes, JSON with prose",
            PROSE,
            false,
        ),
        build_floor_row(
            "floor-json",
            "CPU per span of only moving the bytes, JSON in",
            JSON,
            false,
        ),
        build_floor_row(
            "floor-protobuf",
            "CPU per span of only moving the bytes, protobuf in",
            Workload::PLAIN,
            false,
        ),
        build_floor_row(
            "floor-journal",
            "The same, and a synced write of each export",
            Workload::PLAIN,
            true,
        ),
    ]
}

fn list_delivery_rows() -> Vec<Row> {
    let select_rate = |subject| (Trial::HighLatencyIngest(subject), "rate");
    let select_sent_bytes = |subject| (Trial::Spans(subject, PROSE), "sent");
    let wide_collector = (
        "Collector, 512 senders",
        select_rate(Subject::ConcurrentCollector),
    );
    let high_latency_row = build_row(
        "distant",
        "Traces a second, ingest 300 ms away",
        "/s",
        select_rate(Subject::Journaled),
        wide_collector,
    );
    vec![
        Row {
            target: RowTarget::MinValue(800.0),
            ..high_latency_row
        },
        build_row(
            "sent",
            "Bytes sent per span, JSON with prose",
            "B",
            select_sent_bytes(FILTER),
            ("Collector", select_sent_bytes(COLLECTOR)),
        ),
    ]
}

fn list_request_rows() -> Vec<Row> {
    let select_traced = |metric| (Trial::Requests(Route::Traced), metric);
    let build_overhead_row = |name, description, metric| {
        build_row(
            name,
            description,
            "µs",
            select_traced(metric),
            ("Envoy's tracer", select_traced("tracer")),
        )
    };
    let select_untraced = |metric| (Trial::Requests(Route::Untraced), metric);
    let build_idle_row = |name, description, metric| {
        build_row(
            name,
            description,
            "ms/s",
            (Trial::Idle, metric),
            ("bare Envoy", (Trial::Idle, "bare")),
        )
    };
    let batching_tracer = ("tracer, 512 a batch", select_traced("batching tracer"));
    let bare_envoy = ("bare Envoy", select_untraced("bare"));
    vec![
        with_max_ratio(
            0.5,
            build_overhead_row("traced", "CPU added to a traced request", "filter"),
        ),
        build_overhead_row(
            "empty-filter",
            "CPU added by a filter that does nothing",
            "empty filter",
        ),
        build_overhead_row(
            "header-filter",
            "CPU added by one that only sets traceparent",
            "header filter",
        ),
        build_overhead_row(
            "calling-filter",
            "CPU added by one that only makes wholetrace's calls",
            "calling filter",
        ),
        build_row(
            "tuned-tracer",
            "CPU added to a traced request",
            "µs",
            select_traced("filter"),
            batching_tracer,
        ),
        with_max_ratio(
            1.2,
            build_row(
                "other-route",
                "CPU of a request on another route",
                "µs",
                select_untraced("filter"),
                bare_envoy,
            ),
        ),
        with_max_ratio(
            1.5,
            build_idle_row("idle-empty", "Idle CPU, holding nothing", "empty"),
        ),
        with_max_ratio(
            1.5,
            build_idle_row("idle", "Idle CPU, holding 100,000 traces", "holding"),
        ),
        build_idle_row(
            "floor-idle",
            "Idle CPU, with a filter that does nothing",
            "floor",
        ),
    ]
}

fn list_stall_rows() -> Vec<Row> {
    let build_stall_row = |name, description, trial, metric| Row {
        target: RowTarget::MaxValue(50.0),
        ..build_row(
            name,
            description,
            "ms",
            (trial, metric),
            ("at rest", (trial, "rest")),
        )
    };
    let select_p99 = |metric| (Trial::Latency, metric);
    let latency = build_row(
        "latency",
        "p99 of requests at 20,000 spans/s",
        "ms",
        select_p99("loaded"),
        ("idle", select_p99("idle")),
    );
    vec![
        Row {
            target: RowTarget::MaxDifference(5.0),
            ..latency
        },
        build_stall_row(
            "stall-trace",
            "Longest request, 200,000-span trace",
            Trial::LargeTraceStall,
            "longest",
        ),
        build_stall_row(
            "stall-export",
            "Longest request, 8 MiB exports",
            Trial::LargeExportStall,
            "longest",
        ),
        build_stall_row(
            "stall-compact",
            "Longest request, journal compacted",
            Trial::Journal,
            "compacting",
        ),
        build_stall_row(
            "stall-load",
            "Longest request, journal loaded",
            Trial::Journal,
            "loading",
        ),
    ]
}

fn list_scaling_rows() -> Vec<Row> {
    let select_holding = |subject, turn_count, metric| {
        (
            Trial::OpenTurns(subject, Workload::with_open_turns(turn_count)),
            metric,
        )
    };
    let memory = select_holding(FILTER, OPEN_TURN_COUNT, "memory");
    let collector = (
        "Collector",
        select_holding(COLLECTOR, OPEN_TURN_COUNT, "memory"),
    );
    let many_turns_cpu = select_holding(FILTER, OPEN_TURN_COUNT, "cpu");
    let few_turns_cpu = (
        "10,000 turns",
        select_holding(FILTER, OPEN_TURN_COUNT / 10, "cpu"),
    );
    let select_large_trace = |spans| (Trial::LargeTrace(spans), "cpu");
    let long_trace_load = Workload {
        spans_per_turn: 120,
        ..Workload::PLAIN
    };
    vec![
        with_max_ratio(
            1.0 / 3.0,
            build_row(
                "memory",
                "Memory per span, 100,000 open turns",
                "B",
                memory,
                collector,
            ),
        ),
        with_max_ratio(
            1.3,
            build_row(
                "many-turns",
                "CPU per span, 100,000 open turns",
                "µs",
                many_turns_cpu,
                few_turns_cpu,
            ),
        ),
        with_max_ratio(
            1.3,
            build_plain_path_row(
                "long-traces",
                "CPU per span, 120 spans a trace",
                Trial::Spans(FILTER, long_trace_load),
            ),
        ),
        with_max_ratio(
            1.3,
            build_row(
                "giant-trace",
                "CPU per span, a 400,000-span trace",
                "µs",
                select_large_trace(400_000),
                ("50,000 spans", select_large_trace(50_000)),
            ),
        ),
        with_max_ratio(
            1.0,
            build_row(
                "size",
                "Module size",
                "kB",
                (Trial::ModuleSize, "module"),
                ("limit", (Trial::ModuleSize, "limit")),
            ),
        ),
    ]
}

fn list_other_path_rows() -> Vec<Row> {
    let spans = |subject| Trial::Spans(subject, Workload::PLAIN);
    vec![
        build_plain_path_row(
            "batched",
            "CPU per span, 32 traces a request",
            spans(Subject::Filter(OutputFormat::Batched)),
        ),
        build_plain_path_row(
            "forwarding",
            "CPU per span, edge and 3 assemblers",
            spans(Subject::Forwarding),
        ),
        build_plain_path_row(
            "backfill",
            "CPU per span, read from the Runtime",
            Trial::Backfill,
        ),
        build_plain_path_row(
            "feed",
            "CPU per span, found in the feed and read",
            Trial::Feed,
        ),
        build_plain_path_row(
            "load",
            "CPU per span, loaded from the journal",
            Trial::Journal,
        ),
        build_plain_path_row(
            "handover",
            "CPU per span, handed to a new module",
            Trial::Handover,
        ),
    ]
}
