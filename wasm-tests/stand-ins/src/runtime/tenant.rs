//! What the setup routes store: the model, the tool policy and the published agents.

use std::collections::HashMap;
use std::sync::Arc;

use serde_json::Value;

use super::model::ModelClient;
use crate::turn::RuntimeVersion;

#[derive(Clone, Default)]
pub struct Tenant {
    pub version: RuntimeVersion,
    /// With a model, it drives the turns of each session that was opened on a published agent, and
    /// no other session exists. Without one, every turn is generated, and a session exists from its
    /// first message.
    pub model: Option<ModelClient>,
    /// The tools whose calls require approval.
    pub approval_tools: Vec<String>,
    pub agents: HashMap<String, Arc<Agent>>,
}

pub struct Agent {
    pub name: String,
    /// The URL of each MCP server, by name.
    pub tool_servers: HashMap<String, String>,
    pub subagents: Vec<Agent>,
}

impl Tenant {
    /// `PUT /v1/tenant/model`. The stand-in calls only a `custom` model, and generates the turns of
    /// any other.
    pub fn set_model(&mut self, body: &Value) -> Result<(), String> {
        self.model = None;
        if body["provider"] == "custom" {
            self.model = Some(ModelClient {
                base_url: read_loopback_url(body, "/baseUrl")?,
                name: read_string(body, "/model")?,
                api_key: read_string(body, "/auth/key")?,
            });
        }
        Ok(())
    }

    /// `PUT /v1/tenant/tool-policy`. Only `ask` rules that name one tool have an effect.
    pub fn set_tool_policy(&mut self, body: &Value) -> Result<(), String> {
        let rules = body["rules"].as_array().ok_or("rules must be an array")?;
        let approval_rules = rules.iter().filter(|rule| rule["effect"] == "ask");
        self.approval_tools = approval_rules
            .map(|rule| read_string(rule, "/tool"))
            .collect::<Result<_, _>>()?;
        Ok(())
    }

    /// `PUT /v1/agents/{name}`.
    pub fn publish_agent(&mut self, name: &str, manifest: &Value) -> Result<(), String> {
        let agent = parse_agent(name, &manifest["harness"])?;
        if let Some(subagent) = agent
            .subagents
            .iter()
            .find(|subagent| !subagent.subagents.is_empty())
        {
            return Err(format!(
                "subagent '{}' has a subagent; nested delegation is not supported",
                subagent.name
            ));
        }
        self.agents.insert(name.into(), Arc::new(agent));
        Ok(())
    }
}

fn parse_agent(name: &str, definition: &Value) -> Result<Agent, String> {
    let mut agent = Agent {
        name: name.into(),
        tool_servers: HashMap::new(),
        subagents: Vec::new(),
    };
    for (server_name, server) in definition["mcpServers"].as_object().into_iter().flatten() {
        agent
            .tool_servers
            .insert(server_name.clone(), read_loopback_url(server, "/url")?);
    }
    for tool in definition["tools"].as_array().into_iter().flatten() {
        agent.subagents.push(parse_agent(
            &read_string(tool, "/agent/id")?,
            &tool["agent"],
        )?);
    }
    Ok(agent)
}

fn read_string(body: &Value, pointer: &str) -> Result<String, String> {
    let text = body.pointer(pointer).and_then(Value::as_str);
    text.map(String::from)
        .ok_or_else(|| format!("{pointer} must be a string"))
}

fn read_loopback_url(body: &Value, pointer: &str) -> Result<String, String> {
    let url = read_string(body, pointer)?;
    match url.parse::<hyper::Uri>() {
        Ok(uri) if uri.host() == Some("127.0.0.1") => Ok(url),
        _ => Err(format!(
            "{pointer} is {url}, but the stand-in calls only 127.0.0.1"
        )),
    }
}
