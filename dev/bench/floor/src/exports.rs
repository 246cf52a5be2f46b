//! The host calls that an export needs: read the body, optionally store it, respond, and push each
//! trace.

use std::cell::Cell;
use std::time::Duration;

use proxy_wasm::traits::{Context, HttpContext, RootContext};
use proxy_wasm::types::Action;

/// Smaller than any push of the benchmark's turns.
const PUSH_BODY: [u8; 2048] = [0; 2048];
const PUSHES_PER_TICK: u32 = 16;
const CALL_TIMEOUT: Duration = Duration::from_secs(30);

thread_local! {
    static PENDING_PUSH_COUNT: Cell<u32> = const { Cell::new(0) };
}

pub fn dispatch_pending_pushes(root: &impl RootContext) {
    let push_count = PENDING_PUSH_COUNT.get().min(PUSHES_PER_TICK);
    PENDING_PUSH_COUNT.set(PENDING_PUSH_COUNT.get() - push_count);
    for _ in 0..push_count {
        let headers = vec![
            (":method", "POST"),
            (":authority", "ingest"),
            (":path", "/api/public/otel/v1/traces"),
        ];
        _ = root.dispatch_http_call(
            "glassray",
            headers,
            Some(&PUSH_BODY),
            Vec::new(),
            CALL_TIMEOUT,
        );
    }
    root.set_tick_period(Duration::from_millis(if PENDING_PUSH_COUNT.get() > 0 {
        1
    } else {
        100
    }));
}

pub struct Export {
    id: u32,
    has_journal: bool,
    body: Vec<u8>,
}

impl Export {
    pub fn new(id: u32, has_journal: bool) -> Self {
        Self {
            id,
            has_journal,
            body: Vec::new(),
        }
    }
}

impl Context for Export {
    fn on_http_call_response(&mut self, _: u32, _: usize, _: usize, _: usize) {
        let status = self
            .get_http_call_response_header(":status")
            .and_then(|status| status.parse().ok());
        self.send_http_response(status.unwrap_or(503), Vec::new(), None);
    }
}

impl HttpContext for Export {
    /// The filter decodes no span, so the header `traces` gives the number of pushes to make.
    fn on_http_request_headers(&mut self, _: usize, _: bool) -> Action {
        let trace_count = self
            .get_http_request_header("traces")
            .and_then(|push_count| push_count.parse().ok());
        PENDING_PUSH_COUNT.set(PENDING_PUSH_COUNT.get() + trace_count.unwrap_or(0));
        Action::Continue
    }

    fn on_http_request_body(&mut self, size: usize, is_last: bool) -> Action {
        let chunk = self.get_http_request_body(0, size).unwrap_or_default();
        self.set_http_request_body(0, size, &[]);
        if self.has_journal {
            self.body.extend(chunk);
        }
        if !is_last {
            return Action::Continue;
        }
        if self.has_journal {
            let path = format!("/segment-{}", self.id);
            let headers = vec![
                (":method", "PUT"),
                (":authority", "journal"),
                (":path", &path),
            ];
            _ = self.dispatch_http_call(
                "journal",
                headers,
                Some(&self.body),
                Vec::new(),
                CALL_TIMEOUT,
            );
        } else {
            self.send_http_response(200, Vec::new(), None);
        }
        Action::Pause
    }
}
