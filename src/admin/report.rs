//! Reports the assembler's state as gauges and as status replies.

use super::export_monitor::ExportMonitor;
use super::status::{
    self, Completeness, IngestHealth, MemoryUsage, RejectedChangeStatus, SearchResult, Status,
    WrongPathStatus, render,
};
use super::{inspect, search};
use crate::backfill::{Backfill, FeedHealth};
use crate::budget::Budget;
use crate::config::Settings;
use crate::delivery::{Exporter, IngestState};
use crate::http::Reply;
use crate::ids::{Shard, ShardSet, TraceId};
use crate::journal::{self, Health};
use crate::metrics::Gauge;
use crate::sharing::message::Search;
use crate::sharing::rejection::RejectedChange;
use crate::sharing::wrong_paths::WrongPaths;
use crate::store::TraceStore;
use crate::time::{Instant, SECOND};

/// A read-only view of the assembler at `now`.
pub struct Report<'a> {
    pub settings: &'a Settings,
    pub store: &'a TraceStore,
    pub exporter: &'a Exporter,
    pub backfill: &'a Backfill,
    pub journal_status: Option<journal::JournalStatus>,
    pub export_monitor: &'a ExportMonitor,
    pub in_transit_bytes: usize,
    pub now: Instant,
}

impl Report<'_> {
    pub fn read_gauge(&self, gauge: Gauge) -> u64 {
        match gauge {
            Gauge::SpansHeld => inspect::count_held_traces(self.store).undelivered_span_count,
            Gauge::TracesHeld => self.store.trace_count() as u64,
            Gauge::HeldBytes => {
                (self.store.compute_used_bytes()
                    + self.exporter.bytes_in_flight()
                    + self.in_transit_bytes) as u64
            }
            Gauge::BudgetBytes => Budget::from_settings(self.settings).total_bytes as u64,
            Gauge::IngestHealthy => self.exporter.is_healthy().into(),
            Gauge::ExportsMissing => self
                .export_monitor
                .get_outage_start(self.now)
                .is_some()
                .into(),
            Gauge::FeedFailing => (self.backfill.feed_health() == FeedHealth::Failing).into(),
            Gauge::FeedBehindSeconds => self.backfill.get_feed_lag_seconds(self.now),
            Gauge::JournalFailing => self
                .journal_status
                .as_ref()
                .is_some_and(|journal_status| {
                    matches!(journal_status.health, Health::Failing | Health::Refused)
                })
                .into(),
            Gauge::JournalBytes => self
                .journal_status
                .as_ref()
                .map_or(0, |journal_status| journal_status.bytes),
            Gauge::OldestReadySeconds => inspect::get_oldest_due_time(self.store)
                .map_or(0, |start_time| self.get_elapsed_seconds(start_time)),
            // The node reports it, since a proxy may have no assembler.
            Gauge::ConfigRejected => 0,
        }
    }

    pub fn render_status(
        &self,
        wrong_paths: Option<WrongPaths>,
        rejected_change: Option<RejectedChange>,
        accepts_html: bool,
    ) -> Reply {
        let wrong_paths = WrongPathStatus::new(wrong_paths, self.now);
        let rejected_change =
            rejected_change.map(|change| RejectedChangeStatus::new(change, self.now));
        let held_counts = inspect::count_held_traces(self.store);
        let role = match (&self.settings.ingest, &self.settings.assemblers) {
            (None, _) if held_counts.trace_count == 0 => {
                return render::render_edge_status(
                    Budget::from_settings(self.settings),
                    wrong_paths,
                    rejected_change,
                    accepts_html,
                );
            }
            (None, _) => "edge",
            (_, Some(_)) => "replica",
            (_, None) => "assembler",
        };
        let feed_status = self.backfill.get_feed_status(self.settings, self.now);
        let ingest_health = self.get_ingest_health();
        let is_ingest_down = ingest_health.health == IngestState::Failing
            && held_counts.count_spans_to_deliver() > 0;
        // Once it is loaded, turns do not wait for the journal.
        let failing_journal = self.journal_status.as_ref().filter(|journal_status| {
            journal_status.health == Health::Failing
                && self.backfill.feed_health() == FeedHealth::Starting
        });
        let outages = [
            (
                "Ingest",
                ingest_health
                    .last_error
                    .as_deref()
                    .filter(|_| is_ingest_down),
            ),
            (
                "Runtime",
                feed_status
                    .as_ref()
                    .and_then(|feed| feed.read_error.as_deref()),
            ),
            (
                "Journal",
                feed_status
                    .as_ref()
                    .and(failing_journal)
                    .and_then(|journal_status| journal_status.last_error.as_deref()),
            ),
        ];
        let status = Status {
            version: status::VERSION,
            role,
            completeness: Completeness::new(feed_status.as_ref(), &outages),
            rejected_change,
            held_counts,
            memory: MemoryUsage {
                used_bytes: self.read_gauge(Gauge::HeldBytes),
                budget_bytes: self.read_gauge(Gauge::BudgetBytes),
            },
            feed: feed_status,
            resend: self.backfill.resend_progress().cloned(),
            ingest: ingest_health,
            journal: self.journal_status.clone(),
            last_export_seconds_ago: self
                .export_monitor
                .last_export_at()
                .map(|event_time| self.get_elapsed_seconds(event_time)),
            last_delivery_seconds_ago: self
                .exporter
                .last_delivery_at()
                .map(|event_time| self.get_elapsed_seconds(event_time)),
            wrong_paths,
            exports_missing_seconds: self
                .export_monitor
                .get_outage_start(self.now)
                .map(|start_time| self.get_elapsed_seconds(start_time)),
            content: self.export_monitor.content_counts,
            oldest_traces: inspect::list_oldest_traces(self.store, self.now),
            recent_traces: inspect::list_recent_traces(self.store, self.now),
        };
        render::render_assembler_status(&status, accepts_html)
    }

    pub fn render_trace(&self, trace_id: TraceId, accepts_html: bool) -> Reply {
        let mut trace_detail = inspect::get_detail(self.store, trace_id, self.now);
        if let (Some(trace_detail), Some(error)) =
            (&mut trace_detail, self.exporter.health().last_error())
        {
            trace_detail.add_ingest_error(
                error,
                self.exporter
                    .retry_at()
                    .duration_since(self.now)
                    .div_ceil(SECOND),
            );
        }
        render::render_trace(trace_id, trace_detail.as_ref(), accepts_html)
    }

    pub fn render_search(&self, request: &Search, accepts_html: bool) -> Reply {
        let shards = request.shard.map_or(ShardSet::ALL, |shard| {
            ShardSet::from_shard(Shard::from_digest(shard.into()))
        });

        render::render_search(
            &SearchResult {
                query: request.search_text.clone(),
                matches: search::find_traces(self.store, &request.search_text, shards, self.now),
                error: None,
            },
            accepts_html,
        )
    }

    fn get_ingest_health(&self) -> IngestHealth {
        IngestHealth {
            is_healthy: self.exporter.is_healthy(),
            health: self.exporter.get_ingest_state(),
            in_flight_count: self.exporter.requests_in_flight(),
            failing_trace_count: self
                .exporter
                .iter_failing_traces()
                .filter(|trace_id| self.store.get(*trace_id).is_some())
                .count(),
            last_error: self.exporter.health().last_error().map(String::from),
            last_error_seconds_ago: self
                .exporter
                .health()
                .compute_last_error_age_seconds(self.now),
        }
    }

    fn get_elapsed_seconds(&self, event_time: Instant) -> u64 {
        self.now.duration_since(event_time) / SECOND
    }
}
