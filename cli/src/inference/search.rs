//! `baton search`: ranks an index's files for a sentence.

use std::path::Path;

use anyhow::Result;
use baton_data::Tokenizer;
use baton_runtime::{Options, Pipeline, Placement, Split};
use baton_stages::frozen::weights::{self, Inflation};
use baton_stages::frozen::{self, Tower};
use serde_json::{Value, json};
use tch::Device;
use tracing::{info, warn};

use super::index_folder::IndexFolder;
use crate::Outcome;
use crate::console::{counted, printable};
use crate::fault::{OrBadInput, bad_input};
use crate::frozen::embedding::{unit_length, values};

pub fn run(path: &Path, sentence: &str, top: usize) -> Result<Outcome> {
    if sentence.trim().is_empty() {
        return Err(bad_input!("the sentence is empty. Describe the clip that you look for"));
    }
    let index = IndexFolder::open(path)?;
    let videos = index.videos()?;
    if videos.files.is_empty() {
        return Err(bad_input!("{} holds no files yet. Run `baton index` again", path.display()));
    }
    let checkpoint = &index.model.checkpoint;
    info!(
        "Searching {} with the index's copy of {checkpoint}",
        counted(videos.files.len(), "file")
    );
    let query = embed_sentence(&index, sentence)?;
    if !query.iter().all(|value| value.is_finite()) {
        let fix = "so its copy of the model is damaged. Make the index anew";
        return Err(bad_input!("{} gives the sentence no finite embedding, {fix}", path.display()));
    }
    let cosine = |video: &[f32]| video.iter().zip(&query).map(|(a, b)| a * b).sum::<f32>();
    let mut ranked: Vec<_> =
        videos.files.iter().map(|(file, (_, video))| (cosine(video), file)).collect();
    ranked.sort_by(|a, b| b.0.total_cmp(&a.0));
    let best: Vec<_> = ranked
        .into_iter()
        .take(top)
        .map(|(score, file)| (score, videos.folder.join(file)))
        .collect();
    if let gone @ 1.. = best.iter().filter(|(_, file)| !file.exists()).count() {
        warn!(
            "{} of these cannot be found any more. Run `baton index` again",
            counted(gone, "file")
        );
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

/// On the CPU, with nothing measured: one sentence takes less time than a GPU needs to start.
fn embed_sentence(index: &IndexFolder, sentence: &str) -> Result<Vec<f32>> {
    let (stored, mut sizes) = (&index.model.text, frozen::Config::default());
    let text = &mut sizes.text;
    (text.vocabulary, text.positions, text.layers) =
        (stored.vocabulary, stored.positions, stored.layers);
    (text.width, text.hidden, text.heads, text.epsilon) =
        (stored.width, stored.hidden, stored.heads, stored.epsilon);
    // Without projections, the widths have to agree.
    (sizes.video.width, sizes.video.heads) = (stored.width, stored.heads);
    (sizes.projects, sizes.projection_dim) = (stored.projects, stored.embedding_width as i64);
    let mut model = frozen::tower(&sizes, Tower::Text)?;
    model.skip_initialisation();
    let weights =
        weights::checkpoint(&model, &index.text_weights()?, Inflation::Zeros).or_bad_input()?;
    let split = Split::new(Placement::balanced(&model, 1)?, vec![Device::Cpu]);
    let mut pipeline = Pipeline::new(model, split, &Options::default())?;
    for (name, weight) in weights {
        pipeline.set_weight(&name, &weight)?;
    }
    let tokens = Tokenizer::open(&index.tokenizer()?, stored.max_tokens)?.encode(sentence)?;
    let outputs = pipeline.forward(frozen::EMBED, &[frozen::caption_batch(&[tokens])?])?;
    Ok(unit_length(&values(&outputs[0], "text")?).collect())
}
