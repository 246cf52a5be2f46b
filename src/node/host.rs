//! The interface from a node to the proxy that it runs in.

use crate::http::{Call, Reply};
use crate::metrics::{Counter, Gauge, Histogram};
use crate::time::Millis;

/// Identifies a root context: one configuration in one VM.
pub type RootId = u32;
pub type RequestId = u32;
pub type QueueId = u32;
pub type CallToken = u32;
/// The compare-and-swap version of a shared value. It changes with each write.
pub type CasVersion = u32;
pub type Headers = Vec<(String, Vec<u8>)>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Metric {
    Counter(Counter),
    Gauge(Gauge),
    Histogram(Histogram),
}

pub trait Host {
    /// The wall clock, in nanoseconds since the Unix epoch.
    fn read_wall_clock_nanos(&self) -> u64;

    /// A clock that never steps. All VMs of the process read the same one, whose origin is
    /// arbitrary.
    fn read_monotonic_millis(&self) -> u64;

    /// The size of this VM's linear memory, which never shrinks.
    fn get_memory_bytes(&self) -> u64;

    /// Adds to a counter, sets a gauge, or records a sample.
    fn report_metric(&self, metric: Metric, value: u64);

    fn set_tick_period(&self, root_id: RootId, period: Millis);

    /// Dispatches `call`, whose response is delivered to the current context. Returns `None` if
    /// dispatch failed.
    fn send_call(&self, call: &Call) -> Option<CallToken>;

    fn send_reply(&self, request_id: RequestId, reply: &Reply);

    // Data and queues shared by all VMs of the process.

    /// Returns an empty value if `key` was never written.
    fn read_shared_data(&self, key: &str) -> (Vec<u8>, CasVersion);

    /// Returns false, and writes nothing, if the current version of `key` differs from `version`.
    fn write_shared_data(&self, key: &str, value: &[u8], version: CasVersion) -> bool;

    /// Opens queue `name` without changing its subscriber.
    fn open_queue(&self, name: &str) -> QueueId;

    /// Opens queue `name`, and subscribes the current root to its notifications.
    fn watch_queue(&self, name: &str) -> QueueId;

    fn enqueue_item(&self, queue_id: QueueId, item: &[u8]) -> bool;

    fn dequeue_item(&self, queue_id: QueueId) -> Option<Vec<u8>>;

    // The current request. Its headers are readable only in the headers callback and the access log
    // phase.

    fn get_request_header(&self, name: &str) -> Option<Vec<u8>>;

    fn get_request_headers(&self) -> Headers;

    /// A `value` of `None` removes the header.
    fn set_request_header(&self, name: &str, value: Option<&str>);

    fn get_response_status(&self) -> Option<u32>;

    fn set_response_header(&self, name: &str, value: &str);

    /// The request attribute at `path`.
    fn get_property(&self, path: &[&str]) -> Option<Vec<u8>>;

    /// The proxy encodes a numeric attribute as eight little-endian bytes.
    fn get_number_property(&self, path: &[&str]) -> Option<u64> {
        Some(u64::from_le_bytes(
            self.get_property(path)?.try_into().ok()?,
        ))
    }

    /// Copies `chunk_size` bytes of the current request body chunk.
    fn copy_chunk(&self, chunk_size: usize) -> Vec<u8>;

    /// Empties the current chunk, so that later filters do not buffer it.
    fn discard_chunk(&self, chunk_size: usize);
}
