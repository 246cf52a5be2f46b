//! The only module that depends on proxy-wasm. It adapts Envoy's ABI to the node, and contains no
//! policy.

mod callbacks;
mod envoy;

use proxy_wasm::types::LogLevel;

proxy_wasm::main! {{
    proxy_wasm::set_log_level(LogLevel::Info);
    proxy_wasm::set_root_context(|id| Box::new(callbacks::RootCallbacks::new(id)));
}}
