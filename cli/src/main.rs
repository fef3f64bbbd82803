//! The `baton` command: config dialects, the one training loop, and the commands around it.

mod args;
mod bert;
mod commands;
mod config;
mod console;
mod diffusion;
mod draft;
mod fault;
mod files;
mod fingerprints;
mod forward;
mod frozen;
mod gnmt;
mod help;
mod inference;
mod init;
mod outputs;
mod ranks;
mod report;
mod run_folder;
mod setup;
mod signals;
mod timetable;
mod train;

use std::process::ExitCode;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::Result;
use args::{Arguments, Command};
use clap::FromArgMatches;
use commands::{bench, budget, check, demo, doctor, export, plan, tune};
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
        let text = match PRINTS_JSON.load(Ordering::Relaxed) {
            true => self.json.to_string(),
            false => console::printable_lines(&self.text),
        };
        if !text.is_empty() {
            console::print(&(text + "\n"))?;
        }
        Ok(())
    }
}

fn main() -> ExitCode {
    let parsed = Arguments::from_arg_matches(&help::command().get_matches());
    let Arguments { command, json } = parsed.unwrap_or_else(|error| error.exit());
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
        // As in `baton translate | head`, whose reader has all that it wants.
        Err(error) if error.is::<fault::OutputClosed>() => {
            ExitCode::from(128 + signal_hook::consts::SIGPIPE as u8)
        }
        Err(error) => {
            tracing::error!("{error:#}");
            ExitCode::from(fault::exit_status(&error))
        }
    }
}

fn run(command: Command) -> Result<Outcome> {
    command.launch().map_or(Ok(()), ranks::prepare)?;
    if !matches!(command, Command::Demo { .. } | Command::Train { .. }) {
        signals::end_without_drafts()?;
    }
    match command {
        Command::Demo { run } => demo::run(run),
        Command::Train { config, resume, run, .. } => {
            train::run(config::Config::load(&config, &run.machine.changes.all())?, &run, resume)
        }
        Command::Init { init } => init::run(&init),
        Command::Report { runs, out, overrides } => report::run(&runs, out, &overrides),
        Command::Eval { inference } => eval::run(&inference),
        Command::Embed { inference, videos, out } => {
            embed::run(&inference, videos.as_deref(), &out)
        }
        Command::Translate { translate } => gnmt::translate::run(&translate),
        Command::Sample { sample } => diffusion::sample::run(&sample),
        Command::Index { index } => index::run(&index),
        Command::Search { index, text, top } => search::run(&index, &text.join(" "), top.get()),
        Command::Export { run, best, out } => export::run(&run, best, &out),
        Command::Plan { plan, html } => plan::run(&plan, html.as_deref()),
        Command::Tune { plan, out, measure, same_bits } => {
            tune::run(&plan, &out, measure, same_bits)
        }
        Command::Bench { plan, inference, updates, .. } => {
            bench::run(&plan, inference, updates.get().into())
        }
        Command::Check { config, changes, workers } => {
            check::run(&config::Config::load(&config, &changes.all())?, workers)
        }
        Command::Budget { budget } => budget::run(budget),
        Command::Doctor => doctor::run(),
        Command::Schema => {
            let json = config::schema();
            Ok(Outcome { text: format!("{json:#}"), json })
        }
        Command::Completions { shell } => help::completions(shell),
    }
}
