//! Locates and validates the Wasm module.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use super::environment;

pub const MODULE_NAME: &str = "wholetrace.wasm";
/// The name that Istio and Envoy Gateway require in an image.
const NAME_IN_IMAGE: &str = "plugin.wasm";

/// Returns `WHOLETRACE_WASM`, or else the module in the directory of this executable.
pub fn find_module() -> Result<PathBuf> {
    if let Some(path) = environment::read_path("WHOLETRACE_WASM")? {
        return Ok(path);
    }
    let program = std::env::current_exe()
        .context("cannot determine the path of this executable, so set WHOLETRACE_WASM")?;
    let in_image = program.with_file_name(NAME_IN_IMAGE);
    Ok(if in_image.exists() {
        in_image
    } else {
        program.with_file_name(MODULE_NAME)
    })
}

pub fn validate_module(path: &Path) -> Result<()> {
    let mut magic = [0; 4];
    let is_module = File::open(path)
        .and_then(|mut file| file.read_exact(&mut magic))
        .is_ok()
        && magic == *b"\0asm";
    ensure!(
        is_module,
        "no module at {}: run ./build.sh, or set WHOLETRACE_WASM",
        path.display()
    );
    Ok(())
}
