//! Finds and reads the files in which the clouds' tools keep credentials. No error quotes one.

use std::fs;
use std::io::Read;
use std::path::{Path, PathBuf};

use encoding_rs_io::DecodeReaderBytesBuilder;

const MAX_FILE_BYTES: u64 = 1 << 20;

pub(super) type Environment = fn(&str) -> Option<String>;

/// Returns the file that the variable `name` gives, else the usual one if it exists.
pub(super) fn find(variable: Environment, name: &str, usual: &str) -> Option<PathBuf> {
    variable(name).map(PathBuf::from).or_else(|| in_home(variable, usual))
}

pub(super) fn in_home(variable: Environment, file: &str) -> Option<PathBuf> {
    Some(Path::new(&variable("HOME")?).join(file)).filter(|file| file.exists())
}

pub(super) fn read(file: &Path) -> Result<String, String> {
    if file.to_string_lossy().contains(['"', '\n']) {
        return Err(
            "the credentials stand in place of their file's path. Save them in a file".into()
        );
    }
    let mut text = String::new();
    let decoded = |file| DecodeReaderBytesBuilder::new().strip_bom(true).build(file);
    fs::File::open(file)
        .and_then(|file| decoded(file).take(MAX_FILE_BYTES).read_to_string(&mut text))
        .map_err(|error| format!("cannot read the credentials in {}: {error}", file.display()))?;
    Ok(text)
}
