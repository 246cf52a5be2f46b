//! The receive port: validates, decodes and routes each request.

pub mod backfill;
mod body;
pub mod cross_site;
mod error;
mod exchange;
mod find;
mod request;

pub use body::Body;
pub use error::RequestError;
pub use exchange::{Exchange, ExchangeStep, MemoryReserver, Worker};
pub use request::{Endpoint, Request};
