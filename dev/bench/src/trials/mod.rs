//! A trial is one measurement run of one subject, in new processes.

mod idle;
mod latency;
mod requests;
mod spans;
mod stalls;

use std::time::Duration;

use harness::envoy::get_module_path;
pub use requests::Route;

use crate::figures::Measurements;
use crate::input::{Inputs, Workload};
use crate::sink::Sink;
use crate::subject::Subject;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Trial {
    Spans(Subject, Workload),
    Floor { load: Workload, has_journal: bool },
    OpenTurns(Subject, Workload),
    HighLatencyIngest(Subject),
    LargeTrace(usize),
    Backfill,
    Feed,
    Handover,
    Requests(Route),
    Latency,
    LargeTraceStall,
    LargeExportStall,
    Journal,
    Idle,
    ModuleSize,
}

impl Trial {
    pub async fn run(self, inputs: &mut Inputs) -> Measurements {
        let sink = &Sink::start(Duration::ZERO).await;
        match self {
            Self::Spans(subject, load) => {
                spans::measure_streaming(subject, load, inputs, sink).await
            }
            Self::Floor { load, has_journal } => {
                spans::measure_io_baseline(load, has_journal, inputs, sink).await
            }
            Self::OpenTurns(subject, load) => {
                spans::measure_open_turns(subject, load, inputs, sink).await
            }
            Self::Backfill => spans::measure_backfill(inputs, sink).await,
            Self::HighLatencyIngest(subject) => {
                spans::measure_high_latency_ingest(subject, inputs).await
            }
            Self::LargeTrace(span_count) => {
                spans::measure_large_trace(span_count, inputs, sink).await
            }
            Self::Feed => spans::measure_feed(inputs, sink).await,
            Self::LargeTraceStall => stalls::measure_large_trace(inputs, sink).await,
            Self::LargeExportStall => stalls::measure_large_exports(inputs, sink).await,
            Self::Journal => stalls::measure_journal(inputs, sink).await,
            Self::Idle => idle::measure_idle_cpu(inputs, sink).await,
            Self::Handover => spans::measure_handover(inputs, sink).await,
            Self::Requests(route) => requests::measure_request_cpu(route, inputs.scale, sink).await,
            Self::Latency => latency::measure_latency(inputs, sink).await,
            Self::ModuleSize => {
                let bytes = std::fs::metadata(get_module_path())
                    .expect("cannot read the module")
                    .len();
                [("module", bytes as f64 / 1000.0), ("limit", 5000.0)].into()
            }
        }
    }
}
