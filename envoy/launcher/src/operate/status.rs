//! `wholetrace status [ID]`.

use anyhow::Result;
use hyper::Method;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::Value;
use wholetrace::cluster::FIND_PATH;

use super::options::ClientOptions;
use super::resend;
use super::text::{
    as_items, format_elapsed, format_row, format_value, print_json, print_lines, to_size,
};
use crate::proxy::{ProxyClient, STATUS_PATH, create_status_error};

pub async fn run_status(id: Option<String>, options: ClientOptions) -> Result<i32> {
    let proxy = options.create_client()?;
    if let Some(id) = id {
        return find_traces(&proxy, &id, options.json).await;
    }
    let status = proxy.get_json(STATUS_PATH).await?;
    if options.json {
        print_json(&status)
    } else {
        print_lines(format_overview(&status))
    }
    Ok(0)
}

fn format_overview(status: &Value) -> Vec<String> {
    let Some(held) = status.get("held") else {
        return [
            vec![format_value(&status["note"])],
            format_rejected_change(status),
        ]
        .concat();
    };
    let feed = &status["feed"];
    let journal = &status["journal"];
    let memory = &status["memory"];
    let mut lines = vec![
        format_value(&status["completeness"]["message"]),
        String::new(),
    ];
    lines.extend(format_rejected_change(status));
    if !feed.is_null() {
        let counts = [
            "ran",
            "delivered",
            "recovered",
            "sampled_out",
            "waiting",
            "missing",
        ];
        lines.push(format_row(
            "Turns",
            counts
                .map(|name| format!("{} {}", feed["turns"][name], name.replace('_', " ")))
                .join(", "),
        ));
        lines.push(format_row(
            "",
            "(this assembler's share: since it started, and earlier turns that have not arrived)",
        ));
        for missing in as_items(&feed["missing_turns"]) {
            let [turn, session, cause] =
                ["turn", "session", "cause"].map(|name| format_value(&missing[name]));
            lines.push(format_row(
                "Missing",
                format!("turn {turn} of session {session} ({cause})"),
            ));
        }
        lines.push(format_row(
            "Behind",
            format!("{} s", feed["behind_seconds"]),
        ));
    }
    for (label, component) in [
        ("Ingest", &status["ingest"]),
        ("Runtime", feed),
        ("Journal", journal),
    ] {
        lines.push(format_row(
            label,
            component["health"].as_str().unwrap_or("off"),
        ));
        if let Some(trace_count) = component["failing_traces"]
            .as_u64()
            .filter(|count| *count > 0)
        {
            lines.push(format_row(
                "",
                format!("{trace_count} traces are being retried"),
            ));
        }
        if let Some(error) = component.get("last_error").filter(|error| !error.is_null()) {
            let elapsed_text = format_elapsed(&component["last_error_seconds_ago"])
                .map(|ago| format!(", {ago}"))
                .unwrap_or_default();
            lines.push(format_row(
                "",
                format!("Last error{elapsed_text}: {}", format_value(error)),
            ));
        }
    }
    for (label, name) in [
        ("Last export", "last_export_seconds_ago"),
        ("Last delivery", "last_delivery_seconds_ago"),
    ] {
        lines.push(format_row(
            label,
            format_elapsed(&status[name])
                .unwrap_or_else(|| "none since the assembler started".into()),
        ));
    }
    lines.push(format_row(
        "Traces held",
        format!(
            "{} ({} waiting for spans, {} for the ingest)",
            held["traces"], held["waiting"], held["ready"]
        ),
    ));
    lines.push(format_row(
        "Memory",
        format!(
            "{} of {}",
            to_size(&memory["used"]),
            to_size(&memory["budget"])
        ),
    ));
    if let Some(wrong_paths) = status
        .get("wrong_paths")
        .filter(|wrong_paths| !wrong_paths.is_null())
    {
        lines.push(format_row(
            "Wrong paths",
            format!(
                "{} requests, the last for {}",
                wrong_paths["count"],
                format_value(&wrong_paths["last"])
            ),
        ));
    }
    if let Some(progress) = status.get("resend").filter(|progress| !progress.is_null()) {
        lines.push(format_row(
            "Re-send",
            format!(
                "{}: {}",
                format_value(&progress["state"]),
                resend::format_counts(progress)
            ),
        ));
    }
    if !as_items(&status["oldest"]).is_empty() {
        lines.extend([String::new(), "Oldest waiting traces:".into()]);
        lines.extend(as_items(&status["oldest"]).iter().flat_map(format_trace));
    }
    lines
}

fn format_rejected_change(status: &Value) -> Vec<String> {
    let change = &status["rejected_change"];
    let Some(elapsed_text) = format_elapsed(&change["seconds_ago"]) else {
        return Vec::new();
    };
    let summary =
        format!("A change was rejected {elapsed_text}, so the last good settings stay in use.");
    vec![
        format_row("Settings", summary),
        format_row("", format_value(&change["message"])),
    ]
}

async fn find_traces(proxy: &ProxyClient, id: &str, is_json: bool) -> Result<i32> {
    let path = format!(
        "{FIND_PATH}?q={}",
        utf8_percent_encode(id, NON_ALPHANUMERIC)
    );
    let (status, search_result) = proxy
        .send_request(Method::GET, &path, String::new())
        .await?;
    let traces = search_result["traces"]
        .as_array()
        .ok_or_else(|| create_status_error(status, &search_result))?;
    if is_json {
        print_json(&search_result);
    } else {
        print_lines(traces.iter().flat_map(format_trace).collect());
        if let [single_trace] = &traces[..]
            && let Ok(detail) = proxy
                .get_json(&format!(
                    "/wholetrace/traces/{}",
                    format_value(&single_trace["trace_id"])
                ))
                .await
        {
            print_lines(as_items(&detail["sends"]).iter().map(format_push).collect());
        }
    }
    match &search_result["error"] {
        Value::Null if traces.is_empty() => {
            log!("no held or recently released trace has that trace, turn or session id")
        }
        Value::Null if search_result["has_more"] == true => {
            log!("more traces match; search by turn id to find the others")
        }
        Value::Null => {}
        error => log!("the results may be incomplete: {}", format_value(error)),
    }
    Ok(traces.is_empty().into())
}

fn format_trace(trace: &Value) -> Vec<String> {
    let [id, state, spans, name] =
        ["trace_id", "state", "spans", "name"].map(|name| format_value(&trace[name]));
    let idle_time = format_elapsed(&trace["quiet_seconds"]).unwrap_or_default();
    let heading = format!("{id}  {state:<11} {spans:>4} spans  {idle_time:>12}  {name}")
        .trim_end()
        .to_owned();
    let causes = as_items(&trace["waiting_for"])
        .iter()
        .map(|cause| format!("  waits for {}", format_value(cause)));
    [heading].into_iter().chain(causes).collect()
}

fn format_push(push: &Value) -> String {
    let [id, reason, spans, outcome] =
        ["trace_id", "reason", "spans", "outcome"].map(|name| format_value(&push[name]));
    let status = push["status"]
        .as_u64()
        .map(|status| format!(" ({status})"))
        .unwrap_or_default();
    let elapsed_text = format_elapsed(&push["seconds_ago"]).unwrap_or_default();
    format!("  sent {elapsed_text} under {id} ({reason}, {spans} spans): {outcome}{status}")
}
