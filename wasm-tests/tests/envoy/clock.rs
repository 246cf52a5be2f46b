//! Steps of Envoy's wall clock, and spans whose producer wrote wrong times.

mod preload;

use std::fs;
use std::path::PathBuf;
use std::process::Command;
use std::slice::from_ref;
use std::time::{Duration, Instant, SystemTime};

use harness::envoy::{Envoy, Signal};
use stand_ins::otlp::Span;
use stand_ins::turn::{Turn, TurnGenerator, now_nanos};
use stand_ins::wait::wait_until;
use tempfile::TempDir;

use crate::fixture::{
    Fixture, SETTLE_TIME, assert_turns_are_complete, collect_spans, export_foreign_span,
    generate_tool_span, generate_turn,
};

const HOUR_SECONDS: i64 = 3600;
const NANOS_PER_SECOND: u64 = 1_000_000_000;

/// The wall clock of the processes that preload its library. The machine's clock is never changed.
struct ShiftedClock {
    directory: TempDir,
}

impl ShiftedClock {
    fn new() -> Self {
        let clock = Self {
            directory: TempDir::new().unwrap(),
        };
        let mut rustc = Command::new("rustc");
        rustc
            .args(["--edition", "2024", "--crate-type", "cdylib", "-o"])
            .arg(clock.library_path());
        rustc.arg(concat!(
            env!("CARGO_MANIFEST_DIR"),
            "/tests/envoy/clock/preload.rs"
        ));
        assert!(
            rustc
                .env("CLOCK_OFFSET_PATH", clock.offset_path())
                .status()
                .unwrap()
                .success()
        );
        clock
    }

    fn library_path(&self) -> PathBuf {
        self.directory.path().join("preload.so")
    }

    fn offset_path(&self) -> PathBuf {
        self.directory.path().join("offset")
    }

    /// Returns once the `Date` header of `envoy` shows the offset.
    async fn set_offset(&self, envoy: &Envoy, offset_seconds: i64) {
        let temporary_path = self.directory.path().join("offset.new");
        fs::write(&temporary_path, offset_seconds.to_le_bytes()).unwrap();
        fs::rename(temporary_path, self.offset_path()).unwrap();
        wait_until(
            &format!("Envoy's clock to be off by {offset_seconds} s"),
            async || {
                let date = httpdate::parse_http_date(
                    envoy
                        .send_admin_request("GET", "/ready")
                        .await
                        .get_header("date"),
                )
                .unwrap();
                let envoy_seconds = date
                    .duration_since(SystemTime::UNIX_EPOCH)
                    .unwrap()
                    .as_secs();
                envoy_seconds.abs_diff(shift_nanos(now_nanos(), offset_seconds) / NANOS_PER_SECOND)
                    < 60
            },
        )
        .await;
    }
}

fn shift_nanos(nanos: u64, offset_seconds: i64) -> u64 {
    nanos.strict_add_signed(offset_seconds * NANOS_PER_SECOND as i64)
}

/// With a journal, steps the clock to each offset in turn while a turn is open.
async fn assert_delivery_across_steps(offsets_seconds: &[i64]) {
    const MAX_DELAY: Duration = Duration::from_secs(20);
    let clock = ShiftedClock::new();
    let fixture = Fixture::start_with_launch(|launch| {
        launch
            .with_journal()
            .with_env("LD_PRELOAD", clock.library_path().display())
    })
    .await;
    let open_turn = generate_turn(0);
    fixture.envoy.export_spans(open_turn.steps()).await;
    for (seed, &offset_seconds) in (1..).zip(offsets_seconds) {
        clock.set_offset(&fixture.envoy, offset_seconds).await;
        // One Runtime shares the stepped clock, and one runs on another host.
        let local_turn =
            generate_turn(2 * seed).with_end_time(shift_nanos(now_nanos(), offset_seconds));
        let spans = collect_spans(&[local_turn, generate_turn(2 * seed + 1)]);
        let exported_at = Instant::now();
        fixture.envoy.export_spans(&spans).await;
        wait_until("both turns", async || {
            fixture.ingest.lock_store().count_missing_spans(&spans) == 0
        })
        .await;
        let delay = exported_at.elapsed();
        assert!(
            (SETTLE_TIME / 2..MAX_DELAY).contains(&delay),
            "offset {offset_seconds} s: delivered after {delay:?}"
        );
        assert_eq!(
            fixture
                .ingest
                .lock_store()
                .count_missing_spans(open_turn.steps()),
            open_turn.steps().len(),
            "the open turn was sent early"
        );
    }
    fixture.envoy.export_spans(from_ref(open_turn.root())).await;
    fixture.wait_for_complete_trace(&open_turn).await;
    assert_eq!(
        fixture.envoy.get_status().await["journal"]["health"],
        "healthy"
    );
    assert_eq!(fixture.envoy.get_metric("exports_refused").await, 0);
    assert_eq!(fixture.envoy.get_metric("takeovers").await, 0);
}

#[tokio::test]
async fn backward_clock_step_delays_nothing() {
    assert_delivery_across_steps(&[-HOUR_SECONDS, 0]).await;
}

#[tokio::test]
async fn forward_clock_step_expires_nothing() {
    assert_delivery_across_steps(&[48 * HOUR_SECONDS, 0]).await;
}

/// Maps a span's start and end, in nanoseconds, to what a faulty producer writes.
type TimeFault = fn(u64, u64) -> (u64, u64);

const TIME_FAULTS: [TimeFault; 9] = [
    |start, end| (start / 1_000, end / 1_000),
    |start, end| (start / 1_000_000, end / 1_000_000),
    |start, end| (start / NANOS_PER_SECOND, end / NANOS_PER_SECOND),
    |start, end| (start, end / 1_000_000),
    |start, end| (1, 1 + end - start),
    |_, _| (0, 0),
    |start, _| (start, shift_nanos(start, -HOUR_SECONDS)),
    |start, end| (start * 3, end * 3),
    |_, _| (u64::MAX, u64::MAX),
];

fn apply_time_fault(span: &mut Span, fault: TimeFault) {
    (span.start_time_unix_nano, span.end_time_unix_nano) =
        fault(span.start_time_unix_nano, span.end_time_unix_nano);
}

#[tokio::test]
async fn invalid_timestamps_preserve_trace_id() {
    let fixture = Fixture::start_with_defaults().await;
    let mut turns: Vec<Turn> = Vec::new();
    for fault in TIME_FAULTS {
        // A step, the root, and the tool's span.
        for index in [0, 5, 6] {
            let mut faulty_turn = generate_turn(turns.len() as u64);
            faulty_turn.spans.push(generate_tool_span(&faulty_turn));
            apply_time_fault(&mut faulty_turn.spans[index], fault);
            turns.push(faulty_turn);
        }
    }
    fixture.envoy.export_spans(&collect_spans(&turns)).await;
    fixture
        .envoy
        .wait_for_metric("traces_delivered", turns.len())
        .await;
    assert_eq!(fixture.envoy.get_metric("traces_continued").await, 0);
    assert_turns_are_complete(&fixture.ingest, &turns).await;
}

#[tokio::test]
async fn late_invalid_timestamps_erase_no_spans() {
    let mut fixture = Fixture::start_with_launch(|launch| {
        launch.with_config(serde_json::json!({"assemble": {"idle": "2s"}}))
    })
    .await;
    let turns: Vec<_> = (0..TIME_FAULTS.len() as u64).map(generate_turn).collect();
    let mut generator = TurnGenerator::new(100);
    let mut late_spans = Vec::new();
    for (turn, fault) in turns.iter().zip(TIME_FAULTS) {
        let mut late_span = generator.generate_child_span(&turn.spans[1], "GET /parcels");
        apply_time_fault(&mut late_span, fault);
        late_spans.push(late_span);
    }
    fixture.envoy.export_spans(&collect_spans(&turns)).await;
    assert_turns_are_complete(&fixture.ingest, &turns).await;
    fixture.envoy.signal_envoy_and_wait(Signal::TERM).await;
    fixture.envoy.restart_process().await;
    for late_span in &late_spans {
        export_foreign_span(&fixture.envoy, late_span).await;
    }
    wait_until("the late spans", async || {
        fixture.ingest.lock_store().count_missing_spans(&late_spans) == 0
    })
    .await;
    assert_eq!(
        fixture.ingest.lock_store().count_complete_turns(&turns),
        turns.len()
    );
}
