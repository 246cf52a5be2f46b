//! Requests to a running Envoy's admin and receive ports.

use std::collections::HashMap;

use serde_json::Value;
use stand_ins::http::{Call, Reply, build_url};
use stand_ins::otlp::{Export, Span, WireFormat, build_runtime_export, to_hex};
use stand_ins::wait::wait_until;

use super::Envoy;

impl Envoy {
    pub async fn send_admin_request(&self, method: &str, path: &str) -> Reply {
        Call::new(method, &build_url(self.ports.admin, path))
            .send_request()
            .await
    }

    /// The counters and gauges whose names match a regular expression.
    pub async fn get_stats(&self, filter: &str) -> HashMap<String, u64> {
        let text = self
            .send_admin_request("GET", &format!("/stats?filter={filter}"))
            .await
            .to_text();
        let pairs = text.lines().filter_map(|line| line.split_once(": "));
        pairs
            .filter_map(|(name, value)| Some((name.into(), value.parse().ok()?)))
            .collect()
    }

    /// The Envoy counter or gauge `name`, or 0 if Envoy has not created it yet.
    pub async fn get_stat(&self, name: &str) -> u64 {
        self.get_stats(name)
            .await
            .get(name)
            .copied()
            .unwrap_or_default()
    }

    /// The module's metric `wholetrace_<name>`, which must exist.
    pub async fn get_metric(&self, name: &str) -> u64 {
        let name = format!("wasmcustom.wholetrace_{name}");
        *self
            .get_stats(&name)
            .await
            .get(&name)
            .unwrap_or_else(|| panic!("no metric {name}"))
    }

    pub async fn wait_for_metric(&self, name: &str, value: usize) {
        wait_until(&format!("{name} to be {value}"), async || {
            self.get_metric(name).await == value as u64
        })
        .await;
    }

    /// Waits for a log line of the module that contains all of `substrings`.
    pub async fn wait_for_log(&self, substrings: &[&str]) {
        wait_until(&format!("a log line with {substrings:?}"), async || {
            !self.find_log_lines(substrings).is_empty()
        })
        .await;
    }

    pub fn build_traces_url(&self) -> String {
        build_url(self.ports.otlp, "/v1/traces")
    }

    /// A request to the receive port, with its token.
    pub fn build_call(&self, method: &str, path: &str) -> Call {
        self.add_authorization(Call::new(method, &build_url(self.ports.otlp, path)))
    }

    pub fn build_export_call(&self, format: WireFormat, export: &Export) -> Call {
        self.add_authorization(format.build_call(&self.build_traces_url(), export))
    }

    /// Exports `spans` as the Runtime does, and requires a 200.
    pub async fn export_spans(&self, spans: &[Span]) {
        self.send_export_with_format(WireFormat::Json, &build_runtime_export(spans))
            .await;
    }

    pub async fn send_export_with_format(&self, format: WireFormat, export: &Export) {
        let reply = self.build_export_call(format, export).send_request().await;
        assert_eq!(reply.status, 200, "{reply:?}");
    }

    pub async fn flush_traces(&self) {
        let reply = self
            .build_call("POST", "/wholetrace/flush")
            .send_request()
            .await;
        assert_eq!(reply.status, 200, "{reply:?}");
    }

    /// Requests the shutdown flush, after which exports are refused.
    pub async fn flush_for_shutdown(&self) {
        let reply = self
            .build_call("POST", "/wholetrace/flush?stopping")
            .send_request()
            .await;
        assert_eq!(reply.status, 200, "{reply:?}");
    }

    pub async fn get_status(&self) -> Value {
        self.build_call("GET", "/wholetrace/status")
            .send_request()
            .await
            .parse_json()
    }

    /// The filter's status for `trace_id`, or null if the trace is unknown.
    pub async fn get_trace_status(&self, trace_id: &[u8]) -> Value {
        let reply = self
            .build_call("GET", &format!("/wholetrace/traces/{}", to_hex(trace_id)))
            .send_request()
            .await;
        if reply.status == 404 {
            Value::Null
        } else {
            reply.parse_json()
        }
    }

    pub async fn wait_for_state(&self, trace_id: &[u8], state: &str) {
        let description = format!("trace {} to be {state}", to_hex(trace_id));
        wait_until(&description, async || {
            self.get_trace_status(trace_id).await["state"] == state
        })
        .await;
    }

    fn add_authorization(&self, call: Call) -> Call {
        self.launch
            .get_token()
            .iter()
            .fold(call, |call, token| call.with_bearer_token(token))
    }
}
