//! One Envoy process with real nodes in it: its modules, their VMs and roots, and its requests.

use std::cell::{Ref, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;

use fastrand::Rng;
use wholetrace::config::Settings;
use wholetrace::http::{Call, Reply, Response};
use wholetrace::node::{CallToken, FilterAction, Headers, Node, QueueId, RequestId, RootId};
use wholetrace::propagation::TraceParent;

use crate::fake_host::{CallbackContext, Clock, Effect, FakeHost, ProcessState, VmId};

/// The main thread, which serves no request, and two workers.
const THREAD_COUNT: usize = 3;

/// The VM and context that receive the response to a call.
#[derive(Clone, Copy, Debug)]
pub struct CallOrigin {
    vm: VmId,
    context: u32,
    token: CallToken,
}

pub enum ProxyOutput {
    Call(CallOrigin, Call),
    Reply(RequestId, Reply),
}

enum VmEvent {
    Tick(RootId),
    QueueReady(RootId, QueueId),
    Response(CallOrigin, Response),
    /// The root's listener has drained.
    Drain(RootId),
    Request {
        id: RequestId,
        root: RootId,
        headers: Headers,
        body: Vec<u8>,
    },
}

struct Vm {
    node: Node<FakeHost>,
    thread_index: usize,
    /// The root contexts with a live listener, oldest first, each with its tick period and the time
    /// of its next tick.
    roots: BTreeMap<RootId, (u64, u64)>,
    retained_roots: Vec<RootId>,
    stalled_until: u64,
}

pub struct Proxy {
    pub settings: Rc<Settings>,
    pub outputs: Vec<ProxyOutput>,
    clock: Clock,
    process: Rc<RefCell<ProcessState>>,
    vms: BTreeMap<VmId, Vm>,
    /// The VMs of the newest module, by thread index.
    active_vms: Vec<VmId>,
    events: BTreeMap<(u64, u32), (VmId, VmEvent)>,
    /// The VM and root of each request that awaits its reply.
    requests: BTreeMap<RequestId, (VmId, RootId)>,
    /// The last id given to a VM, a context or an event.
    last_id: u32,
    rng: Rng,
}

impl Proxy {
    pub fn start_process(clock: &Clock, settings: Rc<Settings>, seed: u64) -> Self {
        Self::start_with_clock_offset(clock, settings, seed, 0)
    }

    pub fn start_with_clock_offset(
        clock: &Clock,
        settings: Rc<Settings>,
        seed: u64,
        wall_clock_offset: i64,
    ) -> Self {
        let mut rng = Rng::with_seed(seed);
        let monotonic_origin = clock.get() - rng.u64(..1_000_000);
        let mut proxy = Self {
            settings,
            outputs: Vec::new(),
            clock: clock.clone(),
            process: Rc::new(RefCell::new(ProcessState::new(
                monotonic_origin,
                wall_clock_offset,
            ))),
            vms: BTreeMap::new(),
            active_vms: Vec::new(),
            events: BTreeMap::new(),
            requests: BTreeMap::new(),
            last_id: 0,
            rng,
        };
        proxy.upgrade_module(0);
        proxy
    }

    pub fn process(&self) -> Ref<'_, ProcessState> {
        self.process.borrow()
    }

    pub fn set_wall_clock_offset(&mut self, offset: i64) {
        self.process.borrow_mut().wall_clock_offset = offset;
    }

    pub fn iter_nodes(&self) -> impl Iterator<Item = &Node<FakeHost>> {
        self.vms.values().map(|vm| &vm.node)
    }

    fn allocate_id(&mut self) -> u32 {
        self.last_id += 1;
        self.last_id
    }

    fn schedule_event(&mut self, delay: u64, vm: VmId, event: VmEvent) {
        let key = (self.clock.get() + delay, self.allocate_id());
        self.events.insert(key, (vm, event));
    }

    fn load_vm(&mut self, thread_index: usize) -> VmId {
        let vm = self.allocate_id();
        let root = vm + 1;
        let context = RefCell::new(CallbackContext {
            id: root,
            root,
            ..CallbackContext::default()
        });
        let host = FakeHost {
            vm,
            clock: self.clock.clone(),
            process: self.process.clone(),
            context,
            memory_bytes: 0.into(),
        };
        let node = Node::new(host, std::array::from_fn(|_| self.rng.u8(..)));
        self.vms.insert(
            vm,
            Vm {
                node,
                thread_index,
                roots: BTreeMap::new(),
                retained_roots: Vec::new(),
                stalled_until: 0,
            },
        );
        self.add_root(vm);
        vm
    }

    fn add_root(&mut self, vm: VmId) {
        let root = self.allocate_id();
        let settings = self.settings.clone();
        self.vms.get_mut(&vm).unwrap().roots.insert(root, (0, 0));
        self.run_callback(
            vm,
            CallbackContext {
                id: root,
                root,
                ..CallbackContext::default()
            },
            |node| node.add_root(root, settings),
        );
    }

    fn drain_active_vms(&mut self, drain_time: u64) {
        for vm in self.active_vms.clone() {
            let root = self.get_newest_root(vm);
            let delay = drain_time + self.rng.u64(..20);
            self.schedule_event(delay, vm, VmEvent::Drain(root));
        }
    }

    fn get_newest_root(&self, vm: VmId) -> RootId {
        *self.vms[&vm].roots.keys().last().unwrap()
    }

    /// Applies a config update. The old listeners are removed after the drain time.
    pub fn update_config(&mut self, settings: Rc<Settings>, drain_time: u64) {
        self.settings = settings;
        self.drain_active_vms(drain_time);
        for vm in self.active_vms.clone() {
            self.add_root(vm);
        }
    }

    /// Loads a new module. The old module's listeners are removed after the drain time.
    pub fn upgrade_module(&mut self, drain_time: u64) {
        self.drain_active_vms(drain_time);
        self.active_vms = (0..THREAD_COUNT)
            .map(|thread_index| self.load_vm(thread_index))
            .collect();
    }

    fn find_assembler_vm(&self) -> Option<VmId> {
        self.vms
            .iter()
            .find(|(_, vm)| vm.node.get_assembler().is_some())
            .map(|(id, _)| *id)
    }

    /// Destroys the assembler's VM with no notice, and reloads it. Returns whether there was one.
    pub fn trap_assembler(&mut self) -> bool {
        let Some((id, vm)) = self
            .find_assembler_vm()
            .and_then(|id| self.vms.remove_entry(&id))
        else {
            return false;
        };
        for (request, _) in self.requests.extract_if(.., |_, (owner, _)| *owner == id) {
            self.outputs
                .push(ProxyOutput::Reply(request, Reply::new(503, "", Vec::new())));
        }
        if self.active_vms[vm.thread_index] == id {
            self.active_vms[vm.thread_index] = self.load_vm(vm.thread_index);
        }
        true
    }

    /// Blocks the assembler's thread for `duration`. Returns whether there is an assembler.
    pub fn stall_assembler(&mut self, duration: u64) -> bool {
        let Some(vm) = self
            .find_assembler_vm()
            .and_then(|id| self.vms.get_mut(&id))
        else {
            return false;
        };
        vm.stalled_until = self.clock.get() + duration;
        true
    }

    fn select_worker(&mut self) -> (VmId, RootId) {
        let vm = self.active_vms[self.rng.usize(1..THREAD_COUNT)];
        (vm, self.get_newest_root(vm))
    }

    /// Sends a request to the receive port. Its reply is added to `outputs`.
    pub fn send_request(&mut self, headers: &[(&str, &str)], body: Vec<u8>) -> RequestId {
        let (vm, root) = self.select_worker();
        let id = self.allocate_id();
        let headers = headers
            .iter()
            .map(|(name, value)| (name.to_string(), value.as_bytes().into()))
            .collect();
        self.requests.insert(id, (vm, root));
        self.schedule_event(
            0,
            vm,
            VmEvent::Request {
                id,
                root,
                headers,
                body,
            },
        );
        id
    }

    /// Sends only the headers of a request to the receive port.
    pub fn send_request_headers(&mut self, headers: &[(&str, &str)]) {
        let (vm, root) = self.select_worker();
        let id = self.allocate_id();
        let headers = headers
            .iter()
            .map(|(name, value)| (name.to_string(), value.as_bytes().into()))
            .collect();
        self.requests.insert(id, (vm, root));
        let context = CallbackContext {
            id,
            root,
            headers: Some(headers),
            port: 4318,
            ..CallbackContext::default()
        };
        self.run_callback(vm, context, |node| node.on_request_headers(root, id, false));
    }

    /// Sends a command to the Runtime, which responds at once. Returns the `traceparent` that the
    /// Runtime received.
    pub fn send_command(&mut self, caller: Option<TraceParent>) -> TraceParent {
        let (vm, root) = self.select_worker();
        let id = self.allocate_id();
        let mut headers = vec![
            (":method".into(), "POST".into()),
            (":path".into(), "/v1/sessions/s/commands".into()),
        ];
        headers
            .extend(caller.map(|caller| ("traceparent".into(), caller.to_header().into_bytes())));
        self.run_callback(
            vm,
            CallbackContext {
                id,
                root,
                headers: Some(headers),
                port: 8080,
                ..CallbackContext::default()
            },
            |node| {
                assert_eq!(
                    node.on_request_headers(root, id, true),
                    FilterAction::Continue
                );
                node.on_response_headers(id);
                node.on_request_end(id);
            },
        );
        let headers = self.vms[&vm].node.host().context.take().headers.unwrap();
        TraceParent::parse_header(
            &headers
                .iter()
                .find(|(name, _)| name == "traceparent")
                .unwrap()
                .1,
        )
        .unwrap()
    }

    pub fn send_response(&mut self, caller: CallOrigin, response: Response) {
        self.schedule_event(0, caller.vm, VmEvent::Response(caller, response));
    }

    pub fn next_event_at(&self) -> u64 {
        self.events
            .first_key_value()
            .map_or(u64::MAX, |((due_at, _), _)| *due_at)
    }

    /// Runs the next event, and returns the node that handled it.
    pub fn run_next_event(&mut self) -> Option<&Node<FakeHost>> {
        let (_, (id, event)) = self.events.pop_first()?;
        let now = self.clock.get();
        let vm = self.vms.get_mut(&id)?;
        if let Some(remaining_time) = vm
            .stalled_until
            .checked_sub(now)
            .filter(|remaining_time| *remaining_time > 0)
        {
            if let VmEvent::Tick(root) = event {
                vm.roots
                    .get_mut(&root)
                    .filter(|(_, next_tick_at)| *next_tick_at <= now)?
                    .1 = vm.stalled_until;
            }
            self.schedule_event(remaining_time, id, event);
            return None;
        }
        let build_root_context = |root| CallbackContext {
            id: root,
            root,
            ..CallbackContext::default()
        };
        match event {
            VmEvent::Tick(root) => {
                let (period, next_tick_at) = vm
                    .roots
                    .get_mut(&root)
                    .filter(|(_, next_tick_at)| *next_tick_at == now)?;
                let period = *period;
                *next_tick_at = now + period;
                self.schedule_event(period, id, VmEvent::Tick(root));
                self.run_callback(id, build_root_context(root), |node| node.on_tick(root));
            }
            VmEvent::QueueReady(root, queue) => {
                vm.roots.get(&root)?;
                self.run_callback(id, build_root_context(root), |node| {
                    node.on_queue_ready(root, queue)
                });
            }
            VmEvent::Response(caller, response) => self.deliver_response(caller, response),
            VmEvent::Drain(root) => self.drain_root(id, root),
            VmEvent::Request {
                id: request,
                root,
                headers,
                body,
            } => self.receive_request(id, root, request, headers, &body),
        }
        self.vms.get(&id).map(|vm| &vm.node)
    }

    /// The SDK drops the response to a call whose context has ended.
    fn deliver_response(
        &mut self,
        CallOrigin {
            vm,
            context: id,
            token,
        }: CallOrigin,
        response: Response,
    ) {
        if let Some(&(_, root)) = self.requests.get(&id) {
            self.run_callback(
                vm,
                CallbackContext {
                    id,
                    root,
                    ..CallbackContext::default()
                },
                |node| node.on_request_response(id, response),
            );
        } else if self.vms[&vm].roots.contains_key(&id)
            || self.vms[&vm].retained_roots.contains(&id)
        {
            let context = CallbackContext {
                id,
                root: id,
                ..CallbackContext::default()
            };
            self.run_callback(vm, context, |node| {
                node.on_root_response(id, token, response)
            });
            let Vm {
                node,
                retained_roots,
                ..
            } = self.vms.get_mut(&vm).unwrap();
            retained_roots.retain(|root| node.needs_root(*root));
        }
    }

    fn drain_root(&mut self, id: VmId, root: RootId) {
        if self.requests.values().any(|owner| *owner == (id, root)) {
            return self.schedule_event(100, id, VmEvent::Drain(root));
        }
        self.vms.get_mut(&id).unwrap().roots.remove(&root);
        self.run_callback(
            id,
            CallbackContext {
                id: root,
                root,
                ..CallbackContext::default()
            },
            |node| node.remove_root(root),
        );
        let vm = self.vms.get_mut(&id).unwrap();
        vm.retained_roots
            .extend(vm.node.needs_root(root).then_some(root));
        if vm.roots.is_empty() {
            self.vms.remove(&id);
        }
    }

    fn receive_request(
        &mut self,
        vm: VmId,
        root: RootId,
        id: RequestId,
        headers: Headers,
        body: &[u8],
    ) {
        let context = CallbackContext {
            id,
            root,
            headers: Some(headers),
            port: 4318,
            connection: id.into(),
            chunk: Vec::new(),
        };
        let mut flow = self.run_callback(vm, context, |node| {
            node.on_request_headers(root, id, body.is_empty())
        });
        let mut chunks = body
            .chunks(self.rng.usize(body.len() / 3..=body.len()).max(1))
            .peekable();
        while let Some(chunk) = chunks.next().filter(|_| flow == FilterAction::Continue) {
            let context = CallbackContext {
                id,
                root,
                chunk: chunk.into(),
                ..CallbackContext::default()
            };
            flow = self.run_callback(vm, context, |node| {
                node.on_request_body(id, chunk.len(), chunks.peek().is_none())
            });
        }
        assert_eq!(
            flow,
            FilterAction::Pause,
            "a request to the receive port was passed to the router"
        );
    }

    /// Runs one callback, and then applies its effects.
    fn run_callback<T>(
        &mut self,
        vm: VmId,
        context: CallbackContext,
        callback: impl FnOnce(&mut Node<FakeHost>) -> T,
    ) -> T {
        let node = &mut self.vms.get_mut(&vm).unwrap().node;
        node.host().context.replace(context);
        let result = callback(node);
        while let Some(effect) = { self.process.borrow_mut().effects.pop_front() } {
            match effect {
                Effect::TickPeriod { vm, root, period } => {
                    self.vms
                        .get_mut(&vm)
                        .unwrap()
                        .roots
                        .insert(root, (period, self.clock.get() + period));
                    self.schedule_event(period, vm, VmEvent::Tick(root));
                }
                Effect::Call {
                    vm,
                    context,
                    token,
                    call,
                } => {
                    self.outputs
                        .push(ProxyOutput::Call(CallOrigin { vm, context, token }, call));
                }
                Effect::QueueReady { vm, root, queue } => {
                    let delay = self.rng.u64(..3);
                    self.schedule_event(delay, vm, VmEvent::QueueReady(root, queue));
                }
                Effect::Reply { request, reply } => {
                    let (vm, _) = self
                        .requests
                        .remove(&request)
                        .expect("a request was answered twice");
                    self.vms.get_mut(&vm).unwrap().node.on_request_end(request);
                    self.outputs.push(ProxyOutput::Reply(request, reply));
                }
            }
        }
        result
    }
}
