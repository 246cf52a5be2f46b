//! Envoy's bootstrap configuration, built from the validated settings.

mod builders;
mod clusters;
mod cross_site;
pub mod filter;
pub mod journal;
mod listeners;

pub use builders::build_any;
use builders::build_extension;
use serde_json::{Value, json};

use crate::settings::{PluginConfig, Role, Variables};

/// Envoy resets a call whose response is larger, and the module cannot tell that from a failure of
/// the upstream. The default of 32 MiB is below `receive.max_body`.
const MAX_CALL_RESPONSE_BYTES: usize = 256 << 20;

pub struct Bootstrap<'a> {
    pub variables: &'a Variables,
    pub plugin: &'a PluginConfig,
    /// The cluster `journal`, if there is one.
    pub journal_cluster: Option<Value>,
}

impl Bootstrap<'_> {
    pub fn to_json(&self) -> Value {
        let Self {
            variables, plugin, ..
        } = self;
        let filter = filter::build_static_filter(variables, plugin);

        let mut listeners = vec![
            listeners::build_otlp_listener(variables, &filter),
            listeners::build_grpc_listener(variables),
            listeners::build_admin_listener(variables),
        ];
        listeners.extend(
            variables
                .public_address
                .map(|address| listeners::build_public_listener(address, variables, &filter)),
        );
        let mut clusters = vec![
            clusters::build_otlp_cluster(variables),
            clusters::build_admin_cluster(variables),
            clusters::build_runtime_cluster(variables),
        ];
        clusters.extend(
            (!variables.assemblers.is_empty())
                .then(|| clusters::build_assemblers_cluster(variables)),
        );
        clusters.extend(build_dynamic_clusters(variables, plugin));
        clusters.extend(self.journal_cluster.clone());

        json!({
            "node": {"id": "wholetrace", "cluster": "wholetrace"},
            "admin": {"address": clusters::build_admin_address(variables)},
            "overload_manager": {"resource_monitors": [build_extension(
                "envoy.resource_monitors.global_downstream_max_connections",
                "resource_monitors.downstream_connections.v3.DownstreamConnectionsConfig",
                json!({"max_active_downstream_connections": 50_000}),
            )]},
            "layered_runtime": {"layers": [
                {"name": "wholetrace", "static_layer": {"http.async_response_buffer_limit": MAX_CALL_RESPONSE_BYTES}},
                {"name": "admin", "admin_layer": {}},
            ]},
            "static_resources": {"listeners": listeners, "clusters": clusters},
        })
    }
}

/// The clusters whose address the config file can change.
pub fn build_dynamic_clusters(variables: &Variables, plugin: &PluginConfig) -> Vec<Value> {
    Vec::from_iter(
        (variables.role != Role::Edge)
            .then(|| clusters::build_glassray_cluster(variables, &plugin.glassray_url)),
    )
}
