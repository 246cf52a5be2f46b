//! Runs a turn of a published agent: it calls the tenant's model, and the MCP tools and subagents
//! that the model selects.

use std::sync::Arc;

use serde_json::{Value, json};
use tokio::sync::Notify;

use super::RuntimeState;
use super::model::ModelClient;
use super::tenant::Agent;
use crate::http::Call;
use crate::otlp::{Id, format_traceparent};
use crate::turn::{AgentRun, Failure, ToolCall, Turn, TurnStep, now_nanos};

pub struct AgentLoop {
    state: Arc<RuntimeState>,
    session: String,
    turn_id: String,
    root_run: AgentRun,
    /// The trace id of the turn's first message. Tools receive it even after a steering message.
    first_trace_id: Id,
    model: ModelClient,
    resume_signal: Arc<Notify>,
}

impl AgentLoop {
    pub fn new(
        state: Arc<RuntimeState>,
        turn: &Turn,
        model: ModelClient,
        resume_signal: Arc<Notify>,
    ) -> Self {
        Self {
            state,
            session: turn.session.clone(),
            turn_id: turn.id.clone(),
            root_run: turn.get_root_run(),
            first_trace_id: turn.first_trace_id().clone(),
            model,
            resume_signal,
        }
    }

    pub async fn run_turn(self, agent: Arc<Agent>, user_texts: Vec<String>) {
        let outcome = self.run_agent(&agent, &self.root_run, user_texts).await;
        let outcome = outcome.map_err(|failure| Failure {
            error_type: format!("model.{}", failure.error_type),
            ..failure
        });
        self.update_and_export_turn(|turn| turn.close_turn(&outcome));
    }

    /// Returns the agent's answer, or the failure of its model call.
    async fn run_agent(
        &self,
        agent: &Agent,
        agent_run: &AgentRun,
        user_texts: Vec<String>,
    ) -> Result<String, Failure> {
        let tool_names = list_tools(agent).await;
        let mut messages: Vec<_> = user_texts.into_iter().map(build_user_message).collect();
        loop {
            let start = now_nanos();
            let reply = self.model.request_completion(&messages, &tool_names).await;
            self.record_step(
                agent_run,
                self.generate_span_id(),
                start,
                TurnStep::ModelCall(reply.clone()),
            );
            let reply = reply?;
            if reply.tool_calls.is_empty() {
                return Ok(reply.text);
            }
            messages.push(json!({"role": "assistant", "content": reply.text}));
            for call in reply.tool_calls {
                let call_id = call.id.clone();
                let result = match agent
                    .subagents
                    .iter()
                    .find(|subagent| subagent.name == call.name)
                {
                    Some(subagent) => Box::pin(self.run_subagent(subagent, agent_run, call)).await,
                    None => self.call_tool(agent, agent_run, call).await,
                };
                messages.push(json!({"role": "tool", "tool_call_id": call_id, "content": result}));
            }
            if agent_run.subagent_name().is_none() {
                messages.extend(
                    self.take_steering_texts()
                        .into_iter()
                        .map(build_user_message),
                );
            }
        }
    }

    async fn run_subagent(&self, subagent: &Agent, parent: &AgentRun, call: ToolCall) -> String {
        let start = now_nanos();
        let agent_run = parent.start_subagent(&subagent.name, self.generate_span_id());
        let task = call.arguments["task"].as_str().unwrap_or_default().into();
        let outcome = self.run_agent(subagent, &agent_run, vec![task]).await;
        let outcome = outcome.map_err(|failure| Failure {
            error_type: "delegation.failed".into(),
            ..failure
        });
        let result = outcome.clone().unwrap_or_else(|failure| failure.message);
        self.record_step(
            parent,
            agent_run.span_id,
            start,
            TurnStep::SubagentRun {
                path: agent_run.path,
                call_id: call.id,
                outcome,
            },
        );
        result
    }

    async fn call_tool(&self, agent: &Agent, agent_run: &AgentRun, call: ToolCall) -> String {
        let start = now_nanos();
        let (server, tool) = call
            .name
            .split_once("__")
            .expect("the model calls a tool that it was offered");
        if self
            .state
            .tenant
            .lock()
            .unwrap()
            .approval_tools
            .iter()
            .any(|name| name == tool)
        {
            self.record_marker(TurnStep::Paused);
            self.resume_signal.notified().await;
            self.record_marker(TurnStep::Answered);
        }
        let span_id = self.generate_span_id();
        let parameters = json!({"name": tool, "arguments": call.arguments});
        let request = build_mcp_call(&agent.tool_servers[server], "tools/call", parameters);
        let reply = request
            .with_header(
                "traceparent",
                format_traceparent(&self.first_trace_id, &span_id),
            )
            .send_request()
            .await
            .parse_json();
        let result = reply["result"]["content"][0]["text"]
            .as_str()
            .unwrap_or_default()
            .to_owned();
        self.record_step(
            agent_run,
            span_id,
            start,
            TurnStep::ToolCall {
                call,
                result: json!(result),
            },
        );
        result
    }

    fn take_steering_texts(&self) -> Vec<String> {
        let mut sessions = self.state.sessions.lock().unwrap();
        let Some(running_turn) = sessions.find_running_turn_mut(&self.session, &self.turn_id)
        else {
            return Vec::new();
        };
        let index = running_turn.turn.steps().len();
        sessions.apply_steering(&self.session, index)
    }

    /// A marker has zero duration, and is a child of the root even while a subagent runs.
    fn record_marker(&self, marker: TurnStep) {
        let span_id = self.generate_span_id();
        let now = now_nanos();
        self.update_and_export_turn(|turn| {
            turn.append_step(&self.root_run, span_id, now..now, marker)
        });
    }

    fn record_step(&self, agent_run: &AgentRun, span_id: Id, start: u64, step: TurnStep) {
        self.update_and_export_turn(|turn| {
            turn.append_step(agent_run, span_id, start..now_nanos(), step)
        });
    }

    fn update_and_export_turn(&self, update_turn: impl FnOnce(&mut Turn)) {
        let mut sessions = self.state.sessions.lock().unwrap();
        if let Some(running_turn) = sessions.find_running_turn_mut(&self.session, &self.turn_id) {
            update_turn(&mut running_turn.turn);
            self.state
                .export_next_span(&mut sessions, &self.session, &self.turn_id);
        }
    }

    fn generate_span_id(&self) -> Id {
        self.state.sessions.lock().unwrap().generator.generate_id(8)
    }
}

/// The names that the model is offered: each subagent's, and `SERVER__TOOL` for each MCP tool.
async fn list_tools(agent: &Agent) -> Vec<String> {
    let mut names: Vec<_> = agent
        .subagents
        .iter()
        .map(|subagent| subagent.name.clone())
        .collect();
    for (server, url) in &agent.tool_servers {
        let reply = build_mcp_call(url, "tools/list", json!({}))
            .send_request()
            .await
            .parse_json();
        for tool in reply["result"]["tools"].as_array().into_iter().flatten() {
            names.push(format!(
                "{server}__{}",
                tool["name"].as_str().unwrap_or_default()
            ));
        }
    }
    names
}

/// For a stateless server that answers in JSON, and so needs no `initialize`.
fn build_mcp_call(url: &str, method: &str, parameters: Value) -> Call {
    Call::new_post(url)
        .with_json(&json!({"jsonrpc": "2.0", "id": 1, "method": method, "params": parameters}))
}

fn build_user_message(text: String) -> Value {
    json!({"role": "user", "content": text})
}
