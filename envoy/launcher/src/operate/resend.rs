//! `wholetrace resend`: starts a re-send, and polls its progress until it ends.

use std::time::Duration;

use anyhow::{Result, anyhow};
use hyper::{Method, StatusCode};
use indicatif::{ProgressBar, ProgressStyle};
use serde_json::{Value, json};
use wholetrace::cluster::BACKFILL_PATH;

use super::options::ClientOptions;
use super::text::{format_value, print_json, print_lines};
use crate::proxy::{ProxyClient, STATUS_PATH, create_status_error};

const POLL_INTERVAL: Duration = Duration::from_millis(250);
/// Maximum number of consecutive failed polls. Polls fail during a config update.
const MAX_POLL_FAILURES: usize = 20;

#[derive(clap::Args)]
pub struct ResendArguments {
    /// Turns that ended after TIME: a duration ago, such as 2h, or an RFC 3339 time
    #[arg(long, value_name = "TIME", required_unless_present = "session")]
    since: Option<String>,
    /// Turns that ended before TIME [default: now]
    #[arg(long, value_name = "TIME")]
    until: Option<String>,
    /// Only the turns of this session
    #[arg(long, value_name = "ID")]
    session: Option<String>,
    /// Send a turn even if that erases other spans of its trace
    #[arg(long)]
    replace: bool,
    #[command(flatten)]
    options: ClientOptions,
}

pub async fn run_resend(arguments: ResendArguments) -> Result<i32> {
    let ResendArguments {
        since,
        until,
        session,
        replace,
        options,
    } = arguments;
    let mut request =
        json!({"since": since, "until": until, "session": session, "replace": replace});
    if let Some(members) = request.as_object_mut() {
        members.retain(|_, value| !value.is_null());
    }
    let proxy = options.create_client()?;
    let (status, response) = proxy
        .send_request(Method::POST, BACKFILL_PATH, request.to_string())
        .await?;
    if status != StatusCode::ACCEPTED {
        log!("{}", create_status_error(status, &response));
        return Ok(if status == StatusCode::BAD_REQUEST {
            2
        } else {
            1
        });
    }
    // It is drawn only on a terminal.
    let bar = ProgressBar::no_length();
    let final_progress = poll_progress(&proxy, response["resend"].clone(), &bar).await;
    bar.finish_and_clear();
    let Ok(final_progress) = final_progress.inspect_err(|error| log!("{error:#}")) else {
        return Ok(1);
    };
    if options.json {
        print_json(&final_progress)
    } else {
        print_lines(vec![format_counts(&final_progress)])
    }
    match &final_progress["error"] {
        Value::Null if final_progress["matched"] == 0 => log!("the Runtime has no such turn"),
        Value::Null => {}
        error => log!("{}", format_value(error)),
    }
    if final_progress["skipped"] != 0 {
        log!(
            "a turn is skipped if sending it would erase other spans of its trace; use --replace \
             to send it"
        );
    }
    Ok((final_progress["state"] != "done"
        || final_progress["failed"] != 0
        || final_progress["matched"] == 0)
        .into())
}

async fn poll_progress(
    proxy: &ProxyClient,
    mut progress: Value,
    bar: &ProgressBar,
) -> Result<Value> {
    let mut failure_count = 0;
    while progress["state"] == "running" {
        update_progress_bar(&progress, bar)?;
        tokio::time::sleep(POLL_INTERVAL).await;
        match proxy.get_json(STATUS_PATH).await {
            Ok(status) if status["resend"]["id"] == progress["id"] => {
                progress = status["resend"].clone();
                failure_count = 0;
            }
            _ if failure_count < MAX_POLL_FAILURES => failure_count += 1,
            result => {
                let error = result
                    .err()
                    .unwrap_or_else(|| anyhow!("the proxy no longer reports it"));
                return Err(error.context(format!(
                    "the result of the re-send is unknown, after {}",
                    format_counts(&progress)
                )));
            }
        }
    }
    Ok(progress)
}

fn update_progress_bar(progress: &Value, bar: &ProgressBar) -> Result<()> {
    let get_count = |name| progress[name].as_u64().unwrap_or(0);
    // The total is not known until the whole feed has been listed.
    let template = match progress["is_listed"] == true {
        true => "{bar:30} {pos}/{len} turns, {eta} left",
        false => "{spinner} {wide_msg}",
    };
    bar.set_style(ProgressStyle::with_template(template)?);
    bar.set_length(get_count("matched"));
    bar.set_position(get_count("sent") + get_count("skipped") + get_count("failed"));
    bar.set_message(format!(
        "scanned {} turns; {}",
        get_count("scanned"),
        format_counts(progress)
    ));
    Ok(())
}

pub fn format_counts(progress: &Value) -> String {
    ["matched", "sent", "skipped", "failed"]
        .map(|name| format!("{} {name}", progress[name]))
        .join(", ")
}
