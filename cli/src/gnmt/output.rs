//! Where `baton translate` puts its lines.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering;

use anyhow::{Context, Result};

use super::config::GnmtConfig;
use crate::config::{Family, Use};
use crate::fault::{OrBadInput, bad_input};
use crate::files::{Draft, cannot_write};
use crate::inference::trained::Trained;
use crate::{PRINTS_JSON, run_folder};

pub enum Output {
    Standard,
    File(BufWriter<File>, Draft, PathBuf),
    /// For the command's JSON.
    Kept(Vec<String>),
}

impl Output {
    /// An earlier translation may be replaced, but no file that the model or its config uses.
    pub fn open(out: Option<&Path>, input: Option<&Path>, trained: &Trained, gnmt: &GnmtConfig) -> Result<Self> {
        let Some(out) = out else {
            let as_json = PRINTS_JSON.load(Ordering::Relaxed);
            return Ok(if as_json { Self::Kept(Vec::new()) } else { Self::Standard });
        };
        run_folder::refuse_among_checkpoints(out)?;
        let named = gnmt.paths(Use::NewRun).into_iter().chain(gnmt.inference.data.files().to_vec());
        let weights = trained.weights.as_ref().map(|file| file.path());
        let run = weights.and_then(run_folder::of_weights);
        let of_run = run.iter().flat_map(|run| [run_folder::CONFIG, run_folder::METRICS].map(|name| run.join(name)));
        let others = [input, weights, Some(&trained.config.file)].into_iter().flatten().map(PathBuf::from);
        let mut used = named.map(|(_, path)| path).chain(others).chain(of_run);
        if let Ok(real) = out.canonicalize()
            && (!real.is_file() || used.any(|path| path.canonicalize().is_ok_and(|path| path == real)))
        {
            let why = if real.is_file() { "the input, or a file of the model or its data" } else { "no regular file" };
            return Err(bad_input!("{} is {why}. Give a new file with --out", out.display()));
        }
        let draft = Draft::of(out).or_bad_input()?;
        let file = File::create(draft.path()).with_context(|| cannot_write(out))?;
        Ok(Self::File(BufWriter::new(file), draft, out.to_owned()))
    }

    pub fn write(&mut self, lines: Vec<String>) -> Result<()> {
        let text = || lines.iter().flat_map(|line| [line, "\n"]).collect::<String>();
        match self {
            Self::Standard => io::stdout().write_all(text().as_bytes()).context("cannot write to standard output"),
            Self::File(file, _, out) => file.write_all(text().as_bytes()).with_context(|| cannot_write(out)),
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
