//! The Runtime's exporter: JSON batches, one post at a time, dropped after three retries.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::sync::Notify;
use tokio::time::{sleep, timeout};

use crate::http::Client;
use crate::otlp::{Span, WireFormat, build_runtime_export};

const MAX_BATCH_SPANS: usize = 512;
/// The entire queue is dropped once this many spans are queued behind a slow POST.
const MAX_QUEUED_SPANS: usize = 8192;
const EXPORT_TIMEOUT: Duration = Duration::from_secs(10);
const RETRY_DELAYS_MS: [u64; 3] = [500, 1000, 2000];

/// The real Runtime's delay before it exports a partial batch.
pub const BATCH_DELAY: Duration = Duration::from_secs(2);

#[derive(Clone)]
pub struct ExportTarget {
    pub url: String,
    pub token: Option<String>,
    pub batch_delay: Duration,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct ExportTotals {
    pub queued_count: usize,
    pub acknowledged_count: usize,
    pub dropped_count: usize,
}

#[derive(Default)]
pub struct Exporter {
    queue: Mutex<VecDeque<Span>>,
    totals: Mutex<ExportTotals>,
    batch_full_signal: Notify,
}

impl Exporter {
    pub fn enqueue_span(&self, span: Span) {
        let (mut totals, mut queue) = (self.totals.lock().unwrap(), self.queue.lock().unwrap());
        totals.queued_count += 1;
        queue.push_back(span);
        let is_posting = totals.queued_count > queue.len();
        if is_posting && queue.len() >= MAX_QUEUED_SPANS {
            totals.queued_count -= queue.len();
            totals.dropped_count += queue.drain(..).len();
        } else if queue.len() == MAX_BATCH_SPANS {
            self.batch_full_signal.notify_one();
        }
    }

    pub fn totals(&self) -> ExportTotals {
        *self.totals.lock().unwrap()
    }

    pub async fn run_export_loop(self: Arc<Self>, target: ExportTarget) {
        let client = Client::new_http1();
        loop {
            if self.queue.lock().unwrap().len() < MAX_BATCH_SPANS {
                let _ = timeout(target.batch_delay, self.batch_full_signal.notified()).await;
            }
            let batch = self.take_batch();
            if batch.is_empty() {
                continue;
            }
            let is_acknowledged = post_batch(&client, &target, &batch).await;
            let mut totals = self.totals.lock().unwrap();
            totals.queued_count -= batch.len();
            match is_acknowledged {
                true => totals.acknowledged_count += batch.len(),
                false => totals.dropped_count += batch.len(),
            }
        }
    }

    fn take_batch(&self) -> Vec<Span> {
        let mut queue = self.queue.lock().unwrap();
        let size = queue.len().min(MAX_BATCH_SPANS);
        queue.drain(..size).collect()
    }
}

/// Whether the batch was acknowledged. `Retry-After` is ignored, as the Runtime ignores it.
async fn post_batch(client: &Client, target: &ExportTarget, batch: &[Span]) -> bool {
    let call = WireFormat::Json.build_call(&target.url, &build_runtime_export(batch));
    let call = target
        .token
        .iter()
        .fold(call, |call, token| call.with_bearer_token(token));
    for delay in [0].into_iter().chain(RETRY_DELAYS_MS) {
        sleep(Duration::from_millis(delay)).await;
        if let Ok(Ok(reply)) = timeout(EXPORT_TIMEOUT, call.send_request_with_client(client)).await
            && reply.status != 429
            && reply.status < 500
        {
            return reply.status < 300;
        }
    }
    false
}
