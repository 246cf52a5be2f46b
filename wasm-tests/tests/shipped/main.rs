//! Tests of the shipped files under envoy/, apart from the filter.

mod content;
mod monitoring;
mod own_envoy;
mod public_listener;
