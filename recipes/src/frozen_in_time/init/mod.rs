//! `baton init` writes a config for the user's own clips, fitted to this machine.

mod tables;

use std::path::{PathBuf, absolute};
use std::time::Instant;

use anyhow::Result;
use baton_data::{Dataset, Loading, storage};
use baton_trainer::config::{Override, as_count, literal_path, remove_key};
use baton_trainer::error::{NoRoom, OrBadInput};
use baton_trainer::setup::{Purpose, Setup, cores, devices_for_a_run};
use baton_trainer::text::{count, counted, own_command, time_span};
use baton_trainer::{Job, JobLoader, Outcome, Phase, TaskSpec, bad_input, files, run_folder};
use clap::{Args, FromArgMatches};
use serde_json::{Value, json};
use tables::Sets;
use tracing::info;

use super::config::FrozenInTimeConfig;
use super::trained;
use crate::frozen_in_time::architecture::Architecture;
use crate::frozen_in_time::config::Dialect;
use crate::frozen_in_time::loading::Batches;
use crate::model::{Action, OwnCommand};

const TEMPLATE: &str = include_str!("../../../../configs/finetune.json");
/// An update has about this many pairs, all of which are negatives to each other.
const BATCH: usize = 64;
/// A micro-batch starts with this many rows, which are halved until the run fits. A CPU gains
/// nothing from more.
const MOST_ROWS_ON_CPU: usize = 4;
const MOST_ROWS_ON_GPU: usize = 32;
/// A small set gets more epochs, up to the limit, to come near this many updates.
const WANTED_UPDATES: usize = 300;
const EPOCHS: [usize; 2] = [3, 20];
const CLIPS_TIMED: usize = 8;

pub const COMMAND: OwnCommand = OwnCommand {
    name: "init",
    place: 2,
    examples: "init my-clips --out mine.json\ninit my-clips/captions.csv --from exps/mine --out more.json",
    arguments: Arguments::augment_args,
    action: Action::OnDevices(|given, loader| run(&Arguments::from_arg_matches(given)?, loader)),
};

/// Write a config for your own clips and captions, fitted to this machine
#[derive(Args)]
struct Arguments {
    /// A table with the columns path and caption, or a folder of clips that has one
    data: PathBuf,
    /// Fine-tune this run, checkpoint or weights file [default: start from DistilBERT and ViT]
    #[arg(long, value_name = "CHECKPOINT")]
    from: Option<PathBuf>,
    /// That model's config [default: that of its run, else the published one]
    #[arg(long, value_name = "FILE", requires = "from")]
    config: Option<PathBuf>,
    /// The config to write. The two tables of the split go beside it
    #[arg(long, value_name = "FILE", default_value = "baton.json")]
    out: PathBuf,
}

fn run(arguments: &Arguments, loader: &JobLoader) -> Result<Outcome> {
    let Arguments { data, out, .. } = arguments;
    files::refuse_remote(data, "the data of `init`")?;
    files::refuse_remote(out, "the config of `init`")?;
    if out.is_dir() {
        return Err(bad_input!("--out names the config's file, and {} is a folder", out.display()));
    }
    let sets = Sets::find(data, out)?;
    if let Some(taken) = sets.new_files().chain([&**out]).find(|file| !files::is_vacant(file)) {
        return Err(bad_input!("{} exists. Give another --out", taken.display()));
    }
    let (mut document, training_key) = model(arguments, loader)?;
    let data_dir = literal_path(&sets.folder)?;
    for (key, table) in [training_key, "inference"].into_iter().zip(&sets.tables) {
        let loader = &mut document["data_loader"][key];
        (loader["data_dir"], loader["manifest"]) =
            (data_dir.clone().into(), literal_path(table)?.into());
        loader["num_workers"] = cores().into();
    }
    document["name"] = out.file_stem().unwrap_or_default().to_string_lossy().into();

    let on_gpus = devices_for_a_run(&loader.session)?[0].is_cuda();
    let [training_items, held_out_items] = sets.items.each_ref().map(Vec::len);
    let mut rows = if on_gpus { MOST_ROWS_ON_GPU } else { MOST_ROWS_ON_CPU };
    let (job, estimate) = loop {
        size(&mut document, training_key, rows, training_items, &loader.overrides);
        let job = loader.load_document(document.clone(), out)?;
        if run_folder::newest(&job.run_dir)?.is_some() {
            let run = job.run_dir.display();
            return Err(bad_input!(
                "this config would go on with the run in {run}. Give --out another name"
            ));
        }
        match estimate(&job, &sets, on_gpus) {
            Err(error) if rows > 1 && error.is::<NoRoom>() => rows /= 2,
            estimate => break (job, estimate?),
        }
        info!("That does not fit, so micro-batches of {rows} are tried");
    };
    sets.write()?;
    files::write(out, format!("{:#}\n", job.document))?;

    let (file, run) = (out.to_string_lossy(), job.run_dir.to_string_lossy());
    let index = out.with_extension("index");
    let (folder, index) = (sets.clips_folder(), index.to_string_lossy());
    // Clips from all over the machine have no folder that anyone would want indexed.
    let folder = if folder.parent().is_some() { folder.to_string_lossy() } else { "FOLDER".into() };
    let steps = [
        own_command(&["train", &file, "--resume"]),
        own_command(&["report", &run]),
        own_command(&["index", &folder, "--checkpoint", &run, "--out", &index]),
        own_command(&["search", &index, "what a clip shows"]),
    ];
    let Estimate { updates, seconds, machine } = estimate;
    let text = format!(
        "Wrote {file}: {} to train on, and {} held out.\nThe model has {machine}.\n\
         Its {} should take {}, or less if the held-out score falls. Next:\n\n  {}",
        counted(training_items, "clip"),
        count(held_out_items),
        counted(updates, "update"),
        if seconds < 60.0 {
            "under a minute".to_owned()
        } else {
            format!("about {}", time_span(seconds))
        },
        steps.join("\n  ")
    );
    let json = json!({
        "out": file,
        "run_dir": run,
        "training_items": training_items,
        "held_out_items": held_out_items,
        "updates": updates,
        "expected_seconds": seconds,
    });
    Ok(Outcome { json, text })
}

/// Returns the template, with the checkpoint's model and its way of preparing frames. It also
/// returns the key of the training loader, which tells the dialect and so the model's defaults.
fn model(arguments: &Arguments, loader: &JobLoader) -> Result<(Value, &'static str)> {
    let mut document: Value = serde_json::from_str(TEMPLATE)?;
    let Some(checkpoint) = &arguments.from else { return Ok((document, "training")) };
    let checkpoint = if storage::is_remote(checkpoint) {
        checkpoint.clone()
    } else {
        absolute(checkpoint).or_bad_input()?
    };
    let (job, _) = trained::for_files(loader, &checkpoint, arguments.config.as_deref())?;
    let (settings, source) = (FrozenInTimeConfig::of(&job)?, &job.document);
    let training_key = if settings.dialect == Dialect::Original { "args" } else { "training" };
    let template = document["data_loader"]["training"].take();
    document["data_loader"] = json!({});
    for (key, sampled) in [training_key, "inference"].into_iter().zip(settings.loaders().cycle()) {
        let (mut loader, pointer) =
            (template.clone(), format!("/{}/tsfm_params", sampled.key.replace('.', "/")));
        loader["video_params"]["num_frames"] = sampled.frames.into();
        loader["tsfm_params"] = source.pointer(&pointer).cloned().unwrap_or(json!({}));
        document["data_loader"][key] = loader;
    }
    for block in ["arch", "s3", "gcp"].into_iter().filter(|block| source[block].is_object()) {
        document[block] = source[block].clone();
    }
    remove_key(&mut document["arch"]["args"], "freeze");
    document["arch"]["args"]["load_checkpoint"] = literal_path(&checkpoint)?.into();
    document["loss"] = source["loss"].clone();
    document["loss"]["args"]["negatives"] = "batch".into();
    Ok((document, training_key))
}

/// Sets the batch, the run's length and its learning-rate schedule, around what `--set` fixes.
fn size(
    document: &mut Value,
    training_key: &str,
    rows: usize,
    items: usize,
    overrides: &[Override],
) {
    let mut fixed = json!({});
    // An override that does not apply is reported with the whole config.
    overrides.iter().for_each(|change| _ = change.apply(&mut fixed));
    let given = |value: &Value| as_count(value).filter(|&count| count > 0);
    let rows = given(&fixed["data_loader"][training_key]["batch_size"]).unwrap_or(rows).min(items);
    let micro_batches = micro_batches(rows, items);
    let per_epoch = items.div_ceil(rows * micro_batches);
    let epochs = given(&fixed["trainer"]["epochs"])
        .unwrap_or(WANTED_UPDATES.div_ceil(per_epoch).clamp(EPOCHS[0], EPOCHS[1]));
    for key in [training_key, "inference"] {
        document["data_loader"][key]["batch_size"] = rows.into();
    }
    document["pipeline"]["training"]["gradientAccumulation"] = micro_batches.into();
    let trainer = &mut document["trainer"];
    (trainer["epochs"], trainer["save_period"]) = (epochs.into(), epochs.into());
    trainer["early_stop"] = (epochs / 3).max(2).into();
    document["lr_scheduler"] = json!({
        "type": "get_cosine_schedule_with_warmup",
        "args": {"num_warmup_steps": epochs.saturating_mul(per_epoch) / 25},
    });
}

/// Picks a number of micro-batches that keeps an epoch's last update half full, since a few pairs
/// have too few negatives. It prefers the most that stay within [`BATCH`].
fn micro_batches(rows: usize, items: usize) -> usize {
    let (most, whole_set) = (BATCH.div_ceil(rows), items.div_ceil(rows));
    let ends_well = |count: &usize| 2 * ((items - 1) % (rows * count) + 1) >= rows * count;
    let near = (most.div_ceil(2)..=most).rev().chain(most + 1..=2 * most);
    near.map(|count| count.min(whole_set)).find(ends_well).unwrap_or(most)
}

struct Estimate {
    updates: usize,
    seconds: f64,
    machine: String,
}

/// Estimates the run from the planner's times and a few decoded clips. It fails as `train` would if
/// the run does not fit.
fn estimate(job: &Job, sets: &Sets, on_gpus: bool) -> Result<Estimate> {
    let (settings, architecture) = (FrozenInTimeConfig::of(job)?, Architecture::open(job)?);
    let decoding = seconds_to_decode(job, sets)? / cores() as f64;
    let (tokenizer, [training, held_out]) = (architecture.tokenizer()?, &sets.items);
    let captions =
        training.iter().take(256).map(|item| Ok(tokenizer.encode(&item.captions[0])?.len()));
    let lengths = captions.collect::<Result<Vec<_>>>()?;
    let usual = lengths.iter().sum::<usize>().div_ceil(lengths.len()).max(1);
    let most_captions = held_out.iter().map(|item| item.captions.len()).max().unwrap_or(1);
    let update = architecture.training(&Some(usual..=usual), training.len())?;
    let scoring = architecture.inference(&Some(usual..=usual), held_out.len(), most_captions)?;
    let optimizer = &settings.optimizer;
    let phase = Phase::new(update, optimizer.adamw.clone(), optimizer.schedule.clone());
    let mut spec = TaskSpec::new(architecture.model()?, vec![phase]);
    spec.inference.push(scoring);
    let mut setup = Setup::of_spec(job, spec, Purpose::Run)?;
    let plans = setup.checked_plans()?;
    let [per_training, per_validation] = [0, 1].map(|index| {
        let computing = plans[index].seconds() / setup.workloads[index].samples() as f64;
        // CPU devices share their cores with the loader.
        if on_gpus { computing.max(decoding) } else { computing + decoding }
    });
    let (epochs, per_epoch) =
        (settings.epochs as usize, training.len().min(settings.max_samples_per_epoch));
    let seconds = per_training * (epochs * per_epoch) as f64
        + per_validation * ((epochs + 1) * held_out.len()) as f64;
    let updates = epochs * per_epoch.div_ceil(setup.workloads[0].samples());
    Ok(Estimate { updates, seconds, machine: setup.describe() })
}

/// Measures the time to decode one clip on one core. It fails if none of the clips tried can be read.
fn seconds_to_decode(job: &Job, sets: &Sets) -> Result<f64> {
    let items = &sets.items[0];
    let tried = items.iter().step_by(items.len().div_ceil(CLIPS_TIMED));
    let tried = tried.map(|item| sets.folder.join(&item.path));
    let Some(dataset) = Dataset::of_paths(tried.collect()) else { return Ok(0.0) };
    let mut loader = FrozenInTimeConfig::of(job)?.training.clone();
    (loader.loading, loader.sampling, loader.workers) =
        (Loading::Lax, baton_data::Split::Inference, 0);
    let (set, start) = (Batches::new(job, &loader, dataset, None), Instant::now());
    let (mut feed, mut skipped) = (set.feed(0, 0..set.len(), 1, &[true]), Vec::new());
    while let Some(fed) = feed.next()? {
        skipped.extend(fed.skipped);
    }
    if skipped.len() == set.len() {
        let (tried, path, reason) =
            (counted(set.len(), "clip"), skipped[0].path.display(), &skipped[0].reason);
        return Err(bad_input!(
            "none of the {tried} that were tried can be read. The first is {path}: {reason}"
        ));
    }
    Ok(start.elapsed().as_secs_f64() / (set.len() - skipped.len()) as f64)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_epoch_does_not_end_with_a_few_pairs() {
        let cases = [(4, 27), (4, 961), (32, 65), (4, 6400)];
        assert_eq!(cases.map(|(rows, items)| micro_batches(rows, items)), [7, 11, 3, 16]);
        for items in 4..1000 {
            let batch = 4 * micro_batches(4, items);
            assert!(2 * ((items - 1) % batch + 1) >= batch, "{items}");
        }
    }
}
