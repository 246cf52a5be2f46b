//! Lookup and patch helpers for a rendered bootstrap.

use serde_json::Value;

const CONNECTION_MANAGER_POINTER: &str = "/filter_chains/0/filters/0/typed_config";

pub fn get_array_mut<'a>(value: &'a mut Value, pointer: &str) -> &'a mut Vec<Value> {
    value
        .pointer_mut(pointer)
        .and_then(Value::as_array_mut)
        .unwrap_or_else(|| panic!("no array at {pointer}"))
}

pub fn get_listeners_mut(bootstrap: &mut Value) -> &mut Vec<Value> {
    get_array_mut(bootstrap, "/static_resources/listeners")
}

pub fn get_clusters_mut(bootstrap: &mut Value) -> &mut Vec<Value> {
    get_array_mut(bootstrap, "/static_resources/clusters")
}

pub fn find_item_by_name<'a>(items: &'a mut [Value], name: &str) -> &'a mut Value {
    items
        .iter_mut()
        .find(|item| item["name"] == name)
        .unwrap_or_else(|| panic!("no item has the name {name}"))
}

pub fn get_connection_manager_mut<'a>(bootstrap: &'a mut Value, listener: &str) -> &'a mut Value {
    find_item_by_name(get_listeners_mut(bootstrap), listener)
        .pointer_mut(CONNECTION_MANAGER_POINTER)
        .expect("the listener has an HTTP connection manager")
}

pub fn get_http_filters_mut<'a>(bootstrap: &'a mut Value, listener: &str) -> &'a mut Vec<Value> {
    get_array_mut(
        get_connection_manager_mut(bootstrap, listener),
        "/http_filters",
    )
}

pub fn iter_wasm_filters_mut(bootstrap: &mut Value) -> impl Iterator<Item = &mut Value> {
    let filters = get_listeners_mut(bootstrap)
        .iter_mut()
        .flat_map(|listener| {
            get_array_mut(
                listener,
                &format!("{CONNECTION_MANAGER_POINTER}/http_filters"),
            )
        });
    filters.filter(|filter| filter["name"] == "envoy.filters.http.wasm")
}

/// Gives every listener and cluster the 32 KiB connection buffers of Envoy Gateway.
pub fn set_small_buffers(bootstrap: &mut Value) {
    for get_resources in [get_listeners_mut, get_clusters_mut] {
        for resource in get_resources(bootstrap) {
            resource["per_connection_buffer_limit_bytes"] = 32_768.into();
        }
    }
}

/// A JSON merge patch: objects are merged, and null removes a member.
pub fn merge_json(target: &mut Value, changes: &Value) {
    let (Some(members), Some(changes)) = (target.as_object_mut(), changes.as_object()) else {
        return target.clone_from(changes);
    };
    for (key, change) in changes {
        match change {
            Value::Null => drop(members.remove(key)),
            _ => merge_json(members.entry(key).or_insert(Value::Null), change),
        }
    }
}
