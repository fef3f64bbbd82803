//! Stands in for the buckets' client in a build without it. A bucket's path is refused, so no [`Place`]
//! ever exists.

use std::io::{self, ErrorKind};
use std::ops::Range;
use std::path::Path;

use bytes::Bytes;

use super::{Kind, Provider, Settings, scheme};

const NO_FEATURE: &str =
    "this build has no `buckets` feature. Build with `--features buckets`, or use a local path";

pub(super) enum Place {}

pub(super) struct Version {
    pub size: u64,
}

/// Does nothing, since this build reaches no bucket.
pub fn configure(_: Provider, _: Settings) {}

/// Returns false, since this build reaches no server.
pub fn has_given_up() -> bool {
    false
}

impl Place {
    pub fn of(path: &Path) -> io::Result<Option<Self>> {
        match scheme::checked_provider(path)? {
            Some(_) => Err(io::Error::new(ErrorKind::InvalidInput, NO_FEATURE)),
            None => Ok(None),
        }
    }

    pub fn kind(&self) -> io::Result<Option<Kind>> {
        match *self {}
    }

    pub fn list(&self, _: bool) -> io::Result<Vec<(String, String)>> {
        match *self {}
    }

    pub fn read_first(&self, _: Range<u64>) -> io::Result<Option<(Bytes, Version)>> {
        match *self {}
    }

    pub fn read_range(
        &self,
        _: &Version,
        _: Range<u64>,
        _: impl FnMut(Bytes) -> io::Result<()>,
    ) -> io::Result<()> {
        match *self {}
    }

    pub fn write_with(
        self,
        _: impl FnOnce(&mut dyn io::Write) -> io::Result<()>,
    ) -> io::Result<()> {
        match self {}
    }

    pub fn remove(&self) -> io::Result<()> {
        match *self {}
    }
}
