//! The Runtime's HTTP API: routing, access checks, and the routes that set it up or read from it.

use std::io;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use bytes::Bytes;
use hyper::{HeaderMap, Request, Response};
use percent_encoding::percent_decode_str;
use serde_json::{Value, json};

use super::feed::FeedQuery;
use super::tenant::Tenant;
use super::turn_routes::is_sampled;
use super::{HOST, KEY, MANAGEMENT_KEY, PROTOCOL, ReadFault, RuntimeState};
use crate::http::{Body, Handler, build_response, get_header, is_check_request};
use crate::otlp::{JSON, build_runtime_export, parse_traceparent, to_json};
use crate::turn::RuntimeVersion;

impl Handler for RuntimeState {
    async fn handle_request(
        self: Arc<Self>,
        request: Request<Bytes>,
    ) -> io::Result<Response<Body>> {
        let headers = request.headers();
        if !is_check_request(headers) {
            self.requests.lock().unwrap().push(request.clone());
        }
        if get_header(headers, "host") != HOST {
            return Ok(build_error_response(
                421,
                "host_rejected",
                "The Host header is not listed",
            ));
        }
        let segments: Vec<_> = request
            .uri()
            .path()
            .split('/')
            .skip(1)
            .map(|part| percent_decode_str(part).decode_utf8_lossy())
            .collect();
        let segments: Vec<&str> = segments.iter().map(AsRef::as_ref).collect();
        Ok(match (request.method().as_str(), &segments[..]) {
            ("GET", ["health" | "ready"]) => build_json_response(
                200,
                json!({"status": "ok", "protocol": self.describe_protocol()}),
            ),
            (_, ["v1", ..]) if self.is_tenant_closed.load(Ordering::Relaxed) => {
                build_error_response(404, "not_found", "Not found")
            }
            (_, ["v1", path @ ..]) => match self.check_access(headers, path) {
                Some(refusal) => refusal,
                None => self.route_request(&request, path).await,
            },
            _ => refuse_unknown_route(),
        })
    }
}

impl RuntimeState {
    /// `path` is the decoded segments after `/v1`.
    async fn route_request(
        self: &Arc<Self>,
        request: &Request<Bytes>,
        path: &[&str],
    ) -> Response<Body> {
        let headers = request.headers();
        // Null if it is not JSON.
        let body: Value = serde_json::from_slice(request.body()).unwrap_or_default();
        match (request.method().as_str(), path) {
            ("PUT", ["tenant", "model"]) => self.update_tenant(|tenant| tenant.set_model(&body)),
            ("PUT", ["tenant", "tool-policy"]) => {
                self.update_tenant(|tenant| tenant.set_tool_policy(&body))
            }
            ("PUT", ["agents", name]) => {
                self.update_tenant(|tenant| tenant.publish_agent(name, &body))
            }
            ("PUT", ["sessions", session]) => self.put_session(session, &body),
            ("GET", ["sessions", session]) => self.get_session(session),
            ("POST", ["sessions", session, "commands"]) => {
                self.handle_command(session, headers, &body)
            }
            ("POST", ["ag-ui", "agents", agent]) => self.handle_ag_ui(agent, headers, &body),
            ("POST", ["a2a", "agents", agent]) => self.handle_a2a(agent, headers, &body).await,
            ("POST", ["mcp", "agents", agent]) => self.handle_mcp(agent, &body).await,
            ("GET", ["turns"]) if self.feed.lock().unwrap().is_enabled => self.list_turns(request),
            ("GET", ["sessions", session, "turns", turn, "trace"]) => {
                self.read_turn(headers, session, turn).await
            }
            _ => refuse_unknown_route(),
        }
    }

    /// The refusal of a request's key or protocol version, if any.
    fn check_access(&self, headers: &HeaderMap, path: &[&str]) -> Option<Response<Body>> {
        let Some(key) = get_header(headers, "authorization").strip_prefix("Bearer ") else {
            return Some(build_error_response(
                401,
                "credential_required",
                "The request has no bearer key",
            ));
        };
        let is_supported = match get_header(headers, "nylorun-protocol") {
            // MCP clients cannot be expected to send the header.
            "" => path.first() == Some(&"mcp"),
            version => version
                .parse()
                .is_ok_and(|version| self.get_protocol_range().contains(&version)),
        };
        if !is_supported {
            let protocol = self.describe_protocol();
            return Some(build_json_response(
                426,
                json!({"status": "rejected", "code": "protocol_unsupported", "protocol": protocol}),
            ));
        }
        let expected_key = if path.first() == Some(&"tenant") {
            MANAGEMENT_KEY
        } else {
            KEY
        };
        match key {
            _ if key == expected_key => None,
            KEY | MANAGEMENT_KEY => Some(build_error_response(
                403,
                "key_role_mismatch",
                "The key is for the other API",
            )),
            _ => Some(build_error_response(
                401,
                "credential_invalid",
                "The key is not valid",
            )),
        }
    }

    fn get_protocol_range(&self) -> RangeInclusive<u32> {
        match self.tenant.lock().unwrap().version {
            RuntimeVersion::Protocol23 => PROTOCOL..=PROTOCOL,
            RuntimeVersion::Protocol18 => 16..=18,
        }
    }

    fn describe_protocol(&self) -> Value {
        let features = if self.feed.lock().unwrap().is_enabled {
            &["traces", "turns"][..]
        } else {
            &["traces"]
        };
        let range = self.get_protocol_range();
        json!({"min": range.start(), "max": range.end(), "features": features})
    }

    fn update_tenant(
        &self,
        apply_update: impl FnOnce(&mut Tenant) -> Result<(), String>,
    ) -> Response<Body> {
        match apply_update(&mut self.tenant.lock().unwrap()) {
            Ok(()) => build_json_response(200, json!({})),
            Err(message) => build_error_response(400, "request_rejected", &message),
        }
    }

    fn put_session(&self, session: &str, body: &Value) -> Response<Body> {
        let Some(agent) = body["agent"]
            .as_str()
            .filter(|_| body["requestId"].is_string())
        else {
            return build_error_response(
                400,
                "request_rejected",
                "requestId and agent must be strings",
            );
        };
        match self.open_session(session, agent) {
            Some(()) => self.get_session(session),
            None => refuse_unknown_agent(),
        }
    }

    /// `None` if the tenant has a model and no agent of that name.
    pub(super) fn open_session(&self, session: &str, agent_name: &str) -> Option<()> {
        let agent = self.tenant.lock().unwrap().agents.get(agent_name).cloned();
        if agent.is_none() && self.has_model() {
            return None;
        }
        self.sessions.lock().unwrap().get_or_insert(session).agent = agent;
        Some(())
    }

    pub(super) fn has_model(&self) -> bool {
        self.tenant.lock().unwrap().model.is_some()
    }

    pub(super) fn has_session(&self, session: &str) -> bool {
        self.sessions
            .lock()
            .unwrap()
            .sessions_by_id
            .contains_key(session)
    }

    fn get_session(&self, id: &str) -> Response<Body> {
        let sessions = self.sessions.lock().unwrap();
        sessions
            .sessions_by_id
            .get(id)
            .map_or_else(refuse_unknown_session, |session| {
                build_json_response(200, session.to_json(id))
            })
    }

    /// A read makes a request span unless it is unsampled.
    fn export_read_span(&self, headers: &HeaderMap, route: &str) {
        if is_sampled(headers) {
            self.export_request_span(
                "GET",
                route,
                parse_traceparent(get_header(headers, "traceparent")),
            );
        }
    }

    fn list_turns(&self, request: &Request<Bytes>) -> Response<Body> {
        self.export_read_span(request.headers(), "/v1/turns");
        let Some(query) = FeedQuery::parse_query(request.uri().query().unwrap_or_default()) else {
            return build_error_response(
                400,
                "query_invalid",
                "The query has an unknown parameter or an invalid limit",
            );
        };
        if query
            .session
            .as_ref()
            .is_some_and(|session| !self.has_session(session))
        {
            return refuse_unknown_session();
        }
        let mut feed = self.feed.lock().unwrap();
        if feed.remaining_failures > 0 {
            feed.remaining_failures -= usize::from(!is_check_request(request.headers()));
            return build_error_response(503, "read_timeout", "The read took too long");
        }
        match feed.read_page(&query) {
            Ok(page) => build_json_response(200, page),
            Err(code) => build_error_response(400, code, "The cursor cannot be used"),
        }
    }

    async fn read_turn(&self, headers: &HeaderMap, session: &str, turn: &str) -> Response<Body> {
        self.export_read_span(headers, "/v1/sessions/{sessionId}/turns/{turnId}/trace");
        let turn_fault = self.unreadable_turns.lock().unwrap().get(turn).copied();
        let fault = match turn_fault.or_else(|| self.take_read_fault()) {
            Some(ReadFault::Hang) => std::future::pending().await,
            Some(ReadFault::Status(status)) => Some(status),
            None => None,
        };
        let query_future = self.pool.run_query(|| {
            match (
                fault,
                self.sessions.lock().unwrap().sessions_by_id.get(session),
            ) {
                (None, Some(session)) => build_response(
                    200,
                    JSON,
                    to_json(&build_runtime_export(&session.read_spans(turn))),
                ),
                (None | Some(404), _) => refuse_unknown_session(),
                (Some(status), _) => {
                    build_json_response(status, json!({"error": "the log is unavailable"}))
                }
            }
        });
        query_future
            .await
            .unwrap_or_else(|| build_error_response(503, "read_timeout", "The read took too long"))
    }

    fn take_read_fault(&self) -> Option<ReadFault> {
        let mut read_faults = self.read_faults.lock().unwrap();
        let (count, fault) = read_faults.as_mut()?;
        *count = count.checked_sub(1)?;
        Some(*fault)
    }
}

pub fn refuse_unknown_session() -> Response<Body> {
    build_error_response(404, "request_rejected", "Session not found")
}

pub fn refuse_unknown_agent() -> Response<Body> {
    build_error_response(404, "agent_not_found", "Agent not found")
}

fn refuse_unknown_route() -> Response<Body> {
    build_error_response(404, "request_rejected", "Route not found")
}

pub fn build_error_response(status: u16, code: &str, message: &str) -> Response<Body> {
    build_json_response(
        status,
        json!({"status": "rejected", "code": code, "message": message}),
    )
}

pub fn build_json_response(status: u16, body: Value) -> Response<Body> {
    build_response(status, JSON, body.to_string())
}
