//! The journal in a real S3 server, through Envoy's signing.

use std::slice::from_ref;

use harness::envoy::{Envoy, LaunchConfig};
use harness::s3::{self, S3Server};
use stand_ins::http::Call;

use crate::check_endpoint::{assert_check_fails, assert_outcomes};
use crate::fixture::{
    Fixture, assert_one_request_each, assert_turns_are_complete, build_launch_config, generate_turn,
};
use crate::journal::kills::assert_acknowledged_spans_survive_kills;
use crate::journal::{apply_journal_defaults, wait_for_journal_health};
use crate::launcher::assert_secret_is_not_exposed;
use crate::launcher::object_store_client::ObjectStoreClient;

#[tokio::test]
async fn bucket_meets_contract_and_verifies_signatures() {
    let server = S3Server::start_server().await;
    let (launch, object_client) = ObjectStoreClient::add_listener(
        LaunchConfig::new("assembler").with_bucket(&server, "one"),
        "/journal/one",
    );
    let envoy = Envoy::start_process(&launch).await;
    object_client.assert_contract().await;
    assert_eq!(object_client.put_object("test", "kept").await, 200);
    assert_eq!(
        Call::new_get(&server.build_filer_url("one/test"))
            .send_request()
            .await
            .to_text(),
        "kept"
    );
    assert_secret_is_not_exposed(&envoy, s3::SECRET_ACCESS_KEY).await;
    drop(envoy);

    let patched_envoy = Envoy::start_process(&launch.clone().with_bootstrap_patch(|_| {})).await;
    assert_eq!(object_client.get_object("test").await.unwrap(), "kept");
    drop(patched_envoy);

    let _envoy = Envoy::start_process(&launch.with_env("AWS_SECRET_ACCESS_KEY", "mistyped")).await;
    assert_eq!(object_client.put_object("test", "replaced").await, 403);
}

#[tokio::test(flavor = "multi_thread")]
async fn bucket_journal_survives_ten_kills() {
    let server = S3Server::start_server().await;
    assert_acknowledged_spans_survive_kills(
        Fixture::start_with_launch(|launch| {
            apply_journal_defaults(launch).with_bucket(&server, "only")
        })
        .await,
    )
    .await;
}

#[tokio::test]
async fn second_bucket_writer_runs_without_journal() {
    let server = S3Server::start_server().await;
    let mut fixture =
        Fixture::start_with_launch(|launch| launch.with_bucket(&server, "shared")).await;
    let open_turn = generate_turn(1).with_extended_duration();
    fixture.envoy.export_spans(open_turn.steps()).await;
    // A disconnected writer cannot report a conflict, and the server is slow at startup.
    wait_for_journal_health(&fixture.envoy, "healthy").await;
    let second_writer = Envoy::start_process(
        &build_launch_config("sidecar", &fixture.runtime, &fixture.ingest)
            .with_bucket(&server, "shared"),
    )
    .await;
    let other_turn = generate_turn(2);
    second_writer.export_spans(&other_turn.spans).await;
    wait_for_journal_health(&second_writer, "refused").await;
    second_writer.wait_for_log(&["another process"]).await;
    assert_turns_are_complete(&fixture.ingest, from_ref(&other_turn)).await;
    wait_for_journal_health(&fixture.envoy, "healthy").await;
    assert_outcomes(&fixture.envoy, &["ingest ok", "runtime off", "journal ok"]).await;
    assert_check_fails(
        &second_writer,
        "journal",
        &["another process", "WHOLETRACE_BUCKET_URL"],
    )
    .await;

    fixture.envoy.restart_process().await;
    fixture.envoy.export_spans(from_ref(open_turn.root())).await;
    assert_one_request_each(&fixture.ingest, &[open_turn, other_turn]).await;
}
