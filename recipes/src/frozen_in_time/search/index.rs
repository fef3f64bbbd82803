//! `baton index` brings an index up to date with a folder.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::Result;
use baton_data::{Dataset, Loading, Skipped, Split};
use baton_runtime::TensorFile;
use baton_stages::frozen_in_time::{Tower, weights};
use baton_stages::weights::Weights;
use baton_trainer::error::OrBadInput;
use baton_trainer::text::{count, counted};
use baton_trainer::trained::{list_skipped, on_devices};
use baton_trainer::{JobLoader, Outcome, bad_input, files};
use clap::{Args, FromArgMatches};
use serde_json::json;
use tch::Kind;
use tracing::{info, warn};

use super::folder::{self, Tally};
use super::index_folder::{IndexFolder, IndexLock, IndexModel, TextSizes, Videos};
use crate::frozen_in_time::architecture::Architecture;
use crate::frozen_in_time::config::{FrozenInTimeConfig, LoaderConfig};
use crate::frozen_in_time::loading::Batches;
use crate::frozen_in_time::{embedding, trained};
use crate::model::{Action, OwnCommand};

/// Work is saved this often, or less often where saving would take over a twentieth of the time.
const SAVE_INTERVAL: Duration = Duration::from_secs(2);

pub const COMMAND: OwnCommand = OwnCommand {
    name: "index",
    place: 43,
    examples: "index my-clips --checkpoint exps/mine --out mine.index",
    arguments: Arguments::augment_args,
    action: Action::OnDevices(|given, loader| run(&Arguments::from_arg_matches(given)?, loader)),
};

/// Embed a folder of videos and images for `search`, or what has changed in it
#[derive(Args)]
pub struct Arguments {
    /// The folder, which is read with all folders in it
    pub folder: PathBuf,
    /// A run's folder, a checkpoint or a weights file
    #[arg(long, value_name = "PATH")]
    pub checkpoint: PathBuf,
    /// The model's config [default: that of the checkpoint's run, else the published one]
    #[arg(long, value_name = "FILE")]
    pub config: Option<PathBuf>,
    /// The index: a folder to make, or to bring up to date
    #[arg(long, value_name = "INDEX")]
    pub out: PathBuf,
}

pub fn run(arguments: &Arguments, jobs: &JobLoader) -> Result<Outcome> {
    let Arguments { folder, checkpoint, config, out } = arguments;
    files::refuse_remote(folder, "a folder to index")?;
    files::refuse_remote(out, "an index")?;
    let mut listing = folder::list(folder)?;
    IndexLock::check_place(out)?;
    let (job, file) = trained::for_files(jobs, checkpoint, config.as_deref())?;
    let (architecture, loader) = (Architecture::open(&job)?, loader(FrozenInTimeConfig::of(&job)?));
    let mut model = architecture.tower(Tower::Video)?;
    model.skip_initialisation();
    let weights =
        weights::checkpoint(&model, &file, architecture.settings.inflation).or_bad_input()?;
    let (_lock, index, mut videos) = index_for(out, &architecture, &loader, &file, &weights)?;

    let absolute = folder.canonicalize()?;
    if videos.folder != absolute && videos.folder.exists() {
        let (out, other) = (out.display(), videos.folder.display());
        return Err(bad_input!(
            "{out} is the index of {other}. Give this folder another with --out"
        ));
    }
    videos.folder = absolute;
    let (mut removed, mut hidden) = (0, 0);
    videos.files.retain(|path, (stamp, _)| match listing.files.get(path) {
        Some(now) => now == stamp,
        None => {
            let is_hidden = listing.hides(&folder.join(path));
            hidden += usize::from(is_hidden);
            removed += usize::from(!is_hidden);
            is_hidden
        }
    });
    if hidden > 0 {
        warn!("the index keeps {} that cannot be reached now", counted(hidden, "file"));
    }
    let unchanged = videos.files.len();
    let new: Vec<_> =
        listing.files.iter().filter(|(path, _)| !videos.files.contains_key(*path)).collect();

    if let Some(dataset) =
        Dataset::of_paths(new.iter().map(|(path, _)| folder.join(path)).collect())
    {
        info!("Embedding {}", counted(new.len(), "new or changed file"));
        let workload = architecture.inference(&None, new.len(), 1)?;
        let mut pipeline = on_devices(&job, model, vec![workload], weights.into())?;
        let set = Batches::new(&job, &loader, dataset, None);
        let mut next_save = Instant::now() + SAVE_INTERVAL;
        let embedded = embedding::embed(&job, &mut pipeline, &set, 0, |embedded| {
            let (path, stamp) = new[embedded.item];
            if !embedded.video.iter().all(|value| value.is_finite()) {
                let (file, path) = (file.path().display(), path.display());
                return Err(bad_input!("the embedding of {path} is not finite. Check {file}"));
            }
            videos.files.insert(path.clone(), (*stamp, embedded.video.clone()));
            let now = Instant::now();
            if now >= next_save {
                index.save(&videos)?;
                next_save = Instant::now() + SAVE_INTERVAL.max(20 * now.elapsed());
            }
            Ok(())
        });
        index.save(&videos)?;
        listing.unreadable.extend(embedded?);
    } else {
        index.save(&videos)?;
    }
    let checkpoint = file.path().to_owned();
    let summary = Summary { checkpoint, unchanged, removed, others: listing.others };
    summary.outcome(&videos, &listing.unreadable, out)
}

/// Returns a loader that samples as the config does for inference, but is lax, since nobody has
/// checked the files.
fn loader(settings: &FrozenInTimeConfig) -> LoaderConfig {
    let mut loader = LoaderConfig::with_most_frames(settings.inference_or_training()).clone();
    [loader.sampling, loader.transform.split] = [Split::Inference; 2];
    (loader.loading, loader.workers) = (Loading::Lax, loader.workers.max(num_cpus::get()));
    loader
}

/// Returns the existing index, repaired, or a new one. It fails if there is one of another model.
fn index_for(
    out: &Path,
    architecture: &Architecture,
    loader: &LoaderConfig,
    file: &TensorFile,
    video_weights: &Weights,
) -> Result<(IndexLock, IndexFolder, Videos)> {
    let inflation = architecture.settings.inflation;
    let text_weights =
        weights::checkpoint(&architecture.tower(Tower::Text)?, file, inflation).or_bad_input()?;
    let (sizes, transform, tokenizer) =
        (&architecture.sizes, &loader.transform, architecture.tokenizer_file()?);
    architecture.tokenizer()?;
    let settings = [
        ("num_frames", json!(loader.frames)),
        ("sliding_window_stride", json!(loader.window_stride)),
        ("center_crop", json!(transform.center_crop)),
        ("norm_mean", json!(transform.norm_mean)),
        ("norm_std", json!(transform.norm_std)),
        ("num_heads", json!(sizes.video.heads)),
        ("n_heads", json!(sizes.text.heads)),
        ("tokenizer", json!(blake3::hash(&tokenizer.json).to_string())),
    ];
    let checkpoint = match baton_data::storage::is_remote(file.path()) {
        true => file.path().to_owned(),
        false => std::path::absolute(file.path())?,
    };
    let model = IndexModel {
        checkpoint: checkpoint.display().to_string(),
        fingerprint: fingerprint([&text_weights, video_weights])?,
        settings: settings.into_iter().map(|(key, value)| (key.to_owned(), value)).collect(),
        text: TextSizes {
            vocabulary: sizes.text.vocabulary,
            positions: sizes.text.positions,
            width: sizes.text.width,
            hidden: sizes.text.hidden,
            heads: sizes.text.heads,
            layers: sizes.text.layers,
            epsilon: sizes.text.epsilon,
            max_tokens: sizes.text.max_tokens as usize,
            projects: sizes.projects,
            embedding_width: sizes.projection_dim as usize,
        },
    };
    let lock = IndexLock::take(out)?;
    let existing = lock.existing()?;
    existing.iter().try_for_each(|index| refuse_another(&index.model, &model, out))?;
    let (index, videos) = lock.make_whole(existing, model, &text_weights, &tokenizer.json)?;
    Ok((lock, index, videos))
}

fn refuse_another(old: &IndexModel, model: &IndexModel, out: &Path) -> Result<()> {
    let (out, fix) = (out.display(), "or make a new index with another --out");
    if old.fingerprint != model.fingerprint {
        return Err(bad_input!(
            "{out} was made with another model, which was in {}. Give that checkpoint, {fix}",
            old.checkpoint
        ));
    }
    let changed = model.settings.iter().find(|(key, value)| old.settings.get(*key) != Some(value));
    if let Some((key, value)) = changed {
        let old = old.settings.get(key).unwrap_or_default();
        return Err(bad_input!(
            "{out} was made with `{key}` {old}, not {value}. Give the same config, {fix}"
        ));
    }
    Ok(())
}

/// Hashes the names, shapes and f32 values, so the file and format that they are stored in do not matter.
fn fingerprint(towers: [&Weights; 2]) -> Result<String> {
    let mut hasher = blake3::Hasher::new();
    for (name, tensor) in towers.into_iter().flatten() {
        let mut bytes = vec![0; 4 * tensor.numel()];
        let values = tensor.f_to_kind(Kind::Float)?.f_contiguous()?;
        values.f_copy_data_u8(&mut bytes, tensor.numel())?;
        hasher.update(format!("{name}{:?}", tensor.size()).as_bytes()).update(&bytes);
    }
    Ok(hasher.finalize().to_string())
}

struct Summary {
    checkpoint: PathBuf,
    unchanged: usize,
    removed: usize,
    others: Tally,
}

impl Summary {
    fn outcome(self, videos: &Videos, unreadable: &[Skipped], out: &Path) -> Result<Outcome> {
        let Self { checkpoint, unchanged, removed, others } = self;
        let (items, skipped) = (videos.files.len(), list_skipped(unreadable));
        if items == 0 {
            return Err(bad_input!("no file in {} can be read", videos.folder.display()));
        }
        let counts = [
            (items - unchanged, "embedded"),
            (unchanged, "unchanged"),
            (removed, "removed"),
            (unreadable.len(), "unreadable"),
            (others.total(), &format!("of other kinds passed over ({others})")),
        ];
        let counts = counts.iter().filter(|(number, _)| *number > 0);
        let counts =
            Vec::from_iter(counts.map(|(number, what)| format!("{} {what}", count(*number))));
        let files = counted(items, "file");
        Ok(Outcome {
            text: format!("{} holds {files}: {}", out.display(), counts.join(", ")),
            json: json!({
                "checkpoint": checkpoint.to_string_lossy(),
                "out": out.to_string_lossy(),
                "items": items,
                "embedded": items - unchanged,
                "unchanged": unchanged,
                "removed": removed,
                "skipped": skipped,
                "passed_over": others,
            }),
        })
    }
}
