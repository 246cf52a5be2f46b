//! The promises, the documented limits, and how often each applied.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Promise {
    CompleteExactlyOnce,
    /// `CompleteExactlyOnce`, for a trace with an acknowledged, undelivered span in a process that
    /// was killed.
    CompleteAfterKill,
    /// `CompleteExactlyOnce`, for a trace during which the wall clock of its assembler stepped.
    CompleteAfterClockStep,
    NotSentEarly,
    SingleRoot,
    NoSpanErased,
    AcknowledgedIsKept,
    TagsAreKept,
    BoundedDelay,
    FlushDelivers,
    EveryTurn,
    SampledOut,
    TrafficIsUnaffected,
    CredentialsAreRedacted,
}

impl Promise {
    pub const ALL: [Self; 14] = [
        Self::CompleteExactlyOnce,
        Self::CompleteAfterKill,
        Self::CompleteAfterClockStep,
        Self::NotSentEarly,
        Self::SingleRoot,
        Self::NoSpanErased,
        Self::AcknowledgedIsKept,
        Self::TagsAreKept,
        Self::BoundedDelay,
        Self::FlushDelivers,
        Self::EveryTurn,
        Self::SampledOut,
        Self::TrafficIsUnaffected,
        Self::CredentialsAreRedacted,
    ];

    /// What one check covers.
    fn unit_name(self) -> &'static str {
        match self {
            Self::CompleteExactlyOnce
            | Self::CompleteAfterKill
            | Self::NotSentEarly
            | Self::SingleRoot => "traces",
            Self::CompleteAfterClockStep | Self::TagsAreKept | Self::SampledOut => "traces",
            Self::NoSpanErased => "pushes",
            Self::AcknowledgedIsKept | Self::BoundedDelay | Self::FlushDelivers => "spans",
            Self::EveryTurn => "turns",
            Self::TrafficIsUnaffected => "requests",
            Self::CredentialsAreRedacted => "bodies",
        }
    }
}

/// A row of `docs/guarantees.md`. Nothing else exempts a span, a trace or a push from a promise.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Limit {
    NoJournal,
    FailingJournal,
    DamagedJournal,
    StaleJournal,
    NewestTags,
    LateSpan,
    ReusedTraceId,
    OversizedTrace,
    MemoryPressure,
    Flush,
    UnknownStart,
    Steering,
    Sampling,
    Resend,
    LatePush,
    ShardMove,
    AbsentReplica,
    ClockSkew,
}

impl Limit {
    pub const ALL: [Self; 18] = [
        Self::NoJournal,
        Self::FailingJournal,
        Self::DamagedJournal,
        Self::StaleJournal,
        Self::NewestTags,
        Self::LateSpan,
        Self::ReusedTraceId,
        Self::OversizedTrace,
        Self::MemoryPressure,
        Self::Flush,
        Self::UnknownStart,
        Self::Steering,
        Self::Sampling,
        Self::Resend,
        Self::LatePush,
        Self::ShardMove,
        Self::AbsentReplica,
        Self::ClockSkew,
    ];
}

/// The first cell of the limit's row.
impl fmt::Display for Limit {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(match self {
            Self::NoJournal => "No journal",
            Self::FailingJournal => "Failing journal",
            Self::DamagedJournal => "Damaged journal",
            Self::StaleJournal => "Stale journal",
            Self::NewestTags => "Newest tags",
            Self::LateSpan => "Late span",
            Self::ReusedTraceId => "Reused trace id",
            Self::OversizedTrace => "Size limit",
            Self::MemoryPressure => "Memory pressure",
            Self::Flush => "Flush",
            Self::UnknownStart => "Unknown start",
            Self::Steering => "Steering",
            Self::Sampling => "Sampling",
            Self::Resend => "Re-send",
            Self::LatePush => "Late push",
            Self::ShardMove => "Shard move",
            Self::AbsentReplica => "Absent replica",
            Self::ClockSkew => "Clock skew",
        })
    }
}

#[derive(Default)]
struct GuaranteeCounts {
    /// Schedules with at least one check.
    schedule_count: u64,
    check_count: u64,
    exemption_counts: BTreeMap<Limit, u64>,
}

/// Of one schedule, or of several after [`Self::merge_coverage`].
#[derive(Default)]
pub struct Coverage {
    counts_by_guarantee: BTreeMap<Promise, GuaranteeCounts>,
    /// The names of the module's counters that were incremented.
    pub counters: BTreeSet<&'static str>,
}

impl Coverage {
    pub fn record_check(&mut self, guarantee: Promise) {
        let counts = self.counts_by_guarantee.entry(guarantee).or_default();
        counts.schedule_count = 1;
        counts.check_count += 1;
    }

    /// Records an exemption if there is a `limit`, and otherwise a check. Returns whether the
    /// caller must check.
    pub fn record_case(&mut self, guarantee: Promise, limit: Option<Limit>) -> bool {
        match limit {
            Some(limit) => {
                *self
                    .counts_by_guarantee
                    .entry(guarantee)
                    .or_default()
                    .exemption_counts
                    .entry(limit)
                    .or_default() += 1
            }
            None => self.record_check(guarantee),
        }
        limit.is_none()
    }

    pub fn get_schedule_count(&self, guarantee: Promise) -> u64 {
        self.counts_by_guarantee
            .get(&guarantee)
            .map_or(0, |counts| counts.schedule_count)
    }

    pub fn merge_coverage(&mut self, other: Self) {
        self.counters.extend(other.counters);
        for (guarantee, counts) in other.counts_by_guarantee {
            let total = self.counts_by_guarantee.entry(guarantee).or_default();
            total.schedule_count += counts.schedule_count;
            total.check_count += counts.check_count;
            for (limit, count) in counts.exemption_counts {
                *total.exemption_counts.entry(limit).or_default() += count;
            }
        }
    }
}

impl fmt::Display for Coverage {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(
            formatter,
            "{:<24}{:>10}{:>10}{:>18}",
            "Promise", "Schedules", "Checked", "Exempt"
        )?;
        for (
            guarantee,
            GuaranteeCounts {
                schedule_count,
                check_count,
                exemption_counts,
            },
        ) in &self.counts_by_guarantee
        {
            let name = format!("{guarantee:?}");
            let exempt_count: u64 = exemption_counts.values().sum();
            let unit = guarantee.unit_name();
            writeln!(
                formatter,
                "{name:<24}{schedule_count:>10}{check_count:>10} {unit:<9}{exempt_count:>8}"
            )?;
            for (limit, count) in exemption_counts {
                writeln!(formatter, "    {limit:<50}{count:>8}")?;
            }
        }
        Ok(())
    }
}
