//! The `baton` command turns arguments into calls to the trainer and to the models' own commands.

mod args;
mod commands;
mod help;
mod schema;

use std::process::ExitCode;

use anyhow::Result;
use args::{
    CardArguments, Changes, Command, InferenceArguments, LaunchArguments, MachineArguments,
    PlanArguments, RunArguments,
};
use baton_recipes::{Action, EmbedRequest, MODELS};
use baton_trainer::{
    JobLoader, Outcome, PlanOptions, Session, TuneOptions, bench, bench_loader, plan, report_with,
    train, tune,
};
use clap::{ArgMatches, FromArgMatches};
use commands::{budget, check, doctor, embed, eval, export, export_folder};

fn main() -> ExitCode {
    let mut command = help::command();
    let matches = command.get_matches_mut();
    let mut session = Session::owning_the_process();
    session.prints_json = matches.get_flag("json");
    let result = run(&mut session, &command, &matches);
    session.finish(result)
}

fn run(session: &mut Session, all: &clap::Command, matches: &ArgMatches) -> Result<Outcome> {
    let (name, given) = matches.subcommand().expect("clap requires a command");
    let action = help::own_commands().find(|own| own.name == name).map(|own| &own.action);
    let loader = &loader(session, all.find_subcommand(name).expect("clap has found it"), given)?;
    if name != "train" && !matches!(action, Some(Action::Train(_))) {
        Session::end_without_drafts()?;
    }
    match action {
        Some(Action::Plain(run)) => run(given, &loader.session),
        Some(Action::WithChanges(run) | Action::OnDevices(run)) => run(given, loader),
        Some(Action::Train(run)) => {
            run(loader, RunArguments::from_arg_matches(given)?.options(false))
        }
        Some(Action::Inference(run)) => {
            run(given, loader, &InferenceArguments::from_arg_matches(given)?.source())
        }
        None => run_shared(Command::from_arg_matches(matches)?, loader),
    }
}

/// Applies those of the shared arguments that the command has.
fn loader(session: &mut Session, command: &clap::Command, given: &ArgMatches) -> Result<JobLoader> {
    let has = |id: &str| command.get_arguments().any(|argument| argument.get_id() == id);
    if has("processes") {
        session.find_ranks(LaunchArguments::from_arg_matches(given)?.processes.map(usize::from))?;
    }
    if has("accelerator") {
        session.machine = MachineArguments::from_arg_matches(given)?.machine();
    }
    if has("gpu") {
        let (CardArguments { gpu, gpu_memory, costs }, machine) =
            (CardArguments::from_arg_matches(given)?, &mut session.machine);
        (machine.gpu, machine.gpu_memory, machine.costs) = (gpu, gpu_memory, costs);
    }
    let mut loader = baton_recipes::loader(session);
    if has(Changes::ID) {
        loader.overrides = Changes::from_arg_matches(given)?.0;
    }
    Ok(loader)
}

fn run_shared(command: Command, loader: &JobLoader) -> Result<Outcome> {
    let planned = |PlanArguments { config, tokens, .. }| {
        let mut job = loader.load(&config)?;
        job.usual_tokens = tokens;
        anyhow::Ok(job)
    };
    match command {
        Command::Train { config, resume, run, .. } => {
            train(loader.load(&config)?, &run.options(resume))
        }
        Command::Report { runs, out, overrides } => report_with(&runs, out, &overrides, |found| {
            MODELS.iter().find_map(|model| (model.draw_findings)(found))
        }),
        Command::Eval { inference } => eval::run(loader, &inference.source()),
        Command::Embed { inference, videos, all_captions, out } => {
            let request = EmbedRequest { videos: videos.as_deref(), all_captions, out: &out };
            embed::run(loader, &inference.source(), &request)
        }
        Command::Export { run, best, folder: Some(folder), .. } => {
            export_folder::run(loader, &run, best, &folder)
        }
        Command::Export { run, best, out, .. } => export::run(&run, best, &out.unwrap_or_default()),
        Command::Plan { plan: arguments, html, save_costs, .. } => {
            let mut options = PlanOptions::default();
            (options.html, options.save_costs) = (html, save_costs);
            plan(&planned(arguments)?, &options)
        }
        Command::Tune { plan, out, measure, same_bits, largest_batch, .. } => {
            let mut options = TuneOptions::default();
            (options.measure, options.same_bits) = (measure, same_bits);
            options.largest_batch = largest_batch;
            tune(&planned(plan)?, &out, options)
        }
        Command::Bench { plan, loader: true, updates, .. } => {
            bench_loader(&planned(plan)?, updates)
        }
        Command::Bench { plan, inference, updates, .. } => {
            bench(&planned(plan)?, inference, updates)
        }
        Command::Check { config, workers, .. } => check::run(&loader.load(&config)?, workers),
        Command::Budget { budget } => budget::run(loader, budget),
        Command::Doctor => doctor::run(&loader.session),
        Command::Schema => {
            let json = schema::schema();
            Ok(Outcome { text: format!("{json:#}"), json })
        }
        Command::Completions { shell } => help::completions(shell),
    }
}
