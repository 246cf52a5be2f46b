//! The role argument of `wholetrace run`.

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Role {
    /// Proxies the Runtime, and holds and delivers traces
    Sidecar,
    /// Proxies the Runtime, and forwards spans to WHOLETRACE_ASSEMBLERS
    Edge,
    /// Holds and delivers traces
    Assembler,
}
