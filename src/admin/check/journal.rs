//! Writes, reads and deletes an object in the journal's object store, under a name that the journal
//! never uses.

use super::connection::describe_outcome;
use super::finding::{CheckOutcome, CheckTarget, Finding};
use super::step::{CALL_TIMEOUT, CheckStep};
use crate::config::Settings;
use crate::http::{Call, Response};
use crate::journal::{ObjectStore, format_advice};

#[derive(Clone, Copy)]
pub(super) enum JournalStage {
    Write,
    Read,
    /// Follows every read, so that the object is always removed. Has the HTTP status of the read if
    /// that failed.
    Delete(Option<u32>),
}

fn format_object_name(check_id: u64) -> String {
    format!("check-{check_id:016x}")
}

fn create_call_step(stage: JournalStage, call: Call) -> CheckStep<JournalStage> {
    CheckStep::Call(
        stage,
        Call {
            timeout: CALL_TIMEOUT,
            ..call
        },
    )
}

pub(super) fn start_check(check_id: u64, settings: &Settings) -> CheckStep<JournalStage> {
    match &settings.journal {
        Some(journal_settings) => create_call_step(
            JournalStage::Write,
            ObjectStore::new(journal_settings).put_object(
                &format_object_name(check_id),
                format_object_name(check_id).into_bytes(),
            ),
        ),
        None => CheckStep::Done(Finding::new(
            CheckTarget::Journal,
            CheckOutcome::Off,
            "there is no journal, so a crash loses the held spans",
        )),
    }
}

pub(super) fn handle_response(
    stage: JournalStage,
    check_id: u64,
    response: &Response,
    settings: &Settings,
) -> CheckStep<JournalStage> {
    let Some(journal_settings) = &settings.journal else {
        return start_check(check_id, settings);
    };
    let object_store = ObjectStore::new(journal_settings);
    let object_name = format_object_name(check_id);
    let source_suffix = settings
        .sources
        .get_source("journal.url")
        .map(|source_suffix| format!(" ({source_suffix})"))
        .unwrap_or_default();
    let journal_description = format!("the journal at {}{source_suffix}", journal_settings.url);
    let describe_failure = |response: &Response| {
        format!(
            "{journal_description} {}: {}",
            describe_outcome(response, &journal_settings.url),
            format_advice(response.status, settings)
        )
    };
    let (outcome, message) = match (stage, response.is_success()) {
        (JournalStage::Write, true) => {
            return create_call_step(
                JournalStage::Read,
                object_store.create_call("GET", &object_name),
            );
        }
        (JournalStage::Read, is_success) => {
            let failed_read_status =
                (!is_success || response.body != object_name.as_bytes()).then_some(response.status);
            return create_call_step(
                JournalStage::Delete(failed_read_status),
                object_store.create_call("DELETE", &object_name),
            );
        }
        (JournalStage::Write, false) => (
            CheckOutcome::Failed,
            format!("a write failed, as {}", describe_failure(response)),
        ),
        (JournalStage::Delete(Some(status)), _) => {
            let failure_description = describe_failure(&Response {
                status,
                ..Response::default()
            });
            (
                CheckOutcome::Failed,
                format!("a read did not return the written object, as {failure_description}"),
            )
        }
        (JournalStage::Delete(None), false) => (
            CheckOutcome::Failed,
            format!("a delete failed, as {}", describe_failure(response)),
        ),
        (JournalStage::Delete(None), true) => (
            CheckOutcome::Ok,
            format!("{journal_description} passed a write, a read and a delete"),
        ),
    };
    CheckStep::Done(Finding::new(CheckTarget::Journal, outcome, message))
}
