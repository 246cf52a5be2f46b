//! The stand-in Runtime's feed reproduces the edge cases of the real feed.

use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::{Value, json};
use stand_ins::http::{Reply, find_free_port};
use stand_ins::runtime::{self, CursorFault, Runtime, TurnScript};
use stand_ins::turn::{TurnShape, now_nanos};
use stand_ins::wait::wait_until;

use crate::fixture::generate_turn;

async fn send_get(runtime: &Runtime, path: &str) -> Reply {
    runtime::build_call("GET", runtime.port, path)
        .send_request()
        .await
}

fn build_next_page_path(page: &Value) -> String {
    format!(
        "/v1/turns?changedAfter={}",
        utf8_percent_encode(page["cursor"].as_str().unwrap(), NON_ALPHANUMERIC)
    )
}

#[tokio::test]
async fn feed_row_reappears_on_each_change() {
    let runtime = Runtime::start_server(find_free_port()).await;
    runtime.set_script(
        "s",
        TurnScript {
            shape: TurnShape {
                needs_approval: true,
                ..TurnShape::default()
            },
            ..TurnScript::default()
        },
    );
    runtime::build_message_call(runtime.port, "s")
        .send_request()
        .await;
    wait_until("the turn to pause", async || {
        send_get(&runtime, "/v1/turns").await.parse_json()["turns"][0]["status"] == "paused"
    })
    .await;
    runtime.record_turns(&[generate_turn(1)]);
    runtime.record_in_feed(&[generate_turn(2)]);
    let paused_page = send_get(&runtime, "/v1/turns").await.parse_json();
    assert_eq!(
        (
            &paused_page["turns"][0]["endedAt"],
            &paused_page["turns"][1]["turnId"]
        ),
        (&Value::Null, &json!(generate_turn(2).id))
    );
    assert_eq!(
        send_get(&runtime, &build_next_page_path(&paused_page))
            .await
            .parse_json()["cursor"],
        paused_page["cursor"]
    );
    runtime::build_command_call(runtime.port, "s", &json!({"type": "approve"}))
        .send_request()
        .await;
    wait_until("the turn to end", async || {
        send_get(&runtime, &build_next_page_path(&paused_page))
            .await
            .parse_json()["turns"][0]["status"]
            == "completed"
    })
    .await;
    let rows = send_get(&runtime, "/v1/turns").await.parse_json()["turns"]
        .as_array()
        .unwrap()
        .clone();
    assert_eq!(
        rows.iter()
            .map(|row| row["sessionId"].as_str().unwrap())
            .collect::<Vec<_>>(),
        [&*generate_turn(2).session, "s"]
    );
    assert_eq!(runtime.get_export_totals().acknowledged_count, 0);
}

#[tokio::test]
async fn historical_turns_are_paginated_and_readable() {
    let runtime = Runtime::start_server(find_free_port()).await;
    let historical_turns = runtime.add_historical_turns(
        (0..100_000).map(|index| (format!("s{}", index % 50_000), now_nanos() - index)),
    );
    let page = send_get(&runtime, "/v1/turns?limit=501").await.parse_json();
    assert_eq!(
        (page["turns"].as_array().unwrap().len(), &page["hasMore"]),
        (500, &json!(true))
    );
    assert_eq!(
        send_get(&runtime, &build_next_page_path(&page))
            .await
            .parse_json()["turns"][0]["turnId"],
        historical_turns[500].id
    );
    let page = send_get(&runtime, "/v1/turns?sessionId=s7")
        .await
        .parse_json();
    assert_eq!(
        (&page["turns"][1]["turnId"], &page["hasMore"]),
        (&json!(historical_turns[50_007].id), &json!(false))
    );
    let trace_text = send_get(
        &runtime,
        &format!("/v1/sessions/s7/turns/{}/trace", historical_turns[7].id),
    )
    .await
    .to_text();
    assert!(
        trace_text.contains(&historical_turns[7].id)
            && trace_text.contains(&historical_turns[7].ended_at.to_string()),
        "{trace_text}"
    );
    assert_eq!(
        (runtime.count_feed_requests(), runtime.count_reads()),
        (3, 1)
    );
}

#[tokio::test]
async fn feed_refuses_invalid_requests() {
    let runtime = Runtime::start_server(find_free_port()).await;
    let get_status_and_code = async |path: &str| {
        let reply = send_get(&runtime, path).await;
        format!(
            "{} {}",
            reply.status,
            reply.parse_json()["code"].as_str().unwrap_or_default()
        )
    };
    runtime.set_script("s", TurnScript::default());
    let next_page_path = build_next_page_path(&send_get(&runtime, "/v1/turns").await.parse_json());
    assert_eq!(
        get_status_and_code("/v1/turns?since=1h").await,
        "400 query_invalid"
    );
    assert_eq!(
        get_status_and_code("/v1/turns?limit=0").await,
        "400 query_invalid"
    );
    assert_eq!(
        get_status_and_code(&format!("{next_page_path}0")).await,
        "400 cursor_invalid"
    );
    assert_eq!(
        get_status_and_code(&format!("{next_page_path}&sessionId=s")).await,
        "400 cursor_mismatch"
    );
    runtime.fail_feed_requests(1);
    assert_eq!(
        [
            get_status_and_code(&next_page_path).await,
            get_status_and_code(&next_page_path).await
        ],
        ["503 read_timeout", "200 "]
    );
    runtime.invalidate_cursors(CursorFault::Mismatch);
    assert_eq!(
        get_status_and_code(&next_page_path).await,
        "400 cursor_mismatch"
    );
    runtime.invalidate_cursors(CursorFault::Invalid);
    assert_eq!(
        get_status_and_code(&next_page_path).await,
        "400 cursor_invalid"
    );
    assert!(
        send_get(&runtime, "/health")
            .await
            .to_text()
            .contains("turns")
    );
    runtime.set_feed_enabled(false);
    assert!(
        !send_get(&runtime, "/health")
            .await
            .to_text()
            .contains("turns")
    );
    assert_eq!(
        get_status_and_code("/v1/turns").await,
        "404 request_rejected"
    );
}
