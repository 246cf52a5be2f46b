//! W3C Trace Context on the Runtime's routes, and the edge span that records each such request.

mod context;
pub mod edge;
mod route;
mod traceparent;
pub mod tracer;
mod tracestate;

pub use context::TraceContext;
pub use route::Route;
pub use traceparent::TraceParent;
