//! `baton index` brings an index up to date with a folder.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::Result;
use baton_data::{Prefetcher, Resize, Skipped};
use baton_runtime::{Pipeline, TensorFile};
use baton_stages::frozen_in_time::Tower;
use baton_stages::weights::Weights;
use baton_trainer::error::OrBadInput;
use baton_trainer::text::{count, counted};
use baton_trainer::trained::{list_skipped, on_devices};
use baton_trainer::{JobLoader, Outcome, bad_input, files, model_folder};
use clap::{Args, FromArgMatches};
use serde_json::json;
use tch::Kind;
use tracing::{info, warn};

use super::folder::{self, Stamp, Tally};
use super::index_folder::{IndexFolder, IndexLock};
use super::rows::{Row, Videos};
use super::segments;
use super::sizes::{IndexModel, TextSizes, VideoSizes};
use crate::frozen_in_time::architecture::Architecture;
use crate::frozen_in_time::config::DEFAULT_MODEL;
use crate::frozen_in_time::trained;
use crate::model::{Action, OwnCommand};

/// Work is saved this often, or less often where saving would take over a twentieth of the time.
const SAVE_INTERVAL: Duration = Duration::from_secs(2);
/// This setting has the length of the segments, in an index that has any.
const SEGMENTS: &str = "segments";

pub const COMMAND: OwnCommand = OwnCommand {
    name: "index",
    place: 43,
    examples: "index my-clips --out mine.index\nindex my-clips --checkpoint exps/mine --out tuned.index\nindex films --segments 5 --out films.index",
    arguments: Arguments::augment_args,
    action: Action::OnDevices(|given, loader| run(&Arguments::from_arg_matches(given)?, loader)),
};

/// Embed a folder of videos and images for `search`, or what has changed in it
#[derive(Args)]
pub struct Arguments {
    /// The folder, which is read with all folders in it
    pub folder: PathBuf,
    /// A run's folder, a checkpoint, a weights file, a model's folder or a name on the hub [default: the
    /// index's own, else google/siglip-base-patch16-224]
    #[arg(long, value_name = "PATH")]
    pub checkpoint: Option<PathBuf>,
    /// The model's config [default: that of the checkpoint's run or folder, else the published one]
    #[arg(long, value_name = "FILE")]
    pub config: Option<PathBuf>,
    /// The index: a folder to make, or to bring up to date
    #[arg(long, value_name = "INDEX")]
    pub out: PathBuf,
    /// Give each stretch of this many seconds a row, to find the moment in a long video
    #[arg(long, value_name = "SECONDS", value_parser = segments::parse_seconds)]
    pub segments: Option<f64>,
}

pub fn run(arguments: &Arguments, jobs: &JobLoader) -> Result<Outcome> {
    let Arguments { folder, checkpoint, config, out, .. } = arguments;
    files::refuse_remote(folder, "a folder to index")?;
    files::refuse_remote(out, "an index")?;
    let mut listing = folder::list(folder)?;
    IndexLock::check_place(out)?;
    let as_before = || Some(IndexFolder::open(out).ok()?.model.checkpoint.into());
    let checkpoint = &checkpoint.clone().or_else(as_before).unwrap_or(DEFAULT_MODEL.into());
    let (job, file) = trained::for_files(jobs, checkpoint, config.as_deref())?;
    let architecture = Architecture::open(&job)?;
    let (model, weights) = architecture.tower(Tower::Video, &file)?;
    let weights = weights.read().or_bad_input()?;
    let (_lock, index, mut videos) =
        index_for(arguments, checkpoint, &architecture, &file, &weights)?;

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

    let mut embedded = Ok(Vec::new());
    if !new.is_empty() {
        info!("Embedding {}", counted(new.len(), "new or changed file"));
        let has_segments = index.model.settings.contains_key(SEGMENTS);
        let workload =
            architecture.inference(&None, if has_segments { usize::MAX } else { new.len() }, 1)?;
        let mut pipeline = on_devices(&job, model, vec![workload], weights.into())?;
        embedded = add(&architecture, &mut pipeline, &index, &mut videos, folder, &new);
    }
    index.save(&videos)?;
    listing.unreadable.extend(embedded?);
    let checkpoint = if model_folder::is_on_the_hub(checkpoint) { checkpoint } else { file.path() };
    let summary =
        Summary { checkpoint: checkpoint.to_owned(), unchanged, removed, others: listing.others };
    summary.outcome(&videos, &listing.unreadable, out)
}

/// Embeds these files of the `folder`, and returns those that cannot be read. A file enters the index
/// once all of its stretches are embedded.
fn add(
    architecture: &Architecture,
    pipeline: &mut Pipeline,
    index: &IndexFolder,
    videos: &mut Videos,
    folder: &Path,
    new: &[(&PathBuf, &Stamp)],
) -> Result<Vec<Skipped>> {
    let length = index.model.settings.get(SEGMENTS).and_then(|seconds| seconds.as_f64());
    let cut = |file: usize| Ok(segments::of_file(&folder.join(new[file].0), length));
    let workers = if length.is_some() { num_cpus::get() } else { 1 };
    let (mut locations, mut places, mut skipped) = (Vec::new(), Vec::new(), Vec::new());
    std::thread::scope(|scope| {
        for (file, stretches) in
            Prefetcher::scoped(scope, 0..new.len(), workers, 4 * workers, cut).enumerate()
        {
            match stretches?? {
                Ok(stretches) => {
                    places
                        .extend(stretches.iter().map(|(_, times)| (file, *times, stretches.len())));
                    locations.extend(stretches.into_iter().map(|(location, _)| location));
                }
                Err(reason) => skipped.push(Skipped { path: folder.join(new[file].0), reason }),
            }
        }
        anyhow::Ok(())
    })?;
    let (mut begun, mut next_save) = (BTreeMap::<_, Vec<_>>::new(), Instant::now() + SAVE_INTERVAL);
    skipped.extend(super::files::embed(
        architecture.job,
        pipeline,
        &locations,
        |number, embedding| {
            let (file, times, stretches) = places[number];
            let (path, stamp) = new[file];
            if !embedding.iter().all(|value| value.is_finite()) {
                let (path, checkpoint) = (path.display(), &index.model.checkpoint);
                return Err(bad_input!(
                    "the embedding of {path} is not finite. Check {checkpoint}"
                ));
            }
            begun.entry(file).or_default().push(Row { times, embedding: embedding.to_vec() });
            if begun[&file].len() == stretches {
                videos
                    .files
                    .insert(path.clone(), (*stamp, begun.remove(&file).unwrap_or_default()));
            }
            let now = Instant::now();
            if now >= next_save {
                index.save(videos)?;
                next_save = Instant::now() + SAVE_INTERVAL.max(20 * now.elapsed());
            }
            Ok(())
        },
    )?);
    skipped.dedup_by(|later, first| later.path == first.path);
    Ok(skipped)
}

/// Returns the existing index, repaired, or a new one. It fails if there is one of another model.
fn index_for(
    Arguments { out, segments, .. }: &Arguments,
    checkpoint: &Path,
    architecture: &Architecture,
    file: &TensorFile,
    video_weights: &Weights,
) -> Result<(IndexLock, IndexFolder, Videos)> {
    let loader = super::files::loader(architecture.settings);
    let text_weights = architecture.tower(Tower::Text, file)?.1.read().or_bad_input()?;
    let (sizes, transform, tokenizer) =
        (&architecture.sizes, &loader.transform, architecture.tokenizer_file()?);
    let (_, pad_id) = architecture.tokenizer_and_padding()?;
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
    let resize =
        (transform.resize != Resize::Published).then(|| ("resize", json!(transform.resize)));
    let checkpoint = match () {
        () if model_folder::is_on_the_hub(checkpoint) => checkpoint.to_owned(),
        () if baton_data::storage::is_remote(file.path()) => file.path().to_owned(),
        () => std::path::absolute(file.path())?,
    };
    let mut model = IndexModel {
        checkpoint: checkpoint.display().to_string(),
        fingerprint: fingerprint([&text_weights, video_weights])?,
        settings: settings
            .into_iter()
            .chain(resize)
            .map(|(key, it)| (key.to_owned(), it))
            .collect(),
        text: TextSizes::of(sizes, pad_id),
        video: Some(VideoSizes::of(sizes)),
    };
    let lock = IndexLock::take(out)?;
    let existing = lock.existing()?;
    let as_before = existing.as_ref().and_then(|index| index.model.settings.get(SEGMENTS).cloned());
    model
        .settings
        .extend(segments.map(Into::into).or(as_before).map(|it| (SEGMENTS.to_owned(), it)));
    existing.iter().try_for_each(|index| refuse_another(&index.model, &model, out))?;
    let (index, videos) =
        lock.make_whole(existing, model, [&text_weights, video_weights], &tokenizer.json)?;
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
        let old = old.settings.get(key).map_or("unset".to_owned(), ToString::to_string);
        return Err(bad_input!(
            "{out} was made with `{key}` {old}, not {value}. Give the same config and options, {fix}"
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
        let (mut files, rows) = (counted(items, "file"), videos.rows().count());
        files.extend((rows > items).then(|| format!(" in {}", counted(rows, "segment"))));
        Ok(Outcome {
            text: format!("{} holds {files}: {}", out.display(), counts.join(", ")),
            json: json!({
                "checkpoint": checkpoint.to_string_lossy(),
                "out": out.to_string_lossy(),
                "items": items,
                "rows": rows,
                "embedded": items - unchanged,
                "unchanged": unchanged,
                "removed": removed,
                "skipped": skipped,
                "passed_over": others,
            }),
        })
    }
}
