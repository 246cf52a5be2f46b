//! `wholetrace check`, `status` and `resend`: the receive port's requests, with text or JSON
//! output.

mod options;
mod resend;
mod status;
mod text;

use anyhow::Result;
pub use options::ClientOptions;
pub use resend::{ResendArguments, run_resend};
pub use status::run_status;
use text::print_lines;
use wholetrace::admin::check::CheckOutcome;

use crate::proxy::replace_control_characters;

pub const EXIT_STATUS_HELP: &str = "The exit status is 0 on success, 1 if a check or a re-send \
                                    failed or nothing was found, and 2 for a usage error or if \
                                    the proxy is unreachable.";

pub async fn run_check(options: ClientOptions) -> Result<i32> {
    let findings = options.create_client()?.run_check().await?;
    let lines = findings.checks.iter().map(|finding| {
        let outcome = if finding.outcome == CheckOutcome::Failed {
            "FAILED"
        } else {
            finding.outcome.as_str()
        };
        format!(
            "{:<12}{outcome:<9}{}",
            finding.target.as_str(),
            replace_control_characters(&finding.message)
        )
    });
    print_lines(if options.json {
        vec![serde_json::to_string_pretty(&findings)?]
    } else {
        lines.collect()
    });
    Ok(if findings.is_ok { 0 } else { 1 })
}
