//! Builders for the JSON form of Envoy's common protobuf messages.

use serde_json::{Value, json};

/// Wraps `fields` in a protobuf `Any` of the type `type_name`.
pub fn build_any(type_name: &str, fields: Value) -> Value {
    merge_objects(
        json!({"@type": format!("type.googleapis.com/{type_name}")}),
        fields,
    )
}

pub fn build_extension(name: &str, type_name: &str, fields: Value) -> Value {
    json!({"name": name, "typed_config": build_any(&format!("envoy.extensions.{type_name}"), fields)})
}

pub fn build_http_filter(name: &str, message: &str, fields: Value) -> Value {
    build_extension(
        &format!("envoy.filters.http.{name}"),
        &format!("filters.http.{name}.v3.{message}"),
        fields,
    )
}

pub fn build_socket_address(host: impl ToString, port: u16) -> Value {
    json!({"socket_address": {"address": host.to_string(), "port_value": port}})
}

/// Applies `patch` to `object` as a JSON merge patch, so a null member of `patch` is omitted.
pub fn merge_objects(mut object: Value, patch: Value) -> Value {
    json_patch::merge(&mut object, &patch);
    object
}
