//! `baton search` ranks an index's files for a sentence.

mod folder;
pub mod index;
mod index_folder;

use std::num::NonZeroUsize;
use std::path::PathBuf;

use anyhow::Result;
use baton_data::Tokenizer;
use baton_runtime::{Options, Pipeline, Placement, Split};
use baton_stages::frozen_in_time;
use baton_stages::frozen_in_time::weights::Inflation;
use baton_stages::frozen_in_time::{Tower, weights};
use baton_trainer::error::OrBadInput;
use baton_trainer::text::{counted, printable};
use baton_trainer::{Outcome, bad_input};
use clap::{Args, FromArgMatches};
use index_folder::IndexFolder;
use serde_json::{Value, json};
use tch::Device;
use tracing::{info, warn};

use crate::frozen_in_time::embedding::{unit_length, values};
use crate::model::{Action, OwnCommand};

pub const COMMAND: OwnCommand = OwnCommand {
    name: "search",
    place: 44,
    examples: "search mine.index a dog catches a ball --top 3",
    arguments: Arguments::augment_args,
    action: Action::Plain(|given| run(&Arguments::from_arg_matches(given)?)),
};

/// Print an index's best matches for a sentence
#[derive(Args)]
struct Arguments {
    /// What `baton index` wrote
    index: PathBuf,
    /// What the clip shows
    #[arg(required = true)]
    text: Vec<String>,
    /// How many matches to print
    #[arg(long, value_name = "K", default_value = "5")]
    top: NonZeroUsize,
}

fn run(Arguments { index: path, text, top }: &Arguments) -> Result<Outcome> {
    let sentence = &text.join(" ");
    if sentence.trim().is_empty() {
        return Err(bad_input!("the sentence is empty. Describe the clip that you look for"));
    }
    let index = IndexFolder::open(path)?;
    let videos = index.videos()?;
    if videos.files.is_empty() {
        return Err(bad_input!("{} holds no files yet. Run `baton index` again", path.display()));
    }
    let checkpoint = &index.model.checkpoint;
    let files = counted(videos.files.len(), "file");
    info!("Searching {files} with the index's copy of {checkpoint}");
    let query = embed_sentence(&index, sentence)?;
    if !query.iter().all(|value| value.is_finite()) {
        let fix = "so its copy of the model is damaged. Make the index anew";
        return Err(bad_input!("{} gives the sentence no finite embedding, {fix}", path.display()));
    }
    let cosine = |video: &[f32]| video.iter().zip(&query).map(|(a, b)| a * b).sum::<f32>();
    let mut ranked: Vec<_> =
        videos.files.iter().map(|(file, (_, video))| (cosine(video), file)).collect();
    ranked.sort_by(|a, b| b.0.total_cmp(&a.0));
    let best = ranked.into_iter().take(top.get());
    let best: Vec<_> = best.map(|(score, file)| (score, videos.folder.join(file))).collect();
    if let gone @ 1.. = best.iter().filter(|(_, file)| !file.exists()).count() {
        let gone = counted(gone, "file");
        warn!("{gone} of these cannot be found any more. Run `baton index` again");
    }
    let lines =
        best.iter().map(|(score, file)| format!("{score:6.3}  {}", printable(file.display())));
    let results =
        best.iter().map(|(score, file)| json!({"path": file.to_string_lossy(), "score": score}));
    Ok(Outcome {
        text: lines.collect::<Vec<_>>().join("\n"),
        json: json!({"checkpoint": checkpoint, "items": videos.files.len(), "results": Value::from_iter(results)}),
    })
}

/// Embeds on the CPU and measures nothing, since one sentence takes less time than a GPU needs to start.
fn embed_sentence(index: &IndexFolder, sentence: &str) -> Result<Vec<f32>> {
    let (stored, mut sizes) = (&index.model.text, frozen_in_time::Config::default());
    let text = &mut sizes.text;
    (text.vocabulary, text.positions, text.layers) =
        (stored.vocabulary, stored.positions, stored.layers);
    (text.width, text.hidden, text.heads, text.epsilon) =
        (stored.width, stored.hidden, stored.heads, stored.epsilon);
    // Without projections, the widths have to agree.
    (sizes.video.width, sizes.video.heads) = (stored.width, stored.heads);
    (sizes.projects, sizes.projection_dim) = (stored.projects, stored.embedding_width as i64);
    let mut model = frozen_in_time::tower(&sizes, Tower::Text)?;
    model.skip_initialisation();
    let weights =
        weights::checkpoint(&model, &index.text_weights()?, Inflation::Zeros).or_bad_input()?;
    let split = Split::new(Placement::balanced(&model, 1)?, vec![Device::Cpu]);
    let mut pipeline = Pipeline::new(model, split, &Options::default())?;
    for (name, weight) in weights {
        pipeline.set_weight(&name, &weight)?;
    }
    let tokens = Tokenizer::open(&index.tokenizer()?, stored.max_tokens)?.encode(sentence)?;
    let outputs =
        pipeline.forward(frozen_in_time::EMBED, &[frozen_in_time::caption_batch(&[tokens])?])?;
    Ok(unit_length(&values(&outputs[0], "text")?).collect())
}
