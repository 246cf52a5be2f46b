//! Requests to the ingest: their encoding, their concurrency, and what each response means for its
//! traces.
//!
//! The [`Exporter`] does not touch the store. It returns a result for each push, which the
//! assembler applies.

mod circuit_breaker;
mod compression;
mod concurrency;
mod exporter;
mod request;
mod response;
mod retries;
mod size_limit;

pub use exporter::{Exporter, IngestProbe, IngestState, PushRequest};
pub use request::{GLASSRAY_PATH, create_health_probe, format_error, format_url};
pub use response::{ExportError, parse_response};
