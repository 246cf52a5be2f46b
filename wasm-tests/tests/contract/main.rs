//! The Runtime behavior that wholetrace relies on, as tests that both the stand-in and the real
//! Runtime pass.
//!
//! With `CONTRACT_RUNTIME_URL` set, they run against that Runtime. Without it, they start the
//! stand-in. Only the `target` module distinguishes the two.

mod access;
mod agent_routes;
mod export;
mod feed;
mod messages;
mod subagents;
mod support;
mod turns;
