//! `baton embed` for the auto-encoder.

use std::path::Path;

use anyhow::{Result, bail};

use crate::Outcome;
use crate::args::MachineArguments;
use crate::inference::trained::Trained;

/// Also reached by a config of another model, and without `--videos`.
pub fn run(_: &Trained, _: &MachineArguments, _videos: Option<&Path>, _out: &Path) -> Result<Outcome> {
    bail!("this command is not built yet")
}
