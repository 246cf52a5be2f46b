//! The `wholetrace` program: runs Envoy with the module, and stores its journal.

#![cfg_attr(
    not(test),
    deny(
        clippy::unwrap_used,
        clippy::expect_used,
        clippy::panic,
        clippy::print_stderr
    )
)]

/// Writes a line to standard error. Unlike `eprintln!`, it does not panic on a closed pipe or a
/// full disk.
macro_rules! log {
    ($($text:tt)*) => {{
        let line = format!("wholetrace: {}\n", format_args!($($text)*));
        let _ = std::io::Write::write_all(&mut std::io::stderr(), line.as_bytes());
    }};
}

mod bootstrap;
mod certificates;
mod http;
mod install;
mod operate;
mod preview;
mod proxy;
mod run;
mod settings;
mod signals;
mod store;

use std::path::PathBuf;

use clap::Parser;

/// Gives Glassray each turn of the Nylorun Runtime as one whole trace.
#[derive(Parser)]
#[command(name = "wholetrace", version)]
enum Command {
    /// Run Envoy with the module and its journal
    #[command(after_help = "The settings are environment variables, listed in docs/launcher.md.")]
    Run(run::RunArguments),
    /// Test a running proxy's connections to the ingest, the Runtime and the journal
    #[command(after_help = operate::EXIT_STATUS_HELP)]
    Check(operate::ClientOptions),
    /// Show whether every turn has been delivered, or the state of one trace, turn or session
    #[command(after_help = operate::EXIT_STATUS_HELP)]
    Status {
        /// A trace id, a traceparent, a turn id or a session id
        id: Option<String>,
        #[command(flatten)]
        options: operate::ClientOptions,
    },
    /// Read turns from the Runtime and send them again. Ctrl-C leaves the re-send running
    #[command(after_help = operate::EXIT_STATUS_HELP)]
    Resend(operate::ResendArguments),
    /// Show what would be sent for an OTLP file under the current settings, and send nothing
    #[command(after_help = preview::AFTER_HELP)]
    Preview(preview::PreviewArguments),
    /// Serve a journal's directory at DIR/run/store.sock, for an Envoy that is started separately
    Store { dir: PathBuf },
    /// Copy this program and the module into a directory
    Install { dir: PathBuf },
}

// Single-threaded, since the kernel sends Envoy its parent-death signal when the thread that
// spawned it exits.
#[tokio::main(flavor = "current_thread")]
async fn main() {
    let status = match Command::parse() {
        Command::Run(arguments) => run::run_launcher(arguments).await,
        Command::Check(options) => operate::run_check(options).await,
        Command::Status { id, options } => operate::run_status(id, options).await,
        Command::Resend(arguments) => operate::run_resend(arguments).await,
        Command::Preview(arguments) => preview::run_preview(&arguments),
        Command::Store { dir } => store::run_store(&dir).await.map(|()| 0),
        Command::Install { dir } => install::install_files(&dir).map(|()| 0),
    };
    std::process::exit(status.unwrap_or_else(|error| {
        log!("{error:#}");
        2
    }))
}
