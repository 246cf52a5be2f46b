//! Routes that refuse a web page's requests, for the paths that the module does not serve.
//!
//! [`wholetrace::receiver::cross_site`] explains the rules.

use serde_json::{Value, json};
use wholetrace::receiver::cross_site::{
    BROWSER_USER_AGENT_PREFIX, CROSS_ORIGIN_SITES, HOST_MESSAGE, ORIGIN_MESSAGE, PRIVATE_DOMAINS,
};

use super::builders::merge_objects;

/// An IP address, `localhost`, or a name under `localhost`.
const LITERAL_HOST: &str = r"\[.*|[0-9.]+|(.*\.)?localhost";

/// Refuses a request with browser headers, unless it is an operator's navigation to a literal host.
/// A scraper or a probe passes with any `Host`. `path_match` is a route's `match`.
pub fn build_browser_refusals(path_match: &Value) -> Vec<Value> {
    let is_cross_origin = match_header("sec-fetch-site", &CROSS_ORIGIN_SITES.join("|"));
    let is_host_name = exclude_host(LITERAL_HOST);
    let rules = [
        (
            json!([{"name": "origin", "present_match": true}]),
            ORIGIN_MESSAGE,
        ),
        (
            json!([is_cross_origin, exclude_header(":method", "GET")]),
            ORIGIN_MESSAGE,
        ),
        (
            json!([
                is_cross_origin,
                exclude_header("sec-fetch-dest", "document")
            ]),
            ORIGIN_MESSAGE,
        ),
        (
            json!([{"name": "accept-language", "present_match": true}, is_host_name]),
            HOST_MESSAGE,
        ),
        (
            json!([
                match_header("user-agent", &format!("{BROWSER_USER_AGENT_PREFIX}.*")),
                is_host_name
            ]),
            HOST_MESSAGE,
        ),
    ];
    rules
        .into_iter()
        .map(|(headers, message)| build_refusal(path_match, headers, message))
        .collect()
}

/// Refuses a `Host` that the public DNS could resolve, from any client.
pub fn build_public_host_refusal(path_match: &Value) -> Value {
    // One matcher for each domain, since Envoy limits the size of a compiled regular expression.
    let mut headers = vec![exclude_host(LITERAL_HOST), exclude_host("[^.]*")];
    headers.extend(
        PRIVATE_DOMAINS.map(|domain| exclude_host(&format!(r".*\.{}", domain.replace('.', r"\.")))),
    );
    build_refusal(path_match, headers.into(), HOST_MESSAGE)
}

/// The route applies if all of `headers` match.
fn build_refusal(path_match: &Value, headers: Value, message: &str) -> Value {
    json!({
        "match": merge_objects(path_match.clone(), json!({"headers": headers})),
        "direct_response": {"status": 403, "body": {"inline_string": format!("{message}\n")}},
    })
}

/// `pattern` must match the whole value.
pub fn match_header(name: &str, pattern: &str) -> Value {
    json!({"name": name, "string_match": {"safe_regex": {"regex": pattern}}})
}

/// Also matches a request that lacks the header.
fn exclude_header(name: &str, pattern: &str) -> Value {
    merge_objects(
        match_header(name, pattern),
        json!({"invert_match": true, "treat_missing_header_as_empty": true}),
    )
}

/// `pattern` is for the host, without its final dot and its port.
fn exclude_host(pattern: &str) -> Value {
    exclude_header(":authority", &format!(r"(?i)({pattern})\.?(:[0-9]*)?"))
}
