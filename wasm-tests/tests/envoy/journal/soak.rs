//! Ten minutes of fresh traces, and then a load of the full budget.

use std::os::unix::fs::MetadataExt;
use std::time::{Duration, Instant};

use stand_ins::turn::{TurnGenerator, TurnShape};
use tokio::time::sleep;

use super::{apply_journal_defaults, list_journal_objects, wait_for_journal_health};
use crate::fixture::{Fixture, collect_spans, export_spans_with_retry};

const MIB: u64 = 1 << 20;

#[tokio::test(flavor = "multi_thread")]
#[ignore = "takes 10 minutes"]
async fn journal_size_stays_bounded_in_soak() {
    let mut fixture = Fixture::start_with_launch(apply_journal_defaults).await;
    let (mut generator, mut received_bytes) = (TurnGenerator::new(1), 0);
    for minute in 1..=10 {
        let (start, mut peak) = (Instant::now(), (0, 0));
        while start.elapsed() < Duration::from_secs(60) {
            let spans = collect_spans(&generator.generate_turns(80, &TurnShape::default()));
            export_spans_with_retry(&fixture.envoy, &spans).await;
            received_bytes += spans.iter().map(prost::Message::encoded_len).sum::<usize>() as u64;
            let disk_bytes = list_journal_objects(&fixture.envoy)
                .iter()
                .flat_map(|path| path.metadata())
                .map(|metadata| metadata.blocks() * 512)
                .sum();
            let held_bytes = fixture.envoy.get_metric("held_bytes").await;
            assert!(
                disk_bytes <= 2 * held_bytes + 64 * MIB,
                "{} MiB on disk for {} MiB held",
                disk_bytes / MIB,
                held_bytes / MIB
            );
            peak = peak.max((disk_bytes, held_bytes));
            *fixture.ingest.lock_store() = Default::default();
            sleep(Duration::from_millis(100)).await;
        }
        let written_bytes = fixture.envoy.get_metric("journal_written_bytes").await;
        let [disk_bytes, held_bytes, received_bytes, written_bytes] =
            [peak.0, peak.1, received_bytes, written_bytes].map(|bytes| bytes / MIB);
        println!(
            "minute {minute}: {disk_bytes} MiB on disk for {held_bytes} held; {written_bytes} \
             written for {received_bytes} of spans"
        );
    }
    assert!(
        fixture.envoy.get_metric("traces_released").await > 0,
        "the budget never filled"
    );

    let trace_count = fixture.envoy.get_status().await["held"]["traces"].clone();
    fixture.envoy.restart_process().await;
    let start = Instant::now();
    wait_for_journal_health(&fixture.envoy, "healthy").await;
    println!(
        "{} of {trace_count} traces were loaded in {:?}",
        fixture.envoy.get_status().await["held"]["traces"],
        start.elapsed()
    );
}
