//! `POST /wholetrace/check`: tests each upstream, one call at a time, and reports a finding for
//! each.
//!
//! The request's own worker makes the calls, so they wait neither for the journal nor for a
//! backoff.

mod connection;
mod finding;
mod ingest;
mod journal;
mod runtime;
mod step;

pub use connection::{BAD_CERTIFICATE_MESSAGE, TLS_FAILURE_MESSAGE};
pub use finding::{CheckOutcome, CheckTarget, Finding, Findings};

use step::CheckStep;

use crate::config::Settings;
use crate::http::{Call, Response};
use crate::time::{Millis, SECOND};

/// Distinguishes a check from real traffic in an upstream's log.
const USER_AGENT: &str = "wholetrace-check";
/// For a whole check. It exceeds the sum of the call timeouts.
pub const CHECK_TIMEOUT: Millis = 30 * SECOND;

/// The purpose of the call in flight.
enum CheckStage {
    Ingest,
    Runtime(runtime::RuntimeStage),
    Journal(journal::JournalStage),
}

pub enum CheckProgress {
    /// Pass its response to [`Check::on_response`].
    Call(Check, Call),
    Done(Findings),
}

pub struct Check {
    stage: CheckStage,
    findings: Vec<Finding>,
    /// A random suffix for the journal's test object, so that concurrent checks do not collide.
    id: u64,
}

impl Check {
    pub fn start_check(settings: &Settings, check_id: u64) -> CheckProgress {
        let check = Self {
            stage: CheckStage::Ingest,
            findings: Vec::new(),
            id: check_id,
        };
        check.apply_step(
            ingest::start_check(settings),
            |()| CheckStage::Ingest,
            settings,
        )
    }

    pub fn on_response(self, response: &Response, settings: &Settings) -> CheckProgress {
        match self.stage {
            CheckStage::Ingest => self.apply_step(
                ingest::handle_response(response, settings),
                |()| CheckStage::Ingest,
                settings,
            ),
            CheckStage::Runtime(stage) => self.apply_step(
                runtime::handle_response(stage, response, settings),
                CheckStage::Runtime,
                settings,
            ),
            CheckStage::Journal(stage) => {
                let step = journal::handle_response(stage, self.id, response, settings);
                self.apply_step(step, CheckStage::Journal, settings)
            }
        }
    }

    /// Makes the step's call, or records its finding and starts the check of the next upstream.
    fn apply_step<S>(
        mut self,
        step: CheckStep<S>,
        wrap_stage: fn(S) -> CheckStage,
        settings: &Settings,
    ) -> CheckProgress {
        match step {
            CheckStep::Call(stage, call) => {
                return CheckProgress::Call(
                    Self {
                        stage: wrap_stage(stage),
                        ..self
                    },
                    call.with_header("user-agent", USER_AGENT),
                );
            }
            CheckStep::Done(finding) => self.findings.push(finding),
        }
        let check_id = self.id;
        match self.findings.last().map(|finding| finding.target) {
            Some(CheckTarget::Ingest) => self.apply_step(
                runtime::start_check(settings),
                CheckStage::Runtime,
                settings,
            ),
            Some(CheckTarget::Runtime) => self.apply_step(
                journal::start_check(check_id, settings),
                CheckStage::Journal,
                settings,
            ),
            _ => CheckProgress::Done(Findings::new(self.findings)),
        }
    }
}
