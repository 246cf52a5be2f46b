//! Passes Envoy's callbacks to the node.

use std::cell::RefCell;
use std::rc::Rc;

use proxy_wasm::traits::{Context, HttpContext, RootContext};
use proxy_wasm::types::{Action, ContextType};

use super::envoy::{Envoy, read_call_response};
use crate::config::Settings;
use crate::node::{FilterAction, Node, RequestId, RootId, record_rejection};

thread_local! {
    static NODE: RefCell<Option<Node<Envoy>>> = const { RefCell::new(None) };
}

/// Runs `callback` with `context_id` as the current context. Returns `None` before the first root
/// is configured.
fn with_node<T>(context_id: u32, callback: impl FnOnce(&mut Node<Envoy>) -> T) -> Option<T> {
    NODE.with(|node| {
        let mut node = node.try_borrow_mut().ok()?;
        node.as_ref()?.host().context_id.set(context_id);
        node.as_mut().map(callback)
    })
}

pub struct RootCallbacks {
    id: RootId,
    /// The root's listener is removed, and the root stays alive only for the responses to its
    /// calls.
    is_draining: bool,
}

impl RootCallbacks {
    pub fn new(id: RootId) -> Self {
        Self {
            id,
            is_draining: false,
        }
    }

    fn load_configuration(&self) -> Result<(), String> {
        let config_bytes = self.get_plugin_configuration().unwrap_or_default();
        let settings = Settings::from_bytes(&config_bytes, |name| std::env::var(name).ok())
            .map_err(|error| error.to_string())?;
        if with_node(self.id, |_| ()).is_none() {
            let mut seed = [0; 32];
            getrandom::fill(&mut seed)
                .map_err(|error| format!("cannot seed the random number generator: {error}"))?;
            NODE.set(Some(Node::new(Envoy::new(self.id), seed)));
        }
        with_node(self.id, |node| node.add_root(self.id, Rc::new(settings)));
        Ok(())
    }

    fn is_needed(&self) -> bool {
        with_node(self.id, |node| node.needs_root(self.id)) == Some(true)
    }
}

impl Context for RootCallbacks {
    fn on_http_call_response(
        &mut self,
        token: u32,
        header_count: usize,
        body_size: usize,
        _: usize,
    ) {
        with_node(self.id, |node| {
            let response = read_call_response(header_count, node.admit_response(token, body_size));
            node.on_root_response(self.id, token, response);
        });
        if self.is_draining && !self.is_needed() {
            self.is_draining = false;
            self.done();
        }
    }

    fn on_done(&mut self) -> bool {
        with_node(self.id, |node| node.remove_root(self.id));
        self.is_draining = self.is_needed();
        !self.is_draining
    }
}

impl RootContext for RootCallbacks {
    fn on_configure(&mut self, _: usize) -> bool {
        let Err(error) = self.load_configuration() else {
            return true;
        };
        log::error!("wholetrace: bad configuration: {error}");
        record_rejection(&Envoy::new(self.id), &error);
        false
    }

    fn on_tick(&mut self) {
        with_node(self.id, |node| node.on_tick(self.id));
    }

    fn on_queue_ready(&mut self, queue: u32) {
        with_node(self.id, |node| node.on_queue_ready(self.id, queue));
    }

    fn create_http_context(&self, id: u32) -> Option<Box<dyn HttpContext>> {
        Some(Box::new(RequestCallbacks {
            id,
            root: self.id,
            is_ignored: true,
        }))
    }

    fn get_type(&self) -> Option<ContextType> {
        Some(ContextType::HttpContext)
    }
}

struct RequestCallbacks {
    id: RequestId,
    root: RootId,
    is_ignored: bool,
}

impl RequestCallbacks {
    fn with_node_if_tracked<T>(&self, callback: impl FnOnce(&mut Node<Envoy>) -> T) -> Option<T> {
        if self.is_ignored {
            None
        } else {
            with_node(self.id, callback)
        }
    }
}

fn to_action(flow: Option<FilterAction>) -> Action {
    match flow {
        Some(FilterAction::Pause) => Action::Pause,
        Some(FilterAction::Ignore | FilterAction::Continue) | None => Action::Continue,
    }
}

impl Context for RequestCallbacks {
    fn on_http_call_response(
        &mut self,
        token: u32,
        header_count: usize,
        body_size: usize,
        _: usize,
    ) {
        self.with_node_if_tracked(|node| {
            let response = read_call_response(header_count, node.admit_response(token, body_size));
            node.on_request_response(self.id, response);
        });
    }
}

impl HttpContext for RequestCallbacks {
    fn on_http_request_headers(&mut self, _: usize, end_of_stream: bool) -> Action {
        let flow = with_node(self.id, |node| {
            node.on_request_headers(self.root, self.id, end_of_stream)
        });
        self.is_ignored = flow.is_none_or(|flow| flow == FilterAction::Ignore);
        to_action(flow)
    }

    fn on_http_request_body(&mut self, size: usize, end_of_stream: bool) -> Action {
        to_action(
            self.with_node_if_tracked(|node| node.on_request_body(self.id, size, end_of_stream)),
        )
    }

    fn on_http_request_trailers(&mut self, _: usize) -> Action {
        self.on_http_request_body(0, true)
    }

    fn on_http_response_headers(&mut self, _: usize, _: bool) -> Action {
        self.with_node_if_tracked(|node| node.on_response_headers(self.id));
        Action::Continue
    }

    fn on_log(&mut self) {
        self.with_node_if_tracked(|node| node.on_request_end(self.id));
    }
}

/// Releases the request's state, even if Envoy never called `on_log`.
impl Drop for RequestCallbacks {
    fn drop(&mut self) {
        self.with_node_if_tracked(|node| node.remove_request(self.id));
    }
}
