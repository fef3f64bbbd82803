//! Tells whether each of many files exists, without a request for each.

use std::collections::HashMap;
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use super::Place;
use crate::{Error, Result};

/// Lists each folder of a bucket once.
#[derive(Default)]
pub(crate) struct Lookup(HashMap<PathBuf, HashMap<String, String>>);

impl Lookup {
    /// Tells whether a file exists. It fails only if a bucket cannot be listed.
    pub fn is_file(&mut self, path: &Path) -> Result<bool> {
        Ok(if super::is_remote(path) { self.version(path)?.is_some() } else { path.is_file() })
    }

    /// Returns a text that changes when the file does, or `None` if there is no such file.
    pub fn version(&mut self, path: &Path) -> Result<Option<String>> {
        if !super::is_remote(path) {
            let file = path.metadata().ok().filter(|file| file.is_file());
            return Ok(file.map(|it| format!("{} {}.{}", it.len(), it.mtime(), it.mtime_nsec())));
        }
        let name = path.file_name().and_then(|name| name.to_str());
        let Some((folder, name)) = path.parent().zip(name) else { return Ok(None) };
        if !self.0.contains_key(folder) {
            let names = names_in(folder).map_err(|error| Error::in_file(folder, error))?;
            self.0.insert(folder.to_owned(), names.into_iter().collect());
        }
        Ok(self.0[folder].get(name).cloned())
    }
}

fn names_in(folder: &Path) -> io::Result<Vec<(String, String)>> {
    match Place::of(folder) {
        Ok(Some(folder)) => folder.list(false),
        Err(error) if error.kind() != ErrorKind::InvalidFilename => Err(error),
        _ => Ok(Vec::new()),
    }
}
