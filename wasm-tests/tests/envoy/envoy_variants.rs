//! The main scenarios with the filter set up as Istio and Envoy Gateway set it up, and on an older
//! Envoy.

use harness::envoy::bootstrap::{
    find_item_by_name, get_connection_manager_mut, get_http_filters_mut, iter_wasm_filters_mut,
    set_small_buffers,
};
use harness::envoy::{Discovery, LaunchConfig, resolve_project_path};
use serde_json::json;

use crate::fixture::Fixture;
use crate::{assembly, propagation, pushes, receiving};

async fn run_main_scenarios(setup: impl FnOnce(LaunchConfig) -> LaunchConfig) {
    let fixture = Fixture::start_with_unlimited_ingest(setup).await;
    assembly::check_interleaved_turns(&fixture, 200).await;
    assembly::check_out_of_order_arrivals(&fixture).await;
    receiving::check_large_bodies(&fixture).await;
    propagation::check_traceparent_rules(&fixture).await;
    pushes::push_configs_under_load(&fixture, 4).await;
}

/// No `vm_id`, the filter delivered by ECDS, and a fault delay before the router.
#[tokio::test]
async fn scenarios_pass_with_istio_config() {
    run_main_scenarios(|launch| {
        let launch = launch
            .with_discovery(Discovery::Filter)
            .with_plugin_patch(|plugin| {
                plugin["vm_config"]["vm_id"] = json!("");
                plugin["failure_policy"] = json!("FAIL_OPEN");
            });
        launch.with_bootstrap_patch(|bootstrap| {
            *find_item_by_name(
                get_http_filters_mut(bootstrap, "otlp"),
                "envoy.filters.http.buffer",
            ) = json!({"name": "envoy.filters.http.fault", "typed_config": {
                "@type": "type.googleapis.com/envoy.extensions.filters.http.fault.v3.HTTPFault",
                "delay": {"fixed_delay": "60s", "percentage": {"numerator": 100}},
            }});
        })
    })
    .await;
}

/// 32 KiB buffers, no reload after a failure, and a filter that is off until a route turns it on.
#[tokio::test]
async fn scenarios_pass_with_envoy_gateway_config() {
    run_main_scenarios(|launch| {
        let launch = launch.with_discovery(Discovery::Listeners).with_bootstrap_patch(set_small_buffers).with_plugin_patch(|plugin| {
            plugin["vm_config"]["vm_id"] = json!("envoyextensionpolicy/default/wholetrace/wasm/0");
            plugin["failure_policy"] = json!("FAIL_CLOSED");
        });
        launch.with_bootstrap_patch(|bootstrap| {
            iter_wasm_filters_mut(bootstrap).for_each(|filter| filter["disabled"] = json!(true));
            for listener in ["otlp", "public"] {
                get_connection_manager_mut(bootstrap, listener)["route_config"]["virtual_hosts"][0]["routes"] = json!([{
                    "match": {"prefix": "/"},
                    "route": {"cluster": "runtime"},
                    "typed_per_filter_config": {"envoy.filters.http.wasm": {"@type": "type.googleapis.com/envoy.config.route.v3.FilterConfig", "config": {}}},
                }]);
            }
        })
    })
    .await;
}

#[tokio::test]
async fn scenarios_pass_on_envoy_1_36() {
    run_main_scenarios(|mut launch| {
        launch.binary = resolve_project_path("target/tools/envoy-1.36");
        launch.with_discovery(Discovery::Listeners)
    })
    .await;
}
