//! The Runtime under test, and the model, tool server and OTLP receiver around it.

mod collector;
mod model;
mod session;
mod spans;
mod target;
mod tool_server;

use std::sync::{Arc, LazyLock};

pub use collector::Collector;
pub use model::{CACHED_TOKENS, COMPLETION_TOKENS, MODEL, MockModel, PROMPT_TOKENS};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::{Value, json};
pub use session::{Caller, Session};
pub use spans::{
    assert_spans_match_turn, get_attribute, get_message_text, get_status_code, get_turn_id,
    list_names,
};
use stand_ins::http::{Call, Server, build_url, find_free_port};
use stand_ins::otlp::{Export, Span};
use stand_ins::runtime::add_request_ids;
pub use target::RuntimeEndpoint;
use tokio::sync::{OnceCell, RwLock};
pub use tool_server::{APPROVAL_TOOL, TOOL, TOOL_RESULT, ToolServer};

pub const AGENT: &str = "wholetrace-contract";
pub const SUBAGENT: &str = "researcher";

/// Shared by all tests, since a Runtime has one model and one OTLP endpoint.
pub struct Fixture {
    pub target: RuntimeEndpoint,
    pub model: Arc<MockModel>,
    pub tools: Arc<ToolServer>,
    pub collector: Arc<Collector>,
    tools_url: String,
    _servers: [Server; 3],
}

/// A batch mixes the spans of all turns, so a test that causes a dropped batch must run
/// exclusively.
static EXPORT_LOCK: RwLock<()> = RwLock::const_new(());

/// The fixture, and a guard to hold for the length of the test.
pub async fn share_fixture() -> (&'static Fixture, impl Drop) {
    (get_fixture().await, EXPORT_LOCK.read().await)
}

/// As `share_fixture`, but no other test runs while the guard is held.
pub async fn lock_fixture() -> (&'static Fixture, impl Drop) {
    (get_fixture().await, EXPORT_LOCK.write().await)
}

async fn get_fixture() -> &'static Fixture {
    // The servers outlive the executor of any one test.
    static EXECUTOR: LazyLock<tokio::runtime::Runtime> =
        LazyLock::new(|| tokio::runtime::Runtime::new().unwrap());
    static FIXTURE: OnceCell<Fixture> = OnceCell::const_new();
    FIXTURE
        .get_or_init(async || {
            EXECUTOR
                .spawn(Fixture::start_services())
                .await
                .expect("the fixture setup failed")
        })
        .await
}

impl Fixture {
    async fn start_services() -> Self {
        let target = RuntimeEndpoint::connect_to_runtime().await;
        let model = Arc::<MockModel>::default();
        let tools = Arc::<ToolServer>::default();
        let collector = Arc::<Collector>::default();
        let model_port = find_free_port();
        let tools_port = find_free_port();
        let _servers = [
            Server::start_listener(model_port, None, model.clone()).await,
            Server::start_listener(tools_port, None, tools.clone()).await,
            Server::start_listener(target.otlp_port, None, collector.clone()).await,
        ];
        let fixture = Self {
            target,
            model,
            tools,
            collector,
            tools_url: build_url(tools_port, "/mcp"),
            _servers,
        };
        fixture
            .configure_tenant(&build_url(model_port, "/v1"))
            .await;
        let subagent = fixture.build_subagent_tool(SUBAGENT, &[]);
        send_successful_call(fixture.build_publish_call(AGENT, subagent)).await;
        fixture
    }

    async fn configure_tenant(&self, model_url: &str) {
        let auth = json!({"type": "api_key", "key": "made-up-model-key"});
        let model =
            json!({"provider": "custom", "model": MODEL, "baseUrl": model_url, "auth": auth});
        send_successful_call(
            self.target
                .build_management_call("PUT", "/v1/tenant/model")
                .with_json(&add_request_ids(&model)),
        )
        .await;
        let policy = json!({"rules": [{"effect": "ask", "tool": "refund"}]});
        send_successful_call(
            self.target
                .build_management_call("PUT", "/v1/tenant/tool-policy")
                .with_json(&policy),
        )
        .await;
    }

    /// Publishes an agent that has the tool server and one subagent.
    pub fn build_publish_call(&self, name: &str, subagent_tool: Value) -> Call {
        let harness = json!({"instructions": ["Help."], "mcpServers": self.describe_servers(), "tools": [subagent_tool]});
        let manifest = json!({"manifestSchemaVersion": 8, "name": name, "harness": harness});
        self.target
            .build_call("PUT", &format!("/v1/agents/{name}"))
            .with_json(&manifest)
    }

    pub fn build_subagent_tool(&self, name: &str, nested_tools: &[Value]) -> Value {
        // The Runtime accepts only this exact schema, including the description.
        let task_description = "A complete, self-contained task. The agent sees nothing else.";
        let input_schema = json!({
            "$schema": "http://json-schema.org/draft-07/schema#",
            "type": "object",
            "properties": {"task": {"type": "string", "minLength": 1, "description": task_description}},
            "required": ["task"],
            "additionalProperties": false,
        });
        let mut agent = json!({
            "manifestSchemaVersion": 7,
            "id": name,
            "description": "Looks things up.",
            "instructions": ["Help."],
            "mcpServers": self.describe_servers(),
        });
        if !nested_tools.is_empty() {
            agent["tools"] = json!(nested_tools);
        }
        json!({"name": name, "description": agent["description"], "inputSchema": input_schema, "agent": agent})
    }

    fn describe_servers(&self) -> Value {
        json!({"shop": {"type": "streamable-http", "name": "shop", "url": self.tools_url}})
    }

    /// A page of the feed of turns.
    pub async fn read_feed(&self, query: &str) -> Value {
        send_successful_call(self.target.build_call("GET", &format!("/v1/turns?{query}"))).await
    }

    pub async fn read_turn(&self, session_id: &str, turn_id: &str) -> Vec<Span> {
        let path = format!(
            "/v1/sessions/{}/turns/{}/trace",
            percent_encode(session_id),
            percent_encode(turn_id)
        );
        let export: Export = serde_json::from_value(
            send_successful_call(self.target.build_call("GET", &path)).await,
        )
        .unwrap();
        spans::flatten_export(export)
    }
}

/// Requires a 200, and returns its JSON body.
pub async fn send_successful_call(call: Call) -> Value {
    let reply = call.send_request().await;
    assert_eq!(reply.status, 200, "{}", reply.to_text());
    reply.parse_json()
}

pub fn percent_encode(text: &str) -> String {
    utf8_percent_encode(text, NON_ALPHANUMERIC).to_string()
}

/// Generates text that is unique across tests and across runs against the same Runtime.
pub fn generate_unique_text(prefix: &str) -> String {
    format!("{prefix}-{:016x}", fastrand::u64(..))
}
