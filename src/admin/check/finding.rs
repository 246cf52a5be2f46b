//! The results of a check, as serialized in its reply.

use serde::{Deserialize, Serialize};

use crate::cluster;
use crate::http::{Reply, Response};
use crate::journal::{self, Health};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum CheckTarget {
    Ingest,
    Runtime,
    Journal,
    Assemblers,
    /// Listed only while a change is rejected.
    Settings,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum CheckOutcome {
    Ok,
    /// It is not configured.
    Off,
    /// It works, but lacks a feature that no setting can enable.
    Warning,
    Failed,
}

impl CheckTarget {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Ingest => "ingest",
            Self::Runtime => "runtime",
            Self::Journal => "journal",
            Self::Assemblers => "assemblers",
            Self::Settings => "settings",
        }
    }
}

impl CheckOutcome {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Ok => "ok",
            Self::Off => "off",
            Self::Warning => "warning",
            Self::Failed => "failed",
        }
    }
}

#[derive(Serialize, Deserialize)]
pub struct Finding {
    #[serde(rename = "part")]
    pub target: CheckTarget,
    pub outcome: CheckOutcome,
    pub message: String,
}

impl Finding {
    pub fn new(target: CheckTarget, outcome: CheckOutcome, message: impl Into<String>) -> Self {
        Self {
            target,
            outcome,
            message: message.into(),
        }
    }
}

#[derive(Serialize, Deserialize)]
pub struct Findings {
    #[serde(rename = "ok")]
    pub is_ok: bool,
    pub checks: Vec<Finding>,
}

impl Findings {
    pub fn new(findings: Vec<Finding>) -> Self {
        Self {
            is_ok: findings
                .iter()
                .all(|finding| finding.outcome != CheckOutcome::Failed),
            checks: findings,
        }
    }

    /// An edge's findings, from the response of the assembler that ran the check.
    pub fn from_assembler_response(response: &Response) -> Self {
        let (outcome, message, assembler_findings) = match Self::from_json(&response.body) {
            Some(findings) => (
                CheckOutcome::Ok,
                "an assembler responded, and ran the other checks".into(),
                findings.checks,
            ),
            None => (
                CheckOutcome::Failed,
                cluster::describe_failure(response),
                Vec::new(),
            ),
        };
        Self::new(
            [Finding::new(CheckTarget::Assemblers, outcome, message)]
                .into_iter()
                .chain(assembler_findings)
                .collect(),
        )
    }

    pub fn to_json(&self) -> Vec<u8> {
        serde_json::to_vec(self).unwrap_or_default()
    }

    pub fn from_json(json: &[u8]) -> Option<Self> {
        serde_json::from_slice(json).ok()
    }

    /// Fails the journal's finding if the assembler has disabled its journal, even though the
    /// object store works.
    pub fn with_journal(mut self, journal_status: Option<journal::JournalStatus>) -> Self {
        let refusal_error = journal_status
            .filter(|journal_status| journal_status.health == Health::Refused)
            .and_then(|journal_status| journal_status.last_error);
        let finding = self.checks.iter_mut().find(|candidate| {
            candidate.target == CheckTarget::Journal && candidate.outcome == CheckOutcome::Ok
        });
        if let Some((finding, error)) = finding.zip(refusal_error) {
            *finding = Finding::new(CheckTarget::Journal, CheckOutcome::Failed, error);
        }
        Self::new(self.checks)
    }

    pub fn with_rejected_change(mut self, cause: &str) -> Self {
        let message =
            format!("a change was rejected, so the last good settings stay in use: {cause}");
        self.checks.push(Finding::new(
            CheckTarget::Settings,
            CheckOutcome::Failed,
            message,
        ));
        Self::new(self.checks)
    }

    pub fn to_reply(&self) -> Reply {
        Reply::from_json(if self.is_ok { 200 } else { 503 }, self)
    }
}
