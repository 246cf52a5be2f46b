//! Config pushes without a control plane: part of the bootstrap moves to a file that Envoy watches.

use std::fs;
use std::path::Path;

use serde_json::{Value, json};

use super::bootstrap::{
    find_item_by_name, get_clusters_mut, get_listeners_mut, iter_wasm_filters_mut, merge_json,
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Discovery {
    Static,
    /// LDS: a push replaces the listeners, as Envoy Gateway's does.
    Listeners,
    /// ECDS: a push replaces the filter alone, as Istio's does.
    Filter,
    /// EDS: a push replaces the members of the `assemblers` cluster.
    Assemblers,
}

impl Discovery {
    /// Writes the discovered resources of `bootstrap` under `directory`, and replaces them with a
    /// reference to that file.
    pub(super) fn publish_resources(self, bootstrap: &mut Value, directory: &Path) {
        let path = directory.join("resources.json");
        let source = json!({"path_config_source": {"path": path}});
        let (type_name, mut resources) = match self {
            Self::Static => return,
            Self::Listeners => {
                bootstrap["dynamic_resources"] = json!({"lds_config": source});
                (
                    "listener.v3.Listener",
                    std::mem::take(get_listeners_mut(bootstrap)),
                )
            }
            Self::Filter => {
                let mut extension_config = Value::Null;
                for filter in iter_wasm_filters_mut(bootstrap) {
                    let discovery = json!({"config_source": source, "type_urls": [filter["typed_config"]["@type"]]});
                    extension_config = std::mem::replace(
                        filter,
                        json!({"name": filter["name"], "config_discovery": discovery}),
                    );
                }
                ("core.v3.TypedExtensionConfig", vec![extension_config])
            }
            Self::Assemblers => {
                let cluster = find_item_by_name(get_clusters_mut(bootstrap), "assemblers");
                let load_assignment = cluster["load_assignment"].take();
                merge_json(
                    cluster,
                    &json!({"cluster_type": null, "load_assignment": null, "type": "EDS", "eds_cluster_config": {"eds_config": source}}),
                );
                ("endpoint.v3.ClusterLoadAssignment", vec![load_assignment])
            }
        };
        for resource in &mut resources {
            resource["@type"] = json!(format!("type.googleapis.com/envoy.config.{type_name}"));
        }
        // Envoy detects a changed file only on an atomic rename.
        let temporary_path = directory.join("draft.json");
        fs::write(&temporary_path, json!({"resources": resources}).to_string())
            .expect("cannot write the resources");
        fs::rename(temporary_path, path).expect("cannot publish the resources");
    }

    /// The name of the counter that is incremented for each accepted config push.
    pub(super) fn get_success_counter_name(self) -> &'static str {
        match self {
            Self::Static => panic!("a static bootstrap does not support config pushes"),
            Self::Listeners => "listener_manager.lds.update_success",
            Self::Filter => {
                "extension_config_discovery.http_filter.envoy.filters.http.wasm.update_success"
            }
            Self::Assemblers => "cluster.assemblers.update_success",
        }
    }
}
