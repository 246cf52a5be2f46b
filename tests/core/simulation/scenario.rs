//! The parameters of one schedule: its settings, its topology, and the faults in it.

use std::rc::Rc;

use fastrand::Rng;
use serde_json::json;
use wholetrace::config::Settings;
use wholetrace::ids::TraceId;
use wholetrace::sampling;

use crate::{bucket, fixture};

/// `assemble.settle`, in milliseconds.
pub const SETTLE: u64 = 6000;
/// `assemble.idle`, in milliseconds.
pub const IDLE: u64 = 20_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Disturbance {
    ConfigUpdate,
    Upgrade,
    Flush,
    /// A stopping flush, and then a new process.
    Restart,
    Kill,
    /// A kill just after one of the proxy's next calls to any upstream.
    KillAfterCall,
    /// An assembler is killed, and the others own its shards while it is down.
    Failover,
    /// The journal is down or full for up to 30 s.
    JournalOutage,
    /// A kill, after which one object of the journal is corrupted or deleted.
    JournalDamage,
    Trap,
    Stall,
    /// A machine's wall clock steps forwards or backwards, and may be corrected later.
    ClockStep,
    /// An exporter sends an old batch again.
    DuplicateExport,
    /// An operator requests a re-send of one turn.
    Resend,
    ShardMove,
    /// A replica's shards move away, and a config update removes its `ingest`.
    Demotion,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WorkloadSize {
    Small,
    /// More bytes than `assemble.memory`.
    OverBudget,
    /// One trace is larger than Glassray's limit.
    OversizedTrace,
    /// Sixteen turns share one trace id.
    ReusedTraceId,
}

#[derive(Clone, Debug)]
pub struct Scenario {
    /// If not zero, machine 0 is an edge and the other machines are its assemblers.
    pub replica_count: usize,
    pub workload_size: WorkloadSize,
    pub has_backfill: bool,
    pub follows_feed: bool,
    /// `assemble.retain`, in milliseconds.
    pub retention_millis: u64,
    pub traces_per_request: u32,
    pub disturbances: Vec<Disturbance>,
    /// An assembler is killed soon after this many exports have been acknowledged, while it holds
    /// their spans.
    pub exports_before_kill: Option<usize>,
    pub has_merging_ingest: bool,
    /// `ingest.write_mode` is `merge`, which requires `has_merging_ingest`.
    pub is_merge_mode: bool,
    /// The ingest answers 413 to a larger request.
    pub max_request_bytes: Option<usize>,
    pub has_ingest_faults: bool,
    /// The ingest answers this status to any request with certain spans.
    pub rejection_status: Option<u32>,
    pub has_late_pushes: bool,
    pub has_runtime_faults: bool,
    pub has_cluster_faults: bool,
    pub has_journal: bool,
    pub has_journal_faults: bool,
    pub max_journal_latency: u64,
    pub sampling_rate: f64,
}

impl Scenario {
    pub fn new(rng: &mut Rng) -> Self {
        use Disturbance::*;
        let replica_count = if rng.u8(..6) == 0 {
            rng.usize(2..=3)
        } else {
            0
        };
        let workload_size = match rng.u32(..500) {
            0 => WorkloadSize::OversizedTrace,
            1..16 => WorkloadSize::OverBudget,
            16..32 => WorkloadSize::ReusedTraceId,
            _ => WorkloadSize::Small,
        };
        let has_journal = rng.u8(..5) > 0;
        let has_journal_faults = has_journal && rng.u8(..4) == 0;
        let mut kinds = vec![
            ConfigUpdate,
            Upgrade,
            Upgrade,
            Flush,
            Restart,
            Restart,
            Kill,
            Trap,
            Stall,
            Resend,
        ];
        kinds.extend([DuplicateExport, DuplicateExport, ClockStep]);
        if replica_count > 0 {
            kinds.extend([ShardMove, ShardMove, ShardMove, Demotion]);
        }
        if has_journal {
            kinds.extend([KillAfterCall; 3]);
        }
        if has_journal && replica_count > 0 {
            kinds.extend([Failover; 3]);
        }
        if has_journal_faults {
            kinds.extend([JournalOutage, JournalOutage, JournalOutage, JournalDamage]);
        }
        let disturbances = (0..rng.usize(..7))
            .map(|_| kinds[rng.usize(..kinds.len())])
            .collect();
        let has_backfill = rng.bool();
        let has_merging_ingest = rng.bool();
        Self {
            replica_count,
            workload_size,
            has_backfill,
            follows_feed: has_backfill && rng.bool(),
            retention_millis: if rng.bool() { 10_000 } else { 30 * 86_400_000 },
            traces_per_request: rng.u32(1..4),
            disturbances,
            exports_before_kill: (has_journal && rng.u8(..10) > 0).then(|| rng.usize(1..6)),
            has_merging_ingest,
            is_merge_mode: has_merging_ingest && rng.u8(..3) > 0,
            max_request_bytes: match workload_size {
                WorkloadSize::OversizedTrace => rng.bool().then_some(4_500_000),
                WorkloadSize::OverBudget => rng.bool().then_some(20_000),
                WorkloadSize::Small | WorkloadSize::ReusedTraceId => None,
            },
            has_ingest_faults: rng.bool(),
            rejection_status: (rng.u8(..5) == 0).then(|| [400, 403, 500][rng.usize(..3)]),
            has_late_pushes: rng.u8(..5) == 0,
            has_runtime_faults: rng.u8(..3) == 0,
            has_cluster_faults: replica_count > 0 && rng.u8(..3) == 0,
            has_journal,
            has_journal_faults,
            max_journal_latency: [2, 30, 300][rng.usize(..3)],
            sampling_rate: if rng.u8(..6) == 0 { 0.5 } else { 1.0 },
        }
    }

    /// Whether `sample.rate` selects the trace.
    pub fn is_sampled_in(&self, trace_id: TraceId) -> bool {
        sampling::is_sampled(trace_id, self.sampling_rate)
    }

    pub fn is_assembler(&self, machine_index: usize) -> bool {
        machine_index > 0 || self.replica_count == 0
    }

    /// From the election of an assembler until it has loaded a healthy journal.
    pub fn get_max_load_time(&self) -> u64 {
        /// A new writer waits this long for an objection from the last one.
        const CLAIM_TIME: u64 = 1500;
        const MAX_SEQUENTIAL_CALL_COUNT: u64 = 20;
        CLAIM_TIME + MAX_SEQUENTIAL_CALL_COUNT * self.max_journal_latency
    }

    /// `assemble.memory`, in bytes.
    pub fn get_memory_budget(&self) -> usize {
        if self.workload_size == WorkloadSize::OversizedTrace {
            256 << 20
        } else {
            1 << 20
        }
    }

    /// `revision` makes the text of each config update differ.
    pub fn build_settings(&self, is_assembler: bool, revision: u64) -> Rc<Settings> {
        let mut config = json!({
            "ingest": {
                "traces_per_request": self.traces_per_request,
                "write_mode": if self.is_merge_mode { "merge" } else { "replace" },
            },
            "receive": { "max_body": (64 << 20) + revision },
            "propagate": { "tags": { "glassray.customer": { "value": "acme" } } },
            "sample": { "rate": self.sampling_rate },
            "assemble": {
                "settle": format!("{SETTLE}ms"),
                "idle": format!("{IDLE}ms"),
                "retain": format!("{}ms", self.retention_millis),
                "memory": self.get_memory_budget(),
            },
        });
        if self.has_backfill {
            config["runtime"] = fixture::build_runtime_config();
            config["runtime"]["follow"] = json!(self.follows_feed);
        }
        if self.replica_count > 0 {
            config["assemblers"] = json!({ "cluster": "assemblers" });
        }
        if self.has_journal && is_assembler {
            config["journal"] = bucket::build_journal_config();
        }
        if !is_assembler {
            config["ingest"] = serde_json::Value::Null;
        }
        fixture::build_settings(config)
    }
}
