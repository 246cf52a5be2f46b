//! The top of the status page: whether every turn has arrived, and any re-send.

use maud::{Markup, html};

use super::{format_seconds, render_badge};
use crate::admin::status::Completeness;
use crate::backfill::{FeedStatus, ResendProgress, ResendState};

pub fn render_completeness(completeness: &Completeness, feed: Option<&FeedStatus>) -> Markup {
    html! {
        h2 { "Is it all there?" }
        p.verdict { (render_badge(completeness.verdict)) " " (completeness.message) }
        @if let Some(FeedStatus { url, turns, behind_seconds, missing_turns, unlisted_turns, .. }) = feed {
            ul.figures {
                li { b { (turns.ran) } "turns ran" }
                li { b { (turns.delivered) } "delivered" }
                li title="Their exports were missing or incomplete, so they were read from the Runtime" { b { (turns.recovered) } "recovered" }
                @if turns.sampled_out > 0 { li { b { (turns.sampled_out) } "sampled out" } }
                li { b { (turns.waiting) } "waiting" }
                li.bad[turns.missing > 0] { b { (turns.missing) } "missing" }
                @if *unlisted_turns > 0 { li title="Exported, and not in this feed" { b { (unlisted_turns) } "unlisted" } }
                li { b { (format_seconds(*behind_seconds)) } "behind the feed" }
            }
            p.legend {
                "Of the turns in the feed of " code { (url) } " that ended since this assembler started, or had not arrived by then. "
                "Each replica counts its own share."
            }
            @for missing_turn in missing_turns {
                p { "Turn " code { (missing_turn.turn) } " of session " code { (missing_turn.session) } " is missing " (missing_turn.cause.describe_status()) "." }
            }
        }
    }
}

pub fn render_resend_progress(progress: &ResendProgress) -> Markup {
    let ResendProgress {
        state,
        scanned: scanned_count,
        matched: matched_count,
        is_listed,
        sent: sent_count,
        skipped: skipped_count,
        failed: failed_count,
        error,
        ..
    } = progress;
    html! {
        dt { "Re-send" }
        dd {
            (render_badge(state)) " "
            // With no value, the bar shows that the total is not yet known.
            @if *state == ResendState::Running { progress value=[is_listed.then_some(sent_count + skipped_count + failed_count)] max=(matched_count.max(&1)) {} " " }
            (sent_count) " of " (matched_count) " turns sent, " (skipped_count) " skipped, " (failed_count) " failed"
            @if !is_listed { ", in the first " (scanned_count) " of the feed" }
            @if let Some(error) = error { br; "Last error: " (error) }
        }
    }
}
