//! Client for the receive port of a running proxy.

use anyhow::{Context, Result, bail};
use hyper::{Method, StatusCode};
use serde_json::Value;
use wholetrace::admin::check::Findings;
use wholetrace::cluster::CHECK_PATH;
use wholetrace::http::Secret;

use crate::settings::{PluginConfig, Variables};
use crate::{certificates, http};

pub const STATUS_PATH: &str = "/wholetrace/status";

pub struct ProxyClient {
    /// `host:port`.
    pub address: String,
    pub token: Option<Secret>,
}

impl ProxyClient {
    /// The client of the Envoy that this launcher runs.
    pub fn from_settings(variables: &Variables, plugin: &PluginConfig) -> Self {
        let token_variable = plugin.settings.receive.token_env.as_deref();
        let token = token_variable
            .and_then(|name| plugin.files.keys.get(name).or(variables.keys.get(name)));
        Self {
            address: variables.local_otlp_address().to_string(),
            token: token.cloned(),
        }
    }

    /// Returns the module's JSON response, whatever its status. A 401 or a response from another
    /// server is an error.
    pub async fn send_request(
        &self,
        method: Method,
        path: &str,
        body: String,
    ) -> Result<(StatusCode, Value)> {
        let address = &self.address;
        let response = http::send_request(method, address, path, self.token.as_ref(), body).await;
        let (status_code, body) =
            response.context("cannot reach a proxy; check WHOLETRACE_OTLP_PORT, or --url")?;
        match serde_json::from_str::<Value>(&body) {
            _ if status_code == StatusCode::UNAUTHORIZED => {
                bail!("the proxy at {address} needs its token in WHOLETRACE_TOKEN")
            }
            Ok(response) if status_code != StatusCode::NOT_FOUND || response["code"] == 5 => {
                Ok((status_code, response))
            }
            _ => bail!(
                "http://{address}{path} is not the receive port of wholetrace: unexpected \
                 response with status {status_code}"
            ),
        }
    }

    /// Returns the JSON response to `GET path`. Fails unless the status is 2xx.
    pub async fn get_json(&self, path: &str) -> Result<Value> {
        let (status, response) = self.send_request(Method::GET, path, String::new()).await?;
        if status.is_success() {
            Ok(response)
        } else {
            Err(create_status_error(status, &response))
        }
    }

    pub async fn run_check(&self) -> Result<Findings> {
        let scrape_metrics = async || {
            http::fetch_body(Method::GET, &self.address, "/metrics", None)
                .await
                .ok()
        };
        let before = scrape_metrics().await;
        let (status, response) = self
            .send_request(Method::POST, CHECK_PATH, String::new())
            .await?;
        let mut findings: Findings = serde_json::from_value(response.clone())
            .map_err(|_| create_status_error(status, &response))?;
        if let Some(before) = before.filter(|_| !findings.is_ok) {
            certificates::attribute_tls_failures(
                &mut findings,
                &before,
                &scrape_metrics().await.unwrap_or_default(),
            );
        }
        Ok(findings)
    }
}

pub fn create_status_error(status: StatusCode, response: &Value) -> anyhow::Error {
    let message = response["message"]
        .as_str()
        .or(response["error"].as_str())
        .unwrap_or("no error message");
    anyhow::anyhow!(
        "the proxy returned {}: {}",
        status.as_u16(),
        replace_control_characters(message)
    )
}

/// Replaces control characters, since `text` may be an untrusted span name with terminal escape
/// sequences.
pub fn replace_control_characters(text: &str) -> String {
    text.replace(char::is_control, "\u{fffd}")
}
