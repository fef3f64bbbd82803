//! `baton search` ranks an index's files for sentences, or for a picture or a clip.

pub mod answer;
mod files;
mod folder;
pub mod index;
mod index_folder;
mod rows;
mod searcher;
mod segments;
mod sizes;

use std::fs::File;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use baton_data::media::is_media;
use baton_data::text::Lines;
use baton_trainer::error::OrBadInput;
use baton_trainer::text::{counted, printable};
use baton_trainer::{Outcome, Session, bad_input};
use clap::{ArgGroup, Args, FromArgMatches};
use searcher::{Match, Query, Searcher};
use serde_json::json;
use tracing::{info, warn};

use crate::model::{Action, OwnCommand};

pub const COMMAND: OwnCommand = OwnCommand {
    name: "search",
    place: 44,
    examples: "search mine.index a dog catches a ball --top 3\nsearch mine.index --like dog.jpg\nsearch mine.index --queries sentences.txt --json",
    arguments: Arguments::augment_args,
    action: Action::Plain(|given, session| run(&Arguments::from_arg_matches(given)?, session)),
};

/// Print an index's best matches for a sentence, for many, or for a picture or a clip
#[derive(Args)]
#[command(group = ArgGroup::new("query").required(true).args(["text", "queries", "like"]))]
#[command(
    override_usage = "baton search [OPTIONS] <INDEX> <TEXT... | --queries FILE | --like MEDIA>"
)]
struct Arguments {
    /// What `baton index` wrote
    index: PathBuf,
    /// What the clip shows. The words make one sentence
    text: Vec<String>,
    /// A file with a sentence on each line, or - for standard input
    #[arg(long, value_name = "FILE")]
    queries: Option<PathBuf>,
    /// A picture or a clip, to find others like it
    #[arg(long, value_name = "MEDIA")]
    like: Option<PathBuf>,
    /// How many matches to print
    #[arg(long, value_name = "K", default_value = "5")]
    top: NonZeroUsize,
}

fn run(arguments: &Arguments, session: &Session) -> Result<Outcome> {
    let Arguments { index, text, queries, like, top } = arguments;
    let lines = queries.as_deref().map(open).transpose()?;
    let mut searcher = Searcher::open(index)?;
    let (checkpoint, items) =
        (searcher.index.model.checkpoint.clone(), searcher.videos.files.len());
    let searching =
        format!("Searching {} with the index's copy of {checkpoint}", counted(items, "file"));
    let mut json = json!({"checkpoint": checkpoint, "items": items});
    let Some((name, mut lines)) = lines else {
        let query = like.clone().map_or_else(|| understand(text), Query::Like);
        match &query {
            Query::Text(sentence) => {
                info!("{searching}, for the sentence \"{}\"", printable(sentence))
            }
            Query::Like(file) => {
                info!("{searching}, for what looks like {}", printable(file.display()))
            }
        }
        let best = searcher.search(&query, top.get())?;
        (json["query"], json["results"]) = (json!(query), json!(best));
        warn_of_gone(&best);
        return Ok(Outcome { text: listing(&best), json });
    };
    info!("{searching}, for each line of {}", printable(name.display()));
    let (mut answers, mut count) = (Vec::new(), 0);
    while let Some(line) = lines.next_line()? {
        let sentence = line.trim();
        if sentence.is_empty() {
            continue;
        }
        let query = Query::Text(sentence.to_owned());
        let best = searcher.search(&query, top.get())?;
        warn_of_gone(&best);
        match session.prints_json {
            true => answers.push(json!({"query": query, "results": best})),
            false => session.write(&format!("{}\n{}\n\n", printable(sentence), listing(&best)))?,
        }
        count += 1;
    }
    if count == 0 {
        return Err(bad_input!("{} has no sentence. Put one on each line", name.display()));
    }
    json["queries"] = answers.into();
    Ok(Outcome { text: String::new(), json })
}

/// Opens the file of `--queries`, which may be a pipe, and returns its name too.
fn open(path: &Path) -> Result<(&Path, Lines)> {
    if path == Path::new("-") {
        let name = Path::new("standard input");
        return Ok((name, Lines::of_reader(name, std::io::stdin())));
    }
    let file = File::open(path).with_context(|| path.display().to_string()).or_bad_input()?;
    Ok((path, Lines::of_reader(path, file)))
}

/// Takes the words as one sentence, unless they are the path of a picture or a clip.
fn understand(words: &[String]) -> Query {
    let sentence = words.join(" ");
    match is_media(sentence.as_ref()) {
        true if Path::new(&sentence).is_file() => return Query::Like(sentence.into()),
        true => warn!("there is no file {}, so that is taken as a sentence", printable(&sentence)),
        false => {}
    }
    if words.iter().filter(|word| word.trim().contains(' ')).count() > 1 {
        warn!(
            "these quoted parts are joined into one sentence. To search for each, give --queries a file with one on each line"
        );
    }
    Query::Text(sentence)
}

fn warn_of_gone(best: &[Match]) {
    if let gone @ 1.. = best.iter().filter(|it| !it.path.exists()).count() {
        warn!(
            "{} of these cannot be found any more. Run `baton index` again",
            counted(gone, "file")
        );
    }
}

fn listing(best: &[Match]) -> String {
    let line = |Match { path, score, start, end }: &Match| {
        let times =
            start.zip(*end).map(|(start, end)| format!("  {} to {}", clock(start), clock(end)));
        format!("{score:6.3}  {}{}", printable(path.display()), times.unwrap_or_default())
    };
    Vec::from_iter(best.iter().map(line)).join("\n")
}

/// Formats seconds as `h:mm:ss.s`, which a table's `start` and `end` take too.
fn clock(seconds: f64) -> String {
    let tenths = (10.0 * seconds).round() as u64;
    format!("{}:{:02}:{:02}.{}", tenths / 36_000, tenths / 600 % 60, tenths / 10 % 60, tenths % 10)
}
