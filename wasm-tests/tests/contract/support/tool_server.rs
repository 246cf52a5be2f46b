//! A stateless MCP server over streamable HTTP, which records the trace context of each tool call.

use std::io;
use std::sync::{Arc, Mutex};

use bytes::Bytes;
use hyper::{Request, Response};
use serde_json::{Value, json};
use stand_ins::http::{Body, Handler, build_response, get_header};
use stand_ins::otlp::{Id, JSON, parse_traceparent};

/// The tool names offered to the model. The tenant's policy requires approval for each call of
/// `APPROVAL_TOOL`.
pub const TOOL: &str = "shop__lookup";
pub const APPROVAL_TOOL: &str = "shop__refund";
pub const TOOL_RESULT: &str = "in transit";

#[derive(Default)]
pub struct ToolServer {
    contexts: Mutex<Vec<(Id, Id)>>,
}

impl ToolServer {
    /// The parent id in the `traceparent` of each tool call in the trace.
    pub fn list_parent_ids(&self, trace_id: &[u8]) -> Vec<Id> {
        let contexts = self.contexts.lock().unwrap();
        contexts
            .iter()
            .filter(|(id, _)| id == trace_id)
            .map(|(_, parent_id)| parent_id.clone())
            .collect()
    }
}

impl Handler for ToolServer {
    async fn handle_request(
        self: Arc<Self>,
        request: Request<Bytes>,
    ) -> io::Result<Response<Body>> {
        if request.method() != "POST" {
            return Ok(build_response(405, JSON, ""));
        }
        let message: Value = serde_json::from_slice(request.body())?;
        let result = match message["method"].as_str() {
            Some("initialize") => json!({
                "protocolVersion": "2025-06-18",
                "capabilities": {"tools": {}},
                "serverInfo": {"name": "shop", "version": "1"},
            }),
            Some("tools/list") => {
                let schema = json!({"type": "object", "properties": {"id": {"type": "number"}}});
                let describe_tool =
                    |name| json!({"name": name, "description": name, "inputSchema": schema});
                json!({"tools": [describe_tool("lookup"), describe_tool("refund")]})
            }
            Some("tools/call") => {
                self.contexts
                    .lock()
                    .unwrap()
                    .extend(parse_traceparent(get_header(
                        request.headers(),
                        "traceparent",
                    )));
                json!({"content": [{"type": "text", "text": TOOL_RESULT}]})
            }
            // A notification.
            _ => return Ok(build_response(202, JSON, "")),
        };
        Ok(build_response(
            200,
            JSON,
            json!({"jsonrpc": "2.0", "id": message["id"], "result": result}).to_string(),
        ))
    }
}
