//! The `baton` command: config dialects, the one training loop, and the commands around it.

mod args;
mod bert;
mod commands;
mod config;
mod console;
mod diffusion;
mod fault;
mod files;
mod forward;
mod frozen;
mod gnmt;
mod inference;
mod ranks;
mod run_folder;
mod setup;
mod signals;
mod train;

use std::io::Write;
use std::process::ExitCode;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::Result;
use args::{Arguments, Command};
use clap::Parser;
use commands::{bench, budget, check, demo, export, plan, tune};
use inference::{embed, eval, index, search};
use serde_json::Value;

/// What a command has to say when it ends, for programs and for people.
#[derive(Default)]
pub struct Outcome {
    json: Value,
    text: String,
}

/// Whether `--json` was given.
static PRINTS_JSON: AtomicBool = AtomicBool::new(false);

impl Outcome {
    fn print(self) -> Result<()> {
        if !ranks::is_leader() {
            return Ok(());
        }
        let text =
            if PRINTS_JSON.load(Ordering::Relaxed) { self.json.to_string() } else { self.text };
        if !text.is_empty() {
            writeln!(std::io::stdout(), "{text}")?;
        }
        Ok(())
    }
}

fn main() -> ExitCode {
    let Arguments { command, json } = Arguments::parse();
    console::start();
    baton_torch_ext::memory::keep_freed_pages();
    PRINTS_JSON.store(json, Ordering::Relaxed);
    let ended = run(command)
        .and_then(Outcome::print)
        .map(|()| signals::received().map_or(0, signals::Signal::exit_status));
    if !ranks::is_alone() {
        ranks::exit(ended);
    }
    match ended {
        Ok(status) => status.into(),
        Err(error) => {
            tracing::error!("{error:#}");
            ExitCode::from(fault::exit_status(&error))
        }
    }
}

fn run(command: Command) -> Result<Outcome> {
    command.launch().map_or(Ok(()), ranks::prepare)?;
    match command {
        Command::Demo { run } => demo::run(run),
        Command::Train { config, resume, run, .. } => {
            train::run(config::Config::load(&config, &run.machine.changes.all())?, &run, resume)
        }
        Command::Eval { inference } => eval::run(&inference),
        Command::Embed { inference, videos, out } => embed::run(&inference, videos.as_deref(), &out),
        Command::Translate { translate } => gnmt::translate::run(&translate),
        Command::Sample { sample } => diffusion::sample::run(&sample),
        Command::Index { index } => index::run(&index),
        Command::Search { index, text, top } => search::run(&index, &text.join(" "), top.get()),
        Command::Export { run, best, out } => export::run(&run, best, &out),
        Command::Plan { plan } => plan::run(&plan),
        Command::Tune { plan, out, measure } => tune::run(&plan, &out, measure),
        Command::Bench { plan, inference, updates, .. } => {
            bench::run(&plan, inference, updates.get().into())
        }
        Command::Check { config, changes, workers } => {
            check::run(&config::Config::load(&config, &changes.all())?, workers)
        }
        Command::Budget { budget } => budget::run(budget),
    }
}
