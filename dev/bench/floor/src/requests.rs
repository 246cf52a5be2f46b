//! The calls that a traced request needs: none, only the one that sets `traceparent`, or all of
//! wholetrace's.

use proxy_wasm::traits::{Context, HttpContext};
use proxy_wasm::types::Action;

const TRACEPARENT: &[u8] = b"00-5f1c0e9a7b3d4c62a8e04b7d19c3f256-3a9d6c1e84b2f057-01";

pub struct Request {
    sets_traceparent: bool,
    /// All the other calls that wholetrace makes for a traced request.
    makes_all_calls: bool,
}

impl Request {
    pub fn new(calls: &str) -> Self {
        Self {
            sets_traceparent: !calls.is_empty(),
            makes_all_calls: calls == "all",
        }
    }
}

impl Context for Request {}

impl HttpContext for Request {
    fn on_http_request_headers(&mut self, _: usize, _: bool) -> Action {
        if self.makes_all_calls {
            self.get_http_request_header_bytes(":path");
            self.get_property(vec!["destination", "port"]);
            self.get_http_request_headers_bytes();
            self.get_current_time();
        }
        if self.sets_traceparent {
            self.set_http_request_header_bytes("traceparent", Some(TRACEPARENT));
        }
        Action::Continue
    }

    fn on_http_response_headers(&mut self, _: usize, _: bool) -> Action {
        if self.makes_all_calls {
            self.get_http_response_header_bytes(":status");
            self.set_http_response_header_bytes("traceresponse", Some(TRACEPARENT));
        }
        Action::Continue
    }

    fn on_log(&mut self) {
        if self.makes_all_calls {
            self.get_http_request_header_bytes("traceparent");
            self.get_current_time();
        }
    }
}
