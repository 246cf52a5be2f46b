//! Every metric, with the help text from which `docs/metrics.md` is generated.

use crate::time::Millis;

pub const METRIC_NAME_PREFIX: &str = "wholetrace_";

macro_rules! metrics {
    ($kind:ident { $($variant:ident $name:literal $help:literal,)* }) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum $kind {
            $(#[doc = $help] $variant),*
        }

        impl $kind {
            pub const ALL: &[Self] = &[$(Self::$variant),*];
            /// Names in the order of the variants.
            pub const NAMES: &[&str] = &[$($name),*];
            #[cfg(test)]
            pub const HELP: &[&str] = &[$($help),*];
        }
    };
}

metrics!(Counter {
    SpansAccepted "spans_accepted" "Spans that this assembler accepted, including duplicates and undelivered spans loaded from the journal.",
    SpansRejected "spans_rejected" "Invalid spans, reported to their exporter in `partialSuccess`.",
    SpansDuplicate "spans_duplicate" "Accepted spans that the assembler already held, or had in a tombstone.",
    SpansDelivered "spans_delivered" "Spans that the ingest accepted, each counted once.",
    SpansForwarded "spans_forwarded" "Spans that this proxy forwarded, and that their trace's owner acknowledged.",
    SpansBackfilled "spans_backfilled" "Accepted spans that were received only through a read-back.",
    SpansRehomed "spans_rehomed" "Undelivered spans migrated to their shard's new owner, which counts them in `spans_accepted` again.",
    SpansRejectedByIngest "spans_rejected_by_ingest" "Spans that the ingest reported as rejected, in `partialSuccess`.",
    SpansDroppedRefused "spans_dropped_refused" "Spans dropped because the ingest reported some or all of their push as rejected.",
    SpansDroppedExpired "spans_dropped_expired" "Spans dropped because pushes of their trace failed for a day while other traces were accepted.",
    SpansDroppedTooLarge "spans_dropped_too_large" "Spans dropped because each exceeds the request size limit, even after trimming.",
    SpansDroppedNotAgent "spans_dropped_not_agent" "Spans dropped by `ingest.only_agent_traces`.",
    SpansDamaged "spans_damaged" "Stored spans that failed validation when loaded from the journal, a handover or a shard move. The rest of their trace is kept.",
    ValuesRedacted "values_redacted" "Values that `redact` modified, on receipt or after a change of rules.",
    SpansDroppedSampled "spans_dropped_sampled" "Spans of traces that `sample` excluded, counted when the trace is released.",
    EdgeSpans "edge_spans" "Edge spans that this proxy created. They are excluded from the `spans_` metrics.",
    EdgeSpansDropped "edge_spans_dropped" "Edge spans dropped because the memory budget was exhausted or their shard's owner was unreachable.",
    ExportsRefused "exports_refused" "Exports that this proxy refused, including forwarded ones.",
    RequestsWrongPath "requests_wrong_path" "Requests to the receive port that received 404 for an unknown path.",
    TracesDelivered "traces_delivered" "Pushes that the ingest accepted. The sum of `traces_sent_*`.",
    TracesSentComplete "traces_sent_complete" "Pushes of a complete trace that received no span for `assemble.settle`.",
    TracesSentLate "traces_sent_late" "Pushes of a delivered trace that received more spans.",
    TracesSentIdle "traces_sent_idle" "Pushes of an unfinished trace, after `assemble.idle`.",
    TracesSentPressure "traces_sent_pressure" "Early pushes caused by memory pressure.",
    TracesSentFlush "traces_sent_flush" "Pushes triggered by a flush.",
    TracesSentBackfill "traces_sent_backfill" "Pushes triggered by a re-send.",
    TracesSentOverdue "traces_sent_overdue" "Pushes of a trace that keeps receiving spans, because a closed turn exceeded its maximum delay.",
    TracesSentRepeat "traces_sent_repeat" "Pushes repeated because an older one that timed out or failed may have replaced them.",
    TracesContinued "traces_continued" "Pushes that the ingest accepted under a continuation id.",
    TracesReleased "traces_released" "Traces that the assembler evicted from memory.",
    IngestRequests "ingest_requests" "Requests sent to the ingest.",
    IngestRetries "ingest_retries" "Requests to the ingest that failed and will be retried.",
    Backfills "backfills" "Turns read back from the Runtime.",
    BackfillsFailed "backfills_failed" "Turns that could not be read back, after all retries.",
    TurnsRan "turns_ran" "Turns that the feed reported as ended. Each replica counts only the turns that it is responsible for.",
    TurnsRecovered "turns_recovered" "Turns in the feed whose exports were missing or incomplete, and that were read back and delivered.",
    TurnsMissing "turns_missing" "Turns in the feed that could not be read back, or that the ingest rejected.",
    ForwardsFailed "forwards_failed" "Exports and batches of edge spans that a shard's owner did not acknowledge.",
    JournalWrites "journal_writes" "Segments, the objects that contain records, written to the journal.",
    JournalWrittenBytes "journal_written_bytes" "Bytes of records written to the journal.",
    JournalCallsFailed "journal_calls_failed" "Calls to the journal's store that failed and will be retried.",
    JournalObjectsDamaged "journal_objects_damaged" "Objects of the journal that were damaged or missing when it was loaded.",
    Handovers "handovers" "Transfers of the held traces to another Wasm VM, as in a module upgrade.",
    Takeovers "takeovers" "Failovers to another Wasm VM after the assembler's VM failed.",
    ContextContinued "context_continued" "Requests to the Runtime that continued the caller's trace.",
    ContextStarted "context_started" "Requests to the Runtime that started a trace: no `traceparent`, or `trust_caller: false`.",
    ContextInvalid "context_invalid" "Requests to the Runtime that started a trace because `traceparent` was invalid or repeated.",
});

metrics!(Gauge {
    SpansHeld "spans_held" "Accepted spans that are not yet delivered.",
    TracesHeld "traces_held" "Traces in memory, delivered ones included.",
    HeldBytes "held_bytes" "Bytes charged to the memory budget.",
    BudgetBytes "budget_bytes" "The current memory budget.",
    IngestHealthy "ingest_healthy" "1 while the ingest accepts spans. 0 while delivery is failing, and before the first response.",
    ExportsMissing "exports_missing" "1 while requests have started turns and no export of a turn has arrived for two minutes.",
    FeedFailing "feed_failing" "1 while the Runtime's feed of turns cannot be read.",
    FeedBehindSeconds "feed_behind_seconds" "The assembler's lag behind the feed, or the time for which its oldest missing turn has been overdue.",
    JournalFailing "journal_failing" "1 while a journal is configured and is down, full, behind or refused, so that a crash could lose spans.",
    JournalBytes "journal_bytes" "The journal's size, with 4 KiB for each object.",
    OldestReadySeconds "oldest_ready_seconds" "The time for which the oldest due trace has waited for delivery.",
    ConfigRejected "config_rejected" "1 while the last change to the configuration or a key file is rejected, and earlier settings stay in use.",
});

metrics!(Histogram {
    DeliveryDelay "delivery_delay_ms" "Time from a complete trace's last span to its delivery, including `assemble.settle`.",
});

/// Counter increments and histogram samples that are not yet reported to the host.
pub struct MetricBuffer {
    counter_values: [u64; Counter::NAMES.len()],
    pub delivery_delays: Vec<Millis>,
}

impl Default for MetricBuffer {
    fn default() -> Self {
        Self {
            counter_values: [0; _],
            delivery_delays: Vec::new(),
        }
    }
}

impl MetricBuffer {
    pub fn add_to_counter(&mut self, counter: Counter, amount: u64) {
        if let Some(count) = self.counter_values.get_mut(counter as usize) {
            *count += amount;
        }
    }

    pub fn increment_counter(&mut self, counter: Counter) {
        self.add_to_counter(counter, 1);
    }

    pub fn get(&self, counter: Counter) -> u64 {
        self.counter_values
            .get(counter as usize)
            .copied()
            .unwrap_or(0)
    }

    /// Returns the counts in the order of [`Counter::NAMES`], and resets them to zero.
    pub fn take_counts(&mut self) -> impl Iterator<Item = u64> {
        self.counter_values.iter_mut().map(std::mem::take)
    }
}
