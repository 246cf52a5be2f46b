//! Updates the filter and the clusters of a running Envoy, which fetches them from the launcher by
//! xDS.

use std::net::SocketAddr;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use wholetrace::config::Settings;

use super::xds::{LONG_POLL_TIMEOUT, XdsServer};
use crate::bootstrap::{self, build_any, filter};
use crate::settings::{PluginConfig, Variables};

const CLUSTER_NAME: &str = "launcher";

pub struct Discovery {
    socket_name: String,
    server: Arc<XdsServer>,
}

impl Discovery {
    /// The socket is named after the `admin` port, which this launcher has locked.
    pub fn new(admin: SocketAddr) -> Result<Self> {
        let socket_name = format!("wholetrace-discovery-{}", admin.port());
        let server = XdsServer::spawn(&socket_name)
            .with_context(|| format!("cannot listen on @{socket_name}"))?;
        Ok(Self {
            socket_name,
            server,
        })
    }

    /// Replaces each part of `bootstrap` that a file can change with a subscription to this server.
    pub fn subscribe_bootstrap(
        &self,
        bootstrap: &mut Value,
        variables: &Variables,
        plugin: &PluginConfig,
    ) {
        let source = json!({"api_config_source": {
            "api_type": "REST",
            "transport_api_version": "V3",
            "cluster_names": [CLUSTER_NAME],
            "refresh_delay": "0.05s",
            "request_timeout": format!("{}s", 2 * LONG_POLL_TIMEOUT.as_secs()),
        }});
        replace_json_values(
            bootstrap,
            &filter::build_static_filter(variables, plugin),
            &filter::build_ecds_filter(source.clone()),
        );
        if let Some(clusters) = bootstrap["static_resources"]["clusters"].as_array_mut() {
            let changing_clusters = bootstrap::build_dynamic_clusters(variables, plugin);
            clusters.retain(|cluster| !changing_clusters.contains(cluster));
            let endpoint = json!({"endpoint": {"address": {"pipe": {"path": format!("@{}", self.socket_name)}}}});
            let assignment =
                json!({"cluster_name": CLUSTER_NAME, "endpoints": [{"lb_endpoints": [endpoint]}]});
            clusters.push(json!({"name": CLUSTER_NAME, "load_assignment": assignment}));
        }
        bootstrap["dynamic_resources"] = json!({"cds_config": source});
    }

    /// Publishes `plugin`. `rejection` is the error of a later, rejected change, for the module to
    /// report.
    pub fn publish_config(
        &self,
        variables: &Variables,
        plugin: &PluginConfig,
        rejection: Option<String>,
    ) {
        let clusters = bootstrap::build_dynamic_clusters(variables, plugin).into_iter();
        self.server.clusters.publish_resources(|_| {
            clusters
                .map(|cluster| build_any("envoy.config.cluster.v3.Cluster", cluster))
                .collect()
        });
        self.server.filter.publish_resources(|version| {
            let mut filter = filter::build_filter_with_secrets(variables, plugin);
            let entries = &mut filter["typed_config"]["config"]["configuration"]["secrets"];
            // Without a version, Envoy would reuse an identical earlier filter that a stream still
            // holds, and not notify the module.
            entries["version"] = json!({"inline_string": version.to_string()});
            if let Some(rejection) = rejection {
                entries[Settings::REJECTION_ENTRY] = json!({"inline_string": rejection});
            }
            vec![build_any(
                "envoy.config.core.v3.TypedExtensionConfig",
                filter,
            )]
        });
    }

    pub async fn push_config(
        &self,
        variables: &Variables,
        plugin: &PluginConfig,
        rejection: Option<String>,
    ) -> Result<()> {
        self.publish_config(variables, plugin, rejection);
        self.wait_for_acceptance().await
    }

    /// Waits until Envoy has processed the last published version, and fails if it rejected any of
    /// it.
    pub async fn wait_for_acceptance(&self) -> Result<()> {
        let are_clusters_accepted = self.server.clusters.wait_for_acceptance().await;
        let is_filter_accepted = self.server.filter.wait_for_acceptance().await;
        ensure!(
            are_clusters_accepted && is_filter_accepted,
            "Envoy refused the configuration; see its log for the cause"
        );
        Ok(())
    }
}

fn replace_json_values(value: &mut Value, old: &Value, new: &Value) {
    match value {
        _ if value == old => *value = new.clone(),
        Value::Array(items) => items
            .iter_mut()
            .for_each(|item| replace_json_values(item, old, new)),
        Value::Object(members) => members
            .values_mut()
            .for_each(|member| replace_json_values(member, old, new)),
        _ => {}
    }
}
