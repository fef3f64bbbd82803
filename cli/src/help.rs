//! Puts the command line together: the shared commands, the models' own, examples and completions.

use anyhow::Result;
use baton_recipes::{Action, MODELS, OwnCommand};
use baton_trainer::Outcome;
use clap::{Args, Command, CommandFactory};
use clap_complete::Shell;
use serde_json::json;

use crate::args::{Arguments, Changes, InferenceArguments, MachineArguments, RunArguments};

const FIRST_STEPS: [&str; 4] =
    ["demo", "init my-clips --out mine.json", "train mine.json --resume", "report exps/mine"];

/// Each example is shown in the help of the command that it starts with.
const EXAMPLES: &str = "\
train mine.json --resume
train mine.json --set optimizer.args.lr=1e-5 --max-updates 100 --out slower
train mine.json --processes 2 --replicas 2 --out two-copies
report exps/mine
report exps/mine slower --out both.html
eval exps/mine
eval mine.json --checkpoint weights.safetensors --json
embed exps/mine --out rows.safetensors
embed coder --videos my-clips/captions.csv --out latents
export exps/mine --best --out weights.safetensors
export exps/mine --best --folder my-model
plan mine.json --devices 8 --device-memory 2GiB --html plan.html
plan mine.json --gpu a100-80gb --devices 4
plan mine.json --save-costs costs.json
tune mine.json --devices 2 --out tuned.json
tune mine.json --gpu l4 --devices 8 --out tuned.json
tune mine.json --costs costs.json --devices 4 --gpu-memory 24GiB,24GiB,16GiB,16GiB --out tuned.json
bench mine.json --updates 3
bench mine.json --loader
check mine.json
budget exps/mine --seeds 3 --price 2
budget mine.json --gpu h100 --devices 8 --price 3
budget --samples 1e8 --throughput 580
doctor
schema > baton.schema.json
completions bash > ~/.local/share/bash-completion/completions/baton
completions fish > ~/.config/fish/completions/baton.fish";

pub fn command() -> Command {
    let listed = |heading: &str, lines: &mut dyn Iterator<Item = &str>| {
        lines.fold(heading.to_owned(), |text, line| format!("{text}\n  baton {line}"))
    };
    let derived = Arguments::command();
    let shared = (10..).step_by(10).zip(derived.get_subcommands().cloned());
    let mut all =
        Vec::from_iter(shared.chain(own_commands().map(|own| (own.place, with_arguments(own)))));
    all.sort_by_key(|(place, _)| *place);
    let with_examples = |(place, inner): (usize, Command)| {
        let examples = listed("Examples:", &mut examples_of(inner.get_name()));
        inner.after_help(examples).display_order(place)
    };
    let global = derived.get_arguments().map(|argument| argument.clone().display_order(all.len()));
    Command::new("baton")
        .version(env!("CARGO_PKG_VERSION"))
        .about(derived.get_about().cloned().unwrap_or_default())
        .args(global)
        .subcommand_required(true)
        .arg_required_else_help(true)
        .subcommands(all.into_iter().map(with_examples))
        .after_help(listed("First steps:", &mut FIRST_STEPS.into_iter()))
}

pub fn own_commands() -> impl Iterator<Item = &'static OwnCommand> {
    MODELS.iter().flat_map(|model| model.commands)
}

fn with_arguments(OwnCommand { name, arguments, action, .. }: &OwnCommand) -> Command {
    let command = Command::new(name);
    match action {
        Action::Plain(_) => arguments(command),
        Action::WithChanges(_) => Changes::augment_args(arguments(command)),
        Action::OnDevices(_) => MachineArguments::augment_args(arguments(command)),
        Action::Train(_) => RunArguments::augment_args(arguments(command)),
        Action::Inference(_) => arguments(InferenceArguments::augment_args(command)),
    }
}

pub fn completions(shell: Shell) -> Result<Outcome> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut command(), "baton", &mut script);
    let text = String::from_utf8(script)?;
    Ok(Outcome { json: json!({"script": text}), text })
}

fn all_examples() -> impl Iterator<Item = &'static str> {
    EXAMPLES.lines().chain(own_commands().flat_map(|own| own.examples.lines()))
}

fn examples_of(name: &str) -> impl Iterator<Item = &'static str> {
    all_examples().filter(move |line| line.split(' ').next() == Some(name))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_command_has_an_example_and_every_example_parses() {
        for inner in command().get_subcommands().filter(|inner| !inner.is_hide_set()) {
            assert!(examples_of(inner.get_name()).next().is_some(), "{}", inner.get_name());
        }
        for line in all_examples().chain(FIRST_STEPS) {
            let parts = line.split(" > ").next().unwrap().split('\'').enumerate();
            let words = parts.flat_map(|(place, part)| match place % 2 {
                0 => part.split_whitespace().collect(),
                _ => vec![part],
            });
            if let Err(error) = command().try_get_matches_from(["baton"].into_iter().chain(words)) {
                panic!("{line}: {error}");
            }
        }
    }
}
