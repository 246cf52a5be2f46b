//! Admission control, so that many tests can run on few cores.
//!
//! A test spends most of its time waiting, and most of its CPU time in Envoy's start, which
//! compiles the module. So a test is admitted only while fewer CPU-bound tasks run than there are
//! cores. A test that has been admitted never queues again, since a delayed restart would change
//! what it tests.

use std::cell::Cell;
use std::num::NonZero;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread::available_parallelism;
use std::time::Duration;

use tokio::sync::Mutex;
use tokio::time::sleep;

const POLL_INTERVAL: Duration = Duration::from_millis(10);

static RESERVATION_COUNT: AtomicUsize = AtomicUsize::new(0);
/// Tokio's mutex is fair, so tests are admitted in order of arrival.
static ADMISSION_QUEUE: Mutex<()> = Mutex::const_new(());

thread_local! {
    /// Each test has a thread of its own.
    static IS_ADMITTED: Cell<bool> = const { Cell::new(false) };
}

/// Counts as one CPU-bound task until it is dropped.
#[must_use]
pub struct CpuReservation(());

/// Waits until this test is admitted. `Envoy::start` calls it, and so does a CPU-bound test, in its
/// first statement.
pub async fn reserve_cpu() -> CpuReservation {
    if IS_ADMITTED.get() {
        return CpuReservation::new();
    }
    let core_count = available_parallelism().map_or(1, NonZero::get);
    let _queue_head = ADMISSION_QUEUE.lock().await;
    while RESERVATION_COUNT.load(Ordering::Relaxed) >= core_count {
        sleep(POLL_INTERVAL).await;
    }
    IS_ADMITTED.set(true);
    CpuReservation::new()
}

impl CpuReservation {
    fn new() -> Self {
        RESERVATION_COUNT.fetch_add(1, Ordering::Relaxed);
        Self(())
    }
}

impl Drop for CpuReservation {
    fn drop(&mut self) {
        RESERVATION_COUNT.fetch_sub(1, Ordering::Relaxed);
    }
}
