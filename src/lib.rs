//! An Envoy filter that gives Glassray each turn of the Nylorun Runtime as one whole trace.
//!
//! Each module uses only those that are listed before it. Only `host` does I/O or reads a clock.

#![cfg_attr(
    not(test),
    deny(
        clippy::unwrap_used,
        clippy::expect_used,
        clippy::panic,
        clippy::unreachable,
        clippy::indexing_slicing
    )
)]

pub mod ids;
pub mod time;

pub mod cache;
pub mod health;
pub mod http;
pub mod metrics;

pub mod otlp;
pub mod propagation;

pub mod config;

pub mod budget;
pub mod redaction;

pub mod glassray;
pub mod sampling;
pub mod sharing;

pub mod store;

pub mod record;

pub mod cluster;
pub mod delivery;
pub mod journal;

pub mod backfill;

pub mod admin;

pub mod assembler;
pub mod receiver;

pub mod node;

#[cfg(target_arch = "wasm32")]
mod host;
