//! Starts test dependencies on loopback: Envoy with the built module, an S3 server, and the chart's
//! pods.

pub mod cpu;
pub mod envoy;
pub mod kubernetes;
pub mod s3;
