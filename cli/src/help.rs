//! The examples at the end of each `--help`, and shell completions.

use anyhow::Result;
use clap::{Command, CommandFactory};
use clap_complete::Shell;
use serde_json::json;

use crate::Outcome;
use crate::args::Arguments;

const FIRST_STEPS: [&str; 4] =
    ["demo", "init my-clips --out mine.json", "train mine.json --resume", "report exps/mine"];

/// Each is shown by the command that it starts with.
const EXAMPLES: &str = "\
demo
demo --devices 1 --out one-device
init my-clips --out mine.json
init my-clips/captions.csv --from exps/mine --out more.json
train mine.json --resume
train mine.json --set optimizer.args.lr=1e-5 --max-updates 100 --out slower
train mine.json --processes 2 --replicas 2 --out two-copies
report exps/mine
report exps/mine slower --out both.html
eval exps/mine
eval mine.json --checkpoint weights.safetensors --json
embed exps/mine --out rows.safetensors
embed coder --videos my-clips/captions.csv --out latents
translate reverse input.txt --beam-width 4 --out output.txt
sample writer --decoder coder --prompt 'a red square moves left' --out square.mp4
index my-clips --checkpoint exps/mine --out mine.index
search mine.index a dog catches a ball --top 3
export exps/mine --best --out weights.safetensors
plan mine.json --devices 8 --device-memory 2GiB --html plan.html
tune mine.json --devices 2 --out tuned.json
bench mine.json --updates 3
check mine.json
budget exps/mine --seeds 3 --price 2
budget --samples 1e8 --throughput 580
doctor
schema > baton.schema.json
completions bash > ~/.local/share/bash-completion/completions/baton
completions fish > ~/.config/fish/completions/baton.fish";

pub fn command() -> Command {
    let listed = |heading: &str, lines: &mut dyn Iterator<Item = &str>| {
        lines.fold(heading.to_owned(), |text, line| format!("{text}\n  baton {line}"))
    };
    let command =
        Arguments::command().after_help(listed("First steps:", &mut FIRST_STEPS.into_iter()));
    command.mut_subcommands(|inner| {
        let examples = listed("Examples:", &mut examples_of(inner.get_name()));
        inner.after_help(examples)
    })
}

pub fn completions(shell: Shell) -> Result<Outcome> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut command(), "baton", &mut script);
    let text = String::from_utf8(script)?;
    Ok(Outcome { json: json!({"script": text}), text })
}

fn examples_of(name: &str) -> impl Iterator<Item = &'static str> {
    EXAMPLES.lines().filter(move |line| line.split(' ').next() == Some(name))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_command_has_an_example_and_every_example_parses() {
        for inner in command().get_subcommands() {
            assert!(examples_of(inner.get_name()).next().is_some(), "{}", inner.get_name());
        }
        for line in EXAMPLES.lines().chain(FIRST_STEPS) {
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
