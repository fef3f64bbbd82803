//! Fills a folder under another name and then renames it, so that it appears whole or not at all,
//! even if the machine loses power.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::Path;

/// Writes one file, and makes its folder if need be. The caller syncs it.
pub fn fill_file(
    folder: &Path,
    name: &str,
    fill: &mut dyn FnMut(&mut dyn Write) -> io::Result<()>,
) -> io::Result<File> {
    fs::create_dir_all(folder)?;
    let mut file = File::create(folder.join(name))?;
    fill(&mut file).map(|()| file)
}

/// Gives a `partial` folder, whose files are all synced, its name.
pub fn publish(partial: &Path, folder: &Path) -> io::Result<()> {
    sync(partial)?;
    fs::rename(partial, folder)?;
    sync(&folder.join(".."))
}

pub fn sync(folder: &Path) -> io::Result<()> {
    match File::open(folder)?.sync_all() {
        // Some network file systems cannot sync a folder.
        Err(error) if error.kind() == io::ErrorKind::InvalidInput => Ok(()),
        synced => synced,
    }
}
