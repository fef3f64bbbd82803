//! Where `baton translate` puts its lines.

use std::fs::File;
use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering;

use anyhow::{Context, Result};

use crate::draft::Draft;
use crate::fault::OrBadInput;
use crate::files::cannot_write;
use crate::{PRINTS_JSON, console, outputs};

pub enum Output {
    Standard,
    File(BufWriter<File>, Draft, PathBuf),
    /// For the command's JSON.
    Kept(Vec<String>),
}

impl Output {
    pub fn open(out: Option<&Path>) -> Result<Self> {
        let Some(out) = out else {
            let as_json = PRINTS_JSON.load(Ordering::Relaxed);
            return Ok(if as_json { Self::Kept(Vec::new()) } else { Self::Standard });
        };
        outputs::guard_new(out, "--out")?;
        let draft = Draft::of(out).or_bad_input()?;
        let file = File::create(draft.path()).with_context(|| cannot_write(out))?;
        Ok(Self::File(BufWriter::new(file), draft, out.to_owned()))
    }

    pub fn write(&mut self, lines: Vec<String>) -> Result<()> {
        let text = || lines.iter().flat_map(|line| [line, "\n"]).collect::<String>();
        match self {
            Self::Standard => console::print(&text()),
            Self::File(file, _, out) => {
                file.write_all(text().as_bytes()).with_context(|| cannot_write(out))
            }
            Self::Kept(kept) => {
                kept.extend(lines);
                Ok(())
            }
        }
    }

    /// Gives the lines that were kept.
    pub fn finish(self) -> Result<Option<Vec<String>>> {
        match self {
            Self::Standard => Ok(None),
            Self::File(mut file, draft, out) => {
                file.flush().with_context(|| cannot_write(&out))?;
                draft.finish().map(|()| None)
            }
            Self::Kept(lines) => Ok(Some(lines)),
        }
    }
}
