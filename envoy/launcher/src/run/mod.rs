//! `wholetrace run`: validates the settings, runs Envoy, reloads changed files, and flushes before
//! shutdown.

mod check;
mod discovery;
mod empty_file;
mod envoy;
mod ports;
mod reload;
mod stop;
mod xds;

use std::ffi::OsString;
use std::io::Write;
use std::path::Path;

use anyhow::{Context, Result};
use discovery::Discovery;
use envoy::EnvoyProcess;
use serde_json::Value;

use crate::bootstrap::{Bootstrap, journal};
use crate::proxy::ProxyClient;
use crate::settings::{
    Bucket, JournalLocation, ParsedFiles, PluginConfig, Role, Variables, WatchedFile, module,
};
use crate::signals::StopSignals;
use crate::store::{self, ClientScope, JournalStore};

#[derive(clap::Args)]
pub struct RunArguments {
    /// Print the bootstrap, which contains no key, and exit
    #[arg(long)]
    print: bool,
    #[arg(value_enum, default_value = "sidecar")]
    role: Role,
    /// Extra arguments for Envoy
    #[arg(last = true, value_name = "ENVOY_ARGUMENT")]
    envoy: Vec<OsString>,
}

/// Returns the exit status.
pub async fn run_launcher(arguments: RunArguments) -> Result<i32> {
    let variables = Variables::from_environment(arguments.role)?;
    let will_serve = !arguments.print && !envoy::is_validation(&arguments.envoy);
    if will_serve {
        empty_file::check_empty_config(&variables).await?;
    }
    let mut contents = reload::read_files(&variables.file_paths);
    contents.retain(|file, _| !arguments.print || *file == WatchedFile::Config);
    let files = contents
        .iter()
        .try_fold(ParsedFiles::default(), |files, (file, content)| {
            files.with_contents(*file, content)
        })?;
    let plugin = PluginConfig::new(&variables, files)?;
    if arguments.print {
        let journal = build_journal_cluster(
            &variables,
            &plugin,
            None,
            journal::build_environment_credentials,
        )?;
        let bootstrap = Bootstrap {
            variables: &variables,
            plugin: &plugin,
            journal_cluster: journal,
        };
        std::io::stdout().write_all(serde_norway::to_string(&bootstrap.to_json())?.as_bytes())?;
        return Ok(0);
    }

    plugin.check_keys_and_certificates(&variables)?;
    module::validate_module(&variables.module_path)?;
    if envoy::is_validation(&arguments.envoy) {
        // Validation takes no port and no lock, so it can run while another instance is serving.
        let journal =
            build_journal_cluster(&variables, &plugin, None, journal::build_inline_credentials)?;
        let bootstrap = Bootstrap {
            variables: &variables,
            plugin: &plugin,
            journal_cluster: journal,
        };
        return EnvoyProcess::spawn(&variables, &plugin, &bootstrap.to_json(), &arguments.envoy)?
            .wait_for_exit()
            .await;
    }
    supervise_envoy(&variables, plugin, contents, &arguments.envoy).await
}

async fn supervise_envoy(
    variables: &Variables,
    mut plugin: PluginConfig,
    contents: reload::FileContents,
    envoy_arguments: &[OsString],
) -> Result<i32> {
    let _ports = ports::lock_ports(variables).await?;
    let mut signals = StopSignals::register_handlers()?;
    let store = match &plugin.journal {
        Some(JournalLocation::Directory(directory)) => Some(
            JournalStore::open(directory, ClientScope::Exclusive)
                .context("WHOLETRACE_STATE_DIR")?,
        ),
        _ => None,
    };
    let discovery = (!variables.file_paths.is_empty())
        .then(|| Discovery::new(variables.admin_address))
        .transpose()?;
    empty_file::record_file_use(&plugin);
    let socket = store.as_ref().map(|store| store.socket.as_path());
    let journal = build_journal_cluster(
        variables,
        &plugin,
        socket,
        journal::build_inline_credentials,
    )?;
    let mut bootstrap = Bootstrap {
        variables,
        plugin: &plugin,
        journal_cluster: journal,
    }
    .to_json();
    if let Some(discovery) = &discovery {
        discovery.subscribe_bootstrap(&mut bootstrap, variables, &plugin);
        discovery.publish_config(variables, &plugin, None);
    }
    let mut envoy = EnvoyProcess::spawn(variables, &plugin, &bootstrap, envoy_arguments)?;
    log_startup(variables, &plugin, &envoy);

    let startup_check = check::run_startup_check(ProxyClient::from_settings(variables, &plugin));
    let reload_loop = async {
        match &discovery {
            Some(discovery) => {
                reload::watch_files(variables, discovery, &mut plugin, contents).await
            }
            None => std::future::pending().await,
        }
    };
    let status = tokio::select! {
        status = envoy.wait_for_exit() => return status,
        never = startup_check => match never {},
        Err(error) = reload_loop => Err(error),
        () = signals.wait_for_signal() => Ok(stop::drain_and_flush(variables, &plugin).await),
    };
    envoy.terminate_process().await?;
    status
}

/// If `socket` is `None`, a directory journal uses the socket path of `wholetrace store`.
fn build_journal_cluster(
    variables: &Variables,
    plugin: &PluginConfig,
    socket: Option<&Path>,
    build_credentials: fn(&Bucket) -> Result<Value>,
) -> Result<Option<Value>> {
    let cluster = plugin.journal.as_ref().map(|journal| match journal {
        JournalLocation::Directory(directory) => Ok(journal::build_directory_cluster(
            socket.unwrap_or(&store::get_socket_path(directory)),
        )),
        JournalLocation::Remote(url) => {
            journal::build_remote_cluster(variables, url, build_credentials)
        }
    });
    cluster.transpose()
}

fn log_startup(variables: &Variables, plugin: &PluginConfig, envoy: &EnvoyProcess) {
    if let Some(public) = variables.public_address {
        log!("proxying {public} to {}", variables.runtime_url);
    }
    log!(
        "receiving OTLP on {} (HTTP) and :{} (gRPC)",
        variables.otlp_address,
        variables.grpc_address.port()
    );
    match (&plugin.journal, &plugin.settings.journal) {
        (Some(JournalLocation::Directory(directory)), _) => {
            log!("storing the journal in {}", directory.display())
        }
        (_, Some(journal)) => log!("storing the journal at {}", journal.url),
        _ if variables.role == Role::Edge => {}
        _ => log!("the journal is disabled, so a crash loses the held spans"),
    }
    if let Some(pid) = envoy.pid() {
        log!("Envoy is process {}", pid.as_raw_nonzero());
    }
}
