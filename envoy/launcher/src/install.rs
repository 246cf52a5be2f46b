//! `wholetrace install DIR`, for an init container.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::{Context, Result};
use tempfile::NamedTempFile;

use crate::settings::module::{self, MODULE_NAME};

pub fn install_files(directory: &Path) -> Result<()> {
    let program = std::env::current_exe()?;
    let module = module::find_module()?;
    module::validate_module(&module)?;
    for (source, name, mode) in [(program, "wholetrace", 0o755), (module, MODULE_NAME, 0o644)] {
        copy_atomically(&source, directory, name, mode)
            .with_context(|| format!("cannot write {}", directory.join(name).display()))?;
    }
    log!(
        "installed wholetrace and {MODULE_NAME} in {}",
        directory.display()
    );
    Ok(())
}

/// Replaces `directory/name` by an atomic rename, since the existing file may be a running
/// executable.
fn copy_atomically(source: &Path, directory: &Path, name: &str, mode: u32) -> Result<()> {
    fs::create_dir_all(directory)?;
    let mut temp_file = NamedTempFile::new_in(directory)?;
    std::io::copy(&mut File::open(source)?, &mut temp_file)?;
    temp_file
        .as_file()
        .set_permissions(Permissions::from_mode(mode))?;
    temp_file.persist(directory.join(name))?;
    Ok(())
}
