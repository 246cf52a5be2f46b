//! The feed of turns: its rows, its cursor and its refusals.

use serde_json::{Value, json};
use stand_ins::wait::wait_until;

use crate::support::{
    AGENT, APPROVAL_TOOL, COMPLETION_TOKENS, Caller, Fixture, PROMPT_TOKENS, Session,
    percent_encode, share_fixture,
};

fn build_cursor_parameter(page: &Value) -> String {
    format!(
        "changedAfter={}",
        percent_encode(page["cursor"].as_str().expect("a page has a cursor"))
    )
}

fn list_turn_ids(page: &Value) -> Vec<&str> {
    page["turns"]
        .as_array()
        .unwrap()
        .iter()
        .map(|row| row["turnId"].as_str().unwrap())
        .collect()
}

/// The status and the `code` of the reply.
async fn get_refusal(fixture: &Fixture, query: &str) -> (u16, Value) {
    let reply = fixture
        .target
        .build_call("GET", &format!("/v1/turns?{query}"))
        .send_request()
        .await;
    (reply.status, reply.parse_json()["code"].clone())
}

#[tokio::test]
async fn row_reappears_on_each_change() {
    let (fixture, _guard) = share_fixture().await;
    let session = Session::open_conversation(fixture).await;
    let filter = session.build_feed_filter();
    let caller = Caller::generate_caller();
    let mut page = fixture.read_feed(&filter).await;
    let turn_id = session.start_turn(&caller).await;
    let mut read_change = async |status: &str| {
        let row = session.wait_for_feed_status(&turn_id, status).await;
        page = fixture
            .read_feed(&format!("{filter}&{}", build_cursor_parameter(&page)))
            .await;
        assert_eq!(page["turns"], json!([row]));
        row
    };

    let running_row = read_change("running").await;
    assert_eq!(
        [&running_row["sessionId"], &running_row["agent"]],
        [&session.id, AGENT]
    );
    fixture
        .model
        .take_request(&caller.text)
        .await
        .call_tool(APPROVAL_TOOL, json!({"id": 7}));
    let paused_row = read_change("paused").await;
    session.approve_tool_call().await;
    let resumed_row = read_change("running").await;
    for row in [running_row, paused_row, resumed_row] {
        assert_eq!(
            [&row["endedAt"], &row["totals"]],
            [&Value::Null; 2],
            "{row}"
        );
    }
    fixture
        .model
        .take_request(&caller.text)
        .await
        .reply_with_text("Refunded.");
    let completed_row = read_change("completed").await;
    assert_eq!(
        completed_row["totals"]["tokens"],
        2 * (PROMPT_TOKENS + COMPLETION_TOKENS)
    );
    for key in ["startedAt", "endedAt", "changedAt"] {
        humantime::parse_rfc3339(completed_row[key].as_str().unwrap()).unwrap();
    }
    assert_eq!(list_turn_ids(&fixture.read_feed(&filter).await), [&turn_id]);
}

#[tokio::test]
async fn cursor_pages_through_every_session() {
    let (fixture, _guard) = share_fixture().await;
    let mut expected_ids = Vec::new();
    for _ in 0..3 {
        expected_ids.push(
            Session::open_conversation(fixture)
                .await
                .run_short_turn()
                .await,
        );
    }
    let mut listed_ids: Vec<String> = Vec::new();
    let mut page = fixture.read_feed("limit=2").await;
    assert_eq!(
        (list_turn_ids(&page).len(), &page["hasMore"]),
        (2, &json!(true))
    );
    // The feed begins with the turns of other tests and earlier runs.
    wait_until("the feed to list the three turns", async || {
        listed_ids.extend(list_turn_ids(&page).into_iter().map(String::from));
        // A limit over 500 is taken as 500.
        page = fixture
            .read_feed(&format!("limit=501&{}", build_cursor_parameter(&page)))
            .await;
        listed_ids.contains(&expected_ids[2])
    })
    .await;
    listed_ids.retain(|id| expected_ids.contains(id));
    assert_eq!(listed_ids, expected_ids);
}

#[tokio::test]
async fn empty_page_keeps_cursor() {
    let (fixture, _guard) = share_fixture().await;
    let session = Session::open_conversation(fixture).await;
    session.run_short_turn().await;
    let filter = session.build_feed_filter();
    let page = fixture.read_feed(&filter).await;
    let next_page = fixture
        .read_feed(&format!("{filter}&{}", build_cursor_parameter(&page)))
        .await;
    assert_eq!(
        next_page,
        json!({"turns": [], "cursor": page["cursor"], "hasMore": false})
    );
}

#[tokio::test]
async fn invalid_queries_are_refused() {
    let (fixture, _guard) = share_fixture().await;
    let filtered_page = fixture
        .read_feed(
            &Session::open_conversation(fixture)
                .await
                .build_feed_filter(),
        )
        .await;
    assert_eq!(
        get_refusal(fixture, &build_cursor_parameter(&filtered_page)).await,
        (400, json!("cursor_mismatch"))
    );
    assert_eq!(
        get_refusal(fixture, "changedAfter=broken").await,
        (400, json!("cursor_invalid"))
    );
    for query in ["since=1h", "limit=0"] {
        assert_eq!(
            get_refusal(fixture, query).await,
            (400, json!("query_invalid")),
            "{query}"
        );
    }
}
