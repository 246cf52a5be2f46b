//! Requests whose bodies never end.

use std::time::Duration;

use futures_util::future::join_all;
use stand_ins::otlp::PROTOBUF;
use stand_ins::turn::{TurnGenerator, TurnShape};
use stand_ins::wait::wait_until;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::timeout;

use crate::fixture::{Fixture, sleep_past_settle};
use crate::open_turns::OpenTurns;

/// Sends the headers of a POST whose `Content-Length` is `length`.
async fn start_upload(fixture: &Fixture, path: &str, length: usize) -> TcpStream {
    let mut upload = TcpStream::connect(("127.0.0.1", fixture.envoy.ports.otlp))
        .await
        .unwrap();
    upload.set_nodelay(true).unwrap();
    let head = format!(
        "POST {path} HTTP/1.1\r\nhost: a\r\ncontent-type: {PROTOBUF}\r\ncontent-length: \
         {length}\r\n\r\n"
    );
    upload.write_all(head.as_bytes()).await.unwrap();
    upload
}

/// Envoy may have responded and closed the connection, or have stopped reading it.
async fn send_body_bytes(upload: &mut TcpStream, bytes: usize) {
    _ = timeout(Duration::from_secs(2), upload.write_all(&vec![0; bytes])).await;
}

#[tokio::test]
async fn unrouted_uploads_are_not_buffered() {
    let fixture =
        Fixture::start_with_launch(|launch| launch.with_env("WHOLETRACE_TOKEN", "token")).await;
    let open_turns = OpenTurns::export_steps(&fixture.envoy).await;
    let (initial_bytes, mut uploads) = (fixture.envoy.read_resident_bytes(), Vec::new());
    for path in ["/other", "/metrics", "/ready"].repeat(20) {
        let mut upload = start_upload(&fixture, path, 4 << 20).await;
        send_body_bytes(&mut upload, 4_090_000).await;
        uploads.push(upload);
    }
    sleep_past_settle().await;
    let growth_mib = fixture
        .envoy
        .read_resident_bytes()
        .saturating_sub(initial_bytes)
        >> 20;
    assert!(growth_mib < 40, "resident memory grew by {growth_mib} MiB");
    open_turns
        .assert_delivered_within_memory_limit(&[&fixture.envoy], &fixture.ingest)
        .await;
}

#[tokio::test]
async fn stalled_uploads_are_bounded_and_time_out() {
    let fixture = Fixture::start_with_unlimited_ingest(|launch| launch).await;
    let open_turns = OpenTurns::export_steps(&fixture.envoy).await;
    let mut uploads = Vec::new();
    for _ in 0..126 {
        uploads.push(start_upload(&fixture, "/v1/traces", 60_000_000).await);
    }
    wait_until("Envoy to read the request headers", async || {
        fixture
            .envoy
            .get_stat("http.otlp.downstream_rq_active")
            .await
            >= 126
    })
    .await;
    let get_received_bytes = async || {
        fixture
            .envoy
            .get_stat("http.otlp.downstream_cx_rx_bytes_total")
            .await
    };
    // Each chunk ends one byte past eight times the previous total, where a buffer sized by the
    // declared length would grow.
    for chunk_size in [3110, 21_771, 174_168] {
        let expected_bytes = get_received_bytes().await + (chunk_size * uploads.len()) as u64;
        for upload in &mut uploads {
            send_body_bytes(upload, chunk_size).await;
        }
        wait_until("Envoy to read the chunk", async || {
            get_received_bytes().await >= expected_bytes
        })
        .await;
    }
    let large_turn = TurnGenerator::new(1).generate_turn(&TurnShape {
        padding_bytes: 2_000_000,
        ..TurnShape::default()
    });
    fixture.envoy.export_spans(&large_turn.spans).await;
    fixture.wait_for_complete_trace(&large_turn).await;

    let send_throttled_upload = async |mut upload: TcpStream| {
        let mut status_line = [0; 12];
        while timeout(Duration::from_secs(1), upload.readable())
            .await
            .is_err()
        {
            send_body_bytes(&mut upload, 1).await;
        }
        upload.read_exact(&mut status_line).await.unwrap();
        String::from_utf8_lossy(&status_line).into_owned()
    };
    let status_lines = timeout(
        Duration::from_secs(75),
        join_all(uploads.into_iter().map(send_throttled_upload)),
    )
    .await;
    assert_eq!(
        status_lines.expect("an upload exceeded its timeout"),
        ["HTTP/1.1 503"; 126]
    );
    open_turns
        .assert_delivered_within_memory_limit(&[&fixture.envoy], &fixture.ingest)
        .await;
}
