//! Writes the lines of `baton translate` to where they were asked for.

use std::fs::File;
use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use baton_data::storage::drafts::Draft;
use baton_trainer::error::OrBadInput;
use baton_trainer::files::cannot_write;
use baton_trainer::{Session, outputs};

pub enum Output<'a> {
    Standard(&'a Session),
    File(BufWriter<File>, Draft, PathBuf),
    /// The lines are kept for the command's JSON.
    Kept(Vec<String>),
}

impl<'a> Output<'a> {
    pub fn open(session: &'a Session, out: Option<&Path>) -> Result<Self> {
        let Some(out) = out else {
            return Ok(if session.prints_json {
                Self::Kept(Vec::new())
            } else {
                Self::Standard(session)
            });
        };
        outputs::guard_new(out, "--out")?;
        let draft = Draft::of(out).with_context(|| cannot_write(out)).or_bad_input()?;
        let file = File::create(draft.path()).with_context(|| cannot_write(out))?;
        Ok(Self::File(BufWriter::new(file), draft, out.to_owned()))
    }

    pub fn write(&mut self, lines: Vec<String>) -> Result<()> {
        let text = || lines.iter().flat_map(|line| [line, "\n"]).collect::<String>();
        match self {
            Self::Standard(session) => session.write(&text()),
            Self::File(file, _, out) => {
                file.write_all(text().as_bytes()).with_context(|| cannot_write(out))
            }
            Self::Kept(kept) => {
                kept.extend(lines);
                Ok(())
            }
        }
    }

    /// Finishes the output, and returns the lines if they were kept.
    pub fn finish(self) -> Result<Option<Vec<String>>> {
        match self {
            Self::Standard(_) => Ok(None),
            Self::File(mut file, draft, out) => {
                let finished = file.flush().and_then(|()| draft.finish());
                finished.map(|()| None).with_context(|| cannot_write(&out))
            }
            Self::Kept(lines) => Ok(Some(lines)),
        }
    }
}
