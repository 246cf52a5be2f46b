//! The Runtime's database connections, which reads of turns share with its other clients.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::{sleep, timeout};

const POOL_SIZE: usize = 4;
/// Covers both the wait for a connection and the scan.
const READ_TIMEOUT: Duration = Duration::from_secs(2);

pub struct ConnectionPool {
    connections: Arc<Semaphore>,
    scan_time: Mutex<Duration>,
    /// Each read holds a clone, so that a read is no longer counted once its client disconnects.
    active_reads: Arc<()>,
    peak_read_count: AtomicUsize,
}

impl Default for ConnectionPool {
    fn default() -> Self {
        let connections = Arc::new(Semaphore::new(POOL_SIZE));
        Self {
            connections,
            scan_time: Mutex::default(),
            active_reads: Arc::default(),
            peak_read_count: AtomicUsize::new(0),
        }
    }
}

impl ConnectionPool {
    /// `None` if the read timed out.
    pub async fn run_query<T>(&self, read_rows: impl FnOnce() -> T) -> Option<T> {
        let read_guard = self.active_reads.clone();
        self.peak_read_count
            .fetch_max(Arc::strong_count(&read_guard) - 1, Ordering::Relaxed);
        let scan_time = *self.scan_time.lock().unwrap();
        let scan = async {
            let _connection = self.acquire_connections(1).await;
            sleep(scan_time).await;
            read_rows()
        };
        timeout(READ_TIMEOUT, scan).await.ok()
    }

    pub async fn acquire_connections(&self, count: u32) -> OwnedSemaphorePermit {
        self.connections
            .clone()
            .acquire_many_owned(count)
            .await
            .expect("the pool is never closed")
    }

    pub fn set_scan_time(&self, scan_time: Duration) {
        *self.scan_time.lock().unwrap() = scan_time;
    }

    pub fn get_peak_read_count(&self) -> usize {
        self.peak_read_count.load(Ordering::Relaxed)
    }
}
