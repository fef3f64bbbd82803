//! `baton index`: brings an index up to date with a folder.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::Result;
use baton_data::{Dataset, Loading, Skipped, Split};
use baton_runtime::TensorFile;
use baton_stages::frozen::Tower;
use baton_stages::frozen::weights;
use baton_stages::weights::Weights;
use serde_json::json;
use tch::Kind;
use tracing::{info, warn};

use super::folder::{self, Tally};
use super::index_folder::{IndexFolder, IndexLock, IndexModel, TextSizes, Videos};
use super::trained::{Trained, on_devices};
use crate::Outcome;
use crate::args::IndexArguments;
use crate::config::LoaderConfig;
use crate::config::frozen::FrozenConfig;
use crate::console::{count, counted};
use crate::fault::{OrBadInput, bad_input};
use crate::files;
use crate::frozen::{Batches, Blueprint, embedding};

/// Work is saved this often, or less often where saving would take over a twentieth of the time.
const SAVE_INTERVAL: Duration = Duration::from_secs(2);

pub fn run(arguments: &IndexArguments) -> Result<Outcome> {
    let IndexArguments { folder, checkpoint, config, out, machine } = arguments;
    files::refuse_remote(folder, "a folder to index")?;
    files::refuse_remote(out, "an index")?;
    let mut listing = folder::list(folder)?;
    IndexLock::check_place(out)?;
    let (config, file) = Trained::for_files(checkpoint, config.as_deref(), &machine.changes.all())?;
    let (blueprint, loader) = (Blueprint::open(&config)?, loader(config.frozen()?));
    let mut model = blueprint.tower(Tower::Video)?;
    model.skip_initialisation();
    let weights = weights::checkpoint(&model, &file, blueprint.frozen.inflation).or_bad_input()?;
    let (_lock, index, mut videos) = index_for(out, &blueprint, &loader, &file, &weights)?;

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
        let workload = blueprint.inference(&None, new.len(), 1)?;
        let mut pipeline = on_devices(&config, machine, model, vec![workload], weights)?;
        let set = Batches::new(&loader, dataset, None, config.seed);
        let per_call = config.pipeline.inference_micro_batches_per_call;
        let mut next_save = Instant::now() + SAVE_INTERVAL;
        let embedded = embedding::embed(&mut pipeline, &set, per_call, 0, |embedded| {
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
    Summary { checkpoint, unchanged, removed, others: listing.others }.outcome(
        &videos,
        &listing.unreadable,
        out,
    )
}

/// The config's way of sampling for inference, for files that nobody has checked.
fn loader(frozen: &FrozenConfig) -> LoaderConfig {
    let mut loader = frozen.inference.as_ref().unwrap_or(&frozen.training).clone();
    [loader.sampling, loader.transform.split] = [Split::Inference; 2];
    (loader.loading, loader.workers) = (Loading::Lax, loader.workers.max(num_cpus::get()));
    loader
}

/// The existing index, repaired, or a new one. Fails if there is one of another model.
fn index_for(
    out: &Path,
    blueprint: &Blueprint,
    loader: &LoaderConfig,
    file: &TensorFile,
    video_weights: &Weights,
) -> Result<(IndexLock, IndexFolder, Videos)> {
    let inflation = blueprint.frozen.inflation;
    let text_weights =
        weights::checkpoint(&blueprint.tower(Tower::Text)?, file, inflation).or_bad_input()?;
    let (sizes, transform, tokenizer) =
        (&blueprint.sizes, &loader.transform, blueprint.tokenizer_file()?);
    blueprint.tokenizer()?;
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
    if let Some((key, value)) =
        model.settings.iter().find(|(key, value)| old.settings.get(*key) != Some(value))
    {
        let old = old.settings.get(key).unwrap_or_default();
        return Err(bad_input!(
            "{out} was made with `{key}` {old}, not {value}. Give the same config, {fix}"
        ));
    }
    Ok(())
}

/// Of names, shapes and f32 values, so the same in whichever file and format they are stored.
fn fingerprint(towers: [&Weights; 2]) -> Result<String> {
    let mut hasher = blake3::Hasher::new();
    for (name, tensor) in towers.into_iter().flatten() {
        let mut bytes = vec![0; 4 * tensor.numel()];
        tensor
            .f_to_kind(Kind::Float)?
            .f_contiguous()?
            .f_copy_data_u8(&mut bytes, tensor.numel())?;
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
        let (items, skipped) = (videos.files.len(), super::list_skipped(unreadable));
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
        let counts = counts
            .iter()
            .filter(|(number, _)| *number > 0)
            .map(|(number, what)| format!("{} {what}", count(*number)));
        Ok(Outcome {
            text: format!(
                "{} holds {}: {}",
                out.display(),
                counted(items, "file"),
                counts.collect::<Vec<_>>().join(", ")
            ),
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
