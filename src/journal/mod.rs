//! The store's entries, kept in an object store so that they outlive the process.
//!
//! An export is acknowledged, and a push is made, only once every earlier change is durable.

mod compactor;
mod dirty_queue;
mod format;
mod index;
mod loader;
mod marker;
mod objects;
mod state;
mod writer;

pub use dirty_queue::LogSequenceNumber;
pub use loader::{LoadEvent, LoadSummary};
pub use objects::{ObjectStore, format_advice};
pub use state::{Health, Journal, JournalCall, JournalStatus};
