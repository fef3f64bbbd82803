//! `baton answer` serves the Python package's `load` and `Index`, which so get the commands' own numbers
//! and load no FFmpeg into their process.
//!
//! Each line of standard input is a request in JSON. Each reply is a line with `ok`, or with `error` and
//! `is_bad_input`. The first reply comes unasked, once the model or the index is open.

use std::path::{Path, PathBuf};

use anyhow::Result;
use baton_data::Location;
use baton_runtime::{Pipeline, TensorFile};
use baton_stages::frozen_in_time::{self, Tower, weights};
use baton_trainer::error::{OrBadInput, exit_status};
use baton_trainer::trained::on_devices;
use baton_trainer::{JobLoader, Outcome, Session, bad_input};
use clap::{Args, FromArgMatches};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::files;
use super::searcher::{Query, Searcher};
use crate::frozen_in_time::architecture::Architecture;
use crate::frozen_in_time::embedding::{unit_length, values};
use crate::frozen_in_time::trained;
use crate::model::{Action, OwnCommand};

pub const COMMAND: OwnCommand = OwnCommand {
    name: "answer",
    place: 45,
    examples: "",
    arguments: |command| Arguments::augment_args(command).hide(true),
    action: Action::OnDevices(|given, loader| run(&Arguments::from_arg_matches(given)?, loader)),
};

/// Serve the Python package. This is no interface for other programs
#[derive(Args)]
struct Arguments {
    /// What `index` takes as --checkpoint, or an index
    path: PathBuf,
    /// The path is that of an index
    #[arg(long)]
    index: bool,
    /// The model's config
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
}

#[derive(Deserialize)]
struct Search {
    query: Query,
    top: usize,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Embed {
    Texts(Vec<String>),
    Files(Vec<PathBuf>),
}

fn run(Arguments { path, index, config }: &Arguments, loader: &JobLoader) -> Result<Outcome> {
    let session = &loader.session;
    let served = match index {
        true => Searcher::open(path).and_then(|mut searcher| {
            let items = json!(searcher.videos.files.len());
            serve(session, items, |Search { query, top }| Ok(json!(searcher.search(&query, top)?)))
        }),
        false => serve_model(loader, path, config.as_deref()),
    };
    served.or_else(|error| reply(session, Err(error))).map(|()| Outcome::default())
}

fn serve_model(loader: &JobLoader, checkpoint: &Path, config: Option<&Path>) -> Result<()> {
    let (job, file) = trained::for_files(loader, checkpoint, config)?;
    let architecture = Architecture::open(&job)?;
    let (tokenizer, width) =
        (architecture.tokenizer()?, architecture.sizes.projection_dim as usize);
    weights::find_checkpoint(&architecture.model()?, &file, architecture.settings.inflation)
        .or_bad_input()?;
    let (mut text, mut video) = (None, None);
    serve(&job.session, json!(width), |request| match request {
        Embed::Texts(sentences) => {
            let pipeline = loaded(&mut text, &architecture, &file, Tower::Text)?;
            let captions =
                sentences.iter().map(|it| tokenizer.encode(it)).collect::<Result<Vec<_>, _>>()?;
            let batches = captions.chunks(files::loader(architecture.settings).batch_size);
            let batches =
                batches.map(frozen_in_time::caption_batch).collect::<Result<Vec<_>, _>>()?;
            let mut rows = Vec::new();
            for call in batches.chunks(job.pipeline.inference_micro_batches_per_call) {
                for output in pipeline.forward(frozen_in_time::EMBED, call)? {
                    rows.extend(values(&output, "text")?.chunks(width).flat_map(unit_length));
                }
            }
            Ok(rows.into())
        }
        Embed::Files(paths) => {
            let pipeline = loaded(&mut video, &architecture, &file, Tower::Video)?;
            let locations = Vec::from_iter(paths.iter().map(Location::from));
            let mut rows = vec![0.0; paths.len() * width];
            let skipped = files::embed(&job, pipeline, &locations, |number, embedding| {
                rows[number * width..][..width].copy_from_slice(embedding);
                Ok(())
            })?;
            let refusal =
                skipped.first().map(|it| bad_input!("{}: {}", it.path.display(), it.reason));
            refusal.map_or(Ok(rows.into()), Err)
        }
    })
}

/// Puts a tower on the devices when a request first needs it.
fn loaded<'a>(
    place: &'a mut Option<Pipeline>,
    architecture: &Architecture,
    file: &TensorFile,
    tower: Tower,
) -> Result<&'a mut Pipeline> {
    if let Some(pipeline) = place {
        return Ok(pipeline);
    }
    let (model, weights) = architecture.tower(tower, file)?;
    let workload = architecture.inference(&None, usize::MAX, 1)?;
    Ok(place.insert(on_devices(architecture.job, model, vec![workload], weights)?))
}

fn serve<Request: DeserializeOwned>(
    session: &Session,
    greeting: Value,
    mut answer: impl FnMut(Request) -> Result<Value>,
) -> Result<()> {
    reply(session, Ok(greeting))?;
    for line in std::io::stdin().lines() {
        reply(session, serde_json::from_str(&line?).or_bad_input().and_then(&mut answer))?;
    }
    Ok(())
}

fn reply(session: &Session, result: Result<Value>) -> Result<()> {
    let line = match result {
        Ok(value) => json!({"ok": value}),
        Err(error) => {
            json!({"error": format!("{error:#}"), "is_bad_input": exit_status(&error) == 2})
        }
    };
    session.write(&format!("{line}\n"))
}
