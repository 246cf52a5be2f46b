//! The built-in allow-list: attributes that hold an id, a name, a route, a status or a tag.
//!
//! A key belongs here only if no producer fills it from what a person, a model or a tool wrote.
//! Numeric and boolean attributes need no entry.

/// Each row is a prefix and the keys under it. `#` stands for an index.
const METADATA_KEYS: &[(&str, &[&str])] = &[
    // OpenTelemetry's GenAI conventions, old and new.
    (
        "gen_ai.",
        &[
            "operation.name",
            "provider.name",
            "system",
            "conversation.id",
            "data_source.id",
            "output.type",
        ],
    ),
    (
        "gen_ai.",
        &[
            "agent.id",
            "agent.name",
            "agent.version",
            "workflow.name",
            "prompt.name",
            "evaluation.name",
        ],
    ),
    (
        "gen_ai.",
        &[
            "request.model",
            "request.encoding_formats",
            "response.id",
            "response.model",
        ],
    ),
    (
        "gen_ai.",
        &[
            "response.finish_reason",
            "response.finish_reasons",
            "tool.name",
            "tool.type",
            "tool.call.id",
        ],
    ),
    (
        "gen_ai.prompt.",
        &[
            "#.role",
            "#.tool_call_id",
            "#.tool_calls.#.id",
            "#.tool_calls.#.name",
        ],
    ),
    (
        "gen_ai.completion.",
        &[
            "#.role",
            "#.finish_reason",
            "#.tool_calls.#.id",
            "#.tool_calls.#.name",
        ],
    ),
    // The Runtime.
    (
        "nylorun.",
        &[
            "turn.id",
            "turn.status",
            "subagent.status",
            "agent.path",
            "run.id",
            "effect.id",
            "event.cursor",
        ],
    ),
    (
        "nylorun.",
        &[
            "tool.identity",
            "tool.kind",
            "tool.server",
            "tool.status",
            "interaction.id",
            "interaction.kinds",
        ],
    ),
    (
        "nylorun.",
        &[
            "source.id",
            "source.kind",
            "principal.kind",
            "policy.decision",
            "evidence",
            "usage.source",
        ],
    ),
    ("nylorun.", &["manifest.version", "semconv.genai", "client"]),
    // The tags that Glassray reads, and the attributes that shaping adds.
    (
        "glassray.",
        &[
            "customer",
            "customer.id",
            "customer.name",
            "customer.email",
            "agent",
            "flow",
            "environment",
        ],
    ),
    ("glassray.", &["span.kind"]),
    ("wholetrace.", &["made", "continues"]),
    ("", &["user.id", "enduser.id", "session.id"]),
    // OpenTelemetry's conventions for errors, requests and resources. URLs and queries can hold
    // anything.
    (
        "",
        &[
            "error.type",
            "exception.type",
            "event.name",
            "code.function.name",
            "code.function",
            "code.namespace",
        ],
    ),
    (
        "http.",
        &[
            "request.method",
            "method",
            "route",
            "response.status_code",
            "status_code",
            "scheme",
        ],
    ),
    (
        "",
        &[
            "url.scheme",
            "url.template",
            "server.address",
            "peer.service",
            "network.protocol.version",
        ],
    ),
    (
        "rpc.",
        &[
            "system",
            "system.name",
            "service",
            "method",
            "response.status_code",
        ],
    ),
    (
        "db.",
        &[
            "system",
            "system.name",
            "namespace",
            "collection.name",
            "operation.name",
            "response.status_code",
        ],
    ),
    (
        "messaging.",
        &[
            "system",
            "operation.name",
            "operation.type",
            "destination.name",
            "message.id",
        ],
    ),
    ("mcp.", &["method.name", "protocol.version", "session.id"]),
    ("service.", &["name", "namespace", "version", "instance.id"]),
    (
        "telemetry.",
        &[
            "sdk.language",
            "sdk.name",
            "sdk.version",
            "distro.name",
            "distro.version",
        ],
    ),
    ("deployment.", &["environment", "environment.name"]),
    (
        "cloud.",
        &["provider", "platform", "region", "availability_zone"],
    ),
    (
        "k8s.",
        &[
            "cluster.name",
            "namespace.name",
            "deployment.name",
            "node.name",
            "pod.name",
            "container.name",
        ],
    ),
    ("process.", &["runtime.name", "runtime.version"]),
    ("", &["host.name", "host.arch", "os.type", "container.id"]),
    // Envoy's tracer. Shaping recognises its spans by `component`.
    ("", &["component", "upstream_cluster", "response_flags"]),
    // OpenInference and OpenLLMetry.
    (
        "",
        &[
            "openinference.span.kind",
            "input.mime_type",
            "output.mime_type",
            "agent.name",
            "tool.name",
            "tool.id",
        ],
    ),
    (
        "",
        &[
            "tool_call.id",
            "embedding.model_name",
            "reranker.model_name",
            "retrieval.documents.#.document.id",
        ],
    ),
    (
        "llm.",
        &[
            "model_name",
            "provider",
            "system",
            "request.type",
            "finish_reason",
        ],
    ),
    (
        "llm.",
        &[
            "input_messages.#.message.role",
            "output_messages.#.message.role",
        ],
    ),
    ("traceloop.", &["span.kind", "workflow.name"]),
    // The Vercel AI SDK.
    (
        "ai.",
        &[
            "operationId",
            "telemetry.functionId",
            "model.id",
            "model.provider",
            "toolCall.id",
            "toolCall.name",
        ],
    ),
    (
        "ai.",
        &["response.id", "response.model", "response.finishReason"],
    ),
    // Google's ADK, Mastra, pydantic-ai and Claude Code, and the attributes of a message's event.
    (
        "gcp.vertex.agent.",
        &["invocation_id", "session_id", "event_id"],
    ),
    (
        "",
        &[
            "mastra.span.type",
            "agent_name",
            "model_name",
            "model",
            "tool_name",
            "role",
            "finish_reason",
        ],
    ),
];

const MAX_INDEX_DIGITS: usize = 6;

pub(super) fn is_metadata_key(key: &[u8]) -> bool {
    METADATA_KEYS
        .iter()
        .filter_map(|(prefix, templates)| Some((key.strip_prefix(prefix.as_bytes())?, templates)))
        .any(|(rest, templates)| {
            templates
                .iter()
                .any(|template| matches_template(template.as_bytes(), rest))
        })
}

fn matches_template(template: &[u8], mut key: &[u8]) -> bool {
    for template_byte in template {
        let match_length = match template_byte {
            b'#' => key
                .iter()
                .take(MAX_INDEX_DIGITS)
                .take_while(|byte| byte.is_ascii_digit())
                .count(),
            _ => usize::from(key.first() == Some(template_byte)),
        };
        match key.get(match_length..) {
            Some(rest) if match_length > 0 => key = rest,
            _ => return false,
        }
    }
    key.is_empty()
}
