//! Drains and flushes the proxy before Envoy is stopped.

use anyhow::Result;
use hyper::Method;

use crate::http;
use crate::proxy::ProxyClient;
use crate::settings::{PluginConfig, Role, Variables};

/// Returns the launcher's exit status.
pub async fn drain_and_flush(variables: &Variables, plugin: &PluginConfig) -> i32 {
    if !variables.assemblers.is_empty() && variables.role != Role::Edge {
        log!(
            "draining for {} s, so that the other proxies select new shard owners",
            variables.drain_duration.as_secs()
        );
        if http::fetch_body(
            Method::POST,
            variables.admin_address,
            "/healthcheck/fail",
            None,
        )
        .await
        .is_ok()
        {
            tokio::time::sleep(variables.drain_duration).await;
        }
    }
    log!("flushing before Envoy stops");
    let Err(error) = request_flush(variables, plugin).await else {
        return 0;
    };
    match plugin.settings.journal {
        Some(_) => log!(
            "the flush did not finish ({error:#}); the spans in the journal are sent after the \
             next start"
        ),
        None => log!(
            "the flush did not finish ({error:#}), so spans that were still held are lost; see \
             the log above"
        ),
    }
    1
}

async fn request_flush(variables: &Variables, plugin: &PluginConfig) -> Result<String> {
    let proxy = ProxyClient::from_settings(variables, plugin);
    http::fetch_body(
        Method::POST,
        proxy.address,
        "/wholetrace/flush?stopping",
        proxy.token.as_ref(),
    )
    .await
}
