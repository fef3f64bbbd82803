//! Tells whether each of many files exists, without a request for each.

use std::collections::{HashMap, HashSet};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use super::bucket::Place;
use crate::{Error, Result};

/// Lists each folder of a bucket once.
#[derive(Default)]
pub(crate) struct Lookup(HashMap<PathBuf, HashSet<String>>);

impl Lookup {
    /// Tells whether a file exists. It fails only if a bucket cannot be listed.
    pub fn is_file(&mut self, path: &Path) -> Result<bool> {
        if !super::is_remote(path) {
            return Ok(path.is_file());
        }
        let name = path.file_name().and_then(|name| name.to_str());
        let Some((folder, name)) = path.parent().zip(name) else { return Ok(false) };
        if !self.0.contains_key(folder) {
            let names = names_in(folder).map_err(|error| Error::in_file(folder, error))?;
            self.0.insert(folder.to_owned(), names.into_iter().collect());
        }
        Ok(self.0[folder].contains(name))
    }
}

fn names_in(folder: &Path) -> io::Result<Vec<String>> {
    match Place::of(folder) {
        Ok(Some(folder)) => folder.list(false),
        Err(error) if error.kind() != ErrorKind::InvalidFilename => Err(error),
        _ => Ok(Vec::new()),
    }
}
