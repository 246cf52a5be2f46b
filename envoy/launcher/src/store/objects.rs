//! Objects as files in a directory. Each write is atomic and synced.

use std::fs::{self, File, TryLockError};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use tempfile::NamedTempFile;

/// No object's name starts with a dot.
const TEMP_FILE_PREFIX: &str = ".draft-";

/// Matches `[a-z0-9][a-z0-9._-]{0,63}`, so it cannot escape the directory.
#[derive(Clone, Copy)]
pub struct ObjectName<'a>(&'a str);

impl<'a> ObjectName<'a> {
    pub fn parse(text: &'a str) -> Option<Self> {
        let is_allowed = |(index, byte)| matches!((index, byte), (_, b'a'..=b'z' | b'0'..=b'9') | (1.., b'.' | b'_' | b'-'));
        ((1..=64).contains(&text.len()) && text.bytes().enumerate().all(is_allowed))
            .then_some(Self(text))
    }
}

pub struct ObjectDirectory {
    pub path: PathBuf,
    /// Holds the lock, which is released when the process exits.
    directory: File,
}

impl ObjectDirectory {
    pub fn open(path: PathBuf) -> Result<Self> {
        let directory = File::open(&path)?;
        match directory.try_lock() {
            Err(TryLockError::WouldBlock) => {
                bail!("another wholetrace process has locked it; each needs its own directory")
            }
            result => result?,
        }
        for entry in fs::read_dir(&path)? {
            let entry = entry?;
            if entry
                .file_name()
                .to_string_lossy()
                .starts_with(TEMP_FILE_PREFIX)
            {
                fs::remove_file(entry.path())?;
            }
        }
        Ok(Self { path, directory })
    }

    /// Creates a private temporary file, which is removed unless it is committed.
    pub fn create_temp_file(&self) -> io::Result<NamedTempFile> {
        NamedTempFile::with_prefix_in(TEMP_FILE_PREFIX, &self.path)
    }

    /// With `create_only`, fails with `AlreadyExists` if the object exists.
    pub fn commit_object(
        &self,
        temp_file: NamedTempFile,
        name: ObjectName,
        create_only: bool,
    ) -> io::Result<()> {
        temp_file.as_file().sync_data()?;
        let path = self.path.join(name.0);
        if create_only {
            temp_file.persist_noclobber(path)
        } else {
            temp_file.persist(path)
        }?;
        self.directory.sync_all()
    }

    pub fn open_object(&self, name: ObjectName) -> io::Result<File> {
        File::open(self.path.join(name.0))
    }

    pub fn delete_object(&self, name: ObjectName) -> io::Result<()> {
        remove_if_present(&self.path.join(name.0))?;
        self.directory.sync_all()
    }
}

pub fn remove_if_present(path: &Path) -> io::Result<()> {
    fs::remove_file(path).or_else(|error| {
        if error.kind() == ErrorKind::NotFound {
            Ok(())
        } else {
            Err(error)
        }
    })
}
