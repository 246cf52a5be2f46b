//! Polls for a condition, with a timeout that allows for a loaded machine.

use std::time::{Duration, Instant};

const WAIT_TIMEOUT: Duration = Duration::from_secs(60);

/// Polls until `probe` returns a value. On timeout, panics with `description`.
pub async fn wait_until_some<T>(description: &str, mut probe: impl AsyncFnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(value) = probe().await {
            return value;
        }
        assert!(
            start.elapsed() < WAIT_TIMEOUT,
            "timed out waiting for {description}"
        );
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
}

pub async fn wait_until(description: &str, mut condition: impl AsyncFnMut() -> bool) {
    wait_until_some(description, async || condition().await.then_some(())).await;
}
