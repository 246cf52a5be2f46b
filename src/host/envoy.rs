//! Implements [`Host`] with proxy-wasm host calls.
//!
//! The SDK panics on a header that is not UTF-8, so headers are read as bytes.

use std::cell::Cell;
use std::time::{Duration, UNIX_EPOCH};

use proxy_wasm::hostcalls;
use proxy_wasm::types::{BufferType, MapType, MetricType};

use crate::http::{Call, Reply, Response};
use crate::metrics::{Counter, Gauge, Histogram, METRIC_NAME_PREFIX};
use crate::node::{CallToken, CasVersion, Headers, Host, Metric, QueueId, RequestId, RootId};
use crate::time::{Millis, NANOS_PER_MILLI};

const WASM_PAGE_BYTES: u64 = 64 << 10;

pub struct Envoy {
    /// The root or request whose callback is running.
    pub context_id: Cell<u32>,
    counter_ids: Vec<u32>,
    gauge_ids: Vec<u32>,
    histogram_ids: Vec<u32>,
}

impl Envoy {
    pub fn new(context_id: u32) -> Self {
        let define_metrics = |kind, names: &[&str]| {
            names
                .iter()
                .filter_map(|name| {
                    hostcalls::define_metric(kind, &[METRIC_NAME_PREFIX, name].concat()).ok()
                })
                .collect()
        };
        Self {
            context_id: Cell::new(context_id),
            counter_ids: define_metrics(MetricType::Counter, Counter::NAMES),
            gauge_ids: define_metrics(MetricType::Gauge, Gauge::NAMES),
            histogram_ids: define_metrics(MetricType::Histogram, Histogram::NAMES),
        }
    }

    fn run_in_context(&self, context_id: u32, callback: impl FnOnce()) {
        if context_id == self.context_id.get() {
            callback();
        } else if hostcalls::set_effective_context(context_id).is_ok() {
            callback();
            _ = hostcalls::set_effective_context(self.context_id.get());
        }
    }
}

fn get_header(map: MapType, name: &str) -> Option<Vec<u8>> {
    hostcalls::get_map_value_bytes(map, name).ok()?
}

fn get_status(map: MapType) -> Option<u32> {
    str::from_utf8(&get_header(map, ":status")?)
        .ok()?
        .parse()
        .ok()
}

/// Call only inside `on_http_call_response`. If `body_size` is `None`, returns status 0 without
/// reading the response.
pub fn read_call_response(header_count: usize, body_size: Option<usize>) -> Response {
    // A call that was reset has no headers, and the SDK panics on a missing header map.
    let Some(body_size) = body_size.filter(|_| header_count > 0) else {
        return Response::default();
    };
    let map = MapType::HttpCallResponseHeaders;
    let status = get_status(map).unwrap_or(0);
    let retry_after = (status >= 300)
        .then(|| String::from_utf8(get_header(map, "retry-after")?).ok())
        .flatten();
    let body = (body_size > 0)
        .then(|| hostcalls::get_buffer(BufferType::HttpCallResponseBody, 0, body_size).ok()?);
    Response {
        status,
        retry_after,
        body: body.flatten().unwrap_or_default(),
    }
}

impl Host for Envoy {
    fn read_wall_clock_nanos(&self) -> u64 {
        let now = hostcalls::get_current_time()
            .ok()
            .and_then(|now| now.duration_since(UNIX_EPOCH).ok());
        now.map_or(0, |now| {
            now.as_secs() * 1_000_000_000 + u64::from(now.subsec_nanos())
        })
    }

    fn read_monotonic_millis(&self) -> u64 {
        // `std::time::Instant` hides the reading, which the VMs must share.
        // SAFETY: the call takes no pointer, and returns an integer.
        unsafe { wasip1::clock_time_get(wasip1::CLOCKID_MONOTONIC, 1) }.unwrap_or(0)
            / NANOS_PER_MILLI
    }

    fn get_memory_bytes(&self) -> u64 {
        std::arch::wasm32::memory_size(0) as u64 * WASM_PAGE_BYTES
    }

    fn report_metric(&self, metric: Metric, value: u64) {
        let metric_id = match metric {
            Metric::Counter(counter) => self.counter_ids.get(counter as usize),
            Metric::Gauge(gauge) => self.gauge_ids.get(gauge as usize),
            Metric::Histogram(histogram) => self.histogram_ids.get(histogram as usize),
        };
        _ = match (metric, metric_id) {
            (_, None) => Ok(()),
            (Metric::Counter(_), Some(id)) => hostcalls::increment_metric(*id, value as i64),
            (_, Some(id)) => hostcalls::record_metric(*id, value),
        };
    }

    fn set_tick_period(&self, root: RootId, period: Millis) {
        self.run_in_context(root, || {
            _ = hostcalls::set_tick_period(Duration::from_millis(period))
        });
    }

    fn send_call(&self, call: &Call) -> Option<CallToken> {
        let headers = call
            .headers
            .iter()
            .map(|(name, value)| (*name, value.as_str()))
            .collect();
        let body = Some(call.body.as_slice()).filter(|body| !body.is_empty());
        hostcalls::dispatch_http_call(
            &call.cluster,
            headers,
            body,
            Vec::new(),
            Duration::from_millis(call.timeout),
        )
        .ok()
    }

    fn send_reply(&self, request: RequestId, reply: &Reply) {
        self.run_in_context(request, || {
            _ = hostcalls::send_http_response(reply.status, reply.list_headers(), Some(&reply.body))
        });
    }

    fn read_shared_data(&self, key: &str) -> (Vec<u8>, CasVersion) {
        let (bytes, version) = hostcalls::get_shared_data(key).unwrap_or_default();
        // A write to a missing key succeeds with any version. `u32::MAX` makes it fail if the key
        // has since been created.
        (bytes.unwrap_or_default(), version.unwrap_or(u32::MAX))
    }

    fn write_shared_data(&self, key: &str, value: &[u8], version: CasVersion) -> bool {
        hostcalls::set_shared_data(key, Some(value), Some(version)).is_ok()
    }

    fn open_queue(&self, name: &str) -> QueueId {
        hostcalls::resolve_shared_queue("", name)
            .ok()
            .flatten()
            .unwrap_or_else(|| self.watch_queue(name))
    }

    fn watch_queue(&self, name: &str) -> QueueId {
        hostcalls::register_shared_queue(name).unwrap_or_default()
    }

    fn enqueue_item(&self, queue: QueueId, item: &[u8]) -> bool {
        hostcalls::enqueue_shared_queue(queue, Some(item)).is_ok()
    }

    fn dequeue_item(&self, queue: QueueId) -> Option<Vec<u8>> {
        hostcalls::dequeue_shared_queue(queue).ok()?
    }

    fn get_request_header(&self, name: &str) -> Option<Vec<u8>> {
        get_header(MapType::HttpRequestHeaders, name)
    }

    fn get_request_headers(&self) -> Headers {
        hostcalls::get_map_bytes(MapType::HttpRequestHeaders).unwrap_or_default()
    }

    fn set_request_header(&self, name: &str, value: Option<&str>) {
        _ = hostcalls::set_map_value(MapType::HttpRequestHeaders, name, value);
    }

    fn get_response_status(&self) -> Option<u32> {
        get_status(MapType::HttpResponseHeaders)
    }

    fn set_response_header(&self, name: &str, value: &str) {
        _ = hostcalls::set_map_value(MapType::HttpResponseHeaders, name, Some(value));
    }

    fn get_property(&self, path: &[&str]) -> Option<Vec<u8>> {
        hostcalls::get_property(path.to_vec()).ok()?
    }

    fn copy_chunk(&self, size: usize) -> Vec<u8> {
        hostcalls::get_buffer(BufferType::HttpRequestBody, 0, size)
            .ok()
            .flatten()
            .unwrap_or_default()
    }

    fn discard_chunk(&self, size: usize) {
        _ = hostcalls::set_buffer(BufferType::HttpRequestBody, 0, size, &[]);
    }
}
