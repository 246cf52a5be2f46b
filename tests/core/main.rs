//! Native tests of the core. `wasm-tests` proves the same module in real Envoy.

mod assembly;
mod bucket;
mod budget;
mod config;
mod copies;
mod credentials;
mod damaged_state;
mod delivery;
mod demotion;
mod durability;
mod earlier_spans;
mod encodings;
mod fake_host;
mod feed;
mod finding;
mod following;
mod formats;
mod forwarding;
mod hiding;
mod inputs;
#[path = "../support/invariants.rs"]
mod invariants;
mod journal;
mod layout;
mod lease;
mod people;
mod propagation;
mod proxy;
mod pushes;
mod receive;
mod redaction;
mod requests;
mod resending;
mod restarts;
mod rig;
#[path = "../../wasm-tests/stand-ins/src/samples.rs"]
mod samples;
mod sampling;
mod shaping;
mod simulation;
mod size_limits;
mod span_times;
mod spans;
mod subagents;
mod unusable_fields;
mod write_modes;
