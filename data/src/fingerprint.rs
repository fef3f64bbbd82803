//! Computes a short hash of what a dataset holds, by which two copies of it can be compared.

use std::fmt::{self, Display};
use std::io::{self, Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};

use crate::{Error, Result, storage};

/// A set of files may be too large to read, so only this many of them are sampled.
const SAMPLED_FILES: usize = 16;
const SAMPLED_BYTES: u64 = 64 << 10;

/// A fingerprint depends on what was added, on its order and on where each part ends. Checkpoints
/// store it, so what goes into one must stay the same from release to release.
#[derive(Clone, Default)]
pub struct Fingerprint(blake3::Hasher);

impl Fingerprint {
    /// Starts a fingerprint with one part.
    pub fn of(part: impl AsRef<[u8]>) -> Self {
        Self::default().with(part)
    }

    /// Returns the fingerprint with one more part.
    pub fn with(mut self, part: impl AsRef<[u8]>) -> Self {
        self.add(part);
        self
    }

    /// Adds a part in place.
    pub fn add(&mut self, part: impl AsRef<[u8]>) {
        let part = part.as_ref();
        self.0.update(&(part.len() as u64).to_le_bytes()).update(part);
    }

    /// Hashes the paths of all these files, relative to `folder`, and the length and the end of a few.
    pub fn of_files(folder: &Path, files: &[PathBuf]) -> Result<Self> {
        let mut fingerprint = Self::default();
        for file in files {
            fingerprint
                .add(file.strip_prefix(folder).unwrap_or(file).as_os_str().as_encoded_bytes());
        }
        for file in files.iter().step_by(files.len().div_ceil(SAMPLED_FILES).max(1)) {
            fingerprint.add_end_of(file).map_err(|error| Error::in_file(file, error))?;
        }
        Ok(fingerprint)
    }

    fn add_end_of(&mut self, path: &Path) -> io::Result<()> {
        let (mut file, mut end) = (storage::open(path)?, Vec::new());
        let length = file.seek(SeekFrom::End(0))?;
        file.seek(SeekFrom::Start(length.saturating_sub(SAMPLED_BYTES)))?;
        file.take(SAMPLED_BYTES).read_to_end(&mut end)?;
        self.add(length.to_le_bytes());
        self.add(end);
        Ok(())
    }
}

impl Display for Fingerprint {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(&self.0.finalize().to_hex()[..16])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn order_and_bounds_count() {
        let of = |[first, second]: [&str; 2]| Fingerprint::of(first).with(second).to_string();
        assert_eq!(of(["a", "bc"]), of(["a", "bc"]));
        assert!(of(["a", "bc"]) != of(["ab", "c"]) && of(["a", "bc"]) != of(["bc", "a"]));
    }

    #[test]
    fn files_count_by_name_and_contents_and_not_by_their_folder() {
        let of = |name: &str, contents: &str| {
            let folder = tempfile::tempdir().unwrap();
            std::fs::write(folder.path().join(name), contents).unwrap();
            Fingerprint::of_files(folder.path(), &[folder.path().join(name)]).unwrap().to_string()
        };
        assert_eq!(of("a", "1"), of("a", "1"));
        assert!(of("a", "1") != of("b", "1") && of("a", "1") != of("a", "2"));
    }
}
