//! The built module in real Envoy, between the stand-ins. `./build.sh test` installs what these
//! need.

mod fixture;
mod open_turns;

/// Tests start in the order of their paths. These wait for a minute, and would otherwise start
/// last.
#[path = "."]
mod _slow {
    mod incomplete_uploads;
    mod upgrades;
}

mod assembly;
mod backfill;
mod busy_traces;
mod check_endpoint;
mod clock;
mod config;
mod credentials;
mod cross_site;
mod damaged_state;
mod delivery;
mod diagnosis;
mod envoy_variants;
mod feed_following;
mod fleet;
mod flushing;
mod forwarding;
mod grpc;
mod hiding;
mod ingest_responses;
mod invalid_fields;
mod isolation;
mod journal;
mod large_bodies;
mod large_requests;
mod large_resources;
mod launcher;
mod memory;
mod parts;
mod preview;
mod privacy;
mod propagation;
mod pushes;
mod receiving;
mod resending;
mod restarts;
mod role_changes;
mod runtime_reads;
mod sampling;
mod search;
mod settings;
mod shaping;
mod shutdown;
mod size_limits;
mod span_edge_cases;
mod stand_in_behavior;
mod stand_in_feed;
mod subagents;
mod tags;
mod takeover;
mod trace_presentation;
mod traffic;
mod turn_interaction;
mod verdict;
mod write_modes;
mod wrong_paths;
