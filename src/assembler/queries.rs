//! The assembler's answers to the queries that workers post for operators, exporters and other
//! replicas.

use super::state::{Assembler, FlushPhase, PendingFlush};
use crate::admin::check::Findings;
use crate::admin::report::Report;
use crate::http::Reply;
use crate::ids::{TraceId, TurnRoute};
use crate::metrics::Gauge;
use crate::otlp::Encoding;
use crate::sharing::message::{Acknowledgement, Query, QueryKind, QueryReply};
use crate::time::Instant;

impl Assembler {
    pub(super) fn handle_query(&mut self, query: Query, now: Instant) {
        let reply = match &query.kind {
            Some(QueryKind::Flush(is_stopping)) => {
                return self.pending_flushes.push(PendingFlush {
                    reply_to: query.reply_to,
                    is_stopping: *is_stopping,
                    started_at: now,
                    phase: FlushPhase::DrainingQueue,
                });
            }
            Some(QueryKind::Acknowledge(Acknowledgement { posted_at, .. }))
                if Instant(*posted_at) < self.ledger.started_at() =>
            {
                Encoding::Json.create_error_reply(
                    503,
                    "the assembler was replaced, and may have lost these spans; retry",
                )
            }
            Some(QueryKind::Acknowledge(Acknowledgement { reply, .. })) => {
                return self.reply_when_durable(
                    QueryReply {
                        reply_to: query.reply_to,
                        reply: reply.clone(),
                    },
                    now,
                );
            }
            Some(QueryKind::Resend(_) | QueryKind::ResendMatching(_))
                if self.settings.runtime.is_none() =>
            {
                Encoding::Json.create_error_reply(
                    400,
                    "backfill is off; add a `runtime` section to the assembler's configuration",
                )
            }
            Some(QueryKind::Resend(resend_request)) => {
                return self
                    .backfill
                    .start_resend(query.reply_to, resend_request.clone());
            }
            Some(QueryKind::ResendMatching(filter)) => {
                self.backfill.start_resend_job(filter.clone(), now)
            }
            // The peer moves its cursor on this reply.
            Some(QueryKind::TurnStatus(body)) => {
                let reply = self.run_backfill(now, |backfill, context| {
                    backfill.handle_status_request(body, context)
                });
                return self.reply_when_durable(
                    QueryReply {
                        reply_to: query.reply_to,
                        reply,
                    },
                    now,
                );
            }
            Some(QueryKind::Turns(observed_routes)) => {
                let mut encoded_routes = Vec::with_capacity(observed_routes.len());
                TurnRoute::decode_routes(observed_routes).for_each(|observed_route| {
                    self.store
                        .route_turn(observed_route)
                        .encode_into(&mut encoded_routes)
                });
                Reply::from_bytes(encoded_routes)
            }
            Some(QueryKind::Trace(id)) if let Some(id) = TraceId::from_bytes(id) => {
                self.create_report(now).render_trace(id, query.accepts_html)
            }
            Some(QueryKind::CheckFindings(findings_json))
                if let Some(findings) = Findings::from_json(findings_json) =>
            {
                findings
                    .with_journal(self.create_report(now).journal_status)
                    .to_reply()
            }
            Some(QueryKind::Find(search_query)) => self
                .create_report(now)
                .render_search(search_query, query.accepts_html),
            Some(QueryKind::Status(())) => self.create_report(now).render_status(
                query.wrong_paths,
                query.rejected_change,
                query.accepts_html,
            ),
            _ => Encoding::Json.create_error_reply(
                503,
                "the assembler is an older module, which does not know this request; retry",
            ),
        };
        self.replies.push(QueryReply {
            reply_to: query.reply_to,
            reply,
        });
    }

    fn reply_when_durable(&mut self, reply: QueryReply, now: Instant) {
        let lsn = self.journal.last_lsn();
        self.journal.request_sync(lsn, now);
        self.barrier.acknowledgements.push_back((lsn, reply));
    }

    pub fn read_gauge(&self, gauge: Gauge, now: Instant) -> u64 {
        self.create_report(now).read_gauge(gauge)
    }

    fn create_report(&self, now: Instant) -> Report<'_> {
        Report {
            settings: &self.settings,
            store: &self.store,
            exporter: &self.exporter,
            backfill: &self.backfill,
            journal_status: self.journal.get_status(now),
            export_monitor: &self.export_monitor,
            in_transit_bytes: self.ledger.sum_in_transit_bytes(now) + self.count_pending_bytes(),
            now,
        }
    }
}
