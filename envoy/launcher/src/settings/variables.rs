//! The environment variables of `wholetrace run`, with their defaults.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::num::NonZeroU16;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, ensure};
use serde_json::Value;
use wholetrace::http::Secret;
use wholetrace::otlp::Encoding;

use super::address::{Address, Url};
use super::bucket::Bucket;
use super::environment::{self, parse_variable, read_list, read_port};
use super::files::WatchedFile;
use super::role::Role;
use super::{module, names};

/// The variables that the configuration can name.
pub const KEY_VARIABLES: [&str; 3] = ["GLASSRAY_API_KEY", "RUNTIME_API_KEY", "WHOLETRACE_TOKEN"];

pub struct Variables {
    pub role: Role,
    pub glassray_url: Url,
    pub glassray_ca_file: PathBuf,
    pub glassray_encoding: Encoding,
    pub runtime_url: Url,
    pub runtime_host: String,
    /// `None` for an assembler.
    pub public_address: Option<SocketAddr>,
    pub otlp_address: SocketAddr,
    pub grpc_address: SocketAddr,
    pub admin_address: SocketAddr,
    pub cors_origins: Vec<Url>,
    pub assemblers: Vec<Address>,
    pub drain_duration: Duration,
    pub worker_count: NonZeroU16,
    pub propagate: Option<Value>,
    pub assemble: Option<Value>,
    pub config: Option<Value>,
    /// Those of [`KEY_VARIABLES`] that are set.
    pub keys: BTreeMap<&'static str, Secret>,
    pub file_paths: BTreeMap<WatchedFile, PathBuf>,
    /// `None` if the journal directory is disabled. An error if it is unset and the user has no
    /// home directory.
    pub state_directory: Option<Result<PathBuf, &'static str>>,
    pub bucket: Option<Bucket>,
    pub bucket_ca_file: PathBuf,
    pub module_path: PathBuf,
    pub envoy_program: String,
}

impl Variables {
    pub fn from_environment(role: Role) -> Result<Self> {
        names::check_environment()?;
        let public = SocketAddr::new(
            read_ip_address("WHOLETRACE_ADDRESS")?,
            read_port("WHOLETRACE_PORT", "8080")?,
        );
        let otlp = read_otlp_address()?;
        let mut keys = BTreeMap::new();
        for name in KEY_VARIABLES {
            keys.extend(environment::read_secret(name)?.map(|key| (name, key)));
        }
        let variables = Self {
            role,
            glassray_url: parse_variable(
                "GLASSRAY_URL",
                "https://app.glassray.ai",
                "a URL such as https://app.glassray.ai",
                Url::parse,
            )?,
            glassray_ca_file: environment::read_ca_path("GLASSRAY_CA_FILE")?,
            glassray_encoding: parse_variable(
                "GLASSRAY_ENCODING",
                "protobuf",
                "protobuf or json",
                |text| serde_json::from_value(text.into()).ok(),
            )?,
            runtime_url: parse_variable(
                "RUNTIME_URL",
                "http://127.0.0.1:4000",
                "a plain HTTP origin such as http://127.0.0.1:4000",
                |text| Url::parse(text).filter(|url| !url.is_tls && !url.has_path),
            )?,
            runtime_host: parse_variable(
                "RUNTIME_HOST",
                "localhost:4000",
                "a Host that the Runtime allows, such as localhost:4000",
                |text| Address::parse(text, Some(80)).map(|_| text.to_owned()),
            )?,
            public_address: (role != Role::Assembler).then_some(public),
            otlp_address: otlp,
            grpc_address: SocketAddr::new(otlp.ip(), read_port("WHOLETRACE_GRPC_PORT", "4317")?),
            admin_address: (
                Ipv4Addr::LOCALHOST,
                read_port("WHOLETRACE_ADMIN_PORT", "9901")?,
            )
                .into(),
            cors_origins: read_list(
                "WHOLETRACE_CORS_ORIGINS",
                "comma-separated origins such as https://app.example.com",
                |text| Url::parse(text).filter(|url| !url.has_path),
            )?,
            assemblers: read_list(
                "WHOLETRACE_ASSEMBLERS",
                "host:port, or a comma-separated list of them",
                |text| Address::parse(text, None),
            )?,
            drain_duration: parse_variable(
                "WHOLETRACE_DRAIN_SECONDS",
                "5",
                "a non-negative integer",
                |text| text.parse().ok().map(Duration::from_secs),
            )?,
            worker_count: parse_variable(
                "WHOLETRACE_WORKERS",
                "2",
                "a positive integer",
                |text| text.parse().ok(),
            )?,
            propagate: environment::read_json_object("WHOLETRACE_PROPAGATE")?,
            assemble: environment::read_json_object("WHOLETRACE_ASSEMBLE")?,
            config: environment::read_json_object("WHOLETRACE_CONFIG")?,
            keys,
            file_paths: WatchedFile::read_paths(role)?,
            state_directory: read_state_directory(otlp.port())?,
            bucket: if role == Role::Edge {
                None
            } else {
                Bucket::from_environment()?
            },
            bucket_ca_file: environment::read_ca_path("WHOLETRACE_BUCKET_CA_FILE")?,
            module_path: module::find_module()?,
            envoy_program: environment::read_text("ENVOY")?.unwrap_or_else(|| "envoy".into()),
        };
        ensure!(
            role != Role::Edge || !variables.assemblers.is_empty(),
            "an edge needs WHOLETRACE_ASSEMBLERS"
        );
        ensure!(
            otlp.ip().is_loopback() || variables.has_key("WHOLETRACE_TOKEN"),
            "WHOLETRACE_OTLP_ADDRESS is not loopback, so set WHOLETRACE_TOKEN: anyone who reaches \
             that port can write to your Glassray project"
        );
        Ok(variables)
    }

    /// Whether the variable `name` or `name_FILE` is set.
    pub fn has_key(&self, name: &'static str) -> bool {
        self.keys.contains_key(name) || self.file_paths.contains_key(&WatchedFile::Key(name))
    }

    /// The address at which a local client reaches the OTLP listener.
    pub fn local_otlp_address(&self) -> SocketAddr {
        to_local_address(self.otlp_address)
    }
}

fn read_ip_address(name: &str) -> Result<IpAddr> {
    parse_variable(name, "127.0.0.1", "an IP address", |text| text.parse().ok())
}

pub fn read_otlp_address() -> Result<SocketAddr> {
    Ok(SocketAddr::new(
        read_ip_address("WHOLETRACE_OTLP_ADDRESS")?,
        read_port("WHOLETRACE_OTLP_PORT", "4318")?,
    ))
}

/// Replaces an unspecified IP address in `listener` with loopback.
pub fn to_local_address(listener: SocketAddr) -> SocketAddr {
    match listener.ip() {
        IpAddr::V4(Ipv4Addr::UNSPECIFIED) => (Ipv4Addr::LOCALHOST, listener.port()).into(),
        IpAddr::V6(Ipv6Addr::UNSPECIFIED) => (Ipv6Addr::LOCALHOST, listener.port()).into(),
        _ => listener,
    }
}

fn read_state_directory(otlp_port: u16) -> Result<Option<Result<PathBuf, &'static str>>> {
    if environment::read_text("WHOLETRACE_STATE_DIR")?
        .is_some_and(|text| text.eq_ignore_ascii_case("none"))
    {
        return Ok(None);
    }
    let xdg_state_home = std::env::var_os("XDG_STATE_HOME")
        .map(PathBuf::from)
        .filter(|path| path.is_absolute());
    let state_home = xdg_state_home.or_else(|| Some(std::env::home_dir()?.join(".local/state")));
    let default = state_home.map(|state_home| state_home.join(format!("wholetrace/{otlp_port}")));
    let directory = environment::read_path("WHOLETRACE_STATE_DIR")?.or(default);
    Ok(Some(directory.ok_or(
        "this user has no home directory, so set WHOLETRACE_STATE_DIR to the journal's directory, \
         or to none",
    )))
}
