//! Stand-ins for the Runtime and Glassray, and the turns that they exchange. All of it stays on
//! loopback.

pub mod glassray;
pub mod http;
pub mod otlp;
pub mod runtime;
pub mod samples;
pub mod turn;
pub mod wait;
