//! OTLP in both encodings. Inside wholetrace a span is always its protobuf bytes.

pub mod attribute;
pub mod batch;
pub mod coding;
mod decode;
mod encoding;
mod error;
mod json_in;
pub mod json_out;
pub mod json_size;
pub mod json_text;
pub mod json_tokens;
mod rejected;
mod repair;
pub mod reply;
pub mod request;
pub mod schema;
pub mod span;
pub mod splice;
mod utf8;
pub mod validate;
pub mod wire;

pub use decode::{DecodedExport, decode_export, estimate_decode_memory};
pub use encoding::Encoding;
pub use error::DecodeError;
pub use rejected::RejectionSummary;
