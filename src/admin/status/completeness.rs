//! The verdict: whether the ingest has taken every turn of the feed.

use serde::Serialize;

use crate::backfill::{FeedHealth, FeedStatus, MissingCause, TurnCounts};
use crate::config::Duration;
use crate::time::SECOND;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    Complete,
    Pending,
    Incomplete,
    Unknown,
}

#[derive(Serialize)]
pub struct Completeness {
    pub verdict: Verdict,
    pub message: String,
}

impl Completeness {
    /// `outages` has the name and the last error of each upstream that is failing while turns wait
    /// for it.
    pub fn new(feed_status: Option<&FeedStatus>, outages: &[(&str, Option<&str>)]) -> Self {
        let mut message: String = outages
            .iter()
            .filter_map(|(upstream_name, error)| {
                Some(format!(
                    "{upstream_name} outage: {}. ",
                    (*error)?.trim_end_matches('.')
                ))
            })
            .collect();
        let Some(feed_status) = feed_status else {
            message += "Only the Runtime's feed can show that every turn arrived, and it is not \
                        followed. Set RUNTIME_API_KEY, or `runtime`, and leave runtime.follow on.";
            return Self {
                verdict: Verdict::Unknown,
                message,
            };
        };
        let (verdict, summary) = evaluate_feed(feed_status, !message.is_empty());
        message += &summary;
        if feed_status.unlisted_turns > 0 {
            message += &format!(
                " This verdict covers only the feed of {}. Exports brought {} turns that it does \
                 not list, from another Runtime or tenant, whose lost turns are not recovered.",
                feed_status.url, feed_status.unlisted_turns
            );
        }
        Self { verdict, message }
    }
}

fn evaluate_feed(feed_status: &FeedStatus, has_outage: bool) -> (Verdict, String) {
    let TurnCounts {
        ran: ended_count,
        missing: missing_count,
        waiting: waiting_count,
        sampled_out: sampled_out_count,
        ..
    } = feed_status.turns;
    let lag = Duration(feed_status.behind_seconds * SECOND);
    match feed_status.health {
        _ if missing_count > 0 => {
            let cause_description = feed_status
                .missing_turns
                .first()
                .map_or(MissingCause::Unknown, |turn| turn.cause)
                .describe_status();
            let advice = "`wholetrace resend` sends them once the cause is fixed";
            (
                Verdict::Incomplete,
                format!(
                    "{missing_count} of {ended_count} turns did not arrive, the last {cause_description}. {advice}."
                ),
            )
        }
        FeedHealth::Unavailable => (
            Verdict::Unknown,
            "The turns cannot be counted, as this Runtime has no feed of turns.".into(),
        ),
        FeedHealth::Failing => (
            Verdict::Unknown,
            format!("The Runtime's feed cannot be read, and is {lag} behind."),
        ),
        FeedHealth::Starting => (
            Verdict::Unknown,
            "The Runtime's feed has not been read yet.".into(),
        ),
        FeedHealth::CatchingUp => (
            Verdict::Pending,
            format!("wholetrace is catching up with the feed, {lag} behind."),
        ),
        _ if has_outage => (
            Verdict::Pending,
            format!("{waiting_count} of {ended_count} turns are waiting."),
        ),
        _ if waiting_count > 0 => (
            Verdict::Pending,
            format!("No turn is missing, and {waiting_count} of {ended_count} have yet to arrive."),
        ),
        _ if feed_status.unlisted_turns > 0 => {
            (Verdict::Unknown, "No turn of the feed is missing.".into())
        }
        _ if ended_count == 0 => (
            Verdict::Complete,
            "No turn has ended since this assembler started.".into(),
        ),
        _ if sampled_out_count > 0 => (
            Verdict::Complete,
            "Every turn that sampling keeps has arrived.".into(),
        ),
        _ => (
            Verdict::Complete,
            "Every turn that the Runtime ran has arrived.".into(),
        ),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn complete_requires_no_outstanding_turn() {
        for (health, waiting_count, missing_count, unlisted_turns, expected_verdict) in [
            (FeedHealth::Following, 0, 0, 0, Verdict::Complete),
            (FeedHealth::Following, 0, 0, 1, Verdict::Unknown),
            (FeedHealth::Following, 1, 0, 1, Verdict::Pending),
            (FeedHealth::Following, 1, 0, 0, Verdict::Pending),
            (FeedHealth::CatchingUp, 0, 0, 0, Verdict::Pending),
            (FeedHealth::Following, 1, 1, 1, Verdict::Incomplete),
            (FeedHealth::Failing, 0, 1, 0, Verdict::Incomplete),
            (FeedHealth::Failing, 0, 0, 0, Verdict::Unknown),
            (FeedHealth::Starting, 0, 0, 0, Verdict::Unknown),
            (FeedHealth::Unavailable, 0, 0, 0, Verdict::Unknown),
        ] {
            let turn_counts = TurnCounts {
                ran: 5,
                waiting: waiting_count,
                missing: missing_count,
                ..TurnCounts::default()
            };
            let feed_status = FeedStatus {
                health,
                turns: turn_counts,
                unlisted_turns,
                ..FeedStatus::default()
            };
            assert_eq!(
                Completeness::new(Some(&feed_status), &[]).verdict,
                expected_verdict,
                "{health:?} {waiting_count} {missing_count}"
            );
        }
        assert_eq!(Completeness::new(None, &[]).verdict, Verdict::Unknown);
    }
}
