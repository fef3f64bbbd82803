//! `baton translate`.

use anyhow::{Result, bail};
use clap::Args;

use crate::Outcome;
use crate::args::InferenceArguments;

#[derive(Args)]
pub struct Arguments {
    #[command(flatten)]
    pub inference: InferenceArguments,
}

pub fn run(_: &Arguments) -> Result<Outcome> {
    bail!("this command is not built yet")
}
