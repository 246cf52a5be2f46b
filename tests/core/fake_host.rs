//! A host for nodes: one process's shared values, queues and metrics, on a virtual clock.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, VecDeque};
use std::rc::Rc;

use wholetrace::http::{Call, Reply};
use wholetrace::metrics::{Counter, Gauge};
use wholetrace::node::{CallToken, CasVersion, Headers, Host, Metric, QueueId, RequestId, RootId};

pub type Clock = Rc<Cell<u64>>;
pub type VmId = u32;

/// A side effect of a callback, which the proxy applies once the callback has returned.
pub enum Effect {
    TickPeriod {
        vm: VmId,
        root: RootId,
        period: u64,
    },
    Call {
        vm: VmId,
        context: u32,
        token: CallToken,
        call: Call,
    },
    Reply {
        request: RequestId,
        reply: Reply,
    },
    QueueReady {
        vm: VmId,
        root: RootId,
        queue: QueueId,
    },
}

struct SharedQueue {
    name: String,
    items: VecDeque<Vec<u8>>,
    watcher: (VmId, RootId),
}

pub struct ProcessState {
    pub shared_values: BTreeMap<String, (Vec<u8>, CasVersion)>,
    queues: Vec<SharedQueue>,
    pub effects: VecDeque<Effect>,
    /// The virtual time at which the monotonic clock reads zero.
    pub monotonic_origin: u64,
    /// Milliseconds by which the wall clock is ahead of the virtual clock.
    pub wall_clock_offset: i64,
    /// Indexed by `Counter`.
    counters: Vec<u64>,
    /// Indexed by `Gauge`.
    gauges: Vec<u64>,
    /// Counts the times that an assembler set its gauges. Any VM that loads a configuration sets
    /// `ConfigRejected`.
    pub gauge_report_count: u64,
    last_call_token: CallToken,
}

impl ProcessState {
    pub fn new(monotonic_origin: u64, wall_clock_offset: i64) -> Self {
        Self {
            shared_values: BTreeMap::new(),
            queues: Vec::new(),
            effects: VecDeque::new(),
            monotonic_origin,
            wall_clock_offset,
            counters: vec![0; Counter::ALL.len()],
            gauges: vec![0; Gauge::ALL.len()],
            gauge_report_count: 0,
            last_call_token: 0,
        }
    }

    pub fn get_counter(&self, counter: Counter) -> u64 {
        self.counters[counter as usize]
    }

    pub fn get_gauge(&self, gauge: Gauge) -> u64 {
        self.gauges[gauge as usize]
    }
}

/// The state that Envoy exposes to the running callback.
#[derive(Default)]
pub struct CallbackContext {
    pub id: u32,
    pub root: RootId,
    /// `None` where the SDK would panic.
    pub headers: Option<Headers>,
    pub port: u64,
    pub connection: u64,
    pub chunk: Vec<u8>,
}

pub struct FakeHost {
    pub vm: VmId,
    pub clock: Clock,
    pub process: Rc<RefCell<ProcessState>>,
    pub context: RefCell<CallbackContext>,
    pub memory_bytes: Cell<u64>,
}

impl FakeHost {
    fn push_effect(&self, effect: Effect) {
        self.process.borrow_mut().effects.push_back(effect);
    }
}

impl Host for FakeHost {
    fn read_monotonic_millis(&self) -> u64 {
        self.clock.get() - self.process.borrow().monotonic_origin
    }

    fn read_wall_clock_nanos(&self) -> u64 {
        self.clock
            .get()
            .saturating_add_signed(self.process.borrow().wall_clock_offset)
            * 1_000_000
    }

    fn get_memory_bytes(&self) -> u64 {
        self.memory_bytes.get()
    }

    fn report_metric(&self, metric: Metric, value: u64) {
        let mut process = self.process.borrow_mut();
        match metric {
            Metric::Counter(counter) => {
                assert!(value > 0, "Envoy refuses an increment of zero");
                process.counters[counter as usize] += value;
            }
            Metric::Gauge(gauge) => {
                process.gauges[gauge as usize] = value;
                process.gauge_report_count += u64::from(gauge != Gauge::ConfigRejected);
            }
            Metric::Histogram(_) => {}
        }
    }

    fn set_tick_period(&self, root: RootId, period: u64) {
        self.push_effect(Effect::TickPeriod {
            vm: self.vm,
            root,
            period,
        });
    }

    fn send_call(&self, call: &Call) -> Option<CallToken> {
        self.process.borrow_mut().last_call_token += 1;
        let token = self.process.borrow().last_call_token;
        self.push_effect(Effect::Call {
            vm: self.vm,
            context: self.context.borrow().id,
            token,
            call: call.clone(),
        });
        Some(token)
    }

    fn send_reply(&self, request: RequestId, reply: &Reply) {
        self.push_effect(Effect::Reply {
            request,
            reply: reply.clone(),
        });
    }

    fn read_shared_data(&self, key: &str) -> (Vec<u8>, CasVersion) {
        self.process
            .borrow()
            .shared_values
            .get(key)
            .cloned()
            .unwrap_or_default()
    }

    fn write_shared_data(&self, key: &str, value: &[u8], version: CasVersion) -> bool {
        let values = &mut self.process.borrow_mut().shared_values;
        match values.get_mut(key) {
            Some((stored_value, stored_version)) if *stored_version == version => {
                value.clone_into(stored_value);
                *stored_version += 1;
            }
            None if version == 0 => _ = values.insert(key.into(), (value.into(), 1)),
            _ => return false,
        }
        true
    }

    fn open_queue(&self, name: &str) -> QueueId {
        let queues = &mut self.process.borrow_mut().queues;
        queues
            .iter()
            .position(|queue| queue.name == name)
            .unwrap_or_else(|| {
                let watcher = (self.vm, self.context.borrow().root);
                queues.push(SharedQueue {
                    name: name.into(),
                    items: VecDeque::new(),
                    watcher,
                });
                queues.len() - 1
            }) as QueueId
    }

    fn watch_queue(&self, name: &str) -> QueueId {
        let queue = self.open_queue(name);
        self.process.borrow_mut().queues[queue as usize].watcher =
            (self.vm, self.context.borrow().root);
        queue
    }

    fn enqueue_item(&self, queue: QueueId, item: &[u8]) -> bool {
        self.process.borrow_mut().queues[queue as usize]
            .items
            .push_back(item.into());
        let (vm, root) = self.process.borrow().queues[queue as usize].watcher;
        self.push_effect(Effect::QueueReady { vm, root, queue });
        true
    }

    fn dequeue_item(&self, queue: QueueId) -> Option<Vec<u8>> {
        self.process.borrow_mut().queues[queue as usize]
            .items
            .pop_front()
    }

    fn get_request_header(&self, name: &str) -> Option<Vec<u8>> {
        let context = self.context.borrow();
        let headers = context
            .headers
            .as_ref()
            .expect("Envoy has no request headers in this callback");
        headers
            .iter()
            .find(|(header_name, _)| header_name == name)
            .map(|(_, value)| value.clone())
    }

    fn get_request_headers(&self) -> Headers {
        self.context
            .borrow()
            .headers
            .clone()
            .expect("Envoy has no request headers in this callback")
    }

    fn set_request_header(&self, name: &str, value: Option<&str>) {
        let mut context = self.context.borrow_mut();
        let headers = context
            .headers
            .as_mut()
            .expect("Envoy has no request headers in this callback");
        headers.retain(|(header_name, _)| header_name != name);
        headers.extend(value.map(|value| (name.into(), value.into())));
    }

    fn get_response_status(&self) -> Option<u32> {
        Some(200)
    }

    fn set_response_header(&self, _: &str, _: &str) {}

    fn get_property(&self, path: &[&str]) -> Option<Vec<u8>> {
        let context = self.context.borrow();
        match path {
            ["destination", "port"] => Some(context.port.to_le_bytes().into()),
            ["connection", "id"] => Some(context.connection.to_le_bytes().into()),
            _ => None,
        }
    }

    fn copy_chunk(&self, size: usize) -> Vec<u8> {
        self.context.borrow().chunk[..size].into()
    }

    fn discard_chunk(&self, _: usize) {}
}
