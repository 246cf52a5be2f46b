//! The Helm chart and the post-renderer. `./build.sh test deployments` installs what these need.

mod cluster;
mod connections;
mod meshes;
mod monitoring;
mod pods;
mod post_renderer;
mod running_pods;
mod secret_paths;
mod values;

const MODES: [&str; 5] = [
    "proxy",
    "istio-sidecars",
    "istio-waypoint",
    "envoy-gateway",
    "sidecar",
];
