//! The journal's directory, served as an object store on a Unix socket.
//!
//! `DIR/journal` holds the objects and `DIR/run` the socket. Both are private, whatever the mode of
//! `DIR`, which may be the root of a volume that belongs to another user.

mod objects;
mod server;

use std::fs::{self, DirBuilder, File, Permissions};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::os::unix::net::{SocketAddr, UnixListener};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use objects::{ObjectDirectory, remove_if_present};
pub use server::ClientScope;

use crate::signals::StopSignals;

const SOCKET_NAME: &str = "store.sock";

/// Serves until the process exits.
pub struct JournalStore {
    /// A path to the socket that is short enough to connect to.
    pub socket: PathBuf,
    /// `socket` may be a `/proc` path that resolves through this file descriptor.
    _run_directory: File,
}

/// `wholetrace store DIR`.
pub async fn run_store(directory: &Path) -> Result<()> {
    let mut signals = StopSignals::register_handlers()?;
    let directory = std::path::absolute(directory)?;
    let socket = get_socket_path(&directory);
    ensure!(
        is_valid_socket_path(&socket),
        "{} exceeds the limit of 107 bytes for a socket path",
        socket.display()
    );
    let _store = JournalStore::open(&directory, ClientScope::Shared)?;
    log!(
        "serving the journal in {} at {}",
        directory.display(),
        socket.display()
    );
    signals.wait_for_signal().await;
    Ok(())
}

pub fn get_socket_path(directory: &Path) -> PathBuf {
    directory.join("run").join(SOCKET_NAME)
}

fn is_valid_socket_path(socket: &Path) -> bool {
    SocketAddr::from_pathname(socket).is_ok()
}

impl JournalStore {
    pub fn open(directory: &Path, clients: ClientScope) -> Result<Self> {
        Self::try_open(directory, clients)
            .with_context(|| format!("cannot store the journal in {}", directory.display()))
    }

    fn try_open(directory: &Path, clients: ClientScope) -> Result<Self> {
        let objects = ObjectDirectory::open(create_private_directory(directory, "journal")?)?;
        let run_directory = File::open(create_private_directory(directory, "run")?)?;
        let mut socket = get_socket_path(directory);
        // The lock on the objects is held, so an existing socket is stale.
        remove_if_present(&socket)?;
        if !is_valid_socket_path(&socket) {
            socket = format!(
                "/proc/{}/fd/{}/{SOCKET_NAME}",
                std::process::id(),
                run_directory.as_raw_fd()
            )
            .into();
        }
        server::spawn_server(UnixListener::bind(&socket)?, objects, clients)?;
        Ok(Self {
            socket,
            _run_directory: run_directory,
        })
    }
}

fn create_private_directory(parent: &Path, name: &str) -> io::Result<PathBuf> {
    let path = parent.join(name);
    let new_directory_count = path
        .ancestors()
        .take_while(|ancestor| !ancestor.exists())
        .count();
    DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(&path)?;
    fs::set_permissions(&path, Permissions::from_mode(0o700))?;
    // A synced object is durable only once its parent directories are synced too.
    path.ancestors()
        .skip(1)
        .take(new_directory_count)
        .try_for_each(|ancestor| File::open(ancestor)?.sync_all())?;
    Ok(path)
}
