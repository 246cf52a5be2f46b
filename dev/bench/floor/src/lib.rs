//! Baseline filters. Each makes only the host calls that its configuration names, and no other
//! work.

#![cfg(target_arch = "wasm32")]

mod exports;
mod requests;

use proxy_wasm::traits::{Context, HttpContext, RootContext};
use proxy_wasm::types::ContextType;

proxy_wasm::main! {{
    proxy_wasm::set_root_context(|_| Box::new(Root::default()));
}}

#[derive(Default)]
struct Root {
    calls: String,
}

impl Context for Root {}

impl RootContext for Root {
    fn on_configure(&mut self, _: usize) -> bool {
        self.calls =
            String::from_utf8_lossy(&self.get_plugin_configuration().unwrap_or_default()).into();
        if self.calls.starts_with("exports") {
            exports::dispatch_pending_pushes(self);
        }
        true
    }

    fn on_tick(&mut self) {
        exports::dispatch_pending_pushes(self);
    }

    fn create_http_context(&self, id: u32) -> Option<Box<dyn HttpContext>> {
        Some(match self.calls.as_str() {
            "exports" => Box::new(exports::Export::new(id, false)),
            "exports and journal" => Box::new(exports::Export::new(id, true)),
            calls => Box::new(requests::Request::new(calls)),
        })
    }

    fn get_type(&self) -> Option<ContextType> {
        Some(ContextType::HttpContext)
    }
}
