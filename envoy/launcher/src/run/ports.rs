//! Ensures that Envoy has exclusive use of its ports.
//!
//! Envoy binds with `SO_REUSEPORT`, so the kernel would let a second instance share a port and
//! split the spans.

use std::io::{self, ErrorKind};
use std::net::{SocketAddr, TcpListener};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{self, UnixDatagram};
use std::time::{Duration, Instant};

use anyhow::{Result, bail};

use crate::settings::Variables;

/// How long to retry a bind, since an Envoy whose launcher was just killed releases its ports after
/// a delay.
const BIND_TIMEOUT: Duration = Duration::from_secs(2);

/// Excludes a second launcher during the time before this launcher's Envoy has bound the ports.
pub struct PortLocks {
    _sockets: Vec<UnixDatagram>,
}

pub async fn lock_ports(variables: &Variables) -> Result<PortLocks> {
    let mut ports = vec![
        (
            "WHOLETRACE_OTLP_PORT",
            "WHOLETRACE_OTLP_ADDRESS",
            variables.otlp_address,
        ),
        (
            "WHOLETRACE_GRPC_PORT",
            "WHOLETRACE_OTLP_ADDRESS",
            variables.grpc_address,
        ),
        (
            "WHOLETRACE_ADMIN_PORT",
            "WHOLETRACE_ADMIN_PORT",
            variables.admin_address,
        ),
    ];
    ports.extend(
        variables
            .public_address
            .map(|address| ("WHOLETRACE_PORT", "WHOLETRACE_ADDRESS", address)),
    );
    for (index, (name, _, address)) in ports.iter().enumerate() {
        if let Some((other, ..)) = ports[..index]
            .iter()
            .find(|(.., other)| is_conflicting(*address, *other))
        {
            bail!("{other} and {name} are both {}", address.port());
        }
    }

    let deadline = Instant::now() + BIND_TIMEOUT;
    let mut sockets = Vec::new();
    for (port_variable, address_variable, address) in ports {
        sockets.push(loop {
            match try_lock_port(address) {
                Ok(name) => break name,
                Err(error) => match error.kind() {
                    ErrorKind::AddrInUse if Instant::now() < deadline => {
                        tokio::time::sleep(BIND_TIMEOUT / 40).await
                    }
                    ErrorKind::AddrInUse => {
                        bail!(
                            "{address} is in use, perhaps by another wholetrace: stop that, or \
                             set {port_variable}"
                        )
                    }
                    ErrorKind::PermissionDenied => {
                        bail!("cannot listen on {address}: {error}; set {port_variable}")
                    }
                    _ => bail!("cannot listen on {address}: {error}; set {address_variable}"),
                },
            }
        });
    }
    Ok(PortLocks { _sockets: sockets })
}

fn is_conflicting(first: SocketAddr, second: SocketAddr) -> bool {
    first.port() == second.port()
        && (first.ip() == second.ip()
            || first.ip().is_unspecified()
            || second.ip().is_unspecified())
}

/// Binds an abstract socket as a lock: its name has the scope of a port, and is released when the
/// process exits.
fn try_lock_port(address: SocketAddr) -> io::Result<UnixDatagram> {
    let socket = UnixDatagram::bind_addr(&net::SocketAddr::from_abstract_name(format!(
        "wholetrace {address}"
    ))?)?;
    TcpListener::bind(address)?;
    Ok(socket)
}
